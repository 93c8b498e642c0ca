import numpy as np

from tests.support.annotation_files import (
    generate_corrupted_copies,
    is_usable,
    write_image,
    write_json,
)
from tests.support.dlc_projects import open_phase
from torchpose_data.skeleton.presets import MPII


def make_record(image, **changes):
    record = {"image": image, "center": [21, 11], "scale": 0.2, "joints_vis": [0] + [1] * 15}
    return record | {"joints": [[-1, -1]] + [[n + 1, 5] for n in range(15)]} | changes


def test_mpii_coordinates_and_boxes_match_mmpose(tmp_path):
    for name in ("07.jpg", "08.jpg"):
        write_image(tmp_path / "images" / name)
    records = [make_record("07.jpg"), make_record("08.jpg"), make_record("07.jpg", center=[-1, -1])]
    annotations = open_phase(write_json(tmp_path, records, "annot/train.json"))
    assert annotations.joints[0, :3].tolist() == [[0, 0, 0], [0, 4, 2], [1, 4, 2]]
    np.testing.assert_allclose(annotations.boxes[0], [0, -7, 40, 40])
    assert annotations.derived_boxes.tolist() == [False, True, False]
    assert (annotations.image_id(1), annotations.instance_id(1), annotations.head_sizes[0]) == (
        8,
        2,
        5,
    )
    assert (annotations.skeleton(), annotations.plain_skeleton().joints) == (MPII, MPII.stored)


def test_corrupt_records_load_or_raise_user_error(tmp_path):
    write_image(tmp_path / "07.jpg")
    copies = generate_corrupted_copies([make_record("07.jpg"), make_record("07.jpg", scale=1)], 200)
    assert {is_usable(write_json(tmp_path, content)) for content in copies} == {True, False}


def test_mmpose_example_file(shared):
    annotations = open_phase(shared / "datasets/mpii/test_mpii.json")
    assert (len(annotations), annotations.joints[0, 0].tolist()) == (5, [803, 710, 2])
