"""Datasets give the same samples from archives, URLs and encoded bytes as from files."""

import json
import multiprocessing
import os
import pickle
import shutil
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import torchpose_data as tpd
from tests.support.annotation_files import NAMES, make_coco_object
from tests.support.servers import serve_http
from tests.support.synthetic import (
    PAWS,
    are_equal,
    make_texture,
    open_dataset,
    save,
    write_coco,
    write_lines,
    write_sources,
)
from torchpose_data.cli.main import app
from torchpose_data.images.files import open_image
from torchpose_data.images.reader import ImageReader
from torchpose_data.images.settings import ImageSettings
from torchpose_data.sources.validation import validate_record

COUNT = 12
SIZE = (400, 480)
INDEXES_ONLY = {"memory_limit_gb": 0.5 * 3 * COUNT * SIZE[0] * SIZE[1] / 1e9}
FAST_RETRIES = {"retries": 0}


def pack_directory(directory, path, method=zipfile.ZIP_STORED, prefix=""):
    files = sorted(file for file in directory.rglob("*") if file.is_file())
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", method) as archive:
            for file in files:
                archive.write(file, prefix + file.relative_to(directory).as_posix())
    else:
        with tarfile.open(path, "w") as archive:
            for file in files:
                archive.add(file, prefix + file.relative_to(directory).as_posix())
    return path


def write_photographs(directory):
    """COUNT JPEGs, each with one small instance. Returns the COCO file."""
    rng = np.random.default_rng(0)
    images = [make_texture(rng, *SIZE) for _ in range(COUNT)]
    keypoints = [210, 190, 2, 230, 200, 2, 220, 215, 2]
    objects = [make_coco_object(100 + i, (200, 180, 40, 40), keypoints) for i in range(COUNT)]
    return write_coco(directory, images, objects, suffix="jpg")


@pytest.fixture
def annotations(tmp_path):
    return write_photographs(tmp_path / "set")


def open_top_down(source, **settings):
    return tpd.TopDownDataset(source, crop_size=64, **settings)


def load_epochs(dataset, epoch_count=2, **options):
    loader = tpd.make_loader(dataset, **{"batch_size": 4, "num_workers": 0} | options)
    return [[[tensor.clone() for tensor in batch] for batch in loader] for _ in range(epoch_count)]


def assert_same_samples(actual, expected, **options):
    assert are_equal(load_epochs(actual, **options), load_epochs(expected))


@pytest.mark.parametrize("kind", ["cpm", "heatmap", "centernet", "top_down", "single"])
def test_every_dataset_reads_archives_and_urls(tmp_path, http_server, kind):
    directory = write_sources(tmp_path / "set")
    expected = open_dataset(kind, directory)
    archive = pack_directory(directory, tmp_path / "a.zip", zipfile.ZIP_DEFLATED, "top/")
    for images in (archive, f"{http_server.url}/set"):
        assert_same_samples(open_dataset(kind, directory, images=images), expected)


@pytest.mark.parametrize("settings", [{}, INDEXES_ONLY, {"val_fraction": 0.3}], ids=str)
@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
def test_local_and_remote_archives_equal_files(annotations, tmp_path, http_server, name, settings):
    pack_directory(annotations.parent, tmp_path / name)
    expected = open_top_down(annotations, **settings)
    for images in (tmp_path / name, f"{http_server.url}/{name}"):
        assert_same_samples(open_top_down(annotations, images=images, **settings), expected)


