"""The `BatchPlan`: everything that is decided about a batch before a pixel is decoded.

Sources, crops and codecs produce it, in float64 and with all randomness drawn. A renderer only
warps its layers, applies its color steps and rasterizes its primitives.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.affine import Affine, Window
from ..core.errors import DataError
from ..images.reader import ImageReader, ImageRef, LazyImage
from ..samples import Field

# On each axis, an image covers clip(0.5 + edge x depth, 0, 1) of an output pixel, where depth is
# the distance in source pixels from the sampled point to the image's border, negative outside.
SOFT_EDGE = 1.0  # the outermost pixels fade into the fill, as in cv2.warpAffine
HARD_EDGE = 4096.0  # they extend to the image's border, as in cv2.resize
MAX_ROTATED_EDGE = 8.0  # at a border off the pixel grid, more would amplify float32's rounding

CAFFE_CUTOFF = 4.6052  # the exponent at which a Gaussian has fallen to 1% of its peak
NO_CUTOFF = 24.0  # below float32's resolution relative to the peak
LIMB_HALF_WIDTH = 1.0  # in cells
LUMA_WEIGHTS = (0.114, 0.587, 0.299)  # of blue, green and red
GAUSSIAN_COLUMN_COUNT = 11
SEGMENT_COLUMN_COUNT = 6
ADJUST_HSV, SCALE_LEVELS, ERASE, ROUND = range(1, 5)  # the operations of `BatchPlan.color_steps`
NO_COLOR_STEPS = np.empty((0, 6), np.float32)

# Given an image and its `Layer`, returns the warp's input: (h, w, C) pixels and their matrix.
Preprocess = Callable[[LazyImage, Any, ImageReader], tuple[np.ndarray, Affine]]


class LazyMask(NamedTuple):
    """A mask that is read only if a codec needs loss weights."""

    read: Callable[[], np.ndarray | None]  # (h, w) bytes: 255 learn, 0 ignore; None if all 255
    identity: Callable[[], bytes] | None = None  # its cache key; None disables caching
    name: str = "the mask"


class Layer(NamedTuple):
    """One BGR image in one sample.

    A sample's pixel is fill + the sum over its layers of weight x coverage x (pixel - fill).
    """

    image: ImageRef
    image_size: tuple[int, int]  # (height, width); a file of another size is an error
    opened_image: LazyImage | None  # set if planning had to open `image`
    mask: LazyMask | None  # of `image_size`, and moved by the same matrix
    matrix: Affine  # from the image to the sample
    fill: float = 0.0  # the same for all layers of a sample
    max_scale: float = 1.0  # over all draws; at 1/4 or less, a JPEG is decoded at a reduced size
    edge: float = SOFT_EDGE
    window: Window | None = None  # crops the image first; beyond the image it holds the fill
    bounds: Window | None = None  # the destination rectangle; None for the whole sample
    weight: float = 1.0
    preprocess: Preprocess | None = None  # Caffe's passes or CLAHE; always runs on the CPU
    # Replaces the warp of the mask: fills an (h, w) plane, given (h, w, 1) bytes and the stride.
    resample_mask: Callable[[np.ndarray, np.ndarray, int], None] | None = None

    def open_image(self, reader: ImageReader) -> LazyImage:
        return self.opened_image or reader.open(self.image, self.image_size)


class InputFormat(NamedTuple):
    """How pixel values become the image channels of `data`."""

    color: str  # "bgr" keeps the channels of a layer, "rgb" reverses them, "gray" takes their luma
    normalization: np.ndarray  # (2, C) float32 in the order of `data`: (pixel - row 0) x row 1
    is_8_bit: bool  # whether bytes and `normalization` represent all of `data`

    def reorder(self, planes: np.ndarray) -> np.ndarray:
        """Convert (C, ...) `planes` between the order of a layer and that of `data`."""
        return planes[::-1] if self.color == "rgb" else planes

    def pixels(self, data: np.ndarray) -> np.ndarray:
        """Convert (C, H, W) `data` back to (H, W, C) BGR bytes, for display."""
        mean, factor = self.normalization[..., None, None]
        planes = self.reorder(data / factor + mean).round().clip(0, 255)
        planes = planes.repeat(3, 0) if self.color == "gray" else planes
        return np.ascontiguousarray(planes.transpose(1, 2, 0), np.uint8)


class GaussianMaps(NamedTuple):
    """Channels of `field` that are 0 except for Gaussians. A (C, W) field has planes of one row.

    `table` has a row for each Gaussian, sorted by sample and channel: sample, channel (from
    `first_channel`), x, y, sigma, left, top, right, bottom, cutoff, peak. A cell from (left, top)
    up to but excluding (right, bottom), which may be infinite, gets peak x exp(-e) if
    e = distance^2 / (2 sigma^2) <= cutoff. Lengths are in cells.
    """

    field: str
    first_channel: int
    channel_count: int
    table: np.ndarray
    is_additive: bool = False  # merge by a sum clipped at 1, in place of the maximum
    has_background: bool = False  # the next channel gets 1 - the maximum over these channels


class AffinityFields(NamedTuple):
    """Pairs of channels of `field` that are 0 except for the unit vectors of segments.

    `table` has a row for each segment, sorted by sample and limb: sample, limb, x0, y0, x1, y1, in
    cells and of nonzero length. On each axis it covers cells from floor(min - 0.5) up to but
    excluding floor(max + 1.5), within `LIMB_HALF_WIDTH` of its line; a later segment overwrites.
    """

    field: str
    first_channel: int
    limb_count: int
    table: np.ndarray
    # Cover all cells within `LIMB_HALF_WIDTH` of the segment itself, and average overlaps.
    is_averaged: bool


class ScatteredValues(NamedTuple):
    """A (C, h, w) `field` that is 0 except in some cells."""

    field: str
    cells: np.ndarray  # (N, 3) int64 sample, y and x, without duplicates
    values: np.ndarray  # (N, C)


class MaskWeights(NamedTuple):
    """The first channels of `field`: the mask of the sample's layers / 255, times a factor."""

    field: str
    stride: int
    factors: np.ndarray  # (samples, channels) float32


