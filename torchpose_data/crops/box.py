"""The crop of top-down pose: one instance's box, as mmpose pads, shifts and rotates it."""

import math
from statistics import NormalDist
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from ..caffe.resampling.passes import MMPosePass
from ..core.affine import Affine
from ..core.errors import ConfigError
from ..core.rng import Rng
from ..core.settings.model import (
    Degrees,
    Probability,
    Size,
    get_changed_keys,
    setting,
    settings_model,
    validate_order,
)
from ..core.settings.validation import takes_settings
from ..rendering.plan import Layer
from ..skeleton.model import Skeleton
from ..sources.base import Instances, Record
from ..sources.conversions import clear_missing_joints
from .base import Crop, CropContext, Fraction, Multiplier, resolve_scale_range

Count = Annotated[int, Field(ge=1)]
Half = Literal["upper", "lower"]
Region = tuple[float, float, float, float]  # the centre's x and y, then width and height

_MIN_EXTENT = 1e-3  # pixels: anything smaller has no extent
_NORMAL = NormalDist()
_BELOW_MINUS_ONE = _NORMAL.cdf(-1)


@settings_model
class BoxCropSettings:
    crop_size: Size = setting((256, 192), "The input's (height, width), or one number for both.")
    udp: bool | None = setting(
        None,
        "Use UDP's matrix, which puts the box's edges on the first and last pixels and rotates "
        "clockwise. By default, only with UDP's heatmaps.",
    )
    scale_by: Literal["box"] | Multiplier = setting(
        "box",
        '"box" fits each box to the input. A number is a fixed scale: the crop has one size in '
        "the image, and is centered on the box even at the image's border.",
    )
    padding: Multiplier = setting(1.25, "Multiplies the size of each box.")
    joint_box_margin: Fraction = setting(
        0.1,
        "Added to each side of a box that was made from joints alone, as a fraction of its size.",
    )
    flip_prob: Probability = setting(0.5, "The probability of a flip, which swaps left and right.")
    half_prob: Probability = setting(
        0.3, "The probability of showing only the skeleton's `upper` or `lower` half."
    )
    half_min_joints: Count = setting(9, "The fewest labelled joints of an instance that is halved.")
    upper_min_joints: Count = setting(2, "The fewest labelled joints that make an upper half.")
    lower_min_joints: Count = setting(3, "The fewest that make a lower half.")
    upper_prob: Probability = setting(0.7, "The probability of the upper half, if both qualify.")
    half_padding: Multiplier = setting(1.5, "Multiplies the extent of a half's joints.")
    shift_prob: Probability = setting(0.3, "The probability of a shift.")
    shift_max: Fraction = setting(0.16, "The largest shift on each axis, as a fraction of the box.")
    scale_prob: Probability = setting(1.0, "The probability of a change of scale.")
    scale_min: Multiplier | None = setting(
        None,
        "The smallest multiplier on the box, where above 1 shows more; by default 0.5, or 0.9 at a "
        "fixed scale.",
    )
    scale_max: Multiplier | None = setting(
        None, "The largest; by default 1.5, or 1.1 at a fixed scale."
    )
    rotate_prob: Probability = setting(0.6, "The probability of a rotation.")
    max_rotate_degree: Degrees = setting(80.0, "The largest rotation in either direction.")

    def __post_init__(self) -> None:
        validate_order(self, "scale_min", "scale_max")
        if self.scale_by != "box" and (keys := get_changed_keys(self, ("padding", "half_padding"))):
            raise ConfigError(f"{keys[0]}: does not apply at a fixed scale; set crop_size instead")


class BoxParams(NamedTuple):
    flip: bool = False
    half: Half | None = None
    shift: tuple[float, float] = (0.0, 0.0)  # fractions of the box's width and height
    scale: float = 1.0
    degrees: float = 0.0


