"""Files for Caffe's HDF5Data layer, which loads each one entirely."""

import os
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import groupby
from math import prod
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from ....core.errors import DataError
from .store import Blobs, Manifest, Store, pad_channels

LIST_FILE = "files.txt"
FILE_BYTES = 2**28
_GZIP_LEVEL = 1
_CHUNK_BYTES = 2**16  # small samples are compressed together


class Hdf5Store(Store):
    @staticmethod
    def get_samples_per_file(samples: int, batch_size: int, sample_bytes: int) -> int:
        """Prefer a multiple of `batch_size`, so that few batches span two files."""
        max_count = max(FILE_BYTES // sample_bytes, 1)
        return min(max_count - max_count % batch_size or max_count, samples)

    @staticmethod
    def estimate_bytes(value: np.ndarray, manifest: Manifest) -> float:
        return min(len(_deflate(value)), value.nbytes) if manifest.gzip else value.nbytes

    @staticmethod
    def check_path(directory: Path) -> str | None:
        if len(os.fsencode(directory / LIST_FILE).split()) > 1:
            return "Caffe's HDF5Data layer splits file paths at every space"
        return None

    def write(self, batches: Iterable[Blobs]) -> None:
        tops = self.manifest.tops
        with ThreadPoolExecutor() as executor:
            for file_index, segments in groupby(self._split_batches(batches), itemgetter(0)):
                with _create_file(self._get_path(file_index)) as file:
                    datasets = {top: self._create_dataset(file, top, file_index) for top in tops}
                    for _, row, blobs in segments:
                        for top, values in blobs.items():
                            _write_rows(datasets[top], row, values, executor)

    def write_caffe_files(self, final_directory: Path) -> None:
        with open(self.directory / LIST_FILE, "wb") as file:
            for file_index in self._file_indices:
                file.write(os.fsencode(final_directory / self._get_path(file_index).name) + b"\n")
        source = {"source": final_directory / LIST_FILE, "batch_size": self.manifest.batch_size}
        layer = {"name": "data", "type": "HDF5Data", "top": list(self.manifest.tops)}
        self._write_layers([layer | {"hdf5_data_param": source | {"shuffle": False}}])

    def validate_complete(self) -> None:
        self._validate_files(map(self._get_path, self._file_indices))

    def _read_rows(self, file_index: int, rows: list[int]) -> list[Blobs]:
        import h5py

        path = self._get_path(file_index)
        try:
            with h5py.File(path, "r", locking=False) as file:
                datasets = {top: file[top] for top in self.manifest.tops}
                for top, values in datasets.items():
                    is_array = isinstance(values, h5py.Dataset) and values.dtype == "<f4"
                    if not is_array or not values.shape:
                        raise DataError(f"{path}: `{top}` is not a float32 array; export again")
                    self._validate_shape(path, top, values.shape, self._count_rows(file_index))
                return [{top: np.asarray(datasets[top][row]) for top in datasets} for row in rows]
        except (OSError, KeyError, RuntimeError) as error:
            raise DataError(f"{path}: cannot be read: {error}; copy or export it again") from None

    def _get_path(self, file_index: int) -> Path:
        return self.directory / f"{file_index:07d}.h5"

    def _split_batches(self, batches: Iterable[Blobs]) -> Iterator[tuple[int, int, Blobs]]:
        """Split the batches at file boundaries. Yield each part's file index, row and blobs."""
        rows_per_file = self.manifest.samples_per_file
        written_count = 0
        for batch in batches:
            count = len(batch["data"])
            start = 0
            while start < count:
                file, row = divmod(written_count + start, rows_per_file)
                stop = min(count, start + rows_per_file - row)
                yield file, row, {top: values[start:stop] for top, values in batch.items()}
                start = stop
            written_count += count

    def _create_dataset(self, file: Any, top: str, file_index: int) -> Any:
        size = self._count_rows(file_index)
        shape = self.manifest.tops[top]
        options = {}
        if self.manifest.gzip:
            # A chunk that two batches shared would be compressed twice.
            max_rows = min(max(_CHUNK_BYTES // (4 * prod(shape)), 1), size)
            rows = next(n for n in range(max_rows, 0, -1) if self.manifest.batch_size % n == 0)
            options = {"chunks": (rows, *shape), "compression": _GZIP_LEVEL}
        return file.create_dataset(top, (size, *shape), "<f4", **options)


@contextmanager
def _create_file(path: Path) -> Iterator[Any]:
    import h5py

    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_libver_bounds(h5py.h5f.LIBVER_V18, h5py.h5f.LIBVER_V18)  # readable by any Caffe
    access.set_file_locking(False, True)  # network file systems may lack locks
    # No buffers: if a full disk fails their flush, HDF5 ends the process with a segfault.
    access.set_sieve_buf_size(0)
    access.set_cache(0, 0, 0, 0)
    file = h5py.File(h5py.h5f.create(bytes(path), fapl=access))
    try:
        yield file
    except BaseException:
        with suppress(OSError, RuntimeError):  # the first error names the cause
            file.close()
        raise
    file.close()


def _write_rows(dataset: Any, first_row: int, values: np.ndarray, executor: Executor) -> None:
    if dataset.chunks and dataset.chunks[0] == 1:  # HDF5 itself would compress on one core
        padded = pad_channels(values, dataset.shape[1]) if values.ndim > 1 else values
        for row, chunk in enumerate(executor.map(_deflate, padded), first_row):
            dataset.id.write_direct_chunk((row, *[0] * (values.ndim - 1)), chunk)
    else:  # omitted channels stay a hole in the file, which reads as zeros
        dataset[(slice(first_row, first_row + len(values)), *map(slice, values.shape[1:]))] = values


def _deflate(values: np.ndarray) -> bytes:
    return zlib.compress(np.ascontiguousarray(values, "<f4").data, _GZIP_LEVEL)
