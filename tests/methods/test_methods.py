"""The value and the gradient of each method's loss, against independent references."""

import pytest
import torch
from lightly.loss import NTXentLoss, VICRegLoss
from torch import nn
from torch.nn.functional import cosine_similarity

from cdssl_plugin import Method
from cdssl_plugin.methods import METHODS, build_method
from cdssl_plugin.methods.base import Views
from tests import literal
from tests.helpers import load_config

BATCH_SIZE = 12
WIDTH = 8


def create_method(name, *arguments):
    widths = (f"expander_dim={WIDTH}", f"method_kwargs.proj_output_dim={WIDTH}")
    method = build_method(load_config(name, [*widths, *arguments]))
    torch.manual_seed(0)
    method.setup(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), (BATCH_SIZE, WIDTH))
    return method.double()


def create_views(view_count=2):
    generator = torch.Generator().manual_seed(1)
    shared = torch.randn(BATCH_SIZE, WIDTH, generator=generator, dtype=torch.float64)
    noise = torch.randn(view_count, BATCH_SIZE, WIDTH, generator=generator, dtype=torch.float64)
    return [(0.6 * shared + 0.4 * view + 0.3).requires_grad_() for view in noise]


def assert_same_value_and_gradient(loss, expected_loss, inputs):
    torch.testing.assert_close(loss, expected_loss, rtol=1e-5, atol=0)
    torch.testing.assert_close(
        torch.autograd.grad(loss, inputs),
        torch.autograd.grad(expected_loss, inputs),
        rtol=1e-5,
        atol=1e-7,
    )


def compute_barlow_twins(z_a, z_b):
    """Return Eq. 1 of arXiv:2103.03230, with the weights of the method's config."""
    z_a, z_b = ((z - z.mean(0)) / (z.var(0, correction=0) + 1e-5).sqrt() for z in (z_a, z_b))
    errors = (z_a.T @ z_b / len(z_a) - torch.eye(WIDTH)).square()
    return 0.1 * (errors.trace() + 0.0051 * (errors.sum() - errors.trace()))


def compute_lejepa(z_a, z_b):
    """Return the loss of arXiv:2511.08544: the Epps-Pulley statistic on 256 random directions."""
    views = torch.stack([z_a, z_b])
    directions = torch.randn(WIDTH, 256, dtype=torch.float64)
    frequencies = torch.linspace(-3, 3, 33, dtype=torch.float64)
    phases = (views @ (directions / directions.norm(dim=0)))[..., None] * frequencies
    gaussian = (-(frequencies**2) / 2).exp()
    errors = ((1j * phases).exp().mean(dim=1) - gaussian).abs().square()
    statistic = BATCH_SIZE * torch.trapezoid(errors * gaussian, frequencies).mean()
    return 0.05 * statistic + 0.95 * (views - views.mean(dim=0)).square().mean()


REFERENCES = {
    "cdssl": literal.auto_loss,
    "vicreg": VICRegLoss(25, 25, 1),
    "simclr": NTXentLoss(0.2),
    "barlow": compute_barlow_twins,
    "lejepa": compute_lejepa,
}


@pytest.mark.parametrize("name", REFERENCES)
def test_loss_equals_reference(name):
    method = create_method(name, "method_kwargs.backbone_weight=0")
    views = create_views()
    torch.manual_seed(2)
    loss, _ = method(Views([], views, views))
    torch.manual_seed(2)
    assert_same_value_and_gradient(loss, REFERENCES[name](*views), views)


def test_byol_loss_is_the_negative_cosine_to_the_teachers_other_view():
    method = create_method("byol")
    projections = create_views()
    inputs = [view.detach().flip(1) for view in projections]
    loss, _ = method(Views.gather(inputs, projections, projections, method.forward_teacher(inputs)))
    targets = [method.teacher_head(method.teacher(view)) for view in inputs]
    similarities = [
        cosine_similarity(method.predictor(projection), target).mean()
        for projection, target in zip(projections, reversed(targets), strict=True)
    ]
    assert_same_value_and_gradient(loss, -sum(similarities) / 2, projections)


def test_backbone_weight_adds_the_loss_on_centered_features():
    method = create_method("simclr", "method_kwargs.backbone_weight=0.5")
    views = create_views(4)
    loss, _ = method(Views([], views[:2], views[2:]))
    centered_features = [view - view.mean(dim=0) for view in views[:2]]
    expected = NTXentLoss(0.2)(*views[2:]) + 0.5 * NTXentLoss(0.2)(*centered_features)
    assert_same_value_and_gradient(loss, expected, views)


def test_further_views_are_each_paired_with_one_of_the_first_two():
    views = create_views(4)
    loss, _ = create_method("vicreg")(Views([], views, views))
    pair_losses = [VICRegLoss()(views[i], views[j]) for i, j in ((0, 1), (0, 2), (1, 3))]
    assert_same_value_and_gradient(loss, sum(pair_losses) / 3, views)


@pytest.mark.parametrize("name", ["vicreg", "barlow"])
def test_loss_does_not_overflow_in_half_precision(name):
    view = torch.linspace(-2, 2, 32)[:, None].repeat(1, 1024).half()
    with torch.autocast("cpu", dtype=torch.float16):
        loss, _ = build_method(load_config(name))(Views.gather([], [view, view], [view, view]))
    assert loss.isfinite()


@pytest.mark.parametrize("progress", [0.5, torch.tensor(0.5)])
def test_byol_teacher_is_a_moving_average(progress):
    method = build_method(load_config("byol"))
    backbone = nn.Linear(2, 2)
    head = nn.Linear(2, 2)
    method.setup(backbone, head, (4, 2))
    initial_weight = backbone.weight.detach().clone()
    backbone.weight.data += 1
    method.after_step(backbone, head, progress)
    torch.testing.assert_close(method.teacher.weight, initial_weight + 0.005)


def test_subclass_is_not_capturable_unless_it_says_so():
    class Derived(METHODS["simclr"]):
        pass

    assert all(method.is_capturable for method in METHODS.values())
    assert not Derived.is_capturable
    assert not Method.is_capturable
