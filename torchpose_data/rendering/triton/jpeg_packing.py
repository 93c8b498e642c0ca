"""Copies the cells of a JPEG, with the tables that decode them, into a packed buffer."""

import numpy as np

from ...core.jit import kernel
from ...images.jpeg.bits import to_int64
from ...images.jpeg.header import ADOBE, QUANTISATION
from ...images.jpeg.huffman import Record
from ...images.jpeg.splice import Box
from .records import HUFFMAN_HEADER_LENGTH, HUFFMAN_SHIFT, RUN_SHIFT, SIZE_SHIFT

_SHORT_CODE_BITS = 16 - HUFFMAN_SHIFT
_MAX_TABLE_LENGTH = HUFFMAN_HEADER_LENGTH + 2**_SHORT_CODE_BITS + 2 ** (HUFFMAN_SHIFT + 7) + 4
MAX_TABLE_BYTES = 6 * 2 * _MAX_TABLE_LENGTH  # of all Huffman tables of one image
_MIN_SUBSAMPLED_WIDTH = 5  # libjpeg-turbo replicates narrower chroma instead of interpolating it
_INVALID_CODE = 16 | 64 << RUN_SHIFT
_ZIGZAG = np.array(
    sorted(range(64), key=lambda i: (i // 8 + i % 8, i // 8 if (i // 8 + i % 8) % 2 else i % 8))
)


@kernel
def pack_jpeg(
    coding: Record,
    header: np.ndarray,
    points: np.ndarray,
    spans: np.ndarray,
    cell_box: Box,
    data: np.ndarray,
    data_start: int,
    buffer: np.ndarray,
    boxes: np.ndarray,
    cells: np.ndarray,
    ends: tuple[int, int, int, int],
) -> tuple[int, int, int, int]:
    """Append the cells that `select_cells` chose.

    Args:
        data: the file from offset `data_start` on, up to the end of the last cell.
        buffer: has room for len(data) + len(spans) + MAX_TABLE_BYTES more bytes.
        boxes, cells: have room for one more JPEG_BOX, and a CELL for each cell and row.
        ends: the used lengths of `buffer`, `boxes` and `cells`, and of the decoder's output in
            pixels.

    Returns:
        The stride of the decoded pixels, or 0 if the device cannot decode this kind of JPEG; and
        the new lengths of `buffer`, `cells` and the decoder's output.
    """
    offset, box_index, cell_count, pixel_count = ends
    box = boxes[box_index]
    if not _is_supported(coding, header) or not _read_quantization(coding, header, box):
        return 0, offset, cell_count, pixel_count
    _write_geometry(coding, cell_box, box)
    box.output = pixel_count
    box.stream = offset = _write_huffman_tables(coding, header, box, buffer, (offset + 7) & -8)
    left, top, _, _ = cell_box
    for row in range(len(spans)):
        first, end = spans[row, 0], spans[row, 1]
        if first == end:
            continue
        row_points = points[(top + row) * coding.cells :]
        start, stop = to_int64(row_points[first].bit) >> 3, (to_int64(row_points[end].bit) + 7) >> 3
        _copy_bytes(data[start - data_start : stop - data_start], buffer[offset:])
        for column in range(first, end + 1):
            point, cell = row_points[column], cells[cell_count]
            cell.bit = point.bit + 8 * (offset - box.stream - start)
            cell.box = box_index
            cell.column = column - left if column < end else -1
            cell.row = row
            for component in range(3):
                cell.dc[component] = point.dc[component]
            cell_count += 1
        offset += stop - start
    return to_int64(box.stride), offset, cell_count, pixel_count + box.area


@kernel
def _copy_bytes(source: np.ndarray, target: np.ndarray) -> None:
    for index in range(len(source)):  # LLVM vectorizes this, but not a slice assignment
        target[index] = source[index]


@kernel
def _is_supported(coding: Record, header: np.ndarray) -> bool:
    """Whether the image is gray, or YCbCr with 4:4:4, 4:2:2, 4:4:0 or 4:2:0 sampling."""
    if coding.blocks == 1:
        return True
    components = header[coding.size_at + 5 :]  # of each: identifier, sampling, quantization table
    if components[0] == ord("R") or components[4] != 0x11 or components[7] != 0x11:
        return False
    if coding.mcu_width == 16 and coding.width < _MIN_SUBSAMPLED_WIDTH:
        return False
    return max(coding.mcu_width, coding.mcu_height) <= 16


@kernel
def _read_quantization(coding: Record, header: np.ndarray, box: Record) -> bool:
    """Returns False if a table is missing or malformed, or if a segment declares RGB."""
    component_count = header[coding.size_at + 4]
    missing = (1 << component_count) - 1
    start = 2
    while start < len(header):
        marker = header[start + 1]
        end = start + 2 + (to_int64(header[start + 2]) << 8 | header[start + 3])
        start += 4
        if marker == ADOBE and end - start >= 12 and header[start + 11] != 1:
            missing |= 8 * (component_count > 1)
        while marker == QUANTISATION and start < end:
            is_wide, number = header[start] >> 4, header[start] & 15
            steps = header[start + 1 : end]
            start += 65 + 64 * is_wide
            if is_wide > 1 or number > 3 or start > end:
                return False
            for component in range(component_count):
                if header[coding.size_at + 7 + 3 * component] == number:
                    missing &= ~(1 << component)
                    for i in range(64):
                        step = steps[2 * i] << 8 | steps[2 * i + 1] if is_wide else steps[i]
                        box.quantization[component, i] = step << 6 | _ZIGZAG[i]
        start = end
    return missing == 0


@kernel
def _write_geometry(coding: Record, cell_box: Box, box: Record) -> None:
    left, top, right, bottom = cell_box
    first_column = left * coding.step
    box.box_columns = min(right * coding.step, coding.columns) - first_column
    box.image_columns = coding.columns
    box.first_mcu = top * coding.columns + first_column
    box.restart_interval = coding.restart_interval
    box.mcu_blocks = coding.blocks
    box.cell_mcus = coding.step
    box.x_shift = coding.mcu_width // 16
    box.y_shift = coding.mcu_height // 16
    box.stride = box.box_columns * coding.mcu_width
    box.area = box.stride * (bottom - top) * coding.mcu_height
    box.width = min(box.stride, coding.width - first_column * coding.mcu_width)
    box.height = min(bottom * coding.mcu_height, coding.height) - top * coding.mcu_height


@kernel
def _write_huffman_tables(
    coding: Record, header: np.ndarray, box: Record, buffer: np.ndarray, offset: int
) -> int:
    """Write each table once, from `offset` on. Returns the offset after them."""
    offsets = np.empty(len(coding.tables), np.int64)
    for number in range(len(coding.tables)):
        if coding.tables[number]:
            offsets[number] = offset
            table = buffer[offset : offset + 2 * _MAX_TABLE_LENGTH].view(np.uint16)
            offset += 2 * _write_huffman_table(header[coding.tables[number] :], number % 2, table)
    for block in range(coding.blocks):
        box.huffman[coding.component[block], 0] = offsets[coding.dc_table[block]]
        box.huffman[coding.component[block], 1] = offsets[coding.ac_table[block]]
    return offset


@kernel
def _write_huffman_table(definition: np.ndarray, is_ac: int, table: np.ndarray) -> int:
    """Expand a table's 16 code counts and its symbols. Returns the length used of `table`."""
    entries = table[HUFFMAN_HEADER_LENGTH:]
    entry_count = 0
    symbol_index = 16
    for length in range(1, 17):
        repeats = 1 << ((_SHORT_CODE_BITS if length <= _SHORT_CODE_BITS else 16) - length)
        for _ in range(definition[length - 1]):
            zero_count, size = definition[symbol_index] >> 4, definition[symbol_index] & 15
            ends_block = is_ac and size == 0 and zero_count != 15
            entry = (
                length | size << SIZE_SHIFT | (64 if ends_block else zero_count + 1) << RUN_SHIFT
            )
            run = entries[entry_count : entry_count + repeats]
            for index in range(repeats):
                run[index] = entry
            entry_count += repeats
            symbol_index += 1
        if length == _SHORT_CODE_BITS:
            table[0] = (entry_count << HUFFMAN_SHIFT) - entry_count
    entries[entry_count] = _INVALID_CODE
    table[1] = entry_count
    return (HUFFMAN_HEADER_LENGTH + entry_count + 4) & -4
