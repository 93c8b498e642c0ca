"""Ultralytics' rules and its predictions.json."""

import copy
import math

import cv2
import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.benchmark_cases import (
    make_result,
)

NUMBERS = [str(index) for index in range(12)]


def write_case(root, stems, class_names, category_id, config=""):
    """A YOLO dataset with one instance of class 0 in each image, and exact predictions."""
    for name in ("images", "labels"):
        (root / name).mkdir()
    config = f"val: images\nnames: {class_names}\nkpt_shape: [2, 3]\n{config}"
    (root / "data.yaml").write_text(config)
    results = []
    for index, stem in enumerate(stems):
        x = 0.1 + 0.07 * index
        cv2.imwrite(str(root / f"images/{stem}.png"), np.zeros((100, 400), np.uint8))
        (root / f"labels/{stem}.txt").write_text(f"0 {x} 0.5 0.05 0.5 {x} 0.3 2 {x} 0.7 2")
        record = make_result([[400 * x, 30], [400 * x, 70]], int(stem) if stem.isdigit() else stem)
        results.append(record | {"file_name": f"{stem}.png", "category_id": category_id})
    return tpd.TopDownDataset(root / "data.yaml", phase="val"), results


def remove_file_names(results):
    return [{key: record[key] for key in record.keys() - {"file_name"}} for record in results]


@pytest.mark.parametrize("category_id", [0, 1, "mouse"])
@pytest.mark.parametrize("stems", [NUMBERS, ["cam_a", "cam_b"], ["0001", "0002"]])
def test_exact_predictions_are_matched_by_name(tmp_path, stems, category_id):
    dataset, results = write_case(tmp_path, stems, ["mouse"], category_id)
    original = copy.deepcopy(results)
    assert tpd.evaluate(dataset, results).ap == 1
    assert results == original
    if stems is not NUMBERS:
        assert tpd.evaluate(dataset, remove_file_names(results)).ap == 1


def test_ambiguous_ids_are_rejected(tmp_path):
    dataset, results = write_case(tmp_path, NUMBERS, ["mouse", "rat"], 1)
    with pytest.raises(tpd.DataError, match="may count from 0 or from 1"):
        tpd.evaluate(dataset, results)
    assert tpd.evaluate(dataset, [*results, results[0] | {"category_id": 2}]).ap == 1
    with pytest.raises(tpd.DataError, match=r"results\[2\]: image_id 2 is both"):
        tpd.evaluate(dataset, remove_file_names(results))
    with pytest.raises(tpd.DataError, match=r"0 images of .* have the file stem '12'"):
        tpd.evaluate(dataset, [results[0] | {"image_id": 12, "file_name": "12.png"}])


@pytest.mark.parametrize(("config", "sigma"), [("", 1 / 2), ("kpt_oks_sigmas: [0.2, 0.2]", 0.2)])
def test_oks_uses_ultralytics_area_and_sigmas(tmp_path, config, sigma):
    dataset, [record] = write_case(tmp_path, ["a"], ["mouse"], 0, config)
    offset = 2 * sigma * math.sqrt(-2 * 0.53 * 20 * 50 * math.log(0.72))  # OKS 0.72
    record["keypoints"] = (record["keypoints"] + np.tile([offset, 0, 0], 2)).tolist()
    scores = tpd.evaluate(dataset, [record])
    assert (scores.protocol, scores.ap) == ("ultralytics", 0.5)
