"""Metrics of a dataset's samples, and the setting changes that they suggest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...annotations.instances import get_image_indices, get_labelled_mask
from ...annotations.model import Annotations
from ...crops.base import Crop
from ...datasets.pose import PoseDataset
from ...loading.batching import SamplePlan

_MAX_OUTSIDE_FRACTION = 0.1  # of the labelled joints
_MAX_EMPTY_FRACTION = 0.01  # of the samples
_MAX_SCALE_RATIO = 2.0  # between the median instance sizes of the train and test phases
_MIN_INSTANCE_CELLS = 2  # along an instance's longer side
_MAX_SMALL_FRACTION = 0.2  # of the instances
_MIN_INSTANCE_PIXELS = 32  # the median longer side in the input
_MIN_SCALE = 0.7  # from the source image to the input
_MIN_AXIS_COUNT = 20  # instances, to judge their directions
_MAX_AXIS_COUNT = 1000
_MAX_AXIS_JOINTS = 32
_MAX_CONCENTRATION = 0.5  # the length of the mean unit vector
_BOX_MARGIN = 0.1  # of a box's longer side; a joint within it counts as inside


class SampleMetrics(NamedTuple):
    """Metrics of a sample's main instance, or of all in a full image, in input pixels."""

    labelled_count: np.ndarray  # one per sample
    outside_count: np.ndarray  # one per sample: labelled joints outside the unaugmented crop
    lost_count: np.ndarray  # one per sample: instances that the targets cannot represent
    sizes: np.ndarray  # each instance's longer side in the unaugmented crop
    source_sizes: np.ndarray  # in the source image
    train_sizes: np.ndarray  # under one set of random parameters
    test_sizes: np.ndarray  # in the test phase
    joint_distances: np.ndarray  # from each labelled joint to the nearest one of its instance


def measure_sample(dataset: PoseDataset, test_crop: Crop, plan: SamplePlan) -> SampleMetrics:
    record = plan.record
    view, test_view = (c.view(record, c.params(record, None)) for c in (dataset.crop, test_crop))
    unaugmented = replace(plan, view=view)
    rows = slice(1 if dataset.crop.per_instance else None)
    joints = dataset.transform_instances([unaugmented]).joints[rows]
    points = joints[..., :2]
    is_labelled = joints[..., 2] > 0
    is_outside = is_labelled & ((points < -1) | (points > view.size[::-1])).any(2)
    if (boxes := record.instances.boxes) is None:
        sides = np.ptp(record.instances.joints[rows, :, :2], axis=1).max(1)
    else:
        sides = (boxes[rows, 2:] - boxes[rows, :2]).max(1)
    distances = [
        np.partition(np.linalg.norm(xy[mask] - xy[mask, None], axis=2), 1)[:, 1]
        for xy, mask in zip(points, is_labelled, strict=True)
        if mask.sum() > 1
    ]
    encoded = dataset.transform_instances([unaugmented], dataset.codec.encodes_cells).get_sample(0)
    return SampleMetrics(
        labelled_count=np.array(is_labelled.sum()),
        outside_count=np.array(is_outside.sum()),
        lost_count=np.array(dataset.codec.lost(encoded)),
        sizes=sides * view.matrix.max_scale,
        source_sizes=sides,
        train_sizes=sides * plan.view.matrix.max_scale,
        test_sizes=sides * test_view.matrix.max_scale,
        joint_distances=np.concatenate([[], *distances]),
    )


def generate_hints(dataset: PoseDataset, samples: Sequence[SampleMetrics]) -> Iterator[str]:
    """Yield a message for each finding. None of them prevents training, so none is an error."""
    if dataset.annotations is not None:
        yield from _check_boxes_contain_joints(dataset.annotations)
        yield from _check_orientation(dataset, dataset.annotations)
    if samples:
        metrics = SampleMetrics._make(map(np.hstack, zip(*samples, strict=True)))
        yield from _check_crop(dataset, metrics)
        yield from _check_downscaling(dataset, metrics)
        yield from _check_resolution(dataset, metrics)


def _check_crop(dataset: PoseDataset, metrics: SampleMetrics) -> Iterator[str]:
    labelled, outside = metrics[:2]
    outside_fraction = outside.sum() / max(labelled.sum(), 1)
    is_empty = (outside == labelled) & (labelled > 0)
    if outside_fraction > _MAX_OUTSIDE_FRACTION or is_empty.mean() > _MAX_EMPTY_FRACTION:
        yield (
            f"{outside_fraction:.0%} of the labelled joints fall outside their crop before any "
            f"augmentation, and {is_empty.sum():,} of {len(is_empty):,} samples have none in view; "
            f"{dataset.crop.fit_hint}"
        )
    if dataset.settings.phase == "train" and metrics.test_sizes.any():
        sizes = np.percentile([metrics.train_sizes, metrics.test_sizes], (5, 50, 95), axis=1)
        low, median, high = sizes
        if median.max() > _MAX_SCALE_RATIO * median.min():
            yield (
                f"training and test scales differ: instances are {low[0]:.0f} to {high[0]:.0f} "
                f"pixels long in training, but {low[1]:.0f} to {high[1]:.0f} in the test phase; "
                f"{dataset.crop.scale_hint}"
            )


