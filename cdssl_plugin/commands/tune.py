"""Hyperparameter search with Optuna over a method's options and the learning rate."""

import shutil
import sqlite3
import statistics
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from cdssl_plugin.checkpoint import format1
from cdssl_plugin.checkpoint.migration import migrate_config
from cdssl_plugin.commands.distill import get_cache_root
from cdssl_plugin.commands.initial_state import check_initial_state, resolve_initial_state
from cdssl_plugin.commands.pretrain import execute_run
from cdssl_plugin.commands.resolve import build_run_spec, find_previous_directory, resolve_run
from cdssl_plugin.commands.run_directory import SearchDirectory
from cdssl_plugin.commands.run_spec import RunSpec
from cdssl_plugin.commands.tuned_config import format_tuned_config
from cdssl_plugin.config.layers import LENGTH_KEYS, ConfigLayers
from cdssl_plugin.config.resume import config_to_overrides, merge_resume_config
from cdssl_plugin.config.schema import Config
from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.errors import DivergenceError, UserError
from cdssl_plugin.evaluation.metrics import (
    SELECTION_METRICS,
    compute_metrics,
    compute_view_retrieval_accuracy,
)
from cdssl_plugin.methods import build_method
from cdssl_plugin.methods.base import Range
from cdssl_plugin.report.figures import plot_radar
from cdssl_plugin.utils.io import FORMAT_VERSION, atomic_write, write_csv, write_text
from cdssl_plugin.utils.logging import logger

Record = dict[str, Any]
"""A row of trials.csv: a trial's index, score, metrics and parameters."""

_RANDOM_TRIAL_COUNT = 5
_TRIAL_OVERRIDES = {"probe.enabled": False, "enable_progress_bar": False}
_SIGNIFICANT_DIGITS = 4
# The learning rate is searched between these multiples of the configured one.
_MIN_LR_FACTOR = 1 / 3
_MAX_LR_FACTOR = 10
_MAX_MUON_LR_FACTOR = 3


def _open_study(directory: SearchDirectory) -> optuna.Study:
    # A database URL cannot express every path, so the connection is created here.
    def connect() -> sqlite3.Connection:
        return sqlite3.connect(directory.database_path, check_same_thread=False)

    storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs={"creator": connect})
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(
            storage=storage, study_name="tune", direction="maximize", load_if_exists=True
        )
    finally:
        optuna.logging.set_verbosity(verbosity)


def _get_records(study: optuna.Study) -> list[Record]:
    return [trial.user_attrs["record"] for trial in study.get_trials(states=[TrialState.COMPLETE])]


def _build_search_space(config: Config) -> dict[str, Range]:
    max_factor = _MAX_MUON_LR_FACTOR if config.optimizer.name == "muon" else _MAX_LR_FACTOR
    lr_range = Range(config.optimizer.lr * _MIN_LR_FACTOR, config.optimizer.lr * max_factor)
    return {**build_method(config).search, "lr": lr_range}


def _params_to_overrides(config: Config, params: Mapping[str, float]) -> dict[str, Any]:
    """Convert a trial's parameters to dotted config keys with rounded values."""
    method_params = {name: value for name, value in params.items() if name != "lr"}
    options = build_method(config).params_to_options(method_params)
    overrides = {f"method_kwargs.{name}": value for name, value in options.items()}
    overrides["optimizer.lr"] = params["lr"]
    return {
        key: float(f"{value:.{_SIGNIFICANT_DIGITS}g}") if isinstance(value, float) else value
        for key, value in overrides.items()
    }


def _get_length_overrides(records: list[Record]) -> dict[str, Any]:
    """Repeat the first trial's step count, so that no trial wins because the machine was idle."""
    steps = next((record["steps"] for record in records if "steps" in record), None)
    return {**dict.fromkeys(LENGTH_KEYS), "max_steps": steps} if steps else {}


