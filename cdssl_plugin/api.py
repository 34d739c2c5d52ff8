"""The Python API. Each function validates its config keys before it imports torch.

`keys` are those of scripts/pretrain/defaults.yaml, in any of three forms: nested, as in
`optimizer={"lr": 0.01}`; dotted, as in `**{"optimizer.lr": 0.01}`; or, for `data` and `optimizer`,
without the prefix, as in `lr=0.01`. Invalid input raises `UserError`, a `ValueError`.
"""

import os
import shlex
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.config.loading import find_config_file
from cdssl_plugin.config.options import (
    CompareOptions,
    EvaluateOptions,
    TuneOptions,
    normalize_overrides,
    split_command_options,
    validate_evaluation_overrides,
)
from cdssl_plugin.config.schema import DataConfig
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.io import raise_if_exists
from cdssl_plugin.utils.process_state import ignore_missing_matplotlib_backend

if TYPE_CHECKING:
    from torch import nn

    from cdssl_plugin.commands.pretrain import Run
    from cdssl_plugin.data.datamodule import DataModule
    from cdssl_plugin.data.labels import GroupInput, LabelInput
    from cdssl_plugin.data.sources import ImageInput
    from cdssl_plugin.models.encoder import Encoder

PathLike = str | os.PathLike

command_line: list[str] = []
"""The arguments of the running `cdssl` command, which reports display. Empty in a Python call."""