def test_shards_for_one_source_and_for_each_of_two(annotations, tmp_path):
    shards = [tmp_path / f"{index}.tar" for index in range(3)]
    for index, shard in enumerate(shards):
        with tarfile.open(shard, "w") as archive:
            for image in range(index, COUNT, 3):
                archive.add(annotations.parent / f"{image}.jpg", f"{image}.jpg")
    for images in (shards, tmp_path / "*.tar"):
        assert_same_samples(open_top_down(annotations, images=images), open_top_down(annotations))
    expected = open_top_down([annotations] * 2)
    for images in (shards, [shards], [shards, None]):
        assert_same_samples(open_top_down([annotations] * 2, images=images), expected)


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=pytest.mark.slow) for m in ("spawn", "forkserver"))]
)
@pytest.mark.parametrize("backend", ["http", "s3"])
def test_workers_read_remote_annotations_and_images(request, tmp_path, backend, method):
    if backend == "s3":
        directory, url, options = request.getfixturevalue("s3_bucket")
    else:
        directory, url, options = tmp_path, request.getfixturevalue("http_server").url, {}
    path = write_photographs(directory / "set")
    pack_directory(path.parent, directory / "a.tar")
    sources = [f"{url}/set/{path.name}"] * 2
    dataset = open_top_down(
        sources, images=[None, f"{url}/a.tar"], storage_options=options, **INDEXES_ONLY
    )
    context = multiprocessing.get_context(method)
    options = {"num_workers": 2, "multiprocessing_context": context}
    assert_same_samples(dataset, open_top_down([path] * 2), **options)


def test_ranks_get_the_same_shards_from_a_remote_archive(annotations, tmp_path, http_server):
    pack_directory(annotations.parent, tmp_path / "a.zip")
    datasets = (
        open_top_down(annotations, images=f"{http_server.url}/a.zip"),
        open_top_down(annotations),
    )
    for rank in range(2):
        assert are_equal(*(load_epochs(item, rank=rank, world_size=2) for item in datasets))


def test_openpose_masks_from_an_archive(shared, tmp_path):
    directory = shared / "coco/openpose"
    archive = pack_directory(directory / "mask2014", tmp_path / "masks.zip", prefix="mask2014/")
    actual, expected = (
        tpd.CPMDataset(directory / "COCO.json", images=shared / "coco", masks=masks, crop_size=64)
        for masks in (archive, directory / "mask2014")
    )
    assert_same_samples(actual, expected)


def test_loader_state_from_files_resumes_from_an_archive(annotations, tmp_path):
    loader = tpd.make_loader(open_top_down(annotations), batch_size=4, num_workers=0)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    dataset = open_top_down(
        annotations, images=pack_directory(tmp_path / "set", tmp_path / "a.zip")
    )
    resumed = tpd.make_loader(dataset, batch_size=4, num_workers=0)
    resumed.load_state_dict(state)
    assert are_equal(list(resumed), list(batches))


@pytest.mark.parametrize("images", ["set", "a.zip"])
def test_indexed_jpeg_costs_one_request_for_the_rows_of_the_crop(
    annotations, tmp_path, http_server, images
):
    pack_directory(annotations.parent, tmp_path / "a.zip")
    dataset = open_top_down(annotations, images=f"{http_server.url}/{images}", **INDEXES_ONLY)
    load_epochs(dataset, 1)
    http_server.requests.clear()
    load_epochs(dataset, 1)
    assert len(http_server.requests) == COUNT
    file_bytes = sum(file.stat().st_size for file in annotations.parent.glob("*.jpg"))
    assert sum(request.byte_count for request in http_server.requests) < 0.35 * file_bytes


def test_requests_of_later_batches_are_made_ahead(annotations, http_server):
    dataset = open_top_down(annotations, images=f"{http_server.url}/set")
    barrier = threading.Barrier(COUNT, timeout=60)

    def wait_for_all_requests(path):
        barrier.wait()

    http_server.get_fault = wait_for_all_requests
    load_epochs(dataset, 1)
    assert not barrier.broken


def test_cache_dir_keeps_encoded_bytes(annotations, tmp_path, http_server):
    settings = {"cache_dir": tmp_path / "cache", "memory_limit_gb": 0}
    expected = load_epochs(open_top_down(annotations))
    dataset = open_top_down(annotations, images=f"{http_server.url}/set", **settings)
    assert are_equal(load_epochs(dataset, num_workers=2), expected)
    http_server.requests.clear()
    shutil.copy(annotations.parent / "1.jpg", annotations.parent / "0.jpg")
    assert are_equal(load_epochs(dataset, num_workers=2), expected)
    assert not http_server.requests

    dataset = open_top_down(annotations, images=f"{http_server.url}/set", **settings)
    assert_same_samples(dataset, open_top_down(annotations))
    assert [request.path for request in http_server.requests if request.byte_count > 1] == [
        "/set/0.jpg"
    ]


