"""Interrupted runs resume exactly, and a different run is never taken for a stored one."""

import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.commands.helpers import interrupt_at_step
from tests.helpers import (
    TINY_CLI_ARGS,
    assert_same_weights,
    create_image,
    load_checkpoint,
    read_metrics,
    run_cli,
    run_cli_expecting_error,
    run_pretrain,
    run_python,
    write_image_folder,
)

NO_PROBE_ARGS = ("max_epochs=4", "probe.enabled=false")


def read_losses(directory):
    return [row["loss"] for row in read_metrics(directory)]


@pytest.mark.parametrize(
    "arguments",
    [
        ["precision=auto", "scheduler.warmup_epochs=2", "method_kwargs.preset=mnist"],
        ["data.memory_gb=0", "data.num_workers=2", "knn_eval.enabled=true"],
        ["backbone.name=test_resnet", "backbone.kwargs.drop_path_rate=0.3", "max_steps=7"],
        ["--config-name=byol.yaml", "optimizer.name=muon", "backbone.name=fast_cnn"],
        ["method_kwargs.random_permutation=true", "method_kwargs.weights.cdf=5"],
    ],
)
def test_interrupted_run_ends_on_the_same_weights(arguments, image_directory):
    arguments = (image_directory, *NO_PROBE_ARGS, *arguments)
    expected = run_pretrain(*arguments, out="uninterrupted")
    for step in (3, 4):  # Within an epoch, and then at the start of one.
        with interrupt_at_step(step):
            run_pretrain(*arguments)
        assert load_checkpoint("run")["global_step"] == step - step % 2
    assert_same_weights(run_pretrain(*arguments), expected)
    assert read_losses("run") == read_losses(expected)


def test_resume_from_checkpoint_writes_to_another_directory(image_directory):
    arguments = (image_directory, *NO_PROBE_ARGS)
    with interrupt_at_step(3):
        run_pretrain(*arguments)
    moved = run_pretrain(*arguments, "resume_from_checkpoint=run/last.ckpt", out="moved")
    assert load_checkpoint("run")["global_step"] == 2
    assert_same_weights(moved, run_pretrain(*arguments))


def test_finished_run_is_neither_retrained_nor_replaced():
    images = write_image_folder("in", [""], 16)
    checkpoint = run_pretrain(images, "probe.enabled=false") / "last.ckpt"
    file_state = (checkpoint.stat().st_mtime_ns, checkpoint.read_bytes())
    run_pretrain(images, "data.num_workers=1")
    command = ("pretrain", *TINY_CLI_ARGS, "data.train_path=in", "output_dir=run")
    expected_messages = {
        "method_kwargs.weights.cds=7": "method_kwargs.weights.cds: stored None, requested 7",
        "seed=1": "seed: stored 0, requested 1",
        "auto_resume.enabled=false": "auto_resume is off",
    }
    for argument, message in expected_messages.items():
        assert message in run_cli_expecting_error(*command, argument)
    create_image(seed=99).save(images / "new.png")
    assert "images: stored 16 images" in run_cli_expecting_error(*command)
    assert (checkpoint.stat().st_mtime_ns, checkpoint.read_bytes()) == file_state


def test_default_directory_depends_on_the_settings(image_directory):
    command = ("pretrain", *TINY_CLI_ARGS, *NO_PROBE_ARGS, f"data.train_path={image_directory}")
    for seed in (0, 1, 0):
        run_cli(*command, f"seed={seed}")
    assert len(list(Path("outputs").glob("cdssl-custom-*/last.ckpt"))) == 2


def test_default_directory_depends_on_pixels_and_not_on_file_names():
    def count_directories_after_run(label, file_numbers):
        shutil.rmtree("in", ignore_errors=True)
        Path("in").mkdir()
        for index, number in enumerate(file_numbers):
            create_image(label, index).save(f"in/{number}.bmp")
        run_cli("pretrain", *TINY_CLI_ARGS, *NO_PROBE_ARGS, "data.train_path=in")
        return len(list(Path("outputs").iterdir()))

    assert count_directories_after_run(0, range(16)) == 1
    assert count_directories_after_run(0, range(99, 83, -1)) == 1
    assert count_directories_after_run(1, range(16)) == 2


def test_stored_config_supplies_omitted_arguments(image_directory):
    overrides = ("--config-name=simclr.yaml", "optimizer.lr=0.003", "seed=4")
    arguments = (image_directory, *NO_PROBE_ARGS, *overrides)
    with interrupt_at_step(3):
        run_pretrain(*arguments)
    command = ("pretrain", "output_dir=run")
    message = run_cli_expecting_error(*command, "method=vicreg")
    assert "method: stored simclr, requested vicreg" in message
    assert "continue_from=run/last.ckpt" in run_cli_expecting_error(*command, "max_epochs=9")
    run_cli(*command)
    assert_same_weights("run", run_pretrain(*arguments, out="uninterrupted"))


@pytest.mark.slow
def test_run_survives_twenty_kills_at_random_times(image_directory):
    arguments = ["-m", "cdssl_plugin", "pretrain", *TINY_CLI_ARGS]
    arguments += [f"data.train_path={image_directory}", "max_epochs=300", "probe.enabled=false"]
    run_python(*arguments, "output_dir=uninterrupted")
    rng = random.Random(0)
    saved_steps = set()
    for _ in range(20):
        command = [sys.executable, *arguments, "output_dir=run"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if line.startswith(("Writing", "Resuming")))
            time.sleep(rng.uniform(0.1, 0.6))
            process.kill()
        if Path("run/last.ckpt").exists():
            saved_steps.add(load_checkpoint("run")["global_step"])
    assert len(saved_steps) > 10
    run_python(*arguments, "output_dir=run")
    assert_same_weights("run", "uninterrupted")


@pytest.mark.parametrize(
    ("command", "signal_number"), [("pretrain", signal.SIGINT), ("compare", signal.SIGTERM)]
)
def test_signal_sets_exit_code_and_prints_resume_hint(command, signal_number, image_directory):
    arguments = [*TINY_CLI_ARGS, f"data.train_path={image_directory}", "max_epochs=100000"]
    with subprocess.Popen(
        [sys.executable, "-m", "cdssl_plugin", command, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        next(line for line in process.stdout if line.startswith("Writing"))
        while not list(Path().rglob("last.ckpt")):
            time.sleep(0.05)
        process.send_signal(signal_number)
        assert "same command" in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal_number
