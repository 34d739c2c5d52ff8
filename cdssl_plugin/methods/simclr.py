"""SimCLR (arXiv:2002.05709), with lightly's head and the value of lightly's loss."""

import math

import torch
from lightly.models.modules.heads import SimCLRProjectionHead
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from cdssl_plugin.config.types import PositiveFloat
from cdssl_plugin.methods.base import Method, Range, Views, average_over_view_pairs


class SimCLR(Method):
    """Identifies the other view of each image among all views in the batch."""

    class Options(Method.Options):
        temperature: PositiveFloat

    search = {"temperature": Range(0.05, 1)}
    head_class = SimCLRProjectionHead
    is_capturable = True

    def loss(self, views: Views) -> Tensor:
        return average_over_view_pairs(self._compute_nt_xent, views.projections)

    def _compute_nt_xent(self, z_a: Tensor, z_b: Tensor) -> Tensor:
        """Return lightly's `NTXentLoss`, without its boolean indexing, which makes a GPU wait."""
        z = normalize(torch.cat([z_a, z_b]))
        logits = z @ z.T / self.options.temperature
        logits.diagonal().fill_(-math.inf)
        other_view_indices = torch.arange(len(z), device=z.device).roll(len(z_a))
        return cross_entropy(logits, other_view_indices)
