"""Draw joints, boxes and target maps over images. Pixels are (h, w, 3) BGR uint8 throughout."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..codecs.base import IMAGENET, PixelFormat
from ..codecs.centernet import CenterNetCodec
from ..codecs.cpm import CPMCodec
from ..core.errors import ConfigError
from ..datasets.description import Description
from ..datasets.pose import PoseDataset
from ..datasets.unlabelled import as_dataset
from ..images.reader import ImageReader
from ..images.settings import ImageSettings
from ..inference.decoders import convert_to_numpy
from ..skeleton.model import Skeleton
from ..skeleton.symmetry import get_side

type Color = tuple[int, int, int]

LEFT_COLOR = (255, 200, 40)
RIGHT_COLOR = (40, 140, 255)
CROP_COLOR = (230, 130, 190)
_MIDLINE_COLOR = (240, 240, 240)
_BOX_COLOR = (120, 230, 120)
_IGNORED_COLOR = (70, 50, 240)
_BORDER_COLOR = (20, 20, 20)
_FRACTION_BITS = 4  # of OpenCV's fixed-point subpixel coordinates
_MAX_COORDINATE = 2**14  # OpenCV's line drawing overflows not far beyond
_UNIT_RGB = PixelFormat("rgb", [0], 1)
_RECIPE_FORMATS = CenterNetCodec.pixel_format, CPMCodec.pixel_format, IMAGENET, _UNIT_RGB
_load_font = cache(ImageFont.load_default)


def draw_objects(
    pixels: np.ndarray | Tensor | str | os.PathLike[str],
    joints: Any = None,
    skeleton: Skeleton | PoseDataset | Description | None = None,
    *,
    boxes: Any = None,
    names: Sequence[str] = (),
) -> Image.Image:
    """Draw labels or predictions on an image. The left side is blue and the right orange.

    Args:
        pixels: an image file's path, a sample's (C, H, W) `data`, or (h, w, 3) BGR bytes such as
            `dataset.source_image(i)`. They are not modified.
        joints (default None): (objects, joints, 3) x, y and a score, drawn if above 0; or
            (objects, joints, 2). The first axis is optional for one object. An array or a tensor.
        skeleton (default None): defines the limbs and the sides. Pass the dataset or its
            `describe()` instead if that sets `color`, pixel scaling or `exif`.
        boxes (default None): (objects, 4) x1, y1, x2, y2.
        names (default none): a label for each box.

    Returns:
        A PIL image of the same size.

    Example:
        >>> dataset = tpd.TopDownDataset("demo/train.json")
        >>> inspection = dataset.inspect(0)
        >>> tpd.draw_objects(inspection.sample.data, inspection.joints, dataset).size
        (192, 256)
    """
    dataset: Any = None
    if not isinstance(skeleton, Skeleton | None):
        dataset = as_dataset(skeleton)
        skeleton = dataset.skeleton
    canvas = to_three_channels(_to_bgr_pixels(pixels, dataset)).copy()
    joints, boxes = (convert_to_numpy(x) if isinstance(x, Tensor) else x for x in (joints, boxes))
    line_width = max(1, round(max(canvas.shape[:2]) / 400))
    boxes = np.asarray([] if boxes is None else boxes, float).reshape(-1, 4)
    for box in boxes:
        draw_polygon(canvas, get_box_corners(box), _BOX_COLOR, line_width)
    if joints is not None and (points := np.asarray(joints, float)).size:
        for instance in points.reshape(-1, *points.shape[-2:]):
            _draw_instance(canvas, instance, skeleton, line_width)
    image = to_pil_image(canvas)
    for (x, y), name in zip(boxes[:, :2].clip(0, _MAX_COORDINATE), names, strict=False):
        draw_text(image, (x + 2, y + 1), name, 11 * line_width, _BOX_COLOR, border_width=1)
    return image


def get_box_corners(box: ArrayLike) -> np.ndarray:
    """Return the (4, 2) corners of the box x1, y1, x2, y2."""
    return np.asarray(box)[[[0, 1], [2, 1], [2, 3], [0, 3]]]


def draw_polygon(canvas: np.ndarray, points: np.ndarray, color: Color, width: int = 1) -> None:
    vertices = _to_fixed_point(points)
    cv2.polylines(canvas, [vertices], True, color, width, cv2.LINE_AA, _FRACTION_BITS)


def draw_text(
    image: Image.Image,
    position: tuple[float, float],
    text: str,
    size: int,
    color: Color,
    border_width: int = 0,
) -> float:
    """Draw `text` on one line, and return its width."""
    draw = ImageDraw.Draw(image)
    font = _load_font(size)
    text = " ".join(text.splitlines())
    draw.text(
        position, text, color[::-1], font, stroke_width=border_width, stroke_fill=_BORDER_COLOR
    )
    return draw.textlength(text, font)


def to_pil_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


def to_three_channels(pixels: np.ndarray) -> np.ndarray:
    pixels = np.atleast_3d(pixels)
    return np.ascontiguousarray(pixels[..., [0, 1, 2] if pixels.shape[2] >= 3 else [0, 0, 0]])


def stretch_contrast(values: np.ndarray) -> np.ndarray:
    """Map the range of `values` to uint8."""
    return np.rint(255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)


def overlay_heatmap(pixels: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """`heatmap` is (h, w), from 0 to 1."""
    colors = cv2.applyColorMap((heatmap.clip(0, 1) * 255).astype(np.uint8), cv2.COLORMAP_INFERNO)
    return _blend(_to_dim_gray(pixels), colors, 3 * heatmap)


def overlay_vectors(pixels: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """`vectors` is (h, w, 2). The hue shows their direction."""
    x, y = vectors.transpose(2, 0, 1)
    hue = (np.degrees(np.arctan2(y, x)) % 360 / 2).astype(np.uint8)
    hsv = cv2.merge([hue, np.full_like(hue, 190), np.full_like(hue, 255)])
    return _blend(_to_dim_gray(pixels), cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR), 0.9 * np.hypot(x, y))


def overlay_weights(pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Tint red where the (h, w) loss `weights` are below 1."""
    return _blend(pixels, np.array(_IGNORED_COLOR), 0.65 * (1 - weights))


