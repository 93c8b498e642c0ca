"""16-bit and float images keep their contrast, by one rule for a dataset."""

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import torchpose_data as tpd
from tests.support.annotation_files import make_coco_object
from tests.support.synthetic import make_texture, save, write_coco
from torchpose_data import DataError
from torchpose_data.images.reader import ImageReader
from torchpose_data.images.settings import ImageSettings

BRIGHT = make_texture(np.random.default_rng(0), 40, 50)
BRIGHT[0, 0] = 255
DARK = BRIGHT // 8


def read(source_directory, name, *images, **settings):
    paths = [str(save(source_directory / f"{i}{name}", image)) for i, image in enumerate(images)]
    pictures = ImageReader(ImageSettings(**settings), images=paths)
    return [pictures.open(path).pixels() for path in paths], pictures.white_level


@pytest.mark.parametrize("name", [".png", ".tif"])
@pytest.mark.parametrize("planes", [[0], [0, 1, 2], [0, 1, 2, 0]], ids=["grey", "colour", "alpha"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_white_level_follows_bit_depth_not_frame_brightness(tmp_path, name, planes, bits):
    stored = [image[..., planes].astype(np.uint16) << bits - 8 for image in (DARK, BRIGHT)]
    found, level = read(tmp_path, name, *stored)
    assert level == 2**bits - 1
    assert np.array_equal(found, [image[..., (planes * 3)[:3]] for image in (DARK, BRIGHT)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("planes", [[0], [0, 1, 2]], ids=["grey", "colour"])
@pytest.mark.parametrize("white", [1, 255, 4095])
def test_so_do_floats(tmp_path, dtype, planes, white):
    stored = [(image[..., planes] / 255 * white).astype(dtype) for image in (DARK, BRIGHT)]
    stored[0][5, 5] = np.nan
    expected = np.array([image[..., (planes * 3)[:3]] for image in (DARK, BRIGHT)])
    expected[0, 5, 5] = 0
    found, level = read(tmp_path, ".tif", *stored)
    assert level == white
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("name", [".png", ".tif"])
def test_all_16_bits_are_read_as_opencv_reads_them(tmp_path, name):
    stored = np.random.default_rng(0).integers(0, 2**16, (40, 50, 3), np.uint16)
    (found,), _ = read(tmp_path, name, stored)
    assert np.array_equal(found, cv2.imread(tmp_path / f"0{name}"))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_exif_orientation_is_applied(tmp_path, name, orientation):
    exif, path = Image.Exif(), str(tmp_path / name)
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(BRIGHT[..., 0].astype(np.uint16) * 16).save(path, exif=exif)
    with open(path, "rb") as file, Image.open(file) as image:
        expected = np.array(ImageOps.exif_transpose(image)) // 16
    found = ImageReader(ImageSettings(), images=[path]).open(path).pixels()
    assert np.array_equal(found[..., 0], expected)


def test_explicit_white_level_does_not_affect_8_bit_images(tmp_path):
    stored = DARK.astype(np.uint16) * 16, BRIGHT, np.full((9, 9), 9000, np.uint16)
    for level, dark in ((4095, DARK), (2047, DARK * 2)):
        found, _ = read(tmp_path, ".png", *stored, white_level=level, cache_dir=tmp_path / "cache")
        assert np.array_equal(found[:2], [dark, BRIGHT])
        assert found[2].min() == 255


@pytest.mark.parametrize("seen", [DARK.astype(np.uint16) * 16, DARK], ids=["darker", "8 bits"])
def test_image_outside_estimated_level_raises(tmp_path, seen):
    pictures = ImageReader(ImageSettings(), images=[str(save(tmp_path / "a.png", seen))])
    other = save(tmp_path / "b.png", BRIGHT.astype(np.uint16) * 16)
    with pytest.raises(DataError, match=r"b\.png: .* to 4080, .*set white_level"):
        pictures.open(str(other)).pixels()


def camera_set(source_directory, *images):
    source_directory.mkdir(exist_ok=True)
    frames = [image.astype(np.uint16) * 16 for image in images]
    objects = [
        make_coco_object(100 + i, (5, 5, 30, 30), [20, 20, 2] * 3) for i in range(len(images))
    ]
    return write_coco(source_directory, frames, objects)


@pytest.mark.parametrize("kind", [tpd.CPMDataset, tpd.CenterNetDataset, tpd.TopDownDataset])
def test_validation_uses_training_white_level(tmp_path, kind):
    held_out = kind(
        camera_set(tmp_path, *[DARK] * 8),
        val_fraction=0.4,
        val_group="image",
        phase="val",
        meta=True,
    )
    numbers = {meta.image_id - 100 for _, meta in held_out}
    source = camera_set(tmp_path, *(DARK if i in numbers else BRIGHT for i in range(8)))
    assert np.array_equal(
        kind(source, val_fraction=0.4, val_group="image", phase="val").source_image(0), DARK
    )


def test_so_do_an_experiments_other_splits_and_inference(tmp_path):
    sources = {"train": camera_set(tmp_path / "a", BRIGHT), "val": camera_set(tmp_path / "b", DARK)}
    splits = {name: {"source": source} for name, source in sources.items()}
    experiment = tpd.experiment_from({"dataset": {"type": "CenterNetDataset"}, **splits})
    validation = experiment.dataset("val")
    for dataset in (validation, tpd.ImageDataset(tmp_path / "b", like=validation)):
        assert np.array_equal(dataset.source_image(0), DARK)
    sources["train"].unlink()
    with pytest.raises(tpd.ConfigError, match="the training images cannot be opened"):
        experiment.dataset("val")


@pytest.mark.parametrize("phase", ["val", "test"])
def test_separate_held_out_file_requires_white_level(tmp_path, phase):
    source = camera_set(tmp_path, DARK)
    with pytest.raises(tpd.ConfigError, match=f"white_level: required .* phase='{phase}'"):
        tpd.CenterNetDataset(source, phase=phase)
    dataset = tpd.CenterNetDataset(source, phase=phase, white_level=4095)
    assert np.array_equal(dataset.source_image(0), DARK)


@pytest.mark.parametrize(
    ("defect", "value"),
    [
        (np.s_[0, 0], 65535),
        (np.s_[::20, ::20], 30000),
        (np.s_[9:11, 9:11], 5000),
        (np.s_[9:12, 9:12], 16383),
        (np.s_[:, 7], 30000),
        (np.s_[0], 30000),
        (np.s_[9:17, 9:17], 65535),
    ],
    ids=[
        "pixel",
        "scattered",
        "cluster",
        "large_cluster",
        "column",
        "first_row",
        "saturated_cluster",
    ],
)
@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_sensor_defects_do_not_change_white_level(tmp_path, defect, value, dtype):
    pixels = np.random.default_rng(0).integers(0, 1000, (160, 160)).astype(dtype)
    pixels[defect] = value
    assert read(tmp_path, ".tif", pixels)[1] == 1023


def test_small_bright_object_sets_white_level(tmp_path):
    pixels = np.full((400, 400), 200, np.uint16)
    pixels[50:54, 50:54] = 3000
    assert read(tmp_path, ".png", pixels)[1] == 4095


def test_one_bright_frame_among_many_sets_the_level(tmp_path):
    frames = [(BRIGHT if i == 77 else DARK).astype(np.uint16) * 16 for i in range(100)]
    assert read(tmp_path, ".png", *frames)[1] == 4095
