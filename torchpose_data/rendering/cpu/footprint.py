"""The part of a source that a warp reads, prefetched in memory order.

A rotated path through an image defeats the hardware prefetcher, and planes cost three
times the loads of interleaved pixels.
"""

import math

import numpy as np

from ...core.affine import Floats
from ...core.jit import kernel
from . import simd

Line = tuple[float, float, float, float]  # x, y, and what a step adds to each
Bounds = tuple[float, float, float, float]  # left, top, right, bottom

CACHE_LINE = 64
_ROWS_AHEAD = 8
_TAP_RADIUS = 1.1  # of a bilinear tap, with room for float32's rounding


@kernel
def clip_line(line: Line, bounds: Bounds, count: int) -> tuple[int, int]:
    """The range of the `count` steps along `line` that lie within `bounds`."""
    first, last = 0.0, count - 1.0
    for axis in range(2):
        start, step, low, high = line[axis], line[2 + axis], bounds[axis], bounds[2 + axis]
        if step != 0:
            a, b = (low - start) / step, (high - start) / step
            first, last = max(first, min(a, b)), min(last, max(a, b))
        elif not low <= start <= high:
            return 0, 0
    return (math.ceil(first), math.floor(last) + 1) if first <= last else (0, 0)


@kernel
def crop_source(
    source: np.ndarray, origin: tuple[int, int], inverse: Floats, height: int, width: int
) -> tuple[np.ndarray, Floats]:
    """`source` without the margins that an output of this size cannot show, and `inverse` to suit.

    `inverse` leads into a whole image, in which `source` starts at `origin`.
    """
    (xx, xy, x0, yx, yy, y0), (x, y) = inverse, origin
    left, right = _get_source_range(x0, xx * (width - 1), xy * (height - 1), x, x + source.shape[1])
    top, bottom = _get_source_range(y0, yx * (width - 1), yy * (height - 1), y, y + source.shape[0])
    return source[top - y : bottom - y, left - x : right - x], (xx, xy, x0 - left, yx, yy, y0 - top)


@kernel
def prefetch(source: np.ndarray, inverse: Floats, height: int, width: int) -> None:
    """Start to load the visible pixels of a `source` whose channels are interleaved."""
    for y in range(len(source)):
        first, end = _get_visible_columns(inverse, y, source.shape[1], height, width)
        row = np.int64(source.ctypes.data) + y * source.strides[0]
        start, stop = row + first * source.strides[1], row + end * source.strides[1]
        for address in range(start & -CACHE_LINE, stop if end else 0, CACHE_LINE):
            simd.prefetch(address)


@kernel
def interleave_source(source: np.ndarray, inverse: Floats, height: int, width: int) -> np.ndarray:
    """A contiguous copy of three channels of bytes, in which only the visible pixels are set."""
    out = np.empty(source.shape, source.dtype)
    columns, (row_bytes, pixel_bytes, plane_bytes) = source.shape[1], source.strides
    for y in range(len(source)):
        first, end = _get_visible_columns(inverse, y, columns, height, width)
        if pixel_bytes == 1 and columns >= simd.INTERLEAVED:
            row = np.int64(source.ctypes.data) + y * row_bytes
            target = np.int64(out.ctypes.data) + 3 * y * columns
            for start in range(first, end, simd.INTERLEAVED):
                x = min(start, columns - simd.INTERLEAVED)
                for plane in range(3):
                    simd.prefetch(row + _ROWS_AHEAD * row_bytes + plane * plane_bytes + x)
                simd.interleave((row + x, plane_bytes), target + 3 * x)
        else:
            for x in range(first, end):
                for c in range(3):
                    out[y, x, c] = source[y, x, c]
    return out


@kernel
def _get_source_range(start: float, a: float, b: float, begin: int, end: int) -> tuple[int, int]:
    """A non-empty range that includes every tap, so that the output shows no cropped edge."""
    low = start + min(a, 0) + min(b, 0) - _TAP_RADIUS
    high = start + max(a, 0) + max(b, 0) + _TAP_RADIUS
    first = int(min(max(low, begin), max(end - 2, begin)))
    return first, int(min(max(high + 2, first + 2), end))


@kernel
def _get_visible_columns(
    inverse: Floats, y: int, columns: int, height: int, width: int
) -> tuple[int, int]:
    area = inverse[0] * inverse[4] - inverse[1] * inverse[3]
    xx, xy, yx, yy = inverse[4] / area, -inverse[1] / area, -inverse[3] / area, inverse[0] / area
    x_term, y_term = _TAP_RADIUS * (abs(xx) + abs(xy)), _TAP_RADIUS * (abs(yx) + abs(yy))
    row = y - inverse[5]
    line = xy * row - xx * inverse[2], yy * row - yx * inverse[2], xx, yx
    return clip_line(line, (-x_term, -y_term, width - 1 + x_term, height - 1 + y_term), columns)
