"""Packs each sample's layers: as JPEG cells, as decoded patches, or as a finished crop."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from ...core.affine import IDENTITY, Affine, Window, shift
from ...images.file_image import FileImage
from ...images.jpeg.index import select_cells
from ...images.layout import Layout
from ...images.reader import LazyImage
from ..cpu.layers import choose_reduction, decode_layer
from ..cpu.renderer import render_image
from ..plan import HARD_EDGE, NO_COLOR_STEPS, BatchPlan, Layer, Preprocess
from .buffer import BufferWriter, Region
from .jpeg_packing import MAX_TABLE_BYTES, pack_jpeg
from .records import CELL, JPEG_BOX, LAYER, SAMPLE

# The samples of a batch that are past either limit are rendered on the CPU. The limits bound the
# decoder's memory, and keep its offsets within 32 bits.
MAX_DECODED_PIXELS = 2**28
MAX_JPEG_BYTES = 2**28


class PackedImages(NamedTuple):
    samples: Region
    layers: Region
    color_steps: Region
    boxes: Region
    cells: Region
    decoded_pixel_count: int
    is_subsampled: bool  # whether any box has subsampled chroma
    is_gray: bool  # whether `data` has one image channel, the luma
    box_sources: list[tuple[int, str]]  # the sample and the image of each box


class ImagePacker:
    """Collects the images of one batch, whose plans have 8-bit BGR layers."""

    def __init__(self, writer: BufferWriter, plans: list[BatchPlan]) -> None:
        self._writer = writer
        self._is_gray = plans[0].input_format.color == "gray"
        self._height, self._width = plans[0].fields["data"].shape[1:]
        self._full_window = Window(0, 0, self._width, self._height)
        self._samples: list[tuple[Any, ...]] = []
        self._layers: list[tuple[Any, ...]] = []
        self._color_steps = [NO_COLOR_STEPS]
        self._step_count = 0
        layer_count = sum(len(layers) for plan in plans for layers in plan.layers)
        self._boxes = np.zeros(layer_count, JPEG_BOX)
        self._box_sources: list[tuple[int, str]] = []
        self._cells = np.empty(2048 * layer_count, CELL)
        self._cell_count = 0
        self._decoded_pixel_count = 0

    def add_sample(self, plan: BatchPlan, sample: int) -> None:
        first_layer, first_step = len(self._layers), self._step_count
        layers = list(plan.layers[sample])
        is_rgb = plan.input_format.color == "rgb"
        if plan.pixel_transforms[sample] is None and self._add_layers(layers, plan):
            if plan.color_steps is not None:
                self._color_steps.append(plan.color_steps[sample])
                self._step_count += len(plan.color_steps[sample])
        else:
            del self._layers[first_layer:]
            planes = np.empty((1 if self._is_gray else 3, self._height, self._width), np.uint8)
            all_layers = [*plan.layers[:sample], layers]
            render_image(plan._replace(layers=all_layers), sample, planes)
            self._add_patch(planes.transpose(1, 2, 0), IDENTITY, self._full_window, HARD_EDGE, 1)
            is_rgb = False
        ranges = first_layer, len(self._layers), first_step, self._step_count
        self._samples.append((*ranges, layers[0].fill, is_rgb, plan.input_format.normalization))

    def finish(self) -> PackedImages:
        boxes = self._boxes[: len(self._box_sources)]
        return PackedImages(
            self._writer.append(np.array(self._samples, SAMPLE)),
            self._writer.append(np.array(self._layers, LAYER)),
            self._writer.append(np.concatenate(self._color_steps)),
            self._writer.append(boxes),
            self._writer.append(self._cells[: self._cell_count]),
            self._decoded_pixel_count,
            bool((boxes["mcu_blocks"] > 3).any()),
            self._is_gray,
            self._box_sources,
        )

    def _add_layers(self, layers: list[Layer], plan: BatchPlan) -> bool:
        """Returns False if the finished crop is smaller. `layers` then hold what was decoded."""
        for index, layer in enumerate(layers):
            image = layer.open_image(plan.reader)
            bounds = layer.bounds or self._full_window
            if self._add_jpeg(layer, image, bounds):
                continue
            pixels, matrix = _decode_patch(layer._replace(opened_image=image), plan, bounds)
            if pixels.dtype != np.uint8 or pixels.size > 3 * self._height * self._width:
                layers[index] = layer._replace(
                    opened_image=image, preprocess=_return_patch(pixels, matrix, layer)
                )
                return False
            if pixels.size:
                self._add_patch(pixels, matrix.inverse(), bounds, layer.edge, layer.weight)
        return True

    def _add_jpeg(self, layer: Layer, image: LazyImage, bounds: Window) -> bool:
        """Returns False if the host must decode this layer."""
        if layer.preprocess is not None or not isinstance(image, FileImage):
            return False
        layout, window = image.layout, layer.window
        if window is not None and (window.right > layout.width or window.bottom > layout.height):
            return False
        if choose_reduction(image, layer.max_scale) > 1 or not (index := image.get_seek_index()):
            return False
        xx, xy, x0, yx, yy, y0 = inverse = layout.to_stored(layer.matrix.inverse(), 1)
        x, y = inverse.point(bounds[0], bounds[1])
        x_span, y_span = bounds[2] - bounds[0] - 1, bounds[3] - bounds[1] - 1
        region = Affine(xx * x_span, xy * y_span, x, yx * x_span, yy * y_span, y)
        spans, cell_box, _ = cells = select_cells(index.coding, region, 1)
        (left, top, right, bottom), start, stop = index.locate_cells(cells)
        offset, writer = self._decoded_pixel_count, self._writer
        if offset + (right - left) * (bottom - top) > MAX_DECODED_PIXELS:
            return False
        if writer.size + stop - start > MAX_JPEG_BYTES:
            return False
        data = image.read_indexed_bytes(start, stop)
        if len(data) != stop - start:
            return False

        writer.reserve(len(data) + len(spans) + MAX_TABLE_BYTES)
        cell_limit = self._cell_count + len(spans) * (cell_box[2] - cell_box[0] + 1)
        if cell_limit > len(self._cells):
            self._cells = np.concatenate([self._cells, np.empty(cell_limit, CELL)])
        ends = writer.size, len(self._box_sources), self._cell_count, offset
        stride, writer.size, self._cell_count, self._decoded_pixel_count = pack_jpeg(
            index.coding, index.header, index.points, spans, cell_box,
            np.frombuffer(data, np.uint8), start, writer.array, self._boxes, self._cells, ends,
        )  # fmt: skip
        if not stride:
            return False
        self._box_sources.append((len(self._samples), str(layer.image)))
        if window is not None:
            box = Window(left, top, right, bottom)
            left, top, right, bottom = _intersect_window(box, window, layout)
            offset += (top - box.top) * stride + left - box.left
        if left < right and top < bottom:
            matrix = xx, xy, x0 - left, yx, yy, y0 - top
            source = 1, offset, stride, bottom - top, right - left
            self._layers.append((matrix, *source, *bounds, layer.edge, layer.weight, 0))
        return True

    def _add_patch(
        self, pixels: np.ndarray, inverse: Affine, bounds: Window, edge: float, weight: float
    ) -> None:
        height, width, channel_count = pixels.shape
        start, words = self._writer.append_empty((height, width, 4), np.uint8)
        if channel_count == 1:
            cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGRA, words)
        elif pixels.strides[2] == 1:
            cv2.cvtColor(pixels, cv2.COLOR_BGR2BGRA, words)
        else:
            cv2.merge([pixels[..., channel] for channel in (0, 1, 2, 2)], words)
        source = 0, start // 4, width, height, width
        self._layers.append((inverse.to_tuple(), *source, *bounds, edge, weight, 0))


def _intersect_window(box: Window, window: Window, layout: Layout) -> Window:
    """The part of `box`, in the stored image, that lies in `window`, in the upright one."""
    to_stored = layout.to_stored(IDENTITY, 1)
    corners = (
        to_stored.point(window.left, window.top),
        to_stored.point(window.right - 1, window.bottom - 1),
    )
    (left, right), (top, bottom) = (sorted(map(int, pair)) for pair in zip(*corners, strict=True))
    return box.intersect(Window(left, top, right + 1, bottom + 1))


def _decode_patch(layer: Layer, plan: BatchPlan, bounds: Window) -> tuple[np.ndarray, Affine]:
    """The pixels that `bounds` shows, whatever the caches hold, and their matrix to the sample."""
    moved = layer._replace(matrix=layer.matrix.then(shift(-bounds.left, -bounds.top)))
    size = bounds.bottom - bounds.top, bounds.right - bounds.left
    (pixels, x, y), matrix = decode_layer(moved, plan.reader, size)
    patch_end = y + pixels.shape[0], x + pixels.shape[1]
    left, top, right, bottom = matrix.get_source_window(size, patch_end, 0)
    left, top = max(left, x), max(top, y)
    pixels = pixels[top - y : max(bottom - y, 0), left - x : max(right - x, 0)]
    return pixels, shift(left, top).then(matrix).then(shift(bounds.left, bounds.top))


def _return_patch(pixels: np.ndarray, matrix: Affine, layer: Layer) -> Preprocess:
    """A `Layer.preprocess` that spares the CPU renderer a second decode."""
    if layer.bounds is not None:
        matrix = matrix.then(shift(-layer.bounds.left, -layer.bounds.top))
    return lambda *_: (pixels, matrix)
