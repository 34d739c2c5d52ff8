"""The effective rank of embeddings, which detects collapse."""

import torch
from torch import Tensor

# The collapse threshold grows linearly with the maximum rank, up to `_RANK_CAP`.
_BASE_THRESHOLD = 1.5
_RANK_CAP = 256
_RANKS_PER_THRESHOLD_UNIT = 200
_MIN_MAX_RANK = 4


def compute_rankme(embeddings: Tensor) -> float:
    """Compute RankMe (arXiv:2210.02885), the exponential of the singular values' entropy.

    Args:
        embeddings: A tensor of shape (sample_count, width).
    """
    matrix = embeddings.detach().cpu().double()
    if matrix.shape[0] > matrix.shape[1]:
        matrix = matrix.T
    # The eigenvalues of the smaller Gram matrix are faster to compute than an SVD.
    singular_values = torch.linalg.eigvalsh(matrix @ matrix.T).clamp(min=0).sqrt()
    probabilities = singular_values / singular_values.sum().clamp(min=1e-30)
    return torch.special.entr(probabilities).sum().exp().item()


def is_collapsed(effective_rank: float, max_rank: int) -> bool:
    """Return whether `effective_rank` is close to 1, although it could reach `max_rank`."""
    threshold = _BASE_THRESHOLD + min(max_rank, _RANK_CAP) / _RANKS_PER_THRESHOLD_UNIT
    return max_rank >= _MIN_MAX_RANK and effective_rank < threshold
