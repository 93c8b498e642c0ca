import random
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

from tests.support.annotation_files import (
    NAMES,
    generate_corrupted_copies,
    is_usable,
    summarize,
    write_image,
)
from tests.support.dlc_projects import open_phase
from torchpose_data.annotations.load import load_annotations
from torchpose_data.core.errors import ConfigError, DataError
from torchpose_data.skeleton.model import Skeleton
from torchpose_data.skeleton.presets import COCO

CONFIG = {"train": "images/train", "val": "images/val", "names": ["cat", "dog"]}
CONFIG |= {"kpt_shape": [3, 3], "flip_idx": [0, 2, 1]}
LABELS = "1 0.5 0.5 0.5 0.25 0.5 0.25 2 0.1 0.5 1 0.3 0.3 0\n1 0.25 0.25 0.1 0.1" + " 0" * 9 + "\n"


@pytest.fixture
def make_dataset(tmp_path):
    """Train has a.jpg with labels, b.png with an empty file and c.JPG with none."""
    for name in ("train/a.jpg", "train/b.png", "train/sub/c.JPG", "val/v.jpg"):
        write_image(tmp_path / "images" / name)

    def write_files(labels=LABELS, **changes):
        for name, text in {"train/a.txt": labels, "train/b.txt": "", "val/v.txt": labels}.items():
            path = tmp_path / "labels" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
        (tmp_path / "data.yaml").write_text(yaml.dump(CONFIG | changes))
        return tmp_path / "data.yaml"

    return write_files


def test_fractions_convert_to_pixels_and_missing_labels_are_empty(make_dataset):
    annotations = load_annotations(make_dataset())
    assert annotations.starts.tolist() == [0, 2, 2, 2]
    assert annotations.boxes.tolist() == [[15, 15, 30, 10], [12, 8, 6, 4]]
    assert annotations.joints[0].tolist() == [[30, 10, 2], [6, 20, 1], [0, 0, 0]]
    assert (annotations.classes.tolist(), annotations.class_names) == ([1, 1], ("cat", "dog"))
    assert (annotations.image_id(2), annotations.layout.names) == (2, None)
    assert annotations.skeleton().indices.mirror.tolist() == [0, 2, 1]
    expected = np.full((40, 60), 255)
    expected[8:12, 12:18] = 0
    np.testing.assert_array_equal(annotations.miss_mask(0), expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"labels": "\ufeff" + LABELS.replace("\n", "\r\n")},
        {"labels": "\n " + LABELS.replace(" ", "\t").replace("\n", " \n\n").rstrip()},
        {"labels": LABELS.replace(" 2 ", " 2.000000 ").replace("\n1", "\n1.0")},
        {"names": {1: "dog", 0: "cat"}, "nc": 2, "download": "https://example.org/set.zip"},
        {"path": "images", "train": "train"},
        {"path": "../datasets/somewhere-else"},
        {"train": "../images/train"},
        {"train": "images\\train\\"},
        {"train": ["images/train/a.jpg", "images/train/b.png", "images/train/sub"]},
        {"labels": LABELS * 2},
        {"labels": LABELS.replace("0.3 0.3 0", "-1 -1 -1")},
        {"labels": LABELS.replace("0.3 0.3 0", "nan nan nan")},
        {"labels": LABELS.replace("0.25 2", "0.25 0.87")},
        {"train": "train.txt"},
    ],
    ids=str,
)
def test_file_variants_equal_clean_file(make_dataset, tmp_path, changes):
    listed = ["./images/train/a.jpg", "images\\train\\b.png", f"{tmp_path}/images/train/sub/c.JPG"]
    (tmp_path / "train.txt").write_text("\r\n".join(listed), "utf-8-sig")
    (tmp_path / "images/train/._a.jpg").write_bytes(b"left by macOS")
    clean = summarize(load_annotations(make_dataset()))
    assert summarize(load_annotations(make_dataset(**changes))) == clean


def test_split_and_root_are_configurable(make_dataset, tmp_path):
    (tmp_path / "configs").mkdir()
    source = make_dataset().rename(tmp_path / "configs/pets.yml")
    annotations = load_annotations(source, images=tmp_path, split="val")
    assert annotations.image_path(0) == str(tmp_path / "images/val/v.jpg")
    with pytest.raises(ConfigError, match="no split 'test'; choose from train, val"):
        load_annotations(source, split="test")


def test_points_without_v_are_unlabelled_at_zero_or_below(make_dataset):
    source = make_dataset("0 .5 .5 .5 .5  .5 0  0 0  -1 -1", kpt_shape=[3, 2])
    assert load_annotations(source).joints.tolist() == [[[30, 0, 2], [0, 0, 0], [0, 0, 0]]]


