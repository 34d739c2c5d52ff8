"""Operations on stacks of matrices, with backward passes that are cheaper than autograd's.

Each gradient has the memory layout of its input, which may be a transposed view, because
arithmetic between two layouts is several times slower. Matrix products are either in place or use
`multiply_transposed`, so autocast never lowers their precision.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MIN_SYMMETRIC_BLOCK_SIZE = 128
_NOISE_EPSILON_COUNT = 16


def disable_autocast(device: torch.device) -> AbstractContextManager:
    """Return a context manager that disables autocast for `device`, if it is enabled."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def multiply_transposed(x: Tensor, y: Tensor) -> Tensor:
    """Compute `x @ y.mT` in the dtype of the arguments, regardless of autocast."""
    with disable_autocast(x.device):
        return x @ y.mT


def _multiply_symmetric(x: Tensor) -> Tensor:
    """Compute `x @ x.mT`. On a CPU, the lower left block is copied from the upper right one."""
    half = x.shape[-2] // 2
    if x.device.type != "cpu" or half < _MIN_SYMMETRIC_BLOCK_SIZE:
        return multiply_transposed(x, x)
    top = multiply_transposed(x[..., :half, :], x)
    lower_rows = x[..., half:, :]
    bottom = torch.cat([top[..., half:].mT, multiply_transposed(lower_rows, lower_rows)], dim=-1)
    return torch.cat([top, bottom], dim=-2)


def sum_products(x: Tensor, y: Tensor) -> Tensor:
    """Compute the sum of the elementwise product of `x` and `y`."""
    return x.flatten().dot(y.flatten())


def get_diagonals(x: Tensor) -> Tensor:
    """Return a view of shape (..., n) on the diagonals of `x`, of shape (..., n, n)."""
    return x.diagonal(dim1=-2, dim2=-1)


def _compute_row_norms(x: Tensor) -> Tensor:
    if x.device.type == "cpu" and not x.is_contiguous():  # Here vector_norm is not vectorized.
        return (x * x).sum(dim=-1, keepdim=True).sqrt_()
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True)


