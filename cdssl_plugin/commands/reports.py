"""The reports of one run and of one evaluated encoder."""

from pathlib import Path
from typing import Any

import torch

from cdssl_plugin.commands.evaluate import EvaluationSpec, TransferEvaluation
from cdssl_plugin.commands.pretrain import Run
from cdssl_plugin.commands.teacher_results import build_student_gallery
from cdssl_plugin.errors import UserError
from cdssl_plugin.evaluation.metrics import NO_LABELS_MESSAGE
from cdssl_plugin.evaluation.visualization import compute_umap_points, find_nearest_neighbors
from cdssl_plugin.models.factory import build_augmentation
from cdssl_plugin.report.image_grids import render_image_grid, render_view_grid
from cdssl_plugin.report.page import describe_experiment, write_report
from cdssl_plugin.utils.io import write_json


def write_run_report(run: Run, command: str) -> None:
    """Write the report.html of an evaluated `run`, which was started by `command`."""
    spec = run.spec
    config = spec.config
    device = spec.context.device
    results = {
        **describe_experiment(command, config, None, spec.initial_encoder, spec.splits, device),
        "methods": run.records,
        "seeds": [config.seed],
        "curves": {config.name: [run.history]},
        "configs": {config.name: config.model_dump()},
        "adaptation": run.results.get("adaptation"),
    }
    views = render_view_grid(spec.splits.train, build_augmentation(config, spec.initial_encoder))
    if spec.distillation is None:
        neighbors = find_nearest_neighbors(run.encoder, spec.splits.train, device)
        write_report(run.folder, results, {}, views=views, neighbors=render_image_grid(neighbors))
        return
    stored_indices = run.results["neighbor_indices"].values()
    neighbor_indices = dict(zip(run.records, map(torch.tensor, stored_indices), strict=False))
    results["teacher"] = config.teacher
    results["gallery"] = build_student_gallery(spec.distillation, neighbor_indices)
    write_report(run.folder, results, {}, views=views)


def run_evaluation(
    spec: EvaluationSpec,
    transfer_recipe: str | None,
    output_directory: Path | None,
    command: str,
    *,
    brief: bool,
) -> dict[str, Any]:
    """Evaluate an encoder and its initial encoder.

    Args:
        spec: The encoder and its images.
        transfer_recipe: The recipe whose dataset is used for the transfer probe.
        output_directory: Where results.json and report.html are written, if anywhere.
        command: The command line, for the report.
        brief: Omit the initial encoder, the transfer probe and the report.

    Returns:
        The content of results.json.
    """
    config = spec.config
    splits = spec.splits
    encoders = {spec.name: spec.encoder}
    transfer = None
    if brief and splits.test is None:
        raise UserError(NO_LABELS_MESSAGE)
    if not brief:
        transfer = TransferEvaluation.from_config(config, transfer_recipe)
        initial_row, initial_encoder = spec.build_initial_encoder()
        encoders[initial_row] = initial_encoder

    metrics = {row: spec.compute_metrics(encoder, transfer) for row, encoder in encoders.items()}
    transfer_config = transfer.config if transfer else None
    results = {
        **describe_experiment(command, config, transfer_config, spec.encoder, splits, spec.device),
        **dict(zip(("trained", "untrained"), metrics.values(), strict=False)),
        "methods": {row: [record] for row, record in metrics.items()},
        "seeds": [config.seed],
        "configs": {spec.name: spec.encoder.config},
    }
    results["protocol"]["pretrained_images_may_score"] = spec.may_score_seen
    if output_directory is None:
        return results

    write_json(output_directory / "results.json", results)
    if not brief:
        umap_points = {
            row: compute_umap_points(encoder, splits, spec.device)
            for row, encoder in encoders.items()
        }
        neighbors = find_nearest_neighbors(spec.encoder, splits.trainval, spec.device)
        write_report(output_directory, results, umap_points, neighbors=render_image_grid(neighbors))
    return results
