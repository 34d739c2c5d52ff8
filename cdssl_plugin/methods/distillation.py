"""Distillation with CDSSL's cross terms, in which a teacher's embedding is the second view."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, kl_div, normalize

from cdssl_plugin.config.types import NonNegativeFloat, PositiveFloat
from cdssl_plugin.loss.module import CDSSLLoss
from cdssl_plugin.loss.presets import convert_mean_to_sum_weights
from cdssl_plugin.methods.base import Method, Range, Views

_MIN_ALIGNMENT = 1e-4


def _compute_similarities(embeddings: Tensor) -> Tensor:
    """Return the (batch, batch) cosines between `embeddings`, centered over the batch."""
    unit_vectors = normalize(embeddings - embeddings.mean(dim=0))
    return unit_vectors @ unit_vectors.T


def _compute_centered_kernel(embeddings: Tensor, gamma: float) -> Tensor:
    """Return the doubly centered RBF kernel, with its diagonal left out."""
    kernel = (2 * gamma * (_compute_similarities(embeddings) - 1)).exp()
    off_diagonal = 1 - torch.eye(len(kernel), device=kernel.device)
    row_means = (kernel * off_diagonal).sum(dim=1, keepdim=True) / (len(kernel) - 1)
    return (kernel - row_means - row_means.T + row_means.mean()) * off_diagonal


def compute_dependence_loss(features: Tensor, targets: Tensor, gamma: float) -> Tensor:
    """Return the negative logarithm of the normalized HSIC, a scale-free form of Eq. 22.

    Args:
        features: The student's features, of shape (batch, any width).
        targets: The teacher's embeddings, of shape (batch, any other width).
        gamma: The kernel is exp(-gamma * squared distance) between unit vectors.
    """
    student_kernel = _compute_centered_kernel(features, gamma).flatten()
    teacher_kernel = _compute_centered_kernel(targets, gamma).flatten()
    return -cosine_similarity(student_kernel, teacher_kernel, dim=0).clamp(min=_MIN_ALIGNMENT).log()


def compute_similarity_kl_loss(features: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Return the KL divergence between the teacher's and the student's softmax over the batch."""
    self_mask = -1e4 * torch.eye(len(features), device=features.device)
    student_log_probs, teacher_log_probs = (
        (_compute_similarities(values) / temperature + self_mask).log_softmax(dim=1)
        for values in (features, targets)
    )
    return kl_div(student_log_probs, teacher_log_probs, reduction="batchmean", log_target=True)


class Distillation(Method):
    """Matches each view's outputs to `Views.teacher_features`.

    The head is linear. A second loss, which needs no common width, gives the backbone's own
    features the teacher's neighborhoods, so the head can be discarded.
    """

    class Options(Method.Options):
        loss: Literal["cdssl", "cosine", "kl"]
        """Cross-correlation and HSIC; a cosine loss alone; or that and KL on the backbone."""
        correlation_weight: PositiveFloat
        """The mean weight of ccs (Eq. 13) and of ccf (Eq. 19)."""
        backbone_weight: NonNegativeFloat
        gamma: PositiveFloat
        temperature: PositiveFloat

    search = {"backbone_weight": Range(0.2, 10)}
    is_capturable = True

    def head(self, features: int) -> nn.Module:
        return nn.Linear(features, self.options.proj_output_dim)

    def setup(self, backbone: nn.Module, head: nn.Module, shape: tuple[int, int]) -> None:
        mean_weights = dict.fromkeys(("ccs", "ccf"), self.options.correlation_weight)
        self.criterion = CDSSLLoss("auto", convert_mean_to_sum_weights(mean_weights, *shape))

    def loss(self, views: Views) -> Tensor:
        pairs = zip(views.projections, views.teacher_features, strict=True)
        if self.options.loss == "cdssl":
            return torch.stack([self.criterion(*pair) for pair in pairs]).mean()
        return 1 - torch.stack([cosine_similarity(*pair) for pair in pairs]).mean()

    def backbone_loss(self, views: Views) -> Tensor:
        pairs = zip(views.features, views.teacher_features, strict=True)
        if self.options.loss == "cdssl":
            losses = [compute_dependence_loss(*pair, self.options.gamma) for pair in pairs]
        else:
            losses = [compute_similarity_kl_loss(*pair, self.options.temperature) for pair in pairs]
        return torch.stack(losses).mean()

    def compute_total_loss(self, views: Views) -> Tensor:
        if self.options.loss == "cosine":
            return self.loss(views)
        return super().compute_total_loss(views)
