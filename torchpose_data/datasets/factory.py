"""From a dataset's `source` setting to a `Source`."""

import copy
import dataclasses
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..annotations.detection import defines_splits, is_database
from ..annotations.load import open_annotations, open_directory
from ..annotations.model import Annotations
from ..annotations.settings import AnnotationSettings, has_holdout, to_list
from ..caffe.sources.lmdb import PersonDatabase
from ..core.errors import ConfigError
from ..core.settings.model import get_changed_keys, get_keys
from ..images.survey import estimate_white_level
from ..skeleton.presets import COCO, MPII, get_stored_skeleton
from ..sources.annotated import AnnotatedImages
from ..sources.base import Source
from ..sources.custom import SourceSubset, read_source
from ..sources.unlabelled import BoxesInImages, UnlabelledImages
from ..storage.files import to_location
from .settings import SourceSettings

_SPLIT_KEYS = ("val_fraction", "val_group", "val_images")
_is_white_level_deferred = ContextVar("is_white_level_deferred", default=False)


def open_source(settings: SourceSettings, *, keypoints: bool = True, neck: bool = False) -> Source:
    """Annotations, OpenPose's LMDB or a custom source, with the skeleton to learn.

    Args:
        keypoints: whether annotations without keypoints are an error.
        neck: whether COCO's and MPII's joints become OpenPose's bodies, with their midpoints.
    """
    source: Any = settings.source
    skeleton: Any = settings.skeleton
    if isinstance(source, Source):
        reject_annotation_settings(settings, f"the source {source!r}", _SPLIT_KEYS)
        if has_holdout(settings) or settings.val_group != "auto":
            labels = read_source(source, settings.exif, for_split=True)
            subset = open_annotations(labels, settings, settings.phase, keypoints=False)
            source = SourceSubset(source, np.array(list(map(subset.image_id, range(len(subset))))))
        return source if skeleton is None else _replace_skeleton(source, skeleton)
    if is_database(source):
        reject_annotation_settings(settings, f"the LMDB {source}")
        database = PersonDatabase(source)
        database.use_skeleton(skeleton, COCO if database.dataset_name.startswith("COCO") else MPII)
        database.skeleton = database.skeleton if neck else get_stored_skeleton(database.skeleton)
        return database
    annotations = open_phase_annotations(settings, keypoints)
    if skeleton is None and not annotations.layout.count:
        return AnnotatedImages(annotations, None)
    get_skeleton = annotations.skeleton if neck else annotations.plain_skeleton
    return AnnotatedImages(annotations, get_skeleton(skeleton))


def open_phase_annotations(settings: Any, keypoints: bool = True) -> Annotations:
    sources = [
        read_source(source, settings.exif) if isinstance(source, Source) else source
        for source in to_list(settings.source)
    ]
    return open_annotations(
        sources, settings, settings.phase, keypoints=keypoints, skeleton=settings.skeleton
    )


def open_list_images(settings: Any) -> str:
    """The directory, archive or URL that the image names of a list file start from."""
    [(_, images, *_)] = settings.broadcast_to_sources(settings.source)
    directory = open_directory("images", images, settings.storage_options)
    return to_location(directory or settings.source.parent)


@contextmanager
def defer_white_level() -> Iterator[None]:
    """Let a held-out dataset open without training's white level, which the caller then sets."""
    token = _is_white_level_deferred.set(True)
    try:
        yield
    finally:
        _is_white_level_deferred.reset(token)


def get_training_white_level(settings: Any) -> float | None:
    """Return the white level of the training images that a held-out dataset's `settings` imply."""
    # ImageDataset has training's level from `like`, or training had only 8-bit images.
    is_inference = isinstance(settings.source, UnlabelledImages | BoxesInImages)
    if _is_white_level_deferred.get() or is_inference:
        return None
    is_split = has_holdout(settings)
    options = getattr(settings, "storage_options", None)
    if not (is_split or all(defines_splits(item, options) for item in to_list(settings.source))):
        raise ConfigError(
            f"white_level: required for 16-bit or float images with phase={settings.phase!r}, "
            "because an estimate could differ from training's; pass "
            "white_level=train.pictures.white_level, or the camera's maximum, such as 4095"
        )
    training = dataclasses.replace(settings, phase="train", split=None)
    return estimate_white_level(open_phase_annotations(training, keypoints=False).images)


def reject_annotation_settings(settings: Any, source: str, used: Iterable[str] = ()) -> None:
    keys = set(get_keys(AnnotationSettings)) - {"exif", *used}
    if settings.val_fraction == 0:  # all images, which is what any source gives
        keys.remove("val_fraction")
    reject_settings(settings, keys, source)


def reject_settings(settings: Any, keys: Container[str], source: str) -> None:
    """Reject the first of `keys` that is set, since `source` would ignore it."""
    if changed := get_changed_keys(settings, keys):
        raise ConfigError(f"{changed[0]}: does not apply to {source}; remove it")


def _replace_skeleton(source: Source, skeleton: Any) -> Source:
    source = copy.copy(source)
    source.skeleton = skeleton.stored_as(source.skeleton.stored) if source.skeleton else skeleton
    return source
