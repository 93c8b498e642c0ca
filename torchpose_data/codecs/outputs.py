"""The inputs and outputs of decoding: validation of a network's outputs, and `Detections`."""

from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import ConfigError


class Detections(NamedTuple):
    """The N instances of one sample, by descending score.

    Attributes:
        joints: (N, J, 3) x, y and score in the skeleton's order; zeros for an undetected joint.
        boxes: (N, 4) x1, y1, x2, y2.
        scores: (N,).
        classes: (N,) int64, from 0.
        image_id: from `meta`. Without `meta` it is None, and coordinates are in input pixels.

    Example:
        >>> dataset = tpd.CenterNetDataset("demo/val.json", phase="val")
        >>> maps = [target[None] for target in dataset[0][1:4]]
        >>> tpd.decode_boxes(dataset, *maps)[0].boxes.shape[1]
        4
    """

    joints: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    image_id: int | str | None = None


def make_detections(joints: np.ndarray) -> Detections:
    """Instances from (N, J, 3) `joints`, with their bounding boxes and mean joint scores."""
    is_detected = joints[..., 2:] > 0
    low = joints[..., :2].min(1, where=is_detected, initial=np.inf)
    high = joints[..., :2].max(1, where=is_detected, initial=-np.inf)
    scores = joints[..., 2].sum(1) / joints.shape[1]
    return Detections(joints, np.hstack([low, high]), scores, np.zeros(len(joints), np.int64))


def validate_maps(
    name: str, maps: Any, *channel_counts: int, like: np.ndarray | None = None
) -> np.ndarray:
    """`maps` as float32 with contiguous samples; `like` fixes the batch size, height and width."""
    batch, _, *size = ("batch", 0, "height", "width") if like is None else like.shape
    validate_shape(name, maps, (batch, channel_counts, *size))
    if 0 in maps.shape[2:]:
        raise ConfigError(f"{name}: height and width must be >= 1; got the shape {maps.shape}")
    # Kernels take one sample at a time, so a view of some channels needs no copy.
    is_contiguous = maps.dtype == np.float32 and maps[:1].flags.c_contiguous
    return maps if is_contiguous else np.ascontiguousarray(maps, np.float32)


def validate_shape(name: str, values: Any, shape: tuple[Any, ...]) -> Any:
    """Return `values` if it has `shape`, in which a tuple lists lengths and a string allows any."""
    if not hasattr(values, "shape"):
        raise ConfigError(f"{name} must be a tensor or an array; got a {type(values).__name__}")
    actual = tuple(values.shape)
    allowed = [axis if isinstance(axis, tuple) else (axis,) for axis in shape]
    pairs = zip(actual, allowed, strict=False)
    if len(actual) != len(shape) or not all(a in b or isinstance(b[0], str) for a, b in pairs):
        expected = ", ".join(" or ".join(map(str, lengths)) for lengths in allowed)
        raise ConfigError(f"{name} must have the shape ({expected}) for this dataset; got {actual}")
    return values


def get_channel_count(maps: Any) -> int | None:
    """The channel count of a batch of maps; None for any other value."""
    return maps.shape[1] if getattr(maps, "ndim", 0) == 4 else None


def validate_outputs(outputs: object, *names: str) -> tuple[Any, ...]:
    """Return `outputs` if it is a tuple with one item for each of `names`."""
    if not isinstance(outputs, tuple) or len(outputs) != len(names):
        count = len(outputs) if isinstance(outputs, tuple) else 1
        raise ConfigError(f"outputs must be ({', '.join(names)}) for this dataset; got {count}")
    return outputs


def validate_threshold(value: float, name: str = "threshold") -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise ConfigError(f"{name} must be >= 0 and < 1; got {value!r}")
    return float(value)


def validate_count(name: str, value: int, max_value: int) -> int:
    if not isinstance(value, Integral) or not 1 <= int(value) <= max_value:
        raise ConfigError(f"{name} must be an integer from 1 to {max_value:,}; got {value!r}")
    return int(value)
