"""YOLO and YOLO-pose: a data.yaml, and a text file for each image in fractions of its size."""

import os
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from ...core.error_collection import report_error
from ...core.errors import ConfigError, DataError, suggest_name
from ...core.limits import MAX_CLASSES, MAX_JOINTS, MAX_LABEL_FILE_BYTES, MAX_OBJECTS_PER_IMAGE
from ...core.settings.warning import warn
from ...images.listing import IMAGE_SUFFIXES
from ...skeleton.model import Skeleton
from ...skeleton.presets import COCO, find_preset
from ...skeleton.symmetry import get_side
from ...storage.files import (
    AnyPath,
    is_directory,
    is_file,
    join_location,
    list_files,
    map_locations,
    path_exists,
    to_absolute,
    to_location,
)
from ...storage.location import Location
from ...storage.text.text_file import read_text
from ...storage.text.yaml_file import read_yaml
from ..images import ImageTable, find_images
from ..instances import (
    HIDDEN,
    VISIBLE,
    Locator,
    complete_boxes,
    compute_instance_starts,
    get_image_indices,
    get_labelled_mask,
    normalize_joints,
    reject_rows,
)
from ..joint_layout import JointLayout
from ..masks import SegmentationMasks
from ..model import Annotations

_SPLIT_KEYS = {"train": ["train"], "val": ["val", "valid", "validation"], "test": ["test"]}
# How far outside the image a point may be, in image sizes. Any further, it is probably in pixels.
_MARGIN = 1
_HIDDEN_MARGIN = 10
_PIXELS_ERROR = "is not a fraction of the image; if it is in pixels, divide by the width and height"

_Name = str | int | float | bool


class _Settings(msgspec.Struct):
    path: str | int | None = None
    names: list[_Name] | dict[int, _Name] | None = None
    nc: Annotated[int, msgspec.Meta(ge=1, le=MAX_CLASSES)] | None = None
    kpt_shape: tuple[Annotated[int, msgspec.Meta(ge=1, le=MAX_JOINTS)], Literal[2, 3]] | None = None
    flip_idx: list[int] | None = None
    kpt_names: list[_Name] | dict[Any, list[_Name]] | None = None
    kpt_oks_sigmas: list[Annotated[float, msgspec.Meta(gt=0)]] | None = None
    node_names: list[_Name] | None = None  # these two are sleap-io's
    skeleton: Any = None


