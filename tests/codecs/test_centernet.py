"""CenterNet's targets against precomputed values.

The image is 200 x 100 and the input 100 x 80, so s = 0.5 and the offset is (0, 15). The box
(42, 20)-(86, 56) becomes (21, 25)-(43, 43): at stride 4, 5.5 x 4.5 cells about (8, 8.5).
"""

import math
from functools import partial

import numpy as np
import pytest
from torch.utils.data import default_collate

import torchpose_data as tpd
from tests.support.annotation_files import make_coco_object
from tests.support.synthetic import are_equal, save, write_coco, write_lines

IMAGE = np.full((100, 200, 3), (51, 102, 255), np.uint8)
BOX, LANDMARKS = (42, 20, 44, 36), [60, 30, 2, 50, 50, 1, 0, 0, 0]
CATEGORIES = [{"id": 3, "name": "cat"}, {"id": 9, "name": "dog"}]
Dataset = partial(tpd.CenterNetDataset, crop_size=(80, 100))


@pytest.fixture
def open_box_list(tmp_path):
    save(tmp_path / "a.png", IMAGE)
    return lambda boxes="42 20 86 56", **settings: Dataset(
        write_lines(tmp_path / "boxes.txt", f"a.png {boxes}"), **settings
    )


@pytest.fixture
def open_annotated(tmp_path):
    """A dog in the first image, then `others`; a cat in the second."""

    def open_dataset(*others, **settings):
        objects = [make_coco_object(100, BOX, LANDMARKS, category_id=9), *others]
        objects.append(make_coco_object(101, BOX, LANDMARKS, category_id=3))
        return Dataset(write_coco(tmp_path, [IMAGE] * 3, objects, CATEGORIES), **settings)

    return open_dataset


def assert_one_object(sample, cell, offset, size, points=(), is_labelled=()):
    x, y = cell
    values = [offset, np.log(size), points, [1, *is_labelled]]
    for planes, expected in zip(sample[2:], values, strict=True):
        assert planes[:, y, x].tolist() == pytest.approx(list(expected), abs=1e-6)
        assert planes.count_nonzero() == planes[:, y, x].count_nonzero()
    assert (sample.centermap == 1).nonzero()[:, 1:].tolist() == [[y, x]]


def test_image_is_letterboxed_as_bgr_divided_by_255(open_box_list):
    expected = np.zeros((3, 80, 100))
    expected[:, 15:65] = np.reshape([0.2, 0.4, 1], (3, 1, 1))
    np.testing.assert_allclose(open_box_list()[0].data, expected, atol=1e-6)


def test_box_encodes_peak_offset_and_log_size(open_box_list):
    sample = open_box_list()[0]
    assert [tuple(t.shape) for t in sample[1:]] == [(c, 20, 25) for c in (1, 2, 2, 0, 1)]
    assert_one_object(sample, (8, 8), (0, 0.5), (5.5, 4.5))
    assert sample.centermap[0, 8, 11] == pytest.approx(math.exp(-0.5))
    assert sample.centermap[0, 9, 17] == pytest.approx(math.exp(-82 / 18))
    assert sample.centermap[0, 10, 17] == 0  # 85 / 18 is above the cutoff


def test_image_without_boxes_has_zero_targets(open_box_list, open_annotated):
    assert not any(
        t.any() for sample in (open_box_list("")[0], open_annotated()[2]) for t in sample[1:]
    )


def test_last_box_overwrites_shared_cell_and_landmarks(open_annotated):
    later = make_coco_object(100, (58, 32, 16, 8), [0, 0, 0, 0, 0, 0, 72, 42, 2], category_id=9)
    points = [0, 0, 0, 0, 1, 1]
    assert_one_object(open_annotated(later)[0], (8, 8), (0.25, 0.25), (2, 1), points, [0, 0, 1])


def test_classes_and_landmarks_come_from_coco(open_annotated):
    dataset = open_annotated()
    assert (dataset.class_names, dataset.category_ids) == (("cat", "dog"), (3, 9))
    assert [dataset[i].centermap.amax(dim=(1, 2)).tolist() for i in (0, 1)] == [[0, 1], [1, 0]]
    points = [-0.5, -0.5, -1.75, 2, 0, 0]
    assert_one_object(dataset[0], (8, 8), (0, 0.5), (5.5, 4.5), points, [1, 1, 0])
    assert_one_object(open_annotated(landmarks=False)[0], (8, 8), (0, 0.5), (5.5, 4.5))
    assert len(open_annotated(num_classes=5)[0].centermap) == 5
    with pytest.raises(tpd.ConfigError, match=r"num_classes: got 1.*has 2"):
        open_annotated(num_classes=1)


@pytest.mark.parametrize("with_points", [True, False])
def test_yolo_sample_equals_coco_sample(open_annotated, tmp_path, with_points):
    save(tmp_path / "yolo/images/train/a.png", IMAGE)
    (tmp_path / "yolo/labels/train").mkdir(parents=True)
    points = " 0.3 0.3 2 0.25 0.5 1 0 0 0" * with_points
    write_lines(tmp_path / "yolo/labels/train/a.txt", f"1 0.32 0.38 0.22 0.36{points}")
    shape = ["kpt_shape: [3, 3]", "flip_idx: [0, 2, 1]"] * with_points
    source = write_lines(
        tmp_path / "yolo/data.yaml", "train: images/train", "names: [a, b]", *shape
    )
    draws = {"flip": True, "shift": (1, 0)}  # avoids a rounding tie on the cell boundary
    expected = open_annotated(landmarks=with_points).replay(0, **draws)
    for actual, expected_tensor in zip(Dataset(source).replay(0, **draws), expected, strict=True):
        np.testing.assert_allclose(actual, expected_tensor, atol=1e-5)


