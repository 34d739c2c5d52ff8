"""Execution of one pretraining run."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cdssl_plugin.adaptation.interpolation import WeightSelector
from cdssl_plugin.checkpoint.io import Checkpoint
from cdssl_plugin.commands.resolve import refresh_run_spec
from cdssl_plugin.commands.results import update_run_results
from cdssl_plugin.commands.run_spec import RunSpec
from cdssl_plugin.commands.summary import log_run_summary
from cdssl_plugin.config.schema import Config
from cdssl_plugin.errors import UserError
from cdssl_plugin.evaluation.metrics import Metrics
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.models.factory import build_augmentation
from cdssl_plugin.models.from_checkpoint import load_checkpoint_encoder, load_final_encoder
from cdssl_plugin.report.image_grids import render_view_grid
from cdssl_plugin.report.tables import START_ROW, TEACHER_ROW, UNTRAINED_ROW
from cdssl_plugin.solo.args import build_solo_args
from cdssl_plugin.training.callbacks.checkpoint import write_metrics
from cdssl_plugin.training.loop import train
from cdssl_plugin.training.spec import TrainingSpec
from cdssl_plugin.utils.io import atomic_write, write_json
from cdssl_plugin.utils.logging import logger
from cdssl_plugin.utils.seeding import derive_seed


@dataclass(frozen=True, repr=False, eq=False)
class Run:
    """A finished run.

    Attributes:
        results: The content of results.json. Empty in all but a launcher's main process.
        spec: What the run was resolved to.
    """

    results: dict[str, Any]
    spec: RunSpec
    _final_checkpoint: Checkpoint | None = None

    @property
    def folder(self) -> Path:
        """The directory with last.ckpt, metrics.csv, results.json and report.html."""
        return self.spec.directory.path

    @property
    def checkpoint(self) -> Path:
        """The path of last.ckpt."""
        return self.spec.directory.checkpoint_path

    @property
    def config(self) -> Config:
        """The resolved config."""
        return self.spec.config

    def _get_checkpoint(self) -> Checkpoint:
        return self._final_checkpoint or Checkpoint.open(self.checkpoint)

    @cached_property
    def encoder(self) -> Encoder:
        """The trained encoder."""
        return load_final_encoder(self._get_checkpoint(), self.spec.data_module.module)

    @property
    def history(self) -> list[dict[str, float]]:
        """The rows of metrics.csv."""
        return self._get_checkpoint().metadata.history

    @property
    def records(self) -> dict[str, list[Metrics]]:
        """The rows of the results table: the trained encoder, the initial one and any teacher."""
        trained_metrics = {**self.results["trained"], "collapsed": self.results.get("collapsed")}
        initial_row = START_ROW if self.spec.pretrained else UNTRAINED_ROW
        records = {self.config.name: [trained_metrics], initial_row: [self.results[UNTRAINED_ROW]]}
        if TEACHER_ROW in self.results:
            records[TEACHER_ROW] = [self.results[TEACHER_ROW]]
        return records

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, trained={self.results.get('trained')})"


def _build_training_spec(spec: RunSpec) -> TrainingSpec:
    config = spec.config
    order_seed = config.seed
    head_state_dict = None
    if config.continue_from:
        # A continued run must not repeat the batches of its parent.
        order_seed = derive_seed(config.seed, int(spec.identity["start"], 16))
        if spec.parent_checkpoint is not None:
            head_state_dict = spec.parent_checkpoint.content["state_dict"]
    targets = None
    if spec.distillation is not None:
        images = spec.splits.train
        targets = spec.distillation.build_targets(config, spec.initial_encoder, images)
        if config.head and head_state_dict is None and spec.resume_checkpoint is None:
            head_state_dict = spec.distillation.fit_head(spec.initial_encoder, images, targets)
    return TrainingSpec(
        config=config,
        initial_encoder=spec.initial_encoder,
        splits=spec.splits,
        schedule=spec.schedule,
        context=spec.context,
        output_directory=spec.directory.path,
        metadata=spec.build_metadata().to_dict(),
        order_seed=order_seed,
        head_state_dict=head_state_dict,
        teacher_targets=targets,
        resume_path=spec.resume_checkpoint.path if spec.resume_checkpoint else None,
    )


def _prepare_directory(spec: RunSpec) -> None:
    directory = spec.directory
    directory.results_path.unlink(missing_ok=True)  # It would describe a deleted checkpoint.
    arguments = build_solo_args(spec.config, spec.initial_encoder.spec, spec.splits.num_classes)
    write_json(directory.arguments_path, arguments)
    with atomic_write(directory.fingerprints_path) as file:
        file.write(spec.build_fingerprints().serialize(spec.trained_image_hashes))
    augmentation = build_augmentation(spec.config, spec.initial_encoder)
    with atomic_write(directory.views_path) as file:
        file.write(render_view_grid(spec.splits.train, augmentation))


def _get_finished_checkpoint(spec: RunSpec) -> Checkpoint | None:
    """Return the run's checkpoint if no training is left."""
    checkpoint = spec.resume_checkpoint
    if checkpoint is None or not checkpoint.metadata.finished:
        return None
    if checkpoint.path != spec.directory.checkpoint_path:
        raise UserError(
            f"{checkpoint.path} has finished. To train longer: cdssl pretrain "
            f"continue_from={checkpoint.path} max_epochs=N output_dir=NEW"
        )
    return checkpoint


