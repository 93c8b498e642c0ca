"""MPII as the JSON list that HRNet and mmpose use: one record for each person."""

from collections import defaultdict
from dataclasses import replace
from pathlib import PurePosixPath

import msgspec
import numpy as np

from ...core.error_collection import report_error
from ...images.listing import parse_image_ids
from ...skeleton.presets import MPII
from ...storage.files import AnyPath
from ...storage.text.json_file import JsonFile
from ..images import ImageTable, find_images
from ..joint_layout import JointLayout
from ..model import Annotations, build_annotations

# In pixels, for a person of scale 1.
_BOX_SIDE = 200
_BOX_OFFSET_Y = 15  # mmpose lowers the box, to include the feet
_HEAD_SIZE = 25  # PCKh's unit, 0.6 of the head box's diagonal, from which MPII derives the scale


class _Record(msgspec.Struct, gc=False):
    image: str
    center: tuple[float, float]
    scale: float
    joints: list[tuple[float | None, float | None]] | None = None  # the test set has none
    joints_vis: list[bool | float] | None = None


def load_mpii(file: JsonFile, image_directory: AnyPath | None, exif: bool) -> Annotations:
    records: list[_Record] = file.decode(list[_Record])
    count = next((len(record.joints) for record in records if record.joints), len(MPII.stored))
    implied = MPII if count == len(MPII.stored) else None
    layout = JointLayout(str(file.path), count, implied=implied, sides_unknown=not implied)
    points = np.empty((len(records), count, 2))
    rows_by_image = defaultdict(list)
    for row, record in enumerate(records):
        rows_by_image[record.image].append(row)
        points[row] = _parse_points(record, count, f"{file.path}: record {row}")
    order = np.concatenate(list(rows_by_image.values()))
    scales = np.array([record.scale for record in records])[order].clip(0)
    centres = np.array([record.center for record in records])[order]
    sides = np.where(centres[:, 0] == -1, 0, _BOX_SIDE * scales)[:, None]  # -1: unknown centre
    corners = centres - 1 + np.outer(scales, (0, _BOX_OFFSET_Y)) - sides / 2
    parent = file.path.absolute().parent
    defaults = [parent, parent / "images", parent.parent / "images"]
    paths, names = find_images([image_directory] if image_directory else defaults, [*rows_by_image])
    ids = parse_image_ids([PurePosixPath(name).stem for name in rows_by_image], len(names))
    annotations = build_annotations(
        layout,
        ImageTable(paths, names, ids, exif=exif),
        [points[rows] for rows in rows_by_image.values()],
        boxes=np.hstack([corners, sides, sides]),
        class_name="person",
    )
    head_sizes = np.where(scales > 0, _HEAD_SIZE * scales, np.nan)
    return replace(annotations, instance_ids=order, head_sizes=head_sizes, protocol="mpii")


def _parse_points(record: _Record, count: int, location: str) -> np.ndarray | float:
    """(count, 2), counted from 0, and NaN where a joint is not labelled."""
    flags = [1] * count if record.joints_vis is None else record.joints_vis
    if not record.joints:
        return np.nan
    if not len(record.joints) == len(flags) == count:
        report_error(
            f"{location} ({record.image}): has {len(record.joints)} `joints` and {len(flags)} "
            f"`joints_vis`; expected {count} of each, as in the first record"
        )
        return np.nan
    points = np.array(record.joints, np.float64)
    is_missing = (np.array(flags) <= 0) | (points == -1).all(1) | (points == 0).all(1)
    return np.where(is_missing[:, None], np.nan, points - 1)
