import json

import pytest

import torchpose_data as tpd
from torchpose_data.annotations.detection import is_annotation_source

UNSUPPORTED = {
    "CVAT": ("a.xml", "<annotations><image/></annotations>"),
    "Pascal VOC": ("a.xml", "<annotation></annotation>"),
    "LabelMe": ("a.json", json.dumps({"shapes": [], "imagePath": "a.png"})),
    "Label Studio": ("a.json", json.dumps([{"data": {}, "annotations": []}])),
    "COCO results": ("a.json", json.dumps([{"image_id": 1, "keypoints": [1, 2, 1], "score": 1}])),
    "NDJSON": ("a.ndjson", '{"type": "dataset"}\n{"type": "image"}\n'),
    "a table": ("a.csv", "file,nose_x,nose_y\na.png,1,2\n"),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_format_is_named_in_one_line(tmp_path, name):
    path = tmp_path / UNSUPPORTED[name][0]
    path.write_text(UNSUPPORTED[name][1])
    for use in (tpd.CPMDataset, tpd.CenterNetDataset):
        with pytest.raises(tpd.DataError, match=f"^[^\n]*{name}.*is not read; [^\n]*$"):
            use(path)


def test_missing_url_is_named(tmp_path):
    with pytest.raises(tpd.DataError, match=r"^file:///.*/train\.json: does not exist"):
        tpd.CPMDataset((tmp_path / "train.json").as_uri())


def test_annotation_source_detection(tmp_path):
    (tmp_path / "data.yaml").write_text("train: images\nnames: [cat]")
    (tmp_path / "run.yaml").write_text("dataset: {type: CPMDataset}\ntrain: {source: a.json}")
    names = ["a.json", "data.yaml", ".", "boxes.txt", "run.yaml", "lmdb"]
    assert [is_annotation_source(tmp_path / name) for name in names] == [True] * 3 + [False] * 3
