"""Ultralytics' crop: a mosaic of four images that is scaled, rotated, shifted, blended and flipped.

The geometry in this module counts from an image's corner, so that pixel i spans i to i + 1. The
canvas is only a coordinate system: each image is one layer with its own matrix.
"""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple, Self

from ..core.affine import IDENTITY, Affine, Window, mirror, multiply, rotate, shift
from ..core.errors import ConfigError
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
from ..rendering.plan import HARD_EDGE, MAX_ROTATED_EDGE, Layer
from ..sources.base import Record
from .base import Bounds, Crop, CropContext, Fill, Fraction, Multiplier, Tile, View, to_label_matrix
from .whole import compute_letterbox, validate_boxes

_PARTNER_COUNT = 3
_MIXUP_ALPHA = 32  # Beta(a, a) is the distribution of the median of 2a - 1 uniform numbers
_MIN_BOX_SIDE = 2.0  # in input pixels
_MIN_BOX_FRACTION = 0.1  # of a box's area, after clipping to the input


@settings_model
class MosaicSettings:
    crop_size: Size = setting((640, 640), "The input's (height, width), or one number for both.")
    mosaic_prob: Probability = setting(1.0, "The probability of four images instead of one.")
    mixup_prob: Probability = setting(0.0, "The probability of blending in a second such sample.")
    scale_min: Multiplier = setting(
        0.5, "The smallest multiplier on the size at which an image fits."
    )
    scale_max: Multiplier = setting(1.5, "The largest such multiplier.")
    unscaled_prob: Probability = setting(
        0.25, "The probability of no scaling and no rotation, if the range of scales includes 1."
    )
    max_rotate_degree: Degrees = setting(0.0, "The largest rotation in either direction.")
    shift_max: Fraction = setting(
        0.1, "The largest shift on each axis, as a fraction of the input's side."
    )
    flip_prob: Probability = setting(0.5, "The probability of a flip, which swaps left and right.")
    fill: Fill = setting(114, "The grey level outside the images.")

    def __post_init__(self) -> None:
        validate_order(self, "scale_min", "scale_max")


class Placement(NamedTuple):
    """How one image, or a mosaic, is placed in the input."""

    center: tuple[int, int] = (0, 0)
    scale: float = 1.0
    degrees: float = 0.0
    shift: tuple[int, int] = (0, 0)


class MosaicParams(NamedTuple):
    partners: tuple[int, ...] = ()  # sample indices: above right, below left, below right
    center: tuple[int, int] = (0, 0)  # where the four images meet, from the canvas's center
    scale: float = 1.0
    degrees: float = 0.0
    shift: tuple[int, int] = (0, 0)  # input pixels
    flip: bool = False
    mixup_weight: float = 0.0  # of the second sample
    mixup_partners: tuple[int, ...] = ()  # all of its one or four images
    mixup_center: tuple[int, int] = (0, 0)
    mixup_scale: float = 1.0
    mixup_degrees: float = 0.0
    mixup_shift: tuple[int, int] = (0, 0)