def _get_joint_colors(skeleton: Skeleton) -> list[Color]:
    """Color by the side in a joint's name, or else by its position in a mirror pair."""
    side_colors = {"left": LEFT_COLOR, "right": RIGHT_COLOR}
    colors = dict.fromkeys(skeleton.joints, _MIDLINE_COLOR)
    for first, second in skeleton.mirror_pairs:
        colors |= {first: LEFT_COLOR, second: RIGHT_COLOR}
    return [side_colors.get(get_side(name) or "", color) for name, color in colors.items()]


def _to_bgr_pixels(image: Any, dataset: PoseDataset | None) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        reader = ImageReader(ImageSettings()) if dataset is None else dataset.pictures
        return reader.open(os.fspath(image)).pixels()
    array = np.asarray(convert_to_numpy(image))
    if array.dtype == np.uint8 and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        return array
    if array.ndim != 3 or len(array) not in (1, 2, 3, 4):
        raise ConfigError(
            "pixels must be a path, one sample's (C, H, W) data, or (h, w, 3) uint8; "
            f"got {array.dtype} of shape {array.shape}"
        )
    planes = np.nan_to_num(array[: 3 if len(array) > 2 else 1])  # without a center map
    if dataset is not None:
        return dataset.painter.pixels(planes)
    for color_order, mean, gain in _RECIPE_FORMATS:  # in order of increasing value range
        bgr = (planes[::-1] if color_order == "rgb" else planes).transpose(1, 2, 0)
        values = bgr / gain + np.array(mean)
        if -2 < values.min() <= values.max() < 257:  # float16 rounds past 0 and 255
            return values.round().clip(0, 255).astype(np.uint8)
    return stretch_contrast(bgr)


def _draw_instance(
    canvas: np.ndarray, joints: np.ndarray, skeleton: Skeleton | None, width: int
) -> None:
    is_visible = np.isfinite(joints).all(1) & (joints[:, 2:] > 0).all(1)
    points = _to_fixed_point(joints[:, :2]).tolist()
    colors = _get_joint_colors(skeleton) if skeleton else [_MIDLINE_COLOR] * len(points)
    style = cv2.LINE_AA, _FRACTION_BITS
    for start, end in skeleton.drawn_limbs if skeleton else ():
        if is_visible[start] and is_visible[end]:
            side_colors = {colors[start], colors[end]} - {_MIDLINE_COLOR}
            color = side_colors.pop() if len(side_colors) == 1 else _MIDLINE_COLOR
            cv2.line(canvas, points[start], points[end], _BORDER_COLOR, width + 1, *style)
            cv2.line(canvas, points[start], points[end], color, width, *style)
    for joint in np.flatnonzero(is_visible):
        for radius, color in ((width + 1.5, _BORDER_COLOR), (width + 0.6, colors[joint])):
            cv2.circle(canvas, points[joint], round(radius * 2**_FRACTION_BITS), color, -1, *style)


def _to_fixed_point(points: np.ndarray) -> np.ndarray:
    points = np.nan_to_num(points).clip(-_MAX_COORDINATE, _MAX_COORDINATE)
    return np.rint(points * 2**_FRACTION_BITS).astype(np.int32)


def _to_dim_gray(pixels: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)[..., None] * 0.45


def _blend(background: np.ndarray, foreground: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    opacity = opacity.clip(0, 1)[..., None]
    return (background * (1 - opacity) + foreground * opacity).round().astype(np.uint8)
