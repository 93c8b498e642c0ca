"""An LMDB's values as views of its file.

Reading parses the file's index directly, because the `lmdb` package: touches every page of a value,
where a sample needs about a third; crashes with a signal on a truncated or corrupt file; and allows
one handle per database and process, which forked workers inherit.
"""

import mmap
import os
import struct
import sys
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import DataError
from ...storage.file_identity import get_file_identity
from ...storage.local import open_regular

_MAX_CALLS_WITHOUT_IO = 4
_META_PAGES_BYTES = 8192  # the two header pages; every write changes one of them
MAGIC = 0xBEEFC0DE
_BRANCH, _LEAF = 1, 2
_OVERFLOW_FLAG = 1  # the only node flag in an unnamed database without duplicate keys
_NODE_HEADER = 8
_MAX_DEPTH = 32
# magic, version, page size; of the main tree: depth, entries, root page; transaction
_META = struct.Struct("<II16xI44x6xH24xQQ8xQ")


def find_lmdb_file(source: str | Path) -> Path:
    """Return the data file, given that file or its directory."""
    return Path(source) / "data.mdb" if Path(source).is_dir() else Path(source)


class LmdbReader:
    """The records of a database, by their index in key order. Picklable and fork-safe."""

    def __init__(self, source: str | Path) -> None:
        self.file = find_lmdb_file(source)
        self.name = str(self.file.parent if self.file.name == "data.mdb" else self.file)
        self._io_count = self._calls_without_io = 0
        self._version: tuple[int, int, bytes] | None = None
        mapping = self._map
        try:
            # Per record: key offset, key size, value offset, value size.
            self._spans = _IndexTree(mapping).read_spans()
        except ValueError as error:
            hint = "download or build it again"
            if self.file.suffix.lower() in (".json", ".yaml", ".yml"):
                hint = "annotations are read by CPMDataset, and converted to an LMDB by `build`"
            raise DataError(f"{self.name}: {error}; {hint}") from None

    def __len__(self) -> int:
        return len(self._spans)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_map"}

    @property
    def identity(self) -> bytes:
        """A cache key for the mapped file, even if its path now refers to another."""
        _ = self._map
        return self._identity

    def where(self, index: int) -> str:
        return f"{self.name}, key {self.get_key(index)}"

    def get_key(self, index: int) -> str:
        start, size = self._spans[index, :2].tolist()
        return self._map[start : start + min(size, 200)].decode(errors="backslashreplace")

    def get_value(self, index: int) -> memoryview:
        """Return a read-only view that keeps the file mapped. Pages are read on access."""
        _, _, start, size = self._spans[index].tolist()
        return memoryview(self._map)[start : start + size]

    def is_on_disk(self) -> bool:
        """Return whether this process recently read from disk, so that `prefetch` helps."""
        io_count = _count_disk_reads()
        self._calls_without_io = 0 if io_count != self._io_count else self._calls_without_io + 1
        self._io_count = io_count
        return self._calls_without_io < _MAX_CALLS_WITHOUT_IO

    def prefetch(self, index: int, start: int = 0, size: int | None = None) -> None:
        """Start an asynchronous read of a byte range of a value."""
        _, _, value_start, value_size = self._spans[index].tolist()
        start = max(0, min(start, value_size))
        size = value_size - start if size is None else min(size, value_size - start)
        _prefetch_pages(self._map, value_start + start, size)

    def release(self, index: int) -> None:
        """Remove a value's pages from this process's resident set. They stay readable."""
        _, _, start, size = self._spans[index].tolist()
        if hasattr(self._map, "madvise") and size:
            page_offset = start % mmap.PAGESIZE
            self._map.madvise(mmap.MADV_DONTNEED, start - page_offset, size + page_offset)

    @cached_property
    def _map(self) -> mmap.mmap:
        """Recreated after unpickling. The pickled index is valid only for the same file."""
        try:
            with open_regular(self.file) as file:
                status = os.fstat(file.fileno())
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise DataError(
                f"{self.file}: {error.strerror}; expected an LMDB's directory or its data.mdb"
            ) from None
        except ValueError:
            raise DataError(f"{self.file}: the file is empty; download or build it again") from None
        if hasattr(mapping, "madvise"):
            mapping.madvise(mmap.MADV_RANDOM)  # readahead would fetch unused planes
        version = status.st_size, status.st_mtime_ns, mapping[:_META_PAGES_BYTES]
        if self._version not in (None, version):
            raise DataError(f"{self.name}: changed since it was opened; recreate the dataset")
        self._version = version
        self._identity = get_file_identity(self.file, status)
        return mapping


def _count_disk_reads() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock


class _PageFormat(NamedTuple):
    page_header: int  # bytes; it ends in 16-bit flags, lower and upper
    node_base: int  # the origin of a page's node offsets
    key_alignment: int


