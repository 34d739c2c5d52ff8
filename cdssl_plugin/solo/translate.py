"""Translates our configs to solo-learn's conventions, so that a file means the same run in both.

solo-learn scales the learning rate, counts `devices` with `len`, passes unresolved values to
Lightning, and resumes any run of the same name. Hydra has no hook between composing a config and
calling the app, so the translation runs when solo-learn first reads a key. See scripts/solo.
"""

import inspect
import math
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from omegaconf import DictConfig, open_dict
from pytorch_lightning import Trainer

from cdssl_plugin.checkpoint.io import Checkpoint
from cdssl_plugin.config.identity import get_solo_settings, hash_settings
from cdssl_plugin.config.loading import find_method_config_file, to_container
from cdssl_plugin.config.options import LinearOptions
from cdssl_plugin.config.schema import Config, DataConfig
from cdssl_plugin.config.validation import validate_config, validate_model
from cdssl_plugin.data.evaluation_config import build_evaluation_config
from cdssl_plugin.data.sources import ImageSource
from cdssl_plugin.data.statistics import DatasetStats
from cdssl_plugin.errors import UserError
from cdssl_plugin.methods import resolve_method_options
from cdssl_plugin.models.backbones import get_patch_size, has_fixed_size
from cdssl_plugin.models.factory import build_encoder, resolve_image_size
from cdssl_plugin.models.from_checkpoint import load_checkpoint_encoder
from cdssl_plugin.solo import validation
from cdssl_plugin.solo.args import LARGE_CROP_COUNT, get_solo_backbone_config
from cdssl_plugin.utils.device import resolve_device, resolve_device_count, resolve_precision
from cdssl_plugin.utils.workers import resolve_num_workers

ConfigValues = dict[str, Any]

# Constants in solo-learn's code.
_EVALUATION_SIZES = {"cifar10": 32, "cifar100": 32, "stl10": 96}
_DEFAULT_EVALUATION_SIZE = 224
_LR_REFERENCE_BATCH_SIZE = 256
_MIN_PROBE_CLASS_COUNT = 5  # Its probe always computes the top-5 accuracy.

_SOLO_ONLY_KEYS = (
    "auto_resume.max_hours",
    "knn_eval.distance_func",
    "scheduler.interval",
    "dali",
    "optimizer.exclude_bias_n_norm_wd",
    "auto_umap",
    "debug_augmentations",
)
_RESOLVER_KEYS = (("checkpoint", "frequency"), ("auto_resume", "max_hours"))


def create_translating_resolver(
    translate: Callable[[ConfigValues], ConfigValues],
) -> Callable[..., int]:
    """Return an OmegaConf resolver that applies `translate` to the whole config, once."""

    def resolve(value: int, *, _root_: DictConfig) -> int:
        # Replace each `${cdssl.KIND:N}` by N, so that reading the config does not recurse.
        for section, key in _RESOLVER_KEYS:
            unresolved = str(to_container(_root_[section], resolve=False)[key])
            if unresolved.startswith("${cdssl."):
                _root_[section][key] = int(unresolved.partition(":")[2].rstrip("}"))
        try:
            translated = translate(to_container(_root_))
        except UserError as error:
            sys.exit(f"error: {error}")  # OmegaConf would wrap an exception in its own.
        with open_dict(_root_):
            _root_.update(translated)
        return value

    return resolve


def _get_evaluation_size(data: DataConfig) -> int:
    return _EVALUATION_SIZES.get(data.dataset, _DEFAULT_EVALUATION_SIZE)


def _create_dataset_stats(data: DataConfig) -> DatasetStats:
    """Describe the training images. Those outside a directory are 8-bit RGB of a known size."""
    if data.train_path is None:
        raise UserError("data.train_path=DIR is required")
    if data.is_builtin or data.format == "h5":
        size = _get_evaluation_size(data)
        return DatasetStats(ImageSource.from_images(np.zeros((1, size, size, 3), np.uint8)))
    return DatasetStats(ImageSource.from_images(data.train_path))


def _hash_files(source: ImageSource) -> str:
    hasher = xxhash.xxh3_64()
    for path in source.image_folder.paths if source.image_folder else ():
        hasher.update(Path(path).read_bytes())
    return hasher.hexdigest()


def _translate_data(
    data: DataConfig, stats: DatasetStats, batch_size: int, native_command: str
) -> ConfigValues:
    values = data.model_dump()
    values["num_workers"] = resolve_num_workers(data.num_workers)
    values["fraction"] = -1 if data.fraction in (None, 1) else data.fraction
    if data.is_builtin:
        values["val_path"] = data.val_path or data.train_path
    elif stats.source.image_folder:
        values["no_labels"] = validation.check_image_folder(stats, data, batch_size, native_command)
    return values


