"""The one buffer that carries a batch to the device."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

ALIGNMENT = 64  # bytes, of every array in the buffer

Allocate = Callable[[int], np.ndarray]  # returns that many uninitialized bytes


class Region(NamedTuple):
    """The location of an array in the buffer."""

    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def view(self, buffer: Tensor) -> Tensor:
        stop = self.start + math.prod(self.shape) * self.dtype.itemsize
        return buffer[self.start : stop].view(self.dtype).view(self.shape)


class BufferWriter:
    """Appends to a byte array, which it replaces by a larger one when necessary."""

    def __init__(self, allocate: Allocate, capacity: int) -> None:
        self._allocate = allocate
        self.array = allocate(capacity)
        self.size = 0

    def reserve(self, byte_count: int) -> None:
        """Make room for `byte_count` more bytes after aligning. Invalidates earlier views."""
        required = self.size + ALIGNMENT + byte_count
        if required > len(self.array):
            larger = self._allocate(1 << required.bit_length())
            larger[: self.size] = self.array[: self.size]
            self.array = larger

    def append_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> tuple[int, np.ndarray]:
        """The offset of a new array, and a view of it that is valid until the next append."""
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        self.reserve(byte_count)
        start = self.size + -self.size % ALIGNMENT
        self.size = start + byte_count
        return start, np.ndarray(shape, dtype, self.array, start)

    def append(self, values: np.ndarray) -> Region:
        """Copy `values`. An array of records becomes one row of int32 words for each."""
        if values.dtype.names:
            values = values.view(np.int32).reshape(len(values), values.itemsize // 4)
        start, array = self.append_empty(values.shape, values.dtype)
        array[...] = values
        return Region(start, values.shape, torch.from_numpy(array).dtype)
