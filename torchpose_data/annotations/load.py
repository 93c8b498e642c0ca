"""From a source and its settings to the annotations that a phase uses."""

import gc
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.errors import ConfigError, DataError
from ..skeleton.model import Skeleton
from ..skeleton.presets import COCO
from ..storage.archives import enter_top_directory
from ..storage.factory import Specifier, StorageOptions, open_location
from ..storage.files import AnyPath, is_directory
from ..storage.location import Location
from .detection import OPENPOSE, YOLO, SourceFile
from .identities import classify_by_identity
from .joint_layout import JointLayout
from .merge import add_absent_joints, merge_annotations, rename_joints
from .model import Annotations
from .settings import AnnotationSettings, AnnotationsLike, has_holdout
from .split import SharedImagesError, select_phase


def open_annotations(
    source: AnnotationsLike,
    settings: AnnotationSettings,
    phase: str,
    *,
    keypoints: bool = True,
    skeleton: Skeleton | None = None,
) -> Annotations:
    """The images and instances that `phase` uses, from one source or several merged.

    Args:
        keypoints: whether a source without keypoints is an error.
        skeleton: the user's skeleton, if any. It matches the joints of several sources.
    """
    return merge_annotations(open_sources(source, settings, phase, keypoints, skeleton), skeleton)


def open_sources(
    source: AnnotationsLike,
    settings: AnnotationSettings,
    phase: str,
    keypoints: bool,
    skeleton: Skeleton | None,
) -> list[Annotations]:
    """As `open_annotations`, without merging the sources."""
    parts, is_presplit, mappings = [], [], []
    for part, images, masks, split, mapping in settings.broadcast_to_sources(source):
        if isinstance(part, Annotations):
            for key, value in {"images": images, "masks": masks, "split": split}.items():
                if value is not None:
                    raise ConfigError(f"{key}: does not apply to {part!r}, which is read already")
        else:
            options = settings.storage_options
            if split is None and phase != "train" and not has_holdout(settings):
                split = _select_split(SourceFile(part, options), phase, settings.val_fraction == 0)
            locations = {"images": images, "masks": masks, "storage_options": options}
            part = load_annotations(part, split=split, exif=settings.exif, **locations)
            defines_split = settings.val_fraction is not None or settings.val_images
            if part.is_project and phase == "val" and not defines_split:
                raise SharedImagesError(
                    f"val_fraction: is required for phase='val', because {part.source} defines no "
                    "validation split; set it in every phase (such as 0.2), or set "
                    "val_images, or set val_fraction=0 to use all images"
                )
        parts.append(_ensure_keypoints(part, skeleton) if keypoints else part)
        mappings.append(mapping or {})
        is_presplit.append(split is not None)
    if settings.class_by == "identity":
        parts = classify_by_identity(parts)
    parts = add_absent_joints(rename_joints(parts, mappings), skeleton)
    return select_phase(parts, is_presplit, settings, phase)


def load_annotations(
    source: Specifier,
    *,
    images: Specifier | Sequence[Specifier] | None = None,
    masks: Specifier | Sequence[Specifier] | None = None,
    split: str | None = None,
    exif: bool = True,
    storage_options: StorageOptions | None = None,
) -> Annotations:
    """All of one file or project, in any format. The keywords are those of `AnnotationSettings`."""
    image_directory = open_directory("images", images, storage_options)
    mask_directory = open_directory("masks", masks, storage_options)
    file = SourceFile(source, storage_options)
    if file.is_export and split:
        if (path := file.find_split_file(split)) is None:
            raise ConfigError(
                f"{file.path.parent.parent}: has no split {split!r}; export it with one, or set "
                "val_fraction (such as 0.1) in every phase to hold out part of `train`"
            )
        file = SourceFile(path)
        split = None
    was_gc_enabled = gc.isenabled()
    gc.disable()  # parsing allocates millions of objects, and no cycles
    try:
        entry = file.detect_format()
        if entry.load is None:
            raise DataError(f"{file}: is {entry.name}, which is not read; {entry.hint}")
        options = {"masks": mask_directory and enter_top_directory(mask_directory), "split": split}
        options = {key: value for key, value in options.items() if value}
        for other in (OPENPOSE, YOLO):
            if other.option in options and other is not entry:
                raise ConfigError(
                    f"{other.option}: applies only to {other.name}, and {file} is {entry.name}; "
                    "remove the setting"
                )
        content = file.path if file.header_format else file.json
        if file.header_format and image_directory:  # the JSON formats search both directories
            image_directory = enter_top_directory(image_directory)
        if file.suffix == ".slp" and isinstance(image_directory, Location):
            raise ConfigError("images: must be a local directory for SLEAP's videos and images")
        return entry.load(content, image_directory, exif, **options)
    finally:
        if was_gc_enabled:
            gc.enable()


def open_directory(
    key: str, specifier: Specifier | Sequence[Specifier] | None, options: StorageOptions | None
) -> AnyPath | None:
    """The directory, archive or shards of the setting `key`."""
    if specifier is None:
        return None
    if not is_directory(directory := open_location(specifier, options, is_root=True)):
        raise DataError(f"{key}: {directory} is not a directory or an archive; check the path")
    return directory


def _ensure_keypoints(annotations: Annotations, skeleton: Skeleton | None) -> Annotations:
    if annotations.layout.count:
        return annotations
    if len(annotations.boxes):
        raise DataError(
            f"{annotations.source}: has no keypoints, only boxes. For COCO, pass "
            "person_keypoints_*.json instead of instances_*.json; a YOLO-pose data.yaml needs "
            "`kpt_shape`"
        )
    # COCO's test-dev lists only images, and does not name the joints.
    skeleton = skeleton or (COCO if "person" in annotations.class_names else None)
    if skeleton is None:
        raise DataError(
            f"{annotations.source}: has no annotations, and names no keypoints; export it with "
            "them, or pass skeleton= to test on its images"
        )
    layout = JointLayout(annotations.source, len(skeleton.stored), tuple(skeleton.stored))
    return replace(annotations, layout=layout, joints=np.zeros((0, layout.count, 3), np.float32))


def _select_split(file: SourceFile, phase: str, allow_train: bool) -> str | None:
    """The splits `val` and `test` substitute for each other. None if `file` defines no splits."""
    if not file.defines_splits:
        return None
    default = "train" if allow_train else phase
    return next(filter(file.has_split, (phase, "val", "test")), default)
