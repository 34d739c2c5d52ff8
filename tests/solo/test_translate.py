"""Tests of the translation of our configs for solo-learn. They do not import solo-learn."""

import numpy as np
import pytest
import tifffile

from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.config.loading import parse_overrides
from cdssl_plugin.errors import UserError
from cdssl_plugin.solo.translate import translate_pretrain
from cdssl_plugin.training.schedule import compute_lr_factor
from tests.helpers import create_image, load_config, write_image_folder

NATIVE_BACKBONES = ("resnet18", "vit_tiny", "wide_resnet28w2")


def translate_arguments(*arguments):
    overrides = parse_overrides(["recipe=cifar10", "accelerator=cpu", *arguments])
    return translate_pretrain(ConfigLayers.from_overrides(overrides).to_dict(), NATIVE_BACKBONES)


def test_learning_rates_cancel_solo_learns_scaling():
    config = translate_arguments("num_nodes=2", "accumulate_grad_batches=3")
    factor = 512 * len(config["devices"]) * 2 / 256 * 3
    assert config["optimizer"]["lr"] * factor == pytest.approx(2e-4)
    assert config["optimizer"]["classifier_lr"] * factor == pytest.approx(1e-3)
    assert (config["strategy"], config["sync_batchnorm"]) == ("ddp", False)


@pytest.mark.parametrize(
    ("argument", "epochs"),
    [("warmup_share=0.01", 0), ("warmup_share=0.22", 2), ("warmup_epochs=0.1", 1)],
)
def test_warmup_is_rounded_to_whole_epochs(argument, epochs):
    config = translate_arguments("max_epochs=10", f"scheduler.{argument}")
    assert config["scheduler"]["warmup_epochs"] == epochs


@pytest.mark.parametrize("recipe", ["solo_cifar10", "solo_cifar100"])
def test_solo_recipe_has_the_same_schedule_on_both_backends(recipe):
    arguments = [f"recipe={recipe}", "max_epochs=30"]
    translated = translate_arguments(*arguments)
    scheduler = translated["scheduler"]
    peak_rate = translated["optimizer"]["lr"]  # solo-learn's factor is 1 for a batch of 256.
    steps_per_epoch = 50_000 // translated["optimizer"]["batch_size"]
    total_steps = translated["max_epochs"] * steps_per_epoch
    warmup_steps = scheduler["warmup_epochs"] * steps_per_epoch
    assert (peak_rate, scheduler["warmup_start_lr"], warmup_steps) == (0.3, 3e-5, 1950)
    # The closed form of solo-learn's LinearWarmupCosineAnnealingLR.
    expected_warmup = np.linspace(scheduler["warmup_start_lr"], peak_rate, warmup_steps)
    angles = np.linspace(0, np.pi, total_steps - warmup_steps, endpoint=False)
    expected_decay = peak_rate * (1 + np.cos(angles)) / 2

    config = load_config("cdssl", arguments)
    rates = [
        config.optimizer.lr * compute_lr_factor(config, step, total_steps, steps_per_epoch)
        for step in range(total_steps)
    ]
    np.testing.assert_allclose(rates[:warmup_steps], expected_warmup, atol=peak_rate / warmup_steps)
    np.testing.assert_allclose(rates[warmup_steps:], expected_decay, atol=1e-12)


def test_native_backbones_are_used_where_equivalent():
    assert translate_arguments()["backbone"] == {"name": "resnet18", "kwargs": {}}
    assert (
        translate_arguments("recipe=stl10", "backbone.small_stem=true")["backbone"]["name"]
        == "timm/resnet18"
    )
    assert (
        translate_arguments("backbone.name=wide_resnet28w2")["backbone"]["name"]
        == "wide_resnet28w2"
    )
    assert (
        translate_arguments("recipe=cifar100", "backbone.name=vit_tiny")["backbone"]["kwargs"][
            "img_size"
        ]
        == 32
    )


def test_exactly_two_views_are_large_crops():
    config = translate_arguments("augmentations=[{num_crops:3},{num_crops:1,crop_size:0.5}]")
    assert [(view["crop_size"], view["num_crops"]) for view in config["augmentations"]] == [
        (32, 1),
        (32, 1),
        ([32, 32], 1),
        ([16, 16], 1),
    ]


def test_run_name_depends_on_training_settings_and_image_content():
    arguments = (
        "recipe=custom",
        f"data.train_path={write_image_folder('in', 'ab', 4)}",
        "optimizer.batch_size=4",
    )
    names = [
        translate_arguments(*arguments, argument)["name"]
        for argument in ("seed=0", "data.num_workers=3", "seed=1")
    ]
    create_image(2).save("in/a/000.png")
    assert names[0] == names[1]
    assert len({*names, translate_arguments(*arguments)["name"]}) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["recipe=mnist"], "data.dataset=mnist"),
        (["data.labels_path=labels.csv"], "data.labels_path"),
        (["data.group_level=2"], "data.group_level"),
        (["recipe=custom", "data.train_path=16_bit/a.tif"], "a file in place of a directory"),
        (["data.fraction=0.5"], "data.fraction"),
        (["backbone.name=resnet18.a1_in1k"], "pretrained weights"),
        (["max_minutes=3"], "max_minutes"),
        (["method=byol"], "byol"),
        (["method=simclr", "method_kwargs.backbone_weight=1"], "backbone_weight"),
        (["augmentations.0.vertical_flip.prob=0.5"], "vertical_flip"),
        (
            ["recipe=custom", "data.train_path=in", "data.val_path=in", "backbone.name=vit_tiny"],
            "validates at 224",
        ),
        (["recipe=custom", "data.train_path=16_bit"], "8-bit RGB"),
    ],
)
def test_unsupported_settings_name_the_native_command(arguments, message):
    write_image_folder("in", "ab", 2)
    write_image_folder("16_bit", [""], 0)
    tifffile.imwrite("16_bit/a.tif", np.asarray(create_image(), "u2") * 16)
    with pytest.raises(UserError, match=f"{message}.*`cdssl pretrain --config-name"):
        translate_arguments(*arguments)


def test_batch_larger_than_the_dataset_is_rejected():
    write_image_folder("photos", "ab", 2)
    with pytest.raises(UserError, match=r"batch_size=256 exceeds the 4 images in .*=photos"):
        translate_arguments("recipe=custom", "data.train_path=photos")