_PAGE_FORMATS = {1: _PageFormat(16, 0, 1), 3: _PageFormat(24, 24, 2)}  # LMDB 0.9 and 1.0


def _prefetch_pages(mapping: mmap.mmap, start: int, size: int) -> None:
    if hasattr(mapping, "madvise"):
        # Linux limits each request to the disk's readahead size, which is often 128 kB.
        for offset in range(start - start % mmap.PAGESIZE, start + size, 2**17):
            mapping.madvise(mmap.MADV_WILLNEED, offset, min(2**17, start + size - offset))


class _IndexTree:
    """LMDB's B+ tree, traversed one level at a time, with bounds checks on every offset."""

    def __init__(self, mapping: mmap.mmap) -> None:
        self.mapping = mapping
        self.bytes = np.frombuffer(mapping, np.uint8)
        self.page_format, first = self._read_meta(0)
        self.page_size = first[0]
        newest = max(first, self._read_meta(self.page_size)[1], key=lambda meta: meta[-1])
        _, self.depth, self.entry_count, self.root, _ = newest
        if not self.entry_count:
            raise ValueError("the database has no records")
        self._validate(512 <= self.page_size <= 2**16 and 0 < self.depth <= _MAX_DEPTH)

    def read_spans(self) -> np.ndarray:
        pages = np.array([min(self.root, len(self.bytes))])
        for _ in range(self.depth - 1):
            pages = self._read_integers(self._find_nodes(pages, _BRANCH), 6)
        nodes = self._find_nodes(pages, _LEAF)
        self._validate(len(nodes) == self.entry_count)
        sizes = self._read_integers(nodes, 4)
        flags = self._read_integers(nodes + 4, 2)
        key_sizes = self._read_integers(nodes + 6, 2)
        keys = nodes + _NODE_HEADER
        if (flags > _OVERFLOW_FLAG).any():
            raise ValueError("it has named databases or repeated keys, which Caffe's never do")
        values = keys + key_sizes + -key_sizes % self.page_format.key_alignment
        is_overflow = flags == _OVERFLOW_FLAG
        overflow_starts = self._get_page_offsets(self._read_integers(values[is_overflow], 6))
        values[is_overflow] = overflow_starts + self.page_format.page_header
        self._validate_bounds(values + sizes)
        return np.stack([keys, key_sizes, values, sizes], axis=1)

    def _read_meta(self, page_start: int) -> tuple[_PageFormat, list[int]]:
        for version, page_format in _PAGE_FORMATS.items():
            offset = page_start + page_format.page_header
            self._validate_bounds(np.array(offset + _META.size))
            magic, actual_version, *meta = _META.unpack_from(self.mapping, offset)
            if (magic, actual_version) == (MAGIC, version):
                return page_format, meta
        raise ValueError("this is not an LMDB of format 0.9 or 1.0 from a 64-bit machine")

    def _find_nodes(self, pages: np.ndarray, page_type: int) -> np.ndarray:
        """Return the offsets of the nodes of `pages`, in order."""
        self._validate(0 < len(pages) == len(np.unique(pages)))
        starts = self._get_page_offsets(pages)
        header, base, _ = self.page_format
        self._validate_bounds(starts + self.page_size)
        if len(starts) * self.page_size < len(self.bytes) // 8:  # else they are most of the file
            for start in starts.tolist():
                _prefetch_pages(self.mapping, start, self.page_size)
        else:
            _prefetch_pages(self.mapping, 0, len(self.bytes))
        self._validate((self._read_integers(starts + header - 6, 1) == page_type).all())
        counts = (self._read_integers(starts + header - 4, 2) + base - header) // 2
        self._validate(((counts > 0) & (counts <= self.page_size // _NODE_HEADER)).all())
        starts = np.repeat(starts, counts)
        indices = np.arange(len(starts)) - np.repeat(counts.cumsum() - counts, counts)
        offsets = base + self._read_integers(starts + header + 2 * indices, 2)
        self._validate((offsets + _NODE_HEADER <= self.page_size).all())
        return starts + offsets

    def _get_page_offsets(self, pages: np.ndarray) -> np.ndarray:
        self._validate_bounds(pages)  # so that the product cannot overflow
        return pages * self.page_size

    def _read_integers(self, offsets: np.ndarray, size: int) -> np.ndarray:
        self._validate_bounds(offsets + size)
        return sum(self.bytes[offsets + i].astype(np.int64) << 8 * i for i in range(size))  # type: ignore[return-value]

    def _validate_bounds(self, ends: np.ndarray) -> None:
        if (ends > len(self.bytes)).any():
            raise ValueError(
                f"the file is truncated or corrupt: it ends at byte {len(self.bytes):,}, "
                f"but its index points as far as {int(ends.max()):,}"
            )

    def _validate(self, is_valid: bool | np.bool_) -> None:
        if not is_valid:
            raise ValueError("the database's index is corrupt")
