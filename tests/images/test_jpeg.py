"""A partial JPEG decode is bit-identical to a full decode, and detectable corruption raises."""

import io
import os
import random
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pytest
import simplejpeg
from PIL import ExifTags, Image

from tests.support.images import read_window
from torchpose_data import DataError
from torchpose_data.core.affine import Affine, Window, resize, rotate, shift
from torchpose_data.images.files import EncodedImage
from torchpose_data.images.jpeg.index import SeekIndex, select_cells
from torchpose_data.images.reader import ImageReader
from torchpose_data.images.settings import ImageSettings

SAMPLING, RESTARTS = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_RST_INTERVAL
SEEKABLE = {
    "4:2:0": [SAMPLING, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420],
    "4:2:2": [SAMPLING, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_422],
    "4:4:0": [SAMPLING, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_440],
    "4:1:1": [SAMPLING, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411],
    "4:4:4": [SAMPLING, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444],
    "restart each MCU": [RESTARTS, 1],
    "restarts": [RESTARTS, 3],
    "rare restarts": [RESTARTS, 14, SAMPLING, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444],
    "optimised": [cv2.IMWRITE_JPEG_OPTIMIZE, 1, cv2.IMWRITE_JPEG_QUALITY, 30],
    "best": [cv2.IMWRITE_JPEG_OPTIMIZE, 1, cv2.IMWRITE_JPEG_QUALITY, 100],
    "grey": [],
    "grey restarts": [RESTARTS, 4],
}
KINDS = SEEKABLE | {"progressive": [cv2.IMWRITE_JPEG_PROGRESSIVE, 1]}
SIZE = (203, 227)
BILINEAR_TAPS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
CORNER = Window(0, 0, 20, 20)


@cache
def encode_jpeg(kind, size=SIZE):
    rng = np.random.default_rng(0)
    image = cv2.resize(rng.integers(0, 200, (40, 30, 3), np.uint8), size[::-1])
    image[::2] += rng.integers(0, 50, image[::2].shape, np.uint8)
    image = image[..., 0] if "grey" in kind else image
    return cv2.imencode(".jpg", image, KINDS[kind])[1].tobytes()


def create_opener(path, **settings):
    """A function that opens `path` with a reader that caches only seek indexes."""
    reader = ImageReader(ImageSettings(**settings))
    return lambda: reader.open(str(path))


def save_jpeg(directory, data, **settings):
    (path := directory / f"photo{len(os.listdir(directory))}.jpg").write_bytes(data)
    return create_opener(path, **settings)


def sample_crop(rng, height, width):
    size = rng.choice([1, 16, 40]), rng.choice([1, 17, 48])
    scale = 2 ** rng.uniform(-1, 2)
    degrees = rng.choice([0, 90, rng.uniform(-180, 180)])
    x, y = (round(rng.uniform(-0.2, 1.2) * side, 1) for side in (width, height))
    matrix = shift(-x, -y).then(resize(scale, scale)).then(rotate(degrees, 0, 0))
    return matrix.then(shift(size[1] / 2, size[0] / 2)), size


def assert_crops_match(open_image, data, round_count, seed=0):
    """Every pixel that a bilinear warp or a window reads equals that of a full decode."""
    rng = random.Random(seed)
    encoded = EncodedImage(data, "x")
    decode_full = cache(encoded.pixels)
    for _ in range(round_count):
        reduction = rng.choice([1, 1, 2, 4, 8]) if encoded.layout.reducible else 1
        expected = decode_full(reduction)
        height, width = expected.shape[:2]
        matrix, size = sample_crop(rng, height, width)
        pixels, left, top = open_image().decode_patch(matrix, size, reduction)
        points = matrix.inverse().points(np.indices(size[::-1]).reshape(2, -1).T)
        taps = (np.floor(points).astype(int)[:, None] + BILINEAR_TAPS).reshape(-1, 2)
        x, y = taps[((taps >= 0) & (taps < (width, height))).all(1)].T
        assert np.array_equal(pixels[y - top, x - left], expected[y, x]), (matrix, size, reduction)
        left, top = rng.randrange(width), rng.randrange(height)
        window = Window(left, top, left + size[1], top + size[0])
        actual = read_window(open_image(), window, reduction)
        assert np.array_equal(actual, expected[top : window.bottom, left : window.right]), (
            window,
            reduction,
        )


