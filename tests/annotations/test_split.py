import re
import shutil
from collections import Counter

import pytest

import torchpose_data as tpd
from tests.annotations.openpose_records import make_records, write_openpose
from tests.support.annotation_files import write_image, write_json
from tests.support.dlc_projects import make_numbered_annotations, open_phase, write_project
from torchpose_data.annotations.model import Annotations
from torchpose_data.annotations.split import compute_split_position


def get_rows(annotations):
    return {int(y) for y in annotations.joints[:, 0, 1]}


def test_split_is_stable_when_images_are_added():
    few, many = make_numbered_annotations(["a"], 116), make_numbered_annotations(["a"], 300)
    train, val = (open_phase(few, phase, val_fraction=0.2) for phase in ("train", "val"))
    assert sorted([*get_rows(train), *get_rows(val)]) == list(range(1, 117))
    assert 20 <= len(val) <= 26
    assert get_rows(val) == {
        y for y in get_rows(open_phase(many, "test", val_fraction=0.2)) if y < 117
    }
    assert [frame.read()[0, 0, 0] + 1 for frame in val.images] == sorted(get_rows(val))
    assert [val.instance_id(n) + 1 for n in range(len(val))] == sorted(get_rows(val))


@pytest.mark.parametrize("step", [1, 7, 23, 100, 144])
def test_held_out_fraction_is_independent_of_numbering(step):
    held = sum(compute_split_position(f"img{n * step:06d}") < 0.2 for n in range(2000))
    assert abs(held - 400) < (15 if step == 1 else 55)


def test_split_is_independent_of_directory(tmp_path):
    for n in range(10):
        write_image(tmp_path / f"a/{n}.png", value=n)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for directory in "ab":
        paths = sorted((tmp_path / directory).iterdir())
        source = Annotations.from_arrays(paths, [[[1, n]] for n in range(10)], ["a"])
        assert get_rows(open_phase(source, "val", val_fraction=0.3)) == {1, 3, 5, 7}


@pytest.mark.parametrize("phase", ["train", "val"])
def test_empty_split_raises(phase):
    with pytest.raises(tpd.DataError, match="holds out none of the 2 images"):
        open_phase(make_numbered_annotations(["a"], 2), phase, val_fraction=1e-6)


def test_validation_records_share_no_image_with_training(tmp_path):
    source = write_openpose(tmp_path, [(0, 0), (1, 0), (1, 1), (2, 1), (3, 0)])

    def numbers(*phase, **settings):
        records = make_records(open_phase(source, *phase, **settings))
        assert all(
            (m.centres[0, 0], m.joints[0, 0, 0] - 1, m.total) == (m.number, m.number, 5)
            for m in records
        )
        return [m.number for m in records]

    assert (numbers("train"), numbers("val"), numbers("test")) == ([0, 4], [2, 3], [2, 3])
    assert numbers(validation="include") == [0, 1, 2, 3, 4]
    assert (numbers(validation="exclude"), numbers(validation="only")) == ([0, 1, 4], [2, 3])
    with pytest.warns(UserWarning, match="val uses 0 of the 3 images"):
        assert len(open_phase([source, make_numbered_annotations(["tail"], 3)], "val")) == 2
    assert len(open_phase(write_openpose(tmp_path, [(0, 0), (1, 0)]), "val")) == 2
    with pytest.raises(tpd.DataError, match="none is left for training"):
        open_phase(write_openpose(tmp_path, [(0, 1)]))


def test_yolo_without_val_requires_val_fraction(tmp_path):
    for n in range(12):
        write_image(tmp_path / f"images/{n}.png", value=20 * n)
        (tmp_path / f"images/{n}.txt").write_text("0 .5 .5 .5 .5 .4 .4")
    shutil.copytree(tmp_path / "images", tmp_path / "labels")
    (tmp_path / "data.yaml").write_text("{train: images, nc: 1, kpt_shape: [1, 2]}")
    with pytest.raises(ValueError, match="val_fraction"):
        open_phase(tmp_path, "val")
    sides = [open_phase(tmp_path, phase, val_fraction=0.5).images for phase in ("train", "val")]
    assert sorted([*sides[0], *sides[1]]) == sorted(open_phase(tmp_path).images)