def _preserve_process_state[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Keep the libraries that `function` imports from changing the caller's warning filters."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with warnings.catch_warnings(), ignore_missing_matplotlib_backend():
            # data.decoding enforces its own limit on the number of pixels.
            warnings.filterwarnings("ignore", ".*decompression bomb")
            return function(*args, **kwargs)

    return wrapper


def _format_command(function_name: str) -> str:
    """Return the command line or the Python call that a report names as its source."""
    if command_line:
        return shlex.join(["cdssl", *command_line])
    return f"cdssl_plugin.{function_name}(...)"


def _get_method_name(method: object) -> str:
    """Return `module.Class` for a `Method` subclass, and a name or path as a string."""
    return f"{method.__module__}.{method.__name__}" if isinstance(method, type) else str(method)


@dataclass
class _InMemoryInputs:
    """The arguments of a call that a config cannot represent.

    Attributes:
        data_arguments: Images, labels and groups, as keyword arguments of `DataModule`.
        module: The user's own backbone.
        teacher: The user's own teacher, as a module or an `Encoder`.
    """

    data_arguments: dict[str, Any] = field(default_factory=dict)
    module: object = None
    teacher: object = None

    def create_data_module(self, *, include_unlabeled: bool = True) -> "DataModule":
        """Create the `DataModule`. `include_unlabeled` applies to a built-in dataset."""
        from torch import nn

        from cdssl_plugin.data.datamodule import DataModule
        from cdssl_plugin.models.encoder import Encoder

        if isinstance(self.module, Encoder):
            raise UserError("to start from an Encoder, pass the path of its checkpoint as `model`")
        if not isinstance(self.module, nn.Module | None):
            raise UserError(
                f"model must be a name, a path or an nn.Module, got {type(self.module).__name__}"
            )
        if not isinstance(self.teacher, nn.Module | None):
            raise UserError(
                f"teacher must be a name, a path or an nn.Module, got {type(self.teacher).__name__}"
            )
        return DataModule(
            module=self.module,
            teacher=self.teacher,
            include_unlabeled=include_unlabeled,
            **self.data_arguments,
        )


def _is_data_section(data: object) -> bool:
    """Return whether `data` is the config section of that name, and not a dict of images."""
    if not isinstance(data, dict):
        return False
    return not data or not data.keys().isdisjoint(DataConfig.model_fields)


def _split_arguments(
    keys: Mapping[str, Any],
    data: "ImageInput",
    *,
    labels: "LabelInput",
    groups: "GroupInput",
    val_data: "ImageInput" = None,
    model: "PathLike | nn.Module | None" = None,
) -> tuple[dict[str, Any], _InMemoryInputs]:
    """Split the arguments of a call into dotted config keys and in-memory objects.

    Paths become config keys, so that a checkpoint records them.
    """
    if _is_data_section(data):
        keys = {"data": data, **keys}
        data = None
    inputs = _InMemoryInputs()
    teacher = keys.get("teacher")
    if not isinstance(teacher, PathLike | None):
        inputs.teacher = teacher
        keys = {**keys, "teacher": f"module:{type(teacher).__name__}"}
    overrides = normalize_overrides(keys)
    for value, path_key, argument_name in (
        (data, "data.train_path", "images"),
        (val_data, "data.val_path", "test_images"),
        (labels, "data.labels_path", "labels"),
    ):
        if isinstance(value, PathLike):
            overrides[path_key] = os.fspath(value)
        elif value is not None:
            overrides[path_key] = None
            inputs.data_arguments[argument_name] = value
    if groups is not None:
        inputs.data_arguments["groups"] = groups
    if data is not None:
        overrides.setdefault("data.dataset", "custom")

    if isinstance(model, PathLike):
        overrides["backbone.name"] = os.fspath(model)
    elif model is not None:
        overrides["backbone.name"] = f"module:{type(model).__name__}"
        inputs.module = model
    if "method" in overrides:
        overrides["method"] = _get_method_name(overrides["method"])
    return overrides, inputs


def run_pretraining(layers: ConfigLayers, inputs: _InMemoryInputs | None = None) -> "Run":
    """Train and write the report. This is the common part of `pretrain` and `cdssl pretrain`.

    Args:
        layers: The run's config.
        inputs: Images, labels and a backbone that are held in memory.
    """
    layers.validate()
    from cdssl_plugin.commands.default_recipe import select_default_recipe
    from cdssl_plugin.commands.pretrain import execute_run
    from cdssl_plugin.commands.resolve import resolve_run

    data_module = (inputs or _InMemoryInputs()).create_data_module()
    run = execute_run(resolve_run(select_default_recipe(layers, data_module), data_module))
    if "trained" in run.results:
        from cdssl_plugin.commands.reports import write_run_report

        write_run_report(run, _format_command("pretrain"))
    return run


@_preserve_process_state
def pretrain(
    data: "ImageInput" = None,
    model: "PathLike | nn.Module | None" = None,
    *,
    labels: "LabelInput" = None,
    groups: "GroupInput" = None,
    val_data: "ImageInput" = None,
    config: PathLike | None = None,
    **keys: Any,
) -> "Run":
    """Train an encoder without labels, or resume the run in `output_dir`.

    Args:
        data: A directory or a list of directories; a .csv, .npy or .npz file; a list of files or
            images; an array or tensor of shape (n, h, w), (n, h, w, c) or (n, c, h, w); an
            (images, labels) pair; or a Dataset of images, (image, label) pairs or
            {"image", "label"} dicts. None selects the recipe's dataset.
        model: An architecture such as "resnet18"; weights such as "resnet18.a1_in1k", a checkpoint
            or an export; or a module that maps (n, c, h, w) to (n, features), which is copied.
        labels: One class for each image (None or -1 if unlabeled), a dict from file name to class,
            or the path of a CSV file. Only the evaluation uses them.
        groups: One group for each image, such as a patient ID, or a dict from file name to group.
            All images of a group stay in one split.
        val_data: Labeled test images, in any form of `data`. By default, 10% of `data` is held out.
        config: The path of a YAML file with further keys.
        **keys: Config keys such as `recipe`, `method` (a name or a `Method` subclass),
            `teacher` (what `load` takes, or a module), `output_dir`, `max_minutes` and
            `max_epochs`. The default recipe is "distill" for photos or with a `teacher`, "custom"
            with only a `model`, and otherwise "fast".

    Returns:
        The run, with its `encoder`, `results`, `history` and `folder`.
    """
    overrides, inputs = _split_arguments(
        keys, data, labels=labels, groups=groups, val_data=val_data, model=model
    )
    config_file = find_config_file(os.fspath(config)) if config else None
    return run_pretraining(ConfigLayers.from_overrides(overrides, config_file), inputs)


@_preserve_process_state
def load(weights: PathLike, model: "nn.Module | str | None" = None) -> "Encoder":
    """Load an encoder in evaluation mode.

    Args:
        weights: A checkpoint of this package or of solo-learn, a run's directory, an export, a
            state dict file, or the name of timm weights such as "resnet18.a1_in1k".
        model: The architecture, if `weights` does not record it: a name such as "resnet18" for a
            state dict file, or an instance of the user's own module.
    """
    from cdssl_plugin.models.pretrained import load_encoder

    source = os.path.expanduser(weights)
    if isinstance(model, str):
        return load_encoder(source, architecture=model)
    return load_encoder(source, module=model)


@_preserve_process_state
def evaluate(
    encoder: "PathLike | Encoder",
    data: "ImageInput" = None,
    *,
    labels: "LabelInput" = None,
    groups: "GroupInput" = None,
    val_data: "ImageInput" = None,
    brief: bool = False,
    **keys: Any,
) -> dict[str, Any]:
    """Evaluate an encoder, and the initial encoder of its run for comparison.

    Args:
        encoder: An `Encoder`, or the `weights` argument of `load`.
        data: See `pretrain`. By default, the data that the encoder was trained on.
        labels: See `pretrain`.
        groups: See `pretrain`.
        val_data: See `pretrain`.
        brief: Whether to compute only the linear, kNN and few-shot probes, without the initial
            encoder and the report.
        **keys: `recipe`, `transfer`, `score_seen`, `output_dir`, `seed`, and the keys of `data`,
            `probe` and `knn_eval`.

    Returns:
        The contents of results.json. The metrics are under "trained" and "untrained".
    """
    overrides, inputs = _split_arguments(
        keys, data, labels=labels, groups=groups, val_data=val_data
    )
    options, overrides = split_command_options(EvaluateOptions, overrides)
    overrides = {"probe.extended": not brief, **validate_evaluation_overrides(overrides)}
    output_directory = Path(options.output_dir) if options.output_dir else None
    if output_directory:
        output_files = [output_directory / "results.json", output_directory / "report.html"]
        raise_if_exists(output_files, "choose another output_dir")

    from cdssl_plugin.commands.evaluate import EvaluationSpec
    from cdssl_plugin.commands.reports import run_evaluation

    weights = os.path.expanduser(encoder) if isinstance(encoder, PathLike) else encoder
    data_module = inputs.create_data_module(include_unlabeled=False)
    spec = EvaluationSpec.from_overrides(weights, overrides, data_module, options.score_seen)
    command = _format_command("evaluate")
    return run_evaluation(spec, options.transfer, output_directory, command, brief=brief)


@_preserve_process_state
def compare(
    data: "ImageInput" = None,
    model: "PathLike | nn.Module | None" = None,
    *,
    labels: "LabelInput" = None,
    groups: "GroupInput" = None,
    val_data: "ImageInput" = None,
    **keys: Any,
) -> dict[str, Any]:
    """Train several methods on the same augmented views, and write a report.

    Args:
        data: See `pretrain`.
        model: See `pretrain`.
        labels: See `pretrain`.
        groups: See `pretrain`.
        val_data: See `pretrain`.
        **keys: `methods`, `seeds`, `transfer`, `output_dir`, and the config keys that all methods
            share. `methods` is a list of names, `Method` subclasses, YAML files, variants such as
            "simclr:temperature=0.1" or "cdssl:optimizer.batch_size=256:label=small batch", or
            pretrained models to evaluate without training.

    Returns:
        The contents of results.json. "methods" maps each name to the metrics of each seed.
    """
    overrides, inputs = _split_arguments(
        keys, data, labels=labels, groups=groups, val_data=val_data, model=model
    )
    if isinstance(overrides.get("methods"), list):
        overrides["methods"] = [_get_method_name(method) for method in overrides["methods"]]
    options, overrides = split_command_options(CompareOptions, overrides)
    for key in ("seed", "method", "probe.enabled"):
        if key in overrides:
            raise UserError(
                f"a comparison takes seeds=[...] and methods=[...], and always evaluates; "
                f"got {key}={overrides[key]}"
            )
    if not any(".yaml" in method for method in options.methods):  # A file may supply keys.
        ConfigLayers.from_overrides({**overrides, "output_dir": options.output_dir}).validate()

    from cdssl_plugin.commands.compare import run_comparison

    command = _format_command("compare")
    return run_comparison(options, overrides, inputs.create_data_module(), command)


@_preserve_process_state
def tune(
    data: "ImageInput" = None,
    model: "PathLike | nn.Module | None" = None,
    *,
    labels: "LabelInput" = None,
    groups: "GroupInput" = None,
    **keys: Any,
) -> dict[str, Any]:
    """Search a method's options and learning rate, evaluating on the validation split.

    Args:
        data: See `pretrain`.
        model: See `pretrain`.
        labels: See `pretrain`.
        groups: See `pretrain`.
        **keys: `method`, `trials`, `output_dir`, and any config key.

    Returns:
        A dict with the "trials", the "best" of them, and the path of tuned.yaml under "config".
    """
    overrides, inputs = _split_arguments(keys, data, labels=labels, groups=groups, model=model)
    options, overrides = split_command_options(TuneOptions, overrides)
    layers = ConfigLayers.from_overrides(overrides)
    layers.with_overrides({"output_dir": options.output_dir}).validate()

    from cdssl_plugin.commands.tune import run_search

    output_directory = Path(options.output_dir) if options.output_dir else None
    return run_search(layers, options.trials, inputs.create_data_module(), output_directory)


@_preserve_process_state
def export(encoder: "PathLike | Encoder", output: PathLike, *, overwrite: bool = False) -> str:
    """Write an encoder for use without this package.

    Args:
        encoder: An `Encoder`, or the `weights` argument of `load`.
        output: A directory for safetensors, or a file ending in .onnx.
        overwrite: Whether to replace existing files.

    Returns:
        Python code that loads the export.
    """
    from cdssl_plugin.models.export import EXPORT_FILENAMES, export_onnx, export_safetensors

    path = Path(output).expanduser()
    is_onnx = path.suffix.lower() == ".onnx"
    if not overwrite:
        output_files = [path] if is_onnx else [path / name for name in EXPORT_FILENAMES]
        raise_if_exists(output_files, "choose another output, or pass overwrite=true")
    if isinstance(encoder, PathLike):
        encoder = load(encoder)
    return export_onnx(encoder, path) if is_onnx else export_safetensors(encoder, path)