class YoloConfig:
    """The keys that Ultralytics defines for data. Others, such as `download`, are ignored."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self._content = read_yaml(path)
        self.settings: _Settings = self._convert(self._content, _Settings, "")
        shape: tuple[int, int] = self.settings.kpt_shape or (0, 3)
        self.joint_count, self.joint_width = shape

    def get_classes(self) -> dict[int, str]:
        """The name of each class number, in order."""
        names = self.settings.names
        count = self.settings.nc
        if not names and not count:
            raise DataError(f"{self.path}: has no `names`; a YOLO data.yaml lists its classes")
        if not isinstance(names, dict):
            names = dict(enumerate(names or range(count or 0)))
        if count not in (None, len(names)):
            raise DataError(f"{self.path}: `nc` is {count}, but `names` has {len(names)}")
        if len(names) > MAX_CLASSES or not all(0 <= number < 2**31 for number in names):
            raise DataError(f"{self.path}: `names` may have {MAX_CLASSES} classes, numbered from 0")
        return {number: str(names[number]) for number in sorted(names)}

    def has_split(self, split: str) -> bool:
        return any(map(self._content.get, _SPLIT_KEYS[split]))

    def resolve_split(self, split: str, directory: AnyPath | None) -> tuple[AnyPath, list[AnyPath]]:
        """The dataset's root, which `directory` overrides, and the paths that a split lists."""
        keys = [key for keys in _SPLIT_KEYS.values() for key in keys if self._content.get(key)]
        key = next((key for key in _SPLIT_KEYS.get(split, [split]) if key in keys), None)
        if key is None:
            hint = suggest_name(split, keys) if keys else "add `train:` with an image directory"
            if keys == ["train"] and split in ("val", "test"):
                hint = (
                    "add `val:` with a directory of other images, or set val_fraction (such as "
                    "0.1) in every phase to hold out that fraction of `train`"
                )
            raise ConfigError(f"{self.path}: has no split {split!r}; {hint}")
        # `path` starts from this file or where Ultralytics looks. It is often stale, though.
        parent = self.path.absolute().parent
        stated = str(self.settings.path or "").replace("\\", "/")
        bases = [parent, *_get_working_directories(parent, "", "datasets")] if stated else []
        roots = [directory] if directory else [*(base / stated for base in bases), parent]
        # All splits share one root, so that a missing split is not taken from another dataset.
        entries = [entry for name in keys for entry in self._get_entries(name)]
        root = next((x for x in roots if any(self._find_entry(x, e) for e in entries)), roots[0])
        paths = []
        for entry in self._get_entries(key):
            if not (path := self._find_entry(root, entry)):
                raise DataError(
                    f"{self.path}: {entry!r} is not at {root / entry}; correct it or `path`, or "
                    "pass images= with the directory that it is relative to"
                )
            paths.append(path)
        return to_absolute(root), paths

    def _get_entries(self, key: str) -> list[str]:
        value = self._convert(self._content[key], str | list[str], f"`{key}`: ")
        entries = [value] if isinstance(value, str) else value
        return [entry.replace("\\", "/") for entry in entries]

    def _find_entry(self, root: AnyPath, entry: str) -> AnyPath | None:
        # Roboflow prefixes its entries with a "../" that its archives do not have.
        paths = [root / entry, root / entry.removeprefix("../")]
        if "roboflow" in self._content:  # a sibling of its archive is another dataset
            paths.reverse()
        return next((to_absolute(x) for x in paths if is_directory(x) or is_file(x)), None)

    def _convert(self, value: object, schema: Any, prefix: str) -> Any:
        try:
            return msgspec.convert(value, schema, strict=False)
        except msgspec.ValidationError as error:
            raise DataError(f"{self.path}: is not a YOLO data.yaml: {prefix}{error}") from None


def load_yolo(
    path: AnyPath, image_directory: AnyPath | None, exif: bool, split: str = "train"
) -> Annotations:
    config = YoloConfig(path)
    class_names = config.get_classes()
    layout, unread, notes = _make_layout(config)
    root, entries = config.resolve_split(split, image_directory)
    images, label_files = _list_images_and_labels(config, entries)
    rows, line_numbers, counts = _read_rows(label_files, config, notes)
    starts = compute_instance_starts(counts, label_files.__getitem__)
    image_indices = get_image_indices(starts)

    def locate(row: int) -> str:
        return f"{label_files[image_indices[row]]}, line {line_numbers[row]}"

    message = f"the class {{}} is not one of the {len(class_names)} `names` of data.yaml, from 0"
    reject_rows(~np.isin(rows[:, 0], list(class_names)), rows[:, 0], locate, message)
    prefix = f"{root}/".replace(os.sep, "/")
    names = [image.replace(os.sep, "/").removeprefix(prefix) for image in images]
    image_table = ImageTable(images, names, exif=exif)
    sizes = image_table.sizes[image_indices]
    joints = _parse_joints(rows[:, 5:], config, sizes, locate)
    notes += normalize_joints(joints, locate)
    joints = joints.astype(np.float32)
    fractions = rows[:, 1:5]
    message = f"the box [{{}}] {_PIXELS_ERROR}"
    reject_rows(_is_out_of_range(fractions, _MARGIN), fractions, locate, message)
    centres, sides = np.hsplit(fractions * np.tile(sizes[:, ::-1], 2), 2)
    boxes = np.hstack([centres - sides / 2, sides])
    is_derived = complete_boxes(boxes, joints, sizes, locate)
    classes = np.searchsorted(list(class_names), rows[:, 0])
    crowd = np.zeros(len(rows), bool)
    # All classes have keypoint columns. One that never uses them is not an unlabelled person.
    is_person = np.isin(classes, classes[get_labelled_mask(joints).any(1)])
    return Annotations(
        str(path),
        image_table,
        starts,
        boxes,
        boxes[:, 2] * boxes[:, 3],
        classes,
        crowd,
        joints,
        class_names=tuple(class_names.values()),
        category_ids=tuple(class_names),
        layout=layout,
        masks=SegmentationMasks(image_table.sizes, starts, boxes, joints, crowd, is_person),
        unread=tuple(unread),
        notes=tuple(notes),
        derived_boxes=is_derived,
        protocol="ultralytics",
    )


