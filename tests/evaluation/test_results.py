"""Validation and deduplication of result records."""

import math

import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.benchmark_cases import (
    TWO_JOINTS,
    make_result,
)
from tests.support.decoding_cases import decode_results, write_coco


def test_sampler_padding_counts_once(dataset):
    a, b, c = (make_result(TWO_JOINTS, i, 1 / i) for i in (1, 2, 3))
    repeated = make_result(TWO_JOINTS + 0.01, 1, 1.001)
    for results in ([[a, c], [b, repeated]], [a, c, b, repeated], [a, a, b, c]):
        scores = tpd.evaluate(dataset, results)
        assert scores.ap == pytest.approx(1)
        assert "1 results were given twice" in str(scores)
        assert len(tpd.merge_results(dataset.describe(), results)) == 3
    with pytest.warns(UserWarning, match="3 results were given twice"):
        assert tpd.evaluate(dataset, [[a, b, c]] * 2).ap == pytest.approx(1)


def test_several_crops_of_one_image_are_rejected(tmp_path):
    instances = [(1, TWO_JOINTS), (1, TWO_JOINTS + np.array([70, 0]))]
    path = write_coco(tmp_path, {5: instances}, {1: ["head", "tail"]})
    results = decode_results(tpd.CPMDataset(path, phase="val", meta=True))
    with pytest.raises(tpd.DataError, match=r'image 5 is scored twice.*phase="test"'):
        tpd.evaluate(tpd.CPMDataset(path, phase="test"), results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 9}, "objects.json has no image with the id 9"),
        ({"category_id": 0}, "has no category with the id 0"),
        ({"keypoints": [1] * 51}, "has 51 numbers, not 3 x 2 joints"),
        ({"score": math.nan}, "not finite"),
        ({"bbox": [1, 2]}, "`bbox` has 2 numbers"),
    ],
)
def test_invalid_record_is_rejected_with_its_index(dataset, change, message):
    valid = make_result(TWO_JOINTS)
    with pytest.raises(tpd.DataError, match=rf"^results\[1\]\[0\]: .*{message}"):
        tpd.evaluate(dataset, [[valid], [valid | change]])
