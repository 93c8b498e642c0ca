"""DataHeatmap's list: `path x,y,x,y,... x_left,x_right,y_left,y_right,factor cluster`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...core.affine import Window
from ...core.errors import DataError
from ...core.limits import MAX_JOINTS
from ...core.offsets import compute_offsets
from ...core.packed_strings import PackedStrings
from ...storage.text.number_lines import NumberLines, parse_image_lines

_HINT = "write `path x,y,x,y,...`, then optionally `x_left,x_right,y_left,y_right,factor cluster`"


class PoseList(NamedTuple):
    paths: PackedStrings  # with forward slashes
    lines: np.ndarray  # (N,) int64: line numbers, from 1
    numbers: np.ndarray  # (N, 2J) float32: x, y, x, y, ...
    mean_windows: np.ndarray  # (N, 4) float32: x_left, x_right, y_left, y_right; 0 if omitted
    clusters: np.ndarray  # (N,) int64; 0 if omitted

    def get_mean_window(self, row: int) -> tuple[int, Window]:
        """Return a line's 1-based video number, and its image's window in that video's mean."""
        path = self.paths[row]
        video = [*path.split("/"), ""][1]
        if not video.isdecimal() or len(video) > 99 or int(video) < 1:
            raise DataError(
                f"with meanfile, expected directory/V/... for a video V >= 1; got {path}"
            )
        x1, x2, y1, y2 = self.mean_windows[row].tolist()
        left, top = int(x1 - 1), int(y1 - 1)
        window = Window(left, top, left + int(x2 - x1), top + int(y2 - y1))
        if window.is_empty or min(window) < 0:
            raise self.make_window_error(row, f"video {video}'s mean")
        return int(video), window

    def make_window_error(self, row: int, frame: str) -> DataError:
        actual = ",".join(f"{edge:g}" for edge in self.mean_windows[row].tolist())
        return DataError(
            f"the mean window {actual} is outside {frame}; write x_left,x_right,y_left,y_right "
            "from 1, which for a full frame is 1,width+1,1,height+1"
        )


def read_pose_list(path: str | Path) -> PoseList:
    """Read the list. A malformed line raises a DataError with its line number."""
    return parse_image_lines(path, _count_value_words, _parse_poses)


def _parse_poses(paths: PackedStrings, table: NumberLines) -> PoseList:
    fields = table.field_counts
    table.reject_rows(fields == 0, lambda row: f"no coordinates after the path; {_HINT}")
    table.reject_rows(fields > 3, lambda row: f"{fields[row]} fields after the path; {_HINT}")
    sizes = np.zeros((len(fields), 3), np.int32)  # the numbers in each field; 0 if it is omitted
    sizes[np.arange(3) < fields[:, None]] = table.field_sizes
    starts = compute_offsets(sizes.sum(axis=1))[:-1]
    count = _get_coordinate_count(table, sizes[:, 0])
    return PoseList(
        paths,
        table.lines,
        sliding_window_view(table.values, count)[starts],
        _parse_mean_windows(table, starts + count, sizes[:, 1]),
        _parse_clusters(table, starts + count + sizes[:, 1], sizes[:, 2]),
    )


def _count_value_words(words: list[str]) -> int:
    """The coordinates are the first word with a comma; at most two fields follow."""
    fields = sum(not word.endswith(",") for word in words)
    for skipped, word in enumerate(words):
        if "," in word and fields <= 3:
            return len(words) - skipped
        fields -= not word.endswith(",")
    return 0


def _get_coordinate_count(table: NumberLines, counts: np.ndarray) -> int:
    table.reject_rows(
        counts > 2 * MAX_JOINTS,
        lambda row: f"{counts[row]} coordinates; the limit is {MAX_JOINTS} joints",
    )
    table.reject_rows(
        counts % 2 == 1,
        lambda row: f"{counts[row]} coordinates, which is not an x and a y per joint; {_HINT}",
    )
    frequencies = np.bincount(counts)[counts]
    mode_row = int(frequencies.argmax())
    table.reject_rows(
        counts != counts[mode_row],
        lambda row: (
            f"{counts[row]} coordinates, but line {table.lines[mode_row]} has {counts[mode_row]}; "
            "every line needs the same joints"
        ),
    )
    return int(counts[mode_row])


def _parse_mean_windows(table: NumberLines, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    has_window = (sizes == 4) | (sizes == 5)
    placeholder = (sizes == 1) & (table.values.take(starts, mode="clip") == 0)
    table.reject_rows(
        ~(has_window | placeholder | (sizes == 0)),
        lambda row: (
            f"the mean window, after the coordinates, needs 5 numbers and has {sizes[row]}; "
            "write 0,0,0,0,0 if there is none"
        ),
    )
    columns = [table.values.take(starts + i, mode="clip") for i in range(4)]
    return np.where(has_window[:, None], np.stack(columns, axis=1), np.float32(0))


def _parse_clusters(table: NumberLines, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    clusters = np.where(sizes > 0, table.values.take(starts, mode="clip"), 0)
    table.reject_rows(
        (sizes > 1) | (clusters < 0) | (clusters != np.floor(clusters)),
        lambda row: "the last field, the cluster, must be one integer, 0 or more",
    )
    return clusters.astype(np.int64)
