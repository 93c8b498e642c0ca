"""The single pass that validates a JPEG's blocks and records their bit offsets.

Blocks come in MCUs (minimum coded units): those of all components for one small rectangle. A
restart marker after every so many MCUs starts a new byte and sets the DC values to 0.
"""

import numpy as np

from ...core.jit import kernel
from .bits import PADDING, get_top_bits, inlined, peek_bits, read_marker, unstuff_bytes
from .huffman import INVALID, MAX_LOOKUP_BITS, Record, build_decoders, read_dc, skip_ac

# The state before an MCU, and before any restart marker there: a bit of the file, and DC values.
SEEK_POINT = np.dtype([("bit", np.uint32), ("dc", np.int16, 3)])
MAX_DC_SIZE = 12  # bits in the difference of any two DC values
SEEKABLE, UNSEEKABLE, DAMAGED = range(3)  # UNSEEKABLE is valid, but cannot be spliced
_MAX_DC = 2047
_RESTART_MARKER, _END_MARKER = 0xD0, 0xD9
_MAX_SHORT_PADDING = 4  # bytes


@kernel
def find_seek_points(data: np.ndarray, offset: int, coding: Record, points: np.ndarray) -> int:
    """Fill `points` from the scan that starts at `data[offset]`, and return its status.

    There is a point every `coding.step` MCUs along each row, and one at the end.
    """
    decoders = build_decoders(data, coding.tables, MAX_LOOKUP_BITS)
    stream = np.empty(len(data) + PADDING, np.uint8)
    dc = np.zeros(3, np.int64)
    mcu_count = coding.rows * coding.columns
    interval = coding.restart_interval or mcu_count
    status = SEEKABLE
    point = column = 0
    next_column = min(coding.step, coding.columns)
    _write_point(points[0], 8 * offset, dc)
    for first in range(0, mcu_count, interval):
        marker_start, size = unstuff_bytes(data, offset, len(data), stream, 0)
        bit = counted = dc[0] = dc[1] = dc[2] = 0
        for _ in range(min(interval, mcu_count - first)):
            bit = _skip_mcu(stream, bit, coding, decoders, dc)
            if bit > 8 * size or max(abs(dc[0]), abs(dc[1]), abs(dc[2])) > _MAX_DC:
                return DAMAGED
            column += 1
            if column == next_column:
                offset, counted = offset + _count_ff(stream, counted, bit >> 3), bit >> 3
                point, column = point + 1, column % coding.columns
                next_column = min(column + coding.step, coding.columns)
                _write_point(points[point], 8 * offset + bit, dc)
        marker, offset = read_marker(data, marker_start, len(data))
        trailing = stream[(bit + 7) >> 3 : size]
        if first + interval >= mcu_count:
            if not _is_padding(trailing) and _has_extra_blocks(stream, bit, size, coding, decoders):
                return DAMAGED
            return status if marker in (_END_MARKER, -1) else UNSEEKABLE
        if marker != _RESTART_MARKER + first // interval % 8 or not _is_padding(trailing):
            return DAMAGED
        if len(trailing):
            status = UNSEEKABLE
    return status


@inlined
def _skip_mcu(
    stream: np.ndarray, bit: int, coding: Record, decoders: np.ndarray, dc: np.ndarray
) -> int:
    for block in range(coding.blocks):
        difference, bit = read_dc(stream, bit, decoders[coding.dc_table[block]])
        if bit == INVALID:
            break
        dc[coding.component[block]] += difference
        bit = skip_ac(stream, bit, decoders[coding.ac_table[block]])
        if bit == INVALID:
            break
    return bit


@inlined
def _is_padding(trailing: np.ndarray) -> bool:
    """Some cameras write a few bytes, or many equal bytes, before a marker."""
    changes = 0
    for offset in range(1, len(trailing)):
        changes += trailing[offset] != trailing[0]
    return len(trailing) <= _MAX_SHORT_PADDING or not changes


@kernel
def _has_extra_blocks(
    stream: np.ndarray, bit: int, size: int, coding: Record, decoders: np.ndarray
) -> bool:
    """Whether the stream continues past `bit`, the end of the last MCU, to byte `size`."""
    if not _is_padded_to_byte(stream, bit):
        return True
    dc = np.zeros(3, np.int64)
    while bit <= 8 * (size - 1):
        bit = _skip_mcu(stream, bit, coding, decoders, dc)
    return bit <= 8 * size and _is_padded_to_byte(stream, bit)


@inlined
def _is_padded_to_byte(stream: np.ndarray, bit: int) -> bool:
    """Whether ones pad the rest of the byte, as they do after an encoder's last block."""
    return get_top_bits(~peek_bits(stream, bit), -bit & 7) == 0


@inlined
def _count_ff(stream: np.ndarray, start: int, end: int) -> int:
    count = 0
    for offset in range(start, end):
        count += stream[np.uint64(offset)] == 0xFF
    return count


@inlined
def _write_point(point: Record, bit: int, dc: np.ndarray) -> None:
    point.bit = bit
    for component in range(3):
        point.dc[component] = dc[component]