@pytest.mark.parametrize("settings", [INDEXES_ONLY, {"memory_limit_gb": 0}], ids=str)
def test_object_that_changes_during_a_run_raises(annotations, http_server, settings):
    dataset = open_top_down(annotations, images=f"{http_server.url}/set", **settings)
    load_epochs(dataset, 1, num_workers=1)
    shutil.copy(annotations.parent / "1.jpg", annotations.parent / "0.jpg")
    with pytest.raises(tpd.DataError, match=r"image 100: .*/set/0\.jpg: changed during this run"):
        load_epochs(dataset, 1)


@pytest.mark.parametrize("worker_count", [0, 1])
@pytest.mark.parametrize(
    ("fault", "message"),
    [(404, "no such image"), (403, "denied"), ("stall", "timed out"), ("disconnect", "failed")],
)
def test_fault_names_its_image(annotations, http_server, fault, message, worker_count):
    options = FAST_RETRIES | ({"timeout": 2} if fault == "stall" else {})
    dataset = open_top_down(annotations, images=f"{http_server.url}/set", storage_options=options)
    http_server.get_fault = lambda path: fault if path == "/set/5.jpg" else None
    with pytest.raises(tpd.DataError, match=rf"image 105: .*/set/5\.jpg: .*{message}"):
        load_epochs(dataset, 1, num_workers=worker_count)


@pytest.mark.parametrize("has_remote_root", [False, True])
def test_url_in_an_annotation_file_is_not_contacted(
    annotations, tmp_path, http_server, has_remote_root
):
    content = json.loads(annotations.read_text())
    with serve_http(tmp_path) as other_server:
        content["images"][0]["file_name"] = f"{other_server.url}/set/0.jpg"
        annotations.write_text(json.dumps(content))
        images = f"{http_server.url}/set" if has_remote_root else None
        with pytest.raises(tpd.DataError, match="no such image"):
            open_top_down(annotations, images=images)[0]
        assert not other_server.requests


def test_storage_options_are_never_shown_or_saved(annotations, tmp_path, http_server):
    token = os.urandom(8).hex()
    options = {"headers": {"Authorization": token}}
    settings = {"source": f"{http_server.url}/set/{annotations.name}", "storage_options": options}
    experiment = tpd.experiment_from({"train": {"type": "CPMDataset", "crop_size": 64} | settings})
    dataset = experiment.dataset()
    tpd.export(experiment, tmp_path / "export", samples=2, show=False)
    with pytest.raises(tpd.ConfigError) as caught:
        open_top_down(annotations, storage_options=token)
    visible_values = [
        dataset,
        dataset.settings,
        vars(dataset.settings),
        dataset.describe(),
        caught.value,
    ]
    assert token not in repr([*visible_values, experiment.as_mapping(), tpd.make_loader(dataset)])
    files = [file for file in (tmp_path / "export").rglob("*") if file.is_file()]
    assert files
    assert not any(token.encode() in file.read_bytes() for file in files)
    assert {request.headers["Authorization"] for request in http_server.requests} == {token}


def test_storage_options_without_a_url_are_rejected(annotations):
    with pytest.raises(tpd.ConfigError, match="storage_options: applies only to a URL"):
        open_top_down(annotations, storage_options={"anon": True})


def write_yolo_export(directory):
    rng = np.random.default_rng(0)
    for split, count in (("train", 4), ("valid", 2)):
        (directory / split / "labels").mkdir(parents=True)
        for index in range(count):
            save(directory / split / f"images/{index}.jpg", make_texture(rng, 96, 128))
            row = f"0 0.5 0.5 0.4 0.4 0.4{index} 0.4 2 0.5 0.6 2 0.6 0.5 2"
            write_lines(directory / split / f"labels/{index}.txt", row)
    lines = ["train: ../train/images", "val: ../valid/images", "names: [cat]", "kpt_shape: [3, 3]"]
    write_lines(directory / "data.yaml", *lines, f"kpt_names: {NAMES}")
    return {"train": directory, "val": directory}


