import json
import pickle
import tracemalloc

import numpy as np
import pytest

from tests.support.annotation_files import (
    NAMES,
    generate_corrupted_copies,
    is_usable,
    make_coco_content,
    make_coco_object,
    summarize,
    write_image,
    write_json,
)
from tests.support.dlc_projects import open_phase
from torchpose_data.annotations.instances import get_labelled_mask
from torchpose_data.annotations.load import load_annotations
from torchpose_data.core.errors import ConfigError, DataError
from torchpose_data.core.limits import MAX_OBJECTS_PER_IMAGE
from torchpose_data.skeleton.model import Skeleton
from torchpose_data.skeleton.presets import COCO, MPII, PRESETS
from torchpose_data.storage.text.json_file import JsonFile


@pytest.fixture
def load(tmp_path):
    return lambda content, **options: load_annotations(write_json(tmp_path, content), **options)


def edit_content(section, index=None, **fields):
    """The sample with fields set, or removed by `...`, in one or all entries of a section."""
    content = make_coco_content()
    for entry in content[section] if index is None else [content[section][index]]:
        entry.update(fields)
        for key in [key for key, value in fields.items() if value is ...]:
            del entry[key]
    return content


def test_instances_are_grouped_by_image_with_coco_flags(load, tmp_path):
    annotations = pickle.loads(pickle.dumps(load(make_coco_content())))
    assert annotations.starts.tolist() == [0, 2, 2, 3]
    assert annotations.sizes.tolist() == [[40, 60]] * 3
    assert annotations.boxes.tolist() == [[2, 4, 20, 30], [40, 10, 10, 20], [30, 10, 10, 20]]
    assert annotations.joints[0].tolist() == [[10, 6, 2], [4, 30, 1], [0, 0, 0]]
    assert (annotations.image_path(2), annotations.image_id(2)) == (str(tmp_path / "9.jpg"), 9)
    assert annotations.skeleton() == Skeleton(NAMES, [NAMES[:2], NAMES[::2]])


