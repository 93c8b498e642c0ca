"""Seeding the global generators of torch, NumPy and `random` around custom code."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ..core.rng import derive_seed


def seed_global_generators(seed: int) -> None:
    # All three are Mersenne Twisters: given one seed, they would generate the same numbers.
    torch.default_generator.manual_seed(derive_seed(seed, 0))
    np.random.seed(divmod(derive_seed(seed, 1), 2**32))
    random.seed(derive_seed(seed, 2))


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
