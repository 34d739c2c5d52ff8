"""The initial encoder of a run: its patch size, and the preprocessing of published weights."""

import pytest
import timm
import torch
from PIL import Image

from cdssl_plugin.models.backbones import EncoderSpec
from cdssl_plugin.models.pretrained import resize_encoder, wrap_custom_module
from cdssl_plugin.utils.logging import logger
from tests.models.helpers import build_test_encoder, create_images

IMAGES = create_images(2, width=75, height=48)


@pytest.mark.parametrize(
    ("name", "size", "expected_patch_size"),
    [("vit_tiny", 32, 4), ("test_vit", 28, 4), ("test_vit", 64, 8), ("test_vit", 96, 16)],
)
def test_new_transformer_gets_a_patch_size_for_its_images(
    name, size, expected_patch_size, monkeypatch
):
    messages = []
    monkeypatch.setattr(logger, "info", messages.append)
    encoder = build_test_encoder(IMAGES, name, {"data.image_size": size})
    assert encoder.backbone.patch_embed.patch_size == (expected_patch_size,) * 2
    is_logged = any(f"patches of {expected_patch_size} px" in message for message in messages)
    assert is_logged == (expected_patch_size != 16)
    rebuilt = EncoderSpec.from_dict(encoder.spec.to_dict()).build()
    assert rebuilt.pos_embed.shape[1] == 1 + (size // expected_patch_size) ** 2


def test_configured_and_pretrained_patch_sizes_are_kept():
    overrides = {"data.image_size": 32, "backbone.kwargs.patch_size": 16}
    encoder = build_test_encoder(IMAGES, "test_vit", overrides)
    assert encoder.backbone.patch_embed.patch_size == (16, 16)
    pretrained = build_test_encoder(IMAGES, "test_vit", {"data.image_size": 96})
    adapted = build_test_encoder(IMAGES, "test_vit", {"data.image_size": 32}, pretrained)
    assert adapted.backbone.patch_embed.patch_size == (16, 16)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_adaptation_keeps_the_published_preprocessing(crop_mode):
    overlay = {"crop_mode": crop_mode, "crop_pct": 0.95, "interpolation": "bilinear"}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=overlay)
    published = wrap_custom_module(model)
    for size in (160, 192):
        data_config = timm.data.resolve_model_data_config(model, args={"img_size": size})
        expected = timm.data.create_transform(**data_config)(Image.fromarray(IMAGES[0]))
        adapted = build_test_encoder(IMAGES, "test_resnet", {"data.image_size": size}, published)
        for encoder in (adapted, resize_encoder(published, size)):
            actual = encoder.normalize(255 * encoder.transform(IMAGES[0]))
            torch.testing.assert_close(actual, expected)
        assert EncoderSpec.from_dict(adapted.spec.to_dict()) == adapted.spec


def test_thumbnails_are_not_cropped():
    published = wrap_custom_module(timm.create_model("test_resnet"))
    adapted = build_test_encoder(IMAGES, "test_resnet", {"data.image_size": 64}, published)
    assert published.preprocessing.crop_pct < 1
    assert adapted.preprocessing.crop_pct == 1
