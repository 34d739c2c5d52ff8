"""VICReg (arXiv:2105.04906), with lightly's head and the value of lightly's loss."""

from lightly.loss.vicreg_loss import invariance_loss, variance_loss
from torch import Tensor

from cdssl_plugin.config.types import NonNegativeFloat
from cdssl_plugin.loss.linalg import sum_off_diagonal_squares
from cdssl_plugin.methods.base import Method, Range, Views, average_over_view_pairs


def _compute_covariance_loss(z: Tensor) -> Tensor:
    """Return lightly's `covariance_loss`, without its boolean mask, which makes a GPU wait."""
    batch_size, width = z.shape
    z = z - z.mean(dim=0)
    return sum_off_diagonal_squares(z.T @ z / (batch_size - 1)) / width


class VICReg(Method):
    """Aligns the views, while each feature keeps its variance and the features decorrelate."""

    class Options(Method.Options):
        sim_loss_weight: NonNegativeFloat
        var_loss_weight: NonNegativeFloat
        cov_loss_weight: NonNegativeFloat

    search = {
        "sim_loss_weight": Range(5, 100),
        "var_loss_weight": Range(5, 100),
        "cov_loss_weight": Range(0.2, 10),
    }
    is_capturable = True

    def loss(self, views: Views) -> Tensor:
        return average_over_view_pairs(self._compute_pair_loss, views.projections)

    def _compute_pair_loss(self, z_a: Tensor, z_b: Tensor) -> Tensor:
        variance = (variance_loss(z_a) + variance_loss(z_b)) / 2
        covariance = _compute_covariance_loss(z_a) + _compute_covariance_loss(z_b)
        return (
            self.options.sim_loss_weight * invariance_loss(z_a, z_b)
            + self.options.var_loss_weight * variance
            + self.options.cov_loss_weight * covariance
        )
