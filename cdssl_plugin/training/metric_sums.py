"""Running sums of the scalars that each step logs."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor


class MetricSums:
    """Accumulates scalars in place on their device, since a graph replay overwrites its outputs."""

    def __init__(self) -> None:
        # For each set of names that a method has returned: their sums, followed by their count.
        self._sums: dict[tuple[str, ...], Tensor] = {}

    def add(self, metrics: Mapping[str, Tensor], is_included: Tensor) -> None:
        """Add the scalar `metrics` if the boolean scalar `is_included` is true."""
        values = torch.stack([value.detach().float() for value in (*metrics.values(), is_included)])
        names = tuple(metrics)
        if names not in self._sums:
            self._sums[names] = torch.zeros_like(values)
        self._sums[names].add_(torch.where(is_included, values, 0))

    def pop_means(self) -> tuple[dict[str, float], int]:
        """Return each metric's mean and the number of included batches, and reset the sums."""
        totals: dict[str, float] = {}
        counts = Counter[str]()
        for names, sums in self._sums.items():
            *values, count = sums.tolist()
            sums.zero_()
            for name, value in zip(names, values, strict=True):
                totals[name] = totals.get(name, 0.0) + value
                counts[name] += int(count)
        means = {name: total / counts[name] for name, total in totals.items() if counts[name]}
        return means, max(counts.values(), default=0)
