"""Decoding the visible part of each layer, and warping a sample's layers into one image."""

from collections.abc import Sequence

import numpy as np

from ...core.affine import IDENTITY, Affine, Window, resize, shift
from ...images.file_image import REDUCTIONS, FileImage
from ...images.layout import Patch
from ...images.reader import ImageReader, LazyImage
from ...storage.files import is_remote
from ..plan import NO_COLOR_STEPS, Layer, LazyMask
from .blending import add_warp, create_sum, store_sum
from .warp import warp

MASK_FILL = 255  # outside the image, nothing is ignored
_MASK_NORMALIZATION = np.array([[0], [1 / 255]], np.float32)
_BLANK_MASK = np.full((1, 1, 1), 255, np.uint8)  # the cache entry of a mask that ignores nothing


def render_layers(
    layers: Sequence[Layer],
    reader: ImageReader,
    out: np.ndarray,
    normalization: np.ndarray,
    color_steps: np.ndarray | None = None,
) -> None:
    """Fill (C, H, W) `out`, whose channels are in the order of the layers."""
    first = layers[0]
    if len(layers) == 1 and first.bounds is None and first.weight == 1:
        warp_layer(first, reader, out, normalization, color_steps)
        return
    total = create_sum(*out.shape)
    for layer in layers:
        bounds = layer.bounds or Window(0, 0, out.shape[2], out.shape[1])
        moved = layer._replace(matrix=layer.matrix.then(shift(-bounds.left, -bounds.top)))
        (pixels, left, top), matrix = decode_layer(moved, reader, bounds.size)
        if pixels.size:
            source = pixels, (left, top), matrix.inverse().to_tuple()
            add_warp(*source, total, (*bounds,), float(layer.fill), layer.edge, float(layer.weight))
    steps = NO_COLOR_STEPS if color_steps is None else color_steps
    store_sum(steps, total, float(first.fill), out, normalization)


def warp_layer(
    layer: Layer,
    reader: ImageReader,
    out: np.ndarray,
    normalization: np.ndarray,
    color_steps: np.ndarray | None = None,
) -> None:
    (pixels, left, top), matrix = decode_layer(layer, reader, out.shape[1:])
    warp(pixels, matrix, out, normalization, layer.fill, layer.edge, (left, top), color_steps)


