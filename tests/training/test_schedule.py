"""Learning rate schedules, against their formulas."""

import math

import pytest

from cdssl_plugin.training.schedule import compute_lr_factor
from tests.helpers import load_config


def compute_learning_rates(*arguments):
    config = load_config("cdssl", ["recipe=cifar10", "optimizer.lr=0.1", *arguments])
    return [0.1 * compute_lr_factor(config, step, 8, steps_per_epoch=2) for step in range(8)]


@pytest.mark.parametrize("warmup", ["scheduler.warmup_epochs=2", "scheduler.warmup_share=0.5"])
def test_linear_warmup_is_followed_by_a_cosine(warmup):
    rates = compute_learning_rates(
        warmup, "scheduler.warmup_start_lr=0.02", "scheduler.min_lr=0.01"
    )
    cosine = [0.01 + 0.045 * (1 + math.cos(math.pi * step / 4)) for step in range(4)]
    assert rates == pytest.approx([0.04, 0.06, 0.08, 0.1, *cosine])


def test_step_decay_divides_by_ten_at_each_milestone():
    rates = compute_learning_rates("scheduler.name=step", "scheduler.lr_decay_steps=[1,3]")
    assert rates == pytest.approx([0.1] * 2 + [0.01] * 4 + [0.001] * 2)
