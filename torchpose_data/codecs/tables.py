"""Kernels that turn a batch of instances into the tables of a plan's primitives.

`joints` is (N, J, 3) x, y and v. Sample s has the instances from `offsets[s]` to `offsets[s + 1]`.
"""

import math
from typing import Any

import numpy as np

from ..core.jit import kernel
from ..rendering.plan import CAFFE_CUTOFF, GAUSSIAN_COLUMN_COUNT, NO_CUTOFF, SEGMENT_COLUMN_COUNT

CENTER_SIGMA = 3.0  # of CenterNet's fixed peaks, in cells
_PAPER_OVERLAP = 0.7


@kernel
def _set_gaussian(
    entry: np.ndarray,
    plane: tuple[int, int],
    center: tuple[float, float],
    shape: tuple[float, float, float],
    window: tuple[float, float, float] = (0.0, 0.0, np.inf),
) -> None:
    """`shape` is sigma, cutoff and peak. `window` is a square's center x and y, and its radius."""
    x, y, radius = window
    entry[0], entry[1] = plane
    entry[2], entry[3] = center
    entry[4], entry[9], entry[10] = shape
    entry[5], entry[6] = np.ceil(x - radius), np.ceil(y - radius)
    entry[7], entry[8] = np.floor(x + radius) + 1, np.floor(y + radius) + 1


@kernel
def build_joint_gaussians(
    joints: np.ndarray,
    offsets: np.ndarray,
    is_main_only: bool,
    stride: int,
    shape: tuple[float, float, float],
) -> np.ndarray:
    """A Gaussian of `shape` (sigma in cells, cutoff, peak) for each labelled joint."""
    table = np.empty((len(joints) * joints.shape[1], GAUSSIAN_COLUMN_COUNT))
    count = 0
    for sample in range(len(offsets) - 1):
        start, end = offsets[sample], offsets[sample + 1]
        for joint in range(joints.shape[1]):
            for x, y, v in joints[start : min(start + 1, end) if is_main_only else end, joint]:
                if v > 0:
                    center = (x + 0.5) / stride - 0.5, (y + 0.5) / stride - 0.5
                    _set_gaussian(table[count], (sample, joint), center, shape)
                    count += 1
    return table[:count]


@kernel
def build_limb_segments(
    joints: np.ndarray, offsets: np.ndarray, limbs: np.ndarray, stride: int, origin: float
) -> np.ndarray:
    """A segment for each limb whose ends are labelled and differ. Cell 0 is at pixel `origin`."""
    table = np.empty((len(joints) * len(limbs), SEGMENT_COLUMN_COUNT))
    count = 0
    for sample in range(len(offsets) - 1):
        for limb in range(len(limbs)):
            for instance in joints[offsets[sample] : offsets[sample + 1]]:
                start, end = instance[limbs[limb, 0]], instance[limbs[limb, 1]]
                x0, y0 = (start[0] - origin) / stride, (start[1] - origin) / stride
                x1, y1 = (end[0] - origin) / stride, (end[1] - origin) / stride
                if start[2] > 0 and end[2] > 0 and (x0 != x1 or y0 != y1):
                    table[count] = float(sample), float(limb), x0, y0, x1, y1
                    count += 1
    return table[:count]


@kernel
def build_channel_weights(
    joints: np.ndarray, offsets: np.ndarray, limbs: np.ndarray, is_main_only: bool
) -> np.ndarray:
    """(samples, 2L + J + 1): 0 for a channel that needs a joint which the source lacks, else 1."""
    weights = np.ones((len(offsets) - 1, 2 * len(limbs) + joints.shape[1] + 1), np.float32)
    for sample in range(len(weights)):
        first, stop = offsets[sample], offsets[sample + 1]
        if first < stop:
            flags = joints[first : first + 1 if is_main_only else stop, :, 2]
            joint_weights = weights[sample, 2 * len(limbs) :]
            for joint in range(joints.shape[1]):
                joint_weights[joint] = flags[:, joint].min() >= 0
            for limb, (start, end) in enumerate(limbs):
                weights[sample, 2 * limb : 2 * limb + 2] = joint_weights[start] * joint_weights[end]
    return weights


