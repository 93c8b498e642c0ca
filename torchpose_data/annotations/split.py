"""The training and validation split: by OpenPose's `isValidation`, a fraction or a list."""

import os
import posixpath
import re
import struct
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from hashlib import blake2b
from pathlib import PureWindowsPath

import numpy as np

from ..core.errors import ConfigError, DataError
from ..core.settings.warning import warn
from ..images.reader import ImageRef
from ..storage.location import Location
from .files import compute_content_keys
from .image_list import find_listed_images
from .merge import select_subset
from .model import Annotations
from .settings import AnnotationSettings, Validation, has_holdout

_LAST_NUMBER = re.compile(r"(.*?)(\d{1,18})(\D*)", re.DOTALL)
_ROBOFLOW_COPY = re.compile(r"(?:.*/)?(.+)\.rf\.[0-9A-Za-z]+")
_STRATUM_COUNT = 23  # a prime, so that every stride visits each stratum
_FRAMES_PER_BLOCK = 10

# A source index (-1 if the group may span sources), the name to hash, and the image's path.
_Group = tuple[int, str, str]


class SharedImagesError(ConfigError):
    """The validation images are training images too. `val_fraction=0` allows that."""


def select_phase(
    parts: list[Annotations], is_presplit: Sequence[bool], settings: AnnotationSettings, phase: str
) -> list[Annotations]:
    """The subset of each source that `phase` uses. `is_presplit` marks a data.yaml's splits."""
    if settings.validation is not None:
        parts = _filter_by_validation(parts, settings.validation)
    flags = [_get_validation_flags(part) & (settings.validation is None) for part in parts]
    if settings.val_fraction:
        holdout = _compute_holdout_mask(parts, settings.val_fraction, settings.val_group)
    elif settings.val_images:
        holdout = find_listed_images(parts, settings.val_images)
    elif any(map(np.any, flags)):
        holdout = np.zeros(sum(map(len, parts)), bool)
    else:
        return parts
    masks = np.split(holdout, np.cumsum(list(map(len, parts)))[:-1])
    key = "val_images" if settings.val_images else "val_fraction"
    subsets = [
        part
        if presplit and not has_holdout(settings)
        else _select_split(part, flag, mask, phase, key)
        for part, flag, mask, presplit in zip(parts, flags, masks, is_presplit, strict=True)
    ]
    if not any(map(len, subsets)):
        raise DataError(
            f"{parts[0].source}: every image has a record that is marked `isValidation`, so "
            "none is left for training; set validation='include' to train on them"
        )
    for subset in subsets:
        if not len(subset):
            warn(f"{subset.source}: {phase} {subset.notes[-1]}")
    return subsets


def find_shared_images(training: Iterable[ImageRef], validation: Iterable[ImageRef]) -> list[str]:
    """The `validation` images that are the same file, frame or array as a `training` image."""
    resolve_directory = cache(os.path.realpath)

    def get_key(image: ImageRef) -> Hashable:
        if not isinstance(image, str):
            return image.identity() or id(image)
        if isinstance(image, Location):
            return image
        directory, name = os.path.split(os.path.realpath(image) if os.path.islink(image) else image)
        return resolve_directory(directory), name

    keys = set(map(get_key, training))
    return [str(image) for image in validation if get_key(image) in keys]


def compute_split_position(name: str) -> float:
    """A hash of `name` in [0, 1). The image is held out if this is below `val_fraction`.

    A plain hash would hold out 14 to 32 of 116 images for 0.2. So each run of 23 consecutively
    numbered names is stratified: one name for each 23rd of the range, permuted by the run's hash.
    """
    match = _LAST_NUMBER.fullmatch(name)
    prefix, number, suffix = match.groups() if match else (name, "0", "")
    run, offset = divmod(int(number), _STRATUM_COUNT)
    stride, start = _hash_text(f"{prefix}\0{run}\0{suffix}")
    stratum = (start + (1 + stride % (_STRATUM_COUNT - 1)) * offset) % _STRATUM_COUNT
    return (stratum + _hash_text(name)[0] / 2**32) / _STRATUM_COUNT


def _hash_text(text: str) -> tuple[int, ...]:
    digest = blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return struct.unpack("<II", digest)


def _get_group(part: Annotations, part_index: int, index: int, val_group: str) -> _Group:
    # The part of the name that survives a move of the directory or a change of image format.
    name = part.image_table.names[index]
    if PureWindowsPath(name[:3]).anchor:
        name = name.replace("\\", "/")
        name = name.rpartition("/images/")[2] if "/images/" in name else posixpath.basename(name)
    stem, suffix = posixpath.splitext(name)
    name = stem if suffix[1:].isalpha() else name
    if val_group != "image":
        frame = "" if part.video_frames is None else part.video_frames.item(index)
        video, _, number = frame.rpartition("/")
        if frame and val_group == "video":
            return -1, video, ""
        if number:
            return -1, f"{video}/{int(number) // _FRAMES_PER_BLOCK}", ""
        if match := _ROBOFLOW_COPY.fullmatch(name):
            return -1, match[1], ""
    return part_index, name, part.image_path(index)


