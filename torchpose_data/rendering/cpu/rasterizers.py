"""Kernels that draw the primitives of a plan into contiguous (samples, C, h, w) float32 maps."""

import math

import numpy as np

from ...core.jit import kernel
from ..plan import LIMB_HALF_WIDTH
from . import simd
from .footprint import CACHE_LINE
from .simd import LANES


@kernel
def draw_gaussians(
    maps: np.ndarray,
    first_channel: int,
    channel_count: int,
    table: np.ndarray,
    is_additive: bool,
    has_background: bool,
) -> None:
    """See `GaussianMaps`. Each plane is cleared and drawn while it is in the cache."""
    profiles = np.empty((4, max(maps.shape[2], maps.shape[3])))
    entry = 0
    for sample in range(len(maps)):
        background = maps[sample, first_channel + channel_count - 1 + has_background].reshape(-1)
        if has_background:
            background[:] = 1
        for channel in range(channel_count):
            plane = maps[sample, first_channel + channel]
            cells = plane.reshape(-1)
            cells[:] = 0
            first_entry = entry
            while entry < len(table) and table[entry, 0] == sample and table[entry, 1] == channel:
                _draw_gaussian(plane, table[entry], is_additive, profiles)
                entry += 1
            if has_background and entry > first_entry:
                for index in range(len(cells)):
                    background[index] = min(background[index], np.float32(1) - cells[index])


@kernel
def _draw_gaussian(
    plane: np.ndarray, gaussian: np.ndarray, is_additive: bool, profiles: np.ndarray
) -> None:
    _, _, x, y, sigma, min_x, min_y, end_x, end_y, cutoff, peak = gaussian
    radius = sigma * math.sqrt(2 * cutoff)
    left, right = _clip_range(x, radius, min_x, end_x, plane.shape[1])
    top, bottom = _clip_range(y, radius, min_y, end_y, plane.shape[0])
    if left >= right or top >= bottom:
        return
    x_values, x_exponents = profiles[0, : right - left], profiles[1, : right - left]
    y_values, y_exponents = profiles[2, : bottom - top], profiles[3, : bottom - top]
    _compute_profile(left - x, sigma, x_values, x_exponents)
    _compute_profile(top - y, sigma, y_values, y_exponents)
    for row in range(bottom - top):
        cells = plane[top + row, left:right]
        factor = peak * y_values[row]
        y_exponent = y_exponents[row]
        for index in range(len(cells)):
            value = factor * x_values[index] if y_exponent + x_exponents[index] <= cutoff else 0.0
            previous = cells[index]
            cells[index] = min(previous + value, 1.0) if is_additive else max(previous, value)


@kernel
def _clip_range(
    center: float, radius: float, start: float, end: float, size: int
) -> tuple[int, int]:
    start = max(np.ceil(center - radius), start)
    end = min(np.floor(center + radius) + 1, end)
    return int(min(max(start, 0), size)), int(min(max(end, 0), size))


@kernel
def _compute_profile(
    offset: float, sigma: float, values: np.ndarray, exponents: np.ndarray
) -> None:
    """Consecutive values of a Gaussian have a ratio that itself changes by a constant ratio."""
    falloff = 0.5 / sigma**2
    value = math.exp(-falloff * offset**2)
    ratio = math.exp(-falloff * (2 * offset + 1))
    ratio_step = math.exp(-2 * falloff)
    for index in range(len(values)):
        values[index] = value
        exponents[index] = falloff * (offset + index) ** 2
        value *= ratio
        ratio *= ratio_step


@kernel
def draw_segments(
    maps: np.ndarray, first_channel: int, limb_count: int, table: np.ndarray, is_averaged: bool
) -> None:
    """See `AffinityFields`."""
    counts = np.empty(maps.shape[2:], np.uint16)
    entry = 0
    for sample in range(len(maps)):
        for limb in range(limb_count):
            field = maps[sample, first_channel + 2 * limb : first_channel + 2 * limb + 2]
            field.reshape(-1)[:] = 0
            if is_averaged:
                counts.reshape(-1)[:] = 0
            while entry < len(table) and table[entry, 0] == sample and table[entry, 1] == limb:
                _draw_segment(field, counts, table[entry], is_averaged)
                entry += 1


@kernel
def _draw_segment(
    field: np.ndarray, counts: np.ndarray, segment: np.ndarray, is_averaged: bool
) -> None:
    _, _, x0, y0, x1, y1 = segment
    length = math.hypot(x1 - x0, y1 - y0)
    unit_x, unit_y = (x1 - x0) / length, (y1 - y0) / length
    left, right = _get_extent(x0, x1, field.shape[2], is_averaged)
    top, bottom = _get_extent(y0, y1, field.shape[1], is_averaged)
    for y in range(top, bottom):
        for x in range(left, right):
            normal = (x - x0) * unit_y - (y - y0) * unit_x
            if abs(normal) > LIMB_HALF_WIDTH:
                continue
            if not is_averaged:
                field[0, y, x], field[1, y, x] = unit_x, unit_y
                continue
            tangent = (x - x0) * unit_x + (y - y0) * unit_y
            if normal**2 + max(-tangent, tangent - length, 0.0) ** 2 <= LIMB_HALF_WIDTH**2:
                counts[y, x] += 1
                field[0, y, x] += (unit_x - field[0, y, x]) / counts[y, x]
                field[1, y, x] += (unit_y - field[1, y, x]) / counts[y, x]


@kernel
def _get_extent(a: float, b: float, size: int, is_inclusive: bool) -> tuple[int, int]:
    first = np.floor(min(a, b) - LIMB_HALF_WIDTH + 0.5)
    end = np.floor(max(a, b) + LIMB_HALF_WIDTH + 0.5) + is_inclusive
    return int(min(max(first, 0), size)), int(min(max(end, 0), size))


@kernel
def broadcast_weights(maps: np.ndarray, planes: np.ndarray, factors: np.ndarray) -> None:
    """Set maps[s, c] to planes[s] x factors[s, c], with stores that bypass the cache."""
    for sample in range(len(maps)):
        weights = planes[sample].reshape(-1)
        size = len(weights)
        for channel in range(factors.shape[1]):
            cells = maps[sample, channel].reshape(-1)
            factor = np.float32(factors[sample, channel])
            source, target = np.int64(weights.ctypes.data), np.int64(cells.ctypes.data)
            start = min(int(-target % CACHE_LINE // 4), size)
            end = start + (size - start) // LANES * LANES
            for index in range(start):
                cells[index] = weights[index] * factor
            for index in range(start, end, LANES):
                simd.stream_multiple(source + 4 * index, factor, target + 4 * index)
            for index in range(end, size):
                cells[index] = weights[index] * factor
    simd.finish_streaming()
