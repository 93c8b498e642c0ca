"""Finding Gaussian peaks in heatmaps, with sub-cell precision."""

import math

import numpy as np

from ...core.jit import kernel

_MIN_RATIO = 0.01  # to the peak: below it, encoders truncate a Gaussian and networks output noise
_MAX_GAIN = 1.5  # from a cell to the centre; a predicted peak may be wider than its target
_INFINITY_BITS = np.int32(0x7F800000)
_MIN_KEY = np.int32(-(2**31))
_BLOCK_SIZE = 256


def find_highest_peaks(maps: np.ndarray, sigma: float) -> np.ndarray:
    """(batch, J, 3) x, y and height of the highest peak in (batch, J, h, w) `maps`; 0 if none."""
    return np.reshape([_find_sample_peaks(sample, sigma) for sample in maps], (*maps.shape[:2], 3))


@kernel
def _find_sample_peaks(maps: np.ndarray, sigma: float) -> np.ndarray:
    peaks = np.zeros((len(maps), 3))
    for joint in range(len(maps)):
        column, row, height = find_highest_cell(maps[joint])
        if height > 0:
            peaks[joint] = locate_peak(maps[joint], column, row, sigma)
    return peaks


@kernel
def find_highest_cell(plane: np.ndarray) -> tuple[int, int, np.float32]:
    """The column, row and value of the first largest finite cell; zeros if none is finite."""
    bits = plane.reshape(-1).view(np.int32)
    max_key, index = _MIN_KEY, 0
    for start in range(0, len(bits), _BLOCK_SIZE):
        block = bits[start : start + _BLOCK_SIZE]
        block_key = _MIN_KEY
        for i in range(len(block)):
            block_key = max(block_key, _to_sort_key(block[i]))
        if block_key > max_key:
            max_key, index = block_key, start
    if max_key == _MIN_KEY:
        return 0, 0, np.float32(0)
    while _to_sort_key(bits[index]) != max_key:
        index += 1
    row, column = divmod(index, plane.shape[1])
    return column, row, plane[row, column]


@kernel
def find_highest_bins(rows: np.ndarray) -> np.ndarray:
    """(2, batch, J): the index and the value of the maximum in each of (batch, J, n) `rows`."""
    peaks = np.empty((2, *rows.shape[:2]))
    for i, j in np.ndindex(rows.shape[:2]):
        peaks[0, i, j], _, peaks[1, i, j] = find_highest_cell(rows[i, j].reshape(1, -1))
    return peaks


@kernel
def find_peaks(
    maps: np.ndarray, threshold: float, max_count: int, radius: int, keep_ties: bool
) -> np.ndarray:
    """(N, 3) channel, row and column of the `max_count` highest peaks, in descending order.

    A peak exceeds `threshold` and has no higher cell within `radius`. Unless `keep_ties`, only the
    first of equal cells is a peak.
    """
    cells = np.empty((2 * max_count, 3), np.int64)
    heights = np.empty(len(cells))
    min_height = np.float32(threshold)
    count = 0
    for channel in range(len(maps)):
        plane = maps[channel]
        for y in range(plane.shape[0]):
            if not _has_value_above(plane[y], min_height):
                continue
            for x in range(plane.shape[1]):
                if min_height < plane[y, x] < np.inf and _is_peak(plane, x, y, radius, keep_ties):
                    cells[count] = channel, y, x
                    heights[count] = plane[y, x]
                    count += 1
                    if count == len(heights):  # bounds the time and memory on noise
                        count = _keep_highest(cells, heights, count, max_count)
                        min_height = np.float32(heights[count - 1])
    return cells[: _keep_highest(cells, heights, count, max_count)]


@kernel
def locate_peak(plane: np.ndarray, x: int, y: int, sigma: float) -> tuple[float, float, float]:
    """The centre and height of the Gaussian whose highest cell is (x, y); `sigma` is the encoder's.

    The height is extrapolated to the centre, so that it does not depend on the sub-cell position.
    """
    centre_x, centre_y = _fit_centre(plane[y], x, sigma), _fit_centre(plane[:, x], y, sigma)
    squared_offset = min(abs(centre_x - x), 0.5) ** 2 + min(abs(centre_y - y), 0.5) ** 2
    gain = min(math.exp(squared_offset / (2 * sigma**2)), _MAX_GAIN)
    return centre_x, centre_y, plane[y, x] * gain


@kernel
def get_peak_radius(sigma: float) -> int:
    """The neighbourhood radius in cells: adjacent cells of a wide peak differ only by noise."""
    return max(int(sigma), 1)


@kernel
def argsort_descending(values: np.ndarray) -> np.ndarray:
    return np.argsort(-values, kind="mergesort")  # stable


@kernel
def _to_sort_key(bits: np.int32) -> np.int32:
    """An integer that sorts like the float with these bits; an integer maximum is vectorised."""
    magnitude = np.int32(bits & 0x7FFFFFFF)
    key = magnitude if bits >= 0 else np.int32(-magnitude)
    return key if magnitude < _INFINITY_BITS else _MIN_KEY


@kernel
def _has_value_above(row: np.ndarray, threshold: np.float32) -> bool:
    is_above = False
    for i in range(len(row)):  # with no early exit, so that it is vectorised
        is_above |= row[i] > threshold
    return is_above


@kernel
def _is_peak(plane: np.ndarray, x: int, y: int, radius: int, keep_ties: bool) -> bool:
    height = plane[y, x]
    for window in (1, radius):  # the small window rejects most cells
        for row in range(max(y - window, 0), min(y + window + 1, plane.shape[0])):
            for column in range(max(x - window, 0), min(x + window + 1, plane.shape[1])):
                other = plane[row, column]
                is_earlier = row < y or (row == y and column < x)
                if height < other < np.inf or (other == height and is_earlier and not keep_ties):
                    return False
    return True


@kernel
def _keep_highest(cells: np.ndarray, heights: np.ndarray, count: int, max_count: int) -> int:
    """Move the `max_count` highest of the first `count` entries to the front; return how many."""
    order = argsort_descending(heights[:count])[:max_count]
    kept_cells, kept_heights = cells[order], heights[order]
    for i in range(len(order)):
        cells[i] = kept_cells[i, 0], kept_cells[i, 1], kept_cells[i, 2]
        heights[i] = kept_heights[i]
    return len(order)


@kernel
def _fit_centre(line: np.ndarray, i: int, sigma: float) -> float:
    """Fit a parabola to the logarithm: through three cells, or through two with known `sigma`."""
    step = get_peak_radius(sigma)
    before, after = _compute_log_ratio(line, i, i - step), _compute_log_ratio(line, i, i + step)
    if max(before, after) < np.inf:
        return i + step * (before - after) / (2 * (before + after)) if before + after else i
    if min(before, after) == np.inf:
        return i
    direction = 1 if after < before else -1
    offset = step / 2 - sigma**2 * min(before, after) / step
    is_at_edge = not 0 <= i - direction * step < len(line)  # then the centre may lie outside
    return i + direction * max(offset, -1.0 if is_at_edge else 0.0)


@kernel
def _compute_log_ratio(line: np.ndarray, peak: int, i: int) -> float:
    """log(line[peak] / line[i]); infinite if cell i is out of range, too low or not finite."""
    if 0 <= i < len(line) and _MIN_RATIO * line[peak] < line[i] < np.inf:
        return max(math.log(float(line[peak]) / float(line[i])), 0.0)
    return np.inf
