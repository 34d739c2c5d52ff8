"""The teacher's targets in a training step."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from cdssl_plugin.data.preprocessing import Normalize, Preprocessing
from cdssl_plugin.models.encoder import Encoder

_MIN_TARGET_STD = 1e-8


class TeacherTargets(nn.Module):
    """The teacher's embeddings at length 1, less their mean, and at unit variance.

    Args:
        embeddings: The teacher's embedding of each training image, of shape (n, features).
        student_preprocessing: The normalization of the student's views.
        online_teacher: Embeds the student's own views in each step. If it is None, every view's
            target is the embedding of its whole image.
    """

    mean: Tensor
    std: Tensor
    table: Tensor

    def __init__(
        self,
        embeddings: Tensor,
        student_preprocessing: Preprocessing,
        online_teacher: Encoder | None = None,
    ) -> None:
        super().__init__()
        table = normalize(embeddings)
        self.register_buffer("mean", table.mean(dim=0))
        self.register_buffer("std", table.sub_(self.mean).std().clamp(min=_MIN_TARGET_STD))
        self.register_buffer("table", table.div_(self.std))
        self.student_normalize = Normalize(student_preprocessing)
        self.online_teacher = None
        if online_teacher is not None:
            backbone = copy.deepcopy(online_teacher.backbone).float()
            self.online_teacher = Encoder(backbone, online_teacher.spec)

    @torch.no_grad()
    def forward(self, inputs: Sequence[Tensor], image_indices: Tensor) -> list[Tensor]:
        """Return a target of shape (batch, features) for each of the normalized views `inputs`."""
        if self.online_teacher is None:
            return [self.table[image_indices]] * len(inputs)
        preprocessing = self.online_teacher.preprocessing
        targets = []
        for view in inputs:
            pixels = (view * self.student_normalize.std + self.student_normalize.mean) / 255
            if pixels.shape[1] > preprocessing.channels:
                pixels = pixels.mean(dim=1, keepdim=True)
            pixels = interpolate(pixels, preprocessing.size, mode="bilinear", antialias=True)
            embeddings = self.online_teacher(pixels).float()
            targets.append((normalize(embeddings) - self.mean) / self.std)
        return targets
