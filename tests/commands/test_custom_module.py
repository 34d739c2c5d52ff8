"""The identity of a run on a user's own module."""

import logging
from functools import partial

import pytest
import torch
from torch import nn

import cdssl_plugin
from cdssl_plugin.commands.digests import compute_structure_digest
from cdssl_plugin.commands.results import warn_if_accuracy_dropped
from cdssl_plugin.errors import UserError
from cdssl_plugin.evaluation.metrics import SELECTION_METRICS
from cdssl_plugin.models.pretrained import resize_encoder, wrap_custom_module
from cdssl_plugin.utils.logging import logger
from tests.commands.helpers import record_training_specs
from tests.helpers import TINY_API_KWARGS, patch_step_inputs


class Network(nn.Module):
    def __init__(self, activation=nn.ReLU, stride=1, dropout=0.0, combine=torch.add, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Conv2d(3, 8, 3, stride)
        self.block = nn.Sequential(nn.Conv2d(8, 8, 1), activation(), nn.Dropout(dropout))
        self.combine = combine

    def forward(self, inputs):
        features = self.stem(inputs)
        return self.combine(features, self.block(features)).mean(dim=(2, 3))


def compute_digest(module):
    return compute_structure_digest(resize_encoder(wrap_custom_module(module), 16))


@pytest.fixture
def pretrain(image_directory):
    keys = {**TINY_API_KWARGS, "probe": {"enabled": False}}
    return partial(cdssl_plugin.pretrain, image_directory, **keys)


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    with caplog.at_level(logging.INFO, "cdssl_plugin"):
        yield caplog


def test_structure_digest_covers_the_computation_and_not_the_weights():
    frozen = Network()
    frozen.stem.requires_grad_(False)
    modules = [
        Network(),
        Network(activation=nn.Tanh),
        Network(stride=2),
        Network(dropout=0.5),
        Network(combine=lambda skip, block: block + skip),
        Network(combine=lambda skip, block: block + block),
        Network(combine=lambda skip, block: block + 0.1 * skip),
        Network(combine=lambda skip, block: block + 0.2 * skip),
        frozen,
    ]
    digests = [compute_digest(module) for module in modules]
    assert len(set(digests)) == len(modules)
    assert compute_digest(Network(seed=1)) == digests[0]
    assert compute_digest(Network(combine=lambda first, second: second + first)) == digests[4]


def test_other_structure_or_weights_get_another_default_directory(pretrain, monkeypatch):
    specs = record_training_specs(monkeypatch)
    modules = [Network(), Network(nn.Tanh, stride=2), Network(seed=1), Network(), Network(seed=1)]
    directories = [pretrain(module).folder for module in modules]
    assert len(set(directories)) == len(specs) == 3
    assert directories[3:] == [directories[0], directories[2]]


def test_output_dir_refuses_another_structure(pretrain, log):
    pretrain(Network(), output_dir="run")
    assert "The given module is treated as untrained" in log.text
    with pytest.raises(UserError, match="other layers, arguments or forward code"):
        pretrain(Network(nn.Tanh), output_dir="run")
    pretrain(Network(seed=1), output_dir="run")
    assert "other random weights" in log.text


def test_output_dir_refuses_other_pretrained_weights(pretrain, log):
    adapt = {"enabled": True, "blend": 1}
    pretrain(Network(), output_dir="run", adapt=adapt)
    assert "The given module is treated as pretrained" in log.text
    with pytest.raises(UserError, match="began from other weights"):
        pretrain(Network(seed=1), output_dir="run", adapt=adapt)


def test_unseeded_module_resumes_its_unfinished_run(pretrain, monkeypatch):
    def interrupt(inputs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch_step_inputs(patch, 3, interrupt)
        pretrain(Network())
    specs = record_training_specs(monkeypatch)
    run = pretrain(Network(seed=1))
    assert specs[0].resume_path == run.checkpoint
    assert torch.equal(specs[0].initial_encoder.backbone.stem.weight, Network().stem.weight)


@pytest.mark.parametrize(
    ("image_count", "expects_warning"), [(1000, True), (50, False), (0, False)]
)
def test_significant_accuracy_drop_is_logged(image_count, expects_warning, log):
    initial = dict.fromkeys(SELECTION_METRICS, 80)
    trained = dict.fromkeys(SELECTION_METRICS, 70)
    warn_if_accuracy_dropped(initial, trained, image_count)
    assert ("by 10.0 points" in log.text) == expects_warning
