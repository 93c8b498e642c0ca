"""The members of a zip file, a tar file or several shards, read by range and never extracted."""

import errno
import io
import os
import posixpath
import zlib
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..core.limits import MAX_IMAGE_FILE_BYTES, MAX_TEXT_BYTES
from ..core.packed_strings import PackedStrings
from . import archive_formats as formats
from .files import AnyPath, get_size, get_version, has_remote, map_locations, read_range
from .local import open_regular
from .location import Location, StorageError, Store

ARCHIVE_SUFFIXES = tuple(".zip .tar .tgz .tbz2 .txz .tar.gz .tar.bz2 .tar.xz .tar.zst".split())
_REMOTE_TAR_BLOCK_BYTES = 2**22  # headers are spread over a tar, and each request has a latency
_UNSUPPORTED = {formats.ENCRYPTED: "is encrypted", formats.SPARSE: "is a sparse file"}


class _Members(NamedTuple):
    keys: PackedStrings  # sorted; equal keys are in different shards
    table: np.ndarray  # a row for each, as `list_members` gives
    shards: np.ndarray  # the index of each one's archive


class ArchiveStore(Store):
    """The archives at `locations` as one tree. They are listed here, and workers get the result."""

    def __init__(self, root: str, locations: Sequence[str]) -> None:
        self.root = root
        self.is_remote = has_remote(locations)
        self._locations = locations
        self._versions = list(map_locations(get_version, locations, locations))
        for location, version in zip(locations, self._versions, strict=True):
            if not version:
                raise StorageError(f"{location}: no such archive; check the path")
        self._members = _list_shards(tuple(locations), tuple(self._versions))

    def get_version(self, key: str) -> bytes:
        return self._format_version(self._find_member(key), key)

    def get_size(self, key: str) -> int:
        return self._members.table.item(self._find_member(key), formats.SIZE)

    def read_range(self, key: str, start: int, stop: int | None) -> tuple[bytes, bytes]:
        index = self._find_member(key)
        shard = self._members.shards.item(index)
        offset, stored_size, size, method, crc = self._members.table[index].tolist()
        name = f"{self._locations[shard]}/{key}"
        limit = MAX_TEXT_BYTES if key.lower().endswith(".json") else MAX_IMAGE_FILE_BYTES
        if (largest := max(size, stored_size)) > limit:
            raise StorageError(f"{name}: its {largest:,} bytes are past the limit of {limit:,}")
        stop = size if stop is None else min(stop, size)
        if start >= stop:
            data = b""
        elif method == formats.STORED:
            data = self._read_shard(shard, offset + start, offset + stop, name)
        elif method == formats.DEFLATED:
            data = _inflate(self._read_shard(shard, offset, offset + stored_size, name), stop)
            data = data[start:]
        else:
            reason = _UNSUPPORTED.get(method, f"uses compression method {method}")
            raise StorageError(f"{name}: {reason}; pack it again, stored or deflated")
        is_verifiable = len(data) == size and crc != formats.NO_CRC
        if len(data) < stop - start or (is_verifiable and zlib.crc32(data) != crc):
            raise StorageError(f"{name}: is damaged (wrong size or CRC); copy the archive again")
        return data, self._format_version(index, key)

    def list_keys(self, directory: str) -> list[str]:
        return self._members.keys[slice(*self._find_directory(directory))]

    def is_directory(self, key: str) -> bool:
        return bool(range(*self._find_directory(key)))

    def find_top_directory(self) -> str:
        keys = self._members.keys
        top = keys[0].partition("/")[0] if keys else ""
        return top if self._find_directory(top) == (0, len(keys)) else ""

    def _find_directory(self, key: str) -> tuple[int, int]:
        keys = self._members.keys
        if not key:
            return 0, len(keys)
        return bisect_left(keys, f"{key}/"), bisect_left(keys, f"{key}0")  # "0" follows "/"

    def _find_member(self, key: str) -> int:
        keys = self._members.keys
        index = bisect_left(keys, key)
        match_count = keys[index : index + 2].count(key)
        if not match_count:
            raise FileNotFoundError(errno.ENOENT, "no such member")
        if match_count > 1:
            first, second = (self._locations[i] for i in self._members.shards[index : index + 2])
            raise StorageError(f"{key}: is in both {first} and {second}; give each its own name")
        return index

    def _format_version(self, index: int, key: str) -> bytes:
        return self._versions[self._members.shards.item(index)] + os.fsencode(f" member {key}")

    def _read_shard(self, shard: int, start: int, stop: int, name: str) -> bytes:
        try:
            data, version = read_range(self._locations[shard], start, stop)
        except OSError as error:
            raise StorageError(f"{name}: cannot read the archive ({error.strerror})") from None
        except StorageError as error:
            raise StorageError(f"{name}: {error}") from None
        if version != self._versions[shard]:
            raise StorageError(f"{name}: the archive changed during this run; start it again")
        return data


