"""The training loop."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import torch
from lightning_fabric import Fabric

from cdssl_plugin.augmentations.multi_view import Batch
from cdssl_plugin.checkpoint.io import read_checkpoint
from cdssl_plugin.data.batches import BatchDataset
from cdssl_plugin.data.device_batches import iterate_device_batches
from cdssl_plugin.training.callbacks import Callback, create_callbacks
from cdssl_plugin.training.clock import TimeBudget, TrainingClock
from cdssl_plugin.training.cuda_graph import (
    WARMUP_STEP_COUNT,
    CudaGraphStep,
    StepFunction,
    find_capture_obstacle,
    log_eager_reason,
)
from cdssl_plugin.training.distributed import launch
from cdssl_plugin.training.module import PretrainingModule
from cdssl_plugin.training.schedule import compute_lr_factor
from cdssl_plugin.training.spec import TrainingSpec
from cdssl_plugin.training.state import TrainingState
from cdssl_plugin.training.step import TrainingStep
from cdssl_plugin.utils.device import set_cudnn_flags
from cdssl_plugin.utils.seeding import derive_seed

_GPU_DIVERGENCE_CHECK_INTERVAL = 100  # In steps. Each check makes the host wait for the device.


def _create_state(spec: TrainingSpec, fabric: Fabric) -> TrainingState:
    """Build the networks and the optimizer, and restore a resumed run."""
    config = spec.config
    is_cuda = fabric.device.type == "cuda"
    syncs_batchnorm = config.sync_batchnorm and fabric.world_size > 1
    module = PretrainingModule(
        config,
        spec.initial_encoder,
        spec.schedule.global_batch,
        num_classes=0 if spec.teacher_targets else spec.splits.num_classes,
        sync_batchnorm_device=fabric.device if syncs_batchnorm else None,
    )
    if spec.head_state_dict is not None:
        module.load_head(spec.head_state_dict)
    training_step = TrainingStep(
        config,
        module,
        spec.initial_encoder,
        fabric.device,
        spec.context.precision,
        capturable=is_cuda,
        teacher_targets=spec.teacher_targets,
    )
    state = TrainingState(spec, fabric, training_step, total_steps=spec.schedule.steps)
    if config.max_minutes:
        startup_step_count = WARMUP_STEP_COUNT + 1 if is_cuda else 1
        state.time_budget = TimeBudget(
            60 * config.max_minutes, spec.schedule.steps, startup_end_step=startup_step_count
        )
    if spec.resume_path is not None:
        state.load_checkpoint(read_checkpoint(spec.resume_path))
    training_step.model = fabric.strategy.setup_module(module)
    return state


def _select_step_function(state: TrainingState) -> StepFunction:
    if state.fabric.device.type != "cuda":
        return state.training_step
    obstacle = find_capture_obstacle(state.spec, state.training_step.module)
    if obstacle is None:
        return CudaGraphStep(state.training_step)
    if state.fabric.is_global_zero:
        log_eager_reason(obstacle)
    return state.training_step


def _create_batch_dataset(state: TrainingState) -> BatchDataset:
    schedule = state.spec.schedule
    images = state.spec.splits.train
    if state.spec.teacher_targets:  # Each image's label is its row in the table of targets.
        images = replace(images, labels=torch.arange(len(images)))
    return BatchDataset(
        images,
        state.training_step.augmentation,
        schedule.batch_size,
        batches_per_epoch=schedule.steps_per_epoch * schedule.accumulation,
        seed=state.spec.order_seed,
        rank=state.fabric.global_rank,
        world_size=schedule.world_size,
    )


def _run_step(state: TrainingState, step_function: StepFunction, batches: Iterator[Batch]) -> None:
    schedule = state.spec.schedule
    if state.step % schedule.steps_per_epoch == 0:
        # With this seed, dropout in a resumed run equals that of an uninterrupted run.
        torch.manual_seed(derive_seed(state.spec.order_seed, state.step, state.fabric.global_rank))
    start_seconds = state.clock.seconds
    step_batches = [next(batches) for _ in range(schedule.accumulation)]
    state.data_wait_seconds += state.clock.seconds - start_seconds

    state.lr_factor = compute_lr_factor(
        state.spec.config, state.step, state.total_steps, schedule.steps_per_epoch
    )
    state.training_step.set_schedule(state.lr_factor, (state.step + 1) / state.total_steps)
    state.views = step_function(step_batches)
    state.step += 1

    end_seconds = state.clock.seconds
    state.step_seconds = end_seconds - start_seconds
    if state.time_budget is not None:
        total_steps = state.time_budget.update(state.step, end_seconds, state.step_seconds)
        state.total_steps = state.fabric.broadcast(total_steps)


def _run_loop(state: TrainingState, batches: Iterator[Batch], callbacks: list[Callback]) -> None:
    step_function = _select_step_function(state)
    check_interval = _GPU_DIVERGENCE_CHECK_INTERVAL if state.fabric.device.type == "cuda" else 1
    while not state.is_finished:
        _run_step(state, step_function, batches)
        is_epoch_end = state.is_finished or state.step % state.spec.schedule.steps_per_epoch == 0
        if is_epoch_end or state.step % check_interval == 0:
            state.training_step.guard.raise_if_diverged(state.step, is_last_step=state.is_finished)
        for callback in callbacks:
            callback.on_step_end(state)
        if is_epoch_end:
            for callback in callbacks:
                callback.on_epoch_end(state)


def _train_process(spec: TrainingSpec, fabric: Fabric) -> None:
    is_cuda = fabric.device.type == "cuda"
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([fabric.device] if is_cuda else []))
        stack.enter_context(set_cudnn_flags(spec.context.precision != "32-true", benchmark=is_cuda))
        stack.enter_context(warnings.catch_warnings())
        # A capturable optimizer also takes the eager steps that precede a capture.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        state = _create_state(spec, fabric)
        callbacks = create_callbacks(state)
        for callback in callbacks:
            stack.callback(callback.close)
        accumulation = spec.schedule.accumulation
        batch_indices = range(state.step * accumulation, spec.schedule.steps * accumulation)
        batches = iterate_device_batches(_create_batch_dataset(state), batch_indices, fabric.device)
        stack.enter_context(closing(batches))
        state.clock = TrainingClock(state.history[-1]["seconds"] if state.history else 0.0)
        _run_loop(state, batches, callbacks)


def train(spec: TrainingSpec) -> None:
    """Train to the end of the run. The result is the checkpoint in `spec.output_directory`."""
    launch(partial(_train_process, spec), spec.config, spec.context)
