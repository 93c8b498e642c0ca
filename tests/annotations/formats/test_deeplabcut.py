import numpy as np
import pytest

from tests.support.annotation_files import summarize
from tests.support.dlc_projects import CONFIG, LABELS, open_phase, write_project
from torchpose_data.annotations.instances import ABSENT
from torchpose_data.core.errors import DataError

CSV = "labeled-data/day1/CollectedData_me.csv"
MULTI_ANIMAL = """scorer,,,me,me,me,me,me,me
individuals,,,a,a,b,b,single,single
bodyparts,,,snout,snout,snout,snout,feeder,feeder
coords,,,x,y,x,y,x,y
labeled-data,day1,img0.png,1,2,3,4,5,6
labeled-data,day1,img1.png,,,7,8,,
labeled-data,day1,img2.png,,,,,,
"""
VARIANTS = {
    "backslashes": LABELS.replace("/", "\\"),
    "three columns": "\n".join(
        line.replace("/", ",") if "/" in line else line.replace(",", ",,,", 1)
        for line in LABELS.split("\n")
    ),
    "excel": "\ufeff" + LABELS.replace("\n", ",,\r\n") + ",,,,\r\n",
    "semicolons": LABELS.replace(",", ";").replace("10.5", "10,5"),
    "nan": LABELS.replace(",,,", ",NaN,nan,"),
    "x without y": LABELS.replace(",,,", ",5,,"),
    "absolute": LABELS.replace("labeled-data", "C:/lab/labeled-data"),
    "renamed folder": LABELS.replace("day1", "monday"),
    "a row twice": LABELS + LABELS.splitlines()[-1],
}


@pytest.mark.parametrize("entry", ["", "config.yaml", "labeled-data", "labeled-data/day1", CSV])
def test_project_loads_from_any_entry_path(tmp_path, entry):
    annotations = open_phase(write_project(tmp_path) / entry)
    assert annotations.joints[0].tolist() == [[10.5, 20, 2], [0, 0, 0], [30, 25, 2]]
    assert list(annotations.images) == [
        str(tmp_path / f"labeled-data/day1/img{n}.png") for n in (0, 1)
    ]
    assert annotations.skeleton().limbs == (("snout", "leftear"), ("snout", "rightear"))
    assert annotations.skeleton().mirror_pairs == (("leftear", "rightear"),)
    assert annotations.derived_boxes.all()


@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variants_equal_clean_file(tmp_path, variant):
    clean = summarize(open_phase(write_project(tmp_path)))
    assert summarize(open_phase(write_project(tmp_path, VARIANTS[variant]))) == clean


def test_multiple_animals_and_unique_parts(tmp_path):
    config = "bodyparts: MULTI!\nmultianimalbodyparts: [snout]\nuniquebodyparts: [feeder]"
    annotations = open_phase(write_project(tmp_path, MULTI_ANIMAL, config))
    assert annotations.skeleton().joints == ("snout", "feeder")
    assert annotations.starts.tolist() == [0, 3, 4]
    assert annotations.joints[..., 0].tolist() == [[1, 0], [3, 0], [0, 5], [7, 0]]
    assert [annotations.class_names[c] for c in annotations.classes[1:3]] == [
        "animal",
        "uniquebodyparts",
    ]
    assert "1 rows have no label" in annotations.notes[0]


def test_tables_are_matched_by_part_and_skips_are_reported(tmp_path):
    write_project(tmp_path)
    older = LABELS.replace("day1", "day2").replace("snout", "whisker")
    write_project(tmp_path, older, CONFIG.replace("[[", "[[bodypart1, objectA], ["), "day2")
    annotations = open_phase(tmp_path)
    assert annotations.joints[:, 0, 2].tolist() == [2, 2, ABSENT, ABSENT]
    assert "'whisker'" in annotations.unread[0]
    assert "objectA" in annotations.notes[0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (LABELS.replace("21", "2l"), "line 5: '2l' is not a number"),
        (LABELS.replace("10.5", "10,5"), "line 4: has a number in a column without a header"),
        (LABELS.replace("21", "inf"), "img1.png, instance 0: .*inf"),
        (LABELS.replace("img1", "img0"), "line 5: .* other labels in .*line 4"),
        (LABELS.replace("img1", "img9"), "img9.png: no such image"),
        (LABELS.replace("rightear", "leftear"), "column 4: the body part 'leftear'"),
        (LABELS.partition("labeled")[0], "no row has a label"),
        ("", "no `scorer` row"),
    ],
)
def test_invalid_input_raises(tmp_path, labels, message):
    with pytest.raises(DataError, match=message):
        open_phase(write_project(tmp_path, labels))


def test_hdf5_only_labels_raise(tmp_path):
    (write_project(tmp_path) / "labeled-data/day2").mkdir()
    (tmp_path / "labeled-data/day2/CollectedData_me.h5").touch()
    with pytest.raises(DataError, match=r"day2: has its labels only as \.h5"):
        open_phase(tmp_path)


