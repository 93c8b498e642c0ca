"""Encoded images: their size from the header, and their pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from ..core.errors import DataError
from ..core.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from ..storage.files import open_file, read_range, to_location
from ..storage.location import StorageError
from .depth import FULL_16_BITS, WhiteLevel, convert_to_uint8
from .jpeg.decode import decode_jpeg, decode_with_opencv
from .jpeg.header import read_jpeg_header, strip_header_padding
from .jpeg.index import build_index
from .layout import Layout, create_layout

_UNKNOWN_WHITE = WhiteLevel()


class _Header(NamedTuple):
    height: int  # before orientation
    width: int
    exif: bytes
    bits: int = 8  # per value; 32 for any float


class EncodedImage:
    """An image whose size is known and whose pixels are not decoded yet."""

    def __init__(
        self, data: bytes, name: str, *, exif: bool = True, white: WhiteLevel = _UNKNOWN_WHITE
    ) -> None:
        self.data = data
        self.jpeg = read_jpeg_header(data)
        self._name = name
        self._white = white
        with translate_errors(name):
            self._header = _Header(*self.jpeg[:3]) if self.jpeg else _read_header(io.BytesIO(data))
            self.layout = _get_layout(self._header, exif, self.jpeg is not None)

    def pixels(self, reduction: int = 1) -> np.ndarray:
        """The oriented (h, w, 3) BGR image, at 1 / `reduction` if its layout is reducible."""
        with translate_errors(self._name):
            data = self.data if self.jpeg else strip_header_padding(self.data)
            jpeg = self.jpeg or read_jpeg_header(data)
            if jpeg and jpeg[:2] == self._header[:2]:
                pixels = decode_jpeg(data, jpeg, reduction)
            elif self._header.bits == 16 and self._white.value == FULL_16_BITS:
                pixels = decode_with_opencv(self.data, cv2.IMREAD_COLOR)
            else:
                pixels = _decode_any_depth(self.data, self._header)
        if pixels.dtype != np.uint8:
            with translate_errors(self._name, hint=""):
                pixels = convert_to_uint8(pixels, self._white)
        return self.layout.orient_pixels(pixels)

    def seek_index(self) -> bytes:
        """Empty unless this is a seekable JPEG. Building the index validates every block."""
        with translate_errors(self._name):
            return build_index(self.data, self.jpeg) if self.jpeg else b""


def open_image(location: str | Path, *, exif: bool = True) -> EncodedImage:
    with translate_errors(location):
        data, _ = read_range(to_location(location))
    return EncodedImage(data, str(location), exif=exif)


def read_high_depth_pixels(location: str) -> np.ndarray | None:
    """The stored values of a 16-bit or float image; None for any other."""
    with translate_errors(location), open_file(location) as file:
        if (header := _read_header(file)).bits == 8:
            return None
        pixels = _decode_any_depth(read_range(location)[0], header)
    return None if pixels.dtype == np.uint8 else pixels


def read_mask(location: str | Path) -> np.ndarray:
    """Any image file as (h, w) grey uint8."""
    with translate_errors(location):
        data, _ = read_range(to_location(location))
        _read_header(io.BytesIO(data))  # rejects an oversized image
        return decode_with_opencv(data, cv2.IMREAD_GRAYSCALE)


def read_image_size(location: str | Path, *, exif: bool = True) -> tuple[int, int]:
    """The height and width, from the header alone."""
    with translate_errors(location), open_file(to_location(location)) as file:
        return _get_layout(_read_header(file), exif)[:2]


def validate_image_size(height: int, width: int, prefix: str = "") -> None:
    """`prefix` starts the error message."""
    if min(height, width) < 1:
        raise DataError(f"{prefix}an image of {width} x {height} pixels is empty")
    if max(height, width) > MAX_IMAGE_SIDE or height * width > MAX_IMAGE_PIXELS:
        raise DataError(
            f"{prefix}an image of {width} x {height} pixels is past the limit of "
            f"{MAX_IMAGE_SIDE:,} a side and {MAX_IMAGE_PIXELS:,} in all"
        )


def _decode_any_depth(data: bytes, header: _Header) -> np.ndarray:
    if header.bits < 32:
        return decode_with_opencv(data, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    pixels = np.atleast_3d(decode_with_opencv(data, cv2.IMREAD_UNCHANGED))  # it converts no floats
    return pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, 2)


def _read_header(file: BinaryIO) -> _Header:
    try:
        with Image.open(file) as image:
            bits = 32 if image.mode in "IF" else 16 if ";16" in f"{image.mode}{image.tile}" else 8
            header = _Header(image.height, image.width, image.info.get("exif", b""), bits)
    except Image.DecompressionBombError:  # Pillow's limit, which is above ours
        raise DataError(f"the image is past the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        header = _read_float_tiff_header(file)
    validate_image_size(header.height, header.width)
    return header


def _read_float_tiff_header(file: BinaryIO) -> _Header:
    """Pillow has no mode for colour or 64-bit floats, but can read their tags."""
    with suppress(Exception):  # Pillow raises many exception types for a corrupt file
        file.seek(0)
        tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(8))
        file.seek(tags.next)
        tags.load(file)
        tag = ExifTags.Base
        if set(tags[tag.SampleFormat]) == {3} and tags.get(tag.Orientation, 1) == 1:
            return _Header(int(tags[tag.ImageLength]), int(tags[tag.ImageWidth]), b"", bits=32)
    raise DataError("not an image, or a damaged one")


def _get_layout(header: _Header, exif: bool, is_jpeg: bool = False) -> Layout:
    validate_image_size(header.height, header.width)
    orientation = 1
    if exif and header.exif:
        with suppress(Exception):  # viewers show a photo with a corrupt tag as it is stored
            tags = Image.Exif()
            tags.load(header.exif)
            orientation = tags.get(ExifTags.Base.Orientation, 1)
    return create_layout(header.height, header.width, orientation, is_jpeg)


@contextmanager
def translate_errors(location: str | Path, hint: str = "; replace or remove it") -> Iterator[None]:
    """Convert an error from reading or decoding into a DataError that names `location`."""
    try:
        yield
    except StorageError:
        raise
    except FileNotFoundError:
        raise DataError(
            f"{location}: no such image; check the path, or give the directory that image names "
            "are relative to as images= (--images; root_img_dir for a DataHeatmap list)"
        ) from None
    except (OSError, ValueError, cv2.error) as error:
        raise DataError(f"{location}: {getattr(error, 'strerror', None) or error}{hint}") from None
