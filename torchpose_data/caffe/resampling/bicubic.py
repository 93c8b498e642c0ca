"""CPMData's two bicubic passes, on only the part of the image that the crop shows."""

from typing import NamedTuple

import cv2
import numpy as np

from ...core.affine import Affine, Window, shift
from ...core.jit import kernel, strided_kernel

_TAP_RADIUS = 3  # of a bicubic tap, with one to spare


class BicubicGeometry(NamedTuple):
    """Caffe resizes the image by `scale`, then moves that by `placement` into a crop of `size`."""

    scale: float
    placement: Affine
    canvas: Window  # the part of the crop that Caffe's rotated image covers
    size: tuple[int, int]


def get_resized_size(size: tuple[int, ...], scale: float) -> tuple[int, int]:
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def resample_bicubic(source: np.ndarray, geometry: BicubicGeometry, fill: int) -> np.ndarray:
    """The (height, width, C) crop that Caffe makes of (h, w, C) bytes."""
    scale, placement, canvas, crop = geometry
    channels = source.shape[2]
    window = placement.get_source_window(
        crop, get_resized_size(source.shape[:2], scale), _TAP_RADIUS
    )
    out = np.full((*crop, channels), fill, np.uint8)
    covered = Window(max(canvas.left, 0), max(canvas.top, 0), *map(min, canvas[2:], crop[::-1]))
    if window.is_empty or covered.is_empty:
        return out
    resized = np.empty((channels, window.bottom - window.top, window.right - window.left), np.uint8)
    _resize_window(source, scale, window.left, window.top, resized)
    matrix = shift(window.left, window.top).then(placement).then(shift(-covered.left, -covered.top))
    target = covered.crop(out)
    target[:] = cv2.warpAffine(
        cv2.merge(list(resized)), matrix.to_array(), target.shape[1::-1],
        flags=cv2.INTER_CUBIC, borderValue=(fill,) * 3,
    ).reshape(target.shape)  # fmt: skip
    return out


@strided_kernel
def _resize_window(source: np.ndarray, scale: float, left: int, top: int, out: np.ndarray) -> None:
    """A window of what `cv2.resize` would give, which for a tiny person is gigabytes."""
    channels, height, width = out.shape
    columns, x_weights = _get_cubic_taps(left, width, scale, source.shape[1])
    rows, y_weights = _get_cubic_taps(top, height, scale, source.shape[0])
    # The last four source rows used, already resized along x.
    recent, cached_rows = np.empty((4, width), np.float32), np.empty(4, np.int64)
    line = np.empty(width, np.uint8)
    for channel in range(channels):
        cached_rows[:] = -1
        for y in range(height):
            for row in rows[y]:
                if cached_rows[row % 4] != row:
                    cached_rows[row % 4] = row
                    _resize_row(source[row, :, channel], columns, x_weights, recent[row % 4])
            a, b = recent[rows[y, 0] % 4], recent[rows[y, 1] % 4]
            c, d = recent[rows[y, 2] % 4], recent[rows[y, 3] % 4]
            wa, wb, wc, wd = y_weights[y]
            for x in range(width):
                value = a[x] * wa + b[x] * wb + c[x] * wc + d[x] * wd + np.float32(0.5)
                line[x] = np.int32(min(max(value, np.float32(0)), np.float32(255)))
            for x in range(width):
                out[channel, y, x] = line[x]


@kernel
def _resize_row(row: np.ndarray, taps: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    for x in range(len(out)):
        total = np.float32(0)
        for tap in range(4):
            total += np.float32(row[taps[x, tap]]) * weights[x, tap]
        out[x] = total


@kernel
def _get_cubic_taps(
    first: int, count: int, scale: float, size: int
) -> tuple[np.ndarray, np.ndarray]:
    taps, weights = np.empty((count, 4), np.uint32), np.empty((count, 4), np.float32)
    for i in range(count):
        position = (first + i + 0.5) / scale - 0.5
        for tap in range(4):
            pixel = np.floor(position) - 1 + tap
            distance = abs(position - pixel)
            taps[i, tap] = min(max(pixel, 0), size - 1)
            # Keys' kernel with OpenCV's a = -0.75.
            weights[i, tap] = (
                (1.25 * distance - 2.25) * distance * distance + 1
                if distance <= 1
                else -0.75 * (distance - 1) * (distance - 2) ** 2
            )
    return taps, weights
