"""Optimizers, clipping and accumulation, against their formulas."""

import pytest
import torch
from torch import nn

from cdssl_plugin.training.optimizers import build_optimizer
from tests.helpers import load_checkpoint, load_config, resolve_test_run, run_pretrain

PLAIN_SGD_ARGS = (
    "optimizer.name=sgd",
    "optimizer.lr=1",
    "optimizer.weight_decay=0",
    "optimizer.kwargs.momentum=0",
    "scheduler.name=none",
    "data.no_labels=true",
    "probe.enabled=false",
)


def take_step(*arguments):
    """Return the initial values, the gradients and the updates of a matrix and a vector."""
    torch.manual_seed(0)
    parameters = [nn.Parameter(torch.randn(shape)) for shape in ((16, 32), (16,))]
    initial_values = [parameter.detach().clone() for parameter in parameters]
    gradients = [torch.randn_like(parameter) for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    config = load_config("cdssl", ["recipe=cifar10", "optimizer.lr=0.1", *arguments])
    build_optimizer(config, parameters, [], []).step()
    updates = [p.detach() - value for p, value in zip(parameters, initial_values, strict=True)]
    return initial_values, gradients, updates


@pytest.mark.parametrize("weight_decay", [0, 0.5])
@pytest.mark.parametrize("clip", [False, True])
def test_lars_scales_matrices_by_the_trust_ratio(weight_decay, clip):
    (matrix, _), (matrix_gradient, vector_gradient), updates = take_step(
        "optimizer.name=lars",
        f"optimizer.weight_decay={weight_decay}",
        f"optimizer.kwargs={{eta:0.02,clip_lr:{clip},exclude_bias_n_norm:true}}",
    )
    trust_ratio = 0.02 * matrix.norm() / (matrix_gradient.norm() + weight_decay * matrix.norm())
    if clip:
        trust_ratio = (trust_ratio / 0.1).clamp(max=1)
    matrix_update = -0.1 * trust_ratio * (matrix_gradient + weight_decay * matrix)
    torch.testing.assert_close(updates, [matrix_update, -0.1 * vector_gradient])


def test_muon_orthogonalizes_matrices_and_updates_vectors_with_adam():
    (matrix, _), (matrix_gradient, vector_gradient), (matrix_update, vector_update) = take_step(
        "optimizer.name=muon", "optimizer.weight_decay=0.5"
    )
    u, _, v = torch.linalg.svd(matrix_gradient, full_matrices=False)
    update_without_decay = matrix_update + 0.1 * 0.5 * matrix
    expected = -0.1 * 0.2 * 32**0.5 * (u @ v)
    # Three Newton-Schulz iterations only approximate the orthogonal factor.
    assert (update_without_decay - expected).norm() < 0.35 * expected.norm()
    assert torch.equal(vector_update.sign(), -vector_gradient.sign())
    assert vector_update.abs().std() < 1e-5  # Vectors have no weight decay.


def train_weights(image_directory, *arguments):
    run = run_pretrain(image_directory, *PLAIN_SGD_ARGS, *arguments, out="-".join(arguments))
    state_dict = load_checkpoint(run)["state_dict"]
    return torch.cat(
        [value.flatten() for key, value in state_dict.items() if key.endswith(("weight", "bias"))]
    )


def test_clipping_bounds_the_norm_of_a_step(image_directory):
    short_step = train_weights(image_directory, "max_steps=1", "gradient_clip_val=0.01")
    long_step = train_weights(image_directory, "max_steps=1", "gradient_clip_val=0.05")
    assert (short_step - long_step).norm() == pytest.approx(0.04, rel=1e-3)


def test_accumulation_averages_the_gradients_of_its_batches(image_directory):
    small_lr = ("optimizer.lr=3e-6", "method_kwargs.backbone_weight=0")
    accumulation = "accumulate_grad_batches=2"
    initial = train_weights(image_directory, "max_steps=1", "optimizer.lr=1e-30")
    two_steps = train_weights(image_directory, "max_steps=2", *small_lr) - initial
    one_step = train_weights(image_directory, "max_steps=1", accumulation, *small_lr) - initial
    assert (2 * one_step - two_steps).norm() < 0.2 * two_steps.norm()
    assert resolve_test_run(image_directory, accumulation).schedule.global_batch == 16
