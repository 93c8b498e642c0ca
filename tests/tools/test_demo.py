"""The demo command, and the scenes that it draws."""

import json
import os
import re
import shlex

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import torchpose_data as tpd
from tests.support.directories import read_files
from tests.support.format_conversion import run_command
from torchpose_data.tools.demo import directory as demo
from torchpose_data.tools.demo import write_lists, write_scenes
from torchpose_data.tools.demo.animals import write_animals
from torchpose_data.tools.demo.figures import JOINTS


@pytest.fixture(autouse=True)
def use_few_scenes(monkeypatch, tmp_path):
    monkeypatch.setattr(demo, "SCENES", {"train": 8, "val": 2})
    monkeypatch.chdir(tmp_path)


def test_command_loads_batches_and_suggested_commands_succeed():
    result = run_command("demo", "my démo")
    assert "(10, 3, 368, 368)" in result.output
    assert "(10, 114, 46, 46)" in result.output
    assert re.search(r"[1-9][\d,]* samples/s", result.output)
    with Image.open("my démo/preview.png") as image:
        assert np.asarray(image).std() > 10
    suggested = re.findall(r"^  torchpose-data (.*)", result.output, re.MULTILINE)
    assert len(suggested) == 3
    for command in suggested:
        assert run_command(*shlex.split(command)).exit_code == 0
    demo.write_demo("my démo")  # they left nothing in it


def test_every_experiment_loads_and_second_run_replaces_first():
    output = demo.write_demo()
    for name in demo.EXPERIMENTS:
        experiment = tpd.load_experiment(output / name)
        assert experiment.splits == ("train", "val")
        for split in experiment.splits:
            assert next(iter(experiment.loader(split)))[1].max() > 0.5
    first = (output / "train.json").read_bytes()
    assert (demo.write_demo() / "train.json").read_bytes() == first


