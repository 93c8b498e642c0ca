"""`cache_dir`: a file for each entry, which any number of processes and machines may share.

It needs no lock, as an entry is written under a temporary name and then renamed. Its name omits
the versions of its source files, so a changed image replaces its entry. Each read compares the full
key and verifies the bytes that it uses; a failure is a cache miss.

A file has the entry's header, the writer's host, their CRC, block checksums, and the pixels.
"""

import math
import os
import platform
import re
import shutil
import struct
import time
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import ConfigError, escape_text
from ...core.jit import kernel
from ...storage.file_identity import check_versions, strip_versions
from ...storage.local import open_regular
from .entries import ALL_ROWS, HEADER, Entry, Metadata, pack_header, unpack_header

_HOST = zlib.crc32(os.fsencode(platform.node()))
_HOST_AND_CRC = struct.Struct("<II")
_MAX_KEY_BYTES = 2**16
_BLOCK = 2**14  # bytes of pixels under one checksum
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_RESERVED_BYTES = 2**30  # left free on the disk, for checkpoints and logs
_USAGE_UNIT = 4096
_EXPIRY_SECONDS = 7 * 24 * 3600
_MAX_CONSECUTIVE_VALID = 500  # after so many, few of a large cache's other entries can be stale


class _FileHeader(NamedTuple):
    key: bytes
    shape: tuple[int, ...]
    metadata: Metadata
    host: int
    crc: int


