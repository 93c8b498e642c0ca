import json
import os

import cv2
import numpy as np
import pytest

from tests.support.annotation_files import make_coco_content, make_coco_object, write_json
from tests.support.paths import ROOT
from torchpose_data.annotations.load import load_annotations
from torchpose_data.annotations.pose_records import PoseRecords
from torchpose_data.core.errors import ConfigError, DataError
from torchpose_data.skeleton.file_format import load_skeleton
from torchpose_data.skeleton.presets import COCO

CROWDPOSE = ROOT / "configs/skeletons/crowdpose.yaml"


def make_person(x, joints=17, image=7, side=100):
    keypoints = [x, 5, 2] * joints + [0, 0, 0] * (17 - joints)
    return make_coco_object(image, (x, 0, side, side), keypoints)


@pytest.fixture
def select_records(tmp_path):
    def make_records(people, names=COCO.stored, **rule):
        content = {"annotations": people, "categories": [{"id": 1, "keypoints": names}]}
        annotations = load_annotations(write_json(tmp_path, make_coco_content() | content))
        return PoseRecords(annotations, annotations.skeleton(), **rule)

    return make_records


def get_main_xs(records):
    return [records.metadata(r).joints[0, 0, 0] for r in range(len(records))]


# 20 is near 0; 40 is near 20 alone, which was not kept; 70 is exactly far enough from 40.
PEOPLE = [
    make_person(300, 0),
    make_person(0),
    make_person(20),
    make_person(40, 5),
    make_person(70),
    make_person(200, 4),
]
PEOPLE += [make_person(400, side=31), make_person(500, side=32), make_person(1, image=9)]


def test_openpose_skeleton_uses_openpose_thresholds(select_records):
    records = select_records(PEOPLE)
    assert get_main_xs(records) == [0, 40, 70, 500, 1]
    assert records.images.tolist() == [0, 0, 0, 0, 2]
    assert records.dropped == {"unlabelled": 1, "min_joints": 1, "min_area": 1, "min_separation": 1}


def test_thresholds_are_independent(select_records):
    assert get_main_xs(select_records(PEOPLE, min_joints=0)) == [0, 40, 70, 200, 500, 1]
    assert get_main_xs(select_records(PEOPLE, min_area=0)) == [0, 40, 70, 400, 500, 1]
    assert get_main_xs(select_records(PEOPLE, min_separation=0)) == [0, 20, 40, 70, 500, 1]
    with pytest.raises(ConfigError, match="min_area"):
        select_records(PEOPLE, min_area=-1)


def test_other_skeletons_keep_all_labelled_instances(select_records):
    assert get_main_xs(select_records(PEOPLE, list("abcdefghijklmnopq"))) == [
        0,
        20,
        40,
        70,
        200,
        400,
        500,
        1,
    ]


def test_record_lists_main_person_first(select_records):
    records = select_records(PEOPLE)
    record, xs = records.metadata(1), [40, 0, 20, 70, 200, 400, 500]
    sides = np.array([100] * 5 + [31, 32])
    assert record.joints[:, 0, 0].tolist() == xs
    np.testing.assert_array_equal(record.centres, np.stack([xs + sides / 2, sides / 2], 1))
    np.testing.assert_array_equal(record.scales, (sides / 368).astype(np.float32))
    assert (*record[:3], *record[6:]) == ("COCO", 40, 60, False, 4, 1, 1, 5)
    assert records.metadata(4).annolist_index == 2


def test_record_arrays_are_copies(select_records):
    records = select_records(PEOPLE)
    for array in (*records.metadata(4)[3:6], *records.image_with_rows(2)[0][3:6]):
        assert (array.dtype, array.flags.c_contiguous) == (np.float32, True)
        array[:] = -1
    assert all(array.min() >= 0 for array in records.metadata(4)[3:6])


