"""AP equals pycocotools', and joint errors follow the same matching."""

import copy
import math
import tracemalloc

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import torchpose_data as tpd
from tests.support.benchmark_cases import (
    TWO_JOINTS,
    make_case,
    make_result,
)
from tests.support.decoding_cases import write_coco


def compute_reference_stats(path, results, iou_type, sigmas=None):
    truth = COCO(path)
    scorer = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), iou_type)
    if sigmas:
        scorer.params.kpt_oks_sigmas = np.array(sigmas)
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return scorer.stats


def list_stats(scores):
    ap = scores.ap, scores.ap50, scores.ap75, *scores.ap_by_size.values()
    return *ap, scores.ar, *scores.ar_by_size.values()


@pytest.mark.parametrize("seed", range(4))
def test_keypoint_and_box_ap_equal_pycocotools(write_document, seed, capsys):
    document, results = make_case(seed, category_ids=(1, 7))
    path = write_document(document)
    for record in results if seed % 2 else ():
        del record["bbox"]
    dataset = (tpd.CPMDataset, tpd.CenterNetDataset)[seed // 2](path, phase="test")
    scores = tpd.evaluate(dataset, results)
    assert capsys.readouterr() == ("", "")
    assert 0.05 < scores.ap < 0.9
    expected = np.delete(compute_reference_stats(path, results, "keypoints"), [6, 7])
    assert list_stats(scores) == pytest.approx(expected, abs=1e-12)
    if not seed % 2:
        scores = tpd.evaluate(dataset, results, kind="boxes")
        expected = np.delete(compute_reference_stats(path, results, "bbox"), [6, 7])
        assert list_stats(scores) == pytest.approx(expected, abs=1e-12)


def test_joint_ap_equals_ap_of_single_joint_annotations(write_document):
    document, results = make_case(9, ["a", "b", "c"], category_ids=(1, 7))
    dataset = tpd.TopDownDataset(write_document(document), phase="test")
    scores = tpd.evaluate(dataset, results, [0.1, 0.07, 0.2])
    for record in (*document["annotations"], *results):
        record.update(keypoints=record["keypoints"][3:6], num_keypoints=record["keypoints"][5])
    expected = compute_reference_stats(write_document(document), results, "keypoints", [0.07])
    assert (scores.ap_by_joint["b"], scores.ar_by_joint["b"]) == pytest.approx(expected[[0, 5]])


def test_memory_is_linear_in_instances_per_image(dataset):
    tpd.evaluate(dataset, [make_result(TWO_JOINTS)])  # loads the kernels
    points = np.random.default_rng(0).uniform(0, 900, (2000, 1, 2)) + np.array([[0, 0], [20, 30]])
    source = tpd.Annotations.from_arrays([np.zeros((999, 999), np.uint8)], [points], ["a", "b"])
    crowded = tpd.TopDownDataset(source, phase="test")
    results = [make_result(instance, 0) for instance in points]
    tracemalloc.start()
    scores = tpd.evaluate(crowded, results)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scores.ap == 1
    assert peak_bytes < len(points) ** 2  # less than a byte for each pair


def test_pck_and_pixel_error_count_missed_joints(dataset):
    near = make_result(TWO_JOINTS + np.array([[3, 0], [0, 8]]))
    far = make_result(TWO_JOINTS + np.array([60, 80]), 2)
    scores = tpd.evaluate(dataset, [near, far])
    assert scores.pck_by_joint == {"head": pytest.approx(1 / 3), "tail": 0}
    assert (scores.pck, scores.median_error) == pytest.approx((1 / 6, 100))
    assert tpd.evaluate(dataset, [near], pck_threshold=0.1).pck == pytest.approx(1 / 3)
    assert tpd.evaluate(dataset, [near]).median_error == math.inf
    assert "2 of 6 joints were missed" in str(scores)
    assert "default sigma of 0.05" in str(scores)
    empty = tpd.evaluate(dataset, [])
    assert (empty.ap, empty.ar, empty.pck) == (0, 0, 0)


def test_error_is_measured_to_nearest_prediction_not_highest_score(dataset):
    results = [
        make_result(TWO_JOINTS + offset, i, offset) for i in (1, 2, 3) for offset in (150, 30)
    ]
    assert tpd.evaluate(dataset, results).median_error == pytest.approx(30 * math.sqrt(2))


def test_result_limit_rises_with_instance_count(tmp_path):
    flies = [TWO_JOINTS + np.array([8 * n, 0]) for n in range(30)]
    path = write_coco(tmp_path, {1: [(1, fly) for fly in flies]}, {1: ["head", "tail"]})
    scores = tpd.evaluate(tpd.CPMDataset(path, phase="test"), list(map(make_result, flies)))
    assert (scores.ap, scores.pck) == pytest.approx((1, 1))
