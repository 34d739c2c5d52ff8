"""The eight loss terms, as the paper defines them and as the preset `auto` modifies them.

X and Y are the items of two views: rows for the sample terms, and columns for the feature terms.
C is a matrix of Pearson correlations, and off() is the sum of its squared off-diagonal entries.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from cdssl_plugin.loss.statistics import PairwiseStatistics

HSIC_LOG_SCALE = 0.005
"""The HSIC at which the slope of `compress_log1p` has halved."""
UNIFORMITY_WEIGHT = 0.2
"""The weight of the logarithm of uniformity, relative to that of HSIC."""
_LOG_EPSILON = 1e-10


class ViewPair(NamedTuple):
    """The statistics of two views, from which the terms are computed.

    Attributes:
        samples: The statistics of the rows.
        features: The statistics of the columns.
        permuted_features: As `features`, with the columns of Y in a random order. None selects
            the mean over all orders.
    """

    samples: PairwiseStatistics
    features: PairwiseStatistics
    permuted_features: PairwiseStatistics | None


class PaperTerms:
    """The unweighted terms of Eq. 25. Each method returns a scalar.

    Args:
        pair: The statistics of two views.
        eta: The weight of the off-diagonal cross-correlations.
    """

    def __init__(self, pair: ViewPair, eta: float) -> None:
        self.samples = pair.samples
        self.features = pair.features
        self.permuted_features = pair.permuted_features
        self.eta = eta

    def compute_term(self, name: str) -> Tensor:
        """Compute the term `name`, which is one of `presets.TERMS`."""
        methods: dict[str, Callable[[], Tensor]] = {
            "acs": self.acs,
            "ccs": self.ccs,
            "acf": self.acf,
            "ccf": self.ccf,
            "ads": self.ads,
            "cds": self.cds,
            "adf": self.adf,
            "cdf": self.cdf,
        }
        return methods[name]()

    def acs(self) -> Tensor:
        """Auto-correlation of samples, Eq. 9: off(C(X, X)) + off(C(Y, Y))."""
        return self.samples.compute_auto_off_diagonal()

    def ccs(self) -> Tensor:
        """Cross-correlation of samples, Eq. 13: sum_i (1 - C(X, Y)_ii)^2 + eta off(C(X, Y))."""
        return _compute_cross_correlation(self.samples, self.eta)

    def acf(self) -> Tensor:
        """Auto-correlation of features, Eq. 15: `acs` on the columns."""
        return self.features.compute_auto_off_diagonal()

    def ccf(self) -> Tensor:
        """Cross-correlation of features, Eq. 19: `ccs` on the columns, which is Barlow Twins."""
        return _compute_cross_correlation(self.features, self.eta)

    def ads(self) -> Tensor:
        """Auto-dependence of samples, Eq. 21: -HSIC(X, X) - HSIC(Y, Y)."""
        return -self.samples.compute_hsic().auto

    def cds(self) -> Tensor:
        """Cross-dependence of samples, Eq. 22: -HSIC(X, Y)."""
        return -self.samples.compute_hsic().cross

    def adf(self) -> Tensor:
        """Auto-dependence of features, Eq. 23: `ads` on the columns."""
        return -self.features.compute_hsic().auto

    def cdf(self) -> Tensor:
        """Cross-dependence of features, Eq. 24: -HSIC(X, Y) + HSIC(X, Y permuted)."""
        if self.permuted_features is None:
            return -self.features.compute_debiased_hsic().cross
        return self.permuted_features.compute_hsic().cross - self.features.compute_hsic().cross


class AutoTerms(PaperTerms):
    """Our extension of the paper's terms, whose balance is independent of batch size and width."""

    def ccs(self) -> Tensor:
        """Eq. 13, with the off-diagonal sum scaled to as many summands as the diagonal sum."""
        return _compute_cross_correlation(self.samples, self.eta / (self.samples.item_count - 1))

    def ccf(self) -> Tensor:
        """Eq. 19, with the off-diagonal sum scaled to as many summands as the diagonal sum."""
        return _compute_cross_correlation(self.features, self.eta / (self.features.item_count - 1))

    def ads(self) -> Tensor:
        """Eq. 21, debiased and compressed, plus uniformity, which is short-range dependence."""
        mean_hsic = self.samples.compute_debiased_hsic().auto / 2
        log_uniformity = (self.samples.compute_uniformity() + _LOG_EPSILON).log()
        return -2 * (
            compress_log1p(mean_hsic) + UNIFORMITY_WEIGHT * HSIC_LOG_SCALE * log_uniformity
        )

    def cds(self) -> Tensor:
        """Eq. 22, debiased and compressed."""
        return -compress_log1p(self.samples.compute_debiased_hsic().cross)


def _compute_cross_correlation(statistics: PairwiseStatistics, eta: float) -> Tensor:
    diagonal_error = statistics.compute_diagonal_error()
    return diagonal_error.add(statistics.compute_cross_off_diagonal(), alpha=eta)


def compress_log1p(hsic: Tensor) -> Tensor:
    """Compress `hsic` logarithmically, so its gradient fades before clusters lower the rank."""
    return HSIC_LOG_SCALE * (hsic.clamp(min=0) / HSIC_LOG_SCALE).log1p()