@kernel
def build_top_down_gaussians(
    cells: np.ndarray,
    size: tuple[int, int],
    sigma: float,
    radius: float,
    truncate: bool,
    quantize: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The table for (samples, J, 3) joints in `cells`, and which of them have a Gaussian.

    Args:
        truncate: set only the cells within `radius` of the joint's nearest cell.
        quantize: center the Gaussian on that cell.
    """
    table = np.empty((len(cells) * cells.shape[1], GAUSSIAN_COLUMN_COUNT))
    is_drawn = np.zeros(cells.shape[:2], np.bool_)
    count = 0
    for sample in range(len(cells)):
        for joint, (x, y, v) in enumerate(cells[sample]):
            cell_x, cell_y = (np.trunc(x + 0.5), np.trunc(y + 0.5)) if truncate else (x, y)
            if v > 0 and _overlaps(cell_x, radius, size[1]) and _overlaps(cell_y, radius, size[0]):
                center = (cell_x, cell_y) if quantize else (x, y)
                window = cell_x, cell_y, radius if truncate else np.inf
                shape = sigma, NO_CUTOFF, 1.0
                _set_gaussian(table[count], (sample, joint), center, shape, window)
                is_drawn[sample, joint] = True
                count += 1
    return table[:count], is_drawn


@kernel
def build_simcc_gaussians(
    cells: np.ndarray, bin_counts: tuple[int, int], sigmas: tuple[float, float], window: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tables of x and y for (samples, J, 3) joints in `cells`, and which have Gaussians."""
    tables = np.empty((2, len(cells) * cells.shape[1], GAUSSIAN_COLUMN_COUNT))
    is_drawn = np.zeros(cells.shape[:2], np.bool_)
    count = 0
    for sample in range(len(cells)):
        for joint, (x, y, v) in enumerate(cells[sample]):
            bins = np.rint(x), np.rint(y)
            overlaps_x = _overlaps(bins[0], window * sigmas[0], bin_counts[0])
            if v > 0 and overlaps_x and _overlaps(bins[1], window * sigmas[1], bin_counts[1]):
                for axis in range(2):
                    shape = sigmas[axis], NO_CUTOFF, 1.0
                    _set_gaussian(tables[axis, count], (sample, joint), (bins[axis], 0.0), shape)
                is_drawn[sample, joint] = True
                count += 1
    return tables[0, :count], tables[1, :count], is_drawn


@kernel
def get_main_cells(
    joints: np.ndarray, offsets: np.ndarray, scale: tuple[float, float]
) -> np.ndarray:
    """(samples, J, 3): each sample's first instance times `scale`; zeros if it has none.

    A value within rounding error of a multiple of 0.5 becomes that, so that ties stay ties.
    """
    cells = np.zeros((len(offsets) - 1, joints.shape[1], 3))
    for sample in range(len(cells)):
        for joint in range(joints.shape[1] if offsets[sample] < offsets[sample + 1] else 0):
            cells[sample, joint, 2] = joints[offsets[sample], joint, 2]
            for axis in range(2):
                value = joints[offsets[sample], joint, axis] * scale[axis]
                nearest_half = np.rint(2 * value) / 2
                is_tie = abs(value - nearest_half) < 1e-6
                cells[sample, joint, axis] = nearest_half if is_tie else value
    return cells


@kernel
def _overlaps(center: float, radius: float, size: int) -> bool:
    return center - radius < size and center + radius + 1 >= 0


@kernel
def build_centers(
    instances: tuple[Any, ...],
    extent: tuple[float, float],
    cell_offset: float,
    use_paper_radius: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """CenterNet's Gaussians, its center cells, and their values in all other targets.

    Args:
        instances: joints, boxes, classes and offsets, in cells. A box outside `extent` is skipped.
        extent: the input's height and width in cells. The maps omit a partial last cell.
        cell_offset: 0 if cell g spans g to g + 1, as in Caffe; 0.5 if it is centered on g.
    """
    joints, boxes, classes, offsets = instances
    joint_count = joints.shape[1]
    table = np.empty((len(boxes), GAUSSIAN_COLUMN_COUNT))
    cells = np.empty((len(boxes), 3), np.int64)
    values = np.zeros((len(boxes), 5 + 3 * joint_count), np.float32)
    size = int(extent[0]), int(extent[1])
    last_sample = np.full(size, -1, np.int32)
    is_in_view = np.zeros(len(boxes), np.bool_)
    count = 0
    for sample in range(len(offsets) - 1):
        # In a shared cell the last box wins, so the boxes are visited in reverse.
        for index in range(offsets[sample + 1] - 1, offsets[sample] - 1, -1):
            x1, y1, x2, y2 = boxes[index]
            if min(x2, y2) < -cell_offset or max(x1 - extent[1], y1 - extent[0]) > -cell_offset:
                continue
            is_in_view[index] = True
            center_x, center_y = (x1 + x2) / 2, (y1 + y2) / 2
            x = int(min(max(center_x + cell_offset, 0), size[1] - 1))
            y = int(min(max(center_y + cell_offset, 0), size[0] - 1))
            shape, radius = (CENTER_SIGMA, CAFFE_CUTOFF, 1.0), np.inf
            if use_paper_radius:
                radius = float(compute_paper_radius(x2 - x1, y2 - y1))
                shape = (2 * radius + 1) / 6, NO_CUTOFF, 1.0
            window = float(x), float(y), radius
            _set_gaussian(table[index], (sample, classes[index]), window[:2], shape, window)
            if last_sample[y, x] == sample:
                continue
            last_sample[y, x] = sample
            cells[count] = sample, y, x
            row = values[count]
            row[0], row[1] = center_x - x, center_y - y
            row[2], row[3] = math.log(x2 - x1), math.log(y2 - y1)
            row[4 + 2 * joint_count] = 1
            for joint, (joint_x, joint_y, v) in enumerate(joints[index]):
                if v > 0:
                    row[4 + 2 * joint], row[5 + 2 * joint] = joint_x - x, joint_y - y
                    row[5 + 2 * joint_count + joint] = 1
            count += 1
    return table[is_in_view], cells[:count], values[:count]


@kernel
def compute_paper_radius(width: float, height: float) -> int:
    """The radius in CenterNet's published code, which divides each root by 2 instead of 2a."""
    w, h = math.ceil(width), math.ceil(height)
    overlap = _PAPER_OVERLAP
    radius = math.inf
    for a, b, c in (
        (1.0, 1.0 * (w + h), w * h * (1 - overlap) / (1 + overlap)),
        (4.0, 2.0 * (w + h), w * h * (1 - overlap)),
        (4 * overlap, -2 * overlap * (w + h), w * h * (overlap - 1)),
    ):
        radius = min(radius, (b + math.sqrt(b * b - 4 * a * c)) / 2)
    return max(int(radius), 0)
