"""BYOL (arXiv:2006.07733), with lightly's heads and loss."""

import copy
import math
from collections.abc import Sequence

import torch
from lightly.loss import NegativeCosineSimilarity
from lightly.models.modules.heads import BYOLPredictionHead, BYOLProjectionHead
from torch import Tensor, nn

from cdssl_plugin.config.types import PositiveFraction
from cdssl_plugin.loss.presets import get_view_pairs
from cdssl_plugin.methods.base import (
    Method,
    Range,
    TeacherOutputs,
    Views,
    forward_pooled_features,
    subtract_batch_mean,
)


def _compute_symmetric_loss(predictions: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    criterion = NegativeCosineSimilarity()
    losses = []
    for i, j in get_view_pairs(len(predictions)):
        losses.append(criterion(predictions[i], targets[j]))
        losses.append(criterion(predictions[j], targets[i]))
    return torch.stack(losses).mean()


class BYOL(Method):
    """Predicts, from one view, a moving-average teacher's projection of another view."""

    class Options(Method.Options):
        teacher_rate: PositiveFraction
        """One minus the teacher's initial momentum. It decays to 0 along a cosine."""

    search = {"teacher_rate": Range(0.002, 0.2)}
    head_class = BYOLProjectionHead
    is_capturable = True

    def setup(self, backbone: nn.Module, head: nn.Module, shape: tuple[int, int]) -> None:
        _, width = shape
        self.teacher = copy.deepcopy(backbone).requires_grad_(False)
        self.teacher_head = copy.deepcopy(head).requires_grad_(False)
        self.predictor = BYOLPredictionHead(width, self.options.proj_hidden_dim, width)

    def forward_teacher(self, inputs: Sequence[Tensor]) -> TeacherOutputs:
        features = [forward_pooled_features(self.teacher, view) for view in inputs]
        return features, [self.teacher_head(view) for view in features]

    def loss(self, views: Views) -> Tensor:
        predictions = [self.predictor(view) for view in views.projections]
        return _compute_symmetric_loss(predictions, views.teacher_projections)

    def backbone_loss(self, views: Views) -> Tensor:
        if not views.projections:  # Without a head, the predictor takes the features.
            return self.loss(views._replace(projections=views.features))
        return _compute_symmetric_loss(
            subtract_batch_mean(views.features), subtract_batch_mean(views.teacher_features)
        )

    @torch.no_grad()
    def after_step(self, backbone: nn.Module, head: nn.Module, progress: float | Tensor) -> None:
        # lightly's `update_momentum` takes only a Python float, which a CUDA graph would freeze.
        cosine = torch.as_tensor(math.pi * progress).cos()
        rate = self.options.teacher_rate * (1 + cosine) / 2
        student_parameters: list[Tensor] = [*backbone.parameters(), *head.parameters()]
        teacher_parameters: list[Tensor] = [
            *self.teacher.parameters(),
            *self.teacher_head.parameters(),
        ]
        differences = torch._foreach_sub(student_parameters, teacher_parameters)
        torch._foreach_mul_(differences, rate.to(differences[0].device))
        torch._foreach_add_(teacher_parameters, differences)
