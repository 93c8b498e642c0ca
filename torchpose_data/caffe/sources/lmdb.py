"""The LMDBs of OpenPose and of the single-person CPM layer, as a source."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from ...core.errors import ConfigError, DataError
from ...images.reader import DecodedImage
from ...rendering.plan import LazyMask
from ...skeleton.file_format import load_skeleton
from ...skeleton.model import Skeleton
from ...skeleton.presets import COCO, MPII
from ...sources.base import Record, Source, Statistics
from ...sources.conversions import get_origin, to_instances
from ..formats import cpm_record
from ..formats.cpm_record import METADATA_PLANE, MISS_PLANE, SKELETON_FILE, Metadata
from ..formats.datum import read_datum
from ..formats.lmdb_reader import LmdbReader, find_lmdb_file

_RECORDS_TO_COUNT_JOINTS = 64
_HAS_VALIDATION = (
    "it has records marked isValidation, and an LMDB is read whole, as in Caffe; to train without "
    "them, `build` it again, which holds them out"
)
_METADATA_ROWS = 24  # enough for three other people; more are read as they are reached


class RecordImage(DecodedImage):
    """The colour planes of a record, which need no decoding."""

    def __init__(self, planes: np.ndarray, database: LmdbReader, index: int) -> None:
        super().__init__(planes[:3].transpose(1, 2, 0))
        self._database = database
        self._index = index

    def __str__(self) -> str:
        return "the image"

    def identity(self) -> bytes:
        return b"%d %s" % (self._index, self._database.identity)


class PersonDatabase(Source):
    """Each record holds an image, its main person and the others in it.

    Call `use_skeleton` before reading records, since they do not store their joint count.
    """

    is_centred = True
    has_image_ids = False
    class_names = ("person",)
    is_validated = True

    def __init__(self, path: str | Path) -> None:
        self.database = LmdbReader(path)
        cpm_record.validate_supported(self.database)
        first = cpm_record.read_first_datum(self.database)
        if not cpm_record.is_record(first):
            raise DataError(f"{self.where(0)}: {cpm_record.make_not_record_error(first)}")
        self.dataset_name = cpm_record.read_dataset_name(first)
        self.planes = first.channels
        self.saved_skeleton = load_saved_skeleton(path)

    def __repr__(self) -> str:
        return self.database.name

    def __len__(self) -> int:
        return len(self.database)

    def use_skeleton(
        self, skeleton: Skeleton | None, default: Skeleton, joint_count: int | None = None
    ) -> None:
        """Use `skeleton`, else the one saved with the database, else `default`."""
        skeleton_path = self.database.file.with_name(SKELETON_FILE)
        saved = self.saved_skeleton
        if self.dataset_name.endswith(cpm_record.CUSTOM_MARK) and not (skeleton or saved):
            raise DataError(
                f"{self.database.name}: was built with custom joints, but {skeleton_path} is "
                "missing; copy that file with the database, or give the same `skeleton`"
            )
        # `skeleton` may select some of a preset's joints by name, from a database of all of them.
        if skeleton and not saved:
            presets = (p for p in (COCO, MPII) if {*skeleton.stored} < {*p.stored})
            saved = next((p for p in presets if len(p.stored) == joint_count), None)
        if skeleton and saved:
            skeleton = skeleton.stored_as(saved.stored)
        self.skeleton = skeleton or saved or default
        self.joint_count = joint_count or len(self.skeleton.stored)

    def validate_joint_count(self) -> None:
        if self.joint_count != len(self.skeleton.stored):
            raise ConfigError(
                f"np_in_lmdb: got {self.joint_count}, but the skeleton has "
                f"{len(self.skeleton.stored)} stored joints; omit it, or correct `skeleton`"
            )

    def record(self, i: int) -> Record:
        planes = self._read_planes(i)
        if len(planes) <= MISS_PLANE < self.planes:
            raise DataError(f"it has 4 channels, and the first has {self.planes}; build it again")
        metadata = cpm_record.read_metadata(planes[METADATA_PLANE], self.joint_count)
        if not any(metadata.joints[0, -1].tolist()):
            self._validate_joint_count(metadata)
        mask = LazyMask(lambda: planes[MISS_PLANE]) if len(planes) > MISS_PLANE else None
        image = RecordImage(planes, self.database, i)
        size = planes.shape[1:]
        image_id = metadata.annolist_index
        origin = get_origin(metadata.dataset)
        return Record(image, to_instances(metadata), image_id, size, mask, metadata, origin, image)

    def where(self, i: int) -> str:
        return self.database.where(i)

    def identity(self, i: int) -> bytes:
        return bytes(self.database.get_value(i))

    def prefetch(self, records: list[int]) -> None:
        """Prefetch the Datum header and trailer of all `records`, and then their metadata."""
        self.is_on_disk = self.database.is_on_disk()
        if not self.is_on_disk:
            return
        for i in records:
            self.database.prefetch(i, 0, 32)
            self.database.prefetch(i, len(self.database.get_value(i)) - 1, 1)
        for i in records:
            with suppress(DataError):  # reported when the record is planned
                self._prefetch_planes(i, [METADATA_PLANE], 0, _METADATA_ROWS)

    def prefetch_rows(self, i: int, top: int, bottom: int) -> None:
        self._prefetch_planes(i, [0, 1, 2, MISS_PLANE], top, bottom)

    def release_record(self, i: int) -> None:
        self.database.release(i)  # or the whole database would count as this process's memory

    def examine(self, i: int) -> Statistics:
        metadata = cpm_record.read_metadata(self._read_planes(i)[METADATA_PLANE], self.joint_count)
        marked_count = int(metadata.is_validation)
        counts = Statistics({("count", "validation records"): marked_count})
        counts["count", "other people"] = len(metadata.joints) - 1
        return counts + Statistics({("note", _HAS_VALIDATION): marked_count})

    def _prefetch_planes(self, i: int, planes: list[int], top: int, bottom: int) -> None:
        datum = read_datum(self.database.get_value(i))
        if not datum.data:  # floats, which are read whole
            self.database.prefetch(i)
        for plane in planes if datum.data else ():
            start = datum.data_offset + (plane * datum.height + top) * datum.width
            self.database.prefetch(i, start, (bottom - top) * datum.width)

    def _read_planes(self, i: int) -> np.ndarray:
        return cpm_record.read_record_planes(read_datum(self.database.get_value(i)))

    def _validate_joint_count(self, metadata: Metadata) -> None:
        """A zero joint is either missing, as in MPII, or padding after the stored joints."""
        preset = MPII if metadata.dataset.startswith("MPI") else COCO
        if self.joint_count != len(preset.stored) and self._used_joint_count < self.joint_count:
            raise cpm_record.make_joint_count_error(self.joint_count, self._used_joint_count)

    @cached_property
    def _used_joint_count(self) -> int:
        used = np.zeros(self.joint_count, bool)
        for i in range(0, len(self), max(len(self) // _RECORDS_TO_COUNT_JOINTS, 1)):
            with suppress(DataError):
                plane = self._read_planes(i)[METADATA_PLANE]
                used |= cpm_record.read_metadata(plane, self.joint_count).joints.any(axis=(0, 2))
        return len(np.trim_zeros(used, "b"))


def load_saved_skeleton(database: str | Path) -> Skeleton | None:
    """Return the skeleton that `build` saved with `database`, or None."""
    file = find_lmdb_file(database).with_name(SKELETON_FILE)
    return load_skeleton(file) if os.path.exists(file) else None
