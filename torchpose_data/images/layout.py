"""An image's size, and the transform that its EXIF orientation applies to the stored pixels."""

from typing import NamedTuple

import cv2
import numpy as np

from ..core.affine import Affine, mirror

# By EXIF orientation: whether to transpose the stored pixels, then reverse rows, then columns.
_ORIENTATIONS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
_TRANSPOSE = Affine(0.0, 1.0, 0.0, 1.0, 0.0, 0.0)
_MIN_REDUCIBLE_SIDE = 64


class Patch(NamedTuple):
    """Part of an image, and the position of its top-left pixel."""

    pixels: np.ndarray
    left: int
    top: int


class Layout(NamedTuple):
    """The geometry in an image's header."""

    height: int  # after orientation
    width: int
    reducible: bool = False  # whether it can be decoded at 1/2, 1/4 and 1/8 of its size
    transposed: bool = False
    rows_reversed: bool = False
    columns_reversed: bool = False

    def get_reduced_size(self, reduction: int) -> tuple[int, int]:
        return -(-self.height // reduction), -(-self.width // reduction)

    def get_overhang(self, reduction: int) -> tuple[int, int]:
        """How many full-size pixels left of and above the full image the reduced one starts."""
        return (
            -self.width % reduction if self.columns_reversed else 0,
            -self.height % reduction if self.rows_reversed else 0,
        )

    def orient_pixels(self, pixels: np.ndarray) -> np.ndarray:
        if self.transposed:
            pixels = cv2.transpose(pixels)
        if self.rows_reversed:
            return cv2.flip(pixels, -1 if self.columns_reversed else 0)
        return cv2.flip(pixels, 1) if self.columns_reversed else pixels

    def orient_patch(self, stored: Patch, reduction: int) -> Patch:
        pixels = self.orient_pixels(stored.pixels)
        height, width = self.get_reduced_size(reduction)
        left, top = (stored.top, stored.left) if self.transposed else stored[1:]
        return Patch(
            pixels,
            width - left - pixels.shape[1] if self.columns_reversed else left,
            height - top - len(pixels) if self.rows_reversed else top,
        )

    def to_stored(self, matrix: Affine, reduction: int) -> Affine:
        """Compose `matrix`, which maps into the oriented reduced image, with the map to storage."""
        height, width = self.get_reduced_size(reduction)
        if self.columns_reversed:
            matrix = matrix.then(mirror(width - 1))
        if self.rows_reversed:
            matrix = matrix.then(Affine(yy=-1.0, y0=height - 1.0))
        return matrix.then(_TRANSPOSE) if self.transposed else matrix


def create_layout(height: int, width: int, orientation: int, is_jpeg: bool) -> Layout:
    """`height` and `width` are those before orientation."""
    steps = _ORIENTATIONS.get(orientation, (False, False, False))
    size = (width, height) if steps[0] else (height, width)
    return Layout(*size, is_jpeg and min(size) >= _MIN_REDUCIBLE_SIDE, *steps)
