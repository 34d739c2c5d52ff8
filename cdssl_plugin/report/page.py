"""The description of an experiment in results.json, and the self-contained report.html."""

import base64
import functools
import platform
from collections.abc import Mapping, Sequence
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2
import torch
import yaml

from cdssl_plugin.config.schema import Config, DataConfig
from cdssl_plugin.data.splits import Splits
from cdssl_plugin.evaluation.metrics import describe_protocol
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.report import figures
from cdssl_plugin.report.paper import get_paper_metrics
from cdssl_plugin.report.tables import (
    MAIN_METRICS,
    MAJORITY_ROW,
    START_ROW,
    UNTRAINED_ROW,
    Results,
    build_table,
    describe_rows,
    format_evaluation_summary,
)
from cdssl_plugin.utils.io import write_text
from cdssl_plugin.utils.logging import logger

UmapPoints = Mapping[str, Sequence[Sequence[float]]]
"""For each row of the table, [x, y, label] of each image."""

_PACKAGES = ("cdssl-plugin", "torch", "lightly", "pytorch-lightning", "timm")
_TABLE_METRICS = {
    "main": MAIN_METRICS,
    "probes": ("mlp_top1", "transfer_top1"),
    "correlation": ("sample_correlation", "feature_correlation"),
}


def _get_dataset_title(data: DataConfig) -> str:
    """Return the name of a built-in dataset, or the end of the training directory's path."""
    if data.is_builtin:
        return data.dataset
    if data.train_path is None:
        return "your images"
    path = Path(data.train_path).resolve()
    return f"{path.parent.name}/{path.name}" if path.name.lower().startswith("train") else path.name


def _describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU (MPS)"
    return f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"


def describe_experiment(
    command: str,
    config: Config,
    target: Config | None,
    encoder: Encoder,
    splits: Splits,
    device: torch.device,
) -> dict[str, Any]:
    """Return the fields of results.json that say how the results were obtained.

    Args:
        command: The command line or Python call that repeats the experiment.
        config: The config of the run or evaluation.
        target: The config of the transfer dataset, if there is one.
        encoder: Provides the backbone's name and the image size.
        splits: The images that were trained on and scored.
        device: The device that the experiment ran on.
    """
    return {
        "command": command,
        "date": date.today().isoformat(),
        "versions": {
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in _PACKAGES},
        },
        "hardware": _describe_hardware(device),
        "recipe": config.recipe.name,
        "dataset": config.data.dataset,
        "transfer": target and target.recipe.name,
        "title": _get_dataset_title(config.data),
        "backbone": encoder.spec.name,
        "image_size": encoder.preprocessing.size,
        "train_images": len(splits.train),
        "test_images": len(splits.test or ()),
        "probe_epochs": config.probe.epochs,
        "knn_k": config.knn_eval.k,
        "protocol": describe_protocol(splits, config),
    }


@functools.cache
def _load_template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    return jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")


def render_report(results: Results, umap_points: UmapPoints, **image_grids: bytes) -> str:
    """Return the report as HTML.

    Args:
        results: The fields of `describe_experiment`, with `methods`, `seeds` and `configs`, and
            optionally `curves`, `adaptation`, `losses`, `differences`, `teacher` and `gallery`.
        umap_points: The points of the UMAP plots, which may be empty.
        **image_grids: The PNG files `views` and `neighbors`. Each may be omitted.
    """
    images = {**image_grids, "umap": figures.plot_umaps(umap_points)}
    curves = {name: histories for name, histories in results.get("curves", {}).items() if histories}
    if curves:
        images["accuracy_curves"] = figures.plot_accuracy_curves(curves)
        images["weighted_terms"] = figures.plot_weighted_terms(curves)
    records = results["methods"]
    tables = {name: build_table(records, keys) for name, keys in _TABLE_METRICS.items()}
    paper_metrics = {
        column.key: get_paper_metrics(results["dataset"], column.key, results["transfer"])
        for table in tables.values()
        for column in table.columns
    }
    return _load_template().render(
        results,
        tables=tables,
        paper_metrics={key: values for key, values in paper_metrics.items() if values},
        baseline_rows=(UNTRAINED_ROW, START_ROW, MAJORITY_ROW),
        row_descriptions=describe_rows(results),
        evaluation_summary=format_evaluation_summary(records, results["protocol"]),
        images={name: base64.b64encode(png).decode() for name, png in images.items() if png},
        config_texts={
            name: yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
            for name, config in results["configs"].items()
            if config
        },
    )


def write_report(
    directory: Path, results: Results, umap_points: UmapPoints, **image_grids: bytes
) -> None:
    """Write report.html to `directory`. See `render_report` for the other arguments."""
    path = directory / "report.html"
    write_text(path, render_report(results, umap_points, **image_grids))
    logger.info(f"Wrote {path}")
