"""Tests of the preset `auto`, and of the loss on the backbone's features."""

import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cdssl_plugin import CDSSLLoss
from cdssl_plugin.loss import kernels
from cdssl_plugin.loss.presets import TERMS
from tests import literal
from tests.loss.helpers import compute_gradient, compute_relative_error, create_views


def assert_same_value_and_gradient(value, expected, z):
    torch.testing.assert_close(value, expected, rtol=1e-9, atol=1e-12)
    assert compute_relative_error(compute_gradient(value, z), compute_gradient(expected, z)) < 1e-9


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    batch_size=st.integers(3, 40),
    width=st.integers(3, 40),
    kernel=st.sampled_from(["rbf", "imq", "linear"]),
    gamma=st.floats(0.05, 2),
    eta=st.floats(0, 1),
)
def test_auto_matches_the_documented_formula(batch_size, width, kernel, gamma, eta):
    z = create_views(batch_size, width)
    options = {"kernel": kernel, "gamma": gamma, "eta": eta}
    assert_same_value_and_gradient(CDSSLLoss(**options)(*z), literal.auto_loss(*z, **options), z)


@pytest.mark.parametrize("max_saved_item_count", [0, 4096])
@pytest.mark.parametrize("shape", [(50, 23), (23, 50)])
def test_tiling_does_not_change_the_result(monkeypatch, shape, max_saved_item_count):
    monkeypatch.setattr(kernels, "CPU_TILE_SIZE", 16)
    monkeypatch.setattr(kernels, "MAX_SAVED_ITEM_COUNT", max_saved_item_count)
    z = create_views(*shape)
    assert_same_value_and_gradient(CDSSLLoss()(*z), literal.auto_loss(*z), z)


@pytest.mark.parametrize(("shape", "offset"), [((300, 600), 0), ((600, 200), 0), ((96, 128), 30)])
def test_float32_gradients_are_accurate(shape, offset):
    z, float64_views = (
        create_views(*shape, offset=offset, dtype=d) for d in (torch.float32, torch.float64)
    )
    assert (
        compute_relative_error(
            compute_gradient(CDSSLLoss()(*z), z),
            compute_gradient(literal.auto_loss(*float64_views), float64_views),
        )
        < 1e-3
    )


def test_auto_reports_paper_terms_and_shares_that_sum_to_the_loss():
    z = create_views(20, 30)
    criterion = CDSSLLoss()
    loss = criterion(*z)
    expected = literal.terms(*z, gamma=1)
    torch.testing.assert_close(criterion.terms(*z), expected)
    centered_terms = literal.terms(*(view - view.mean(1, keepdim=True) for view in z), gamma=1)
    expected.update(ads=centered_terms["ads"], cds=centered_terms["cds"])
    torch.testing.assert_close(criterion.last_terms, {term: expected[term] for term in TERMS[:6]})
    torch.testing.assert_close(sum(criterion.last_shares.values()), loss)


def test_eight_weights_without_a_preset_select_eq_25():
    z = create_views(20, 30)
    weights = CDSSLLoss().weights_for(20, 30)
    assert_same_value_and_gradient(
        CDSSLLoss(weights=weights)(*z), literal.loss(*z, weights, gamma=1), z
    )
    assert_same_value_and_gradient(
        CDSSLLoss(weights=weights, form="auto")(*z), literal.auto_loss(*z), z
    )


def test_a_named_preset_decides_the_formula():
    z = create_views(20, 30)
    weights = CDSSLLoss().weights_for(20, 30)
    assert_same_value_and_gradient(CDSSLLoss("auto", weights)(*z), literal.auto_loss(*z), z)
    with pytest.raises(ValueError, match=r"Table 6.*all eight weights \(missing: acs, ccs"):
        CDSSLLoss(form="paper")


def test_kernel_has_no_effect_without_ads_and_cds():
    z = create_views(20, 30)
    off = {"ads": 0, "cds": 0}
    assert CDSSLLoss(weights=off)(*z) == CDSSLLoss(weights=off, kernel="imq", gamma=3)(*z)


def test_sample_terms_are_invariant_to_row_means():
    z = create_views(20, 30)
    criterion = CDSSLLoss(weights={"acf": 0, "ccf": 0})
    shift = torch.linspace(-5, 5, 20)[:, None]
    torch.testing.assert_close(criterion(*(view + shift for view in z)), criterion(*z))


