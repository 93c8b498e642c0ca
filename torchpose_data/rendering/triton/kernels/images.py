"""Warps and blends a sample's layers, applies its color steps and normalizes it, in one pass."""

import triton
import triton.language as tl

from ... import plan
from .. import records
from .fields import count_words, describe_record, get_offset

LAYER = describe_record(records.LAYER)
SAMPLE = describe_record(records.SAMPLE)
COLOR_STEP_COLUMN_COUNT = tl.constexpr(6)
ADJUST_HSV = tl.constexpr(plan.ADJUST_HSV)
SCALE_LEVELS = tl.constexpr(plan.SCALE_LEVELS)
ERASE = tl.constexpr(plan.ERASE)
ROUND = tl.constexpr(plan.ROUND)
BLUE_LUMA, GREEN_LUMA, RED_LUMA = map(tl.constexpr, plan.LUMA_WEIGHTS)


@triton.jit
def render_images(
    samples: tl.tensor, layers: tl.tensor, color_steps: tl.tensor, uploaded: tl.tensor,
    decoded: tl.tensor, out: tl.tensor, height: tl.tensor, width: tl.tensor,
    sample_stride: tl.tensor, channel_stride: tl.tensor, pixel_stride: tl.tensor,
    TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr,
    IS_GRAY: tl.constexpr,
) -> None:  # fmt: skip
    """Write the image channels of `out`. A uint8 `out` is rounded, not normalized."""
    tile_columns = tl.cdiv(width, TILE_WIDTH)
    tile_count = tile_columns * tl.cdiv(height, TILE_HEIGHT)
    sample_index = tl.program_id(0) // tile_count
    top = tl.program_id(0) % tile_count // tile_columns * TILE_HEIGHT
    left = tl.program_id(0) % tile_columns * TILE_WIDTH
    column = tl.arange(0, TILE_WIDTH)[None, :]
    row = tl.arange(0, TILE_HEIGHT)[:, None]
    x, y = left + column, top + row

    sample = samples + sample_index * count_words(SAMPLE)
    sample_floats = sample.to(tl.pointer_type(tl.float32))
    fill = tl.load(sample_floats + get_offset(SAMPLE, "fill"))
    blue = tl.zeros([TILE_HEIGHT, TILE_WIDTH], tl.float32) + fill
    green = blue
    red = blue
    first_layer = tl.load(sample + get_offset(SAMPLE, "first_layer"))
    for index in range(first_layer, tl.load(sample + get_offset(SAMPLE, "end_layer"))):
        layer = layers + index * count_words(LAYER)
        floats = layer.to(tl.pointer_type(tl.float32))
        inverse = (layer + get_offset(LAYER, "inverse")).to(tl.pointer_type(tl.float64))
        edge = tl.load(floats + get_offset(LAYER, "edge"))
        last_x = tl.load(layer + get_offset(LAYER, "width")) - 1
        last_y = tl.load(layer + get_offset(LAYER, "height")) - 1
        x0, x1, x_fraction, x_coverage = _locate_taps(inverse, left, top, column, row, last_x, edge)
        y0, y1, y_fraction, y_coverage = _locate_taps(
            inverse + 3, left, top, column, row, last_y, edge
        )
        mask = x_coverage * y_coverage > 0
        mask &= x >= tl.load(layer + get_offset(LAYER, "left"))
        mask &= y >= tl.load(layer + get_offset(LAYER, "top"))
        mask &= x < tl.load(layer + get_offset(LAYER, "right"))
        mask &= y < tl.load(layer + get_offset(LAYER, "bottom"))
        weight = tl.load(floats + get_offset(LAYER, "weight"))
        weight = tl.where(mask, x_coverage * y_coverage * weight, 0.0)

        pixels = uploaded
        if tl.load(layer + get_offset(LAYER, "is_decoded")) != 0:
            pixels = decoded
        pixels += tl.load(layer + get_offset(LAYER, "offset"))
        stride = tl.load(layer + get_offset(LAYER, "stride"))
        taps = (
            tl.load(pixels + (y0 * stride + x0), mask, 0),
            tl.load(pixels + (y0 * stride + x1), mask, 0),
            tl.load(pixels + (y1 * stride + x0), mask, 0),
            tl.load(pixels + (y1 * stride + x1), mask, 0),
        )
        blue += (_interpolate_channel(taps, x_fraction, y_fraction, 0) - fill) * weight
        green += (_interpolate_channel(taps, x_fraction, y_fraction, 8) - fill) * weight
        red += (_interpolate_channel(taps, x_fraction, y_fraction, 16) - fill) * weight

    red = tl.clamp(red, 0.0, 255.0)
    green = tl.clamp(green, 0.0, 255.0)
    blue = tl.clamp(blue, 0.0, 255.0)
    first_step = tl.load(sample + get_offset(SAMPLE, "first_step"))
    for index in range(first_step, tl.load(sample + get_offset(SAMPLE, "end_step"))):
        step = color_steps + index * COLOR_STEP_COLUMN_COUNT
        red, green, blue = _apply_color_step(step, red, green, blue, x, y)

    if IS_GRAY:
        blue = BLUE_LUMA * blue + GREEN_LUMA * green + RED_LUMA * red
    else:
        is_rgb = tl.load(sample + get_offset(SAMPLE, "is_rgb")) != 0
        red, blue = tl.where(is_rgb, blue, red), tl.where(is_rgb, red, blue)
    channels = blue, green, red
    normalization = sample_floats + get_offset(SAMPLE, "normalization")
    target = out + sample_index.to(tl.int64) * sample_stride + (y * width + x) * pixel_stride
    for channel in tl.static_range(1 if IS_GRAY else 3):
        value = channels[channel]
        if out.dtype.element_ty == tl.uint8:
            value += 0.5
        else:
            value -= tl.load(normalization + channel)
            value *= tl.load(normalization + 3 + channel)
        tl.store(target + channel * channel_stride, value, (x < width) & (y < height))


