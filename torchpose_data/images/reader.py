"""Opening a dataset's images through the caches."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from ..core.affine import Affine
from ..core.errors import ConfigError, DataError
from ..storage.files import has_remote, is_remote
from .caching.caches import Caches
from .caching.run_length import decode_runs, encode_runs
from .depth import WhiteLevel, convert_to_uint8
from .file_image import FileImage
from .layout import Layout, Patch
from .settings import ImageSettings
from .survey import estimate_decoded_bytes, estimate_white_level, has_jpegs


class LazyImage(Protocol):
    """An image whose size is known, and whose pixels may not be decoded yet."""

    @property
    def layout(self) -> Layout: ...

    def pixels(self) -> np.ndarray:
        """The full (h, w, C) image, which may be read-only. Validates every block of a JPEG."""

    def decode_patch(self, matrix: Affine, size: tuple[int, int], reduction: int) -> Patch:
        """The part of the image at 1 / `reduction` that `matrix` maps into an output of `size`.

        Pixels more than one pixel away from that part may have any value.
        """


class Frame(Protocol):
    """An image without its own file, such as a video frame. `str` gives its location."""

    def identity(self) -> bytes:
        """Bytes that change whenever the pixels would; empty to disable caching."""

    def read(self) -> np.ndarray:
        """The (h, w, 3) BGR pixels: uint8, unless the frame has `is_high_depth = True`."""


ImageRef = str | Frame  # a storage location, or a frame


class DecodedImage:
    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels
        self.layout = Layout(pixels.shape[0], pixels.shape[1])

    def pixels(self) -> np.ndarray:
        return self._pixels

    def decode_patch(self, matrix: Affine, size: tuple[int, int], reduction: int) -> Patch:
        return Patch(self._pixels, 0, 0)


class ImageReader:
    """Opens a dataset's images, through the caches.

    Args:
        images: all of the dataset's, if known. Otherwise no pixels are cached in memory.
        sizes: (I, 2) their heights and widths, if they are annotated.
        unlisted_images: without `images`, those of a custom source. They only size the caches.

    Attributes:
        white_level: the value in use; None if it is not set and the images have 8 bits.
    """

    def __init__(
        self,
        settings: ImageSettings,
        exif: bool = True,
        images: Sequence[ImageRef] = (),
        sizes: np.ndarray | None = None,
        unlisted_images: Sequence[ImageRef] = (),
    ) -> None:
        self._exif = exif
        self._is_level_explicit = settings.white_level is not None
        self._set_white_level(settings.white_level or estimate_white_level(images))
        images = images if len(images) else unlisted_images
        self._caches = Caches(settings, estimate_decoded_bytes(images, sizes), has_jpegs(images))
        self.has_remote_images = has_remote(images)
        self._remote_caches = (
            self._caches.copy_for_remote_images() if self.has_remote_images else self._caches
        )

    def follow_training(self, find_level: Callable[[], float | None]) -> None:
        """Replace an estimated white level by training's, unless `find_level` returns None."""
        if self.white_level is None or self._is_level_explicit:
            return
        try:
            self._set_white_level(find_level() or self.white_level)
        except DataError as error:
            raise ConfigError(
                "white_level: required for 16-bit or float images, because the training images "
                f"cannot be opened ({error}); set it to the value that training used"
            ) from None

    def open(self, image: ImageRef, annotated_size: tuple[int, ...] | None = None) -> LazyImage:
        """Raises DataError unless `image` has the (height, width) `annotated_size`, if given."""
        opened: LazyImage
        if isinstance(image, str):
            is_remote_image = self.has_remote_images and is_remote(image)
            caches = self._remote_caches if is_remote_image else self._caches
            opened = FileImage(image, self._exif, self._white, caches, self._prefix)
        elif self._caches.is_enabled() and (identity := image.identity()):
            opened = DecodedImage(
                self.get_or_create(lambda: identity, lambda: self._read_frame(image))
            )
        else:
            opened = DecodedImage(self._read_frame(image))
        if annotated_size is None or opened.layout[:2] == annotated_size:
            return opened
        height, width = opened.layout[:2]
        hint = "use the images that were annotated, or correct the size"
        if (width, height) == annotated_size:
            hint = f"if its EXIF rotation is the cause, set exif={not self._exif}"
        raise DataError(
            f"{image} is {width} x {height}, but annotated as {annotated_size[1]} x "
            f"{annotated_size[0]}; {hint}"
        )

    def get_or_create(self, key: Callable[[], bytes], make: Callable[[], np.ndarray]) -> np.ndarray:
        """The (h, w, C) uint8 result of `make`, computed once for each `key` if caching is on.

        `key` should contain the `get_version` of each file that the result depends on.
        """
        if not self._caches.is_enabled():
            return make()
        cache_key = b"%smade %s" % (self._prefix, key())
        if entry := self._caches.get(cache_key):
            return entry.pixels
        pixels = make()
        self._caches.put(cache_key, pixels)
        return pixels

    def cache_mask(self, key: Callable[[], bytes], make: Callable[[], np.ndarray]) -> np.ndarray:
        """As `get_or_create`, but if no pixels are cached, memory keeps the mask's run lengths."""
        memory = self._caches.memory
        if self._caches.is_enabled() or not memory.capacity:
            return self.get_or_create(key, make)
        cache_key = b"runs " + key()
        if entry := memory.get(cache_key):
            return decode_runs(entry)
        mask = make()
        if not memory.is_full and (encoded := encode_runs(mask)):
            memory.put(cache_key, *encoded)
        return mask

    def _read_frame(self, frame: Frame) -> np.ndarray:
        pixels = frame.read()
        try:
            return pixels if pixels.dtype == np.uint8 else convert_to_uint8(pixels, self._white)
        except DataError as error:
            raise DataError(f"{frame}: {error}") from None

    def _set_white_level(self, level: float | None) -> None:
        self.white_level = level
        self._white = WhiteLevel(level, self._is_level_explicit)
        self._prefix = f"exif {self._exif}, white {level}: ".encode()  # of every cache key
