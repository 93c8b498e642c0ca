import json
import os
import pickle
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset
from typer.testing import CliRunner

import torchpose_data as tpd
from tests.support.directories import read_files
from tests.support.export_cases import (
    BATCH,
    CASES,
    FORMATS,
    assert_blobs_equal,
    load_samples,
    make_experiment,
    stack_samples,
)
from tests.support.synthetic import COUNT
from torchpose_data.caffe.formats.exports import hdf5
from torchpose_data.cli.main import app
from torchpose_data.tools.factory import open_experiment

FULL_IMAGES = {"dataset.phase": "test", "batch_size": 1}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("options", [*({"format": name} for name in FORMATS), {"gzip": True}])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_export_equals_loader_samples(sources, out, monkeypatch, case, options):
    monkeypatch.setattr(hdf5, "FILE_BYTES", 200_000)
    experiment = make_experiment(case, sources)
    tpd.export(experiment, out, samples=2 * COUNT + 3, show=False, **options)
    expected = load_samples(experiment, CASES[case][1], 2 * COUNT + 3)
    stored = pickle.loads(pickle.dumps(tpd.read_export(out)))
    assert_blobs_equal(stored, expected)
    order = [9, 0, 1, -1, 2]
    (batch,) = DataLoader(stored, batch_sampler=[order])
    assert_blobs_equal([batch], [stack_samples([expected[index] for index in order])])


@pytest.mark.parametrize(
    "settings",
    [
        {"num_workers": 2},
        {"drop_last": True},
        {"shuffle": False},
        {"seed": 6},
        {"color": "rgb", "pixel_mean": [0.4, 0.5, 0.6]},
        {"device": "cpu", "channels_last": True},
        {"augment": [{"InvertImg": {"p": 0.5}}]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_are_applied_and_recorded(sources, tmp_path, settings):
    experiment = make_experiment("coco", sources, **settings)
    first = tpd.export(experiment, tmp_path / "first", samples=16, show=False)
    repeated = tpd.export(
        first.path / "experiment.yaml", tmp_path / "again", samples=16, show=False
    )
    expected = load_samples(experiment, CASES["coco"][1], 16)
    assert_blobs_equal(tpd.read_export(first.path), expected)
    assert_blobs_equal(tpd.read_export(repeated.path), expected)
    assert tpd.read_export(first.path).manifest.seed == settings.get("seed", 5)


def test_cuda_experiment_exports_without_gpu(sources, out):
    tpd.export(make_experiment("coco", sources, device="cuda:7"), out, show=False)
    on_cpu = make_experiment("coco", sources, device="cpu")
    assert_blobs_equal(tpd.read_export(out), load_samples(on_cpu, CASES["coco"][1], COUNT))


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({}, COUNT),
        ({"drop_last": True}, 6),
        ({"endless": True}, COUNT),
        ({"batch_size": 20}, COUNT),
    ],
)
@pytest.mark.parametrize("format", FORMATS)
def test_default_is_one_epoch(sources, out, format, settings, count):
    tpd.export(make_experiment("boxes", sources, **settings), out, format=format, show=False)
    assert len(list(tpd.read_export(out))) == count


def test_meta_is_written_with_blobs(sources, out):
    experiment = make_experiment("annotations", sources, meta=True, batch_size=COUNT)
    tpd.export(experiment, out, samples=5, show=False)
    _, meta = next(iter(experiment.loader()))
    rows = [json.loads(line) for line in (out / "meta.jsonl").read_text().splitlines()]
    for key, column in meta._asdict().items():
        assert [row[key] for row in rows] == column[:5].tolist()
    assert list(tpd.read_export(out)[0]) == ["data", "label"]


@pytest.mark.parametrize("format", ["lmdb", "binaryproto"])
def test_full_images_keep_their_sizes(sources, out, format):
    experiment = make_experiment(
        "coco", sources, **FULL_IMAGES, **{"dataset.source": sources / "records"}
    )
    tpd.export(experiment, out, format=format, show=False)
    expected = load_samples(experiment, {"data": (5,), "label": ()}, COUNT)
    assert len({sample["label"].shape for sample in expected}) > 1
    assert_blobs_equal(tpd.read_export(out), expected)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"dtype": "float16"}, {}, "dtype"),
        ({"rank": 1, "world_size": 2}, {}, "world_size"),
        (FULL_IMAGES | {"crop_size": 0}, {}, "in sample 1 .* batch_size=1"),
        ({}, {"format": "leveldb"}, "format: .*'hdf5'"),
        ({}, {"format": "lmdb", "gzip": True}, "gzip"),
        ({}, {"format": "binaryproto", "caffe_path": "/data"}, "caffe_path"),
        ({}, {"caffe_path": "/my data"}, "space"),
        ({}, {"samples": 0}, "samples"),
        ({}, {"samples": 1.5}, "samples"),
        ({}, {"samples": 10**7 + 1, "format": "lmdb"}, "samples: .*10,000,000"),
        ({}, {"split": "holdout"}, "holdout"),
        ({"batch_size": 2**20}, {}, "batch_size"),
    ],
)
def test_invalid_options_are_rejected_without_output(sources, tmp_path, settings, options, message):
    experiment = make_experiment("datum", sources, **settings | {"shuffle": False})
    with pytest.raises(tpd.ConfigError, match=message):
        tpd.export(experiment, tmp_path / "new" / "out", show=False, **options)
    assert not list(tmp_path.iterdir())


