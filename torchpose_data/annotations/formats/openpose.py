"""OpenPose's COCO.json and MPI.json, as MATLAB's jsonlab writes them, with their mask files."""

import os
import re
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from ...core.error_collection import report_error
from ...core.errors import DataError
from ...core.packed_strings import PackedStrings
from ...skeleton.presets import COCO, MPII
from ...storage.files import AnyPath, is_directory, is_file
from ...storage.text.json_file import Id, JsonFile, normalize_id
from ..files import list_directory
from ..images import ImageTable, find_images
from ..instances import (
    ABSENT,
    HIDDEN,
    UNLABELLED,
    VISIBLE,
    Locator,
    compute_instance_starts,
    get_image_indices,
    get_labelled_mask,
    reject_rows,
    validate_range,
)
from ..joint_layout import JointLayout
from ..masks import FileMasks
from ..model import Annotations, OpenPoseRecords, build_annotations

_Count = Annotated[float, msgspec.Meta(ge=0, le=2**31)]
_NULL = msgspec.Raw(b"null")
_COCO_2014_PREFIX = re.compile(r".*COCO_[a-z]+2014_(?=\d{12}\.)")


class _Record(msgspec.Struct, gc=False):
    dataset: str
    img_paths: str
    joint_self: msgspec.Raw  # raw until converted to arrays, since lists take far more memory
    objpos: tuple[float, float]
    scale_provided: float
    img_height: float | None = None
    img_width: float | None = None
    image_id: Id | None = None
    isValidation: bool | _Count = False
    people_index: _Count = 1
    annolist_index: _Count = 1
    numOtherPeople: _Count | None = None
    bbox: msgspec.Raw = _NULL
    segment_area: msgspec.Raw = _NULL
    joint_others: msgspec.Raw = _NULL
    objpos_other: msgspec.Raw = _NULL
    scale_provided_other: msgspec.Raw = _NULL
    bbox_other: msgspec.Raw = _NULL
    segment_area_other: msgspec.Raw = _NULL

    @property
    def is_coco(self) -> bool:
        return "COCO" in self.dataset.upper()


class _People(NamedTuple):
    joints: np.ndarray
    centres: np.ndarray
    scales: np.ndarray
    boxes: np.ndarray
    areas: np.ndarray


def load_openpose(
    file: JsonFile, image_directory: AnyPath | None, exif: bool, masks: AnyPath | None = None
) -> Annotations:
    content = file.decode(list[_Record] | _Record, "root" if "root" in (file.keys or ()) else None)
    if not content:
        raise DataError(f"{file.path}: has no records")
    all_records = content if isinstance(content, list) else [content]
    layout = _make_layout(str(file.path), all_records[0])
    records, people, starts = _parse_records(all_records, layout)
    by_image: dict[str, _Record] = {}  # the first record of each image
    for record in records:
        by_image.setdefault(record.img_paths, record)
    indices = {name: index for index, name in enumerate(by_image)}
    record_images = np.array([indices[record.img_paths] for record in records])
    person_images = record_images[get_image_indices(starts)]
    members, rows = _deduplicate_people(people.joints, person_images)
    image_table = _make_image_table(file.path, image_directory, [*by_image.values()], exif)
    points = np.split(people.joints[rows], np.cumsum(np.bincount(person_images[rows]))[:-1])
    annotations = build_annotations(
        layout, image_table, points, boxes=people.boxes[rows], class_name="person"
    )
    chosen = OpenPoseRecords(
        record_images,
        starts,
        members,
        people.centres.astype(np.float32),
        people.scales.astype(np.float32),
        PackedStrings(record.dataset for record in records),
        np.array([record.isValidation for record in records], bool),
        np.array([record.people_index for record in records], np.int64),
        np.array([record.annolist_index for record in records], np.int64),
    )
    return replace(
        annotations,
        areas=np.where(people.areas[rows] > 0, people.areas[rows], annotations.areas),
        masks=_make_masks(file.path, masks, [*by_image.values()], image_table.sizes),
        chosen=chosen,
        protocol="mpii" if layout.implied is MPII else "coco",
    )