def test_box_only_labels_have_no_joints_or_masks(make_dataset):
    source = make_dataset("0 .5 .5 .5 .5", kpt_shape=None, flip_idx=None)
    annotations = load_annotations(source)
    assert (annotations.joints.shape, annotations.miss_mask(0)) == ((1, 0, 3), None)
    with pytest.raises(DataError, match="needs `kpt_shape`"):
        open_phase(source)


@pytest.mark.parametrize(("exif", "size"), [(True, [60, 40]), (False, [40, 60])])
def test_fractions_use_exif_oriented_size(make_dataset, tmp_path, exif, size):
    orientation = Image.Exif()
    orientation[0x0112] = 6
    write_image(tmp_path / "images/train/a.jpg", exif=orientation)
    annotations = load_annotations(make_dataset(), exif=exif)
    assert annotations.joints[0, 0].tolist() == [size[1] / 2, size[0] / 4, 2]


def test_coco_skeleton_requires_coco_flip_idx(make_dataset):
    flip = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]
    row = "0 .5 .5 .5 .5" + " .5 .5 2" * 17
    assert load_annotations(make_dataset(row, kpt_shape=[17, 3], flip_idx=flip)).skeleton() == COCO
    other = load_annotations(make_dataset(row, kpt_shape=[17, 3], flip_idx=[1, 0, *range(2, 17)]))
    assert other.skeleton().num_parts == 17
    assert other.skeleton(COCO) == COCO


@pytest.mark.parametrize("kpt_names", [NAMES, {0: NAMES, 1: NAMES}])
@pytest.mark.parametrize("flip_idx", [None, [0, 1, 2], [0, 2, 1]])
def test_named_joints_override_identity_flip_idx(make_dataset, kpt_names, flip_idx):
    skeleton = load_annotations(make_dataset(kpt_names=kpt_names, flip_idx=flip_idx)).skeleton()
    assert (skeleton.joints, skeleton.indices.mirror.tolist()) == (tuple(NAMES), [0, 2, 1])


def test_skeleton_for_unnamed_joints_must_match_count(make_dataset):
    annotations = load_annotations(make_dataset())
    assert annotations.skeleton(Skeleton(NAMES)) == Skeleton(NAMES)
    with pytest.raises(ConfigError, match=r"has 2 stored joints.*has 3"):
        annotations.skeleton(Skeleton(NAMES[:2]))


@pytest.mark.parametrize(
    ("message", "row"),
    [
        ("has 5 columns, not 14", "0 .5 .5 .5 .5"),
        ("has 7 columns, not 14", "0 .1 .1 .5 .1 .5 .5"),
        ("box.*in pixels", "0 30 20 10 10" + " 0" * 9),
        ("keypoint.*in pixels", "0 .5 .5 .5 .5" + " 30 20 2" * 3),
        ("class 2 is not one", "2 .5 .5 .5 .5" + " 0" * 9),
        ("a point for decimals", "0 0,5 0,5 0,5 0,5" + " 0" * 9),
        ("v = 3", "0 .5 .5 .5 .5" + " .5 .5 3" * 3),
    ],
)
def test_invalid_row_error_names_file_and_line(make_dataset, message, row):
    with pytest.raises(DataError, match=rf"a\.txt, line 4: .*{message}"):
        load_annotations(make_dataset(f"{LABELS}\n{row}"))


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("`flip_idx`", {"flip_idx": [1, 2, 0]}),
        ("kpt_shape", {"kpt_shape": [3, 4]}),
        ("`nc` is 3", {"nc": 3}),
        ("'pictures' is not at", {"train": "pictures"}),
        ("none of the images has a label file", {"train": "images/train/sub"}),
    ],
)
def test_invalid_data_yaml_raises(make_dataset, message, changes):
    with pytest.raises(DataError, match=rf"data\.yaml.*{message}"):
        load_annotations(make_dataset(**changes))


