"""The whole image, letterboxed: CenterNet's crop, with a random scale, shift, flip and rotation."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import numpy as np

from ..caffe.resampling.passes import CenterNetPass
from ..core.affine import mirror, multiply, resize, rotate, shift
from ..core.errors import ConfigError, DataError
from ..core.limits import MAX_IMAGE_PIXELS
from ..core.rng import Rng
from ..core.settings.model import (
    Degrees,
    Probability,
    Size,
    setting,
    settings_model,
    validate_order,
)
from ..core.settings.validation import takes_settings
from ..rendering.plan import HARD_EDGE, SOFT_EDGE
from ..sources.base import Record, Source
from .base import (
    LABELS_DESCRIPTION,
    Crop,
    CropContext,
    Fill,
    Fraction,
    Labels,
    Multiplier,
    View,
    resolve_scale_range,
    to_label_matrix,
)

_SIZE_MULTIPLE = 32  # of a test input at a fixed scale: the largest stride of usual networks


@settings_model
class WholeImageSettings:
    crop_size: Size = setting((512, 512), "The input's (height, width), or one number for both.")
    labels: Labels = setting("corrected", LABELS_DESCRIPTION)
    scale_by: Literal["image"] | Multiplier = setting(
        "image",
        '"image" fits each image to the input. A number is a fixed scale: training and `val` then '
        "crop around each instance, and `test` gives each image padded to a multiple of 32.",
    )
    scale_min: Multiplier | None = setting(
        None, "The smallest random multiplier on the scale; by default 1, or 0.9 at a fixed scale."
    )
    scale_max: Multiplier | None = setting(
        None, "The largest; by default 1, or 1.1 at a fixed scale."
    )
    shift_max: Fraction | None = setting(
        None,
        "The largest shift on each axis, as a fraction of the input's side; by default 0, or 0.25 "
        "at a fixed scale.",
    )
    flip_prob: Probability = setting(0.0, "The probability of a flip, which swaps left and right.")
    max_rotate_degree: Degrees = setting(0.0, "The largest rotation in either direction.")
    fill: Fill = setting(0, "The grey level outside the image.")

    def __post_init__(self) -> None:
        validate_order(self, "scale_min", "scale_max")


class WholeImageParams(NamedTuple):
    scale: float = 1.0
    shift: tuple[int, int] = (0, 0)  # input pixels
    flip: bool = False
    degrees: float = 0.0


class Letterbox(NamedTuple):
    scale: float
    size: tuple[int, int]  # of the resized image
    left: int
    top: int


def compute_letterbox(
    size: tuple[int, int], crop: tuple[int, int], to_int: Callable[[float], int], factor: float = 1
) -> Letterbox:
    """An image of `size`, `factor` times as large as fits, in the middle of `crop`."""
    scale = min(crop[0] / size[0], crop[1] / size[1]) * factor
    height, width = max(to_int(scale * size[0]), 1), max(to_int(scale * size[1]), 1)
    return Letterbox(scale, (height, width), (crop[1] - width) // 2, (crop[0] - height) // 2)


def compute_padded_frame(size: tuple[int, int], scale: float) -> tuple[Letterbox, tuple[int, int]]:
    """An image at a fixed `scale` in the corner of an input, and the padded size of that input."""
    resized = max(round(scale * size[0]), 1), max(round(scale * size[1]), 1)
    height, width = (-(-side // _SIZE_MULTIPLE) * _SIZE_MULTIPLE for side in resized)
    return Letterbox(scale, resized, 0, 0), (height, width)


class WholeImageCrop(Crop):
    """A sample is one image, resized to fit and centred on the fill.

    Its draws are `scale`, `shift`, `flip` and `degrees`.

    Example:
        >>> tpd.WholeImageCrop(crop_size=256, flip_prob=0.5).size
        (256, 256)
    """

    settings_model = WholeImageSettings
    fixed_keys = (*Crop.fixed_keys, "fill")
    settings: WholeImageSettings

    @takes_settings(WholeImageSettings)
    def __init__(self, settings: WholeImageSettings) -> None:
        self.settings = settings
        self.size = settings.crop_size
        self.flip_prob = settings.flip_prob
        self.fill = settings.fill
        self._is_fixed = settings.scale_by != "image"
        self._scale_range = resolve_scale_range(settings, (1.0, 1.0))

    def bound(self, context: CropContext) -> Self:
        crop = super().bound(context)
        if self._is_fixed:
            crop.per_instance = crop.has_one_size = context.phase != "test"
            crop.enlarge_hint = "raise scale_by"
        return crop

    def items(self, source: Source) -> np.ndarray:
        if not self.per_instance or source.skeleton:
            return super().items(source)
        counts = [len(source.record(i).instances.joints) for i in range(len(source))]
        items = [(i, n) for i, count in enumerate(counts) for n in range(count)]  # boxes alone
        return np.array(items, np.int64).reshape(-1, 2)

    def params(self, record: Record, rng: Rng | None) -> WholeImageParams:
        if rng is None:
            return WholeImageParams()
        if (shift_max := self.settings.shift_max) is None:
            shift_max = 0.25 * self._is_fixed
        y, x = (round(rng.uniform(-shift_max, shift_max) * side) for side in self.size)
        scale = rng.uniform(*self._scale_range)
        flip = rng.chance(self.flip_prob)
        limit = self.settings.max_rotate_degree
        return WholeImageParams(scale, (x, y), flip, rng.uniform(-limit, limit) if limit else 0.0)

    def view(self, record: Record, params: WholeImageParams) -> View:
        if not 0.01 <= params.scale <= 100:
            raise ConfigError(f"scale: must be from 0.01 to 100; got {params.scale}")
        validate_boxes(record)
        (scale, resized, left, top), size = self._compute_letterbox(record, params.scale)
        height, width = size
        placement = shift(left + params.shift[0], top + params.shift[1])
        # Caffe scales boxes about the image's corner, and ignores the rounding of its size.
        matrix = multiply(scale, scale).then(placement)
        if params.degrees:  # about the input's center, before the shift
            x, y = width / 2 + params.shift[0], height / 2 + params.shift[1]
            placement = placement.then(rotate(params.degrees, x - 0.5, y - 0.5))
            matrix = matrix.then(rotate(params.degrees, x, y))
        if params.flip:
            placement = placement.then(mirror(width - 1))
            matrix = matrix.then(mirror(width))
        resizing = resize(resized[1] / record.size[1], resized[0] / record.size[0])
        if self.context.phase == "train":
            scale *= max(self._scale_range[1] / params.scale, 1)
        edge = SOFT_EDGE if params.degrees else HARD_EDGE
        layer = self._make_layer(record, resizing.then(placement), scale, edge=edge)
        if self._resamples_as_reference and resized[0] * resized[1] <= MAX_IMAGE_PIXELS:
            layer = layer._replace(preprocess=CenterNetPass(resized, placement))
        border = 0.0
        if self.settings.labels == "corrected":
            matrix = to_label_matrix(record, layer.matrix)
            border = -0.5
        is_moved = self.per_instance or params[:2] != (1, (0, 0)) or params.degrees
        bounds = (border, border, width + border, height + border) if is_moved else None
        # The test phase gives the full image, in which no crop's border moves a box's center.
        return View(matrix, size, (layer,), box_bounds=bounds, clips_boxes=not self.per_instance)

    def _compute_letterbox(
        self, record: Record, factor: float
    ) -> tuple[Letterbox, tuple[int, int]]:
        """The image's position before any shift, and the input's size."""
        if self.settings.scale_by == "image":
            return compute_letterbox(record.size, self.size, int, factor), self.size
        frame, size = compute_padded_frame(record.size, self.settings.scale_by * factor)
        if not self.per_instance or record.instances.boxes is None:
            return frame, size
        x, y = record.instances.boxes[0].reshape(2, 2).mean(0) * frame.scale
        left, top = round(self.size[1] / 2 - x), round(self.size[0] / 2 - y)
        return frame._replace(left=left, top=top), self.size


def validate_boxes(record: Record) -> None:
    height, width = record.size
    boxes = record.instances.boxes
    for box in () if boxes is None else boxes.tolist():
        if box[0] > width or box[1] > height or box[2] < 0 or box[3] < 0:
            raise DataError(
                f"the box {box} lies outside {record.image}, which is {width} x {height}; "
                "use the images that were annotated, or remove the box"
            )