def _make_layout(config: YoloConfig) -> tuple[JointLayout, list[str], list[str]]:
    """The layout, the joint settings that are not read, and notes for `check`."""
    settings = config.settings
    count = config.joint_count
    key = "kpt_names" if settings.kpt_names else "node_names"
    stated = getattr(settings, key) or {}
    by_class = stated.values() if isinstance(stated, dict) else [stated]
    name_lists = {tuple(map(str, names)) for names in by_class}
    if any(len(names) != count for names in name_lists):
        raise DataError(f"{config.path}: `{key}` must name the {count} keypoints of `kpt_shape`")
    names = name_lists.pop() if len(name_lists) == 1 else None  # classes share joints by position
    if len(sigmas := tuple(settings.kpt_oks_sigmas or ())) not in (0, count):
        raise DataError(f"{config.path}: `kpt_oks_sigmas` needs {count} values; got {len(sigmas)}")
    flip = settings.flip_idx or []
    identity = list(range(count))
    if flip and (sorted(flip) != identity or [flip[index] for index in flip] != identity):
        raise DataError(
            f"{config.path}: `flip_idx` is {flip!r:.200}; it must list the mirror partner of each "
            f"of the {count} keypoints of `kpt_shape`, counted from 0"
        )
    limbs = _parse_limbs(settings.skeleton if settings.node_names else None, count)
    limb_error = f"`skeleton` is not pairs of its {count} keypoints, from 0"
    layout = JointLayout(
        str(config.path),
        count,
        names,
        limbs or [],
        mirror=[(a, b) for a, b in enumerate(flip) if a < b],
        implied=COCO if flip == Skeleton(COCO.stored).indices.mirror.tolist() else None,
        error=limb_error if limbs is None else None,
        sides_unknown=bool(count and not names and flip in ([], identity)),
        sigmas=sigmas,
    )
    unread = []
    if settings.kpt_names and not names:
        unread.append("`kpt_names`, which differ between the classes")
    if settings.skeleton and not settings.node_names:
        unread.append("the limbs of `skeleton`, as there are no `node_names`")
    notes = []
    if layout.sides_unknown:
        notes.append("there is no `kpt_names`, and no `flip_idx` that swaps, so nothing is flipped")
    # Exporters write an identity `flip_idx` by default, which is not compared with the names.
    elif names and layout.mirror and (pairs := _validate_flip_indices(config.path, names, flip)):
        notes.append(f"`flip_idx` swaps {', '.join(pairs)}; check that these are left and right")
    return layout, unread, notes


def _parse_limbs(skeleton: Any, joint_count: int) -> list[tuple[int, int]] | None:
    """sleap-io's limbs; None if they are invalid."""
    index = Annotated[int, msgspec.Meta(ge=0, lt=joint_count)]
    try:
        pairs = msgspec.convert(skeleton or [], list[tuple[index, index]])
    except msgspec.ValidationError:
        return None
    return list(dict.fromkeys((a, b) for a, b in pairs if a != b))


