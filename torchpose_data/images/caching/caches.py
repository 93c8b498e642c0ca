"""The policy that assigns one dataset's entries to the memory store and the disk store."""

import copy
import os
from typing import Self

import numpy as np

from ..settings import ImageSettings
from .disk import DiskStore
from .entries import ALL_ROWS, NO_METADATA, NO_ROWS, Entry, Metadata
from .memory import get_memory_store
from .remote import RemoteCache

_OVERHEAD = 1.01  # of headers and keys
_MIN_CACHED_FRACTION = 0.1


class Caches:
    """Decoded pixels go to `cache_dir`, and to memory as well if those of the whole dataset fit.

    Args:
        total_bytes: of all the dataset's images once decoded; infinite if unknown.
        has_jpegs: if false, no seek index needs the memory, so a fraction of the pixels may use it.
    """

    def __init__(self, settings: ImageSettings, total_bytes: float, has_jpegs: bool) -> None:
        self.memory = get_memory_store(settings.memory_limit_gb)
        self._required_bytes = total_bytes * _OVERHEAD
        self.remote: RemoteCache | None = None
        self._disk = None
        # Without it, pixels that another dataset put in memory would never reach `cache_dir`.
        self._prefix = os.fsencode(settings.cache_dir or "")
        if settings.cache_dir is not None:
            self._disk = DiskStore(settings.cache_dir, settings.cache_limit_gb)
        elif not has_jpegs:
            self._required_bytes *= _MIN_CACHED_FRACTION

    @property
    def has_disk_store(self) -> bool:
        return self._disk is not None

    def copy_for_remote_images(self) -> Self:
        """A copy whose `cache_dir` holds encoded bytes, which are smaller, in place of pixels."""
        caches = copy.copy(self)
        caches.remote = RemoteCache(self._disk)
        caches._disk = None
        return caches

    def is_enabled(self, reduction: int = 1) -> bool:
        """Whether pixels at 1 / `reduction` are cached at all."""
        return self._disk is not None or self._fits_memory(reduction)

    def has_capacity(self, size: int, reduction: int = 1) -> bool:
        """Whether `size` more bytes of pixels would be stored."""
        on_disk = self._disk is not None and not self._disk.is_full
        return on_disk or (self._fits_memory(reduction) and self.memory.has_capacity(size))

    def get(self, key: bytes, reduction: int = 1, rows: slice = ALL_ROWS) -> Entry | None:
        fits_memory = self._fits_memory(reduction)
        entry = self.memory.get(self._prefix + key) if fits_memory else None
        if entry or self._disk is None:
            return entry
        if not fits_memory or self.memory.is_full:
            return self._disk.get(key, rows)
        if entry := self._disk.get(key):
            self.memory.put(self._prefix + key, entry.pixels, entry.metadata)
        return entry

    def get_metadata(self, key: bytes, reduction: int) -> Entry | None:
        """The entry, with no rows unless they are in memory."""
        if self._disk is None or self._fits_memory(reduction):
            return self.get(key, reduction, NO_ROWS)
        entry = self.memory.get(b"metadata " + key)  # or each sample would open its file twice
        if entry is None and (entry := self._disk.get(key, NO_ROWS)):
            self.memory.put(b"metadata " + key, entry.pixels, entry.metadata)
        return entry

    def put(
        self, key: bytes, pixels: np.ndarray, metadata: Metadata = NO_METADATA, reduction: int = 1
    ) -> None:
        if self._fits_memory(reduction):
            self.memory.put(self._prefix + key, pixels, metadata)
        if self._disk is not None:
            self._disk.put(key, pixels, metadata)

    def _fits_memory(self, reduction: int) -> bool:
        return self._required_bytes < self.memory.capacity * reduction**2
