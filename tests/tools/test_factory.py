"""Opening a command's SOURCE argument."""

import json
from pathlib import Path

import pytest

import torchpose_data as tpd
from tests.support.annotation_files import write_image, write_json
from tests.support.paths import DATA
from tests.support.synthetic import write_lines, write_sources
from torchpose_data.tools.factory import get_split_factories, open_experiment

GOLDEN = DATA / "golden"


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    source_directory = write_sources(tmp_path_factory.mktemp("sources"))
    content = json.loads((source_directory / "set.json").read_text())
    for annotation in content["annotations"]:
        annotation["keypoints"] = []
    del content["categories"][0]["keypoints"], content["categories"][0]["skeleton"]
    write_json(source_directory, content, "boxes.json")
    for annotation in content["annotations"]:
        annotation["keypoints"] = None
    write_json(source_directory, content, "nulls.json")
    write_image(source_directory / "a,1.png")
    write_lines(source_directory / "boxes.txt", "a,1.png 1 2 30 20")
    (source_directory / "typed.lst").write_bytes(
        b"\xef\xbb\xbf\r\n0.jpg\t20, 30, 40, 50, 60, 70 \r\n"
    )
    for name, shape, points in (("yolo", "", ""), ("pose", "kpt_shape: [1, 2]", "0.5 0.5")):
        for part in ("images", "labels"):
            (source_directory / name / part).mkdir(parents=True)
        write_image(source_directory / name / "images/a.png", 100, 100)
        write_lines(source_directory / name / "labels/a.txt", f"0 0.5 0.5 0.8 0.8 {points}")
        write_lines(
            source_directory / name / "data.yaml", "train: images", "val: images", "nc: 1", shape
        )
    write_lines(source_directory / "bird.yaml", "joints: [a, b, c]")
    write_lines(source_directory / "net.prototxt", "layer {}")
    write_lines(
        source_directory / "run.yml",
        "train: {type: CPMLmdbDataset, source: records}",
        "val: {type: CPMDataset, source: set.json}",
    )
    return source_directory


@pytest.mark.parametrize(
    ("source", "dataset_class"),
    [
        ("records", tpd.CPMLmdbDataset),
        ("records/data.mdb", tpd.CPMLmdbDataset),
        (GOLDEN / "cpm/mpi_lmdb", tpd.CPMLmdbDataset),
        ("datums", tpd.DatumLmdbDataset),
        ("set.json", tpd.CPMDataset),
        ("boxes.json", tpd.CenterNetDataset),
        ("nulls.json", tpd.CenterNetDataset),
        ("poses.txt", tpd.HeatmapDataset),
        ("typed.lst", tpd.HeatmapDataset),
        ("boxes.txt", tpd.CenterNetDataset),
        ("yolo", tpd.CenterNetDataset),
        ("pose/data.yaml", tpd.CPMDataset),
        ("run.yml", tpd.CPMLmdbDataset),
    ],
)
def test_each_source_type_opens_with_overrides(source_directory, source, dataset_class):
    experiment = open_experiment(source_directory / source, ["phase=val", "dataset.meta=true"])
    dataset = experiment.dataset()
    assert type(dataset) is dataset_class
    assert dataset[0][1].index == 0


def test_dataset_type_of_real_coco_and_openpose_files(shared):
    sources = ("annotations/person_keypoints_train2017", "annotations/instances_train2017")
    experiments = [open_experiment(shared / f"coco/{s}.json") for s in (*sources, "openpose/COCO")]
    expected_types = [tpd.CPMDataset, tpd.CenterNetDataset, tpd.CPMDataset]
    assert [experiment.dataset_type() for experiment in experiments] == expected_types


def test_bare_source_has_one_split_and_opens_in_each_phase(source_directory):
    experiment = open_experiment(source_directory / "records", None)
    assert (experiment.splits, experiment.path) == (("train",), None)
    assert experiment.settings("test").phase == "test"
    assert open_experiment(source_directory / "records", ["val.source=b"]).splits == (
        "train",
        "val",
    )
    assert (
        open_experiment(source_directory / "records", ["train.stride=2"]).settings("val").phase
        == "val"
    )


