"""The labels of every kind of source, and of a Subset."""

import cv2
import numpy as np
import pytest
from torch.utils.data import DataLoader, Subset

import torchpose_data as tpd
from tests.support.benchmark_cases import (
    TWO_JOINTS,
    make_case,
    make_result,
)
from tests.support.decoding_cases import collate_dataset, decode_results, write_coco
from tests.support.synthetic import write_lines


def predict_targets(dataset, subset=None):
    batch, meta = next(iter(DataLoader(subset or dataset, len(dataset))))
    return tpd.coco_results(dataset, tpd.decode_joints(dataset, batch[1], meta), meta)


class CustomSource(tpd.Source):
    skeleton = tpd.Skeleton(["head", "tail"], mirror=[])

    def __len__(self):
        return 3

    def record(self, i):
        joints = np.array([np.c_[TWO_JOINTS + np.array([70 * n, 0]), [2, 2]] for n in range(i)])
        return tpd.Record(np.zeros((256, 256), np.uint8), tpd.Instances(joints), f"image {i}")


def test_targets_of_every_source_score_perfectly(dataset, tmp_path):
    arrays = tpd.Annotations.from_arrays(
        [np.zeros((256, 256), np.uint8)] * 23, [TWO_JOINTS] * 23, ["tail", "fin"]
    )
    lines = write_lines(
        tmp_path / "list.txt", "blank.png 100,100,200,250", "blank.png 90,99,95,200"
    )
    options = {"phase": "val", "meta": True}
    for case, instances in (
        (tpd.TopDownDataset(CustomSource(), **options), 3),
        (tpd.TopDownDataset([dataset.settings.source, arrays], **options), 26),
        (tpd.TopDownDataset(arrays, val_fraction=4 / 23, **options), 4),
        (tpd.HeatmapDataset(lines, cropsize=368, labels="corrected", **options), 2),
    ):
        scores = tpd.evaluate(case, predict_targets(case))
        assert (scores.ap, scores.pck) == pytest.approx((1, 1))
        assert scores.median_error < 0.1
        assert scores.notes[0].startswith(f"{instances} instances")


@pytest.mark.parametrize(("phase", "instances"), [("val", 2), ("test", 4)])
def test_each_record_of_an_lmdb_counts_as_an_image(tmp_path, phase, instances):
    objects = [(1, TWO_JOINTS), (1, TWO_JOINTS + np.array([70, 0]))]
    path = write_coco(tmp_path, {5: objects}, {1: ["head", "tail"]})
    tpd.build_lmdb(path, tmp_path / "lmdb", show=False)
    dataset = tpd.CPMLmdbDataset(tmp_path / "lmdb", phase=phase, meta=True)
    sample, meta = collate_dataset(dataset)
    results = [make_result(points, record) for record in (0, 1) for _, points in objects]
    scores = tpd.evaluate(dataset, results)
    assert scores.ap == pytest.approx(1)
    assert scores.notes[0].startswith(f"{instances} instances in 2 images")
    maps = dataset.split_label(sample.label)
    people = tpd.decode_people(dataset, maps.pafs, maps.heatmaps, meta, max_people=1)
    assert [record["image_id"] for record in tpd.coco_results(dataset, people, meta)] == [0, 1]


def test_box_list_is_scored_by_iou(tmp_path):
    cv2.imwrite(str(tmp_path / "blank.png"), np.zeros((368, 368, 3), np.uint8))
    lines = write_lines(tmp_path / "boxes.txt", "blank.png 10 10 90 90 200 200 300 260")
    dataset = tpd.CenterNetDataset(lines, phase="test", meta=True)
    results = decode_results(dataset)
    scores = tpd.evaluate(dataset, results)
    assert (scores.kind, scores.ap, scores.pck_by_joint) == ("boxes", pytest.approx(1), {})
    assert tpd.evaluate(dataset, results[:1]).ar == 0.5


@pytest.mark.parametrize("is_annotated", [True, False])
def test_top_down_subset_scores_only_its_instances(tmp_path, is_annotated):
    objects = [(1, TWO_JOINTS), (1, TWO_JOINTS + np.array([70, 0]))]
    path = write_coco(tmp_path, {9: objects[:1], 4: objects}, {1: ["head", "tail"]})
    dataset = tpd.TopDownDataset(path if is_annotated else CustomSource(), phase="test", meta=True)
    subset = Subset(Subset(dataset, [0, -1]), [1])
    scores = tpd.evaluate(subset, predict_targets(dataset, subset))
    assert (scores.ap, scores.pck) == (1, 1)
    assert scores.notes[0].startswith("1 instances in 1 images")
    assert tpd.evaluate(Subset(dataset, [1, 2]), predict_targets(dataset, subset)).ar == 0.5
    results = predict_targets(dataset)
    results[1].update(keypoints=[300, 300, 1, 310, 310, 1], score=2)
    scores = tpd.evaluate(subset, results)
    assert scores.ap == 1
    assert "2 results are outside" in str(scores)


def test_image_subset_equals_annotations_of_those_images(write_document):
    document, results = make_case(0)
    subset = Subset(tpd.CenterNetDataset(write_document(document), phase="test"), range(10))
    image_ids = [image["id"] for image in document["images"][:10]]
    document["images"] = document["images"][:10]
    document["annotations"] = [a for a in document["annotations"] if a["image_id"] in image_ids]
    reduced = tpd.CenterNetDataset(write_document(document), phase="test")
    expected = tpd.evaluate(reduced, [r for r in results if r["image_id"] in image_ids])
    actual = tpd.evaluate(subset, results)
    assert (actual.ap, actual.pck) == (expected.ap, expected.pck)
    assert actual.notes[0] == expected.notes[0]
