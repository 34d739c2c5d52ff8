"""`Preprocessing` against timm's evaluation transform."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from cdssl_plugin.data.preprocessing import CROP_MODES, Preprocessing

MEAN = (0.48, 0.45, 0.4)
STD = (0.2, 0.25, 0.3)


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize("crop_mode", CROP_MODES)
@pytest.mark.parametrize("crop_pct", [0.875, 1.0, 1.15])
def test_view_equals_timm_transform(crop_pct, crop_mode, interpolation):
    generator = np.random.default_rng(0)
    for size, height, width in generator.integers(12, 90, (20, 3)).tolist():
        image = generator.integers(0, 256, (height, width, 3), dtype=np.uint8)
        transform = timm.data.create_transform(
            (3, size, size),
            interpolation=interpolation,
            crop_pct=crop_pct,
            crop_mode=crop_mode,
            mean=MEAN,
            std=STD,
            normalize=False,
        )
        preprocessing = Preprocessing(size, MEAN, STD, None, crop_pct, interpolation, crop_mode)
        actual = torch.tensor(preprocessing.resize_and_crop(image)).permute(2, 0, 1)
        assert torch.equal(actual, transform(Image.fromarray(image)))


def test_default_settings_are_stored_under_the_original_keys():
    stored = Preprocessing(16, MEAN, STD).to_dict()
    assert stored.keys() == {"size", "mean", "std", "value_range", "published_crop"}
