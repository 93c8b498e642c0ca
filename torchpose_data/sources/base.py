"""What every source gives: records of an image and its instances."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..annotations.instances import get_labelled_mask
from ..annotations.model import Annotations
from ..caffe.formats.cpm_record import Metadata
from ..images.reader import ImageRef, LazyImage
from ..rendering.plan import LazyMask

# What `check` reports: counts by a section, such as "count" or "dropped", and a name in it.
Statistics = Counter[tuple[str, str]]


class Instances(NamedTuple):
    """The N people, animals or objects of one image.

    Attributes:
        joints: (N, K, 3) floats: x, y and v. As in COCO, v is 2 if the joint is visible, 1 if it
            is hidden and 0 if it is not labelled. It is -1 if the source has no such joint.
        boxes: (N, 4) floats: x1, y1, x2, y2. If a source gives none, they are made from the joints.
        classes: (N,) integers from 0, or None if all are of class 0.

    Example:
        >>> tpd.Instances(np.array([[[10.0, 20, 2], [30, 40, 2]]])).joints.shape
        (1, 2, 3)
    """

    joints: np.ndarray
    boxes: np.ndarray | None = None
    classes: np.ndarray | None = None

    def take(self, rows: np.ndarray | list[int]) -> "Instances":
        """The instances at `rows`, in that order."""
        joints, boxes, classes = self
        boxes = None if boxes is None else boxes[rows]
        return Instances(joints[rows], boxes, None if classes is None else classes[rows])


class Record(NamedTuple):
    """One image and its labels. No pixel is read until a sample is rendered.

    Attributes:
        image: the path of an image file, the bytes of one, or an (h, w, 3) RGB or (h, w) grey
            uint8 array.
        instances: what is labelled in it. In the record that a crop is given, the instance that
            the sample is about comes first, and all have boxes.
        image_id: what `meta.image_id` shows; by default, the record's index.
        size: the (height, width) that was annotated; an image of another size is an error. The
            record that a crop is given always has it.
        mask: the regions that the loss ignores, if there are any.
        metadata: OpenPose's own centres, scales and counters, if the source has them.
        origin: the coordinate of the first pixel, which is 1 in OpenPose's records of MPII.
        opened_image: set by the dataset if it had to open `image` to learn its size.

    Example:
        >>> tpd.Record("mouse.png", tpd.Instances(np.zeros((0, 4, 3)))).image
        'mouse.png'
    """

    image: Any
    instances: Instances
    image_id: Any = None
    size: Any = None
    mask: LazyMask | None = None
    metadata: Metadata | None = None
    origin: float = 0.0
    opened_image: LazyImage | None = None


class Source:
    """Which images there are, and what is labelled in each.

    A custom source sets `skeleton`, and defines `__len__` and `record`. It is copied to each
    worker, so it should hold paths and arrays rather than open files.

    Attributes:
        skeleton: its `stored` joints are those of each record, in order. None if there are none.
        class_names: the name of each class.
        category_ids: the id that results give each class.
        is_centred: whether each record is one sample, about its first instance.

    Example:
        >>> class OneDot(tpd.Source):
        ...     skeleton = tpd.Skeleton(["dot"], mirror=[])
        ...     def __len__(self):
        ...         return 1
        ...     def record(self, i):
        ...         dot = tpd.Instances(np.array([[[5.0, 5, 2]]]))
        ...         return tpd.Record(np.zeros((64, 64), np.uint8), dot)
    """

    skeleton: Any = None
    class_names: Sequence[str] = ("object",)
    category_ids: Sequence[int | str] = (1,)
    is_centred = False
    is_validated = False  # true for built-in sources; other records are validated on each read
    annotations: Annotations | None = None  # the file behind the records, if there is one
    images: Sequence[ImageRef] = ()  # all of them, so that their memory can be planned
    sizes: np.ndarray | None = None  # (images, 2), if they are annotated
    has_image_ids = True  # if false, as in an LMDB, results and scores go by record
    may_be_empty = False  # whether a dataset of it may have no samples
    categories: Sequence[Any] = ()  # of the training data, for a source without labels
    is_on_disk = False  # `prefetch` sets it while reads wait for a disk; see `prefetch_rows`

    def __repr__(self) -> str:
        return type(self).__name__

    def __len__(self) -> int:
        """The number of records."""
        raise NotImplementedError

    def record(self, i: int) -> Record:
        """Record `i`, from 0. It raises `tpd.DataError` if the record cannot be used."""
        raise NotImplementedError

    def where(self, i: int) -> str:
        """The location of record `i`, which error messages start with."""
        return f"{self!r}, record {i}"

    def identity(self, i: int) -> bytes:
        """Bytes that distinguish record `i` from other data, wherever its files are moved.

        Saved loader states hold a hash of them, so they must stay the same in later releases.
        """
        image, instances, *_ = self.record(i)
        return compute_identity(image if isinstance(image, str | os.PathLike) else "", instances[0])

    def label_digest(self) -> bytes:
        """A hash of all labels, if they are in memory; a loader's state is checked against it."""
        return b""

    def labelled_instances(self) -> np.ndarray:
        """(n, 2): the record, and the index in it, of each instance that has a labelled joint."""
        if self.is_centred:
            return np.c_[np.arange(len(self)), np.zeros(len(self), np.int64)]
        indices = [
            (i, n)
            for i in range(len(self))
            for n, joints in enumerate(self.record(i).instances.joints)
            if (np.asarray(joints)[:, 2] > 0).any()
        ]
        return np.array(indices, np.int64).reshape(-1, 2)

    def count_max_instances(self) -> int:
        """The largest number of instances in one record."""
        return max((len(self.record(i).instances.joints) for i in range(len(self))), default=0)

    def instance_id(self, i: int, n: int) -> int | str:
        """The id of instance `n` of record `i`."""
        return i if self.is_centred else f"{i}/{n}"

    def is_derived_box(self, i: int, n: int) -> bool:
        """Whether the box of instance `n` of record `i` was derived from its joints."""
        return False

    def box_score(self, i: int) -> float:
        """A detector's score for the box of record `i`; 1 for an annotated one."""
        return 1.0

    def image_numbers(self) -> np.ndarray:
        """(records,) equal for records that share an image; the image's row in `annotations`."""
        return np.arange(len(self))

    def prefetch(self, records: list[int]) -> None:
        """Called before these records are read, so that reads from a disk can overlap."""

    def prefetch_rows(self, i: int, top: int, bottom: int) -> None:
        """While `is_on_disk`, called before these rows of record `i`'s image are read."""

    def overview(self) -> Statistics:
        """For `check`: what is known without reading any image."""
        return Statistics()

    def release_record(self, i: int) -> None:
        """For `check`, once it has finished with record `i`: free the memory that it holds."""

    def examine(self, i: int) -> Statistics:
        """For `check`: read whatever of record `i` a sample does not, and count it."""
        return Statistics()


