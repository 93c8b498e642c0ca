"""The text lists of Caffe's CenterNet and DataHeatmap layers, as sources."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np

from ...images.files import read_mask
from ...rendering.plan import LazyMask
from ...skeleton.model import Skeleton
from ...sources.base import Instances, Record, Source, Statistics, compute_identity
from ...storage.archives import enter_top_directory
from ...storage.files import get_version, is_file, join_location, to_location
from ...storage.location import Location
from ..formats.box_list import read_box_list
from ..formats.pose_list import PoseList


@dataclass(eq=False)
class ImagePaths(Sequence[str]):
    """A list's paths under their directory, joined on access."""

    root: str
    names: Sequence[str]

    def __post_init__(self) -> None:
        if isinstance(self.root, Location) and self.names and not is_file(self[0]):
            self.root = to_location(enter_top_directory(self.root))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, i: Any) -> Any:
        return join_location(self.root, self.names[i])

    def compute_digest(self, *labels: np.ndarray) -> bytes:
        names = b"\0".join(os.fsencode(os.path.basename(name)) for name in self.names)
        return blake2b(b"".join([names, *(array.tobytes() for array in labels)])).digest()


class BoxLines(Source):
    """Each line is an image and its boxes, all of one class and without joints."""

    images: ImagePaths
    is_validated = True

    def __init__(self, path: Path, root: str) -> None:
        self.path = path
        self._list = read_box_list(path)
        self.images = ImagePaths(root, self._list.paths)

    def __repr__(self) -> str:
        return str(self.path)

    def __len__(self) -> int:
        return len(self.images)

    def record(self, i: int) -> Record:
        boxes = self._get_boxes(i).astype(float)
        return Record(self.images[i], Instances(np.zeros((len(boxes), 0, 3)), boxes), i)

    def where(self, i: int) -> str:
        return f"{self.path}, line {self._list.lines[i]}"

    def identity(self, i: int) -> bytes:
        return compute_identity(self.images[i], self._get_boxes(i))

    def label_digest(self) -> bytes:
        return self.images.compute_digest(self._list.starts, self._list.boxes)

    def _get_boxes(self, i: int) -> np.ndarray:
        return self._list.boxes[self._list.starts.item(i) : self._list.starts.item(i + 1)]


@dataclass(eq=False, repr=False)
class PoseLines(Source):
    """Each line is an image and the joints of one person, all of them labelled.

    Args:
        rows: the line of each record, as a row of `poses`. Lines may be left out or repeated.
        joints: (lines, K, 2) float32 pixels.
        is_segmented: whether each record has its segmentation as its mask.
    """

    path: Path
    images: ImagePaths = field()  # `field()` overrides the default of `Source`
    poses: PoseList
    rows: np.ndarray
    joints: np.ndarray
    skeleton: Skeleton = field()
    is_segmented: bool
    is_centred = True
    is_validated = True

    def __repr__(self) -> str:
        return str(self.path)

    def __len__(self) -> int:
        return len(self.rows)

    def record(self, i: int) -> Record:
        row = self.rows.item(i)
        mask = None
        joints = np.empty((1, self.joints.shape[1], 3), np.float32)
        joints[..., :2], joints[..., 2] = self.joints[row], 2
        if self.is_segmented:
            path = get_segmentation_path(self.images.root, self.poses.paths[row])
            mask = LazyMask(partial(read_mask, path), partial(get_version, path), path)
        return Record(self.images[row], Instances(joints), row, None, mask)

    def where(self, i: int) -> str:
        return f"{self.path}, line {self.poses.lines[self.rows[i]]}"

    def identity(self, i: int) -> bytes:
        row = self.rows.item(i)
        return compute_identity(self.poses.paths[row], self.poses.numbers[row])

    def label_digest(self) -> bytes:
        return self.images.compute_digest(self.poses.numbers, self.poses.mean_windows, self.rows)

    def image_numbers(self) -> np.ndarray:
        return self.rows

    def overview(self) -> Statistics:
        statistics = Statistics({("count", "lines"): len(self.images)})
        if self.is_segmented:
            statistics["dropped", "no segmentation"] = len(self.images) - len(np.unique(self.rows))
        return statistics


def get_segmentation_path(root: str, path: str) -> str:
    return join_location(root, f"segs/{path}")
