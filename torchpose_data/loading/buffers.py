"""Pooled memory for batches: page faults on new memory cost more than rendering the samples.

A buffer is reused only when no array or tensor views it, in this process or in its parent.
"""

import math
import os
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..images.caching.shared_file import create_anonymous_file

FREE, LEASED, DETACHED = range(3)  # a shared buffer's state; DETACHED: the parent keeps it
HEADER_BYTES = 64  # holds the state, and keeps what follows aligned for vector stores
SMALL_BYTES = 2**15  # below this, malloc and pickle are faster
_SAMPLE_BYTES = 2**22  # a buffer up to this size most likely holds one sample, not a batch
_MAX_IDLE_BYTES = 2**29
_MIN_IDLE_BUFFERS = 8
_MAX_IDLE_REQUESTS = 512
_MAX_SHARED = 256  # each shared buffer keeps a file descriptor open
_MAX_SHARED_IN_USE = 64  # beyond this, the worker's own code is collecting batches

Layout = tuple[tuple[int, ...], str]  # an array's shape and typestr


class Buffer:
    """Private memory, or an anonymous file that is deleted when its last user closes it."""

    def __init__(self, size: int, shared: bool) -> None:
        self.size = size
        self.idle_since = 0
        if shared:
            descriptor = create_anonymous_file("torchpose-batch")
            weakref.finalize(self, os.close, descriptor)
            os.ftruncate(descriptor, HEADER_BYTES + size)
            self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
            self.memory = map_buffer(self.path, size)
            self.token = os.urandom(8)  # distinguishes an earlier buffer with the same path
        else:
            memory = np.empty(2 * HEADER_BYTES + size, np.uint8)
            self.memory = memory[-memory.ctypes.data % HEADER_BYTES :]
            self.memory[0] = FREE
        self.address = self.memory.ctypes.data + HEADER_BYTES


def map_buffer(path: str, size: int) -> np.ndarray:
    # Unlike mmap.mmap, this keeps no file descriptor open.
    return torch.from_file(path, shared=True, size=HEADER_BYTES + size, dtype=torch.uint8).numpy()


class Lease:
    """The base of an array on a buffer. Every view keeps it alive, then `on_release` runs."""

    # Calls `on_release` without a Python frame: a KeyboardInterrupt in a finaliser is lost.
    __del__ = property(attrgetter("on_release"))

    def __init__(self, owner: Any, address: int, layout: Layout, on_release: Callable[[], Any]):
        self.owner = owner
        self.on_release = on_release
        interface = {"data": (address, False), "shape": layout[0], "typestr": layout[1]}
        self.__array_interface__ = interface | {"version": 3}


class _Pool:
    """Idle buffers. No lock, since a finaliser may run at any time; list calls are atomic."""

    def __init__(self) -> None:
        self._idle: list[Buffer] = []
        self._request_count = 0

    def _add_idle(self, buffer: Buffer) -> None:
        buffer.idle_since = self._request_count
        self._idle.append(buffer)

    def _acquire_idle(self, size: int) -> Buffer | None:
        """An idle buffer that fits `size`. If there is none, stale buffers are evicted."""
        self._request_count += 1
        for buffer in self._idle[::-1]:
            if size <= buffer.size <= 2 * size and buffer.memory[0] == FREE:
                with suppress(ValueError):  # another thread removed it
                    self._idle.remove(buffer)
                    return buffer
        for buffer in self._idle[:]:
            # A large buffer expires sooner: batches are requested less often than samples.
            max_age = _MAX_IDLE_REQUESTS // (1 if buffer.size <= _SAMPLE_BYTES else 16)
            is_stale = self._request_count - buffer.idle_since > max_age
            if buffer.memory[0] == DETACHED or (buffer.memory[0] == FREE and is_stale):
                with suppress(ValueError):
                    self._idle.remove(buffer)
        return None


