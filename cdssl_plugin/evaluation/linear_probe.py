"""The linear probe: logistic regression with a weight decay that is selected on held-out rows."""

import math

import torch
from scipy.special import chdtrc
from torch import Tensor
from torch.nn.functional import pad

from cdssl_plugin.evaluation.features import LabeledEmbeddings, assign_folds, standardize_features_
from cdssl_plugin.evaluation.logistic_regression import LogisticRegression
from cdssl_plugin.evaluation.runtime import limit_threads, track_progress

WEIGHT_DECAYS = (3000.0, 300.0, 30.0, 3.0, 0.3)
"""Descending, so that each fit starts from the solution of the previous one."""
_DEFAULT_WEIGHT_DECAY = 30.0
_FOLD_COUNT = 5
_MIN_VALIDATION_ROWS = 1000
_MAX_SELECTION_LOGITS = 2**20
_SELECTION_ROWS = 15_000
_SELECTION_ROWS_PER_CLASS = 100
_WEAK_BIAS_SCALE = 1.0
_FREE_BIAS_SCALE = 10.0
_IMBALANCE_P_VALUE = 0.01
_LOGIT_SCALES = [2 ** (exponent / 2) for exponent in range(-6, 13)]


def _select_bias_scale(labels: Tensor) -> float:
    """Return the value of the constant feature. A larger value exempts the bias from weight decay.

    The bias learns the class frequencies. That helps if they differ significantly, by a chi-square
    test, and costs about a point at 100 labels if they differ only by chance.
    """
    class_sizes = labels.unique(return_counts=True)[1].double()
    statistic = (class_sizes - class_sizes.mean()).square().sum() / class_sizes.mean()
    p_value = chdtrc(len(class_sizes) - 1, statistic.item())
    return _FREE_BIAS_SCALE if p_value < _IMBALANCE_P_VALUE else _WEAK_BIAS_SCALE


def _split_validation(data: LabeledEmbeddings, num_classes: int) -> list[tuple[Tensor, Tensor]]:
    """Return the training and validation indices of as many folds as a stable selection needs.

    The weight decay applies to the summed loss, so its best value changes little with the number
    of rows, and a subset of a large dataset is enough to select it.
    """
    folds = assign_folds(data, _FOLD_COUNT)
    order = torch.randperm(len(folds), generator=torch.Generator().manual_seed(0))
    rows = order[: max(_SELECTION_ROWS, _SELECTION_ROWS_PER_CLASS * num_classes)]
    fold_indices = folds[rows].unique()
    if len(fold_indices) < 2:
        return []
    max_fold_count = max(1, _MAX_SELECTION_LOGITS // (len(rows) * num_classes))
    splits = []
    validation_count = 0
    for fold_index in fold_indices[:max_fold_count]:
        is_validation = folds[rows] == fold_index
        splits.append((rows[~is_validation], rows[is_validation]))
        validation_count += int(is_validation.sum())
        if validation_count >= _MIN_VALIDATION_ROWS:
            break
    return splits


def _compute_calibrated_loss(logits: Tensor, labels: Tensor) -> float:
    """Return the cross-entropy of `logits` (classes, n) at their best temperature.

    It ranks classifiers as their accuracy does, with far less noise.
    """
    margins = logits - logits.gather(0, labels[None])
    losses = [(scale * margins).logsumexp(dim=0).mean() for scale in _LOGIT_SCALES]
    return torch.stack(losses).min().item()


def _interpolate_weight_decay(losses: list[float], best_index: int) -> float:
    """Return the minimum of the parabola through the best loss and its neighbors, in log space."""
    weight_decay = WEIGHT_DECAYS[best_index]
    if not 0 < best_index < len(losses) - 1:
        return weight_decay
    before, best, after = losses[best_index - 1 : best_index + 2]
    offset = (before - after) / (2 * (before - 2 * best + after))
    return weight_decay * (WEIGHT_DECAYS[best_index + 1] / weight_decay) ** offset


def _fit_linear_probe(data: LabeledEmbeddings, num_classes: int, max_iterations: int) -> Tensor:
    """Select the weight decay, then return the weight that is fitted to all rows of `data`."""
    features = data.embeddings
    splits = _split_validation(data, num_classes)
    if not splits:  # a single group leaves nothing to validate on
        solver = LogisticRegression(features, data.labels, num_classes)
        solver.fit(_DEFAULT_WEIGHT_DECAY, max_iterations)
        return solver.get_weight()

    solvers = [
        LogisticRegression(features[rows], data.labels[rows], num_classes) for rows, _ in splits
    ]
    validation_features = [features[rows] for _, rows in splits]
    validation_labels = torch.cat([data.labels[rows] for _, rows in splits]).to(features.device)
    losses: list[float] = []
    best_index = 0
    for weight_decay in track_progress(WEIGHT_DECAYS, len(WEIGHT_DECAYS), "Linear probe"):
        logits = []
        for solver, held_out in zip(solvers, validation_features, strict=True):
            solver.fit(weight_decay, math.ceil(max_iterations / 2))
            weight = solver.get_weight()
            logits.append(weight @ held_out.T)
        losses.append(_compute_calibrated_loss(torch.cat(logits, dim=1), validation_labels))
        if len(losses) > 1 and losses[-1] >= losses[best_index]:
            break
        best_index = len(losses) - 1
        best_weight = weight

    solver = LogisticRegression(features, data.labels, num_classes, solvers[0].covariance)
    solver.set_weight(best_weight)
    solver.fit(_interpolate_weight_decay(losses, best_index), max_iterations)
    return solver.get_weight()


@torch.no_grad()
def predict_linear_probe(
    train: LabeledEmbeddings, test: Tensor, num_classes: int, epochs: int
) -> Tensor:
    """Fit the linear probe (Table 2) on the device of the embeddings, and classify `test`.

    Args:
        train: The labeled embeddings, of shape (n, features).
        test: Embeddings of shape (m, features). They take no part in any selection.
        num_classes: The number of classes.
        epochs: The maximum number of solver iterations, each of which is one pass over `train`.

    Returns:
        Logits of shape (m, num_classes).
    """
    with limit_threads(train.embeddings.numel()):
        features = pad(train.embeddings, (0, 1))
        test = pad(test, (0, 1))
        standardize_features_(features, test)
        features[:, -1] = test[:, -1] = _select_bias_scale(train.labels)
        weight = _fit_linear_probe(train._replace(embeddings=features), num_classes, epochs)
        return (weight @ test.T).T