def test_deeplabcut_example_project(shared):
    annotations = open_phase(shared / "datasets/mice")
    assert (len(annotations), annotations.joints.shape) == (116, (116, 4, 3))
    np.testing.assert_allclose(annotations.joints[1, 3], [95.821, 221.361, 2], rtol=1e-6)
    for val_group, expected in {"auto": [20, 30], "image": range(19, 28)}.items():
        settings = {"val_fraction": 0.2, "val_group": val_group}
        assert len(open_phase(shared / "datasets/mice", "val", **settings)) in expected


def add_column(labels, header, value):
    """Insert a column after each y column. `header` is its `coords` cell."""
    rows = [line.split(",") for line in labels.splitlines()]
    for row, cell in zip(rows, [None, None, header, *[value] * len(rows)], strict=False):
        for index in (7, 5, 3):
            row.insert(index, row[index - 1] if cell is None else cell)
    return "\n".join(map(",".join, rows))


@pytest.mark.parametrize(
    "labels",
    [
        add_column(LABELS, "likelihood", "0.9"),
        add_column(LABELS, "visible", "2"),
        add_column(LABELS, "notes", "3"),
        LABELS.replace("30,25", "30,25,blurred"),
        LABELS.replace(",,,", ",-300,5,"),
        LABELS.replace(",,,", ",5,40,"),
    ],
    ids=["likelihood", "visible", "notes", "notes without header", "left of image", "below image"],
)
def test_extra_columns_and_outside_points_are_dropped(tmp_path, labels):
    expected = summarize(open_phase(write_project(tmp_path)))
    assert summarize(open_phase(write_project(tmp_path, labels))) == expected


def test_short_row_has_empty_cells(tmp_path):
    annotations = open_phase(write_project(tmp_path, LABELS.replace(",13,23", "")))
    assert annotations.joints[1].tolist() == [[11, 21, 2], [12, 22, 2], [0, 0, 0]]


def test_predictions_are_not_labels(tmp_path):
    (path := tmp_path / "machinelabels.csv").write_text(add_column(LABELS, "likelihood", "0.9"))
    with pytest.raises(DataError, match="predictions, not labels"):
        open_phase(path)


def test_unlisted_directories_and_other_scorers_are_skipped(tmp_path):
    config = CONFIG + "video_sets: {'D:\\lab\\day1_cropped.avi': {}, /lab/day2.mp4: {}}"
    for video in ("day1", "day1_cropped", "day2"):
        write_project(tmp_path, LABELS.replace("day1", video), config, video)
    directory = tmp_path / "labeled-data/day2"
    (directory / "CollectedData_me.csv").rename(directory / "CollectedData_bob.csv")
    annotations = open_phase(tmp_path)
    assert ["day1_cropped" in path for path in annotations.images] == [True, True]
    assert annotations.notes == ("2 label files are skipped",)
    assert "`video_sets`" in annotations.unread[0]
    assert "CollectedData_bob.csv" in annotations.unread[1]
    assert len(open_phase(directory)) == 2


def test_wrapped_config_path_raises_but_csv_loads(tmp_path):
    write_project(tmp_path, config="video_sets:\n  D:/rig\n    one/a.avi:\n    crop: 0\n" + CONFIG)
    for entry in ("", "config.yaml"):
        with pytest.raises(DataError, match=r"`video_sets`.*join it into one line"):
            open_phase(tmp_path / entry)
    assert len(open_phase(tmp_path / CSV)) == 2


def test_lightning_pose_project_reads_root_csv_and_visible_flags(tmp_path):
    labels = add_column(LABELS, "visible", "2").replace("12,22,2,13,23,2", "12,22,1,13,23,0")
    (write_project(tmp_path, labels, "data: {}") / CSV).rename(tmp_path / "CollectedData.csv")
    (tmp_path / "CollectedData_test.csv").write_text(LABELS.replace("img1", "img2"))
    annotations = open_phase(tmp_path)
    assert annotations.joints[1].tolist() == [[11, 21, 2], [12, 22, 1], [0, 0, 0]]
    assert "CollectedData_test.csv" in annotations.unread[0]
    assert len(open_phase(tmp_path / "CollectedData_test.csv", "val")) == 2
    with pytest.raises(ValueError, match="val_fraction"):
        open_phase(tmp_path, "val")


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("lightning_pose", (5, 17, 3)),
        ("sleap_io_dlc", (6, 5, 3)),  # a seventh instance is outside its image
        ("sleap_io_dlc/madlc_230_config.yaml", (6, 5, 3)),
        ("sleap_io_dlc/labeled-data/video/madlc_testdata.csv", (5, 3, 3)),
    ],
)
def test_public_projects_load(shared, name, shape):
    assert open_phase(shared / "datasets" / name).joints.shape == shape
