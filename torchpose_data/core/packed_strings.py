"""String lists that forked workers share without copying, and that pickle quickly."""

from array import array
from collections.abc import Iterable, Sequence
from typing import overload

import numpy as np


class PackedStrings(Sequence[str]):
    """A read-only list of strings, held as one buffer and an array of offsets.

    Reading an ordinary list writes to each string's reference count, which makes a forked worker
    copy the page that it is on.
    """

    def __init__(self, strings: Iterable[str]) -> None:
        # surrogatepass: file names that are not valid UTF-8 reach Python as lone surrogates.
        self._text = bytearray()
        ends = array("q", [0])
        for string in strings:
            self._text += string.encode("utf-8", "surrogatepass")
            ends.append(len(self._text))
        self._offsets = np.array(ends)

    @property
    def sizes(self) -> np.ndarray:
        """The byte count of each string."""
        return np.diff(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[i] for i in position]
        start, end = self._offsets.item(position), self._offsets.item(position + 1)
        return self._text[start:end].decode("utf-8", "surrogatepass")


def pack_ids(ids: Sequence[int | str]) -> np.ndarray | PackedStrings:
    """Pack ids for sharing with forked workers: as integers if all are, otherwise as strings."""
    if all(type(value) is int and abs(value) < 2**63 for value in ids):
        return np.array(ids, np.int64)
    return PackedStrings(map(str, ids))
