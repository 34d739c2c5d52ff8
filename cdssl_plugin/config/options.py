"""The options that each command accepts in addition to the keys of a pretraining config.

The fields' descriptions are the text of `cdssl COMMAND --help`.
"""

import os
from collections.abc import Mapping
from typing import Any

from pydantic import Field, field_validator

from cdssl_plugin.config.identity import flatten_config
from cdssl_plugin.config.types import (
    Accelerator,
    ArrayLayout,
    BaseConfig,
    CropMode,
    ImageSize,
    NonNegativeInt,
    PathString,
    PositiveInt,
    Seed,
    ValueRange,
)
from cdssl_plugin.config.validation import get_config_keys, validate_model
from cdssl_plugin.errors import UserError, find_closest_match, format_unknown_name

_DATA_KEYS = [key for key in get_config_keys() if key.startswith("data.")]
EVALUATION_KEYS = (
    *(key for key in _DATA_KEYS if key != "data.image_size_range"),
    "recipe",
    "probe.epochs",
    "probe.extended",
    "knn_eval.k",
    "accelerator",
    "devices",
    "seed",
)
"""The keys of a pretraining config that affect an evaluation."""


class CompareOptions(BaseConfig):
    """The options of `cdssl compare`."""

    methods: list[str] = Field(
        default=["cdssl", "vicreg", "barlow_twins", "simclr"],
        min_length=1,
        description="built-in methods (also byol and lejepa), your module.Class, YAML files, "
        "variants such as cdssl:weights.cdf=0 or cdssl:optimizer.batch_size=256:label=NAME, "
        "or pretrained models to evaluate without training",
    )
    seeds: list[Seed] = Field(
        default=[0, 1, 2], min_length=1, description="each method is trained once for each seed"
    )
    transfer: str | None = Field(
        default=None,
        description="the recipe of a second dataset to evaluate on; digits by default for MNIST",
    )
    output_dir: PathString | None = Field(
        default=None, description="the directory for the runs and the report"
    )

    @field_validator("seeds")
    @classmethod
    def _check_distinct_seeds(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError(f"{seeds} repeats a seed, which would understate the variance")
        return seeds


class TuneOptions(BaseConfig):
    """The options of `cdssl tune`."""

    trials: PositiveInt = Field(default=30, description="the number of training runs")
    output_dir: PathString | None = Field(
        default=None, description="the directory for the study, tuned.yaml and radar.png"
    )


class EvaluateOptions(BaseConfig):
    """The options of `cdssl eval`."""

    transfer: str | None = Field(
        default=None, description="the recipe of a second dataset to evaluate on"
    )
    score_seen: bool = Field(
        default=False, description="also evaluate on images that the encoder was trained on"
    )
    output_dir: PathString | None = Field(
        default=None, description="write results.json and report.html to this directory"
    )


class LinearOptions(BaseConfig):
    """The keys of the files in scripts/linear."""

    pretrained_feature_extractor: PathString
    pretrained_on: str | None = None
    recipe: str | None = None
    data: dict[str, Any] = Field(default_factory=dict)
    knn_eval: dict[str, Any] = Field(default_factory=dict)
    max_epochs: PositiveInt
    accelerator: str
    score_seen: bool = False
    output_dir: PathString | None = None

    def get_evaluation_overrides(self, pretraining_config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the dotted keys for `evaluate`, given the checkpoint's `pretraining_config`."""
        dataset = pretraining_config.get("data", {}).get("dataset")
        if self.pretrained_on not in (None, dataset) and dataset != "custom":
            raise UserError(
                f"this config is for a checkpoint from {self.pretrained_on}, not {dataset}. "
                f"To probe it anyway, use --config-name cdssl.yaml recipe={self.recipe}"
            )
        sections = self.model_dump(include={"recipe", "data", "knn_eval", "accelerator"})
        values = flatten_config(sections, lists=False)
        overrides = {key: value for key, value in values.items() if value is not None}
        overrides["probe.epochs"] = self.max_epochs
        return validate_evaluation_overrides(overrides)


class ExportOptions(BaseConfig):
    """The options of `cdssl export`."""

    output: PathString = Field(description="a directory for safetensors, or a file ending in .onnx")
    overwrite: bool = Field(default=False, description="replace existing files")


class EmbedOptions(BaseConfig):
    """The options of `cdssl embed`."""

    images: PathString = Field(description="a directory, an image, or a .csv, .npy or .npz file")
    output: PathString = Field(description="a .npz file for the arrays `embeddings` and `paths`")
    image_size: ImageSize | None = Field(
        default=None, description="the input size in pixels; by default the encoder's"
    )
    crop_mode: CropMode | None = Field(
        default=None,
        description="center crops a wide image, squash resizes each edge and border pads; "
        "by default the encoder's",
    )
    value_range: ValueRange | None = Field(
        default=None, description="[black,white] of images that are not 8-bit"
    )
    layout: ArrayLayout | None = Field(
        default=None, description="channels_first or channels_last, if an array's shape fits both"
    )
    skip_corrupt: bool = Field(default=False, description="omit images that cannot be decoded")
    overwrite: bool = Field(default=False, description="replace an existing output")
    accelerator: Accelerator = Field(default="auto", description="cpu, gpu, cuda or mps")
    num_workers: NonNegativeInt | None = Field(
        default=None, description="the number of processes that decode images"
    )


def _to_yaml_value(value: Any) -> Any:
    """Convert NumPy scalars, paths, tuples and ranges to types that OmegaConf can store."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, tuple | range):
        return list(value)
    return value.item() if hasattr(value, "item") else value


def normalize_overrides(keyword_arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert keyword arguments to dotted keys. `data.` and `optimizer.` may be omitted."""
    valid_keys = get_config_keys()
    overrides = {}
    for key, value in flatten_config(keyword_arguments, lists=False).items():
        candidates = (key, f"data.{key}", f"optimizer.{key}")
        full_key = next((candidate for candidate in candidates if candidate in valid_keys), key)
        overrides[full_key] = _to_yaml_value(value)
    return overrides


def split_command_options[Options: BaseConfig](
    options_class: type[Options], overrides: Mapping[str, Any]
) -> tuple[Options, dict[str, Any]]:
    """Separate a command's options from the config keys in `overrides`.

    A misspelled key goes to the side that has its closest match, so that the error suggests it.

    Returns:
        The validated options, and the remaining overrides.
    """
    valid_keys = [*options_class.model_fields, *get_config_keys()]
    option_values = {}
    remaining_overrides = {}
    for key, value in overrides.items():
        if "." not in key and find_closest_match(key, valid_keys) in options_class.model_fields:
            option_values[key] = value
        else:
            remaining_overrides[key] = value
    return validate_model(options_class, option_values), remaining_overrides


def validate_evaluation_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `overrides`. Raise `UserError` for a key outside `EVALUATION_KEYS`."""
    for key in overrides:
        if key not in EVALUATION_KEYS:
            raise UserError(format_unknown_name("key", key, EVALUATION_KEYS))
    return dict(overrides)
