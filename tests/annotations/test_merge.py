from collections import Counter

import numpy as np
import pytest

import torchpose_data as tpd
from tests.annotations.openpose_records import make_records, write_openpose
from tests.support.annotation_files import make_coco_content, write_json
from tests.support.dlc_projects import make_numbered_annotations, open_phase, write_project
from tests.support.format_conversion import read_lmdb_metadata, run_command
from torchpose_data.annotations.instances import ABSENT
from torchpose_data.annotations.model import Annotations
from torchpose_data.skeleton.presets import COCO, PRESETS
from torchpose_data.sources.conversions import to_coco_visibility


def test_merge_maps_joints_classes_ids_and_masks(tmp_path):
    coco, mice = write_json(tmp_path, make_coco_content()), write_project(tmp_path / "mice")
    annotations = open_phase([mice, coco, mice], rename={"snout": "Head"})
    assert annotations.skeleton().joints == ("Head", "leftear", "rightear", "left_paw", "right_paw")
    assert len(annotations.skeleton().limbs) == 4
    assert annotations.joints[2].tolist() == [
        [10, 6, 2],
        *[[0, 0, ABSENT]] * 2,
        [4, 30, 1],
        [0, 0, 0],
    ]
    assert annotations.parts.tolist() == [0, 0, 1, 1, 1, 2, 2]
    assert [annotations.image_id(i) for i in (0, 2, 5)] == ["0:0", "1:7", "2:0"]
    assert (annotations.class_names, annotations.category_ids) == (("animal", "cat"), (1, 2))
    assert annotations.classes.tolist() == [0, 0, 1, 1, 1, 0, 0]
    np.testing.assert_array_equal(annotations.miss_mask(2), open_phase(coco).miss_mask(0))
    assert open_phase([mice, coco]).image_id(2) == 7


def test_labelled_neck_replaces_openpose_midpoint():
    annotations = open_phase(
        [
            make_numbered_annotations(COCO.stored),
            make_numbered_annotations(PRESETS["crowdpose"].joints),
        ]
    )
    assert annotations.skeleton().joints == (*COCO.stored, "head", "neck")
    assert annotations.joints[:, -1, 2].tolist() == [ABSENT, 2]
    with_tail = open_phase(
        [make_numbered_annotations(COCO.stored), make_numbered_annotations(["nose", "tail"])]
    )
    assert with_tail.skeleton().joints == (*COCO.joints, "tail")
    assert with_tail.plain_skeleton().joints == (*COCO.stored, "tail")


def test_merge_preserves_openpose_records(tmp_path):
    annotations = open_phase(
        [make_numbered_annotations(["tail"], 2), write_openpose(tmp_path, [(0, 0), (0, 0)])]
    )
    records = make_records(annotations)
    assert [(m.dataset, m.number, m.total) for m in records] == [
        (name, n, 4) for n, name in enumerate(["MPI", "MPI", "COCO", "COCO"])
    ]
    assert [m.joints[0, :2, 1].tolist() for m in records] == [[0, 1], [0, 2], [1, 0], [2, 0]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rename": {"snoot": "nose"}}, "did you mean 'snout'"),
        ({"rename": {"snout": "tail"}}, "two joints named 'tail'"),
        ({"source_weights": [1, 2]}, "got 2 for 1 sources"),
        ({"images": "."}, "read already"),
    ],
)
def test_inapplicable_setting_raises(settings, message):
    with pytest.raises(tpd.ConfigError, match=message):
        open_phase(make_numbered_annotations(["snout", "tail"]), **settings)


def test_build_applies_split_weights_and_rename(tmp_path):
    sources = [
        make_numbered_annotations(["nose", "tail"], 23),
        make_numbered_annotations(["snout"], 9),
    ]
    options = {"val_fraction": 0.3, "rename": {"snout": "nose"}}
    for phase in ("train", "val"):
        out = tpd.build_lmdb(sources, tmp_path / phase, phase=phase, shuffle=False, **options).path
        built = np.concatenate([m.joints for m in read_lmdb_metadata(out, 2)])
        np.testing.assert_array_equal(
            to_coco_visibility(built), open_phase(sources, phase, **options).joints
        )
    report = tpd.build_lmdb(sources, tmp_path / "even", source_weights=[1, 1])
    assert Counter(m.joints[0, 0, 2] for m in read_lmdb_metadata(report.path, 3)) == {1: 23, 3: 23}
    assert "14 are repeats" in report.notes[1]


def test_build_command_accepts_project(tmp_path):
    config = write_project(tmp_path / "mice") / "config.yaml"
    assert run_command("build", config, tmp_path / "out", "--rename", "snout=nose").exit_code == 0
    assert tpd.CPMLmdbDataset(tmp_path / "out").skeleton.joints == ("nose", "leftear", "rightear")


def test_check_accepts_arrays_and_source_list(tmp_path):
    arrays = make_numbered_annotations(["left_ear", "right_ear"], 3)
    assert tpd.check(arrays, show=False).ok
    report = tpd.check([write_project(tmp_path), arrays], show=False)
    assert "get weight 0: snout" in str(report)


def test_min_joints_default_exempts_partial_source():
    image, body = np.zeros((99, 99), np.uint8), np.linspace(5, 90, 34).reshape(1, 17, 2)
    full_body = Annotations.from_arrays([image], [body], skeleton=list(COCO.stored))
    eyes = Annotations.from_arrays([image], [body[:, ::16]], skeleton=["left_eye", "right_eye"])
    assert len(tpd.CPMDataset([full_body, eyes])) == 2
    assert len(tpd.CPMDataset([full_body, eyes], min_joints=5)) == 1
