"""Input past a limit is rejected before allocation, and below it memory use is bounded."""

import contextlib
import os
import re
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.annotation_files import make_coco_object
from tests.support.synthetic import (
    linux_only,
    open_dataset,
    people,
    person,
    save,
    write_coco,
    write_lines,
    write_records,
    write_sources,
)
from torchpose_data.caffe.formats.box_list import read_box_list
from torchpose_data.caffe.formats.pose_list import read_pose_list
from torchpose_data.core import limits
from torchpose_data.storage.text.json_file import JsonFile
from torchpose_data.storage.text.yaml_file import read_yaml

resource = pytest.importorskip("resource")
pytestmark = linux_only

BLANK = np.zeros((96, 128, 3), np.uint8)
ANNOTATION = make_coco_object(100, (9, 9, 50, 50), [20, 20, 2] * 3)


@contextlib.contextmanager
def limit_memory(megabytes=150):
    """Allocating more than this raises MemoryError."""
    used_bytes = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    previous_limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + megabytes * 2**20, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, previous_limits)


@contextlib.contextmanager
def expect_rejection(limit):
    """Expect an error whose message states `limit`."""
    errors = tpd.DataError, tpd.ConfigError
    pattern = limit if isinstance(limit, str) else f"{limit:,.0f}|{limit:.0f}"
    with limit_memory(), pytest.raises(errors, match=pattern):
        yield


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    """Sources, with the kernels already compiled, as compilation allocates memory."""
    source_directory = write_sources(tmp_path_factory.mktemp("sources"))
    for kind in ("cpm_lmdb", "cpm", "heatmap", "centernet"):
        open_dataset(kind, source_directory)[0]
    return source_directory


@pytest.fixture
def output_directory(source_directory, tmp_path):
    return tmp_path


def test_memory_limit_raises_memory_error():
    with limit_memory(), pytest.raises(MemoryError):
        np.empty(2**30, np.uint8)


def forge_image_header(suffix, height, width):
    """Return a small file whose header declares this size."""
    data = bytearray(cv2.imencode(suffix, BLANK)[1])
    if suffix == ".jpg":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    else:
        struct.pack_into(">II", data, 16, width, height)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return data


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize(
    ("size", "limit"),
    [
        ((9, 32_001), limits.MAX_IMAGE_SIDE),
        ((12_500, 12_001), limits.MAX_IMAGE_PIXELS),
        ((30_000, 30_000), limits.MAX_IMAGE_PIXELS),
    ],
)
def test_image_size_limit(output_directory, suffix, size, limit):
    (output_directory / "a").write_bytes(forge_image_header(suffix, *size))
    dataset = tpd.CenterNetDataset(write_lines(output_directory / "boxes.txt", "a"))
    with expect_rejection(limit):
        dataset[0]


def test_image_file_size_limit(output_directory):
    (output_directory / "film.mp4").touch()
    os.truncate(output_directory / "film.mp4", 4 * 2**30)
    dataset = tpd.CenterNetDataset(write_lines(output_directory / "boxes.txt", "film.mp4"))
    with expect_rejection(limits.MAX_IMAGE_FILE_BYTES):
        dataset[0]


def test_record_size_limit(output_directory):
    dataset = tpd.CPMLmdbDataset(write_records(output_directory, people([person()], (9, 32_001))))
    with expect_rejection(limits.MAX_IMAGE_SIDE):
        dataset[0]


@pytest.mark.parametrize(
    ("kind", "settings", "limit"),
    [
        ("cpm_lmdb", {"crop_size_x": 8193}, limits.MAX_CROP_SIDE),
        ("heatmap", {"outsize": 10**9}, limits.MAX_CROP_SIDE),
        ("centernet", {"crop_size": 8193}, limits.MAX_CROP_SIDE),
        ("datum", {"crop_size": 8193}, limits.MAX_CROP_SIDE),
        ("cpm", {"crop_size_x": 8192, "crop_size_y": 8192, "stride": 1}, limits.MAX_SAMPLE_VALUES),
        ("centernet", {"crop_size": 512, "num_classes": 60_000}, limits.MAX_SAMPLE_VALUES),
        ("centernet", {"num_classes": 65_537}, limits.MAX_CLASSES),
        ("cpm_lmdb", {"np_in_lmdb": 1025}, limits.MAX_JOINTS),
        ("cpm", {"skeleton": {"joints": [f"j{i}" for i in range(1025)]}}, limits.MAX_JOINTS),
        (
            "cpm",
            {"skeleton": {"joints": ["a", "b"], "limbs": [["a", "b"]] * 4097}},
            limits.MAX_LIMBS,
        ),
        ("cpm_lmdb", {"target_dist": 2000}, limits.MAX_SCALE),
        ("cpm_lmdb", {"target_dist": 1e-4, "resample": "caffe"}, limits.MAX_SCALE),
    ],
    ids=lambda value: str(value)[:30],
)
def test_settings_limits(source_directory, kind, settings, limit):
    with expect_rejection(limit):
        open_dataset(kind, source_directory, **settings)[0]


