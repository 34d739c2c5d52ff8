"""The results.json of one run."""

import math
import statistics
from typing import Any

from cdssl_plugin.checkpoint.io import Checkpoint
from cdssl_plugin.commands.run_spec import RunSpec
from cdssl_plugin.commands.teacher_results import add_teacher_results
from cdssl_plugin.evaluation.metrics import (
    SELECTION_METRICS,
    Metrics,
    compute_metrics,
    describe_protocol,
)
from cdssl_plugin.loss.rank import is_collapsed
from cdssl_plugin.models.from_checkpoint import load_final_encoder
from cdssl_plugin.report.tables import UNTRAINED_ROW, compute_confidence_intervals
from cdssl_plugin.utils.logging import logger


def warn_if_accuracy_dropped(initial: Metrics, trained: Metrics, image_count: int) -> None:
    """Warn if training lowered the mean accuracy on `image_count` test images significantly."""
    if not image_count:
        return
    drop = statistics.mean(initial[name] - trained[name] for name in SELECTION_METRICS)
    # Twice the largest standard error that an accuracy in percent can have.
    if drop > 100 / math.sqrt(image_count):
        logger.warning(
            f"training lowered the given module's mean accuracy by {drop:.1f} points. If it was "
            'pretrained, pass adapt={"enabled": True}, which keeps the better weights.'
        )


def _evaluate_run(
    spec: RunSpec, checkpoint: Checkpoint, initial_metrics: Metrics | None
) -> dict[str, Any]:
    splits = spec.splits
    device = spec.context.device
    module = spec.data_module.module
    adaptation = checkpoint.metadata.adaptation
    initial_metrics = initial_metrics or compute_metrics(
        spec.initial_encoder, splits, spec.config, device
    )
    encoder = load_final_encoder(checkpoint, module)
    if adaptation and adaptation["blend"] == 0 and checkpoint.metadata.projection is None:
        trained_metrics = initial_metrics
    else:
        trained_metrics = compute_metrics(encoder, splits, spec.config, device)
    test_image_count = len(splits.test or ())
    if module is not None and not adaptation:
        warn_if_accuracy_dropped(initial_metrics, trained_metrics, test_image_count)
    collapsed = is_collapsed(trained_metrics["rankme"], len(splits.train))
    if collapsed:
        logger.warning("the run has collapsed: its embeddings span about one dimension")
    results = {
        "trained": trained_metrics,
        UNTRAINED_ROW: initial_metrics,
        "intervals": compute_confidence_intervals(trained_metrics, test_image_count),
        "collapsed": collapsed,
    }
    if spec.distillation is None:
        return results
    students = {"trained": encoder, UNTRAINED_ROW: spec.initial_encoder}
    return add_teacher_results(results, students, spec, spec.distillation)


def update_run_results(
    spec: RunSpec, checkpoint: Checkpoint, initial_metrics: Metrics | None
) -> dict[str, Any]:
    """Return the run's results, and compute them if the weights or the protocol have changed.

    Args:
        spec: The run.
        checkpoint: Its final checkpoint.
        initial_metrics: The metrics of `spec.initial_encoder`, if they are already known.
    """
    config = spec.config
    adaptation = checkpoint.metadata.adaptation
    protocol = describe_protocol(spec.splits, config)
    previous = spec.directory.read_results()
    if previous.get("adaptation") != adaptation:  # These describe other weights.
        previous = {}
    if previous and (previous.get("protocol") == protocol or not config.probe.enabled):
        return previous

    last_epoch = checkpoint.metadata.history[-1]
    results: dict[str, Any] = {
        "name": config.name,
        "recipe": config.recipe.name,
        "seed": config.seed,
        "epochs": last_epoch["epoch"],
        "steps": last_epoch["step"],
        "train_seconds": last_epoch["seconds"],
        "protocol": protocol,
    }
    if config.probe.enabled:
        results.update(_evaluate_run(spec, checkpoint, initial_metrics))
    if adaptation:
        results["adaptation"] = adaptation
    if "trained" in previous:
        results["by_earlier_protocol"] = previous
    spec.directory.write_results(results)
    return spec.directory.read_results()
