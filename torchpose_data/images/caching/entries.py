"""What both stores hold: an (h, w, C) uint8 array and six integers of metadata, under a key."""

import struct
from typing import Any, NamedTuple

import numpy as np

Metadata = tuple[int, ...]
NO_METADATA = (0,) * 6
HEADER = struct.Struct("<I3I6I")  # the key's length, the shape, the metadata; the key follows
ALL_ROWS = slice(None)
NO_ROWS = slice(0)


class Entry(NamedTuple):
    pixels: np.ndarray  # read-only; at least the requested rows
    top: int  # the index of the first row
    metadata: Metadata


def pack_header(key: bytes, pixels: np.ndarray, metadata: Metadata) -> bytes:
    return HEADER.pack(len(key), *pixels.shape, *metadata) + key


def unpack_header(buffer: Any, offset: int) -> tuple[bytes, tuple[int, ...], Metadata]:
    """The key, the shape and the metadata."""
    fields = HEADER.unpack_from(buffer, offset)
    return buffer[offset + HEADER.size : offset + HEADER.size + fields[0]], fields[1:4], fields[4:]
