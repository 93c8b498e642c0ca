"""CPMData's crop: scale, rotate and flip the image, and crop the input around one instance."""

import dataclasses
import math
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from ..annotations.pose_records import UNIT_HEIGHT
from ..caffe.formats.aug_tables import read_aug_tables
from ..caffe.resampling.bicubic import BicubicGeometry, get_resized_size
from ..caffe.resampling.passes import CPMDataPasses
from ..core.affine import Affine, Floats, Window, multiply, resize, shift
from ..core.errors import ConfigError, DataError
from ..core.jit import kernel
from ..core.limits import MAX_CROP_SIDE, MAX_SCALE
from ..core.rng import Rng
from ..core.settings.model import (
    Degrees,
    FilePath,
    Positive,
    Probability,
    Size,
    setting,
    settings_model,
)
from ..core.settings.validation import takes_settings
from ..skeleton.presets import is_openpose_skeleton
from ..sources.base import Record
from .base import (
    LABELS_DESCRIPTION,
    Crop,
    CropContext,
    Labels,
    Multiplier,
    View,
    resolve_scale_range,
)
from .whole import Letterbox, compute_letterbox, compute_padded_frame

_INSTANCE_SCALES = ("height", "longer_side")  # the values of `scale_by` that use `target_dist`
_DEFAULTS = {"target_dist": 0.6, "scale_min": 0.5, "scale_max": 1.1, "center_perterb_max": 40.0}
ScaleBy = Literal["height", "longer_side", "image"] | Multiplier


@settings_model
class PersonSettings:
    crop_size: Size = setting((368, 368), "The input's (height, width), or one number for both.")
    labels: Labels = setting("corrected", LABELS_DESCRIPTION)
    scale_by: ScaleBy | None = setting(
        None,
        'What determines the scale: the box\'s "height" or its "longer_side", which becomes '
        '`target_dist` x 368 pixels; or the "image", scaled as in the test phase. It is "height" '
        'for OpenPose\'s two bodies or if `target_dist` is given, and otherwise "image". '
        "A number is a fixed scale; the test phase then pads each image to a multiple of 32.",
    )
    target_dist: Positive | None = setting(
        None, "The instance's size in the input, as a fraction of 368 pixels; by default 0.6."
    )
    scale_prob: Probability = setting(1.0, "The probability of a random multiplier on the scale.")
    scale_min: Positive | None = setting(
        None,
        'The smallest multiplier; by default 0.5, 0.8 with `scale_by="image"`, '
        "or 0.9 at a fixed scale.",
    )
    scale_max: Positive | None = setting(
        None, 'The largest multiplier; by default 1.1, or 1.2 with `scale_by="image"`.'
    )
    max_rotate_degree: Degrees = setting(40.0, "The largest rotation in either direction.")
    center_perterb_max: Annotated[float, Field(ge=0, le=MAX_CROP_SIDE)] | None = setting(
        None,
        "The largest offset of the crop from the instance, in input pixels on each axis; by "
        'default 40, which `scale_by="image"` shrinks or enlarges with the crop; at a fixed scale, '
        "a quarter of the crop.",
    )
    flip_prob: Probability = setting(0.5, "The probability of a flip, which swaps left and right.")
    do_clahe: bool = setting(False, "Equalise the lightness of the full image by CLAHE.")
    clahe_tile_size: Annotated[float, Field(ge=1, le=256)] = setting(8.0, "CLAHE's tiles a side.")
    clahe_clip_limit: Annotated[float, Field(ge=0, le=1e6)] = setting(4.0, "CLAHE's clip limit.")
    gray: Annotated[int, Field(ge=0, le=1)] = setting(
        0, "1 puts the grey image in all three planes."
    )
    aug_way: Literal["rand", "table"] = setting(
        "rand", '"table" takes the angle and the flip from the files in `aug_table_dir`.'
    )
    num_total_augs: Annotated[int, Field(ge=1)] = setting(82, "The columns of those files.")
    aug_table_dir: FilePath | None = setting(None, "The directory of rotate_*.txt and flip_*.txt.")

    def __post_init__(self) -> None:
        low, high = self.scale_min or 0.5, self.scale_max or 1.3  # the widest defaults
        if low > high:
            raise ConfigError(f"scale_min ({low}) is above scale_max ({high}); set both, in order")
        if self.scale_by not in (None, *_INSTANCE_SCALES) and self.target_dist is not None:
            raise ConfigError(
                f"target_dist: does nothing with scale_by={self.scale_by!r}; remove one"
            )
        if (self.aug_way == "table") != (self.aug_table_dir is not None):
            raise ConfigError(
                'aug_way: "table" and aug_table_dir, which holds rotate_*.txt and flip_*.txt, '
                "go together; set both or neither"
            )


