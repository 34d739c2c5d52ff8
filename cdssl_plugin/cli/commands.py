"""One function for each subcommand: it parses arguments, calls the API and prints the result."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cdssl_plugin import api
from cdssl_plugin.cli.hydra_app import Job, is_multirun, launch_hydra_app
from cdssl_plugin.config.identity import hash_settings
from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.config.loading import (
    LINEAR_CONFIG_DIRECTORY,
    PRETRAIN_CONFIG_DIRECTORY,
    parse_overrides,
    to_container,
)
from cdssl_plugin.config.options import (
    EmbedOptions,
    EvaluateOptions,
    ExportOptions,
    LinearOptions,
    split_command_options,
    validate_evaluation_overrides,
)
from cdssl_plugin.config.validation import validate_model
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.io import atomic_write, raise_if_exists

if TYPE_CHECKING:
    from cdssl_plugin.models.encoder import Encoder
    from cdssl_plugin.report.tables import Records

_ENCODER_KEYS = ("checkpoint", "model")


def _print_results(
    records: "Records", results: Mapping[str, Any], *, main_metrics_only: bool = False
) -> None:
    from cdssl_plugin.report import tables

    metric_names = tables.MAIN_METRICS if main_metrics_only else tuple(tables.COLUMNS)
    print(f"\n{tables.format_table(records, metric_names)}")
    print(f"\n{tables.format_evaluation_summary(records, results['protocol'])}")


def _parse_encoder_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the values of `checkpoint` and `model` in `arguments`, and the other overrides."""
    overrides = parse_overrides(arguments)
    encoder_names = [overrides.pop(key) for key in _ENCODER_KEYS if overrides.get(key)]
    return encoder_names, overrides


def _resolve_encoder(encoder_names: Sequence[str]) -> "str | Encoder":
    """Return the only name, or load the checkpoint if `model` also names its architecture."""
    if not encoder_names:
        raise UserError("expected checkpoint=FILE or model=NAME, got neither")
    return api.load(*encoder_names) if len(encoder_names) > 1 else encoder_names[0]


def _run_pretrain_job(job: Job) -> None:
    layers = ConfigLayers.from_composed(
        job.composed, job.cli_overrides, job.file_values, file_was_named=job.file_was_named
    )
    # In a sweep, each job gets its own subdirectory of output_dir.
    parent_directory = layers.get_run_paths().output_dir if is_multirun() else None
    if parent_directory:
        layers = layers.with_overrides({"output_dir": None, "checkpoint.dir": parent_directory})
    run = api.run_pretraining(layers)
    if not run.results:
        return
    if "trained" in run.results:
        _print_results(run.records, run.results)
    print(f"Checkpoint: {run.checkpoint}")
    if run.config.recipe.name == "digits":
        print("That was the quick demonstration. For your own images, add data.train_path=DIR;")
        print("for the paper's recipes, recipe=mnist|cifar10|cifar100|stl10.")


def run_pretrain(arguments: Sequence[str]) -> None:
    """Run `cdssl pretrain`."""
    launch_hydra_app(_run_pretrain_job, PRETRAIN_CONFIG_DIRECTORY, arguments)


def _run_linear_job(job: Job) -> None:
    options = validate_model(LinearOptions, to_container(job.composed))
    output_directory = None
    if options.output_dir:
        output_directory = Path(options.output_dir)
        if is_multirun():
            output_directory /= hash_settings(options.model_dump())
        raise_if_exists([output_directory / "results.json"], "choose another output_dir")
    encoder = api.load(options.pretrained_feature_extractor)
    results = api.evaluate(
        encoder,
        brief=True,
        output_dir=output_directory,
        score_seen=options.score_seen,
        **options.get_evaluation_overrides(encoder.config),
    )
    _print_results(results["methods"], results)


def run_linear(arguments: Sequence[str]) -> None:
    """Run `cdssl linear`."""
    launch_hydra_app(_run_linear_job, LINEAR_CONFIG_DIRECTORY, arguments)


