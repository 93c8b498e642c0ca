"""Decoding a whole JPEG with libjpeg-turbo, and distinguishing corruption from padding."""

import re

import cv2
import numpy as np
import simplejpeg

from ...core.errors import DataError
from .header import PROGRESSIVE, JpegHeader, read_coding, read_huffman_table
from .huffman import END_OF_BLOCK
from .scan import DAMAGED, SEEK_POINT, SEEKABLE, find_seek_points

_END = b"\xff\xd9"
_ZEROS = bytes(256)
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_SCAN_HEADER = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]([\x01-\x04])")
_MAX_SEEKABLE_BYTES = 2**29  # a seek point counts bits in 32
_OPENCV_MODES = {1: cv2.IMREAD_COLOR} | {
    reduction: getattr(cv2, f"IMREAD_REDUCED_COLOR_{reduction}") for reduction in (2, 4, 8)
}


def decode_jpeg(data: bytes, header: JpegHeader, reduction: int) -> np.ndarray:
    """The stored image as BGR, at 1 / `reduction` of its size, rounded up."""
    _validate_no_zero_run(data, header)
    pixels, warning = decode_strict(data, header[:2], reduction)
    if not warning:
        return pixels
    if "Premature end of JPEG file" in warning and _has_every_scan(data, header):
        data += _END
        pixels, warning = decode_strict(data, header[:2], reduction)
    is_padded = "extraneous" in warning
    if not is_padded and ("Corrupt" in warning or "Premature" in warning):
        raise _create_corruption_error(warning)
    # libjpeg-turbo reports only its first warning, which may hide a worse one.
    if (coding := read_coding(data, header)) is not None:
        scan_blocks(data, header, coding)
        data += _END  # the end marker may be missing
    elif re.search("before marker 0x(c4|da)", warning):  # one scan of several ended early
        raise _create_corruption_error(warning)
    if not warning or (coding is not None and "before marker 0xd9" in warning):
        return pixels  # the padding follows the last row
    return decode_with_opencv(data, _OPENCV_MODES[reduction])


def decode_strict(
    data: bytes | np.ndarray, size: tuple[int, ...], reduction: int
) -> tuple[np.ndarray, str]:
    """The pixels of a JPEG of `size`, and the warning at which libjpeg-turbo stopped, if any."""
    height, width = -(-size[0] // reduction), -(-size[1] // reduction)
    pixels = np.empty((height, width, 3), np.uint8)
    scaling = {"min_height": height, "min_width": width} if reduction > 1 else {}
    try:
        simplejpeg.decode_jpeg(data, "BGR", buffer=pixels, **scaling)
    except ValueError as error:
        return pixels, str(error)
    return pixels, ""


def decode_with_opencv(data: bytes, mode: int) -> np.ndarray:
    """The pixels of any kind of image as stored, ignoring the EXIF orientation."""
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), mode | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels is None:
        raise DataError("the image is damaged or cut short")
    return pixels


def scan_blocks(data: bytes, header: JpegHeader, coding: np.void) -> np.ndarray | None:
    """Validate every block, and return the seek points; None if the scan is not seekable."""
    _validate_no_zero_run(data, header)
    points = np.empty(coding["rows"] * coding["cells"] + 1, SEEK_POINT)
    status = find_seek_points(
        np.frombuffer(data, np.uint8), header.segments[-1].end, coding, points
    )
    if status == DAMAGED:
        raise _create_corruption_error("its blocks do not match the image size")
    return points if status == SEEKABLE and len(data) < _MAX_SEEKABLE_BYTES else None


def _create_corruption_error(reason: str) -> DataError:
    return DataError(f"the image is damaged or cut short ({reason})")


def _validate_no_zero_run(data: bytes, header: JpegHeader) -> None:
    """Zeros from a disk fault or a stopped download can decode to the right number of blocks."""
    start = header.segments[-1].end
    if data.find(_ZEROS, start) < 0 or (coding := read_coding(data, header)) is None:
        return
    ac_tables = filter(None, coding["tables"][1::2].tolist())
    if {read_huffman_table(data, offset)[1][:1] for offset in ac_tables} == {bytes([END_OF_BLOCK])}:
        return  # zeros then code empty blocks, as in a uniform background
    for interval in _RESTART.split(data[start:].partition(_END)[0]):
        if _ZEROS in interval.rstrip(b"\0\xff"):
            raise _create_corruption_error("part of it is filled with zeros")


def _has_every_scan(data: bytes, header: JpegHeader) -> bool:
    """A file truncated between two scans would decode, blurred, without a warning."""
    frame = header.frame
    finished = set()
    for scan in _SCAN_HEADER.finditer(data, header.segments[-1].start - 4):
        end = scan.end() + 2 * ord(scan[1])
        first, last, precision = data[end : end + 3].ljust(3, b"\xff")
        if frame.marker != PROGRESSIVE:
            first, last, precision = 0, 63, 0
        if precision % 16 == 0:
            finished |= {(c, k) for c in data[scan.end() : end : 2] for k in range(first, last + 1)}
    return all((c, k) in finished for c in data[frame.start + 6 : frame.end : 3] for k in range(64))
