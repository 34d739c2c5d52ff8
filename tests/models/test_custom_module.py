"""User-supplied modules as backbones."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torchvision import models

from cdssl_plugin.errors import UserError
from cdssl_plugin.models.custom_module import has_trained_weights
from cdssl_plugin.models.pretrained import wrap_custom_module
from tests.models.helpers import build_test_encoder, create_images

IMAGES = create_images(48)


@pytest.fixture(scope="module")
def resnet():
    return models.resnet18().eval()


def embed_with_module(module):
    initial_encoder = wrap_custom_module(module)
    encoder = build_test_encoder(IMAGES, "resnet18", {"data.image_size": 64}, initial_encoder)
    return torch.from_numpy(encoder.embed(IMAGES[:2]))


def test_torchvision_resnet_gives_features_with_or_without_its_classifier(resnet):
    layers = list(resnet.children())[:-1]
    expected = embed_with_module(nn.Sequential(*layers, nn.Flatten()))
    assert expected.shape == (2, 512)
    torch.testing.assert_close(embed_with_module(resnet), expected)
    torch.testing.assert_close(embed_with_module(nn.Sequential(*layers)), expected)
    assert resnet.fc.out_features == 1000


def test_feature_maps_are_rejected_with_their_shape(resnet):
    with pytest.raises(UserError, match=r"got shape \(2, 512, 2, 2\).*AdaptiveAvgPool2d"):
        embed_with_module(nn.Sequential(*list(resnet.children())[:-2]))


@pytest.mark.parametrize(
    ("create_model", "feature_count"),
    [(models.mobilenet_v3_small, 1024), (models.squeezenet1_1, 512)],
)
def test_torchvision_classifier_is_removed_exactly_once(create_model, feature_count):
    encoder = wrap_custom_module(create_model())
    rebuilt = copy.deepcopy(encoder.spec.build(encoder.backbone))
    assert rebuilt(torch.rand(2, 3, 32, 32)).shape == (2, feature_count)


def test_stored_spec_without_the_option_keeps_the_classifier(resnet):
    stored_spec = replace(wrap_custom_module(resnet).spec, kwargs={})
    assert stored_spec.build(resnet).fc.out_features == 1000


def create_plain_cnn(seed, initialize=None):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 64, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 32),
    )
    if initialize:
        for index in (0, 2, 6):
            initialize(model[index].weight)
    return model


@pytest.mark.parametrize(
    "initialize",
    [
        None,
        nn.init.kaiming_normal_,
        nn.init.kaiming_uniform_,
        nn.init.xavier_normal_,
        nn.init.xavier_uniform_,
        nn.init.orthogonal_,
        nn.init.ones_,
        partial(nn.init.trunc_normal_, std=0.05, a=-0.1, b=0.1),
    ],
)
def test_new_cnn_without_normalization_is_untrained(initialize):
    assert not any(has_trained_weights(create_plain_cnn(seed, initialize)) for seed in range(10))


@pytest.mark.parametrize(("initialize", "step_count"), [(None, 10), (nn.init.xavier_normal_, 150)])
def test_trained_cnn_without_normalization_is_detected(initialize, step_count):
    model = create_plain_cnn(0, initialize)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    inputs = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255
    for _ in range(step_count):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), torch.arange(len(inputs)) % 12).backward()
        optimizer.step()
    assert has_trained_weights(model)
