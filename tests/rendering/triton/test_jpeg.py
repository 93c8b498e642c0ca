"""The device's JPEG decoder against libjpeg-turbo."""

import itertools

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

pytest.importorskip("triton")

from tests.support.device_rendering import (
    DEVICE,
    assert_renderers_agree,
    create_layer,
    create_plan,
    pack_plans,
)
from tests.support.synthetic import make_texture
from torchpose_data.core.affine import resize, rotate, shift
from torchpose_data.rendering.triton import image_packing
from torchpose_data.rendering.triton.records import CELL, JPEG_BOX
from torchpose_data.rendering.triton.renderer import decode_jpegs

SAMPLINGS = ("444", "422", "440", "420", "gray")
FUZZ_ROUNDS = 1 if DEVICE == "cpu" else 50


def create_pixels(height, width, noise=12, seed=0):
    rng = np.random.default_rng(seed)
    pixels = make_texture(rng, height, width, grain=5) + rng.normal(0, noise, (height, width, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def write_jpeg(path, pixels, sampling="444", quality=60, restart_interval=0, optimize=False):
    options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, int(optimize)]
    options += [cv2.IMWRITE_JPEG_RST_INTERVAL, restart_interval]
    if sampling != "gray":
        factor = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
        options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor]
    assert cv2.imwrite(str(path), pixels[..., 1] if sampling == "gray" else pixels, options)
    return path


def pack_images(paths, size):
    """All cells of each image, which is no larger than `size`."""
    packed, buffer = pack_plans(create_plan([[create_layer(path)] for path in paths], size))
    assert len(packed.images.box_sources) == len(paths)
    return packed.images, buffer


def get_records(region, buffer, record):
    return region.view(torch.from_numpy(buffer)).numpy().view(record).ravel()


def decode_images(images, buffer):
    """The (h, w, 3) BGR pixels of each box, and the indices of the corrupt boxes."""
    words, errors = decode_jpegs(images, torch.from_numpy(buffer).to(DEVICE))
    pixels = words.cpu().numpy().view(np.uint8).reshape(-1, 4)[:, :3]
    boxes = get_records(images.boxes, buffer, JPEG_BOX)
    return [
        pixels[start : start + height * stride].reshape(height, stride, 3)[:, :width]
        for start, height, width, stride in boxes[["output", "height", "width", "stride"]].tolist()
    ], errors.nonzero().ravel().tolist()


def assert_decoded_exactly(paths, size):
    decoded, corrupt_boxes = decode_images(*pack_images(paths, size))
    assert corrupt_boxes == []
    for path, actual in zip(paths, decoded, strict=True):
        np.testing.assert_array_equal(actual, cv2.imread(str(path)), str(path))


