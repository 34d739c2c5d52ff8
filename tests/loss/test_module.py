"""Tests of CDSSLLoss against the reference equations in tests/literal.py."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightly.loss import BarlowTwinsLoss
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cdssl_plugin import CDSSLLoss
from cdssl_plugin.loss import kernels
from cdssl_plugin.loss.presets import PRESETS, TERMS, get_view_pairs
from tests import literal
from tests.loss.helpers import compute_gradient, compute_relative_error, create_views

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
MATRIX_PRODUCT_OPERATIONS = ("mm", "bmm", "addmm_", "baddbmm_")


class OperationRecorder(TorchDispatchMode):
    """Records the dispatched operations, except tensor views, which launch no kernel."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.devices = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if not func.is_view and name != "_unsafe_view":
            self.names.append(name)
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        self.devices |= {x.device.type for x in tensors}
        return result


def create_one_hot_weights(term):
    return {name: float(name == term) for name in TERMS}


def assert_terms_match(actual, expected, z):
    assert list(actual) == list(TERMS)
    for term in TERMS:
        torch.testing.assert_close(actual[term], expected[term], rtol=1e-9, atol=1e-13)
        actual_gradient = compute_gradient(actual[term], z)
        expected_gradient = compute_gradient(expected[term], z)
        assert (actual_gradient - expected_gradient).norm() <= 1e-9 * expected_gradient.norm(), term


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    batch_size=st.integers(3, 40),
    width=st.integers(3, 40),
    kernel=st.sampled_from(["rbf", "imq", "linear"]),
    gamma=st.floats(0.05, 4),
    eta=st.floats(0, 1),
)
def test_terms_match_the_literal_equations(batch_size, width, kernel, gamma, eta):
    z = create_views(batch_size, width)
    options = {"kernel": kernel, "gamma": gamma, "eta": eta}
    assert_terms_match(CDSSLLoss(**options).terms(*z), literal.terms(*z, **options), z)


def test_terms_match_for_the_smallest_batch():
    z = create_views(2, 2)
    torch.testing.assert_close(CDSSLLoss("mnist").terms(*z), literal.terms(*z))


@pytest.mark.parametrize("max_saved_item_count", [0, 4096])
@pytest.mark.parametrize("shape", [(50, 23), (23, 50), (32, 32)])
def test_tiling_does_not_change_the_result(monkeypatch, shape, max_saved_item_count):
    monkeypatch.setattr(kernels, "CPU_TILE_SIZE", 16)
    monkeypatch.setattr(kernels, "MAX_SAVED_ITEM_COUNT", max_saved_item_count)
    z = create_views(*shape)
    assert_terms_match(CDSSLLoss("mnist").terms(*z), literal.terms(*z), z)


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("shape", [(5, 7), (7, 5)])
def test_gradcheck(term, shape):
    assert torch.autograd.gradcheck(
        CDSSLLoss(weights=create_one_hot_weights(term)), create_views(*shape)
    )


@pytest.mark.parametrize(
    ("preset", "table_row"),
    [
        ("mnist", [1e-5, 0.01, 1e-4, 0.001, 1, 110, 0.1, 1]),
        ("cifar10", [1e-4, 0.1, 0.001, 0.1, 0.1, 150, 0.1, 5]),
        ("stl10", [1e-4, 0.1, 0.001, 0.1, 1, 200, 0.1, 6]),
        ("cifar100", [2e-4, 0.01, 0.01, 0.2, 1.2, 160, 0.2, 6]),
    ],
)
def test_presets_match_table_6(preset, table_row):
    z = create_views(12, 20)
    expected = literal.loss(*z, dict(zip(TERMS, table_row, strict=True)))
    torch.testing.assert_close(CDSSLLoss(preset)(*z), expected, rtol=1e-9, atol=0)


def test_ccf_alone_is_barlow_twins():
    z = create_views(64, 48)
    actual = CDSSLLoss(weights=create_one_hot_weights("ccf"))(*z)
    expected = BarlowTwinsLoss(lambda_param=0.05)(*z)
    assert compute_relative_error(actual, expected) < 1e-4
    assert compute_relative_error(compute_gradient(actual, z), compute_gradient(expected, z)) < 1e-4


def test_authors_convention_matches_their_released_code():
    generator = np.random.RandomState(0)
    base = generator.randn(256, 16) @ generator.randn(16, 384)
    z = [torch.from_numpy(base + 4 * generator.randn(256, 384)) for _ in range(2)]
    # From their commit a89a6ce. Their correlations have a factor (n-1)/n; cdf averages 200 draws.
    expected_values = {
        "acs": (2181.6836795845984, 0.01),
        "ccs": (126.8342426396369, 0.01),
        "acf": (5195.559829095141, 0.01),
        "ccf": (242.10045908640865, 0.01),
        "ads": (-0.07159392832079821, 1e-9),
        "cds": (-0.03238995821597766, 1e-9),
        "adf": (-0.3610327906855623, 1e-9),
        "cdf": (-0.13173545661625713, 0.002),
    }
    criterion = CDSSLLoss("mnist", convention="authors")
    for term, value in criterion.terms(*z).items():
        assert value.item() == pytest.approx(
            expected_values[term][0], rel=expected_values[term][1]
        ), term
    weights = criterion.weights_for(256, 384)
    assert [weights[term] for term in TERMS] == [1e-4, 0.001, 1e-5, 0.01, 1, 110, 0.1, 1]


