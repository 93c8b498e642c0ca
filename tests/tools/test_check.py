import json
import re
import tracemalloc

import numpy as np
import pytest

import torchpose_data as tpd
from tests.support import synthetic
from tests.support.annotation_files import (
    generate_corrupted_copies,
    make_coco_content,
    make_coco_object,
    write_image,
    write_json,
)
from tests.support.format_conversion import convert_to_yolo, run_command, write_edited_copy
from tests.support.synthetic import (
    COUNT,
    KINDS,
    linux_only,
    open_dataset,
    save,
    serialize_datum,
    serialize_record,
    write_lines,
    write_sources,
)
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb


@pytest.fixture
def source_directory(tmp_path):
    return write_sources(tmp_path)


def check(source, *overrides, **options):
    return tpd.check(source, overrides, show=False, **options)


def assert_faults(report, *patterns):
    """Each pattern matches one fault, and there are no others."""
    match_counts = [sum(bool(re.search(p, fault)) for fault in report.faults) for p in patterns]
    assert (match_counts, len(report.faults)) == ([1] * len(patterns), len(patterns)), report
    assert not report.ok


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-200])


@pytest.mark.parametrize("kind", KINDS)
def test_valid_dataset_has_no_faults(source_directory, kind):
    report = check(open_dataset(kind, source_directory, meta=True))
    assert report.ok
    assert report.splits["train"].counts["samples"] == COUNT


def test_counts_drop_rules_and_label_rates_are_reported(tmp_path):
    content = make_coco_content()
    content["annotations"][1]["keypoints"][0] = 99
    content["annotations"].append(make_coco_object(9, (1, 1, 9, 9), [5, 5, 2, 0, 0, 0, 0, 0, 0]))
    for image in content["images"]:
        write_image(tmp_path / image["file_name"])
    report = check(write_json(tmp_path, content), "min_joints=2").splits["train"]
    assert report.counts == {
        "samples": 2,
        "images": 3,
        "instances": 4,
        "instances with joints": 3,
        "labelled joints outside their image": 1,
        "images with no sample, not read": 1,
        "images with ignored regions": 1,
    }
    assert report.dropped == {"unlabelled": 1, "min_joints": 1, "min_area": 0, "min_separation": 0}
    assert report.label_rates == {"head": 1, "left_paw": 2 / 3, "right_paw": 1 / 3}
    assert re.search(r"left_paw +67%", str(report))


@pytest.mark.parametrize("kind", ["cpm", "heatmap", "centernet"])
def test_every_invalid_image_is_listed(source_directory, kind):
    (source_directory / "1.jpg").unlink()
    truncate_file(source_directory / "3.jpg")
    (source_directory / "6.jpg").write_text("<html>")
    report = check(open_dataset(kind, source_directory))
    assert_faults(
        report,
        r"(image 101|line 2): .*1\.jpg: no such image",
        r"(image 103|line 4): .*3\.jpg: .*damaged",
        r"(image 106|line 7): .*6\.jpg: not an image",
    )


def test_corruption_outside_the_crop_is_detected(tmp_path):
    image = synthetic.make_texture(np.random.default_rng(0), 900, 100)
    objects = [make_coco_object(100, (9, 9, 50, 50), [20, 20, 2] * 3)]
    source = synthetic.write_coco(tmp_path, [image], objects, suffix="jpg")
    (tmp_path / "0.jpg").write_bytes((tmp_path / "0.jpg").read_bytes()[:-900] + b"\xff\xd9")
    assert_faults(check(tpd.CPMDataset(source, phase="val", target_dist=0.6)), "damaged")


@pytest.mark.parametrize("kind", ["CPMDataset", "CenterNetDataset"])
def test_coco_errors_do_not_mask_each_other(source_directory, kind):
    def corrupt(content):
        objects = content["annotations"]
        objects[0]["keypoints"][2] = objects[1]["keypoints"][5] = 7
        objects[2]["keypoints"].pop()
        objects[3]["image_id"] = 5
        objects[4]["bbox"] = [1, 2, 3]
        objects[5]["bbox"][3] = 1e9
        objects[7]["segmentation"] = [[1, 2, 3]]
        objects[8]["category_id"] = 4

    (source_directory / "6.jpg").unlink()
    source = write_edited_copy(source_directory / "set.json", corrupt)
    assert_faults(
        check(source, f"type={kind}"),
        r"\[0\].* v = 7",
        r"\[1\].* v = 7",
        r"\[2\].* has 8 numbers",
        r"\[3\].* image_id is 5",
        r"\[4\].* has 3 numbers",
        r"\[5\].* the box holds",
        r"\[7\].* not x, y pairs",
        r"\[8\].* category_id is 4",
        r"6\.jpg: no such image",
    )
    with pytest.raises(tpd.DataError, match="image_id is 5"):
        getattr(tpd, kind)(source)