@triton.jit
def _locate_taps(
    coefficients: tl.tensor, left: tl.tensor, top: tl.tensor, column: tl.tensor, row: tl.tensor,
    last: tl.tensor, edge: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """On one axis: both taps, from 0 to `last`, the weight of the second, and the coverage."""
    per_column, per_row = tl.load(coefficients), tl.load(coefficients + 1)
    origin = (per_column * left + per_row * top + tl.load(coefficients + 2)).to(tl.float32)
    position = origin + (per_row.to(tl.float32) * row + per_column.to(tl.float32) * column)
    end = last.to(tl.float32)
    coverage = tl.clamp((tl.minimum(position, end - position) + 0.5) * edge + 0.5, 0.0, 1.0)
    position = tl.minimum(tl.maximum(position, 0.0), end)
    first = position.to(tl.int32)
    return first, tl.minimum(first + 1, last), position - first.to(tl.float32), coverage


@triton.jit
def _interpolate_channel(
    taps: tl.tuple, x_fraction: tl.tensor, y_fraction: tl.tensor, SHIFT: tl.constexpr
) -> tl.tensor:
    upper = (taps[0] >> SHIFT & 255).to(tl.float32)
    upper += ((taps[1] >> SHIFT & 255).to(tl.float32) - upper) * x_fraction
    lower = (taps[2] >> SHIFT & 255).to(tl.float32)
    lower += ((taps[3] >> SHIFT & 255).to(tl.float32) - lower) * x_fraction
    return upper + (lower - upper) * y_fraction


@triton.jit
def _apply_color_step(
    step: tl.tensor, red: tl.tensor, green: tl.tensor, blue: tl.tensor, x: tl.tensor, y: tl.tensor
) -> tl.tuple:
    """See `BatchPlan.color_steps`."""
    operation = tl.load(step)
    a, b, c = tl.load(step + 1), tl.load(step + 2), tl.load(step + 3)
    d, e = tl.load(step + 4), tl.load(step + 5)
    if operation == ADJUST_HSV:
        value = tl.maximum(tl.maximum(red, green), blue)
        chroma = value - tl.minimum(tl.minimum(red, green), blue)
        is_red, is_green = value == red, value == green
        offset = tl.where(is_red, green - blue, tl.where(is_green, blue - red, red - green))
        hue = tl.where(is_red, 0.0, tl.where(is_green, 2.0, 4.0))  # in sixths of a circle
        hue += offset / tl.maximum(chroma, 1e-12) + 6 * a
        hue -= 6 * tl.floor(hue * (1 / 6))
        saturation = chroma / tl.maximum(value, 1.0) * b + c * tl.minimum(chroma, 1.0)
        value = tl.clamp(value * d + e, 0.0, 255.0)
        chroma = value * tl.clamp(saturation, 0.0, 1.0)
        red = value - chroma * tl.clamp(2 - tl.abs(hue - 3), 0.0, 1.0)
        green = value - chroma * tl.clamp(tl.abs(hue - 2) - 1, 0.0, 1.0)
        blue = value - chroma * tl.clamp(tl.abs(hue - 4) - 1, 0.0, 1.0)
    elif operation == SCALE_LEVELS:
        red = tl.clamp((red + a) * b, 0.0, 255.0)
        green = tl.clamp((green + a) * b, 0.0, 255.0)
        blue = tl.clamp((blue + a) * b, 0.0, 255.0)
    elif operation == ERASE:
        is_erased = (x >= a) & (y >= b) & (x < c) & (y < d)
        red = tl.where(is_erased, e, red)
        green = tl.where(is_erased, e, green)
        blue = tl.where(is_erased, e, blue)
    elif operation == ROUND:
        red, green, blue = tl.floor(red + 0.5), tl.floor(green + 0.5), tl.floor(blue + 0.5)
    return red, green, blue