def _get_distillation_overrides(config: Config) -> dict[str, Any]:
    """Share the teacher's embeddings between trials, and score each trial's trained weights."""
    if config.teacher is None:
        return {}
    blend = 1.0 if config.adapt.blend is None else config.adapt.blend
    return {"distillation.cache_dir": str(get_cache_root(config)), "adapt.blend": blend}


def _run_trial(spec: RunSpec) -> Record:
    """Train, and score by mean validation accuracy or, without labels, by view retrieval."""
    device = spec.context.device
    try:
        run = execute_run(spec)
        if spec.splits.test is None:
            metrics = {}
            score = compute_view_retrieval_accuracy(
                run.encoder, spec.splits.train, spec.config, device
            )
        else:
            metrics = compute_metrics(run.encoder, spec.splits, spec.config, device)
            score = statistics.mean(metrics[name] for name in SELECTION_METRICS)
    except DivergenceError as error:
        logger.info("This trial scores 0: %s", error)
        return {"score": 0.0}
    return {"score": score, "steps": run.results["steps"], **metrics}


def _requeue_stopped_trials(study: optuna.Study, space: Mapping[str, Range]) -> None:
    """Enqueue the parameters of an interrupted trial, so that its run is resumed."""
    stopped_trials = study.get_trials(states=[TrialState.RUNNING])
    if stopped_trials:
        latest_trial = study.trials[-1]
        if latest_trial.state == TrialState.RUNNING and latest_trial.params.keys() == space.keys():
            study.enqueue_trial(latest_trial.params)
    for trial in stopped_trials:
        study.tell(trial.number, state=TrialState.FAIL)


def _run_trials(
    study: optuna.Study,
    request: ConfigLayers,
    base_spec: RunSpec,
    trial_count: int,
    directory: SearchDirectory,
) -> None:
    """Run trials until `trial_count` are complete. Trial 0 is the config as given."""
    config = base_spec.config
    space = _build_search_space(config)
    initial_params = build_method(config).get_search_params(base_spec.schedule.global_batch)
    initial_params["lr"] = config.optimizer.lr
    _requeue_stopped_trials(study, space)
    while (index := len(records := _get_records(study))) < trial_count:
        if index == 0 and not study.get_trials(states=[TrialState.WAITING]):
            # The sampler gets the nearest point of the space if the config lies outside it.
            study.enqueue_trial(
                {
                    name: min(max(initial_params[name], bounds.low), bounds.high)
                    for name, bounds in space.items()
                }
            )
        # With one seed for each index, an interruption does not change the later trials.
        study.sampler = optuna.samplers.TPESampler(
            seed=(config.seed + index) % 2**32, n_startup_trials=_RANDOM_TRIAL_COUNT
        )
        trial = study.ask()
        params = {
            name: trial.suggest_float(name, bounds.low, bounds.high, log=bounds.log)
            for name, bounds in space.items()
        }
        overrides = {
            **_TRIAL_OVERRIDES,
            **_get_length_overrides(records),
            **_get_distillation_overrides(config),
            "checkpoint.dir": str(directory.trial_runs_path),
        }
        if index == 0:
            params = initial_params
        else:
            overrides.update(_params_to_overrides(config, params))
        record = _run_trial(resolve_run(request.with_overrides(overrides), base_spec.data_module))
        trial.set_user_attr("record", {"trial": index, **record, **params})
        study.tell(trial, record["score"])
        shutil.rmtree(directory.trial_runs_path, ignore_errors=True)
        logger.info(
            f"Trial {index + 1}/{trial_count}: {record['score']:.2f}, best {study.best_value:.2f}"
        )


def _inherit_search_config(
    request: ConfigLayers, attributes: Mapping[str, Any], path: Path
) -> ConfigLayers:
    """Fix the settings that an existing search stored in its study's `attributes`."""
    if "config" in attributes:
        stored_config = migrate_config(attributes["config"], attributes["format_version"])
    else:
        stored_config = format1.restore_search_config(attributes["identity"], request)
    config = merge_resume_config(request, stored_config, path)
    return replace(request, overrides={**config_to_overrides(config), **request.overrides})


