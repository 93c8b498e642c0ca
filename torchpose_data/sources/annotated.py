"""Annotations of any format as a source: a record for each image, or for each main person."""

from functools import partial
from hashlib import blake2b

import numpy as np

from ..annotations.instances import get_image_indices, get_labelled_mask
from ..annotations.model import Annotations
from ..annotations.pose_records import PoseRecords, take_caffe_joints
from ..caffe.formats.cpm_record import Metadata
from ..rendering.plan import LazyMask
from ..skeleton.model import Skeleton
from .base import Instances, Record, Source, Statistics, compute_identity, count_joints
from .conversions import get_origin, to_coco_visibility, to_corners, to_instances


class AnnotatedImages(Source):
    """A record for each image. Crowd regions and boxes of four zeros are no instances."""

    annotations: Annotations
    is_validated = True

    def __init__(self, annotations: Annotations, skeleton: Skeleton | None) -> None:
        self.annotations = annotations
        self.skeleton = skeleton
        self.class_names = annotations.class_names
        self.category_ids = annotations.category_ids
        self.images = annotations.images
        self.sizes = annotations.sizes
        self.rows = np.flatnonzero(~annotations.crowd & annotations.boxes.any(axis=1))
        self._starts = np.searchsorted(self.rows, annotations.starts)
        self._boxes = to_corners(annotations.boxes)
        self._classes = annotations.classes.astype(np.int64, copy=False)
        self._origins = np.zeros(len(annotations), np.uint8)
        if chosen := annotations.chosen:
            self._origins[chosen.images] = list(map(get_origin, chosen.datasets))

    def __repr__(self) -> str:
        return self.annotations.source

    def __len__(self) -> int:
        return len(self.annotations)

    def record(self, i: int) -> Record:
        rows = self.get_rows(i)
        joints = self.annotations.joints.take(rows, 0).astype(np.float64)
        instances = Instances(joints, self._boxes.take(rows, 0), self._classes.take(rows))
        return self._make_record(i, instances)

    def get_rows(self, i: int) -> np.ndarray:
        """The rows of `annotations` that are the instances of record `i`."""
        return self.rows[self._starts.item(i) : self._starts.item(i + 1)]

    def where(self, i: int) -> str:
        annotations = self.annotations
        image = self._get_image_index(i)
        location = f"{annotations.source}, image {annotations.image_id(image)}"
        if ".json" in annotations.source:  # only JSON has image ids to search the file for
            return location
        return f"{location} ({'/'.join(annotations.image_table.names[image].split('/')[-2:])})"

    def identity(self, i: int) -> bytes:
        return compute_identity(self.annotations.image_path(i), self._boxes[self.get_rows(i)])

    def label_digest(self) -> bytes:
        annotations = self.annotations
        digest = blake2b(digest_size=16)
        # Stored loader states hash the joints with Caffe's flags.
        joints = take_caffe_joints(annotations.joints, np.arange(len(annotations.joints)))
        arrays = [annotations.starts, joints, annotations.boxes, self._classes, annotations.crowd]
        if chosen := annotations.chosen:
            arrays += [chosen.centres, chosen.scales]
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
        for i in range(len(annotations)):
            digest.update(compute_identity(annotations.image_path(i), np.empty(0)))
            if not chosen:  # whose masks are files, identified by location and not by content
                digest.update(annotations.mask_identity(i))
        return digest.digest()

    def labelled_instances(self) -> np.ndarray:
        if self.is_centred:
            return super().labelled_instances()
        indices = np.flatnonzero(get_labelled_mask(self.annotations.joints).any(1)[self.rows])
        images = get_image_indices(self._starts)[indices]
        return np.c_[images, indices - self._starts[images]]

    def count_max_instances(self) -> int:
        return int(np.diff(self._starts).max(initial=0))

    def instance_id(self, i: int, n: int) -> int | str:
        return self.annotations.instance_id(self.get_rows(i).item(n))

    def is_derived_box(self, i: int, n: int) -> bool:
        derived = self.annotations.derived_boxes
        return derived is not None and derived.item(self.get_rows(i).item(n))

    def overview(self) -> Statistics:
        annotations = self.annotations
        statistics = Statistics(
            {("count", "images"): len(annotations), ("count", "instances"): len(annotations.boxes)}
        )
        statistics.update(self._count_dropped())
        statistics.update(("note", note) for note in annotations.notes)
        statistics.update(("note", f"not read: {labels}") for labels in annotations.unread)
        if not len(annotations.boxes):
            statistics["note", "there are no annotations, so it can only be used for testing"] = 1
        if self.skeleton:
            sizes = annotations.sizes[get_image_indices(annotations.starts)]
            statistics.update(count_joints(annotations.joints, sizes, self.skeleton.stored))
        return statistics

    def examine(self, i: int) -> Statistics:
        image = self._get_image_index(i)
        has_mask = self.annotations.miss_mask(image) is not None
        self.annotations.all_mask(image)
        return Statistics({("count", "images with ignored regions"): int(has_mask)})

    def _count_dropped(self) -> dict[tuple[str, str], int]:
        return {("dropped", "crowd regions"): int(self.annotations.crowd.sum())}

    def _get_image_index(self, i: int) -> int:
        """The row of `annotations` that record `i` shows."""
        return i

    def _make_record(
        self, image: int, instances: Instances, metadata: Metadata | None = None
    ) -> Record:
        table = self.annotations.image_table
        masks = self.annotations.masks
        mask = LazyMask(partial(masks.get_miss_mask, image), partial(masks.get_identity, image))
        size = tuple(table.sizes[image].tolist())
        origin = float(self._origins.item(image))
        reference = table.references[image]
        return Record(reference, instances, table.get_id(image), size, mask, metadata, origin)


