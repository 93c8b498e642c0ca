"""Samples whose layers are disjoint rectangles, each warped directly into the output.

A batch's tiles are rendered image by image, so that an image in several mosaics is decoded once.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from ...core.affine import IDENTITY, Affine, Window, shift
from ...images.layout import Layout, Patch
from ...images.reader import ImageReader, LazyImage
from ..plan import ERASE, Layer
from .layers import choose_reduction, get_enlargement, warp_layer
from .warp import warp


class TileWarp(NamedTuple):
    """The arguments of one layer's warp, relative to its `bounds`."""

    sample: int
    layer: Layer
    out: np.ndarray
    normalization: np.ndarray
    color_steps: np.ndarray | None


class _DecodedPatch(NamedTuple):
    """A `LazyImage` of which one patch serves all of its tiles."""

    layout: Layout
    decoded: Patch

    def decode_patch(self, matrix: Affine, size: tuple[int, int], reduction: int) -> Patch:
        return self.decoded


def is_tiled(layers: Sequence[Layer]) -> bool:
    """Whether `layers` have weight 1 and disjoint `bounds`."""
    windows = [layer.bounds for layer in layers if layer.bounds and layer.weight == 1]
    return len(windows) == len(layers) and all(
        first.intersect(second).is_empty for first, second in combinations(windows, 2)
    )


def prepare_tiles(
    sample: int,
    layers: Sequence[Layer],
    out: np.ndarray,
    normalization: np.ndarray,
    color_steps: np.ndarray | None,
) -> list[TileWarp]:
    """Fill the part of (C, H, W) `out` that tiled `layers` leave, and return their warps."""
    has_erase = color_steps is not None and ERASE in color_steps[:, 0].tolist()

    def crop_output(window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        left, top, right, bottom = window
        steps = color_steps
        if steps is not None and has_erase:
            steps = steps.copy()
            steps[steps[:, 0] == ERASE, 1:5] -= left, top, left, top
        return out[:, top:bottom, left:right], normalization, steps

    windows: list = [layer.bounds for layer in layers]
    no_pixels = np.empty((0, 0, len(out)), np.uint8)
    color = None
    for gap in _find_gaps(windows, *out.shape[1:]):
        planes, _, steps = crop_output(gap)
        if has_erase:
            warp(no_pixels, IDENTITY, planes, normalization, layers[0].fill, color_steps=steps)
            continue
        if color is None:
            color = np.empty((len(out), 1, 1), out.dtype)
            warp(no_pixels, IDENTITY, color, normalization, layers[0].fill, color_steps=steps)
        planes[...] = color
    tiles = []
    for layer, window in zip(layers, windows, strict=True):
        moved = layer._replace(matrix=layer.matrix.then(shift(-window.left, -window.top)))
        tiles.append(TileWarp(sample, moved, *crop_output(window)))
    return tiles


def group_by_image(tiles: Sequence[TileWarp]) -> list[list[TileWarp]]:
    groups: dict[object, list[TileWarp]] = {}
    for index, tile in enumerate(tiles):
        layer = tile.layer
        key: object = index
        if not (layer.preprocess or layer.window or layer.opened_image):
            name = layer.image if isinstance(layer.image, str) else layer.image.identity()
            key = name or index, layer.image_size, layer.max_scale
        groups.setdefault(key, []).append(tile)
    return list(groups.values())


def render_tiles(tiles: Sequence[TileWarp], reader: ImageReader) -> None:
    """Render one group of `group_by_image`."""
    image = tiles[0].layer.open_image(reader)
    if len(tiles) > 1:
        image = _decode_union(image, tiles)
    for _, layer, *arguments in tiles:
        warp_layer(layer._replace(opened_image=image), reader, *arguments)  # type: ignore[arg-type]


def _decode_union(image: LazyImage, tiles: Sequence[TileWarp]) -> LazyImage:
    """Decode the rectangle around all tiles' parts, unless the parts themselves are smaller."""
    reduction = choose_reduction(image, tiles[0].layer.max_scale)
    enlargement = get_enlargement(image, reduction)
    size = image.layout.get_reduced_size(reduction)
    windows = [
        enlargement.then(tile.layer.matrix).get_source_window(tile.out.shape[1:], size, 2)
        for tile in tiles
    ]
    lefts, tops, rights, bottoms = zip(*windows, strict=True)
    union = Window(min(lefts), min(tops), max(rights), max(bottoms))
    if union.area >= sum(window.area for window in windows):
        return image
    patch = image.decode_patch(shift(-union.left, -union.top), union.size, reduction)
    return _DecodedPatch(image.layout, patch)  # type: ignore[return-value]


def _find_gaps(windows: Sequence[Window], height: int, width: int) -> Iterator[Window]:
    """Rectangles that cover what the disjoint `windows` leave of the output."""
    rows = sorted({0, height, *(y for window in windows for y in (window.top, window.bottom))})
    windows = sorted(windows)
    for top, bottom in pairwise(rows):
        left = 0
        for window in windows:
            if window.top <= top < window.bottom:
                if left < window.left:
                    yield Window(left, top, window.left, bottom)
                left = window.right
        if left < width:
            yield Window(left, top, width, bottom)
