"""A detector's boxes as the samples of a top-down dataset."""

import numpy as np
import pytest
import torch

import torchpose_data as tpd
from tests.support.annotation_files import write_json
from tests.support.synthetic import are_equal
from tests.support.top_down_cases import SingleInstanceSource

DETECTIONS = [
    {"image_id": 103, "category_id": 1, "bbox": [15, 15, 70, 70], "score": 0.9},
    {"image_id": 100, "category_id": 18, "bbox": [1, 2, 30, 40], "score": 0.8},
    {"image_id": 100, "category_id": 1, "bbox": [5, 5, 20, 40], "score": 0.2},
    {"image_id": "103", "bbox": [40, 40, 0, 0]},
]


@pytest.fixture
def open_detections(source_directory):
    def open_with(boxes, **settings):
        return tpd.TopDownDataset(
            source_directory / "set.json", boxes=boxes, phase="test", meta=True, **settings
        )

    return open_with


def get_ids_and_scores(dataset):
    return [(meta.image_id, meta.instance_id, meta.box_score) for _, meta in dataset]


def test_each_box_of_known_category_is_sample_with_zero_weights(open_detections, tmp_path):
    dataset = open_detections(write_json(tmp_path, DETECTIONS))
    assert get_ids_and_scores(dataset) == [(103, 0, 0.9), (100, 2, 0.2), (103, 3, 1)]
    assert are_equal(list(dataset), list(open_detections(DETECTIONS)))
    assert are_equal(
        dataset[0][0].data, open_detections(None)[3][0].data
    )  # the annotated box is the same
    for sample, _ in dataset:
        assert sample.data.isfinite().all()
        assert not sample.heatmaps.any()
        assert not sample.weights.any()
    assert "boxes of other categories" in str(tpd.check(dataset))


def test_min_box_score_is_inclusive(open_detections):
    assert get_ids_and_scores(open_detections(DETECTIONS, min_box_score=0.9)) == [
        (103, 0, 0.9),
        (103, 3, 1),
    ]
    with pytest.raises(tpd.ConfigError, match=r"the best of boxes scores 0\.9"):
        open_detections(DETECTIONS[:3], min_box_score=0.95)


def test_boxes_accept_arrays_and_tensors(open_detections):
    box = {"image_id": np.int64(103), "bbox": torch.tensor([15.0, 15, 70, 70])}
    assert are_equal(
        open_detections([box | {"score": np.float64(0.9)}])[0], open_detections(DETECTIONS)[0]
    )


def test_boxes_apply_to_custom_source():
    boxes = [{"image_id": 0, "bbox": [1, 2, 3, 4]}, {"image_id": 0, "bbox": [35, 15, 55, 80]}]
    dataset = tpd.TopDownDataset(SingleInstanceSource(), boxes=boxes, phase="val", meta=True)
    assert get_ids_and_scores(dataset) == [(0, 0, 1), (0, 1, 1)]
    assert are_equal(
        dataset[1][0].data, tpd.TopDownDataset(SingleInstanceSource(), phase="val")[0].data
    )


def test_training_on_boxes_warns(source_directory):
    with pytest.warns(UserWarning, match="no labels to learn"):
        tpd.TopDownDataset(source_directory / "set.json", boxes=DETECTIONS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 5}, r"set\.json, box 4: image_id 5 is no image of"),
        ({"bbox": [10, 10, -5, 5]}, "box 4: .* has a negative side"),
        ({"bbox": [500, 10, 5, 5]}, "box 4: .* lies outside its image"),
        ({"bbox": [1e30, 10, 5, 5]}, "box 4: the box holds 1e"),
        ({"bbox": [10, 10, 5]}, r"\[4\]\.bbox"),
        ({"score": float("nan")}, r"\[4\]\.score"),
    ],
)
def test_invalid_box_is_rejected_with_index(open_detections, tmp_path, change, message):
    boxes = [*DETECTIONS, DETECTIONS[0] | change]
    with pytest.raises(tpd.DataError, match=message):
        open_detections(write_json(tmp_path, boxes))
    with pytest.raises(tpd.DataError, match=r"box 4|\[4\]"):
        open_detections(boxes)


@pytest.mark.parametrize(
    ("boxes", "message"), [([], "has no boxes"), (DETECTIONS[1:2], "category_id 18 only")]
)
def test_no_usable_box_is_rejected(open_detections, boxes, message):
    with pytest.raises(tpd.DataError, match=message):
        open_detections(boxes)


@pytest.mark.parametrize("change", [{"bbox": [5, 5, 21, 40]}, {"score": 0.3}, {"image_id": 101}])
def test_loader_state_is_rejected_for_changed_boxes(open_detections, change):
    state = tpd.make_loader(open_detections(DETECTIONS), batch_size=1, num_workers=0).state_dict()
    tpd.make_loader(open_detections(DETECTIONS), batch_size=1, num_workers=0).load_state_dict(state)
    other = open_detections([*DETECTIONS[:2], DETECTIONS[2] | change, DETECTIONS[3]])
    with pytest.raises(tpd.ConfigError, match="state"):
        tpd.make_loader(other, batch_size=1, num_workers=0).load_state_dict(state)
