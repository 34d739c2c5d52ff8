"""Resolution of devices, precision and backend flags."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cdssl_plugin.errors import UserError

_PRECISION_ALIASES = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def resolve_device(accelerator: str = "auto", devices: object = None) -> torch.device:
    """Return the device for `accelerator`. If `devices` lists GPUs, return the first of them."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return torch.device(f"cuda:{devices[0]}" if isinstance(devices, list) else "cuda")
    if accelerator in ("auto", "gpu", "mps") and torch.backends.mps.is_available():
        return torch.device("mps")
    if accelerator not in ("auto", "cpu"):
        raise UserError(f"accelerator={accelerator}, but torch finds no such device")
    return torch.device("cpu")


def resolve_device_count(devices: int | str | list[int], device: torch.device) -> int:
    """Return the number of training processes on each node."""
    available_count = torch.cuda.device_count() if device.type == "cuda" else 1
    if isinstance(devices, list):
        process_count = len(devices)
        required_count = max(devices) + 1
    else:
        process_count = available_count if devices in ("auto", -1) else int(devices)
        required_count = process_count
    if device.type != "cpu" and required_count > available_count:
        raise UserError(f"devices={devices}, but this machine has {available_count} device(s)")
    return process_count


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulation is much slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)


def resolve_precision(precision: str | int, device: torch.device) -> str:
    """Return Lightning's name for `precision`. "auto" is mixed where the hardware supports it."""
    if precision != "auto":
        return _PRECISION_ALIASES.get(str(precision), str(precision))
    if has_bfloat16(device):
        return "bf16-mixed"
    return "16-mixed" if device.type == "cuda" else "32-true"


def resolve_memory_format(device: torch.device, channels_last: bool = True) -> torch.memory_format:
    """Return the memory format for activations and convolution weights on `device`."""
    # On MPS, BatchNorm has wrong gradients in the channels-last format (pytorch/pytorch#175189).
    if channels_last and device.type != "mps":
        return torch.channels_last
    return torch.contiguous_format


class _OneDNNLinearMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) == 3 and args[0].dtype == torch.float32:
            return func(args[0].to_mkldnn(), *args[1:]).to_dense()
        return func(*args, **(kwargs or {}))


def use_onednn_linear(device: torch.device) -> AbstractContextManager[object]:
    """Run float32 linear layers in oneDNN on AMD processors, where MKL does not use AVX-512."""
    if device.type != "cpu" or torch.is_autocast_enabled("cpu"):
        return nullcontext()
    capabilities = torch.cpu.get_capabilities()
    if capabilities.get("avx512_f") and "AMD" in capabilities["cpu_name"]:
        return _OneDNNLinearMode()
    return nullcontext()


@contextmanager
def set_cudnn_flags(allow_tf32: bool, benchmark: bool | None = None) -> Iterator[None]:
    """Set cuDNN's flags, and restore the caller's on exit.

    Args:
        allow_tf32: Whether float32 convolutions may use TF32.
        benchmark: Whether cuDNN times its algorithms. None keeps the current value.
    """
    cudnn: Any = torch.backends.cudnn
    previous_benchmark = cudnn.benchmark
    previous_precisions = [(ops, ops.fp32_precision) for ops in (cudnn.conv, cudnn.rnn)]
    previous_allow_tf32 = True
    with suppress(RuntimeError):  # The getter raises once the caller has set `fp32_precision`.
        previous_allow_tf32 = cudnn.allow_tf32
    cudnn.allow_tf32 = allow_tf32
    if benchmark is not None:
        cudnn.benchmark = benchmark
    try:
        yield
    finally:
        cudnn.benchmark = previous_benchmark
        cudnn.allow_tf32 = previous_allow_tf32
        for ops, precision in previous_precisions:
            ops.fp32_precision = precision
