"""Reads of remote images: each has one version for a run, and `cache_dir` keeps its bytes."""

import os
import struct
from hashlib import blake2b

import numpy as np

from ...storage.files import get_version, read_range
from ...storage.location import StorageError
from .disk import DiskStore
from .entries import NO_ROWS, Metadata
from .memory import get_memory_store

_VERSION_STORE_GB = 0.5  # sparse; each image that is read uses 128 bytes
_DIGEST = struct.Struct("<6I")  # of a version, as an entry's metadata
_NO_PIXELS = np.empty((0, 0, 1), np.uint8)


class RemoteCache:
    """Pins the first version of each object that any worker sees, and rejects any other."""

    def __init__(self, disk: DiskStore | None) -> None:
        self._disk = disk
        self._run_id = os.urandom(16)
        self._shared_pins = get_memory_store(_VERSION_STORE_GB)
        self._private_pins: dict[bytes, Metadata] = {}  # if that store is full or unavailable

    def get_version(self, location: str) -> bytes:
        """Empty until the object is read. A request only validates an earlier run's copy."""
        digest = self._get_pin(self._get_pin_key(location))
        if digest is None and self._disk and self._disk.get(_get_disk_key(location), NO_ROWS):
            digest = self._pin_version(location, get_version(location))
        return b"" if digest is None else _format_version(digest)

    def read_range(self, location: str, start: int, stop: int | None) -> tuple[bytes, bytes]:
        if self._disk is not None:
            # An entry has one byte in each row.
            entry = self._disk.get(_get_disk_key(location), slice(start, stop))
            if entry and entry.metadata == self._get_pin(self._get_pin_key(location)):
                return entry.pixels.tobytes(), _format_version(entry.metadata)
            if not self._disk.is_full:
                data, version = read_range(location)
                digest = self._pin_version(location, version)
                rows = np.frombuffer(data, np.uint8).reshape(-1, 1, 1)
                self._disk.put(_get_disk_key(location), rows, digest)
                return data[start:stop], _format_version(digest)
        data, version = read_range(location, start, stop)
        return data, _format_version(self._pin_version(location, version))

    def _pin_version(self, location: str, version: bytes) -> Metadata:
        key = self._get_pin_key(location)
        digest = _DIGEST.unpack(blake2b(version, digest_size=_DIGEST.size).digest())
        if (pinned := self._get_pin(key)) is None:
            self._shared_pins.put(key, _NO_PIXELS, digest)  # unless another worker was first
            pinned = self._get_pin(key) or self._private_pins.setdefault(key, digest)
        if pinned != digest:
            raise StorageError(f"{location}: changed during this run; start the run again")
        return digest

    def _get_pin(self, key: bytes) -> Metadata | None:
        entry = self._shared_pins.get(key)
        return entry.metadata if entry else self._private_pins.get(key)

    def _get_pin_key(self, location: str) -> bytes:
        return blake2b(self._run_id + os.fsencode(location), digest_size=16).digest()


def _get_disk_key(location: str) -> bytes:
    return b"encoded " + os.fsencode(location)


def _format_version(digest: Metadata) -> bytes:
    return b"remote " + _DIGEST.pack(*digest)
