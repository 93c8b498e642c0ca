"""DataHeatmap's crop: flip, crop a square, rotate the square, resize it."""

from typing import NamedTuple

from ..caffe.resampling.passes import DataHeatmapPasses
from ..core.affine import IDENTITY, Window, mirror, multiply, resize, rotate, shift
from ..core.errors import ConfigError
from ..core.rng import Rng
from ..core.settings.model import Degrees, Side, setting, settings_model
from ..core.settings.validation import takes_settings
from ..rendering.plan import HARD_EDGE, SOFT_EDGE
from ..sources.base import Record
from .base import LABELS_DESCRIPTION, Crop, Labels, View, to_label_matrix


@settings_model
class SquareSettings:
    cropsize: Side = setting(248, "The square's side, in the image's pixels.")
    outsize: Side = setting(256, "The input's side, which the square is resized to.")
    labels: Labels = setting("corrected", LABELS_DESCRIPTION)
    random_crop: bool = setting(True, "Flip, crop and rotate at random; if false, crop the middle.")
    angle_max: Degrees = setting(40.0, "The largest rotation in either direction, in degrees.")
    segmentation: bool = setting(
        False,
        "Blacken the pixels where `<root_img_dir>/segs/<path>`, read as grey, exceeds 40. Lines "
        "with no such file are skipped, with a warning.",
    )


class SquareParams(NamedTuple):
    flip: bool = False
    crop: tuple[int, int] = (0, 0)  # the corner, in the flipped image
    degrees: float = 0.0


class SquareCrop(Crop):
    """A sample is one instance, in a square around its box or, with no box, anywhere."""

    settings_model = SquareSettings
    fixed_keys = ("cropsize", "outsize", "labels", "segmentation")
    per_instance = True
    fit_hint = "raise cropsize"
    enlarge_hint = "raise outsize, label_width and label_height"
    settings: SquareSettings

    @takes_settings(SquareSettings)
    def __init__(self, settings: SquareSettings) -> None:
        self.settings = settings
        self.size = (settings.outsize, settings.outsize)
        self.flip_prob = 0.5 * settings.random_crop

    def params(self, record: Record, rng: Rng | None) -> SquareParams:
        max_x, max_y = self._get_max_corner(record)
        left, right = self._get_corner_range(record, 0, max_x)
        top, bottom = self._get_corner_range(record, 1, max_y)
        if rng is None or not self.settings.random_crop:
            return SquareParams(crop=((left + right) // 2, (top + bottom) // 2))
        x, y = rng.up_to(right - left), rng.up_to(bottom - top)
        flip = rng.chance(self.flip_prob)
        corner = (max_x - right if flip else left) + x, top + y
        angle_max = self.settings.angle_max
        return SquareParams(flip, corner, rng.uniform(-angle_max, angle_max))

    def view(self, record: Record, params: SquareParams) -> View:
        settings = self.settings
        side = settings.cropsize
        max_x, max_y = self._get_max_corner(record)
        validate_corner(params.crop, max_x, max_y)
        x, top = params.crop
        left = max_x - x if params.flip else x
        scale = settings.outsize / side
        rotation = rotate(params.degrees, side // 2, side // 2)
        flip = mirror(side - 1) if params.flip else IDENTITY
        pixel_matrix = shift(-left, -top).then(flip.then(rotation).then(resize(scale, scale)))
        # Without rotation, the square's edge is the input's, and a resize does not fade there.
        edge = SOFT_EDGE if params.degrees else HARD_EDGE
        window = Window(left, top, left + side, top + side)
        layer = self._make_layer(record, pixel_matrix, scale, edge=edge, window=window)
        if self._resamples_as_reference or settings.segmentation:
            size = self.size if self._resamples_as_reference else None
            passes = DataHeatmapPasses(settings.segmentation, size, params.flip, rotation)
            layer = layer._replace(preprocess=passes)
        if settings.labels == "corrected":
            return View(to_label_matrix(record, pixel_matrix), self.size, (layer,))
        # Caffe flips joints one pixel further than their pixels, and scales them about (0, 0).
        flip = mirror(max_x + side) if params.flip else IDENTITY
        matrix = flip.then(shift(-x, -top)).then(rotation).then(multiply(scale, scale))
        return View(matrix, self.size, (layer,))

    def _get_corner_range(self, record: Record, axis: int, limit: int) -> tuple[int, int]:
        """The smallest and largest corner of the square on an axis: around the box, if any."""
        boxes = record.instances.boxes
        if boxes is None or not len(boxes):  # a list's images are already cropped to their person
            return 0, limit
        start, end = boxes[0, axis::2].tolist()
        corners = [min(max(round(x), 0), limit) for x in (start, end - self.settings.cropsize)]
        return min(corners), max(corners)

    def _get_max_corner(self, record: Record) -> tuple[int, int]:
        height, width = record.size
        return max(width - self.settings.cropsize, 0), max(height - self.settings.cropsize, 0)


def validate_corner(corner: tuple[int, int], max_x: int, max_y: int) -> None:
    if not (0 <= corner[0] <= max_x and 0 <= corner[1] <= max_y):
        raise ConfigError(f"crop: must be from (0, 0) to ({max_x}, {max_y}); got {corner}")
