"""Joints and boxes, from the forms that files store to those of `Instances`."""

import numpy as np

from ..annotations.pose_records import UNIT_HEIGHT
from ..caffe.formats.cpm_record import Metadata
from ..core.jit import kernel
from .base import Instances

_MPII_UNIT_HEIGHT = 200  # of a person of scale 1
_V_OF_FLAG = np.array([1.0, 2.0, 0.0, -1.0])  # hidden, visible, not labelled, absent


@kernel
def to_coco_visibility(stored: np.ndarray) -> np.ndarray:
    """(N, K, 3) joints with OpenPose's flags, as float64 with COCO's v."""
    joints = np.empty(stored.shape)
    for n in range(len(stored)):
        for k in range(stored.shape[1]):
            joints[n, k, 0], joints[n, k, 1] = stored[n, k, 0], stored[n, k, 1]
            joints[n, k, 2] = _V_OF_FLAG[int(stored[n, k, 2])]
    return joints


@kernel
def make_person_boxes(
    joints: np.ndarray, centres: np.ndarray, heights: np.ndarray, unit: int
) -> np.ndarray:
    """OpenPose stores only a centre and a height, in `unit`s. The joints give the width."""
    boxes = np.empty((len(joints), 4))
    for n in range(len(joints)):
        x, y, half_height, half_width = centres[n, 0], centres[n, 1], heights[n] * unit / 2, 0.5
        for joint_x, joint_y, v in joints[n]:
            if v > 0 and (joint_x or joint_y):  # MPII's records hold a missing joint at 0, 0
                half_width = max(half_width, abs(joint_x - x))
        boxes[n] = x - half_width, y - half_height, x + half_width, y + half_height
    return boxes


def to_corners(boxes: np.ndarray) -> np.ndarray:
    """(N, 4) x, y, width, height as x1, y1, x2, y2. A side of 0 becomes 1, to have a logarithm."""
    starts, sides = np.hsplit(boxes, 2)
    return np.hstack([starts, starts + np.where(sides > 0, sides, 1)])


def clear_missing_joints(joints: np.ndarray) -> np.ndarray:
    """OpenPose's records of MPII hold a missing joint as a hidden one at 0, 0; it gets v = 0."""
    return joints * joints[..., :2].any(2, keepdims=True)


def to_instances(metadata: Metadata) -> Instances:
    joints = to_coco_visibility(metadata.joints)
    unit = UNIT_HEIGHT if metadata.dataset.startswith("COCO") else _MPII_UNIT_HEIGHT
    return Instances(joints, make_person_boxes(joints, metadata.centres, metadata.scales, unit))


def get_origin(dataset: str) -> float:
    """MPII counts pixels from 1."""
    return float(dataset.startswith("MPI"))
