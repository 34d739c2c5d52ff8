"""The results that the paper reports (arXiv:2501.18875, v1)."""

_METHODS = ("vicreg", "barlow_twins", "simclr", "cdssl")
_PAPER_RESULTS: dict[tuple[str, str], tuple[float | None, ...]] = {
    # Table 2
    ("mnist", "linear_top1"): (93.2, 92.8, 93.9, 93.5),
    ("mnist", "linear_top5"): (99.6, 99.7, 99.7, 99.7),
    ("cifar10", "linear_top1"): (72.4, 72.1, 68.6, 74.67),
    ("cifar10", "linear_top5"): (98.0, 97.9, 95.9, 98.1),
    ("stl10", "linear_top1"): (52.4, 51.3, 50.3, 51.5),
    ("stl10", "linear_top5"): (94.1, 93.1, 93.6, 93.2),
    ("cifar100", "linear_top1"): (45.5, 46.1, 41.9, 47.0),
    ("cifar100", "linear_top5"): (74.8, 75.1, 68.9, 76.6),
    # Table 3
    ("mnist", "sample_correlation"): (0.83, None, None, 0.80),
    ("mnist", "feature_correlation"): (0.40, None, None, 0.36),
    ("cifar100", "sample_correlation"): (0.96, None, None, 0.95),
    ("cifar100", "feature_correlation"): (0.39, None, None, 0.34),
    # Table 4
    ("mnist", "mlp_top1"): (95.90, 94.96, 96.27, 97.24),
    # Table 5, by source and target dataset
    ("mnist", "digits"): (67.7, 66.8, 71.1, 78.3),
    ("cifar10", "stl10"): (65.4, 65.2, 67.8, 70.2),
    ("cifar10", "cifar100"): (18.3, 17.2, 18.6, 21.4),
    ("cifar100", "cifar10"): (57.4, 57.6, 59.3, 62.1),
}


def get_paper_metrics(dataset: str, key: str, transfer: str | None) -> dict[str, float]:
    """Return the paper's values of the metric `key` on `dataset`, by method.

    For the metric `transfer_top1`, `transfer` names the target dataset.
    """
    column = str(transfer) if key == "transfer_top1" else key
    row = _PAPER_RESULTS.get((dataset, column), ())
    return {name: value for name, value in zip(_METHODS, row, strict=False) if value is not None}
