"""Annotations in an archive score as the extracted files do."""

import json
import shutil

import pytest

import torchpose_data as tpd
from tests.evaluation.test_ground_truth import predict_targets
from tests.evaluation.test_ultralytics import write_case
from tests.support.annotation_files import write_image, write_json
from tests.support.benchmark_cases import TWO_JOINTS
from tests.support.decoding_cases import write_coco
from tests.support.dlc_projects import write_project
from tests.support.format_conversion import run_command


def write_coco_source(root):
    path = write_coco(root, {i: [(1, TWO_JOINTS + i)] for i in range(8)}, {1: ["head", "tail"]})
    content = json.loads(path.read_text())
    for index, image in enumerate(content["images"]):
        image["file_name"] = f"{index}.png"
        write_image(root / image["file_name"], image["height"], image["width"], value=index)
    return write_json(root, content).name, {"val_fraction": 0.5}


def write_roboflow_source(root):
    for name, ids in {"train": (1, 2), "valid": (3, 4, 5)}.items():
        (root / name).mkdir()
        path = write_coco(root / name, {i: [(1, TWO_JOINTS)] for i in ids}, {1: ["head", "tail"]})
        path.rename(path.with_name("_annotations.coco.json"))
    return "", {}


def write_yolo_source(root):
    write_case(root, ["a", "b", "c"], ["mouse"], 1)
    return "", {}


def write_deeplabcut_source(root):
    write_project(root)
    return "", {"val_images": ["day1/img1.png"]}


def make_archive(root, archive_format):
    return shutil.make_archive(root, archive_format, root.parent, root.name)


@pytest.mark.parametrize("archive_format", ["zip", "tar"])
@pytest.mark.parametrize(
    "write", [write_coco_source, write_roboflow_source, write_yolo_source, write_deeplabcut_source]
)
def test_archive_gives_the_scores_of_its_files(tmp_path, write, archive_format):
    (root := tmp_path / "set").mkdir()
    name, settings = write(root)
    settings |= {"phase": "val", "meta": True}
    extracted = tpd.TopDownDataset(root / name, **settings)
    results = predict_targets(extracted)
    expected = tpd.evaluate(extracted, results)
    assert expected.ap == pytest.approx(1)

    archive = make_archive(root, archive_format)
    shutil.rmtree(root)
    dataset = tpd.TopDownDataset(f"{archive}/set/{name}" if name else archive, **settings)
    assert predict_targets(dataset) == results
    assert repr(tpd.evaluate(dataset, results)) == repr(expected)


def test_command_scores_ultralytics_predictions_on_a_zipped_export(tmp_path):
    (root := tmp_path / "set").mkdir()
    _, results = write_case(root, ["a", "b", "c"], ["mouse"], 1)
    (path := tmp_path / "predictions.json").write_text(json.dumps(results))
    archive = make_archive(root, "zip")
    shutil.rmtree(root)
    output = run_command("evaluate", archive, path).stdout
    assert "Protocol ultralytics" in output
    assert output.splitlines()[1].split()[2:5] == ["1.000"] * 3


def test_results_and_boxes_may_be_in_an_archive(tmp_path, dataset):
    (root := tmp_path / "output").mkdir()
    write_json(root, predict_targets(dataset), "results.json")
    write_json(root, [{"image_id": 2, "bbox": [10, 20, 30, 40]}], "boxes.json")
    archive = make_archive(root, "zip")
    shutil.rmtree(root)
    assert tpd.evaluate(dataset, f"{archive}/output/results.json").ap == pytest.approx(1)
    boxes = f"{archive}/output/boxes.json"
    detected = tpd.TopDownDataset(dataset.settings.source, phase="test", meta=True, boxes=boxes)
    assert [meta.image_id for _, meta in detected] == [2]
    with pytest.raises(tpd.DataError, match=r"output\.zip"):
        tpd.evaluate(dataset, archive)