def test_decoding_equals_libjpeg_turbo(tmp_path):
    sizes = [(1, 5), (16, 48), (17, 33), (42, 54)]
    paths = []
    for index, (sampling, size, interval) in enumerate(
        itertools.product(SAMPLINGS, sizes, (0, 1, 4))
    ):
        path = tmp_path / f"{sampling}-{size[0]}x{size[1]}-{interval}.jpg"
        pixels = create_pixels(*size, noise=(0, 12, 150, 3)[index // 3 % 4], seed=index)
        quality = (100, 5, 75, 95, 40)[index % 5]
        paths.append(write_jpeg(path, pixels, sampling, quality, interval, optimize=index % 2))
    assert_decoded_exactly(paths, (42, 54))


def test_exif_orientations_and_16_bit_quantization_tables(tmp_path):
    image = Image.fromarray(create_pixels(21, 35, noise=0))
    paths = [tmp_path / "wide-tables.jpg"]
    image.save(paths[0], qtables=[[20] * 10 + [300] * 54], subsampling=0)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        paths.append(tmp_path / f"{orientation}.jpg")
        image.save(paths[-1], exif=exif, quality=30, subsampling=0)
    plan = create_plan([[create_layer(path)] for path in paths], (35, 35), np.uint8)
    assert len(assert_renderers_agree(plan, pixel_tolerance=0).images.box_sources) == len(paths)


@pytest.mark.skipif(DEVICE == "cpu", reason="takes minutes in the interpreter")
def test_photographs_equal_libjpeg_turbo(shared, tmp_path):
    paths = sorted((shared / "coco/train2017").glob("*.jpg"))
    for index, sampling in enumerate(SAMPLINGS * 4):
        pixels = cv2.imread(str(paths[index]))
        paths.append(write_jpeg(tmp_path / f"{index}.jpg", pixels, sampling, 92, index // 5 * 7))
    assert_decoded_exactly(paths, (640, 640))


def test_rotated_crops_decode_only_their_cells(tmp_path):
    rng = np.random.default_rng(0)
    layers = []
    for sampling, interval in itertools.product(SAMPLINGS, (0, 5)):
        pixels = create_pixels(150, 200, noise=0)
        path = write_jpeg(tmp_path / f"{sampling}{interval}.jpg", pixels, sampling, 30, interval)
        for _ in range(2):
            matrix = shift(*rng.uniform((-200, -150), 10)).then(rotate(rng.uniform(0, 360), 0, 0))
            layers.append([create_layer(path, matrix.then(resize(0.8, 0.8)), fill=90)])
    images = assert_renderers_agree(create_plan(layers, (24, 20))).images
    assert len(images.box_sources) == len(layers)
    assert images.decoded_pixel_count < 0.2 * 150 * 200 * len(layers)


def test_unsupported_jpegs_are_decoded_on_the_host(tmp_path):
    pixels = create_pixels(20, 40)
    write_jpeg(tmp_path / "411.jpg", pixels, "411")
    write_jpeg(tmp_path / "narrow.jpg", pixels[:, :4], "420")
    Image.fromarray(pixels).save(tmp_path / "progressive.jpg", progressive=True)
    Image.fromarray(pixels).save(tmp_path / "rgb.jpg", keep_rgb=True)
    Image.fromarray(pixels).convert("CMYK").save(tmp_path / "cmyk.jpg")
    layers = [[create_layer(path)] for path in tmp_path.glob("*.jpg")]
    assert assert_renderers_agree(create_plan(layers, (20, 40))).images.box_sources == []


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_DECODED_PIXELS", 1000), ("MAX_JPEG_BYTES", 2000)]
)
def test_images_past_a_limit_are_decoded_on_the_host(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(image_packing, limit, value)
    layer = create_layer(write_jpeg(tmp_path / "a.jpg", create_pixels(24, 24, 0), "gray", 10))
    images = assert_renderers_agree(create_plan([[layer]] * 3, (24, 24))).images
    assert len(images.box_sources) == 1


def test_fuzzed_streams_are_reported_and_stay_in_bounds(tmp_path, monkeypatch):
    """The index of a file is valid; the bytes that reach the device are not."""
    rng = np.random.default_rng(0)
    paths = []
    for sampling, interval in itertools.product(SAMPLINGS, (0, 2)):
        pixels = create_pixels(32, 48, noise=3)
        path = write_jpeg(tmp_path / f"{sampling}{interval}.jpg", pixels, sampling, 50, interval)
        paths += [path] * 6 * FUZZ_ROUNDS
    images, buffer = pack_images(paths, (32, 48))
    cells = get_records(images.cells, buffer, CELL)
    for box, start in enumerate(get_records(images.boxes, buffer, JPEG_BOX)["stream"]):
        stream = buffer[start : start + cells["bit"][cells["box"] == box].max() // 8]
        offset = rng.integers(len(stream) - 40)
        noise = rng.integers(256, size=len(stream))
        markers = rng.choice([0, 0xD0, 0xD9, 0xFF, 0xFF], 40)
        damage = [[], [0] * 40, [0xFF] * 40, noise[:40], markers, noise[offset:]][box % 6]
        stream[offset : offset + len(damage)] = damage
    if DEVICE == "cpu":
        check_interpreter_bounds(monkeypatch)
    decoded, corrupt_boxes = decode_images(images, buffer)
    assert corrupt_boxes == [box for box in range(len(paths)) if box % 6]
    for path, actual in zip(paths[::6], decoded[::6], strict=True):
        np.testing.assert_array_equal(actual, cv2.imread(str(path)))


def check_interpreter_bounds(monkeypatch):
    """Fail on any load or store outside the tensors that the kernel was given."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    ranges = []
    launch = GridExecutor.__call__

    def launch_with_ranges(self, *arguments, **options):
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        ranges[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        return launch(self, *arguments, **options)

    def wrap_access(name, mask_index):
        access = getattr(InterpreterBuilder, name)

        def access_in_bounds(self, *arguments, **options):
            addresses, mask = np.broadcast_arrays(arguments[0].data, arguments[mask_index].data)
            addresses = addresses[mask.astype(bool)]
            is_inside = [(start <= addresses) & (addresses < stop) for start, stop in ranges]
            assert np.any(is_inside, axis=0).all()
            return access(self, *arguments, **options)

        monkeypatch.setattr(InterpreterBuilder, name, access_in_bounds)

    monkeypatch.setattr(GridExecutor, "__call__", launch_with_ranges)
    wrap_access("create_masked_load", 1)
    wrap_access("create_masked_store", 2)
