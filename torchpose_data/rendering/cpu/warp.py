"""The bilinear warp, from any image directly into a batch."""

from functools import cache

import cv2
import numpy as np

from ...core.affine import IDENTITY, Affine, Floats
from ...core.jit import kernel, strided_kernel
from ..plan import ERASE, SOFT_EDGE
from . import footprint, simd
from .color import apply_color_steps, store_planes
from .rgb_warp import SCALAR, choose_store_mode, get_edge, get_source_line, warp_rgb
from .simd import FLOATS, LANES, STREAMED

_STRIP_PIXELS = 2**13
_MIN_STRIP_ROWS = 8
_MAX_PREFETCH_BYTES = 2**21
_MAX_COPY_RATIO = 16  # source pixels an output pixel; above it, interleaving mostly copies unread


@cache
def get_identity_normalization(channel_count: int) -> np.ndarray:
    return np.array([[0] * channel_count, [1] * channel_count], np.float32)


def warp(
    source: np.ndarray,
    matrix: Affine,
    out: np.ndarray,
    normalization: np.ndarray,
    fill: float,
    sharpness: float = SOFT_EDGE,
    origin: tuple[int, int] = (0, 0),
    color_steps: np.ndarray | None = None,
) -> None:
    """Write normalized pixels into `out`. Those outside the source are `fill`.

    Args:
        source: (h, w, C) uint8 or float32, with any strides.
        matrix: from the image to the output.
        out: (C, H, W) float32; or uint8, rounded, for values from 0 to 255.
        normalization: (2, C) float32; a value is (pixel - first row) x second row.
        origin: the (x, y) of `source` in the image. A patch gives the same bits as its image.
        color_steps: one sample's (steps, 6) rows of `BatchPlan.color_steps`.
    """
    if source.size == 0:
        source, matrix, origin = np.full((1, 1, len(out)), fill, source.dtype), IDENTITY, (0, 0)
    inverse = matrix.inverse().to_tuple()
    is_rgb = len(out) == 3 and source.itemsize == 1
    if color_steps is not None:
        _warp_strips(
            source, origin, inverse, out, normalization, float(fill), sharpness, color_steps
        )
    elif is_rgb or origin != (0, 0) or not _copy_window(source, inverse, out, normalization):
        _warp(source, origin, inverse, out, normalization, float(fill), sharpness)