def run_eval(arguments: Sequence[str]) -> None:
    """Run `cdssl eval`."""
    encoder_names, overrides = _parse_encoder_arguments(arguments)
    # Validate here too, because the API also accepts keys without their section's prefix.
    _, config_overrides = split_command_options(EvaluateOptions, overrides)
    validate_evaluation_overrides(config_overrides)
    results = api.evaluate(_resolve_encoder(encoder_names), **overrides)
    _print_results(results["methods"], results)


def run_compare(arguments: Sequence[str]) -> None:
    """Run `cdssl compare`."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, _, value = argument.lstrip("+").partition("=")
        if key == "methods":  # Hydra's grammar does not allow the `=` of a variant inside a list.
            entries = value.strip("[]").split(",")
            overrides["methods"] = [entry.strip(" '\"") for entry in entries if entry.strip()]
        else:
            overrides.update(parse_overrides([argument]))
    results = api.compare(**overrides)

    from cdssl_plugin.report import tables

    _print_results(results["methods"], results, main_metrics_only=True)
    if row_descriptions := tables.format_row_descriptions(results):
        print(row_descriptions)
    seeds = results["seeds"]
    if len(seeds) > 1:
        print(f"Seeds {seeds}: mean ± standard deviation. Bold marks a significant lead.")
    else:
        print(f"Seeds {seeds}: the variance between runs is unknown.")


def run_tune(arguments: Sequence[str]) -> None:
    """Run `cdssl tune`."""
    results = api.tune(**parse_overrides(arguments))
    trials = results["trials"]
    print(
        f"Best of {len(trials)} trials: {results['best']['score']:.2f} "
        f"(first trial: {trials[0]['score']:.2f}). To train with it:"
    )
    print(shlex.join(["cdssl", "pretrain", "--config-name", str(results["config"])]))


def run_embed(arguments: Sequence[str]) -> None:
    """Run `cdssl embed`."""
    encoder_names, overrides = _parse_encoder_arguments(arguments)
    options = validate_model(EmbedOptions, overrides, extra_keys=_ENCODER_KEYS)
    output = Path(options.output)
    if output.suffix != ".npz":
        raise UserError(f"output must end in .npz, got {output}")
    if not options.overwrite:
        raise_if_exists([output], "choose another output, or pass overwrite=true")

    import numpy as np

    from cdssl_plugin.data.sources import ImageSource
    from cdssl_plugin.models.pretrained import resize_encoder
    from cdssl_plugin.utils.device import resolve_device

    encoder = _resolve_encoder(encoder_names)
    if isinstance(encoder, str):
        encoder = api.load(encoder)
    encoder = resize_encoder(encoder, options.image_size or encoder.preprocessing.size)
    encoder = encoder.with_crop_mode(options.crop_mode)
    source = ImageSource.from_images(
        options.images,
        layout=options.layout,
        channel_count=encoder.preprocessing.channels,
        ignore_labels=True,
    )
    device = resolve_device(options.accelerator)
    with atomic_write(output) as file:  # Opened first, so that an unwritable path fails early.
        embeddings, indices = encoder.embed_source(
            source, options.value_range, device, options.num_workers, options.skip_corrupt
        )
        paths = np.array([source.get_name(index) for index in indices])
        np.savez(file, embeddings=embeddings, paths=paths)
    print(f"Wrote {len(paths):,} embeddings of length {embeddings.shape[1]} to {output}")


def run_export(arguments: Sequence[str]) -> None:
    """Run `cdssl export`."""
    encoder_names, overrides = _parse_encoder_arguments(arguments)
    options = validate_model(ExportOptions, overrides, extra_keys=_ENCODER_KEYS)
    loading_code = api.export(
        _resolve_encoder(encoder_names), options.output, overwrite=options.overwrite
    )
    print(f"# Written. To load the encoder without cdssl_plugin:\n{loading_code}", end="")
