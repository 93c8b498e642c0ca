import numpy as np
import pytest
from pycocotools import mask as coco_mask

from tests.support.annotation_files import (
    make_coco_content,
    make_coco_object,
    make_rectangle,
    write_json,
)
from torchpose_data.annotations.load import load_annotations
from torchpose_data.core.errors import DataError

LABELLED, UNLABELLED = [5, 5, 2] * 3, [0] * 9


@pytest.fixture
def load(tmp_path):
    def load_objects(*objects):
        return load_annotations(
            write_json(tmp_path, make_coco_content() | {"annotations": objects})
        )

    return load_objects


def fill_boxes(*boxes):
    region = np.zeros((40, 60), bool)
    for x, y, w, h in boxes:
        region[y : y + h, x : x + w] = True
    return region


def encode_rle(region):
    changes = np.flatnonzero(np.diff(region.ravel("F"), prepend=False))
    return {"size": [40, 60], "counts": np.diff([0, *changes, region.size]).tolist()}


def encode_compressed_rle(region):
    counts = coco_mask.encode(np.asfortranarray(region, np.uint8))["counts"]
    return {"size": [40, 60], "counts": counts.decode()}


def make_crowd(segmentation):
    return make_coco_object(7, (0, 0, 60, 40), UNLABELLED, iscrowd=True, segmentation=segmentation)


def assert_ignores(annotations, region):
    mask = annotations.miss_mask(0)
    assert mask.dtype == np.uint8
    np.testing.assert_array_equal(mask, np.where(region, 0, 255))


BOX, OTHER = (10, 5, 20, 10), (40, 20, 5, 5)


@pytest.mark.parametrize(
    "segmentation",
    [
        [make_rectangle(*BOX)],
        make_rectangle(*BOX),
        [[1, 1, 50, 30], make_rectangle(*BOX)],
        np.reshape(make_rectangle(*BOX), (4, 2)).tolist(),
        encode_rle(fill_boxes(BOX)),
        encode_compressed_rle(fill_boxes(BOX)),
    ],
    ids=["polygon", "flat", "two points first", "points", "plain RLE", "compressed RLE"],
)
def test_segmentation_variants_give_equal_masks(load, segmentation):
    annotations = load(make_coco_object(7, (0, 0, 60, 40), UNLABELLED, segmentation=segmentation))
    assert_ignores(annotations, fill_boxes(BOX))


@pytest.mark.parametrize("segmentation", [None, [], [[]], {}, "", [[1, 1, 50, 30]]])
def test_box_is_masked_without_segmentation(load, segmentation):
    assert_ignores(
        load(make_coco_object(7, BOX, UNLABELLED, segmentation=segmentation)), fill_boxes(BOX)
    )


def test_all_polygons_are_drawn(load):
    person = make_coco_object(
        7, BOX, UNLABELLED, segmentation=[make_rectangle(*BOX), make_rectangle(*OTHER)]
    )
    assert_ignores(load(person), fill_boxes(BOX, OTHER))


def test_crowd_mask_excludes_preceding_people(load):
    first, second = fill_boxes((0, 0, 25, 40)), fill_boxes((35, 0, 25, 30))
    after = (2, 30, 5, 5)
    annotations = load(
        make_coco_object(7, BOX, LABELLED),
        make_crowd(encode_rle(first)),
        make_coco_object(7, OTHER, LABELLED),
        make_crowd(encode_compressed_rle(second)),
        make_coco_object(7, after, LABELLED),
    )
    assert_ignores(annotations, (first | second) & ~fill_boxes(BOX, OTHER))
    np.testing.assert_array_equal(annotations.all_mask(0), (first | second | fill_boxes(BOX)) * 255)


def test_mask_is_none_without_ignored_regions(load):
    annotations = load(make_coco_object(7, BOX, LABELLED))
    assert annotations.miss_mask(0) is annotations.miss_mask(1) is None
    np.testing.assert_array_equal(annotations.all_mask(1), fill_boxes())


@pytest.mark.parametrize("density", [0, 0.001, 0.1, 0.5, 1])
def test_compressed_rle_round_trips_with_pycocotools(load, density):
    region = np.random.default_rng(0).random((40, 60)) < density
    assert_ignores(load(make_crowd(encode_compressed_rle(region))), region)


def test_empty_runs_are_ignored(load):
    counts = [0, 0, 40, 20, *[0] * 5001, 20, 2320, 0]
    annotations = load(make_crowd({"counts": counts}), make_coco_object(7, OTHER, UNLABELLED))
    assert_ignores(annotations, fill_boxes((1, 0, 1, 40), OTHER))


@pytest.mark.parametrize(
    "segmentation",
    [
        {"size": [40, 60], "counts": [100, 100]},
        {"size": [40, 60], "counts": [2500, -100]},
        {"size": [40, 60], "counts": [2**32, 2400]},
        {"size": [60, 40], "counts": [0, 2400]},
        {"size": [40, 60], "counts": "oooooooooo0"},
        {"size": [40, 60], "counts": "5o"},
        {"size": [40, 60], "counts": "é"},
        [[1, 2, 3, 4, 5, 6, 7]],
        [[0, 0, 1e12, 0, 5, 5]],
        [[0, 0, 9e5, 9e5] * 100],
        [[0, 0, float("nan"), 0, 5, 5]],
        [[0, 0, "nan", 0, 5, 5]],
        [[0, 0, 9, 0, 5, 5], 3],
    ],
)
def test_invalid_segmentation_raises_on_load(load, segmentation):
    with pytest.raises(DataError, match=r"set\.json: annotations\[1\]: the segmentation"):
        load(make_coco_object(7, BOX, LABELLED), make_crowd(segmentation))


def test_mask_identity_depends_only_on_mask(load):
    unlabelled, full_crowd = (
        make_coco_object(7, BOX, UNLABELLED),
        make_crowd([make_rectangle(0, 0, 60, 40)]),
    )
    labelled = make_coco_object(7, BOX, LABELLED)
    different = [
        [labelled],
        [unlabelled],
        [unlabelled | {"segmentation": [make_rectangle(*OTHER)]}],
        [unlabelled | {"segmentation": []}],
        [unlabelled | {"segmentation": [], "bbox": OTHER}],
        [full_crowd, labelled],
        [labelled, full_crowd],
        [unlabelled, full_crowd],
    ]
    assert len({load(*objects).mask_identity(0) for objects in different}) == len(different)
    assert load(unlabelled, labelled).mask_identity(0) == load(unlabelled).mask_identity(0)
