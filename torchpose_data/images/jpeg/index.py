"""The seek index, which decodes any part of a JPEG without the blocks before it.

A cell is the MCUs from one seek point to the next.
"""

import math
import struct
from typing import NamedTuple

import numpy as np

from ...core.affine import Affine, Floats
from ...core.jit import kernel
from ..layout import Patch
from . import header as markers
from .bits import inlined
from .decode import decode_strict, scan_blocks
from .header import CODING, JpegHeader, is_prefix_code, read_coding, read_huffman_table
from .huffman import END_OF_BLOCK, Record
from .scan import MAX_DC_SIZE, SEEK_POINT
from .splice import Box, splice_cells

_COLOUR_SPACE_BYTES = 14  # of a JFIF or Adobe segment; a thumbnail may follow them
_MARGIN = 2.1  # pixels: one for a bilinear tap, and one for chroma upsampling


class Cells(NamedTuple):
    """The part of a JPEG to decode."""

    spans: np.ndarray  # the first and the end cell in each row of `box`
    box: Box
    fraction: float  # of the image's cells


def select_cells(coding: np.void, region: Affine, reduction: int) -> Cells:
    """The cells under `region`, which maps the unit square into the image at 1 / `reduction`."""
    return Cells(*_find_cells(coding, region.to_tuple(), reduction))