def write_videos(root, frame_counts):
    """A DeepLabCut project of distinct images."""
    for video, count in enumerate(frame_counts, 1):
        rows = ["scorer,me,me,me,me", "bodyparts,snout,snout,tail,tail", "coords,x,y,x,y"]
        for frame in range(count):
            name = f"labeled-data/day{video}/img{frame}.png"
            write_image(root / name, value=50 * video + frame)
            rows.append(f"{name},10,10,{20 + frame},30")
        (root / f"labeled-data/day{video}/CollectedData_me.csv").write_text("\n".join(rows))
    return root


def get_split_groups(source, pattern, **settings):
    """For train and val, the set of the `pattern` groups in their image paths."""
    splits = (open_phase(source, phase, **settings) for phase in ("train", "val"))
    return [{re.search(pattern, str(image)).groups() for image in x.images} for x in splits]


@pytest.mark.parametrize("entry", ["", "config.yaml", "labeled-data/day1/CollectedData_me.csv"])
def test_project_val_phase_requires_val_fraction(tmp_path, entry):
    source = write_project(tmp_path) / entry
    with pytest.raises(tpd.ConfigError, match="val_fraction=0 to use all images"):
        open_phase(source, "val")
    assert len(open_phase(source, "val", val_fraction=0)) == len(open_phase(source, "test")) == 2


@pytest.mark.parametrize(
    ("val_group", "pattern", "count"),
    [("auto", r"day(\d)/img(\d?)\d\.", 6), ("video", r"day(\d)", 3)],
)
@pytest.mark.parametrize("fraction", [0.01, 0.4, 0.99])
def test_video_groups_stay_in_one_split(tmp_path, val_group, pattern, count, fraction):
    source = write_videos(tmp_path, [25, 12, 5])
    train, val = get_split_groups(source, pattern, val_fraction=fraction, val_group=val_group)
    assert min(len(train), len(val)) >= 1
    assert len(train) + len(val) == count


@pytest.mark.parametrize("is_roboflow", [True, False])
def test_copies_stay_in_one_split(tmp_path, is_roboflow):
    paths = [
        write_image(
            tmp_path / f"photo{photo}_jpg.rf.{copy}{photo:031x}.png", value=photo + 50 * copy
        )
        if is_roboflow
        else write_image(tmp_path / f"{'abc'[copy]}_photo{photo}_.png", value=photo)
        for photo in range(30)
        for copy in range(3)
    ]
    source = Annotations.from_arrays(paths, [[[1, 1]]] * len(paths), ["a"])
    train, val = get_split_groups(source, r"photo(\d+)_", val_fraction=0.3)
    assert len(train) + len(val) == 30
    train, val = get_split_groups(source, r"photo(\d+)_", val_fraction=0.3, val_group="image")
    assert train & val


def test_inapplicable_val_group_raises():
    with pytest.raises(tpd.ConfigError, match="requires val_fraction"):
        open_phase(make_numbered_annotations(["a"], 30), val_group="image")
    with pytest.raises(tpd.ConfigError, match="requires frames of videos"):
        open_phase(make_numbered_annotations(["a"], 30), val_fraction=0.5, val_group="video")


def test_loader_state_of_release_0_2_0_resumes_with_image_groups(tmp_path):
    state = {"version": 1, "epoch": 0, "position": 4, "seed": 0, "shuffle": True, "samples": 26}
    state |= {"dataset": "2e3db8d19981d30b", "labels": "de69a50186ecc83d"}

    def resume_loader(**settings):
        dataset = tpd.TopDownDataset(tmp_path, val_fraction=0.2, flip_prob=0, **settings)
        loader = tpd.make_loader(dataset, batch_size=4, num_workers=0, shuffle=True, seed=0)
        loader.load_state_dict(state)
        return loader

    write_videos(tmp_path, [30])
    with pytest.raises(tpd.ConfigError, match='val_group="image"'):
        resume_loader()
    assert sum(1 for _ in resume_loader(val_group="image")) == 6


