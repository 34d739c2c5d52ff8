"""Runs that start from pretrained weights. Only the tests marked `network` download any."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import cdssl_plugin
from cdssl_plugin.errors import UserError
from tests.adaptation.helpers import (
    RESNET_ARGS,
    SHORT_ARGS,
    WEIGHTS_PATH,
    compute_weight_changes,
    create_pretrained_model,
    run_adaptation,
)
from tests.commands.helpers import interrupt_at_step
from tests.helpers import (
    TINY_API_KWARGS,
    assert_same_weights,
    load_checkpoint,
    read_metrics,
    read_results,
    resolve_test_run,
    run_cli,
    run_cli_expecting_error,
    run_embed,
)

UNEVALUATED_ARGS = ("adapt.blend=1", "probe.enabled=false")


def has_projector(checkpoint):
    return any(key.startswith("projector") for key in checkpoint["state_dict"])


def test_pretrained_weights_bring_their_defaults(image_directory, capsys):
    model = create_pretrained_model()
    run = run_adaptation(image_directory, "data.no_labels=true")
    output = capsys.readouterr().out
    for text in ("BatchNorm's statistics frozen", "no head", "unknown whether", "| start"):
        assert text in output
    changes = compute_weight_changes(model, run)
    frozen_keys = [key for key in changes if "running" in key or "layer1" in key]
    assert not any(changes[key].any() for key in frozen_keys)
    assert changes["layer4.0.conv1.weight"].any()
    assert not has_projector(load_checkpoint(run))
    preprocessing = cdssl_plugin.load(run).preprocessing
    assert (preprocessing.size, preprocessing.mean) == (64, model.pretrained_cfg["mean"])

    WEIGHTS_PATH.unlink()  # The checkpoint holds the initial weights.
    run_cli("eval", "checkpoint=run/last.ckpt", "output_dir=out")
    expected_rank = read_results(run)["untrained"]["rankme"]
    assert read_results("out")["methods"]["start"][0]["rankme"] == pytest.approx(expected_rank)


def test_learning_rate_is_relative_to_each_tensors_rms(image_directory):
    model = create_pretrained_model()
    run = run_adaptation(image_directory, "max_steps=1", "optimizer.lr=0.004", *UNEVALUATED_ARGS)
    changes = compute_weight_changes(model, run)
    for key in ("layer4.0.conv1.weight", "layer4.0.bn1.weight"):
        rms = model.state_dict()[key].square().mean().sqrt().item()
        # Adam's first step has the size of the learning rate.
        assert changes[key].abs().max().item() == pytest.approx(0.004 * rms, rel=0.01)


def test_transformer_has_its_own_defaults_which_can_be_overridden(image_directory):
    create_pretrained_model("test_vit")
    arguments = (image_directory, "backbone.name=test_vit", *UNEVALUATED_ARGS)
    metadata = load_checkpoint(run_adaptation(*arguments, "--config-name=simclr.yaml"))["cdssl"]
    assert metadata["config"]["optimizer"]["lr"] == 1e-3
    assert metadata["encoder"]["kwargs"]["img_size"] == 64

    overrides = ("head=true", "adapt.trained_share=1", "augmentations.0.rrc.crop_min_scale=0.9")
    checkpoint = load_checkpoint(run_adaptation(*arguments, *overrides, output_dir="other"))
    assert has_projector(checkpoint)
    assert "cls_token" in checkpoint["cdssl"]["start"]
    assert checkpoint["cdssl"]["config"]["augmentations"][0]["rrc"]["crop_min_scale"] == 0.9


def test_interrupted_adaptation_resumes_without_its_weights_file(image_directory):
    create_pretrained_model()
    arguments = (image_directory, "data.no_labels=true", "probe.enabled=false")
    expected = run_adaptation(*arguments, output_dir="uninterrupted")
    with interrupt_at_step(4):
        run_adaptation(*arguments)
    WEIGHTS_PATH.unlink()
    assert_same_weights(run_adaptation(*arguments), expected)


def test_backbone_weights_accepts_a_checkpoint_or_an_export(image_directory, trained):
    run_cli("export", f"checkpoint={trained / 'last.ckpt'}", "output=export")
    expected = run_embed(trained / "last.ckpt", image_directory)[0]
    for source in (trained / "last.ckpt", "export", "export/model.safetensors"):
        spec = resolve_test_run(image_directory, f"backbone.weights={source}", "data.image_size=16")
        np.testing.assert_allclose(spec.initial_encoder.embed(image_directory), expected, atol=1e-6)


def test_backbone_weights_accepts_a_file_that_fits_the_architecture(image_directory):
    model = create_pretrained_model()
    encoder = resolve_test_run(image_directory, *RESNET_ARGS).initial_encoder
    assert torch.equal(encoder.backbone.bn1.bias, model.bn1.bias)
    for key in ("backbone.kwargs.checkpoint_path", "backbone.kwargs.pretrained_cfg_overlay.file"):
        spec = resolve_test_run(
            image_directory, "backbone.name=test_resnet", f"{key}={WEIGHTS_PATH}"
        )
        assert torch.equal(spec.initial_encoder.backbone.bn1.bias, model.bn1.bias)
    with pytest.raises(UserError, match="do not fit small_cnn"):
        resolve_test_run(image_directory, f"backbone.weights={WEIGHTS_PATH}")


def test_stem_is_adapted_and_never_replaced(image_directory, trained):
    rgb_filters = create_pretrained_model().state_dict()["conv1.0.weight"]
    spec = resolve_test_run(image_directory, *RESNET_ARGS, "backbone.kwargs.in_chans=1")
    gray_filters = spec.initial_encoder.backbone.conv1[0].weight
    torch.testing.assert_close(gray_filters, rgb_filters.sum(dim=1, keepdim=True))
    with pytest.raises(UserError, match="would replace the stem"):
        resolve_test_run(image_directory, f"backbone.weights={trained}", "backbone.small_stem=true")


def test_builtin_dataset_keeps_the_published_normalization():
    create_pretrained_model("test_vit")
    model_arguments = ("model=test_vit", f"backbone.weights={WEIGHTS_PATH}")
    run_arguments = (*SHORT_ARGS, *UNEVALUATED_ARGS, "max_steps=1", "output_dir=run")
    run_cli("pretrain", "recipe=digits", *model_arguments, *run_arguments)
    assert cdssl_plugin.load("run").preprocessing.std == (0.5, 0.5, 0.5)


@pytest.mark.parametrize("is_trained", [True, False])
def test_custom_module_is_adapted_only_if_it_is_trained(is_trained, image_directory):
    module = create_pretrained_model() if is_trained else timm.create_model("test_resnet")
    keys = {**TINY_API_KWARGS, "probe": {"enabled": False}}
    run = cdssl_plugin.pretrain(image_directory, module, no_labels=True, **keys)
    assert ("adaptation" in run.results) == is_trained
    assert run.encoder.backbone.bn1.running_mean.equal(module.bn1.running_mean) == is_trained


def test_continued_run_starts_from_its_parents_backbone_and_head(trained):
    command = ("pretrain", f"continue_from={trained / 'last.ckpt'}", "output_dir=longer")
    assert "max_epochs=N" in run_cli_expecting_error(*command)
    assert "expander_dim" in run_cli_expecting_error(*command, "max_epochs=3", "expander_dim=64")
    run_cli(*command, "max_epochs=3", "optimizer.lr=1e-9")
    key = "projector.layers.0.weight"
    torch.testing.assert_close(
        load_checkpoint("longer")["state_dict"][key], load_checkpoint(trained)["state_dict"][key]
    )
    assert len(read_metrics("longer")) == 3
    assert read_results("longer")["untrained"] == read_results(trained)["trained"]


@pytest.mark.network
def test_hub_model_is_embedded_evaluated_and_compared(image_directory):
    name = "resnet18.a1_in1k"
    image_path = min(image_directory.glob("a/*"))
    run_cli("embed", f"model={name}", f"images={image_path}", "output=embeddings.npz")
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(Image.open(image_path))[None]).detach()
    np.testing.assert_allclose(np.load("embeddings.npz")["embeddings"], expected, atol=1e-4)

    images = f"data.train_path={image_directory}"
    run_cli("eval", f"model={name}", images, "output_dir=evaluation")
    arguments = (images, f"model=hf-hub:timm/{name}", *SHORT_ARGS, "output_dir=comparison")
    run_cli("compare", f"methods=[cdssl,{name}]", "seeds=[0]", *arguments)
    expected_rank = read_results("evaluation")["trained"]["rankme"]
    for row in (name, "start"):
        (record,) = read_results("comparison")["methods"][row]
        assert record["rankme"] == pytest.approx(expected_rank)
