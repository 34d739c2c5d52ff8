"""The plugin in a real solo-learn checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import (
    CPU_ARGS,
    ROOT,
    SHORT_RUN_ARGS,
    load_config,
    run_embed,
    run_python,
    write_dataset,
    write_image_folder,
)

SOLO_DIRECTORY = Path(os.environ.get("SOLO_LEARN_DIR", "")).resolve()
pytestmark = pytest.mark.skipif(
    not os.environ.get("SOLO_LEARN_DIR"), reason="SOLO_LEARN_DIR names no solo-learn checkout"
)
ONE_CIFAR_STEP_ARGS = ("recipe=cifar10", *SHORT_RUN_ARGS, *CPU_ARGS, "max_epochs=1", "max_steps=1")
# From Python 3.14, Hydra's argument parser fails, so solo-learn's scripts need `cdssl solo`.
SCRIPTS_START_DIRECTLY = sys.version_info < (3, 14)
LAUNCHER_ARGS = () if SCRIPTS_START_DIRECTLY else ("-m", "cdssl_plugin", "solo")
LEARNING_RATE = load_config("cdssl", ["recipe=custom"]).optimizer.lr


@pytest.fixture(autouse=True)
def _check_checkout_is_unchanged(monkeypatch):
    def get_git_status():
        return subprocess.check_output(["git", "status", "--porcelain"], cwd=SOLO_DIRECTORY)

    monkeypatch.setenv("SOLO_LEARN_DIR", str(SOLO_DIRECTORY))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(SOLO_DIRECTORY)]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    initial_status = get_git_status()
    yield
    assert get_git_status() == initial_status


def run_solo_script(name, *arguments, launcher=(), **options):
    return run_python(*launcher, *LAUNCHER_ARGS, SOLO_DIRECTORY / name, *arguments, **options)


def run_solo_pretrain(directory, *arguments, config="cdssl.yaml", **options):
    tiny_arguments = (
        "recipe=custom",
        "backbone.name=small_cnn",
        f"data.train_path={directory}",
        *SHORT_RUN_ARGS,
        *CPU_ARGS,
    )
    return run_solo_script(
        "main_pretrain.py", "--config-name", config, *tiny_arguments, *arguments, **options
    )


def run_check(*arguments):
    return run_python("-m", "tests.solo_learn.inside", *arguments)


def find_checkpoints():
    """Return the paths of solo-learn's checkpoints, oldest first."""
    return sorted(Path("trained_models").rglob("*.ckpt"), key=lambda path: path.stat().st_mtime)


def read_checkpoint(path):
    return torch.load(path, weights_only=True)


@pytest.mark.parametrize("name", ["vicreg", "barlow", "simclr"])
def test_solo_methods_train_on_our_recipe(name, image_directory):
    run_solo_pretrain(image_directory, config=f"{name}.yaml")
    (checkpoint,) = find_checkpoints()
    assert read_checkpoint(checkpoint)["global_step"] == 6
    assert (
        read_checkpoint(checkpoint)["optimizer_states"][0]["param_groups"][0]["initial_lr"]
        == LEARNING_RATE
    )
    assert run_embed(checkpoint, image_directory)[0].shape == (48, 256)


def test_run_resumes_and_solo_probe_reads_the_checkpoint():
    image_directory = write_image_folder("in", "abcdef", 8)
    options = ("max_epochs=3", "checkpoint.keep_prev=true")
    run_solo_pretrain(image_directory, *options)
    first, *later = find_checkpoints()
    logs = b"".join(path.read_bytes() for path in Path().glob("trained_models/lightning_logs/*/*"))
    assert all(f"train_{name}".encode() in logs for name in ("acs", "cdf", "rankme"))
    for path in later:
        path.unlink()
    assert first.name in run_solo_pretrain(image_directory, *options)
    assert [read_checkpoint(path)["global_step"] for path in find_checkpoints()] == [3, 6, 9]

    probe_arguments = (
        f"pretrained_feature_extractor='{find_checkpoints()[-1]}'",
        f"data.val_path={image_directory}",
    )
    probe_arguments += ("max_epochs=1", "optimizer.batch_size=16", "data.num_workers=0", *CPU_ARGS)
    run_solo_script("main_linear.py", "--config-name", "vicreg.yaml", *probe_arguments)
    newest = max(Path().glob("trained_models/lightning_logs/*"))
    assert b"val_acc1" in b"".join(path.read_bytes() for path in newest.iterdir())


def test_each_job_of_a_sweep_trains_without_labels():
    run_solo_pretrain(
        write_image_folder("flat", [""], 32), "method_kwargs.weights.cds=1,200", "--multirun"
    )
    first, second = (read_checkpoint(path) for path in find_checkpoints())
    assert first["global_step"] == second["global_step"] == 4
    key = "backbone.0.weight"
    assert not torch.equal(first["state_dict"][key], second["state_dict"][key])


