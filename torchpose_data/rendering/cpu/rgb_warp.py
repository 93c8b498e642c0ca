"""The warp's vector loops, for a source of three interleaved bytes a pixel.

The loops for a matrix that does not rotate, or only translates, skip work but give the same bits.
"""

import numpy as np

from ...core.affine import Floats
from ...core.jit import kernel
from . import simd
from .footprint import CACHE_LINE, Line, clip_line
from .simd import BYTES, FLOATS, LANES, REVERSED_PIXELS, STREAMED

Edge = tuple[np.float32, np.float32, np.float32]  # the source's last x and y, and the sharpness
Scaling = tuple[np.float32, ...]  # the fill, three times fill - center, then three gains

SCALAR = -1  # in place of a store mode
_BLEND_BYTES = 3 * LANES * 4


@kernel
def choose_store_mode(out: np.ndarray) -> int:
    """How vectors are stored in (C, H, W) `out`; `SCALAR` if they cannot be."""
    (channels, _, width), (plane_bytes, row_bytes, pixel_bytes) = out.shape, out.strides
    if channels != 3 or width < LANES:
        return SCALAR
    if pixel_bytes != out.itemsize:
        is_reversed_pixels = out.itemsize == 1 and plane_bytes == -1 and pixel_bytes == 3
        return REVERSED_PIXELS if is_reversed_pixels else SCALAR
    if out.itemsize == 1:
        return BYTES
    # A batch is larger than the cache: streaming saves fetching lines only to overwrite them.
    is_aligned = (np.int64(out.ctypes.data) | plane_bytes | row_bytes | 4 * width) % CACHE_LINE == 0
    return STREAMED if is_aligned else FLOATS


@kernel
def warp_rgb(
    source: np.ndarray,
    inverse: Floats,
    out: np.ndarray,
    normalization: np.ndarray,
    fill: float,
    sharpness: float,
    store_mode: int,
) -> None:
    _, height, width = out.shape
    fill_value, edge = np.float32(fill), get_edge(source, sharpness)
    centers, gains = normalization[0], normalization[1]
    bases = fill_value - centers[0], fill_value - centers[1], fill_value - centers[2]
    scaling = (fill_value, *bases, gains[0], gains[1], gains[2])
    xx, xy, x0, yx, yy, y0 = inverse
    is_inside = 0 <= x0 <= source.shape[1] - width and 0 <= y0 <= source.shape[0] - height
    if xy or yx:
        _warp_rotated(source, inverse, out, edge, scaling, store_mode)
    elif xx == yy == 1 and x0 % 1 == y0 % 1 == 0 and is_inside:
        _warp_translated(source[int(y0) :, int(x0) :], out, scaling, store_mode)
    else:
        _warp_axis_aligned(source, inverse, out, edge, scaling, store_mode)
    simd.finish_streaming()