class MosaicCrop(Crop):
    """A training sample is an image and three partners around a point, as in Ultralytics.

    Its draws are `partners`, `center`, `scale`, `degrees`, `shift` and `flip`, and for mixup
    `mixup_weight` and the first five again, such as `mixup_partners`. In the other phases a sample
    is one image, resized to fit and centred on the fill.

    Example:
        >>> crop, codec = tpd.MosaicCrop(crop_size=128), tpd.CenterNetCodec()
        >>> len(tpd.PoseDataset("demo/train.json", crop, codec).inspect(0).draws["partners"])
        3
    """

    settings_model = MosaicSettings
    fixed_keys = ("crop_size", "fill")
    has_partners = True
    settings: MosaicSettings

    @takes_settings(MosaicSettings)
    def __init__(self, settings: MosaicSettings) -> None:
        self.settings = settings
        self.size = settings.crop_size
        self.flip_prob = settings.flip_prob
        self.fill = settings.fill

    def bound(self, context: CropContext) -> Self:
        crop = super().bound(context)
        if crop._resamples_as_reference:
            raise ConfigError('resample: no Caffe layer makes mosaics, so use "fast"')
        return crop

    @property
    def max_image_count(self) -> int:
        if self.context.phase != "train":
            return 1
        mosaic_size = 1 + _PARTNER_COUNT if self.settings.mosaic_prob else 1
        return mosaic_size * (2 if self.settings.mixup_prob else 1)

    def params(self, record: Record, rng: Rng | None) -> MosaicParams:
        if rng is None:
            return MosaicParams()
        first = self._draw_partners(rng), *self._draw_placement(rng), rng.chance(self.flip_prob)
        params = MosaicParams(*first)
        if rng.chance(self.settings.mixup_prob):
            weight = median(rng.uniform(0, 1) for _ in range(2 * _MIXUP_ALPHA - 1))
            partners = rng.partner_sampler(rng), *self._draw_partners(rng)
            params = MosaicParams(*first, weight, partners, *self._draw_placement(rng))
        return params

    def get_partner_indices(self, params: MosaicParams) -> tuple[int, ...]:
        if len(params.partners) not in (0, _PARTNER_COUNT):
            raise ConfigError(f"partners must hold 0 or 3 indices; got {params.partners}")
        counts = (1, 1 + _PARTNER_COUNT) if params.mixup_weight else (0,)
        if len(params.mixup_partners) not in counts or not 0 <= params.mixup_weight < 1:
            raise ConfigError(
                "mixup needs 0 < mixup_weight < 1 and 1 or 4 mixup_partners; got "
                f"{params.mixup_weight} and {params.mixup_partners}"
            )
        return params.partners + params.mixup_partners

    def view(self, record: Record, params: MosaicParams) -> View:
        return self.compose_view([record], params)

    def compose_view(self, records: Sequence[Record], params: MosaicParams) -> View:
        validate_boxes(records[0])
        count = 1 + len(params.partners)
        weight = params.mixup_weight
        parts = self._plan_tiles(records[:count], Placement(*params[1:5]), params.flip, 1 - weight)
        if weight:
            parts += self._plan_tiles(records[count:], Placement(*params[8:]), params.flip, weight)
        main_layer, main_tile = parts[0]
        visible = [part for part in parts if part[0].bounds and not part[0].bounds.is_empty]
        # A sample needs a layer, which gives its fill.
        blank = main_layer._replace(bounds=Window(0, 0, 1, 1), window=None, mask=None, weight=0.0)
        layers, tiles = zip(*visible or [(blank, main_tile)], strict=True)
        return View(main_tile.matrix, self.size, layers, tiles=tiles)

    def _draw_partners(self, rng: Rng) -> tuple[int, ...]:
        is_mosaic = rng.chance(self.settings.mosaic_prob)
        return tuple(rng.partner_sampler(rng) for _ in range(_PARTNER_COUNT * is_mosaic))

    def _draw_placement(self, rng: Rng) -> Placement:
        settings = self.settings
        center, offset = (
            (round(rng.uniform(-r, r) * self.size[1]), round(rng.uniform(-r, r) * self.size[0]))
            for r in (0.5, settings.shift_max)
        )
        if settings.scale_min <= 1 <= settings.scale_max and rng.chance(settings.unscaled_prob):
            return Placement(center, shift=offset)
        scale = rng.uniform(settings.scale_min, settings.scale_max)
        degrees = rng.uniform(-settings.max_rotate_degree, settings.max_rotate_degree)
        return Placement(center, scale, degrees, offset)

    def _plan_tiles(
        self, records: Sequence[Record], placement: Placement, is_flipped: bool, weight: float
    ) -> list[tuple[Layer, Tile]]:
        """The layer and the labels of each image. An image out of view has empty `bounds`."""
        if not 0.01 <= placement.scale <= 100:
            raise ConfigError(f"scale must be from 0.01 to 100; got {placement.scale}")
        canvas, rectangles = self._compute_layout(records, placement.center)
        to_input = self._compute_canvas_matrix(canvas, placement)
        flip = mirror(self.size[1]) if is_flipped else IDENTITY
        is_training = self.context.phase == "train"
        headroom = max(self.settings.scale_max if is_training else 1, placement.scale)
        scales = [max(r.size) / max(i.size) for r, i in zip(rectangles, records, strict=True)]
        thresholds = (_MIN_BOX_SIDE, _MIN_BOX_FRACTION) if is_training else (0.0, 0.0)
        parts = []
        for record, rectangle, scale in zip(records, rectangles, scales, strict=True):
            to_canvas = _fit_image(record, rectangle)
            visible = rectangle.intersect(canvas)
            region = _transform_bounds(to_canvas.inverse(), visible)
            if placement.degrees:
                matrix = _to_pixel_centers(to_canvas.then(to_input).then(flip))
                # Equal ramps in input pixels make the coverages at a seam sum to 1.
                edge = min(scale / min(*scales, 1 / placement.scale), MAX_ROTATED_EDGE)
                options = self._get_rotated_options(record, matrix, region) | {"edge": edge}
            else:
                # On integer edges, neighbours neither overlap nor leave a gap.
                left, top, right, bottom = _round_bounds(_transform_bounds(to_input, rectangle))
                resized = Window(left, top, max(right, left + 1), max(bottom, top + 1))
                matrix = _to_pixel_centers(_fit_image(record, resized).then(flip))
                bounds = _round_bounds(_transform_bounds(to_input, visible))
                bounds = _round_bounds(_transform_bounds(flip, bounds))
                options = {"bounds": self._clip_to_input(bounds), "edge": HARD_EDGE}
            layer = self._make_layer(record, matrix, scale * headroom, weight=weight, **options)
            offset = record.origin - 0.5
            region = _transform_bounds(shift(offset, offset), region)
            tile = Tile(record.instances, to_label_matrix(record, matrix), region, *thresholds)
            parts.append((layer, tile))
        return parts

    def _compute_layout(
        self, records: Sequence[Record], center: tuple[int, int]
    ) -> tuple[Window, list[Window]]:
        """The canvas, and the rectangle of each resized image in its coordinates."""
        sizes = [compute_letterbox(record.size, self.size, round).size for record in records]
        if len(sizes) == 1:
            canvas = Window(0, 0, sizes[0][1], sizes[0][0])
            return canvas, [canvas]
        x = self.size[1] + center[0]
        y = self.size[0] + center[1]
        rectangles = []
        for index, (height, width) in enumerate(sizes):
            left = x if index % 2 else x - width
            top = y if index // 2 else y - height
            rectangles.append(Window(left, top, left + width, top + height))
        return Window(0, 0, 2 * self.size[1], 2 * self.size[0]), rectangles

    def _compute_canvas_matrix(self, canvas: Window, placement: Placement) -> Affine:
        """Rotate and scale about the canvas's center, then shift by integers."""
        height, width = canvas.size
        x = width / 2 + (self.size[1] - width) // 2 + placement.shift[0]
        y = height / 2 + (self.size[0] - height) // 2 + placement.shift[1]
        matrix = shift(-width / 2, -height / 2).then(multiply(placement.scale, placement.scale))
        return matrix.then(rotate(placement.degrees, 0, 0)).then(shift(x, y))

    def _get_rotated_options(self, record: Record, matrix: Affine, region: Bounds) -> dict:
        """The source `window` that the input shows of `region`, and the `bounds` around it."""
        margin = 2 + math.ceil(2 / matrix.max_scale)
        window = matrix.get_source_window(self.size, record.size, margin)
        window = window.intersect(_round_bounds(region))
        if window.is_empty:
            return {"bounds": window}
        # Its edge fades out within one source pixel of the outermost pixels' centers.
        extent = window.left - 1, window.top - 1, window.right, window.bottom
        left, top, right, bottom = map(math.floor, _transform_bounds(matrix, extent))
        bounds = self._clip_to_input(Window(left, top, right + 1, bottom + 1))
        return {"window": window, "bounds": bounds}

    def _clip_to_input(self, window: Window) -> Window:
        return window.intersect(Window(0, 0, self.size[1], self.size[0]))