def enter_top_directory(path: AnyPath) -> AnyPath:
    """`path` under the only directory of its archive, as when a directory was archived."""
    if isinstance(path, Location) and isinstance(path.store, ArchiveStore):
        top = path.store.find_top_directory()
        if not f"{path.key}/".startswith(f"{top}/"):
            return Location(path.store, top) / path.key
    return path


def _inflate(data: bytes, size: int) -> bytes:
    """At most `size` bytes, however far `data` would inflate; empty if it is corrupt."""
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, size)
    except zlib.error:
        return b""


@lru_cache(maxsize=4)  # format detection, training and validation open the same archives
def _list_shards(locations: tuple[str, ...], versions: tuple[bytes, ...]) -> _Members:
    pairs = list(zip(locations, versions, strict=True))
    listings = list(map_locations(lambda pair: _list_shard(*pair), pairs, locations))
    keys = [key for shard_keys, _ in listings for key in shard_keys]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    shards = np.repeat(np.arange(len(listings), dtype=np.int32), [len(t) for _, t in listings])
    table = np.concatenate([table for _, table in listings])
    return _Members(PackedStrings(map(keys.__getitem__, order)), table[order], shards[order])


def _list_shard(location: str, version: bytes) -> tuple[list[str], np.ndarray]:
    is_zip = location.lower().endswith(".zip")
    try:
        if isinstance(location, Location):
            blocks = _BlockReader(location, version, 0 if is_zip else _REMOTE_TAR_BLOCK_BYTES)
            names, table = formats.list_members(blocks.read, get_size(location), is_zip)
        else:
            with io.BufferedReader(open_regular(location), 4096) as file:  # type: ignore[type-var]
                names, table = formats.list_members(
                    lambda start, stop: (file.seek(start), file.read(stop - start))[1],
                    file.seek(0, os.SEEK_END),
                    is_zip,
                )
    except (formats.ArchiveFormatError, OSError) as error:
        raise StorageError(f"{location}: {getattr(error, 'strerror', None) or error}") from None
    # As in extraction, a later member replaces an earlier one of the same name.
    rows = {_normalize_name(name): row for row, name in enumerate(names)}
    rows.pop("", None)
    return list(rows), table[list(rows.values())]


def _normalize_name(name: str) -> str:
    """The key of a member; "" if it is outside the archive, or is macOS's metadata."""
    key = posixpath.normpath(name).lstrip("/")
    is_metadata = key.startswith(("__MACOSX/", "._")) or key == ".DS_Store"
    return "" if is_metadata or f"{key}/".startswith(("../", "./")) else key


class _BlockReader:
    """Reads at least `block_size` bytes with each request, all of one `version`."""

    def __init__(self, location: str, version: bytes, block_size: int) -> None:
        self._location = location
        self._version = version
        self._block_size = block_size
        self._start = 0
        self._block = b""

    def read(self, start: int, stop: int) -> bytes:
        if start < stop and not self._start <= start <= stop <= self._start + len(self._block):
            end = max(stop, start + self._block_size)
            self._block, version = read_range(self._location, start, end)
            self._start = start
            if self._block and version != self._version:
                raise formats.ArchiveFormatError("changed while it was listed; try again")
        return self._block[start - self._start : stop - self._start]
