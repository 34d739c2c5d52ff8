"""Files of format 1 in tests/stored/v1, which release 0.2.0 (4b7aa48) wrote."""

import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from cdssl_plugin import load
from tests.helpers import (
    ROOT,
    create_image,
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
    "data.train_path=pictures",
    "data.holdout=0.2",
)


@pytest.fixture(autouse=True)
def _copy_stored_files():
    shutil.copytree(ROOT / "tests/stored/v1/pictures", "pictures")
    shutil.copytree(
        ROOT / "tests/stored/v1",
        ".",
        ignore=lambda *_: ["pictures"],
        dirs_exist_ok=True,
        copy_function=shutil.copy,
    )


def test_finished_run_embeds_as_before_and_is_not_retrained():
    np.testing.assert_allclose(
        load("finished").embed("pictures"), np.load("embeddings.npy"), atol=1e-6
    )
    checkpoint_bytes = Path("finished/last.ckpt").read_bytes()
    stored_results = read_results("finished")
    run_cli("pretrain", *ORIGINAL_ARGS, "output_dir=finished")
    assert Path("finished/last.ckpt").read_bytes() == checkpoint_bytes
    assert read_results("finished")["by_earlier_protocol"] == stored_results


def test_eval_uses_stored_holdout_after_a_file_is_added():
    time.sleep(0.05)  # File timestamps have a coarse resolution.
    create_image().save("pictures/a/new.png")
    run_cli("eval", "checkpoint=finished/last.ckpt", "data.train_path=pictures", "output_dir=e")
    assert read_results("e")["test_images"] == 6
    assert not read_results("e")["protocol"]["pretrained_images_may_score"]
    for state in ("trained", "untrained"):
        for key in ("knn_top1", "few_shot_top1"):
            assert read_results("e")[state][key] == read_results("finished")[state][key]


def test_killed_run_resumes_in_its_default_directory():
    (directory,) = Path("outputs").iterdir()
    first_epoch = read_metrics(directory)[0]
    run_cli("pretrain", *ORIGINAL_ARGS)
    assert list(Path("outputs").iterdir()) == [directory]
    assert [row["step"] for row in read_metrics(directory)] == ["3", "6"]
    assert read_metrics(directory)[0]["loss"] == first_epoch["loss"]
    config = load_checkpoint(directory)["cdssl"]["config"]
    assert (config["optimizer"]["name"], config["method_kwargs"]["backbone_weight"]) == ("adam", 0)


def test_killed_run_keeps_the_loss_weights_of_the_paper_form():
    command = ("pretrain", "data.train_path=pictures", "output_dir=killed_paper_form")
    assert "method_kwargs.form: stored paper" in run_cli_expecting_error(
        *command, "method_kwargs.form=auto"
    )
    run_cli(*command)
    weights = {
        "acs": 6.5 / 56,
        "ccs": 0.25 / 8,
        "acf": 0.65 / 56,
        "ccf": 2.5 / 8,
        "ads": -100,
        "cds": 300,
    }
    for row in read_metrics("killed_paper_form"):  # One epoch is from each release.
        total = sum(weight * float(row[term]) for term, weight in weights.items())
        assert float(row["loss"]) == pytest.approx(total, rel=1e-4)
    assert row["step"] == "6"


def test_comparison_applies_stored_settings_to_new_methods_and_seeds():
    checkpoint_bytes = Path("comparison/cdssl/seed0/last.ckpt").read_bytes()
    stored_record = read_results("comparison")["methods"]["cdssl"][0]
    run_cli(
        "compare", *ORIGINAL_ARGS, "methods=[cdssl,vicreg]", "seeds=[0,1]", "output_dir=comparison"
    )
    assert Path("comparison/cdssl/seed0/last.ckpt").read_bytes() == checkpoint_bytes
    results = read_results("comparison")
    assert results["methods"]["cdssl"][0]["knn_top1"] == stored_record["knn_top1"]
    assert results["configs"]["vicreg"]["optimizer"]["name"] == "adam"
    assert (
        load_checkpoint("comparison/cdssl/seed1")["cdssl"]["config"]["method_kwargs"][
            "backbone_weight"
        ]
        == 0
    )


def test_search_resumes_and_its_tuned_config_trains():
    run_cli("pretrain", "--config-name", "search/tuned.yaml", "output_dir=run")
    assert load_checkpoint("run")["cdssl"]["config"]["method_kwargs"]["weights"]["ccf"] == 0.625
    stored_trials = read_metrics("search", "trials.csv")
    run_cli("tune", *ORIGINAL_ARGS, "trials=3", "output_dir=search")
    trials = read_metrics("search", "trials.csv")
    assert len(trials) == 3
    for trial, stored_trial in zip(trials, stored_trials, strict=False):
        assert trial.items() > stored_trial.items()
    assert "backbone_weight: 0" in Path("search/tuned.yaml").read_text()
