"""Validation and normalisation of joints and boxes, shared by the loaders."""

from collections.abc import Callable

import numpy as np

from ..core.error_collection import report_error
from ..core.limits import MAX_COORDINATE, MAX_OBJECTS_PER_IMAGE
from ..core.offsets import compute_offsets

Locator = Callable[[int], str]  # maps a row of the arrays to its location in the user's files

# COCO's v. ABSENT is our addition: the source has no such joint, so its loss weight is 0.
ABSENT, UNLABELLED, HIDDEN, VISIBLE = -1, 0, 1, 2

_CHUNK_SIZE = 4096
_MIN_ASPECT_RATIO = 0.25  # of a derived box, since collinear joints span no area


def reject_rows(
    is_invalid: np.ndarray | np.bool_, values: np.ndarray, locate: Locator, message: str
) -> None:
    """Report each invalid row and zero its invalid values. `{}` in `message` is the first one."""
    if not is_invalid.any():
        return
    for row in np.flatnonzero(np.reshape(is_invalid, (len(values), -1)).any(1)).tolist():
        actual = np.ravel(values[row][np.asarray(is_invalid)[row]][0])
        listed = ", ".join(f"{value:g}" for value in actual)
        report_error(f"{locate(row)}: {message.format(listed)}")
    values[is_invalid] = 0


def get_labelled_mask(joints: np.ndarray) -> np.ndarray:
    """Which of the (..., 3) joints have a position."""
    return joints[..., 2] > UNLABELLED


def normalize_joints(joints: np.ndarray, locate: Locator) -> tuple[str, ...]:
    """Map v to 0, 1 or 2 and validate the joints, in place. Returns a note if v is a confidence."""
    flags = joints[..., 2]
    flags[np.isnan(flags) & np.isnan(joints[..., 0])] = UNLABELLED
    message = (
        "a keypoint has v = {}, which tools interpret differently; v must be 0 or -1 "
        "(not labelled), 1 (hidden), 2 (visible) or a confidence"
    )
    reject_rows(~(flags <= VISIBLE), flags, locate, message)
    is_confidence = (flags > UNLABELLED) & (flags != HIDDEN) & (flags != VISIBLE)
    flags[is_confidence] = VISIBLE
    np.copyto(joints, 0, where=~get_labelled_mask(joints)[..., None])
    validate_range(joints, locate, "a labelled keypoint")
    count = np.count_nonzero(is_confidence)
    return (f"{count} keypoints have a confidence as v; all above 0 are labelled",) if count else ()


def validate_range(coordinates: np.ndarray, locate: Locator, subject: str) -> None:
    low, high = coordinates.min(initial=0), coordinates.max(initial=0)
    if not -MAX_COORDINATE <= low <= high <= MAX_COORDINATE:
        message = f"{subject} holds {{}}; expected pixels within {MAX_COORDINATE:.0f} of 0"
        reject_rows(~(abs(coordinates) <= MAX_COORDINATE), coordinates, locate, message)


def complete_boxes(
    boxes: np.ndarray, joints: np.ndarray, image_sizes: np.ndarray, locate: Locator
) -> np.ndarray:
    """Replace each empty box by that of its joints, in place. Returns the mask of those boxes."""
    validate_range(boxes, locate, "the box")
    is_derived = np.asarray(~(boxes[:, 2:] >= 1).all(1) & get_labelled_mask(joints).any(1))
    for rows in split_into_chunks(np.flatnonzero(is_derived)):
        points = joints[rows, :, :2].astype(np.float64)
        points[~get_labelled_mask(joints[rows])] = np.nan
        low, high = np.nanmin(points, 1), np.nanmax(points, 1)
        extent = (high - low).max(1, keepdims=True)
        # A single point has no extent, so the image's shorter side is used.
        extent = np.where(extent >= 1, extent, image_sizes[rows].min(1, keepdims=True))
        sides = np.maximum(high - low, (_MIN_ASPECT_RATIO * extent).clip(1))
        boxes[rows] = np.hstack([(low + high - sides) / 2, sides])
    reject_negative_sides(boxes, locate)
    return is_derived


def reject_negative_sides(boxes: np.ndarray, locate: Locator) -> None:
    message = "the box [{}] has a negative side; expected x, y, width, height"
    reject_rows((boxes[:, 2:] < 0).any(1), boxes, locate, message)


def split_into_chunks(rows: np.ndarray) -> list[np.ndarray]:
    """Slices of `rows` that keep temporary arrays small."""
    return [rows[start : start + _CHUNK_SIZE] for start in range(0, len(rows), _CHUNK_SIZE)]


def compute_instance_starts(counts: np.ndarray, locate: Locator) -> np.ndarray:
    """Offsets into the instances, from the instance count of each image."""
    message = f"has {{}} objects; the limit is {MAX_OBJECTS_PER_IMAGE} an image"
    reject_rows(counts > MAX_OBJECTS_PER_IMAGE, counts.copy(), locate, message)
    return compute_offsets(counts)


def get_image_indices(starts: np.ndarray) -> np.ndarray:
    """The image index of each instance."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))
