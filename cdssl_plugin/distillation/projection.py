"""Ridge regression from the student's features to the teacher's embeddings."""

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor

# As multiples of the features' total variance.
_RELATIVE_PENALTIES = np.logspace(-3, 2, 11)
MAX_REGRESSION_IMAGES = 10_000


def fit_projection(features: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Fit a linear layer, with the penalty that has the lowest leave-one-out error.

    Args:
        features: The inputs, of shape (n, in_features).
        targets: The outputs, of shape (n, out_features).

    Returns:
        The state dict of `nn.Linear(in_features, out_features)`.
    """
    total_variance = max(features.var(dim=0).sum().item(), 1e-12)
    ridge = RidgeCV(total_variance * _RELATIVE_PENALTIES)
    ridge.fit(features.double().numpy(), targets.double().numpy())
    return {
        "weight": torch.tensor(ridge.coef_, dtype=torch.float32).contiguous(),
        "bias": torch.tensor(ridge.intercept_, dtype=torch.float32),
    }
