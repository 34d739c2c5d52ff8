"""LeJEPA (arXiv:2511.08544), with lightly's loss and head."""

import torch
from lightly.loss import LeJEPALoss
from lightly.models.modules.heads import LeJEPAProjectionHead
from torch import Tensor, nn

from cdssl_plugin.config.types import PositiveInt, Probability
from cdssl_plugin.methods.base import Method, Range, Views


class LeJEPA(Method):
    """Aligns the views, and brings random projections of the batch close to a Gaussian."""

    class Options(Method.Options):
        lamb: Probability
        slices: PositiveInt

    search = {"lamb": Range(0.005, 0.5)}
    head_class = LeJEPAProjectionHead
    is_capturable = True

    def setup(self, backbone: nn.Module, head: nn.Module, shape: tuple[int, int]) -> None:
        self.criterion = LeJEPALoss(self.options.lamb, sigreg_num_vectors=self.options.slices)

    def loss(self, views: Views) -> Tensor:
        projections = torch.stack(list(views.projections))
        # lightly requires local views. With only two views, the global ones serve as both.
        local_projections = projections[2:] if len(projections) > 2 else projections
        return self.criterion(global_proj=projections[:2], local_proj=local_projections)
