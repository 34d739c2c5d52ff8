"""One optimizer step, as a function of tensors."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cdssl_plugin.augmentations.multi_view import Batch
from cdssl_plugin.config.schema import Config
from cdssl_plugin.data.preprocessing import Normalize
from cdssl_plugin.distillation.targets import TeacherTargets
from cdssl_plugin.methods.base import Views
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.models.factory import build_augmentation
from cdssl_plugin.optim.guard import NonFiniteGuard
from cdssl_plugin.training.metric_sums import MetricSums
from cdssl_plugin.training.module import ForwardOutput, PretrainingModule
from cdssl_plugin.training.optimizers import ScheduledOptimizer, build_optimizer
from cdssl_plugin.utils.device import resolve_memory_format

_INITIAL_LOSS_SCALE = 2.0**10


def _get_autocast_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    if precision == "32-true":
        return None
    return torch.float16 if precision == "16-mixed" and device.type != "cpu" else torch.bfloat16


class TrainingStep:
    """Augmentation, forward pass, loss, backward pass, optimizer update and metric sums.

    If `capturable`, every call dispatches the same operations, reads nothing back from the device
    and updates all state in place, so that a CUDA graph can replay it.

    Args:
        config: The run's config.
        module: The networks. They are moved to `device`.
        encoder: The encoder whose image size and normalization the views have.
        device: The training device.
        precision: "32-true", "16-mixed" or "bf16-mixed".
        capturable: Whether the learning rates and the skipping of failed steps stay on the device.
        teacher_targets: The targets of a distillation, whose batches are labeled by image index.

    Attributes:
        model: What the forward pass calls: `module`, or its DistributedDataParallel wrapper.
    """

    def __init__(
        self,
        config: Config,
        module: PretrainingModule,
        encoder: Encoder,
        device: torch.device,
        precision: str,
        *,
        capturable: bool,
        teacher_targets: TeacherTargets | None = None,
    ) -> None:
        self.teacher_targets = teacher_targets and teacher_targets.to(device)
        self.device = device
        self.memory_format = resolve_memory_format(
            device, channels_last=not config.performance.disable_channel_last
        )
        self.module = module.to(device).to(memory_format=self.memory_format)
        self.model: nn.Module = module
        self.augmentation = build_augmentation(config, encoder)
        self.normalize = Normalize(encoder.preprocessing).to(device)
        optimizer = build_optimizer(config, *module.get_parameter_lists(), capturable=capturable)
        self.optimizer = ScheduledOptimizer(optimizer, capturable=capturable)
        self.max_grad_norm = config.gradient_clip_val
        self.autocast_dtype = _get_autocast_dtype(precision, device)
        self.scaler = torch.amp.GradScaler(
            device.type, _INITIAL_LOSS_SCALE, enabled=self.autocast_dtype == torch.float16
        )
        self.guard = NonFiniteGuard(module)
        self.metric_sums = MetricSums()
        self._lr_factor = torch.zeros((), device=device)
        self._progress = torch.zeros((), device=device)
        if config.performance.compile:
            module.enable_compilation()
            if device.type == "cuda":  # On a CPU, augmentations select rows by their parameters.
                self.create_inputs = torch.compile(self.create_inputs, dynamic=False)  # type: ignore[method-assign]
        self.lr_factor: float | Tensor = 0.0
        self.progress: float | Tensor = 0.0

    def set_schedule(self, lr_factor: float, progress: float) -> None:
        """Set the values for the next call. A graph would freeze them if they were Python floats.

        Args:
            lr_factor: The factor on the peak learning rates.
            progress: The fraction of the run that is complete after the call.
        """
        self.lr_factor = lr_factor
        self.progress = progress
        if self.optimizer.capturable:
            self.lr_factor = self._lr_factor.fill_(lr_factor)
            if self.module.method.is_capturable:
                self.progress = self._progress.fill_(progress)

    def create_inputs(self, batch: Batch) -> list[Tensor]:
        """Return the augmented and normalized views of `batch`."""
        views = self.augmentation.apply_params(batch)
        return [self.normalize(view).to(memory_format=self.memory_format) for view in views]

    def _get_sync_context(self, is_last_batch: bool) -> AbstractContextManager[object]:
        if isinstance(self.model, DistributedDataParallel) and not is_last_batch:
            return self.model.no_sync()
        return nullcontext()

    def _get_autocast_context(self) -> AbstractContextManager[object]:
        if self.autocast_dtype is None:
            return nullcontext()
        return torch.autocast(self.device.type, self.autocast_dtype)

    def _forward(self, batch: Batch) -> ForwardOutput:
        inputs = self.create_inputs(batch)
        with self._get_autocast_context():
            targets = self.teacher_targets(inputs, batch.labels) if self.teacher_targets else ()
            return self.model(inputs, batch.labels, targets)

    def __call__(self, batches: Sequence[Batch]) -> Views:
        """Take one step on the mean gradient of `batches`, and return the last one's views."""
        self.guard.save_buffers()
        batch_metrics = []
        for index, batch in enumerate(batches, start=1):
            with self._get_sync_context(is_last_batch=index == len(batches)):
                output = self._forward(batch)
                if index == 1:
                    # Freeing the gradients before the forward pass lets glibc trim its heap, and
                    # the resulting page faults slow a CPU step by several percent.
                    self.module.zero_grad()
                self.scaler.scale(output.loss / len(batches)).backward()
            batch_metrics.append(output.metrics)

        self.scaler.unscale_(self.optimizer.optimizer)
        grad_norm = nn.utils.get_total_norm(self.optimizer.get_gradients())
        is_finite = self.guard.update(output.metrics["loss"], grad_norm, output.metrics)
        if self.max_grad_norm is not None:
            nn.utils.clip_grads_with_norm_(self.optimizer.parameters, self.max_grad_norm, grad_norm)
        self.optimizer.step(self.lr_factor, is_finite)
        self.scaler.update()
        self.module.method.after_step(self.module.backbone, self.module.projector, self.progress)

        for metrics in batch_metrics:
            self.metric_sums.add(metrics, is_finite)
        return output.views.detach()
