"""The device's warp, blending, color steps and normalization against the CPU renderer's."""

import numpy as np
import pytest
import torch
from PIL import Image

pytest.importorskip("triton")

from tests.support.device_rendering import (
    assert_renderers_agree,
    create_layer,
    create_plan,
    pack_plans,
    render_on_cpu,
    render_packed,
)
from tests.support.synthetic import make_texture, save
from torchpose_data.core.affine import IDENTITY, Window, mirror, resize, rotate, shift
from torchpose_data.images.reader import DecodedImage
from torchpose_data.rendering.plan import (
    ADJUST_HSV,
    ERASE,
    HARD_EDGE,
    ROUND,
    SCALE_LEVELS,
    InputFormat,
    RenderError,
)

SIZE = (45, 50)
ROTATION = rotate(25, 15, 15).then(resize(1.3, 1.3))
IMAGENET = InputFormat("rgb", np.float32([[124, 116, 104], [1 / 58, 1 / 57, 1 / 56]]), True)


@pytest.fixture
def png(tmp_path):
    return save(tmp_path / "small.png", make_texture(np.random.default_rng(0), 30, 36, grain=4))


@pytest.fixture
def jpeg(tmp_path):
    """Gray, since the interpreter decodes it fastest. EXIF makes it 30 x 36."""
    exif = Image.Exif()
    exif[274] = 7
    pixels = make_texture(np.random.default_rng(1), 36, 30)[..., 0]
    Image.fromarray(pixels).save(tmp_path / "small.jpg", exif=exif, quality=20)
    return tmp_path / "small.jpg"


def test_warps_equal_those_of_the_cpu(png, jpeg):
    options = [
        {"matrix": ROTATION, "fill": 128},
        {"matrix": shift(3, 4)},
        {"matrix": shift(-35.5, -29.25), "fill": 9},
        {"matrix": shift(500, 0), "fill": 77},
        {"matrix": resize(1.25, 0.7).then(mirror(47)), "edge": HARD_EDGE},
        {"matrix": resize(9, 9).then(shift(-100, -100))},
        {"matrix": ROTATION, "window": Window(5, 3, 29, 20), "fill": 30},
        {"matrix": ROTATION, "window": Window(20, 10, 45, 40), "fill": 30},
        {"matrix": shift(-30, 0), "window": Window(0, 0, 4, 4)},
    ]
    layers = [[create_layer(path, **option)] for path in (png, jpeg) for option in options]
    images = assert_renderers_agree(create_plan(layers, SIZE)).images
    assert len(images.box_sources) == len(options) - 1  # a padded window needs the host


def test_layers_are_blended_within_their_bounds(png, jpeg):
    mosaic = [
        create_layer(png, ROTATION, fill=114, bounds=Window(0, 0, 21, 45), weight=0.6),
        create_layer(jpeg, shift(18.5, 2), fill=114, bounds=Window(21, 5, 50, 25), weight=0.6),
        create_layer(jpeg, ROTATION, fill=114, weight=0.4),
    ]
    assert_renderers_agree(create_plan([mosaic, mosaic[1:2]], SIZE))


def test_patch_larger_than_the_crop_travels_as_the_finished_crop(tmp_path, png):
    pixels = make_texture(np.random.default_rng(0), 400, 400, grain=30)
    large = create_layer(save(tmp_path / "large.png", pixels), resize(0.1, 0.1))
    reduced = create_layer(save(tmp_path / "large.jpg", pixels), resize(0.1, 0.1), max_scale=0.1)
    mosaic = [
        create_layer(png, weight=0.5),
        large._replace(bounds=Window(9, 7, 40, 40), weight=0.5),
    ]
    plan = create_plan([[large], [reduced], mosaic], SIZE)
    assert assert_renderers_agree(plan, pixel_tolerance=0.51).byte_count < 3 * 5 * 45 * 50


def test_planar_pixels_preprocessing_and_pixel_transforms(png):
    planes = np.random.default_rng(0).integers(256, size=(3, 30, 36), dtype=np.uint8)
    planar = create_layer(png, ROTATION)._replace(
        opened_image=DecodedImage(planes.transpose(1, 2, 0))
    )
    inverted = create_layer(png, preprocess=lambda image, *_: (~image.pixels(), ROTATION))
    transforms = [None, None, lambda rgb: rgb // np.uint8([1, 2, 3])]
    layers = [[planar], [inverted], [planar]]
    plan = create_plan(layers, SIZE, pixel_transforms=transforms, input_format=IMAGENET)
    assert_renderers_agree(plan, pixel_tolerance=1e-3)


def test_color_steps_apply_in_order(png):
    hsv, levels = (ADJUST_HSV, 0.3, 1.7, 0, 0.6, 0), (SCALE_LEVELS, -32, 1.5, 0, 0, 0)
    erase, skip = (ERASE, 3, 20, 40, 31, 200), (0,) * 6
    shifts = ADJUST_HSV, -0.45, 1, 30 / 255, 1, 30
    steps = [[hsv, levels], [levels, hsv], [erase, shifts], [shifts, erase], [skip, skip]]
    layers = [[create_layer(png, ROTATION, fill=fill)] for fill in (0, 114, 0, 114, 0)]
    plan = create_plan(layers, SIZE, color_steps=np.float32(steps))
    assert_renderers_agree(plan, plan._replace(color_steps=np.float32(steps)[:, :1]))


def test_rounding_step_gives_integer_pixels(png):
    steps = np.float32([[(ROUND, 0, 0, 0, 0, 0)]])
    plan = create_plan([[create_layer(png, ROTATION)]], SIZE, color_steps=steps)
    data = render_packed(*pack_plans(plan))[0]["data"]
    assert (data != render_on_cpu(plan)["data"]).float().mean() < 1e-3


def test_each_plan_of_a_batch_keeps_its_input_format(png):
    plan = create_plan([[create_layer(png, ROTATION)]] * 2, SIZE)
    assert_renderers_agree(plan, plan._replace(input_format=IMAGENET))
    with_mean = plan._replace(means=[create_layer(png, IDENTITY)] * 2)
    assert_renderers_agree(plan, with_mean)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dtype_and_layout_are_written_directly(png, dtype):
    plan = create_plan([[create_layer(png, ROTATION)]] * 2, SIZE, input_format=IMAGENET)
    data = render_packed(*pack_plans(plan), dtype, channels_last=True)[0]["data"]
    assert data.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(data, render_on_cpu(plan)["data"].to(dtype), atol=1e-3, rtol=0.01)


def test_uint8_data_is_rounded_and_not_normalized(png):
    plan = create_plan([[create_layer(png, ROTATION)]], SIZE, np.uint8, input_format=IMAGENET)
    data = render_packed(*pack_plans(plan), torch.float16)[0]["data"]
    assert data.dtype == torch.uint8
    assert (data != render_on_cpu(plan)["data"]).float().mean() < 1e-3


def test_error_names_the_row_in_the_whole_batch(png):
    layer = create_layer(png)
    plans = (
        create_plan([[layer]], SIZE),
        create_plan([[layer], [layer._replace(image="lost")]], SIZE),
    )
    with pytest.raises(RenderError, match="lost: no such image") as caught:
        pack_plans(*plans)
    assert caught.value.sample == 2
