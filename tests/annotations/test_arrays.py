"""`Annotations.from_arrays` on the values that Arrow, pandas and Hugging Face return."""

import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.annotation_files import write_image

POINTS = [[[10, 10], [30, 25]], [[40, 5], [50, 30]]]
NAMES = ["head", "tail"]


class ArrowScalar:
    def __init__(self, value):
        self._value = value

    def as_py(self):
        return self._value


def to_nested_arrays(values):
    """A list column's cell as pandas reads it from Parquet: arrays of objects."""
    if not isinstance(values[0], list):
        return np.array(values)
    return np.fromiter(map(to_nested_arrays, values), object)


@pytest.mark.parametrize(
    "wrap",
    [
        ArrowScalar,
        lambda path: {"bytes": None, "path": path},  # Hugging Face's `imagefolder`
        lambda path: ArrowScalar({"bytes": None, "path": path}),
    ],
)
def test_cell_without_bytes_is_read_from_its_path(tmp_path, wrap):
    path = str(write_image(tmp_path / "a.png"))
    annotations = tpd.Annotations.from_arrays([wrap(path)], [POINTS], NAMES)
    assert list(annotations.images) == [path]
    assert annotations.sizes.tolist() == [[40, 60]]


@pytest.mark.parametrize("cell", [None, ArrowScalar(None), {"bytes": None, "path": None}])
def test_null_image_is_named(cell):
    with pytest.raises(tpd.DataError, match=r"images\[0\]: is null"):
        tpd.Annotations.from_arrays([cell], [POINTS], NAMES)


def test_embedded_bytes_take_precedence_over_the_path(tmp_path):
    content = write_image(tmp_path / "a.png", height=44).read_bytes()
    cell = {"bytes": content, "path": str(write_image(tmp_path / "b.png"))}
    assert tpd.Annotations.from_arrays([cell], [POINTS], NAMES).sizes.tolist() == [[44, 60]]


def test_keypoints_and_boxes_may_be_nested_object_arrays():
    boxes = [[1, 2, 30, 30], [35, 2, 20, 30]]
    images = [np.zeros((40, 60), np.uint8)]
    annotations = tpd.Annotations.from_arrays(
        images, [to_nested_arrays(POINTS)], NAMES, boxes=[to_nested_arrays(boxes)]
    )
    assert annotations.joints[..., :2].tolist() == POINTS
    assert annotations.boxes.tolist() == boxes


def test_val_images_index_is_ambiguous_in_two_lists_of_bytes(tmp_path):
    contents = [write_image(tmp_path / "a.png", value=n).read_bytes() for n in range(4)]
    halves = contents[:2], contents[2:]
    sources = [tpd.Annotations.from_arrays(half, [POINTS] * 2, NAMES) for half in halves]
    with pytest.raises(tpd.DataError, match="matches 2 images"):
        tpd.TopDownDataset(sources, val_images=["images[0]"])
