"""Gathering the global batch under DistributedDataParallel."""

from typing import Any

import torch
from torch import Tensor, distributed


def get_world_size() -> int:
    """Return the number of ranks, or 1 if no process group is initialized."""
    is_distributed = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_distributed else 1


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local_batch: Tensor) -> Tensor:
        batches = [torch.empty_like(local_batch) for _ in range(get_world_size())]
        distributed.all_gather(batches, local_batch)
        return torch.cat(batches)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Every rank has the same gradient, so the sum over ranks is a multiplication.
        # DDP later divides by the same factor.
        world_size = get_world_size()
        return grad.chunk(world_size)[distributed.get_rank()] * world_size


def all_gather_with_grad(local_batch: Tensor) -> Tensor:
    """Concatenate the batches of all ranks along dimension 0.

    The gradient is correct only if every rank computes the same loss from the result.

    Args:
        local_batch: This rank's tensor, of the same shape (batch_size, ...) on every rank.
    """
    if get_world_size() == 1:
        return local_batch
    return _AllGather.apply(local_batch.contiguous())
