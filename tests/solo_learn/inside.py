"""Checks that import solo-learn. Importing it alters timm, so each runs in its own process.

python -m tests.solo_learn.inside CHECK [ARGUMENT ...]
"""

import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from lightning.pytorch import Trainer
from omegaconf import OmegaConf
from PIL import Image
from solo.data.pretrain_dataloader import build_transform_pipeline
from torch.utils.data import DataLoader
from torchvision.datasets import cifar

from cdssl_plugin.cli import solo
from cdssl_plugin.config.augmentations import ViewConfig
from cdssl_plugin.training.step import TrainingStep
from tests.helpers import load_checkpoint, load_config, run_cli, run_embed, write_image_folder
from tests.reference.views import assert_same_views, create_textured_image

cifar.check_integrity = lambda *_: True  # The datasets are generated.


def run_script(script_name, arguments, fit=Trainer.fit):
    with mock.patch.object(Trainer, "fit", fit):
        solo.run_script(Path(os.environ["SOLO_LEARN_DIR"], script_name), arguments)


def run_solo_pretrain(*arguments):
    run_script("main_pretrain.py", ["--config-name=cdssl.yaml", *arguments])


def record_loss_and_gradients(model):
    """Return a dict that receives the loss, and each gradient but the online probe's."""
    values = {}
    model.method.register_forward_hook(lambda _, __, output: values.update(loss=output[0].detach()))
    for name, parameter in model.named_parameters():
        if not name.startswith("classifier"):
            parameter.register_post_accumulate_grad_hook(
                lambda parameter, name=name: values.update({name: parameter.grad.clone()})
            )
    return values


def compare_one_step(*arguments):
    """From equal weights and views, both backends give the same loss, gradients and weights."""
    records = []
    initial_state = {}
    views = []
    create_inputs = TrainingStep.create_inputs
    fit = Trainer.fit

    def record_native_step(step, batch):
        for name, value in step.module.state_dict().items():
            if not name.startswith("classifier"):
                initial_state[name] = value.clone()
        records.append(record_loss_and_gradients(step.module))
        views.extend(create_inputs(step, batch))
        return views

    def fit_solo_step(trainer, model, *_, **__):
        missing_keys = model.load_state_dict(initial_state, strict=False).missing_keys
        assert len(missing_keys) == 2  # The online probe's weight and bias.
        records.append(record_loss_and_gradients(model))
        labels = torch.arange(len(views[0])) % 3
        fit(trainer, model, DataLoader([(labels, views, labels)], batch_size=None))
        native_state = load_checkpoint("native")["state_dict"]
        for name in initial_state:
            torch.testing.assert_close(
                model.state_dict()[name], native_state[name], rtol=0, atol=1e-6
            )
        key = "backbone.conv1.weight"
        assert (native_state[key] - initial_state[key]).abs().max() > 1e-4

    with mock.patch.object(TrainingStep, "create_inputs", record_native_step):
        run_cli("pretrain", *arguments, "output_dir=native")
    run_script("main_pretrain.py", ["--config-name=cdssl.yaml", *arguments], fit_solo_step)
    assert len(records[0]) > 60
    torch.testing.assert_close(*records, rtol=1e-5, atol=1e-7)


def compare_embeddings(*arguments):
    """A checkpoint of either backend embeds equally in `cdssl embed` and in solo-learn's probe."""
    run_cli("pretrain", *arguments, "output_dir=native")
    run_script("main_pretrain.py", ["--config-name=barlow.yaml", *arguments])
    # The pretraining pipeline with no augmentation. That of the probe rounds the statistics.
    transform = build_transform_pipeline(
        "cifar10", OmegaConf.create(ViewConfig(crop_size=32).model_dump())
    )
    paths = sorted(write_image_folder("images", [""], 4, (32, 32)).iterdir())
    inputs = torch.stack([transform(Image.open(path)) for path in paths])
    for checkpoint in ("native/last.ckpt", *Path("trained_models").rglob("*.ckpt")):

        def compare_backbone(trainer, model, *_, checkpoint=checkpoint, **__):
            expected = model.eval().backbone(inputs).detach()
            np.testing.assert_allclose(run_embed(checkpoint, "images")[0], expected, atol=1e-5)
            print("compared")

        overrides = [f"pretrained_feature_extractor='{checkpoint}'", "data.num_workers=0"]
        run_script("main_linear.py", ["--config-name=cdssl.yaml", *overrides], compare_backbone)


def compare_views():
    view_config = load_config("cdssl", ["recipe=cifar10"]).augmentations[0]
    solo_config = OmegaConf.create(
        {**view_config.model_dump(), "crop_size": 32, "mean": [0] * 3, "std": [1 / 255] * 3}
    )
    transform = build_transform_pipeline("custom", solo_config)
    assert_same_views(create_textured_image(), view_config, transform)


if __name__ == "__main__":
    checks = (run_solo_pretrain, compare_one_step, compare_embeddings, compare_views)
    {check.__name__: check for check in checks}[sys.argv[1]](*sys.argv[2:])
