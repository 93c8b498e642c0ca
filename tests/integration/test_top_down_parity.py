"""Compare top-down samples and their decoding with mmpose's; see golden/README.md."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import torchpose_data as tpd
from tests.support.paths import DATA

GOLDEN = DATA / "golden/topdown"
CASES = json.loads((GOLDEN / "cases.json").read_text())
MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def add_noise(target):
    noise = np.random.RandomState(1).normal(0, 0.01, target.shape)
    return torch.from_numpy((target * 0.8 + noise).astype(np.float32))[None]


def make_outputs_and_peaks(expected):
    if "x" in expected:
        peaks = np.minimum(expected["x"].max(1), expected["y"].max(1))
        return (add_noise(expected["x"]), add_noise(expected["y"])), peaks
    if "joints" in expected:
        return expected["joints"][None], expected["weights"]
    return add_noise(expected["heatmaps"]), expected["heatmaps"].max((1, 2))


@pytest.mark.parametrize(("resample", "grey_levels"), [("fast", 0.5), ("caffe", 0.2)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["expected"])
def test_sample_matches_recording(case, resample, grey_levels):
    expected = dict(np.load(GOLDEN / case["expected"]))
    paths = {key: GOLDEN / case["params"][key] for key in ("source", "images")}
    dataset = tpd.TopDownDataset(**case["params"] | paths, meta=True, resample=resample)
    sample, meta = dataset.replay(case["index"], **case["replay"])
    assert len(dataset) == case["samples"]
    for name in sample._fields[1:]:
        actual, recorded = getattr(sample, name).numpy(), expected[name]
        assert (actual.shape, actual.dtype) == (recorded.shape, recorded.dtype)
        np.testing.assert_allclose(actual, recorded, atol=1e-5)
    if "pixels" in expected:
        error = (sample.data.numpy() * STD + MEAN) * 255 - expected["pixels"]
        assert np.sqrt((error**2).mean()) < grey_levels
    if "decoded" in expected:
        outputs, peaks = make_outputs_and_peaks(expected)
        actual = tpd.decode_joints(dataset, outputs, default_collate([meta]))[0, :, :2]
        np.testing.assert_allclose(actual[peaks > 0.8], expected["decoded"][peaks > 0.8], atol=1e-3)