def decode_layer(layer: Layer, reader: ImageReader, size: tuple[int, ...]) -> tuple[Patch, Affine]:
    """The patch that an output of `size` shows, and the matrix from its image to that output.

    Pixels of the patch that the output does not show may have any value.
    """
    image = layer.open_image(reader)
    if layer.preprocess is not None:
        pixels, matrix = layer.preprocess(image, layer, reader)
        return Patch(pixels, 0, 0), matrix
    reduction = choose_reduction(image, layer.max_scale)
    if layer.window is not None:
        return _decode_window(image, layer, layer.window, reduction)
    size = size[0], size[1]
    if reduction == 1:
        return image.decode_patch(layer.matrix, size, 1), layer.matrix
    row_count = max(layer.matrix.get_source_window(size, image.layout[:2], 2 * reduction).bottom, 2)
    matrix = get_enlargement(image, reduction).then(layer.matrix)
    pixels, left, top = image.decode_patch(matrix, size, reduction)
    return Patch(pixels[: max(-(-row_count // reduction) - top, 0)], left, top), matrix


def prefetch_layer(layer: Layer, reader: ImageReader, size: tuple[int, int]) -> Layer:
    """`layer` with its image open, holding the encoded bytes that `decode_layer` will need."""
    if not is_remote(layer.image):
        return layer
    image = layer.open_image(reader)
    if isinstance(image, FileImage):
        reduction = choose_reduction(image, layer.max_scale)
        left, top, right, bottom = layer.bounds or (0, 0, size[1], size[0])
        matrix = get_enlargement(image, reduction).then(layer.matrix).then(shift(-left, -top))
        if layer.preprocess is not None:
            image.prefetch(IDENTITY, image.layout[:2], 1)
        elif layer.window is not None:
            window = _reduce_window(image, layer.window, reduction)
            image.prefetch(shift(-window.left, -window.top), window.size, reduction)
        else:
            image.prefetch(matrix, (bottom - top, right - left), reduction)
    return layer._replace(opened_image=image)


def choose_reduction(image: LazyImage, max_scale: float) -> int:
    """The largest reduction that leaves two or more source pixels for each output pixel."""
    if max_scale > 1 / 4 or not image.layout.reducible:
        return 1
    return max(reduction for reduction in REDUCTIONS if reduction * max_scale <= 1 / 2)


def get_enlargement(image: LazyImage, reduction: int) -> Affine:
    """The matrix from the reduced image to the full-size one."""
    x, y = image.layout.get_overhang(reduction)
    return resize(reduction, reduction).then(shift(-x, -y))


def _decode_window(
    image: LazyImage, layer: Layer, window: Window, reduction: int
) -> tuple[Patch, Affine]:
    if reduction == 1:
        pixels = pad_image(read_window(image, window), window.size, layer.fill)
        return Patch(pixels, 0, 0), shift(window.left, window.top).then(layer.matrix)
    window = _reduce_window(image, window, reduction)
    matrix = shift(*window[:2]).then(get_enlargement(image, reduction)).then(layer.matrix)
    return Patch(read_window(image, window, reduction), 0, 0), matrix


def _reduce_window(image: LazyImage, window: Window, reduction: int) -> Window:
    """The window grows to integer reduced pixels, by at most half an output pixel."""
    x, y = image.layout.get_overhang(reduction)
    left, top = (window.left + x) // reduction, (window.top + y) // reduction
    right, bottom = -(-(window.right + x) // reduction), -(-(window.bottom + y) // reduction)
    return Window(left, top, right, bottom)


def read_window(image: LazyImage, window: Window, reduction: int = 1) -> np.ndarray:
    """The pixels of `window` that lie in the image at 1 / `reduction`."""
    left, top, right, bottom = window
    pixels, x, y = image.decode_patch(shift(-left, -top), window.size, reduction)
    return pixels[top - y : bottom - y, left - x : right - x]


def pad_image(pixels: np.ndarray, size: tuple[int, int], fill: float) -> np.ndarray:
    """(h, w, C) `pixels`, extended to the right and below to at least `size`."""
    bottom, right = max(size[0] - pixels.shape[0], 0), max(size[1] - pixels.shape[1], 0)
    if not bottom and not right:
        return pixels
    return np.pad(pixels, ((0, bottom), (0, right), (0, 0)), constant_values=fill)


def render_mask(
    layers: Sequence[Layer], reader: ImageReader, plane: np.ndarray, stride: int
) -> None:
    """Fill an (h, w) float32 `plane` with the product of the layers' masks / 255."""
    plane.fill(1)
    for layer in layers:
        if layer.mask is None or (mask := read_mask(layer.mask, reader)) is None:
            continue
        weights = np.empty_like(plane)
        if layer.resample_mask is not None:
            layer.resample_mask(mask, weights, stride)
        else:
            matrix = layer.matrix.then(resize(1 / stride, 1 / stride))
            if (window := layer.window) is not None:
                mask, matrix = window.crop(mask), shift(window.left, window.top).then(matrix)
            warp(mask, matrix, weights[None], _MASK_NORMALIZATION, MASK_FILL)
        if layer.bounds is None:
            plane *= weights
        else:  # the cells that overlap it
            left, top, right, bottom = layer.bounds
            cells = Window(left // stride, top // stride, -(-right // stride), -(-bottom // stride))
            cells.crop(plane)[...] *= cells.crop(weights)


def read_mask(mask: LazyMask, reader: ImageReader) -> np.ndarray | None:
    """(h, w, 1) bytes, through the image cache; None if nothing is ignored."""
    read, get_identity, _ = mask

    def read_entry() -> np.ndarray:
        pixels = read()
        return _BLANK_MASK if pixels is None else pixels[..., None]

    if get_identity is None:
        entry = read_entry()
    else:
        entry = reader.cache_mask(lambda: b"mask " + get_identity(), read_entry)
    return None if entry.size == 1 and entry.item() == 255 else entry
