"""The reference pipelines' own pixel operations, as the `preprocess` of a layer."""

from dataclasses import dataclass

import cv2
import numpy as np

from ...core.affine import IDENTITY, Affine, shift
from ...core.errors import DataError
from ...images.reader import ImageReader, LazyImage
from ...rendering.cpu.layers import MASK_FILL, pad_image, read_mask, read_window
from ...rendering.plan import Layer
from ...storage.files import get_version
from .bicubic import BicubicGeometry, resample_bicubic

Resampled = tuple[np.ndarray, Affine]  # pixels, and their matrix to the input
_SEGMENTATION_THRESHOLD = 40


@dataclass(frozen=True)
class MMPosePass:
    """mmpose's warp, which rounds to bytes."""

    size: tuple[int, int]

    def __call__(self, image: LazyImage, layer: Layer, reader: ImageReader) -> Resampled:
        return cv2.warpAffine(image.pixels(), layer.matrix.to_array(), self.size[::-1]), IDENTITY


@dataclass(frozen=True)
class CenterNetPass:
    """The CenterNet layer's resize to `size`."""

    size: tuple[int, int]
    placement: Affine  # from the resized image to the input

    def __call__(self, image: LazyImage, layer: Layer, reader: ImageReader) -> Resampled:
        return cv2.resize(image.pixels(), self.size[::-1]), self.placement


@dataclass(frozen=True)
class DataHeatmapPasses:
    """DataHeatmap's segmentation and, if `size` is set, its flip, rotation and resize."""

    is_segmented: bool = False
    size: tuple[int, int] | None = None
    flip: bool = False
    rotation: Affine = IDENTITY

    def __call__(self, image: LazyImage, layer: Layer, reader: ImageReader) -> Resampled:
        assert layer.window is not None
        pixels = read_window(image, layer.window)
        if self.is_segmented and layer.mask and (mask := read_mask(layer.mask, reader)) is not None:
            if mask.shape[:2] != layer.image_size:
                raise DataError(f"{layer.mask.name} is not of its image's size; create it again")
            is_kept = layer.window.crop(mask) <= _SEGMENTATION_THRESHOLD
            pixels = cv2.copyTo(pixels, is_kept.view(np.uint8))
        return self.resample_window(pixels, layer)

    def resample_window(self, pixels: np.ndarray, layer: Layer) -> Resampled:
        """Apply the geometric passes to the `pixels` under the layer's window."""
        window = layer.window
        assert window is not None
        pixels = pad_image(pixels, window.size, 0)
        if self.size is None:
            return pixels, shift(window.left, window.top).then(layer.matrix)
        flipped = (cv2.flip(pixels, 1) if self.flip else pixels).astype(np.float32)
        rotated = cv2.warpAffine(flipped, self.rotation.to_array(), window.size)
        return cv2.resize(rotated, self.size), IDENTITY


@dataclass(frozen=True)
class CPMDataPasses:
    """CPMData's color changes and, if `geometry` is set, its two bicubic passes."""

    clahe: tuple[int, int] | None  # the clip limit, and the tiles on each side
    is_gray: bool
    geometry: BicubicGeometry | None

    def __call__(self, image: LazyImage, layer: Layer, reader: ImageReader) -> Resampled:
        pixels = (
            self._recolor(image, layer, reader) if self.clahe or self.is_gray else image.pixels()
        )
        if self.geometry is None:
            return pixels, layer.matrix
        return resample_bicubic(pixels, self.geometry, int(layer.fill)), IDENTITY

    def resample_mask(self, mask: np.ndarray, plane: np.ndarray, stride: int) -> None:
        assert self.geometry is not None
        crop = resample_bicubic(mask, self.geometry, MASK_FILL)
        cells = cv2.resize(crop, None, fx=1 / stride, fy=1 / stride, interpolation=cv2.INTER_CUBIC)
        np.divide(cells[: plane.shape[0], : plane.shape[1]], np.float32(255), out=plane)

    def _recolor(self, image: LazyImage, layer: Layer, reader: ImageReader) -> np.ndarray:
        def convert_pixels() -> np.ndarray:
            pixels = image.pixels()
            if not pixels.flags.c_contiguous:
                pixels = cv2.merge([pixels[..., channel] for channel in range(3)])
            if self.clahe:
                lab = cv2.cvtColor(pixels, cv2.COLOR_BGR2Lab)
                clahe = cv2.createCLAHE(self.clahe[0], (self.clahe[1],) * 2)
                lab = cv2.insertChannel(clahe.apply(cv2.extractChannel(lab, 0)), lab, 0)
                pixels = cv2.cvtColor(lab, cv2.COLOR_Lab2BGR)
            if self.is_gray:
                pixels = cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
            return pixels

        source = layer.image
        identity = get_version(source) if isinstance(source, str) else source.identity()
        key = f"recolored {self.clahe} {self.is_gray} {layer.image_size} ".encode() + identity
        return reader.get_or_create(lambda: key, convert_pixels) if identity else convert_pixels()
