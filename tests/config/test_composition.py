"""Tests of how recipes, method files, a user's files and overrides combine into a config."""

from pathlib import Path

import pydantic
import pytest

from cdssl_plugin.config.identity import get_training_settings
from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.config.loading import find_method_config_file, list_recipes, parse_overrides
from cdssl_plugin.errors import UserError
from cdssl_plugin.methods import METHODS, resolve_method_options
from tests.helpers import load_config


def load_file(text, arguments=()):
    Path("mine.yaml").write_text(text)
    return load_config("mine.yaml", arguments)


def load_arguments(arguments):
    layers = ConfigLayers.from_overrides(parse_overrides(arguments))
    return resolve_method_options(layers.to_config())


def get_shared_settings(config):
    settings = get_training_settings(config)
    return {key: value for key, value in settings.items() if not key.startswith("method")}


@pytest.mark.parametrize("recipe", [name for name in list_recipes() if name != "distill"])
def test_all_multi_view_methods_share_the_settings_of_a_recipe(recipe):
    methods = [method for method in METHODS if method != "distillation"]
    filenames = [find_method_config_file(method).name for method in methods]
    configs = [load_config(filename, [f"recipe={recipe}"]) for filename in filenames]
    assert [config.method for config in configs] == methods
    expected = get_shared_settings(configs[0])
    assert all(get_shared_settings(config) == expected for config in configs)
    assert expected["recipe.name"] == recipe


@pytest.mark.parametrize("recipe", ["mnist", "cifar10", "cifar100", "stl10"])
def test_recipes_have_the_papers_settings(recipe):
    config = load_config("cdssl.yaml", [f"recipe={recipe}"])
    optimizer = config.optimizer
    assert (optimizer.name, optimizer.batch_size) == ("adam", 512)
    assert (optimizer.lr, optimizer.weight_decay) == (2e-4, 1e-6)
    assert (config.scheduler.name, config.scheduler.get_warmup_epochs(100)) == ("warmup_cosine", 0)
    assert config.max_epochs == (100 if recipe == "mnist" else 500)
    assert config.method_kwargs["preset"] == recipe
    assert config.method_kwargs["proj_output_dim"] == 1024
    assert load_config("simclr.yaml", [f"recipe={recipe}"]).method_kwargs["proj_output_dim"] == 128


def test_barlow_is_another_name_for_barlow_twins():
    assert load_config("barlow.yaml") == load_config("barlow_twins.yaml")


@pytest.mark.parametrize("header", ["", "defaults: [cdssl, _self_]\n", "defaults: [cdssl]\n"])
@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("recipe: fast", ["recipe=fast"]),
        ("model: resnet18", ["model=resnet18"]),
        ("max_epochs: 3", ["max_epochs=3"]),
        ("data: {train_path: photos}", ["data.train_path=photos"]),
        ("data.train_path: a\nmodel: resnet34", ["data.train_path=a", "model=resnet34"]),
        ("recipe: mnist\noptimizer.lr: 1e-3", ["recipe=mnist", "optimizer.lr=1e-3"]),
        ("augmentations.0.affine.degrees: 5", ["augmentations.0.affine.degrees=5"]),
    ],
)
def test_file_takes_the_keys_of_the_command_line(header, text, arguments):
    assert load_file(header + text) == load_arguments(arguments)


def test_file_without_defaults_builds_on_the_file_of_its_method():
    expected = load_arguments(["method=simclr", "recipe=cifar10"])
    assert load_file("method: simclr\nrecipe: cifar10") == expected
    assert load_file("recipe: cifar10", ["method=simclr"]) == expected


def test_command_line_overrides_the_file():
    arguments = ["recipe=mnist", "model=resnet34", "max_steps=5"]
    config = load_file("recipe: fast\nmodel: resnet18\nmax_epochs: 3", arguments)
    assert config == load_arguments(arguments)


def test_included_file_takes_the_keys_of_the_command_line():
    Path("base.yaml").write_text("recipe: cifar10\nmodel: resnet34\nseed: 1")
    config = load_file("defaults: [base, _self_]\nseed: 2")
    assert config == load_arguments(["recipe=cifar10", "model=resnet34", "seed=2"])


def test_recipe_can_be_selected_in_the_defaults_list():
    config = load_file("defaults: [cdssl, _self_, override recipe: cifar10]\nmax_epochs: 200")
    assert config == load_arguments(["recipe=cifar10", "max_epochs=200"])


def test_file_in_solo_learns_style_gets_its_warmup_and_no_recipe():
    Path("augmentations").mkdir()
    Path("augmentations/symmetric.yaml").write_text("- {crop_size: 32, num_crops: 2}")
    config = load_file(
        "defaults: [_self_, augmentations: symmetric.yaml]\n"
        "name: mine\nmethod: cdssl\ndata: {train_path: photos}\nstrategy: ddp"
    )
    assert (config.backbone.name, config.optimizer.name) == ("resnet18", "adam")
    assert [view.crop_size for view in config.views] == [32, 32]
    assert (config.scheduler.warmup_epochs, config.scheduler.warmup_start_lr) == (10, 3e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("recipe: fsat", "unknown recipe 'fsat'; did you mean 'fast'"),
        ("recipe: FAST", "did you mean 'fast'"),
        ("", "got an empty file"),
        ("max_epoch: 3", "did you mean 'max_epochs'"),
        ("defaults: cdssl", "expected a list for `defaults`"),
        ("defaults: [mine, _self_]", "hides the file"),
        ("- max_epochs: 3", "expected a mapping"),
        ("optimizer:\n  name: adam\n\tlr: 1", "line 3"),
    ],
)
def test_invalid_file_raises(text, message):
    with pytest.raises(UserError, match=message):
        load_file(text)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n")])
def test_file_saved_on_windows_gives_the_same_config(encoding, newline):
    template = "defaults:\n  - cdssl\n  - _self_\noptimizer:\n  lr: {}\n"
    Path("windows.yaml").write_text(template.format("3e-4"), encoding=encoding, newline=newline)
    config = load_config("windows.yaml")
    assert config == load_file(template.format("0.0003"))
    assert config.optimizer.lr == 3e-4


@pytest.mark.parametrize("path", ["my photos/été (2)", "a=b,c", "it's", "2024", "C:\\Users\\me"])
def test_paths_need_no_quoting(path):
    config = load_arguments([f"data.train_path={path}", f"data.labels_path={path}"])
    assert config.data.train_path == config.data.labels_path == path


@pytest.mark.parametrize(
    ("arguments", "max_epochs", "max_minutes"),
    [([], 300, 5), (["max_epochs=3"], 3, None), (["max_minutes=1"], None, 1)],
)
def test_run_length_override_clears_the_recipes_limits(arguments, max_epochs, max_minutes):
    config = load_arguments(["recipe=fast", *arguments])
    assert (config.max_epochs, config.max_minutes) == (max_epochs, max_minutes)


def test_validated_config_is_immutable():
    config = load_arguments([])
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        config.data.image_size = 64


def test_disabled_augmentation_has_probability_zero():
    config = load_arguments(["augmentations.0.color_jitter.enabled=false"])
    assert config.augmentations[0].color_jitter.prob == 0