class SeekIndex:
    """A view of the result of `build_index`: a CODING, the seek points and a short header."""

    def __init__(self, buffer: np.ndarray) -> None:
        self.coding = np.frombuffer(buffer, CODING, 1)[0]
        count = self.coding["rows"] * self.coding["cells"] + 1
        self.points = np.frombuffer(buffer, SEEK_POINT, count, CODING.itemsize)
        self.header = np.frombuffer(buffer, np.uint8, -1, CODING.itemsize + self.points.nbytes)

    def locate_cells(self, cells: Cells) -> tuple[Box, int, int]:
        """The box of `cells` in pixels, and the start and stop of their bytes in the file."""
        return _locate_box(self.coding, self.points, cells.box)

    def decode_cells(
        self, cells: Cells, box: Box, reduction: int, data: bytes | memoryview, start: int
    ) -> Patch | None:
        """The pixel `box` at 1 / `reduction`, in which `cells` equal those of a full decode.

        Returns None if `data`, the file from offset `start` on, does not match the index, or if
        libjpeg-turbo does not support its sampling factors.
        """
        left, top, right, bottom = box
        size = bottom - top, right - left
        source = np.frombuffer(data, np.uint8)
        jpeg = splice_cells(self.coding, self.header, self.points, *cells[:2], size, source, start)
        if not len(jpeg):
            return None
        pixels, warning = decode_strict(jpeg, size, reduction)
        return None if warning else Patch(pixels, left // reduction, top // reduction)


def build_index(data: bytes, header: JpegHeader) -> bytes:
    """The bytes of a SeekIndex; empty for a JPEG that cannot have one. Raises if it is corrupt."""
    coding = read_coding(data, header)
    points = None if coding is None else scan_blocks(data, header, coding)
    if coding is None or points is None or not (short := _build_short_header(data, header, coding)):
        return b""
    return coding.tobytes() + points.tobytes() + short


def _build_short_header(data: bytes, header: JpegHeader, coding: np.void) -> bytes:
    """A header for spliced blocks. Updates the offsets in `coding` to refer to it."""
    short = b"\xff\xd8"
    for marker, start, end in header.segments:
        if marker == markers.QUANTISATION:
            short += _pack_segment(marker, data[start:end])
        elif marker in (markers.JFIF, markers.ADOBE):
            short += _pack_segment(marker, data[start:end][:_COLOUR_SPACE_BYTES])
    for i, offset in enumerate(coding["tables"].tolist()):
        if offset:
            counts, symbols = read_huffman_table(data, offset)
            # An optimised table has only the symbols that its image uses. Adding others as the
            # longest codes leaves those as they are.
            required = {END_OF_BLOCK} if i % 2 else set(range(MAX_DC_SIZE + 1))
            added = bytes(sorted(required - set(symbols)))
            counts = counts[:15] + bytes([min(counts[15] + len(added), 255)])
            if not is_prefix_code(counts) or sum(counts) != len(symbols + added):
                return b""
            coding["tables"][i] = len(short) + 5
            table = bytes([i % 2 << 4 | i // 2]) + counts + symbols + added
            short += _pack_segment(markers.HUFFMAN, table)
    coding["size_at"] = len(short) + 5
    frame, scan = header.frame, header.segments[-1]
    short += _pack_segment(frame.marker, data[frame.start : frame.end])
    return short + _pack_segment(markers.SCAN, data[scan.start : scan.end - 3] + b"\0\x3f\0")


def _pack_segment(marker: int, content: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


@kernel
def _find_cells(coding: Record, region: Floats, reduction: int) -> tuple[np.ndarray, Box, float]:
    xx, xy, x, yx, yy, y = region
    x, y = x + 0.5, y + 0.5  # from the image's corner, not its first pixel's centre
    xs, ys = (x, x + xx, x + xx + xy, x + xy), (y, y + yx, y + yx + yy, y + yy)
    height, width = coding.mcu_height // reduction, coding.mcu_width * coding.step // reduction
    # libjpeg-turbo would upsample a narrow last row or cell differently if it were alone.
    top, bottom = _find_range(min(ys), max(ys), height, 0, coding.rows)
    left, right = _find_range(min(xs), max(xs), width, 0, coding.cells)
    top, left = min(top, max(coding.rows - 2, 0)), min(left, max(coding.cells - 2, 0))
    spans = np.empty((bottom - top, 2), np.int64)
    count = 0
    for row in range(top, bottom):
        low, high = _compute_x_range(xs, ys, row * height - _MARGIN, (row + 1) * height + _MARGIN)
        is_visible = low - _MARGIN < coding.cells * width and high + _MARGIN >= 0
        first, end = _find_range(low, high, width, left, right) if is_visible else (left, left)
        spans[row - top, 0], spans[row - top, 1] = first, end
        count += end - first
    return spans, (left, top, right, bottom), count / (coding.rows * coding.cells)


@kernel
def _locate_box(coding: Record, points: np.ndarray, box: Box) -> tuple[Box, int, int]:
    left, top, right, bottom = box
    height, width = coding.mcu_height, coding.mcu_width * coding.step
    ends = min(right * width, coding.width), min(bottom * height, coding.height)
    first, last = points[top * coding.cells + left], points[(bottom - 1) * coding.cells + right]
    return (left * width, top * height, *ends), first.bit // 8, (last.bit + 7) // 8


@inlined
def _find_range(low: float, high: float, size: int, start: int, end: int) -> tuple[int, int]:
    """The intervals of `size` within _MARGIN of `low` to `high`: at least one, even for NaN."""
    low, high = (low - _MARGIN) / size, (high + _MARGIN) / size
    first = int(min(low, end - 1)) if low > start else start
    return first, (int(min(high, end - 1)) if high > first else first) + 1


@inlined
def _compute_x_range(
    xs: tuple[float, ...], ys: tuple[float, ...], top: float, bottom: float
) -> tuple[float, float]:
    """The minimum and maximum x of a quadrilateral between `top` and `bottom`."""
    low, high = math.inf, -math.inf
    for i in range(4):
        x, y, next_x, next_y = xs[i], ys[i], xs[(i + 1) % 4], ys[(i + 1) % 4]
        if top <= y <= bottom:
            low, high = min(low, x), max(high, x)
        for edge in (top, bottom):
            if (y < edge) != (next_y < edge):
                crossing = x + (next_x - x) * (edge - y) / (next_y - y)
                low, high = min(low, crossing), max(high, crossing)
    return low, high
