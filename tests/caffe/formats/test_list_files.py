import pickle
import random

import numpy as np
import pytest

from torchpose_data.caffe.formats.aug_tables import read_aug_tables
from torchpose_data.caffe.formats.box_list import read_box_list
from torchpose_data.caffe.formats.pose_list import read_pose_list
from torchpose_data.core.errors import DataError
from torchpose_data.core.limits import MAX_LINE_CHARACTERS

POSES = "a/1.jpg 1,2.5,-3,4e1 5,6,7,8,0.5 2\nb/2.png 9,8,7,6 1,2,3,4,1 0\n"
BOXES = "a/1.jpg 1 2.5 3 4e1 -5 6 7 8\nb/2.png\nc/3.jpg 0 0 1 1\n"
TEXT_VARIANTS = {
    "clean": lambda text: text,
    "crlf and bom": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "joined files": lambda text: text.replace("\n", "\n\ufeff"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "padding": lambda text: text.replace(" ", "  ").replace("\n", " \n\t\n ").replace(",", ", "),
    "backslashes": lambda text: text.replace("/", "\\"),
    "no final newline": str.rstrip,
}


@pytest.fixture
def write_list(tmp_path):
    def save(text, name="list.txt"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("form", TEXT_VARIANTS)
def test_pose_list_variants_parse_equal(form, write_list):
    poses = pickle.loads(pickle.dumps(read_pose_list(write_list(TEXT_VARIANTS[form](POSES)))))
    assert list(poses.paths) == ["a/1.jpg", "b/2.png"]
    assert poses.numbers.tolist() == [[1, 2.5, -3, 40], [9, 8, 7, 6]]
    assert poses.numbers.dtype == np.float32
    assert poses.numbers.flags.c_contiguous
    assert poses.mean_windows.tolist() == [[5, 6, 7, 8], [1, 2, 3, 4]]
    assert poses.clusters.tolist() == [2, 0]


@pytest.mark.parametrize("form", TEXT_VARIANTS)
def test_box_list_variants_parse_equal(form, write_list):
    boxes = read_box_list(write_list(TEXT_VARIANTS[form](BOXES)))
    assert list(boxes.paths) == ["a/1.jpg", "b/2.png", "c/3.jpg"]
    assert boxes.starts.tolist() == [0, 2, 2, 3]
    assert boxes.boxes.tolist() == [[1, 2.5, 3, 40], [-5, 6, 7, 8], [0, 0, 1, 1]]


def test_omitted_fields_are_zero(write_list):
    poses = read_pose_list(write_list("a.jpg 1,2\nb.jpg 3,4 5,6,7,8,1\nc.jpg 5,6 0 3\nd.jpg 7,8"))
    assert poses.mean_windows.tolist() == [[0] * 4, [5, 6, 7, 8], [0] * 4, [0] * 4]
    assert poses.clusters.tolist() == [0, 0, 3, 0]


def test_list_without_boxes_is_accepted(write_list):
    boxes = read_box_list(write_list("a.jpg\nmy b.heic\nc"))
    assert (boxes.starts.tolist(), boxes.boxes.shape) == ([0, 0, 0, 0], (0, 4))


NAMES = ["my  photo 1.JPG", "été 2/猫 3.png", "1 2 3 4 5.jpg", "a.jpg old/b.jpg", "a,b 1,2.jpg"]
NAMES += ["scan 12", "0001", "my fan", "v1.old 7", "my photo.heic", '"take 1 2"', '"a b.jpg"']


@pytest.mark.parametrize("name", NAMES)
def test_path_keeps_spaces_and_numbers(name, write_list):
    for rest in ["", " 0,0,0,0,0 1"]:
        poses = read_pose_list(write_list(f"{name} 1,2,3,4{rest}"))
        assert (list(poses.paths), poses.numbers.tolist()) == ([name.strip('"')], [[1, 2, 3, 4]])
    boxes = read_box_list(write_list(f"{name} 1 2 3 4"))
    assert (list(boxes.paths), boxes.boxes.tolist()) == ([name.strip('"')], [[1, 2, 3, 4]])


@pytest.mark.parametrize(
    ("read", "line", "message"),
    [
        (read_pose_list, "a.jpg 1,2", "2 coordinates, but line 3 has 4"),
        (read_pose_list, "a.jpg 1,2,3", "3 coordinates"),
        (read_pose_list, "a.jpg", "no coordinates"),
        (read_pose_list, "a.jpg 1 2 3 4", "4 fields"),
        (read_pose_list, "a.jpg 1,nan,3,4", "'nan'"),
        (read_pose_list, "a 1,nan,3,4", "'nan'"),
        (read_pose_list, "a.jpg 1,2e6,3,4", "'2e6'.*1,000,000"),
        (read_pose_list, "a.jpg 1,,3,4", "stray comma"),
        (read_pose_list, "a.jpg,1,2,3,4", "stray comma"),
        (read_pose_list, "a.jpg 1,2,3,4 7", "mean window"),
        (read_pose_list, "a.jpg 1,2,3,4 0,0,0,0,0 1.5", "cluster"),
        (read_pose_list, "a.jpg " + "1," * 2049 + "1", "1024 joints"),
        (read_pose_list, "image joints", "heading"),
        (read_box_list, "path x1 y1 x2 y2", "heading"),
        (read_box_list, "a.jpg 0 1 2 3 4", "5 numbers"),
        (read_box_list, "a 1 2 3", "3 numbers"),
        (read_box_list, "a.jpg 1 2 3 4 9 2 9 4", "`9 2 9 4` needs x2 > x1"),
        (read_box_list, "a.jpg 1 5 3 4", "y2 > y1"),
        (read_box_list, "a.jpg 1,5 2,5 3,5 4,5", "comma"),
        (read_box_list, "a.jpg 1 2 3 4 cat", "'cat'"),
        (read_box_list, "a.jpg" + " 1 2 3 4" * 10_001, "10,001 boxes"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_malformed_line_is_rejected(read, line, message, write_list):
    others = POSES if read is read_pose_list else BOXES
    with pytest.raises(DataError, match=rf"list\.txt, line 2: .*{message}"):
        read(write_list(f"\n{line}\n{others}"))


@pytest.mark.parametrize("read", [read_pose_list, read_box_list])
def test_invalid_file_is_rejected(read, write_list, tmp_path):
    long_line = "a" * 2 * MAX_LINE_CHARACTERS
    for text, message in [
        (" \n", "empty"),
        (b"\n\xe9.jpg", "line 2: not UTF-8"),
        (long_line, "limit"),
    ]:
        with pytest.raises(DataError, match=rf"list\.txt.*{message}"):
            read(write_list(text))
    with pytest.raises(DataError, match=r"gone\.txt.*No such file"):
        read(tmp_path / "gone.txt")


def test_line_numbers_are_correct_across_blocks(write_list):
    text = "".join(f"images/{i}.jpg {i} 0 {i + 1} 1\n\n" for i in range(80_000))
    boxes = read_box_list(write_list(text))
    assert np.array_equal(boxes.lines, 2 * np.arange(80_000) + 1)
    assert np.array_equal(boxes.boxes[:, 0], np.arange(80_000))
    assert boxes.paths[-1] == "images/79999.jpg"
    with pytest.raises(DataError, match="line 160001: found 'x'"):
        read_box_list(write_list(text + "a.jpg x"))


@pytest.mark.parametrize(("read", "clean"), [(read_pose_list, POSES), (read_box_list, BOXES)])
def test_corrupt_list_parses_or_raises_data_error(read, clean, write_list):
    rng = random.Random(0)
    error_count = 0
    for _ in range(600):
        text = list(clean)
        for _ in range(rng.randint(1, 4)):
            text[rng.randrange(len(text))] = rng.choice(["", *' ,.-e1\n\t"\0\xa0\x1cé'])
        try:
            actual = read(write_list("".join(text)))
            assert len(actual.paths) == len(actual.lines) > 0
        except DataError:
            error_count += 1
    assert 0 < error_count < 600


def test_aug_tables_have_one_row_per_record(write_list, tmp_path):
    write_list("1.5 -2 3\r\n4\t5 6 \r\n", "rotate_3_2.txt")
    write_list("0 1 0\n1.000000 1 0", "flip_3_2.txt")
    degrees, flips = read_aug_tables(tmp_path, 3, 2)
    assert degrees.tolist() == [[1.5, -2, 3], [4, 5, 6]]
    assert flips.tolist() == [[False, True, False], [True, True, False]]
    with pytest.raises(DataError, match=r"rotate_4_2\.txt: no such file"):
        read_aug_tables(tmp_path, 4, 2)


@pytest.mark.parametrize(
    ("flips", "message"),
    [
        ("0 1 0\n0 2 0", "line 2: a flip must be 0 or 1"),
        ("0 1\n0 1\n0 1", "line 1: 2 values"),
        ("0 1 0", "1 rows for 2 records"),
        ("0 1 0\n0,0 1,0 0,0", "line 2: found a comma"),
    ],
)
def test_invalid_aug_table_is_rejected(flips, message, write_list, tmp_path):
    write_list("1 2 3\n4 5 6", "rotate_3_2.txt")
    write_list(flips, "flip_3_2.txt")
    with pytest.raises(DataError, match=rf"flip_3_2\.txt.*{message}"):
        read_aug_tables(tmp_path, 3, 2)
