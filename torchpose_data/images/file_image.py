"""A stored image's pixels: from a cache, through a seek index, or by a full decode."""

import itertools

import numpy as np

from ..core.affine import Affine, multiply
from ..core.errors import DataError
from ..storage import files as storage
from .caching.caches import Caches
from .caching.entries import ALL_ROWS
from .depth import WhiteLevel
from .files import EncodedImage, translate_errors
from .jpeg.header import read_coding
from .jpeg.index import Cells, SeekIndex, select_cells
from .jpeg.splice import Box
from .layout import Layout, Patch

REDUCTIONS = (1, 2, 4, 8)
_INDEX = 0  # replaces the reduction in the key of a seek index
# Building an index costs nearly half of a full decode. So for a crop of this fraction of the image:
_EAGER_FRACTION = 0.55  # or less, it is built on the first read;
_MAX_FRACTION = 0.9  # or less, on one read in four, which spreads the cost over epochs.
_index_schedule = itertools.cycle([False, False, False, True])
# The cells under a crop, their box in pixels, and the start and stop of their bytes in the file.
_Selection = tuple[SeekIndex, Cells, Box, int, int]


class FileImage:
    """A `LazyImage` that reads from storage only on a cache miss."""

    def __init__(
        self, location: str, exif: bool, white: WhiteLevel, caches: Caches, prefix: bytes
    ) -> None:
        self._location = location
        self._exif = exif
        self._white = white
        self._caches = caches
        self._prefix = prefix
        self._version = (caches.remote or storage).get_version(location)
        self._encoded: EncodedImage | None = None
        self._prefetched: tuple[int, bytes | memoryview] = 0, b""  # an offset, and the bytes there
        self._selections: dict[tuple[Affine, tuple[int, int], int], _Selection] = {}  # prefetched
        self._loaded: dict[int, np.ndarray] = {}  # full images by their reduction, and the index
        self.layout = self._get_cached_layout() or self._read_encoded().layout

    def pixels(self) -> np.ndarray:
        if cached := self._get_cached(1, ALL_ROWS):
            return cached.pixels
        if _INDEX not in self._loaded and self._get_encoded().jpeg:
            self._build_index()  # detects corruption that libjpeg-turbo ignores
        return self._decode_and_cache(1)

    def decode_patch(self, matrix: Affine, size: tuple[int, int], reduction: int) -> Patch:
        if reduction in self._loaded:
            return Patch(self._loaded[reduction], 0, 0)
        height, width = self.layout.get_reduced_size(reduction)
        if self._caches.is_enabled(reduction):
            _, top, _, bottom = matrix.get_source_window(size, (height, width), 2)
            rows = slice(max(min(top, height - 2), 0), max(bottom, 2))
            if cached := self._get_cached(reduction, rows):
                return cached
            if self._caches.has_capacity(3 * height * width, reduction):
                return Patch(self._decode_and_cache(reduction), 0, 0)
        if selection := self._select_cells(matrix, size, reduction, may_index=True):
            index, cells, box, start, stop = selection
            data = self.read_indexed_bytes(start, stop)
            if data and (stored := index.decode_cells(cells, box, reduction, data, start)):
                return self.layout.orient_patch(stored, reduction)
        return Patch(self._get_encoded().pixels(reduction), 0, 0)

    def prefetch(self, matrix: Affine, size: tuple[int, int], reduction: int) -> None:
        """Read, without decoding them, the bytes that `decode_patch` needs for these arguments."""
        if reduction in self._loaded or self._encoded is not None:
            return
        if selection := self._select_cells(matrix, size, reduction, may_index=False):
            self._selections[matrix, size, reduction] = selection
            *_, start, stop = selection
            self._prefetched = start, self.read_indexed_bytes(start, stop)
        else:
            self._get_encoded()

    def get_seek_index(self) -> SeekIndex | None:
        """For a decoder on a device. None if there can be none, or if pixels go to `cache_dir`."""
        if self._caches.has_disk_store:
            return None
        if _INDEX not in self._loaded:
            if entry := self._caches.memory.get(self._get_key(_INDEX)):
                self._loaded[_INDEX] = entry.pixels
            elif self._get_encoded().jpeg:
                self._build_index()
        buffer = self._loaded.get(_INDEX)
        return None if buffer is None or not buffer.size else SeekIndex(buffer)

    def read_indexed_bytes(self, start: int, stop: int) -> bytes | memoryview:
        """A range of the file that the seek index describes; empty if it has changed since."""
        offset, data = self._prefetched if self._encoded is None else (0, self._encoded.data)
        if offset <= start and stop <= offset + len(data):
            return memoryview(data)[start - offset : stop - offset]
        data, version = self._read_range(start, stop)
        return data if version == self._version else b""

    def _get_region(self, matrix: Affine, size: tuple[int, int], reduction: int) -> Affine | None:
        """The map from the unit square to the visible stored pixels; None if all are visible."""
        height, width = self.layout.get_reduced_size(reduction)
        corners = (matrix.point(x, y) for x in (0, width - 1) for y in (0, height - 1))
        if all(-1 <= x <= size[1] and -1 <= y <= size[0] for x, y in corners):
            return None
        region = multiply(size[1] - 1, size[0] - 1).then(matrix.inverse())
        return self.layout.to_stored(region, reduction)

    def _read_range(self, start: int, stop: int | None) -> tuple[bytes, bytes]:
        with translate_errors(self._location):
            return (self._caches.remote or storage).read_range(self._location, start, stop)

    def _get_key(self, reduction: int) -> bytes:
        return b"%s%d%s" % (self._prefix, reduction, self._version)

    def _get_cached_layout(self) -> Layout | None:
        """Every cache entry of an image has its layout as metadata."""
        for reduction in (1, _INDEX, 2, 4, 8):
            if reduction == _INDEX:
                entry = self._caches.memory.get(self._get_key(_INDEX))
            elif self._caches.is_enabled(reduction):
                entry = self._caches.get_metadata(self._get_key(reduction), reduction)
            else:
                continue
            if entry:
                if len(entry.pixels):
                    self._loaded[reduction] = entry.pixels
                return Layout._make(entry.metadata)
        return None

    def _get_cached(self, reduction: int, rows: slice) -> Patch | None:
        if reduction in self._loaded:
            return Patch(self._loaded[reduction], 0, 0)
        entry = self._caches.get(self._get_key(reduction), reduction, rows)
        return Patch(entry.pixels, 0, entry.top) if entry else None

    def _read_encoded(self) -> EncodedImage:
        data, version = self._read_range(0, None)
        if version != self._version:
            self._version = version
            self._loaded.clear()
            self._selections.clear()
        self._encoded = EncodedImage(data, self._location, exif=self._exif, white=self._white)
        return self._encoded

    def _get_encoded(self) -> EncodedImage:
        encoded = self._encoded or self._read_encoded()
        if encoded.layout != self.layout:
            raise DataError(f"{self._location} changed its size while it was read; try again")
        return encoded

    def _decode_and_cache(self, reduction: int) -> np.ndarray:
        pixels = self._get_encoded().pixels(reduction)
        self._caches.put(self._get_key(reduction), pixels, self.layout, reduction)
        return pixels

    def _select_cells(
        self, matrix: Affine, size: tuple[int, int], reduction: int, may_index: bool
    ) -> _Selection | None:
        """None without an index, or if a full decode would be as fast."""
        if self._selections and (selection := self._selections.get((matrix, size, reduction))):
            return selection
        if (region := self._get_region(matrix, size, reduction)) is None:
            return None
        if may_index and _INDEX not in self._loaded and self._should_index(region, reduction):
            self._build_index()
        if (buffer := self._loaded.get(_INDEX)) is None or not buffer.size:
            return None
        index = SeekIndex(buffer)
        cells = select_cells(index.coding, region, reduction)
        return (
            (index, cells, *index.locate_cells(cells)) if cells.fraction < _MAX_FRACTION else None
        )

    def _should_index(self, region: Affine, reduction: int) -> bool:
        encoded = self._get_encoded()
        if encoded.jpeg is None or (coding := read_coding(encoded.data, encoded.jpeg)) is None:
            return False
        fraction = select_cells(coding, region, reduction).fraction
        can_cache = self._caches.memory.has_capacity(self.layout.height * self.layout.width // 16)
        return fraction < _EAGER_FRACTION or (
            fraction < _MAX_FRACTION and can_cache and next(_index_schedule)
        )

    def _build_index(self) -> None:
        """An empty index is cached too, so that it is not attempted again."""
        index = np.frombuffer(self._get_encoded().seek_index(), np.uint8).reshape(1, -1, 1)
        self._loaded[_INDEX] = index
        self._caches.memory.put(self._get_key(_INDEX), index, self.layout)
