"""Copying the blocks under a crop into a small JPEG.

Cells that a rotated crop does not touch get empty blocks, which are cheap to decode.
"""

import numpy as np

from ...core.jit import kernel
from .bits import PADDING, copy_bits, inlined, read_marker, stuff_bytes, unstuff_bytes, write_bits
from .huffman import END_OF_BLOCK, INVALID, Record, build_decoders, encode_dc, read_dc, skip_ac

Box = tuple[int, int, int, int]  # left, top, right, bottom

_LOOKUP_BITS = 8  # few codes are read here, so small lookup tables are faster overall
_MAX_NEW_BYTES = 6  # that a block gains by a new DC code and an end-of-block code
_TRAILER_BYTES = 5120  # libjpeg-turbo takes its slow path within 512 bytes a block of the end


@kernel
def splice_cells(
    coding: Record,
    header: np.ndarray,
    points: np.ndarray,
    spans: np.ndarray,
    box: Box,
    size: tuple[int, int],
    data: np.ndarray,
    data_offset: int,
) -> np.ndarray:
    """A JPEG of `size` with the cells in `spans`; empty if `data` does not match `points`.

    `data` is the file from `data_offset` on.
    """
    left, top, right, _ = box
    decoders = build_decoders(header, coding.tables, _LOOKUP_BITS)
    block_count = len(spans) * (right - left) * coding.step * coding.blocks
    stream = np.empty(len(data) + PADDING, np.uint8)
    out = np.empty(len(data) + block_count * _MAX_NEW_BYTES + 2 * PADDING, np.uint8)
    dc = np.zeros((2, 3), np.int64)  # the DC predictors of the file and of the copy
    origin = 8 * data_offset
    bit = 0
    for i in range(len(spans)):
        row = top + i
        cell, end = spans[i, 0], spans[i, 1]
        bit = _write_empty_cells(out, bit, left, cell, coding, decoders)
        while cell < end:
            first, stop, recoded = _find_next_run(coding, row, cell, end)
            run = points[row * coding.cells + cell], points[row * coding.cells + stop]
            start, end_bit = _read_run(data, run[0].bit - origin, run[1].bit - origin, stream)
            for component in range(3):
                dc[0, component] = run[0].dc[component]
            for mcu in range(first, first + recoded):
                if coding.restart_interval and mcu % coding.restart_interval == 0:
                    start, dc[0, 0], dc[0, 1], dc[0, 2] = (start + 7) & -8, 0, 0, 0
                start, bit = _recode_mcu(stream, start, out, bit, coding, decoders, dc)
                if start > end_bit:
                    return out[:0]
            bit = copy_bits(stream, start, end_bit, out, bit)
            cell = stop
            for component in range(3):
                dc[1, component] = run[1].dc[component]
        bit = _write_empty_cells(out, bit, end, right, coding, decoders)
    write_bits(out, bit, 0xFF, 8)
    return _build_file(header, coding.size_at, size, out, (bit + 7) >> 3)


@inlined
def _get_column(coding: Record, cell: int) -> int:
    return min(cell * coding.step, coding.columns)


@inlined
def _find_next_run(coding: Record, row: int, cell: int, end: int) -> tuple[int, int, int]:
    """The first MCU of the cells to copy next, their end, and how many MCUs need new DC codes.

    That is one MCU, except in a cell with a restart marker inside.
    """
    column, interval = _get_column(coding, cell), coding.restart_interval
    first = row * coding.columns + column
    restart = column + interval - first % interval if interval else coding.columns
    if restart >= _get_column(coding, end):
        return first, end, 1
    if restart // coding.step > cell:
        return first, restart // coding.step, 1
    return first, cell + 1, _get_column(coding, cell + 1) - column


@kernel
def _read_run(data: np.ndarray, start: int, end: int, stream: np.ndarray) -> tuple[int, int]:
    """Unstuff bits `start` to `end` of `data` into `stream`. Returns their bit range there."""
    offset, size, last = start >> 3, 0, end >> 3
    if start < 0 or end > 8 * len(data):
        return 0, -1
    while offset < last:
        offset, size = unstuff_bytes(data, offset, last, stream, size)
        _, offset = read_marker(data, offset, last)
    if end & 7:
        stream[size] = data[last]
    return start & 7, 8 * size + (end & 7)


@inlined
def _recode_mcu(
    stream: np.ndarray,
    start: int,
    out: np.ndarray,
    bit: int,
    coding: Record,
    decoders: np.ndarray,
    dc: np.ndarray,
) -> tuple[int, int]:
    """Copy an MCU, recoding its DC values against the copy's predictors. Returns both end bits."""
    for block in range(coding.blocks):
        component, decoder = coding.component[block], decoders[coding.dc_table[block]]
        difference, ac_start = read_dc(stream, start, decoder)
        if ac_start == INVALID:
            return INVALID, bit
        start = skip_ac(stream, ac_start, decoders[coding.ac_table[block]])
        if start == INVALID:
            break
        dc[0, component] += difference
        code, length = encode_dc(dc[0, component] - dc[1, component], decoder)
        dc[1, component] = dc[0, component]
        bit = copy_bits(stream, ac_start, start, out, write_bits(out, bit, code, length))
    return start, bit


@inlined
def _write_empty_cells(
    out: np.ndarray, bit: int, cell: int, end: int, coding: Record, decoders: np.ndarray
) -> int:
    for _ in range(_get_column(coding, end) - _get_column(coding, cell)):
        for block in range(coding.blocks):
            code, length = encode_dc(0, decoders[coding.dc_table[block]])
            eob = decoders[coding.ac_table[block]].codes[END_OF_BLOCK]
            bit = write_bits(out, bit, code << (eob & 255) | eob >> 8, length + (eob & 255))
    return bit


@kernel
def _build_file(
    header: np.ndarray, size_offset: int, size: tuple[int, int], stream: np.ndarray, count: int
) -> np.ndarray:
    file = np.empty(len(header) + 2 * count + _TRAILER_BYTES, np.uint8)
    for offset in range(len(header)):
        file[offset] = header[offset]
    for axis in range(2):
        file[size_offset + 2 * axis] = size[axis] >> 8
        file[size_offset + 2 * axis + 1] = size[axis] & 255
    end = stuff_bytes(stream, count, file, len(header))
    file[end], file[end + 1] = 0xFF, 0xD9
    return file[: end + _TRAILER_BYTES]