@pytest.mark.parametrize("name", ["notes.txt", "train/mine.jpg"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_user_file_is_never_deleted(name, overwrite):
    output = demo.write_demo()
    (output / name).write_text("mine")
    os.utime(output / name, (0, 0))  # as if moved here
    before = read_files(output)
    with pytest.raises(tpd.ConfigError, match=name):
        demo.write_demo(overwrite=overwrite)
    assert read_files(output) == before


def test_edited_experiment_is_replaced_only_with_overwrite():
    edited = demo.write_demo() / "openpose.yaml"
    edited.write_text("seed: 5")
    os.utime(edited, (edited.stat().st_mtime + 2,) * 2)  # file times may be coarse
    with pytest.raises(tpd.ConfigError, match=r"openpose\.yaml.*--overwrite"):
        demo.write_demo()
    assert edited.read_text() == "seed: 5"
    demo.write_demo(overwrite=True)
    assert edited.read_text() == demo.EXPERIMENTS["openpose.yaml"]


def test_output_of_another_command_is_not_replaced(tmp_path):
    tpd.build_lmdb(write_scenes(tmp_path, 2), "lmdb", show=False)
    before = read_files(tmp_path / "lmdb")
    with pytest.raises(tpd.ConfigError, match="another command"):
        demo.write_demo("lmdb")
    assert read_files(tmp_path / "lmdb") == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
def test_scenes_are_valid_coco_with_every_label_type(tmp_path):
    coco = COCO(write_scenes(tmp_path, 40))
    people = list(coco.anns.values())
    assert {v for person in people for v in person["keypoints"][2::3]} == {0, 1, 2}
    kinds = {(person["iscrowd"], person["num_keypoints"]) for person in people}
    assert kinds == {(0, 17), (0, 0), (1, 0)}
    for person in people:
        mask = coco.annToMask(person)
        assert mask.sum() == pytest.approx(person["area"], rel=0.02)
        assert cv2.boundingRect(mask) == pytest.approx(person["bbox"], abs=2.5)
        points = np.reshape(person["keypoints"], (-1, 3)).astype(int)
        assert all(mask[y, x] for x, y, v in points if v)


def test_nose_is_drawn_at_its_annotation(tmp_path):
    scenes = write_scenes(tmp_path, 10, size=(400, 400), people=1)
    for person in json.loads(scenes.read_text())["annotations"]:
        if person["num_keypoints"]:
            x, y = np.reshape(person["keypoints"], (-1, 3))[JOINTS.index("nose"), :2]
            image = cv2.imread(str(tmp_path / f"train/{person['image_id']:06d}.jpg"))
            left, top = round(x) - 10, round(y) - 10
            patch = image[top : top + 21, left : left + 21]
            rows, columns = np.nonzero((patch[..., 1] < 90) & (patch[..., 2] > 160))
            assert (left + columns.mean(), top + rows.mean()) == pytest.approx((x, y), abs=0.75)


def test_scene_depends_only_on_seed_and_name(tmp_path):
    def render_first_image(directory, count, name="train", seed=0):
        write_scenes(tmp_path / directory, count, name=name, seed=seed)
        return (tmp_path / directory / name / "000001.jpg").read_bytes()

    image = render_first_image("a", 1)
    assert image == render_first_image("b", 3)
    assert image not in (render_first_image("c", 1, seed=1), render_first_image("d", 1, name="val"))


def test_box_list_matches_annotations(tmp_path):
    scenes = write_scenes(tmp_path, 12)
    listed, annotated = tpd.CenterNetDataset(write_lists(scenes)[1]), tpd.CenterNetDataset(scenes)
    for i in range(12):
        np.testing.assert_allclose(listed.inspect(i).boxes, annotated.inspect(i).boxes, atol=0.01)


@pytest.mark.parametrize("invalid", [{"count": 0}, {"people": (3, 1)}, {"size": (31, 100)}])
def test_invalid_scene_arguments_are_rejected(tmp_path, invalid):
    with pytest.raises(tpd.ConfigError, match="must be >= 1"):
        write_scenes(tmp_path, **{"count": 1} | invalid)


@pytest.fixture(scope="module")
def animals(tmp_path_factory):
    return write_animals(tmp_path_factory.mktemp("animals"), 40)


def read_mice(annotations):
    """(mice, 6, 2): snout, left and right ear, left and right paw, tail base."""
    records = json.loads(annotations.read_text())["annotations"]
    return np.reshape([record["keypoints"] for record in records], (-1, 6, 3))[..., :2]


def has_correct_handedness(mice):
    """Seen from above, with y down the image."""
    forward, leftward = mice[:, 0, :2] - mice[:, 5, :2], mice[:, 1, :2] - mice[:, 2, :2]
    return (forward[:, 1] * leftward[:, 0] > forward[:, 0] * leftward[:, 1]).all()


def test_mice_cover_all_headings_and_match_annotations(animals):
    mice = read_mice(animals)
    headings = np.arctan2(*(mice[:, 0] - mice[:, 5]).T)
    assert np.histogram(headings, 8, (-np.pi, np.pi))[0].all()
    assert has_correct_handedness(mice)
    for record, joints in zip(json.loads(animals.read_text())["annotations"], mice, strict=True):
        image = cv2.imread(str(animals.parent / f"train/{record['image_id']:06d}.jpg"))
        x, y = joints[1:5].round().astype(int).T
        _, green, red = image[y, x].T.astype(int)
        assert (red - green > 25).all()  # ears and paws are pink


def get_main_mice(dataset):
    """(samples, 6, 3): the mouse that each sample is about, in the input's pixels."""
    return np.array([dataset.inspect(i).joints[0] for i in range(len(dataset))])


def compute_visible_fraction(dataset):
    points = get_main_mice(dataset)[..., :2]
    return ((points >= 0) & (points < dataset[0].data.shape[:0:-1])).all(2).mean()


def compute_scales(dataset):
    matrices = [dataset.inspect(i).matrix[:, :2] for i in range(len(dataset))]
    return np.sqrt(np.abs(np.linalg.det(matrices)))


@pytest.mark.parametrize("use_lmdb", [False, True], ids=["annotations", "lmdb"])
def test_default_crop_contains_mouse_at_test_scale(animals, use_lmdb):
    dataset_class, source = tpd.CPMDataset, animals
    if use_lmdb:
        dataset_class, source = tpd.CPMLmdbDataset, "lmdb"
        tpd.build_lmdb(animals, source, show=False)
    training = dataset_class(source)
    assert len(training) == len(read_mice(animals))
    assert compute_visible_fraction(training) == 1
    assert has_correct_handedness(get_main_mice(training))  # also when flipped
    ratios = compute_scales(training) / np.median(
        compute_scales(dataset_class(source, phase="test"))
    )
    assert 0.79 < ratios.min() < 1 < ratios.max() < 1.21


def test_scaling_by_height_crops_horizontal_mice(animals):
    """So these scenes can show a wrong default, which upright figures cannot."""
    training = tpd.CPMDataset(animals, scale_by="height", scale_min=1, scale_max=1)
    assert compute_visible_fraction(training) < 0.95
    assert compute_scales(training).max() > 2 * compute_scales(training).min()
    assert (
        compute_scales(training).min()
        > 1.5 * compute_scales(tpd.CPMDataset(animals, phase="test")).max()
    )


def test_top_down_crop_contains_mouse_at_test_scale(animals):
    training, testing = (tpd.TopDownDataset(animals, phase=phase) for phase in ("train", "test"))
    assert compute_visible_fraction(testing) == 1
    assert compute_visible_fraction(training) > 0.8  # the recipe crops some joints away on purpose
    ratios = [compute_scales(training) / compute_scales(testing) for _ in range(5)]
    assert np.median(ratios) == pytest.approx(1, abs=0.15)
    assert has_correct_handedness(get_main_mice(training))


def test_demo_without_animal_experiments_is_replaced():
    output = demo.write_demo()
    for name in ("animals_openpose.yaml", "animals_topdown.yaml"):
        (output / name).unlink()
    assert (demo.write_demo() / "animals_topdown.yaml").exists()
