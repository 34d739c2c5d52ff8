"""Augmentation and training on a CPU. Each baseline counts with its best allocation of cores."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from lightly.data import LightlyDataset
from lightly.loss import VICRegLoss
from omegaconf import OmegaConf
from PIL import Image
from torchvision.datasets import MNIST

from benchmarks.baselines import (
    LightlyLoop,
    find_best_allocation,
    resolve_arguments,
    run_lightly_loop,
    run_solo_script,
)
from benchmarks.common import (
    BenchmarkPaths,
    Row,
    add_solo_learn_to_path,
    create_throughput_row,
    measure_best_times,
    measure_steps_per_second,
)
from benchmarks.loss import compute_literal_loss
from cdssl_plugin import CDSSLLoss, pretrain
from cdssl_plugin.config.loading import parse_overrides
from cdssl_plugin.data.batches import BatchDataset
from cdssl_plugin.data.image_folder import ImageFolder
from cdssl_plugin.models.factory import build_augmentation
from cdssl_plugin.utils.device import has_bfloat16

USE_BFLOAT16 = has_bfloat16(torch.device("cpu"))
SMALL_CNN_ARGS = ("backbone.name=small_cnn", "expander_dim=256")
_WARMUP_STEPS = 5


def get_cifar_arguments(paths: BenchmarkPaths, split: str = "train") -> list[str]:
    """Return the arguments that train on `split` with Adam on a CPU."""
    return [
        "recipe=custom",
        "optimizer.name=adam",
        "optimizer.lr=1e-3",
        f"data.train_path={paths.get_split_directory(split)}",
        "data.image_size=32",
        "accelerator=cpu",
    ]


def _measure_cdssl_steps_per_second(*arguments: str) -> float:
    overrides = parse_overrides([*arguments, "probe.enabled=false"])
    train = partial(pretrain, **overrides, output_dir=tempfile.mkdtemp(dir="."))
    return measure_steps_per_second(train, _WARMUP_STEPS)


def _train_solo_vicreg(arguments: Sequence[str], worker_count: int) -> None:
    run_solo_script(
        "main_pretrain.py",
        "--config-name=vicreg.yaml",
        *arguments,
        f"data.num_workers={worker_count}",
        "auto_resume.enabled=false",
        "checkpoint.enabled=false",
    )


def benchmark_views(paths: BenchmarkPaths) -> Iterator[Row]:
    add_solo_learn_to_path()
    from solo.data.pretrain_dataloader import build_transform_pipeline

    batch_size = 512
    spec = resolve_arguments(*get_cifar_arguments(paths, "test"))
    augmentation = build_augmentation(spec.config, spec.initial_encoder)
    batches = BatchDataset(spec.splits.train, augmentation, batch_size, 1, seed=0)
    view_config = OmegaConf.create({**spec.config.views[0].model_dump(), "crop_size": 32})
    transform = build_transform_pipeline("cifar10", view_config)
    image_paths = ImageFolder.scan(paths.get_split_directory("test")).paths[:batch_size]
    images = [Image.open(path).convert("RGB") for path in image_paths]

    def augment_batch() -> object:
        views = augmentation.apply_params(batches.get_batch(0))
        return [spec.initial_encoder.normalize(view) for view in views]

    def augment_with_solo_learn() -> object:
        return [torch.stack([transform(image) for image in images]) for _ in range(2)]

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    seconds, baseline_seconds = measure_best_times([augment_batch, augment_with_solo_learn], 4)
    torch.set_num_threads(thread_count)
    view_count = 2 * batch_size
    yield create_throughput_row(
        "views, CIFAR recipe, one core",
        view_count / seconds,
        "solo-learn",
        view_count / baseline_seconds,
        "8x",
    )


def benchmark_mnist(paths: BenchmarkPaths) -> Iterator[Row]:
    root = paths.get_mnist_root()
    arguments = ["recipe=mnist", f"data.train_path={root}", "accelerator=cpu"]
    steps_per_second = _measure_cdssl_steps_per_second(*arguments, "max_steps=40")
    spec = resolve_arguments(*arguments, "max_steps=5")
    train = partial(
        run_lightly_loop, spec, partial(MNIST, root), compute_literal_loss, use_bfloat16=False
    )
    batch_size = spec.schedule.batch_size
    yield create_throughput_row(
        "images, MNIST recipe",
        batch_size * steps_per_second,
        "literal loss, PIL",
        batch_size * find_best_allocation(train, warmup_steps=1).steps_per_second,
        "4x",
    )


def benchmark_cifar(paths: BenchmarkPaths) -> Iterator[Row]:
    arguments = [*get_cifar_arguments(paths), *SMALL_CNN_ARGS]
    baseline_arguments = [*arguments, "max_steps=21"]
    spec = resolve_arguments("method=vicreg", *baseline_arguments)
    create_dataset = partial(LightlyDataset, str(paths.get_split_directory("train")))
    baselines = {
        "lightly": partial(
            run_lightly_loop, spec, create_dataset, VICRegLoss(), use_bfloat16=USE_BFLOAT16
        ),
        "solo-learn": partial(_train_solo_vicreg, baseline_arguments),
    }
    batch_size = spec.schedule.batch_size
    for name, train in baselines.items():
        yield create_throughput_row(
            "images, small_cnn on CIFAR",
            batch_size * _measure_cdssl_steps_per_second(*arguments, "max_steps=60"),
            f"VICReg in {name}",
            batch_size * find_best_allocation(train, _WARMUP_STEPS).steps_per_second,
            "2x",
        )


def benchmark_loss_fraction(paths: BenchmarkPaths) -> Iterator[Row]:
    batch_size = 256
    arguments = [
        f"data.train_path={paths.get_split_directory('test')}",
        f"optimizer.batch_size={batch_size}",
        "accelerator=cpu",
    ]
    step_seconds = 1 / _measure_cdssl_steps_per_second(*arguments, "max_steps=25")
    spec = resolve_arguments(*arguments)
    backbone: Any = spec.initial_encoder.backbone
    projections = torch.randn(2, batch_size, spec.config.expander_dim, requires_grad=True)
    features = torch.randn(2, batch_size, backbone.num_pooled, requires_grad=True)
    (loss_seconds,) = measure_best_times(
        [lambda: CDSSLLoss()(*projections, features=features.unbind()).backward()], seconds=2
    )
    yield Row(
        f"the default loss, batch {batch_size}",
        f"{1e3 * loss_seconds:.0f} ms",
        "a step of recipe=fast",
        f"{1e3 * step_seconds:.0f} ms",
        f"{loss_seconds / step_seconds:.1%}",
        "10%",
    )


def benchmark_processes(paths: BenchmarkPaths) -> Iterator[Row]:
    arguments = [*get_cifar_arguments(paths, "test"), *SMALL_CNN_ARGS, "data.memory_gb=0"]
    overrides = parse_overrides([*arguments, "max_epochs=3", "probe.enabled=false"])
    epoch_seconds = {}
    for process_count in (2, 1):
        history = pretrain(
            **overrides,
            devices=process_count,
            batch_size=256 // process_count,
            enable_progress_bar=False,
        ).history
        epoch_seconds[process_count] = (history[-1]["seconds"] - history[0]["seconds"]) / 2
    yield Row(
        "a streamed epoch on two processes",
        f"{epoch_seconds[2]:.1f} s",
        "one process",
        f"{epoch_seconds[1]:.1f} s",
        f"{epoch_seconds[2] / epoch_seconds[1]:.2f}x",
        "1.5x",
    )


def benchmark_resnet_step(paths: BenchmarkPaths) -> Iterator[Row]:
    spec = resolve_arguments(*get_cifar_arguments(paths, "test"))
    views = torch.randn(2, 512, 3, 32, 32).unbind()
    loops = [LightlyLoop(spec, loss, USE_BFLOAT16) for loss in (CDSSLLoss("cifar10"), VICRegLoss())]
    seconds, baseline_seconds = measure_best_times(
        [partial(loop.step, views) for loop in loops], seconds=30, min_rounds=2
    )
    yield Row(
        "ResNet-18 step, batch 512",
        f"{seconds:.2f} s",
        "the same with VICReg",
        f"{baseline_seconds:.2f} s",
        f"{seconds / baseline_seconds - 1:+.1%}",
        "+3%",
    )
