"""COCO JSON, as COCO publishes it and as other datasets and annotation tools extend it."""

import re
import reprlib
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby, islice
from typing import Any

import msgspec
import numpy as np

from ...core.error_collection import report_error
from ...core.errors import DataError
from ...core.limits import MAX_CLASSES
from ...core.offsets import compute_offsets
from ...core.packed_strings import PackedStrings, pack_ids
from ...skeleton.presets import PRESETS, find_preset
from ...storage.files import AnyPath
from ...storage.text.json_file import Id, JsonFile, normalize_id, to_id_key
from ..images import ImageTable, find_images, format_video_frame
from ..instances import (
    Locator,
    complete_boxes,
    compute_instance_starts,
    get_labelled_mask,
    normalize_joints,
    reject_rows,
    split_into_chunks,
)
from ..joint_layout import JointLayout, make_joint_names
from ..masks import LazySegmentations, SegmentationMasks
from ..model import Annotations
from ..segmentation import box_to_polygons, measure_segmentation

# COCO-WholeBody's keys and their joint counts, in the order in which they follow the body.
WHOLEBODY_PARTS = {"foot_kpts": 6, "face_kpts": 68, "lefthand_kpts": 21, "righthand_kpts": 21}

_WHOLEBODY = PRESETS["wholebody"]
_SAMPLE_SIZE = 2_000  # annotations that a heuristic inspects
_HEAD_SIZE_FACTOR = 0.6  # MPII's head size over the diagonal of the head box
_LABEL_STUDIO_MARGIN = 0.1  # how far outside its box a keypoint may be, in box sides
_NONZERO_NUMBERS = re.compile(rb'\[(?=[^1-9]*[1-9])[^"]*')

_Number = float | None  # None stands for NaN
_Keypoints = list[_Number | tuple[_Number, _Number, _Number]] | None


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    height: float | None = None
    width: float | None = None
    crowdIndex: float | None = None  # CrowdPose's
    ignore_regions_x: list[list[float] | float] | None = None  # the rest are PoseTrack's
    ignore_regions_y: list[list[float] | float] | None = None
    is_labeled: bool | None = None
    vid_id: Id | None = None
    video_id: Any = None  # the same in COCO-VID and APT-36K


class _Category(msgspec.Struct):
    id: Id
    name: Id | None = None
    supercategory: Any = None
    keypoints: list[str | int] | None = None
    skeleton: Any = None

    def get_name(self) -> str:
        return str(normalize_id(self.id) if self.name is None else self.name)


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id | None = None
    id: Id | None = None
    keypoints: _Keypoints = None
    foot_kpts: _Keypoints = None
    face_kpts: _Keypoints = None
    lefthand_kpts: _Keypoints = None
    righthand_kpts: _Keypoints = None
    bbox: list[_Number] | None = None
    bbox_head: list[_Number] | None = None
    num_keypoints: Any = None
    area: float | None = None
    iscrowd: bool | float | None = None
    segmentation: msgspec.Raw = msgspec.Raw()  # most of the file, and rarely used


class _RaggedArray:
    """A list of numbers for each annotation, in one buffer."""

    def __init__(self, dtype: type) -> None:
        self._dtype = dtype
        self._values = bytearray()
        self._sizes = array("i")
        self._has_positive = bytearray()

    def extend(self, lists: list[Any]) -> None:
        try:
            values = self._flatten(lists)
        except (TypeError, ValueError):  # [[x, y, v], ...]
            lists = [[*chain(*(x if type(x) is tuple else [x] for x in row))] for row in lists]
            values = self._flatten(lists)
        sizes = list(map(len, lists))
        self._values += values.data
        self._sizes.extend(sizes)
        positives = np.searchsorted(np.flatnonzero(values > 0), compute_offsets(sizes))
        self._has_positive += (np.diff(positives) > 0).data

    def get_sizes(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._sizes)[rows]

    def has_positive(self, rows: np.ndarray) -> np.ndarray:
        """Which lists have a number above 0. The others are placeholders."""
        return np.frombuffer(self._has_positive, bool)[rows]

    def take(self, rows: np.ndarray, size: int) -> np.ndarray:
        """(rows, size), with zeros for a list of another size."""
        values: np.ndarray = np.frombuffer(self._values, self._dtype)
        starts = self._starts[rows]
        taken: np.ndarray = np.zeros((len(rows), size), self._dtype)
        for chunk in split_into_chunks(np.flatnonzero(self.get_sizes(rows) == size)):
            taken[chunk] = values[starts[chunk, None] + np.arange(size)]
        return taken

    @cached_property
    def _starts(self) -> np.ndarray:
        return compute_offsets(np.asarray(self._sizes))

    def _flatten(self, lists: list[Any]) -> np.ndarray:
        with np.errstate(over="ignore"):  # an overflow is reported as a coordinate out of range
            return np.fromiter(chain.from_iterable(lists), self._dtype, sum(map(len, lists)))


