"""Targets decode to the annotations that they were encoded from."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.utils.data import DataLoader

import torchpose_data as tpd
from tests.support.decoding_cases import (
    assert_same_objects,
    collate_dataset,
    decode_results,
    decode_targets,
    get_points,
    write_coco,
)
from torchpose_data.skeleton import presets
from torchpose_data.tools.demo import write_lists, write_scenes
from torchpose_data.tools.demo.figures import JOINTS, sample_figure

CONVENTIONS = pytest.mark.parametrize("labels", ["caffe", "corrected"])
TOLERANCE = 0.01  # pixels: float32 labels and matrices
NAN = [np.nan, np.nan]


def make_figures(count, size=(640, 400)):
    rng = np.random.default_rng(0)
    return [sample_figure(rng, size, 200, (n + 0.5) / count)[0] for n in range(count)]


def open_test_dataset(source, **settings):
    return tpd.CPMDataset(source, phase="test", meta=True, **settings)


@pytest.mark.parametrize(("stride", "sigma"), [(8, 7), (4, 7), (2, 7)])
@pytest.mark.slow
def test_isolated_joint_error_is_below_a_quarter_pixel(tmp_path, stride, sigma):
    inside = np.random.default_rng(0).uniform(0, 367, (40, 2))
    edges = [(x, y) for x in (0.1, 3.5, 7.5, 180, 363.5, 367) for y in (0.1, 7.5, 99, 367)]
    positions = np.concatenate([inside, edges])
    source = write_coco(tmp_path, {n: [(1, [xy])] for n, xy in enumerate(positions)}, {1: ["tip"]})
    dataset = open_test_dataset(source, labels="corrected", stride=stride, sigma=sigma)
    sample, meta = collate_dataset(dataset)
    single = tpd.decode_joints(dataset, dataset.split_label(sample.label).heatmaps, meta)
    people = np.array(
        [detections.joints[0] for detections in decode_targets(dataset, sample, meta)]
    )
    for joints in (single, people):
        assert np.linalg.norm(joints[:, 0, :2] - positions, axis=1).max() < 0.25


def test_narrow_peak_is_located(tmp_path):
    positions = np.random.default_rng(0).uniform(8, 360, (40, 2))
    source = write_coco(tmp_path, {n: [(1, [xy])] for n, xy in enumerate(positions)}, {1: ["tip"]})
    records = decode_results(open_test_dataset(source, sigma=4))
    assert_same_objects(records, positions[:, None], TOLERANCE)


@CONVENTIONS
@pytest.mark.parametrize("flip", [False, True])
def test_people_decode_to_source_pixels_and_joint_order(tmp_path, labels, flip):
    order = np.random.default_rng(1).permutation(17)
    people = [joints[order] for joints in make_figures(2)]
    names = [JOINTS[i] for i in order]
    source = write_coco(tmp_path, {70: [(5, p) for p in people]}, {5: names}, (640, 400))
    dataset = tpd.CPMDataset(source, labels=labels, meta=True, crop_size_x=800, crop_size_y=480)
    records = decode_results(dataset, scale=0.7, degrees=17, offset=(5, -9), flip=flip)
    assert {(record["image_id"], record["category_id"]) for record in records} == {(70, 5)}
    assert_same_objects(records, people * len(dataset), TOLERANCE)
    assert json.loads(json.dumps(records)) == records


@CONVENTIONS
def test_lmdb_without_meta_decodes_to_input_pixels(tmp_path, labels):
    source = write_coco(tmp_path, {1: [(1, make_figures(1)[0])]}, {1: JOINTS}, (640, 400))
    tpd.build_lmdb(source, tmp_path / "lmdb", show=False)
    for phase, draws in (("train", {"flip": True, "degrees": 20}), ("test", {})):
        dataset = tpd.CPMLmdbDataset(tmp_path / "lmdb", labels=labels, phase=phase, meta=True)
        sample, meta = collate_dataset(dataset, **draws)
        (detections,) = decode_targets(dataset, sample)
        np.testing.assert_allclose(
            detections.joints, dataset.inspect(0, **draws).joints, atol=TOLERANCE
        )
        assert detections.scores == pytest.approx([1], abs=1e-3)
        in_source = decode_targets(dataset, sample, meta)
        assert in_source[0].joints[0, 0, :2] == pytest.approx(make_figures(1)[0][0], abs=TOLERANCE)
    assert tpd.evaluate(dataset, tpd.coco_results(dataset, in_source, meta)).pck == 1


@CONVENTIONS
@pytest.mark.parametrize(
    "limbs",
    [[], ["ab", "bc", "cd"], ["ab", "bc", "cd", "da", "ac", "ba"], ["ab", "cd"], ["bc"]],
    ids=["none", "chain", "cycles", "two parts", "loose joints"],
)
def test_any_limb_graph_groups_complete_instances(tmp_path, labels, limbs):
    square = np.array([[0, 0], [41, 3], [44, 38], [2, 45]])
    objects = [square + corner for corner in ([20.3, 30.6], [160.8, 250.1], [290.5, 90.9])]
    objects[1][0] = NAN
    source = write_coco(tmp_path, {1: [(1, o) for o in objects]}, {1: "abcd"})
    skeleton = tpd.Skeleton(list("abcd"), [list(limb) for limb in limbs], extra_limbs=[])
    dataset = open_test_dataset(source, skeleton=skeleton, labels=labels)
    assert_same_objects(decode_results(dataset), objects, TOLERANCE)


@CONVENTIONS
def test_fields_separate_crossing_limbs(tmp_path, labels):
    objects = [[[50, 100], [300, 140]], [[310, 100], [60, 140]], [[180, 20], [210, 300]]]
    source = write_coco(tmp_path, {1: [(1, o) for o in objects]}, {1: "ab"})
    dataset = open_test_dataset(
        source, skeleton=tpd.Skeleton(["a", "b"], [["a", "b"]]), labels=labels
    )
    assert_same_objects(decode_results(dataset), objects, TOLERANCE)


def test_person_without_neck_is_one_instance(tmp_path):
    people = make_figures(2)
    people[0][JOINTS.index("left_shoulder")] = NAN
    people[0][[JOINTS.index("left_elbow"), JOINTS.index("left_wrist")]] = NAN
    source = write_coco(tmp_path, {1: [(1, p) for p in people], 2: []}, {1: JOINTS}, (640, 400))
    assert_same_objects(decode_results(open_test_dataset(source)), people, TOLERANCE)


def test_coincident_joints_are_grouped(tmp_path):
    objects = [[[50, 60], [50, 60]], [[250, 60], [250, 160]]]
    source = write_coco(tmp_path, {1: [(1, o) for o in objects]}, {1: "ab"})
    dataset = open_test_dataset(source, skeleton=tpd.Skeleton(["a", "b"], [["a", "b"]]))
    assert_same_objects(decode_results(dataset), objects, TOLERANCE)


def test_joints_outside_the_skeleton_are_written_as_missing(tmp_path):
    (person,) = make_figures(1)
    source = write_coco(tmp_path, {"a7": [(1, person)]}, {1: JOINTS}, (640, 400))
    skeleton = tpd.Skeleton(["left_wrist", "nose"], [["nose", "left_wrist"]])
    (record,) = decode_results(open_test_dataset(source, skeleton=skeleton))
    person[[name not in skeleton.joints for name in JOINTS]] = NAN
    assert record["image_id"] == "a7"
    assert_same_objects([record], [person], TOLERANCE)


def test_untransformed_joints_keep_stored_order_and_sides(tmp_path):
    (person,) = make_figures(1)
    source = write_coco(tmp_path, {1: [(1, person)]}, {1: JOINTS}, (640, 400))
    dataset = tpd.CPMDataset(source, transform_body_joint=False, meta=True)
    assert_same_objects(decode_results(dataset, flip=True), [person], TOLERANCE)


def test_ambiguous_category_requires_category_id(tmp_path):
    objects = {1: [(3, [[50, 60]])], 2: [(8, [[90, 60]])]}
    dataset = open_test_dataset(write_coco(tmp_path, {2: objects[2]}, {3: ["tip"], 8: ["tip"]}))
    assert [record["category_id"] for record in decode_results(dataset)] == [8]
    dataset = open_test_dataset(write_coco(tmp_path, objects, {3: ["tip"], 8: ["tip"]}))
    sample, meta = collate_dataset(dataset)
    detections = decode_targets(dataset, sample, meta)
    with pytest.raises(tpd.ConfigError, match=r"2 categories.*category_id"):
        tpd.coco_results(dataset, detections, meta)
    assert [
        r["category_id"] for r in tpd.coco_results(dataset, detections, meta, category_id=3)
    ] == [
        3,
        3,
    ]


@CONVENTIONS
@pytest.mark.parametrize("flip", [False, True])
def test_heatmaps_decode_to_listed_joints(tmp_path, labels, flip):
    scenes = write_scenes(tmp_path, 3, size=(200, 200), people=1)
    dataset = tpd.HeatmapDataset(
        write_lists(scenes)[0], skeleton="coco", labels=labels, label_width=48, meta=True
    )
    sample, meta = collate_dataset(dataset, flip=flip, degrees=3)
    joints = tpd.decode_joints(dataset, sample.label, meta)
    people = [a for a in json.loads(scenes.read_text())["annotations"] if not a["iscrowd"]]
    assert joints.shape == (3, len(presets.COCO.joints), 3)
    assert np.median(joints[..., 2]) == pytest.approx(1, abs=1e-3)
    records = tpd.coco_results(dataset, joints, meta)
    assert [record["image_id"] for record in records] == [0, 1, 2]
    assert_same_objects(records, [get_points(person) for person in people], TOLERANCE)


@CONVENTIONS
@pytest.mark.parametrize("flip", [False, True])
def test_boxes_decode_with_category_ids_and_joints(tmp_path, labels, flip):
    face, tool = [[60.5, 50], [20.25, 52], [40, 81.5]], [[200, 210.5], [333.3, 120]]
    categories = {4: ["left_eye", "right_eye", "tip"], 9: ["handle", "tip"]}
    source = write_coco(tmp_path, {12: [(9, tool), (4, face)]}, categories, (400, 300))
    dataset = tpd.CenterNetDataset(source, labels=labels, crop_size=(192, 256), meta=True)
    records = decode_results(dataset, scale=0.9, shift=(3, -2), flip=flip)
    truths = json.loads(source.read_text())["annotations"][::-1]
    assert len(records) == 2
    for record, truth in zip(records, truths, strict=True):
        assert (record["image_id"], record["category_id"]) == (12, truth["category_id"])
        assert record["bbox"] == pytest.approx(truth["bbox"], abs=TOLERANCE)
        np.testing.assert_allclose(get_points(record), get_points(truth), atol=TOLERANCE)


def test_boxes_in_adjacent_cells_are_both_detected(tmp_path):
    write_coco(tmp_path, {}, {}, (128, 128))
    (tmp_path / "boxes.txt").write_text("blank.png 10 10 51 51 2 2 67 59")
    dataset = tpd.CenterNetDataset(tmp_path / "boxes.txt", crop_size=128, meta=True)
    sample, meta = collate_dataset(dataset)
    detections = tpd.decode_boxes(dataset, sample.centermap, sample.xy_offset, sample.wh, meta=meta)
    np.testing.assert_allclose(
        detections[0].boxes, [[10, 10, 51, 51], [2, 2, 67, 59]], atol=TOLERANCE
    )
    assert [set(record) for record in tpd.coco_results(dataset, detections, meta)] == [
        {"image_id", "category_id", "bbox", "score"}
    ] * 2


@pytest.mark.parametrize(
    ("dataset_type", "file", "score", "labels", "min_ap"),
    [
        (tpd.CPMDataset, "person_keypoints", "keypoints", "caffe", 0.75),
        (tpd.CPMDataset, "person_keypoints", "keypoints", "corrected", 0.87),
        (tpd.CenterNetDataset, "person_keypoints", "keypoints", "corrected", 0.99),
        (tpd.CenterNetDataset, "instances", "bbox", "caffe", 0.99),
    ],
)
@pytest.mark.slow
def test_round_trip_on_coco(shared, dataset_type, file, score, labels, min_ap):
    source = shared / f"coco/annotations/{file}_train2017.json"
    dataset, results = dataset_type(source, labels=labels, phase="test", meta=True), []

    for sample, meta in DataLoader(dataset, 10):
        results += tpd.coco_results(dataset, decode_targets(dataset, sample, meta), meta)
    truth = COCO(source)
    scorer = COCOeval(truth, truth.loadRes(results), score)
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    assert scorer.stats[0] >= min_ap


def test_many_instances_are_grouped_by_distance(tmp_path):
    rng, names = np.random.default_rng(0), [f"point {n}" for n in range(70)]
    objects = [rng.uniform(0, 18, (70, 2)) + 52 * np.array(at) + 9 for at in np.ndindex(7, 7)]
    source = write_coco(tmp_path, {1: [(1, o) for o in objects]}, {1: names})
    dataset = open_test_dataset(source, skeleton=tpd.Skeleton(names, extra_limbs=[]))
    assert_same_objects(decode_results(dataset), objects, TOLERANCE)
