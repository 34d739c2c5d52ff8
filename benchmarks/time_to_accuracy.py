"""Accuracy against time on CIFAR-10: `recipe=fast`, and tuned SimCLR in a stock lightly loop."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.utils.scheduler import CosineWarmupScheduler
from matplotlib.figure import Figure

import cdssl_plugin as cdssl
from benchmarks.baselines import (
    LightlyLoop,
    find_best_allocation,
    resolve_arguments,
    run_lightly_loop,
)
from benchmarks.common import BenchmarkPaths, Row
from benchmarks.training import SMALL_CNN_ARGS, USE_BFLOAT16, get_cifar_arguments
from cdssl_plugin.evaluation.metrics import Metrics, compute_metrics

_BASELINE = "SimCLR in a lightly loop"
_BASELINE_EVALUATED_EPOCHS = (1, 3, 8, 24)
# The best point of a grid search on held-out training images.
_BASELINE_TEMPERATURE = 0.08
_BASELINE_LEARNING_RATE = 4e-3
_TARGET_SPEEDUP = 50
_DEFAULT_BUDGET_SECONDS = 300
_SEEDS = (0, 1, 2)
_METRIC_LABELS = {"linear_top1": "linear probe (%)", "knn_top1": "kNN (%)"}


class Measurement(NamedTuple):
    seconds: float
    metrics: Metrics

    def __str__(self) -> str:
        accuracies = " / ".join(f"{self.metrics[name]:.1f}" for name in _METRIC_LABELS)
        return f"{self.seconds:,.0f} s: {accuracies}"


def _measure_baseline(paths: BenchmarkPaths) -> Iterator[Measurement]:
    """Yield the initial encoder, and then points along one run. Evaluation is not timed."""
    spec = resolve_arguments(
        *get_cifar_arguments(paths),
        *SMALL_CNN_ARGS,
        "method=simclr",
        f"optimizer.lr={_BASELINE_LEARNING_RATE}",
        f"data.val_path={paths.get_split_directory('test')}",
        "max_steps=15",
    )
    create_dataset = partial(LightlyDataset, str(paths.get_split_directory("train")))
    criterion = NTXentLoss(_BASELINE_TEMPERATURE)
    train = partial(run_lightly_loop, spec, create_dataset, criterion, use_bfloat16=USE_BFLOAT16)
    allocation = find_best_allocation(train, warmup_steps=3)
    torch.manual_seed(0)
    loop = LightlyLoop(spec, criterion, USE_BFLOAT16)
    loader = loop.create_loader(create_dataset, allocation.worker_count)
    epoch_count = _BASELINE_EVALUATED_EPOCHS[-1]
    scheduler = CosineWarmupScheduler(loop.optimizer, 0, epoch_count * len(loader))
    evaluate = partial(
        compute_metrics, splits=spec.splits, config=spec.config, device=spec.context.device
    )
    yield Measurement(0, evaluate(spec.initial_encoder))

    default_thread_count = torch.get_num_threads()
    seconds = 0.0
    for epoch in range(1, epoch_count + 1):
        torch.set_num_threads(allocation.thread_count)
        start_time = time.perf_counter()
        for views, *_ in loader:
            loop.step(views)
            scheduler.step()
        seconds += time.perf_counter() - start_time
        torch.set_num_threads(default_thread_count)
        if epoch in _BASELINE_EVALUATED_EPOCHS:
            encoder = spec.initial_encoder.with_weights(loop.backbone.state_dict())
            yield Measurement(seconds, evaluate(encoder))


def _measure_fast_recipe(paths: BenchmarkPaths, budget_seconds: float, seed: int) -> Measurement:
    """Time the whole call, which includes reading the images and saving the run."""
    overrides: dict[str, Any] = {"seed": seed, "accelerator": "cpu", "probe": {"enabled": False}}
    start_time = time.perf_counter()
    run = cdssl.pretrain(
        paths.get_split_directory("train"),
        val_data=paths.get_split_directory("test"),
        max_minutes=budget_seconds / 60,
        **overrides,
    )
    seconds = time.perf_counter() - start_time
    return Measurement(seconds, cdssl.evaluate(run.encoder, brief=True)["trained"])


def _save_plot(curves: dict[str, list[Measurement]], path: Path) -> None:
    figure = Figure(figsize=(8, 3.1), layout="constrained")
    for axes, (metric, label) in zip(figure.subplots(1, 2), _METRIC_LABELS.items(), strict=True):
        for name, curve in curves.items():
            times = [measurement.seconds for measurement in curve]
            accuracies = [measurement.metrics[metric] for measurement in curve]
            axes.plot(times, accuracies, "o-", label=name)
        axes.set(xscale="log", xlabel="seconds", ylabel=label)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def benchmark_time_to_accuracy(paths: BenchmarkPaths) -> Iterator[Row]:
    baseline_curve = list(_measure_baseline(paths))
    for epoch, measurement in zip((0, *_BASELINE_EVALUATED_EPOCHS), baseline_curve, strict=True):
        yield Row(f"linear / kNN after epoch {epoch}", "", _BASELINE, str(measurement))
    baseline = baseline_curve[-1]
    seeds_by_budget = {
        baseline.seconds / 100: _SEEDS,
        baseline.seconds / 32: _SEEDS[:1],
        _DEFAULT_BUDGET_SECONDS: _SEEDS,
    }
    curve = []
    for budget_seconds, seeds in seeds_by_budget.items():
        for seed in seeds:
            measurement = _measure_fast_recipe(paths, budget_seconds, seed)
            if seed == _SEEDS[0]:
                curve.append(measurement)
            is_reached = all(
                measurement.metrics[name] >= baseline.metrics[name] for name in _METRIC_LABELS
            )
            yield Row(
                f"linear / kNN of recipe=fast, seed {seed}",
                str(measurement),
                _BASELINE,
                str(baseline),
                f"{baseline.seconds / measurement.seconds:.1f}x" if is_reached else "not reached",
                f"{_TARGET_SPEEDUP}x"
                if budget_seconds < baseline.seconds / _TARGET_SPEEDUP
                else "",
            )
    _save_plot({"CDSSL, recipe=fast": curve, _BASELINE: baseline_curve[1:]}, paths.plot)
