"""Unlabelled images as a source: directories, files, arrays and videos."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import ConfigError, DataError
from ..core.offsets import compute_offsets
from ..images.arrays import ArrayFrame
from ..images.listing import IMAGE_SUFFIXES, parse_image_ids
from ..images.reader import ImageRef
from ..images.video import UNSUPPORTED_VIDEO_SUFFIXES, VIDEO_SUFFIXES, Video
from ..skeleton.model import Skeleton
from ..storage.factory import (
    StorageOptions,
    is_archive,
    is_url,
    open_location,
    validate_options_apply,
)
from ..storage.files import is_directory, list_files, to_location
from ..storage.remote import redact_url
from ..storage.text.json_file import to_id_key
from .base import Category, Instances, Record, Source, Statistics
from .detections import DetectedBoxes


class ImageSequence(Sequence[ImageRef]):
    """Concatenated sequences, so that a long video needs no object for each frame."""

    def __init__(self, parts: list[Sequence[ImageRef]]) -> None:
        self.parts = parts
        self._starts = compute_offsets([len(part) for part in parts])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        part = int(np.searchsorted(self._starts, index, "right")) - 1
        return self.parts[part][index - self._starts.item(part)]


class UnlabelledImages(Source):
    """A record for each image, with one instance that has no labelled joint and an empty box.

    An image's id is its index. If all files are named by numbers, it is that number.
    """

    images: ImageSequence
    is_centred = is_validated = True

    def __init__(
        self,
        source: Any,
        skeleton: Skeleton | None,
        categories: list[Category],
        options: StorageOptions | None = None,
    ) -> None:
        self.skeleton = skeleton
        self.categories = categories
        self.class_names, self.category_ids, *_ = zip(*categories, strict=True)
        self._name = redact_url(os.fspath(source)) if _is_path(source) else "the input images"
        if not isinstance(source, ImageSequence):
            items = list(_list_items(source))
            validate_options_apply(options, items)
            groups = (_open_item(item, index, options) for index, item in enumerate(items))
            source = ImageSequence([part for group in groups for part in group])
        self.images = source
        if not self.images:
            raise DataError("source: is empty; expected a directory, files, arrays or a video")
        self.has_video = any(isinstance(part, Video) for part in self.images.parts)
        first_images = (part[0] for part in self.images.parts)
        stems = [Path(image).stem if isinstance(image, str) else "" for image in first_images]
        self.ids = np.array(parse_image_ids(stems, len(self.images)))

    def __repr__(self) -> str:
        return self._name

    def __len__(self) -> int:
        return len(self.images)

    def record(self, i: int) -> Record:
        joints = np.zeros((1, len(self.skeleton.stored) if self.skeleton else 0, 3))
        return Record(self.images[i], Instances(joints, np.zeros((1, 4))), self.ids.item(i))

    def where(self, i: int) -> str:
        return str(self.images[i])

    def identity(self, i: int) -> bytes:
        return os.fsencode(os.path.basename(self.where(i)))


class BoxesInImages(DetectedBoxes):
    """Boxes in unlabelled images. An `image_id` may also be a file's name or its stem."""

    source: UnlabelledImages
    may_be_empty = True  # a detector may return no boxes

    def __init__(self, source: UnlabelledImages, boxes: Any, min_score: float | None) -> None:
        self.categories = source.categories
        results = Path(boxes) if _is_path(boxes) else _to_results(source, boxes)
        super().__init__(source, results, min_score)

    @cached_property
    def _ids_by_name(self) -> dict[str, int | str]:
        ids: dict[str, int | str] = {}
        for image, image_id in zip(self.source.images, self.source.ids.tolist(), strict=True):
            path = Path(str(image))
            for name in {str(path), path.name, path.stem}:  # an ambiguous name matches no image
                ids[name] = name if name in ids else image_id
        return ids

    def _select_boxes(
        self, results: list[Any], min_score: float | None
    ) -> tuple[np.ndarray, np.ndarray, Statistics]:
        if not results:
            return np.zeros(0, np.int64), np.zeros(0, np.int64), Statistics()
        for result in results:
            if isinstance(result.image_id, str):
                result.image_id = self._ids_by_name.get(result.image_id, result.image_id)
        indices, classes, dropped = super()._select_boxes(results, min_score)
        if self.source.has_video:  # sequential access avoids seeks
            frames = [to_id_key(results[i].image_id).zfill(20) for i in indices.tolist()]
            order = np.argsort(frames, kind="stable")
            indices, classes = indices[order], classes[order]
        return indices, classes, dropped