@settings_model
class PersonCropSettings(PersonSettings):
    test_view: Literal["letterbox", "own_size", "instance"] = setting(
        "letterbox",
        "What the test phase gives: each image fitted to the input, each image at its own size, "
        "or each instance as in the val phase.",
    )


def apply_scale_defaults[Model: PersonSettings](
    settings: Model, is_human: bool, **recipe: float
) -> Model:
    """`settings` with the defaults that follow from the skeleton. `recipe` replaces OpenPose's."""
    scale_by = settings.scale_by or ("height" if is_human or settings.target_dist else "image")
    defaults: dict[str, Any] = _DEFAULTS | recipe
    if scale_by not in _INSTANCE_SCALES:
        side = min(settings.crop_size)
        # At a fixed scale, a test image has instances anywhere, so they must not stay centered.
        offset = 40 * side / UNIT_HEIGHT if scale_by == "image" else side / 4
        defaults = {"scale_min": 0.8, "scale_max": 1.2, "center_perterb_max": offset}
    unset = {key: value for key, value in defaults.items() if getattr(settings, key) is None}
    scale_range = resolve_scale_range(settings, (defaults["scale_min"], defaults["scale_max"]))
    unset["scale_min"], unset["scale_max"] = scale_range
    return dataclasses.replace(settings, scale_by=scale_by, **unset)


class PersonParams(NamedTuple):
    scale: float = 1.0  # the multiplier
    degrees: float = 0.0
    offset: tuple[int, int] = (0, 0)
    flip: bool = False


def _to_geometry(letterbox: Letterbox, size: tuple[int, int]) -> BicubicGeometry:
    scale, (height, width), left, top = letterbox
    canvas = Window(left, top, left + width, top + height)
    return BicubicGeometry(scale, shift(left, top), canvas, size)


@kernel
def _compute_placement(
    size: tuple[int, int],
    resized: tuple[int, int],
    center: tuple[float, float],
    degrees: float,
    offset: tuple[int, int],
    flip: bool,
) -> tuple[Floats, tuple[int, int, int, int]]:
    """The `placement` and `canvas` of a `BicubicGeometry`. `center` is in the resized image."""
    (height, width), (x, y) = resized, center
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    # Corners are float32, as in OpenCV's RotatedRect: it decides the size at right angles.
    f = np.float32
    half_cos, half_sin = abs(f(cos / 2)), abs(f(sin / 2))
    min_x = f(width / 2) - half_sin * f(height) - half_cos * f(width)
    min_y = f(height / 2) - half_cos * f(height) - half_sin * f(width)
    box_width = math.ceil(f(width) - min_x) - math.floor(min_x) + 1
    box_height = math.ceil(f(height) - min_y) - math.floor(min_y) + 1
    x0 = (box_width - cos * width - sin * height) / 2
    y0 = (box_height + sin * width - cos * height) / 2
    left = size[1] // 2 - int(np.rint(f(cos * x + sin * y + x0 + offset[0])))
    top = size[0] // 2 - int(np.rint(f(cos * y - sin * x + y0 + offset[1])))
    x_row = cos, sin, x0 + left
    if flip:
        x_row = -cos, -sin, size[1] - 1 - x_row[2]
        left = size[1] - left - box_width
    return (*x_row, -sin, cos, y0 + top), (left, top, left + box_width, top + box_height)


