"""`preview`: a contact sheet of samples, which replaces Caffe's `visualize`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image

from ..annotations.settings import AnnotationsLike
from ..core.affine import IDENTITY, Affine, resize
from ..core.errors import ConfigError
from ..core.limits import MAX_IMAGE_PIXELS
from ..core.rng import derive_seed
from ..crops.base import View
from ..datasets.base import BaseDataset
from ..datasets.pose import PoseDataset
from ..experiment import Experiment
from ..experiment.overrides import Overrides
from ..loading.batching import Request, SamplePlan, plan_sample
from ..loading.dataset import Inspection, PlannedDataset, inspect_request
from ..skeleton.model import Skeleton
from . import drawing
from .factory import get_split_factories
from .output import stage_file

type Panels = dict[str, Image.Image]  # by title

_BACKGROUND_RGB = (24, 26, 30)
_TITLE_COLOR = (235, 235, 235)
_CAPTION_COLOR = (165, 160, 155)
_PADDING = 6
_TITLE_HEIGHT = 26
_CAPTION_LINE_HEIGHT = 16
_CAPTION_HEIGHT = 2 * _CAPTION_LINE_HEIGHT + _PADDING
_MAX_PANELS_PER_ROW = 6
_MIN_PANEL_SIZE = 32
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_SOFTWARE_TAG = "torchpose-data preview"  # the EXIF value that identifies a replaceable file
_OVERLAY_STYLES = {
    "heat": (drawing.overlay_heatmap, cv2.INTER_CUBIC),
    "field": (drawing.overlay_vectors, cv2.INTER_NEAREST),
    "weights": (drawing.overlay_weights, cv2.INTER_NEAREST),
}


def preview(
    source: AnnotationsLike | Experiment | BaseDataset[Any],
    overrides: Overrides = (),
    *,
    samples: int | Sequence[int] = 6,
    seed: int = 0,
    size: int = 256,
    split: str | None = None,
    images: str | Path | None = None,
    masks: str | Path | None = None,
    skeleton: str | Path | Skeleton | None = None,
) -> Image.Image:
    """Draw a contact sheet with the source image, the input and the targets of some samples.

    Args:
        source: a dataset, an experiment or its file, or any source that a dataset reads.
        overrides: settings to change, as `["stride=4"]` or `{"stride": 4}`. Default: none.
        samples: the number to choose at random, or their indices. Default: 6.
        seed: seeds the choice and the augmentation; torch's generator is not used. Default: 0.
        size: the longer side of a panel, in pixels. Default: 256.
        split: the split to show. Default: `train`, or the first.
        images: the base directory of image names. Default: the source's.
        masks: the mask directory of OpenPose JSON. Default: the source's.
        skeleton: a preset's name, a YAML file or a `Skeleton`. Default: the source's.

    Returns:
        An RGB PIL image, which a notebook displays.

    Example:
        >>> tpd.preview("demo/val.json", samples=2).mode
        'RGB'
    """
    paths = {"images": images, "masks": masks, "skeleton": skeleton}
    dataset = next(iter(get_split_factories(source, overrides, split, **paths).values()))()
    indices = _choose_indices(samples, len(dataset), seed)
    if size < _MIN_PANEL_SIZE or len(indices) * _MAX_PANELS_PER_ROW * size**2 > MAX_IMAGE_PIXELS:
        raise ConfigError(
            f"size must be >= {_MIN_PANEL_SIZE}, and the sheet <= {MAX_IMAGE_PIXELS:,} pixels; "
            f"got {len(indices):,} samples at size={size}"
        )
    entries: list[tuple[Sequence[str], Panels]] = []
    for position, index in enumerate(indices):  # a repeated index gets another augmentation
        request = Request(dataset, index, derive_seed(seed, position, index), epoch=0)
        inspection = inspect_request(request)
        panels = draw_panels(request, inspection, size)
        entries.append((format_caption(dataset, index, inspection), panels))
    has_sides = dataset.skeleton is not None and bool(dataset.skeleton.mirror_pairs)
    return _compose_sheet(entries, has_sides)


def save_preview(sheet: Image.Image, path: str | Path, *, overwrite: bool = False) -> None:
    """Save a sheet with an EXIF tag that lets the next sheet replace it.

    Args:
        sheet: the result of `preview`.
        path: a .png, .jpg or .webp file. An earlier sheet is replaced, and no other file ever is.
        overwrite: accepted as by the other tools; an earlier sheet does not need it.

    Returns:
        Nothing.

    Example:
        >>> tpd.save_preview(tpd.preview("demo/val.json", samples=2), "sheet.png")
    """
    path = Path(path).expanduser()
    if path.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"path must end in one of {', '.join(_SUFFIXES)}; got {path}")
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _SOFTWARE_TAG
    overwrite = overwrite or _is_sheet(path)
    with stage_file(path, overwrite=overwrite, is_previous_output=_is_sheet) as staged:
        image_format = Image.registered_extensions()[path.suffix.lower()]
        sheet.save(staged, image_format, exif=exif, quality=92)


def _is_sheet(path: Path) -> bool:
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        return image.getexif().get(ExifTags.Base.Software) == _SOFTWARE_TAG
    return False


def _choose_indices(samples: int | Sequence[int], length: int, seed: int) -> list[int]:
    indices = samples
    if isinstance(indices, int):
        rng = np.random.default_rng(derive_seed(seed))
        indices = sorted(rng.choice(length, min(max(indices, 0), length), replace=False).tolist())
    if not len(indices) or not all(-length <= index < length for index in indices):
        raise ConfigError(
            f"samples must be a count >= 1 or indices from 0 to {length - 1}; got {samples!r:.80}"
        )
    return [int(index) % length for index in indices]


def format_caption(
    dataset: PlannedDataset[Any], index: int, inspection: Inspection
) -> tuple[str, str]:
    """Return two lines: the sample's location, and its scalar targets and random parameters."""
    tensors = inspection.sample._asdict()
    parts = [f"{name} {tensor.item()}" for name, tensor in tensors.items() if tensor.ndim == 0]
    for name, value in inspection.draws.items():
        if value is True:
            parts.append(name)
        elif name != "augment_seed" and (isinstance(value, str) or np.any(value)):
            parts.append(f"{name} {_format_value(value)}")
    return f"[{index}] {dataset.where(index).rpartition(', ')[2]}", "    ".join(parts)


