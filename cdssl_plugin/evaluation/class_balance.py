"""The majority baseline and balanced accuracy, which make an accuracy readable."""

import math

from torch import Tensor

_IMBALANCE_RATIO = 1.5
_NOISE_STANDARD_DEVIATIONS = 4


def _get_class_size_range(labels: Tensor) -> tuple[int, int]:
    class_sizes = labels.unique(return_counts=True)[1]
    return int(class_sizes.min()), int(class_sizes.max())


def is_imbalanced(all_labels: Tensor, test_labels: Tensor) -> bool:
    """Return whether the largest class is at least 1.5 times as large as the smallest.

    Among `test_labels` alone, the difference must also exceed the noise of a random split.
    """
    smallest, largest = _get_class_size_range(all_labels)
    if largest >= _IMBALANCE_RATIO * smallest:
        return True
    smallest, largest = _get_class_size_range(test_labels)
    noise = _NOISE_STANDARD_DEVIATIONS * math.sqrt(largest + smallest)
    return largest >= _IMBALANCE_RATIO * smallest and largest - smallest > noise


def compute_majority_accuracy(labels: Tensor) -> float:
    """Return the accuracy, in percent, of always predicting the most frequent of `labels`."""
    return 100 * _get_class_size_range(labels)[1] / len(labels)


def compute_balanced_accuracy(correct: Tensor, labels: Tensor) -> float:
    """Return the mean recall, in percent, over the classes in `labels` (n,).

    `correct` (n,) is 1 where the prediction is correct and 0 elsewhere.
    """
    class_sizes = labels.bincount()
    recalls = labels.bincount(weights=correct.double()) / class_sizes
    return 100 * recalls[class_sizes > 0].mean().item()