@pytest.mark.parametrize(
    ("kind", "line", "limit"),
    [
        (tpd.HeatmapDataset, "a.png " + ",".join(["5"] * 2050), limits.MAX_JOINTS),
        (tpd.HeatmapDataset, "a.png 5,2000000", limits.MAX_COORDINATE),
        (tpd.CenterNetDataset, "a.png 1 1 2 2e6", limits.MAX_COORDINATE),
        (tpd.CenterNetDataset, "a.png" + " 1 1 2 2" * 10_001, limits.MAX_OBJECTS_PER_IMAGE),
    ],
    ids=["joints", "a joint", "a box", "boxes"],
)
def test_list_limits(output_directory, kind, line, limit):
    with expect_rejection(limit):
        kind(write_lines(output_directory / "list.txt", line))


@pytest.mark.parametrize(
    ("name", "open_file", "limit"),
    [
        ("a.txt", lambda path, _: tpd.HeatmapDataset(path), "2.5 GiB"),
        ("a.json", lambda path, _: tpd.CPMDataset(path), "2.5 GiB"),
        ("a.yaml", lambda path, _: tpd.CPMDataset(path), "16 MiB"),
        (
            "mean",
            lambda path, directory: open_dataset("heatmap", directory, meanfile=path),
            "2 GiB",
        ),
    ],
)
def test_text_and_mean_file_size_limits(source_directory, output_directory, name, open_file, limit):
    (output_directory / name).write_text("a" * 2**23)
    os.truncate(output_directory / name, 3 * 2**30)
    with expect_rejection(limit):
        open_file(output_directory / name, source_directory)


def open_yolo_dataset(path):
    save(path.with_suffix(".png"), BLANK)
    return tpd.CenterNetDataset(write_lines(path.with_name("data.yaml"), "train: .", "nc: 1"))


def test_yolo_label_file_size_limit(output_directory):
    (output_directory / "a.txt").touch()
    os.truncate(output_directory / "a.txt", 3 * 2**30)
    with expect_rejection("a.txt: larger than 16 MiB"):
        open_yolo_dataset(output_directory / "a.txt")


@pytest.mark.parametrize("create_file", [os.mkfifo, lambda path: os.symlink("/dev/zero", path)])
@pytest.mark.parametrize(
    "read", [JsonFile, read_yaml, read_box_list, read_pose_list, open_yolo_dataset]
)
def test_pipe_or_device_is_rejected_as_text_file(output_directory, create_file, read):
    create_file(output_directory / "a.txt")
    with expect_rejection("a.txt.*a pipe or a device"):
        read(output_directory / "a.txt")


def test_yaml_depth_and_alias_limits(output_directory):
    with expect_rejection(limits.MAX_CONFIG_DEPTH):
        tpd.CPMDataset(write_lines(output_directory / "a.yaml", "names: " + "[" * 40 + "]" * 40))
    alias_lines = [f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]" for i in range(12)]
    with expect_rejection(limits.MAX_CONFIG_NODES):
        tpd.CPMDataset(write_lines(output_directory / "a.yaml", "a0: &a0 [1]", *alias_lines))


def test_object_count_and_polygon_length_limits(output_directory):
    with expect_rejection(limits.MAX_OBJECTS_PER_IMAGE):
        tpd.CPMDataset(write_coco(output_directory, [BLANK], [ANNOTATION] * 10_001))
    zigzag = ANNOTATION | {"keypoints": [0] * 9}
    zigzag["segmentation"] = [[0, 0, 900_000, 5] * 50]
    with expect_rejection(limits.MAX_POLYGON_LENGTH):
        tpd.CPMDataset(write_coco(output_directory, [BLANK], [ANNOTATION, zigzag]))[0]


@pytest.mark.parametrize("scale", [30, 900])
def test_tiny_person_is_upscaled_in_bounded_memory(output_directory, scale):
    """Caffe would resize the whole image: 830 MB at 30-fold."""
    image = np.full((480, 640, 3), 200, np.uint8)
    metadata = people([person(j0=(321, 241))], (480, 640), scale=0.6 / scale)
    dataset = tpd.CPMLmdbDataset(
        write_records(output_directory, metadata, image=image), resample="caffe"
    )
    dataset.replay(0, scale=1 / scale, degrees=30)
    with limit_memory(30):
        data, label = dataset.replay(0, degrees=30)
    assert (data * 256 + 128 == 200).all()
    assert dataset.split_label(label).heatmaps[0].max() > 0.7


def test_large_jpeg_is_decoded_at_reduced_size(output_directory):
    save(output_directory / "a.jpg", np.full((4000, 6000, 3), 255, np.uint8))
    dataset = tpd.CenterNetDataset(write_lines(output_directory / "boxes.txt", "a.jpg 9 9 900 900"))
    with limit_memory(30):
        assert dataset[0].data[:, 90:420].min() == pytest.approx(1)
