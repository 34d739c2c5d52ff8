"""The kernel matrices of two views, reduced tile by tile to the sums that HSIC needs.

K and L are the (n, n) kernel matrices of the two views, and H is the centering matrix.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from cdssl_plugin.loss.linalg import (
    accumulate_distance_grad_,
    compute_distances_no_grad,
    get_diagonals,
    multiply_transposed,
    subtract_mean_row,
    sum_products,
)

CPU_TILE_SIZE = 512
"""Small enough for a tile to stay in the cache."""
GPU_TILE_SIZE = 4096
"""Large enough to need few kernel launches."""
MAX_SAVED_ITEM_COUNT = 4096
"""With more items, the backward pass recomputes the tiles instead of saving them."""


class KernelFormula(NamedTuple):
    """A kernel k as a function of the squared distance d between two unit vectors.

    Attributes:
        minus_one: Maps (d, gamma) to k - 1. HSIC ignores the constant, and omitting it preserves
            the precision of a nearly constant kernel.
        slope: Maps k to -dk / d(gamma d).
        narrow: Maps k to the same kernel with gamma multiplied by `narrow_gamma_factor`.
        narrow_gamma_factor: See `narrow`.
    """

    minus_one: Callable[[Tensor, float], Tensor]
    slope: Callable[[Tensor], Tensor]
    narrow: Callable[[Tensor], Tensor]
    narrow_gamma_factor: int = 3


KERNELS = {
    "rbf": KernelFormula(
        minus_one=lambda d, gamma: (d * -gamma).expm1_(),
        slope=lambda k: k,
        narrow=lambda k: k**3,
    ),
    "imq": KernelFormula(
        minus_one=lambda d, gamma: (d * gamma).log1p_().mul_(-0.5).expm1_(),
        slope=lambda k: k**3 / 2,
        narrow=lambda k: k * (3 - 2 * k * k).rsqrt(),
    ),
    # The inner product has no bandwidth, so it has no narrower form.
    "linear": KernelFormula(
        minus_one=lambda d, gamma: d * -gamma,
        slope=torch.ones_like,
        narrow=torch.clone,
        narrow_gamma_factor=1,
    ),
}
LINEAR_KERNEL_GAMMA = 0.5
"""The gamma for which 1 - gamma d is the inner product of two unit vectors."""


class Kernel(NamedTuple):
    """A kernel with its parameters.

    Attributes:
        name: A key of `KERNELS`.
        gamma: The inverse bandwidth.
        with_uniformity: Whether the same pass also sums the squares of the narrow kernel.
    """

    name: str
    gamma: float
    with_uniformity: bool = False


class KernelSums(NamedTuple):
    """The result of `compute_kernel_sums`.

    Attributes:
        centered_products: [[tr(KHKH), tr(KHLH)], [tr(LHKH), tr(LHLH)]].
        negated_traces: [[-tr(HKH)], [-tr(HLH)]].
        narrow_squares: The sum of the squared off-diagonal entries of both narrow kernel matrices,
            if the kernel has `with_uniformity`.
    """

    centered_products: Tensor
    negated_traces: Tensor
    narrow_squares: Tensor | None = None


class _Tile(NamedTuple):
    """A block of a symmetric matrix. One above the diagonal also stands for its transpose."""

    rows: slice
    columns: slice
    is_above_diagonal: bool


def _list_tiles(inputs: Tensor, from_vectors: bool) -> list[_Tile]:
    """Return the tiles on and above the diagonal. Precomputed distances are a single tile."""
    n = inputs.shape[1]
    tile_size = CPU_TILE_SIZE if inputs.device.type == "cpu" else GPU_TILE_SIZE
    span_count = (n + tile_size - 1) // tile_size if from_vectors else 1
    spans = [slice(i * n // span_count, (i + 1) * n // span_count) for i in range(span_count)]
    return [
        _Tile(spans[i], spans[j], i < j) for i in range(span_count) for j in range(i, span_count)
    ]


def _compute_tile(inputs: Tensor, from_vectors: bool, kernel: Kernel, tile: _Tile) -> Tensor:
    """Compute one tile of K - 1 and L - 1, of shape (2, rows, columns)."""
    distances = inputs
    if from_vectors:
        row_vectors = inputs[:, tile.rows]
        column_vectors = inputs[:, tile.columns] if tile.is_above_diagonal else None
        distances = compute_distances_no_grad(row_vectors, column_vectors)
    return KERNELS[kernel.name].minus_one(distances, kernel.gamma)


def _accumulate(total: Tensor | None, tile_sum: Tensor, tile: _Tile) -> Tensor:
    """Add `tile_sum` to `total`, twice if the tile also stands for its transpose."""
    if total is None:  # The first tile is on the diagonal.
        return tile_sum
    return total.add_(tile_sum, alpha=2 if tile.is_above_diagonal else 1)


class _KernelSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, from_vectors: bool, kernel: Kernel) -> tuple[Tensor, ...]:
        n = inputs.shape[1]
        if from_vectors:
            inputs = subtract_mean_row(inputs)
        row_sums = inputs.new_zeros(2, n)
        products = None
        narrow_squares = None
        saved_tiles = []
        for index, tile in enumerate(_list_tiles(inputs, from_vectors)):
            values = _compute_tile(inputs, from_vectors, kernel, tile)
            if index == 0:  # Shifting the entries toward 0 avoids cancellation in the centering.
                shift = values.mean(dim=(1, 2), keepdim=True)
            if kernel.with_uniformity:
                narrow = KERNELS[kernel.name].narrow(values + 1)
                if not tile.is_above_diagonal:
                    get_diagonals(narrow).zero_()
                narrow_squares = _accumulate(narrow_squares, sum_products(narrow, narrow), tile)
            values -= shift
            tile_products = multiply_transposed(values.flatten(1), values.flatten(1))
            products = _accumulate(products, tile_products, tile)
            row_sums[:, tile.rows].add_(values.sum(dim=2))
            if tile.is_above_diagonal:
                row_sums[:, tile.columns].add_(values.sum(dim=1))
            if n <= MAX_SAVED_ITEM_COUNT or not from_vectors:
                saved_tiles.append(values)

        # (HKH)_ij = K_ij - (offset_i + offset_j) / n, so tr(KHLH) = <HKH, L> needs no n^3 product.
        mean_row_sum = row_sums.mean(dim=1, keepdim=True)
        offsets = row_sums.sub(mean_row_sum, alpha=0.5)
        correction = multiply_transposed(row_sums, offsets)
        centered_products = torch.sub(cast(Tensor, products), correction, alpha=2 / n)
        # The diagonal of K - 1 is 0, so -tr(HKH) is the mean row sum of K - 1.
        negated_traces = mean_row_sum.add(shift[:, 0], alpha=n)

        ctx.from_vectors = from_vectors
        ctx.kernel = kernel
        ctx.save_for_backward(inputs, shift, offsets, *saved_tiles)
        if narrow_squares is None:
            return centered_products, negated_traces
        return centered_products, negated_traces, narrow_squares

    @staticmethod
    def backward(
        ctx: Any, products_grad: Tensor, traces_grad: Tensor, *narrow_grads: Tensor
    ) -> tuple[Tensor, None, None]:
        inputs, shift, offsets, *saved_tiles = ctx.saved_tensors
        kernel = ctx.kernel
        formula = KERNELS[kernel.name]
        gamma = kernel.gamma
        n = inputs.shape[1]
        # With respect to K, tr(KHLH) has the gradient HLH, and -tr(HKH) has 1/n off the diagonal.
        view_weights = products_grad + products_grad.T
        row_terms = multiply_transposed(view_weights, offsets.T).sub_(traces_grad, alpha=0.5)
        inputs_grad = torch.zeros_like(inputs) if ctx.from_vectors else inputs
        for index, tile in enumerate(_list_tiles(inputs, ctx.from_vectors)):
            rows = tile.rows
            columns = tile.columns
            if saved_tiles:
                values = saved_tiles[index]
            else:
                values = _compute_tile(inputs, ctx.from_vectors, kernel, tile).sub_(shift)
            # `grad` is the gradient with respect to the tile's squared distances.
            grad = (row_terms[:, rows, None] + row_terms[:, None, columns]).contiguous()
            grad.view(2, -1).addmm_(view_weights, values.flatten(1), beta=gamma / n, alpha=-gamma)
            kernel_values = values + (shift + 1)
            grad *= formula.slope(kernel_values)
            if kernel.with_uniformity:
                narrow = formula.narrow(kernel_values)
                scale = narrow_grads[0] * (-2 * formula.narrow_gamma_factor * gamma)
                grad.addcmul_(narrow * scale, formula.slope(narrow))
            if not tile.is_above_diagonal:
                get_diagonals(grad).zero_()  # It would cancel later, but leave a rounding error.
            if not ctx.from_vectors:
                return grad, None, None
            accumulate_distance_grad_(
                inputs_grad[:, rows], grad, inputs[:, rows], inputs[:, columns]
            )
            if tile.is_above_diagonal:
                accumulate_distance_grad_(
                    inputs_grad[:, columns], grad.mT, inputs[:, columns], inputs[:, rows]
                )
        return inputs_grad, None, None


def compute_kernel_sums(inputs: Tensor, kernel: Kernel, *, from_vectors: bool) -> KernelSums:
    """Compute differentiable sums over the kernel matrices of two views.

    Args:
        inputs: Unit vectors of shape (2, n, d), or their squared distances of shape (2, n, n).
        kernel: The kernel to apply.
        from_vectors: Whether `inputs` are vectors.
    """
    return KernelSums(*_KernelSums.apply(inputs, from_vectors, kernel))