def _make_layout(source: str, record: _Record) -> JointLayout:
    try:
        joints = _decode_field(record, "joint_self")
    except DataError as error:
        raise DataError(f"{source}: record 0: {error}") from None
    if not isinstance(joints, list) or not (count := len(joints)):
        raise DataError(f"{source}: record 0: `joint_self` is not a list of joints")
    preset = COCO if record.is_coco else MPII if "MPI" in record.dataset.upper() else None
    implied = preset if preset and len(preset.stored) == count else None
    return JointLayout(source, count, implied=implied)


def _parse_records(
    records: list[_Record], layout: JointLayout
) -> tuple[list[_Record], _People, np.ndarray]:
    """The valid records, all their people, and the offset of each record among those."""

    def locate(index: int) -> str:
        return f"{layout.source}: record {index} ({records[index].img_paths})"

    groups = {}
    for index, record in enumerate(records):
        try:
            groups[index] = _parse_people(record, layout.count)
        except DataError as error:
            report_error(f"{locate(index)}: {error}; regenerate the file")
    if not (indices := list(groups)):
        raise DataError(f"{layout.source}: none of its records can be read")
    counts = np.array([len(group.joints) for group in groups.values()])
    starts = compute_instance_starts(counts, lambda row: locate(indices[row]))
    people = _People(*map(np.concatenate, zip(*groups.values(), strict=True)))
    person_records = np.repeat(indices, counts)
    is_coco = np.array([record.is_coco for record in records])[person_records]
    _normalize_people(people, starts[:-1], is_coco, lambda row: locate(person_records[row]))
    people = people._replace(joints=people.joints.astype(np.float32))
    return [records[index] for index in indices], people, starts


def _normalize_people(
    people: _People, main_rows: np.ndarray, is_coco: np.ndarray, locate: Locator
) -> None:
    """Validate the people and convert their flags to COCO's v, in place."""
    is_invalid = np.isin(np.arange(len(people.scales)), main_rows) & ~(people.scales > 1e-6)
    message = "`scale_provided` is {}; it must be above 0 (the person's height / 368 for COCO)"
    reject_rows(is_invalid, people.scales, locate, message)
    people.scales[is_invalid] = 1
    flags = people.joints[..., 2]
    message = "a joint has the flag {}; expected 0 (hidden), 1 (visible), 2 (not labelled) or 3"
    reject_rows(~np.isin(flags, range(4)), flags, locate, message)
    is_missing = ~people.joints.any(2) & ~is_coco[:, None]  # MPII writes [0, 0, 0]
    flags[:] = np.take([HIDDEN, VISIBLE, UNLABELLED, ABSENT], flags.astype(int))
    flags[is_missing] = UNLABELLED
    people.joints[~get_labelled_mask(people.joints), :2] = 0
    validate_range(people.joints, locate, "a labelled keypoint")
    validate_range(people.centres, locate, "`objpos`")
    validate_range(people.scales, locate, "`scale_provided`")
    validate_range(people.boxes, locate, "`bbox`")


def _parse_people(record: _Record, joint_count: int) -> _People:
    main = _parse_field(record, "joint_self", (joint_count, 3))
    if len(main) != 1:
        raise DataError(f"`joint_self` holds {len(main)} people, not 1")
    others = _parse_field(record, "joint_others", (joint_count, 3))
    if (count := record.numOtherPeople) not in (None, len(others)):
        raise DataError(f"`numOtherPeople` is {count:g}; `joint_others` has {len(others)}")

    def parse_all(main_key: str, shape: tuple[int, ...], optional: bool = False) -> np.ndarray:
        parts = []
        for key, expected in ((main_key, 1), (f"{main_key}_other", len(others))):
            rows = _parse_field(record, key, shape)
            if len(rows) != expected and (len(rows) or not optional):
                raise DataError(f"`{key}` is given for {len(rows)} people, not {expected}")
            parts.append(rows if len(rows) else np.zeros((expected, *shape)))
        return np.concatenate(parts)

    return _People(
        np.concatenate([main, others]),
        parse_all("objpos", (2,)),
        parse_all("scale_provided", ()),
        parse_all("bbox", (4,), optional=True),
        parse_all("segment_area", (), optional=True),
    )


