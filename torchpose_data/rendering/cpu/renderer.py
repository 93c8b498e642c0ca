"""Rendering a `BatchPlan` into arrays."""

from collections.abc import Callable, Iterable

import cv2
import numpy as np

from ...core.affine import IDENTITY
from ...core.errors import DataError
from ..plan import (
    LUMA_WEIGHTS,
    ROUND,
    AffinityFields,
    BatchPlan,
    FinishedArray,
    GaussianMaps,
    InputFormat,
    MaskWeights,
    RenderError,
    ScatteredValues,
    Target,
)
from .layers import render_layers, render_mask
from .rasterizers import broadcast_weights, draw_gaussians, draw_segments
from .tiles import TileWarp, group_by_image, is_tiled, prepare_tiles, render_tiles
from .warp import get_identity_normalization, warp


def render_batch(plan: BatchPlan, outputs: dict[str, np.ndarray]) -> None:
    """Fill a contiguous (samples, ...) array for each field. A uint8 `data` is not normalized."""
    images = outputs["data"][:, : plan.input_format.normalization.shape[1]]
    tiles: list[TileWarp] = []
    sample = 0
    try:
        for sample in range(len(images)):
            render_image(plan, sample, images[sample], tiles)
        for group in group_by_image(tiles):
            sample = group[0].sample
            render_tiles(group, plan.reader)
    except DataError as error:
        raise RenderError(sample, error) from None
    render_targets(plan.targets, outputs, lambda stride, out: render_masks(plan, stride, out))


def render_image(
    plan: BatchPlan, sample: int, out: np.ndarray, deferred: list[TileWarp] | None = None
) -> None:
    """Fill the (C, H, W) image channels of one sample. A uint8 `out` is not normalized.

    Args:
        deferred: receives tiles that the caller must then render, instead of rendering them here.
    """
    if plan.input_format.color == "gray":
        _render_luma(plan, sample, out[0])
        return
    transform = plan.pixel_transforms[sample]
    mean = plan.means[sample]
    steps = None
    if plan.color_steps is not None and (operation := plan.color_steps[sample, 0, 0]):
        steps = plan.color_steps[sample]
        transform = np.asarray if operation == ROUND else None  # which receives rounded bytes
    input_format = plan.input_format
    identity = get_identity_normalization(len(out))
    is_normalized = out.itemsize > 1 and mean is None
    normalization = input_format.normalization if is_normalized else identity
    planes = out
    if (input_format.color == "rgb") == (transform is None):  # `transform` returns RGB, not BGR
        planes, normalization = out[::-1], normalization[:, ::-1]
    if transform is None:
        _render_planes(
            plan, sample, planes, normalization, steps, deferred if mean is None else None
        )
    else:
        rgb = np.empty((*out.shape[1:], len(out)), np.uint8)
        _render_planes(plan, sample, rgb.transpose(2, 0, 1)[::-1], identity, None, None)
        warp(transform(rgb), IDENTITY, planes, normalization, 0)
    if mean is not None:
        mean_planes = np.empty_like(out)
        render_layers([mean], plan.reader, input_format.reorder(mean_planes), identity)
        out -= mean_planes
        out *= input_format.normalization[1, :, None, None]


def _render_luma(plan: BatchPlan, sample: int, out: np.ndarray) -> None:
    bgr = np.empty((3, *out.shape), np.float32)
    bgr_format = InputFormat("bgr", get_identity_normalization(3), False)
    render_image(plan._replace(input_format=bgr_format), sample, bgr)
    mean, factor = plan.input_format.normalization[:, 0].tolist() if out.itemsize > 1 else (0, 1)
    blue, green, red = (weight * factor for weight in LUMA_WEIGHTS)
    cv2.addWeighted(bgr[0], blue, bgr[1], green, -mean * factor, dst=bgr[0])
    depth = cv2.CV_32F if out.itemsize > 1 else cv2.CV_8U
    cv2.addWeighted(bgr[0], 1, bgr[2], red, 0, dst=out, dtype=depth)


def _render_planes(
    plan: BatchPlan,
    sample: int,
    out: np.ndarray,
    normalization: np.ndarray,
    color_steps: np.ndarray | None,
    deferred: list[TileWarp] | None,
) -> None:
    layers = plan.layers[sample]
    if layers[0].bounds is None or not is_tiled(layers):
        render_layers(layers, plan.reader, out, normalization, color_steps)
        return
    tiles = prepare_tiles(sample, layers, out, normalization, color_steps)
    if deferred is not None:
        deferred += tiles
        return
    for group in group_by_image(tiles):
        render_tiles(group, plan.reader)


def render_masks(plan: BatchPlan, stride: int, out: np.ndarray) -> None:
    """Fill (samples, h, w) float32 `out` with each sample's loss weights."""
    for sample, layers in enumerate(plan.layers):
        try:
            render_mask(layers, plan.reader, out[sample], stride)
        except DataError as error:
            raise RenderError(sample, error) from None


def render_targets(
    targets: Iterable[Target],
    outputs: dict[str, np.ndarray],
    write_masks: Callable[[int, np.ndarray], None],
) -> None:
    """Rasterize `targets`. `write_masks(stride, out)` fills (samples, h, w) loss weights."""
    for target in targets:
        out = outputs[target.field]
        if not out.size:
            continue
        match target:
            case GaussianMaps():
                draw_gaussians(out.reshape(*out.shape[:2], -1, out.shape[-1]), *target[1:])
            case AffinityFields():
                draw_segments(out, *target[1:])
            case MaskWeights(stride=stride, factors=factors):
                planes = np.empty((len(out), *out.shape[2:]), np.float32)
                write_masks(stride, planes)
                broadcast_weights(out, planes, factors)
            case ScatteredValues(cells=cells, values=values):
                out.fill(0)
                out[cells[:, 0], :, cells[:, 1], cells[:, 2]] = values
            case FinishedArray(values=values) if values is not out:
                out[...] = values