class AnnotatedPeople(AnnotatedImages):
    """The records that OpenPose's LMDB of these annotations would hold: one a main person.

    Args:
        people: the records to give, as rows of `records`.
        images: images to give whole after those, with everyone who is labelled in them.
    """

    is_centred = True

    def __init__(
        self, records: PoseRecords, skeleton: Skeleton, people: np.ndarray, images: np.ndarray
    ) -> None:
        super().__init__(records.annotations, skeleton)
        self.records = records
        self._people = people
        self._images = np.concatenate([records.images[people], images])

    def __len__(self) -> int:
        return len(self._images)

    def record(self, i: int) -> Record:
        metadata, rows = self._get_metadata(i)
        image = self._get_image_index(i)
        if self.records.is_chosen(image):
            return self._make_record(image, to_instances(metadata), metadata)
        instances = Instances(to_coco_visibility(metadata.joints), self._boxes.take(rows, 0))
        return self._make_record(image, instances, metadata)

    def get_rows(self, i: int) -> np.ndarray:
        return self._get_metadata(i)[1]

    def identity(self, i: int) -> bytes:
        path = self.annotations.image_path(self._get_image_index(i))
        return compute_identity(path, self._get_metadata(i)[0].joints)

    def label_digest(self) -> bytes:
        return super().label_digest() + blake2b(self._images.data, digest_size=16).digest()

    def image_numbers(self) -> np.ndarray:
        return self._images

    def _count_dropped(self) -> dict[tuple[str, str], int]:
        rules = self.records.dropped.items() if len(self._people) else ()
        marked = {("count", "validation records"): int(self.records.is_validation.sum())}
        return marked | {("dropped", rule): count for rule, count in rules}

    def _get_image_index(self, i: int) -> int:
        return self._images.item(i)

    def _get_metadata(self, i: int) -> tuple[Metadata, np.ndarray]:
        if i < len(self._people):
            return self.records.with_rows(self._people.item(i))
        return self.records.image_with_rows(self._get_image_index(i))
