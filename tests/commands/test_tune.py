"""`cdssl tune`."""

from pathlib import Path

import optuna
import pytest
import torch
from PIL import Image

from cdssl_plugin.commands import tune
from cdssl_plugin.methods import build_method
from tests.commands.helpers import interrupt_at_step, record_training_specs
from tests.helpers import (
    TINY_CLI_ARGS,
    load_config,
    read_metrics,
    read_results,
    resolve_test_run,
    run_cli,
    run_cli_expecting_error,
    write_image_folder,
)


@pytest.fixture
def command(image_directory):
    return ("tune", *TINY_CLI_ARGS, f"data.train_path={image_directory}")


def read_trials(directory):
    return read_metrics(directory, "trials.csv")


@pytest.mark.parametrize(("method", "has_labels"), [("cdssl", True), ("barlow_twins", False)])
def test_search_writes_a_config_that_trains(method, has_labels, command):
    Path("test").mkdir()  # Reading this empty test set would be an error.
    command += (f"method={method}", "data.val_path=test", f"data.no_labels={not has_labels}")
    command += ("augmentations.0.grayscale.prob=0", "output_dir=out")
    run_cli(*command, "trials=2")
    run_cli(*command, "trials=3")
    trials = read_trials("out")
    assert len({trial["lr"] for trial in trials}) == 3
    best = max(trials, key=lambda trial: float(trial["score"]))
    tuned = load_config("out/tuned.yaml")
    assert (tuned.method, tuned.recipe.name, tuned.max_epochs) == (method, "custom", 2)
    assert tuned.optimizer.lr == pytest.approx(float(best["lr"]), rel=1e-3)
    assert (tuned.data.evaluate_on, tuned.augmentations[0].grayscale.prob) == ("test", 0)
    assert tuned.adapt.enabled is None
    assert Image.open("out/radar.png").width > 400
    overrides = ("data.val_path=null", "probe.enabled=false", "output_dir=run")
    run_cli("pretrain", "--config-name", "out/tuned.yaml", *overrides)
    assert read_results("run")["name"] == f"{method}_tuned"
    assert "other settings" in run_cli_expecting_error(*command, "max_epochs=3")


def test_interrupted_trial_resumes_and_the_search_is_unchanged(command, monkeypatch):
    monkeypatch.setattr(tune, "_RANDOM_TRIAL_COUNT", 2)  # TPE then draws trials 2 and 3.
    command += ("method=simclr",)
    run_cli(*command, "trials=2", "output_dir=out")
    with interrupt_at_step(3):
        run_cli(*command, "trials=4", "output_dir=out")
    specs = record_training_specs(monkeypatch)
    run_cli(*command, "trials=4", "output_dir=out")
    assert [spec.resume_path is not None for spec in specs] == [True, False]
    run_cli(*command, "trials=4", "output_dir=uninterrupted")
    assert read_trials("out") == read_trials("uninterrupted")

    study = optuna.load_study(study_name="tune", storage="sqlite:///out/study.db")
    config = load_config("simclr", TINY_CLI_ARGS)
    expected = {**build_method(config).get_search_params(16), "lr": config.optimizer.lr}
    assert study.trials[0].params == expected


def test_trials_of_a_timed_search_take_equally_many_steps(command, monkeypatch):
    specs = record_training_specs(monkeypatch)
    command += ("max_epochs=1000", "max_minutes=0.003", "output_dir=out")
    run_cli(*command, "trials=1")
    run_cli(*command, "trials=2")
    first_steps, second_steps = (int(trial["steps"]) for trial in read_trials("out"))
    assert first_steps == second_steps == specs[1].config.max_steps < 1000
    assert specs[1].config.max_minutes is None
    assert load_config("out/tuned.yaml").max_minutes == 0.003


@pytest.mark.parametrize("preset", ["auto", "cifar10"])
def test_initial_search_parameters_reproduce_the_config(preset):
    def build_cdssl(*arguments):
        return build_method(load_config("cdssl", [f"method_kwargs.preset={preset}", *arguments]))

    method = build_cdssl()
    options = method.params_to_options(method.get_search_params(128))
    searched_method = build_cdssl(
        *(f"method_kwargs.{key}={value}" for key, value in options.items())
    )
    expected = method.options.build_criterion(128, 256)
    actual = searched_method.options.build_criterion(128, 256)
    assert actual.weights_for(128, 256) == pytest.approx(expected.weights_for(128, 256))
    assert (actual.form, actual.backbone_weight) == (expected.form, expected.backbone_weight)


def test_search_uses_no_image_of_the_test_split():
    images = write_image_folder("in", "ab", 60)
    reported = resolve_test_run(images, "data.evaluate_on=test").splits
    searched = resolve_test_run(images, "data.evaluate_on=holdout").splits
    assert len(reported.test) > 5 < len(searched.test)
    used_hashes = torch.cat([searched.train.image_hashes, searched.test.image_hashes])
    assert not torch.isin(reported.test.image_hashes, used_hashes).any()
    assert not torch.isin(searched.test.image_hashes, searched.train.image_hashes).any()


@pytest.mark.parametrize("directory", ["why?", "t 50%25 x"])
def test_search_resumes_in_a_directory_with_url_characters_among_its_images(directory, capsys):
    write_image_folder(".", "ab", 12)
    command = ("tune", "method=simclr", *TINY_CLI_ARGS, "data.train_path=.", "trials=1")
    run_cli(*command, f"output_dir={directory}")
    capsys.readouterr()
    run_cli(*command, f"output_dir={directory}")
    assert "Trial" not in capsys.readouterr().out
    assert sorted(map(str, Path().iterdir())) == ["a", "b", directory]
    assert Path(directory, "study.db").stat().st_size