@pytest.fixture
def decoded_areas(monkeypatch):
    """The pixel count of each call to libjpeg-turbo."""
    areas = []
    decode = simplejpeg.decode_jpeg

    def record_area(*arguments, buffer, **options):
        areas.append(buffer.size // 3)
        return decode(*arguments, buffer=buffer, **options)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", record_area)
    return areas


@pytest.mark.parametrize("kind", KINDS)
def test_full_decode_matches_opencv(kind):
    expected = cv2.imdecode(np.frombuffer(encode_jpeg(kind), np.uint8), cv2.IMREAD_COLOR)
    assert np.abs(EncodedImage(encode_jpeg(kind), "x").pixels() - expected.astype(int)).max() <= 1


@pytest.mark.parametrize("size", [SIZE, (129, 257), (64, 96), (3, 200), (90, 2)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_crop_matches_full_decode(tmp_path, kind, size):
    assert_crops_match(save_jpeg(tmp_path, encode_jpeg(kind, size)), encode_jpeg(kind, size), 60)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("options", [{}, {"subsampling": 1}, {"keep_rgb": True}], ids=str)
def test_crop_with_exif_orientation_matches_full_decode(tmp_path, orientation, options):
    exif = Image.Exif()
    file = io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    Image.open(io.BytesIO(encode_jpeg("4:4:4"))).save(file, "jpeg", exif=exif, **options)
    assert_crops_match(save_jpeg(tmp_path, file.getvalue()), file.getvalue(), 60)


@pytest.mark.slow
def test_crops_of_real_photographs_match_full_decode(shared):
    for seed, path in enumerate(sorted(shared.glob("**/*.jpg"))):
        assert_crops_match(create_opener(path), path.read_bytes(), 15, seed)


@pytest.mark.parametrize("limit", [None, 0])
@pytest.mark.parametrize("kind", SEEKABLE)
def test_only_blocks_near_crop_are_decoded(tmp_path, decoded_areas, kind, limit):
    open_image = save_jpeg(tmp_path, encode_jpeg(kind), memory_limit_gb=limit)
    for _ in range(2):
        read_window(open_image(), Window(100, 100, 120, 120))
    assert len(decoded_areas) == 2
    assert max(decoded_areas) <= 48 * 32


def test_rotated_crop_skips_corners_of_bounding_box():
    index = SeekIndex(
        np.frombuffer(EncodedImage(encode_jpeg("4:4:4", (800, 800)), "x").seek_index(), np.uint8)
    )
    diamond = Affine(400.0, -400.0, 400.0, 400.0, 400.0, 0.0)
    assert 0.5 < select_cells(index.coding, diamond, 1).fraction < 0.6


@pytest.mark.parametrize(
    "end",
    [
        b"",
        b"\xff",
        bytes(300) + b"\xff\xd9",
        bytes(range(1, 40)) + b"\xff\xd9",
        b"\xff\xff\xd9more",
    ],
    ids=["no marker", "half a marker", "zeros", "padding", "trailer"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_bytes_after_last_block_are_ignored(tmp_path, kind, end):
    data = encode_jpeg(kind)[:-2] + end
    expected = EncodedImage(encode_jpeg(kind), "x").pixels()
    assert np.array_equal(save_jpeg(tmp_path, data)().pixels(), expected)
    assert_crops_match(save_jpeg(tmp_path, data), encode_jpeg(kind), 10)


def test_padding_before_restart_markers_is_ignored(tmp_path):
    data = encode_jpeg("restarts").replace(b"\xff\xd3", b"\0\0\xff\xd3")
    assert_crops_match(save_jpeg(tmp_path, data), encode_jpeg("restarts"), 10)


@pytest.mark.parametrize("kind", ["4:2:0", "progressive"])
@pytest.mark.parametrize("padding", [b"\xff", b"\0\0\7"])
def test_header_padding_is_ignored_and_hides_no_corruption(kind, padding):
    data = encode_jpeg(kind).replace(b"\xff\xdb", padding + b"\xff\xdb", 1)
    for valid in (data, data[:-2]):
        assert np.array_equal(*(EncodedImage(d, "x").pixels() for d in (valid, encode_jpeg(kind))))
    with pytest.raises(DataError, match="damaged"):
        EncodedImage(data[:-3000] + data[-2:], "x").pixels()


def test_invalid_segment_raises_for_partial_decode(tmp_path):
    data = encode_jpeg("4:2:0").replace(b"\xff\xe0", b"\xff\x88", 1)
    with pytest.raises(DataError, match="damaged"):
        read_window(save_jpeg(tmp_path, data)(), CORNER)


def test_progressive_file_truncated_between_scans_raises():
    data = encode_jpeg("progressive")
    with pytest.raises(DataError, match="cut short"):
        EncodedImage(data[: data.rindex(b"\xff\xc4")], "x").pixels()


@pytest.mark.parametrize("window", [CORNER, Window(0, 0, *SIZE[::-1])], ids=["partial", "full"])
@pytest.mark.parametrize("kind", KINDS)
def test_truncated_file_raises_for_any_crop(tmp_path, kind, window):
    for lost_count in (len(encode_jpeg(kind)) // 4, 5):
        with pytest.raises(DataError, match=r"photo.\.jpg.*cut short"):
            read_window(save_jpeg(tmp_path, encode_jpeg(kind)[:-lost_count])(), window)


def raises_value_error(read, *arguments):
    try:
        read(*arguments)
    except ValueError:
        return True
    return False


@pytest.mark.parametrize("kind", SEEKABLE)
def test_zeroed_sector_raises_on_first_read_for_any_crop(tmp_path, kind):
    data = encode_jpeg(kind)
    for offset in range(1000, len(data) - 600, len(data) // 20):
        corrupt = data[:offset] + bytes(512) + data[offset + 512 :]
        for window in (CORNER, Window(0, 0, *SIZE[::-1])):
            assert raises_value_error(read_window, save_jpeg(tmp_path, corrupt)(), window), offset


@pytest.mark.parametrize("kind", SEEKABLE)
def test_lost_bytes_raise_whenever_libjpeg_warns(tmp_path, kind):
    data = encode_jpeg(kind)
    warning_count = 0
    for offset in range(1000, len(data) - 600, len(data) // 30):
        corrupt = data[:offset] + data[offset + 300 :]
        if raises_value_error(simplejpeg.decode_jpeg, corrupt):
            warning_count += 1
            assert raises_value_error(read_window, save_jpeg(tmp_path, corrupt)(), CORNER), offset
    assert warning_count > 20


def test_loss_of_a_few_bytes_can_leave_a_valid_jpeg(tmp_path):
    """The documented limit: the Huffman stream resynchronises, and JPEG has no checksum."""
    data = encode_jpeg("4:2:0")
    original = EncodedImage(data, "x").pixels()
    changed_count = 0
    for offset in range(1000, len(data) - 600, len(data) // 20):
        corrupt = data[:offset] + data[offset + 1 :]
        image = save_jpeg(tmp_path, corrupt)()
        if not raises_value_error(image.pixels):
            assert not raises_value_error(simplejpeg.decode_jpeg, corrupt)
            changed_count += not np.array_equal(image.pixels(), original)
    assert changed_count > 0


def test_zeros_of_uniform_background_are_valid(tmp_path):
    image = np.full((600, 600, 3), 128, np.uint8)
    image[-9:, -9:] = 30, 90, 200
    data = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_OPTIMIZE, 1])[1].tobytes()
    assert bytes(512) in data
    assert_crops_match(save_jpeg(tmp_path, data), data, 20)


def fuzz_files(directory, round_count):
    """Each mutated file is rejected, or its crops match its full decode."""
    rng = random.Random(round_count)
    outcomes = Counter()
    for kind in list(KINDS) * round_count:
        data = bytearray(encode_jpeg(kind, (70, 130)))
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(min(rng.choice([700, 10**6]), len(data)))
            data[offset : offset + rng.choice([1, 1, 1, 0, 9])] = [
                rng.choice([0, 255, rng.randrange(256)])
            ]
        try:
            open_image = save_jpeg(directory, bytes(data))
            if np.prod(open_image().layout[:2]) > 10**6:
                continue
            read_window(open_image(), CORNER)
        except DataError:
            outcomes["rejected"] += 1
            continue
        assert_crops_match(open_image, bytes(data), 2)
        outcomes["read"] += 1
    return outcomes


def splice_wrong_bytes(round_count):
    """Simulates a file that changed after indexing, with the same version."""
    rng = random.Random(round_count)
    outcomes = Counter()
    for kind in list(SEEKABLE) * round_count:
        index = SeekIndex(
            np.frombuffer(EncodedImage(encode_jpeg(kind), "x").seek_index(), np.uint8)
        )
        region = Affine(*(rng.choice([0, 50, 99.0, -1e30, np.nan, np.inf]) * 1.0 for _ in range(6)))
        size = rng.choice([0, 500, len(encode_jpeg(kind))])
        wrong = rng.choice([rng.randbytes(size), bytes(size), b"\xff" * size, b"\xff\0" * size])
        cells = select_cells(index.coding, region, 1)
        box, start, stop = index.locate_cells(cells)
        outcomes[index.decode_cells(cells, box, 1, wrong[start:stop], start) is None] += 1
    return outcomes


def test_mutated_file_raises_or_matches_full_decode(tmp_path):
    assert min(fuzz_files(tmp_path, 30)[outcome] for outcome in ("rejected", "read")) > 50


@pytest.mark.slow
def test_kernels_stay_in_bounds(tmp_path):
    environment = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    subprocess.run(
        [sys.executable, "-m", __name__, tmp_path, "60"], env=os.environ | environment, check=True
    )


if __name__ == "__main__":
    print(fuzz_files(Path(sys.argv[1]), int(sys.argv[2])), splice_wrong_bytes(int(sys.argv[2])))
