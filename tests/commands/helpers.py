"""Ways to observe and interrupt training from the tests of commands."""

from contextlib import contextmanager

import pytest

from cdssl_plugin.commands import pretrain
from tests.helpers import patch_step_inputs


@contextmanager
def interrupt_at_step(step):
    """Expect a command that is interrupted by Ctrl-C in the zero-based `step` of a run."""

    def interrupt(inputs):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch_step_inputs(patch, step, interrupt)
        yield


def record_training_specs(monkeypatch, interrupted_call=None):
    """Return a list that receives each `TrainingSpec`. Interrupt the one-based call, if given."""
    specs = []
    train = pretrain.train

    def record(spec):
        specs.append(spec)
        if len(specs) == interrupted_call:
            raise KeyboardInterrupt
        train(spec)

    monkeypatch.setattr(pretrain, "train", record)
    return specs