def _resolve_trainer_keys(values: ConfigValues) -> None:
    """Replace `auto` and null in `values` by what Lightning's Trainer accepts."""
    device = resolve_device(values["accelerator"])
    device_count = resolve_device_count(values["devices"], device)
    is_cuda = device.type == "cuda"
    is_distributed = device_count * values["num_nodes"] > 1
    if not (is_cuda and isinstance(values["devices"], list)):
        values["devices"] = str(device_count)  # A string has a `len`, and is valid on a CPU.
    values["accelerator"] = device.type
    values["strategy"] = "ddp" if is_distributed else "auto"
    values["sync_batchnorm"] = values.get("sync_batchnorm", False) and is_distributed and is_cuda
    values["precision"] = resolve_precision(values["precision"], device)
    values["max_steps"] = values["max_steps"] or -1
    values["checkpoint"]["dir"] = values["output_dir"] or values["checkpoint"]["dir"]
    values.setdefault("default_root_dir", values["checkpoint"]["dir"])


def _cancel_learning_rate_scaling(values: ConfigValues) -> None:
    """Divide the learning rates in `values` by the factors that solo-learn multiplies them by."""
    optimizer = values["optimizer"]
    print(f"Effective learning rate {optimizer['lr']:g}")
    accumulation = values.get("accumulate_grad_batches", 1)
    global_batch_size = optimizer["batch_size"] * len(values["devices"]) * values["num_nodes"]
    batch_scale = global_batch_size / _LR_REFERENCE_BATCH_SIZE
    optimizer["lr"] /= batch_scale * accumulation
    if "classifier_lr" in optimizer:
        classifier_scale = batch_scale if values["data"]["val_path"] else 1
        optimizer["classifier_lr"] /= accumulation * classifier_scale


def _pop_keys(values: ConfigValues, dotted_keys: Collection[str]) -> ConfigValues:
    """Remove those of `dotted_keys` that the nested `values` contain, and return them."""
    removed = {}
    for key in dotted_keys:
        section_name, _, name = key.rpartition(".")
        section = values.get(section_name, {}) if section_name else values
        if name in section:
            removed[key] = section.pop(name)
    return removed


def _restore_keys(values: ConfigValues, removed: ConfigValues) -> None:
    """Insert the result of `_pop_keys` into `values`."""
    for key, value in removed.items():
        section_name, _, name = key.rpartition(".")
        section = values[section_name] if section_name else values
        section[name] = value


class _EncoderSettings(NamedTuple):
    """The `backbone` section for solo-learn, and the input that this backbone expects."""

    backbone: ConfigValues
    image_size: int
    patch_size: int
    normalization: ConfigValues


def _translate_encoder(
    config: Config, stats: DatasetStats, native_backbones: Collection[str], native_command: str
) -> _EncoderSettings:
    data = config.data
    name = config.backbone.name
    if name in native_backbones and not name.startswith(("resnet", "vit", "swin")):
        image_size = resolve_image_size(config, stats, 1, is_configured=True)
        return _EncoderSettings(config.backbone.model_dump(), image_size, 1, {})

    encoder = build_encoder(
        config, stats, None, pretrained=False, is_size_configured=bool(data.image_size)
    )
    preprocessing = encoder.preprocessing
    if preprocessing.channels != 3:
        raise UserError(f"solo-learn reads every image as RGB. Use `{native_command}`")
    has_validation = data.is_builtin or (data.val_path and not data.no_labels)
    evaluation_size = _get_evaluation_size(data)
    if (
        has_validation
        and has_fixed_size(encoder.spec.name)
        and preprocessing.size != evaluation_size
    ):
        raise UserError(
            f"solo-learn validates at {evaluation_size} px, and {name} is built for "
            f"{preprocessing.size} px. Omit data.val_path, or use `{native_command}`"
        )
    return _EncoderSettings(
        backbone=get_solo_backbone_config(encoder.spec, data.dataset),
        image_size=preprocessing.size,
        patch_size=get_patch_size(encoder.backbone),
        normalization={"mean": list(preprocessing.mean), "std": list(preprocessing.std)},
    )


