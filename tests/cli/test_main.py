"""Tests of the command line: help, argument errors and Hydra's flags."""

import json
from pathlib import Path

import pytest
import yaml

from cdssl_plugin.cli.registry import COMMANDS
from cdssl_plugin.config.loading import PRETRAIN_CONFIG_DIRECTORY
from cdssl_plugin.config.options import EmbedOptions
from tests.helpers import (
    CPU_ARGS,
    ROOT,
    SHORT_RUN_ARGS,
    load_config,
    run_cli,
    run_cli_expecting_error,
    run_python,
)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("method_kwargs.weigths.cds=1", "did you mean 'method_kwargs.weights'"),
        ("+method_kwargs.weights.cdss=1", "did you mean 'weights.cds'"),
        ("max_epoch=3", "'max_epoch'; did you mean 'max_epochs'"),
        ("batch_size=3", "did you mean 'optimizer.batch_size'"),
        ("backbone.pretrained=true", "did you mean 'backbone.kwargs.pretrained'"),
        ("augmentations.0.rrc.min_scale=1", "did you mean 'augmentations.0.rrc.crop_min_scale'"),
        ("recipie=mnist", "did you mean 'recipe'"),
        ("recipe=mnsit", "did you mean 'mnist'"),
        ("method_kwargs.preset=cifar", "unknown preset 'cifar'; did you mean 'cifar10'"),
        ("optimizer.name=adma", "did you mean 'adam'"),
        ("max_epochs=many", "max_epochs: input should be a valid integer"),
        ("max_epochs=true", "max_epochs: expected a non-boolean value, got true"),
        ("devices=0", "devices: input should be greater than 0"),
        ("strategy=fsdp", "expected strategy=auto or strategy=ddp, got fsdp"),
        ("optimizer.batch_size=1", "optimizer.batch_size: input should be greater than or equal"),
        ("optimizer.lr=0,001", "optimizer.lr"),
        ("recipe=custom", "data.train_path=DIR"),
        ("data.val_path=photos", "use recipe=fast"),
        ("expander_dim=10000000", "expander_dim: input should be less than"),
        ("backbone.kwargs.width=0", "backbone.kwargs {'width': 0"),
        ("backbone.name=densenet121", "data.image_size"),
        ("backbone.name=convnext_atto", "data.image_size"),
        ("backbone.name=resnet81", "did you mean 'resnet18'"),
        ("max_epochs", "expected key=value"),
        ("--config-name=mine.yml", "end in .yaml; rename mine.yml"),
        ("--config-name=cdsl.yaml", "did you mean 'cdssl.yaml'"),
    ],
)
def test_invalid_argument_is_reported_before_any_file_is_written(argument, message):
    assert message in run_cli_expecting_error("pretrain", argument)
    assert not list(Path().iterdir())


def test_help_and_unknown_keys_do_not_import_torch():
    code = """if True:
        import sys
        from cdssl_plugin.cli import main
        main(["--help"])
        for command in ("pretrain", "linear", "eval", "compare", "tune", "embed", "export"):
            try:
                main([command, "mistyped=1"])
            except SystemExit as error:
                assert "unknown key 'mistyped'" in str(error), error
        print("torch" in sys.modules)"""
    assert run_python("-c", code).endswith("False\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    run_cli(command, "--help")
    assert f"usage: cdssl {command}" in capsys.readouterr().out


def test_help_lists_every_option_of_the_schema(capsys):
    run_cli("embed", "--help")
    help_text = capsys.readouterr().out
    assert all(f"\n  {name} " in help_text for name in EmbedOptions.model_fields)
    assert "(default: auto)" in help_text


@pytest.mark.parametrize("flags", [[], ["--config-dir", "."], ["--config-path", "."]])
def test_users_file_takes_precedence_over_the_bundled_file(flags, capsys):
    bundled_text = (PRETRAIN_CONFIG_DIRECTORY / "cdssl.yaml").read_text()
    Path("cdssl.yaml").write_text(bundled_text + "seed: 77\n")
    run_cli("pretrain", *flags, "--config-name", "cdssl.yaml", "--cfg", "job")
    assert "seed: 77" in capsys.readouterr().out


def test_file_that_includes_its_own_name_is_rejected():
    Path("cdssl.yaml").write_text("defaults: [cdssl, _self_]\n")
    assert "hides the file" in run_cli_expecting_error("pretrain", "--config-name", "cdssl.yaml")


def test_printed_config_is_a_valid_file_with_the_same_values(capsys):
    Path("mine.yaml").write_text("recipe: cifar10\nmodel: resnet34\nmethod: simclr\nseed: 3\n")
    run_cli("pretrain", "--config-name", "mine.yaml", "--cfg", "job")
    Path("printed.yaml").write_text(capsys.readouterr().out)
    config = load_config("printed.yaml")
    assert config == load_config("mine.yaml")
    assert (config.data.dataset, config.backbone.name) == ("cifar10", "resnet34")


def test_sweep_over_a_file_trains_each_job_in_its_own_directory(image_directory):
    Path("mine.yaml").write_text(f"model: small_cnn\ndata.train_path: {image_directory}\n")
    arguments = [*SHORT_RUN_ARGS, *CPU_ARGS, "probe.enabled=false", "output_dir=sweep"]
    run_cli("pretrain", "--config-name", "mine.yaml", "--multirun", *arguments, "seed=1,2")
    configs = [json.loads(path.read_text()) for path in Path("sweep").glob("*/args.json")]
    assert sorted(config["seed"] for config in configs) == [1, 2]
    assert {config["recipe"]["name"] for config in configs} == {"custom"}


def test_linear_config_needs_no_defaults_list(capsys):
    Path("mine.yaml").write_text("pretrained_feature_extractor: run\nrecipe: mnist\n")
    run_cli("linear", "--config-name", "mine.yaml", "--cfg", "job")
    values = yaml.safe_load(capsys.readouterr().out)
    assert (values["recipe"], values["max_epochs"]) == ("mnist", 20)


def test_hydra_plugin_has_no_effect_on_other_apps():
    Path("app.py").write_text(
        "import argparse, sys, hydra\n"
        "argparse.ArgumentParser._check_help = lambda *_: None  # Hydra needs it on Python 3.14\n"
        "@hydra.main(version_base='1.2')\n"
        "def main(config):\n"
        "    sources = hydra.core.hydra_config.HydraConfig.get().runtime.config_sources\n"
        "    print('hydra_plugins.cdssl_solo_learn' in sys.modules, 'torch' in sys.modules,\n"
        "          'cdssl_plugin' in sys.modules, 'cdssl' in str([s.provider for s in sources]))\n"
        "main()\n"
    )
    assert run_python("app.py") == "True False False False\n"


@pytest.mark.parametrize("command", ["pretrain", "linear"])
def test_main_scripts_run_the_commands(command):
    assert f"usage: cdssl {command}" in run_python(ROOT / f"main_{command}.py", "--help")