def test_default_cdf_is_the_mean_over_all_permutations():
    z = create_views(6, 4)
    draws = [literal.terms(*z, order=list(o))["cdf"] for o in itertools.permutations(range(4))]
    torch.testing.assert_close(CDSSLLoss("mnist").terms(*z)["cdf"], torch.stack(draws).mean())


def test_random_permutation_matches_the_literal_equation():
    z = create_views(9, 14)
    torch.manual_seed(3)
    expected = literal.terms(*z, order=torch.randperm(14))
    torch.manual_seed(3)
    assert_terms_match(CDSSLLoss("mnist", random_permutation=True).terms(*z), expected, z)


def test_forward_records_terms_and_skips_zero_weights():
    z = create_views(16, 64)

    def count_matrix_products(criterion):
        with OperationRecorder() as recorder:
            criterion(*z).backward()
        return sum(name in MATRIX_PRODUCT_OPERATIONS for name in recorder.names)

    criterion = CDSSLLoss("mnist", weights=create_one_hot_weights("ccs"))
    assert count_matrix_products(criterion) == 3  # one product forward, two backward
    assert list(criterion.last_terms) == ["ccs"]
    torch.testing.assert_close(criterion.last_terms["ccs"], literal.terms(*z)["ccs"])
    assert not criterion.last_terms["ccs"].requires_grad


@pytest.mark.parametrize("preset", ["auto", "cifar10"])
def test_more_views_give_the_mean_over_pairs(preset):
    assert get_view_pairs(5) == [(0, 1), (0, 2), (1, 3), (0, 4)]
    z = create_views(12, 20) + create_views(12, 20, seed=1)
    features = create_views(12, 9, 2) + create_views(12, 9, 3)
    criterion = CDSSLLoss(preset, backbone_weight=1)

    def compute_outputs(*indices):
        selected_views = [z[i] for i in indices]
        loss = criterion(*selected_views, features=[features[i] for i in indices])
        grads = torch.autograd.grad(loss, z + features, materialize_grads=True)
        values = [*criterion.last_terms.values(), *criterion.last_shares.values()]
        values += [loss, *criterion.terms(*selected_views).values(), *grads]
        return torch.cat([value.flatten() for value in values])

    actual = torch.stack([compute_outputs(i, j) for i, j in get_view_pairs(4)])
    torch.testing.assert_close(compute_outputs(0, 1, 2, 3), actual.mean(0))


def test_terms_computes_only_the_named_terms():
    z = create_views(12, 20)
    terms = CDSSLLoss().terms
    names = ["cds", "acf"]
    assert list(terms(*z, names=names)) == names
    with pytest.raises(ValueError, match="expected each view to be a tensor, got list"):
        terms(*z, names)
    with pytest.raises(ValueError, match="did you mean 'cds'"):
        terms(*z, names=["cdss"])
    with pytest.raises(ValueError, match="two or more views"):
        terms(z[0])


@pytest.mark.parametrize("preset", ["auto", "cifar10"])
@pytest.mark.parametrize("shape", [(256, 256), (512, 1024), (2048, 256), (512, 4096)])
def test_loss_dispatches_few_operations_and_no_host_copies(preset, shape):
    # The meta device holds no values, so reading one back raises.
    z = [torch.empty(shape, device="meta", requires_grad=True) for _ in range(2)]
    with OperationRecorder() as recorder:
        torch.autograd.grad(CDSSLLoss(preset)(*z), z)
    assert len(recorder.names) < 250
    with recorder:
        CDSSLLoss(preset, backbone_weight=1, random_permutation=True)(
            *z, *z, features=z + z
        ).backward()
    assert recorder.devices == {"meta"}
    assert not {"_to_copy", "_local_scalar_dense"} & set(recorder.names)


def test_auto_weights_scale_with_the_summand_count():
    small, large = (CDSSLLoss().weights_for(*shape) for shape in [(64, 128), (1024, 2048)])
    assert small["ccf"] * 128 == pytest.approx(large["ccf"] * 2048)
    assert small["acs"] * 64 * 63 == pytest.approx(large["acs"] * 1024 * 1023)


@pytest.mark.parametrize("convention", ["paper", "authors"])
@pytest.mark.parametrize(("shape", "offset"), [((300, 600), 0), ((600, 200), 0), ((96, 128), 30)])
def test_float32_gradients_are_accurate(convention, shape, offset):
    z = create_views(*shape, offset=offset, dtype=torch.float32)
    float64_views = [view.detach().double().requires_grad_() for view in z]
    criterion = CDSSLLoss("cifar10", convention=convention)
    actual = criterion.terms(*z)
    exact = criterion.terms(*float64_views)
    for term in TERMS:
        assert compute_relative_error(actual[term], exact[term]) < 1e-3, term
        assert (
            compute_relative_error(
                compute_gradient(actual[term], z), compute_gradient(exact[term], float64_views)
            )
            < 1e-3
        ), term


