"""Exports reproduce `Encoder.embed` without this package."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cdssl_plugin
from cdssl_plugin.errors import UserError
from cdssl_plugin.models.export import ONNX_OPSET_VERSION, export_onnx
from tests.helpers import run_cli, run_python
from tests.models.helpers import build_test_encoder, create_images, perturb_weights

IMAGES = create_images(4, width=150, height=211)
CROP_SETTINGS = [
    {"interpolation": "bilinear", "crop_mode": "squash", "published_crop": 0.9},
    {"interpolation": "bicubic", "crop_mode": "border", "published_crop": 1.0},
    {"interpolation": "bilinear", "crop_mode": "center", "published_crop": 1.15},
]
EMBED_SCRIPT = """
import sys, numpy, PIL.Image, torch
inputs = [transform(PIL.Image.fromarray(image)) for image in numpy.load("images.npy")]
numpy.save("{name}.npy", model(torch.stack(inputs)).detach())
assert "cdssl_plugin" not in sys.modules
"""
TIMM_TRANSFORM = (
    "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))"
)


def build_exportable_encoder(name, size, images=IMAGES, **settings):
    encoder = build_test_encoder(images, name, {"data.image_size": size})
    perturb_weights(encoder.backbone)
    return encoder.with_preprocessing(replace(encoder.preprocessing, **settings))


def execute_code(code):
    namespace = {}
    exec(code, namespace)
    return namespace


def test_printed_code_reproduces_embed_without_this_package(trained, capsys):
    np.save("images.npy", IMAGES)
    run_cli("export", f"checkpoint={trained / 'last.ckpt'}", "output=small_cnn")
    script = capsys.readouterr().out + EMBED_SCRIPT.format(name="small_cnn")
    expected = {"small_cnn": cdssl_plugin.load(trained).embed(IMAGES)}
    for name, size, settings in [
        ("resnet18", 32, {}),
        ("test_resnet", 160, CROP_SETTINGS[0]),
        ("test_vit", 32, CROP_SETTINGS[1]),
        ("fast_cnn", 20, CROP_SETTINGS[2]),
    ]:
        encoder = build_exportable_encoder(name, size, **settings)
        expected[name] = encoder.embed(IMAGES)
        script += cdssl_plugin.export(encoder, name) + EMBED_SCRIPT.format(name=name)
        np.testing.assert_array_equal(cdssl_plugin.load(f"./{name}").embed(IMAGES), expected[name])
    assert "model.conv1 = nn.Conv2d(3, 64, kernel_size=(3, 3)" in script

    # timm loads a standard model from the directory, and load.py runs from any directory.
    script += "model = timm.create_model('local-dir:test_vit', pretrained=True).eval()\n"
    script += TIMM_TRANSFORM + EMBED_SCRIPT.format(name="local_dir")
    expected["local_dir"] = expected["test_vit"]
    script += "import runpy; globals().update(runpy.run_path('resnet18/load.py'))"
    script += EMBED_SCRIPT.format(name="load_script")
    expected["load_script"] = expected["resnet18"]
    script += "model = timm.create_model('local-dir:test_resnet', pretrained=True, num_classes=7)\n"
    script += "assert model.fc.out_features == 7\nmodel.reset_classifier(0)\nmodel.eval()\n"
    script += TIMM_TRANSFORM + EMBED_SCRIPT.format(name="with_classifier")
    expected["with_classifier"] = expected["test_resnet"]

    run_python("-c", script)
    for name, embeddings in expected.items():
        actual = np.load(f"{name}.npy")
        np.testing.assert_allclose(actual, embeddings, atol=1e-5, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("settings", CROP_SETTINGS)
def test_export_of_multiband_encoder_reproduces_its_transform(settings):
    arrays = np.concatenate([IMAGES, IMAGES[..., :2]], axis=3) * np.float32(40) - 77
    encoder = build_exportable_encoder("small_cnn", 21, arrays, **settings)
    transform = execute_code(cdssl_plugin.export(encoder, "out"))["transform"]
    expected = encoder.normalize(255 * encoder.transform(arrays[0]))
    torch.testing.assert_close(transform(arrays[0]), expected, atol=5e-3, rtol=0)
    assert cdssl_plugin.load("out").preprocessing == encoder.preprocessing


@pytest.mark.parametrize(
    ("name", "settings"), [("fast_cnn", CROP_SETTINGS[2]), ("test_vit", CROP_SETTINGS[1])]
)
@pytest.mark.usefixtures("ieee_convolutions")
def test_onnx_export_reproduces_embed_and_has_no_local_paths(name, settings):
    onnx = pytest.importorskip("onnx")
    encoder = build_exportable_encoder(name, 32, **settings)
    path = Path("encoder.onnx")
    exported = execute_code(export_onnx(encoder, path))
    expected = encoder.embed(IMAGES)
    actual = exported["embed"]([Image.fromarray(image) for image in IMAGES])
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    pixels = torch.stack([encoder.transform(image) for image in IMAGES]).numpy()
    actual = exported["session"].run(None, {"pixels": pixels})[0]
    np.testing.assert_allclose(actual, expected, atol=1e-4)

    for text in (sys.prefix, str(Path(cdssl_plugin.__file__).parent), '.py", line'):
        assert text.encode() not in path.read_bytes()
    model = onnx.load(path)
    assert {opset.domain: opset.version for opset in model.opset_import}[""] == ONNX_OPSET_VERSION
    (metadata,) = model.metadata_props
    assert json.loads(metadata.value)["crop_mode"] == settings["crop_mode"]


def test_existing_export_is_replaced_only_with_overwrite(trained):
    cdssl_plugin.export(trained, "out")
    with pytest.raises(UserError, match="overwrite"):
        cdssl_plugin.export(trained, "out")
    assert "load_file" in cdssl_plugin.export(trained, "out", overwrite=True)
