"""Synthetic results for the report tests."""

SPECIAL_NAME = r"=<b>a_b & 100% {x}^~#$1$\</b>"
"""A method name with characters that are special in HTML, CSV, LaTeX and matplotlib."""


def create_records(key="knn_top1", **values_by_row):
    return {row: [{key: value} for value in values] for row, values in values_by_row.items()}


def create_record(accuracy, balanced_accuracy):
    return {
        "linear_top1": accuracy,
        "linear_top5": None,
        "knn_top1": accuracy - 1,
        "balanced_accuracy": balanced_accuracy,
        "majority_top1": 80.0,
        "majority_balanced_accuracy": 50.0,
        "rankme": 12.0,
    }


def create_results():
    """Return the results of a comparison with two seeds, on uneven classes."""
    return {
        "command": "cdssl compare",
        "date": "2027-01-01",
        "versions": {"python": "3.15.0"},
        "hardware": "CPU",
        "recipe": "custom",
        "dataset": "custom",
        "transfer": None,
        "title": "images",
        "backbone": "small_cnn",
        "image_size": 16,
        "train_images": 900,
        "test_images": 100,
        "knn_k": 20,
        "protocol": {"scored_images": 100, "cross_validated": False, "side": "test"},
        "seeds": [0, 1],
        "configs": {"cdssl": {"seed": 0}},
        "methods": {
            "cdssl": [create_record(95.0, 90.0), create_record(95.5, 91.0)],
            SPECIAL_NAME: [{"diverged": "the loss is NaN"}] * 2,
            "untrained": [create_record(81.0, 55.0), create_record(82.0, 56.0)],
        },
        "losses": {"cdssl": "CDSSL, Table 6"},
        "differences": {"cdssl": {"head": True}, SPECIAL_NAME: {"head": False}},
    }