def test_image_record_has_all_labelled_people(select_records):
    records = select_records(PEOPLE)
    assert records.image_with_rows(0)[0].joints[:, 0, 0].tolist() == [0, 20, 40, 70, 200, 400, 500]
    assert records.image_with_rows(1)[0].joints.shape == (0, 17, 3)


def test_empty_records_error_counts_each_threshold(select_records):
    with pytest.raises(DataError, match="min_joints=5 dropped 2, min_area=1024 dropped 1"):
        select_records([make_person(0, 4), make_person(200, 4), make_person(400, side=9)])
    with pytest.raises(DataError, match="has no annotations; export it with them"):
        select_records([])


def load_records(path, skeleton=None):
    annotations = load_annotations(path)
    return PoseRecords(annotations, annotations.skeleton(skeleton))


@pytest.fixture(scope="module")
def record_pair(shared):
    names = "annotations/person_keypoints_train2017.json", "openpose/COCO.json"
    return [load_records(shared / "coco" / name) for name in names]


def test_coco_records_match_openpose_scripts(record_pair):
    actual, expected = record_pair
    assert len(actual) == len(expected) == 37
    for r in range(37):
        a, b = actual.metadata(r), expected.metadata(r)
        assert (*a[:3], *a[6:]) == (*b[:3], *b[6:])
        np.testing.assert_array_equal(a.joints, b.joints)
        np.testing.assert_array_equal(a.centres, b.centres)
        np.testing.assert_allclose(a.scales, b.scales, rtol=0, atol=5e-4)  # written to 3 decimals
        path = actual.annotations.image_path(actual.images[r])
        assert os.path.samefile(path, expected.annotations.image_path(expected.images[r]))


def test_coco_masks_match_openpose_except_at_edges(shared, tmp_path, record_pair):
    content = json.loads((shared / "coco/annotations/person_keypoints_train2017.json").read_text())
    for entry in content["annotations"]:
        if not entry["iscrowd"]:
            del entry["segmentation"][1:]  # the scripts draw only the first polygon
    actual, expected = (
        load_annotations(write_json(tmp_path, content)),
        record_pair[1].annotations,
    )
    index = {actual.image_id(i): i for i in range(len(actual))}
    for j in range(len(expected)):
        i = index[expected.image_id(j)]
        assert (actual.miss_mask(i) is None) == (expected.miss_mask(j) is None)
        for a, b in (
            (actual.miss_mask(i), expected.miss_mask(j)),
            (actual.all_mask(i), expected.all_mask(j)),
        ):
            if a is not None:
                # MATLAB counts pixels from 1, which moves an outline by half a pixel.
                assert (a == b)[~(find_edges(a) | find_edges(b))].all()


def find_edges(mask):
    square = np.ones((3, 3), np.uint8)
    padded = np.pad(mask, 1, constant_values=128)  # the image's border counts as an edge
    return cv2.morphologyEx(padded, cv2.MORPH_GRADIENT, square)[1:-1, 1:-1] > 0


@pytest.mark.parametrize(
    ("name", "count", "num_parts", "pairs"),
    [("ap10k", 2, 51, 7), ("crowdpose", 4, 40, 6), ("fly", 2, 82, 14), ("onehand10k", 4, 61, 0)],
)
def test_public_datasets_define_their_skeletons(shared, name, count, num_parts, pairs):
    annotations = load_annotations(shared / f"datasets/{name}/test_{name}.json")
    skeleton = annotations.skeleton(load_skeleton(CROWDPOSE) if name == "crowdpose" else None)
    assert len(PoseRecords(annotations, skeleton)) == count
    assert (skeleton.num_parts, len(skeleton.mirror_pairs)) == (num_parts, pairs)
    assert all(os.path.isfile(annotations.image_path(i)) for i in range(len(annotations)))


def test_coco_instances_have_80_classes(shared):
    source = shared / "coco/annotations/instances_train2017.json"
    annotations = load_annotations(source)
    assert (len(annotations), annotations.joints.shape) == (50, (470, 0, 3))
    assert (annotations.class_names[0], annotations.category_ids[79]) == ("person", 90)