class FinishedArray(NamedTuple):
    """A `field` that needs no rendering. The batch may use `values` without a copy."""

    field: str
    values: np.ndarray  # (samples, ...) of the field's shape and dtype


Target = GaussianMaps | AffinityFields | ScatteredValues | MaskWeights | FinishedArray


class BatchPlan(NamedTuple):
    """Samples of one dataset and one size. Each list has an entry for each sample.

    `color_steps` is (samples, steps, 6) float32. Its rows (operation, a, b, c, d, e) apply in order
    to the unrounded warped pixels, fill included, and each clips them to 0..255:

    - 0 does nothing.
    - `ADJUST_HSV`: hue += a, in circles; value = V d + e; saturation = b C / max(V, 1) +
      c min(C, 1), for the largest channel V and the chroma C, so it is continuous at grey.
    - `SCALE_LEVELS`: pixel = (pixel + a) b.
    - `ERASE`: pixels with a <= x < c and b <= y < d become e.
    - `ROUND`: pixel = floor(pixel + 0.5). It is always a sample's only step.
    """

    fields: dict[str, Field]  # the tensors of one sample, with "data" first
    reader: ImageReader
    input_format: InputFormat
    layers: list[Sequence[Layer]]
    # Applied on the CPU to the warped (H, W, C) RGB bytes, which it may modify.
    pixel_transforms: list[Callable[[np.ndarray], np.ndarray] | None]
    means: list[Layer | None]  # subtracted after `pixel_transforms`, before the normalization
    targets: list[Target]
    color_steps: np.ndarray | None = None


class RenderError(Exception):
    """A `DataError` in one sample of a plan. The dataset raises it with the sample's location."""

    def __init__(self, sample: int, error: DataError) -> None:
        super().__init__(sample, error)
        self.sample = sample
        self.error = error
