"""Files stored by release 0.2.0 still open, and give the values that it recorded."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchpose_data as tpd
from tests.support.paths import DATA
from tests.support.stored_releases import (
    assert_batches_match_stored,
    assert_command_replaces_output,
    assert_export_contains_stored_labels,
)

# Written by 0.2.0 from generated images, with absolute paths made relative. Never write it again.
STORED = DATA / "release_0_2_0"
DESCRIPTIONS, RESULTS, STATES = (
    json.loads((STORED / f"{name}.json").read_text())
    for name in ("descriptions", "results", "states")
)


@pytest.fixture(autouse=True)
def chdir_to_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


# UDP's Gaussians may differ from the stored ones in the last bit of a float32.
@pytest.mark.parametrize(("name", "rtol"), [("training", 0), ("mixed", 2**-22)])
def test_experiment_gives_stored_batches(name, rtol):
    assert_batches_match_stored(tpd.load_experiment(f"{name}.yaml"), name, rtol)


@pytest.mark.parametrize("file", ["experiment.yaml", "export/experiment.yaml"])
def test_custom_skeleton_gives_stored_batches_with_stored_num_parts(file):
    assert_batches_match_stored(tpd.load_experiment(file, ["num_parts=10"]), "experiment")


@pytest.mark.parametrize("split", ["train", "train_annotations", "val"])
def test_extra_limbs_only_add_field_channels(split):
    experiment = tpd.load_experiment("experiment.yaml")
    data, label = next(iter(experiment.loader(split)))
    actual = experiment.dataset(split).split_label(label)
    with np.load("batches.npz") as stored:
        np.testing.assert_array_equal(data, stored[f"experiment {split} data"])
        stored_label = stored[f"experiment {split} label"]
    expected = experiment.dataset(split, num_parts=10).split_label(stored_label)
    assert (actual.pafs.shape[1], expected.pafs.shape[1]) == (12, 6)
    for values, stored_values in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(values[:, : stored_values.shape[1]], stored_values)


def test_stored_channels_are_rejected_with_the_upgrade_step():
    dataset = tpd.load_experiment("export/experiment.yaml").dataset()
    label = tpd.read_export("export")[0]["label"]
    with pytest.raises(tpd.ConfigError, match="num_parts=10"):
        dataset.split_label(label)
    with pytest.raises(tpd.ConfigError, match="num_parts=10"):
        tpd.decode_people(dataset, label[None, 11:17], label[None, 17:])


def test_lmdb_and_skeleton_file_give_stored_skeleton():
    for dataset in tpd.CPMLmdbDataset("lmdb"), tpd.CPMDataset("set.json", skeleton="skeleton.yaml"):
        skeleton = dataset.skeleton
        assert skeleton.joints == ("head", "left_paw", "right_paw", "chest")
        assert skeleton.midpoints == {"chest": ("left_paw", "right_paw")}
        assert skeleton.mirror_pairs == (skeleton.lower,) == (("left_paw", "right_paw"),)
        assert skeleton.sigmas == {"head": 0.05, "left_paw": 0.1, "right_paw": 0.1}
        assert skeleton.drawn_limbs.tolist() == [[0, 3], [3, 1], [3, 2]]


def test_export_contains_stored_samples():
    assert_export_contains_stored_labels()


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("build set.json lmdb", "lmdb/data.mdb"),
        ("export experiment.yaml export", "export/export.yaml"),
    ],
)
def test_outputs_are_recognized_as_replaceable(line, output):
    assert_command_replaces_output(line, output)


@pytest.mark.parametrize("case", STATES, ids=lambda case: f"{case['experiment']} {case['split']}")
def test_state_resumes_its_epoch_and_the_next(case):
    experiment = tpd.load_experiment(case["experiment"])
    loader = experiment.loader(case["split"], meta=True, batch_size=case["batch_size"])
    loader.load_state_dict(case["state"])
    metas = [meta for _ in range(2) for _, meta in loader]
    assert [meta.index.tolist() for meta in metas] == case["indices"]
    translations = torch.cat([meta.matrix[:, :, 2] for meta in metas])
    np.testing.assert_allclose(translations, case["translations"], atol=1e-6)


@pytest.mark.parametrize("name", DESCRIPTIONS)
def test_description_gives_stored_input_and_detections(name):
    description = DESCRIPTIONS[name]
    with np.load("inference.npz") as file:
        stored = {key.split(" ", 1)[1]: file[key] for key in file if key.startswith(f"{name} ")}
    data, meta = next(iter(DataLoader(tpd.ImageDataset("0.png", like=description))))
    np.testing.assert_array_equal(data, stored["data"])
    np.testing.assert_allclose(meta.matrix, stored["matrix"], atol=1e-6)
    outputs = tuple(values for key, values in stored.items() if key.startswith("output"))
    if "boxes" in stored:
        decode = tpd.decode_boxes if name == "centernet" else tpd.decode_people
        ((joints, boxes, *_),) = decode(description, *outputs, meta)
        np.testing.assert_allclose(boxes, stored["boxes"], atol=1e-4)
    else:
        joints = tpd.decode_joints(description, outputs if name == "simcc" else outputs[0], meta)
    np.testing.assert_allclose(joints, stored["joints"], atol=1e-4)


def test_openpose_description_needs_max_instances_for_decode_joints():
    description = DESCRIPTIONS["openpose_coco"]  # of one person in each image
    with np.load("inference.npz") as stored:
        heatmaps = stored["openpose_coco output 1"]
        expected = stored["openpose_coco joints"][..., :2]
    _, meta = next(iter(DataLoader(tpd.ImageDataset("0.png", like=description))))
    with pytest.raises(tpd.ConfigError, match="use decode_people"):
        tpd.decode_joints(description, heatmaps, meta)
    joints = tpd.decode_joints(description | {"statistics": {"max_instances": 1}}, heatmaps, meta)
    np.testing.assert_allclose(joints[..., :2], expected, atol=0.01)


@pytest.mark.parametrize("name", RESULTS)
def test_results_give_stored_scores(name):
    case = RESULTS[name]
    dataset = getattr(tpd, case["dataset"])(phase="test", **case["settings"])
    scores = tpd.evaluate(dataset, case["records"])
    assert {key: getattr(scores, key) for key in case["scores"]} == pytest.approx(case["scores"])
