"""Images as users have them: any mode, rotated by EXIF, corrupt or missing."""

import os
import random
from functools import partial

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import torchpose_data as tpd
from tests.support.annotation_files import make_coco_object
from tests.support.fuzzing import mutate_bytes
from tests.support.synthetic import (
    are_equal,
    linux_only,
    make_texture,
    save,
    write_coco,
    write_lines,
)
from torchpose_data.images.files import open_image, read_image_size

PIXELS = make_texture(np.random.default_rng(0), 203, 301, grain=60)


def create_heatmap_dataset(image, **settings):
    source = write_lines(image.with_name("poses.txt"), "", f"{image.name} 20,20")
    return tpd.HeatmapDataset(source, **{"phase": "val", "cropsize": 64, "outsize": 64} | settings)


def create_centernet_dataset(image, **settings):
    source = write_lines(image.with_name("boxes.txt"), "", f"{image.name} 1 1 20 20")
    return tpd.CenterNetDataset(source, **{"crop_size": 64} | settings)


def save_with_orientation(path, orientation, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(PIXELS[..., ::-1]).save(path, exif=exif, **options)
    return path


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (PIXELS[..., 0], PIXELS[..., [0, 0, 0]]),
        (np.dstack([PIXELS, PIXELS[..., 0]]), PIXELS),
        (PIXELS.astype(np.uint16) * 257, PIXELS),
    ],
    ids=["grey", "alpha", "16-bit"],
)
@pytest.mark.parametrize("create_dataset", [create_heatmap_dataset, create_centernet_dataset])
def test_grey_alpha_and_16_bit_match_rgb(tmp_path, create_dataset, stored, expected):
    needs_level = stored.dtype == np.uint16 and create_dataset is create_heatmap_dataset
    settings = {"white_level": 65535} if needs_level else {}  # its phase is `val`
    assert are_equal(
        create_dataset(save(tmp_path / "a.png", stored), **settings)[0],
        create_dataset(save(tmp_path / "b.png", expected))[0],
    )


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.jpg", "L", {}),
        ("a.jpg", "CMYK", {}),
        ("a.jpg", "RGB", {"progressive": True}),
        ("a.jpg", "RGB", {"restart_marker_rows": 1}),
        ("a.jpg", "RGB", {"format": "png"}),
        ("a.png", "P", {}),
        ("a.bmp", "RGB", {}),
        ("a.webp", "RGB", {}),
        ("a.tif", "RGB", {}),
    ],
)
def test_formats_match_pillow(tmp_path, name, mode, options):
    Image.fromarray(PIXELS).convert(mode).save(tmp_path / name, **options)
    with Image.open(tmp_path / name) as image:
        expected = np.array(image.convert("RGB"))[69:133, 118:182].transpose(2, 0, 1)
    np.testing.assert_allclose(create_heatmap_dataset(tmp_path / name)[0].data, expected, atol=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    path = save_with_orientation(tmp_path / f"a.{suffix}", orientation, lossless=True)
    with path.open("rb") as file, Image.open(file) as image:
        expected = np.array(ImageOps.exif_transpose(image))[..., ::-1]
    np.testing.assert_allclose(open_image(path).pixels(), expected, atol=1)
    assert read_image_size(path) == expected.shape[:2]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_can_be_ignored_and_applies_to_reduced_decode(tmp_path, orientation):
    path = save_with_orientation(tmp_path / "a.jpg", orientation, quality=98)
    assert (
        np.abs(create_heatmap_dataset(path, exif=False).source_image(0) - PIXELS.astype(int)).mean()
        < 1.5
    )
    original = save(tmp_path / "a.png", open_image(path).pixels())
    for create_dataset in (
        partial(create_centernet_dataset, crop_size=32),
        partial(create_heatmap_dataset, cropsize=192, outsize=24),
    ):
        reduced, expected = (create_dataset(p, pixel_std=1 / 255)[0].data for p in (path, original))
        assert (reduced - expected).abs().mean() < 1.5


@pytest.mark.parametrize("kind", [tpd.CPMDataset, tpd.CenterNetDataset])
def test_size_mismatch_with_annotations_raises(tmp_path, kind):
    objects = [make_coco_object(100, (9, 9, 50, 90), [20, 20, 2] * 3)]
    source = write_coco(tmp_path, [PIXELS], objects, suffix="jpg")
    save_with_orientation(tmp_path / "0.jpg", 6)
    with pytest.raises(tpd.DataError, match=r"image 100: .*0\.jpg is 203 x 301.*exif=False"):
        kind(source)[0]
    assert kind(source, exif=False).source_image(0).shape == PIXELS.shape


@pytest.mark.parametrize("create_dataset", [create_heatmap_dataset, create_centernet_dataset])
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("fraction", [None, 0, 0.01, 0.5, 0.95])
def test_missing_or_truncated_image_error_names_line(tmp_path, create_dataset, suffix, fraction):
    """Even where the crop ends above the truncation."""
    path = tmp_path / f"a{suffix}"
    original = cv2.imencode(suffix, PIXELS)[1].tobytes()
    if fraction is not None:
        path.write_bytes(original[: int(fraction * len(original))])
    with pytest.raises(tpd.DataError, match=rf"txt, line 2: .*a\{suffix}: "):
        create_dataset(path)[0]


@linux_only
def test_pipe_or_device_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "device.png").symlink_to("/dev/zero")
    for name in ("pipe.png", "device.png"):
        with pytest.raises(tpd.DataError, match=f"{name}: it is a pipe or a device"):
            create_heatmap_dataset(tmp_path / name)[0]


def test_trailing_jpeg_bytes_are_ignored(tmp_path):
    path = save(tmp_path / "a.jpg", PIXELS)
    expected = create_heatmap_dataset(path)[0]
    path.write_bytes(path.read_bytes() + b"a phone's own trailer")
    assert are_equal(create_heatmap_dataset(path)[0], expected)


@pytest.mark.filterwarnings("ignore")  # Pillow's, about the tags
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp"])
def test_corrupt_header_raises_or_matches_decoded_size(tmp_path, suffix):
    rng = random.Random(0)
    path = tmp_path / f"a.{suffix}"
    error_count = 0
    original = save_with_orientation(path, 6).read_bytes()
    for _ in range(200):
        path.write_bytes(mutate_bytes(original, rng, prefix_length=rng.choice([60, 220])))
        try:
            assert open_image(path).pixels().shape == (*read_image_size(path), 3)
        except tpd.DataError:
            error_count += 1
    assert error_count > 10
