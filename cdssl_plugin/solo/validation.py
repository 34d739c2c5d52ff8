"""Rejects settings and data that solo-learn would ignore, misread or fail on.

Each error names `native_command`, the `cdssl` command that supports them.
"""

import os
import unicodedata

import torchmetrics

from cdssl_plugin.config.augmentations import AffineConfig
from cdssl_plugin.config.schema import Config, DataConfig
from cdssl_plugin.data.statistics import DatasetStats
from cdssl_plugin.errors import UserError, format_list
from cdssl_plugin.models.pretrained import get_weights_source
from cdssl_plugin.solo.args import LARGE_CROP_COUNT

KNN_ERROR_MESSAGE = (
    "solo-learn's kNN needs torchmetrics below 0.12; use `cdssl eval checkpoint=FILE`"
)
_SUPPORTED_METHODS = ("cdssl", "vicreg", "barlow_twins", "simclr")
_TORCHVISION_EXTENSIONS = (
    ".jpg",
    ".jpeg",
    ".png",
    ".ppm",
    ".bmp",
    ".pgm",
    ".tif",
    ".tiff",
    ".webp",
)


def _raise_if_used(features: dict[str, object], native_command: str) -> None:
    """Raise for the first of the unsupported `features` whose value is truthy."""
    for feature, is_used in features.items():
        if is_used:
            raise UserError(f"solo-learn does not support {feature}. Use `{native_command}`")


def check_readable_data(data: DataConfig, native_command: str) -> None:
    """Raise `UserError` if solo-learn's loaders cannot read the images and labels of `data`."""
    features: dict[str, object] = {
        f"data.dataset={data.dataset}": data.dataset in ("digits", "mnist"),
        "data.labels_path": data.labels_path,
        "data.group_column": data.group_column,
        "data.group_level": data.group_level,
    }
    for path in (data.train_path, data.val_path):
        if path and data.format != "h5":
            features[f"a file in place of a directory, got {path}"] = os.path.isfile(path)
    _raise_if_used(features, native_command)


def check_supported_config(config: Config, native_command: str) -> None:
    """Raise `UserError` if solo-learn cannot run `config` as the native backend would."""
    if config.knn_eval.enabled and not torchmetrics.__version__.startswith("0."):
        raise UserError(KNN_ERROR_MESSAGE)
    check_readable_data(config.data, native_command)
    views = config.augmentations
    is_subset = config.data.fraction not in (None, -1, 1)
    is_baseline = config.method != "cdssl"
    has_backbone_loss = config.method_kwargs["backbone_weight"]
    has_small_crops = len(config.views) > LARGE_CROP_COUNT
    features: dict[str, object] = {
        f"method={config.method} with our options": config.method not in _SUPPORTED_METHODS,
        "adapting pretrained weights": get_weights_source(config.backbone) or config.adapt.enabled,
        "max_minutes, or a run without max_epochs": config.max_minutes or not config.max_epochs,
        "a teacher": config.teacher,
        "continue_from": config.continue_from,
        "head=false": not config.head,
        "backbone_weight for its own methods": is_baseline and has_backbone_loss,
        "more than two views for its own methods": is_baseline and has_small_crops,
        "augmentations.affine": any(view.affine != AffineConfig() for view in views),
        "augmentations.vertical_flip": any(view.vertical_flip.prob for view in views),
        "data.fraction for a built-in dataset": config.data.is_builtin and is_subset,
        "data.value_range": config.data.value_range,
        "data.skip_corrupt": config.data.skip_corrupt,
        "data.evaluate_on": config.data.evaluate_on != "test",
    }
    _raise_if_used(features, native_command)
    last_epoch = (config.max_epochs or 0) - 1
    if last_epoch % config.checkpoint.frequency:
        raise UserError(
            f"with checkpoint.frequency={config.checkpoint.frequency} and "
            f"max_epochs={config.max_epochs}, solo-learn would not save the last epoch"
        )


def check_image_folder(
    stats: DatasetStats, data: DataConfig, batch_size: int, native_command: str
) -> bool:
    """Raise `UserError` if solo-learn would misread the directory that `stats` describes.

    Returns:
        The value of solo-learn's `data.no_labels`: whether it must read the directory as flat.
    """
    image_folder = stats.source.image_folder
    assert image_folder is not None
    if stats.is_high_bit_depth or stats.channels != 3:
        raise UserError(f"solo-learn reads every image as 8-bit RGB. Use `{native_command}`")
    image_paths = image_folder.paths
    class_names = set(image_folder.get_class_names()) - {None}
    entries = list(os.scandir(image_folder.root))
    top_level_paths = {entry.path for entry in entries}
    is_flat = data.no_labels or not class_names
    if is_flat:  # solo-learn opens every entry as an image.
        unexpected_paths = top_level_paths.difference(image_paths)
    else:  # solo-learn treats every subdirectory as a class, and skips files at the top level.
        image_folder.raise_if_not_class_directories()
        unexpected_paths = top_level_paths.intersection(image_paths)
        unexpected_paths.update(
            entry.path
            for entry in entries
            if entry.is_dir() and unicodedata.normalize("NFC", entry.name) not in class_names
        )
        unexpected_paths.update(
            path for path in image_paths if not path.lower().endswith(_TORCHVISION_EXTENSIONS)
        )
    if unexpected_paths:
        raise UserError(
            f"solo-learn would misread these entries:{format_list(sorted(unexpected_paths), 5)}\n"
            f"Move them, or use `{native_command}`"
        )
    image_count = int(len(image_paths) * abs(data.fraction or 1))  # A fraction of -1 means all.
    if image_count < batch_size:
        raise UserError(
            f"optimizer.batch_size={batch_size} exceeds the {image_count} images in "
            f"data.train_path={data.train_path}"
        )
    return is_flat
