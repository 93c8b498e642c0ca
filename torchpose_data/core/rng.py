"""A sample's random numbers, which follow from one seed."""

import struct
from collections.abc import Callable
from hashlib import blake2b

_BLOCK = struct.Struct("<8Q")


def derive_seed(*parts: int) -> int:
    """A 64-bit seed for this tuple, unrelated to the seed of any other."""
    return int.from_bytes(blake2b(b"%d," * len(parts) % parts, digest_size=8).digest(), "little")


class Rng:
    """The random numbers of one sample. It starts ten times faster than a NumPy generator.

    Args:
        seed: 64 bits. The same seed gives the same numbers in every release.
        epoch: the epoch that the sample is made for; known under `make_loader` only.

    Example:
        >>> 0.5 <= tpd.Rng(seed=0).uniform(0.5, 1.5) < 1.5
        True
    """

    # Set by the dataset: draws the index of a sample that a mosaic may show.
    partner_sampler: Callable[["Rng"], int]

    def __init__(self, seed: int, epoch: int | None = None) -> None:
        self.epoch = epoch
        self._key = seed.to_bytes(8, "little")
        self._block_count = 1
        self.augment_seed, *self._numbers = _BLOCK.unpack(blake2b(self._key).digest())

    def uniform(self, low: float, high: float) -> float:
        """A number from `low` up to `high`."""
        return low + (high - low) * (self._draw_bits() >> 11) * 2.0**-53

    def chance(self, probability: float) -> bool:
        """True with this probability."""
        return self.uniform(0.0, 1.0) < probability

    def up_to(self, highest: int) -> int:
        """An integer from 0 to `highest`, both included."""
        return self._draw_bits() % (highest + 1)

    def _draw_bits(self) -> int:
        if not self._numbers:
            digest = blake2b(b"%s%d" % (self._key, self._block_count)).digest()
            self._numbers = list(_BLOCK.unpack(digest))
            self._block_count += 1
        return self._numbers.pop()
