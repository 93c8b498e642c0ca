import os
import pickle

import numpy as np
import pytest

from tests.support.annotation_files import (
    generate_corrupted_copies,
    is_usable,
    write_image,
    write_json,
)
from torchpose_data.annotations.load import load_annotations
from torchpose_data.annotations.pose_records import PoseRecords
from torchpose_data.core.errors import ConfigError, DataError
from torchpose_data.skeleton.presets import COCO, MPII

NOTHING = {"_ArrayType_": "double", "_ArraySize_": [0, 0], "_ArrayData_": None}
MISS = "train2014_mask_miss_000000000042.png"


def joints(person, count):
    return [[10.0 * person + 1, float(k), 1.0] for k in range(count)]


def to_jsonlab(values):
    return NOTHING if not values else values[0] if len(values) == 1 else values


def record(main, others=(), count=16, **changes):
    """An MPII record in which person p is centred at (p, p) and has the scale p + 1."""
    return {
        "dataset": "MPI",
        "isValidation": 0.0,
        "img_paths": "a.jpg",
        "img_width": 60.0,
        "img_height": 40.0,
        "objpos": [main, main],
        "joint_self": joints(main, count),
        "scale_provided": main + 1.0,
        "joint_others": to_jsonlab([joints(p, count) for p in others]) if others else [],
        "objpos_other": to_jsonlab([[p, p] for p in others]),
        "scale_provided_other": to_jsonlab([p + 1.0 for p in others]),
        "numOtherPeople": float(len(others)),
        "annolist_index": 5.0,
        "people_index": main + 1.0,
    } | changes


def make_coco_record(**changes):
    fields = {"dataset": "COCO", "img_paths": "train2014/COCO_train2014_000000000042.jpg"}
    return record(0, count=17, image_id=42.0, **fields | changes)


def make_records(directory, content, **options):
    annotations = load_annotations(write_json(directory, content), **options)
    return PoseRecords(annotations, annotations.skeleton())


@pytest.mark.parametrize("others", [(), (1,), (2, 1)])
@pytest.mark.parametrize(
    "wrap", [lambda r: {"root": [r]}, lambda r: {"root": r}, lambda r: [r], lambda r: r]
)
def test_jsonlab_variants_preserve_record(tmp_path, wrap, others):
    records = pickle.loads(pickle.dumps(make_records(tmp_path, wrap(record(0, others)))))
    metadata, people = records.metadata(0), [0, *others]
    assert metadata.joints.tolist() == [joints(p, 16) for p in people]
    assert metadata.centres.tolist() == [[p, p] for p in people]
    assert metadata.scales.tolist() == [p + 1 for p in people]
    assert (*metadata[:3], *metadata[6:]) == ("MPI", 40, 60, False, 1, 5, 0, 1)
    assert records.annotations.skeleton() == MPII


def test_images_and_people_are_deduplicated(tmp_path):
    elsewhere = record(0, img_paths="b.jpg", isValidation=1.0)
    records = make_records(tmp_path, [record(0, [1]), elsewhere, record(1, [0])])
    assert records.annotations.starts.tolist() == [0, 2, 3]
    assert records.images.tolist() == [0, 1, 0]
    assert records.is_validation.tolist() == [False, True, False]
    assert records.metadata(2).joints.tolist() == [joints(1, 16), joints(0, 16)]
    assert records.image_with_rows(0)[0].scales.tolist() == [1, 2]
    assert records.image_with_rows(1)[0].is_validation


@pytest.mark.parametrize(("dataset", "num_parts"), [("mpii", 43), ("horses", 16)])
def test_skeleton_depends_on_dataset_name(tmp_path, dataset, num_parts):
    annotations = make_records(tmp_path, record(0, dataset=dataset)).annotations
    assert annotations.skeleton().num_parts == num_parts


def test_mpii_missing_joint_is_unlabelled(tmp_path):
    content = record(0)
    content["joint_self"][3:5] = [[0, 0, 0], [7, 8, 0]]
    assert make_records(tmp_path, content).metadata(0).joints[0, 3:5].tolist() == [
        [0, 0, 2],
        [7, 8, 0],
    ]


