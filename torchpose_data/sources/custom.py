"""Adapters that give a custom `Source` the caches, `val_fraction` and mixing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

import numpy as np

from ..annotations.arrays import to_reference
from ..annotations.images import ImageTable
from ..annotations.joint_layout import JointLayout
from ..annotations.model import Annotations, build_annotations
from ..core.errors import ConfigError, DataError
from ..images.arrays import ArrayFrame
from ..images.reader import ImageRef
from ..storage.encoded import EncodedStore
from ..storage.location import Location
from ..storage.text.json_file import normalize_id
from .base import Record, Source, Statistics, get_categories
from .validation import validate_instances


@dataclass(frozen=True)
class _RecordImages:
    """The `image` of each record, as the source returns it."""

    source: Source

    def __getitem__(self, index: int) -> Any:
        return self.source.record(index).image


@dataclass(frozen=True)
class _RecordFrame:
    """A `Frame` that the source decodes itself, on each read."""

    source: Source
    index: int
    size: tuple[int, int]

    def __str__(self) -> str:
        return self.source.where(self.index)

    def identity(self) -> bytes:
        return b""

    def read(self) -> np.ndarray:
        return ArrayFrame(self.source.record(self.index).image, str(self)).read()


@dataclass(frozen=True)
class _RecordMasks:
    source: Source

    def get_miss_mask(self, index: int) -> np.ndarray | None:
        mask = self.source.record(index).mask
        return mask.read() if mask else None

    def get_person_mask(self, index: int) -> np.ndarray | None:
        return None

    def get_identity(self, index: int) -> bytes:
        if (mask := self.source.record(index).mask) is None:
            return b""
        if mask.identity is not None:
            return mask.identity()
        if (pixels := mask.read()) is None:
            return b""
        return blake2b(repr(pixels.shape).encode() + pixels.tobytes()).digest()


class SourceImages(Sequence[ImageRef]):
    """References to a source's files or encoded images. Empty if it returns decoded arrays."""

    def __init__(self, source: Source) -> None:
        self._images = _RecordImages(source)
        self._store = EncodedStore(f"{source!r}, record {{}}", self._images)
        self._count = len(source)
        try:
            self._count *= isinstance(self[0], str)
        except (DataError, IndexError):
            self._count = 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        index = range(self._count)[index]
        try:
            return to_reference(self._images[index], Location(self._store, str(index)))
        except Exception as error:  # raised again when the record's sample is loaded
            raise DataError(str(error)) from None


class SourceSubset(Source):
    """The records of `source` at the ascending `indices`, with their original ids."""

    def __init__(self, source: Source, indices: np.ndarray) -> None:
        self._source = source
        self._indices = indices
        self.skeleton = source.skeleton
        self.class_names = source.class_names
        self.category_ids = source.category_ids
        self.is_centred = source.is_centred

    def __repr__(self) -> str:
        return repr(self._source)

    def __len__(self) -> int:
        return len(self._indices)

    def record(self, i: int) -> Record:
        record = self._source.record(index := self._indices.item(i))
        return record._replace(image_id=index) if record.image_id is None else record

    def where(self, i: int) -> str:
        return self._source.where(self._indices.item(i))

    def identity(self, i: int) -> bytes:
        return self._source.identity(self._indices.item(i))

    def labelled_instances(self) -> np.ndarray:
        records, instances = np.reshape(self._source.labelled_instances(), (-1, 2)).T
        is_selected = np.isin(records, self._indices)
        return np.c_[np.searchsorted(self._indices, records), instances][is_selected]

    def instance_id(self, i: int, n: int) -> int | str:
        return self._source.instance_id(self._indices.item(i), n)

    def is_derived_box(self, i: int, n: int) -> bool:
        return self._source.is_derived_box(self._indices.item(i), n)

    def box_score(self, i: int) -> float:
        return self._source.box_score(self._indices.item(i))

    def image_numbers(self) -> np.ndarray:
        return self._source.image_numbers()[self._indices]

    def release_record(self, i: int) -> None:
        self._source.release_record(self._indices.item(i))

    def examine(self, i: int) -> Statistics:
        return self._source.examine(self._indices.item(i))


def read_source(source: Source, exif: bool, *, for_split: bool = False) -> Annotations:
    """The labels of every record. Images and masks stay lazy.

    Args:
        for_split: the result only selects records, so each image's id is its record's index.
    """
    if not len(source):
        raise DataError(f"{source!r}: gives no samples, since it has no image")
    store = EncodedStore(f"{source!r}, record {{}}", _RecordImages(source))
    references, names, ids, sizes, labels = [], [], [], [], []
    first_images: dict[str, Any] = {}
    for index, image_number in enumerate(source.image_numbers()):
        try:
            record = source.record(index)
            image: Any = to_reference(record.image, Location(store, str(index)))
            joints, corners, classes = validate_instances(record.instances, source)
        except DataError as error:
            raise DataError(f"{source.where(index)}: {error}") from None
        if not for_split and (source.is_centred or record.origin):
            raise ConfigError(
                f"source: {source!r} cannot be mixed, as it sets `is_centred` or `origin`; "
                "return each image once with all its instances, in pixels from 0"
            )
        is_array = not isinstance(image, str)
        sizes.append(record.size or (image.size if is_array else (0, 0)))
        name = image
        if is_array or getattr(image, "store", None) is store:
            # Records that share an image get one name, which determines their split.
            name = f"images[{image_number if record.image_id is None else record.image_id}]"
            image = _RecordFrame(source, index, image.size) if is_array else image
        names.append(name)
        references.append(first_images.setdefault(name, image) if for_split else image)
        has_id = not for_split and record.image_id is not None
        ids.append(normalize_id(record.image_id) if has_id else index)
        labels.append((joints, np.zeros((len(joints), 4)) if corners is None else corners, classes))
    points, all_corners, all_classes = zip(*labels, strict=True)
    boxes = np.concatenate(all_corners)
    boxes[:, 2:] -= boxes[:, :2]
    layout = JointLayout(repr(source), points[0].shape[1], implied=source.skeleton)
    table = ImageTable(references, names, ids, sizes, exif)
    return replace(
        build_annotations(layout, table, points, boxes=boxes),
        classes=np.concatenate(all_classes),
        class_names=tuple(source.class_names),
        category_ids=tuple(category.id for category in get_categories(source)),
        masks=_RecordMasks(source),
    )