def _to_results(source: UnlabelledImages, boxes: Any) -> list[Any]:
    """Return COCO result records, from such records or from one array for each image."""
    if isinstance(boxes, Mapping) or not isinstance(boxes, Iterable):
        raise ConfigError(f"boxes: expected COCO results or arrays; got {boxes!r:.80}")
    boxes = list(boxes)
    if boxes and all(isinstance(box, Mapping) for box in boxes):
        return boxes
    if len(boxes) != len(source):
        raise DataError(
            f"boxes: has {len(boxes)} entries, but there are {len(source)} images in {source!r}; "
            "give one (N, 4) array for each image, empty where there is no box"
        )
    return [
        {"image_id": source.ids.item(i), "bbox": row[:4], "score": [*row, 1.0][4]}
        for i, image_boxes in enumerate(boxes)
        for row in _parse_boxes(image_boxes, f"boxes[{i}], for {source.where(i)}")
    ]


def _parse_boxes(boxes: Any, location: str) -> list[list[float]]:
    try:
        rows = np.atleast_2d(np.array(boxes.tolist() if hasattr(boxes, "tolist") else boxes, float))
    except (TypeError, ValueError):
        rows = np.zeros((1, 1))
    if rows.size and rows.shape[1:] not in ((4,), (5,)):
        raise DataError(
            f"{location}: expected (N, 4) x, y, width and height, or (N, 5) with scores; got "
            f"{boxes!r:.80}"
        )
    return rows.tolist() if rows.size else []


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _list_items(source: Any) -> Iterable[Any]:
    """Return the images, files, directories and videos of `source`, which may be a single one."""
    shape: Any = getattr(source, "shape", ())
    # (3, H, W) is treated as one channels-first image, which is rejected later.
    is_image = len(shape) == 2 or (len(shape) == 3 and (shape[2] <= 4 or shape[0] == 3))
    return [source] if _is_path(source) or is_image or not isinstance(source, Iterable) else source


def _open_item(item: Any, index: int, options: StorageOptions | None) -> list[Sequence[ImageRef]]:
    if not _is_path(item):
        return [[ArrayFrame(item, f"source[{index}]")]]
    if is_archive(item) or is_url(item):
        name = redact_url(os.fspath(item))
        if name.lower().endswith(VIDEO_SUFFIXES):
            raise DataError(f"{name}: a video must be a local file; download it")
        root = open_location(item, options, is_root=not name.lower().endswith(IMAGE_SUFFIXES))
        images = list_files(root, IMAGE_SUFFIXES) if is_directory(root) else [to_location(root)]
        return [[image] for image in sorted(images, key=_get_natural_key)]
    paths = [path := os.path.abspath(os.path.expanduser(item))]
    if not os.path.exists(path):
        raise DataError(f"{path}: does not exist; expected a directory, an image file or a video")
    if path.lower().endswith(UNSUPPORTED_VIDEO_SUFFIXES):
        raise DataError(
            f"{path}: this video format is not read; convert it with `ffmpeg -i VIDEO video.mp4`"
        )
    if os.path.isdir(path):
        paths = list_files(Path(path), IMAGE_SUFFIXES + VIDEO_SUFFIXES)
        paths.sort(key=_get_natural_key)
        if not paths:
            raise DataError(f"{path}: has no images or videos; check the path")
    return [Video(path) if path.lower().endswith(VIDEO_SUFFIXES) else [path] for path in paths]


def _get_natural_key(path: str) -> list[str | int]:
    """Return a sort key that puts frame2 before frame10."""
    parts = re.split(r"(\d{1,100})", path.casefold())
    return [int(part) if n % 2 else part for n, part in enumerate(parts)]