def _resolve_base_spec(request: ConfigLayers, data_module: DataModule) -> RunSpec:
    state = resolve_initial_state(request, data_module)
    check_initial_state(state, data_module.module)
    spec = build_run_spec(state, data_module)
    spec.context.require_one_process()
    return spec


def _find_default_directory(spec: RunSpec, request: ConfigLayers) -> SearchDirectory:
    def get_identity(run_spec: RunSpec) -> dict[str, Any]:
        return {key: value for key, value in run_spec.identity.items() if key != "module_weights"}

    directory = SearchDirectory.from_identity(spec.config, get_identity(spec))
    if directory.is_initialized():
        return directory
    previous = find_previous_directory(SearchDirectory, spec, request, get_identity)
    return previous[0] if previous else directory


def _check_same_inputs(spec: RunSpec, identity: Mapping[str, Any], path: Path) -> None:
    """Check the images, the pretrained weights and the module against a stored `identity`."""
    data = spec.config.data
    if identity["images"] != spec.identity["images"]:
        source = format1.find_stored_source(identity["images"], data, spec.data_module)
        if source is None:
            raise UserError(f"{path} holds a search on other images; choose another output_dir")
        spec.data_module.replace_source(data, source)
    if any(
        identity[key] != spec.identity.get(key) for key in identity.keys() & {"start", "module"}
    ):
        raise UserError(f"{path} holds a search on another model; choose another output_dir")


def _render_radar(space: Mapping[str, Range], best: Record, initial: Record) -> bytes:
    outlines = {
        f"{label} (score {record['score']:.2f})": [
            bounds.position(record[name]) for name, bounds in space.items()
        ]
        for label, record in (("tuned", best), ("start", initial))
    }
    return plot_radar([f"{name}\n{best[name]:.3g}" for name in space], outlines)


def run_search(
    request: ConfigLayers, trial_count: int, data_module: DataModule, output_directory: Path | None
) -> dict[str, Any]:
    """Start or resume a search, and write tuned.yaml, trials.csv and radar.png.

    Args:
        request: The config of trial 0.
        trial_count: The total number of trials, including those that are already complete.
        data_module: The images, and a custom module if there is one.
        output_directory: None for the default directory.

    Returns:
        The records under "trials" and "best", and the path of tuned.yaml under "config".
    """
    given_keys = list(request.overrides)
    request = request.with_overrides({"data.evaluate_on": "holdout"})
    spec = None
    if output_directory is not None:
        directory = SearchDirectory(output_directory)
    else:
        spec = _resolve_base_spec(request, data_module)
        directory = _find_default_directory(spec, request)

    attributes = _open_study(directory).user_attrs if directory.is_initialized() else {}
    if "identity" in attributes:  # It is written last.
        request = _inherit_search_config(request, attributes, directory.path)
    if attributes or spec is None:
        spec = _resolve_base_spec(request, data_module)
    if "identity" in attributes:
        _check_same_inputs(spec, attributes["identity"], directory.path)

    config = spec.config
    with directory.lock():
        study = _open_study(directory)
        if study.user_attrs != attributes:
            raise UserError(f"another search has written to {directory.path} in the meantime")
        study.set_user_attr("format_version", FORMAT_VERSION)
        study.set_user_attr("config", config.model_dump())
        study.set_user_attr("identity", spec.identity)
        _run_trials(study, request, spec, trial_count, directory)

        space = _build_search_space(config)
        records = _get_records(study)
        best = max(records, key=lambda record: record["score"])
        best_overrides = _params_to_overrides(config, {name: best[name] for name in space})
        write_csv(directory.trials_table_path, records)
        write_text(
            directory.tuned_config_path, format_tuned_config(config, given_keys, best_overrides)
        )
        with atomic_write(directory.radar_path) as file:
            file.write(_render_radar(space, best, records[0]))
    return {"best": best, "trials": records, "config": directory.tuned_config_path}
