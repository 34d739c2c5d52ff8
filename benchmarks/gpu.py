"""Training throughput on a GPU, beside a lightly loop and beside eager steps."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from lightly.data import LightlyDataset
from lightly.loss import VICRegLoss

from benchmarks.baselines import find_best_allocation, resolve_arguments, run_lightly_loop
from benchmarks.common import (
    BenchmarkPaths,
    MissingRequirementError,
    Row,
    create_throughput_row,
    suppress_output,
)
from benchmarks.generated_images import write_noise_images
from cdssl_plugin import pretrain
from cdssl_plugin.config.loading import parse_overrides
from cdssl_plugin.utils.device import has_bfloat16

_ADAM_ARGS = ("recipe=custom", "optimizer.name=adam", "optimizer.lr=1e-3")
_CUDA_ARGS = ("accelerator=cuda", "performance.cuda_graph=true", "probe.enabled=false")
_COMPILE = "performance.compile=true"
_EAGER = "performance.cuda_graph=false"
_LIGHTLY = "VICReg in a lightly loop"
_PHOTO_COUNT = 5120
_PHOTO_SIZE = (500, 375)
_FALLBACK_THUMBNAIL_COUNT = 20_000


def _require_cuda() -> None:
    if not torch.cuda.is_available():
        raise MissingRequirementError("no CUDA device")


def _get_thumbnail_directory(paths: BenchmarkPaths) -> Path:
    if (paths.images / "train").is_dir():
        return paths.images / "train"
    return write_noise_images(Path("thumbnails"), _FALLBACK_THUMBNAIL_COUNT, 32, 32)


def measure_throughput(*arguments: str) -> float:
    """Return the images a second of `cdssl pretrain` after its first epoch, by its own metrics.

    The time includes all that happens between epochs.
    """
    overrides = parse_overrides([*_CUDA_ARGS, *arguments])
    with suppress_output():
        run = pretrain(**overrides, output_dir=tempfile.mkdtemp(dir="."))
    first_row, last_row = run.history[0], run.history[-1]
    image_count = (last_row["step"] - first_row["step"]) * run.config.optimizer.batch_size
    return image_count / (last_row["seconds"] - first_row["seconds"])


def _measure_lightly(image_directory: Path, *arguments: str) -> float:
    """Return the images a second of the lightly loop, once its prefetched batches are used."""
    spec = resolve_arguments("method=vicreg", *arguments, "max_steps=112", "data.memory_gb=0")
    train = partial(
        run_lightly_loop,
        spec,
        partial(LightlyDataset, str(image_directory)),
        VICRegLoss(),
        use_bfloat16=has_bfloat16(spec.context.device),
    )
    allocation = find_best_allocation(train, warmup_steps=48, is_gpu=True)
    return allocation.steps_per_second * spec.config.optimizer.batch_size


def benchmark_thumbnails(paths: BenchmarkPaths) -> Iterator[Row]:
    """Time ResNet-18 at 32 px."""
    _require_cuda()
    directory = _get_thumbnail_directory(paths)
    arguments = [*_ADAM_ARGS, f"data.train_path={directory}", "optimizer.batch_size=512"]
    baseline = _measure_lightly(directory, *arguments)
    for label, options in (("", ()), (", compiled", (_COMPILE,))):
        throughput = measure_throughput(*arguments, "max_epochs=4", *options)
        yield create_throughput_row(
            f"ResNet-18, 32 px{label}", throughput, _LIGHTLY, baseline, "3x"
        )


def benchmark_photos(_: BenchmarkPaths) -> Iterator[Row]:
    """Time ResNet-18 at 224 px from JPEG files."""
    _require_cuda()
    directory = write_noise_images(Path("photos"), _PHOTO_COUNT, *_PHOTO_SIZE)
    arguments = [*_ADAM_ARGS, f"data.train_path={directory}", "data.image_size=224"]
    baseline = _measure_lightly(directory, *arguments)
    for label, options in (("", ()), (", streamed", ("data.memory_gb=0",))):
        throughput = measure_throughput(*arguments, "max_epochs=10", *options)
        workload = f"ResNet-18, 224 px{label}"
        yield create_throughput_row(workload, throughput, _LIGHTLY, baseline, "2x")


def benchmark_fast_recipe(paths: BenchmarkPaths) -> Iterator[Row]:
    """Time `recipe=fast` with and without the CUDA graph."""
    _require_cuda()
    arguments = ["recipe=fast", f"data.train_path={_get_thumbnail_directory(paths)}"]
    eager_throughput = measure_throughput(*arguments, "max_epochs=2", _EAGER)
    throughput = measure_throughput(*arguments, "max_epochs=4")
    yield create_throughput_row("recipe=fast", throughput, "eager steps", eager_throughput, "5x")


def benchmark_gpu(paths: BenchmarkPaths) -> Iterator[Row]:
    """Run all benchmarks of this module."""
    for benchmark in (benchmark_fast_recipe, benchmark_thumbnails, benchmark_photos):
        yield from benchmark(paths)
