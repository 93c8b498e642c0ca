"""A batch of instances in the network's input. Only this module swaps left and right joints."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.affine import IDENTITY, Affine
from ..core.jit import kernel
from ..core.offsets import compute_offsets
from ..crops.base import UNBOUNDED, View
from ..sources.base import Instances

BORDER_TOLERANCE = 1e-6  # labelling tools clamp a joint to the border itself, which is inside


class InstanceBatch(NamedTuple):
    """Concatenated `Instances`: sample s has the rows from `offsets[s]` to `offsets[s + 1]`."""

    joints: np.ndarray
    boxes: np.ndarray | None
    classes: np.ndarray
    offsets: np.ndarray

    @classmethod
    def concatenate(cls, samples: Sequence[Instances], with_boxes: bool = True) -> "InstanceBatch":
        joints, boxes, classes = zip(*samples, strict=True)
        offsets = compute_offsets([len(rows) for rows in joints])
        return cls(
            np.concatenate(joints, dtype=float),
            np.concatenate(boxes, dtype=float) if with_boxes and boxes[0] is not None else None,
            np.zeros(offsets[-1], np.int64) if classes[0] is None else np.concatenate(classes),
            offsets,
        )

    def get_sample(self, sample: int) -> Instances:
        rows = slice(self.offsets[sample], self.offsets[sample + 1])
        boxes = None if self.boxes is None else self.boxes[rows]
        return Instances(self.joints[rows], boxes, self.classes[rows])

    def select_rows(self, mask: np.ndarray) -> "InstanceBatch":
        boxes = None if self.boxes is None else self.boxes[mask]
        offsets = compute_offsets(mask)[self.offsets]
        return InstanceBatch(self.joints[mask], boxes, self.classes[mask], offsets)


def transform_instances(
    batch: InstanceBatch, views: Sequence[View], joint_sources: np.ndarray, to_cells: Affine | None
) -> InstanceBatch:
    """Move each sample's instances by its view, and then by `to_cells` if that is given.

    Args:
        joint_sources: (2, J, 2) the two stored joints whose midpoint is each joint of the targets,
            without and with a flip. An ordinary joint names one stored joint twice.
    """
    stored, boxes, classes, offsets = batch
    matrices = [view.matrix.then(to_cells) if to_cells else view.matrix for view in views]
    rows = [matrix + view.joint_bounds for matrix, view in zip(matrices, views, strict=True)]
    geometry = np.array(rows)
    joints = _transform_joints(stored, offsets, joint_sources, geometry)
    if boxes is None:
        return InstanceBatch(joints, None, classes, offsets)
    move = (to_cells or IDENTITY).point
    limits = [view.box_bounds for view in views]
    geometry[:, 6:] = [move(*b[:2]) + move(*b[2:]) if b else UNBOUNDED for b in limits]
    boxes, mask = _transform_boxes(boxes, offsets, geometry, views[0].clips_boxes)
    batch = InstanceBatch(joints, boxes, classes, offsets)
    return batch if mask.all() else batch.select_rows(mask)


def transform_tiles(
    views: Sequence[View], joint_sources: np.ndarray, to_cells: Affine | None, with_boxes: bool
) -> InstanceBatch:
    """`transform_instances` for views of one size that have `tiles`.

    Without boxes no instance is dropped, and joints outside the input remain for their limbs.
    """
    tiles = [tile for view in views for tile in view.tiles]
    stored, boxes, classes, offsets = InstanceBatch.concatenate(
        [tile.instances for tile in tiles], with_boxes
    )
    table = np.array([(*tile.matrix, *tile.bounds, *tile[3:]) for tile in tiles])
    geometry = table[:, :10].copy()
    geometry[:, 6:] += np.array([-1, -1, 1, 1]) * BORDER_TOLERANCE
    joints = _transform_joints(stored, offsets, joint_sources, geometry)
    mask = np.ones(len(joints), bool)
    if boxes is not None:
        rows = table.repeat(np.diff(offsets), 0)
        corners = boxes.reshape(-1, 2, 2).clip(rows[:, None, 6:8], rows[:, None, 8:10])
        area_scales = abs(rows[:, 0] * rows[:, 4] - rows[:, 1] * rows[:, 3])
        areas = (corners[:, 1] - corners[:, 0]).prod(1) * area_scales
        size = np.array(views[0].size[::-1])
        geometry[:, 6:] = -0.5, -0.5, *(size - 0.5)
        boxes, _ = _transform_boxes(corners.reshape(-1, 4), offsets, geometry, True)
        sides = boxes[:, 2:] - boxes[:, :2]
        mask = (sides.min(1) > rows[:, 10]) & (sides.prod(1) > rows[:, 11] * areas)
        is_outside = (abs((joints[..., :2] + 0.5) / size - 0.5) > 0.5 + BORDER_TOLERANCE).any(2)
        joints[is_outside] = 0
    if to_cells is not None:
        joints[..., :2] = to_cells.points(joints[..., :2]) * (joints[..., 2:] > 0)
        boxes = None if boxes is None else to_cells.points(boxes.reshape(-1, 2)).reshape(-1, 4)
    sample_offsets = offsets[compute_offsets([len(view.tiles) for view in views])]
    return InstanceBatch(joints, boxes, classes, sample_offsets).select_rows(mask)


def swap_classes(
    batch: InstanceBatch, views: Sequence[View], flip_indices: list[int]
) -> InstanceBatch:
    """`batch` with the classes of its flipped samples replaced by their `flip_indices`."""
    is_flipped = np.repeat([view.matrix.is_mirrored for view in views], np.diff(batch.offsets))
    swapped = np.take(flip_indices, batch.classes)
    return batch._replace(classes=np.where(is_flipped, swapped, batch.classes))


@kernel
def _transform_joints(
    stored: np.ndarray, offsets: np.ndarray, sources: np.ndarray, geometry: np.ndarray
) -> np.ndarray:
    """A joint is labelled if both of its sources are, and lie within the half-open bounds."""
    joints = np.zeros((len(stored), sources.shape[1], 3))
    for sample, (xx, xy, x0, yx, yy, y0, left, top, right, bottom) in enumerate(geometry):
        pairs = sources[np.int64(xx * yy < xy * yx)]
        for index in range(offsets[sample], offsets[sample + 1]):
            for joint, (first, second) in enumerate(pairs):
                if max(first, second) >= stored.shape[1]:
                    continue
                a, b = stored[index, first], stored[index, second]
                v = min(a[2], b[2])
                is_inside = left <= min(a[0], b[0]) and max(a[0], b[0]) < right
                if v > 0 and is_inside and top <= min(a[1], b[1]) and max(a[1], b[1]) < bottom:
                    x, y = (a[0] + b[0]) / 2, (a[1] + b[1]) / 2
                    joints[index, joint] = xx * x + xy * y + x0, yx * x + yy * y + y0, v
                elif v < 0:
                    joints[index, joint, 2] = v
    return joints


@kernel
def _transform_boxes(
    boxes: np.ndarray, offsets: np.ndarray, geometry: np.ndarray, clips: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The axis-aligned boxes around the moved ones, and the mask of those within the bounds.

    With `clips`, a box is clipped and needs an area; otherwise its center must be within them.
    """
    moved = np.empty_like(boxes)
    mask = np.ones(len(boxes), np.bool_)
    for sample, row in enumerate(geometry):
        for index in range(offsets[sample], offsets[sample + 1]):
            x1, y1, x2, y2 = boxes[index]
            for axis in range(2):
                x_factor, y_factor, offset = row[3 * axis : 3 * axis + 3]
                xs, ys = (x_factor * x1, x_factor * x2), (y_factor * y1, y_factor * y2)
                low, high = min(xs) + min(ys) + offset, max(xs) + max(ys) + offset
                start, end = row[6 + axis], row[8 + axis]
                if clips:
                    low, high = max(low, start), min(high, end)
                    mask[index] &= low < high or end == np.inf
                else:
                    mask[index] &= start <= (low + high) / 2 < end
                moved[index, axis], moved[index, 2 + axis] = low, high
    return moved, mask
