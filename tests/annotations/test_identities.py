"""`class_by="identity"`, from the label files to the written predictions."""

import csv

import numpy as np
import pytest
from PIL import Image

import torchpose_data as tpd
from tests.support.dlc_projects import open_phase, write_project
from tests.support.oracle import Oracle, make_images

HEADER = """scorer,me,me,me,me,me,me,me,me,me,me,me,me
individuals,male,male,male,male,female,female,female,female,pup,pup,pup,pup
bodyparts,snout,snout,tail,tail,snout,snout,tail,tail,snout,snout,tail,tail
coords,x,y,x,y,x,y,x,y,x,y,x,y
"""
ROWS = """labeled-data/day1/img0.png,10,10,20,22,40,40,50,52,,,,
labeled-data/day1/img1.png,40,40,50,52,10,10,20,22,,,,
labeled-data/day1/img2.png,12,12,22,24,,,,,,,,
"""
POINTS = np.array([[10.0, 10], [20, 22]])


@pytest.fixture
def project(tmp_path):
    write_project(tmp_path, HEADER + ROWS, "scorer: me")
    for index, image in enumerate(make_images(3, 64)):
        Image.fromarray(image).save(tmp_path / f"labeled-data/day1/img{index}.png")
    return tmp_path


def write_sleap(directory, frames, name="a.slp", unused_tracks=()):
    """`frames` has the track name, or None, of each instance. A prediction has its own track."""
    sio = pytest.importorskip("sleap_io")
    paths = [str(directory / f"{name}{index}.png") for index in range(len(frames))]
    for path in paths:
        Image.new("L", (64, 64)).save(path)
    video = sio.Video(paths)
    skeleton = sio.Skeleton(["snout", "tail"])
    names = [*(name for frame in frames for name in frame if name), "track_7", *unused_tracks]
    tracks = {name: sio.Track(name) for name in names}
    labelled = [
        sio.LabeledFrame(
            video, index, [sio.Instance.from_numpy(POINTS, skeleton, tracks.get(x)) for x in frame]
        )
        for index, frame in enumerate(frames)
    ]
    prediction = sio.PredictedInstance.from_numpy(POINTS, skeleton, track=tracks["track_7"])
    labelled[0].instances.append(prediction)
    labels = sio.Labels(labelled, tracks=list(tracks.values()))
    sio.save_slp(labels, str(directory / name), verbose=False)
    return directory / name


def get_instance_classes(annotations):
    return [annotations.class_names[index] for index in annotations.classes]


@pytest.mark.parametrize(
    ("phase", "expected"), [("train", ["male", "female", "male", "female"]), ("val", ["male"])]
)
def test_individuals_are_the_same_classes_in_every_phase(project, phase, expected):
    annotations = open_phase(project, phase, class_by="identity", val_images=["img2.png"])
    assert annotations.class_names == ("female", "male", "pup")
    assert get_instance_classes(annotations) == expected


def test_tracks_of_predictions_are_not_classes(tmp_path):
    path = write_sleap(tmp_path, [["b", "a"], ["b"]], unused_tracks=["c"])
    annotations = open_phase(path, class_by="identity")
    assert annotations.class_names == ("a", "b", "c")
    assert get_instance_classes(annotations) == ["b", "a", "b"]


def test_sources_share_identities_by_name(tmp_path):
    paths = [write_sleap(tmp_path, [["c", "b"]]), write_sleap(tmp_path, [["a", "b"]], "b.slp")]
    for source in (paths, open_phase(paths)):
        annotations = open_phase(source, class_by="identity")
        assert annotations.class_names == ("a", "b", "c")
        assert get_instance_classes(annotations) == ["c", "b", "a", "b"]
        assert not annotations.unread


def test_instance_without_a_track_is_an_error(tmp_path):
    path = write_sleap(tmp_path, [["a"], ["a", None]])
    with pytest.raises(tpd.DataError, match=r"1 of 3 instances have no identity.* a.slp1.png"):
        open_phase(path, class_by="identity")


def test_source_without_identities_is_an_error(tmp_path):
    with pytest.raises(tpd.ConfigError, match=r"class_by: .* has none"):
        open_phase(write_project(tmp_path), class_by="identity")


@pytest.mark.parametrize(
    "cls", [tpd.CPMDataset, tpd.TopDownDataset, tpd.HeatmapDataset, tpd.SinglePersonCPMDataset]
)
def test_targets_without_classes_reject_identities(project, cls):
    with pytest.raises(tpd.ConfigError, match=r"class_by: the targets of \w+ have no classes"):
        cls(project, class_by="identity")


@pytest.mark.parametrize("class_by", ["category", "identity"])
def test_check_lists_unread_identities(project, class_by):
    report = tpd.check(tpd.CenterNetDataset(project, crop_size=64, class_by=class_by), show=False)
    is_listed = "not read: the identities female, male, pup" in " ".join(str(report).split())
    assert is_listed == (class_by == "category")


def test_predicted_tracks_follow_identities_that_swap_positions(project):
    dataset = tpd.CenterNetDataset(
        project, crop_size=64, scale_by=1, class_by="identity", phase="test"
    )
    images = project / "labeled-data/day1"
    predictions = tpd.predict_poses(Oracle(dataset), images, dataset.describe(), show=False)
    assert predictions.track_names == ("female", "male", "pup")
    with tpd.write_predictions(predictions, project / "tracks.csv").open() as file:
        rows = list(csv.reader(file))
    assert rows[1][1::6] == ["female", "male", "pup"]
    expected = [["40.000", "10.000", ""], ["10.000", "40.000", ""], ["", "12.000", ""]]
    assert [row[1::6] for row in rows[4:]] == expected
