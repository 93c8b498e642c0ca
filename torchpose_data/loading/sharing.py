"""Sends a batch from a worker to its parent: only a handle to its buffer goes through the pipe."""

import multiprocessing
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.reduction import ForkingPickler
from operator import setitem
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import buffers
from .buffers import Layout, Lease, as_tensor

_MAX_LEASES = 64  # for one worker; a parent that holds more is collecting batches, and keeps them
_NO_OP = tuple  # a callable that runs no Python code
_NUMPY_DTYPES = frozenset(torch.from_numpy(np.empty(0, code)).dtype for code in "?bBhHiIqefdFD")


def register_shared_type(sample_type: type[tuple[Any, ...]]) -> None:
    """Make multiprocessing send the tensors of this named tuple as handles."""
    ForkingPickler.register(sample_type, lambda sample: (sample_type, (*map(_to_handle, sample),)))


class SharedList(list[Any]):
    """Unpickles to a built-in list. Its top-level tensors are sent as handles."""


def is_numpy_compatible(value: Any) -> bool:
    """Whether `value` is a tensor that a NumPy array represents exactly."""
    is_tensor = type(value) is Tensor and value.dtype in _NUMPY_DTYPES
    return is_tensor and value.is_cpu and not value.requires_grad and value.layout == torch.strided


class Handle:
    """Unpickles to `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


def _to_handle(value: Any) -> Any:
    """The object to pickle for `value`; `value` itself if torch is to send it."""
    if not is_numpy_compatible(value):
        return value
    array = value.numpy()
    if array.nbytes >= buffers.SMALL_BYTES:
        if (pool := buffers.get_shared_pool()) is None:
            return value
        if buffer := _lease_buffer(pool, array):
            location = os.getpid(), buffer.path, buffer.token, buffer.size
            return Handle(_open_shared_tensor, *location, (array.shape, array.dtype.str))
    return Handle(_rebuild_tensor, array.tobytes(), array.shape, array.dtype.str)


def _lease_buffer(pool: buffers.SharedPool, array: np.ndarray) -> buffers.Buffer | None:
    """The buffer that holds `array` if it can be leased, or else one that holds a copy."""
    buffer = pool.in_use.get(array.ctypes.data)
    if buffer is None or buffer.memory[0] != buffers.FREE or not array.flags.c_contiguous:
        if (copy := pool.allocate((array.shape, array.dtype.str), array.nbytes)) is None:
            return None
        copy[...] = array
        buffer = pool.in_use[copy.ctypes.data]
    buffer.memory[0] = buffers.LEASED
    return buffer


def _rebuild_tensor(data: bytes, shape: tuple[int, ...], typestr: str) -> Tensor:
    return as_tensor(np.frombuffer(data, typestr).reshape(shape).copy())


class _WorkerMappings:
    """The parent's mappings of one worker's buffers, cached to avoid repeated page faults."""

    def __init__(self) -> None:
        self.by_path: dict[str, tuple[bytes, np.ndarray]] = {}  # the token and the memory
        self.leases: set[weakref.ref[Lease]] = set()

    def detach_lease(self, lease: Lease) -> None:
        """Keep the buffer permanently; the worker evicts it from its pool."""
        lease.on_release = _NO_OP
        lease.owner[0] = buffers.DETACHED
        mappings = list(self.by_path.items())
        self.by_path = {path: entry for path, entry in mappings if entry[1] is not lease.owner}

    def pop_leases(self) -> Iterator[Lease]:
        with suppress(KeyError):  # popped, because a pinning thread may be adding more
            while True:
                if lease := self.leases.pop()():
                    yield lease


_mappings_by_pid: dict[int, _WorkerMappings] = {}


def _open_shared_tensor(pid: int, path: str, token: bytes, size: int, layout: Layout) -> Tensor:
    mappings = _mappings_by_pid.get(pid) or _register_worker(pid)
    mapped_token, memory = mappings.by_path.get(path, (None, None))
    if mapped_token != token or memory is None:
        try:
            memory = buffers.map_buffer(path, size)
        except RuntimeError as error:
            time.sleep(0.5)  # an exiting worker's files close first; torch then reports its exit
            raise RuntimeError(f"a batch of DataLoader worker {pid} is lost: {error}") from None
        mappings.by_path[path] = token, memory
    on_release = partial(setitem, memory, 0, buffers.FREE)
    lease = Lease(memory, memory.ctypes.data + buffers.HEADER_BYTES, layout, on_release)
    if len(mappings.leases) < _MAX_LEASES and pid in _mappings_by_pid:
        # Not a WeakSet, whose callback is Python code that would lose a KeyboardInterrupt.
        mappings.leases.add(weakref.ref(lease, mappings.leases.discard))
    else:
        mappings.detach_lease(lease)
    return as_tensor(np.asarray(lease))


def _register_worker(pid: int) -> _WorkerMappings:
    """Cache a worker's mappings for as long as its loader references the worker."""
    mappings = _WorkerMappings()
    for child in multiprocessing.active_children():
        if child.pid == pid:
            _mappings_by_pid[pid] = mappings
            weakref.finalize(child, _mappings_by_pid.pop, pid, None)
    return mappings


def _detach_leases_before_fork() -> None:
    """A forked child inherits the current batches, for a time that its parent cannot know."""
    for mappings in list(_mappings_by_pid.values()):
        for lease in mappings.pop_leases():
            mappings.detach_lease(lease)


def _drop_leases_after_fork() -> None:
    """A child's copy of a batch that arrived during the fork must not free its parent's buffer."""
    for mappings in _mappings_by_pid.values():
        for lease in mappings.pop_leases():
            lease.on_release = _NO_OP
    _mappings_by_pid.clear()


ForkingPickler.register(SharedList, lambda items: (list, ([*map(_to_handle, items)],)))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_detach_leases_before_fork, after_in_child=_drop_leases_after_fork)
