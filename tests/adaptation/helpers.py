"""Local weights that stand in for published ones."""

from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

import cdssl_plugin
from tests.helpers import CPU_ARGS, run_cli

WEIGHTS_PATH = Path("weights.safetensors")
RESNET_ARGS = ("backbone.name=test_resnet", f"backbone.weights={WEIGHTS_PATH}")
SHORT_ARGS = (
    "max_epochs=2",
    "optimizer.batch_size=16",
    "data.num_workers=0",
    "probe.epochs=2",
    *CPU_ARGS,
)


def create_pretrained_model(name="test_resnet"):
    """Perturb every tensor of a timm model as training would, and save it to `WEIGHTS_PATH`."""
    torch.manual_seed(1)
    model = timm.create_model(name)
    for value in model.state_dict().values():
        if value.is_floating_point():
            value.add_(0.02 * torch.rand_like(value))
    save_file(model.state_dict(), WEIGHTS_PATH)
    return model


def run_adaptation(images, *arguments, output_dir="run"):
    """Adapt the weights in `WEIGHTS_PATH`, and return the run's directory."""
    locations = (f"data.train_path={images}", f"output_dir={output_dir or 'null'}")
    run_cli("pretrain", *RESNET_ARGS, *SHORT_ARGS, *locations, *arguments)
    return Path(output_dir or next(Path("outputs").iterdir()))


def compute_weight_changes(model, run_directory):
    """Return the difference between each tensor of the run's encoder and that of `model`."""
    initial = model.state_dict()
    final = cdssl_plugin.load(run_directory).backbone.state_dict()
    return {key: value - initial[key] for key, value in final.items()}
