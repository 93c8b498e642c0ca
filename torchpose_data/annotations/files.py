"""The file-system queries of the annotation loaders."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from fnmatch import fnmatchcase
from functools import partial
from hashlib import blake2b, file_digest

from ..storage.files import AnyPath, get_size, is_directory, map_locations, open_file, read_range
from ..storage.location import Location, StorageError

_SAMPLE_BYTES = 4096


def list_directory(directory: AnyPath, pattern: str) -> list[AnyPath]:
    """The sorted entries that match the glob `pattern`; empty if `directory` does not exist."""
    if not isinstance(directory, Location):
        return [*sorted(directory.glob(pattern))]
    keys = directory.store.list_keys(directory.key) if is_directory(directory) else []
    patterns = pattern.split("/")
    paths = sorted(key[len(directory.key) :].lstrip("/").split("/") for key in keys)
    return [
        directory / "/".join(parts)
        for parts in paths
        if len(parts) == len(patterns) and all(map(fnmatchcase, parts, patterns))
    ]


def compute_content_keys(paths: Iterable[str]) -> dict[str, Hashable]:
    """A key for each path, equal only for identical files. An unreadable file equals no other.

    Sizes are compared first, then a block from the middle, so that few files are read in full.
    """
    keys: dict[str, Hashable] = dict.fromkeys(paths)
    for compute_key in (get_size, _hash_middle_block, _hash_file):
        counts = Counter(keys.values())
        tied = [path for path, key in keys.items() if counts[key] > 1]
        results = map_locations(partial(_try_key, compute_key), tied, tied)
        for path, result in zip(tied, results, strict=True):
            keys[path] = path if result is None else (keys[path], result)
    return keys


def _try_key(compute_key: Callable[[str], Hashable], path: str) -> Hashable:
    try:
        return compute_key(path)
    except StorageError:  # a failed request must not change a split
        raise
    except (OSError, ValueError):
        return None


def _hash_middle_block(path: str) -> bytes:
    middle = get_size(path) // 2
    return blake2b(read_range(path, middle, middle + _SAMPLE_BYTES)[0], digest_size=16).digest()


def _hash_file(path: str) -> bytes:
    with open_file(path) as file:
        return file_digest(file, "blake2b").digest()  # type: ignore[call-overload]
