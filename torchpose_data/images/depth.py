"""Conversion of 16-bit and float images to 8 bits, with one white level for a whole dataset."""

from typing import NamedTuple

import cv2
import numpy as np

from ..core.errors import DataError

FULL_16_BITS = 65535
_CAMERA_LEVELS = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
_FLOAT_OVERSHOOT = 1.25  # filtering leaves values slightly above 1
_MAX_CLIPPED_FRACTION = 0.01  # of one image's pixels, unless white_level is explicit


class WhiteLevel(NamedTuple):
    value: float | None = None  # None if all surveyed images have 8 bits
    is_explicit: bool = False  # set by the user, so clipping is not an error


def convert_to_uint8(pixels: np.ndarray, white_level: WhiteLevel) -> np.ndarray:
    is_float = pixels.dtype.kind == "f"
    level = white_level.value or (1.0 if is_float else FULL_16_BITS)
    if not white_level.is_explicit:
        _validate_range(pixels, level, is_estimated=white_level.value is not None)
    # Integers are truncated, as in OpenCV's 16-bit conversion; floats are rounded.
    scaled = pixels * np.float32(255 / level if is_float else 256 / (level + 1))
    if is_float:
        scaled = np.nan_to_num(scaled + np.float32(0.5), copy=False)
    return scaled.clip(0, 255, out=scaled).astype(np.uint8)


def compute_white_level(pixels: np.ndarray) -> float:
    """Return the smallest standard level that covers `pixels`, ignoring defective ones."""
    peak = _compute_robust_peak(pixels)
    if pixels.dtype.kind == "f" and peak <= 128:
        return float(2 ** np.ceil(np.log2(max(peak / _FLOAT_OVERSHOOT, 1))))
    return float(next((level for level in _CAMERA_LEVELS if peak <= level), peak))


def _compute_robust_peak(pixels: np.ndarray) -> float:
    """Return the maximum without sensor defects: hot pixels, lines and clusters.

    A quantile alone would also discard a small bright animal, which a median filter preserves.
    """
    values = np.nan_to_num(pixels.astype(np.float32), copy=False, posinf=0, neginf=0)
    # The border is dropped because the filter replicates it, which preserves a hot first row.
    filtered = cv2.medianBlur(values * (values != FULL_16_BITS), 5)[2:-2, 2:-2]
    peak = float(filtered.max(initial=0))
    if np.mean(values > peak) > _MAX_CLIPPED_FRACTION:  # too many to be defects
        return float(np.quantile(values, 1 - _MAX_CLIPPED_FRACTION, method="higher"))
    return peak


def _validate_range(pixels: np.ndarray, level: float, is_estimated: bool) -> None:
    """`level` comes from a sample of the images, so it may not fit this one."""
    low, high = float(pixels.min()), float(pixels.max())
    is_too_dark = not is_estimated and 0 < _compute_robust_peak(pixels) < level / 16
    is_clipped = not 0 <= low <= high <= level and (
        np.mean((pixels < -level / 256) | (pixels > level * _FLOAT_OVERSHOOT))
        > _MAX_CLIPPED_FRACTION
    )
    if is_too_dark or is_clipped:
        raise DataError(
            f"pixel values range from {low:g} to {high:g}, but the dataset maps 0 to {level:g} to "
            "black to white; set white_level to the camera's maximum value"
        )
