"""Correlations and HSIC of two views. tests/literal.py has the same quantities, unoptimized."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from cdssl_plugin.loss.kernels import Kernel, KernelSums, compute_kernel_sums
from cdssl_plugin.loss.linalg import (
    Correlations,
    compute_gram,
    compute_squared_distances,
    correlate_via_covariance,
    correlate_via_gram,
    normalize_rows,
    standardize_rows,
    sum_off_diagonal_squares,
)


def _cache_result[T](
    method: "Callable[[PairwiseStatistics], T]",
) -> "Callable[[PairwiseStatistics], T]":
    """Cache a method's result on its instance. torch.compile cannot trace `functools.cache`."""
    name = method.__name__

    @functools.wraps(method)
    def cached_method(self: "PairwiseStatistics") -> T:
        if name not in self._cache:
            self._cache[name] = method(self)
        return self._cache[name]

    return cached_method


class AutoCrossValues(NamedTuple):
    """The values of a symmetric function f on two views.

    Attributes:
        auto: f(X, X) + f(Y, Y).
        cross: f(X, Y).
    """

    auto: Tensor
    cross: Tensor

    @classmethod
    def from_matrix(cls, matrix: Tensor) -> "AutoCrossValues":
        """Create from the (2, 2) `matrix` of f over all pairs of views."""
        xx, xy, _, yy = matrix.flatten().unbind()
        return cls(xx + yy, xy)


class PairwiseStatistics:
    """Statistics of the samples or features of two views X and Y, each n items of length d.

    Each quantity is computed on first use, for both views at once.

    Args:
        views: A tensor of shape (2, batch_size, width).
        kernel: The kernel for HSIC and uniformity.
        use_columns: Whether the items are the features. Otherwise they are the samples.
        center_items: Whether each item's mean is subtracted before the kernel is applied.
        normalize_hsic: Whether HSIC includes the factor 1 / (n-1)^2 of Eq. 4.
    """

    def __init__(
        self,
        views: Tensor,
        kernel: Kernel,
        *,
        use_columns: bool,
        center_items: bool = False,
        normalize_hsic: bool = True,
    ) -> None:
        self.items = views.mT if use_columns else views
        self.kernel = kernel
        self.center_items = center_items
        self.item_count = self.items.shape[1]
        item_length = self.items.shape[2]
        # Use (n, n) matrices if they are smaller than (d, d) ones. In a tie, the samples do.
        if use_columns:
            self.use_gram_matrix = self.item_count < item_length
        else:
            self.use_gram_matrix = self.item_count <= item_length
        self.hsic_scale = (self.item_count - 1) ** -2 if normalize_hsic else 1.0
        self._cache: dict[str, Any] = {}

    @_cache_result
    def compute_auto_off_diagonal(self) -> Tensor:
        """Compute off(C(X, X)) + off(C(Y, Y))."""
        if not self.use_gram_matrix:
            auto_off_diagonal = self._correlate_views().auto_off_diagonal
            assert auto_off_diagonal is not None
            return auto_off_diagonal
        # <x, y> = (|x|^2 + |y|^2 - |x - y|^2) / 2, so the kernel's distances can be reused.
        # |x| is 1, or 0 for an item without variance.
        _, coordinates = self._standardize_items()
        squared_norms = coordinates.detach()[..., :1].sign()
        distances = self._compute_standardized_distances()
        return sum_off_diagonal_squares(distances - (squared_norms + squared_norms.mT)) / 4

    def compute_cross_off_diagonal(self) -> Tensor:
        """Compute off(C(X, Y))."""
        return self._correlate_views().cross_off_diagonal

    @_cache_result
    def compute_diagonal_error(self) -> Tensor:
        """Compute sum_i (1 - C(X, Y)_ii)^2."""
        diagonal = self._correlate_views().cross_diagonal
        return mse_loss(diagonal, torch.ones_like(diagonal), reduction="sum")

    @_cache_result
    def compute_hsic(self) -> AutoCrossValues:
        """Compute Eq. 4: tr(KHLH) / (n-1)^2."""
        return AutoCrossValues.from_matrix(self.hsic_scale * self._sum_kernels().centered_products)

    @_cache_result
    def compute_debiased_hsic(self) -> AutoCrossValues:
        """Compute HSIC minus its mean over all permutations of one view's items."""
        # Over all permutations, the mean of tr(KHLH) is tr(HKH) tr(HLH) / (n-1).
        sums = self._sum_kernels()
        trace_products = compute_gram(sums.negated_traces)
        debiased = sums.centered_products.add(trace_products, alpha=-1 / (self.item_count - 1))
        return AutoCrossValues.from_matrix(self.hsic_scale * debiased)

    def compute_uniformity(self) -> Tensor:
        """Compute the mean squared narrow kernel between distinct items of the same view.

        It is lowest for evenly spread items. docs/loss.md calls it `crowding`.
        """
        narrow_squares = self._sum_kernels().narrow_squares
        assert narrow_squares is not None, "the kernel must have with_uniformity=True"
        return narrow_squares / (2 * self.item_count * (self.item_count - 1))

    @_cache_result
    def _standardize_items(self) -> tuple[Tensor, Tensor]:
        return standardize_rows(self.items)

    @_cache_result
    def _compute_standardized_distances(self) -> Tensor:
        standardized, _ = self._standardize_items()
        return compute_squared_distances(standardized)

    @_cache_result
    def _correlate_views(self) -> Correlations:
        standardized, _ = self._standardize_items()
        if self.use_gram_matrix:
            return correlate_via_gram(standardized)
        return correlate_via_covariance(standardized)

    @_cache_result
    def _sum_kernels(self) -> KernelSums:
        if not self.use_gram_matrix:
            if self.center_items:
                unit_items, _ = self._standardize_items()
            else:
                unit_items = normalize_rows(self.items)
            return compute_kernel_sums(unit_items, self.kernel, from_vectors=True)
        distances = self._compute_standardized_distances()
        if not self.center_items:
            # A unit item is a * (its standardized form) + b * (a fixed orthogonal vector). So its
            # squared distance is that of the points (a, b), plus a a' * the standardized distance.
            _, coordinates = self._standardize_items()
            points = normalize_rows(coordinates)
            point_distances = compute_squared_distances(points)
            distances = point_distances + compute_gram(points[..., :1]) * distances
        return compute_kernel_sums(distances, self.kernel, from_vectors=False)