@kernel
def _warp_rotated(
    source: np.ndarray,
    inverse: Floats,
    out: np.ndarray,
    edge: Edge,
    scaling: Scaling,
    store_mode: int,
) -> None:
    (_, height, width), (plane_bytes, row_bytes, item) = out.shape, out.strides
    pixels, start = (np.int64(source.ctypes.data), source.strides[0]), np.int64(out.ctypes.data)
    steps, last = -(-width // LANES), width - LANES  # the last step may overlap the one before
    table = np.empty((steps, simd.TAP_ROWS, LANES), np.float32)
    for y in range(height):
        first, end = _get_visible_steps(get_source_line(inverse, 0, y), source.shape, width)
        # Located a row ahead of their use, offsets come from memory, not out of vector lanes.
        for step in range(first, end):
            taps = np.int64(table.ctypes.data) + step * simd.TAP_BYTES
            line = get_source_line(inverse, min(step * LANES, last), y)
            simd.locate_taps(line, edge, (pixels[1], 3), taps)
        for step in range(steps):
            target = (start + y * row_bytes + min(step * LANES, last) * item, plane_bytes)
            if first <= step < end:
                taps = np.int64(table.ctypes.data) + step * simd.TAP_BYTES
                simd.sample(pixels, taps, scaling, target, store_mode)
            else:
                simd.write_fill(scaling, target, store_mode)


@kernel
def _warp_axis_aligned(
    source: np.ndarray,
    inverse: Floats,
    out: np.ndarray,
    edge: Edge,
    scaling: Scaling,
    store_mode: int,
) -> None:
    """Every row has the same taps, and a source row's blends serve each output row next to it."""
    (_, height, width), (plane_bytes, row_bytes, item) = out.shape, out.strides
    steps, last, start = -(-width // LANES), width - LANES, np.int64(out.ctypes.data)
    table = np.empty((steps + 1, simd.TAP_ROWS, LANES), np.float32)  # the last is for a row's y
    for step in range(steps):
        line = get_source_line(inverse, min(step * LANES, last), 0)[0], 0.0, inverse[0], 0.0
        simd.locate_taps(line, edge, (0, 3), np.int64(table.ctypes.data) + step * simd.TAP_BYTES)
    blends = np.empty((2, steps, 3, LANES), np.float32)  # of an even and an odd source row
    cached_rows = np.full(2, -1)
    for y in range(height):
        first, end = _get_visible_steps(get_source_line(inverse, 0, y), source.shape, width)
        line, taps = (0.0, get_source_line(inverse, 0, y)[1], 0.0, 0.0), np.int64(table.ctypes.data)
        simd.locate_taps(line, edge, (0, 0), taps + steps * simd.TAP_BYTES)
        top = np.int64(np.float32(table[steps, 1, 0]).view(np.int32))
        fractions = table[steps, 3, 0], table[steps, 4, 0]
        for row in range(top, top + 2):
            if first < end and cached_rows[row % 2] != row:
                cached_rows[row % 2] = row
                pixels = np.int64(source.ctypes.data) + row * source.strides[0]
                for step in range(first, end):
                    blend = np.int64(blends.ctypes.data) + (row % 2 * steps + step) * _BLEND_BYTES
                    simd.blend_horizontal(pixels, row == 0, taps + step * simd.TAP_BYTES, blend)
        upper = np.int64(blends.ctypes.data) + top % 2 * steps * _BLEND_BYTES
        lower = np.int64(blends.ctypes.data) + (top + 1) % 2 * steps * _BLEND_BYTES
        for step in range(steps):
            target = (start + y * row_bytes + min(step * LANES, last) * item, plane_bytes)
            if first <= step < end:
                rows = upper + step * _BLEND_BYTES, lower + step * _BLEND_BYTES
                step_taps = np.int64(table.ctypes.data) + step * simd.TAP_BYTES
                simd.blend_vertical(rows, fractions, step_taps, scaling, target, store_mode)
            else:
                simd.write_fill(scaling, target, store_mode)


@kernel
def _warp_translated(
    source: np.ndarray, out: np.ndarray, scaling: Scaling, store_mode: int
) -> None:
    (_, height, width), (plane_bytes, row_bytes, item) = out.shape, out.strides
    pixels, start = np.int64(source.ctypes.data), np.int64(out.ctypes.data)
    for y in range(height):
        for step in range(0, width, LANES):
            x = min(step, width - LANES)
            target = start + y * row_bytes + x * item, plane_bytes
            simd.convert(pixels + y * source.strides[0] + 3 * x, scaling, target, store_mode)


@kernel
def _get_visible_steps(line: Line, shape: tuple[int, ...], width: int) -> tuple[int, int]:
    """The range of steps of an output row that sample the source."""
    first, end = clip_line(line, (-1.0, -1.0, float(shape[1]), float(shape[0])), width)
    return first // LANES, -(-(width if end > width - LANES else end) // LANES)


@kernel
def get_source_line(inverse: Floats, x: int, y: int) -> Line:
    """Where output pixel (x, y), and those right of it, lie in the source."""
    xx, xy, x0, yx, yy, y0 = inverse
    return xx * x + (xy * y + x0), yx * x + (yy * y + y0), xx, yx


@kernel
def get_edge(source: np.ndarray, sharpness: float) -> Edge:
    return np.float32(source.shape[1] - 1), np.float32(source.shape[0] - 1), np.float32(sharpness)