def test_segmentation_needed_only_by_mask_all_is_read(source_directory):
    source = write_edited_copy(
        source_directory / "set.json", lambda c: c["annotations"][1].update(segmentation=[[1]])
    )
    tpd.CPMDataset(source)[1]
    assert_faults(check(source), r"annotations\[1\]: the segmentation")


def test_every_invalid_yolo_row_and_image_is_listed(source_directory):
    source = convert_to_yolo(
        source_directory / "set.json", source_directory, source_directory / "yolo"
    )
    valid_row = "0 .5 .5 .2 .2" + " .5 .5 2" * 3
    rows = [
        valid_row,
        "0 1 2",
        valid_row.replace(".2", "a"),
        valid_row.replace(".2", "90"),
        "3" + valid_row[1:],
    ]
    write_lines(source_directory / "yolo/labels/train/000001.txt", *rows)
    (source_directory / "yolo/labels/train/000002.txt").write_bytes(b"\xff\xfe0")
    for name in ("4.jpg", "5.jpg"):
        (source_directory / name).write_bytes(b"")
    assert_faults(
        check(source),
        "line 2: has 3 columns",
        "line 3: could not convert",
        "line 4: the box .* not a fraction",
        "line 5: the class 3",
        r"000002\.txt: not UTF-8 text",
        r"000004\.jpg: not an image",
        r"000005\.jpg: not an image",
    )


def test_yolo_validation_split_is_checked(source_directory):
    source = convert_to_yolo(
        source_directory / "set.json",
        source_directory,
        source_directory / "yolo",
        valid="images/gone",
    )
    assert_faults(check(source), "'images/gone' is not at")
    assert check(source, split="train").ok


def test_every_invalid_openpose_record_and_mask_is_listed(tmp_path):
    def make_record(n, **changes):
        write_image(tmp_path / f"{n:012d}.jpg")
        for kind in ("miss", "all"):
            write_image(tmp_path / f"mask2014/train2014_mask_{kind}_{n:012d}.png")
        person = {"joint_self": [[9, 9, 1]] * 17, "objpos": [9, 9], "scale_provided": 0.1}
        return {"dataset": "COCO", "img_paths": f"{n:012d}.jpg"} | person | changes

    records = [
        make_record(0),
        make_record(1, numOtherPeople=2),
        make_record(2, scale_provided=0),
        make_record(3),
    ]
    (tmp_path / "mask2014/train2014_mask_all_000000000000.png").unlink()
    write_image(tmp_path / "mask2014/train2014_mask_miss_000000000003.png", height=5)
    assert_faults(
        check(write_json(tmp_path, {"root": records})),
        r"mask_all_0+\.png: no such",
        "record 1 .*numOtherPeople",
        "record 2 .*scale_provided",
        r"mask_miss_0+3\.png: is 60 x 5",
    )


def test_every_invalid_list_line_is_listed(source_directory):
    poses = ["0.jpg 9,9", "1.jpg 9,9,9", "2.jpg 9,x", "3.jpg 9,9", "9.jpg 9,9", "4.jpg 9,nan"]
    poses += ["5.jpg 9,9 1,2", "path and joints", "6.jpg 500,9"]
    report = check(write_lines(source_directory / "list.txt", *poses), "type=HeatmapDataset")
    causes = {2: "3 coordinates", 3: "'x'", 5: "no such", 6: "'nan'", 7: "window", 8: "image path"}
    assert_faults(report, *(f"line {line}: .*{cause}" for line, cause in causes.items()))
    assert report.splits["train"].counts["labelled joints outside their image"] == 1
    boxes = ["0.jpg 1 1 5 5", "1.jpg 1 1 5", "2.jpg 1 1 5 5 7 7 3 3", "3.jpg 9 9 2 2", "9.jpg"]
    assert_faults(
        check(write_lines(source_directory / "list.txt", *boxes)),
        "line 2: 3 numbers",
        "line 3: the box `7 7 3 3`",
        "line 4: the box `9 9 2 2`",
        "line 5: .*no such image",
    )


@pytest.mark.filterwarnings("error")
def test_segmentations_are_read_and_skipped_lines_are_counted(source_directory):
    save(source_directory / "segs/0.jpg", np.zeros((96, 128), np.uint8))
    save(source_directory / "segs/1.jpg", np.zeros((5, 5), np.uint8))
    report = check(source_directory / "poses.txt", "segmentation=true")
    assert_faults(report, "line 2: .* not of its image's size")
    assert report.splits["train"].dropped == {"no segmentation": COUNT - 2}
    assert "they are skipped" in report.splits["train"].notes[0]