class BoxCrop(Crop):
    """A sample is one instance's box. Its draws are flip, half, shift, scale and degrees.

    Shifts, scales and rotations follow a normal distribution that is truncated at one sigma.

    Example:
        >>> tpd.BoxCrop(crop_size=(384, 288), half_prob=0).size
        (384, 288)
    """

    settings_model = BoxCropSettings
    fixed_keys = ("crop_size", "scale_by", "udp", "padding", "joint_box_margin")
    per_instance = is_top_down = True
    fit_hint = "raise padding, or correct the boxes"
    settings: BoxCropSettings
    _parts: list[dict[str, list[int]]]

    @takes_settings(BoxCropSettings)
    def __init__(self, settings: BoxCropSettings) -> None:
        self.settings = settings
        self.size = settings.crop_size
        self.flip_prob = settings.flip_prob
        self.aligns_corners = bool(settings.udp)
        self._scale_range = resolve_scale_range(settings, (0.5, 1.5))
        if settings.scale_by != "box":
            self.fit_hint = "raise crop_size, or lower scale_by"
            self.enlarge_hint = "raise scale_by"
        if min(self.size) < 2:
            raise ConfigError(f"crop_size: must be at least 2 pixels a side; got {self.size}")

    def bound(self, context: CropContext) -> Self:
        crop = super().bound(context)
        crop._parts = _index_body_parts(context.source.skeleton)
        if self.settings.udp is None:
            crop.aligns_corners = context.aligns_corners
        return crop

    def prepared(self, record: Record, i: int, n: int, has_boxes: bool) -> Record:
        """A box that was derived from joints gets a margin. OpenPose's records store no width."""
        has_boxes = has_boxes and record.metadata is None
        is_derived = not has_boxes or self.context.source.is_derived_box(i, n)
        if not (is_derived or record.origin):
            return record
        joints, boxes, classes = record.instances
        if record.origin:
            joints = clear_missing_joints(joints)
        boxes = np.array(boxes)
        x1, y1, x2, y2 = boxes[0].tolist()
        fraction = self.settings.joint_box_margin * is_derived
        margin_x, margin_y = (x2 - x1) * fraction, (y2 - y1) * fraction
        boxes[0] = x1 - margin_x, y1 - margin_y, x2 + margin_x, y2 + margin_y
        return record._replace(instances=Instances(joints, boxes, classes))

    def params(self, record: Record, rng: Rng | None) -> BoxParams:
        if rng is None:
            return BoxParams()
        settings = self.settings
        flip = rng.chance(self.flip_prob)
        half = self._choose_half(record, flip, rng) if rng.chance(settings.half_prob) else None
        offset = 0.0, 0.0
        if rng.chance(settings.shift_prob):
            offset = settings.shift_max * _draw_normal(rng), settings.shift_max * _draw_normal(rng)
        scale = 1.0
        if rng.chance(settings.scale_prob):
            low, high = self._scale_range
            scale = low + (high - low) * (1 + _draw_normal(rng)) / 2
        is_rotated = rng.chance(settings.rotate_prob)
        degrees = settings.max_rotate_degree * _draw_normal(rng) if is_rotated else 0.0
        return BoxParams(flip, half, offset, scale, degrees)

    def matrix(self, record: Record, params: BoxParams) -> Affine:
        flip, half, (shift_x, shift_y), scale, degrees = params
        if scale < 1e-3:
            raise ConfigError(f"scale: must be at least 0.001; got {scale}")
        x, y, width, height = (half and self._get_half(record, flip, half)) or self._get_box(record)
        sign = -1 if flip else 1  # the shift and the rotation apply to the mirrored image
        x, y = x + sign * shift_x * width, y + shift_y * height
        rows, columns = self.size
        if self.aligns_corners:
            rows, columns = rows - 1, columns - 1
            degrees = -degrees
        if (scale_by := self.settings.scale_by) != "box":
            width, height = columns / scale_by * scale, rows / scale_by * scale
        else:
            # The shorter side grows to the crop's aspect ratio. A point counts as one pixel.
            width = max(width, height * self.size[1] / self.size[0])
            width = (width if width > _MIN_EXTENT else 1.0) * scale
            height = width * self.size[0] / self.size[1]
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        scale_x, scale_y = columns / width, rows / height
        xx, xy, yx, yy = scale_x * cos * sign, scale_x * sin, -scale_y * sin * sign, scale_y * cos
        return Affine(xx, xy, columns / 2 - xx * x - xy * y, yx, yy, rows / 2 - yx * x - yy * y)

    def _plan_layer(self, record: Record, matrix: Affine) -> Layer:
        # max_scale=1 prevents reduced decoding, which would differ from mmpose's pixels.
        layer = self._make_layer(record, matrix, 1)
        if self._resamples_as_reference:
            return layer._replace(preprocess=MMPosePass(self.size))
        return layer

    def _get_box(self, record: Record) -> Region:
        assert record.instances.boxes is not None
        x1, y1, x2, y2 = record.instances.boxes[0].tolist()
        if self.settings.scale_by != "box":
            return (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
        origin = record.origin
        padding = self.settings.padding
        bottom, right = record.size[0] - 1 + origin, record.size[1] - 1 + origin
        if not (origin <= x1 <= x2 <= right and origin <= y1 <= y2 <= bottom):
            x1, x2 = min(max(x1, origin), right), min(max(x2, origin), right)
            y1, y2 = min(max(y1, origin), bottom), min(max(y2, origin), bottom)
        return (x1 + x2) / 2, (y1 + y2) / 2, abs(x2 - x1) * padding, abs(y2 - y1) * padding

    def _get_half(self, record: Record, flip: bool, half: Half) -> Region | None:
        """None if the half's joints have no extent; the full box is then used."""
        if not self._parts[flip][half]:
            raise ConfigError(f"half: the skeleton lists no `{half}` joints; omit it")
        stored = record.instances.joints[0].tolist()
        points = [stored[k] for k in self._parts[flip][half] if stored[k][2] > 0]
        if not points:
            return None
        xs, ys, _ = zip(*points, strict=True)
        padding = self.settings.half_padding
        width, height = (max(xs) - min(xs)) * padding, (max(ys) - min(ys)) * padding
        if max(width, height) <= _MIN_EXTENT:
            return None
        return sum(xs) / len(xs), sum(ys) / len(ys), width, height

    def _choose_half(self, record: Record, flip: bool, rng: Rng) -> Half | None:
        settings = self.settings
        flags = record.instances.joints[0, :, 2].tolist()
        labelled = {joint for joint, v in enumerate(flags) if v > 0}
        total, upper, lower = [len(labelled.intersection(p)) for p in self._parts[flip].values()]
        has_upper = upper >= settings.upper_min_joints
        has_lower = lower >= settings.lower_min_joints
        if total < settings.half_min_joints or not (has_upper or has_lower):
            return None
        is_upper = has_upper and (not has_lower or rng.chance(settings.upper_prob))
        return "upper" if is_upper else "lower"


def _draw_normal(rng: Rng) -> float:
    """A standard normal draw, truncated to -1..1."""
    return _NORMAL.inv_cdf(rng.uniform(_BELOW_MINUS_ONE, 1 - _BELOW_MINUS_ONE))


def _index_body_parts(skeleton: Skeleton | None) -> list[dict[str, list[int]]]:
    """Without and with a flip, the stored joints that make all joints and those of each half."""
    if skeleton is None:
        return [{"all": [], "upper": [], "lower": []}] * 2
    sources, _, mirror = skeleton.indices
    parts = {"all": skeleton.joints, "upper": skeleton.upper, "lower": skeleton.lower}
    masks = {part: np.isin(skeleton.joints, list(names)) for part, names in parts.items()}
    return [
        {part: np.unique(indices[mask]).tolist() for part, mask in masks.items()}
        for indices in (sources, sources[mirror])
    ]
