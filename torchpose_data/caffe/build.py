"""`build`: OpenPose's LMDB, from annotations and images."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ..annotations.load import open_sources
from ..annotations.merge import unify_joints
from ..annotations.pose_records import MainPersonThresholds, PoseRecords
from ..annotations.settings import AnnotationSettings, AnnotationsLike, AnnotationSource
from ..annotations.weights import get_weighted_rows
from ..core.errors import ConfigError, DataError, escape_text
from ..core.settings.model import FilePath, required, setting, settings_model
from ..core.settings.validation import build_settings, takes_settings
from ..images.reader import ImageReader
from ..images.settings import ImageSettings
from ..skeleton.extra_limbs import add_extra_limbs
from ..skeleton.file_format import load_skeleton, save_skeleton
from ..skeleton.model import Skeleton
from ..skeleton.presets import OPENPOSE_PRESETS, is_openpose_skeleton
from ..storage.files import is_file, map_locations
from ..tools.output import find_paths, resolve_path, stage_directory, validate_replaceable
from ..tools.parallel import PENDING_TASKS_PER_THREAD, get_thread_count, parallel_map
from ..tools.progress import format_size, show_progress
from .formats.cpm_record import CUSTOM_MARK, MAX_OTHER_PEOPLE, SKELETON_FILE, write_record
from .formats.lmdb_writer import MAX_RECORDS, write_lmdb

_AS_DATASET = "As CPMDataset's."
_MAX_LISTED_PATHS = 5
_MAX_PENDING_BYTES = 2**29  # of records queued for writing
_BYTES_PER_TASK = 2**21
_PAGE_BYTES = 4096  # a record fills whole pages


@settings_model
class BuildSettings(AnnotationSettings):
    out: FilePath = required("The database's directory.", kw_only=False)
    phase: Literal["train", "val", "test"] = setting(
        "train", "The split to write, if the sources have splits or images are held out."
    )
    skeleton: Skeleton | str | Path | dict[str, Any] | None = setting(None, _AS_DATASET)
    min_joints: int | None = setting(None, _AS_DATASET)
    min_area: float | None = setting(None, _AS_DATASET)
    min_separation: float | None = setting(None, _AS_DATASET)
    white_level: float | None = setting(None, _AS_DATASET)
    shuffle: bool = setting(True, "Whether to write the records in a random order.")
    seed: Annotated[int, Field(ge=0)] = setting(0, "The seed of that order.")
    limit: Annotated[int, Field(ge=1)] | None = setting(
        None, "The maximum record count; the first records after shuffling are written."
    )
    workers: int | None = setting(None, "The decoding thread count; by default, one per core.")
    overwrite: bool = setting(False, "Whether to replace a database that was built earlier.")
    show: bool = setting(True, "Whether to print the size and a progress bar, on stderr.")

    def __post_init__(self) -> None:
        if self.class_by == "identity":
            raise ConfigError("class_by: an LMDB's records have no classes; remove it")


class _Buffer:
    """Reusable memory for one record. New pages would cost half as much as decoding."""

    _bytes = np.empty(0, np.uint8)

    def get_bytes(self, size: int) -> np.ndarray:
        if size > len(self._bytes):
            self._bytes = np.empty(size, np.uint8)
        return self._bytes[:size]


class _RecordEncoder:
    """Encodes the records of one source. Thread-safe.

    Args:
        names: the annotations' joints, with the database's names.
        stored: the same joints, in the database's order.
    """

    def __init__(
        self, records: PoseRecords, names: Sequence[str], stored: Sequence[str], reader: ImageReader
    ) -> None:
        self.records = records
        self.annotations = records.annotations
        self._reader = reader
        self._is_custom = all(tuple(stored) != p.stored for p in OPENPOSE_PRESETS.values())
        self._columns = [names.index(name) for name in stored]

    def validate_rows(self, rows: np.ndarray) -> None:
        """Run the cheap checks before the build starts."""
        images = np.unique(self.records.images[rows]).tolist()
        references = map(self.annotations.image_table.references.__getitem__, images)
        paths = [reference for reference in references if isinstance(reference, str)]
        exists = map_locations(is_file, paths, paths)
        if missing := [path for path, is_found in zip(paths, exists, strict=True) if not is_found]:
            raise DataError(
                f"{self.annotations.source}: {len(missing):,} of its {len(paths):,} images are "
                f"missing; check --images (images=). The first were expected at:",
                *(f"  {path}" for path in missing[:_MAX_LISTED_PATHS]),
            )
        instances = np.diff(self.annotations.starts)[self.records.images[rows]]
        for row in rows[instances > 1 + MAX_OTHER_PEOPLE].tolist():
            if len(self.records.metadata(row).joints) > 1 + MAX_OTHER_PEOPLE:
                self.encode_record(row, _Buffer(), True, 0, 1)  # raises

    def encode_record(
        self, row: int, buffer: _Buffer, has_six_planes: bool, number: int, total: int
    ) -> memoryview:
        """Caffe needs equal plane counts, so with `has_six_planes` MPII gets an empty mask_all."""
        metadata = self.records.metadata(row)
        image = self.records.images.item(row)
        joints = metadata.joints[:, self._columns]
        name = metadata.dataset.encode("ascii", "replace").decode()
        name = name[:8] + CUSTOM_MARK if self._is_custom else name
        metadata = metadata._replace(dataset=name, joints=joints, number=number, total=total)
        try:
            size = metadata.height, metadata.width
            pixels = self._reader.open(self.annotations.images[image], size).pixels()
            mask_all = self.annotations.all_mask(image)
            if mask_all is None and has_six_planes:
                mask_all = np.zeros(size, np.uint8)
            mask_miss = self.annotations.miss_mask(image)
            return write_record(buffer.get_bytes, pixels, metadata, mask_miss, mask_all)
        except DataError as error:
            image_id = self.annotations.image_id(image)
            raise DataError(f"{self.annotations.source}, image {image_id}: {error}") from None


@dataclass(frozen=True)
class BuildReport:
    """What `build_lmdb` returns. Printing it gives a summary.

    Attributes:
        path: the database's directory.
        records: the record count.
        size: in bytes.
        skeleton: the skeleton that CPMLmdbDataset will use, including any extra limbs.
        notes: for each source, what was written, and what was skipped and why.

    Example:
        >>> tpd.build_lmdb("demo/val.json", "lmdb", limit=3, show=False).skeleton.num_parts
        56
    """

    path: Path
    records: int
    size: int
    skeleton: Skeleton
    notes: tuple[str, ...]

    def __str__(self) -> str:
        skeleton = self.skeleton
        limbs = f"{len(skeleton.drawn_limbs)} limbs"
        limbs += f" and {len(skeleton.extra_limbs)} extra limbs" if skeleton.extra_limbs else ""
        summary = f"{self.path}: {self.records:,} records, {format_size(self.size)}"
        parts = f"{len(skeleton.joints)} joints, {limbs}, num_parts {skeleton.num_parts}"
        return "\n".join([*self.notes, escape_text(f"{summary}; {parts}")])


@settings_model
class _Sources:
    sources: AnnotationSource


@takes_settings(BuildSettings)
def build_lmdb(sources: AnnotationsLike, settings: BuildSettings) -> BuildReport:
    """Write the database that CPMLmdbDataset and Caffe's CPMData read.

    Args:
        sources: annotations in any format that the datasets read, or a list of them.

    Returns:
        The database's path, size and skeleton, and a summary of each source.

    Example:
        >>> tpd.build_lmdb("demo/val.json", "lmdb", limit=3, show=False).records
        3
    """
    sources = build_settings(_Sources, sources=sources).sources
    out = resolve_path(settings.out)
    thread_count = get_thread_count(settings.workers)
    inputs = find_paths([sources, settings.images, settings.masks])
    validate_replaceable(out, settings.overwrite, inputs, "data.mdb")  # before a large file is read
    encoders, stored_skeleton = _open_encoders(sources, settings)
    order = _order_records(encoders, settings)
    selections = [(source, order[order[:, 0] == n, 1]) for n, source in enumerate(encoders)]
    for source, rows in selections:
        source.validate_rows(rows)
    images = [(source.annotations, source.records.images[rows]) for source, rows in selections]
    has_six_planes = any(len(i) and part.all_mask(i[0]) is not None for part, i in images)
    pixel_counts = np.concatenate([part.sizes[indices].prod(1) for part, indices in images])
    sizes = pixel_counts * (5 + has_six_planes) + _PAGE_BYTES
    with (
        stage_directory(
            out,
            overwrite=settings.overwrite,
            expected_bytes=int(sizes.sum()),
            inputs=inputs,
            marker="data.mdb",
            show=settings.show,
        ) as directory,
        _encode_records(encoders, order, has_six_planes, int(sizes.max()), thread_count) as records,
    ):
        save_skeleton(stored_skeleton, directory / SKELETON_FILE)
        write_lmdb(directory, show_progress(records, len(order), "records", settings.show))
    notes = tuple(_summarize_source(source, rows) for source, rows in selections)
    size = (out / "data.mdb").stat().st_size
    return BuildReport(out, len(order), size, add_extra_limbs(stored_skeleton), notes)


def _encode_records(
    encoders: list[_RecordEncoder],
    order: np.ndarray,
    has_six_planes: bool,
    max_record_bytes: int,
    thread_count: int,
) -> AbstractContextManager[Iterator[memoryview]]:
    """Each record is valid until the next is requested."""
    records_per_task = max(_BYTES_PER_TASK // max_record_bytes, 1)
    pending_count = min(
        PENDING_TASKS_PER_THREAD * thread_count, max(_MAX_PENDING_BYTES // max_record_bytes, 2)
    )
    buffers = [_Buffer() for _ in range(pending_count * records_per_task)]

    def encode(number: int) -> memoryview:
        source, row = order[number].tolist()
        buffer = buffers[number % len(buffers)]
        return encoders[source].encode_record(row, buffer, has_six_planes, number, len(order))

    return parallel_map(encode, range(len(order)), thread_count, pending_count, records_per_task)


def _open_encoders(
    sources: AnnotationsLike, settings: BuildSettings
) -> tuple[list[_RecordEncoder], Skeleton]:
    requested = load_skeleton(settings.skeleton) if settings.skeleton else None
    files = open_sources(sources, settings, settings.phase, True, requested)
    parts = unify_joints(files, requested)
    source_skeleton = parts[0].skeleton(requested)
    stored_skeleton = _reorder_for_caffe(source_skeleton)
    rule = {key: getattr(settings, key) for key in MainPersonThresholds._fields}
    has_unselected = not all(file.chosen for file in files)
    image_settings = build_settings(
        ImageSettings, memory_limit_gb=0, white_level=settings.white_level
    )
    encoders = []
    for file, part in zip(files, parts, strict=True):
        file_rule = {} if file.chosen and has_unselected else rule
        records = PoseRecords(part, requested or file.skeleton(), **file_rule)
        reader = ImageReader(image_settings, settings.exif, part.images, part.sizes)
        if settings.phase != "train" and reader.white_level and not settings.white_level:
            raise ConfigError(
                f"white_level: required for 16-bit or float images with phase={settings.phase!r}; "
                "pass the same value, such as 4095, for the training database"
            )
        encoders.append(
            _RecordEncoder(records, source_skeleton.stored, stored_skeleton.stored, reader)
        )
    return encoders, stored_skeleton


def _reorder_for_caffe(skeleton: Skeleton) -> Skeleton:
    """Caffe's layer identifies a preset's joints by index."""
    for preset in OPENPOSE_PRESETS.values():
        if is_openpose_skeleton(skeleton) and set(preset.stored) <= set(skeleton.stored):
            return skeleton.stored_as(list(dict.fromkeys([*preset.stored, *skeleton.stored])))
    return skeleton


def _order_records(encoders: list[_RecordEncoder], settings: BuildSettings) -> np.ndarray:
    """Return (records, 2): the source index of each record, and its row in that source."""
    counts = [len(source.records) for source in encoders]
    order = np.c_[np.repeat(range(len(counts)), counts), np.hstack(list(map(np.arange, counts)))]
    if settings.phase == "train":
        order = order[get_weighted_rows(order[:, 0], settings.source_weights)]
    if settings.shuffle:
        # NumPy keeps this generator's stream the same in every release.
        rng = np.random.RandomState(np.random.MT19937(settings.seed))
        order = order[rng.permutation(len(order))]
    order = order[: settings.limit]
    if len(order) > MAX_RECORDS:
        raise ConfigError(
            f"{len(order):,} records exceed the {MAX_RECORDS:,} that a database holds; set limit"
        )
    return order


def _summarize_source(source: _RecordEncoder, rows: np.ndarray) -> str:
    annotations = source.annotations
    unique_count = len(np.unique(rows))
    repeat_count = len(rows) - unique_count
    repeats = f", of which {repeat_count:,} are repeats" if repeat_count else ""
    skipped = source.records.dropped | {"limit": len(source.records) - unique_count}
    counts = ", ".join(f"{count:,} ({reason})" for reason, count in skipped.items() if count)
    lines = [f"left out: {counts}"] if counts else []
    lines += [*annotations.notes, *(f"not read: {text}" for text in annotations.unread)]
    first = f"{annotations.source}: {len(rows):,} records{repeats}"
    return escape_text(first, *(f"  {line}" for line in lines))
