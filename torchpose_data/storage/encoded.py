"""Encoded images that the user holds in memory, or in a lazy sequence such as an Arrow column."""

import hashlib
from collections.abc import Buffer, Mapping
from typing import Any

import numpy as np

from ..core.limits import MAX_IMAGE_FILE_BYTES
from .location import StorageError, Store


def get_encoded_bytes(value: Any) -> bytes | None:
    """The bytes in a buffer, an Arrow scalar or Hugging Face's `{"bytes": ...}`; otherwise None."""
    value = value.as_py() if hasattr(value, "as_py") else value
    value = value.get("bytes") if isinstance(value, Mapping) else value
    is_pixels = isinstance(value, np.ndarray) and (value.ndim, value.dtype) != (1, np.uint8)
    return bytes(value) if isinstance(value, Buffer) and not is_pixels else None


class EncodedStore(Store):
    """The key "3" is `items[3]`, which is fetched on each use.

    A version is a hash of the content, so cache entries hold in any run and at any index.

    Args:
        root: names an item in messages, with "{}" for its index.
    """

    def __init__(self, root: str, items: Any) -> None:
        self.root = root
        self._items = items
        self._last_item = ("", b"", b"")  # key, data, version; a read follows `get_version`

    def format_key(self, key: str) -> str:
        return self.root.replace("{}", key)

    def is_same(self, other: Store) -> bool:
        return isinstance(other, EncodedStore) and other._items is self._items

    def get_version(self, key: str) -> bytes:
        return self._load_item(key)[1]

    def get_size(self, key: str) -> int:
        return len(self._load_item(key)[0])

    def read_range(self, key: str, start: int, stop: int | None) -> tuple[bytes, bytes]:
        data, version = self._load_item(key)
        return data[start:stop], version

    def _load_item(self, key: str) -> tuple[bytes, bytes]:
        if (item := self._last_item)[0] != key:
            name = self.format_key(key)
            if (data := get_encoded_bytes(value := self._items[int(key)])) is None:
                raise StorageError(f"{name}: expected encoded bytes; got {value!r:.100}")
            if len(data) > MAX_IMAGE_FILE_BYTES:
                limit = f"the limit of {MAX_IMAGE_FILE_BYTES:,}"
                raise StorageError(f"{name}: its {len(data):,} bytes are past {limit}")
            version = b"bytes " + hashlib.sha256(data).hexdigest().encode()
            item = self._last_item = key, data, version
        return item[1:]