def _format_value(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_format_value, value))})"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def draw_panels(request: Request, inspection: Inspection, size: int) -> Panels:
    """Draw the panels of the request's `inspection`, each with a longer side of `size`."""
    dataset: Any = request.dataset
    sample = inspection.sample
    source_pixels, source_to_panel = _resize_to_fit(dataset.source_image(request.position), size)
    pixels, input_to_panel = _resize_to_fit(_denormalize_input(dataset, sample.data.numpy()), size)
    height, width = sample.data.shape[1:]
    input_corners = drawing.get_box_corners([-0.5, -0.5, width - 0.5, height - 0.5])
    outline = Affine(*inspection.matrix.flat).inverse().then(source_to_panel).points(input_corners)
    outline += 1.5 * np.sign(outline - outline.mean(0))  # outside the panel for a full-image crop
    drawing.draw_polygon(source_pixels, outline, drawing.CROP_COLOR)
    if not isinstance(dataset, PoseDataset):
        panels = {"source": source_pixels, "input": pixels}
        return {title: drawing.to_pil_image(panel) for title, panel in panels.items()}
    plan = plan_sample(request)
    source_plan = replace(plan, view=View(IDENTITY, plan.view.size, ()))
    return {
        "source": _draw_labels(dataset, source_plan, source_pixels, source_to_panel),
        "input": _draw_labels(dataset, plan, pixels, input_to_panel),
        **dict(_draw_targets(dataset, sample, pixels, input_to_panel)),
    }


def _draw_labels(
    dataset: PoseDataset, plan: SamplePlan, pixels: np.ndarray, view_to_panel: Affine
) -> Image.Image:
    """Draw the joints, boxes and class names of the instances in the plan's view."""
    joints, boxes, classes, _ = dataset.transform_instances([plan])
    joints[..., :2] = view_to_panel.points(joints[..., :2])
    corners = None if boxes is None else view_to_panel.points(boxes.reshape(-1, 2, 2))
    names = [dataset.class_names[i] for i in classes] if len(dataset.class_names) > 1 else []
    return drawing.draw_objects(pixels, joints, dataset.skeleton, boxes=corners, names=names)


