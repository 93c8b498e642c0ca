"""Error metrics equal mmpose's, and AP by part equals xtcocotools'."""

import json
import math

import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.benchmark_cases import (
    TWO_JOINTS,
    make_crowdpose_case,
    make_result,
    make_single_instance_case,
    make_wholebody_case,
)
from tests.support.decoding_cases import write_coco
from tests.support.paths import DATA

RECORDED = json.loads((DATA / "golden/scores.json").read_text())


def test_mean_error_auc_and_nme_equal_mmpose(write_document):
    document, results = make_single_instance_case(0)
    dataset = tpd.TopDownDataset(write_document(document), phase="test")
    scores = tpd.evaluate(dataset, results)
    by_distance = tpd.evaluate(dataset, results, nme_joints=("nose", "left_eye"))
    actual = scores.mean_error, scores.auc, scores.nme, by_distance.nme
    assert actual == pytest.approx(RECORDED["errors"], rel=1e-6)  # mmpose computes in float32
    assert f"AUC {scores.auc:.3f}" in str(scores)


def test_missed_joints_lower_auc_and_are_excluded_from_means(dataset):
    scores = tpd.evaluate(dataset, [make_result(TWO_JOINTS + np.array([3, 4]))])
    assert (scores.mean_error, scores.nme, scores.auc) == pytest.approx((5, 0.05, 16 / 20 / 3))
    assert math.isnan(tpd.evaluate(dataset, []).mean_error)


def test_nme_excludes_instances_without_both_joints(tmp_path):
    images = {1: [(1, TWO_JOINTS)], 2: [(1, [[50, 50], [np.nan, np.nan]])]}
    dataset = tpd.TopDownDataset(write_coco(tmp_path, images, {1: ["head", "tail"]}), phase="test")
    results = [make_result(TWO_JOINTS + np.array([23, 0]), image_id) for image_id in images]
    scores = tpd.evaluate(dataset, results, nme_joints=["head", "tail"])
    assert scores.nme == 23 / 92
    assert "excludes 1 instances" in str(scores)
    with pytest.raises(tpd.ConfigError, match="nme_joints must be two of head, tail"):
        tpd.evaluate(dataset, results, nme_joints=["head", "tale"])


@pytest.mark.parametrize("seed", [0, 1])
def test_wholebody_parts_equal_xtcocotools(write_document, seed):
    document, results = make_wholebody_case(seed)
    scores = tpd.evaluate(tpd.TopDownDataset(write_document(document), phase="test"), results)
    parts = "body", "foot", "face", "lefthand", "righthand"
    expected = dict(zip(parts, RECORDED[f"wholebody-parts-{seed}"], strict=True))
    assert scores.ap_by_part == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("seed", [0, 1])
def test_crowdpose_levels_equal_xtcocotools(write_document, seed):
    document, results = make_crowdpose_case(seed)
    scores = tpd.evaluate(tpd.TopDownDataset(write_document(document), phase="test"), results)
    expected = dict(zip(("easy", "medium", "hard"), RECORDED[f"crowdpose-{seed}"][6:], strict=True))
    assert {level: round(ap, 4) for level, ap in scores.ap_by_part.items()} == expected
    assert "AP easy" in str(scores)