class PrivatePool(_Pool):
    """Memory that stays in this process."""

    def __init__(self) -> None:
        super().__init__()
        # Released buffers, large and small separately. Those beyond `maxlen` are freed.
        self._released: tuple[deque[Buffer], ...] = deque(maxlen=16), deque(maxlen=128)

    def allocate(self, layout: Layout, size: int) -> np.ndarray:
        if any(self._released):
            self._reclaim_buffers()
        buffer = self._acquire_idle(size) or Buffer(size, shared=False)
        on_release = partial(self._released[size <= _SAMPLE_BYTES].append, buffer)
        return np.asarray(Lease(buffer, buffer.address, layout, on_release))

    def close(self) -> None:
        """Free the idle buffers now, and each of the others when its lease is released."""
        self._idle.clear()
        for released in self._released:
            deque.__init__(released, maxlen=0)

    def _reclaim_buffers(self) -> None:
        idle_bytes = sum([buffer.size for buffer in self._idle])
        for released in self._released:
            with suppress(IndexError):  # another thread removed it
                while released:
                    buffer = released.pop()
                    if idle_bytes < _MAX_IDLE_BYTES or len(self._idle) < _MIN_IDLE_BUFFERS:
                        idle_bytes += buffer.size
                        self._add_idle(buffer)


class SharedPool(_Pool):
    """A worker's memory that its parent can map."""

    def __init__(self) -> None:
        super().__init__()
        self.in_use: dict[int, Buffer] = {}  # by address

    def allocate(self, layout: Layout, size: int) -> np.ndarray | None:
        """None if the pool has `_MAX_SHARED` buffers and none is free."""
        buffer = self._acquire_idle(size)
        if buffer is None and len(self._idle) + len(self.in_use) >= _MAX_SHARED:
            return None
        buffer = buffer or Buffer(size, shared=True)
        self.in_use[buffer.address] = buffer
        on_release = partial(self._reclaim_buffer, buffer)
        return np.asarray(Lease(buffer, buffer.address, layout, on_release))

    def _reclaim_buffer(self, buffer: Buffer) -> None:
        del self.in_use[buffer.address]
        self._add_idle(buffer)


_get_private_pool = cache(PrivatePool)
_get_shared_pool = cache(SharedPool)


def get_shared_pool() -> SharedPool | None:
    """This worker's pool; None outside a worker, or if its parent could not map the memory."""
    return _get_shared_pool() if get_worker_info() is not None and _can_share_buffers() else None


def allocate_array(shape: tuple[int, ...], dtype: np.dtype, *, outgoing: bool) -> np.ndarray:
    """An uninitialised array. In a worker, an `outgoing` one reaches the parent without a copy."""
    size = math.prod(shape) * dtype.itemsize
    if size < SMALL_BYTES:
        return np.empty(shape, dtype)
    if outgoing and (pool := get_shared_pool()) and len(pool.in_use) < _MAX_SHARED_IN_USE:
        array = pool.allocate((shape, dtype.str), size)
        if array is not None:
            return array
    return _get_private_pool().allocate((shape, dtype.str), size)


def as_tensor(array: np.ndarray, **metadata: object) -> torch.Tensor:
    """A tensor that views `array`. `get_storage_metadata` reads `metadata`."""
    tensor = torch.from_numpy(array)
    # Sharing or queueing a tensor moves it to new memory, but not a NumPy view taken earlier.
    # So the old memory must live as long as the tensor's storage does.
    get_storage_metadata(tensor).update(metadata, array=array)
    return tensor


def get_storage_metadata(tensor: torch.Tensor) -> dict[str, Any]:
    return vars(tensor.untyped_storage())


def release_idle_memory() -> None:
    """Free this process's idle private buffers."""
    _get_private_pool().close()
    _get_private_pool.cache_clear()


@cache
def _can_share_buffers() -> bool:
    """Whether the parent can open our descriptors. If not, torch copies through /dev/shm."""
    try:
        # If /proc belongs to another pid namespace, the path names another process's file.
        if os.readlink("/proc/self") != str(os.getpid()):
            return False
        Buffer(0, shared=True)
    except (OSError, RuntimeError, AttributeError):  # not Linux, or forbidden
        return False
    return os.stat("/proc/self/fd").st_uid == os.geteuid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_private_pool.cache_clear)
    os.register_at_fork(after_in_child=_get_shared_pool.cache_clear)
