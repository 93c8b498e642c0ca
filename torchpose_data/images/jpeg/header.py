"""Parsing a JPEG's header: its size, and the coding parameters of its blocks."""

import re
import struct
from typing import NamedTuple

import numpy as np

BASELINE, EXTENDED, PROGRESSIVE, SCAN = 0xC0, 0xC1, 0xC2, 0xDA
HUFFMAN, QUANTISATION, RESTART_INTERVAL = 0xC4, 0xDB, 0xDD
JFIF, EXIF, ADOBE = 0xE0, 0xE1, 0xEE
_CELL_PIXELS = 192  # at least, between seek points. With this, all of COCO's fit in 2 GB.
_SEGMENT_START = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_MAX_BLOCKS = 10  # in an MCU
_METADATA = {*range(JFIF, JFIF + 16), 0xFE}  # applications' segments, and comments
_SEQUENTIAL = {BASELINE, EXTENDED, HUFFMAN, QUANTISATION, RESTART_INTERVAL, SCAN, *_METADATA}

CODING = np.dtype(
    [
        *[(name, np.int32) for name in ("height", "width", "mcu_height", "mcu_width")],
        *[(name, np.int32) for name in ("rows", "columns", "restart_interval")],  # in MCUs
        ("step", np.int32),  # MCUs from one seek point to the next
        ("cells", np.int32),  # seek points in a row
        ("blocks", np.int32),  # in an MCU; the next three fields describe each
        *[(name, np.uint8, _MAX_BLOCKS) for name in ("component", "dc_table", "ac_table")],
        ("size_at", np.int32),  # the byte offset of the height and the width
        ("tables", np.int32, 8),  # the offset of each Huffman table: DC 0, AC 0, DC 1 and so on
    ],
    align=True,
)


class Segment(NamedTuple):
    marker: int
    start: int  # of its content, after the marker and the length
    end: int


class JpegHeader(NamedTuple):
    height: int
    width: int
    exif: bytes
    frame: Segment
    segments: list[Segment]  # up to the first scan's


def read_jpeg_header(data: bytes) -> JpegHeader | None:
    """The header of a baseline, extended or progressive JPEG; None for any other file."""
    offset = 2
    exif = b""
    frame = None
    segments = []
    while data.startswith(b"\xff\xd8") and offset + 10 <= len(data) and data[offset] == 0xFF:
        marker, length = struct.unpack_from(">BH", data, offset + 1)
        segments.append(Segment(marker, offset + 4, offset + 2 + length))
        if marker in (BASELINE, EXTENDED, PROGRESSIVE):
            frame = segments[-1]
        if marker == EXIF and not exif and data.startswith(b"Exif\0\0", offset + 4):
            exif = data[offset + 4 : offset + 2 + length]
        if marker == SCAN and frame:
            height, width = struct.unpack_from(">HH", data, frame.start + 1)
            return JpegHeader(height, width, exif, frame, segments)
        offset += 2 + length
    return None


def strip_header_padding(data: bytes) -> bytes:
    """A JPEG without the bytes between its header's segments, which decoders skip."""
    parts = [data[:2]]
    offset = 2
    while data.startswith(b"\xff\xd8") and (match := _SEGMENT_START.search(data, offset)):
        if match[1][0] == SCAN:
            return b"".join([*parts, data[match.start() :]])
        offset = match.start() + 2 + max(int.from_bytes(match[2], "big"), 2)
        parts.append(data[match.start() : offset])
    return b""


def read_coding(data: bytes, header: JpegHeader) -> np.void | None:
    """A CODING record, if the whole image is one well-formed sequential scan of 8-bit values."""
    frame, scan = (data[start:end] for _, start, end in (header.frame, header.segments[-1]))
    count = len(frame) // 3 - 2
    if {segment.marker for segment in header.segments} - _SEQUENTIAL or count not in (1, 3):
        return None
    if (frame[0], frame[5], len(frame), len(scan)) != (8, count, 6 + 3 * count, 4 + 2 * count):
        return None
    if scan[0] != count or scan[1:-3:2] != frame[6::3] or len(set(frame[6::3])) < count:
        return None
    sampling = [divmod(factors, 16) for factors in frame[7::3]] if count > 1 else [(1, 1)]
    component = [c for c, factors in enumerate(sampling) for _ in range(factors[0] * factors[1])]
    dc = [2 * (scan[2 + 2 * c] >> 4) for c in component]
    ac = [2 * (scan[2 + 2 * c] & 15) + 1 for c in component]
    tables, interval = _read_tables_and_interval(data, header)
    if len(component) > _MAX_BLOCKS or len(set(component)) < count or {*dc, *ac} - set(tables):
        return None
    mcu_width, mcu_height = (8 * max(factors) for factors in zip(*sampling, strict=True))
    rows, columns = -(-header.height // mcu_height), -(-header.width // mcu_width)
    step = -(-_CELL_PIXELS // (mcu_width * mcu_height))
    unused = [0] * (_MAX_BLOCKS - len(component))
    record = (
        *(header.height, header.width, mcu_height, mcu_width, rows, columns, interval),
        *(step, -(-columns // step), len(component), component + unused, dc + unused, ac + unused),
        *(header.frame.start + 1, [tables[i] if i in dc + ac else 0 for i in range(8)]),
    )
    return np.array([record], CODING)[0]


def read_huffman_table(data: bytes, offset: int) -> tuple[bytes, bytes]:
    """The number of codes of each length from 1 to 16, and their symbols."""
    counts = data[offset : offset + 16]
    return counts, data[offset + 16 : offset + 16 + sum(counts)]


def is_prefix_code(counts: bytes) -> bool:
    """Whether `counts` fit in 16 bits without the all-ones code, which JPEG reserves."""
    return sum(count << (15 - i) for i, count in enumerate(counts)) < 2**16 and sum(counts) <= 256


def _read_tables_and_interval(data: bytes, header: JpegHeader) -> tuple[dict[int, int], int]:
    """The offset of each Huffman table, and the restart interval. No tables if any is malformed."""
    tables = {}
    interval = 0
    for marker, offset, end in header.segments:
        if marker == RESTART_INTERVAL:
            interval = int.from_bytes(data[offset : offset + 2], "big")
        while marker == HUFFMAN and offset < end:
            is_ac, number = divmod(data[offset], 16)
            counts, symbols = read_huffman_table(data, offset + 1)
            tables[2 * number + is_ac] = offset + 1
            offset += 17 + len(symbols)
            has_bad_dc = not is_ac and max(symbols, default=0) > 15
            if is_ac > 1 or number > 3 or offset > end or has_bad_dc or not is_prefix_code(counts):
                return {}, 0
    return tables, interval
