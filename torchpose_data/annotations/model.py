"""The model that every annotation format is loaded into."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..core.packed_strings import PackedStrings
from ..images.reader import ImageRef
from ..skeleton.model import Skeleton
from ..skeleton.presets import adapt_preset, get_stored_skeleton
from .arrays import parse_boxes, parse_images, parse_keypoints
from .images import ImageTable
from .instances import (
    ABSENT,
    VISIBLE,
    complete_boxes,
    compute_instance_starts,
    get_image_indices,
    normalize_joints,
)
from .joint_layout import JointLayout
from .masks import Masks, SegmentationMasks


class OpenPoseRecords(NamedTuple):
    """The R records of OpenPose JSON, which selects its main people itself; M people in total."""

    images: np.ndarray  # (R,)
    starts: np.ndarray  # (R + 1,) into the next three; the main person is first
    members: np.ndarray  # (M,) instance indices
    centres: np.ndarray  # (M, 2) float32
    scales: np.ndarray  # (M,) float32
    datasets: PackedStrings  # (R,), as are the rest
    is_validation: np.ndarray
    people_index: np.ndarray
    annolist_index: np.ndarray
    numbers: np.ndarray | None = None  # in a subset: each record's index in its file,
    totals: np.ndarray | None = None  # and that file's record count


@dataclass(frozen=True, eq=False, repr=False)
class Annotations:
    """I images and their N instances, in flat arrays that forked workers share.

    Every format is loaded into this, and every dataset accepts one as its source. The instances of
    image i are `starts[i]:starts[i + 1]`, in the file's order. Make your own with `from_arrays`.

    Example:
        >>> tpd.CPMDataset("demo/val.json").annotations.joints.shape[1:]
        (17, 3)
    """

    source: str
    image_table: ImageTable
    starts: np.ndarray  # (I + 1,)
    boxes: np.ndarray  # (N, 4) float64 x, y, w, h; a side is 0 only if it cannot be derived
    areas: np.ndarray  # (N,)
    classes: np.ndarray  # (N,) 0..C-1
    crowd: np.ndarray  # (N,) bool
    joints: np.ndarray  # (N, K, 3) float32 x, y, v as in `from_arrays`; at 0, 0 if v <= 0
    class_names: tuple[str, ...]
    category_ids: tuple[int | str, ...]  # the file's id of each class
    layout: JointLayout
    masks: Masks
    chosen: OpenPoseRecords | None = None
    instance_ids: Sequence[int | str] | np.ndarray | None = None  # (N,) as in the file
    unread: tuple[str, ...] = ()  # a description of each kind of label that is not read
    notes: tuple[str, ...] = ()  # other findings for `check`
    head_sizes: np.ndarray | None = None  # (N,) pixels, the unit of MPII's PCKh; NaN if unknown
    derived_boxes: np.ndarray | None = None  # (N,) bool: the box was derived from the joints
    parts: np.ndarray | None = None  # (I,) the source index of each image, after a merge
    protocol: str = "coco"  # the benchmark whose rules `evaluate` applies by default
    crowd_indices: np.ndarray | None = None  # (I,) CrowdPose's `crowdIndex`; NaN if unknown
    is_ignored: np.ndarray | None = None  # (N,) bool: CrowdPose states `num_keypoints` 0
    video_frames: np.ndarray | None = None  # (I,) "<video>/<frame number>"; "" for a still image
    identities: np.ndarray | None = None  # (N,) the name of an individual or a track; "" if none
    identity_names: tuple[str, ...] = ()  # all that the file defines
    is_project: bool = False  # these are all the labels of a project that defines no split

    @staticmethod
    def from_arrays(
        images: Iterable[str | Path | bytes | ArrayLike],
        keypoints: Iterable[ArrayLike],
        skeleton: Skeleton | str | Path | Mapping[str, Any] | Sequence[str] | None = None,
        *,
        boxes: Iterable[ArrayLike] | None = None,
        exif: bool = True,
    ) -> "Annotations":
        """A source for any dataset, from labels that you have loaded yourself.

        Args:
            images: paths, the bytes of image files, or uint8 arrays: (H, W) grey or (H, W, 3) RGB.
                They are not copied, and a lazy sequence of bytes is indexed on each read.
            keypoints: for each image, (N, K, 2) x and y in pixels, or (N, K, 3) with COCO's v:
                0 not labelled, 1 hidden, 2 visible, and -1 for a joint that this source does not
                have. NaN is not labelled. (K, 2 or 3) is one instance, and an empty array is none.
            skeleton (default None): the K joints, as a `Skeleton`, a built-in's name, a file or a
                list of names. Without one they are numbered, and have no mirror pairs.
            boxes (default None): for each image, (N, 4) x, y, width and height. By default they
                are derived from the joints.
            exif (default True): whether to apply the EXIF orientation of image files.

        Returns:
            Annotations with one class, whose image ids count from 0.

        Example:
            points = [np.array([[[40, 30], [np.nan, np.nan]]])]
            source = tpd.Annotations.from_arrays(["a.jpg"], points, ["snout", "tail"])
            dataset = tpd.CPMDataset(source, flip_prob=0)
        """
        references = parse_images(images)
        layout, points = parse_keypoints(keypoints, skeleton, len(references))
        box_array = None if boxes is None else parse_boxes(boxes, list(map(len, points)))
        image_table = ImageTable(references, map(str, references), exif=exif)
        return build_annotations(layout, image_table, points, boxes=box_array)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __repr__(self) -> str:
        return f"Annotations({self.source!r}: {len(self)} images, {len(self.boxes)} instances)"

    @property
    def sizes(self) -> np.ndarray:
        """(I, 2): height, width."""
        return self.image_table.sizes

    @property
    def images(self) -> Sequence[ImageRef]:
        """For each image, its path, or a `Frame` if it is an array or a frame of a video."""
        return self.image_table.references

    def image_path(self, i: int) -> str:
        """The image's path, or a description of an array or a frame of a video."""
        return str(self.image_table.references[i])

    def instance_id(self, n: int) -> int | str:
        """The id in the file; `n` if it has none."""
        value = n if self.instance_ids is None else self.instance_ids[n]
        return value if isinstance(value, str) else int(value)

    def image_id(self, i: int) -> int | str:
        """The id in the file; the image's index in the file if it has none."""
        return self.image_table.get_id(i)

    def skeleton(self, given: Skeleton | None = None) -> Skeleton:
        """`given`, bound to this file's joints; else a recognised preset; else the file's."""
        return self.layout.bind_skeleton(given and adapt_preset(given, self.layout.get_names()))

    def plain_skeleton(self, given: Skeleton | None = None) -> Skeleton:
        """As `skeleton`, but with the file's joints in its order, and no added neck."""
        if given is None:
            return self.layout.get_plain_skeleton()
        return self.skeleton(get_stored_skeleton(given))

    def miss_mask(self, i: int) -> np.ndarray | None:
        """uint8 (h, w) in either memory order: 255 learn, 0 ignore. None if nothing is ignored."""
        return self.masks.get_miss_mask(i)

    def all_mask(self, i: int) -> np.ndarray | None:
        """uint8 (h, w), 255 on any person. None for MPII records, which have no such mask."""
        return self.masks.get_person_mask(i)

    def mask_identity(self, index: int) -> bytes:
        """Bytes that change whenever `miss_mask(index)` would."""
        return self.masks.get_identity(index)


