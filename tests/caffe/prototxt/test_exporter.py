import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import torchpose_data as tpd
from tests.support import real_caffe
from tests.support.format_conversion import read_lmdb_planes
from tests.support.paths import ROOT
from tests.support.synthetic import (
    are_equal,
    crowd,
    people,
    serialize_datum,
    write_lines,
    write_records,
    write_sources,
)
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb
from torchpose_data.caffe.formats.prototxt.syntax import parse_prototxt
from torchpose_data.caffe.prototxt import export_prototxt, import_prototxt
from torchpose_data.cli.caffe import app

CPM = {"type": "CPMLmdbDataset", "source": "coco", "crop_size_x": 64, "crop_size_y": 48}
HEATMAP = {"type": "HeatmapDataset", "source": "four.txt", "cropsize": 72, "outsize": 64}
CENTERNET = {"type": "CenterNetDataset", "source": "boxes.txt", "crop_size": [32, 48]}
DATUM = {"type": "DatumLmdbDataset", "source": "datums/data.mdb", "crop_size": 64}
SINGLE = {"type": "SinglePersonCPMDataset", "source": "single", "crop_size": [48, 64]}
DATASETS = {
    "single": SINGLE,
    "28 parts": SINGLE | {"num_parts": 28, "put_gaussian": False, "scale_by": "height"},
    "flic": SINGLE | {"source": "flic", "sigma_center": 9},
    "coco": CPM | {"do_clahe": True, "sigma": 1e-3, "labels": "caffe", "skeleton": "coco"},
    "mpii": CPM | {"source": "mpii", "np_in_lmdb": 16, "scale_max": 4 / 3},
    "heatmap": HEATMAP | {"labelinds": [3, 4, 5, 6], "dont_flip_first": False, "scale": 1 / 255},
    "centernet": CENTERNET | {"num_classes": 2, "stride": 2},
    "datum": DATUM | {"mirror": True, "mean_value": [1, 2.5, 3], "scale": 0.25},
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / 'it\'s "é" \\n {#1}'
    directory.mkdir()
    write_lines(directory / "boxes.txt", "0.jpg 10 10 50 60", "1.jpg 5 5 20 20")
    write_sources(directory)
    for name, joints in {"COCO": 17, "MPI": 16}.items():
        records = [people(crowd(np.random.default_rng(0), 2, joints), dataset=name)] * 3
        write_records(directory / name.lower().replace("mpi", "mpii"), *records)
    for source, name, joints in [("single", "MPI", 16), ("flic", "FLIC", 9)]:
        metadata = people(crowd(np.random.default_rng(0), 2, joints), dataset=name)
        (planes,) = read_lmdb_planes(write_records(directory / f"{source}_with_masks", metadata))
        write_lmdb(directory / source, [serialize_datum(planes[:4])] * 3)
    lines = (directory / "poses.txt").read_text().splitlines()
    write_lines(directory / "four.txt", *(f"{line} 0,0,0,0,0 0" for line in lines))
    return directory


def load_batches(experiment, split):
    return list(experiment.with_shared_images().loader(split, num_workers=0))


@pytest.mark.parametrize("name", DATASETS)
def test_round_trip_preserves_splits_and_batches(name, directory, tmp_path):
    splits = {"train": None, "val": {"loader": {"batch_size": 3}}, "test": None}
    splits |= {"val_noisy": {"phase": "train"}, "train_still": {"phase": "val"}}
    if "CPM" in DATASETS[name]["type"]:
        splits["test"] = {"phase": "val"}
    order = {"loader": {"shuffle": name == "centernet"}}
    splits = {split: order | (overrides or {}) for split, overrides in splits.items()}
    splits["val"]["loader"] |= order["loader"]
    mapping = {"dataset": DATASETS[name], **splits}
    experiment = tpd.experiment_from(mapping, directory)
    text, _ = export_prototxt(experiment, tmp_path / "net.prototxt")
    reimported = import_prototxt(tmp_path / "net.prototxt", tmp_path / "again.yaml").experiment
    assert set(reimported.splits) == set(splits)
    for split in splits:
        assert are_equal(load_batches(reimported, split), load_batches(experiment, split)), split
    assert (
        export_prototxt(reimported, split="val").text
        == export_prototxt(experiment, split="val").text
    )
    stages = [
        layer.get_fields("include")[0].get_fields("stage")
        for layer in parse_prototxt(text, "").fields
    ]
    assert [bool(stage) for stage in stages] == [False, False, True, True, True]


@pytest.mark.parametrize("name", ["openpose_coco", "openpose_mpii", "heatmap_flic"])
def test_recipe_round_trip_preserves_settings(name, tmp_path):
    experiment = tpd.load_experiment(ROOT / f"configs/{name}.yaml")
    _, notes = export_prototxt(experiment, tmp_path / "net.prototxt")
    reimported = import_prototxt(tmp_path / "net.prototxt", tmp_path / "again.yaml").experiment
    assert reimported.splits == experiment.splits
    if name == "heatmap_flic":  # Caffe needs an explicit directory
        experiment = experiment.with_overrides(
            {"root_img_dir": experiment.settings().source.parent}
        )
    assert reimported.settings("train") == experiment.settings("train")
    assert reimported.settings("val").phase == "val"
    assert notes == ["train: Caffe does not shuffle, so shuffle the source itself"]


@pytest.mark.parametrize(
    ("dataset", "changes"),
    [
        (CPM, {"labels": "corrected", "color": "rgb", "meta": True, "pixel_std": [0.5]}),
        (CPM, {"skeleton": {"joints": ["nose"]}, "augment": ["Blur"]}),
        (CPM, {"loader.shuffle": True, "loader.drop_last": True}),
        (CPM, {"type": "CPMDataset"}),
        (CPM, {"scale_by": "image"}),
        (SINGLE, {"num_parts": 17, "scale_by": "longer_side"}),
        (HEATMAP, {"source": "set.json"}),
        (CPM, {"phase": "test", "transform_body_joint": False}),
        (HEATMAP, {"label_width": 32}),
        (HEATMAP, {"multfact": 2.5, "exif": False, "skeleton": "coco", "color": "bgr"}),
        (CENTERNET, {"radius": "paper", "flip_prob": 0.5, "scale_max": 2, "landmarks": True}),
        (CENTERNET, {"source": "set.json"}),
        (DATUM, {"pixel_mean": [0.5]}),
    ],
)
def test_unsupported_settings_are_all_reported(dataset, changes, directory, tmp_path):
    experiment = tpd.experiment_from({"dataset": dataset}, directory, changes)
    with pytest.raises(tpd.ConfigError) as error:
        export_prototxt(experiment, tmp_path / "net.prototxt")
    named = {line.partition(":")[0] for line in str(error.value).splitlines()[:-1]}
    assert named == {f"train.{key}" for key in changes}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "message"),
    [("records", "have 5 planes"), ("poses.txt", "line 1: .* exactly four fields")],
)
def test_source_unsupported_by_caffe_is_rejected(directory, source, message):
    with pytest.raises(tpd.ConfigError, match=rf"train\.source: .*{message}"):
        export_prototxt(directory / source)