def test_space_in_hdf5_path_is_rejected_before_opening_data(tmp_path):
    with pytest.raises(tpd.ConfigError, match=r"my data.*space.*lmdb"):
        tpd.export(make_experiment("coco", tmp_path), tmp_path / "my data" / "out")


def test_replacing_export_requires_overwrite(sources, out):
    tpd.export(make_experiment("coco", sources), out, format="lmdb", show=False)
    before = read_files(out)
    with pytest.raises(tpd.ConfigError, match="overwrite"):
        tpd.export(make_experiment("boxes", sources), out, show=False)
    assert read_files(out) == before
    tpd.export(make_experiment("boxes", sources), out, overwrite=True, show=False)
    assert "centermap" in tpd.read_export(out)[0]
    assert not (out / "label").exists()


def test_export_does_not_replace_its_source(sources, out):
    shutil.copytree(sources / "datums", out)
    with pytest.raises(tpd.ConfigError, match="contains the input"):
        tpd.export(open_experiment(out, ["num_workers=0"]), out, overwrite=True, show=False)
    assert os.listdir(out) == ["data.mdb"]


def test_export_does_not_replace_source_of_other_split(sources, out):
    tpd.export(make_experiment("datum", sources), out, format="lmdb", show=False)
    experiment = make_experiment("datum", sources, **{"test.source": out / "data"})
    with pytest.raises(tpd.ConfigError, match="contains the input"):
        tpd.export(experiment, out, split="train", overwrite=True, show=False)


def test_invalid_sample_is_rejected_without_output(sources, tmp_path):
    copy = shutil.copytree(sources, tmp_path / "sources")
    (copy / "5.jpg").unlink()
    with pytest.raises(tpd.DataError, match=r"poses\.txt, line 6"):
        tpd.export(make_experiment("heatmap", copy, shuffle=False), tmp_path / "out", show=False)
    assert os.listdir(tmp_path) == ["sources"]


@pytest.mark.parametrize("options", [*({"format": name} for name in FORMATS), {"gzip": True}])
def test_size_estimate_is_within_20_percent(sources, out, monkeypatch, options):
    experiment = make_experiment("coco", sources)
    size = tpd.export(experiment, out, samples=60, show=False, **options).size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0.8 * size))
    with pytest.raises(OSError, match="not enough space"):
        tpd.export(experiment, out, samples=60, overwrite=True, show=False, **options)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.2 * size))
    tpd.export(experiment, out, samples=60, overwrite=True, show=False, **options)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
def test_memory_is_independent_of_sample_count(sources, out, format):
    experiment = make_experiment("coco", sources)
    tpd.export(experiment, out, format=format, show=False)  # imports and compiles
    tracemalloc.start()
    report = tpd.export(experiment, out, format=format, samples=600, overwrite=True, show=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < report.size / 10


def test_command_reports_size_and_shapes(sources, out):
    arguments = [sources / "coco", out, "batch_size=2", "num_workers=0", "--format", "lmdb"]
    result = CliRunner().invoke(app, ["export", *map(str, arguments), "--samples", "3"])
    assert result.exit_code == 0
    assert "writing about 12.7MB" in result.stderr
    assert "3/3" in result.stderr
    assert "data: 2 x 6 x 368 x 368\n  label: 2 x 114 x 46 x 46" in result.stdout
    assert not tpd.read_export(out)[2]["data"][3:].any()


@pytest.mark.parametrize("case", CASES)
def test_to_blobs_equals_export(sources, case):
    experiment = make_experiment(case, sources)
    expected = stack_samples(load_samples(experiment, CASES[case][1], BATCH))
    loader = experiment.loader(meta=True, channels_last=True)
    blobs = tpd.to_blobs(next(iter(loader)), ConcatDataset([Subset(loader.dataset, [0])]))
    assert_blobs_equal([blobs], [expected])
    assert all(type(blob) is np.ndarray and blob.flags.c_contiguous for blob in blobs.values())


def test_to_blobs_rejects_invalid_batch_or_dataset(sources):
    dataset = make_experiment("coco", sources).dataset()
    for batch, actual in [(dataset[0], "one sample"), (torch.zeros(1, 3, 8, 8), "Tensor")]:
        with pytest.raises(tpd.ConfigError, match=actual):
            tpd.to_blobs(batch, dataset)
    with pytest.raises(tpd.ConfigError, match=r"dataset: expected .* got None"):
        tpd.to_blobs(next(iter(DataLoader(dataset))), None)
