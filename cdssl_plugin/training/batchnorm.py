"""BatchNorm over the batch of all ranks, on devices where torch's SyncBatchNorm fails."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import batch_norm
from torch.overrides import TorchFunctionMode

from cdssl_plugin.loss.distributed import all_gather_with_grad


def _gather_vectors(*vectors: Tensor) -> Tensor:
    """Gather `vectors` of shape (channels,) in one exchange, as (vectors, ranks, channels)."""
    return all_gather_with_grad(torch.stack(vectors)[None]).transpose(0, 1)


class _BatchNormWithGlobalStatistics(torch.autograd.Function):
    """Uses torch's kernels for fixed statistics, and adds the gradient through the statistics."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        ctx.save_for_backward(x, mean, var, weight)
        ctx.eps = eps
        return batch_norm(x, mean, var, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, var, weight = ctx.saved_tensors
        input_grad, weight_grad, bias_grad = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, mean, var, None, None, False, ctx.eps, [True] * 3
        )
        values_per_channel = x.numel() // len(mean)
        mean_grads = _gather_vectors(weight_grad, bias_grad).mean(dim=1) / values_per_channel
        slope, shift = -mean_grads * weight * (var + ctx.eps).rsqrt()
        input_grad.add_(batch_norm(x, mean, var, slope, shift, eps=ctx.eps))
        return input_grad, None, None, weight_grad, bias_grad, None


def _sync_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    ones = input.new_ones(input.shape[1], dtype=torch.promote_types(input.dtype, torch.float32))
    zeros = torch.zeros_like(ones)
    with torch.no_grad():
        local_statistics = torch.batch_norm_update_stats(input, zeros.clone(), ones.clone(), 0)
        means, variances = _gather_vectors(*local_statistics)
        mean = means.mean(dim=0)
        var = variances.mean(dim=0) + means.var(dim=0, correction=0)
        if running_mean is not None and running_var is not None:
            value_count = len(means) * input.numel() // len(mean)
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(var * value_count / (value_count - 1), momentum)
    weight = ones if weight is None else weight
    bias = zeros if bias is None else bias
    return _BatchNormWithGlobalStatistics.apply(input, mean, var, weight, bias, eps)


class SyncBatchNormMode(TorchFunctionMode):
    """Makes ranks with equal batch sizes normalize as one batch, exchanging only statistics."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_sync_batch_norm if func is batch_norm else func)(*args, **kwargs or {})