def test_labels_without_an_image_are_reported(make_dataset, tmp_path):
    source = make_dataset()
    for name in ("classes.txt", "gone.txt"):
        (tmp_path / "labels/train" / name).write_text("")
    with pytest.warns(UserWarning, match=r"1 label files have no image.*gone\.txt"):
        load_annotations(source)


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*have no image")
def test_corrupt_files_load_or_raise_user_error(make_dataset):
    source, outcomes = make_dataset(), set()
    for content in generate_corrupted_copies(CONFIG | {"kpt_names": {0: NAMES}, "path": "."}, 250):
        source.write_text(yaml.dump(content))
        outcomes.add(is_usable(source))
    rng = random.Random(0)
    for _ in range(150):
        words = LABELS.split(" ")
        words[rng.randrange(len(words))] = rng.choice(["", "nan", "-inf", "1e400", "0", "-1", "\0"])
        outcomes.add(is_usable(make_dataset(" ".join(words))))
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("custom", "kpt_names", "mirror"),
    [
        (Skeleton(["a", "b", "c"], [("a", "b")]), None, [0, 2, 1]),
        (Skeleton(["c", "b", "a"], [("a", "b")]), ["a", "b", "c"], [1, 0, 2]),
        (Skeleton(["a", "b", "c"], mirror=[]), None, [0, 1, 2]),
        (Skeleton(["left_a", "right_a", "c"]), None, [1, 0, 2]),
    ],
)
def test_flip_idx_completes_custom_skeleton_pairs(make_dataset, custom, kpt_names, mirror):
    skeleton = load_annotations(make_dataset(kpt_names=kpt_names)).skeleton(custom)
    assert (skeleton.indices.mirror.tolist(), skeleton.limbs) == (mirror, custom.limbs)


def test_flip_idx_does_not_suppress_unpaired_error(make_dataset):
    skeleton = load_annotations(make_dataset()).skeleton(Skeleton(["left_a", "b", "c"]))
    assert skeleton.unpaired == ("left_a",)


def test_cvat_data_prefix_is_removed(make_dataset, tmp_path):
    listed = [f"data/images/train/{name}\n" for name in ("a.jpg", "b.png", "sub/c.JPG")]
    (tmp_path / "train.txt").write_text("".join(listed))
    clean = summarize(load_annotations(make_dataset()))
    assert summarize(load_annotations(make_dataset(train="train.txt", path="."))) == clean


def get_image_names(source, **options):
    annotations = load_annotations(source, **options)
    return [annotations.image_table.names[i] for i in range(len(annotations))]


TRAIN = ["images/train/a.jpg", "images/train/b.png", "images/train/sub/c.JPG"]


@pytest.mark.parametrize("split", ["val", "test"])
def test_missing_val_split_error_suggests_val_fraction(make_dataset, split):
    with pytest.raises(ConfigError, match=rf"no split '{split}'; add `val:`.*val_fraction"):
        load_annotations(make_dataset(val=None), split=split)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("directory", ["images", "labels"])
def test_symlink_loop_is_read_once(make_dataset, tmp_path, directory):
    source = make_dataset()
    for name, target in {"again": ".", "0": "sub", "up": "..", "root": tmp_path, "x": "x"}.items():
        (tmp_path / directory / "train" / name).symlink_to(target)
    assert get_image_names(source) == TRAIN


def test_directory_symlink_is_followed(make_dataset, tmp_path):
    (tmp_path / "images/train/more").symlink_to(write_image(tmp_path / "disk/d.webp").parent)
    assert get_image_names(make_dataset()) == [*TRAIN[:2], "images/train/more/d.webp", TRAIN[2]]


def test_duplicate_image_entry_is_repeated(make_dataset):
    source = make_dataset(train=["images/train", "images/train/a.jpg"])
    assert get_image_names(source) == [*TRAIN, TRAIN[0]]
    assert load_annotations(source).starts.tolist() == [0, 2, 2, 2, 4]