def _translate_views(config: Config, encoder: _EncoderSettings) -> list[ConfigValues]:
    """Return `augmentations` with one entry for each view.

    solo-learn requires exactly two views with the first one's `crop_size`. Further views give
    their size as a pair, which has the same effect but compares unequal to a number.
    """
    views = []
    for index, view_config in enumerate(config.views):
        size = view_config.get_crop_size(encoder.image_size, encoder.patch_size)
        view = view_config.model_dump(exclude_none=True)
        view.update(encoder.normalization)
        view["crop_size"] = size if index < LARGE_CROP_COUNT else [size, size]
        view["num_crops"] = 1
        views.append(view)
    if views[0]["crop_size"] != views[1]["crop_size"]:
        raise UserError(
            "solo-learn needs the same crop_size for the first two views, "
            f"got {views[0]['crop_size']} and {views[1]['crop_size']}"
        )
    return views


def _round_warmup_epochs(config: Config) -> int:
    """Return whole epochs: if a warm-up ends between two steps, solo-learn's rate can stay at 0."""
    warmup_epochs = config.scheduler.get_warmup_epochs(config.max_epochs or 0)
    if config.scheduler.warmup_epochs is None:
        return round(warmup_epochs)
    return math.ceil(warmup_epochs)


def translate_pretrain(values: ConfigValues, native_backbones: Collection[str]) -> ConfigValues:
    """Translate a pretraining config for solo-learn's main_pretrain.py.

    Args:
        values: The nested config, which may also have keys of solo-learn and Lightning's Trainer.
        native_backbones: The names of solo-learn's own backbones.
    """
    trainer_keys = inspect.signature(Trainer.__init__).parameters.keys()
    trainer_only_keys = trainer_keys - {*Config.model_fields, "strategy"}
    passthrough = _pop_keys(values, [*_SOLO_ONLY_KEYS, *trainer_only_keys])
    config = resolve_method_options(validate_config(values))
    config_name = find_method_config_file(config.method).name
    native_command = f"cdssl pretrain --config-name {config_name} recipe={config.recipe.name}"
    validation.check_supported_config(config, native_command)

    stats = _create_dataset_stats(config.data)
    encoder = _translate_encoder(config, stats, native_backbones, native_command)
    data = config.data.model_copy(update={"image_size": encoder.image_size})
    config = config.model_copy(update={"data": data})

    translated = config.model_dump()
    translated["backbone"] = encoder.backbone
    translated["augmentations"] = _translate_views(config, encoder)
    translated["data"] = _translate_data(data, stats, config.optimizer.batch_size, native_command)
    translated["scheduler"]["warmup_epochs"] = _round_warmup_epochs(config)
    identity = [get_solo_settings(config), config.devices, passthrough, _hash_files(stats.source)]
    translated["name"] += f"-{config.recipe.name}-{hash_settings(identity)}"
    _restore_keys(translated, passthrough)
    _resolve_trainer_keys(translated)
    _cancel_learning_rate_scaling(translated)
    return translated


def translate_linear(values: ConfigValues) -> ConfigValues:
    """Translate a config of scripts/linear for solo-learn's main_linear.py."""
    option_values = {key: values[key] for key in LinearOptions.model_fields if key in values}
    options = validate_model(LinearOptions, option_values)
    checkpoint_path = options.pretrained_feature_extractor
    native_command = f"cdssl linear pretrained_feature_extractor={checkpoint_path}"
    # Loading here rejects mismatched weights, which solo-learn would skip silently.
    encoder = load_checkpoint_encoder(Checkpoint.open(checkpoint_path))
    preprocessing = encoder.preprocessing
    overrides = options.get_evaluation_overrides(encoder.config)
    data = build_evaluation_config(encoder.config, overrides).to_config().data
    validation.check_readable_data(data, native_command)

    stats = _create_dataset_stats(data)
    data_values = _translate_data(data, stats, values["optimizer"]["batch_size"], native_command)
    class_count = len(set(stats.source.labels or ()) - {None})
    has_too_few_classes = stats.source.image_folder and class_count < _MIN_PROBE_CLASS_COUNT
    has_test_labels = data_values["val_path"] and not data_values["no_labels"]
    if preprocessing.channels != 3 or has_too_few_classes or not has_test_labels:
        raise UserError(
            f"solo-learn's probe needs an RGB encoder, at least {_MIN_PROBE_CLASS_COUNT} classes "
            f"and data.val_path. Use `{native_command}`"
        )
    if not data.is_builtin and preprocessing.size != _DEFAULT_EVALUATION_SIZE:
        print(
            f"solo-learn probes a directory at {_DEFAULT_EVALUATION_SIZE} px. "
            f"For {preprocessing.size} px, use `{native_command}`"
        )
    values["data"] = data_values
    values["backbone"] = get_solo_backbone_config(encoder.spec, data.dataset)
    values["pretrain_method"] = encoder.config.get("method")
    _resolve_trainer_keys(values)
    _cancel_learning_rate_scaling(values)
    return values
