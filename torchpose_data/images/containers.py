"""Truncation checks for video containers. A decoder just stops early at a truncated end."""

import os
import re
import struct
from collections.abc import Callable
from typing import BinaryIO

_MAX_CHUNK_COUNT = 1_000_000
_MP4_BOX_TYPES = b"ftyp free skip wide uuid meta sidx moov moof mdat".split()
_EBML_BLOCK_IDS = b"\xa0\xa3\xa7\xab\xbf\xe7\xec"  # in clusters; top-level ids have 4 bytes
_EBML_MAGIC = b"\x1a\x45\xdf\xa3"
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MPEG_PACK = b"\0\0\1\xba"
_MPEG_PACKET = re.compile(rb"\x00\x00\x01[\xbb-\xef](..)", re.DOTALL)
_SCAN_BYTES = 2**17


def count_missing_bytes(file: BinaryIO) -> int:
    """Return how many bytes the container declares past the end of `file`; 0 if unknown."""
    length = os.fstat(file.fileno()).st_size
    header = file.read(_SCAN_BYTES)
    if header.startswith(_EBML_MAGIC):
        end = _sum_chunk_sizes(file, length, _parse_ebml_size)
    elif header.startswith(_MPEG_PACK):
        end = _find_mpeg_end(file, length)
    elif header.startswith(b"\x30\x26\xb2\x75"):
        properties = header.partition(_ASF_FILE_PROPERTIES)[2].ljust(76, b"\0")
        file_size, flags = struct.unpack_from("<24xQ40xI", properties)
        end = 0 if flags & 1 else file_size  # a broadcast has no valid size
    else:
        end = _sum_chunk_sizes(file, length, _parse_box_size)
    return max(end - length, 0)


def _sum_chunk_sizes(file: BinaryIO, length: int, parse_size: Callable[[bytes], int]) -> int:
    end = 0
    for _ in range(_MAX_CHUNK_COUNT):
        if end >= length:
            break
        file.seek(end)
        if not (size := parse_size(file.read(16).ljust(16, b"\0"))):
            break
        end += size
    return end


def _parse_box_size(header: bytes) -> int:
    """Return the size of an AVI chunk or MP4 box; 0 if it is neither, or is unspecified."""
    if header.startswith(b"RIFF"):
        size = int.from_bytes(header[4:8], "little")
        return 0 if size == 2**32 - 1 else 8 + size
    size, box_type, extended_size = struct.unpack(">I4sQ", header)
    return int(extended_size if size == 1 else size) if box_type in _MP4_BOX_TYPES else 0


def _parse_ebml_size(header: bytes) -> int:
    """Return the size of a Matroska element; 0 if it is invalid.

    A streaming writer leaves sizes unspecified. Only the header counts then, so that the element's
    children are visited next.
    """
    id_width = 9 - header[0].bit_length()
    size_width = 9 - header[id_width].bit_length()
    if (id_width != 4 and header[0] not in _EBML_BLOCK_IDS) or size_width > 8:
        return 0
    unspecified = (1 << 7 * size_width) - 1
    size = int.from_bytes(header[id_width : id_width + size_width], "big") & unspecified
    return id_width + size_width + (0 if size == unspecified else size)


def _find_mpeg_end(file: BinaryIO, length: int) -> int:
    """Return where the packets of a program stream's last pack end."""
    start = file.seek(max(length - _SCAN_BYTES, 0))
    tail = file.read()
    end = tail.rfind(_MPEG_PACK)
    while end >= 0 and (packet := _MPEG_PACKET.search(tail, end)):
        end = packet.end() + int.from_bytes(packet[1], "big")
    return start + end