@pytest.mark.parametrize("dataset_class", [tpd.CPMDataset, tpd.CenterNetDataset])
@pytest.mark.parametrize(
    ("listed", "read"),
    [
        ("train val test", "train val test"),
        ("train val", "train val val"),
        ("train test", "train test test"),
    ],
)
def test_yolo_evaluation_phases_do_not_read_training_images(tmp_path, dataset_class, listed, read):
    for split in listed.split():
        write_image(tmp_path / f"images/{split}/a.png", 100, 100)
        (tmp_path / "labels" / split).mkdir(parents=True)
        write_lines(tmp_path / f"labels/{split}/a.txt", "0 0.5 0.5 0.8 0.8 0.5 0.5")
    split_lines = [f"{split}: images/{split}" for split in listed.split()]
    source = write_lines(tmp_path / "data.yaml", *split_lines, "nc: 1", "kpt_shape: [1, 2]")

    def get_image_directory(**settings):
        dataset = dataset_class(source, flip_prob=0, **settings)
        annotations = getattr(dataset, "objects", dataset).annotations
        return Path(annotations.image_path(0)).parent.name

    assert [get_image_directory(phase=phase) for phase in ("train", "val", "test")] == read.split()
    assert get_image_directory(phase="val", split="train") == "train"


def test_error_for_wrong_entry_point_names_the_correct_one(source_directory):
    for call, message in [
        (lambda: open_experiment(source_directory), r"did you mean .*set\.json"),
        (lambda: open_experiment(tpd.CPMLmdbDataset(source_directory / "records")), "no path"),
        (lambda: tpd.load_experiment(source_directory / "pose/data.yaml"), "is a YOLO data.yaml"),
        (lambda: tpd.CPMLmdbDataset(source_directory / "set.json"), "read by CPMDataset"),
        (lambda: tpd.CPMDataset([source_directory, 7]), "^source: found"),
        (lambda: tpd.CPMDataset(source_directory, transform=print), "as `augment`"),
    ]:
        with pytest.raises((tpd.ConfigError, tpd.DataError), match=message):
            call()


def test_type_override_selects_the_dataset_class(source_directory):
    experiment = open_experiment(GOLDEN / "cpm/mpi_lmdb", ["type=DatumLmdbDataset"])
    assert experiment.dataset()[0].data.shape[0] == 5
    assert (
        open_experiment(source_directory / "set.json", ["type=CenterNetDataset"]).dataset().skeleton
    )


def test_images_option_applies_to_heatmap_dataset_of_annotations(source_directory, tmp_path):
    moved = write_json(tmp_path, json.loads((source_directory / "set.json").read_text()))
    dataset = open_experiment(moved, ["type=HeatmapDataset"], images=source_directory).dataset()
    assert dataset.source_image(0).shape == (96, 128, 3)


def test_options_apply_only_to_splits_with_that_setting(source_directory):
    assert open_experiment(
        source_directory / "poses.txt", images="/i"
    ).settings().root_img_dir == Path("/i")
    both = open_experiment(
        tpd.load_experiment(source_directory / "run.yml"), images="i", skeleton="mpii"
    )
    assert both.settings("val").images == Path.cwd() / "i"
    assert [both.settings(split).skeleton.num_parts for split in both.splits] == [43, 43]
    with pytest.raises(tpd.ConfigError, match="images: CPMLmdbDataset has no such setting"):
        open_experiment(source_directory / "records", images="i")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.yaml", "does not exist"),
        ("yolo/images", "is a directory with no data.mdb"),
        ("yolo/labels/a.txt", "pass the dataset.s data.yaml"),
        ("0.jpg", "neither UTF-8 text nor an LMDB"),
        ("bird.yaml", "is a skeleton"),
        ("net.prototxt", "import-prototxt"),
    ],
)
def test_unsupported_source_error_names_its_type(source_directory, source, message):
    with pytest.raises((tpd.ConfigError, tpd.DataError), match=f"{source}: .*{message}"):
        open_experiment(source_directory / source)


def test_val_fraction_gives_disjoint_train_and_val_factories(source_directory, tmp_path):
    dataset = f"{{type: CPMDataset, source: {source_directory / 'set.json'}, val_fraction: 0.5}}"
    experiment = write_lines(tmp_path / "run.yaml", f"dataset: {dataset}", "train: {}")
    for source, overrides in [
        (experiment, ()),
        (source_directory / "set.json", ["dataset.val_fraction=0.5"]),
    ]:
        datasets = {
            name: factory()
            for name, factory in get_split_factories(source, overrides, None).items()
        }
        train, val = (set(datasets[name].annotations.images) for name in ("train", "val"))
        assert train.isdisjoint(val)
        assert len(get_split_factories(source, overrides, "val")["val"]()) == len(datasets["val"])
