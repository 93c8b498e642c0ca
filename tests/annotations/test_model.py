import numpy as np
import pytest

from tests.support.annotation_files import write_image
from torchpose_data.annotations.model import Annotations
from torchpose_data.core.errors import DataError
from torchpose_data.skeleton.model import Skeleton
from torchpose_data.skeleton.presets import COCO

GREY = np.full((30, 50), 9, np.uint8)


def test_from_arrays_accepts_paths_arrays_and_all_shapes(tmp_path):
    red = np.full((20, 10, 3), (255, 0, 0), np.uint8)
    points = [[[[1, 2, 1], [3, 4, 0]], [[5, 6, 2], [np.nan, 8, 2]]], [[1, 1], [9, 5]], []]
    skeleton = Skeleton(["a", "b"], [("a", "b")], [], sigmas=[0.1, 0.2])
    annotations = Annotations.from_arrays(
        [red, write_image(tmp_path / "a.png"), GREY], points, skeleton
    )
    assert annotations.sizes.tolist() == [[20, 10], [40, 60], [30, 50]]
    assert annotations.starts.tolist() == [0, 2, 3, 3]
    assert annotations.joints[:2].tolist() == [[[1, 2, 1], [0, 0, 0]], [[5, 6, 2], [0, 0, 0]]]
    assert annotations.boxes[2].tolist() == [1, 1, 8, 4]
    assert [annotations.images[i].read()[0, 0].tolist() for i in (0, 2)] == [[0, 0, 255], [9, 9, 9]]
    assert annotations.skeleton() == annotations.plain_skeleton() == skeleton
    assert annotations.plain_skeleton().sigmas == {"a": 0.1, "b": 0.2}


def test_from_arrays_uses_boxes_and_preset_without_mutating_input():
    points = np.full((1, 2, 17, 3), 2.0)
    annotations = Annotations.from_arrays(
        [GREY], points, "coco", boxes=[[[1, 2, 3, 4], [np.nan] * 4]]
    )
    assert (annotations.boxes[0].tolist(), annotations.derived_boxes.tolist()) == (
        [1, 2, 3, 4],
        [False, True],
    )
    assert (annotations.skeleton(), annotations.plain_skeleton().joints) == (COCO, COCO.stored)
    assert (points == 2).all()


@pytest.mark.parametrize(
    ("images", "points", "message"),
    [
        ([GREY], [], "0 arrays for 1 images"),
        ([GREY], [np.zeros((1, 3, 2))], r"keypoints\[0\]: has the shape \(1, 3, 2\)"),
        ([GREY / 255], [[]], r"images\[0\]: is float64"),
        ([np.zeros((3, 30, 50), np.uint8)], [[]], r"shape \(3, 30, 50\)"),
        ([GREY], [[[1, np.inf], [1, 1]]], r"images\[0\], instance 0"),
        ("photos", [[]], "must be a list"),
    ],
)
def test_invalid_input_raises(images, points, message):
    with pytest.raises(DataError, match=message):
        Annotations.from_arrays(images, points, ["a", "b"])


def test_joints_round_trip_with_coco_flags():
    keypoints = [[[5, 6, 2], [7, 8, 1], [0, 0, 0], [0, 0, -1]]]
    annotations = Annotations.from_arrays([np.zeros((20, 20), np.uint8)], [keypoints])
    assert annotations.joints.tolist() == keypoints
