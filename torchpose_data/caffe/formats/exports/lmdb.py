"""One database of float Datums for each top, for as many of Caffe's Data layers."""

import mmap
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ....core.errors import DataError
from ..datum import encode_packed_datum_header, read_datum
from ..lmdb_reader import LmdbReader
from ..lmdb_writer import MAX_RECORDS, LmdbWriter
from ..prototxt.syntax import EnumValue
from .store import Blobs, Manifest, Store

_RECORD_BYTES = 48  # the key, the sizes and LMDB's own entry


class _TopWriter:
    """Reuses one message buffer, so that its zero channels are written only once."""

    def __init__(self, database: LmdbWriter, first_shape: tuple[int, ...]) -> None:
        self._database = database
        self._first_shape = first_shape
        self._header = b""
        self._message = memoryview(b"")

    def append_rows(self, blob: np.ndarray) -> None:
        # A Datum has exactly three axes, so a top with any other number is stored flat.
        first = self._first_shape
        shape = (first[0], *blob.shape[2:]) if len(first) == 3 else (prod(first), 1, 1)
        if (header := encode_packed_datum_header(shape)) != self._header:
            self._header = header
            self._message = memoryview(bytearray(header + bytes(4 * prod(shape))))
        rows = np.ascontiguousarray(blob, "<f4").reshape(len(blob), -1).view(np.uint8)
        values = self._message[len(header) : len(header) + rows.shape[1]]
        for row in rows:
            values[:] = row.data
            self._database.append(self._message)


class LmdbStore(Store):
    max_samples = MAX_RECORDS

    @staticmethod
    def get_samples_per_file(samples: int, batch_size: int, sample_bytes: int) -> int:
        return samples

    @staticmethod
    def estimate_bytes(value: np.ndarray, manifest: Manifest) -> float:
        size = value.nbytes + _RECORD_BYTES
        page = mmap.PAGESIZE
        return page / (page // size) if size < page // 2 else -(-size // page) * page

    def write(self, batches: Iterable[Blobs]) -> None:
        with ExitStack() as stack:
            writers = {}
            for top, shape in self.manifest.tops.items():
                database = stack.enter_context(LmdbWriter(self.directory / top, sync=False))
                writers[top] = _TopWriter(database, shape)
            for batch in batches:
                for top, values in batch.items():
                    writers[top].append_rows(values)

    def write_caffe_files(self, final_directory: Path) -> None:
        groups = (self._build_layers(top, final_directory) for top in self.manifest.tops)
        self._write_layers([layer for group in groups for layer in group])

    def validate_complete(self) -> None:
        for database in self._databases.values():
            if len(database) != self.manifest.samples:
                raise DataError(
                    f"{database.name} holds {len(database):,} records, but the export has "
                    f"{self.manifest.samples:,} samples; export again"
                )

    def _read_rows(self, file_index: int, rows: list[int]) -> list[Blobs]:
        start = file_index * self.manifest.samples_per_file
        return [{top: self._read_values(top, start + r) for top in self._databases} for r in rows]

    @cached_property
    def _databases(self) -> dict[str, LmdbReader]:
        return {top: LmdbReader(self.directory / top) for top in self.manifest.tops}

    def _read_values(self, top: str, index: int) -> np.ndarray:
        database = self._databases[top]
        location = database.where(index)
        database.prefetch(index)
        try:
            planes = read_datum(database.get_value(index)).get_planes()
        except DataError as error:
            raise DataError(f"{location}: {error}") from None
        values = planes.astype(np.float32, copy=False)
        if len(shape := self.manifest.tops[top]) != 3 and values.size == prod(shape):
            values = values.reshape(shape)
        self._validate_shape(location, top, (1, *values.shape), 1)
        return values

    def _build_layers(self, top: str, final_directory: Path) -> list[dict[str, Any]]:
        """Return a Data layer, followed by a Reshape layer if the top is stored flat."""
        shape = self.manifest.tops[top]
        name = top if len(shape) == 3 else f"{top}.datum"
        source = {"source": final_directory / top, "batch_size": self.manifest.batch_size}
        data_param = source | {"backend": EnumValue("LMDB")}
        layer = {"name": name, "type": "Data", "top": name, "data_param": data_param}
        reshape = {"name": top, "type": "Reshape", "bottom": name, "top": top}
        reshape_param = {"reshape_param": {"shape": {"dim": [-1, *shape]}}}
        return [layer] if name == top else [layer, reshape | reshape_param]
