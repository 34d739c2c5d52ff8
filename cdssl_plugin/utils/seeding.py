"""Seeds and random number generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def fork_rng_with_seed(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator, and restore its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def derive_seed(*entropy: int) -> int:
    """Return a 32-bit seed that is independent for each distinct sequence `entropy`."""
    return int(np.random.SeedSequence([len(entropy), *entropy]).generate_state(1)[0])


def create_generator(*entropy: int) -> torch.Generator:
    """Return a CPU generator seeded with `derive_seed(*entropy)`."""
    return torch.Generator().manual_seed(derive_seed(*entropy))
