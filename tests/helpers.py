"""Generated images and datasets, and functions that run the commands."""

import csv
import json
import pickle
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cdssl_plugin.cli import main
from cdssl_plugin.commands.resolve import resolve_run
from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.config.loading import find_config_file, parse_overrides
from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.methods import resolve_method_options
from cdssl_plugin.training import loop

ROOT = Path(__file__).resolve().parents[1]
SHORT_RUN_ARGS = (
    "optimizer.batch_size=16",
    "expander_dim=32",
    "max_epochs=2",
    "data.num_workers=0",
)
CPU_ARGS = ("accelerator=cpu", "precision=32")
TINY_CLI_ARGS = (
    "recipe=custom",
    "backbone.name=small_cnn",
    "probe.epochs=5",
    *SHORT_RUN_ARGS,
    *CPU_ARGS,
)
TINY_API_KWARGS = {
    "batch_size": 16,
    "expander_dim": 32,
    "max_epochs": 2,
    "num_workers": 0,
    "accelerator": "cpu",
    "precision": 32,
    "probe": {"epochs": 2},
}

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def run_cli(*arguments):
    main([str(argument) for argument in arguments])


def run_cli_expecting_error(*arguments):
    """Run a command that must fail, and return its error message."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments)
    assert str(exit_info.value).startswith("error: ")
    return str(exit_info.value)


def run_pretrain(image_directory, *arguments, out="run"):
    """Train a tiny run into the directory `out`, and return that directory."""
    paths = (f"data.train_path={image_directory}", f"output_dir={out}")
    run_cli("pretrain", *TINY_CLI_ARGS, *paths, *arguments)
    return Path(out)


def load_config(name, arguments=()):
    """Return the config of `cdssl pretrain --config-name NAME ARGUMENTS`."""
    layers = ConfigLayers.from_overrides(parse_overrides(arguments), find_config_file(name))
    return resolve_method_options(layers.to_config())


def resolve_test_run(image_directory, *arguments):
    """Return the `RunSpec` of a tiny run, without training it."""
    overrides = parse_overrides([*TINY_CLI_ARGS, f"data.train_path={image_directory}", *arguments])
    return resolve_run(ConfigLayers.from_overrides(overrides), DataModule())


def patch_step_inputs(monkeypatch, step, transform):
    """Apply `transform` to each view in the zero-based `step` of every later run."""
    run_step = loop._run_step

    def run_patched_step(state, *arguments):
        create_inputs = state.training_step.create_inputs
        if state.step == step:
            state.training_step.create_inputs = lambda batch: [
                transform(view) for view in create_inputs(batch)
            ]
        run_step(state, *arguments)
        state.training_step.create_inputs = create_inputs

    monkeypatch.setattr(loop, "_run_step", run_patched_step)


def run_python(*arguments, ok=True, **options):
    """Run Python in another process, assert that it succeeds if `ok`, and return its output."""
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
        **options,
    )
    assert (process.returncode == 0) == ok, process.stdout
    return process.stdout


def create_image(label=0, seed=0, size=(16, 16)):
    """Return smooth noise, tinted by its class."""
    coarse_pixels = np.random.default_rng([label, seed]).integers(0, 128, (4, 4, 3))
    coarse_pixels[..., label % 3] += 120
    return Image.fromarray(coarse_pixels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def write_image_folder(root, classes, count, size=(16, 16)):
    """Write `count` images into each class directory. The class "" is `root` itself."""
    for label, class_name in enumerate(classes):
        directory = Path(root) / class_name
        directory.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            create_image(label, index, size).save(directory / f"{index:03}.png")
    return Path(root)


def _encode_mnist(pixels, labels):
    files = {}
    for split in ("train", "t10k"):
        image_header = struct.pack(">4i", 2051, len(labels), 28, 28)
        label_header = struct.pack(">2i", 2049, len(labels))
        files[f"MNIST/raw/{split}-images-idx3-ubyte"] = image_header + pixels[..., 0].tobytes()
        files[f"MNIST/raw/{split}-labels-idx1-ubyte"] = label_header + bytes(labels)
    return files


def _encode_stl10(pixels, labels):
    files = {}
    for split in ("train", "test", "unlabeled"):
        files[f"stl10_binary/{split}_X.bin"] = pixels.transpose(0, 3, 2, 1).tobytes()
        files[f"stl10_binary/{split}_y.bin"] = bytes(label + 1 for label in labels)
    return files


def _encode_cifar(name, pixels, labels):
    class_names = list("0123456789")
    content = {
        "data": pixels.transpose(0, 3, 1, 2).reshape(len(labels), -1),
        "labels": labels,
        "label_names": class_names,
        "fine_label_names": class_names,
    }
    if name == "cifar100":
        paths = [f"cifar-100-python/{file_name}" for file_name in ("train", "test", "meta")]
    else:
        file_names = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch", "batches.meta"]
        paths = [f"cifar-10-batches-py/{file_name}" for file_name in file_names]
    return dict.fromkeys(paths, pickle.dumps(content))


def write_dataset(root, name, count=40):
    """Write a small dataset in torchvision's format, with wrong checksums. Return its pixels."""
    labels = [index % 10 for index in range(count)]
    size = {"mnist": 28, "stl10": 96}.get(name, 32)
    pixels = np.stack([create_image(label, i, (size, size)) for i, label in enumerate(labels)])
    if name == "mnist":
        files = _encode_mnist(pixels, labels)
    elif name == "stl10":
        files = _encode_stl10(pixels, labels)
    else:
        files = _encode_cifar(name, pixels, labels)
    for relative_path, content in files.items():
        path = Path(root) / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return pixels


def read_results(directory):
    return json.loads((Path(directory) / "results.json").read_text())


def read_metrics(directory, name="metrics.csv"):
    with (Path(directory) / name).open(newline="") as file:
        return list(csv.DictReader(file))


def load_checkpoint(directory):
    return torch.load(Path(directory) / "last.ckpt", weights_only=True)


def assert_same_weights(first, second):
    torch.testing.assert_close(
        load_checkpoint(first)["state_dict"], load_checkpoint(second)["state_dict"], rtol=0, atol=0
    )


def run_embed(checkpoint, images, *arguments):
    options = (f"checkpoint={checkpoint}", f"images={images}", "output=e.npz", "overwrite=true")
    run_cli("embed", *options, "accelerator=cpu", *arguments)
    with np.load("e.npz") as arrays:
        return arrays["embeddings"], arrays["paths"].tolist()
