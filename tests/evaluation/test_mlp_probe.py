import pytest
import torch

from cdssl_plugin.evaluation.linear_probe import predict_linear_probe
from cdssl_plugin.evaluation.mlp_probe import predict_mlp_probe
from tests.evaluation.helpers import compute_probe_top1, create_embeddings, load_digit_embeddings


def test_only_the_mlp_probe_learns_xor():
    points = torch.randn(600, 2, generator=torch.Generator().manual_seed(0))
    data = create_embeddings(points, (points.prod(dim=1) > 0).long())
    assert compute_probe_top1(predict_linear_probe, data, data, 2, epochs=5) < 70
    assert compute_probe_top1(predict_mlp_probe, data, data, 2, epochs=5) > 90


@pytest.mark.parametrize("row_count", [100, 500])
def test_mlp_probe_matches_the_linear_probe_with_few_labels_and_wide_features(row_count):
    mixing = torch.randn(64, 2048, generator=torch.Generator().manual_seed(0))
    train, test = (
        part._replace(embeddings=(part.embeddings @ mixing).relu())
        for part in load_digit_embeddings()
    )
    train = train.select(torch.arange(row_count))
    linear_top1 = compute_probe_top1(predict_linear_probe, train, test)
    assert compute_probe_top1(predict_mlp_probe, train, test) > linear_top1 - 2


def test_mlp_probe_is_deterministic_and_preserves_the_global_generator():
    train, test = load_digit_embeddings()
    logits = predict_mlp_probe(train, test.embeddings, 10, 2)
    torch.rand(1)
    state = torch.get_rng_state()
    assert torch.equal(logits, predict_mlp_probe(train, test.embeddings, 10, 2))
    assert torch.equal(state, torch.get_rng_state())
