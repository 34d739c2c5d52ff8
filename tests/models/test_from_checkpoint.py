"""Loading an encoder from a checkpoint."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

from cdssl_plugin import load
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.io import FORMAT_VERSION
from tests.helpers import load_checkpoint, run_cli_expecting_error, run_pretrain


def save_modified_checkpoint(run_directory, modify_state_dict):
    content = load_checkpoint(run_directory)
    content["state_dict"] = modify_state_dict(content["state_dict"])
    torch.save(content, "modified.ckpt")
    return "modified.ckpt"


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "module.backbone.", "backbone._orig_mod."]
)
def test_wrapper_prefixes_give_the_same_embeddings(prefix, trained, image_directory):
    def rename_keys(state_dict):
        return {key.replace("backbone.", prefix): value for key, value in state_dict.items()}

    encoder = load(save_modified_checkpoint(trained, rename_keys))
    expected = load(trained).embed(image_directory, num_workers=0)
    np.testing.assert_array_equal(encoder.embed(image_directory, num_workers=0), expected)


@pytest.mark.parametrize(
    ("modify_state_dict", "message"),
    [
        (lambda s: {k: v for k, v in s.items() if k != "backbone.3.weight"}, "missing 3.weight"),
        (lambda s: {**s, "backbone.0.weight": torch.ones(2)}, r"0.weight has shape \(2,\)"),
        (lambda s: {**s, "backbone.extra": torch.ones(2)}, "unexpected extra"),
        (lambda s: {f"student.{k}": v for k, v in s.items()}, "do not fit small_cnn"),
        (lambda s: timm.create_model("test_resnet").state_dict(), "do not fit small_cnn"),
    ],
)
def test_mismatched_weights_are_rejected(modify_state_dict, message, trained):
    with pytest.raises(UserError, match=message):
        load(save_modified_checkpoint(trained, modify_state_dict))


def test_state_dict_gets_its_spec_from_args_json(trained):
    torch.save(load_checkpoint(trained)["state_dict"], "state_dict.pt")
    with pytest.raises(UserError, match=r"no args\.json"):
        load("state_dict.pt")
    shutil.copy(trained / "args.json", ".")
    assert load("state_dict.pt").spec == load(trained / "last.ckpt").spec


class CreatesDirectoryWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_pickled_code_is_not_executed(image_directory):
    torch.save({"state_dict": CreatesDirectoryWhenUnpickled()}, "untrusted.ckpt")
    message = run_cli_expecting_error("export", "checkpoint=untrusted.ckpt", "output=out")
    assert "not loaded" in message
    Path("run").mkdir()
    shutil.copy("untrusted.ckpt", "run/last.ckpt")
    with pytest.raises(SystemExit, match="not loaded"):
        run_pretrain(image_directory)
    assert not Path("executed").exists()


def test_truncated_checkpoint_is_rejected(trained):
    Path("truncated.ckpt").write_bytes((trained / "last.ckpt").read_bytes()[:100_000])
    with pytest.raises(UserError, match="damaged"):
        load("truncated.ckpt")


def test_newer_format_version_is_rejected(trained):
    content = load_checkpoint(trained)
    content["cdssl"]["format_version"] = FORMAT_VERSION + 1
    torch.save(content, "newer.ckpt")
    with pytest.raises(UserError, match="upgrade cdssl_plugin"):
        load("newer.ckpt")
