"""The processes of a run, and their launch through Lightning Fabric."""

import logging
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning_fabric.strategies import DDPStrategy

from cdssl_plugin.config.schema import Config
from cdssl_plugin.errors import DivergenceError, UserError
from cdssl_plugin.utils.device import resolve_device, resolve_device_count, resolve_precision
from cdssl_plugin.utils.logging import enable_console_logging, is_console_logging_enabled


def _is_srun_task() -> bool:
    """Return whether `srun` started several tasks. A batch script alone is not a job step."""
    is_job_step = "SLURM_STEP_ID" in os.environ or "SLURM_STEP_NUM_TASKS" in os.environ
    return is_job_step and SLURMEnvironment.detect() and int(os.environ["SLURM_NTASKS"]) > 1


@dataclass(frozen=True)
class DistributedContext:
    """The devices and processes of a run.

    Attributes:
        device: The first device of this node.
        precision: "32-true", "16-mixed" or "bf16-mixed".
        devices_per_node: The number of training processes on each node.
        node_count: The number of nodes.
        is_externally_launched: Whether torchrun or srun started the processes.
        is_main_process: Whether this process logs, evaluates and writes the results.
    """

    device: torch.device
    precision: str
    devices_per_node: int
    node_count: int
    is_externally_launched: bool
    is_main_process: bool

    @classmethod
    def from_config(cls, config: Config) -> "DistributedContext":
        """Resolve the context from `config` and the launcher's environment variables."""
        device = resolve_device(config.accelerator, config.devices)
        is_externally_launched = True
        if TorchElasticEnvironment.detect():
            devices_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
            node_count = int(os.environ["WORLD_SIZE"]) // devices_per_node
            rank = os.environ["RANK"]
        elif _is_srun_task():
            node_count = int(os.environ["SLURM_NNODES"])
            devices_per_node = int(os.environ["SLURM_NTASKS"]) // node_count
            rank = os.environ["SLURM_PROCID"]
        else:
            is_externally_launched = False
            devices_per_node = resolve_device_count(config.devices, device)
            node_count = config.num_nodes
            rank = os.environ.get("NODE_RANK", "0")
            if node_count > 1 and "NODE_RANK" not in os.environ:
                raise UserError(f"num_nodes={node_count} needs a launcher: use torchrun or srun")
            if devices_per_node > 1 and hasattr(sys, "ps1"):
                raise UserError(
                    f"devices={config.devices} starts several processes, which a notebook or an "
                    "interactive session cannot do. Use devices=1, or run `cdssl pretrain`"
                )
        return cls(
            device=device,
            precision=resolve_precision(config.precision, device),
            devices_per_node=devices_per_node,
            node_count=node_count,
            is_externally_launched=is_externally_launched,
            is_main_process=rank == "0",
        )

    @property
    def world_size(self) -> int:
        return self.devices_per_node * self.node_count

    def require_one_process(self) -> None:
        """Refuse an external launcher, for a command that makes several runs."""
        if self.is_externally_launched:
            raise UserError("start this command as one process; devices=N gives each run N of them")


def _create_fabric(config: Config, context: DistributedContext) -> Fabric:
    strategy: str | DDPStrategy = "auto"
    if context.world_size > 1:
        # A spawned process receives this one job. Restarting the command would repeat a sweep.
        strategy = DDPStrategy(start_method="popen" if context.is_externally_launched else "spawn")
    gpu_indices = config.devices if isinstance(config.devices, list) else None
    return Fabric(
        accelerator=context.device.type,
        devices=(context.device.type == "cuda" and gpu_indices) or context.devices_per_node,
        num_nodes=context.node_count,
        strategy=strategy,
        plugins=None if context.is_externally_launched else [LightningEnvironment()],
    )


@contextmanager
def _silence_fabric() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("lightning_fabric", "pytorch_lightning")]
    previous_levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for logger, level in zip(loggers, previous_levels, strict=True):
            logger.setLevel(level)


@contextmanager
def _supervise_spawned_processes() -> Iterator[None]:
    """Re-raise a spawned process's `UserError`, and terminate the processes on any exit."""
    previous_children = set(multiprocessing.active_children())
    try:
        yield
    except torch.multiprocessing.ProcessRaisedException as error:
        # The parent receives only the formatted traceback.
        for error_class in (DivergenceError, UserError):
            prefix = f"{error_class.__module__}.{error_class.__name__}: "
            _, separator, message = str(error).rpartition(prefix)
            if separator:
                raise error_class(message.strip()) from None
        raise
    finally:
        for process in set(multiprocessing.active_children()) - previous_children:
            process.terminate()


def _run_process(fabric: Fabric, function: Callable[[Fabric], None], log_to_console: bool) -> None:
    if log_to_console:
        enable_console_logging()
    function(fabric)


def launch(function: Callable[[Fabric], None], config: Config, context: DistributedContext) -> None:
    """Call the picklable `function` in each process of `context`."""
    with _silence_fabric(), _supervise_spawned_processes():
        fabric = _create_fabric(config, context)
        fabric.launch(_run_process, function, is_console_logging_enabled())  # type: ignore[arg-type]
    if context.is_externally_launched and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