def compute_identity(path: str | os.PathLike[str], labels: np.ndarray) -> bytes:
    """The `identity` of a record that is an image file and some numbers."""
    return os.fsencode(os.path.basename(path)) + np.asarray(labels, "<f4").tobytes()


POSED = "instances with joints"
OUTSIDE = "labelled joints outside their image"


def count_joints(joints: np.ndarray, sizes: np.ndarray, names: Sequence[str]) -> Statistics:
    """Of (N, K, 3) `joints`, in images whose heights and widths are (N, 2) `sizes`."""
    points = joints[..., :2]
    # MPII's databases hold a missing joint as a hidden one at 0, 0.
    is_labelled = (joints[..., 2] > 1) | ((joints[..., 2] > 0) & points.any(2))
    is_outside = is_labelled & ((points < 0) | (points > sizes[:, None, ::-1])).any(2)
    posed_count = int(is_labelled.any(1).sum())
    counts = {("count", POSED): posed_count, ("count", OUTSIDE): int(is_outside.sum())}
    by_joint = zip(names, is_labelled.sum(0).tolist(), strict=False)
    return Statistics(counts | {("joint", name): count for name, count in by_joint})


class Category(NamedTuple):
    """One class of a source."""

    name: str
    id: int | str
    joints: list[int]  # the stored joints that its results list, in order
    labelled: list[int]  # the stored joints that any of its instances has a label for


def get_categories(source: Source) -> list[Category]:
    """A `Category` for each class, in order."""
    if source.categories:
        return list(source.categories)
    names = source.class_names
    annotations = source.annotations
    all_joints = list(range(len(source.skeleton.stored))) if source.skeleton else []
    # A custom source may name several classes and leave their ids out.
    has_ids = len(source.category_ids) == len(names)
    ids = source.category_ids if has_ids else range(1, len(names) + 1)
    columns = annotations.layout.columns if annotations and all_joints else {}
    is_labelled = np.full((len(names), len(all_joints)), annotations is None)
    if annotations and all_joints:
        mask = get_labelled_mask(annotations.joints)
        is_labelled[:] = [mask[annotations.classes == c].any(0) for c in range(len(names))]
    return [
        Category(name, id_, list(columns.get(c, all_joints)), np.flatnonzero(row).tolist())
        for c, (name, id_, row) in enumerate(zip(names, ids, is_labelled, strict=True))
    ]
