"""Real processes on the CPU, over the loopback interface, and the detection of launchers."""

import socket
import subprocess
import sys
from contextlib import nullcontext
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from cdssl_plugin import UserError
from cdssl_plugin.loss.presets import TERMS
from cdssl_plugin.methods import build_method
from cdssl_plugin.methods.base import Views
from cdssl_plugin.models.backbones import build_backbone
from cdssl_plugin.models.data_init import whiten_on_first_batch
from cdssl_plugin.training.batchnorm import SyncBatchNormMode
from cdssl_plugin.training.distributed import DistributedContext
from tests.helpers import (
    ROOT,
    TINY_CLI_ARGS,
    assert_same_weights,
    load_checkpoint,
    load_config,
    read_metrics,
    read_results,
    resolve_test_run,
    run_pretrain,
    run_python,
    write_image_folder,
)

TWO_PROCESS_ARGS = ("devices=2", "optimizer.batch_size=8")
SLURM_BATCH_VARIABLES = {
    "SLURM_JOB_ID": "1",
    "SLURM_JOB_NAME": "pretrain",
    "SLURM_NTASKS": "8",
    "SLURM_NNODES": "2",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}


class BackboneWithHead(nn.Module):
    def __init__(self, backbone, head):
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, images):
        features = self.backbone(images)
        return features.chunk(2), self.head(features).chunk(2)