class _Gram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return multiply_transposed(x, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return multiply_transposed(grad + grad.mT, x.mT)


def compute_gram(x: Tensor) -> Tensor:
    """Compute `x @ x.mT`, with one matrix product in the backward pass instead of two."""
    return _Gram.apply(x)


def subtract_mean_row(x: Tensor) -> Tensor:
    """Center the rows of `x`, which keeps their distances and reduces cancellation errors."""
    return x - x.mean(dim=-2, keepdim=True)


def compute_distances_no_grad(x: Tensor, y: Tensor | None) -> Tensor:
    """Compute |x_i - y_j|^2 inside an autograd function.

    Args:
        x: A tensor of shape (2, n, d).
        y: A tensor of shape (2, m, d), or None for the distances within `x`.

    Returns:
        A tensor of shape (2, n, m).
    """
    if y is not None:
        squared_norm_sums = _compute_row_norms(x).square() + _compute_row_norms(y).square().mT
        return squared_norm_sums.baddbmm_(x, y.mT, alpha=-2)
    products = _multiply_symmetric(x)
    squared_norms = get_diagonals(products).contiguous()[:, None]
    return (squared_norms.mT + squared_norms).sub_(products, alpha=2)


def accumulate_distance_grad_(x_grad: Tensor, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Add 4 sum_j grad_ij (x_i - y_j) to `x_grad` in place, given the `grad` of |x_i - y_j|^2.

    Each distance counts twice, as in a symmetric matrix, which saves a second matrix product.
    """
    return x_grad.addcmul_(x, grad.sum(dim=2, keepdim=True), value=4).baddbmm_(grad, y, alpha=-4)


class _SquaredDistances(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = subtract_mean_row(x)
        ctx.save_for_backward(x)
        return compute_distances_no_grad(x, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return accumulate_distance_grad_(torch.zeros_like(x), grad, x, x)


def compute_squared_distances(x: Tensor) -> Tensor:
    """Compute the (2, n, n) squared distances between the rows of `x`, of shape (2, n, d).

    The backward pass requires the incoming gradient to be symmetric.
    """
    return _SquaredDistances.apply(x)


class _OffDiagonalSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        off_diagonal = x.clone()
        get_diagonals(off_diagonal).zero_()
        ctx.save_for_backward(off_diagonal)
        return sum_products(off_diagonal, off_diagonal)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (off_diagonal,) = ctx.saved_tensors
        return off_diagonal * (2 * grad)


def sum_off_diagonal_squares(x: Tensor) -> Tensor:
    """Sum the squared off-diagonal entries of all matrices in `x`, of shape (..., n, n)."""
    return _OffDiagonalSquares.apply(x)


class Correlations(NamedTuple):
    """Sums over the inner products of two views X and Y, each of shape (n, d).

    Attributes:
        cross_off_diagonal: off(XY'), the sum of the squared off-diagonal entries.
        cross_diagonal: The diagonal of XY', of shape (n,).
        auto_off_diagonal: off(XX') + off(YY'). Only `correlate_via_covariance` computes it.
    """

    cross_off_diagonal: Tensor
    cross_diagonal: Tensor
    auto_off_diagonal: Tensor | None = None


class _GramCorrelations(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, views: Tensor) -> tuple[Tensor, Tensor]:
        products = multiply_transposed(views[0], views[1])
        diagonal = products.diagonal().clone()
        products.diagonal().zero_()
        ctx.save_for_backward(views, products)
        return sum_products(products, products), diagonal

    @staticmethod
    def backward(ctx: Any, cross_grad: Tensor, diagonal_grad: Tensor) -> Tensor:
        views, products = ctx.saved_tensors
        products_grad = products * (2 * cross_grad)
        views_grad = torch.empty_like(views)
        products_grad.diagonal().copy_(diagonal_grad)
        views_grad[0].addmm_(products_grad, views[1], beta=0)
        views_grad[1].addmm_(products_grad.T, views[0], beta=0)
        return views_grad


def correlate_via_gram(views: Tensor) -> Correlations:
    """Correlate the two `views`, of shape (2, n, d), through their (n, n) inner products."""
    return Correlations(*_GramCorrelations.apply(views))


class _CovarianceCorrelations(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, views: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        moments = _multiply_symmetric(views.mT)
        diagonal = (views[0] * views[1]).sum(dim=1)
        ctx.save_for_backward(views, moments, diagonal)
        square_sums = multiply_transposed(moments.flatten(1), moments.flatten(1))
        # A row's product with itself is constant: 1, or 0 for a row of zeros.
        auto_off_diagonal = get_diagonals(square_sums).sum() - get_diagonals(moments).sum()
        cross_off_diagonal = square_sums[0, 1] - sum_products(diagonal, diagonal)
        return cross_off_diagonal, diagonal, auto_off_diagonal

    @staticmethod
    def backward(ctx: Any, cross_grad: Tensor, diagonal_grad: Tensor, auto_grad: Tensor) -> Tensor:
        views, moments, diagonal = ctx.saved_tensors
        moments_grad = moments.flip(0).mul_(cross_grad).addcmul_(moments, auto_grad, value=2)
        total_diagonal_grad = diagonal_grad.addcmul(diagonal, cross_grad, value=-2)
        views_grad = views.flip(0).mul_(total_diagonal_grad[:, None])
        return views_grad.baddbmm_(views, moments_grad, alpha=2)


def correlate_via_covariance(views: Tensor) -> Correlations:
    """Correlate the two `views`, of shape (2, n, d) with unit rows, through (d, d) matrices.

    This uses |XY'|^2 = <X'X, Y'Y>, and is cheaper than `correlate_via_gram` if n > d.
    """
    return Correlations(*_CovarianceCorrelations.apply(views))


def _is_rounding_noise(norm: Tensor, reference_norm: Tensor) -> Tensor:
    """Return whether `norm` is within the rounding error of a vector with `reference_norm`."""
    return norm <= _NOISE_EPSILON_COUNT * torch.finfo(reference_norm.dtype).eps * reference_norm


class _NormalizeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        norms = _compute_row_norms(x)
        is_zero = _is_rounding_noise(norms, norms.mean(dim=-2, keepdim=True))
        divisors = norms.masked_fill(is_zero, math.inf)
        unit_rows = x / divisors
        ctx.save_for_backward(unit_rows, divisors)
        return unit_rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        unit_rows, divisors = ctx.saved_tensors
        radial_grad = (grad * unit_rows).sum(dim=-1, keepdim=True)
        return grad.addcmul(unit_rows, radial_grad, value=-1).div_(divisors)


def normalize_rows(x: Tensor) -> Tensor:
    """Scale the rows of `x` to unit norm. A row of rounding noise becomes 0, without a gradient."""
    return _NormalizeRows.apply(x)


class _StandardizeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        means = x.mean(dim=-1, keepdim=True)
        centered = x - means
        mean_coordinates = means * x.shape[-1] ** 0.5
        centered_norms = _compute_row_norms(centered)
        norms = centered_norms.hypot(mean_coordinates)
        reference_norms = norms.maximum(norms.mean(dim=-2, keepdim=True))
        is_constant = _is_rounding_noise(centered_norms, reference_norms)
        divisors = centered_norms.masked_fill(is_constant, math.inf)
        unit_rows = centered.div_(divisors)
        ctx.save_for_backward(unit_rows, divisors)
        centered_coordinates = centered_norms.masked_fill(is_constant, 0)
        return unit_rows, torch.cat([centered_coordinates, mean_coordinates], dim=-1)

    @staticmethod
    def backward(ctx: Any, unit_grad: Tensor, coordinates_grad: Tensor) -> Tensor:
        unit_rows, divisors = ctx.saved_tensors
        grad = unit_grad / divisors
        radial_grad = coordinates_grad[..., :1] - (grad * unit_rows).sum(dim=-1, keepdim=True)
        mean_grad = grad.mean(dim=-1, keepdim=True)
        mean_grad.sub_(coordinates_grad[..., 1:], alpha=unit_rows.shape[-1] ** -0.5)
        return grad.addcmul_(unit_rows, radial_grad).sub_(mean_grad)


def standardize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Center each row and scale it to unit norm. A constant row becomes 0.

    Args:
        x: A tensor of shape (..., n, d).

    Returns:
        The standardized rows, whose inner products are Pearson correlations; and a tensor of shape
        (..., n, 2) with each row's coordinates along its standardized form and along
        (1, ..., 1) / sqrt(d).
    """
    return _StandardizeRows.apply(x)
