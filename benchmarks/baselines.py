"""The same training in a plain lightly loop, and in solo-learn's own scripts."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from lightly.transforms.multi_view_transform import MultiViewTransform
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms

from benchmarks.common import add_solo_learn_to_path, measure_steps_per_second
from cdssl_plugin.cli.solo import run_script
from cdssl_plugin.commands.resolve import resolve_run
from cdssl_plugin.commands.run_spec import RunSpec
from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.config.loading import parse_overrides
from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.methods import build_method
from cdssl_plugin.utils.device import set_cudnn_flags
from cdssl_plugin.utils.workers import CAN_FORK
from tests.reference.views import build_torchvision_transform

LossFunction = Callable[[Tensor, Tensor], Tensor]
DatasetFactory = Callable[..., Any]


class CoreAllocation(NamedTuple):
    """A division of the cores between DataLoader workers and torch's threads, and its speed."""

    steps_per_second: float
    worker_count: int
    thread_count: int


def resolve_arguments(*arguments: str) -> RunSpec:
    """Resolve `cdssl pretrain ARGUMENTS`. A baseline takes its encoder, head and views from it."""
    return resolve_run(ConfigLayers.from_overrides(parse_overrides(arguments)), DataModule())


def find_best_allocation(
    train: Callable[[int], object], warmup_steps: int, is_gpu: bool = False
) -> CoreAllocation:
    """Time `train(worker_count)` with several allocations of the cores, and return the fastest."""
    default_thread_count = torch.get_num_threads()
    core_count = os.cpu_count() or 1
    half_count = max(1, core_count // 2)
    candidates = {(half_count, max(1, default_thread_count - half_count)), (core_count, 1)}
    if not is_gpu:
        candidates |= {(0, default_thread_count), (half_count, default_thread_count)}
    allocations = []
    for worker_count, thread_count in candidates:
        torch.set_num_threads(thread_count)
        steps_per_second = measure_steps_per_second(partial(train, worker_count), warmup_steps)
        allocations.append(CoreAllocation(steps_per_second, worker_count, thread_count))
    torch.set_num_threads(default_thread_count)
    return max(allocations)


class LightlyLoop:
    """The backbone and the head of `spec`, trained with Adam as in lightly's examples."""

    def __init__(self, spec: RunSpec, loss_function: LossFunction, use_bfloat16: bool) -> None:
        self.spec = spec
        self.loss_function = loss_function
        self.use_bfloat16 = use_bfloat16
        self.device = spec.context.device
        self.backbone = copy.deepcopy(spec.initial_encoder.backbone).train()
        feature_dim: Any = self.backbone.num_features
        head = build_method(spec.config).head(feature_dim)
        self.model: Any = nn.Sequential(self.backbone, head)
        self.model.to(self.device).to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), spec.config.optimizer.lr, fused=True
        )

    def step(self, views: Sequence[Tensor]) -> None:
        views = [view.to(self.device, non_blocking=True) for view in views]
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bfloat16):
            z_a, z_b = (self.model(view.to(memory_format=torch.channels_last)) for view in views)
        self.optimizer.zero_grad()
        self.loss_function(z_a.float(), z_b.float()).backward()
        self.optimizer.step()

    def create_loader(
        self, create_dataset: DatasetFactory, worker_count: int, step_count: int | None = None
    ) -> DataLoader:
        """Return a loader that augments one image at a time, for one epoch or for `step_count`."""
        config = self.spec.config
        preprocessing = self.spec.initial_encoder.preprocessing
        view_transform = transforms.Compose(
            [
                build_torchvision_transform(config.augmentations[0], preprocessing.size),
                lambda view: view / 255,
                transforms.Normalize(preprocessing.mean, preprocessing.std, inplace=True),
            ]
        )
        dataset = create_dataset(transform=MultiViewTransform([view_transform, view_transform]))
        batch_size = config.optimizer.batch_size
        return DataLoader(
            dataset,
            batch_size,
            sampler=RandomSampler(dataset, num_samples=step_count and step_count * batch_size),
            num_workers=worker_count,
            pin_memory=self.device.type == "cuda",
            drop_last=True,
            multiprocessing_context="fork" if worker_count and CAN_FORK else None,
        )


def run_lightly_loop(
    spec: RunSpec,
    create_dataset: DatasetFactory,
    loss_function: LossFunction,
    worker_count: int,
    use_bfloat16: bool,
) -> None:
    """Train for `max_steps`, with workers that start only once."""
    loop = LightlyLoop(spec, loss_function, use_bfloat16)
    with set_cudnn_flags(allow_tf32=True, benchmark=True):
        for views, *_ in loop.create_loader(create_dataset, worker_count, spec.config.max_steps):
            loop.step(views)


def run_solo_script(script_name: str, *arguments: str) -> None:
    run_script(add_solo_learn_to_path() / script_name, arguments)