def _validate_flip_indices(path: AnyPath, names: Sequence[str], flip: list[int]) -> list[str]:
    """Reject a `flip_idx` that contradicts the names. Returns the unconfirmed pairs."""
    expected = (find_preset(names) or Skeleton(names)).indices.mirror.tolist()
    unconfirmed = []
    for a, (b, partner) in enumerate(zip(flip, expected, strict=True)):
        sides = get_side(names[a]), get_side(names[b])
        if b != partner and (partner != a or (sides[0] and sides[0] == sides[1])):
            reason = f"its partner is {names[partner]!r}" if partner != a else "they share a side"
            raise DataError(
                f"{path}: `flip_idx` mirrors {names[a]!r} to {names[b]!r}, but by their names "
                f"{reason}; correct `flip_idx` or the names"
            )
        if a < b != partner and not all(sides):
            unconfirmed.append(f"{names[a]} with {names[b]}")
    return unconfirmed


def _list_images_and_labels(
    config: YoloConfig, entries: list[AnyPath]
) -> tuple[list[str], list[str]]:
    # An image that is listed twice is repeated, which is how Ultralytics' users oversample.
    images = [image for entry in entries for image in _list_images(entry)]
    label_files = list(map(_get_label_path, images))
    if not any(map(path_exists, label_files)):
        raise DataError(
            f"{config.path}: none of the images has a label file; the labels of {images[0]} "
            f"belong in {label_files[0]}"
        )
    directories = [
        to_absolute(_get_label_path(join_location(x, "any.jpg"))).parent
        for x in entries
        if is_directory(x)
    ]
    existing = {file.replace(os.sep, "/") for x in directories for file in list_files(x, (".txt",))}
    if orphans := sorted(x for x in existing - set(label_files) if not x.endswith("/classes.txt")):
        warn(f"{config.path}: {len(orphans)} label files have no image, such as {orphans[0]}")
    return images, label_files


def _list_images(entry: AnyPath) -> list[str]:
    """The images under a directory, one image, or those that a text file lists."""
    if is_directory(entry):
        images = list_files(entry, IMAGE_SUFFIXES)
    elif entry.name.lower().endswith(IMAGE_SUFFIXES):
        images = [to_location(entry)]
    else:
        lines = [line.replace("\\", "/") for _, line in _split_lines(read_text(entry, "text"))]
        # A line with "./" is relative to the list. Others may be relative to the working
        # directory, and CVAT prefixes them with a "data/" that its archive does not have.
        names = [line for line in lines if not line.startswith("./")]
        renames = [lambda name: name.removeprefix("data/")]
        directories = [entry.parent, *_get_working_directories(entry, "")]
        paths = dict(zip(names, find_images(directories, names, renames)[0], strict=True))
        images = [to_location(to_absolute(paths.get(x) or entry.parent / x)) for x in lines]
    if not images:
        raise DataError(f"{entry}: has no images ({' '.join(IMAGE_SUFFIXES)})")
    return images


def _get_working_directories(source: AnyPath, *names: str) -> list[AnyPath]:
    """A dataset in an archive or behind a URL never refers to local files."""
    return [] if isinstance(source, Location) else [Path.cwd() / name for name in names]


def _get_label_path(image: str) -> str:
    """The last `images` in the path becomes `labels`. With none, labels are beside the images."""
    if isinstance(image, Location):
        return Location(image.store, _get_label_path(f"/{image.key}")[1:])
    stem = os.path.splitext(image)[0].replace(os.sep, "/")
    return "/labels/".join(stem.rsplit("/images/", 1)) + ".txt"


def _split_lines(text: str) -> list[tuple[int, str]]:
    """The numbered lines that are neither blank nor comments."""
    lines = map(str.strip, text.replace("\ufeff", "").split("\n"))  # concatenation leaves BOMs
    return [(number, line) for number, line in enumerate(lines, 1) if line and line[0] != "#"]


