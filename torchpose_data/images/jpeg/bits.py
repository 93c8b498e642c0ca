"""Reading and writing a JPEG's stream of bits, most significant first.

In the file a zero is stuffed after each 0xFF of data; any other byte there makes a marker. A
`stream` is unstuffed and has no markers. Kernels access 8 bytes at a time, so each stream buffer
ends in PADDING unused bytes.
"""

from typing import Any

import numba
import numpy as np

from ...core.jit import kernel

PADDING = 4096  # more than the longest MCU: 10 blocks of 64 values of 31 bits
_LOW_BITS = np.uint64(0x0101010101010101)
_HIGH_BITS = np.uint64(0x8080808080808080)

to_int64: Any = np.int64  # numba keeps `int` of an unsigned value unsigned
# For helpers of kernels. A call would spend more on reference counting than on the work.
inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, error_model="numpy")


@inlined
def peek_bits(stream: np.ndarray, bit: int) -> np.uint64:
    """At least 57 bits from `bit` on, left-aligned in a word."""
    return _load_word(stream, bit >> 3) << np.uint64(bit & 7)


@inlined
def get_top_bits(word: np.uint64, count: int) -> int:
    """The first `count` bits of `word`, from 0 to 63 of them."""
    return to_int64(word >> np.uint64(1) >> np.uint64(63 - count))


@inlined
def write_bits(stream: np.ndarray, bit: int, value: int, count: int) -> int:
    """Write `value` in 1 to 56 bits, overwriting from `bit`. Returns the end bit."""
    used = bit & 7
    prefix = to_int64(stream[np.uint64(bit >> 3)]) >> (8 - used)
    word = np.uint64(prefix << count | value) << np.uint64(64 - used - count)
    _store_word(stream, bit >> 3, word)
    return bit + count


@inlined
def copy_bits(source: np.ndarray, start: int, end: int, stream: np.ndarray, bit: int) -> int:
    """Write bits `start` to `end` of `source` at `bit`. Returns the end bit."""
    head_bits = 8 - (bit & 7)
    head = get_top_bits(peek_bits(source, start), head_bits)
    offset = write_bits(stream, bit, head, head_bits) >> 3
    for position in range(start + head_bits, end, 56):
        _store_word(stream, offset, peek_bits(source, position))
        offset += 7
    return bit + end - start


@kernel
def unstuff_bytes(
    data: np.ndarray, offset: int, end: int, stream: np.ndarray, size: int
) -> tuple[int, int]:
    """Append `data[offset:end]` to `stream[:size]` up to a marker; return both new ends."""
    while offset < end:
        if offset + 8 <= end and not _has_ff(_load_word(data, offset)):
            _store_word(stream, size, _load_word(data, offset))
            offset, size = offset + 8, size + 8
            continue
        while offset < end and data[offset] != 0xFF:
            stream[size] = data[offset]
            offset, size = offset + 1, size + 1
        if offset + 1 >= end or data[offset + 1]:
            break
        stream[size] = 0xFF
        offset, size = offset + 2, size + 1
    return offset, size


@kernel
def stuff_bytes(stream: np.ndarray, size: int, data: np.ndarray, offset: int) -> int:
    """Write `stream[:size]` at `data[offset]`, stuffed. Returns the end offset."""
    for start in range(0, size, 8):
        if start + 8 <= size and not _has_ff(_load_word(stream, start)):
            _store_word(data, offset, _load_word(stream, start))
            offset += 8
            continue
        for i in range(start, min(start + 8, size)):
            data[offset], data[offset + 1] = stream[i], 0
            offset += 1 + (stream[i] == 0xFF)
    return offset


@inlined
def read_marker(data: np.ndarray, offset: int, end: int) -> tuple[int, int]:
    """The code and the end offset of the marker at `offset`. The code is -1 at `end`."""
    while offset < end and data[offset] == 0xFF:
        offset += 1
    return (to_int64(data[offset]), offset + 1) if offset < end else (-1, end)


@inlined
def _has_ff(word: np.uint64) -> bool:
    return (~word - _LOW_BITS) & word & _HIGH_BITS != 0


@inlined
def _load_word(data: np.ndarray, offset: int) -> np.uint64:
    word = np.uint64(0)
    for i in range(8):  # LLVM makes this one load
        word |= np.uint64(data[np.uint64(offset + i)]) << np.uint64(56 - 8 * i)
    return word


@inlined
def _store_word(data: np.ndarray, offset: int, word: np.uint64) -> None:
    for i in range(8):
        data[np.uint64(offset + i)] = word >> np.uint64(56 - 8 * i)
