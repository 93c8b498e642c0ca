"""`write_predictions`, read back with each format's own tools."""

import csv
import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import sleap_io

import torchpose_data as tpd
from tests.support.oracle import (
    SIZE,
    SKELETON,
    Oracle,
    annotate,
    make_images,
    make_poses,
    write_video,
)

IMAGES = make_images(4)
POSES = make_poses(4)
POSES[0] = POSES[3] = POSES[1, 0] = POSES[2, 1, 1] = np.nan
SUFFIXES = [".csv", ".slp", ".json"]


@pytest.fixture(scope="module")
def dataset():
    return tpd.CPMDataset(annotate(IMAGES, POSES), phase="test", crop_size=SIZE)


@pytest.fixture(scope="module", params=["video", "directory", "arrays"])
def source(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    if request.param == "video":
        return write_video(directory / "video.mkv", IMAGES)
    for index, image in enumerate(IMAGES):
        cv2.imwrite(str(directory / f"=frame{index}.png"), image[..., ::-1])
    return directory if request.param == "directory" else IMAGES


@pytest.fixture
def predictions(dataset, source):
    return tpd.predict_poses(Oracle(dataset), source, dataset.describe(), show=False)


@pytest.mark.parametrize("max_instances", [1, 2])
@pytest.mark.parametrize("suffix", [".csv", ".slp"])
def test_movement_reads_the_tracks(dataset, source, suffix, max_instances, tmp_path):
    load_poses = pytest.importorskip("movement.io.load_poses")
    predictions = tpd.predict_poses(Oracle(dataset), source, dataset, max_instances=max_instances)
    load = load_poses.from_dlc_file if suffix == ".csv" else load_poses.from_sleap_file
    poses = load(tpd.write_predictions(predictions, tmp_path / f"tracks{suffix}"))
    _, _, joint_axis, track_axis = poses.position.dims
    expected = predictions.joints.transpose(0, 3, 2, 1)
    np.testing.assert_allclose(poses.position, expected[:, :2], atol=1e-3)
    np.testing.assert_allclose(poses.confidence, expected[:, 2], atol=1e-3)
    assert tuple(poses[joint_axis].values) == SKELETON.joints
    assert max_instances == 1 or tuple(poses[track_axis].values) == predictions.track_names


def test_sleap_io_reads_tracks_skeleton_and_frames(predictions, source, tmp_path):
    predictions = replace(predictions, track_names=("ann", "bob"))
    labels = sleap_io.load_slp(str(tpd.write_predictions(predictions, tmp_path / "tracks.slp")))
    assert [track.name for track in labels.tracks] == ["ann", "bob"]
    np.testing.assert_allclose(labels.numpy(return_confidence=True), predictions.joints, atol=1e-5)
    assert labels.skeleton.edge_names == [("snout", "tail")]
    assert [set(pair) for pair in labels.skeleton.symmetry_names] == [{"left_ear", "right_ear"}]
    if source is not IMAGES:
        np.testing.assert_array_equal(labels[2].image, IMAGES[2])


def test_csv_has_deeplabcuts_header_and_no_formula(predictions, source, tmp_path):
    predictions = replace(predictions, track_names=("ann", "@bob"))
    path = tpd.write_predictions(predictions, tmp_path / "tracks.csv")
    rows = list(csv.reader(path.read_text().splitlines()))
    columns = list(zip(*rows, strict=True))
    assert columns[0][:4] == ("scorer", "individuals", "bodyparts", "coords")
    assert columns[1][1:4] == ("ann", "snout", "x")
    assert columns[-1][1:4] == ("'@bob", "tail", "likelihood")
    is_directory = source is not IMAGES and source.is_dir()
    assert columns[0][4:] == tuple(f"'=frame{i}.png" if is_directory else str(i) for i in range(4))


def test_coco_results_score_perfectly(dataset, predictions, tmp_path):
    records = json.loads(tpd.write_predictions(predictions, tmp_path / "out.json").read_text())
    assert [(r["image_id"], r["track_id"]) for r in records] == [(1, 0), (2, 0), (2, 1)]
    assert tpd.evaluate(dataset, records).ap == pytest.approx(1)


@pytest.mark.parametrize("source", ["video"], indirect=True)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_only_earlier_output_is_replaced(predictions, suffix, tmp_path):
    path = tmp_path / f"tracks{suffix}"
    empty = replace(
        predictions, joints=predictions.joints * np.nan, scores=predictions.scores * np.nan
    )
    before = tpd.write_predictions(empty, path).read_bytes()
    for _ in range(2):
        assert tpd.write_predictions(predictions, path).read_bytes() != before
    if suffix == ".slp":  # as after proofreading
        sleap_io.save_slp(sleap_io.load_slp(str(path)), str(path))
    else:
        path.write_text("scorer,Ann,Ann\n" if suffix == ".csv" else '[{"image_id": 1}]')
    before = path.read_bytes()
    with pytest.raises(tpd.ConfigError, match="never overwritten"):
        tpd.write_predictions(predictions, path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_boxes_without_joints_need_json(tmp_path):
    cv2.imwrite(str(tmp_path / "7.png"), IMAGES[0])
    (tmp_path / "boxes.txt").write_text("7.png 10 20 50 70")
    dataset = tpd.CenterNetDataset(tmp_path / "boxes.txt", phase="test", crop_size=SIZE)
    predictions = tpd.predict_poses(Oracle(dataset), tmp_path, dataset.describe(), show=False)
    (record,) = json.loads(tpd.write_predictions(predictions, tmp_path / "out.json").read_text())
    assert (record["image_id"], record["file_name"]) == (7, "7.png")
    assert record["bbox"] == pytest.approx([10, 20, 40, 50], abs=0.01)
    for name, message in (("out.csv", "needs joints"), ("out.h5", r"one of \.csv, \.slp, \.json")):
        with pytest.raises(tpd.ConfigError, match=message):
            tpd.write_predictions(predictions, tmp_path / name)
