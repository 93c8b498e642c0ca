"""Top-down results are rescored and suppressed as mmpose does, however they are batched."""

import json

import numpy as np
import pytest
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import torchpose_data as tpd
from tests.support.benchmark_cases import TWO_JOINTS
from tests.support.decoding_cases import collate_dataset, write_coco


@pytest.fixture
def open_detected_boxes(tmp_path):
    """Opens five boxes whose padded area is 75 x 100: four in image 1, and one in image 2."""
    path = write_coco(tmp_path, {i: [(1, TWO_JOINTS)] for i in (1, 2)}, {1: ["head", "tail"]})
    boxes = [
        {"image_id": image, "bbox": [50, 50, 30, 80], "score": score}
        for image, score in ((1, 0.25), (1, 0.5), (1, 0.125), (1, 1), (2, 0.5))
    ]
    return lambda **options: tpd.TopDownDataset(
        path, boxes=boxes, phase="test", meta=True, **options
    )


def convert_samples(dataset, joints, indices):
    meta = default_collate([dataset[i][1] for i in indices])
    return tpd.coco_results(dataset, joints[list(indices)], meta)


@pytest.mark.parametrize("target", ["udp", "msra"])
def test_score_is_box_score_times_mean_of_confident_joints(open_detected_boxes, target):
    dataset, joints = open_detected_boxes(target=target), np.ones((5, 2, 3))
    for scores, expected in (((0.8, 0.4), 0.3), ((0.8, 0.2), 0.4), ((0.1, 0.2), 0), ((-1, -2), 0)):
        joints[..., 2] = scores
        (record,) = convert_samples(dataset, joints, [4])
        assert record["score"] == pytest.approx(expected)
        assert record["crop_box"] == pytest.approx([27.5, 40, 75, 100])
        assert json.loads(json.dumps(record, allow_nan=False)) == record


@pytest.mark.filterwarnings("ignore:results. 3 results were given twice")
@pytest.mark.parametrize("batch_size", [1, 2, 3, 5])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_suppression_is_independent_of_batching(open_detected_boxes, batch_size, ranks):
    # OKS is 0.9 at 3.975 pixels. So box 3 removes 1, which would have removed 0; and 0 removes 2.
    joints = np.array([np.c_[TWO_JOINTS + np.array([x, 0]), [1, 1]] for x in (4.0, 3.95, 7, 0, 0)])
    dataset, gathered = open_detected_boxes(), []
    for rank in range(ranks):
        indices = list(DistributedSampler(dataset, ranks, rank, shuffle=False))
        batches = (indices[n : n + batch_size] for n in range(0, len(indices), batch_size))
        gathered.append([r for batch in batches for r in convert_samples(dataset, joints, batch)])
    if (batch_size, ranks) == (5, 1):
        assert [record["box_index"] for record in gathered[0]] == [0, 3, 4]
    gathered = json.loads(json.dumps(gathered), parse_int=float)  # as some tools save numbers
    merged = tpd.merge_results(dataset, gathered)
    assert sorted(record["box_index"] for record in merged) == [0, 3, 4]
    assert "3 results in 2" in tpd.evaluate(dataset, gathered).notes[0]


def test_each_instance_keeps_its_category(tmp_path):
    categories = {3: ["head", "tail"], 8: ["head", "tail"]}
    path = write_coco(tmp_path, {1: [(8, TWO_JOINTS), (3, TWO_JOINTS + 90)]}, categories)
    dataset = tpd.TopDownDataset(path, phase="test", meta=True)
    sample, meta = collate_dataset(dataset)
    results = tpd.coco_results(dataset, tpd.decode_joints(dataset, sample.heatmaps, meta), meta)
    assert [record["category_id"] for record in results] == [8, 3]


