"""The built-in datasets: scikit-learn's Digits and torchvision's."""

import os
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from filelock import FileLock
from torchvision import datasets

from cdssl_plugin.errors import UserError

ImagesAndLabels = tuple[np.ndarray, np.ndarray]
"""uint8 images of shape (n, height, width, channels), and n labels with -1 for unlabeled."""

# Mean and standard deviation per channel, equal to solo-learn's for the datasets that it has.
DATASET_STATISTICS: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = {
    "digits": ((0.3053,), (0.376,)),
    "mnist": ((0.1307,), (0.3081,)),
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "cifar100": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "stl10": ((0.4914, 0.4823, 0.4466), (0.247, 0.243, 0.261)),
}
IMAGENET_STATISTICS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

# The torchvision class of each dataset, and the subdirectory of the root that it reads.
_TORCHVISION_DATASETS = {
    "mnist": (datasets.MNIST, os.path.join("MNIST", "raw")),
    "cifar10": (datasets.CIFAR10, "cifar-10-batches-py"),
    "cifar100": (datasets.CIFAR100, "cifar-100-python"),
    "stl10": (datasets.STL10, "stl10_binary"),
}
_DIGITS_MAX_VALUE = 16


def _read_digits(train: bool) -> ImagesAndLabels:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    train_indices, test_indices = train_test_split(
        np.arange(len(digits.target)), test_size=0.2, stratify=digits.target, random_state=0
    )
    indices = train_indices if train else test_indices
    images = digits.images[indices, ..., None] * (255 / _DIGITS_MAX_VALUE)
    return images.round().astype(np.uint8), digits.target[indices]


def contains_builtin_dataset(name: str, root: str) -> bool:
    """Return whether `root` contains the files of the torchvision dataset `name`."""
    if name not in _TORCHVISION_DATASETS:
        return False
    _, subdirectory = _TORCHVISION_DATASETS[name]
    return os.path.isdir(os.path.join(root, subdirectory))


def _lock_download(root: str, name: str) -> AbstractContextManager:
    """Return a lock that keeps several ranks from downloading to the same files at once."""
    os.makedirs(root, exist_ok=True)
    if not os.access(root, os.W_OK):
        return nullcontext()
    return FileLock(os.path.join(root, f".{name}.lock"))


def read_builtin_dataset(
    name: str, root: str, *, train: bool, unlabeled: bool = True
) -> ImagesAndLabels:
    """Read one split of a built-in dataset, and download it first if it is missing.

    Args:
        name: "digits", "mnist", "cifar10", "cifar100" or "stl10".
        root: The directory that contains the dataset or receives the download.
        train: Whether to read the training split or the test split.
        unlabeled: Whether to append STL-10's unlabeled images to its training split.
    """
    if name == "digits":
        return _read_digits(train)
    dataset_class, subdirectory = _TORCHVISION_DATASETS[name]
    split_kwargs: dict[str, str | bool] = {"train": train}
    if name == "stl10":
        train_split = "train+unlabeled" if unlabeled else "train"
        split_kwargs = {"split": train_split if train else "test"}
    try:
        with _lock_download(root, name):
            dataset = dataset_class(root, download=True, **split_kwargs)
    except (OSError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise UserError(
            f"{name} is missing and could not be downloaded ({reason}). Unpack it to "
            f"{os.path.abspath(os.path.join(root, subdirectory))}, or set data.train_path to the "
            f"directory that contains {subdirectory}. For a directory of image files, add "
            "data.dataset=custom."
        ) from None
    images = np.asarray(dataset.data)
    if name == "stl10":
        return images.transpose(0, 2, 3, 1), dataset.labels
    if name == "mnist":
        images = images[..., None]
    return images, np.asarray(dataset.targets)