def _denormalize_input(dataset: PlannedDataset[Any], data: np.ndarray) -> np.ndarray:
    channel_count = dataset.painter.normalization.shape[1]  # of the image; a codec may add more
    if dataset.painter.is_8_bit or len(data) > channel_count:
        return dataset.painter.pixels(data[:channel_count])
    # No single scale inverts float data or the subtraction of a mean image.
    return drawing.stretch_contrast(dataset.painter.reorder(data).transpose(1, 2, 0))


def _resize_to_fit(pixels: np.ndarray, size: int) -> tuple[np.ndarray, Affine]:
    height, width = pixels.shape[:2]
    scale = size / max(height, width)
    new_size = max(round(width * scale), 1), max(round(height * scale), 1)
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    resized = cv2.resize(drawing.to_three_channels(pixels), new_size, interpolation=interpolation)
    return resized, resize(new_size[0] / width, new_size[1] / height)


def _draw_targets(
    dataset: PoseDataset, sample: Any, pixels: np.ndarray, input_to_panel: Affine
) -> Iterator[tuple[str, Image.Image]]:
    """Yield the title and the panel of each overlay of the dataset's codec."""
    height, width = sample.data.shape[1:]
    arrays = {name: tensor.numpy() for name, tensor in sample._asdict().items()}
    for title, (values, style) in dataset.codec.overlays(arrays).items():
        draw_overlay, interpolation = _OVERLAY_STYLES[style]
        rows, columns = values.shape[:2]
        input_to_cells = dataset.codec.cell_matrix or resize(columns / width, rows / height)
        upscaled = cv2.warpAffine(
            np.ascontiguousarray(values, np.float32),
            input_to_cells.inverse().then(input_to_panel).to_array(),
            pixels.shape[1::-1],
            flags=interpolation,
            borderMode=cv2.BORDER_REPLICATE,
        )
        yield title, drawing.to_pil_image(draw_overlay(pixels, upscaled))


def _compose_sheet(entries: list[tuple[Sequence[str], Panels]], has_sides: bool) -> Image.Image:
    """Lay out each sample's caption and panels. Samples with few panels share a row."""
    widths: dict[str, int] = {}
    for _, panels in entries:
        widths |= {title: max(p.width, widths.get(title, 0)) for title, p in panels.items()}
    caption_width = sum(widths.values()) + len(widths) * _PADDING
    entry_width = caption_width + 2 * _PADDING
    rows = list(batched(entries, max(_MAX_PANELS_PER_ROW // len(widths), 1)))
    heights = [max(p.height for _, panels in row for p in panels.values()) for row in rows]
    tops = np.cumsum([_TITLE_HEIGHT, *np.add(heights, _CAPTION_HEIGHT)]).tolist()
    sheet = Image.new("RGB", (len(rows[0]) * entry_width - _PADDING, tops[-1]), _BACKGROUND_RGB)
    for row, top, height in zip(rows, tops, heights, strict=False):
        for column, (caption, panels) in enumerate(row):
            left = column * entry_width + _PADDING
            strip = Image.new("RGB", (caption_width, _CAPTION_HEIGHT), _BACKGROUND_RGB)
            for number, line in enumerate(caption):  # clipped to the strip
                position = 0, 2 + number * _CAPTION_LINE_HEIGHT
                drawing.draw_text(strip, position, line, 12, _CAPTION_COLOR)
            sheet.paste(strip, (left, top + height))
            for title, width in widths.items():
                if row is rows[0]:
                    _draw_title(sheet, left, title, has_legend=has_sides and title == "input")
                if panel := panels.get(title):
                    x = left + (width - panel.width) // 2
                    sheet.paste(panel, (x, top + (height - panel.height) // 2))
                left += width + _PADDING
    return sheet


def _draw_title(sheet: Image.Image, x: float, title: str, has_legend: bool) -> None:
    legend = [("left", drawing.LEFT_COLOR), ("right", drawing.RIGHT_COLOR)] if has_legend else []
    for text, color in [(title, _TITLE_COLOR), *legend]:
        x += drawing.draw_text(sheet, (x, 4), text, 14, color) + 10
