"""Protobuf's wire format. Unlike protobuf's own parser, this one never copies an array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

VARINT, FIXED64, LENGTH_DELIMITED, FIXED32 = 0, 1, 2, 5
_UNSUPPORTED_TYPES = {3, 4, 6, 7}  # groups, and unassigned values
_MAX_FIELDS = 1_000  # a run of floats counts once
_TAGGED_FLOATS = {
    FIXED32: np.dtype([("tag", "u1"), ("value", "<f4")]),
    FIXED64: np.dtype([("tag", "u1"), ("value", "<f8")]),
}


def read_fields(message: memoryview) -> list[tuple[int, int, Any, int]]:
    """Return each field's number, wire type, value and end offset, or raise a ValueError.

    A value is an unsigned integer, a view of bytes, or a view of a run of floats with one tag.
    """
    fields: list[tuple[int, int, Any, int]] = []
    value: Any
    offset = 0
    size = len(message)
    for _ in range(_MAX_FIELDS):
        if offset >= size:
            break
        tag = message[offset]
        tag, start = (tag, offset + 1) if tag < 128 else read_varint(message, offset)
        wire_type = tag & 7
        if not 8 <= tag < 2**32 or wire_type in _UNSUPPORTED_TYPES:
            raise ValueError(f"byte {offset} starts no field")
        if wire_type in _TAGGED_FLOATS:
            value = _read_float_run(message[start - 1 :], tag)
            offset = start - 1 + max(len(value), 1) * _TAGGED_FLOATS[wire_type].itemsize
        else:
            value, offset = read_varint(message, start)
            if wire_type == LENGTH_DELIMITED:
                value, offset = message[offset : offset + value], offset + value
        fields.append((tag >> 3, wire_type, value, offset))
    else:
        raise ValueError(f"it has over {_MAX_FIELDS:,} fields")
    if offset > size:
        raise ValueError("it ends inside a field")
    return fields


def _read_float_run(message: memoryview, tag: int) -> np.ndarray:
    """Return the leading floats that have `tag`. `message` starts with that tag's last byte."""
    dtype = _TAGGED_FLOATS[tag & 7]
    items = np.frombuffer(message, dtype, len(message) // dtype.itemsize)
    if tag >= 128 or len(items) < 2:  # only one-byte tags form runs
        return items["value"][:1]
    is_other = items["tag"] != tag
    is_other[0] = False
    return items["value"][: int(is_other.argmax()) or len(items)]


def read_varint(message: memoryview | bytes, offset: int) -> tuple[int, int]:
    """Return the value at `offset`, and the offset after it."""
    value = shift = 0
    try:
        while (byte := message[offset]) >= 128:
            value |= (byte & 127) << shift
            shift += 7
            offset += 1
            if shift == 70:
                raise ValueError(f"the varint before byte {offset} is longer than 10 bytes")
    except IndexError:
        raise ValueError("it ends inside a field") from None
    return (value | byte << shift) % 2**64, offset + 1


def encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_header(integers: Sequence[int], number: int, byte_count: int) -> bytes:
    """Return `integers` as fields 1, 2, ..., then the tag and the length of field `number`."""
    pairs = [(n << 3 | VARINT, value) for n, value in enumerate(integers, 1)]
    pairs.append((number << 3 | LENGTH_DELIMITED, byte_count))
    return b"".join(encode_varint(tag) + encode_varint(value) for tag, value in pairs)
