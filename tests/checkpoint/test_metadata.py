"""The typed metadata, and the checks that depend on it."""

import logging
import shutil

import pytest
import torch

from cdssl_plugin import load
from cdssl_plugin.checkpoint.io import Checkpoint, write_checkpoint
from cdssl_plugin.checkpoint.metadata import CheckpointMetadata
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.logging import logger
from tests.helpers import ROOT, load_checkpoint

STORED = ROOT / "tests/stored/v2"


def test_round_trip_keeps_the_stored_keys_and_values():
    stored = load_checkpoint(STORED / "adapted")["cdssl"]
    metadata = CheckpointMetadata.from_dict(stored)
    assert metadata.initial_state_dict is stored["start"]
    assert torch.equal(metadata.trained_image_hashes, stored["seen"])
    restored = metadata.to_dict()
    assert restored.keys() == stored.keys()
    assert all(restored[key] is stored[key] for key in stored)


def test_incomplete_metadata_is_a_user_error(tmp_path):
    write_checkpoint(tmp_path / "last.ckpt", {"cdssl": {"format_version": 2}})
    with pytest.raises(UserError, match=r"incomplete.*'encoder' and 'config'"):
        Checkpoint.open("last.ckpt").check_complete()


def test_load_warns_only_of_a_partly_trained_checkpoint(caplog, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    shutil.copytree(STORED / "killed_timed", "killed run")
    with caplog.at_level(logging.WARNING, "cdssl_plugin"):
        load(STORED / "finished")
        assert not caplog.text
        load("killed run")
    assert "after epoch 1" in caplog.text
    assert "cdssl pretrain 'output_dir=killed run'" in caplog.text
