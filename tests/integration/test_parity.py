"""Compare samples with recordings of the original C++ layers; see golden/README.md."""

import json

import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.paths import DATA
from tests.support.tolerances import (
    assert_same_cpm_sample,
    assert_same_heatmap_sample,
    assert_same_single_person_sample,
)

GOLDEN = DATA / "golden"
PATH_KEYS = ("source", "root_img_dir", "meanfile")

pytestmark = pytest.mark.parametrize("resample", ["caffe", "fast"])


def load_cases(directory):
    return json.loads((directory / "cases.json").read_text())


def parametrize_cases(layer):
    return pytest.mark.parametrize("case", load_cases(GOLDEN / layer), ids=lambda c: c["expected"])


def make_sample(dataset_class, directory, case, resample):
    params = {"source": case.get("source")} | case["params"]
    params = {
        key: directory / value if key in PATH_KEYS else value for key, value in params.items()
    }
    dataset, index, replay_params = (
        dataset_class(resample=resample, **params),
        case["index"],
        case["replay"],
    )
    return dataset.replay(index, **replay_params) if replay_params else dataset[index]


def compare_cpm(directory, case, resample):
    sample = make_sample(tpd.CPMLmdbDataset, directory, case, resample)
    with np.load(directory / case["expected"]) as expected:
        assert_same_cpm_sample(sample, expected["pixels"], expected["label"], resample)


@parametrize_cases("cpm")
def test_cpm_matches_recording(case, resample):
    compare_cpm(GOLDEN / "cpm", case, resample)


def test_cpm_matches_recordings_of_photographs(shared, resample):
    recorded = load_cases(shared / "coco/openpose")
    assert recorded
    for case in recorded:
        compare_cpm(shared / "coco/openpose", case, resample)


@parametrize_cases("heatmap")
def test_heatmap_matches_recording(case, resample):
    sample = make_sample(tpd.HeatmapDataset, GOLDEN / "heatmap", case, resample)
    with np.load(GOLDEN / "heatmap" / case["expected"]) as expected:
        scale = case["params"].get("scale", 1)
        assert_same_heatmap_sample(sample, expected["data"], expected["label"], resample, scale)


@parametrize_cases("cpm-single")
def test_single_person_layer_matches_recording(case, resample):
    sample = make_sample(tpd.SinglePersonCPMDataset, GOLDEN / "cpm-single", case, resample)
    with np.load(GOLDEN / "cpm-single" / case["expected"]) as expected:
        assert_same_single_person_sample(sample, expected, resample)
