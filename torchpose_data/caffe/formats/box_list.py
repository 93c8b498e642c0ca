"""The CenterNet layer's list: `path x1 y1 x2 y2 [x1 y1 x2 y2 ...]`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...core.limits import MAX_OBJECTS_PER_IMAGE
from ...core.offsets import compute_offsets
from ...core.packed_strings import PackedStrings
from ...storage.text.number_lines import NumberLines, parse_image_lines

_HINT = "write `path x1 y1 x2 y2 [x1 y1 x2 y2 ...]`"


class BoxList(NamedTuple):
    paths: PackedStrings  # with forward slashes
    lines: np.ndarray  # (N,) int64: line numbers, from 1
    starts: np.ndarray  # (N + 1,) int64: image i has boxes[starts[i] : starts[i + 1]]
    boxes: np.ndarray  # (M, 4) float32: x1, y1, x2, y2


def read_box_list(path: str | Path) -> BoxList:
    """Read the list. A malformed line raises a DataError with its line number."""
    return parse_image_lines(path, _count_value_words, _parse_boxes)


def _parse_boxes(paths: PackedStrings, table: NumberLines) -> BoxList:
    counts = table.field_counts
    # A comma may be a decimal separator or join a box to its class; either would be misread.
    table.reject_rows(
        _find_invalid_lines(table.field_sizes > 1, compute_offsets(counts)),
        lambda row: f"found a comma; use spaces between numbers and points in decimals; {_HINT}",
    )
    table.reject_rows(
        counts % 4 != 0,
        lambda row: f"{counts[row]} numbers after the path, not a multiple of 4; {_HINT}",
    )
    table.reject_rows(
        counts > 4 * MAX_OBJECTS_PER_IMAGE,
        lambda row: f"{counts[row] // 4:,} boxes; the limit is {MAX_OBJECTS_PER_IMAGE:,} per image",
    )
    starts = compute_offsets(counts // 4)
    boxes = table.values.reshape(-1, 4)
    is_inverted = (boxes[:, 2] <= boxes[:, 0]) | (boxes[:, 3] <= boxes[:, 1])

    def describe_error(row: int) -> str:
        box = boxes[starts[row] + is_inverted[starts[row] : starts[row + 1]].argmax()]
        return (
            f"the box `{' '.join(f'{value:g}' for value in box)}` needs x2 > x1 and y2 > y1: "
            f"two corners, not a corner and a size; {_HINT}"
        )

    table.reject_rows(_find_invalid_lines(is_inverted, starts), describe_error)
    return BoxList(paths, table.lines, starts, boxes)


def _count_value_words(words: list[str]) -> int:
    """A box has four values, so a single extra word is part of the path, as in `scan 12`."""
    return len(words) - (len(words) % 4 == 1 and "," not in words[0])


def _find_invalid_lines(is_invalid: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return a mask of the lines that contain an invalid item."""
    return np.diff(np.searchsorted(np.flatnonzero(is_invalid), starts)) > 0
