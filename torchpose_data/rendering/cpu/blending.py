"""The weighted sum of layers that overlap, as in mixup or at the seams of a rotated mosaic.

The sum has the shape (strips, C, rows, W), so that each step on a strip finds it in the cache.
"""

import numpy as np

from ...core.affine import Floats
from ...core.jit import strided_kernel
from .color import apply_color_steps, scale_levels, store_planes
from .warp import warp_strip

_STRIP_ROWS = 16


def create_sum(channel_count: int, height: int, width: int) -> np.ndarray:
    return np.zeros((-(-height // _STRIP_ROWS), channel_count, _STRIP_ROWS, width), np.float32)


@strided_kernel
def add_warp(
    source: np.ndarray,
    origin: tuple[int, int],
    inverse: Floats,
    total: np.ndarray,
    bounds: tuple[int, int, int, int],
    fill: float,
    sharpness: float,
    weight: float,
) -> None:
    """Add weight x (pixel - fill) within `bounds`, whose corner is the origin of `inverse`."""
    strips = np.ascontiguousarray(total)  # only a cast, which lets the last loop vectorize
    left, top, right, bottom = bounds
    buffer = np.empty((total.shape[1], _STRIP_ROWS, right - left), np.float32)
    for start in range(top, bottom, _STRIP_ROWS):
        end = min(start + _STRIP_ROWS, bottom)
        warp_strip(source, origin, inverse, start - top, buffer[:, : end - start], fill, sharpness)
        for c in range(len(buffer)):
            for y in range(start, end):
                sums = strips[y // _STRIP_ROWS, c, y % _STRIP_ROWS, left:right]
                pixels = buffer[c, y - start]
                for x in range(len(sums)):
                    sums[x] += (pixels[x] - np.float32(fill)) * np.float32(weight)


@strided_kernel
def store_sum(
    color_steps: np.ndarray,
    total: np.ndarray,
    fill: float,
    out: np.ndarray,
    normalization: np.ndarray,
) -> None:
    """Recolor and normalize `fill` + `total` into (C, H, W) `out`. This overwrites `total`."""
    strips = np.ascontiguousarray(total)
    for index in range(len(strips)):
        planes = strips[index]
        top = index * _STRIP_ROWS
        scale_levels(planes.reshape(-1), np.float32(1), np.float32(fill))
        apply_color_steps(planes, top, color_steps)
        store_planes(planes, out[:, top : top + _STRIP_ROWS], normalization)
