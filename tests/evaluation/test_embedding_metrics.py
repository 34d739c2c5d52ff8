import numpy as np
import pytest
import torch

from cdssl_plugin.evaluation.embedding_metrics import compute_mean_correlations
from cdssl_plugin.loss.rank import compute_rankme
from tests.evaluation.helpers import create_embeddings


def test_rankme_of_known_spectra():
    assert compute_rankme(torch.eye(12)[:, :7]) == pytest.approx(7)
    assert compute_rankme(torch.ones(12, 7)) == pytest.approx(1, abs=1e-4)
    assert compute_rankme(torch.diag(torch.tensor([2.0, 1, 1]))) == pytest.approx(2**1.5)


def test_mean_correlations_match_numpy():
    embeddings = torch.randn(6, 9, generator=torch.Generator().manual_seed(0))
    matrices = [np.abs(np.corrcoef(rows)) for rows in (embeddings, embeddings.T)]
    expected = [matrix[~np.eye(len(matrix), dtype=bool)].mean() for matrix in matrices]
    data = create_embeddings(embeddings, torch.arange(6))
    assert compute_mean_correlations(data) == pytest.approx(expected)
