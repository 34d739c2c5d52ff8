"""Detection of steps whose loss or gradients are not finite."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cdssl_plugin.errors import DivergenceError
from cdssl_plugin.loss.presets import TERMS

MAX_CONSECUTIVE_FAILURES = 20


def _flatten_tensors(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


class NonFiniteGuard:
    """Tracks non-finite steps, and restores the buffers that their forward pass changed.

    The caller skips the update of a failed step. All state is updated in place on the device, so
    only `raise_if_diverged` synchronizes. All ranks hold the same loss and gradients, so they
    skip and stop together.

    Args:
        module: The trained module, already on its device.

    Attributes:
        consecutive_failures: The number of steps that have failed since the last finite one.
    """

    def __init__(self, module: nn.Module) -> None:
        device = next(module.parameters()).device
        self.consecutive_failures = torch.zeros((), dtype=torch.long, device=device)
        self._module = module
        self._saved_buffers = torch.empty(0)
        self._term_names: list[str] = []
        self._first_failed_terms = torch.zeros(len(TERMS), device=device)

    def _get_buffers(self) -> list[Tensor]:
        return [buffer for buffer in self._module.buffers() if buffer.is_floating_point()]

    @torch.no_grad()
    def save_buffers(self) -> None:
        """Copy the floating-point buffers, such as BatchNorm's statistics, before a step."""
        if buffers := self._get_buffers():
            self._saved_buffers = _flatten_tensors(buffers)

    @torch.no_grad()
    def update(self, loss: Tensor, grad_norm: Tensor, metrics: Mapping[str, Tensor]) -> Tensor:
        """Record a step after its backward pass.

        Args:
            loss: The scalar loss.
            grad_norm: The norm of all gradients.
            metrics: The step's scalars. Those that are terms of the loss are named in the error.

        Returns:
            A boolean scalar that is true if the update may be applied.
        """
        is_finite = (loss + grad_norm).isfinite()
        self._term_names = [name for name in TERMS if name in metrics]
        if self._term_names:
            terms = torch.stack([metrics[name] for name in self._term_names])
            stored_terms = self._first_failed_terms[: len(terms)]
            stored_terms.copy_(torch.where(self.consecutive_failures == 0, terms, stored_terms))
        self.consecutive_failures.add_(1).mul_(~is_finite)
        self._restore_buffers(is_finite)
        return is_finite

    def _restore_buffers(self, is_finite: Tensor) -> None:
        buffers = self._get_buffers()
        sizes = [buffer.numel() for buffer in buffers]
        if not buffers or sum(sizes) != len(self._saved_buffers):  # A buffer was created lazily.
            return
        values = torch.where(is_finite, _flatten_tensors(buffers), self._saved_buffers).split(sizes)
        values = [value.view_as(buffer) for value, buffer in zip(values, buffers, strict=True)]
        torch._foreach_copy_(buffers, values)

    def raise_if_diverged(self, step: int, *, is_last_step: bool = False) -> None:
        """Raise `DivergenceError` if the steps up to the one-based `step` have failed repeatedly.

        At the end of a run no later step can recover, so two failures are enough.
        """
        failure_count = int(self.consecutive_failures)
        if failure_count < (min(2, step) if is_last_step else MAX_CONSECUTIVE_FAILURES):
            return
        is_finite = self._first_failed_terms.isfinite().tolist()
        names = [name for index, name in enumerate(self._term_names) if not is_finite[index]]
        raise DivergenceError(
            f"the loss is not finite at step {step - failure_count + 1} "
            f"(in {', '.join(names) or 'the total or its gradient'}), and {failure_count} "
            "consecutive step(s) failed. No update was made in them, and the last checkpoint is "
            "intact. Try a lower optimizer.lr, or precision=32."
        )
