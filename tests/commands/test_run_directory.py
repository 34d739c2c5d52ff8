"""The lock and the files of an output directory."""

import errno
import os
from pathlib import Path

import pytest
from filelock import FileLock

from cdssl_plugin.commands.pretrain import execute_run
from cdssl_plugin.commands.run_directory import RunDirectory
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils import io
from tests.commands.helpers import record_training_specs
from tests.helpers import (
    TINY_CLI_ARGS,
    load_checkpoint,
    read_metrics,
    resolve_test_run,
    run_cli_expecting_error,
    run_pretrain,
)


def test_locked_directory_is_refused(image_directory, monkeypatch):
    monkeypatch.setattr(io, "_LOCK_TIMEOUT_SECONDS", 0)
    Path("run").mkdir()
    with FileLock("run/.lock"):
        message = run_cli_expecting_error(
            "pretrain", *TINY_CLI_ARGS, f"data.train_path={image_directory}", "output_dir=run"
        )
    assert "another run is using" in message


def test_identity_is_checked_again_under_the_lock(image_directory, monkeypatch):
    # All three are resolved while the directory is still empty.
    first, same, other = (
        resolve_test_run(image_directory, "output_dir=run", "probe.enabled=false", f"seed={seed}")
        for seed in (0, 0, 1)
    )
    specs = record_training_specs(monkeypatch)
    results = execute_run(first).results
    with pytest.raises(UserError, match="seed: stored 0, requested 1"):
        execute_run(other)
    assert execute_run(same).results == results
    assert len(specs) == 1


def test_full_disk_keeps_the_last_checkpoint(image_directory, monkeypatch):
    def fail_after_first_epoch(descriptor):
        if Path("run/metrics.csv").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_after_first_epoch)
        message = run_cli_expecting_error(
            "pretrain", *TINY_CLI_ARGS, f"data.train_path={image_directory}", "output_dir=run"
        )
    assert "last.ckpt: No space left on device" in message
    assert load_checkpoint("run")["global_step"] == 2
    assert not list(Path("run").glob("*.partial"))
    run_pretrain(image_directory, "probe.enabled=false")
    assert load_checkpoint("run")["global_step"] == 4


def test_concurrent_writers_do_not_share_a_temporary_file():
    path = Path("out/file")
    with io.atomic_write(path) as first:
        first.write(b"first")
        with io.atomic_write(path) as second:
            second.write(b"the second")
        assert path.read_bytes() == b"the second"
    assert path.read_bytes() == b"first"
    assert list(path.parent.iterdir()) == [path]


def test_lock_removes_only_stale_temporary_files():
    stale_path = Path(io.TEMPORARY_FILE_PATTERN.replace("*", "0"))
    user_path = Path("download.partial")
    stale_path.touch()
    user_path.touch()
    with RunDirectory(Path()).lock():
        assert list(Path().glob("*.partial")) == [user_path]


def test_csv_escapes_spreadsheet_formulas():
    io.write_csv(Path("table.csv"), [{"name": "=1+1", "loss": -2.5}])
    assert read_metrics(".", "table.csv") == [{"name": "'=1+1", "loss": "-2.5"}]
