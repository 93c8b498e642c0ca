"""The color steps of a plan, applied to (C, H, W) float32 planes in BGR order or grey."""

import numpy as np

from ...core.jit import kernel
from ..plan import ADJUST_HSV, ERASE, SCALE_LEVELS
from . import simd
from .rgb_warp import SCALAR, choose_store_mode
from .simd import LANES

_ZERO, _HALF, _WHITE = np.array([0, 0.5, 255], np.float32)


@kernel
def apply_color_steps(planes: np.ndarray, top: int, steps: np.ndarray) -> None:
    """Apply `steps` in place to contiguous `planes`, which start at row `top` of their sample."""
    for step in steps:
        operation, a, b, c, d, e = step
        if operation == ADJUST_HSV and len(planes) == 3:
            _adjust_hsv(planes.reshape(3, -1), (a, b, c, d, e))
        elif operation == ADJUST_HSV:
            scale_levels(planes.reshape(-1), d, e)
        elif operation == SCALE_LEVELS:
            scale_levels(planes.reshape(-1), b, a * b)
        elif operation == ERASE:
            rows = slice(max(int(b) - top, 0), max(int(d) - top, 0))
            planes[:, rows, max(int(a), 0) : max(int(c), 0)] = e


@kernel
def store_planes(planes: np.ndarray, out: np.ndarray, normalization: np.ndarray) -> None:
    """Write (pixel - mean) x factor into `out`, rounded if it is bytes.

    The rows of `planes` are contiguous, and may be longer than those of `out`.
    """
    (channel_count, height, width), (plane_bytes, row_bytes, pixel_bytes) = out.shape, out.strides
    means, factors = normalization[0], normalization[1]
    store_mode = choose_store_mode(out)
    if store_mode == SCALAR:
        rounding = _HALF if out.itemsize == 1 else _ZERO
        for c, y, x in np.ndindex(channel_count, height, width):
            out[c, y, x] = (planes[c, y, x] - means[c]) * factors[c] + rounding
        return
    rows = means[0], means[1], means[2], factors[0], factors[1], factors[2]
    for y in range(height):
        source = np.int64(planes.ctypes.data) + y * planes.strides[1]
        target = np.int64(out.ctypes.data) + y * row_bytes
        for step in range(0, width, LANES):
            x = min(step, width - LANES)
            pixels = source + 4 * x, planes.strides[0]
            simd.normalize(pixels, rows, (target + x * pixel_bytes, plane_bytes), store_mode)
    simd.finish_streaming()


@kernel
def scale_levels(values: np.ndarray, factor: np.float32, offset: np.float32) -> None:
    for index in range(len(values)):
        value = values[index] * factor + offset
        value = value if value > 0 else _ZERO  # unlike max and min, this vectorizes
        values[index] = value if value < _WHITE else _WHITE


@kernel
def _adjust_hsv(planes: np.ndarray, parameters: tuple[np.float32, ...]) -> None:
    """In place, for contiguous (3, pixels) `planes`."""
    count = planes.shape[1]
    end = count - count % LANES
    for index in range(0, end, LANES):
        simd.adjust_hsv((np.int64(planes.ctypes.data) + 4 * index, 4 * count), parameters)
    if end < count:
        tail = np.zeros((3, LANES), np.float32)
        for c, index in np.ndindex(3, count - end):
            tail[c, index] = planes[c, end + index]
        simd.adjust_hsv((np.int64(tail.ctypes.data), 4 * LANES), parameters)
        for c, index in np.ndindex(3, count - end):
            planes[c, end + index] = tail[c, index]
