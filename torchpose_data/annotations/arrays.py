"""Validation of the arguments of `Annotations.from_arrays`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..core.errors import ConfigError, DataError
from ..images.arrays import ArrayFrame
from ..images.reader import ImageRef
from ..skeleton.file_format import load_skeleton
from ..skeleton.model import Skeleton
from ..storage.encoded import EncodedStore, get_encoded_bytes
from ..storage.location import Location
from .joint_layout import JointLayout

_SOURCE = "arrays"


def parse_images(images: Any) -> list[ImageRef]:
    is_sequence = hasattr(images, "__getitem__") and hasattr(images, "__len__")
    if isinstance(images, str | bytes | os.PathLike) or not (
        is_sequence or isinstance(images, Iterable)
    ):
        raise DataError(f"images must be a list of paths, arrays or bytes; got {images!r:.200}")
    # A sequence is indexed again on each read, so that a lazy one stays lazy.
    items: Any = images if is_sequence and not isinstance(images, Mapping) else list(images)
    store = EncodedStore("images[{}]", items.array if hasattr(items, "iloc") else items)
    references = [
        to_reference(image, Location(store, str(index)))
        for index, image in zip(range(len(items)), items, strict=False)
    ]
    if not references:
        raise DataError("images must not be empty")
    return references


def to_reference(image: Any, encoded: Location) -> ImageRef:
    """A reference to a path or an array; `encoded` if `image` is the bytes at that location."""
    image = image.as_py() if hasattr(image, "as_py") else image  # an Arrow scalar
    if isinstance(image, Mapping) and image.get("bytes") is None:
        image = image.get("path")  # Hugging Face's cell for an image that is a file
    if image is None:
        raise DataError(f"{encoded}: is null; expected a path, encoded bytes or an array")
    if isinstance(image, str | os.PathLike):
        return image if isinstance(image, Location) else os.path.abspath(os.path.expanduser(image))
    return ArrayFrame(image, str(encoded)) if get_encoded_bytes(image) is None else encoded


def parse_keypoints(
    keypoints: Any, skeleton: Any, image_count: int
) -> tuple[JointLayout, list[np.ndarray]]:
    """The layout, and an (N, K, 2 or 3) array for each image."""
    arrays = _to_arrays("keypoints", keypoints, image_count)
    layout = _make_layout(skeleton, arrays)
    count = layout.count
    for index, array in enumerate(arrays):
        if array.size and (array.ndim > 3 or array.shape[-2:] not in ((count, 2), (count, 3))):
            raise DataError(
                f"keypoints[{index}]: has the shape {array.shape}; expected (N, {count}, 2 or 3): "
                f"for each of N instances, x, y and optionally v of all {count} joints"
            )
    return layout, [
        array.reshape(-1, count, array.shape[-1] if array.size else 3) for array in arrays
    ]


def parse_boxes(boxes: Any, instance_counts: list[int]) -> np.ndarray:
    """The (N, 4) boxes of all images. One that has a NaN becomes empty."""
    arrays = _to_arrays("boxes", boxes, len(instance_counts))
    for index, (array, count) in enumerate(zip(arrays, instance_counts, strict=True)):
        if array.size != 4 * count or (count and array.shape[-1] != 4):
            raise DataError(
                f"boxes[{index}]: has the shape {array.shape}; expected ({count}, 4): x, y, width "
                "and height of each instance"
            )
    joined = np.concatenate([array.reshape(-1, 4) for array in arrays])
    return np.where(np.isnan(joined).any(1, keepdims=True), 0, joined)


def _to_arrays(key: str, values: Any, image_count: int) -> list[np.ndarray]:
    try:
        arrays = [np.asarray(_unnest(value), np.float64) for value in values]
    except (TypeError, ValueError) as error:
        raise DataError(f"{key}: expected one numeric array for each image ({error})") from None
    if len(arrays) != image_count:
        raise DataError(f"{key}: has {len(arrays)} arrays for {image_count} images; pass one each")
    return arrays


def _unnest(value: Any) -> Any:
    """pandas reads a nested list from Parquet as arrays of objects, which NumPy cannot stack."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [item if item is None else _unnest(item) for item in value]
    return [] if value is None else value


def _make_layout(skeleton: Any, arrays: list[np.ndarray]) -> JointLayout:
    if isinstance(skeleton, list | tuple):
        return JointLayout(_SOURCE, len(skeleton), tuple(Skeleton(skeleton).joints))
    if skeleton is not None:
        skeleton = load_skeleton(skeleton)
        return JointLayout(_SOURCE, len(skeleton.stored), implied=skeleton)
    count = next((array.shape[-2] for array in arrays if array.size and array.ndim > 1), 0)
    if not count:
        raise ConfigError("keypoints: none has the shape (N, K, 2 or 3); pass some, or a skeleton")
    return JointLayout(_SOURCE, count, sides_unknown=True)
