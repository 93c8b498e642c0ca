"""Top-down decoding: each map's highest cell, moved by a quarter cell or by one Newton step."""

import math

import numpy as np

from ...core.jit import kernel
from .peaks import find_highest_cell

QUARTER, DARK, UDP = range(3)
_UDP_FLOOR, _UDP_CEILING = 1e-3, 50.0
_DARK_FLOOR = 1e-10
_EPSILON = float(np.finfo(np.float32).eps)

Weights = tuple[np.float32, ...]  # a tuple's length is known to the compiler, which unrolls it


@kernel
def find_refined_peaks(maps: np.ndarray, method: int, blur: Weights) -> np.ndarray:
    """(J, 3) x, y and score in (J, h, w) `maps`. A peak that is not above 0 is not moved.

    `blur` holds the weights of the blur along one axis.
    """
    peaks = np.zeros((len(maps), 3))
    for j in range(len(maps)):
        x, y, score = find_highest_cell(maps[j])
        if score <= 0:
            dx, dy = 0.0, 0.0
        elif method == QUARTER:
            dx = _compute_quarter_step(maps[j, y], x, y)
            dy = _compute_quarter_step(maps[j, :, x], y, x)
        elif method == DARK:
            dx, dy = _compute_dark_step(maps[j], x, y, blur)
        else:
            dx, dy = _compute_udp_step(maps[j], x, y, blur)
        peaks[j] = x + dx, y + dy, np.float64(score)
    return peaks


@kernel
def _compute_quarter_step(line: np.ndarray, i: int, other_index: int) -> float:
    if not (1 < i < len(line) - 1 and other_index > 0):
        return 0.0
    return 0.25 * np.sign(_zero_nonfinite(line[i + 1]) - _zero_nonfinite(line[i - 1]))


@kernel
def _compute_dark_step(plane: np.ndarray, x: int, y: int, blur: Weights) -> tuple[float, float]:
    if not (1 < x < plane.shape[1] - 2 and 1 < y < plane.shape[0] - 2):
        return 0.0, 0.0
    patch = _compute_log_patch(plane, x, y, 2, blur, _DARK_FLOOR, np.inf)
    dx, dy = (patch[2, 3] - patch[2, 1]) / 2, (patch[3, 2] - patch[1, 2]) / 2
    xx = (patch[2, 4] - 2 * patch[2, 2] + patch[2, 0]) / 4
    yy = (patch[4, 2] - 2 * patch[2, 2] + patch[0, 2]) / 4
    xy = (patch[3, 3] - patch[1, 3] - patch[3, 1] + patch[1, 1]) / 4
    return _compute_newton_step(dx, dy, xx, xy, yy)


@kernel
def _compute_udp_step(plane: np.ndarray, x: int, y: int, blur: Weights) -> tuple[float, float]:
    patch = _compute_log_patch(plane, x, y, 1, blur, _UDP_FLOOR, _UDP_CEILING)
    xx = patch[1, 2] - 2 * patch[1, 1] + patch[1, 0]
    yy = patch[2, 1] - 2 * patch[1, 1] + patch[0, 1]
    xy = (patch[2, 2] - 2 * patch[1, 1] + patch[0, 0] - xx - yy) / 2
    dx, dy = (patch[1, 2] - patch[1, 0]) / 2, (patch[2, 1] - patch[0, 1]) / 2
    return _compute_newton_step(dx, dy, xx + _EPSILON, xy, yy + _EPSILON)


@kernel
def _compute_newton_step(
    dx: float, dy: float, xx: float, xy: float, yy: float
) -> tuple[float, float]:
    """From the gradient and the Hessian; no step if that has no inverse."""
    determinant = xx * yy - xy * xy
    x, y = (xy * dy - yy * dx) / determinant, (xy * dx - xx * dy) / determinant
    return (x, y) if math.isfinite(x + y) else (0.0, 0.0)


@kernel
def _compute_log_patch(
    plane: np.ndarray, x: int, y: int, radius: int, blur: Weights, floor: float, ceiling: float
) -> np.ndarray:
    """The log of the blurred, rescaled and clipped map around (x, y), with edge replication."""
    height, width = plane.shape
    left, right = max(x - radius, 0), min(x + radius + 1, width)
    top, bottom = max(y - radius, 0), min(y + radius + 1, height)
    window = _blur_window(plane, left, top, right, bottom, blur)[:, : right - left]
    # Rescaling only adds a constant to the logarithms unless some are clipped. Only then is it
    # worth blurring the full map to find its maximum.
    gain = 1.0
    if window.min() < floor or plane[y, x] > ceiling:
        blurred = _blur_window(plane, 0, 0, width, height, blur)
        gain = plane[y, x] / np.float64(find_highest_cell(blurred)[2])
    values = np.empty((2 * radius + 1, 2 * radius + 1))
    for row, column in np.ndindex(values.shape):
        window_row = min(max(y + row - radius, 0), height - 1) - top
        window_column = min(max(x + column - radius, 0), width - 1) - left
        value = window[window_row, window_column] * gain
        values[row, column] = math.log(min(max(value, floor), ceiling))
    return values


@kernel
def _blur_window(
    plane: np.ndarray, left: int, top: int, right: int, bottom: int, blur: Weights
) -> np.ndarray:
    """A window of `plane`, blurred with zero padding, followed by columns of zeros."""
    radius = len(blur) // 2
    width, rows = right - left, bottom - top
    first, end = max(left - radius, 0), min(right + radius, plane.shape[1])
    # Rows are padded and concatenated, so that each pass is one long, vectorised loop.
    pitch = width + 2 * radius
    padded = np.zeros((rows + 2 * radius + 1) * pitch, np.float32)
    cells = plane.reshape(-1)
    for row in range(max(top - radius, 0), min(bottom + radius, len(plane))):
        source = np.uint64(row * plane.shape[1] + first)  # unsigned: no test for a negative index
        target = np.uint64((row - top + radius) * pitch + first - left + radius)
        for i in range(np.uint64(end - first)):
            padded[target + i] = cells[source + i]
    for i in range(len(padded)):
        padded[i] = _zero_nonfinite(padded[i])
    vertical = np.empty((rows + 1) * pitch, np.float32)
    blurred = padded[: rows * pitch]
    _convolve(padded, blur, pitch, vertical)
    _convolve(vertical, blur, 1, blurred)
    for row in range(rows):
        for k in range(2 * radius):
            blurred[np.uint64(row * pitch + width) + np.uint64(k)] = 0
    return blurred.reshape(rows, pitch)


@kernel
def _convolve(values: np.ndarray, weights: Weights, step: int, sums: np.ndarray) -> None:
    """Fill `sums` from `values` that lie `step` apart, with symmetric `weights`."""
    radius = len(weights) // 2
    for i in range(np.uint64(len(sums))):
        total = weights[radius] * values[i + np.uint64(radius * step)]
        for k in range(radius):
            before, after = np.uint64(k * step), np.uint64((2 * radius - k) * step)
            total += weights[k] * (values[i + before] + values[i + after])
        sums[i] = total


@kernel
def _zero_nonfinite(value: np.float32) -> np.float32:
    return value if abs(value) < np.inf else np.float32(0)
