"""One BlobProto for each top and batch, for `caffe.io.blobproto_to_array`."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ....core.limits import MAX_BLOB_BYTES
from ..blob_file import read_blob, write_blob
from .store import Blobs, Manifest, Store

_BLOCK_BYTES = 4096


class BinaryprotoStore(Store):
    max_batch_values = (MAX_BLOB_BYTES - 1024) // 4

    @staticmethod
    def get_samples_per_file(samples: int, batch_size: int, sample_bytes: int) -> int:
        return batch_size

    @staticmethod
    def estimate_bytes(value: np.ndarray, manifest: Manifest) -> float:
        return value.nbytes + _BLOCK_BYTES / manifest.batch_size

    def write(self, batches: Iterable[Blobs]) -> None:
        for top in self.manifest.tops:
            (self.directory / top).mkdir()
        for file_index, batch in enumerate(batches):
            for top, values in batch.items():
                channels = self.manifest.tops[top][0] if values.ndim > 1 else None
                write_blob(self._get_path(top, file_index), values, channels=channels)

    def validate_complete(self) -> None:
        tops = self.manifest.tops
        self._validate_files(self._get_path(top, n) for n in self._file_indices for top in tops)

    def _read_rows(self, file_index: int, rows: list[int]) -> list[Blobs]:
        stored = {top: self._map_blob(top, file_index) for top in self.manifest.tops}
        return [{top: np.array(values[row]) for top, values in stored.items()} for row in rows]

    def _map_blob(self, top: str, file_index: int) -> np.ndarray:
        path = self._get_path(top, file_index)
        values = read_blob(path, use_mmap=True)
        self._validate_shape(path, top, values.shape, self._count_rows(file_index))
        return values

    def _get_path(self, top: str, file_index: int) -> Path:
        return self.directory / top / f"{file_index:07d}.binaryproto"
