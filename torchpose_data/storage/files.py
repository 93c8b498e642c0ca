"""The storage interface, through which every image's bytes are read.

A location is a `str`: a local path, or a `Location` in an archive, behind a URL or in memory.
"""

import io
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from ..core.errors import DataError
from ..core.limits import MAX_IMAGE_FILE_BYTES
from .file_identity import get_file_identity
from .local import open_regular
from .location import Location, PackedLocations, StorageError

AnyPath = Path | Location
MAX_CONCURRENT_REQUESTS = 64  # in each process
_HEADER_BYTES = 2**15


def get_version(location: str) -> bytes:
    """A cache key that changes when the content at `location` does; empty if there is none."""
    if not isinstance(location, Location):
        return get_file_identity(location)
    try:
        return b"" if location.is_outside else location.store.get_version(location.key)
    except FileNotFoundError:
        return b""


def read_range(location: str, start: int = 0, stop: int | None = None) -> tuple[bytes, bytes]:
    """The bytes from `start` up to `stop` or the end, and the version that they belong to."""
    if isinstance(location, Location):
        return location.get_store().read_range(location.key, start, stop)
    with open_regular(location, MAX_IMAGE_FILE_BYTES if stop is None else None) as file:
        version = get_file_identity(location, os.fstat(file.fileno()))
        file.seek(start)
        return file.read(-1 if stop is None else stop - start), version


def get_size(location: str) -> int:
    if isinstance(location, Location):
        return location.get_store().get_size(location.key)
    return os.path.getsize(location)


def open_file(location: str | Path) -> BinaryIO:
    """A buffered, seekable file, for a parser that reads only part of it."""
    if isinstance(location, Location):
        return io.BufferedReader(_RangeReader(location), _HEADER_BYTES)
    return io.BufferedReader(open_regular(location))  # type: ignore[type-var]


def list_files(root: AnyPath, suffixes: tuple[str, ...]) -> list[str]:
    """The sorted non-hidden files under `root` that have one of the lower-case `suffixes`."""
    if not isinstance(root, Location):
        return _list_local_files(root, suffixes)
    keys = [] if root.is_outside else root.store.list_keys(root.key)
    visible = (key for key in keys if "/." not in f"/{key}"[len(root.key) :])
    return [Location(root.store, key) for key in sorted(visible) if key.lower().endswith(suffixes)]


def is_file(location: str | Path) -> bool:
    if isinstance(location, Location):
        return bool(get_version(location))
    return os.path.isfile(location)


def is_directory(location: str | Path) -> bool:
    if isinstance(location, Location):
        return not location.is_outside and location.store.is_directory(location.key)
    return os.path.isdir(location)


def is_remote(location: object) -> bool:
    return isinstance(location, Location) and location.store.is_remote


def has_remote(locations: Sequence[object]) -> bool:
    """Of a lazy sequence, which has one root, only the first item is inspected."""
    if isinstance(locations, PackedLocations):
        return any(store and store.is_remote for store in locations.stores)
    is_lazy = not isinstance(locations, list | tuple)
    return any(map(is_remote, islice(locations, 1 if is_lazy else None)))


def path_exists(location: str | Path) -> bool:
    """Also true for a broken symlink, so that reading it raises."""
    return is_file(location) if isinstance(location, Location) else os.path.lexists(location)


def to_location(path: str | Path) -> str:
    return path if isinstance(path, str) else os.fspath(path)


def to_absolute(location: str | Path) -> AnyPath:
    return location if isinstance(location, Location) else Path(os.path.abspath(location))


def join_location(directory: str | Path, name: str) -> str:
    return directory / name if isinstance(directory, Location) else os.path.join(directory, name)


def map_locations[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], locations: Sequence[object]
) -> Iterator[Result]:
    """`function` of each item: concurrently, if it waits for requests to remote `locations`."""
    if not has_remote(locations):
        yield from map(function, items)
        return
    chunk_size = 16 * MAX_CONCURRENT_REQUESTS  # bounds the memory of pending futures
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as executor:
        for start in range(0, len(items), chunk_size):
            yield from executor.map(function, items[start : start + chunk_size])


class _RangeReader(io.RawIOBase):
    def __init__(self, location: Location) -> None:
        self._location = location
        self._offset = 0
        self._version = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += get_size(self._location)
        self._offset = offset + self._offset * (whence == os.SEEK_CUR)
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._read_until(self._offset + len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._read_until(None)

    def _read_until(self, stop: int | None) -> bytes:
        data, version = read_range(self._location, self._offset, stop)
        if data and self._version not in (b"", version):
            raise StorageError(f"{self._location}: changed while it was read; try again")
        self._version = version
        self._offset += len(data)
        return data


def _list_local_files(root: Path, suffixes: tuple[str, ...]) -> list[str]:
    """Follows symlinks, and reads each directory once."""
    paths: list[str] = []
    # A symlink to an ancestor of `root` would include the other splits.
    visited = {str(parent) for path in (root, root.resolve()) for parent in path.parents}
    queue = deque([str(root)])
    while queue:
        directory = queue.popleft()
        if (real_path := os.path.realpath(directory)) in visited or not os.path.isdir(real_path):
            continue
        visited.add(real_path)
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            raise DataError(f"{directory}: cannot list this directory: {error.strerror}") from None
        for entry in entries:
            if entry.name.startswith("."):  # including the "._x.jpg" that macOS adds to archives
                continue
            if os.path.isdir(entry):
                # Symlinks go last, so that a directory keeps the name that its labels use.
                (queue.append if entry.is_symlink() else queue.appendleft)(entry.path)
            elif entry.name.lower().endswith(suffixes):
                paths.append(entry.path)
    return sorted(paths)
