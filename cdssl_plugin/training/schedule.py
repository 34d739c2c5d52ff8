"""The length of a run in steps, and its learning rate schedule."""

from dataclasses import dataclass

from lightly.utils.scheduler import cosine_warmup_schedule

from cdssl_plugin.config.schema import Config
from cdssl_plugin.errors import UserError

_UNLIMITED = 10**9
_STEP_DECAY_FACTOR = 0.1


@dataclass(frozen=True)
class StepSchedule:
    """The batches and steps of a run. Checkpoints store these fields by name.

    Attributes:
        batch_size: The images in a batch on each device.
        world_size: The number of devices.
        accumulation: The batches in each optimizer step.
        steps_per_epoch: The optimizer steps in each epoch.
        steps: The step limit. `max_minutes` may end the run earlier.
    """

    batch_size: int
    world_size: int
    accumulation: int
    steps_per_epoch: int
    steps: int

    @classmethod
    def from_config(cls, config: Config, image_count: int, world_size: int) -> "StepSchedule":
        """Return the schedule for `image_count` images. Fewer than one batch become the batch."""
        if image_count < 2 * world_size:
            raise UserError(
                f"training needs at least {2 * world_size} images, and got {image_count}"
            )
        batch_size = min(config.optimizer.batch_size, image_count // world_size)
        batch_count = image_count // (batch_size * world_size)
        if isinstance(config.limit_train_batches, int):
            batch_count = min(batch_count, config.limit_train_batches)
        elif config.limit_train_batches is not None:
            batch_count = max(1, int(config.limit_train_batches * batch_count))
        accumulation = min(config.accumulate_grad_batches, batch_count)
        steps_per_epoch = batch_count // accumulation
        epoch_limit = config.max_epochs or _UNLIMITED
        steps = min(steps_per_epoch * epoch_limit, config.max_steps or _UNLIMITED)
        return cls(batch_size, world_size, accumulation, steps_per_epoch, steps)

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @property
    def images_per_step(self) -> int:
        return self.global_batch * self.accumulation

    @property
    def epochs(self) -> int:
        return self.count_epochs(self.steps)

    def count_epochs(self, step_count: int) -> int:
        """Return the number of epochs that `step_count` steps have begun."""
        return -(-step_count // self.steps_per_epoch)


def compute_lr_factor(config: Config, step: int, total_steps: int, steps_per_epoch: int) -> float:
    """Return the factor on every learning rate for the zero-based `step` of `total_steps`."""
    scheduler = config.scheduler
    if scheduler.name == "none":
        return 1.0
    if scheduler.name == "step":
        milestones = [epoch * steps_per_epoch for epoch in scheduler.lr_decay_steps or []]
        return _STEP_DECAY_FACTOR ** sum(step >= milestone for milestone in milestones)
    warmup_epochs = scheduler.get_warmup_epochs(total_steps / steps_per_epoch)
    return cosine_warmup_schedule(
        step,
        max_steps=total_steps + 1,  # As in solo-learn, the last step has a rate above `min_lr`.
        start_value=1.0,
        end_value=scheduler.min_lr / config.optimizer.lr,
        warmup_steps=round(warmup_epochs * steps_per_epoch),
        warmup_start_value=scheduler.warmup_start_lr / config.optimizer.lr,
    )
