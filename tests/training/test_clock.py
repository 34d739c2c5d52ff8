"""Timed runs, on a simulated clock that each step advances."""

import math
from types import SimpleNamespace

import pytest

from cdssl_plugin.training import clock, loop
from cdssl_plugin.training.step import TrainingStep
from tests.helpers import (
    assert_same_weights,
    load_checkpoint,
    patch_step_inputs,
    read_metrics,
    run_pretrain,
)

BUDGET_SECONDS = 60
TIMED_ARGS = ("max_minutes=1", "max_epochs=1000", "probe.enabled=false", "optimizer.name=sgd")


def simulate_step_times(monkeypatch, get_step_seconds):
    """Make each step take `get_step_seconds(time)`. Return the time and LR factor of each step."""
    now = 0.0
    records = []
    call = TrainingStep.__call__

    def call_and_advance_clock(self, batches):
        nonlocal now
        records.append((now, self.lr_factor))
        now += get_step_seconds(now)
        return call(self, batches)

    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: now))
    monkeypatch.setattr(TrainingStep, "__call__", call_and_advance_clock)
    return records


@pytest.mark.parametrize(("early_seconds", "late_seconds"), [(1.5, 0.5), (0.7, 2.1)])
def test_run_ends_with_its_budget_when_the_speed_changes(
    early_seconds, late_seconds, image_directory, monkeypatch
):
    records = simulate_step_times(
        monkeypatch, lambda now: early_seconds if now < BUDGET_SECONDS / 2 else late_seconds
    )
    run = run_pretrain(image_directory, *TIMED_ARGS, "scheduler.warmup_share=0")
    assert float(read_metrics(run)[-1]["seconds"]) == pytest.approx(BUDGET_SECONDS, rel=0.02)
    checkpoint = load_checkpoint(run)
    assert checkpoint["cdssl"]["length"]["steps"] == checkpoint["global_step"] == len(records)
    for now, lr_factor in records:
        cosine = (1 + math.cos(math.pi * now / BUDGET_SECONDS)) / 2
        assert lr_factor == pytest.approx(cosine, abs=0.04)
    assert records[-1][1] < 0.01


def test_slow_first_step_uses_budget_but_does_not_skip_the_schedule(image_directory, monkeypatch):
    records = simulate_step_times(monkeypatch, lambda now: 1 if now else 30)
    run_pretrain(image_directory, *TIMED_ARGS, "scheduler.warmup_share=0")
    assert len(records) == 31
    assert records[2][1] > 0.99
    assert records[16][1] == pytest.approx(0.5, abs=0.05)


def test_resumed_run_uses_only_the_remaining_budget(image_directory, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    records = simulate_step_times(monkeypatch, lambda _: 2)
    arguments = (*TIMED_ARGS, "scheduler.warmup_share=0")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch_step_inputs(patch, 14, interrupt)
        run_pretrain(image_directory, *arguments)
    lr_factor_at_interruption = records[-1][1]
    records.clear()
    run = run_pretrain(image_directory, *arguments)
    assert len(records) == 16
    assert records[0][1] == lr_factor_at_interruption
    assert float(read_metrics(run)[-1]["seconds"]) == BUDGET_SECONDS


def test_run_that_reaches_its_step_limit_first_equals_an_untimed_run(image_directory, monkeypatch):
    simulate_step_times(monkeypatch, lambda _: 1)
    timed = run_pretrain(image_directory, "max_minutes=1", "probe.enabled=false", out="timed")
    assert_same_weights(timed, run_pretrain(image_directory, "probe.enabled=false"))


def test_too_few_steps_are_reported_after_the_first(image_directory, monkeypatch, capsys):
    simulate_step_times(monkeypatch, lambda _: 12)
    outputs = []
    run_step = loop._run_step
    monkeypatch.setattr(
        loop, "_run_step", lambda *a: outputs.append(capsys.readouterr().out) or run_step(*a)
    )
    run_pretrain(image_directory, *TIMED_ARGS)
    assert "max_minutes=1 holds only about 5 step(s) of 12.0 s" in outputs[1]
    assert "images a second, about 00:36 left" in outputs[2]


def test_long_cpu_run_recommends_the_fast_recipe(image_directory, monkeypatch, capsys):
    simulate_step_times(monkeypatch, lambda _: 3600)
    run_pretrain(image_directory, "max_epochs=3", "probe.enabled=false")
    assert "about 4 hours on this CPU. recipe=fast" in capsys.readouterr().out
