"""The store that a run's datasets, workers and local ranks share in memory.

It is an append-only hash table in one file: a count of the bytes used, the newest entry of each
bucket, and then the entries, each after the offset of the next in its bucket. A writer holds a lock
and links an entry last, so readers need no lock and a killed writer leaves the table consistent.
"""

import mmap
import os
import threading
import weakref
import zlib
from contextlib import suppress
from functools import cached_property
from multiprocessing import context, reduction
from typing import Any

import numpy as np

from .entries import HEADER, Entry, Metadata, pack_header, unpack_header
from .shared_file import SharedFile, get_memory_limit, open_shared_file

_DEFAULT_BYTES = 2e9
_BYTES_PER_BUCKET = 8192
_ALIGNMENT = 64
_MAX_VIEWS = 2**14  # about 10 MB of Python objects in each process
_stores: weakref.WeakValueDictionary[int, "MemoryStore"] = weakref.WeakValueDictionary()
_thread_lock = threading.Lock()  # the file lock only excludes other processes


def get_memory_store(limit_gb: float | None) -> "MemoryStore":
    """The store of all datasets with this limit. It is freed with the last of them."""
    maximum = get_memory_limit()
    limit = min(_DEFAULT_BYTES, maximum / 10) if limit_gb is None else min(limit_gb * 1e9, maximum)
    return _get_store(int(limit))


class MemoryStore:
    """Holds nothing if `limit` is 0, or if the system cannot share memory."""

    def __init__(self, limit: int, file: SharedFile | None = None) -> None:
        self.is_full = False
        self._limit = limit
        self._file = file
        self._views: dict[bytes, Entry] = {}  # never stale, since entries are immutable

    @cached_property
    def capacity(self) -> int:
        """In bytes. The first access opens the store, after the ranks' environment is set."""
        if self._limit < mmap.PAGESIZE or not hasattr(os, "lockf"):
            return 0
        with _thread_lock, suppress(OSError, ValueError):
            self._file = self._file or open_shared_file(self._limit)
            self._descriptor = self._file.descriptor
            self._map = mmap.mmap(self._descriptor, 0)
            self._words = memoryview(self._map).cast("Q")
            self._bytes = np.frombuffer(memoryview(self._map).toreadonly(), np.uint8)
            self._bucket_count = len(self._map) // _BYTES_PER_BUCKET + 1
            return len(self._map)
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is None or not self.capacity:
            return _get_store, (self._limit,)
        return _inherit_store, (self._limit, reduction.DupFd(self._descriptor))

    def has_capacity(self, size: int) -> bool:
        return self.capacity > 0 and self._get_end() + size <= self.capacity

    def get(self, key: bytes) -> Entry | None:
        if entry := self._views.get(key):
            return entry
        offset = self._words[self._get_bucket(key)] if self.capacity else 0
        while offset:
            entry_key, shape, metadata = unpack_header(self._map, offset + 8)
            if entry_key == key:
                start = _align_offset(offset + 8 + HEADER.size + len(key))
                entry = Entry(np.ndarray(shape, np.uint8, self._bytes, start), 0, metadata)
                if len(self._views) < _MAX_VIEWS:
                    self._views[key] = entry
                return entry
            offset = self._words[offset // 8]
        return None

    def put(self, key: bytes, pixels: np.ndarray, metadata: Metadata) -> None:
        """Store (h, w, C) `pixels`, unless `key` exists or the store is full."""
        if not self.has_capacity(pixels.nbytes):
            self.is_full = True
            return
        header = pack_header(key, pixels, metadata)
        data = np.ascontiguousarray(pixels).reshape(-1).data
        with _thread_lock, suppress(OSError):  # the system is out of memory
            try:
                os.lockf(self._descriptor, os.F_LOCK, 0)
                if self.get(key) is None:
                    self._append_entry(self._get_bucket(key), header, data)
            finally:
                os.lockf(self._descriptor, os.F_ULOCK, 0)

    def _append_entry(self, bucket: int, header: bytes, data: memoryview) -> None:
        offset = self._get_end()
        header = np.uint64(self._words[bucket]).tobytes() + header
        parts: list[Any] = [header.ljust(_align_offset(len(header)), b"\0"), data]
        end = offset + sum(map(len, parts))
        # A copy into the map would fault and clear each page first.
        if end <= self.capacity and offset + os.pwritev(self._descriptor, parts, offset) == end:
            self._words[0] = end
            self._words[bucket] = offset

    def _get_bucket(self, key: bytes) -> int:
        return 1 + zlib.crc32(key) % self._bucket_count

    def _get_end(self) -> int:
        return _align_offset(self._words[0] or 8 * (1 + self._bucket_count))


def _align_offset(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


def _get_store(limit: int) -> MemoryStore:
    return _stores.setdefault(limit, MemoryStore(limit))


def _inherit_store(limit: int, descriptor: Any) -> MemoryStore:
    store = _stores[limit] = MemoryStore(limit, SharedFile(descriptor.detach()))
    return store


def _open_stores() -> None:
    for store in list(_stores.values()):
        store.capacity  # noqa: B018


def _reset_thread_lock() -> None:
    global _thread_lock
    _thread_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_open_stores, after_in_child=_reset_thread_lock)
