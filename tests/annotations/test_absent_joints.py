"""A preset on sources that lack some of its joints."""

import json

import cv2
import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.benchmark_cases import COCO_NAMES, CROWDPOSE_NAMES
from tests.support.decoding_cases import collate_dataset, write_coco

POSETRACK_NAMES = ["nose", "head_bottom", "head_top", *COCO_NAMES[3:]]


def write_person(directory, names):
    joints = np.linspace([100, 60], [200, 300], len(names))
    return write_coco(directory, {1: [(1, joints)]}, {1: names})


def write_mpii(directory):
    cv2.imwrite(str(directory / "1.jpg"), np.zeros((300, 300, 3), np.uint8))
    joints = np.linspace([100, 80], [175, 230], 16).tolist()
    record = {"image": "1.jpg", "center": [150, 150], "scale": 1, "joints": joints}
    (directory / "mpii.json").write_text(json.dumps([record]))
    return directory / "mpii.json"


@pytest.mark.parametrize(
    ("names", "absent"),
    [(CROWDPOSE_NAMES, range(5)), (POSETRACK_NAMES, [1, 2]), (None, range(5))],
    ids=["crowdpose", "posetrack", "mpii"],
)
def test_absent_joints_have_zero_weight_and_no_result(tmp_path, names, absent):
    path = write_person(tmp_path, names) if names else write_mpii(tmp_path)
    dataset = tpd.TopDownDataset(path, skeleton="coco", phase="test", meta=True)
    sample, meta = collate_dataset(dataset)
    assert np.flatnonzero(sample.weights[0] == 0).tolist() == list(absent)
    results = tpd.coco_results(dataset, tpd.decode_joints(dataset, sample.heatmaps, meta), meta)
    assert len(results[0]["keypoints"]) == 3 * (len(names) if names else 16)
    scores = tpd.evaluate(dataset, results)
    assert (scores.ap, scores.pck) == (1, 1)
    assert "left_eye" not in scores.pck_by_joint


def test_openpose_loss_ignores_absent_joints_of_a_mix(tmp_path):
    sources = [write_person(tmp_path, CROWDPOSE_NAMES), write_mpii(tmp_path)]
    dataset = tpd.CPMDataset(sources, skeleton="coco", phase="test")
    for index in range(2):
        weights = dataset[index].label[38:56].flatten(1).amax(1)
        ignored = {dataset.skeleton.joints[k] for k in np.flatnonzero(weights == 0)}
        assert ignored == set(COCO_NAMES[:5])


@pytest.mark.parametrize(
    ("names", "skeleton", "message"),
    [
        (CROWDPOSE_NAMES, {"joints": ["head", "left_sholder"]}, "did you mean 'left_shoulder'"),
        (["nsoe", *COCO_NAMES[1:]], "coco", "did you mean 'nsoe'"),
        (["snout", "left_ear", "right_ear", "tail"], "coco", "has no joint 'nose'"),
    ],
)
def test_misspelt_joint_or_unrelated_preset_is_an_error(tmp_path, names, skeleton, message):
    with pytest.raises(tpd.ConfigError, match=message):
        tpd.TopDownDataset(write_person(tmp_path, names), skeleton=skeleton)