@pytest.fixture(autouse=True)
def _use_loopback_and_one_thread(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def compute_gradients(configs, rank=0, world_size=1):
    """Return each config's parameter gradients and buffers, from this rank's part of one batch."""
    values = {}
    for name, config in configs.items():
        torch.manual_seed(0)
        inputs = torch.randn(2, 12, 3, 8, 8).double().chunk(world_size, dim=1)[rank]
        method = build_method(config)
        model = BackboneWithHead(build_backbone("small_cnn", width=1), method.head(16)).double()
        method.setup(model.backbone, model.head, (12, 8))
        method.double()
        if world_size > 1:
            model = DistributedDataParallel(model)
        torch.manual_seed(rank)
        with SyncBatchNormMode() if world_size > 1 else nullcontext():
            outputs = model(inputs.flatten(0, 1))
            teacher_outputs = method.forward_teacher(inputs)
        loss, _ = method(Views.gather(inputs, *outputs, teacher_outputs))
        loss.backward()
        values[name] = torch.cat([p.grad.flatten() for p in model.parameters()])
        values[f"{name} buffers"] = torch.cat([buffer.flatten() for buffer in model.buffers()])
    network = build_backbone("fast_cnn", width=1).double()
    whiten_on_first_batch(network)
    network(inputs[0])
    return {**values, "whitening": network.stem.weight.flatten()}


def save_rank_gradients(rank, configs, directory):
    distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    torch.save(compute_gradients(configs, rank, 2), directory / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_give_the_full_batch_gradients(tmp_path):
    variants = {name: [name] for name in ("cdssl", "vicreg", "barlow", "simclr")}
    for term in TERMS:
        weights = [f"method_kwargs.weights.{name}={int(name == term)}" for name in TERMS]
        variants[term] = ["cdssl", *weights]
    variants["permuted"] = [
        "cdssl",
        "method_kwargs.preset=stl10",
        "method_kwargs.random_permutation=true",
    ]
    variants["backbone loss"] = ["simclr", "method_kwargs.backbone_weight=1"]
    variants["byol"] = ["byol", "method_kwargs.proj_output_dim=8"]
    configs = {
        name: load_config(config_name, ["expander_dim=8", *arguments])
        for name, (config_name, *arguments) in variants.items()
    }
    torch.multiprocessing.spawn(save_rank_gradients, (configs, tmp_path), nprocs=2)
    expected_values = compute_gradients(configs)
    for rank in (0, 1):
        values = torch.load(f"{rank}.pt")
        for name, expected in expected_values.items():
            assert (values[name] - expected).norm() < 1e-9 * expected.norm(), name


@pytest.mark.parametrize("affine", [True, False])
def test_sync_batchnorm_equals_batchnorm_in_mixed_precision(affine, tmp_path):
    def run_batchnorm(context):
        torch.manual_seed(0)
        layer = nn.BatchNorm2d(8, affine=affine)
        inputs = (3 + torch.randn(16, 8, 6, 6)).bfloat16().to(memory_format=torch.channels_last)
        with context, torch.autocast("cpu"):
            outputs = layer(inputs.requires_grad_())
        (outputs * (torch.randn(16, 8, 6, 6) + outputs.detach())).sum().backward()
        gradients = [tensor.grad for tensor in (inputs, *layer.parameters())]
        return [outputs, layer.running_mean, layer.running_var, *gradients]

    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        tensors = run_batchnorm(SyncBatchNormMode())
    finally:
        distributed.destroy_process_group()
    for tensor, expected in zip(tensors, run_batchnorm(nullcontext()), strict=True):
        assert (tensor - expected).norm() < 0.01 * expected.norm()


def test_timed_streamed_sweep_on_two_processes(image_directory, trained):
    budget_seconds = 2.4
    run_pretrain(
        image_directory,
        "--multirun",
        "method_kwargs.weights.cds=1,200",
        *TWO_PROCESS_ARGS,
        "data.memory_gb=0",
        "data.num_workers=2",
        "max_epochs=10000",
        f"max_minutes={budget_seconds / 60}",
    )
    runs = [path.parent for path in Path("run").glob("*/last.ckpt")]
    assert len(runs) == 2
    for run in runs:
        checkpoint = load_checkpoint(run)
        assert checkpoint["cdssl"]["length"]["steps"] == checkpoint["global_step"] < 20000
        assert budget_seconds / 2 < float(read_metrics(run)[-1]["seconds"]) < 3 * budget_seconds
        # Each image counts once, so the initial encoder scores as it does in one process.
        assert read_results(run)["untrained"] == read_results(trained)["untrained"]
    assert read_metrics(runs[0])[0]["loss"] != read_metrics(runs[1])[0]["loss"]


FAILING_RANK_SCRIPT = """
import sys
from cdssl_plugin.cli import main
from cdssl_plugin.training import loop

run_step = loop._run_step

def run_failing_step(state, *arguments):
    if state.step == 2 and state.fabric.global_rank == 1:
        state.training_step.normalize.mean.fill_(float("nan"))
    run_step(state, *arguments)

loop._run_step = run_failing_step
if __name__ == "__main__":
    main(sys.argv[1:])
"""


def test_failure_on_one_rank_stops_both_and_torchrun_resumes_on_two_nodes(image_directory, trained):
    Path("failing.py").write_text(FAILING_RANK_SCRIPT)
    job = [*TINY_CLI_ARGS, f"data.train_path={image_directory}", "output_dir=run"]
    job += ["optimizer.batch_size=8", "sync_batchnorm=false"]
    output = run_python("failing.py", "pretrain", *job, "devices=2", ok=False)
    assert "error: the loss is not finite at step 3 (in acs" in output
    assert load_checkpoint("run")["global_step"] == 2
    assert all(value.isfinite().all() for value in load_checkpoint("run")["state_dict"].values())

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={rank}", ROOT / "main_pretrain.py", *job, "devices=1"]
        )
        for rank in (0, 1)
    ]
    try:
        assert [node.wait(timeout=600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert [row["step"] for row in read_metrics("run")] == ["2", "4"]  # A step takes 2 x 8 images.
    results = read_results("run")
    assert results["untrained"] == read_results(trained)["untrained"]
    assert results["trained"]["rankme"] != results["untrained"]["rankme"]


def test_spawning_puts_no_images_into_shared_memory():
    splits = resolve_test_run(write_image_folder("images", [""], 20, size=(64, 64))).splits
    # A tensor would be pickled as a short handle to shared memory.
    assert len(ForkingPickler.dumps(splits)) > 20 * 64 * 64 * 3


def test_slurm_batch_script_without_srun_trains_one_process(image_directory, trained, monkeypatch):
    for name, value in SLURM_BATCH_VARIABLES.items():
        monkeypatch.setenv(name, value)
    Path("hpc_ckpt_1.ckpt").write_text("Lightning's Trainer would resume from this file.")
    assert_same_weights(run_pretrain(image_directory, "probe.enabled=false"), trained)


def test_srun_determines_the_processes(monkeypatch):
    for name, value in {**SLURM_BATCH_VARIABLES, "SLURM_STEP_ID": "0", "SLURM_PROCID": "5"}.items():
        monkeypatch.setenv(name, value)
    context = DistributedContext.from_config(load_config("cdssl", ["accelerator=cpu"]))
    assert (context.node_count, context.devices_per_node) == (2, 4)
    assert context.is_externally_launched
    assert not context.is_main_process


def test_several_devices_in_a_notebook_are_refused(monkeypatch):
    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)
    with pytest.raises(UserError, match=r"devices=2 .* notebook"):
        DistributedContext.from_config(load_config("cdssl", ["accelerator=cpu", "devices=2"]))
