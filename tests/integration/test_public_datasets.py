"""End-to-end tests on public annotation files."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchpose_data as tpd
from tests.support.format_conversion import convert_to_yolo
from tests.support.paths import ROOT
from torchpose_data.skeleton.presets import COCO

CROWDPOSE = ROOT / "configs/skeletons/crowdpose.yaml"
KEYPOINTS_FILE = "coco/annotations/person_keypoints_train2017.json"
INSTANCES_FILE = "coco/annotations/instances_train2017.json"
# The file, its keywords, then its samples, stored joints and num_parts.
DATASETS = {
    "coco": (KEYPOINTS_FILE, {}, 37, 17, 56),
    "crowdpose": ("datasets/crowdpose/test_crowdpose.json", {"skeleton": CROWDPOSE}, 4, 14, 126),
    "ap10k": ("datasets/ap10k/test_ap10k.json", {}, 2, 17, 133),
    "fly": ("datasets/fly/test_fly.json", {}, 2, 32, 214),
    "onehand10k": ("datasets/onehand10k/test_onehand10k.json", {}, 4, 21, 135),
}
REPLAY_PARAMS = {"scale": 0.8, "degrees": -30.0, "offset": (12, 7), "flip": True}

pytestmark = pytest.mark.filterwarnings("ignore:no left and right")  # a hand has none


def read_objects(path, image_id):
    objects = json.loads(path.read_text())["annotations"]
    return [o for o in objects if o["image_id"] == image_id and not o.get("iscrowd")]


@pytest.mark.parametrize("name", DATASETS)
def test_cpm_dataset_loads_each_public_dataset(shared, name):
    file, options, sample_count, _, num_parts = DATASETS[name]
    dataset = tpd.CPMDataset(shared / file, **options)
    data, label = next(iter(DataLoader(dataset, sample_count)))
    assert (len(dataset), data.shape[0]) == (sample_count, sample_count)
    assert label.shape[1:] == (2 * (num_parts + 1), 46, 46)
    assert label.isfinite().all()
    parts = dataset.split_label(label)
    assert (parts.heatmaps[:, :-1].amax((1, 2, 3)) > 0.7).all()
    assert (parts.pafs.abs().amax((1, 2, 3)) > 0.7).all()
    assert tpd.check(dataset, show=False).ok
    assert tpd.preview(dataset, samples=1, size=64).width > 4 * 64


@pytest.mark.parametrize("name", DATASETS)
def test_heatmaps_peak_at_annotated_joints(shared, name):
    file, options, *_ = DATASETS[name]
    dataset = tpd.CPMDataset(shared / file, phase="test", stride=2, meta=True, **options)
    stored, joints, checked_count = dataset.skeleton.stored, dataset.skeleton.joints, 0
    for index in range(min(len(dataset), 10)):
        (_, label), meta = dataset[index]
        heatmaps = dataset.split_label(label).heatmaps
        for entry in read_objects(shared / file, meta.image_id):
            for joint, (x, y, v) in zip(
                stored, np.reshape(entry["keypoints"], (-1, 3)), strict=True
            ):
                if v and min(x, y) >= 0:
                    column, row = ((meta.matrix.numpy() @ (x, y, 1) - 0.5) / 2).round().astype(int)
                    assert heatmaps[joints.index(joint), row, column] > 0.97
                    checked_count += 1
    assert checked_count > 20


@pytest.mark.parametrize("name", [*DATASETS, "openpose"])
def test_caffe_labels_match_with_and_without_lmdb(shared, tmp_path, name):
    file, options, *_ = DATASETS.get(name, ("coco/openpose/COCO.json", {}))
    tpd.build_lmdb(shared / file, tmp_path / "out", shuffle=False, show=False, **options)
    database = tpd.CPMLmdbDataset(tmp_path / "out", labels="caffe")
    direct = tpd.CPMDataset(shared / file, labels="caffe", **options)
    assert (len(database), database.skeleton) == (len(direct), direct.skeleton)
    for index in range(len(direct)):
        assert torch.equal(
            *(dataset.replay(index, **REPLAY_PARAMS).label for dataset in (database, direct))
        )


@pytest.mark.parametrize("name", [*DATASETS, "instances"])
def test_centernet_has_a_peak_for_each_object(shared, name):
    file, options, _, joints, _ = DATASETS.get(name, (INSTANCES_FILE, {}, 0, 0, 0))
    dataset = tpd.CenterNetDataset(shared / file, meta=True, **options)
    for index in range(min(len(dataset), 10)):
        sample, meta = dataset[index]
        assert sample.pts_offset.shape == (2 * joints, 128, 128)
        assert all(tensor.isfinite().all() for tensor in sample)
        for entry in read_objects(shared / file, meta.image_id):
            x, y, w, h = entry["bbox"]
            column, row = (meta.matrix.numpy() @ (x + w / 2, y + h / 2, 1) / 4).astype(int)
            assert (
                sample.centermap[dataset.category_ids.index(entry["category_id"]), row, column] == 1
            )
    assert tpd.check(dataset, show=False).ok


def test_box_only_file_is_rejected_for_keypoints(shared):
    with pytest.raises(tpd.DataError, match="person_keypoints"):
        tpd.CPMDataset(shared / INSTANCES_FILE)


@pytest.mark.parametrize("file", [KEYPOINTS_FILE, INSTANCES_FILE])
def test_yolo_and_coco_give_equal_centernet_samples(shared, tmp_path, file):
    yolo = convert_to_yolo(shared / file, shared / "coco/train2017", tmp_path)
    actual, expected = (tpd.CenterNetDataset(path, crop_size=123) for path in (yolo, shared / file))
    assert (len(actual), actual.class_names) == (len(expected), expected.class_names)
    for index in range(len(actual)):
        for a, b in zip(actual[index], expected[index], strict=True):
            np.testing.assert_allclose(a, b, rtol=0, atol=1e-4)


def test_yolo_pose_and_coco_give_equal_cpm_samples(shared, tmp_path):
    flip_idx = tpd.Skeleton(COCO.stored).indices.mirror.tolist()
    yolo = convert_to_yolo(
        shared / KEYPOINTS_FILE, shared / "coco/train2017", tmp_path, flip_idx=flip_idx
    )
    # YOLO has no segmentations, so its areas and ignored regions are those of boxes.
    actual, expected = (
        tpd.CPMDataset(path, min_area=0) for path in (yolo, shared / KEYPOINTS_FILE)
    )
    assert (len(actual), actual.skeleton) == (len(expected), COCO)
    for index in range(len(actual)):
        a, b = actual.replay(index, **REPLAY_PARAMS), expected.replay(index, **REPLAY_PARAMS)
        np.testing.assert_allclose(a.label[57:], b.label[57:], rtol=0, atol=1e-3)
        np.testing.assert_allclose(a.data, b.data, rtol=0, atol=1e-3)