OPTIONAL = ["segmentation", "area", "num_keypoints", "iscrowd", "bbox", "id", "category_id"]
VARIANTS = {
    **{f"no {key}": edit_content("annotations", **{key: ...}) for key in OPTIONAL},
    **{f"null {key}": edit_content("annotations", **{key: None}) for key in OPTIONAL},
    "wrong num_keypoints": edit_content("annotations", num_keypoints=0),
    "boolean iscrowd": edit_content("annotations", iscrowd=False),
    "decimal iscrowd": edit_content("annotations", iscrowd=0.0),
    "iscrowd in quotes": edit_content("annotations", iscrowd="0"),
    "area of 0": edit_content("annotations", area=0),
    "empty segmentation": edit_content("annotations", segmentation=[]),
    "text ids": edit_content("annotations", 0, image_id="7", category_id="1", id="a"),
    "decimal ids": edit_content("annotations", 0, image_id=7.0, category_id=1.0),
    "numbers in quotes": edit_content("images", height="40", width=60.0),
    "v = 0 with a position": edit_content(
        "annotations", 0, keypoints=[10, 6, 2, 4, 30, 1, -5, 9, 0]
    ),
    "v = 0 with NaN": edit_content("annotations", 2, keypoints=[np.nan, np.nan, 0] * 3),
    "unlabelled without keypoints": edit_content("annotations", 2, keypoints=...),
    "nested keypoints": edit_content(
        "annotations", 0, keypoints=[[10, 6, 2], [4, 30, 1], [0, 0, 0]]
    ),
    "v = -1": edit_content("annotations", 0, keypoints=[10, 6, 2, 4, 30, 1, -1, -1, -1]),
    "v as a confidence": edit_content("annotations", 0, keypoints=[10, 6, 0.3, 4, 30, 1, 0, 0, 0]),
    "all null": edit_content("annotations", 2, keypoints=[None] * 9),
    "no ignore regions": edit_content(
        "images", ignore_regions_x=[], ignore_regions_y=[], is_labeled=True
    ),
    "limbs from 0": edit_content("categories", skeleton=[[0, 1], [0, 2]]),
    "limbs by name": edit_content("categories", skeleton=[NAMES[:2], NAMES[::2]]),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_exporter_variants_equal_clean_file(load, variant):
    assert summarize(load(VARIANTS[variant])) == summarize(load(make_coco_content()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_equal_clean_file(load, tmp_path, encoding):
    path = tmp_path / "SET.JSON"
    path.write_text(json.dumps(make_coco_content(), indent=2), encoding, newline="\r\n")
    assert summarize(load_annotations(path)) == summarize(load(make_coco_content()))


INVALID = {
    r"annotations\[1\] \(id 2\).*has 6 numbers": edit_content("annotations", 1, keypoints=[1] * 6),
    r"annotations\[1\].*v = 3": edit_content("annotations", 1, keypoints=[1, 1, 3] * 3),
    r"annotations\[1\].*holds nan": edit_content("annotations", 1, keypoints=[np.nan, 1, 2] * 3),
    r"annotations\[1\].keypoints\[0\]": edit_content("annotations", 1, keypoints=["x"] * 9),
    r"annotations\[1\].*image_id is 70": edit_content("annotations", 1, image_id=70),
    r"annotations\[1\].*category_id is 5": edit_content("annotations", 1, category_id=5),
    r"annotations\[2\].*`bbox` has 3": edit_content("annotations", 2, bbox=[1, 2, 3]),
    r"annotations\[2\].*negative": edit_content(
        "annotations", 2, bbox=[9, 9, -3, 3], segmentation=[]
    ),
    r"length 3": edit_content("annotations", 1, keypoints=[[1, 2]] * 3),
    r"images\[1\].*differ in shape": edit_content("images", 1, ignore_regions_x=[[1, 2, 3]]),
    "share the id 7": edit_content("images", 1, id=7),
    "two joints are named 'a'": edit_content("categories", keypoints=["a", "b", "a"]),
    "fraction": edit_content("annotations", keypoints=[0.5, 0.25, 2] * 3),
    "LabelMe": {"shapes": []},
}


@pytest.mark.parametrize("message", INVALID)
def test_error_names_file_and_location(load, message):
    with pytest.raises(DataError, match=f"set.json.*{message}"):
        load(INVALID[message])


def test_truncated_file_raises(tmp_path):
    path = write_json(tmp_path, make_coco_content())
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(DataError, match=r"set\.json: is cut short"):
        load_annotations(path)


def test_ids_are_preserved_and_classes_start_at_zero(load):
    content = make_coco_content()
    content["images"][0]["id"], content["images"][2]["id"] = 2**70, "009"
    category = content["categories"][0]
    content["categories"] = [category | {"id": i, "name": f"c{i}"} for i in (90, 0, 13)]
    for entry, ids in zip(content["annotations"], [(2**70, 90), ("009", 0), (8, 90)], strict=True):
        entry["image_id"], entry["category_id"] = ids
    annotations = load(content)
    assert [annotations.image_id(i) for i in range(3)] == [2**70, 8, "009"]
    assert (annotations.category_ids, annotations.classes.tolist()) == ((0, 13, 90), [2, 2, 0])


def test_unused_parent_category_is_dropped(load):
    content = edit_content("categories", supercategory="pets")
    content["categories"].insert(0, {"id": 0, "name": "pets", "supercategory": "none"})
    assert summarize(load(content)) == summarize(load(make_coco_content()))


def test_categories_share_joints_by_name_and_boxes_are_not_masked(load):
    content = make_coco_content()
    content["categories"] += [{"id": 2, "keypoints": ["tail", "head"]}, {"id": 3, "name": "ball"}]
    content["annotations"] += [
        make_coco_object(8, (1, 1, 9, 9), [1, 2, 2, 3, 4, 2], category_id=2),
        make_coco_object(8, (20, 1, 9, 9), [], category_id=3),
    ]
    annotations = load(content)
    assert annotations.layout.names == (*NAMES, "tail")
    assert annotations.joints[2].tolist() == [[3, 4, 2], [0, 0, 0], [0, 0, 0], [1, 2, 2]]
    assert annotations.miss_mask(1) is None


@pytest.mark.parametrize("bbox", [[0, 0, 0, 0], [10, 20, 20, 0], [], ...])
@pytest.mark.parametrize(
    ("keypoints", "expected"),
    [
        ([10, 5, 2, 30, 35, 1, 50, 50, 0], [10, 5, 20, 30]),
        ([10, 20, 2, 30, 20, 2, 0, 0, 0], [10, 17.5, 20, 5]),
        ([10, 20, 2, 10, 20, 2, 0, 0, 0], [5, 15, 10, 10]),
    ],
)
def test_empty_box_is_derived_from_joints(load, bbox, keypoints, expected):
    content = edit_content(
        "annotations", 0, bbox=bbox, keypoints=keypoints, segmentation=..., area=0
    )
    annotations = load(content)
    assert annotations.boxes[0].tolist() == expected
    assert annotations.areas[0] == expected[2] * expected[3]


@pytest.mark.parametrize(
    ("segmentation", "box", "area"),
    [
        ([[2, 4, 22, 4, 2, 34], [30, 30, 30, 32, 32, 32, 32, 30]], [2, 4, 30, 30], 304),
        ({"size": [40, 60], "counts": [85, 10, 30, 20, 2255]}, [2, 5, 2, 20], 30),
    ],
)
def test_missing_box_and_area_are_derived_from_segmentation(load, segmentation, box, area):
    annotations = load(
        edit_content("annotations", 0, bbox=..., area=..., segmentation=segmentation)
    )
    assert (annotations.boxes[0].tolist(), annotations.areas[0]) == (box, area)


def test_missing_sizes_are_read_from_images(load, tmp_path):
    write_image(tmp_path / "8.jpg", 33, 44)
    assert load(edit_content("images", 1, height=..., width=...)).sizes[1].tolist() == [33, 44]


def test_box_only_file_raises_when_keypoints_are_required(load, tmp_path):
    content = edit_content("annotations", keypoints=...) | {
        "categories": [{"id": 1, "name": "cat"}]
    }
    assert load(content).joints.shape == (3, 0, 3)
    with pytest.raises(DataError, match=r"no keypoints.*instances_\*\.json"):
        open_phase(write_json(tmp_path, content))
    with pytest.raises(DataError, match="has no annotations, and names no keypoints"):
        open_phase(write_json(tmp_path, content | {"annotations": []}))


def test_invalid_limbs_raise_without_custom_skeleton(load):
    annotations = load(edit_content("categories", skeleton=[[1, 17]]))
    assert annotations.skeleton(Skeleton(NAMES)).joints == tuple(NAMES)
    with pytest.raises(ConfigError, match="Pass skeleton="):
        annotations.skeleton()


def test_custom_skeleton_binds_by_name_in_any_spelling_and_order(load):
    custom = Skeleton(["Paw_R", "mid", "LPaw"], midpoints={"mid": ["LPaw", "Paw_R"]})
    annotations = load(make_coco_content())
    assert annotations.skeleton(custom).indices.sources.tolist() == [[2, 2], [1, 2], [1, 1]]
    with pytest.raises(ConfigError, match="no joint 'haed'; did you mean 'head'"):
        annotations.skeleton(Skeleton(["haed", "left_paw", "right_paw"]))


@pytest.mark.parametrize(
    ("names", "num_parts"), [(COCO.stored, 56), ([*COCO.stored[1:], "tail"], 17 + 4)]
)
def test_coco_skeleton_is_detected_by_names(load, names, num_parts):
    content = edit_content("annotations", keypoints=[5, 5, 2] * 17)
    content["categories"][0]["keypoints"] = names
    assert load(content).skeleton().num_parts == num_parts


@pytest.mark.parametrize(
    ("name", "location", "images"),
    [
        ("7.jpg", "annotations/7.jpg", None),
        ("7.jpg", "train2017/7.jpg", None),
        ("7.jpg", "images/train2017/7.jpg", None),
        ("7.jpg", "annotations/data/7.jpg", None),
        ("frames/a/7.jpg", "frames/a/7.jpg", None),
        ("7.jpg", "elsewhere/7.jpg", "elsewhere"),
        ("pets/all/7.jpg", "pets/all/7.jpg", "pets/all"),
        ("/gone/pets/cats/7.jpg", "elsewhere/cats/7.jpg", "elsewhere"),
        ("größe\\7.jpg", "annotations/größe/7.jpg", None),
        ("C:\\Users\\me\\7.jpg", "elsewhere/7.jpg", "elsewhere"),
    ],
)
def test_images_are_found_in_common_layouts(tmp_path, name, location, images):
    content = edit_content("images", 0, file_name=name)
    source = write_json(tmp_path, content, "annotations/person_keypoints_train2017.json")
    expected = write_image(tmp_path / location)
    annotations = load_annotations(source, images=images and tmp_path / images)
    assert annotations.image_path(0) == str(expected)


@pytest.mark.parametrize(
    ("name", "location", "images"),
    [
        ("val/7.jpg", "train/7.jpg", "train"),
        ("val/7.jpg", "7.jpg", None),
        ("val/images/7.jpg", "train/images/7.jpg", "train/images"),
        ("camera2/7.jpg", "camera1/7.jpg", "camera1"),
        ("/gone/val/7.jpg", "train/7.jpg", "train"),
        ("/gone/cats/7.jpg", "images/7.jpg", None),
    ],
)
def test_missing_image_is_not_resolved_in_other_directory(load, tmp_path, name, location, images):
    write_image(tmp_path / location)
    annotations = load(
        edit_content("images", 0, file_name=name), images=images and tmp_path / images
    )
    assert annotations.image_path(0) == str(tmp_path / (images or "") / name)


def test_ambiguous_directories_raise_unless_files_are_identical(tmp_path):
    source = write_json(tmp_path, make_coco_content(), "val.json")
    for directory in ("val", "images"):
        write_image(tmp_path / directory / "7.jpg")
    assert load_annotations(source).image_path(0) == str(tmp_path / "val/7.jpg")
    write_image(tmp_path / "images/7.jpg", value=0)
    with pytest.raises(DataError, match=r"both .*val/7\.jpg and .*images/7\.jpg.*images="):
        load_annotations(source)


def test_settings_of_other_formats_raise(load, tmp_path):
    for setting in ({"masks": tmp_path}, {"split": "val"}):
        with pytest.raises(ConfigError, match="applies only to"):
            load(make_coco_content(), **setting)


def test_object_count_limit(load):
    content = make_coco_content()
    content["annotations"] = content["annotations"][:1] * MAX_OBJECTS_PER_IMAGE
    assert len(load(content).boxes) == MAX_OBJECTS_PER_IMAGE
    with pytest.raises(DataError, match=r"7\.jpg.*limit"):
        load(content | {"annotations": content["annotations"] * 2})


@pytest.mark.filterwarnings("error")
def test_corrupt_file_loads_or_raises_user_error(tmp_path):
    content = make_coco_content()
    crowd = {"size": [40, 60], "counts": [100, 900, 1400]}
    content["annotations"].append(
        make_coco_object(9, (1, 1, 9, 9), [], iscrowd=1, segmentation=crowd)
    )
    outcomes = {is_usable(write_json(tmp_path, c)) for c in generate_corrupted_copies(content, 600)}
    assert outcomes == {True, False}


def test_nested_export_prefers_sibling_images(tmp_path):
    content = make_coco_content()
    for image in content["images"]:
        image["file_name"] = f"val/{image['file_name']}"
        write_image(tmp_path / "inner" / image["file_name"])
        write_image(tmp_path / image["file_name"], height=7)
    annotations = load_annotations(
        write_json(tmp_path / "inner", content).rename(tmp_path / "inner/val.json")
    )
    assert annotations.image_path(0).startswith(str(tmp_path / "inner/val"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scorer,me,me\ncoords,x,y\n", "is not JSON: it starts with 'scorer,me"),
        ("<annotations/>", "is not JSON"),
        (" \n", "it is empty"),
        ('{"a": 1}\n{"a": 2}\n', "is not valid JSON .*line 2"),
        ('{"a": [NaN, ', "is cut short"),
    ],
)
def test_json_errors_distinguish_truncation(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(DataError, match=message):
        JsonFile(tmp_path / "a.json")


def test_error_index_is_correct_after_first_chunk(load):
    content = make_coco_content()
    content["annotations"] = content["annotations"] * 1000 + [{"image_id": 7, "bbox": "wide"}]
    with pytest.raises(DataError, match=r"annotations\[3000\]\.bbox"):
        load(content)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [([5, 6.0, 2**40], [5, 2**40, 6]), ("abc", ["a", "c", "b"]), ([5, None, 7], [0, 1, 2])],
)
def test_instance_ids_are_preserved(load, ids, expected):
    content = make_coco_content()
    for entry, value in zip(content["annotations"], ids, strict=True):
        entry["id"] = value
    assert list(map(load(content).instance_id, range(3))) == expected


def test_derived_boxes_flags_only_boxes_from_joints(load):
    content = make_coco_content()
    content["annotations"][0] |= {"bbox": None, "segmentation": None}
    content["annotations"][1]["bbox"] = [30, 10, 10, 2]
    content["annotations"][2]["bbox"] = None
    annotations = load(content)
    assert annotations.derived_boxes.tolist() == [True, False, False]
    assert annotations.boxes[2].tolist() == [30, 10, 10, 2]


def test_unread_coordinate_keys_are_reported(load):
    content = make_coco_content()
    assert (load(content).unread, load(content).notes) == ((), ())
    content["annotations"][1] |= {"keypoints_3d": [[1, 2, 3]], "scores": [], "track_id": 4}
    assert load(content).unread == ("`keypoints_3d` of the annotations",)


@pytest.mark.parametrize("keypoints", [True, False])
def test_corner_boxes_are_reported(load, keypoints):
    content = make_coco_content()
    for entry in content["annotations"]:
        x, y, width, height = entry["bbox"]
        entry["bbox"] = [x, y, x + width, y + height]
        entry["keypoints"] = entry["keypoints"] if keypoints else None
    assert "two corners" in load(content).notes[0]


@pytest.mark.parametrize("names", [NAMES[:2], [*NAMES, "left_toe", "right_toe"]])
def test_custom_skeleton_resolves_name_count_mismatch(load, names):
    content = make_coco_content()
    content["categories"][0]["keypoints"] = names
    annotations = load(content)
    assert annotations.skeleton(Skeleton(NAMES)) == Skeleton(NAMES)
    assert annotations.joints.tolist() == load(make_coco_content()).joints.tolist()
    with pytest.raises(ConfigError, match=f"names {len(names)} keypoints.*have 3.*Pass skeleton="):
        annotations.skeleton()


@pytest.mark.parametrize("changes", [{"annotations": []}, {"annotations": None}, {}])
def test_file_without_annotations_keeps_all_images(load, changes):
    content = make_coco_content()
    del content["annotations"]
    annotations = load(content | changes)
    assert (len(annotations), annotations.joints.shape) == (3, (0, 3, 3))


def test_wholebody_parts_follow_body_with_mirror_pairs(load):
    content = make_coco_content()
    content["annotations"][0] |= {"face_kpts": [5, 6, 1.0] * 68, "foot_kpts": [7, 8, 2] * 6}
    annotations = load(content)
    skeleton = annotations.skeleton()
    assert skeleton.joints[2:4] == ("right_paw", "left_big_toe")
    assert annotations.joints[0, 8:10].tolist() == [[7, 8, 2], [5, 6, 1]]
    assert get_labelled_mask(annotations.joints).sum(1).tolist() == [76, 0, 3]
    pairs = set(map(frozenset, skeleton.mirror_pairs))
    assert {frozenset(NAMES[1:]), frozenset(["face-0", "face-16"])} <= pairs
    content["annotations"][1]["foot_kpts"] = [1, 1, 2]
    with pytest.raises(DataError, match=r"annotations\[1\].*`foot_kpts` has 3 numbers"):
        load(content)


@pytest.mark.parametrize("nest", [lambda values: [values], list])
def test_posetrack_regions_and_unlabelled_frames_are_masked(load, nest):
    content = make_coco_content()
    content["images"][1]["is_labeled"] = False
    content["images"][2]["ignore_regions_x"] = nest([2, 12, 12, 2])
    content["images"][2]["ignore_regions_y"] = nest([4, 4, 9, 9])
    annotations, expected = load(content), np.full((40, 60), 255)
    expected[4:9, 2:12] = 0
    np.testing.assert_array_equal(annotations.miss_mask(2), expected)
    assert not annotations.miss_mask(1).any()
    assert annotations.mask_identity(1) != annotations.mask_identity(2)


def to_label_studio(content):
    """Each object as a box of category 0 and, if it has joints, keypoints of category 1."""
    objects = content["annotations"]
    boxes = [entry | {"category_id": 0, "keypoints": None} for entry in objects]
    sets = [
        {key: entry[key] for key in ("image_id", "category_id", "keypoints")}
        for entry in objects
        if any(entry["keypoints"])
    ]
    default = content["categories"][0] | {"name": "default", "supercategory": "default"}
    categories = [{"id": 0, "name": "cat"}, default]
    return content | {"annotations": boxes + sets, "categories": categories}


def test_label_studio_boxes_and_keypoints_are_joined(load):
    assert summarize(load(to_label_studio(make_coco_content()))) == summarize(
        load(make_coco_content())
    )


def test_label_studio_ambiguous_keypoints_raise(load):
    content = make_coco_content()
    content["annotations"].append(make_coco_object(7, (0, 0, 50, 40), [0] * 9))
    with pytest.raises(DataError, match=r"annotations\[4\]: 2 boxes hold.*Label Studio"):
        load(to_label_studio(content))


REAL = {
    "ap10k/test_ap10k.json": "ap10k",
    "crowdpose/test_crowdpose.json": "crowdpose",
    "onehand10k/test_onehand10k.json": "hand",
    "wholebody/test_coco_wholebody.json": "wholebody",
    "fly/test_fly.json": None,
    "posetrack/annotations/test_posetrack18_val.json": None,
    "posetrack/annotations/val/003418_mpii_test.json": None,
}


@pytest.mark.parametrize("name", REAL)
def test_real_files_load_all_joints_and_images(shared, name):
    path = shared / "datasets" / name
    annotations, objects = load_annotations(path), json.loads(path.read_text())["annotations"]
    keys = "keypoints", "foot_kpts", "face_kpts", "lefthand_kpts", "righthand_kpts"
    row = {annotations.instance_id(n): n for n in range(len(objects))}
    for entry in objects:
        points = np.concatenate([entry.get(key, []) for key in keys]).reshape(-1, 3)
        joints, expected = annotations.joints[row[entry["id"]]], points[:, 2] > 0
        np.testing.assert_array_equal(get_labelled_mask(joints), expected)
        np.testing.assert_array_equal(joints[expected, :2], points[expected, :2].astype(np.float32))
        assert annotations.boxes[row[entry["id"]]].tolist() == entry["bbox"]
    assert all((shared / annotations.image_path(i)).is_file() for i in range(len(annotations)))
    assert not any("corners" in note for note in annotations.notes)
    skeleton = annotations.skeleton()
    assert skeleton.limbs
    assert not skeleton.unpaired
    if REAL[name]:
        expected = PRESETS[REAL[name]]
        assert skeleton.indices.mirror.tolist() == expected.indices.mirror.tolist()
        assert list(skeleton.sigmas.values()) == list(expected.sigmas.values())
    if "posetrack" in name:
        assert not annotations.miss_mask(0).all()
        assert (annotations.head_sizes > 10).all()


@pytest.mark.slow
def test_peak_memory_is_bounded_by_file_and_joints(tmp_path):
    person = {"bbox": [1.5, 2.5, 30.5, 30.5], "keypoints": [123.45, 234.56, 2] * 17}
    content = {
        "images": [
            {"id": i, "file_name": f"{i}.jpg", "height": 480, "width": 640} for i in range(20_000)
        ],
        "annotations": [person | {"id": i, "image_id": i} for i in range(20_000)],
    }
    path = write_json(tmp_path, content)
    tracemalloc.start()
    try:
        joints = load_annotations(path).joints
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * (path.stat().st_size + joints.nbytes)


def test_coco_test_dev_defaults_to_coco_joints(tmp_path):
    images = [{"id": 1, "file_name": "a.jpg", "height": 9, "width": 9}]
    path = write_json(tmp_path, {"images": images, "categories": [{"id": 1, "name": "person"}]})
    assert open_phase(path, "test").skeleton() == COCO
    assert open_phase(path, "test", MPII).joints.shape == (0, 16, 3)


@pytest.mark.parametrize("area", [1, 3600])
def test_placeholder_area_is_derived_from_box(load, area):
    objects = [
        make_coco_object(7, (0, 0, 9, side), [5, 5, 2] * 3, area=area) for side in range(5, 30, 5)
    ]
    annotations = load(make_coco_content() | {"annotations": objects})
    assert annotations.areas.tolist() == [45, 90, 135, 180, 225]
    assert "5 annotations have a placeholder `area`" in annotations.notes[0]


def test_crowdpose_fields_are_read(shared):
    annotations = load_annotations(shared / "datasets/crowdpose/test_crowdpose.json")
    assert (annotations.protocol, annotations.crowd_indices[0]) == ("crowdpose", 0.33)
    assert annotations.is_ignored.tolist() == [False, True, False, False, False]
