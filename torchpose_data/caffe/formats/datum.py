"""Caffe's Datum message, read without copying its pixels."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...core.errors import DataError
from .wire import FIXED32, LENGTH_DELIMITED, VARINT, encode_header, read_fields, read_varint

_CHANNELS, _HEIGHT, _WIDTH, _DATA, _LABEL, _FLOATS, _ENCODED = range(1, 8)
_RAW_HEADER = re.compile(rb"\x08%b\x10%b\x18%b\x22%b" % ((rb"([\x80-\xff]{0,3}[\0-\x7f])",) * 4))
_LABEL_ZERO = b"\x28\x00"


class Datum(NamedTuple):
    channels: int
    height: int
    width: int
    data: memoryview
    data_offset: int  # the offset of `data` in the message
    floats: np.ndarray | None
    label: int
    encoded: bool

    def get_planes(self) -> np.ndarray:
        """Return (channels, height, width) values: a uint8 view, or a float32 copy."""
        channels, height, width = shape = self[:3]
        values = self.data if self.data or self.floats is None else self.floats
        if min(shape) < 1 or len(values) != channels * height * width:
            raise DataError(
                f"the Datum holds {len(values):,} values, but declares the shape "
                f"{channels} x {height} x {width}; rebuild the database"
            )
        return np.ndarray(shape, np.uint8 if self.data else np.float32, values)


def read_datum(message: memoryview) -> Datum:
    if header := _RAW_HEADER.match(message):
        channels, height, width, size = _parse_raw_header(header[0])
        start = header.end()
        if message[start + size :] == _LABEL_ZERO:  # the layout of every pose record
            data = message[start : start + size]
            return Datum(channels, height, width, data, start, None, 0, False)
    try:
        return _parse_datum(message)
    except ValueError as error:
        raise DataError(f"not a Caffe Datum: {error}; rebuild the database") from None


@lru_cache(4096)  # COCO has about 3,000 image sizes
def _parse_raw_header(header: bytes) -> tuple[int, ...]:
    return tuple(read_varint(value, 0)[0] for value in _RAW_HEADER.findall(header)[0])


def encode_datum_envelope(shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """Return the bytes before and after the planes of a uint8 Datum with label 0."""
    return encode_header(shape, _DATA, math.prod(shape)), _LABEL_ZERO


def encode_packed_datum_header(shape: tuple[int, ...]) -> bytes:
    """Return the bytes before packed float_data, which Caffe reads but never writes."""
    return encode_header(shape, _FLOATS, 4 * math.prod(shape))


def _parse_datum(message: memoryview) -> Datum:
    integers = [0] * 8  # by field number
    runs = []
    data = message[:0]
    data_offset = 0
    for number, wire_type, value, end in read_fields(message):
        if wire_type == VARINT and number < len(integers):
            integers[number] = value
        elif wire_type == LENGTH_DELIMITED and number == _DATA:
            data, data_offset = value, end - len(value)
        elif wire_type in (LENGTH_DELIMITED, FIXED32) and number == _FLOATS:
            runs.append(value if wire_type == FIXED32 else np.frombuffer(value, "<f4"))
    _, channels, height, width, _, label, _, _ = [(n + 2**31) % 2**32 - 2**31 for n in integers]
    floats = np.concatenate(runs) if runs else None
    is_encoded = bool(integers[_ENCODED])
    return Datum(channels, height, width, data, data_offset, floats, label, is_encoded)
