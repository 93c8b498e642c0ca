"""Estimates for a whole dataset, from an evenly spaced sample of its images."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..core.errors import DataError
from ..storage.encoded import EncodedStore
from ..storage.files import has_remote, map_locations, read_range
from ..storage.location import Location, StorageError
from .depth import compute_white_level
from .files import read_high_depth_pixels, read_image_size

_SAMPLE_COUNT = 32
_SAMPLE_PIXELS = 80_000_000  # of 16-bit or float images, if that gives a larger sample
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_8_BIT_SUFFIXES = (*_JPEG_SUFFIXES, ".bmp", ".webp")


def estimate_decoded_bytes(images: Sequence[object], sizes: np.ndarray | None) -> float:
    """Return the approximate total for `images`; infinity if their sizes are unknown."""
    if sizes is None or not len(sizes):
        sizes = np.array(list(_survey_images(images, _SAMPLE_COUNT, _read_file_size)))
    if not len(sizes) or not len(images):
        return math.inf
    return 3 * len(images) * float(np.prod(sizes, 1, float).mean())


def has_jpegs(images: Sequence[object]) -> bool:
    return any(_survey_images(images, _SAMPLE_COUNT, _is_jpeg))


def estimate_white_level(images: Sequence[object]) -> float | None:
    """Return the smallest standard level that covers `images`; None if they have 8 bits."""
    results = list(_survey_images(images, _SAMPLE_COUNT, _measure_level_and_area))
    if results and len(images) > _SAMPLE_COUNT:
        count = _SAMPLE_PIXELS // max(max(area for _, area in results), 2**16)
        if count > _SAMPLE_COUNT:
            results += _survey_images(images, count, _measure_level_and_area)
    return max((level for level, _ in results), default=None)


def _is_jpeg(image: object) -> bool:
    if isinstance(image, Location) and isinstance(image.store, EncodedStore):
        return read_range(image, 0, 2)[0] == b"\xff\xd8"
    return isinstance(image, str) and image.lower().endswith(_JPEG_SUFFIXES)


def _read_file_size(image: object) -> tuple[int, int] | None:
    return read_image_size(image) if isinstance(image, str) else None


def _measure_level_and_area(image: Any) -> tuple[float, int] | None:
    if isinstance(image, str):
        pixels = None if image.lower().endswith(_8_BIT_SUFFIXES) else read_high_depth_pixels(image)
    else:
        pixels = image.read() if getattr(image, "is_high_depth", False) else None
    return None if pixels is None else (compute_white_level(pixels), pixels[..., 0].size)


def _survey_images[Result](
    images: Sequence[object], count: int, measure: Callable[[object], Result | None]
) -> Iterator[Result]:
    """Yield the results of `measure`, other than None, for up to `count` images."""

    def try_measure(index: int) -> Result | None:
        try:
            return measure(images[index])
        except DataError as error:
            # A failed request must not change an estimate. Any other error is raised again, with
            # its location, when the sample is loaded.
            if isinstance(error, StorageError) and has_remote(images):
                raise
            return None

    indices = range(0, len(images), math.ceil(len(images) / count) or 1)
    return (result for result in map_locations(try_measure, indices, images) if result is not None)
