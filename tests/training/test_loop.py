"""Whole training runs on a CPU."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

import cdssl_plugin as cdssl
from cdssl_plugin.loss.presets import TERMS
from cdssl_plugin.utils.io import FORMAT_VERSION
from tests.helpers import (
    TINY_CLI_ARGS,
    assert_same_weights,
    load_checkpoint,
    load_config,
    patch_step_inputs,
    read_metrics,
    read_results,
    run_cli,
    run_cli_expecting_error,
    run_pretrain,
    write_image_folder,
)

METRIC_NAMES = {"linear_top1", "linear_top5", "knn_top1", "few_shot_top1", "rankme"}
NO_PROBE = "probe.enabled=false"


def test_default_job_learns_and_writes_its_files(capsys, recwarn):
    run_cli("pretrain", "--config-name", "cdssl.yaml", "max_epochs=8", "output_dir=run")
    output = capsys.readouterr().out
    results = read_results("run")
    assert "recipe=mnist" in output
    assert f"effective learning rate {load_config('cdssl').optimizer.lr:g}" in output
    assert "360 test images" in output
    assert "collapsing" not in output
    assert not [str(record.message) for record in recwarn if record.category is UserWarning]
    page = Path("run/report.html").read_text()
    assert all(
        title in page for title in ("encoders on digits", "Nearest neighbors", "Augmented views")
    )
    assert Path("run/views.png").is_file()
    assert set(results["trained"]) == set(results["untrained"]) >= METRIC_NAMES
    assert results["trained"]["few_shot_top1"] > results["untrained"]["few_shot_top1"] + 3

    rows = read_metrics("run")
    assert len(rows) == 8
    columns = {*TERMS, "loss", "rankme", "online_top1", "images_per_second", "data_wait_seconds"}
    assert columns <= set(rows[0])
    weighted_terms = [float(value) for name, value in rows[0].items() if name.endswith("_share")]
    assert sum(weighted_terms) == pytest.approx(float(rows[0]["loss"]), abs=1e-4)
    assert float(rows[-1]["online_top1"]) > 60
    assert json.loads(Path("run/args.json").read_text())["method"] == "cdssl"
    checkpoint = load_checkpoint("run")
    assert checkpoint["cdssl"]["format_version"] == results["format_version"] == FORMAT_VERSION
    assert "pytorch-lightning_version" in checkpoint  # solo-learn's kNN script requires it.

    run_cli("linear", "pretrained_feature_extractor=run/last.ckpt", "output_dir=probe")
    assert read_results("probe")["trained"] == results["trained"]
    message = run_cli_expecting_error("linear", "pretrained_feature_extractor=x", "output_dir=run")
    assert "exists" in message


@pytest.mark.parametrize("name", ["vicreg", "barlow", "simclr", "byol", "lejepa"])
def test_baselines_start_from_the_same_backbone(name, image_directory, trained):
    results = read_results(run_pretrain(image_directory, f"--config-name={name}.yaml"))
    assert results["untrained"] == read_results(trained)["untrained"]
    assert results["trained"] != read_results(trained)["trained"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["optimizer.name=lars", "optimizer.kwargs={clip_lr:true,exclude_bias_n_norm:true}"],
        ["optimizer.name=sgd", "scheduler.name=step", "scheduler.lr_decay_steps=[1]"],
        ["optimizer.name=adamw", "scheduler.warmup_epochs=10", "gradient_clip_val=1"],
        ["optimizer.name=muon", "accumulate_grad_batches=2"],
        ["augmentations=[{num_crops:2},{num_crops:2,crop_size:8,rrc:{enabled:true}}]"],
        ["max_steps=1", "precision=bf16-mixed"],
        ["backbone.name=test_vit", "data.image_size=32"],
        ["backbone.name=test_efficientnet", "data.image_size=32"],
    ],
)
def test_settings_move_the_weights_by_a_bounded_amount(arguments, image_directory):
    encoder = cdssl.load(run_pretrain(image_directory, NO_PROBE, *arguments))
    torch.manual_seed(0)
    pairs = zip(encoder.backbone.parameters(), encoder.spec.build().parameters(), strict=True)
    assert 0 < max((final - initial).abs().max() for final, initial in pairs) < 0.5


def test_learning_rate_is_as_given_and_follows_a_cosine(image_directory):
    run = run_pretrain(image_directory, "optimizer.lr=0.004", "max_epochs=4", NO_PROBE)
    expected = [0.004, 0.002 * (1 + 0.5**0.5), 0.002, 0.002 * (1 - 0.5**0.5)]
    assert [float(row["lr"]) for row in read_metrics(run)] == pytest.approx(expected)


@pytest.mark.parametrize(("precision", "allows_tf32"), [("32", False), ("bf16-mixed", True)])
def test_full_precision_disables_tf32(precision, allows_tf32, image_directory, monkeypatch):
    flags = []
    patch_step_inputs(monkeypatch, 0, lambda x: flags.append(torch.backends.cudnn.allow_tf32) or x)
    run_pretrain(image_directory, f"precision={precision}", "max_steps=1", NO_PROBE)
    assert flags == [allows_tf32, allows_tf32]


def test_compiled_run_traces_the_networks_and_matches_eager(image_directory, trained, monkeypatch):
    graphs = []
    compile_function = torch.compile

    def record_graph(graph_module, example_inputs):
        graphs.append(graph_module)
        return graph_module.forward

    monkeypatch.setattr(
        torch, "compile", lambda f, **kwargs: compile_function(f, backend=record_graph, **kwargs)
    )
    run = run_pretrain(image_directory, "performance.compile=true", NO_PROBE)
    assert len(graphs) == 1
    assert "conv2d" in graphs[0].code
    assert "linear" in graphs[0].code
    assert_same_weights(run, trained)


def test_knn_during_training_changes_nothing_in_an_adaptation(image_directory, trained):
    arguments = ("method=byol", f"backbone.weights={trained}", "adapt.blend=1", NO_PROBE)
    monitored = run_pretrain(image_directory, *arguments, "knn_eval.enabled=true", out="monitored")
    assert all(row["knn_top1"] for row in read_metrics(monitored))
    assert_same_weights(monitored, run_pretrain(image_directory, *arguments))


def test_tensorboard_receives_the_metrics(image_directory):
    run = run_pretrain(image_directory, "tensorboard.enabled=true", NO_PROBE)
    assert b"rankme" in next(run.glob("tensorboard/events*")).read_bytes()


def test_each_job_of_a_sweep_has_its_own_directory_and_wandb_run(image_directory, monkeypatch):
    wandb_runs = [mock.Mock(), mock.Mock()]
    wandb = mock.Mock(init=mock.Mock(side_effect=wandb_runs))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    sweep = ("--multirun", "method_kwargs.weights.cds=1,200")
    run_pretrain(image_directory, *sweep, "wandb.enabled=true", NO_PROBE)
    calls = [call.kwargs for call in wandb.init.call_args_list]
    assert len({call["id"] for call in calls}) == 2
    for call, wandb_run, weight in zip(calls, wandb_runs, (1, 200), strict=True):
        config = load_checkpoint(call["dir"])["cdssl"]["config"]
        assert config["method_kwargs"]["weights"]["cds"] == weight
        logged_losses = [log_call.args[0]["loss"] for log_call in wandb_run.log.call_args_list]
        assert logged_losses == [float(row["loss"]) for row in read_metrics(call["dir"])]
        wandb_run.finish.assert_called_once()
    assert read_metrics(calls[0]["dir"])[-1]["loss"] != read_metrics(calls[1]["dir"])[-1]["loss"]


def test_missing_wandb_package_is_named(image_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    arguments = (*TINY_CLI_ARGS, f"data.train_path={image_directory}", "wandb.enabled=true")
    assert "pip install wandb" in run_cli_expecting_error("pretrain", *arguments)


def test_collapse_is_reported_during_training(capsys):
    run_pretrain(
        write_image_folder("images", [""], 32),
        "method_kwargs.weights={acs:0,ccs:0,acf:0,ccf:0,ads:1,cds:1}",
        "max_epochs=25",
        "optimizer.lr=0.05",
        NO_PROBE,
    )
    assert "the run is collapsing" in capsys.readouterr().out


def test_collapse_is_reported_in_the_table(monkeypatch, image_directory, capsys):
    monkeypatch.setattr("cdssl_plugin.evaluation.metrics.compute_rankme", lambda _: 1.0)
    assert read_results(run_pretrain(image_directory))["collapsed"]
    assert "cdssl (collapsed)" in capsys.readouterr().out


@pytest.mark.parametrize("step", [0, 3])
def test_one_non_finite_step_is_skipped(step, image_directory, monkeypatch, capsys):
    patch_step_inputs(monkeypatch, step, lambda inputs: inputs * torch.nan)
    run = run_pretrain(image_directory)
    assert "skipped 1 of 2 step(s)" in capsys.readouterr().out
    assert load_checkpoint(run)["global_step"] == 4
    assert all(np.isfinite(float(row["loss"])) for row in read_metrics(run))


@pytest.mark.parametrize(("epoch_count", "failure_count"), [(2, 2), (100, 20)])
def test_repeated_non_finite_steps_stop_the_run(
    epoch_count, failure_count, image_directory, monkeypatch
):
    for step in range(2, 30):
        patch_step_inputs(monkeypatch, step, lambda inputs: inputs * torch.nan)
    arguments = (
        f"data.train_path={image_directory}",
        f"max_epochs={epoch_count}",
        "output_dir=run",
    )
    message = run_cli_expecting_error("pretrain", *TINY_CLI_ARGS, *arguments)
    assert "step 3 (in acs" in message
    assert f"{failure_count} consecutive step(s)" in message
    assert load_checkpoint("run")["global_step"] == 2


@pytest.mark.parametrize("name", ["metrics.csv", "args.json", "results.json", "report.html"])
def test_users_file_is_never_replaced(name, image_directory):
    Path(name).write_text('{"mine": 1}')
    arguments = (*TINY_CLI_ARGS, f"data.train_path={image_directory}", "output_dir=.")
    assert f"{name} exists" in run_cli_expecting_error("pretrain", *arguments)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(name, '{"mine": 1}')]


def test_locked_metrics_file_does_not_stop_training(image_directory, monkeypatch):
    replace = Path.replace

    def replace_unless_metrics(self, target):
        if Path(target).name == "metrics.csv":
            raise PermissionError(13, "Access is denied")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", replace_unless_metrics)
    assert read_results(run_pretrain(image_directory))["epochs"] == 2


def test_stem_whitens_the_training_patches_and_stays_frozen(image_directory):
    run = run_pretrain(image_directory, "backbone.name=fast_cnn", "data.no_labels=true", NO_PROBE)
    encoder = cdssl.load(run)
    pixels = torch.stack([encoder.transform(path) for path in image_directory.glob("*/*")])
    patches = encoder.normalize(255 * pixels).unfold(2, 4, 4).unfold(3, 4, 4)
    patches = patches.permute(0, 2, 3, 1, 4, 5).reshape(-1, 48)
    variances = PCA(16).fit(patches).explained_variance_[::-1]
    stem = encoder.backbone.stem
    outputs = patches @ stem.weight.reshape(32, 48).T + stem.bias
    expected_covariance = np.diag(variances / (variances + 0.01))
    np.testing.assert_allclose(outputs[:, :16].T.cov(), expected_covariance, atol=0.01)
    torch.testing.assert_close(outputs[:, :16], -outputs[:, 16:])
    assert outputs.mean(dim=0).abs().max() < 1e-3
    assert np.abs(encoder.embed(image_directory).mean(axis=0)).max() < 1e-4