def test_two_processes_keep_the_learning_rate(image_directory):
    launcher = (
        () if SCRIPTS_START_DIRECTLY else ("-m", "torch.distributed.run", "--nproc-per-node=2")
    )
    run_solo_pretrain(image_directory, "devices=2", "optimizer.batch_size=8", launcher=launcher)
    actual = read_checkpoint(*find_checkpoints())
    assert actual["global_step"] == 6
    assert actual["optimizer_states"][0]["param_groups"][0]["initial_lr"] == LEARNING_RATE


def test_solo_workers_start(image_directory):
    run_solo_pretrain(image_directory, "data.num_workers=1")
    assert read_checkpoint(*find_checkpoints())["global_step"] == 6


def test_unsupported_recipe_names_the_native_command():
    output = run_solo_script(
        "main_pretrain.py", "--config-name=cdssl.yaml", "recipe=mnist", ok=False
    )
    assert "Use `cdssl pretrain --config-name cdssl.yaml recipe=mnist`" in output


def test_directory_that_solo_would_misread_is_refused():
    (write_image_folder("flat", [""], 32) / "notes.txt").touch()
    assert "misread these entries:\n  flat/notes.txt" in run_solo_pretrain("flat", ok=False)


@pytest.mark.skipif(
    not SCRIPTS_START_DIRECTLY, reason="without the plugin, the script does not start"
)
def test_solo_stock_configs_are_unchanged(image_directory):
    Path("without/hydra_plugins").mkdir(parents=True)
    Path("without/hydra_plugins/__init__.py").touch()  # hides every plugin
    stock_command = (
        SOLO_DIRECTORY / "main_pretrain.py",
        "--config-path=scripts/pretrain/cifar",
        "--cfg=job",
    )
    actual, expected = (
        run_python(
            "-W",
            "ignore",
            *stock_command,
            "--config-name=vicreg.yaml",
            env={**os.environ, **variables},
        )
        for variables in ({}, {"PYTHONPATH": "without"})
    )
    assert "method: vicreg" in actual
    assert actual == expected


def test_both_backends_take_the_same_step():
    write_dataset("datasets", "cifar10")
    run_check("compare_one_step", *ONE_CIFAR_STEP_ARGS, "probe.enabled=false")


def test_both_backends_take_the_same_step_with_four_views_muon_and_the_backbones_loss():
    write_dataset("datasets", "cifar10")
    crops = "rrc:{enabled:true,crop_min_scale:0.5}"
    views = f"augmentations=[{{num_crops:3,{crops}}},{{num_crops:1,crop_size:16,{crops}}}]"
    options = ("method_kwargs.preset=auto", "optimizer.name=muon", "probe.enabled=false")
    run_check("compare_one_step", *ONE_CIFAR_STEP_ARGS, views, *options)


def test_four_views_of_two_sizes_train_a_whitened_network(image_directory):
    views = "augmentations=[{num_crops:3,rrc:{enabled:true}},{num_crops:1,crop_size:0.5}]"
    run_solo_pretrain(image_directory, views, "backbone.name=fast_cnn")
    stem = read_checkpoint(*find_checkpoints())["state_dict"]["backbone.stem.weight"]
    assert stem.any()
    assert torch.equal(stem[:16], -stem[16:])
    assert run_embed(*find_checkpoints(), image_directory)[0].shape == (48, 2496)


def test_a_transformer_trains_on_cifar():
    write_dataset("datasets", "cifar100", 16)
    run_check(
        "run_solo_pretrain", *ONE_CIFAR_STEP_ARGS[1:], "recipe=cifar100", "backbone.name=vit_tiny"
    )
    assert read_checkpoint(*find_checkpoints())["state_dict"]["backbone.pos_embed"].shape == (
        1,
        65,
        192,
    )


def test_checkpoints_embed_equally_on_both_backends():
    write_dataset("datasets", "cifar10", 16)
    assert (
        run_check("compare_embeddings", *ONE_CIFAR_STEP_ARGS, "probe.enabled=false").count(
            "compared"
        )
        == 2
    )


def test_views_have_the_distribution_of_solo_views():
    assert "Error" not in run_check("compare_views")


def test_solo_argparse_scripts_find_the_method(image_directory):
    run_solo_pretrain(
        image_directory, "optimizer.name=adamw", "backbone.name=resnet18", "max_epochs=1"
    )
    (checkpoint,) = find_checkpoints()
    assert json.loads(checkpoint.with_name("args.json").read_text())["method"] == "cdssl"
    assert run_embed(checkpoint, image_directory)[0].shape == (48, 512)

    Path("script.py").write_text("from solo.methods import METHODS\nprint(METHODS['cdssl'])\n")
    assert "solo.method.CDSSL" in run_python("-m", "cdssl_plugin", "solo", "script.py")