def test_every_invalid_lmdb_record_is_listed(tmp_path):
    def make_record(**changes):
        people = synthetic.people([synthetic.person(j0=(5, 5))], **changes)
        return serialize_record(np.zeros((96, 128, 3), np.uint8), people)

    write_lmdb(tmp_path, [b"text", make_record(scale=0), make_record()[:-999], make_record()])
    report = check(tmp_path)
    assert_faults(report, "0000001: .*scale of 0", "0000002: ", "0000000: not a Caffe Datum")
    assert report.splits["train"].label_rates["nose"] == 1
    assert report.splits["train"].notes[0].startswith("never labelled: left_eye")


def test_datum_classes_and_shapes_are_reported(tmp_path):
    sides = {10: 8, 2: 8, 1: 9}
    write_lmdb(
        tmp_path, [serialize_datum(np.zeros((1, s, s), np.uint8), k) for k, s in sides.items()]
    )
    report = check(tmp_path).splits["train"]
    assert list(report.classes.items()) == [("1", 1), ("2", 1), ("10", 1)]
    assert "set crop_size" in report.notes[0]
    assert_faults(check(tmp_path, "crop_size=9"), "0000000: .*smaller", "0000001: .*smaller")


def test_command_checks_all_splits_and_exits_with_1_on_a_fault(source_directory):
    experiment = {
        "dataset": {"type": "CPMDataset", "cache_dir": "cache"},
        "train": {"source": "set.json"},
        "val": {"source": "gone.json"},
        "test": {"source": "set.json"},
    }
    (source_directory / "e.yaml").write_text(json.dumps(experiment))
    result = run_command("check", source_directory / "e.yaml")
    assert result.exit_code == 1
    assert re.search(
        r"(?s)train: .*val: .*gone\.json: does not exist.*test: .*\n1 fault\n", result.stdout
    )
    assert run_command("check", source_directory / "e.yaml", "--split", "train").exit_code == 0
    assert (
        run_command(
            "check", source_directory / "e.yaml", "val.source=" + str(source_directory / "set.json")
        ).exit_code
        == 0
    )
    assert not (source_directory / "cache").exists()


def test_overrides_are_rejected_for_a_dataset_instance(source_directory):
    with pytest.raises(tpd.ConfigError, match="split: cannot change"):
        check(open_dataset("cpm", source_directory), split="val")


@pytest.mark.filterwarnings("ignore:.*nothing is flipped")
def test_corrupted_file_passes_if_and_only_if_it_loads(tmp_path):
    for n in (7, 8, 9):
        write_image(tmp_path / f"{n}.jpg")
    passed_count = 0
    for content in generate_corrupted_copies(make_coco_content(), 150):
        source = write_json(tmp_path, content)
        try:
            report = check(source, "type=CPMDataset", workers=1)
        except tpd.ConfigError:
            continue
        try:
            dataset = tpd.CPMDataset(source, crop_size_x=32, crop_size_y=32)
            dataset.__getitems__(range(len(dataset)))
            list(map(dataset.annotations.all_mask, dataset.source.image_numbers()))
        except tpd.DataError:
            assert not report.ok
        else:
            assert report.ok
        passed_count += report.ok
    assert 10 < passed_count < 140


@linux_only
def test_lmdb_pages_are_released(tmp_path):
    people = synthetic.people([synthetic.person(j0=(5, 5))], (480, 640))
    write_lmdb(tmp_path, [serialize_record(np.zeros((480, 640, 3), np.uint8), people)] * 40)
    dataset = tpd.CPMLmdbDataset(tmp_path)
    assert check(dataset).ok
    with open("/proc/self/smaps") as maps:
        kilobytes = re.search(r"Rss: +(\d+)", maps.read().partition(f"{tmp_path}/data.mdb")[2])[1]
    assert int(kilobytes) * 1024 < (tmp_path / "data.mdb").stat().st_size / 5


def test_peak_memory_does_not_grow_with_instances_per_image(tmp_path):
    path = tmp_path / "noise.png"
    save(path, np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8))

    def measure_peak_bytes(instance_count):
        joints = np.tile([[30, 10], [20, 40], [40, 40]], (instance_count, 1, 1))
        source = tpd.Annotations.from_arrays([path], [joints], ["head", "left_paw", "right_paw"])
        dataset = tpd.TopDownDataset(source, crop_size=32)
        tracemalloc.start()
        assert check(dataset, workers=1).splits["train"].counts["samples"] == instance_count
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(1)  # compiles the kernels
    assert measure_peak_bytes(100) - measure_peak_bytes(2) < 5 * path.stat().st_size
