"""Run-length coding, which makes a mask small enough to cache beside the seek indexes."""

import numpy as np

from .entries import Entry, Metadata

_MAX_RUNS_PER_PIXEL = 1 / 64


def encode_runs(mask: np.ndarray) -> tuple[np.ndarray, Metadata] | None:
    """A cache entry's bytes and metadata for an (h, w, 1) mask; None if it has too many runs."""
    is_column_major = mask.flags.f_contiguous
    values = mask.ravel("F" if is_column_major else "C")
    starts = np.append(0, np.flatnonzero(values[1:] != values[:-1]) + 1)
    if len(starts) > 1 + _MAX_RUNS_PER_PIXEL * len(values):
        return None
    lengths = np.diff(starts, append=len(values)).astype(np.uint32)
    encoded = np.concatenate([lengths.view(np.uint8), values[starts]])
    return encoded.reshape(1, -1, 1), (*mask.shape, is_column_major, len(starts), 0)


def decode_runs(entry: Entry) -> np.ndarray:
    *shape, is_column_major, run_count, _ = entry.metadata
    lengths = np.frombuffer(entry.pixels, np.uint32, run_count)
    values = entry.pixels[0, 4 * run_count :, 0]
    return values.repeat(lengths).reshape(shape, order="F" if is_column_major else "C")
