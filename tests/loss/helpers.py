"""Inputs and comparisons that the tests of the loss share."""

import torch


def create_views(batch_size, width, seed=0, offset=0.0, dtype=torch.float64):
    """Create two noisy views of one low-rank matrix. `offset` scales a mean shared by all rows."""
    generator = torch.Generator().manual_seed(seed)

    def sample_normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    signal = sample_normal(batch_size, 8) @ sample_normal(8, width) / 3
    signal = signal + offset * sample_normal(width)
    views = [signal + sample_normal(batch_size, width) for _ in range(2)]
    return [view.to(dtype).requires_grad_() for view in views]


def compute_gradient(value, views):
    """Return the gradients of the scalar `value` with respect to `views`, concatenated."""
    return torch.cat(torch.autograd.grad(value, views, retain_graph=True))


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
