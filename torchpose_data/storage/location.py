"""Locations that are not local paths: archive members, objects behind URLs, and encoded bytes.

A plain `str` is always a local path. Only a `Location` reaches a store, and only the user's own
settings create a store, so a URL inside an annotation file is never contacted.
"""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any, Self

import numpy as np

from ..core.errors import DataError
from ..core.packed_strings import PackedStrings


class StorageError(DataError):
    """A failed request or an unusable archive. The message is complete, and names the location."""


class Store(ABC):
    """A tree of objects. A key is a normalized relative path; "" is the root.

    A read of a missing key raises FileNotFoundError, and any other failure StorageError.
    """

    root: str  # for messages; it holds no credentials
    is_remote = False

    @abstractmethod
    def get_version(self, key: str) -> bytes: ...

    @abstractmethod
    def get_size(self, key: str) -> int: ...

    @abstractmethod
    def read_range(self, key: str, start: int, stop: int | None) -> tuple[bytes, bytes]: ...

    def format_key(self, key: str) -> str:
        return f"{self.root}/{key}" if key else self.root

    def is_same(self, other: "Store") -> bool:
        """Whether locations in the two stores are the same object if their texts are equal."""
        return True

    def list_keys(self, directory: str) -> list[str]:
        """The keys of all objects under `directory`, at any depth."""
        return []

    def is_directory(self, key: str) -> bool:
        return False


class Location(str):
    """A key in a store. It has the parts of `pathlib.Path` that annotation readers use."""

    store: Store
    key: str

    def __new__(cls, store: Store, key: str = "") -> Self:
        location = super().__new__(cls, store.format_key(key))
        location.store = store
        location.key = key
        return location

    def __reduce__(self) -> tuple[Any, ...]:
        return Location, (self.store, self.key)

    def __eq__(self, other: object) -> bool:
        is_equal = str.__eq__(self, other) is True
        return is_equal and (not isinstance(other, Location) or self.store.is_same(other.store))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __truediv__(self, name: str) -> "Location":
        key = posixpath.normpath(posixpath.join(self.key, name))
        return Location(self.store, "" if key == "." else key)

    @property
    def is_outside(self) -> bool:
        """Whether `key` is absolute or leaves the root. Such a location is never read."""
        return f"{self.key}/".startswith("../") or self.key.startswith("/")

    @property
    def parent(self) -> "Location":
        return Location(self.store, posixpath.dirname(self.key))

    @property
    def name(self) -> str:
        return posixpath.basename(self)

    @property
    def stem(self) -> str:
        return PurePosixPath(self).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self).suffix

    def with_suffix(self, suffix: str) -> "Location":
        return self.parent / f"{self.stem}{suffix}"

    def absolute(self) -> "Location":
        return self

    def get_store(self) -> Store:
        """`store`, for a read of `key`."""
        if self.is_outside:
            raise StorageError(
                f"{self.key}: is outside {self.store.root}; give names that are relative to it"
            )
        return self.store


class PackedLocations(Sequence[str]):
    """Local paths and `Location`s in a few objects, as `PackedStrings` holds strings."""

    def __init__(self, locations: Iterable[str]) -> None:
        store_indices: dict[Store | None, int] = {}
        indices = []
        keys = []
        for location in locations:
            store = location.store if isinstance(location, Location) else None
            indices.append(store_indices.setdefault(store, len(store_indices)))
            keys.append(location.key if isinstance(location, Location) else location)
        self.stores = list(store_indices)  # None for local paths
        self._store_indices = np.array(indices, np.min_scalar_type(len(self.stores)))
        self._keys = PackedStrings(keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        key = self._keys[index]
        store = self.stores[self._store_indices.item(index)]
        return key if store is None else Location(store, key)
