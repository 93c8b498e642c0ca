"""Each benchmark's protocol gives the figures of that benchmark's scorer."""

import json

import cv2
import numpy as np
import pytest
from torch.utils.data import DataLoader, Subset

import torchpose_data as tpd
from tests.support.benchmark_cases import (
    WHOLEBODY_COUNTS,
    make_crowdpose_case,
    make_result,
    make_wholebody_case,
)
from tests.support.paths import DATA

RECORDED = json.loads((DATA / "golden/scores.json").read_text())


@pytest.mark.parametrize("seed", [0, 1])
def test_crowdpose_equals_xtcocotools(write_document, seed):
    document, results = make_crowdpose_case(seed)
    dataset = tpd.TopDownDataset(write_document(document), phase="test")
    scores, expected = tpd.evaluate(dataset, results), RECORDED[f"crowdpose-{seed}"]
    actual = scores.ap, scores.ap50, scores.ap75, scores.ar
    assert actual == pytest.approx(expected[:4], abs=1e-12)
    assert "Protocol crowdpose" in str(scores)
    assert tpd.evaluate(dataset, results, protocol="coco").ap != pytest.approx(scores.ap, abs=0.01)


@pytest.mark.parametrize("seed", [0, 1])
def test_wholebody_equals_xtcocotools(write_document, seed):
    document, results = make_wholebody_case(seed)
    dataset = tpd.TopDownDataset(write_document(document), phase="test")
    scores, expected = tpd.evaluate(dataset, results), RECORDED[f"wholebody-{seed}"]
    actual = scores.ap, scores.ap50, scores.ap75, *scores.ap_by_size.values(), scores.ar
    assert actual == pytest.approx(expected[:6], abs=1e-12)
    assert scores.protocol == "wholebody"


def test_wholebody_results_are_written_by_part_and_read_in_both_layouts(write_document):
    dataset = tpd.TopDownDataset(write_document(make_wholebody_case(0)[0]), phase="test", meta=True)
    subset = Subset(dataset, [0])
    batch, meta = next(iter(DataLoader(subset)))
    joints = tpd.decode_joints(dataset, batch.heatmaps, meta)
    for like in (dataset, dataset.describe()):
        [record] = tpd.coco_results(like, joints, meta)
        assert {key: len(record[key]) // 3 for key in WHOLEBODY_COUNTS} == WHOLEBODY_COUNTS
    flat = make_result(joints[0, :, :2], record["image_id"])
    assert tpd.evaluate(subset, [record]).ap == tpd.evaluate(subset, [flat]).ap == 1


def test_mpii_pckh_excludes_pelvis_and_thorax(tmp_path):
    cv2.imwrite(str(tmp_path / "1.jpg"), np.zeros((300, 300, 3), np.uint8))
    joints = np.linspace([100, 60], [175, 210], 16)
    record = {"image": "1.jpg", "center": [150, 150], "scale": 1, "joints": (joints + 1).tolist()}
    (tmp_path / "val.json").write_text(json.dumps([record]))
    dataset = tpd.TopDownDataset(tmp_path / "val.json", phase="test")
    joints[:, 0] += 12.4  # the threshold is 12.5 pixels
    joints[[0, 6, 7], 0] += 0.2
    scores = tpd.evaluate(dataset, [make_result(joints)])
    assert (scores.pck, scores.pck_by_joint["pelvis"]) == (13 / 14, 0)
    assert "PCKh" in str(scores)
    assert tpd.evaluate(dataset, [make_result(joints)], protocol="coco").pck == 13 / 16


def test_mpii_threshold_is_half_the_head_size(shared):
    dataset = tpd.TopDownDataset(shared / "datasets/mpii/test_mpii.json", phase="test")
    annotations = dataset.annotations
    for fraction, expected in ((0.49, 1), (0.51, 0)):
        results = [
            make_result(
                annotations.joints[n, :, :2] + [fraction * annotations.head_sizes[n], 0],
                annotations.image_id(i),
            )
            for i in range(len(annotations))
            for n in range(*annotations.starts[i : i + 2])
        ]
        scores = tpd.evaluate(dataset, results)
        assert scores.pck == expected
        assert "PCKh" in str(scores)
