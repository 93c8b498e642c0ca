"""An image that is already in memory."""

from typing import Any

import cv2
import numpy as np
from PIL import Image

from ..core.errors import DataError
from .files import validate_image_size

_TO_BGR = {(1,): cv2.COLOR_GRAY2BGR, (3,): cv2.COLOR_RGB2BGR, (4,): cv2.COLOR_RGBA2BGR}


class ArrayFrame:
    """A grey, RGB or RGBA uint8 array as a `Frame`, without a copy. `name` is for errors."""

    def __init__(self, pixels: Any, name: str) -> None:
        array = np.asarray(pixels.convert("RGB") if isinstance(pixels, Image.Image) else pixels)
        self._pixels = array[..., None] if array.ndim == 2 else array
        self._name = name
        if array.dtype != np.uint8 or self._pixels.shape[2:] not in _TO_BGR:
            raise DataError(
                f"{name}: is {array.dtype} with the shape {array.shape}; give uint8 from 0 to 255, "
                "as (height, width) or (height, width, 3) RGB"
            )
        self.size: tuple[int, int] = self._pixels.shape[:2]
        validate_image_size(*self.size, f"{name}: ")

    def __str__(self) -> str:
        return self._name

    def identity(self) -> bytes:
        return b""

    def read(self) -> np.ndarray:
        return cv2.cvtColor(np.ascontiguousarray(self._pixels), _TO_BGR[self._pixels.shape[2:]])