def _fit_image(record: Record, rectangle: Window) -> Affine:
    """The matrix that stretches the record's image over `rectangle`."""
    height, width = rectangle.size
    left, top = float(rectangle.left), float(rectangle.top)
    return Affine(width / record.size[1], 0.0, left, 0.0, height / record.size[0], top)


def _to_pixel_centers(matrix: Affine) -> Affine:
    """The same transform for coordinates in which pixel centers are integers."""
    xx, xy, x0, yx, yy, y0 = matrix
    return Affine(xx, xy, x0 + (xx + xy - 1) / 2, yx, yy, y0 + (yx + yy - 1) / 2)


def _transform_bounds(matrix: Affine, bounds: Bounds) -> Bounds:
    """The axis-aligned bounds around the transformed corners."""
    left, top, right, bottom = bounds
    xx, xy, _, yx, yy, _ = matrix
    x, y = matrix.point((left + right) / 2, (top + bottom) / 2)
    x_radius = (abs(xx) * (right - left) + abs(xy) * (bottom - top)) / 2
    y_radius = (abs(yx) * (right - left) + abs(yy) * (bottom - top)) / 2
    return x - x_radius, y - y_radius, x + x_radius, y + y_radius


def _round_bounds(bounds: Bounds) -> Window:
    """Ties go up, whatever their rounding error, so that two images round a seam alike."""
    return Window(*[math.floor(value + 0.500001) for value in bounds])