class PersonCrop(Crop):
    """A sample is one instance, on grey, with the others around it, as in OpenPose.

    Its draws are scale, degrees, offset and flip.

    Example:
        >>> tpd.PersonCrop(crop_size=256, scale_by="longer_side", target_dist=0.5).size
        (256, 256)
    """

    settings_model = PersonCropSettings
    fixed_keys = (
        *("crop_size", "labels", "scale_by", "target_dist", "test_view", "gray", "do_clahe"),
        *("clahe_tile_size", "clahe_clip_limit", "aug_way", "num_total_augs", "aug_table_dir"),
    )
    fill = 128
    fit_hint = 'set scale_by="image" or "longer_side", lower target_dist, or raise crop_size'
    enlarge_hint = 'raise crop_size (with scale_by="image") or target_dist'
    scale_hint = 'set scale_by="image", or change target_dist or crop_size until they agree'
    settings: Any  # a PersonCropSettings whose defaults `bound` has filled in
    _tables: tuple[np.ndarray, np.ndarray] | None = None  # degrees and flips

    @takes_settings(PersonCropSettings)
    def __init__(self, settings: PersonCropSettings) -> None:
        self.settings = settings
        self.size = settings.crop_size
        self.flip_prob = 0.5 if settings.aug_way == "table" else settings.flip_prob

    def bound(self, context: CropContext) -> Self:
        crop = super().bound(context)
        source, phase = context[:2]
        is_human = source.skeleton is not None and is_openpose_skeleton(source.skeleton)
        settings = crop.settings = apply_scale_defaults(self.settings, is_human)
        crop.per_instance = phase != "test" or settings.test_view == "instance"
        crop.has_one_size = crop.per_instance or settings.test_view != "own_size"
        if isinstance(settings.scale_by, float):
            crop.has_one_size = crop.per_instance
            crop.fit_hint = "raise crop_size, or lower scale_by"
            crop.enlarge_hint = "raise scale_by"
        if settings.aug_table_dir is not None and phase == "train" and len(source):
            # An excerpt of a database keeps the record numbers of the full database.
            total = first.total if (first := source.record(0).metadata) else len(source)
            crop._tables = read_aug_tables(settings.aug_table_dir, settings.num_total_augs, total)
        return crop

    def params(self, record: Record, rng: Rng | None) -> PersonParams:
        if rng is None:
            return PersonParams()
        settings = self.settings
        is_scaled = rng.chance(settings.scale_prob)
        scale = rng.uniform(settings.scale_min, settings.scale_max) if is_scaled else 1.0
        jitter = settings.center_perterb_max
        offset = int(rng.uniform(-jitter, jitter)), int(rng.uniform(-jitter, jitter))
        if self._tables is not None:
            degrees, flip = self._read_tables(self._tables, record, rng.epoch)
        else:
            degrees = rng.uniform(-settings.max_rotate_degree, settings.max_rotate_degree)
            flip = rng.chance(self.flip_prob)
        if not len(record.instances.joints):  # a background image is cropped anywhere
            total_scale = scale * self._get_image_scale(record.size)
            y, x = (int(rng.uniform(-0.5, 0.5) * total_scale * side) for side in record.size)
            offset = x, y
        return PersonParams(scale, degrees, offset, flip)

    def view(self, record: Record, params: PersonParams) -> View:
        settings = self.settings
        is_corrected = settings.labels == "corrected"
        origin = record.origin if is_corrected else 1.0  # Caffe counts all coordinates from 1
        height, width = record.metadata[1:3] if record.metadata else record.size  # without padding
        if self.per_instance:
            geometry = self._compute_geometry(record, params, origin, (height, width))
        elif params != PersonParams():
            raise ConfigError("the test phase has no draws to replay; use phase='val'")
        elif isinstance(settings.scale_by, float):
            geometry = _to_geometry(*compute_padded_frame(record.size, settings.scale_by))
        else:
            size = self.size if self.has_one_size else record.size
            geometry = _to_geometry(compute_letterbox(record.size, size, round), size)
        scale, placement, _, size = geometry
        is_bicubic = self._resamples_as_reference
        # cv2.resize copies an image whose rounded size does not change, whatever the scale is.
        if (is_bicubic or not is_corrected) and get_resized_size(record.size, scale) == record.size:
            geometry = geometry._replace(scale=1.0)
            pixel_matrix = placement
        else:
            pixel_matrix = resize(scale, scale).then(placement)
        # Caffe multiplies joints by the scale, which is not quite where their pixels go.
        matrix = pixel_matrix if is_corrected else multiply(scale, scale).then(placement)
        if origin:
            matrix = shift(-origin, -origin).then(matrix)
        headroom = max(settings.scale_max, 1) / params.scale if self.context.phase == "train" else 1
        layer = self._make_layer(record, pixel_matrix, scale * max(headroom, 1))
        if is_bicubic or settings.do_clahe or settings.gray:
            clahe = int(settings.clahe_clip_limit), int(settings.clahe_tile_size)
            passes = CPMDataPasses(
                clahe if settings.do_clahe else None,
                bool(settings.gray),
                geometry if is_bicubic else None,
            )
            resample_mask = passes.resample_mask if is_bicubic else None
            layer = layer._replace(preprocess=passes, resample_mask=resample_mask)
        # Labelling tools clamp a joint to the far border itself, which Caffe treats as outside.
        end = origin + 1e-6 * is_corrected
        return View(matrix, size, (layer,), (origin, origin, width + end, height + end))

    def _compute_geometry(
        self, record: Record, params: PersonParams, origin: float, size: tuple[int, int]
    ) -> BicubicGeometry:
        x, y, instance_scale = self._locate_main_instance(record)
        if instance_scale is None:
            scale = params.scale * self._get_image_scale(size)
        else:
            scale = params.scale * self.settings.target_dist / instance_scale
        if not 1 / MAX_SCALE <= scale <= MAX_SCALE:
            raise DataError(
                f"a person of scale {instance_scale or 1:g} would be resized {scale:g}-fold, past "
                f"the limit of {MAX_SCALE:,} either way; check the annotation, target_dist and the "
                "multiplier"
            )
        scale = float(np.float32(scale))
        bias = (scale - 1) / 2 if self.settings.labels == "corrected" else 0.0
        center = (x - origin) * scale + bias, (y - origin) * scale + bias
        resized = get_resized_size(record.size, scale)
        placement, canvas = _compute_placement(
            self.size, resized, center, float(params.degrees), params.offset, params.flip
        )
        return BicubicGeometry(scale, Affine(*placement), Window(*canvas), self.size)

    def _get_image_scale(self, size: tuple[int, int]) -> float:
        """The scale where it does not depend on an instance."""
        if isinstance(scale_by := self.settings.scale_by, float):
            return scale_by
        return compute_letterbox(size, self.size, round).scale

    def _locate_main_instance(self, record: Record) -> tuple[float, float, float | None]:
        """Its center, and its size in units of 368 pixels; None if the scale does not follow it."""
        boxes = record.instances.boxes
        if boxes is None or not len(boxes):
            return record.size[1] / 2, record.size[0] / 2, None
        x1, y1, x2, y2 = boxes[0].tolist()
        if stored := record.metadata:
            x, y = stored.centres[0].tolist()
            scale = stored.scales.item(0)
        else:  # as precise as stored ones
            values = (x1 + x2) / 2, (y1 + y2) / 2, (y2 - y1) / UNIT_HEIGHT
            x, y, scale = np.array(values, np.float32).tolist()
        if self.settings.scale_by == "longer_side":
            scale *= max((x2 - x1) / (y2 - y1), 1)
        return x, y, scale if self.settings.scale_by in _INSTANCE_SCALES else None

    def _read_tables(
        self, tables: tuple[np.ndarray, np.ndarray], record: Record, epoch: int | None
    ) -> tuple[float, bool]:
        if epoch is None:
            raise ConfigError('aug_way: "table" needs the epoch; load the dataset with make_loader')
        number = record.metadata.number if record.metadata else -1
        if not 0 <= number < len(tables[0]):
            raise DataError(f"the tables have no row for record number {number}; build it again")
        degrees, flip = (table[number, epoch % self.settings.num_total_augs] for table in tables)
        return float(degrees), bool(flip and self.flip_prob)
