"""An encoder accepts the value scale of its training images, and rejects others."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import cdssl_plugin
from cdssl_plugin.errors import UserError
from tests.helpers import TINY_API_KWARGS
from tests.models.helpers import build_test_encoder, create_images

IMAGES = create_images(40, width=20)
UNIT = IMAGES / np.float32(255)
SCALES = {
    "uint8": IMAGES,
    "unit": UNIT,
    "float_255": IMAGES.astype(np.float32),
    "uint16": IMAGES.astype(np.uint16) * 257,
    "12_bit": IMAGES.astype(np.uint16) * 16,
    "signed": 2 * UNIT - 1,
    "centered": UNIT - 0.5,
    "imagenet": (UNIT - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225]),
}
STANDARD_SCALES = ("uint8", "unit", "float_255", "uint16")


@pytest.fixture(scope="module")
def encoders():
    overrides = {"data.image_size": 16}
    return {name: build_test_encoder(SCALES[name], overrides=overrides) for name in SCALES}


@pytest.mark.parametrize("image_count", [10, 40])
def test_every_scale_gives_the_same_embeddings_or_an_error(image_count, encoders):
    for training_scale, input_scale in itertools.product(SCALES, repeat=2):
        encoder = encoders[training_scale]
        expected = encoder.embed(SCALES[training_scale][:image_count])
        is_evident = training_scale in STANDARD_SCALES and input_scale in STANDARD_SCALES
        try:
            actual = encoder.embed(SCALES[input_scale][:image_count])
        except UserError as error:
            assert not is_evident, (training_scale, input_scale)
            assert "value_range" in str(error)
        else:
            message = f"{training_scale} encoder, {input_scale} input"
            np.testing.assert_allclose(actual, expected, atol=1e-6, err_msg=message)


@pytest.mark.parametrize(
    ("training_scale", "input_scale", "message"),
    [
        ("unit", "imagenet", r"from -2\.\d+ to 2\.\d+, but the encoder expects values from 0 to 1"),
        ("unit", "signed", "from -1 to 1, but the encoder expects values from 0 to 1"),
        ("imagenet", "unit", r"from 0 to 1, but the encoder expects values from -2\.\d+ to 2\.\d+"),
        ("signed", "unit", "from 0 to 1, but the encoder expects values from -1 to 1"),
        ("uint8", "signed", "from -1 to 1, but the encoder expects 8-bit values"),
    ],
)
def test_other_scale_is_rejected_with_both_ranges(training_scale, input_scale, message, encoders):
    encoder = encoders[training_scale]
    for images in (SCALES[input_scale], SCALES[input_scale][0]):
        with pytest.raises(UserError, match=f"{message}.*value_range="):
            encoder.embed(images)
    with pytest.raises(UserError, match=message):
        encoder.transform(SCALES[input_scale][0])


@pytest.mark.parametrize("scale", SCALES)
def test_single_images_and_one_dark_image_are_accepted(scale, encoders):
    images = SCALES[scale]
    encoder = encoders[scale]
    expected = encoder.embed(images)
    for index in range(0, len(images), 4):
        np.testing.assert_allclose(encoder.embed(images[index])[0], expected[index], atol=1e-6)
    black = images[0, 0, 0]
    dark_image = (black + (images[1] - black) / 20).astype(images.dtype)
    assert np.isfinite(encoder.embed(dark_image)).all()


def test_dark_float_image_equals_its_8_bit_copy(encoders):
    dark_image = IMAGES[1] // 20
    expected = encoders["uint8"].embed(dark_image)
    for copy in (dark_image / 255, dark_image.astype(np.int64)):
        np.testing.assert_array_equal(encoders["uint8"].embed(copy), expected)


def test_value_range_argument_declares_another_scale(encoders):
    actual = encoders["unit"].embed(SCALES["signed"], value_range=(-1, 1))
    np.testing.assert_allclose(actual, encoders["unit"].embed(UNIT), atol=1e-6)
    with pytest.raises(UserError, match="LOW < HIGH"):
        encoders["unit"].embed(UNIT, value_range=(1, 1))


def test_encoder_with_a_window_accepts_its_training_images_with_or_without_statistics():
    images = SCALES["12_bit"]
    encoder = build_test_encoder(images, overrides={"data.value_range": [500, 1000]})
    stored = encoder.with_preprocessing(replace(encoder.preprocessing, pixel_statistics=None))
    np.testing.assert_array_equal(stored.embed(images), encoder.embed(images))


def test_nan_is_excluded_from_range_and_statistics():
    images = SCALES["12_bit"].astype(np.float32) + 1000
    padded = np.concatenate([images, np.full_like(images, np.nan)], axis=2)
    padded = np.concatenate([padded, np.full_like(padded[:1], np.nan)])
    actual = build_test_encoder(padded).preprocessing
    expected = build_test_encoder(images).preprocessing
    assert actual.value_range == expected.value_range == (1000, 5080)
    assert actual.pixel_statistics == expected.pixel_statistics
    np.testing.assert_allclose(actual.mean, (images.mean(axis=(0, 1, 2)) - 1000) / 4080, atol=1e-3)
    np.testing.assert_allclose(actual.std, images.std(axis=(0, 1, 2)) / 4080, atol=1e-3)


def test_val_data_in_another_scale_is_rejected():
    labels = np.arange(20) % 2
    with pytest.raises(UserError, match=r"val_data.*from -1 to 1.*data\.value_range"):
        cdssl_plugin.pretrain(
            UNIT[20:],
            "small_cnn",
            labels=labels,
            val_data=(SCALES["signed"][:20], labels),
            **TINY_API_KWARGS,
        )