class EmulatedTF32(TorchDispatchMode):
    """Rounds the two factors of every matrix product to 10 bits."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in MATRIX_PRODUCT_OPERATIONS:
            bits = [(x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF for x in args[-2:]]
            args = (*args[:-2], *(x.view(torch.float32) for x in bits))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("convention", ["paper", "authors"])
@pytest.mark.parametrize("shape", [(256, 512), (512, 128)])
def test_gradients_are_accurate_with_emulated_tf32(convention, shape):
    criterion = CDSSLLoss("cifar10", convention=convention)
    float64_views = create_views(*shape)
    z = create_views(*shape, dtype=torch.float32)
    exact = {
        term: compute_gradient(value, float64_views)
        for term, value in criterion.terms(*float64_views).items()
    }
    with EmulatedTF32():
        actual = {term: compute_gradient(value, z) for term, value in criterion.terms(*z).items()}
    for term in TERMS:
        assert 1e-5 < compute_relative_error(actual[term], exact[term]) < 1e-3, term


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_precision_ignores_autocast(device, dtype):
    z = [view.to(device) for view in create_views(32, 48, dtype=dtype)]
    loss_dtype = torch.float64 if dtype == torch.float64 else torch.float32
    expected = CDSSLLoss("cifar10")(*(view.to(loss_dtype) for view in z))
    with torch.autocast(device, dtype=torch.bfloat16):
        value = CDSSLLoss("cifar10")(*z)
        grad = torch.autograd.grad(value, z)
    assert value.dtype == loss_dtype
    assert torch.equal(value, expected)
    assert torch.equal(torch.cat(grad), compute_gradient(expected, z))


@pytest.mark.parametrize("fill_value", [0.0, 0.1, 7.3])
@pytest.mark.parametrize("index", [np.s_[3], np.s_[:, 3], np.s_[:]])
@pytest.mark.parametrize("preset", PRESETS)
def test_constant_items_give_bounded_gradients(preset, index, fill_value):
    z = create_views(24, 40, dtype=torch.float32)
    z[0].data[index] = fill_value
    value = CDSSLLoss(preset)(*z)
    assert value.isfinite()
    assert compute_gradient(value, z).abs().max() < 10


def test_an_item_without_variance_gets_no_gradient():
    z = create_views(24, 40, dtype=torch.float32)
    z[0].data[:, 3] = 0.1
    terms = CDSSLLoss().terms(*z)
    assert not compute_gradient(terms["acf"] + terms["ccf"], z)[:24, 3].any()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_input_propagates_to_all_terms(value):
    z = create_views(8, 12)
    z[0].data[1, 2] = value
    assert not any(term.isfinite() for term in CDSSLLoss().terms(*z).values())


@pytest.mark.parametrize(
    ("shape_a", "shape_b", "message"),
    [
        ((4, 8), (4, 9), "same shape"),
        ((4,), (4,), "same shape"),
        ((2, 4, 8), (2, 4, 8), "same shape"),
        ((1, 8), (1, 8), "batch of at least 2"),
    ],
)
def test_invalid_shapes_raise(shape_a, shape_b, message):
    with pytest.raises(ValueError, match=message):
        CDSSLLoss()(torch.ones(shape_a), torch.ones(shape_b))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "cifar-100"}, "did you mean 'cifar100'"),
        ({"weights": {"cdff": 1}}, "did you mean 'cdf'"),
        ({"weights": {"cds": -1}}, "only ads and adf"),
        ({"weights": {"cds": float("nan")}}, "finite"),
        ({"weights": dict.fromkeys(TERMS, 0)}, "all eight"),
        ({"kernel": "rfb"}, "did you mean 'rbf'"),
        ({"convention": "author"}, "did you mean 'authors'"),
        ({"gamma": 0}, "gamma"),
        ({"eta": -1}, "eta"),
        ({"backbone_weight": -1}, "backbone_weight"),
        ({"form": "papr"}, "did you mean 'paper'"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        CDSSLLoss(**options)


@pytest.mark.parametrize("preset", ["cifar10", "auto"])
def test_compiles_to_one_graph(preset):
    criterion = CDSSLLoss(preset)
    torch.compiler.reset()
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    for batch_size in (12, 10):  # the second is traced with a symbolic batch size
        z = create_views(batch_size, 20)
        features = create_views(batch_size, 6)
        actual, expected = (
            torch.autograd.grad(loss(*z, features=features), z + features, materialize_grads=True)
            for loss in (compiled, criterion)
        )
        torch.testing.assert_close(actual, expected)


@needs_cuda
def test_cuda_with_tf32_is_accurate_and_does_not_synchronize(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    float64_views = create_views(512, 1024)
    criterion = CDSSLLoss("cifar10")
    z = [view.detach().float().cuda().requires_grad_() for view in float64_views]
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = compute_gradient(criterion(*z), z)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (
        compute_relative_error(
            actual.cpu(), compute_gradient(criterion(*float64_views), float64_views)
        )
        < 1e-3
    )
