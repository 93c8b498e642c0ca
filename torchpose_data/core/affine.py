"""2 x 3 matrices as Python floats: NumPy costs more than the arithmetic at this size."""

import math
from typing import NamedTuple

import numpy as np

from .errors import ConfigError

Floats = tuple[float, float, float, float, float, float]


class Window(NamedTuple):
    """Pixels from (left, top) up to but not including (right, bottom)."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def is_empty(self) -> bool:
        return self.right <= self.left or self.bottom <= self.top

    @property
    def size(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def area(self) -> int:
        return 0 if self.is_empty else (self.bottom - self.top) * (self.right - self.left)

    def intersect(self, other: "Window") -> "Window":
        left, top = max(self.left, other.left), max(self.top, other.top)
        return Window(left, top, min(self.right, other.right), min(self.bottom, other.bottom))

    def crop(self, image: np.ndarray) -> np.ndarray:
        return image[self.top : self.bottom, self.left : self.right]


class Affine(NamedTuple):
    """(x, y) becomes (xx x + xy y + x0, yx x + yy y + y0). Pixel centers are integers."""

    xx: float = 1.0
    xy: float = 0.0
    x0: float = 0.0
    yx: float = 0.0
    yy: float = 1.0
    y0: float = 0.0

    @classmethod
    def from_array(cls, matrix: object) -> "Affine":
        values = np.asarray(matrix, float)
        is_finite = values.shape == (2, 3) and np.isfinite(values).all()
        if not (is_finite and 1e-12 < abs(np.linalg.det(values[:, :2])) < 1e12):
            raise ConfigError(f"crop: expected an invertible 2 x 3 matrix; got {matrix!r:.200}")
        return cls(*values.ravel().tolist())

    @property
    def is_mirrored(self) -> bool:
        return self.xx * self.yy < self.xy * self.yx

    @property
    def max_scale(self) -> float:
        """The largest scale factor along an axis of the source."""
        return max(math.hypot(self.xx, self.yx), math.hypot(self.xy, self.yy))

    def then(self, other: "Affine") -> "Affine":
        a, b, c, d, e, f = self
        xx, xy, x0, yx, yy, y0 = other
        return Affine(
            xx * a + xy * d, xx * b + xy * e, xx * c + xy * f + x0,
            yx * a + yy * d, yx * b + yy * e, yx * c + yy * f + y0,
        )  # fmt: skip

    def inverse(self) -> "Affine":
        xx, xy, x0, yx, yy, y0 = self
        determinant = xx * yy - xy * yx
        xx, xy, yx, yy = yy / determinant, -xy / determinant, -yx / determinant, xx / determinant
        return Affine(xx, xy, -xx * x0 - xy * y0, yx, yy, -yx * x0 - yy * y0)

    def point(self, x: float, y: float) -> tuple[float, float]:
        return self.xx * x + self.xy * y + self.x0, self.yx * x + self.yy * y + self.y0

    def points(self, points: np.ndarray) -> np.ndarray:
        """Move (..., 2) points."""
        matrix = self.to_array()
        return points @ matrix[:, :2].T + matrix[:, 2]

    def to_tuple(self) -> Floats:
        """As kernels take it: numba is slow to recognise a named tuple."""
        return self[:]

    def to_array(self) -> np.ndarray:
        return np.array(self, np.float64).reshape(2, 3)

    def get_source_window(
        self, output: tuple[int, int], source: tuple[int, int], margin: int
    ) -> Window:
        """The part of a source within `margin` pixels of what `output` shows. Sizes are (h, w)."""
        xx, xy, x0, yx, yy, y0 = self.inverse()
        half_height, half_width = (output[0] - 1) / 2, (output[1] - 1) / 2
        x = xx * half_width + xy * half_height + x0
        y = yx * half_width + yy * half_height + y0
        x_radius = abs(xx) * half_width + abs(xy) * half_height + margin
        y_radius = abs(yx) * half_width + abs(yy) * half_height + margin
        return Window(
            min(max(math.floor(x - x_radius), 0), source[1]),
            min(max(math.floor(y - y_radius), 0), source[0]),
            min(max(math.ceil(x + x_radius) + 1, 0), source[1]),
            min(max(math.ceil(y + y_radius) + 1, 0), source[0]),
        )


IDENTITY = Affine()


def shift(x: float, y: float) -> Affine:
    return Affine(1.0, 0.0, float(x), 0.0, 1.0, float(y))


def multiply(x: float, y: float) -> Affine:
    return Affine(float(x), 0.0, 0.0, 0.0, float(y), 0.0)


def resize(x: float, y: float) -> Affine:
    """Where `cv2.resize` by these factors puts a pixel: it scales the image's edges."""
    return Affine(float(x), 0.0, (x - 1) / 2, 0.0, float(y), (y - 1) / 2)


def mirror(last: float) -> Affine:
    """x becomes `last` - x."""
    return Affine(-1.0, 0.0, float(last), 0.0, 1.0, 0.0)


def rotate(degrees: float, x: float, y: float) -> Affine:
    """Counter-clockwise about (x, y), as seen on a screen."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return Affine(cos, sin, x - cos * x - sin * y, -sin, cos, y + sin * x - cos * y)