def build_annotations(
    layout: JointLayout,
    image_table: ImageTable,
    points: Sequence[np.ndarray],
    *,
    boxes: np.ndarray | None = None,
    class_name: str = "object",
) -> Annotations:
    """Annotations of one class.

    Args:
        points: for each image, (n, K, 2) x and y, or (n, K, 3) with v. NaN is not labelled.
        boxes: (N, 4) for all instances. An empty one is derived from its joints.
    """
    counts = np.array(list(map(len, points)))
    starts = compute_instance_starts(counts, lambda index: str(image_table.references[index]))
    image_indices = get_image_indices(starts)

    def locate(row: int) -> str:
        index = image_indices[row]
        return f"{layout.source}: {image_table.names[index]}, instance {row - starts[index]}"

    joints = np.full((starts[-1], layout.count, 3), VISIBLE, np.float32)
    with np.errstate(over="ignore"):  # an overflow is reported as a coordinate out of range
        for start, array in zip(starts.tolist(), points, strict=False):
            joints[start : start + len(array), :, : array.shape[2]] = array
    is_absent = joints[..., 2] == ABSENT
    joints[np.isnan(joints).any(2)] = 0
    notes = normalize_joints(joints, locate)
    joints[is_absent, 2] = ABSENT
    boxes = np.zeros((len(joints), 4)) if boxes is None else boxes
    is_derived = complete_boxes(boxes, joints, image_table.sizes[image_indices], locate)
    crowd = np.zeros(len(joints), bool)
    return Annotations(
        layout.source,
        image_table,
        starts,
        boxes,
        areas=boxes[:, 2] * boxes[:, 3],
        classes=np.zeros(len(joints), np.int64),
        crowd=crowd,
        joints=joints,
        class_names=(class_name,),
        category_ids=(1,),
        layout=layout,
        masks=SegmentationMasks(image_table.sizes, starts, boxes, joints, crowd, ~crowd),
        notes=notes,
        derived_boxes=is_derived,
    )


def assign_classes(
    annotations: Annotations, classes: ArrayLike, names: Sequence[str]
) -> Annotations:
    ids = tuple(range(1, len(names) + 1))
    classes = np.array(classes, np.int64)
    return replace(annotations, classes=classes, class_names=tuple(names), category_ids=ids)
