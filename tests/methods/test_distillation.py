"""The distillation losses, against references in NumPy."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import rel_entr, softmax

from cdssl_plugin.methods import build_method
from cdssl_plugin.methods.base import Views
from tests.helpers import load_config

BATCH_SIZE = 10
TEACHER_DIM = 6


def compute_cross_correlation(x, y):
    """Return Eq. 13 with each of its two sums as a mean."""
    count = len(x)
    correlations = np.corrcoef(x, y)[:count, count:]
    off_diagonal = correlations[~np.eye(count, dtype=bool)]
    return np.mean((1 - correlations.diagonal()) ** 2) + 0.05 * np.mean(off_diagonal**2)


def compute_cosine_distances(x):
    return cdist(x - x.mean(axis=0), x - x.mean(axis=0), "cosine")


def compute_centered_kernel(x, gamma):
    kernel = np.ma.array(np.exp(-gamma * 2 * compute_cosine_distances(x)), mask=np.eye(len(x)))
    return (
        kernel - kernel.mean(axis=0) - kernel.mean(axis=1)[:, None] + kernel.mean()
    ).compressed()


def compute_neighbor_probabilities(x, temperature):
    distances = compute_cosine_distances(x)[~np.eye(len(x), dtype=bool)].reshape(len(x), -1)
    return softmax(-distances / temperature, axis=1)


def compute_reference_loss(options, features, projections, targets):
    cosine_loss = cdist(projections, targets, "cosine").diagonal().mean()
    if options.loss == "cosine":
        return cosine_loss
    if options.loss == "kl":
        probabilities = [
            compute_neighbor_probabilities(x, options.temperature) for x in (targets, features)
        ]
        return cosine_loss + options.backbone_weight * rel_entr(*probabilities).sum(axis=1).mean()
    ccs = compute_cross_correlation(projections, targets)
    ccf = compute_cross_correlation(projections.T, targets.T)
    kernels = [compute_centered_kernel(x, options.gamma) for x in (features, targets)]
    alignment = kernels[0] @ kernels[1] / np.prod(np.linalg.norm(kernels, axis=1))
    return options.correlation_weight * (ccs + ccf) - options.backbone_weight * np.log(alignment)


@pytest.mark.parametrize("loss_name", ["cdssl", "cosine", "kl"])
def test_loss_and_gradient_equal_the_reference(loss_name):
    arguments = ["teacher=any", f"expander_dim={TEACHER_DIM}", f"method_kwargs.loss={loss_name}"]
    method = build_method(load_config("distillation", arguments))
    method.setup(None, None, (BATCH_SIZE, TEACHER_DIM))
    generator = np.random.default_rng(0)
    targets = generator.normal(size=(BATCH_SIZE, TEACHER_DIM))
    projections = targets + generator.normal(size=targets.shape)
    features = np.tile(targets, 2) + generator.normal(size=(BATCH_SIZE, 2 * TEACHER_DIM)) + 1
    tensors = [torch.tensor(x, requires_grad=True) for x in (features, projections)]
    loss, _ = method(Views([], tensors[:1], tensors[1:], [torch.tensor(targets)]))
    expected = compute_reference_loss(method.options, features, projections, targets)
    assert loss.item() == pytest.approx(expected, rel=1e-6)

    gradients = torch.autograd.grad(loss, tensors, materialize_grads=True)
    directions = [generator.normal(size=x.shape) for x in (features, projections)]
    shifted_losses = [
        compute_reference_loss(
            method.options, features + h * directions[0], projections + h * directions[1], targets
        )
        for h in (1e-6, -1e-6)
    ]
    slope = sum((g.numpy() * d).sum() for g, d in zip(gradients, directions, strict=True))
    assert slope == pytest.approx((shifted_losses[0] - shifted_losses[1]) / 2e-6, rel=1e-5)
