"""Capture of the training step as one CUDA graph, which removes the cost of launching kernels."""

import warnings
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from cdssl_plugin.augmentations.multi_view import Batch
from cdssl_plugin.methods.base import Views
from cdssl_plugin.models.backbones import CUSTOM_MODULE_PREFIX
from cdssl_plugin.training.module import PretrainingModule
from cdssl_plugin.training.spec import TrainingSpec
from cdssl_plugin.utils.logging import logger

StepFunction = Callable[[Sequence[Batch]], Views]

WARMUP_STEP_COUNT = 3
"""The eager steps before a capture. They create the optimizer's state and select kernels."""
_MAX_QUEUED_STEPS = 3


def find_capture_obstacle(spec: TrainingSpec, module: PretrainingModule) -> str | None:
    """Return why the step of a run on CUDA must run eagerly, or None if it can be captured."""
    if not spec.config.performance.cuda_graph:
        return "performance.cuda_graph=false"
    if spec.context.world_size > 1:
        return "several devices train together"
    if not module.method.is_capturable:
        return f"the method {spec.config.method} does not set is_capturable = True"
    is_custom_backbone = spec.initial_encoder.spec.name.startswith(CUSTOM_MODULE_PREFIX)
    if is_custom_backbone and not getattr(module.backbone, "is_capturable", False):
        return f"the model {type(module.backbone).__name__} does not set is_capturable = True"
    teacher = spec.teacher_targets and spec.teacher_targets.online_teacher
    if teacher and teacher.spec.is_custom and not getattr(teacher.backbone, "is_capturable", False):
        return f"the teacher {type(teacher.backbone).__name__} does not set is_capturable = True"
    return None


def log_eager_reason(reason: str) -> None:
    logger.info(f"The step runs eagerly, without a CUDA graph: {reason}")


class _CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_batches: list[Batch]
    static_views: Views


class CudaGraphStep:
    """Runs `step` eagerly for a few calls, and then replays it as a graph.

    Each batch shape has its own graph. A step that synchronizes with the host stays eager.

    Args:
        step: A function whose only inputs are its batches and tensors that are updated in place.
    """

    def __init__(self, step: StepFunction) -> None:
        self._step = step
        self._stream = torch.cuda.Stream()
        self._call_counts = Counter[tuple[torch.Size, ...]]()
        self._captured_steps: dict[tuple[torch.Size, ...], _CapturedStep] = {}
        self._queued_events: deque[torch.cuda.Event] = deque()
        self._is_disabled = False

    def __call__(self, batches: Sequence[Batch]) -> Views:
        """Take one step. The next call overwrites the returned views."""
        if self._is_disabled:
            return self._step(batches)
        shapes = tuple(batch.pixels.shape for batch in batches)
        self._call_counts[shapes] += 1
        if self._call_counts[shapes] < WARMUP_STEP_COUNT:
            return self._run_on_side_stream(batches)
        if self._call_counts[shapes] == WARMUP_STEP_COUNT:
            return self._run_and_detect_synchronization(batches)
        if shapes not in self._captured_steps:
            self._captured_steps[shapes] = self._capture(batches)
        return self._replay(self._captured_steps[shapes], batches)

    def _run_on_side_stream(self, batches: Sequence[Batch]) -> Views:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            views = self._step(batches)
        torch.cuda.current_stream().wait_stream(self._stream)
        return views

    def _run_and_detect_synchronization(self, batches: Sequence[Batch]) -> Views:
        """Find out before the capture whether it would fail, since it cannot be rolled back."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as records:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                views = self._run_on_side_stream(batches)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        for record in records:
            if "called a synchronizing CUDA operation" in str(record.message):
                log_eager_reason(f"{record.filename}:{record.lineno} synchronizes with the host")
                self._is_disabled = True
                break
        return views

    def _capture(self, batches: Sequence[Batch]) -> _CapturedStep:
        static_batches = [Batch(batch.pixels.clone(), batch.params.clone()) for batch in batches]
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets the DataLoader's thread pin memory during the capture.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            static_views = self._step(static_batches)
        if not self._captured_steps:
            logger.info("The step is replayed as one CUDA graph")
        return _CapturedStep(graph, static_batches, static_views)

    def _replay(self, captured_step: _CapturedStep, batches: Sequence[Batch]) -> Views:
        for static_batch, batch in zip(captured_step.static_batches, batches, strict=True):
            static_batch.pixels.copy_(batch.pixels)
            static_batch.params.copy_(batch.params)
        captured_step.graph.replay()
        # An unbounded queue would let the host's clock run far ahead of the device.
        self._queued_events.append(torch.cuda.current_stream().record_event())
        if len(self._queued_events) > _MAX_QUEUED_STEPS:
            self._queued_events.popleft().synchronize()
        return captured_step.static_views
