"""Listing the members of a zip or tar file, with the byte range of each.

`zipfile` and `tarfile` create an object of several hundred bytes for each member, and neither gives
the offset of a zip member's data without one read for each member.
"""

import os
import re
import struct
import zlib
from array import array
from collections.abc import Callable

import numpy as np

Read = Callable[[int, int], bytes]  # the bytes from one offset up to another, or to the file's end

STORED, DEFLATED, ENCRYPTED, SPARSE = 0, 8, -1, -2  # zip's compression methods, and two of ours
NO_CRC = -1
# A row of a member table. `stored_size` bytes at `offset` decompress to `size`.
OFFSET, STORED_SIZE, SIZE, METHOD, CRC = range(5)

_COMPRESSED_STREAM = re.compile(rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18")
_ZIP_END = struct.Struct("<12xII2x")  # the central directory's size and offset
_ZIP64_END = struct.Struct("<4s36xQQ")
_ZIP64_LOCATOR_BYTES = 20
_ZIP_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_ZIP_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZIP64_MARKER = 0xFFFFFFFF
_TAR_BLOCK = 512
_MAX_TAR_EXTENSION_BYTES = 2**20
_PAX_RECORD = re.compile(rb"(?:^|\n)\d+ (path|linkpath|size|GNU\.sparse\.\w+)=([^\n]*)")


class ArchiveFormatError(ValueError):
    pass


def list_members(read: Read, size: int, is_zip: bool) -> tuple[list[str], np.ndarray]:
    """The names of the regular members of an archive of `size` bytes, and their (N, 5) table."""
    try:
        return _list_zip(read, size) if is_zip else _list_tar(read, size)
    except (struct.error, OverflowError):
        raise ArchiveFormatError("is damaged; copy it again") from None


def _list_zip(read: Read, size: int) -> tuple[list[str], np.ndarray]:
    start, stop, shift = _find_central_directory(read, size)
    directory = read(start, stop)
    names: list[str] = []
    rows = array("q")
    position = 0
    while position < len(directory):
        fields = _ZIP_ENTRY.unpack_from(directory, position)
        signature, flags, method, crc, stored_size, size, name_size, extra, comment, offset = fields
        if signature != b"PK\1\2":
            raise ArchiveFormatError("has a damaged central directory; copy it again")
        name_end = position + _ZIP_ENTRY.size + name_size
        if _ZIP64_MARKER in (size, stored_size, offset):
            extras = directory[name_end : name_end + extra]
            size, stored_size, offset = _read_zip64_values(extras, (size, stored_size, offset))
        names.append(os.fsdecode(directory[name_end - name_size : name_end]).replace("\\", "/"))
        method = ENCRYPTED if flags & 1 else method
        rows.extend((offset + shift, stored_size, size, method, crc, name_size, flags & 8))
        position = name_end + extra + comment
    table = np.array(rows).reshape(-1, 7)
    table[:, OFFSET] += _measure_local_headers(read, table, start)
    files = [index for index, name in enumerate(names) if not name.endswith("/")]
    return [names[index] for index in files], table[files, :5]


def _find_central_directory(read: Read, size: int) -> tuple[int, int, int]:
    """Its start and stop, and the number of bytes that precede the zip itself."""
    tail_start = max(size - 2**16 - 128, 0)
    tail = read(tail_start, size)
    end = tail.rfind(b"PK\5\6", 0, len(tail) - _ZIP_END.size + 4)
    if end < 0:
        raise ArchiveFormatError("is not a zip file, or is cut short; copy it again")
    length, offset = _ZIP_END.unpack_from(tail, end)
    zip64_end = end - _ZIP64_LOCATOR_BYTES - _ZIP64_END.size
    if zip64_end >= 0 and tail.startswith(b"PK\6\6", zip64_end):
        end = zip64_end
        _, length, offset = _ZIP64_END.unpack_from(tail, end)
    start = tail_start + end - length
    if start < offset:
        raise ArchiveFormatError("has lost bytes, or is one part of a split zip; copy it again")
    return start, start + length, start - offset


def _read_zip64_values(extras: bytes, values: tuple[int, int, int]) -> list[int]:
    position = 0
    while (field := struct.unpack_from("<HH", extras, position))[0] != 1:
        position += 4 + field[1]
    count = values.count(_ZIP64_MARKER)
    wide = iter(struct.unpack_from(f"<{count}Q", extras, position + 4))
    return [next(wide) if value == _ZIP64_MARKER else value for value in values]


def _measure_local_headers(read: Read, table: np.ndarray, end: int) -> np.ndarray:
    """The size of each member's local header, whose extra field the central directory omits.

    Members with equal gaps between their contents were written alike, so one header is read for
    each such group. The CRC of a member's first full read verifies the result.
    """
    offsets, name_sizes, descriptor_flags = table[:, OFFSET], table[:, 5], table[:, 6]
    boundaries = np.append(np.unique(offsets), end)
    next_offsets = boundaries[np.searchsorted(boundaries[:-1], offsets, "right")]
    gaps = next_offsets - offsets - name_sizes - table[:, STORED_SIZE]
    _, firsts, groups = np.unique(16 * gaps + descriptor_flags, True, True)
    extra_sizes = []
    for offset in offsets[firsts].tolist():
        header = read(offset, offset + _ZIP_LOCAL_HEADER.size)
        signature, _, extra_size = _ZIP_LOCAL_HEADER.unpack(header)
        if signature != b"PK\3\4":
            raise ArchiveFormatError(f"has a damaged header at byte {offset:,}; copy it again")
        extra_sizes.append(extra_size)
    return _ZIP_LOCAL_HEADER.size + name_sizes + np.array(extra_sizes, np.int64)[groups]


def _list_tar(read: Read, size: int) -> tuple[list[str], np.ndarray]:
    names: list[str] = []
    rows = array("q")
    links = {}  # of each hard link's index, the name of its target
    overrides: dict[bytes, bytes] = {}  # from the extension headers before a member
    offset = 0
    while (header := read(offset, offset + _TAR_BLOCK)) != bytes(_TAR_BLOCK):
        length = _parse_tar_size(header, offset, overrides.get(b"size"))
        kind = header[156:157]
        offset += _TAR_BLOCK
        if kind in b"xLK":
            content = read(offset, offset + min(length, _MAX_TAR_EXTENSION_BYTES))
            if kind == b"x":
                overrides.update(_PAX_RECORD.findall(content))
            else:
                overrides[b"path" if kind == b"L" else b"linkpath"] = content.partition(b"\0")[0]
        else:
            if kind in b"0\x0017S":
                name = header[:100].partition(b"\0")[0]
                if header[345] and header.startswith(b"ustar\0", 257):
                    name = header[345:500].partition(b"\0")[0] + b"/" + name
                if kind == b"1":
                    target = overrides.get(b"linkpath", header[157:257].partition(b"\0")[0])
                    links[len(names)] = os.fsdecode(target)
                is_sparse = kind == b"S" or b"GNU.sparse.major" in overrides
                names.append(os.fsdecode(overrides.get(b"path", name)))
                rows.extend((offset, length, length, SPARSE if is_sparse else STORED, NO_CRC))
            overrides = {}
        offset += length + -length % _TAR_BLOCK
    if read(offset, min(offset + 2 * _TAR_BLOCK, size)).strip(b"\0"):
        raise ArchiveFormatError(f"has a damaged header at byte {offset:,}; copy it again")
    table = np.array(rows).reshape(-1, 5)
    if links:
        indices = {name: index for index, name in enumerate(names) if index not in links}
        for index, link in links.items():
            table[index] = table[indices.get(link, index)]
    return names, table


def _parse_tar_size(header: bytes, offset: int, override: bytes | None) -> int:
    """The size in the header at `offset`, after validating its checksum."""
    # Adler-32's low half is 1 + the sum of the bytes, modulo 65521, and much faster than `sum`.
    checksum = (zlib.adler32(header[:148] + b" " * 8 + header[156:]) & 0xFFFF) - 1
    try:
        if len(header) == _TAR_BLOCK and int(header[148:156].strip(b"\0 "), 8) % 65521 == checksum:
            if header[124] == 0x80 and override is None:
                return int.from_bytes(header[125:136], "big")
            size = int(override) if override else int(header[124:136].strip(b"\0 ") or b"0", 8)
            if size >= 0:
                return size
    except ValueError:
        pass
    if offset == 0 and _COMPRESSED_STREAM.match(header):
        raise ArchiveFormatError(
            "is a compressed tar, which cannot be read by range; decompress it to a plain .tar"
        )
    if len(header) < _TAR_BLOCK:
        raise ArchiveFormatError("is cut short; copy it again")
    raise ArchiveFormatError(f"has a damaged header at byte {offset:,}; copy it again")
