"""Offsets of variable-length segments concatenated in one array."""

import numpy as np
from numpy.typing import ArrayLike


def compute_offsets(sizes: ArrayLike) -> np.ndarray:
    """Return the start of each segment, followed by the end of the last one."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