def _compute_positions(parts: list[Annotations], val_group: str) -> np.ndarray:
    """The split position of every image. Groups that contain the same file are merged."""
    groups = [
        _get_group(part, part_index, index, val_group)
        for part_index, part in enumerate(parts)
        for index in range(len(part))
    ]
    images = [image for part in parts for image in part.images]
    paths = (image for image in images if isinstance(image, str))
    content_keys = {} if val_group == "image" else compute_content_keys(paths)
    parents: dict[_Group, _Group] = {}  # a union-find forest, whose roots are the minimal groups

    def find_root(group: _Group) -> _Group:
        while (parent := parents.get(group, group)) != group:
            parents[group] = parents.get(parent, parent)
            group = parent
        return group

    first_groups: dict[Hashable, _Group] = {}
    for group, image in zip(groups, images, strict=True):
        if isinstance(image, str):
            first = first_groups.setdefault(content_keys.get(image, image), group)
            root, other = sorted([find_root(first), find_root(group)])
            parents[other] = root
    return np.array([compute_split_position(find_root(group)[1]) for group in groups])


def _compute_holdout_mask(parts: list[Annotations], fraction: float, val_group: str) -> np.ndarray:
    has_videos = any(part.video_frames is not None and any(part.video_frames) for part in parts)
    if val_group == "video" and not has_videos:
        raise ConfigError(
            f"val_group: 'video' requires frames of videos, as in DeepLabCut, SLEAP or PoseTrack, "
            f"and {parts[0].source} has none; remove val_group"
        )
    positions = _compute_positions(parts, val_group)
    mask = positions < fraction
    if has_videos and val_group != "image":
        # Videos and blocks can be few, so each split gets at least one.
        mask = (mask | (positions == positions.min())) & (positions < positions.max())
    if mask.all() or not mask.any():
        hint = f"{'lower' if mask.any() else 'raise'} it, or add images"
        if len(mask) > 1 == len(set(positions)):
            hint = "they are copies or frames of one group; val_group='image' splits them"
        raise DataError(
            f"val_fraction: {fraction:g} holds out {'all' if mask.any() else 'none'} of the "
            f"{len(mask):,} images of {parts[0].source}; {hint}"
        )
    return mask


def _get_validation_flags(part: Annotations) -> np.ndarray:
    return part.chosen.is_validation if part.chosen else np.zeros(0, bool)


def _filter_by_validation(parts: list[Annotations], validation: Validation) -> list[Annotations]:
    if validation == "include":
        return parts
    is_only = validation == "only"
    subsets = []
    for part in parts:
        record_mask = _get_validation_flags(part) == is_only
        image_mask = np.full(len(part), not is_only)
        if part.chosen:
            image_mask = np.isin(np.arange(len(part)), part.chosen.images[record_mask])
        subsets.append(_select_with_note(part, image_mask, record_mask, f"validation={validation}"))
    if not any(map(len, subsets)):
        raise DataError(
            f"validation: {validation!r} selects nothing, since {'no' if is_only else 'every'} "
            "record is marked `isValidation`; remove the setting"
        )
    return subsets


def _select_split(
    part: Annotations, flags: np.ndarray, mask: np.ndarray, phase: str, mask_key: str
) -> Annotations:
    """Training excludes every image that has a flagged record, even for its other people."""
    record_images = part.chosen.images if part.chosen else np.zeros(0, np.int64)
    is_held_out = mask.copy()
    is_held_out[record_images[flags]] = True
    reasons = {"isValidation": flags.any() or not mask.any(), mask_key: mask.any()}
    reason = ", ".join(filter(reasons.get, reasons))
    if phase == "train":
        return _select_with_note(part, ~is_held_out, ~is_held_out[record_images], reason)
    return _select_with_note(part, is_held_out, flags | mask[record_images], reason)


def _select_with_note(
    part: Annotations, image_mask: np.ndarray, record_mask: np.ndarray, reason: str
) -> Annotations:
    if (subset := select_subset(part, image_mask, record_mask)) is part:
        return part
    note = f"uses {len(subset):,} of the {len(part):,} images"
    note += f" and {record_mask.sum():,} of the {len(record_mask):,} records" if part.chosen else ""
    return replace(subset, notes=(*subset.notes, f"{note} ({reason})"))