def _decode_field(record: _Record, key: str) -> Any:
    value = getattr(record, key)
    try:
        return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise DataError(f"`{key}` cannot be read ({error})") from None


def _parse_field(record: _Record, key: str, shape: tuple[int, ...]) -> np.ndarray:
    """A field as (people, *shape). jsonlab writes no outer list for one, a dict for none."""
    value = _decode_field(record, key)
    if value is None or value == [] or (isinstance(value, dict) and not value.get("_ArrayData_")):
        return np.empty((0, *shape))
    try:
        array = np.array(value, np.float64)
    except (ValueError, TypeError, OverflowError):
        raise DataError(f"`{key}` is not a regular array of numbers: {value!r:.80}") from None
    if array.shape[array.ndim - len(shape) :] != shape:
        raise DataError(f"`{key}` has the shape {array.shape}, not {shape} for each person")
    return array.reshape(-1, *shape)


def _deduplicate_people(joints: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Records repeat their image's people. Returns each row's instance, and each instance's row."""
    instances: dict[tuple[int, bytes], int] = {}
    members = np.empty(len(joints), np.int64)
    for row in np.argsort(images, kind="stable").tolist():
        key = images.item(row), joints[row].tobytes()
        members[row] = instances.setdefault(key, len(instances))
    return members, np.unique(members, return_index=True)[1]


def _make_image_table(
    path: AnyPath, directory: AnyPath | None, records: list[_Record], exif: bool
) -> ImageTable:
    parent = path.absolute().parent
    defaults = [parent, parent / "images", parent.parent, parent.parent / "images"]
    roots = [directory] if directory else defaults
    # COCO 2017 has the images of 2014 under shorter names, and in different splits.
    val_names = {image.name for root in roots for image in list_directory(root / "val2017", "*")}

    def remove_prefix(name: str) -> str:
        return _COCO_2014_PREFIX.sub("", name, count=1)

    def to_2017_name(name: str) -> str:
        split = "val2017" if remove_prefix(name) in val_names else "train2017"
        return _COCO_2014_PREFIX.sub(f"{split}/", name, count=1)

    def remove_directory(name: str) -> str:  # unambiguous, since COCO's names include the split
        return os.path.basename(name) if _COCO_2014_PREFIX.match(name) else name

    names = [record.img_paths for record in records]
    renames = [to_2017_name, remove_prefix, remove_directory]
    ids = [
        index if record.image_id is None else normalize_id(record.image_id)
        for index, record in enumerate(records)
    ]
    sizes: Any = [(record.img_height, record.img_width) for record in records]
    return ImageTable(*find_images(roots, names, renames, bool(directory)), ids, sizes, exif)


def _make_masks(
    path: AnyPath, masks: AnyPath | None, records: list[_Record], sizes: np.ndarray
) -> FileMasks:
    directory = masks or path.parent / "mask2014"
    if not is_directory(directory) and any(record.is_coco for record in records):
        raise DataError(
            f"{path}: its COCO records need their masks, and {directory} does not exist. Pass "
            "masks= (--masks) with the directory of train2014_mask_miss_<id>.png, or use COCO's "
            "person_keypoints file, which needs none"
        )
    optional_names = (_get_mask_name(record, "miss") for record in records if not record.is_coco)
    has_optional = masks or any(is_file(directory / name) for name in optional_names)
    miss_names = [_get_mask_name(x, "miss") if x.is_coco or has_optional else "" for x in records]
    all_names = [_get_mask_name(record, "all") if record.is_coco else "" for record in records]
    return FileMasks(directory, miss_names, all_names, sizes)


def _get_mask_name(record: _Record, kind: str) -> str:
    stem = PurePosixPath(record.img_paths.replace("\\", "/")).stem
    split = "val2014" if "COCO_VAL" in record.dataset.upper() else "train2014"
    return f"{split}_mask_{kind}_{stem[-12:]}.png" if record.is_coco else f"mask_{stem}.jpg"
