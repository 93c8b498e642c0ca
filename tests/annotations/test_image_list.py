"""`val_images`: a validation split from a list of names."""

import cv2
import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.dlc_projects import LABELS, open_phase, write_project


@pytest.fixture
def project(tmp_path):
    """The images img0.png and img1.png, in both day1 and día2."""
    write_project(tmp_path)
    return write_project(tmp_path, LABELS.replace("day1", "día2"), video="día2")


def get_names(annotations):
    return [name.removeprefix("labeled-data/") for name in annotations.image_table.names]


@pytest.mark.parametrize(
    "name",
    ["día2/img0.png", "labeled-data\\día2\\img0.png", "di\u0301a2/img0.png", "{}/día2/img0.png"],
)
def test_listed_images_are_the_validation_split(project, name):
    names = [name.format(project / "labeled-data")]
    train, val, test = (open_phase(project, x, val_images=names) for x in ("train", "val", "test"))
    assert get_names(train) == ["day1/img0.png", "day1/img1.png", "día2/img1.png"]
    assert get_names(val) == get_names(test) == ["día2/img0.png"]
    assert val.notes[-1] == "uses 1 of the 4 images (val_images)"


def test_text_file_may_have_a_bom_crlf_and_blank_lines(project):
    (path := project / "val.txt").write_bytes("\ufeffday1/img1.png \r\n\r\ndía2/img0.png".encode())
    annotations = open_phase(project, "val", val_images=path)
    assert get_names(annotations) == ["day1/img1.png", "día2/img0.png"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("day1/img0.png\nday1/img7.png", r"val.txt, line 2: .* no labelled image 'day1/img7.png'"),
        ("ay1/img0.png", "no labelled image"),
        ("img0.png", r"line 1: 'img0.png' matches 2 images, such as .*day1.* and .*día2"),
        ("day1/img0.png\nday1/img1.png\ndía2/img0.png\ndía2/img1.png", "names all 4 images"),
        ("\n", "is empty"),
    ],
)
def test_invalid_list_is_an_error(project, text, message):
    (path := project / "val.txt").write_text(text)
    with pytest.raises(tpd.DataError, match=message):
        open_phase(project, val_images=path)


@pytest.mark.parametrize(
    "settings",
    [
        {"val_images": []},
        {"val_images": "day1/img0.png"},
        {"val_images": ["day1/img0.png"], "val_fraction": 0.5},
    ],
)
def test_invalid_setting_is_an_error(project, settings):
    with pytest.raises(tpd.ConfigError, match="val_images"):
        tpd.TopDownDataset(project, **settings)


def test_file_in_two_sources_is_held_out_of_both(project):
    sources = [project, project / "labeled-data/day1"]
    annotations = open_phase(sources, val_images=["day1/img0.png"])
    assert get_names(annotations).count("day1/img1.png") == 2
    assert "day1/img0.png" not in get_names(annotations)


def test_video_frames_can_be_named(shared):
    pytest.importorskip("sleap_io")
    video = "centered_pair_low_quality.mp4"
    flies = shared / "datasets/sleap/centered_pair.slp"
    annotations = open_phase(flies, "val", val_images=[f"{video}/15", f"{video}, frame 31", 100])
    assert get_names(annotations) == [f"{video}/{frame}" for frame in (15, 31, 100)]


@pytest.mark.parametrize("value", ["val.txt", "[day1/img0.png]"])
def test_experiment_resolves_the_file_but_not_the_names(project, value):
    (project / "val.txt").write_text("day1/img0.png")
    (path := project / "run.yaml").write_text(
        f"dataset: {{type: TopDownDataset, source: ., crop_size: 32, val_images: {value}}}"
    )
    experiment = tpd.load_experiment(path)
    assert "1 of the 4 images" in str(tpd.check(experiment, show=False))
    experiment = tpd.experiment_from(experiment.as_mapping() | {"train": {}, "val": {}})
    assert [len(experiment.dataset(split)) for split in ("train", "val")] == [3, 1]


def test_white_level_comes_from_the_training_images(tmp_path):
    paths = [tmp_path / name for name in ("bright.png", "dark.png")]
    for path, value in zip(paths, (4000, 900), strict=True):
        cv2.imwrite(str(path), np.full((40, 40), value, np.uint16))
    source = tpd.Annotations.from_arrays(paths, [[[5, 5], [20, 20]]] * 2, ["head", "tail"])
    train, val = (
        tpd.TopDownDataset(source, phase=phase, flip_prob=0, val_images=["dark.png"])
        for phase in ("train", "val")
    )
    assert val.pictures.white_level == train.pictures.white_level >= 4000


def test_loader_state_is_rejected_for_another_list(project):
    first, second = (
        tpd.make_loader(tpd.TopDownDataset(project, val_images=[name]), 1, num_workers=0)
        for name in ("day1/img0.png", "day1/img1.png")
    )
    with pytest.raises(tpd.ConfigError):
        second.load_state_dict(first.state_dict())
