"""Parsing and drawing a COCO `segmentation`. It is validated first, or pycocotools may crash."""

from itertools import chain
from operator import mul
from typing import Any

import msgspec
import numpy as np

from ..core.errors import DataError
from ..core.jit import kernel
from ..core.limits import MAX_COORDINATE, MAX_POLYGON_LENGTH

Polygons = list[list[float]]  # each is x, y, x, y, ...
Segmentation = Polygons | np.ndarray  # or run lengths down the columns, background first

_SAFE_BOUND = min(MAX_COORDINATE, MAX_POLYGON_LENGTH)
_MAX_DIGITS = 6  # of 5 bits, in one compressed run length


class _Rle(msgspec.Struct):
    counts: list[int] | str | None = None
    size: tuple[int, int] | None = None


_DECODER = msgspec.json.Decoder(list[list[float] | float] | _Rle | None, strict=False)


def parse_segmentation(text: str, height: int, width: int) -> Segmentation:
    """The segmentation in the JSON `text`, or no polygons if it encloses nothing."""
    try:
        value = _DECODER.decode(text) if text not in ("", '""') else None
    except msgspec.DecodeError as error:
        raise DataError(f"is neither polygons nor RLE ({error})") from None
    if isinstance(value, _Rle):
        return _validate_runs(value, height, width) if value.counts else []
    return _validate_polygons(value) if value else []


def box_to_polygons(x: float, y: float, width: float, height: float) -> Polygons:
    corners = [x, y, x, y + height, x + width, y + height, x + width, y]
    return [corners] if width > 0 and height > 0 else []


def _to_rles(segmentation: Segmentation, height: int, width: int) -> list[Any]:
    """The segmentation as pycocotools' RLEs."""
    from pycocotools.mask import frPyObjects

    if isinstance(segmentation, np.ndarray):
        rle = {"size": [height, width], "counts": segmentation.tolist()}
        return frPyObjects([rle], height, width)
    return frPyObjects(segmentation, height, width) if segmentation else []


def draw_segmentation(mask: np.ndarray, segmentation: Segmentation, value: int) -> None:
    """Set the pixels inside `segmentation` in a Fortran-ordered uint8 (h, w) `mask`."""
    pixels = mask.T.reshape(-1)
    if isinstance(segmentation, np.ndarray):
        _fill_runs(pixels, segmentation, value)
    else:
        for rle in _to_rles(segmentation, *mask.shape):
            _fill_runs(pixels, _decompress_counts(rle["counts"]), value)


def measure_segmentation(
    segmentation: Segmentation, height: int, width: int
) -> tuple[list[float], float]:
    """The box (x, y, w, h) and the area of a segmentation that is not empty."""
    if isinstance(segmentation, np.ndarray):
        from pycocotools.mask import toBbox

        box = toBbox(_to_rles(segmentation, height, width))[0].tolist()
        return box, float(segmentation[1::2].sum())
    numbers = list(chain.from_iterable(segmentation))
    xs, ys = numbers[::2], numbers[1::2]
    left, top = min(xs), min(ys)
    return [left, top, max(xs) - left, max(ys) - top], sum(map(_compute_area, segmentation))


def _compute_area(polygon: list[float]) -> float:
    xs, ys = polygon[::2], polygon[1::2]
    return abs(sum(map(mul, xs, ys[1:] + ys[:1])) - sum(map(mul, ys, xs[1:] + xs[:1]))) / 2


def _validate_polygons(value: list[Any]) -> Polygons:
    types = set(map(type, value))
    if len(types) > 1:
        raise DataError("mixes numbers and lists")
    if types == {float}:
        value = [value]
    elif len(value) > 2 and all(len(point) == 2 for point in value):
        value = [list(chain.from_iterable(value))]
    # Fewer than three points enclose nothing, and pycocotools would take two for a box.
    return [polygon for polygon in map(_validate_polygon, value) if len(polygon) >= 6]


def _validate_polygon(polygon: list[float]) -> list[float]:
    if len(polygon) % 2:
        raise DataError(f"has a polygon of {len(polygon)} numbers, which is not x, y pairs")
    # Neither a coordinate nor the perimeter exceeds this. Few polygons need the exact check.
    bound = 2 * sum(map(abs, polygon))
    if not bound <= _SAFE_BOUND:
        points = np.reshape(polygon, (-1, 2))
        if not (abs(points) <= MAX_COORDINATE).all():
            raise DataError(f"has a point that is not within {MAX_COORDINATE:.0f} pixels of 0")
        if abs(points - np.roll(points, 1, 0)).max(1).sum() > MAX_POLYGON_LENGTH:
            raise DataError(f"has a polygon longer than the limit of {MAX_POLYGON_LENGTH} pixels")
    return polygon


def _validate_runs(value: _Rle, height: int, width: int) -> np.ndarray:
    if value.size not in (None, (height, width)):
        raise DataError(f"is RLE of size {value.size}, but its image's is {(height, width)}")
    pixels = height * width
    counts = value.counts
    runs = _decompress_counts(counts.encode()) if isinstance(counts, str) else np.array(counts)
    if runs.min() < 0 or runs.max() > pixels or runs.sum() != pixels:
        raise DataError(f"is RLE whose runs do not add up to its image's {pixels} pixels")
    if runs[1:].all():
        return runs
    # Empty runs can overflow pycocotools' buffer. Two transitions at one offset cancel.
    offsets, transitions = np.unique(runs.cumsum(), return_counts=True)
    return np.diff([0, *offsets[(transitions % 2 == 1) & (offsets < pixels)], pixels])


def _decompress_counts(text: bytes) -> np.ndarray:
    runs = _decode_counts(np.frombuffer(text, np.uint8))
    if not len(runs):
        raise DataError("is compressed RLE with corrupt `counts`")
    return runs


@kernel
def _decode_counts(text: np.ndarray) -> np.ndarray:
    """Compressed run lengths: signed numbers in 5-bit digits, relative to run i - 2.

    Empty if `text` is corrupt.
    """
    runs, count, run, digits = np.empty(len(text), np.int64), 0, 0, 0
    for character in text:
        code = int(np.int64(character)) - ord("0")
        if not 0 <= code < 64 or digits == _MAX_DIGITS:
            return runs[:0]
        run |= (code & 31) << 5 * digits
        digits += 1
        if code < 32:
            run -= (code >> 4) << 5 * digits
            runs[count] = run + runs[count - 2] if count > 2 else run
            count, run, digits = count + 1, 0, 0
    return runs[: 0 if digits else count]


@kernel
def _fill_runs(pixels: np.ndarray, runs: np.ndarray, value: int) -> None:
    position = 0
    for i, run in enumerate(runs):
        if i % 2:
            pixels[position : position + run] = value
        position += run
