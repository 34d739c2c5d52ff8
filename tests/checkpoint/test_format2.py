"""Files of format 2 in tests/stored/v2, which release 0.3.0 (4c47978) wrote."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from cdssl_plugin import load
from tests.commands.helpers import record_training_specs
from tests.helpers import (
    ROOT,
    load_checkpoint,
    read_metrics,
    read_results,
    run_cli,
    run_cli_expecting_error,
)

ORIGINAL_ARGS = (
    "recipe=custom",
    "backbone.name=small_cnn",
    "backbone.kwargs.width=1",
    "probe.epochs=5",
    "optimizer.batch_size=8",
    "expander_dim=8",
    "max_epochs=2",
    "data.num_workers=0",
    "accelerator=cpu",
    "precision=32",
    "data.train_path=images",
    "data.holdout=0.2",
)


KILLED_RUN = Path("outputs/cdssl-custom-3148f0ee09")


@pytest.fixture(autouse=True)
def _copy_stored_files():
    shutil.copytree(ROOT / "tests/stored/v1/pictures", "images")
    shutil.copytree(ROOT / "tests/stored/v2", ".", dirs_exist_ok=True, copy_function=shutil.copy)


@pytest.mark.parametrize("name", ["finished", "adapted", "export"])
def test_encoder_embeds_as_before(name):
    with np.load("embeddings.npz") as expected:
        np.testing.assert_allclose(load(name).embed("images"), expected[name], atol=1e-6)


def test_finished_run_is_not_retrained_and_keeps_its_test_images():
    checkpoint_bytes = Path("finished/last.ckpt").read_bytes()
    stored_results = read_results("finished")
    run_cli("pretrain", *ORIGINAL_ARGS, "output_dir=finished")
    assert Path("finished/last.ckpt").read_bytes() == checkpoint_bytes
    results = read_results("finished")
    assert results["protocol"]["scored_on"] == stored_results["protocol"]["scored_on"]
    assert results["trained"]["knn_top1"] == stored_results["trained"]["knn_top1"]


def test_killed_run_resumes_in_its_default_directory(monkeypatch):
    first_epoch = read_metrics(KILLED_RUN)[0]
    specs = record_training_specs(monkeypatch)
    for _ in range(2):  # The second command finds the finished run.
        run_cli("pretrain", *ORIGINAL_ARGS)
    assert [spec.resume_path for spec in specs] == [KILLED_RUN / "last.ckpt"]
    assert list(Path("outputs").iterdir()) == [KILLED_RUN]
    assert load_checkpoint(KILLED_RUN)["cdssl"]["config"]["data"]["holdout_by"] == "content"
    history = read_metrics(KILLED_RUN)
    assert history[0]["loss"] == first_epoch["loss"]
    # The fixture "finished" is the same command without the interruption.
    expected_losses = [float(row["loss"]) for row in read_metrics("finished")]
    assert [float(row["loss"]) for row in history] == pytest.approx(expected_losses, rel=1e-3)


def test_other_settings_do_not_resume_the_killed_run():
    checkpoint_bytes = (KILLED_RUN / "last.ckpt").read_bytes()
    run_cli("pretrain", *ORIGINAL_ARGS, "optimizer.lr=0.001", "probe.enabled=false")
    assert len(list(Path("outputs").iterdir())) == 2
    assert (KILLED_RUN / "last.ckpt").read_bytes() == checkpoint_bytes


def test_killed_timed_run_finishes_its_stored_steps():
    arguments = [argument for argument in ORIGINAL_ARGS if argument != "max_epochs=2"]
    arguments += ["max_minutes=0.5", "method=byol", "method_kwargs.proj_output_dim=8"]
    run_cli("pretrain", *arguments, "optimizer.name=adam", "output_dir=killed_timed")
    assert read_results("killed_timed")["steps"] == 9


def test_finished_run_can_be_continued():
    run_cli(
        "pretrain",
        "continue_from=finished/last.ckpt",
        "data.train_path=images",
        "max_epochs=1",
        "output_dir=longer",
    )
    expected_rank = read_results("finished")["trained"]["rankme"]
    assert read_results("longer")["untrained"]["rankme"] == pytest.approx(expected_rank, rel=1e-3)


def test_adapted_run_keeps_its_weights_and_refuses_another_blend():
    checkpoint_bytes = Path("adapted/last.ckpt").read_bytes()
    command = ("pretrain", "model=export", "data.train_path=images", "output_dir=adapted")
    run_cli(*command, "adapt.blend=0.5")
    assert "did not keep the trained weights" in run_cli_expecting_error(*command, "adapt.blend=1")
    assert Path("adapted/last.ckpt").read_bytes() == checkpoint_bytes


@pytest.mark.parametrize("directory", ["comparison", "outputs/compare-custom-cd4cbf9f52"])
def test_comparison_applies_stored_settings_to_a_new_seed(directory, monkeypatch):
    Path("comparison").rename(directory)
    location = ["output_dir=comparison"] if directory == "comparison" else []
    specs = record_training_specs(monkeypatch)
    methods = "methods=[cdssl,simclr:proj_output_dim=8]"
    run_cli("compare", *ORIGINAL_ARGS, methods, "seeds=[0,1]", *location)
    assert [(spec.config.seed, spec.config.data.holdout_by) for spec in specs] == 2 * [
        (1, "content")
    ]
    assert read_results(directory)["seeds"] == [0, 1]


@pytest.mark.parametrize("directory", ["search", "outputs/tune-cdssl-custom-4a53462db2"])
def test_search_resumes(directory):
    Path("search").rename(directory)
    location = ["output_dir=search"] if directory == "search" else []
    stored_trials = read_metrics(directory, "trials.csv")
    run_cli("tune", *ORIGINAL_ARGS, "trials=3", *location)
    trials = read_metrics(directory, "trials.csv")
    assert len(trials) == 3
    for trial, stored_trial in zip(trials, stored_trials, strict=False):
        assert trial.items() >= stored_trial.items()