def write_roboflow_coco_export(directory):
    paths = {}
    for phase, split, count in (("train", "train", 4), ("val", "valid", 2)):
        images = [make_texture(np.random.default_rng(count + i), 96, 128) for i in range(count)]
        objects = [make_coco_object(100 + i, (9, 9, 50, 50), [20, 20, 2] * 3) for i in range(count)]
        path = write_coco(directory / split, images, objects, suffix="jpg")
        paths[phase] = path.rename(path.with_name("_annotations.coco.json"))
    return paths


@pytest.mark.parametrize("prefix", ["", "export/"])
@pytest.mark.parametrize("write_export", [write_yolo_export, write_roboflow_coco_export])
def test_zipped_export_opens_with_its_splits(tmp_path, http_server, write_export, prefix):
    paths = write_export(tmp_path / "set")
    pack_directory(tmp_path / "set", tmp_path / "a.zip", zipfile.ZIP_DEFLATED, prefix)
    for phase, path in paths.items():
        expected = open_top_down(path, phase=phase)
        for source in (tmp_path / "a.zip", f"{http_server.url}/a.zip", f"{http_server.url}/set"):
            assert_same_samples(open_top_down(source, phase=phase), expected)


def test_zipped_deeplabcut_project(tmp_path, shared):
    project = shared / "datasets/mice"
    shutil.make_archive(tmp_path / "a", "zip", project.parent, project.name)
    expected = open_top_down(project, val_fraction=0.2, phase="val")
    assert_same_samples(open_top_down(tmp_path / "a.zip", val_fraction=0.2, phase="val"), expected)


def test_commands_take_archives_and_urls(annotations, tmp_path, http_server):
    pack_directory(annotations.parent, tmp_path / "a.zip")
    url = f"{http_server.url}/set/{annotations.name}"
    for arguments in (
        ["check", url],
        ["check", str(annotations), "--images", f"{http_server.url}/a.zip"],
        ["preview", url, "--images", str(tmp_path / "a.zip"), "-o", str(tmp_path / "a.png")],
        ["build", url, str(tmp_path / "remote"), "--storage-options", "{retries: 0}"],
        ["build", str(annotations), str(tmp_path / "local")],
    ):
        result = CliRunner().invoke(app, arguments)
        assert result.exit_code == 0, result.exception
    databases = (tpd.CPMLmdbDataset(tmp_path / name, crop_size=64) for name in ("remote", "local"))
    assert_same_samples(*databases)


def test_image_dataset_reads_an_archive(annotations, tmp_path):
    like = tpd.CPMDataset(annotations, crop_size=64)
    archive = pack_directory(annotations.parent, tmp_path / "a.zip")
    actual, expected = (tpd.ImageDataset(x, like=like) for x in (archive, annotations.parent))
    assert all(torch.equal(a[0], b[0]) for a, b in zip(actual, expected, strict=True))


def test_image_dataset_reads_a_bucket_with_its_options(s3_bucket):
    directory, url, options = s3_bucket
    like = tpd.CPMDataset(write_photographs(directory / "set"), crop_size=64)
    actual = tpd.ImageDataset(f"{url}/set", like=like, storage_options=options)
    expected = tpd.ImageDataset(directory / "set", like=like)
    assert all(torch.equal(a[0], b[0]) for a, b in zip(actual, expected, strict=True))
    assert options["secret"] not in repr(actual) + repr(actual.settings) + str(actual.describe())
    with pytest.raises(tpd.ConfigError, match="storage_options: applies only to a URL"):
        tpd.ImageDataset(directory / "set", like=like, storage_options=options)
    with pytest.raises(tpd.DataError, match=r"a\.mp4: a video must be a local file"):
        tpd.ImageDataset(f"{url}/a.mp4", like=like, storage_options=options)


