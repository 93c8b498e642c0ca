"""Rasterizers. Each cell gathers its primitives in the table's order, so there are no atomics.

Whether a primitive covers a cell is decided in float64, as on the CPU. `starts` has the first row
of the table for each sample and channel, and then the number of rows.
"""

import triton
import triton.language as tl

from ... import plan
from .. import records
from .fields import count_words, get_offset

GAUSSIAN = tl.constexpr("sample channel x y sigma left top right bottom cutoff peak")
SEGMENT = tl.constexpr(records.SEGMENT_COLUMNS)
LIMB_HALF_WIDTH = tl.constexpr(plan.LIMB_HALF_WIDTH)


@triton.jit
def draw_gaussians(
    table: tl.tensor, starts: tl.tensor, out: tl.tensor, channel_count: tl.tensor,
    cell_count: tl.tensor, width: tl.tensor, sample_stride: tl.tensor, channel_stride: tl.tensor,
    cell_stride: tl.tensor, IS_ADDITIVE: tl.constexpr, HAS_BACKGROUND: tl.constexpr,
    CELLS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """See `GaussianMaps`. In `table`, sigma is replaced by 1 / (2 sigma^2)."""
    sample, cell, x, y = _locate_cells(cell_count, width, CELLS)
    target = out + sample.to(tl.int64) * sample_stride + cell * cell_stride
    peaks = tl.zeros([CELLS, CHANNELS], tl.float32)
    for first_channel in range(0, channel_count, CHANNELS):
        channel = first_channel + tl.arange(0, CHANNELS)[None, :]
        start, count = _find_rows(starts, sample, channel, channel_count)
        total = tl.zeros([CELLS, CHANNELS], tl.float32)
        for index in range(tl.max(count)):
            row = table + (start + index) * count_words(GAUSSIAN)
            mask = index < count
            dx = x - tl.load(row + get_offset(GAUSSIAN, "x"), mask, 0)
            dy = y - tl.load(row + get_offset(GAUSSIAN, "y"), mask, 0)
            falloff = tl.load(row + get_offset(GAUSSIAN, "sigma"), mask, 0)
            exponent = falloff * (dy * dy) + falloff * (dx * dx)
            is_covered = _is_inside(row + get_offset(GAUSSIAN, "left"), mask, x, y)
            is_covered &= exponent <= tl.load(row + get_offset(GAUSSIAN, "cutoff"), mask, 0)
            peak = tl.load(row + get_offset(GAUSSIAN, "peak"), mask, 0).to(tl.float32)
            value = tl.where(is_covered, peak * tl.exp(-exponent.to(tl.float32)), 0.0)
            total = tl.minimum(total + value, 1.0) if IS_ADDITIVE else tl.maximum(total, value)
        is_stored = (cell < cell_count) & (channel < channel_count)
        tl.store(target + channel * channel_stride, total, is_stored)
        peaks = tl.maximum(peaks, total)
    if HAS_BACKGROUND:
        background = 1 - tl.max(peaks, 1, keep_dims=True)
        tl.store(target + channel_count * channel_stride, background, cell < cell_count)


@triton.jit
def draw_segments(
    table: tl.tensor, starts: tl.tensor, out: tl.tensor, limb_count: tl.tensor,
    cell_count: tl.tensor, width: tl.tensor, sample_stride: tl.tensor, channel_stride: tl.tensor,
    cell_stride: tl.tensor, IS_AVERAGED: tl.constexpr, CELLS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """See `AffinityFields`. `table` has the columns of SEGMENT."""
    sample, cell, x, y = _locate_cells(cell_count, width, CELLS)
    target = out + sample.to(tl.int64) * sample_stride + cell * cell_stride
    for first_limb in range(0, limb_count, CHANNELS):
        limb = first_limb + tl.arange(0, CHANNELS)[None, :]
        start, count = _find_rows(starts, sample, limb, limb_count)
        field_x = tl.zeros([CELLS, CHANNELS], tl.float32)
        field_y = tl.zeros([CELLS, CHANNELS], tl.float32)
        overlap_count = tl.zeros([CELLS, CHANNELS], tl.float32)
        for index in range(tl.max(count)):
            row = table + (start + index) * count_words(SEGMENT)
            mask = index < count
            dx = x - tl.load(row + get_offset(SEGMENT, "x"), mask, 0)
            dy = y - tl.load(row + get_offset(SEGMENT, "y"), mask, 0)
            unit_x = tl.load(row + get_offset(SEGMENT, "unit_x"), mask, 0)
            unit_y = tl.load(row + get_offset(SEGMENT, "unit_y"), mask, 0)
            normal = dx * unit_y - dy * unit_x
            is_covered = _is_inside(row + get_offset(SEGMENT, "left"), mask, x, y)
            is_covered &= tl.abs(normal) <= LIMB_HALF_WIDTH
            if IS_AVERAGED:
                tangent = dx * unit_x + dy * unit_y
                length = tl.load(row + get_offset(SEGMENT, "length"), mask, 0)
                excess = tl.maximum(tl.maximum(-tangent, tangent - length), 0.0)
                is_covered &= normal * normal + excess * excess <= LIMB_HALF_WIDTH**2
                overlap_count += is_covered.to(tl.float32)
            previous = tl.where(IS_AVERAGED, 1.0, 0.0)
            field_x = tl.where(is_covered, previous * field_x + unit_x.to(tl.float32), field_x)
            field_y = tl.where(is_covered, previous * field_y + unit_y.to(tl.float32), field_y)
        scale = 1 / tl.maximum(overlap_count, 1.0)
        is_stored = (cell < cell_count) & (limb < limb_count)
        tl.store(target + 2 * limb * channel_stride, field_x * scale, is_stored)
        tl.store(target + (2 * limb + 1) * channel_stride, field_y * scale, is_stored)


@triton.jit
def _locate_cells(cell_count: tl.tensor, width: tl.tensor, CELLS: tl.constexpr) -> tl.tuple:
    """This program's sample, and the index, x and y of its cells as columns."""
    tile_count = tl.cdiv(cell_count, CELLS)
    cell = tl.program_id(0) % tile_count * CELLS + tl.arange(0, CELLS)[:, None]
    x, y = (cell % width).to(tl.float64), (cell // width).to(tl.float64)
    return tl.program_id(0) // tile_count, cell, x, y


@triton.jit
def _find_rows(
    starts: tl.tensor, sample: tl.tensor, channel: tl.tensor, channel_count: tl.tensor
) -> tl.tuple:
    pointer = starts + sample * channel_count + channel
    start = tl.load(pointer, channel < channel_count, 0)
    return start, tl.load(pointer + 1, channel < channel_count, 0) - start


@triton.jit
def _is_inside(window: tl.tensor, mask: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """`window` points to left, top, right and bottom. False wherever `mask` is."""
    is_inside = (x >= tl.load(window, mask, 0)) & (y >= tl.load(window + 1, mask, 0))
    return is_inside & (x < tl.load(window + 2, mask, 0)) & (y < tl.load(window + 3, mask, 0))
