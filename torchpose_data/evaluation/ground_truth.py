"""The labels of a dataset's source as flat arrays."""

from typing import NamedTuple

import numpy as np

from ..annotations.instances import VISIBLE, complete_boxes, get_image_indices
from ..annotations.model import Annotations
from ..codecs.centernet import CenterNetCodec
from ..codecs.openpose import OpenPoseCodec
from ..core.errors import DataError
from ..datasets.pose import PoseDataset
from ..sources.annotated import AnnotatedImages
from ..sources.conversions import clear_missing_joints
from ..sources.detections import DetectedBoxes
from ..sources.validation import validate_record
from ..storage.text.json_file import to_id_key


class TrueInstances(NamedTuple):
    """N labelled instances, crowds included."""

    images: np.ndarray  # (N,) image indices, which sort as the image ids do
    classes: np.ndarray  # (N,)
    boxes: np.ndarray  # (N, 4) x, y, width, height
    areas: np.ndarray  # (N,)
    joints: np.ndarray  # (N, K, 3) x, y, v
    head_sizes: np.ndarray  # (N,) NaN if unknown
    crowd: np.ndarray  # (N,) bool: may match several predictions
    is_ignored: np.ndarray  # (N,) bool: is neither a true positive nor a false negative
    is_occluded: np.ndarray  # (N,) bool: CrowdPose's `num_keypoints` is 0

    def take(self, rows: np.ndarray) -> "TrueInstances":
        return TrueInstances(*(column[rows] for column in self))

    def select_joints(self, columns: list[int]) -> "TrueInstances":
        """Only the joints `columns`. An instance with no label among them is ignored."""
        joints = self.joints.take(columns, 1)
        has_label = (joints[..., 2] > 0).any(1) if columns else self.boxes.any(1)
        return self._replace(joints=joints, is_ignored=self.is_ignored | ~has_label)


class GroundTruth:
    """The images and instances of a dataset's source.

    Attributes:
        index_by_id: the image index for the `to_id_key` of each image id.
        image_indices: the image index of each image, in the source's order.
        crowd_indices: CrowdPose's `crowdIndex` for each image index; NaN if unknown.
        sample_images: the image index of each sample of the dataset.
    """

    def __init__(self, dataset: PoseDataset) -> None:
        self.dataset = dataset
        numbers = dataset.source.image_numbers()[dataset.items[:, 0]]
        if (annotations := dataset.annotations) is None:
            ids, instances, image_numbers = _read_records(dataset)
            numbers = np.searchsorted(image_numbers, numbers)
        else:
            ids = list(map(annotations.image_id, range(len(annotations))))
            instances = _read_annotations(annotations)
        self._first_rows = np.searchsorted(instances.images, numbers)
        # pycocotools ranks equal scores by image id.
        keys = map(to_id_key, sorted(ids, key=lambda value: (isinstance(value, str), value)))
        self.index_by_id = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        self.image_indices = np.array([self.index_by_id[to_id_key(id_)] for id_ in ids], np.int64)
        self.crowd_indices = np.full(len(self.index_by_id), np.nan)
        if annotations is not None and annotations.crowd_indices is not None:
            self.crowd_indices[self.image_indices] = annotations.crowd_indices
        self.sample_images = self.image_indices[numbers]
        self.instances = instances._replace(images=self.image_indices[instances.images])

    def select_samples(self, samples: np.ndarray) -> TrueInstances:
        """The instances in the images of `samples`. Those of other samples are ignored."""
        instances = self.instances
        source = self.dataset.source
        if _has_single_instance_samples(self.dataset) and not isinstance(source, DetectedBoxes):
            items = self.dataset.items[samples]
            rows = self._first_rows[samples] + items[:, 1]
            if isinstance(source, AnnotatedImages):
                rows = np.array([source.get_rows(record)[n] for record, n in items.tolist()])
            is_selected = np.isin(np.arange(len(instances.images)), rows)
            instances = instances._replace(is_ignored=instances.is_ignored | ~is_selected)
        return instances.take(np.isin(instances.images, self.sample_images[samples]))


def _has_single_instance_samples(dataset: PoseDataset) -> bool:
    decodes_all = isinstance(dataset.codec, OpenPoseCodec | CenterNetCodec)
    return dataset.crop.per_instance or (dataset.source.is_centred and not decodes_all)


def _read_annotations(annotations: Annotations) -> TrueInstances:
    joints = annotations.joints.astype(float)
    head_sizes = annotations.head_sizes
    if annotations.chosen:  # OpenPose's MPII records store a missing joint as hidden, at 0, 0
        joints = clear_missing_joints(joints)
    if (is_occluded := annotations.is_ignored) is None:
        is_occluded = (joints[..., 2] != VISIBLE).all(1)
    return TrueInstances(
        get_image_indices(annotations.starts), annotations.classes, annotations.boxes,
        annotations.areas.astype(float), joints,
        np.full(len(joints), np.nan) if head_sizes is None else head_sizes,
        annotations.crowd, annotations.crowd, is_occluded,
    )  # fmt: skip


def _read_records(dataset: PoseDataset) -> tuple[list[int | str], TrueInstances, np.ndarray]:
    """The image ids, instances and image numbers of a source that has no `Annotations`."""
    source = dataset.source.source if isinstance(dataset.source, DetectedBoxes) else dataset.source
    # A list file may repeat its lines to balance its clusters.
    image_numbers, indices = np.unique(source.image_numbers(), return_index=True)
    ids = []
    labels: list[tuple[np.ndarray, ...]] = []
    for index in indices.tolist():
        try:
            record = source.record(index)
            if not source.is_validated:
                record = validate_record(record, index, source, dataset.pictures)
        except DataError as error:
            raise DataError(f"{source.where(index)}: {error}") from None
        joints, corners, classes = record.instances
        ids.append(record.image_id if source.has_image_ids else index)
        labels.append((
            clear_missing_joints(joints) if record.origin else joints,
            np.zeros((len(joints), 4)) if corners is None else corners,
            np.zeros(len(joints), np.int64) if classes is None else classes,
            np.full(len(joints), len(labels)),
        ))  # fmt: skip
    joints, corners, classes, images = map(np.concatenate, zip(*labels, strict=True))
    boxes = np.c_[corners[:, :2], corners[:, 2:] - corners[:, :2]]
    sizes = np.zeros((len(boxes), 2))
    if joints.shape[1] == 1 and not boxes.any():  # a single point's box depends on the image size
        opened = (dataset.pictures.open(source.record(index).image) for index in indices.tolist())
        sizes = np.array([image.layout[:2] for image in opened])[images]
    complete_boxes(boxes, joints, sizes, lambda row: source.where(indices[images[row]]))
    # A sample of a record's first instance need not show the others.
    is_secondary = np.diff(images, prepend=-1) == 0
    crowd = is_secondary & (source.is_centred and _has_single_instance_samples(dataset))
    instances = TrueInstances(
        images, classes, boxes, boxes[:, 2] * boxes[:, 3], joints.astype(float),
        np.full(len(boxes), np.nan), crowd, crowd, (joints[..., 2] != VISIBLE).all(1),
    )  # fmt: skip
    return ids, instances, image_numbers