def test_mpii_masks_are_used_if_there_are_any(tmp_path):
    (tmp_path / "mask2014").mkdir()
    assert make_records(tmp_path, record(0)).annotations.miss_mask(0) is None
    masks = write_image(tmp_path / "masks/mask_a.jpg", value=0).parent
    annotations = make_records(tmp_path, record(0), masks=masks).annotations
    np.testing.assert_array_equal(annotations.miss_mask(0), np.zeros((40, 60)))
    assert annotations.all_mask(0) is None


def test_coco_records_need_their_masks(tmp_path):
    with pytest.raises(DataError, match="Pass masks="):
        make_records(tmp_path, make_coco_record())
    (tmp_path / "mask2014").mkdir()
    annotations = make_records(tmp_path, make_coco_record()).annotations
    assert (annotations.skeleton(), annotations.image_id(0)) == (COCO, 42)
    with pytest.raises(DataError, match=MISS):
        annotations.miss_mask(0)
    write_image(tmp_path / "mask2014" / MISS, 60, 40)
    with pytest.raises(DataError, match=f"{MISS}: is 40 x 60"):
        annotations.miss_mask(0)


def test_mask_identity_changes_with_file(tmp_path):
    path = write_image(tmp_path / "mask2014" / MISS.replace("train", "val"))
    annotations = make_records(tmp_path, make_coco_record(dataset="COCO_val")).annotations
    os.utime(path, (0, 0))
    before = annotations.mask_identity(0)
    assert annotations.miss_mask(0) is None
    write_image(path, value=0)
    assert annotations.mask_identity(0) != before
    assert not annotations.miss_mask(0).any()


@pytest.mark.parametrize(
    "prefix", ["train2014/COCO_train2014_", "COCO_train2014_", "", "train2017/", "val2017/"]
)
def test_coco_images_are_found_under_their_names_of_2014_and_2017(tmp_path, prefix):
    expected = write_image(tmp_path / "coco" / f"{prefix}000000000042.jpg")
    records = make_records(tmp_path, make_coco_record(), images=tmp_path / "coco", masks=tmp_path)
    assert records.annotations.image_path(0) == str(expected)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("`scale_provided` is 0", {"scale_provided": 0}),
        ("`numOtherPeople` is 2", {"numOtherPeople": 2}),
        ("`objpos_other` is given for 0", {"objpos_other": NOTHING}),
        (r"`joint_self` has the shape \(17, 3\)", {"joint_self": joints(0, 17)}),
        ("flag 7", {"joint_self": [[1, 1, 7]] * 16}),
    ],
)
def test_invalid_record_error_names_record(tmp_path, message, changes):
    with pytest.raises(DataError, match=rf"set\.json: record 1 \(a\.jpg\).*{message}"):
        make_records(tmp_path, [record(0, [1]), record(1, [0], **changes)])


def test_main_person_threshold_raises(tmp_path):
    with pytest.raises(ConfigError, match=r"min_area.*chosen already"):
        PoseRecords(make_records(tmp_path, record(0)).annotations, MPII, min_area=0)


@pytest.mark.filterwarnings("error")
def test_corrupt_file_loads_or_raises_user_error(tmp_path):
    first = record(0, [1], 2, bbox=[1, 2, 3, 4], segment_area=9, image_id=1)
    content = {"root": [first, record(1, [0, 2], 2)], "info": 1}
    outcomes = {is_usable(write_json(tmp_path, c)) for c in generate_corrupted_copies(content, 600)}
    assert outcomes == {True, False}


@pytest.mark.parametrize("location", ["a.jpg", "train2017/val/a.jpg"])
def test_only_coco_names_are_shortened(tmp_path, location):
    write_image(tmp_path / "train" / location)
    records = make_records(tmp_path, record(0, img_paths="val/a.jpg"), images=tmp_path / "train")
    assert records.annotations.image_path(0) == str(tmp_path / "train/val/a.jpg")
