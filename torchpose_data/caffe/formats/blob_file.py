"""A .binaryproto file: one BlobProto."""

import math
import mmap
from pathlib import Path

import numpy as np

from ...core.errors import DataError
from ...core.limits import MAX_BLOB_BYTES
from ...storage.local import open_regular
from .wire import LENGTH_DELIMITED, VARINT, encode_header, encode_varint, read_fields, read_varint

_LEGACY_AXES = range(1, 5)  # the field numbers of num, channels, height and width
_DATA, _SHAPE, _DOUBLE_DATA = 5, 7, 8
_DIM = 1  # of a BlobShape
_DTYPES = {_DATA: "<f4", _DOUBLE_DATA: "<f8"}
_MAX_AXES = 64  # NumPy's


def read_blob(path: str | Path, *, use_mmap: bool = False) -> np.ndarray:
    """Return the float32 array; with `use_mmap`, as a read-only view of the file."""
    try:
        with open_regular(path) as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with np.errstate(over="ignore", invalid="ignore"):
            return _parse_blob(memoryview(mapping)).astype(np.float32, copy=not use_mmap)
    except OSError as error:
        raise DataError(f"{path}: cannot read this blob: {error.strerror}") from None
    except ValueError as error:
        problem = f"not a valid Caffe BlobProto ({error!s:.200})"
        raise DataError(f"{path}: {problem}; it may be truncated") from None


def write_blob(
    path: str | Path, array: np.ndarray, *, legacy_shape: bool = False, channels: int | None = None
) -> None:
    """Write `array` as float32.

    Args:
        legacy_shape: whether to use the fields num, channels, height and width.
        channels: the size of axis 1, to which the array is padded with zeros.
    """
    shape = array.shape if channels is None else (len(array), channels, *array.shape[2:])
    size = 4 * math.prod(shape)
    if size > MAX_BLOB_BYTES - 1024:
        raise DataError(
            f"{path}: a blob of shape {shape} is over protobuf's limit of 2 GiB; "
            "write smaller batches"
        )
    header = encode_header(shape if legacy_shape else (), _DATA, size)
    dims = _encode_bytes(_DIM, b"".join(map(encode_varint, shape)))
    trailer = b"" if legacy_shape else _encode_bytes(_SHAPE, dims)
    parts = [array] if shape == array.shape else list(array)
    with open(path, "wb") as file:
        start = file.write(header)
        for number, part in enumerate(parts, 1):
            file.write(np.ascontiguousarray(part, "<f4").data)
            file.seek(start + size * number // len(parts))  # skipped bytes read as zeros
        file.write(trailer)
        file.truncate()


def _encode_bytes(number: int, value: bytes) -> bytes:
    return encode_header((), number, len(value)) + value


def _parse_blob(message: memoryview) -> np.ndarray:
    if len(message) > MAX_BLOB_BYTES:
        raise ValueError("larger than protobuf's limit of 2 GiB")
    legacy_sizes = {}
    shapes = []
    runs: dict[int, list[np.ndarray]] = {number: [] for number in _DTYPES}
    for number, wire_type, value, _ in read_fields(message):
        is_packed = wire_type == LENGTH_DELIMITED
        if number in _LEGACY_AXES and wire_type == VARINT:
            legacy_sizes[number] = value
        elif number == _SHAPE and is_packed:
            shapes.append(value)
        elif number in runs and wire_type != VARINT:
            runs[number].append(np.frombuffer(value, _DTYPES[number]) if is_packed else value)
    if not (parts := runs[_DOUBLE_DATA] or runs[_DATA]) or not (legacy_sizes or shapes):
        raise ValueError("it has no values or no shape")
    values = parts[0] if len(parts) == 1 else np.concatenate(parts)
    if legacy_sizes:
        return values.reshape([legacy_sizes.get(number, 0) for number in _LEGACY_AXES])
    return values.reshape(_parse_shape(memoryview(b"".join(shapes))))


def _parse_shape(message: memoryview) -> list[int]:
    sizes = []
    for number, wire_type, value, _ in read_fields(message):
        if number == _DIM and wire_type == VARINT:
            sizes.append(value)
        elif number == _DIM and wire_type == LENGTH_DELIMITED:
            offset = 0
            while offset < len(value) and len(sizes) <= _MAX_AXES:
                size, offset = read_varint(value, offset)
                sizes.append(size)
    return sizes
