"""The base class of self-supervised methods, and the batch that their loss sees."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from lightly.models.modules.heads import VICRegProjectionHead
from torch import Tensor, nn

from cdssl_plugin.config.types import BaseConfig, LayerWidth, NonNegativeFloat
from cdssl_plugin.loss.distributed import all_gather_with_grad
from cdssl_plugin.loss.linalg import disable_autocast
from cdssl_plugin.loss.presets import get_view_pairs

METHOD_SUBCLASSES: dict[str, type["Method"]] = {}
"""Every subclass of `Method` that has been defined, by `module.Class`."""

TeacherOutputs = tuple[Sequence[Tensor], Sequence[Tensor]]
"""A teacher's features and projections, with one tensor for each view."""


class Range(NamedTuple):
    """The interval that `tune` searches, on a logarithmic scale if it is positive."""

    low: float
    high: float

    @property
    def log(self) -> bool:
        return self.low > 0

    def position(self, value: float) -> float:
        """Return the position of `value` on the search scale, from 0 at `low` to 1 at `high`."""
        scale = math.log if self.log else float
        value = min(max(value, self.low), self.high)
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


def _gather_as_float32(outputs: Tensor) -> Tensor:
    return all_gather_with_grad(outputs.to(torch.promote_types(outputs.dtype, torch.float32)))


class Views(NamedTuple):
    """One batch. Each field holds one tensor for each view.

    All fields but `inputs` hold the images of all ranks, in at least float32.

    Attributes:
        inputs: This rank's normalized images, of shape (batch, channels, size, size).
        features: The backbone's outputs, of shape (batch, features).
        projections: The head's outputs, of shape (batch, width). Empty without a head.
        teacher_features: The features from `Method.forward_teacher`, if there is a teacher.
        teacher_projections: The projections from `Method.forward_teacher`.
    """

    inputs: Sequence[Tensor]
    features: Sequence[Tensor]
    projections: Sequence[Tensor]
    teacher_features: Sequence[Tensor] = ()
    teacher_projections: Sequence[Tensor] = ()

    @classmethod
    def gather(
        cls,
        inputs: Sequence[Tensor],
        features: Sequence[Tensor],
        projections: Sequence[Tensor],
        teacher_outputs: TeacherOutputs = ((), ()),
    ) -> "Views":
        """Gather one rank's outputs from all ranks, in a dtype in which no loss overflows."""
        fields = (features, projections, *teacher_outputs)
        return cls(inputs, *([_gather_as_float32(view) for view in field] for field in fields))

    def detach(self) -> "Views":
        return Views(*([view.detach() for view in field] for field in self))


def average_over_view_pairs(
    loss_function: Callable[[Tensor, Tensor], Tensor], views: Sequence[Tensor]
) -> Tensor:
    """Extend a loss of two views to any number of `views`, at a cost linear in that number."""
    losses = [loss_function(views[i], views[j]) for i, j in get_view_pairs(len(views))]
    return torch.stack(losses).mean()


def subtract_batch_mean(views: Sequence[Tensor]) -> list[Tensor]:
    """Center each of `views`, of shape (batch, width), over the batch."""
    return [view - view.mean(dim=0) for view in views]


def forward_pooled_features(backbone: nn.Module, inputs: Tensor) -> Tensor:
    """Return the features that a loss trains, of shape (batch, features).

    A backbone whose embedding is wider than those provides them as `forward_pooled`.
    """
    return getattr(backbone, "forward_pooled", backbone)(inputs)


class Method(nn.Module):
    """A self-supervised method. A subclass needs to define only `loss`.

    The method's own parameters are trained and stored with the encoder's.

    Args:
        options: The validated `method_kwargs`, as an instance of `Options`.

    Attributes:
        search: The options that `tune` searches, in addition to the learning rate.
        head_class: Builds the head from its input, hidden and output widths.
        is_capturable: Whether a CUDA graph may replay the step. That requires that the hooks read
            no tensor value in Python and keep no Python state between steps. `after_step` then
            receives `progress` as a tensor. A subclass does not inherit this attribute.
    """

    class Options(BaseConfig):
        """The config's `method_kwargs`, as a pydantic model."""

        proj_hidden_dim: LayerWidth
        proj_output_dim: LayerWidth
        backbone_weight: NonNegativeFloat | None = None
        """The weight of the same loss on the backbone's features."""

    search: ClassVar[Mapping[str, Range]] = {}
    head_class: ClassVar[Callable[[int, int, int], nn.Module]] = VICRegProjectionHead
    is_capturable: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        METHOD_SUBCLASSES[f"{cls.__module__}.{cls.__name__}"] = cls
        cls.is_capturable = vars(cls).get("is_capturable", False)

    def __init__(self, options: Any) -> None:
        super().__init__()
        self.options = options

    def head(self, features: int) -> nn.Module:
        """Build the projection head, from (batch, features) to (batch, width)."""
        return type(self).head_class(
            features, self.options.proj_hidden_dim, self.options.proj_output_dim
        )

    def setup(self, backbone: nn.Module, head: nn.Module, shape: tuple[int, int]) -> None:
        """Create the method's own modules. `shape` is the (batch, width) of the projections."""

    def forward_teacher(self, inputs: Sequence[Tensor]) -> TeacherOutputs:
        """Run a teacher on this rank's `inputs`, with the student's precision and BatchNorm."""
        return (), ()

    def loss(self, views: Views) -> Tensor:
        """Return the scalar loss. Autocast is disabled."""
        raise NotImplementedError

    def backbone_loss(self, views: Views) -> Tensor:
        """Return the loss on the backbone's features, centered over the batch."""
        return self.loss(
            views._replace(
                projections=subtract_batch_mean(views.features),
                teacher_projections=subtract_batch_mean(views.teacher_features),
            )
        )

    def compute_total_loss(self, views: Views) -> Tensor:
        """Return `loss` plus `backbone_weight` times `backbone_loss`."""
        loss = self.loss(views)
        if self.options.backbone_weight:
            return loss + self.options.backbone_weight * self.backbone_loss(views)
        return loss

    def after_step(self, backbone: nn.Module, head: nn.Module, progress: float | Tensor) -> None:
        """Run after each optimizer step. `progress` rises from 0 to 1 over the run."""

    def metrics(self, views: Views, *, every: bool) -> dict[str, Tensor]:
        """Return detached scalars of the latest loss, to be logged.

        Args:
            views: The latest batch.
            every: True in an additional call after each epoch, for costly metrics.
        """
        return {}

    def get_search_params(self, batch_size: int) -> dict[str, float]:
        """Return the values of the current options in the space `search`."""
        return {name: getattr(self.options, name) for name in self.search}

    def params_to_options(self, params: Mapping[str, float]) -> dict[str, Any]:
        """Return the dotted options that the search parameters `params` stand for."""
        return dict(params)

    def forward(self, views: Views) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss and the metrics of one training batch, on either backend."""
        with disable_autocast(views.features[0].device):
            has_head = len(views.projections) > 0
            loss = self.compute_total_loss(views) if has_head else self.backbone_loss(views)
            return loss, self.metrics(views, every=False)
