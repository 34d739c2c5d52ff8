"""The loss alone: forward and backward in float32, with all eight terms and with the default."""

import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks.common import (
    BenchmarkPaths,
    Row,
    get_peak_megabytes,
    measure_best_times,
    run_python,
)
from cdssl_plugin import CDSSLLoss
from tests import literal

LossFunction = Callable[[Tensor, Tensor], Tensor]

# The target speedup over the literal form for each shape, and for a nearby shape that is not a
# power of two.
_TARGET_SPEEDUPS = {
    (512, 1024): 10,
    (500, 1000): 10,
    (512, 4096): 40,
    (500, 4000): 40,
    (2048, 256): 12,
    (2000, 250): 12,
}
_LITERAL = "the literal form"


def compute_literal_loss(z_a: Tensor, z_b: Tensor) -> Tensor:
    """Return Eq. 25 with the CIFAR-10 weights, by the literal equations."""
    weights = CDSSLLoss("cifar10").weights_for(*z_a.shape)
    return literal.loss(z_a, z_b, weights, order=torch.randperm(z_a.shape[1]))


def _create_gradient_call(loss: LossFunction, shape: tuple[int, int]) -> Callable[[], object]:
    views = [torch.randn(shape, requires_grad=True) for _ in range(2)]
    return lambda: torch.autograd.grad(loss(*views), views)


def _compare_losses(
    shape: tuple[int, int],
    preset: str,
    baseline_name: str,
    baseline: LossFunction,
    target: str = "",
) -> Row:
    calls = [_create_gradient_call(loss, shape) for loss in (CDSSLLoss(preset), baseline)]
    calls[0]()
    seconds, baseline_seconds = measure_best_times(calls, seconds=4)
    return Row(
        f"{'default loss' if preset == 'auto' else 'loss'}, {shape[0]} x {shape[1]}",
        f"{1e3 * seconds:,.1f} ms",
        baseline_name,
        f"{1e3 * baseline_seconds:,.1f} ms",
        f"{baseline_seconds / seconds:.1f}x",
        target,
    )


def benchmark_speed(_: BenchmarkPaths) -> Iterator[Row]:
    # Imported here, so that lightly does not count towards the peak memory of this script.
    from lightly.loss import VICRegLoss

    for shape, speedup in _TARGET_SPEEDUPS.items():
        yield _compare_losses(shape, "cifar10", _LITERAL, compute_literal_loss, f"{speedup}x")
    for shape in ((512, 2048), (500, 2100), (512, 8192)):
        yield _compare_losses(shape, "cifar10", "lightly's VICReg", VICRegLoss(), "1x")
    for width in (256, 512, 1024, 2048):
        yield _compare_losses((256, width), "auto", _LITERAL, literal.auto_loss)


def benchmark_memory(_: BenchmarkPaths) -> Iterator[Row]:
    for batch_size, width in ((512, 16384), (16384, 512)):
        _seconds, output = run_python("-m", __name__, batch_size, width)
        workload = f"extra peak memory, {batch_size} x {width}"
        yield Row(workload, f"{float(output):,.0f} MB", target="1 GB")


if __name__ == "__main__":
    call = _create_gradient_call(CDSSLLoss("cifar10"), (int(sys.argv[1]), int(sys.argv[2])))
    initial_megabytes = get_peak_megabytes()
    call()
    print(get_peak_megabytes() - initial_megabytes)
