"""The `Crop` base class: it chooses the samples, and each one's random parameters and matrix."""

import copy
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from ..core.affine import Affine, shift
from ..core.rng import Rng
from ..core.settings.configurable import Configurable
from ..core.settings.model import get_keys
from ..rendering.plan import Layer
from ..sources.base import Instances, Record, Source

Bounds = tuple[float, float, float, float]  # left, top, right, bottom
Multiplier = Annotated[float, Field(ge=0.01, le=100)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Fill = Annotated[int, Field(ge=0, le=255)]
Labels = Literal["caffe", "corrected"]
LABELS_DESCRIPTION = (
    '"caffe" positions labels as the Caffe layer does, slightly off their pixels; "corrected" '
    "moves labels and pixels by one matrix."
)
FIXED_SCALE_RANGE = (0.9, 1.1)  # the default random multipliers if `scale_by` is a number
UNBOUNDED = (-np.inf, -np.inf, np.inf, np.inf)


class Tile(NamedTuple):
    """The labels of one image in a mosaic."""

    instances: Instances
    matrix: Affine  # from the annotations' coordinates to the input
    bounds: Bounds  # in the annotations; boxes and joints are cut to it
    # An instance is dropped unless its box, clipped to the input, exceeds both of these:
    min_side: float  # in input pixels
    min_area_fraction: float  # of its scaled area before that clipping


class View(NamedTuple):
    """The geometry of one sample."""

    matrix: Affine  # from the annotations' coordinates to the input
    size: tuple[int, int]  # of the input
    layers: tuple[Layer, ...]  # the images that it shows
    joint_bounds: Bounds = UNBOUNDED  # in the annotations; joints outside are not labelled
    box_bounds: Bounds | None = None  # in the input; boxes are clipped to it, or dropped
    clips_boxes: bool = True  # if false, a box stays whole while its center is within the bounds
    tiles: tuple[Tile, ...] = ()  # if there are any, they replace the record's instances


class CropContext(NamedTuple):
    """What a dataset tells its copy of a crop."""

    source: Source
    phase: str
    resample: str
    allows_flips: bool  # false if it is unknown which joints swap sides
    aligns_corners: bool  # whether the codec's corner cells lie on the corner pixels


class Crop(Configurable):
    """What one sample is, its random parameters, and its matrix.

    A custom crop sets `size`, and defines `params` and `matrix`. If the matrix mirrors the image,
    the dataset swaps left and right joints, and classes such as `left_hand` and `right_hand`.

    Attributes:
        size: the input's (height, width).
        per_instance: whether a sample is one labelled instance, rather than one image.
        fill: the grey level outside the image.
        flip_prob: how often training flips. Above 0, the skeleton's pairs are checked.

    Example:
        >>> class Corner(tpd.Crop):
        ...     size = (64, 64)
        ...     class Params(typing.NamedTuple):
        ...         left: int = 0
        ...     def params(self, record, rng):
        ...         return self.Params(rng.up_to(8) if rng else 0)
        ...     def matrix(self, record, params):
        ...         return [[1, 0, -params.left], [0, 1, 0]]
    """

    size: tuple[int, int]
    per_instance = False
    fill = 0
    flip_prob = 0.0
    is_top_down = False  # whether `meta` also names the instance and its box's score
    aligns_corners = False  # whether the edges of its region lie on the corner pixels, as in UDP
    has_one_size = True  # false if a sample has its image's size
    has_partners = False  # whether its settings can make a sample show other samples' images
    context: CropContext  # set by `bound`
    # Inference or the targets depend on these settings, so a loader's schedule cannot change them.
    fixed_keys: ClassVar[tuple[str, ...]] = ("crop_size", "labels", "scale_by")
    # What `check` tells the user to set:
    fit_hint = "use a crop that shows more of the image"
    enlarge_hint = "raise crop_size"
    scale_hint = "bring the random scale nearer to 1"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "matrix" in vars(cls) and "view" not in vars(cls) and cls.view is not Crop.view:
            raise TypeError(
                f"{cls.__name__}: its base class computes the matrix in `view`, so this `matrix` "
                "would not be used; derive from tpd.Crop, and call the other crop from there"
            )

    def items(self, source: Source) -> np.ndarray:
        """(samples, 2): each one's record, and the instance that goes first in it, or 0."""
        if self.per_instance:
            return source.labelled_instances()
        return np.c_[np.arange(len(source)), np.zeros(len(source), np.int64)]

    def params(self, record: Record, rng: Rng | None) -> Any:
        """A named tuple of builtin values, which `replay` takes back by name.

        They come from `rng` in training. Otherwise `rng` is None, and they have no randomness.
        """
        raise NotImplementedError

    def matrix(self, record: Record, params: Any) -> Affine | np.ndarray:
        """The 2 x 3 matrix from the image to the input. Pixel centers are integers."""
        if type(self).view is Crop.view:
            raise NotImplementedError
        return self.view(record, params).matrix

    def bound(self, context: CropContext) -> Self:
        """The copy that one dataset uses. A subclass may derive defaults from `context.source`."""
        crop = copy.copy(self)
        crop.context = context
        if not context.allows_flips:
            crop.flip_prob = 0.0
        return crop

    def get_augmentation_keys(self) -> list[str]:
        keys = get_keys(self.settings_model) if self.settings_model else ()
        return [key for key in keys if key not in self.fixed_keys]

    def replace_settings(self, changes: dict[str, Any]) -> Self:
        """A copy with `changes` to its settings. It must be bound again."""
        crop = copy.copy(self)
        # A subclass's constructor may take other arguments.
        base: Any = next(cls for cls in type(self).__mro__ if vars(cls).get("settings_model"))
        keywords = {key: getattr(self.settings, key) for key in get_keys(self.settings)}
        base.__init__(crop, **keywords | changes)
        return crop

    def prepared(self, record: Record, i: int, n: int, has_boxes: bool) -> Record:
        """Record `i`, whose instance `n` is first, adjusted for this crop.

        `has_boxes` is false if the source gave none, so that they were derived from the joints.
        """
        return record

    def view(self, record: Record, params: Any) -> View:
        """The sample's matrix, size and image layers."""
        matrix = self.matrix(record, params)
        if not isinstance(matrix, Affine):
            matrix = Affine.from_array(matrix)
        origin = record.origin
        pixel_matrix = shift(origin, origin).then(matrix) if origin else matrix
        return View(matrix, self.size, (self._plan_layer(record, pixel_matrix),))

    @property
    def max_image_count(self) -> int:
        """The most images in one sample."""
        return 1

    def get_partner_indices(self, params: Any) -> tuple[int, ...]:
        """The other samples whose images this one shows."""
        return ()

    def compose_view(self, records: Sequence[Record], params: Any) -> View:
        """`view` for the sample's record followed by those of its partners."""
        return self.view(records[0], params)

    @property
    def _resamples_as_reference(self) -> bool:
        """Whether to run the pixel passes of Caffe or mmpose instead of one warp."""
        return self.context.resample == "caffe"

    def _plan_layer(self, record: Record, matrix: Affine) -> Layer:
        """The one layer of the default `view`."""
        return self._make_layer(record, matrix, matrix.max_scale)

    def _make_layer(
        self, record: Record, matrix: Affine, max_scale: float, **options: Any
    ) -> Layer:
        return Layer(
            record.image, record.size, record.opened_image, record.mask, matrix, self.fill,
            max_scale, **options,
        )  # fmt: skip


def resolve_scale_range(settings: Any, default: tuple[float, float]) -> tuple[float, float]:
    """`scale_min` and `scale_max`. A missing end takes its default, but not past the other."""
    low, high = FIXED_SCALE_RANGE if isinstance(settings.scale_by, float) else default
    return (
        settings.scale_min or min(low, settings.scale_max or low),
        settings.scale_max or max(high, settings.scale_min or high),
    )


def to_label_matrix(record: Record, pixel_matrix: Affine) -> Affine:
    """The matrix that moves a record's labels with their pixels."""
    origin = record.origin
    return shift(-origin, -origin).then(pixel_matrix) if origin else pixel_matrix
