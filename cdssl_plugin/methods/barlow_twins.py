"""Barlow Twins (arXiv:2103.03230), with lightly's loss and head."""

from lightly.loss import BarlowTwinsLoss
from lightly.models.modules.heads import BarlowTwinsProjectionHead
from torch import Tensor

from cdssl_plugin.config.types import NonNegativeFloat, PositiveFloat
from cdssl_plugin.methods.base import Method, Range, Views, average_over_view_pairs


class BarlowTwins(Method):
    """Brings the cross-correlation matrix of two views' features close to the identity."""

    class Options(Method.Options):
        lamb: NonNegativeFloat
        scale_loss: PositiveFloat

    search = {"lamb": Range(0.001, 0.2)}
    head_class = BarlowTwinsProjectionHead
    is_capturable = True

    def loss(self, views: Views) -> Tensor:
        criterion = BarlowTwinsLoss(self.options.lamb)
        return self.options.scale_loss * average_over_view_pairs(criterion, views.projections)
