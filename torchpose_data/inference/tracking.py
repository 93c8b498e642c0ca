"""Linking instances from frame to frame, and `Predictions`, the result."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..datasets.unlabelled import ImageDataset

_ABSENCE_PENALTY = 0.5  # of the box's diagonal, for a track that the previous frame lacks
_FORBIDDEN_COST = 1e12  # exceeds any distance


class InstanceTable(NamedTuple):
    """The fields of `Detections` for all instances of several frames, sorted by frame."""

    joints: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    frames: np.ndarray  # (N,) frame indices

    @classmethod
    def from_tables(cls, tables: Iterable["InstanceTable"]) -> "InstanceTable":
        return cls(*map(np.concatenate, zip(*tables, strict=True)))

    def take_rows(self, rows: Any) -> "InstanceTable":
        return InstanceTable(*(column[rows] for column in self))


@dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """The tracks that `predict_poses` returns, in source pixels. Absent values are NaN.

    Attributes:
        joints: (frames, instances, J, 3) float32 x, y and score, in the skeleton's order. An index
            on the second axis is the same track in every frame.
        boxes: (frames, instances, 4) x1, y1, x2, y2.
        scores: (frames, instances).
        track_names: for each track, its identity, or its class and a number.
        class_names: for each track, its class; None if the network does not distinguish classes.
        dataset: the frames, as an `ImageDataset` with `skeleton`, `where` and `source_image`.

    Example:
        >>> like = tpd.TopDownDataset("demo/train.json").describe()
        >>> model = lambda data: torch.ones(len(data), 17, 64, 48)
        >>> tpd.predict_poses(model, np.zeros((60, 80), np.uint8), like, show=False).track_names
        ('person_1',)
    """

    joints: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    track_names: tuple[str, ...]
    class_names: tuple[str | None, ...]
    dataset: ImageDataset

    def __repr__(self) -> str:
        frame_count, track_count = self.scores.shape
        counts = f"{np.isfinite(self.scores).sum():,} instances in {frame_count:,} frames"
        return f"<Predictions: {counts}, {track_count:,} tracks>"


class Tracker:
    """Assigns each frame's instances to tracks of their class, minimising the total distance.

    A track never ends, and a new one starts only when a frame has more instances of a class than
    there are tracks. So the track count does not grow with the length of the video.

    Attributes:
        classes: the class index of each track.
    """

    def __init__(self, joint_count: int, classes: Sequence[int] = ()) -> None:
        self.classes = np.array(classes, np.int64)
        # The last joints and box centre of each track, as x + iy.
        self._points = np.zeros((len(classes), joint_count + 1), complex)
        self._last_frames = np.full(len(classes), -1)

    def assign_tracks(self, table: InstanceTable) -> np.ndarray:
        """The track index of each row. Undetected joints must be NaN."""
        # Imported here because it is slow to import.
        from scipy.optimize import linear_sum_assignment  # type: ignore[import-untyped]

        corners = table.boxes[:, ::2] + 1j * table.boxes[:, 1::2]
        penalties = _ABSENCE_PENALTY * np.abs(np.diff(corners))
        points = np.c_[table.joints[..., 0] + 1j * table.joints[..., 1], corners.mean(1)]
        tracks = np.empty(len(points), np.int64)
        groups = np.unique(table.frames, return_index=True, return_counts=True)
        for frame, start, count in zip(*(values.tolist() for values in groups), strict=True):
            rows = slice(start, start + count)
            is_other_class = table.classes[rows, None] != self.classes
            distances = np.abs(points[rows, None] - self._points)
            is_common = distances >= 0  # false for NaN
            costs = distances.sum(2, where=is_common) / is_common.sum(2)
            costs += penalties[rows] * (self._last_frames < frame - 1)
            costs[is_other_class] = _FORBIDDEN_COST
            matches = dict(zip(*linear_sum_assignment(costs), strict=True))
            for row in range(count):
                track = matches.get(row)
                if track is None or is_other_class[row, track]:
                    track = self._add_track(table.classes[start + row])
                tracks[start + row] = track
                self._points[track] = points[start + row]
                self._last_frames[track] = frame
        return tracks

    def _add_track(self, class_index: int) -> int:
        self.classes = np.append(self.classes, class_index)
        self._last_frames = np.append(self._last_frames, -1)
        self._points = np.pad(self._points, ((0, 1), (0, 0)))
        return len(self.classes) - 1


def link_instances(
    tables: Iterable[InstanceTable],
    dataset: ImageDataset,
    class_names: Sequence[str | None],
    identities: Sequence[int],
) -> Predictions:
    """Link the instances in the frames of `dataset`. Each class in `identities` is one track."""
    tracker = Tracker(len(dataset.skeleton.joints) if dataset.skeleton else 0, identities)
    parts = [
        (table.frames, tracker.assign_tracks(table), [a.astype(np.float32) for a in table[:3]])
        for table in tables
    ]
    # The file formats need at least one track.
    classes = tracker.classes if len(tracker.classes) else np.zeros(1, np.int64)
    order = np.argsort(classes, kind="stable")
    columns = np.argsort(order)
    joints, boxes, scores = arrays = [
        np.full((len(dataset), len(classes), *values.shape[1:]), np.nan, np.float32)
        for values in parts[0][2]
    ]
    for frames, tracks, part in parts:
        for array, values in zip(arrays, part, strict=True):
            array[frames, columns[tracks]] = values
    track_classes = tuple(class_names[c] for c in classes[order])
    numbers: Counter[str | None] = Counter()
    track_names = []
    for class_index, name in zip(classes[order], track_classes, strict=True):
        numbers[name] += 1
        suffix = "" if class_index in identities else f"_{numbers[name]}"
        track_names.append(f"{name or 'individual'}{suffix}")
    return Predictions(joints, boxes, scores, tuple(track_names), track_classes, dataset)
