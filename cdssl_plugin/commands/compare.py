"""Comparison of several variants on the same images, over several seeds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from cdssl_plugin.commands.evaluate import EvaluationSpec, TransferEvaluation
from cdssl_plugin.commands.initial_state import check_initial_state, resolve_initial_state
from cdssl_plugin.commands.pretrain import Run, execute_run
from cdssl_plugin.commands.resolve import build_run_spec, find_previous_directory, resolve_run
from cdssl_plugin.commands.run_directory import ComparisonDirectory
from cdssl_plugin.commands.run_spec import RunSpec
from cdssl_plugin.commands.variants import (
    Variant,
    describe_loss,
    find_differences,
    get_shared_settings,
    inherit_comparison_config,
    parse_variants,
)
from cdssl_plugin.config.identity import flatten_config, format_differences
from cdssl_plugin.config.options import CompareOptions
from cdssl_plugin.config.schema import Config
from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.data.splits import compute_dataset_digest
from cdssl_plugin.errors import DivergenceError, UserError, format_list
from cdssl_plugin.evaluation.metrics import Metrics
from cdssl_plugin.evaluation.visualization import compute_umap_points
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.models.pretrained import is_hub_model
from cdssl_plugin.report.export import write_table_files
from cdssl_plugin.report.page import describe_experiment, write_report
from cdssl_plugin.report.tables import START_ROW, UNTRAINED_ROW
from cdssl_plugin.utils.logging import logger


@dataclass(frozen=True)
class ComparisonSpec:
    """The variants of a comparison, resolved for its first seed.

    Attributes:
        base_spec: The first variant without its overrides. It has the shared settings.
        configs: The config of each variant.
        initial_rows: For each variant, the name of the row of its initial encoder.
    """

    variants: Sequence[Variant]
    base_spec: RunSpec
    configs: dict[str, Config]
    initial_rows: dict[str, str]


def _get_test_digest(spec: RunSpec) -> str:
    return compute_dataset_digest(spec.splits.test) if spec.splits.test else "no images"


def _get_initial_row(spec: RunSpec, base_spec: RunSpec) -> str:
    """Name the row of the initial encoder, which is shared unless the variant changes it."""
    row = START_ROW if spec.pretrained else UNTRAINED_ROW
    has_same_encoder = spec.initial_encoder.spec == base_spec.initial_encoder.spec
    is_shared = has_same_encoder and all(
        spec.identity[key] == base_spec.identity[key] for key in ("images", "start")
    )
    return row if is_shared else f"{row} ({spec.config.name})"


def _resolve_comparison(
    variants: Sequence[Variant], seed: int, data_module: DataModule
) -> ComparisonSpec:
    """Check every variant, and refuse settings that differ without being named as overrides."""
    seed_override = {"seed": seed}
    states = {}
    base_states = {}
    for variant in variants:
        state = resolve_initial_state(variant.request.with_overrides(seed_override), data_module)
        check_initial_state(state, data_module.module)
        states[variant.name] = state
        if variant.overrides:
            base_request = variant.base_request.with_overrides(seed_override)
            state = resolve_initial_state(base_request, data_module)
        base_states[variant.name] = state

    first_name = variants[0].name
    shared_settings = get_shared_settings(base_states[first_name].config)
    for name, state in base_states.items():
        if differences := format_differences(
            shared_settings, get_shared_settings(state.config), (f"{first_name} has", f"{name} has")
        ):
            raise UserError(
                f"{name} does not share {first_name}'s settings:{format_list(differences)}\n"
                "To compare such settings, name them in the entry, as in METHOD:key=value."
            )

    base_spec = build_run_spec(base_states[first_name], data_module)
    base_spec.context.require_one_process()
    initial_rows = {}
    for variant in variants:
        spec = build_run_spec(states[variant.name], data_module) if variant.overrides else base_spec
        if _get_test_digest(spec) != _get_test_digest(base_spec):
            raise UserError(
                f"{variant.name} would be scored on {_get_test_digest(spec)}, but other rows on "
                f"{_get_test_digest(base_spec)}. Fix the test images with data.val_path"
            )
        initial_rows[variant.name] = _get_initial_row(spec, base_spec)
    configs = {name: state.config for name, state in states.items()}
    return ComparisonSpec(variants, base_spec, configs, initial_rows)


def _find_default_directory(comparison: ComparisonSpec) -> ComparisonDirectory:
    variants = comparison.variants
    base_spec = comparison.base_spec

    def get_identity(spec: RunSpec) -> list[object]:
        identity = spec.identity
        names = [variant.name for variant in variants]
        values = [get_shared_settings(spec.config), identity["images"], identity["start"], names]
        if "module" in identity:
            values.append(identity["module"])
        # A label hides the overrides, which are otherwise part of the name.
        values += [variant.overrides for variant in variants if variant.is_labeled]
        return values

    directory = ComparisonDirectory.from_identity(base_spec.config, get_identity(base_spec))
    if directory.is_initialized():
        return directory
    request = variants[0].base_request
    previous = find_previous_directory(ComparisonDirectory, base_spec, request, get_identity)
    return previous[0] if previous else directory


def _get_or_compute[T](run: Run, key: str, compute: Callable[[], T]) -> T:
    """Return an analysis from the run's results.json, or compute it and store it there."""
    analyses = run.results.setdefault("analyses", {})
    if not analyses.get(key):
        analyses[key] = compute()
        run.spec.directory.write_results(run.results)
    return analyses[key]