def test_weighted_dependence_is_independent_of_the_batch_size():
    z = [view.detach() for view in create_views(1024, 64)]
    shares = []
    criterion = CDSSLLoss()
    for size in (64, 1024):
        actual = []
        for batches in zip(*(view.split(size) for view in z), strict=True):
            criterion(*batches)
            actual.append(criterion.last_shares["cds"].item())
        shares.append(sum(actual) / len(actual))
    assert shares[0] == pytest.approx(shares[1], rel=0.1)


def center_views(features):
    return [view - view.mean(0) for view in features]


@pytest.mark.parametrize("width", [12, 20, 40])
def test_features_add_the_same_loss_on_the_backbone(width):
    z = create_views(20, 30)
    features = create_views(20, width, seed=1, offset=2)
    criterion = CDSSLLoss(backbone_weight=0.5)
    backbone = literal.auto_loss(*center_views(features))
    assert_same_value_and_gradient(criterion.on_features(*features), backbone, features)
    torch.testing.assert_close(sum(criterion.last_shares.values()), backbone)

    criterion(*z)
    terms = criterion.last_terms
    loss = criterion(*z, features=features)
    for inputs in (z, features):
        assert_same_value_and_gradient(loss, literal.auto_loss(*z) + backbone / 2, inputs)
    torch.testing.assert_close(criterion.last_terms, terms)
    torch.testing.assert_close(criterion.last_shares["backbone"], backbone / 2)
    torch.testing.assert_close(sum(criterion.last_shares.values()), loss)


def test_backbone_weight_defaults_to_one_only_for_auto():
    z = create_views(20, 30)
    features = create_views(20, 12)
    all_weights = CDSSLLoss().weights_for(20, 30)
    assert CDSSLLoss().backbone_weight == CDSSLLoss("auto", all_weights).backbone_weight == 1
    for options in ({"preset": "mnist"}, {"weights": all_weights}, {"backbone_weight": 0}):
        criterion = CDSSLLoss(**options)
        assert criterion(*z) == criterion(*z, features=features)
        assert "backbone" not in criterion.last_shares
    criterion = CDSSLLoss("mnist", backbone_weight=1)
    expected = criterion(*z) + criterion(*center_views(features))
    assert_same_value_and_gradient(criterion(*z, features=features), expected, features)


@pytest.mark.parametrize("factor", [0, 3])
@pytest.mark.parametrize("term", TERMS[:6])
def test_weight_override_scales_the_backbone_term(term, factor):
    z = create_views(20, 30)
    features = create_views(20, 12, seed=1)
    default = CDSSLLoss()
    expected = default.on_features(*features) + (factor - 1) * default.last_shares[term]
    criterion = CDSSLLoss(weights={term: factor * default.weights_for(20, 30)[term]})
    criterion(*z, features=features)
    torch.testing.assert_close(criterion.last_shares["backbone"], expected)


@pytest.mark.parametrize("fill_value", [0.0, 0.1, 12345.678])
@pytest.mark.parametrize("constant_count", [5, 39, 40])
@pytest.mark.parametrize("preset", ["auto", "cifar10"])
@pytest.mark.parametrize("batch_size", [23, 50])
def test_constant_features_give_finite_loss_and_bounded_gradients(
    batch_size, preset, constant_count, fill_value
):
    features = create_views(batch_size, 40, dtype=torch.float32)
    for view in features:
        view.data[:, :constant_count] = fill_value
    loss = CDSSLLoss(preset).on_features(*features)
    assert loss.isfinite()
    assert compute_gradient(loss, features).abs().max() < 10


@pytest.mark.parametrize("shapes", [[(20, 12)], [(20, 12)] * 3, [(10, 12)] * 2])
def test_features_must_match_the_views(shapes):
    with pytest.raises(ValueError, match=r"one \(20, width\) tensor for each of the 2 views"):
        CDSSLLoss()(*create_views(20, 30), features=[torch.ones(shape) for shape in shapes])


def compute_global_gradients(rank=0, world_size=1):
    """Return the gradients of three views and their features for the rows of `rank`."""
    global_views = [
        *create_views(12, 20),
        create_views(12, 20, 1)[0],
        *create_views(12, 9, 2, offset=3),
        create_views(12, 9, 3)[0],
    ]
    local_views = [view.detach().chunk(world_size)[rank].requires_grad_() for view in global_views]
    loss = CDSSLLoss(gather_distributed=True)(*local_views[:3], features=local_views[3:])
    return torch.cat(torch.autograd.grad(loss, local_views), dim=1) / world_size  # as DDP averages


def run_rank(rank, directory):
    store = (directory / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    torch.save(compute_global_gradients(rank, 2), directory / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_features_are_centered_on_the_global_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    actual = torch.cat([torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)])
    torch.testing.assert_close(actual, compute_global_gradients())