def test_undecodable_image_type_raises(make_dataset, tmp_path):
    (tmp_path / "images/train/phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(DataError, match=r"phone\.heic"):
        load_annotations(make_dataset())


@pytest.mark.parametrize("above", ["", "datasets"])
def test_paths_resolve_from_working_directory(make_dataset, tmp_path, monkeypatch, above):
    make_dataset(path="pets", train="train.txt")
    root = tmp_path / above / "pets"
    root.mkdir(parents=True)
    for name in ("images", "labels"):
        (tmp_path / name).rename(root / name)
    (root / "train.txt").write_text(f"./{TRAIN[0]}\n{root.relative_to(tmp_path)}/{TRAIN[1]}")
    (tmp_path / "configs").mkdir()
    source = (tmp_path / "data.yaml").rename(tmp_path / "configs/pets.yaml")
    monkeypatch.chdir(tmp_path)
    assert get_image_names(source) == TRAIN[:2]


def test_missing_split_is_not_taken_from_another_root(make_dataset, tmp_path):
    write_image(tmp_path / "other/images/train/a.jpg")
    with pytest.raises(DataError, match=r"'images/val' is not at .*other"):
        load_annotations(make_dataset(path="other"), split="val")


def test_missing_listed_image_is_not_taken_by_its_base_name(make_dataset, tmp_path):
    write_image(tmp_path / "v.jpg")
    (tmp_path / "v.txt").write_text(LABELS)
    (tmp_path / "val.txt").write_text("gone/v.jpg")
    with pytest.raises(DataError, match=r"gone/v\.jpg"):
        load_annotations(make_dataset(val="val.txt"), split="val")


def test_polygon_converts_to_box_and_keypoints_do_not(make_dataset):
    box_only = {"kpt_shape": None, "flip_idx": None}
    source = make_dataset("0 .1 .25 .6 .5 .2 .75\n1 .5 .5 .5 .5", **box_only)
    annotations = load_annotations(source)
    np.testing.assert_allclose(annotations.boxes, [[6, 10, 30, 20], [15, 10, 30, 20]])
    assert "1 rows are read as polygons" in annotations.notes[0]
    with pytest.raises(DataError, match="has 11 columns, not 5"):
        load_annotations(make_dataset("0 .5 .5 .5 .5" + " .5 .5 2" * 2, **box_only))


def test_sleap_io_names_and_limbs_are_read(make_dataset):
    names, limbs = ["head", "wingL", "wingR"], [[0, 1], [0, 2]]
    source = make_dataset(node_names=names, skeleton=limbs, flip_idx=[0, 1, 2])
    assert load_annotations(source).skeleton() == Skeleton(names, [names[:2], names[::2]])
    with pytest.raises(ConfigError, match="Pass skeleton="):
        load_annotations(make_dataset(node_names=names, skeleton=[[1, 3]])).skeleton()
    assert "`skeleton`" in load_annotations(make_dataset(skeleton=limbs)).unread[0]


@pytest.mark.parametrize(
    ("names", "flip_idx", "message"),
    [
        ("left_eye right_eye left_ear right_ear", [2, 3, 0, 1], "partner is 'right_eye'"),
        ("left_eye right_eye left_ear right_ear", [1, 0, 2, 3], "partner is 'right_ear'"),
        ("left_eye left_ear nose tail", [1, 0, 2, 3], "share a side"),
    ],
)
def test_flip_idx_contradicting_names_raises(make_dataset, names, flip_idx, message):
    source = make_dataset("", kpt_shape=[4, 2], kpt_names=names.split(), flip_idx=flip_idx)
    with pytest.raises(DataError, match=rf"data\.yaml: `flip_idx` mirrors.*{message}"):
        load_annotations(source)


def test_flip_of_names_without_sides_is_reported(make_dataset):
    assert not load_annotations(make_dataset(kpt_names=NAMES)).notes
    [note] = load_annotations(make_dataset(kpt_names=["wrist", "knuckle", "tip"])).notes
    assert "swaps knuckle with tip" in note


def test_sides_are_unknown_only_without_names_and_flip_idx(make_dataset):
    forms = [{"flip_idx": None}, {}, {"flip_idx": None, "kpt_names": NAMES}]
    forms.append({"flip_idx": [0, 1, 2]})
    annotations = [
        load_annotations(make_dataset(**variant)).layout.sides_unknown for variant in forms
    ]
    assert annotations == [True, False, False, True]


def test_roboflow_export_ignores_sibling_dataset(make_dataset, tmp_path):
    outer = make_dataset()
    inner = tmp_path / "export"
    shutil.copytree(tmp_path / "images/train/sub", inner / "images/train")
    (inner / "labels/train").mkdir(parents=True)
    (inner / "labels/train/c.txt").write_text(LABELS)
    changes = {"train": "../images/train", "roboflow": {"version": 1}}
    (inner / "data.yaml").write_text(yaml.safe_dump(yaml.safe_load(outer.read_text()) | changes))
    assert len(load_annotations(inner / "data.yaml")) == 1


def test_comments_are_skipped_and_hidden_joint_may_be_far_outside(make_dataset):
    annotations = load_annotations(make_dataset("# a cat\n0 .5 .5 .5 .5" + " 3.5 -2 1" * 3))
    assert annotations.joints.tolist() == [[[210, -80, 1]] * 3]


@pytest.mark.parametrize("kpt_names", [None, NAMES])
def test_kpt_oks_sigmas_are_skeleton_sigmas(make_dataset, kpt_names):
    annotations = load_annotations(
        make_dataset(kpt_names=kpt_names, kpt_oks_sigmas=[0.1, 0.2, 0.3])
    )
    assert annotations.protocol == "ultralytics"
    for skeleton in (annotations.plain_skeleton(), annotations.skeleton(Skeleton(NAMES))):
        assert list(skeleton.sigmas.values()) == [0.1, 0.2, 0.3]
    with pytest.raises(DataError, match="`kpt_oks_sigmas` needs 3 values"):
        load_annotations(make_dataset(kpt_oks_sigmas=[0.1]))
