import os
import random
import subprocess

import cv2
import numpy as np
import pytest

from tests.support.datum_message import BlobProto, Datum
from tests.support.synthetic import linux_only
from torchpose_data.caffe.formats.blob_file import read_blob, write_blob
from torchpose_data.caffe.formats.mean_file import (
    read_mean_image,
    read_video_means,
    write_mean_image,
    write_video_means,
)
from torchpose_data.core.errors import DataError

ARRAY = np.random.default_rng(0).uniform(0, 255, (2, 3, 4, 5)).astype(np.float32)
VALUES = ARRAY.ravel().tolist()
SHAPE = {"shape": {"dim": ARRAY.shape}}
LEGACY = {"num": 2, "channels": 3, "height": 4, "width": 5}


def serialize_blob(**fields):
    return BlobProto(**fields).SerializeToString()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "blob.binaryproto"


def test_written_bytes_equal_protobuf(file):
    write_blob(file, np.asfortranarray(ARRAY, np.float64))
    assert file.read_bytes() == serialize_blob(data=VALUES, **SHAPE)
    write_blob(file, ARRAY, legacy_shape=True)
    assert file.read_bytes() == serialize_blob(data=VALUES, **LEGACY)


ENCODINGS = {
    "shape": serialize_blob(data=VALUES, diff=VALUES[::-1], **SHAPE),
    "legacy": serialize_blob(data=VALUES, **LEGACY),
    "double": serialize_blob(double_data=VALUES, **SHAPE),
    "split": serialize_blob(data=VALUES[:7]) + serialize_blob(data=VALUES[7:], **SHAPE),
    "unpacked": b"".join(b"\x2d" + value.tobytes() for value in ARRAY.flat)
    + serialize_blob(**SHAPE),
    "unpacked doubles": b"".join(b"\x41" + np.float64(value).tobytes() for value in VALUES)
    + b"\x3a\x08\x08\x02\x08\x03\x08\x04\x08\x05",
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_all_valid_encodings_read_equal(encoding, file):
    file.write_bytes(ENCODINGS[encoding])
    blob = read_blob(file)
    np.testing.assert_array_equal(blob, ARRAY, strict=True)
    assert blob.flags.writeable


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (32,), (3, 70_000)])
def test_any_shape_round_trips(shape, file):
    array = np.random.default_rng(0).random(shape, np.float32)
    write_blob(file, array)
    np.testing.assert_array_equal(read_blob(file), array, strict=True)


def test_oversized_blob_is_rejected_before_writing(file):
    with pytest.raises(DataError, match="2 GiB"):
        write_blob(file, np.broadcast_to(np.float32(0), (2**29,)))
    assert not file.exists()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_truncated_blob_is_rejected(encoding, file):
    for length in [0, 1, 9, 100, 480]:
        file.write_bytes(ENCODINGS[encoding][:length])
        with pytest.raises(DataError, match=r"blob\.binaryproto: not a valid"):
            read_blob(file)


@pytest.mark.parametrize("read", [read_blob, read_mean_image, read_video_means])
def test_corrupt_blob_returns_array_or_raises_data_error(read, file):
    write_video_means(file, [np.ones((2, 3, 3))])
    samples = [
        file.read_bytes(),
        *ENCODINGS.values(),
        serialize_blob(data=VALUES, shape={"dim": [6, 4, 5]}),
    ]
    rng = random.Random(0)
    error_count = 0
    for _ in range(1000):
        data = bytearray(rng.choice(samples))
        for _ in range(rng.randint(1, 2)):
            data[rng.randrange(-12, 20)] = rng.randrange(256)
        file.write_bytes(data)
        try:
            read(file)
        except DataError:
            error_count += 1
    assert 0 < error_count < 1000


@pytest.mark.parametrize("sizes", [[(4, 5)], [(1, 1)] * 3, [(2, 7), (6, 3), (6, 7)]])
def test_video_means_match_data_heatmap_layout(sizes, file):
    means = [np.random.default_rng(0).random((*size, 3), np.float32) for size in sizes]
    write_video_means(file, means)
    blob = BlobProto.FromString(file.read_bytes())
    assert blob.data[: 2 * blob.num] == np.ravel(sizes).tolist()
    for video, (mean, actual) in enumerate(zip(means, read_video_means(file), strict=True)):
        np.testing.assert_array_equal(actual, mean, strict=True)
        assert actual.flags.c_contiguous
        for (y, x, channel), value in np.ndenumerate(mean):
            index = ((video * 3 + channel) * blob.height + y) * blob.width + x
            assert blob.data[2 * blob.num + index] == value
    with pytest.raises(DataError, match="per-video mean file"):
        read_mean_image(file)


@pytest.mark.parametrize("mean", [ARRAY[0], ARRAY[0, :1], np.full((3, 200, 200), 128, np.float32)])
def test_mean_image_round_trips_and_is_not_video_means(mean, file):
    write_mean_image(file, mean)
    np.testing.assert_array_equal(read_mean_image(file), mean, strict=True)
    with pytest.raises(DataError, match="compute_image_mean"):
        read_video_means(file)


def test_mean_with_nan_is_rejected(file):
    write_mean_image(file, np.full((3, 2, 2), np.nan))
    with pytest.raises(DataError, match="NaN"):
        read_mean_image(file)


PYCAFFE = """
import caffe, numpy as np
from caffe.proto.caffe_pb2 import BlobProto
array = caffe.io.blobproto_to_array(BlobProto.FromString(open("blob.binaryproto", "rb").read()))
open("doubled", "wb").write(caffe.io.array_to_blobproto(2 * array).SerializeToString())
open("datum", "wb").write(caffe.io.array_to_datum(array[0], 7).SerializeToString())
"""


def test_blobs_round_trip_through_pycaffe(caffe_bin, file, tmp_path):
    write_blob(file, ARRAY)
    subprocess.run([caffe_bin / "python", "-c", PYCAFFE], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(read_blob(tmp_path / "doubled"), 2 * ARRAY, strict=True)
    datum = Datum(channels=3, height=4, width=5, label=7, float_data=VALUES[:60])
    assert datum.SerializeToString() == (tmp_path / "datum").read_bytes()


def test_mean_image_equals_compute_image_mean(caffe_bin, file, tmp_path):
    images = ARRAY.astype(np.uint8)
    for i, image in enumerate(images):
        cv2.imwrite(str(tmp_path / f"{i}.png"), image.transpose(1, 2, 0))
    (tmp_path / "list").write_text("0.png 0\n1.png 0\n")
    for tool, *arguments in (
        ["convert_imageset", "./", "list", "db"],
        ["compute_image_mean", "db", "mean"],
    ):
        subprocess.run([caffe_bin / tool, *arguments], cwd=tmp_path, check=True)
    assert np.array_equal(read_mean_image(tmp_path / "mean"), images.mean(axis=0))
    write_mean_image(file, images.mean(axis=0))
    assert file.read_bytes() == (tmp_path / "mean").read_bytes()


@linux_only
def test_pipe_and_device_are_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", "/dev/zero"):
        with pytest.raises(DataError, match="not a regular file"):
            read_blob(path)