def test_database_with_custom_skeleton_is_rejected(directory, tmp_path):
    shutil.copytree(directory / "records", tmp_path / "records")
    write_lines(tmp_path / "records/skeleton.yaml", "joints: [a, b]")
    with pytest.raises(tpd.ConfigError, match=r"train\.skeleton"):
        export_prototxt(tmp_path / "records")


def test_command_prints_layer_and_omitted_settings(directory):
    changes = ["stride=4", "num_workers=2", "shuffle=false", "seed=3"]
    result = CliRunner().invoke(app, ["export-prototxt", str(directory / "coco"), "-", *changes])
    assert parse_prototxt(result.stdout, "").fields[0].get_fields("type")[0].tokens == (
        '"CPMData"',
    )
    noted = [line.split(": ")[2] for line in result.stderr.splitlines()]
    assert noted == ["stride", "loader.num_workers", "seed"]


def test_source_or_setting_as_output_is_rejected(directory):
    source = str(directory / "boxes.txt")
    for out, message in ((source, "is an input"), ("stride=2", "looks like a setting")):
        result = CliRunner().invoke(app, ["export-prototxt", source, out, "--overwrite"])
        assert message in str(result.exception)


@pytest.mark.slow
def test_caffe_batches_equal_exported_and_imported_layers(caffe_bin, directory, tmp_path):
    # Its planes are raw, and Caffe's JPEG decoder differs from ours.
    dataset = DATASETS["datum"] | {"source": "records", "mean_value": 2.5}
    mapping = {"dataset": dataset, "val": None, "loader": {"batch_size": 2}}
    experiments = {"exported": tpd.experiment_from(mapping, directory)}
    text, _ = export_prototxt(experiments["exported"], tmp_path / "exported")
    moved = text.replace("batch_size", "scale: 2 batch_size")
    old = moved.replace("layer {", "layers {").replace('"Data"', "DATA")
    for name, net in {"ignored": moved, "upgraded": old}.items():
        write_lines(tmp_path / name, net)
        experiments[name] = import_prototxt(tmp_path / name, tmp_path / f"{name}.yaml").experiment
    jobs = {name: real_caffe.make_net_job(tmp_path / name, 2) for name in experiments}
    for name, steps in real_caffe.run_jobs(caffe_bin, jobs, tmp_path).items():
        for blobs, batch in zip(steps, load_batches(experiments[name], "val")[:2], strict=True):
            np.testing.assert_array_equal(blobs["data"], batch.data, name)
            np.testing.assert_array_equal(blobs["label"], batch.label, name)


def test_overwrite_replaces_only_previous_export(directory, tmp_path):
    experiment = tpd.experiment_from({"dataset": DATUM, "train": None, "val": None}, directory)
    for _ in range(2):
        text, _ = export_prototxt(experiment, tmp_path / "net", overwrite=True)
    net = write_lines(tmp_path / "net", text, 'layer {\n  name: "conv1"\n  type: "ReLU"\n}')
    with pytest.raises(tpd.ConfigError, match="never overwritten"):
        export_prototxt(experiment, net, overwrite=True)
    assert "conv1" in net.read_text()


@pytest.mark.slow
def test_caffe_selects_one_layer_per_phase_and_stage(caffe_bin, directory, tmp_path):
    sizes = {"train": 1, "val": 2, "test": 3, "test_more": 4, "train_more": 5}
    splits = {split: {"loader": {"batch_size": size}} for split, size in sizes.items()}
    net = tmp_path / "net.prototxt"
    export_prototxt(tpd.experiment_from({"dataset": DATUM, **splits}, directory), net)
    jobs = {
        split: real_caffe.make_net_job(net, 1, "TRAIN" if "train" in split else "TEST", [split])
        for split in sizes
    }
    jobs["no stage"] = real_caffe.make_net_job(net, 1)
    results = real_caffe.run_jobs(caffe_bin, jobs, tmp_path)
    assert {name: len(blobs["data"]) for name, (blobs,) in results.items()} == sizes | {
        "no stage": 2
    }


def test_centernet_validation_layer_omits_training_augmentation(directory):
    changes = {"max_rotate_degree": 30, "flip_prob": 0.5}
    augmented, default = (
        tpd.experiment_from({"dataset": CENTERNET | settings, "val": {}}, directory)
        for settings in (changes, {})
    )
    assert export_prototxt(augmented).text == export_prototxt(default).text