def _check_downscaling(dataset: PoseDataset, metrics: SampleMetrics) -> Iterator[str]:
    if getattr(dataset.crop.settings, "scale_by", None) != "image" or not len(metrics.sizes):
        return
    size, source_size = np.median(metrics.sizes), np.median(metrics.source_sizes)
    if size < _MIN_INSTANCE_PIXELS and size < _MIN_SCALE * source_size:
        scale = min(1.0, round(2 * _MIN_INSTANCE_PIXELS / source_size, 2))
        yield (
            f"fitting each image to the input shrinks an instance from {source_size:.0f} to "
            f"{size:.0f} pixels; set scale_by={scale} to train on crops at a fixed scale"
        )


def _check_orientation(dataset: PoseDataset, annotations: Annotations) -> Iterator[str]:
    """Take the body axis to be the pair of joints that are farthest apart in total."""
    max_degrees = getattr(dataset.crop.settings, "max_rotate_degree", 180)
    step = len(annotations.joints) // _MAX_AXIS_COUNT + 1
    joints = annotations.joints[::step, :_MAX_AXIS_JOINTS]
    if dataset.settings.phase != "train" or max_degrees >= 180 or not joints.size:
        return
    points = np.where(get_labelled_mask(joints), joints[..., 0] + 1j * joints[..., 1], np.nan)
    vectors = np.nan_to_num(points[:, :, None] - points[:, None]).reshape(len(points), -1)
    axes = vectors[:, abs(vectors).sum(0).argmax()]
    directions = axes[axes != 0] / abs(axes[axes != 0])
    # Squaring doubles the angles, which tells "every way" from "left or right", as in a side view.
    if len(directions) >= _MIN_AXIS_COUNT and all(
        abs((directions**power).mean()) < _MAX_CONCENTRATION for power in (1, 2)
    ):
        yield (
            "the instances face every way, as when seen from above, but training rotates them by "
            f"at most {max_degrees:g} degrees; set max_rotate_degree=180"
        )


def _check_resolution(dataset: PoseDataset, metrics: SampleMetrics) -> Iterator[str]:
    enlarge_hint = dataset.crop.enlarge_hint
    if len(metrics.sizes) and (resolution := dataset.codec.resolution()):
        stride, sigma = resolution
        small_fraction = (metrics.sizes < _MIN_INSTANCE_CELLS * stride).mean()
        if small_fraction > _MAX_SMALL_FRACTION:
            yield (
                f"{small_fraction:.0%} of the instances are too small for the stride: under "
                f"{_MIN_INSTANCE_CELLS} cells of {stride:g} pixels; lower stride, or {enlarge_hint}"
            )
        has_distances = len(metrics.joint_distances) and dataset.codec.needs_joints
        if has_distances and (distance := np.median(metrics.joint_distances)) < sigma / 2:
            yield (
                f"joints are too close for sigma: half are within {distance:.1f} input pixels of "
                f"another, and each Gaussian's sigma is {sigma:g} pixels; lower sigma and stride, "
                f"or {enlarge_hint}"
            )
    if lost_count := metrics.lost_count.sum():
        yield (
            f"{lost_count:,} of {len(metrics.sizes):,} centres are lost to another on the same "
            f"cell; remove duplicate boxes, lower stride, or {enlarge_hint}"
        )


def _check_boxes_contain_joints(annotations: Annotations) -> Iterator[str]:
    origins, sizes = np.split(annotations.boxes[:, None], 2, axis=2)
    margins = _BOX_MARGIN * sizes.max(2, keepdims=True)
    points = annotations.joints[..., :2]
    is_labelled = get_labelled_mask(annotations.joints)
    is_inside = ((points >= origins - margins) & (points <= origins + sizes + margins)).all(2)
    rows = np.flatnonzero(2 * (is_labelled & is_inside).sum(1) < is_labelled.sum(1))
    if len(rows):
        image_id = annotations.image_id(get_image_indices(annotations.starts).item(rows[0]))
        yield (
            f"{len(rows):,} boxes miss most of their joints, first in image {image_id}; write each "
            "as x, y, width, height in pixels, or remove it so that it is computed from its joints"
        )