def _evaluate_pretrained(model: str, spec: RunSpec, transfer: TransferEvaluation | None) -> Metrics:
    """Evaluate the hub model `model` on the images of `spec`, at its own image size."""
    config = spec.config
    sections = config.model_dump(include={"data", "probe", "knn_eval", "seed", "accelerator"})
    del sections["data"]["image_size"], sections["data"]["image_size_range"]
    overrides = {"recipe": "custom", **flatten_config(sections, lists=False)}
    evaluation = EvaluationSpec.from_overrides(model, overrides, spec.data_module)
    return evaluation.compute_metrics(evaluation.encoder, transfer)


@dataclass
class _ComparisonRunner:
    """Executes the runs of a comparison, and collects their metrics in `results`."""

    comparison: ComparisonSpec
    directory: ComparisonDirectory
    transfer: TransferEvaluation | None
    results: dict[str, Any]
    umap_points: dict[str, list] = field(default_factory=dict)

    def _add_record(self, row: str, run: Run, results_key: str, encoder: Encoder) -> None:
        device = run.spec.context.device
        record = dict(run.results[results_key])
        if results_key == "trained" and run.results.get("collapsed"):
            record["collapsed"] = True
        if self.transfer:
            record["transfer_top1"] = _get_or_compute(
                run,
                f"{results_key} transfer to {self.transfer.config.recipe.name}",
                partial(self.transfer.compute_top1, encoder, device),
            )
        if row not in self.umap_points:
            self.umap_points[row] = _get_or_compute(
                run,
                f"{results_key} umap",
                partial(compute_umap_points, encoder, run.spec.splits, device),
            )
        self.results["methods"][row].append(record)

    def run_seed(self, seed: int) -> None:
        """Finish each variant's run with `seed`. Each initial encoder is evaluated once."""
        initial_metrics: dict[str, Metrics] = {}
        for variant in self.comparison.variants:
            name = variant.name
            initial_row = self.comparison.initial_rows[name]
            overrides = {"seed": seed, "output_dir": str(self.directory.get_run_path(name, seed))}
            spec = resolve_run(
                variant.request.with_overrides(overrides), self.comparison.base_spec.data_module
            )
            try:
                run = execute_run(spec, initial_metrics.get(initial_row))
            except DivergenceError as error:
                logger.warning("%s diverged: %s", name, error)
                self.results["methods"][name].append({"diverged": str(error)})
                continue
            self._add_record(name, run, "trained", run.encoder)
            self.results["curves"][name].append(run.history)
            if initial_row not in initial_metrics:
                initial_metrics[initial_row] = run.results[UNTRAINED_ROW]
                self._add_record(initial_row, run, UNTRAINED_ROW, spec.initial_encoder)
        self.results["seeds"].append(seed)

    def write_outputs(self) -> None:
        """Write results.json, the table files and the report."""
        self.directory.write_results(self.results)
        write_table_files(self.directory.path, self.results)
        rows = [row for row in self.results["methods"] if row in self.umap_points]
        write_report(
            self.directory.path, self.results, {row: self.umap_points[row] for row in rows}
        )


def _create_results(
    comparison: ComparisonSpec,
    hub_models: Sequence[str],
    transfer: TransferEvaluation | None,
    command: str,
) -> dict[str, Any]:
    """Return the content of results.json before the first run."""
    spec = comparison.base_spec
    configs = comparison.configs
    experiment = describe_experiment(
        command,
        spec.config,
        transfer.config if transfer else None,
        spec.initial_encoder,
        spec.splits,
        spec.context.device,
    )
    return {
        **experiment,
        "shared_config": spec.config.model_dump(),
        "configs": {name: config.model_dump() for name, config in configs.items()},
        "losses": {name: describe_loss(config) for name, config in configs.items()},
        "differences": find_differences(configs),
        "seeds": [],
        "curves": {name: [] for name in configs},
        "methods": {
            **{name: [] for name in configs},
            **{model: [_evaluate_pretrained(model, spec, transfer)] for model in hub_models},
            **{row: [] for row in comparison.initial_rows.values()},
        },
    }


def run_comparison(
    options: CompareOptions,
    shared_overrides: Mapping[str, Any],
    data_module: DataModule,
    command: str,
) -> dict[str, Any]:
    """Finish every run, seed by seed, and rewrite the results and the report after each seed.

    Args:
        options: The variants, the seeds and the directory.
        shared_overrides: The dotted config keys that apply to all variants.
        data_module: The images, and a custom module if there is one.
        command: The command line, for the report.

    Returns:
        The content of results.json.
    """
    hub_models = [entry for entry in options.methods if is_hub_model(entry)]
    entries = [entry for entry in options.methods if entry not in hub_models]
    variants = parse_variants(entries, shared_overrides)
    first_seed = options.seeds[0]
    comparison = None
    if options.output_dir:
        directory = ComparisonDirectory(Path(options.output_dir))
    else:
        comparison = _resolve_comparison(variants, first_seed, data_module)
        directory = _find_default_directory(comparison)

    stored_results = directory.read_stored_results()
    if stored_results:
        variants = inherit_comparison_config(variants, stored_results, directory.path)
    if stored_results or comparison is None:
        comparison = _resolve_comparison(variants, first_seed, data_module)
    transfer = TransferEvaluation.from_config(comparison.base_spec.config, options.transfer)

    with directory.lock():
        if directory.read_stored_results().get("configs") != stored_results.get("configs"):
            raise UserError(f"another comparison has written to {directory.path} in the meantime")
        results = _create_results(comparison, hub_models, transfer, command)
        runner = _ComparisonRunner(comparison, directory, transfer, results)
        for seed in options.seeds:
            runner.run_seed(seed)
            runner.write_outputs()
        return directory.read_results()