def test_results_of_release_0_2_0_score_with_image_groups(tmp_path):
    record = {"category_id": 1, "score": 1, "image_set": "4 images, f14ded63"}
    results = [
        record | {"image_id": n, "keypoints": [10, 10, 1, 20 + n, 30, 1]} for n in (7, 10, 17, 20)
    ]
    settings = {"source": write_videos(tmp_path, [30]), "val_fraction": 0.2, "phase": "val"}
    with pytest.raises(tpd.DataError, match='val_group="image"'):
        tpd.evaluate(tpd.TopDownDataset(**settings), results)
    assert tpd.evaluate(tpd.TopDownDataset(**settings, val_group="image"), results).ap == 1


@pytest.mark.parametrize("is_project", [True, False])
def test_experiment_val_with_training_images_raises(tmp_path, is_project):
    source = write_videos(tmp_path, [20, 3])
    source = source if is_project else source / "labeled-data/day1"
    dataset = {"type": "TopDownDataset", "source": source, "flip_prob": 0}
    experiment = tpd.experiment_from({"dataset": dataset, "train": {}, "val": {}})
    with pytest.raises(tpd.ConfigError, match="val_fraction"):
        experiment.dataset("val")
    assert len(experiment.dataset("val", val_fraction=0)) == len(experiment.dataset("train"))
    assert len(experiment.with_overrides(["val_fraction=0.3"]).dataset("val")) in (3, 10, 13)
    assert "in both splits" in str(tpd.check(experiment, show=False))


def test_experiment_with_one_list_for_both_splits_opens_with_val_fraction_0(tmp_path):
    write_image(tmp_path / "a.png")
    (tmp_path / "boxes.txt").write_text("a.png 1 1 9 9")
    dataset = {"type": "CenterNetDataset", "source": tmp_path / "boxes.txt"}
    experiment = tpd.experiment_from({"dataset": dataset, "train": {}, "val": {}})
    with pytest.raises(tpd.ConfigError, match="set val_fraction=0"):
        experiment.dataset("val")
    allowed = experiment.with_overrides(["val_fraction=0"])
    assert len(allowed.dataset("train")) == len(allowed.dataset("val")) == 1
    with pytest.raises(tpd.ConfigError, match="does not apply"):
        experiment.dataset("train", val_fraction=0.2)


def test_experiment_val_with_links_to_training_images_raises(tmp_path):
    splits = {}
    for split in ("train", "val"):
        (tmp_path / f"{split}.png").symlink_to(write_image(tmp_path / "a.png"))
        (tmp_path / f"{split}.txt").write_text(f"{split}.png 1 1 9 9")
        splits[split] = {"type": "CenterNetDataset", "source": f"{split}.txt"}
    with pytest.raises(tpd.ConfigError, match="1 of its 1 images are also in `train`"):
        tpd.experiment_from(splits, tmp_path).dataset("val")


@pytest.mark.parametrize("key", ["vid_id", "video_id"])
@pytest.mark.parametrize(("val_group", "group_size"), [("auto", 10), ("video", 30)])
def test_coco_video_frames_are_held_out_in_groups(tmp_path, key, val_group, group_size):
    images = [
        {"id": i, "file_name": f"v{i // 30}/{i % 30}.jpg", "height": 9, "width": 9, key: i // 30}
        for i in range(90)
    ]
    records = [{"image_id": i, "keypoints": [2, 3, 2]} for i in range(90)]
    source = write_json(tmp_path, {"images": images, "annotations": records})
    held_out = open_phase(source, "val", val_fraction=0.3, val_group=val_group)
    groups = Counter(held_out.image_id(i) // group_size for i in range(len(held_out)))
    assert set(groups.values()) == {group_size}


def test_experiment_allows_equal_splits_in_data_yaml(tmp_path):
    write_image(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("0 .5 .5 .5 .5")
    (tmp_path / "data.yaml").write_text("{train: ., val: ., nc: 1}")
    experiment = tpd.experiment_from({"dataset": {"type": "CenterNetDataset", "source": tmp_path}})
    assert len(experiment.dataset("val")) == 1
