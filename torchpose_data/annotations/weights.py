"""Weighted sampling of several sources."""

from collections.abc import Sequence

import numpy as np

from ..core.errors import ConfigError

MAX_EPOCH_SIZE = 10**8  # samples


def get_weighted_rows(parts: np.ndarray, source_weights: Sequence[float] | None) -> np.ndarray:
    """The samples of an epoch, in order: each at least once, and each source at its weight.

    Args:
        parts: (S,) the source of each sample.
    """
    if source_weights is None:
        return np.arange(len(parts))
    weights = np.array(source_weights, np.float64)
    counts = count_source_samples(parts, len(weights))
    quotas = np.rint(weights * (counts / weights).max())
    if quotas.sum() > MAX_EPOCH_SIZE:
        raise ConfigError(
            f"source_weights: an epoch would have {quotas.sum():,.0f} samples, above the limit of "
            f"{MAX_EPOCH_SIZE:,}; bring the weights closer, or set epoch_size"
        )
    rows = [
        np.flatnonzero(parts == part)[np.arange(length) * counts[part] // length]
        for part, length in enumerate(quotas.astype(np.int64))
    ]
    return np.sort(np.concatenate(rows))


def count_source_samples(parts: np.ndarray, source_count: int) -> np.ndarray:
    counts = np.bincount(parts, minlength=source_count)
    if not counts.all():
        raise ConfigError(
            f"source_weights: source {counts.argmin() + 1} of {source_count} gives no samples, so "
            "it cannot have a weight; remove that source"
        )
    return counts
