"""Captured and eager runs on a real CUDA device."""

import logging

import pytest
import torch
from torch import nn

import cdssl_plugin as cdssl
from cdssl_plugin.methods import METHODS
from cdssl_plugin.training import loop
from cdssl_plugin.utils.device import set_cudnn_flags
from tests.helpers import (
    load_checkpoint,
    patch_step_inputs,
    read_metrics,
    read_results,
    requires_cuda,
    run_pretrain,
    write_image_folder,
)

pytestmark = requires_cuda

CUDA_ARGS = (
    "accelerator=cuda",
    "max_epochs=6",
    "probe.enabled=false",
    "performance.cuda_graph=true",
)
CAPTURED_MESSAGE = "replayed as one CUDA graph"


@pytest.fixture(autouse=True)
def _use_deterministic_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(loop, "set_cudnn_flags", lambda tf32, benchmark: set_cudnn_flags(tf32))


def assert_same_run(directory, expected_directory):
    torch.testing.assert_close(
        load_checkpoint(directory)["state_dict"],
        load_checkpoint(expected_directory)["state_dict"],
        rtol=1e-4,
        atol=1e-5,
    )
    losses = [float(row["loss"]) for row in read_metrics(directory)]
    assert losses == pytest.approx(
        [float(row["loss"]) for row in read_metrics(expected_directory)], rel=1e-4
    )


@pytest.mark.parametrize(
    "arguments",
    [
        *(
            [f"method={method}", "precision=bf16-mixed"]
            for method in METHODS
            if method != "distillation"
        ),
        ["backbone.name=fast_cnn", "augmentations.0.affine.degrees=10"],
        ["optimizer.name=adam", "method_kwargs.preset=cifar10", "gradient_clip_val=1"],
        ["optimizer.name=adamw", "precision=16-mixed"],
        ["optimizer.name=sgd", "accumulate_grad_batches=2"],
        ["optimizer.name=lars", "optimizer.kwargs.clip_lr=true"],
        ["backbone.name=test_resnet", "backbone.kwargs.drop_path_rate=0.3"],
        ["method_kwargs.random_permutation=true", "method_kwargs.weights.cdf=5"],
        ["data.memory_gb=0", "data.num_workers=2", "knn_eval.enabled=true"],
    ],
    ids=" ".join,
)
def test_captured_run_equals_eager_run(arguments, image_directory, capsys):
    arguments = (*CUDA_ARGS, *arguments)
    eager = run_pretrain(image_directory, *arguments, "performance.cuda_graph=false", out="eager")
    assert "runs eagerly" in capsys.readouterr().out
    captured = run_pretrain(image_directory, *arguments, out="captured")
    output = capsys.readouterr().out
    assert CAPTURED_MESSAGE in output, output
    assert_same_run(captured, eager)


@pytest.mark.parametrize("is_online", [True, False])
def test_captured_distillation_equals_eager(is_online, image_directory, trained, capsys):
    arguments = (*CUDA_ARGS, f"teacher={trained}", f"distillation.online={is_online}")
    arguments += ("expander_dim=256", "probe.enabled=true")
    eager = run_pretrain(image_directory, *arguments, "performance.cuda_graph=false", out="eager")
    captured = run_pretrain(image_directory, *arguments, out="captured")
    assert CAPTURED_MESSAGE in capsys.readouterr().out
    assert_same_run(captured, eager)


def test_resumed_run_equals_uninterrupted_run(image_directory, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    arguments = (*CUDA_ARGS, "checkpoint.min_seconds=0")
    uninterrupted = run_pretrain(image_directory, *arguments, out="uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch_step_inputs(patch, 2, interrupt)
        run_pretrain(image_directory, *arguments)
    assert_same_run(run_pretrain(image_directory, *arguments), uninterrupted)


def test_run_that_began_on_a_cpu_resumes_and_is_evaluated(monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    directory = write_image_folder("images", "abc", 16, size=(60, 40))
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch_step_inputs(patch, 2, interrupt)
        run_pretrain(directory, "max_epochs=6", "probe.extended=true")
    run = run_pretrain(directory, *CUDA_ARGS, "probe.enabled=true", "probe.extended=true")
    assert CAPTURED_MESSAGE in capsys.readouterr().out
    assert read_results(run)["steps"] == 12


class SynchronizingModel(nn.Sequential):
    is_capturable = True

    def forward(self, inputs):
        return super().forward(inputs / max(1, inputs.abs().max().item()))


@pytest.mark.parametrize(
    ("model_class", "reason"),
    [(nn.Sequential, "does not set is_capturable"), (SynchronizingModel, "synchronizes with")],
)
def test_model_that_cannot_be_captured_runs_eagerly(model_class, reason, image_directory, caplog):
    model = model_class(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    logger = logging.getLogger("cdssl_plugin")
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.INFO, logger.name):
            run = cdssl.pretrain(
                image_directory,
                model,
                max_epochs=6,
                accelerator="cuda",
                performance={"cuda_graph": True},
            )
    finally:
        logger.removeHandler(caplog.handler)
    assert reason in caplog.text
    assert run.results["steps"] == 6