def _select_adapted_weights(spec: RunSpec, checkpoint: Checkpoint) -> Checkpoint:
    selector = WeightSelector(
        spec.initial_encoder,
        spec.splits,
        spec.config,
        spec.context.device,
        spec.context.precision,
        teacher_approves=spec.distillation.approves if spec.distillation else None,
    )
    checkpoint = selector.save_selected_weights(checkpoint, spec.data_module.module)
    assert checkpoint.metadata.adaptation is not None
    logger.info(checkpoint.metadata.adaptation["sentence"])
    return checkpoint


def _save_projection(spec: RunSpec, checkpoint: Checkpoint) -> Checkpoint:
    """Fit the layer of `distillation.keep_projection` to the final weights, unless that is done."""
    if spec.distillation is None or checkpoint.metadata.projection is not None:
        return checkpoint
    student = load_checkpoint_encoder(checkpoint, spec.data_module.module)
    projection = spec.distillation.fit_final_projection(student, spec.splits.train)
    return checkpoint.save_updated(replace(checkpoint.metadata, projection=projection), {})


def execute_run(spec: RunSpec, initial_metrics: Metrics | None = None) -> Run:
    """Do what remains of a run: train, select adapted weights, and evaluate.

    Args:
        spec: The result of `resolve_run`.
        initial_metrics: The metrics of `spec.initial_encoder`, if they are already known.
    """
    if not spec.context.is_main_process:
        if _get_finished_checkpoint(spec) is None:
            train(_build_training_spec(spec))
        return Run({}, spec)

    with spec.directory.lock():
        spec = refresh_run_spec(spec)
        checkpoint = _get_finished_checkpoint(spec)
        if checkpoint is None:
            log_run_summary(spec)
            _prepare_directory(spec)
            train(_build_training_spec(spec))
            checkpoint = Checkpoint.open(spec.directory.checkpoint_path)
        elif spec.directory.has_arguments():
            # metrics.csv lags if the process was killed right after its last checkpoint.
            write_metrics(spec.directory.path, checkpoint.metadata.history)
        if spec.config.adapt.enabled:
            checkpoint = _select_adapted_weights(spec, checkpoint)
        if spec.config.distillation.keep_projection:
            checkpoint = _save_projection(spec, checkpoint)
        return Run(update_run_results(spec, checkpoint, initial_metrics), spec, checkpoint)
