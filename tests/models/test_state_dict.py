"""Loading files that other training frameworks wrote."""

import argparse

import pytest
import timm
import torch
import torchvision

from cdssl_plugin.errors import UserError
from cdssl_plugin.models.pretrained import load_encoder
from cdssl_plugin.models.state_dict import infer_architecture
from tests.models.helpers import perturb_weights


def add_prefix(prefix, state_dict):
    return {prefix + key: value for key, value in state_dict.items()}


def assert_has_weights(encoder, expected):
    actual = encoder.backbone.state_dict()
    torch.testing.assert_close(actual, {key: expected[key] for key in actual}, rtol=0, atol=0)


HEAD = {"head.mlp.0.weight": torch.ones(2, 2), "fc.2.weight": torch.ones(2, 2)}
LAYOUTS = {
    "plain": lambda weights, other: weights,
    "model": lambda weights, other: {"model": weights, "epoch": 3, "args": argparse.Namespace()},
    "state_dict": lambda weights, other: {"state_dict": add_prefix("module.", weights)},
    "lightning": lambda weights, other: {"state_dict": add_prefix("net._orig_mod.", weights)},
    "ema": lambda weights, other: {"state_dict": other, "state_dict_ema": weights},
    "dino": lambda weights, other: {
        "student": add_prefix("module.backbone.", other),
        "teacher": {**add_prefix("backbone.", weights), **HEAD},
    },
    "moco": lambda weights, other: {
        "state_dict": {
            "module.queue": torch.ones(2, 2),
            **add_prefix("module.encoder_k.", other),
            **add_prefix("module.encoder_q.", {**weights, **HEAD}),
        }
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_backbone_is_found_in_the_layouts_of_other_frameworks(layout):
    weights = perturb_weights(timm.create_model("test_resnet")).state_dict()
    other_weights = timm.create_model("test_resnet").state_dict()
    torch.save(LAYOUTS[layout](weights, other_weights), "weights.pth")
    assert_has_weights(load_encoder("weights.pth", architecture="test_resnet"), weights)
    module = timm.create_model("test_resnet")
    assert_has_weights(load_encoder("weights.pth", module=module), weights)


def test_timm_filter_removes_the_mask_token():
    weights = perturb_weights(timm.create_model("test_vit")).state_dict()
    torch.save({**weights, "mask_token": torch.zeros(1, 64)}, "weights.pth")
    assert_has_weights(load_encoder("weights.pth", architecture="test_vit"), weights)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [({"depth": 7}, "unexpected blocks.6"), ({"patch_size": 8}, "has shape")],
)
def test_weights_of_another_architecture_are_rejected(kwargs, message):
    torch.save({"model": timm.create_model("test_vit", **kwargs).state_dict()}, "weights.pth")
    with pytest.raises(UserError, match=message):
        load_encoder("weights.pth", architecture="test_vit")


def test_torchvision_resnet_loads_without_its_name():
    weights = torchvision.models.resnet18().state_dict()
    torch.save(weights, "weights.pth")
    encoder = load_encoder("weights.pth")
    assert encoder.spec.name == "resnet18"
    assert_has_weights(encoder, weights)


@pytest.mark.parametrize("name", ["resnet50", "vit_base_patch14_dinov2"])
def test_architecture_is_inferred_from_keys_and_shapes(name):
    with torch.device("meta"):
        tensors = timm.create_model(name).state_dict()
        if "dinov2" in name:
            tensors["mask_token"] = torch.zeros(1, 768)
    assert infer_architecture(tensors) == name


def test_unidentified_file_asks_for_the_architecture():
    torch.save(timm.create_model("test_vit").state_dict(), "weights.pth")
    with pytest.raises(UserError, match=r"load\(FILE, model=NAME\)"):
        load_encoder("weights.pth")