class DiskStore:
    def __init__(self, directory: str | Path, limit_gb: float | None = None) -> None:
        self.is_full = False
        self._directory = directory
        self._limit = None if limit_gb is None else limit_gb * 1e9
        self._entry_directory = os.path.join(directory, "images-v2")
        self._temporary_directory = Path(self._entry_directory, "partial")
        self._usage_path = os.path.join(self._entry_directory, "tally")
        try:
            os.makedirs(self._temporary_directory, exist_ok=True)
            self._remove_stale_files()
            if self._limit is not None:
                self._measure_usage()
        except OSError as error:
            raise ConfigError(
                f"cache_dir: cannot write to {directory} ({error.strerror}); choose another"
            ) from None

    def get(self, key: bytes, rows: slice = ALL_ROWS) -> Entry | None:
        with suppress(OSError), open_regular(self._get_path(key)) as file:
            if (header := _read_header(file)) and header.key == key:
                return _read_rows(file, header, rows)
        return None

    def put(self, key: bytes, pixels: np.ndarray, metadata: Metadata) -> None:
        """Store (h, w, C) `pixels`, unless the store is full."""
        if self.is_full:
            return
        header = pack_header(key, pixels, metadata) + struct.pack("<I", _HOST)
        crc = zlib.crc32(header)
        flat = np.ascontiguousarray(pixels).reshape(-1)
        parts: list[Any] = [header, struct.pack("<I", crc), _compute_checksums(flat, crc, 0), flat]
        try:
            os.makedirs(self._temporary_directory, exist_ok=True)
            self._reserve_space(sum(map(len, parts)))
            self._write_atomically(self._get_path(key), parts)
        except FileNotFoundError:  # another run removed the temporary file
            pass
        except OSError as error:
            self.is_full = True
            message = f"cache_dir {self._directory} is full ({error}); other images are not cached"
            warnings.warn(escape_text(message), stacklevel=2)

    def _get_path(self, key: bytes) -> str:
        return f"{self._entry_directory}/{blake2b(strip_versions(key), digest_size=16).hexdigest()}"

    def _write_atomically(self, path: str, parts: list[Any]) -> None:
        temporary_path = self._temporary_directory / os.urandom(12).hex()
        try:
            with open(temporary_path, "xb") as file:
                file.writelines(parts)
            os.replace(temporary_path, path)
        except BaseException:
            _remove_file(temporary_path)
            raise

    def _reserve_space(self, size: int) -> None:
        disk = shutil.disk_usage(self._directory)
        if disk.free - size < min(_RESERVED_BYTES, disk.total // 10):
            raise OSError("its disk is nearly full")
        if self._limit is not None:
            # Appending is atomic, so this file's length is a counter that all writers share.
            with open(self._usage_path, "ab", buffering=0) as usage:
                usage.write(bytes(math.ceil(size / _USAGE_UNIT)))
                if usage.tell() * (_USAGE_UNIT + 1) > self._limit:
                    raise OSError("it has reached cache_limit_gb")

    def _measure_usage(self) -> None:
        unit_count = 0
        for file in self._iterate_files():
            with suppress(FileNotFoundError):
                unit_count += math.ceil(file.stat().st_size / _USAGE_UNIT)
        with suppress(FileNotFoundError):  # another run is starting too
            self._write_atomically(self._usage_path, [bytes(unit_count)])

    def _remove_stale_files(self) -> None:
        """A file that is removed by mistake only costs another decode."""
        for path in list(self._temporary_directory.iterdir()):
            _remove_file(path)
        valid_count = 0
        for file in self._iterate_files():
            if _is_stale(file):
                valid_count = 0
                _remove_file(file)
            elif (valid_count := valid_count + 1) == _MAX_CONSECUTIVE_VALID:
                break

    def _iterate_files(self) -> Iterator[os.DirEntry[str]]:
        with os.scandir(self._entry_directory) as files:
            yield from (file for file in files if re.fullmatch("[0-9a-f]{32}", file.name))


def _is_stale(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError), open_regular(entry) as file:
        if (header := _read_header(file)) is None:
            return True
        is_current = check_versions(header.key)
        # Another machine may see files that this one does not, and some keys name no file.
        if is_current and (all(is_current) or header.host == _HOST):
            return not all(is_current)
        return time.time() - entry.stat().st_mtime > _EXPIRY_SECONDS
    return False


def _remove_file(path: str | os.PathLike[str]) -> None:
    with suppress(OSError):
        os.unlink(path)


def _read_header(file: Any) -> _FileHeader | None:
    data = file.read(HEADER.size)
    data += file.read(min(int.from_bytes(data[:4], "little"), _MAX_KEY_BYTES) + _HOST_AND_CRC.size)
    if len(data) < HEADER.size + _HOST_AND_CRC.size:
        return None
    host, crc = _HOST_AND_CRC.unpack(data[-_HOST_AND_CRC.size :])
    return _FileHeader(*unpack_header(data, 0), host, crc) if crc == zlib.crc32(data[:-4]) else None


def _read_rows(file: Any, header: _FileHeader, rows: slice) -> Entry | None:
    """Does not use mmap: a mapped file that is truncated, or replaced over NFS, raises SIGBUS."""
    height, width, channels = header.shape
    top, bottom, _ = rows.indices(height)
    stride = width * channels
    first, end = top * stride // _BLOCK, math.ceil(bottom * stride / _BLOCK)
    expected = file.read(8 * math.ceil(height * stride / _BLOCK))[8 * first : 8 * end]
    data = np.empty(min(end * _BLOCK, height * stride) - first * _BLOCK, np.uint8)
    file.seek(first * _BLOCK, os.SEEK_CUR)
    if file.readinto(data) < len(data) or _compute_checksums(data, header.crc, first) != expected:
        return None
    data.flags.writeable = False
    pixels = data[top * stride - first * _BLOCK : bottom * stride - first * _BLOCK]
    return Entry(pixels.reshape(bottom - top, width, channels), top, header.metadata)


def _compute_checksums(data: np.ndarray, seed: int, first_block: int) -> bytes:
    view = data.data.toreadonly()  # one array type, so one compilation
    words = np.frombuffer(view, np.uint64, len(data) // 8)
    tail = np.uint64(int.from_bytes(view[words.nbytes :], "little"))
    block_count = math.ceil(len(data) / _BLOCK)
    return _hash_blocks(words, tail, block_count, seed + (first_block << 32)).tobytes()


@kernel
def _hash_blocks(words: np.ndarray, tail: np.uint64, block_count: int, seed: int) -> np.ndarray:
    """Sums that depend on each word's value and index. zlib's CRC would cost more than a sample."""
    sums = np.empty(block_count, np.uint64)
    for index in range(block_count):
        block = words[index * _BLOCK // 8 : (index + 1) * _BLOCK // 8]
        total = salt = np.uint64(seed + (index << 32) + 1) * _MULTIPLIER
        for i in range(len(block)):
            salted = block[i] ^ (salt + np.uint64(i) * _MULTIPLIER)
            total += block[i] + (salted >> np.uint64(32)) * (salted & np.uint64(0xFFFFFFFF))
        sums[index] = total + tail if index == block_count - 1 else total
    return sums