def _read_rows(files: list[str], config: YoloConfig, notes: list[str]) -> tuple[np.ndarray, ...]:
    """All rows as numbers, their line numbers, and each file's row count. Appends to `notes`.

    As in Ultralytics, a polygon becomes its box, and a file's duplicate rows are dropped.
    """
    column_count = 5 + config.joint_count * config.joint_width
    values = array("d")
    line_numbers = array("q")
    counts = np.zeros(len(files), np.int64)
    duplicate_count = polygon_count = 0
    contents = map_locations(_read_lines, files, files)
    for index, (file, lines) in enumerate(zip(files, contents, strict=True)):
        rows: dict[tuple[float, ...], int] = {}
        for number, line in lines:
            try:
                row = tuple(map(float, line.split()))
                if len(row) != column_count:
                    row = _polygon_to_box(row, column_count, config)
                    polygon_count += 1
                duplicate_count += rows.setdefault(row, number) != number
            except DataError as error:
                report_error(f"{file}, line {number}: {error}")
            except ValueError as error:
                hint = "separate numbers with spaces, with a point for decimals"
                report_error(f"{file}, line {number}: {error!s:.100}; {hint}")
        for row in rows:
            values.extend(row)
        line_numbers.extend(rows.values())
        counts[index] = len(rows)
    if duplicate_count:
        notes.append(f"{duplicate_count} rows repeat another row of their file, and are skipped")
    if polygon_count:
        notes.append(f"{polygon_count} rows are read as polygons; for keypoints, add `kpt_shape`")
    return np.asarray(values).reshape(-1, column_count), np.asarray(line_numbers), counts


def _read_lines(file: str) -> list[tuple[int, str]]:
    try:
        text = read_text(file, "label", MAX_LABEL_FILE_BYTES) if path_exists(file) else ""
        lines = _split_lines(text)
        if len(lines) <= MAX_OBJECTS_PER_IMAGE:
            return lines
        raise DataError(
            f"{file}: has {len(lines)} objects; the limit is {MAX_OBJECTS_PER_IMAGE} an image"
        )
    except DataError as error:
        report_error(str(error))
        return []


def _polygon_to_box(
    row: tuple[float, ...], column_count: int, config: YoloConfig
) -> tuple[float, ...]:
    # A 2 is a keypoint's v or a pixel coordinate, so such a row is no normalised polygon.
    if config.joint_count or len(row) < 7 or len(row) % 2 == 0 or not all(x < 2 for x in row[1:]):
        points = f"{config.joint_count} keypoints of {config.joint_width} numbers"
        rest = f"and {points}, as" if config.joint_count else "only, as there is no"
        raise DataError(
            f"has {len(row)} columns, not {column_count}: class, centre x, centre y, width, "
            f"height {rest} `kpt_shape` in {config.path}"
        )
    xs, ys = row[1::2], row[2::2]
    left, right, top, bottom = min(xs), max(xs), min(ys), max(ys)
    return row[0], (left + right) / 2, (top + bottom) / 2, right - left, bottom - top


def _parse_joints(
    values: np.ndarray, config: YoloConfig, sizes: np.ndarray, locate: Locator
) -> np.ndarray:
    joints = values.reshape(len(values), config.joint_count, config.joint_width)
    if config.joint_width == 2:  # without v, a missing point is at 0, 0, negative or NaN
        joints = np.dstack([joints, VISIBLE * ((joints >= 0).all(2) & joints.any(2))])
    points = joints[..., :2]
    joints[np.isnan(joints).all(2)] = 0
    points[joints[..., 2] <= 0] = 0
    margins = np.where(joints[..., 2:] == HIDDEN, _HIDDEN_MARGIN, _MARGIN)
    message = f"the keypoint ({{}}) {_PIXELS_ERROR}; if it is far outside the image, set v to 0"
    reject_rows(_is_out_of_range(points, margins), points, locate, message)
    points *= sizes[:, None, ::-1]
    return joints


def _is_out_of_range(fractions: np.ndarray, margin: int | np.ndarray) -> np.ndarray | np.bool_:
    return ~((fractions >= -margin) & (fractions <= 1 + margin)).all(-1)
