"""The manifest of an export (export.yaml), and the interface of its storage formats."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np

from ....core.errors import ConfigError, DataError
from ....storage.text.yaml_file import read_yaml
from ..prototxt.syntax import dump_prototxt

MANIFEST_FILE = "export.yaml"
VERSION = 1
ExportFormat = Literal["hdf5", "lmdb", "binaryproto"]
Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
# An identifier: it becomes a file's name, so it has no ASCII but letters, digits and _.
TopName = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00-/:-@\[-^`{-\x7f]{1,200}\Z")]
Shape = Annotated[tuple[Count, ...], msgspec.Meta(max_length=31)]
Blobs = dict[str, np.ndarray]
DATA_LAYER_FILE = "data_layer.prototxt"


class Manifest(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: int = VERSION
    format: ExportFormat
    gzip: bool
    release: str  # of torchpose-data; another may draw different samples from the same settings
    dataset: str  # the name of its class
    split: str
    seed: int
    samples: Count
    batch_size: Count
    samples_per_file: Count
    # In the layer's order, with the shapes of the first sample.
    tops: Annotated[dict[TopName, Shape], msgspec.Meta(min_length=1)]

    def allows_shape(self, top: str, shape: tuple[int, ...]) -> bool:
        """Return whether `shape` is valid for one sample of `top`."""
        first = self.tops[top]
        if 0 in shape:
            return False
        # Caffe reshapes for each batch of an LMDB, but only once for HDF5.
        if self.format == "hdf5" or self.batch_size > 1 or len(first) != 3:
            return shape == first
        return len(shape) == 3 and shape[:1] == first[:1]


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_FILE
    if not path.is_file():
        raise DataError(
            f"{directory} has no {MANIFEST_FILE}; expected the directory of a finished export"
        )
    try:
        content = read_yaml(path)
    except ConfigError as error:
        raise DataError(str(error)) from None
    version = content.get("version") if isinstance(content, dict) else None
    if version != VERSION:
        raise DataError(
            f"{path}: found version {version!r:.80}, but this release reads version {VERSION}; "
            "upgrade torchpose-data, or export again"
        )
    try:
        return msgspec.convert(content, Manifest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise DataError(f"{path}: {error}; revert the edit, or export again") from None


def pad_channels(blob: np.ndarray, channels: int | None) -> np.ndarray:
    """Return `blob`, padded with zeros to `channels` along axis 1."""
    if channels is None or channels == blob.shape[1]:
        return blob
    padded = np.zeros((len(blob), channels, *blob.shape[2:]), np.float32)
    padded[:, : blob.shape[1]] = blob
    return padded


class Store(ABC):
    """The files of one export. It keeps none open, so it is picklable and fork-safe."""

    max_batch_values: ClassVar[int] = 2**31 - 1  # Caffe counts a blob's values in an int
    max_samples: ClassVar[int] = 2**31 - 1

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self.directory = directory
        self.manifest = manifest

    @staticmethod
    @abstractmethod
    def get_samples_per_file(samples: int, batch_size: int, sample_bytes: int) -> int: ...

    @staticmethod
    @abstractmethod
    def estimate_bytes(value: np.ndarray, manifest: Manifest) -> float:
        """Return the approximate size on disk of one top of one sample."""

    @staticmethod
    def check_path(directory: Path) -> str | None:
        """Return why Caffe could not read files in `directory`, or None."""
        return None

    @abstractmethod
    def write(self, batches: Iterable[Blobs]) -> None:
        """All batches but the last are full. Channels that a batch lacks are stored as zeros."""

    def write_caffe_files(self, final_directory: Path) -> None:  # noqa: B027
        """Write the files that point Caffe to the data at `final_directory`."""

    @abstractmethod
    def validate_complete(self) -> None:
        """Raise a DataError if a file is missing."""

    @abstractmethod
    def _read_rows(self, file_index: int, rows: list[int]) -> list[Blobs]:
        """Read some samples of one file."""

    def read(self, indices: Sequence[int]) -> list[Blobs]:
        """Return copies of the tops of each sample. Consecutive indices share an open file."""
        rows_per_file = self.manifest.samples_per_file
        samples = []
        for file_index, run in groupby(indices, lambda index: index // rows_per_file):
            samples += self._read_rows(file_index, [index % rows_per_file for index in run])
        return samples

    def _write_layers(self, layers: list[dict[str, Any]]) -> None:
        text = dump_prototxt({"layer": layers})
        (self.directory / DATA_LAYER_FILE).write_text(text, encoding="utf-8")

    @property
    def _file_indices(self) -> range:
        return range(-(-self.manifest.samples // self.manifest.samples_per_file))

    def _count_rows(self, file_index: int) -> int:
        rows_per_file = self.manifest.samples_per_file
        return min(rows_per_file, self.manifest.samples - file_index * rows_per_file)

    def _validate_files(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if not path.is_file():
                raise DataError(f"{path} is missing; copy the whole export, or export again")

    def _validate_shape(self, location: object, top: str, shape: Shape, rows: int) -> None:
        if shape[:1] != (rows,) or not self.manifest.allows_shape(top, shape[1:]):
            raise DataError(
                f"{location}: `{top}` is {shape}, but {MANIFEST_FILE} says "
                f"{(rows, *self.manifest.tops[top])}; export again"
            )
