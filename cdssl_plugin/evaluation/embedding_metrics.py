"""Statistics of embeddings that need no classifier."""

import statistics

from torch import Tensor

from cdssl_plugin.evaluation.features import LabeledEmbeddings
from cdssl_plugin.evaluation.knn import sample_per_class
from cdssl_plugin.evaluation.runtime import limit_threads
from cdssl_plugin.loss.linalg import standardize_rows


def _compute_mean_correlation(rows: Tensor) -> float:
    """Return the mean absolute Pearson correlation between distinct, non-constant `rows`."""
    unit_rows, _ = standardize_rows(rows)
    row_count = int(unit_rows.any(dim=1).sum())
    correlations = (unit_rows @ unit_rows.T).abs_().fill_diagonal_(0)
    return correlations.sum().item() / max(1, row_count * (row_count - 1))


def compute_mean_correlations(data: LabeledEmbeddings) -> tuple[float, float]:
    """Return the mean absolute correlation among samples, and among features (Table 3).

    Both are computed on one image per class, and averaged over 10 draws.
    """
    sample_correlations = []
    feature_correlations = []
    with limit_threads():
        for indices in sample_per_class(data.labels, 1):
            samples = data.embeddings[indices[:, 0]]
            sample_correlations.append(_compute_mean_correlation(samples))
            feature_correlations.append(_compute_mean_correlation(samples.T))
    return statistics.mean(sample_correlations), statistics.mean(feature_correlations)