@pytest.mark.slow
def test_coco_targets_decode_to_all_joints_inside_their_crops(shared):
    path = shared / "coco/annotations/person_keypoints_train2017.json"
    dataset = tpd.TopDownDataset(path, images=shared / "coco/train2017", phase="test", meta=True)
    results = []
    for batch, meta in DataLoader(dataset, batch_size=8):
        results += tpd.coco_results(dataset, tpd.decode_joints(dataset, batch.heatmaps, meta), meta)
    scores = tpd.evaluate(dataset, results)
    assert scores.ap >= 0.99
    assert scores.pck == pytest.approx(570 / 573)  # three joints lie outside their padded boxes


def test_results_are_not_scored_against_another_split(source_directory):
    held_out = tpd.TopDownDataset(
        source_directory / "set.json", phase="val", val_fraction=0.5, meta=True
    )
    batch, meta = next(iter(DataLoader(held_out, len(held_out))))
    results = tpd.coco_results(held_out, tpd.decode_joints(held_out, batch.heatmaps, meta), meta)
    same = tpd.CPMDataset(source_directory / "set.json", phase="test", val_fraction=0.5)
    assert tpd.evaluate(same, results).ap == tpd.evaluate(held_out, results).ap > 0
    with pytest.raises(tpd.DataError, match=r"results\[0\]: was made for other images"):
        tpd.evaluate(tpd.TopDownDataset(source_directory / "set.json", phase="val"), results)


def decode_bottom_up(dataset, **options):
    batch, meta = collate_dataset(dataset)
    maps = dataset.split_label(batch.label)
    detections = tpd.decode_people(dataset, maps.pafs, maps.heatmaps, meta)
    return detections, tpd.coco_results(dataset, detections, meta, **options)


def test_classes_with_disjoint_joints_are_grouped_separately(tmp_path):
    corners = [[20, 20], [340, 340]]
    objects = [(1, TWO_JOINTS), (1, TWO_JOINTS + 130), (2, corners)]
    path = write_coco(tmp_path, {1: objects}, {1: ["head", "tail"], 2: ["near", "far"]})
    skeleton = {"joints": ["head", "tail", "near", "far"], "limbs": [["head", "tail"]]}
    dataset = tpd.CPMDataset(path, skeleton=skeleton, phase="test", meta=True)
    [detections], results = decode_bottom_up(dataset)
    assert sorted(detections.classes) == [0, 0, 1]
    assert ((detections.joints[..., 2] > 0).sum(1) == 2).all()
    assert tpd.evaluate(dataset, results).ap == pytest.approx(1)
    batch, meta = collate_dataset(dataset)
    maps = dataset.split_label(batch.label)
    [from_description] = tpd.decode_people(dataset.describe(), maps.pafs, maps.heatmaps, meta)
    assert from_description.classes.tolist() == detections.classes.tolist()


def test_classes_that_share_joints_can_be_scored_as_one(tmp_path):
    names = ["head", "tail"]
    path = write_coco(tmp_path, {1: [(1, TWO_JOINTS), (2, TWO_JOINTS + 130)]}, {1: names, 2: names})
    dataset = tpd.CPMDataset(
        path, skeleton={"joints": names, "limbs": [names]}, phase="test", meta=True
    )
    assert tpd.evaluate(dataset, decode_bottom_up(dataset, category_id=1)[1]).ap < 0.6
    results = decode_bottom_up(dataset, category_id=-1)[1]
    assert tpd.evaluate(dataset, results).ap == pytest.approx(1)
    assert tpd.merge_results(dataset, results) == results


def test_without_limbs_a_low_peak_does_not_replace_a_high_one(tmp_path):
    path = write_coco(tmp_path, {1: [(1, TWO_JOINTS)]}, {1: ["head", "tail"]})
    dataset = tpd.CPMDataset(path, phase="test", meta=True)
    batch, meta = collate_dataset(dataset)
    maps = dataset.split_label(batch.label)
    maps.heatmaps[:, 1] += 0.3 * maps.heatmaps[:, 0]
    [detections] = tpd.decode_people(dataset, maps.pafs, maps.heatmaps, meta)
    np.testing.assert_allclose(detections.joints[0, :, :2], TWO_JOINTS, atol=0.25)