def test_crowd_and_zero_box_have_no_center(open_annotated):
    crowd = make_coco_object(100, (120, 20, 60, 60), [0] * 9, category_id=3, iscrowd=1)
    empty = make_coco_object(100, (0, 0, 0, 0), [0] * 9, category_id=3, segmentation=[])
    assert are_equal(open_annotated(crowd, empty)[0], open_annotated()[0])


def test_flip_mirrors_box_and_swaps_landmarks(open_annotated):
    sample = open_annotated().replay(0, flip=True)
    points = [0.5, -0.5, 0, 0, 1.75, 2]
    assert_one_object(sample, (17, 8), (0, 0.5), (5.5, 4.5), points, [1, 0, 1])


@pytest.mark.parametrize("crop_class", [tpd.WholeImageCrop, tpd.PersonCrop, tpd.BoxCrop])
def test_flip_swaps_classes_of_opposite_sides_and_decoding_restores_them(tmp_path, crop_class):
    categories = [{"id": 1, "name": "left_hand"}, {"id": 2, "name": "right_hand"}]
    objects = [make_coco_object(100, BOX, LANDMARKS, category_id=index) for index in (1, 2)]
    objects[1]["image_id"] = 101
    source = write_coco(tmp_path, [IMAGE] * 2, objects, categories)
    dataset = tpd.PoseDataset(source, crop_class(crop_size=64), tpd.CenterNetCodec(), meta=True)
    batch, meta = default_collate([dataset.replay(0, flip=flip) for flip in (False, True)])
    assert batch.centermap.amax(dim=(2, 3)).tolist() == [[1, 0], [0, 1]]
    assert tpd.flip_back(dataset, batch.centermap)[1].amax(dim=(1, 2)).tolist() == [1, 0]
    detections = tpd.decode_boxes(dataset, *batch[1:4], meta=meta)
    assert [sample.classes.tolist() for sample in detections] == [[0], [0]]


@pytest.mark.parametrize(
    "crop",
    [tpd.PersonCrop(crop_size=64, scale_by=1.0), tpd.BoxCrop(crop_size=64, scale_by=1.0)],
    ids=["person", "box"],
)
def test_instance_outside_the_crop_has_no_center(tmp_path, crop):
    far = make_coco_object(100, (150, 20, 30, 30), [160, 30, 2] * 3)
    source = write_coco(tmp_path, [IMAGE], [make_coco_object(100, BOX, LANDMARKS), far])
    dataset = tpd.PoseDataset(source, crop, tpd.CenterNetCodec(), phase="val")
    for sample in dataset:
        assert (sample.centermap == 1).sum() == sample.mask[0].sum() == 1


def test_scale_is_about_center_and_shift_is_in_input_pixels(open_box_list):
    """s = 0.25 and the offset is (25 + 6, 27 - 3): the box is (41.5, 29)-(52.5, 38)."""
    sample = open_box_list().replay(0, scale=0.5, shift=(6, -3))
    assert_one_object(sample, (11, 8), (0.75, 0.375), (2.75, 2.25))
    expected = np.zeros((80, 100))
    expected[24:49, 31:81] = 1
    np.testing.assert_allclose(sample.data[2], expected, atol=1e-6)


def test_box_outside_input_is_clipped_then_dropped(open_box_list):
    assert_one_object(open_box_list().replay(0, shift=(-31, 0)), (1, 8), (0.5, 0.5), (3, 4.5))
    assert not any(t.any() for t in open_box_list().replay(0, shift=(-43, 0))[1:])


def test_center_outside_map_uses_last_cell_and_larger_offset(open_box_list):
    assert_one_object(open_box_list("190 20 230 56")[0], (24, 8), (2.25, 0.5), (5, 4.5))


def test_paper_radius_grows_with_box_size(open_box_list):
    """At 20 x 12 cells the smallest root is (-44.8 + sqrt(44.8^2 + 11.2 x 72)) / 2 = 4.12."""
    peak = open_box_list("20 2 180 98", radius="paper")[0].centermap[0].numpy()
    y, x = np.mgrid[-4:5, -4:5]
    expected = np.zeros((20, 25))
    expected[6:15, 8:17] = np.exp(-(x**2 + y**2) / (2 * (9 / 6) ** 2))
    np.testing.assert_allclose(peak, expected, atol=1e-6)
    assert open_box_list("20 20 24 24", radius="paper")[0].centermap.count_nonzero() == 1


def test_default_parameters_are_deterministic(open_box_list):
    assert open_box_list().inspect(0).draws == {
        "scale": 1,
        "shift": (0, 0),
        "flip": False,
        "degrees": 0,
    }


def test_box_outside_image_raises_with_location(open_box_list):
    with pytest.raises(tpd.DataError, match=r"boxes.txt, line 1: the box \[300.*200 x 100"):
        open_box_list("300 20 320 56")[0]