@strided_kernel
def _warp_strips(
    source: np.ndarray,
    origin: tuple[int, int],
    inverse: Floats,
    out: np.ndarray,
    normalization: np.ndarray,
    fill: float,
    sharpness: float,
    color_steps: np.ndarray,
) -> None:
    """Warp, recolor and normalize one strip at a time, so that it stays in the cache."""
    channel_count, height, width = out.shape
    pitch = -(-width // LANES) * LANES  # every row starts a cache line, and holds whole vectors
    row_count = min(max(_STRIP_PIXELS // pitch, _MIN_STRIP_ROWS), height)
    memory = np.zeros(channel_count * row_count * pitch + LANES, np.float32)
    start = -np.int64(memory.ctypes.data) % footprint.CACHE_LINE // 4
    for top in range(0, height, row_count):
        rows = out[:, top : top + row_count]
        strip = memory[start : start + channel_count * rows.shape[1] * pitch]
        planes = strip.reshape(channel_count, -1, pitch)
        warp_strip(source, origin, inverse, top, planes[:, :, :width], fill, sharpness)
        apply_color_steps(planes, top, color_steps)
        store_planes(planes, rows, normalization)


@kernel
def warp_strip(
    source: np.ndarray,
    origin: tuple[int, int],
    inverse: Floats,
    top: int,
    strip: np.ndarray,
    fill: float,
    sharpness: float,
) -> None:
    """Write the unnormalized output from row `top` on into `strip`, which stays in the cache."""
    identity = np.zeros((2, len(strip)), np.float32)[::1, ::1]
    identity[1] = 1
    store_mode = choose_store_mode(strip)
    store_mode = FLOATS if store_mode == STREAMED else store_mode
    xx, xy, x0, yx, yy, y0 = inverse
    moved = xx, xy, x0 + xy * top, yx, yy, y0 + yy * top
    _warp_planes(source, origin, moved, strip, identity, fill, sharpness, store_mode)


def recolor_bytes(rgb: np.ndarray, color_steps: np.ndarray) -> np.ndarray:
    """A copy of (H, W, C) RGB or grey bytes after `color_steps`."""
    if (color_steps[:, 0] == ERASE).all():
        rgb = rgb.copy()
        for _, left, top, right, bottom, fill in (color_steps + 0.5).astype(int).tolist():
            rgb[top:bottom, left:right] = fill
        return rgb
    planes = np.empty((rgb.shape[2], *rgb.shape[:2]), np.float32)
    warp(rgb, IDENTITY, planes[::-1], get_identity_normalization(len(planes)), 0)
    apply_color_steps(planes, 0, color_steps)
    return cv2.merge([cv2.convertScaleAbs(plane) for plane in planes[::-1]]).reshape(rgb.shape)


def _copy_window(
    source: np.ndarray, inverse: Floats, out: np.ndarray, normalization: np.ndarray
) -> bool:
    """Handle an integer crop or mirror exactly: interpolation would round float pixels."""
    xx, xy, x0, yx, yy, top = inverse
    _, height, width = out.shape
    left = x0 - (width - 1) * (xx < 0)
    is_inside = 0 <= left <= source.shape[1] - width and 0 <= top <= source.shape[0] - height
    if (abs(xx), xy, yx, yy, left % 1, top % 1) != (1, 0, 0, 1, 0, 0) or not is_inside:
        return False
    window = source[int(top) : int(top) + height, int(left) : int(left) + width]
    out[...] = window.transpose(2, 0, 1)
    if out.itemsize > 1:
        out -= normalization[0, :, None, None]
        out *= normalization[1, :, None, None]
    for plane in out if xx < 0 else ():  # NumPy is slow along reversed rows
        plane[...] = cv2.flip(plane, 1)
    return True


@strided_kernel
def _warp(
    source: np.ndarray,
    origin: tuple[int, int],
    inverse: Floats,
    out: np.ndarray,
    normalization: np.ndarray,
    fill: float,
    sharpness: float,
) -> None:
    store_mode = choose_store_mode(out)
    _warp_planes(source, origin, inverse, out, normalization, fill, sharpness, store_mode)


@kernel
def _warp_planes(
    source: np.ndarray,
    origin: tuple[int, int],
    inverse: Floats,
    out: np.ndarray,
    normalization: np.ndarray,
    fill: float,
    sharpness: float,
    store_mode: int,
) -> None:
    channels, height, width = out.shape
    source, inverse = footprint.crop_source(source, origin, inverse, height, width)
    rows, columns, _ = source.shape
    row_bytes, pixel_bytes, plane_bytes = source.strides
    is_interleaved = channels == 1 or plane_bytes == source.itemsize
    is_rotated = inverse[1] != 0 or inverse[3] != 0
    if is_rotated and is_interleaved and rows * columns * pixel_bytes <= _MAX_PREFETCH_BYTES:
        footprint.prefetch(source, inverse, height, width)
    is_vectorized = store_mode != SCALAR and source.itemsize == 1 and min(rows, columns) >= 2
    if is_vectorized and not (
        is_interleaved and pixel_bytes == 3 and 6 <= row_bytes < 2**31 // rows
    ):
        is_vectorized = rows * columns <= min(_MAX_COPY_RATIO * height * width, 2**29)
        if is_vectorized:
            source = footprint.interleave_source(source, inverse, height, width)
    if is_vectorized:
        warp_rgb(source, inverse, out, normalization, fill, sharpness, store_mode)
    else:
        _warp_scalar(source, inverse, out, normalization, fill, sharpness)


@kernel
def _warp_scalar(
    source: np.ndarray,
    inverse: Floats,
    out: np.ndarray,
    normalization: np.ndarray,
    fill: float,
    sharpness: float,
) -> None:
    channels, height, width = out.shape
    edge = get_edge(source, sharpness)
    fill_value = np.float32(fill)
    has_right, has_below = source.shape[1] > 1, source.shape[0] > 1
    rounding = np.float32(0.5 if out.itemsize == 1 else 0)
    fractions = np.empty((simd.TAP_ROWS, LANES), np.float32)
    taps = fractions.view(np.uint32)
    for y in range(height):
        for x in range(0, width, LANES):
            line = get_source_line(inverse, x, y)
            simd.locate_taps(line, edge, (0, 1), np.int64(taps.ctypes.data))
            for c in range(channels):
                base, gain = fill_value - normalization[0, c], normalization[1, c]
                for i in range(min(LANES, width - x)):
                    value = np.float32(0)
                    coverage = fractions[4, i]
                    if coverage:
                        left, top = taps[0, i], taps[1, i]
                        right, bottom = np.uint32(left + has_right), np.uint32(top + has_below)
                        dx, dy = fractions[2, i], fractions[3, i]
                        above = _interpolate(source[top, left, c], source[top, right, c], dx)
                        below = _interpolate(source[bottom, left, c], source[bottom, right, c], dx)
                        value = (_interpolate(above, below, dy) - fill_value) * coverage
                    out[c, y, np.uint32(x + i)] = (value + base) * gain + rounding


@kernel
def _interpolate(a: np.float32, b: np.float32, fraction: np.float32) -> np.float32:
    return np.float32(a) + (np.float32(b) - np.float32(a)) * fraction
