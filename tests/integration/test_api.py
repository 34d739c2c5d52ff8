"""Tests of the Python API."""

import json
import logging
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import cdssl_plugin
from cdssl_plugin.commands import reports
from cdssl_plugin.utils.logging import logger
from tests.helpers import TINY_API_KWARGS, create_image, read_results, run_embed, run_python

IMAGES = np.stack([create_image(index % 3, index) for index in range(60)])
LABELS = ["abc"[index % 3] for index in range(60)]


def create_module(channel_count=3):
    return nn.Sequential(
        nn.Conv2d(channel_count, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
    )


def write_images(paths):
    for image, path in zip(IMAGES, paths, strict=True):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return paths


@pytest.fixture(scope="module")
def array_run(tmp_path_factory):
    """A run on `IMAGES` in its default directory, which is named by the images and labels."""
    checkpoint = {"dir": tmp_path_factory.mktemp("outputs")}
    return cdssl_plugin.pretrain(
        IMAGES, "small_cnn", labels=LABELS, checkpoint=checkpoint, **TINY_API_KWARGS
    )


def test_every_form_of_images_and_labels_identifies_the_same_run(array_run, monkeypatch):
    monkeypatch.setattr(reports, "write_run_report", lambda *_: None)  # It is slow to redraw.
    tensors = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
    files = write_images([f"classes/{label}/{index}.png" for index, label in enumerate(LABELS)])
    write_images([f"flat/{index}.png" for index in range(60)])
    label_by_file = {f"{index}.png": label for index, label in enumerate(LABELS)}
    rows = [f"{file},{label}" for file, label in label_by_file.items()]
    Path("flat/labels.csv").write_text("\n".join(["file,label", *rows]))
    np.save("images.npy", IMAGES)
    np.savez("images.npz", images=IMAGES, labels=LABELS)
    forms = {
        "Pillow images": (list(map(Image.fromarray, IMAGES)), LABELS),
        "files": (list(map(Path, files)), LABELS),
        "tensor": (tensors, LABELS),
        "channels-first array": (tensors.numpy(), LABELS),
        "Dataset": (torch.utils.data.TensorDataset(tensors, torch.arange(60) % 3), None),
        "pair": ((IMAGES, LABELS), None),
        "dict": ({"images": IMAGES, "labels": LABELS}, None),
        "directory": ("classes", None),
        "list of directories": (["classes"], None),
        "CSV labels": ("flat", Path("flat/labels.csv")),
        "dict labels": ("flat", label_by_file),
        "CSV file": ("flat/labels.csv", None),
        ".npy file": ("images.npy", LABELS),
        ".npz file": ("images.npz", None),
    }
    checkpoint = {"dir": array_run.folder.parent}
    for name, (data, labels) in forms.items():
        run = cdssl_plugin.pretrain(
            data, "small_cnn", labels=labels, checkpoint=checkpoint, **TINY_API_KWARGS
        )
        assert run.folder == array_run.folder, name
        assert run.results["trained"] == array_run.results["trained"], name


def test_loaded_encoder_reproduces_the_run(array_run):
    assert array_run.results == read_results(array_run.folder)
    encoder = cdssl_plugin.load(array_run.checkpoint)
    expected = array_run.encoder.embed(IMAGES)
    assert (type(expected), expected.shape) == (np.ndarray, (60, 256))

    tensors = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
    dataset = torch.utils.data.TensorDataset(tensors, torch.arange(60) % 3)
    files = write_images([Path(f"flat/{index}.png") for index in range(60)])
    for images in (list(map(Image.fromarray, IMAGES)), files, tensors, dataset):
        np.testing.assert_array_equal(encoder.embed(images), expected)
    np.testing.assert_allclose(encoder(tensors / 255).detach(), expected, atol=1e-5)
    results = cdssl_plugin.evaluate(encoder, IMAGES, labels=LABELS, probe={"epochs": 2}, brief=True)
    assert results["trained"] == array_run.results["trained"]


def test_embed_command_reads_an_array_file(array_run):
    np.save("images.npy", IMAGES.transpose(0, 3, 1, 2))
    embeddings, _ = run_embed(array_run.checkpoint, "images.npy", "layout=channels_first")
    np.testing.assert_array_equal(embeddings, array_run.encoder.embed(IMAGES))


def test_embed_command_applies_the_crop_mode(array_run):
    create_image(size=(48, 16)).save("wide.png")
    embeddings, _ = run_embed(array_run.checkpoint, "wide.png", "crop_mode=squash")
    encoder = array_run.encoder
    np.testing.assert_array_equal(embeddings, encoder.embed("wide.png", crop_mode="squash"))
    assert not np.allclose(embeddings, encoder.embed("wide.png"))


def test_bare_state_dict_loads_with_the_name_of_its_architecture():
    model = timm.create_model("test_resnet", num_classes=0)
    torch.save(model.state_dict(), "weights.pth")
    encoder = cdssl_plugin.load("weights.pth", "test_resnet")
    torch.testing.assert_close(encoder.backbone.state_dict(), model.state_dict(), rtol=0, atol=0)
    create_image().save("image.png")
    embeddings, _ = run_embed("weights.pth", "image.png", "model=test_resnet")
    np.testing.assert_array_equal(embeddings, encoder.embed("image.png"))


def test_val_data_accepts_a_pair(array_run):
    test_images = np.stack([create_image(index % 3, 100 + index) for index in range(21)])
    results = cdssl_plugin.evaluate(
        array_run.encoder, IMAGES, labels=LABELS, val_data=(test_images, LABELS[:21]), brief=True
    )
    assert results["protocol"]["scored_images"] == 21


def test_groups_stay_in_one_split():
    groups = [index // 15 for index in range(60)]
    run = cdssl_plugin.pretrain(
        IMAGES, "small_cnn", labels=LABELS, groups=groups, holdout=0.25, **TINY_API_KWARGS
    )
    assert run.results["protocol"]["scored_images"] in (15, 30)


def test_custom_module_is_copied_and_required_for_loading():
    module = create_module(1)
    gray_images = IMAGES[..., 0]
    initial_weight = module[0].weight.clone()
    run = cdssl_plugin.pretrain(gray_images, module, output_dir="run", **TINY_API_KWARGS)
    assert torch.equal(module[0].weight, initial_weight)
    assert not torch.equal(run.encoder.backbone[0].weight, initial_weight)
    with pytest.raises(ValueError, match=r"model=Sequential\(\.\.\.\)"):
        cdssl_plugin.load("run/last.ckpt")
    loaded = cdssl_plugin.load("run/last.ckpt", model=create_module(1))
    np.testing.assert_array_equal(loaded.embed(gray_images), run.encoder.embed(gray_images))
    assert cdssl_plugin.evaluate(loaded, gray_images)["untrained"] == run.results["untrained"]
    assert cdssl_plugin.pretrain(gray_images, module, output_dir="run").results == run.results


def get_global_state():
    return {
        "torch RNG": torch.get_rng_state().tolist(),
        "NumPy RNG": np.random.get_state()[1].tolist(),
        "Python RNG": random.getstate(),
        "warning filters": list(warnings.filters),
        "Lightning's log level": logging.getLogger("pytorch_lightning").level,
        "TF32": torch.backends.cudnn.allow_tf32,
    }


def test_api_prints_nothing_and_preserves_global_state(capsys, caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    initial_state = get_global_state()
    with caplog.at_level(logging.INFO, "cdssl_plugin"):
        run = cdssl_plugin.pretrain(
            IMAGES, "test_vit", labels=LABELS, image_size=32, **TINY_API_KWARGS
        )
        cdssl_plugin.load(run.folder).embed(IMAGES)
    assert get_global_state() == initial_state
    assert capsys.readouterr() == ("", "")
    assert "3 classes" in caplog.text


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        (IMAGES[0], {}, "at least 2 images"),
        (IMAGES, {"labels": [1, 2]}, "60 images and 2 labels"),
        (IMAGES, {"max_epoch": 1}, "did you mean 'max_epochs'"),
        (IMAGES, {"epochs": 1}, "unknown key 'epochs'"),
        (IMAGES, {"model": create_module(5)}, r"3 channel"),
        (IMAGES, {"model": nn.Conv2d(3, 4, 3)}, r"shape \(n, features\)"),
        (IMAGES, {"group_column": "patient", "group_level": 2}, "one of group_column and"),
        ([{"image": 1}] * 4, {}, "expected each item to be an image"),
        ([], {}, "no images"),
    ],
)
def test_invalid_input_raises_before_any_file_is_written(data, keys, message):
    with pytest.raises(cdssl_plugin.UserError, match=message):
        cdssl_plugin.pretrain(data, **keys)
    assert not list(Path().iterdir())


def test_script_trains_although_the_matplotlib_backend_is_missing(monkeypatch, image_directory):
    monkeypatch.setenv("MPLBACKEND", "not_installed")
    Path("script.py").write_text(
        "import json, os, sys, cdssl_plugin\n"
        "sys.modules['umap'] = None\n"
        "cdssl_plugin.pretrain(sys.argv[1], output_dir='run', **json.loads(sys.argv[2]))\n"
        "assert os.environ['MPLBACKEND'] == 'not_installed'\n"
    )
    run_python("script.py", image_directory, json.dumps(TINY_API_KWARGS))
    assert Path("run/report.html").is_file()


def test_installed_matplotlib_backend_stays_selected(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "svg")
    code = """if True:
        from cdssl_plugin.utils.process_state import ignore_missing_matplotlib_backend
        with ignore_missing_matplotlib_backend():
            import matplotlib
        print(matplotlib.get_backend())"""
    assert run_python("-c", code) == "svg\n"