KEYPOINTS = np.array([[[210.0, 190, 2], [230, 200, 2], [0, 0, 0]]])


class LazyColumn:
    """Behaves as a Hugging Face image column with `decode=False`."""

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return {"bytes": self.paths[index].read_bytes(), "path": None}


class CustomSource(tpd.Source):
    skeleton = PAWS

    def __init__(self, paths, load):
        self.paths = paths
        self.load = load

    def __len__(self):
        return len(self.paths)

    def record(self, i):
        return tpd.Record(self.load(self.paths[i]), tpd.Instances(KEYPOINTS))


def read_rgb(path):
    return open_image(path).pixels()[..., ::-1]


LOADERS = [str, Path.read_bytes, read_rgb]


@pytest.fixture
def paths(annotations):
    return [annotations.parent / f"{index}.jpg" for index in range(COUNT)]


def from_images(images, count=COUNT):
    return tpd.Annotations.from_arrays(images, [KEYPOINTS] * count, PAWS)


def test_from_arrays_takes_encoded_bytes(paths):
    expected = open_top_down(from_images(paths))
    contents = [path.read_bytes() for path in paths]
    for images in (contents, map(memoryview, contents), LazyColumn(paths)):
        assert_same_samples(open_top_down(from_images(images), **INDEXES_ONLY), expected)
    assert len(pickle.dumps(from_images(LazyColumn(paths)))) < sum(map(len, contents)) / 4


def test_invalid_bytes_are_named():
    with pytest.raises(tpd.DataError, match=r"images\[0\]: not an image"):
        from_images([b"text"], 1)


def test_two_lists_of_bytes_are_distinct_images(paths):
    halves = [[path.read_bytes() for path in half] for half in (paths[:6], paths[6:])]
    splits = {
        split: {"source": from_images(half, 6)}
        for split, half in zip(("train", "val"), halves, strict=True)
    }
    assert len(tpd.experiment_from({"dataset": {"type": "TopDownDataset"}} | splits).dataset("val"))


@pytest.mark.parametrize("load", LOADERS)
def test_custom_source_equals_annotations_alone_and_mixed(paths, load):
    source = CustomSource(paths, load)
    assert_same_samples(open_top_down(source), open_top_down(from_images(paths)))
    other = from_images(paths[:3], 3)
    expected = open_top_down([other, from_images(paths)], source_weights=[1, 1])
    assert_same_samples(open_top_down([other, source], source_weights=[1, 1]), expected)


@pytest.mark.parametrize("load", LOADERS[:2])
def test_custom_source_is_cached(paths, monkeypatch, load):
    dataset = open_top_down(CustomSource(paths, load))
    expected = load_epochs(dataset, 1)
    monkeypatch.setattr("simplejpeg.decode_jpeg", None)
    assert are_equal(load_epochs(dataset, 1), expected)


@pytest.mark.parametrize("load", LOADERS[:2])
def test_val_fraction_splits_a_custom_source_and_keeps_copies_together(paths, load):
    source = CustomSource(paths * 2, load)
    train, val = (
        {meta.image_id for _, meta in open_top_down(source, val_fraction=0.3, phase=x, meta=True)}
        for x in ("train", "val")
    )
    assert sorted([*train, *val]) == list(range(2 * COUNT))
    assert val
    assert {index % COUNT for index in train}.isdisjoint(index % COUNT for index in val)


def test_mosaic_from_remote_images_equals_files(annotations, http_server):
    actual, expected = (
        tpd.InstanceDataset(annotations, images=images, crop_size=64, **INDEXES_ONLY)
        for images in (f"{http_server.url}/set", None)
    )
    assert_same_samples(actual, expected)


def test_custom_source_derives_its_box_from_labelled_joints_only(paths):
    source = CustomSource(paths, str)
    record = validate_record(source.record(0), 0, source, ImageReader(ImageSettings()))
    assert record.instances.boxes.tolist() == [[210, 190, 230, 200]]
