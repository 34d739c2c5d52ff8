"""`Encoder.embed`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cdssl_plugin.errors import UserError
from cdssl_plugin.models import encoder as encoder_module
from tests.helpers import run_cli_expecting_error, write_image_folder
from tests.models.helpers import build_test_encoder, create_images

IMAGES = create_images(12)


@pytest.fixture(scope="module")
def encoder():
    return build_test_encoder(IMAGES, overrides={"data.image_size": 16})


@pytest.mark.parametrize(
    "image",
    [IMAGES[1], torch.from_numpy(IMAGES[1]).permute(2, 0, 1), Image.fromarray(IMAGES[1])],
    ids=["hwc", "chw", "pillow"],
)
def test_one_image_gives_one_embedding(image, encoder):
    np.testing.assert_allclose(encoder.embed(image), encoder.embed(IMAGES)[1:2], atol=1e-6)


def test_targets_are_ignored(encoder):
    items = [(image, {"boxes": torch.zeros(2, 4)}) for image in IMAGES]
    np.testing.assert_array_equal(encoder.embed(items, num_workers=0), encoder.embed(IMAGES))


def test_return_paths_gives_the_file_of_each_row(encoder):
    directory = write_image_folder("in", ["Grape", "Grape White", "Grape-2"], 2)
    embeddings, paths = encoder.embed(directory, return_paths=True, num_workers=0)
    assert sorted(paths) == sorted(map(str, directory.glob("*/*")))
    expected = encoder(torch.stack([encoder.transform(path) for path in paths])).detach()
    np.testing.assert_allclose(embeddings, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("crop_mode", "sees_edge"), [(None, False), ("squash", True), ("border", True)]
)
def test_crop_mode_decides_whether_the_edge_of_a_wide_image_is_seen(crop_mode, sees_edge, encoder):
    images = create_images(1, width=64).repeat(2, axis=0)
    images[1, :, :4] = 255
    first, second = encoder.embed(images, crop_mode=crop_mode)
    assert np.allclose(first, second, atol=1e-7) != sees_edge


def test_unknown_crop_mode_is_rejected(encoder):
    with pytest.raises(UserError, match="crop_mode: expected one of center, squash, border"):
        encoder.embed(IMAGES, crop_mode="pad")


def test_embed_supports_and_restores_fp32_precision(encoder, request):
    expected = encoder.embed(IMAGES)
    request.getfixturevalue("ieee_convolutions")
    np.testing.assert_array_equal(encoder.embed(IMAGES), expected)
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"


def test_batches_are_copied_to_the_cpu_in_chunks(encoder, monkeypatch):
    expected = encoder.embed(IMAGES)
    copied_row_counts = []
    monkeypatch.setattr(encoder_module, "get_inference_batch_size", lambda *_: 1)
    monkeypatch.setattr(encoder_module, "_MAX_BUFFERED_VALUES", 5 * expected.shape[1])
    monkeypatch.setattr(
        torch.Tensor, "cpu", lambda tensor: copied_row_counts.append(len(tensor)) or tensor
    )
    np.testing.assert_allclose(encoder.embed(IMAGES, accelerator="cpu"), expected, atol=1e-6)
    assert copied_row_counts == [5, 5, 2]


def test_non_finite_embeddings_are_rejected(encoder):
    diverged = encoder.with_weights({"1.bias": torch.full((16,), torch.inf)})
    with pytest.raises(UserError, match="not finite"):
        diverged.embed(IMAGES)


def test_embed_command_keeps_an_existing_output(trained, image_directory):
    Path("existing.npz").write_text("content")
    message = run_cli_expecting_error(
        "embed",
        f"checkpoint={trained / 'last.ckpt'}",
        f"images={image_directory}",
        "output=existing.npz",
    )
    assert "overwrite=true" in message
    assert Path("existing.npz").read_text() == "content"