class _Columns:
    """The annotations as columns, parsed in chunks: Python lists would take 8 times the memory."""

    def __init__(self, file: JsonFile) -> None:
        self.source = str(file.path)
        self.lists = {key: _RaggedArray(np.float32) for key in ("keypoints", *WHOLEBODY_PARTS)}
        self.lists |= {key: _RaggedArray(np.float64) for key in ("bbox", "bbox_head")}
        fields = _Annotation.__struct_fields__
        self.values: dict[str, list[Any]] = {key: [] for key in fields if key not in self.lists}
        records = file.get_records("annotations")
        for chunk in file.decode_chunks("annotations", records, _Annotation):
            for key, lists in self.lists.items():
                lists.extend([getattr(annotation, key) or () for annotation in chunk])
            for key, values in self.values.items():
                values += [getattr(annotation, key) for annotation in chunk]
        sample = records[:: len(records) // _SAMPLE_SIZE + 1]
        unread_keys = {  # other keys that hold coordinates
            f"`{key}`": None
            for chunk in file.decode_chunks("annotations", sample, dict[str, msgspec.Raw])
            for record in chunk
            for key, text in record.items()
            if key not in fields and _NONZERO_NUMBERS.fullmatch(bytes(text))
        }
        self.unread = (f"{', '.join(unread_keys)} of the annotations",) if unread_keys else ()

    def take(self, key: str, rows: np.ndarray) -> list[Any]:
        return list(map(self.values[key].__getitem__, rows.tolist()))

    def make_locator(self, rows: np.ndarray) -> "_JsonLocator":
        ids = self.take("id", rows)
        packed = pack_ids(["" if value is None else normalize_id(value) for value in ids])
        return _JsonLocator(f"{self.source}: annotations", rows, packed)


@dataclass(frozen=True, eq=False)
class _JsonLocator:
    """A picklable `Locator` for the entries `rows` of a JSON list."""

    prefix: str
    rows: np.ndarray
    ids: Sequence[int | str] | np.ndarray | None = None  # "" for an entry that has none

    def __call__(self, index: int) -> str:
        suffix = "" if self.ids is None or self.ids[index] == "" else f" (id {self.ids[index]})"
        return f"{self.prefix}[{self.rows[index]}]{suffix}"


def load_coco(file: JsonFile, image_directory: AnyPath | None, exif: bool) -> Annotations:
    table, indices_by_id, ignore_regions, image_fields = _load_images(file, image_directory, exif)
    columns = _Columns(file)
    images = _resolve_ids(
        columns.values.pop("image_id"),
        indices_by_id,
        "image",
        lambda row: columns.make_locator(np.array([row]))(0),
    )
    del indices_by_id
    rows = np.argsort(images, kind="stable")[(images < 0).sum() :]
    images = images[rows]
    locate = columns.make_locator(rows)
    categories, classes = _load_categories(file, columns.take("category_id", rows), locate)
    layout, joints, notes = _load_joints(columns, categories, classes, locate)
    sizes = columns.lists["bbox"].get_sizes(rows)
    message = "`bbox` has {} numbers; expected x, y, width, height"
    reject_rows((sizes != 0) & (sizes != 4), sizes, locate, message)
    boxes = columns.lists["bbox"].take(rows, 4)
    boxes[np.isnan(boxes).any(1)] = 0
    if _is_label_studio(categories, classes):
        categories.pop()
        mask = _join_label_studio(joints, boxes, classes, images, len(categories), locate)
        arrays = joints, boxes, classes, images, rows
        joints, boxes, classes, images, rows = (values[mask] for values in arrays)
        locate = columns.make_locator(rows)
        used_classes = np.unique(classes[get_labelled_mask(joints).any(1)]).tolist()
        layout = replace(layout, columns={index: [*range(layout.count)] for index in used_classes})
    counts = np.bincount(images, minlength=len(table.sizes))
    starts = compute_instance_starts(counts, table.names.__getitem__)
    sizes = table.sizes[images]
    if _are_corner_boxes(boxes, joints, sizes):
        notes += ("every `bbox` looks like two corners; COCO's boxes are x, y, width, height",)
    areas = np.array(columns.take("area", rows), np.float64)
    if (is_placeholder := _find_placeholder_areas(areas, boxes)).any():
        notes += (f"{is_placeholder.sum():,} annotations have a placeholder `area`; it is derived",)
    areas[is_placeholder | ~(np.isfinite(areas) & (areas > 0))] = 0
    # Only people are drawn in masks. Others need a segmentation only to derive a box or an area.
    is_person = np.isin(classes, list(layout.columns))
    is_incomplete = (areas == 0) | (boxes[:, 2:].min(1) <= 0)
    is_used = is_person | is_incomplete
    pairs = zip(columns.take("segmentation", rows), is_used.tolist(), strict=True)
    texts = PackedStrings(str(text, "utf-8", "replace") if used else "" for text, used in pairs)
    segmentations = LazySegmentations(texts, locate)
    for row in np.flatnonzero(is_incomplete & (texts.sizes > 0)).tolist():
        if len(segmentation := segmentations.parse(row, *sizes[row].tolist())):
            box, area = measure_segmentation(segmentation, *sizes[row].tolist())
            boxes[row] = box if boxes[row, 2:].min() <= 0 else boxes[row]
            areas[row] = areas[row] or area
    is_derived = complete_boxes(boxes, joints, sizes, locate)
    crowd = np.array(columns.take("iscrowd", rows), bool)
    head_sizes = _HEAD_SIZE_FACTOR * np.hypot(*columns.lists["bbox_head"].take(rows, 4)[:, 2:].T)
    protocol = "wholebody" if layout.count == len(_WHOLEBODY.joints) else "coco"
    is_ignored = None
    if "crowd_indices" in image_fields:
        protocol = "crowdpose"
        is_ignored = np.array([count == 0 for count in columns.take("num_keypoints", rows)], bool)
    has_missing_ids = isinstance(locate.ids, PackedStrings) and not locate.ids.sizes.all()
    return Annotations(
        columns.source,
        table,
        starts,
        boxes,
        np.where(areas > 0, areas, boxes[:, 2] * boxes[:, 3]),
        classes,
        crowd,
        joints,
        class_names=tuple(category.get_name() for category in categories),
        category_ids=tuple(normalize_id(category.id) for category in categories),
        layout=layout,
        masks=SegmentationMasks(
            table.sizes, starts, boxes, joints, crowd, is_person, segmentations, ignore_regions
        ),
        instance_ids=None if has_missing_ids else locate.ids,
        unread=columns.unread,
        notes=notes,
        head_sizes=np.where(head_sizes > 0, head_sizes, np.nan) if head_sizes.any() else None,
        derived_boxes=is_derived,
        protocol=protocol,
        is_ignored=is_ignored,
        **image_fields,
    )


def _load_images(
    file: JsonFile, directory: AnyPath | None, exif: bool
) -> tuple[ImageTable, dict[str, int], LazySegmentations | None, dict[str, Any]]:
    """The table, the index of each id, the ignore regions, and per-image `Annotations` fields."""
    indices: dict[str, int] = {}
    images: list[_Image] = []
    rows = []
    for row, image in enumerate(file.decode(list[_Image], "images")):
        index = indices.setdefault(to_id_key(image.id), len(images))
        if index == len(images):
            images.append(image)
            rows.append(row)
        elif (first := images[index]) != msgspec.structs.replace(image, id=first.id):
            report_error(
                f"{file.path}: the images {first.file_name!r} and {image.file_name!r} share the "
                f"id {image.id!r}; make the ids unique"
            )
    if not images:
        raise DataError(f"{file.path}: its `images` list is empty; export it with its images")
    split = file.path.stem.rpartition("_")[2]  # annotations/person_keypoints_train2017.json
    parent = file.path.absolute().parent
    roots = [parent / name for name in ("", split, "images", f"images/{split}", "data")]
    roots += [parent.parent / name for name in (split, f"images/{split}", "images")]
    roots += [path.parent for path in (parent, parent.parent) if path.name == "annotations"]
    roots = [directory, directory / split] if directory else roots
    paths, names = find_images(roots, [image.file_name for image in images], (), bool(directory))
    sizes: Any = [(image.height, image.width) for image in images]
    table = ImageTable(paths, names, [normalize_id(image.id) for image in images], sizes, exif)
    locate = _JsonLocator(f"{file.path}: images", np.array(rows))
    texts = PackedStrings(
        _encode_ignore_regions(image, table, index, locate) for index, image in enumerate(images)
    )
    fields = {}
    if any(image.crowdIndex is not None for image in images):
        fields["crowd_indices"] = np.array([image.crowdIndex for image in images], np.float64)
    videos = [image.video_id if image.vid_id is None else image.vid_id for image in images]
    if any(video is not None for video in videos):
        frames = [
            "" if video is None else format_video_frame(video, image.file_name)
            for video, image in zip(videos, images, strict=True)
        ]
        fields["video_frames"] = np.array(frames)
    regions = LazySegmentations(texts, locate, "ignore region") if texts.sizes.any() else None
    return table, indices, regions, fields


def _encode_ignore_regions(image: _Image, table: ImageTable, index: int, locate: Locator) -> str:
    """The regions as a `segmentation`. A frame that nobody labelled is ignored entirely."""
    xs: Any = image.ignore_regions_x or []
    ys: Any = image.ignore_regions_y or []
    if image.is_labeled is False:
        return str(box_to_polygons(0, 0, *table.sizes[index, ::-1].tolist())).replace(" ", "")
    try:
        pairs = [(xs, ys)] if xs and type(xs[0]) is float else zip(xs, ys, strict=True)
        polygons = [[*chain(*zip(x, y, strict=True))] for x, y in pairs]
        return msgspec.json.encode(polygons).decode() if polygons else ""
    except (TypeError, ValueError):
        report_error(
            f"{locate(index)}: `ignore_regions_x` and `_y` differ in shape; each x needs a y"
        )
        return ""


def _resolve_ids(
    ids: list[Id | None], indices: Mapping[str, int], kind: str, locate: Locator
) -> np.ndarray:
    """The index of each id; -1 for an unknown one, which is reported."""
    keys = ("" if value is None else to_id_key(value) for value in ids)
    resolved = np.fromiter((indices.get(key, -1) for key in keys), np.int64, len(ids))
    for row in np.flatnonzero(resolved < 0).tolist():
        report_error(
            f"{locate(row)}: its {kind}_id is {'missing' if ids[row] is None else ids[row]}, and "
            f"no {kind} has that id; add the {kind} or remove the annotation"
        )
    return resolved


def _load_categories(
    file: JsonFile, ids: list[Id | None], locate: Locator
) -> tuple[list[_Category], np.ndarray]:
    """The categories by id, and each annotation's class. Unused ones stay, so that splits agree."""
    used = {to_id_key(value): value for value in dict.fromkeys(ids) if value is not None}
    declared = file.decode(list[_Category] | None, "categories")
    by_id: dict[str, _Category] = {}
    for category in declared or map(_Category, used.values() or [1]):
        if by_id.setdefault(to_id_key(category.id), category) != category:
            raise DataError(f"{file.path}: two categories have the id {category.id!r}; change one")
    if len(by_id) > MAX_CLASSES:
        raise DataError(f"{file.path}: has {len(by_id)} categories; the limit is {MAX_CLASSES}")
    # Roboflow lists an entry for the whole project before the real classes.
    first, *others = by_id.values()
    is_parent = first.name is not None and first.name in (x.supercategory for x in others)
    is_parent |= to_id_key(first.id) == "0" and any(other.keypoints for other in others)
    if is_parent and not first.keypoints and to_id_key(first.id) not in used:
        del by_id[to_id_key(first.id)]
    keys = sorted(by_id, key=lambda key: (not key.startswith("-"), len(key), key))
    indices = {key: index for index, key in enumerate(keys)}
    if len(keys) == 1:
        indices[""] = 0  # for an annotation without a `category_id`
    return [by_id[key] for key in keys], _resolve_ids(ids, indices, "category", locate).clip(0)


def _load_joints(
    columns: _Columns, categories: list[_Category], classes: np.ndarray, locate: _JsonLocator
) -> tuple[JointLayout, np.ndarray, tuple[str, ...]]:
    """The layout, the (N, K, 3) joints of the annotations `locate.rows`, and notes for `check`."""
    rows = locate.rows
    # These are as large as the joints, and are freed on return.
    lists = {key: columns.lists.pop(key) for key in ("keypoints", *WHOLEBODY_PARTS)}
    lengths = lists["keypoints"].get_sizes(rows) * lists["keypoints"].has_positive(rows)
    # A class has as many joints as it names, if any of its annotations agrees.
    counts = dict.fromkeys(np.unique(classes).tolist(), 0)
    for index, length in dict.fromkeys(zip(classes.tolist(), lengths.tolist(), strict=True)):
        name_count = len(categories[index].keypoints or ())
        if length and (not counts[index] or length == 3 * name_count):
            counts[index] = name_count if name_count and length % 3 else -(-length // 3)
    parts = [key for key in WHOLEBODY_PARTS if lists[key].get_sizes(rows).any()]
    layout, parts = _make_layout(columns.source, categories, counts, parts)
    part_counts = {key: WHOLEBODY_PARTS[key] for key in parts}
    joints = np.zeros((len(rows), layout.count, 3), np.float32)
    classes_by_targets = defaultdict(list)
    for index, class_columns in layout.columns.items():
        classes_by_targets[tuple(class_columns)].append(index)
    for targets, class_indices in classes_by_targets.items():
        mask = np.isin(classes, class_indices)
        remaining = iter(targets)
        body_count = len(targets) - sum(part_counts.values())
        for key, count in {"keypoints": body_count, **part_counts}.items():
            sizes = lists[key].get_sizes(rows)
            is_invalid = mask & lists[key].has_positive(rows) & (sizes != 3 * count)
            message = f"`{key}` has {{}} numbers; expected {3 * count}: x, y, v of {count} joints"
            reject_rows(is_invalid, sizes, locate, message)
            indices = list(islice(remaining, count))
            for chunk in split_into_chunks(np.flatnonzero(mask)):
                values = lists[key].take(rows[chunk], 3 * count)
                joints[chunk[:, None], indices] = values.reshape(-1, count, 3)
    notes = normalize_joints(joints, locate)
    points = joints[..., :2]
    if joints.max(initial=0) <= 2 and 0 < points.max(initial=0) <= 1 and (points % 1).any():
        raise DataError(
            f"{columns.source}: every keypoint is between 0 and 1, like a fraction of its image; "
            "COCO uses pixels, so multiply by each image's width and height"
        )
    return layout, joints, notes


def _make_layout(
    source: str, categories: list[_Category], counts: Mapping[int, int], parts: list[str]
) -> tuple[JointLayout, list[str]]:
    """The joints of all used classes, matched by name, and the `parts` that are among them.

    Args:
        counts: for each used class, the joint count of its annotations; 0 if none has joints.
        parts: the keys of COCO-WholeBody that the annotations have.
    """
    stated = {i: tuple(map(str, x.keypoints)) for i, x in enumerate(categories) if x.keypoints}
    error = None
    for index, count in counts.items():
        if count and index in stated and len(stated[index]) != count:
            error = (
                f"category {categories[index].get_name()!r} names {len(stated[index])} keypoints, "
                f"but its annotations have {count}; all {count} need names, in the file's order"
            )
            stated = {}
    by_count = {len(names): names for names in stated.values()}
    by_class = {
        i: stated.get(i) or by_count.get(n) or make_joint_names(n) for i, n in counts.items()
    }
    by_class = {index: names for index, names in by_class.items() if names} or stated
    for names in set(by_class.values()):
        JointLayout(source, len(names), names)  # rejects duplicates, which the union would hide
    body = {name: i for i, name in enumerate(dict.fromkeys(chain(*by_class.values())))}
    parts = parts if 0 < len(body) < len(_WHOLEBODY.joints) else []  # else `keypoints` has them all
    part_keys = [key for key, count in WHOLEBODY_PARTS.items() for _ in range(count)]
    pairs = zip(_WHOLEBODY.joints[-len(part_keys) :], part_keys, strict=True)
    extra = {name: i for i, name in enumerate((x for x, key in pairs if key in parts), len(body))}
    columns = {index: [body[name] for name in names] for index, names in by_class.items()}
    limbs = []
    for index, targets in columns.items():
        if (class_limbs := _parse_limbs(categories[index], len(targets))) is None:
            error = error or (
                f"the `skeleton` of category {categories[index].get_name()!r} is not pairs of its "
                f"{len(targets)} keypoints, from 1 or 0: {reprlib.repr(categories[index].skeleton)}"
            )
        limbs += [(targets[a], targets[b]) for a, b in class_limbs or () if a != b]
    if error or (extra and find_preset([*body, *extra])):  # the file has only the body's limbs
        limbs = []
    layout = JointLayout(
        source,
        len(body) + len(extra),
        (*body, *extra) if stated else None,
        list(dict.fromkeys(limbs)),
        # The names of the face's joints do not show their pairs.
        [(extra[a], extra[b]) for a, b in _WHOLEBODY.mirror_pairs if a in extra and b in extra],
        error=error,
        columns={index: [*targets, *extra.values()] for index, targets in columns.items()},
        sides_unknown=bool(body) and not stated,
    )
    return layout, parts


def _parse_limbs(category: _Category, count: int) -> list[tuple[int, int]] | None:
    """A category's limbs as indices from 0; None if they do not match its keypoints."""
    try:
        pairs = msgspec.convert(category.skeleton or [], list[tuple[Id, Id]])
    except msgspec.ValidationError:
        return None
    for labels in (range(1, count + 1), range(count), (category.keypoints or ())[:count]):
        indices = {str(label): index for index, label in enumerate(labels)}
        if all(to_id_key(end) in indices for pair in pairs for end in pair):
            return [(indices[to_id_key(a)], indices[to_id_key(b)]) for a, b in pairs]
    return None


def _find_placeholder_areas(areas: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Areas of at most 1 in a larger box, or one constant for boxes of very different sizes."""
    box_areas = boxes[:, 2:].clip(0, 1e9).prod(1)
    is_constant = len(areas) >= 5 and (areas == areas[0]).all()
    is_constant = is_constant and box_areas.max() > 4 * box_areas.min() > 0
    return (areas > 0) & (is_constant | ((areas <= 1) & ((box_areas > 16) | (box_areas == 0))))


def _are_corner_boxes(boxes: np.ndarray, joints: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether the boxes are more plausible as x1, y1, x2, y2."""
    rows = np.flatnonzero(((boxes[:, 2:] >= 1) & (abs(boxes).max(1, keepdims=True) < 1e9)).all(1))
    rows = rows[:: len(rows) // _SAMPLE_SIZE + 1]
    low, high = boxes[rows, :2], boxes[rows, 2:]
    limit = sizes[rows, ::-1] + 1
    if not len(rows) or not ((low < high) & (high <= limit)).all():
        return False
    points = joints[rows, :, :2]
    is_labelled = get_labelled_mask(joints[rows])
    is_inside = ((points >= low[:, None] - 1) & (points <= high[:, None] + 1)).all(2)
    # As x, y, width, height, such boxes exceed their images, or have no joint in a large part.
    exceeds_image = (low + high > limit).any(1).mean() > 0.1
    has_empty_part = is_labelled.any() and np.median((low / (low + high)).max(1)) > 0.15
    contains_joints = is_inside[is_labelled].sum() >= 0.98 * is_labelled.sum()
    return bool(contains_joints and (exceeds_image or has_empty_part))


def _is_label_studio(categories: list[_Category], classes: np.ndarray) -> bool:
    """Label Studio exports keypoints apart from their box, in a last category "default"."""
    *others, last = categories
    if not (last.name == last.supercategory == "default" and last.keypoints):
        return False
    return not any(other.keypoints for other in others) and bool((classes < len(others)).any())


def _join_label_studio(
    joints: np.ndarray,
    boxes: np.ndarray,
    classes: np.ndarray,
    images: np.ndarray,
    keypoint_class: int,
    locate: Locator,
) -> np.ndarray:
    """Move each set of keypoints to the box that contains it. Returns the mask of rows to keep."""
    mask = classes != keypoint_class
    low = boxes[:, :2] - _LABEL_STUDIO_MARGIN * boxes[:, 2:]
    high = boxes[:, :2] + (1 + _LABEL_STUDIO_MARGIN) * boxes[:, 2:]
    for _, group in groupby(range(len(images)), images.__getitem__):
        rows = np.array(list(group))
        box_rows = rows[mask[rows]]
        for row in rows[~mask[rows] & get_labelled_mask(joints[rows]).any(1)].tolist():
            points = joints[row, get_labelled_mask(joints[row]), :2]
            free = box_rows[~get_labelled_mask(joints[box_rows]).any(1)]
            matches = free[((low[free] <= points.min(0)) & (points.max(0) <= high[free])).all(1)]
            if len(matches) == 1:
                joints[matches[0]] = joints[row]
            elif not len(box_rows) and keypoint_class == 1:  # there is only one possible class
                mask[row] = True
                classes[row] = 0
            else:
                report_error(
                    f"{locate(row)}: {len(matches) or 'no'} boxes hold all these keypoints, and "
                    "Label Studio's export does not link them to one; move them into the "
                    "annotation of their box"
                )
    return mask
