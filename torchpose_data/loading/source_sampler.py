"""`epoch_size=`: an epoch holds a quota of each source, and the next epoch continues from there."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from ..core.errors import ConfigError
from ..core.rng import derive_seed


class SourceSampler:
    """Maps a position in an epoch to the index of a sample.

    Each source has a fixed range of positions, and cycles through one permutation of its samples.

    Attributes:
        rows: for each index, its row in `sources`. The first `size` are epoch 0's samples, and the
            samples that epoch 0 omits follow them.
    """

    def __init__(self, sources: np.ndarray, weights: Sequence[float], size: int) -> None:
        self.size = size
        self._quotas: list[int] = _compute_quotas(np.array(weights, np.float64), size).tolist()
        self._starts: list[int] = np.cumsum([0, *self._quotas[:-1]]).tolist()
        self._cycles: list[np.ndarray] = []  # each source's indices
        included: list[np.ndarray] = []
        omitted: list[np.ndarray] = []
        for source, (start, quota) in enumerate(zip(self._starts, self._quotas, strict=True)):
            # NumPy guarantees that RandomState's stream never changes.
            rows = np.random.RandomState(source).permutation(np.flatnonzero(sources == source))
            omitted_indices = size + sum(map(len, omitted)) + np.arange(len(rows[quota:]))
            self._cycles.append(np.r_[start + np.arange(len(rows[:quota])), omitted_indices])
            included.append(np.resize(rows, quota))
            omitted.append(rows[quota:])
        self.rows = np.concatenate(included + omitted)

    def get_index(self, position: int, epoch: int | None, seed: int) -> int:
        """Without an `epoch`, a source that exceeds its quota is sampled by `seed`."""
        if position >= self.size:
            raise IndexError(f"index must be < epoch_size={self.size}; got {position}")
        source = bisect_right(self._starts, position) - 1
        cycle = self._cycles[source]
        quota = self._quotas[source]
        offset = position - self._starts[source]
        if epoch is not None:
            offset += epoch * quota
        elif quota < len(cycle):
            offset = derive_seed(seed)
        return cycle.item(offset % len(cycle))


def _compute_quotas(weights: np.ndarray, size: int) -> np.ndarray:
    """The largest-remainder apportionment of `size`, with at least 1 for each weight."""
    if size < len(weights):
        raise ConfigError(f"epoch_size must be >= the {len(weights)} sources; got {size}")
    exact = weights / weights.sum() * size
    quotas = np.maximum(exact.astype(np.int64), 1)
    while quotas.sum() < size:
        quotas[np.argmax(exact - quotas)] += 1
    while quotas.sum() > size:
        quotas[np.argmin(np.where(quotas > 1, exact - quotas, np.inf))] -= 1
    return quotas
