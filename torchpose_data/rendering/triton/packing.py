"""The host's part of rendering on a device: turns plans into one buffer and a short description."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import DataError
from ...samples import Field
from ..cpu.renderer import render_image, render_masks
from ..plan import (
    LIMB_HALF_WIDTH,
    AffinityFields,
    BatchPlan,
    GaussianMaps,
    MaskWeights,
    RenderError,
    ScatteredValues,
)
from .buffer import Allocate, BufferWriter, Region
from .image_packing import ImagePacker, PackedImages


class PackedTarget(NamedTuple):
    target: Any  # the `Target`, with None for each of its arrays
    arrays: tuple[Region, ...]


@dataclass(frozen=True)
class PackedPlan:
    """What the renderer needs besides the buffer."""

    sample_count: int
    fields: dict[str, Field]
    images: PackedImages | Region  # or the image channels of `data`, finished on the host
    targets: list[PackedTarget]
    byte_count: int  # the used part of the buffer


class PlanPacker:
    """Packs one batch after another. `allocate` provides the buffers."""

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._capacity = 2**20  # grows to suit the largest batch

    def pack(self, plans: list[BatchPlan]) -> tuple[PackedPlan, np.ndarray]:
        """Pack the consecutive parts of a batch, which `can_pack` accepts. Raises RenderError."""
        writer = BufferWriter(self._allocate, self._capacity)
        first_rows = np.cumsum([0, *(len(plan.layers) for plan in plans)]).tolist()
        images = _pack_images(writer, plans, first_rows)
        targets = []
        for parts in zip(*(plan.targets for plan in plans), strict=True):
            arrays = _convert_target(list(parts), plans, first_rows)
            targets.append(PackedTarget(_strip_arrays(parts[0]), (*map(writer.append, arrays),)))
        self._capacity = len(writer.array)
        plan = PackedPlan(first_rows[-1], plans[0].fields, images, targets, writer.size)
        return plan, writer.array


def can_pack(plans: list[BatchPlan]) -> bool:
    """Whether all parts of a batch have the same kinds of targets: one launch draws each."""
    kinds = [[(type(target), _strip_arrays(target)) for target in plan.targets] for plan in plans]
    return kinds.count(kinds[0]) == len(kinds)


def _strip_arrays(target: Any) -> Any:
    return target._make(None if isinstance(value, np.ndarray) else value for value in target)


def _pack_images(
    writer: BufferWriter, plans: list[BatchPlan], first_rows: list[int]
) -> PackedImages | Region:
    samples = [(plan, sample) for plan in plans for sample in range(len(plan.layers))]
    data = plans[0].fields["data"]
    channel_count = plans[0].input_format.normalization.shape[1]
    is_8_bit = all(plan.input_format.is_8_bit and not any(plan.means) for plan in plans)
    is_gray = all(plan.input_format.color == "gray" for plan in plans)
    row = 0
    try:
        if is_8_bit and (channel_count == 3 or is_gray):
            packer = ImagePacker(writer, plans)
            for row in range(len(samples)):
                packer.add_sample(*samples[row])
            return packer.finish()
        images = np.empty((len(samples), channel_count, *data.shape[1:]), data.dtype)
        for row in range(len(samples)):
            render_image(*samples[row], images[row])
        return writer.append(images)
    except DataError as error:
        raise RenderError(row, error) from None


def _convert_target(
    parts: list[Any], plans: list[BatchPlan], first_rows: list[int]
) -> tuple[np.ndarray, ...]:
    """The arrays that the device needs for one target of each plan."""
    sample_count = first_rows[-1]
    match parts[0]:
        case GaussianMaps(channel_count=channel_count):
            table = _concatenate_tables([part.table for part in parts], first_rows)
            table[:, 4] = 0.5 / table[:, 4] ** 2
            return table, _find_starts(table, sample_count, channel_count)
        case AffinityFields(limb_count=limb_count, is_averaged=is_averaged):
            table = _concatenate_tables([part.table for part in parts], first_rows)
            starts = _find_starts(table, sample_count, limb_count)
            return _measure_segments(table, is_averaged), starts
        case ScatteredValues(field=field):
            cells = _concatenate_tables([part.cells for part in parts], first_rows)
            values = np.concatenate([part.values for part in parts])
            return cells.T, values.astype(plans[0].fields[field].dtype)
        case MaskWeights(field=field, stride=stride):
            planes = np.empty((sample_count, *plans[0].fields[field].shape[1:]), np.float32)
            for plan, first_row in zip(plans, first_rows, strict=False):
                try:
                    render_masks(plan, stride, planes[first_row : first_row + len(plan.layers)])
                except RenderError as error:
                    raise RenderError(first_row + error.sample, error.error) from None
            factors = np.concatenate([part.factors for part in parts])
            return planes[:, None], factors[..., None, None]
        case _:
            return (np.concatenate([part.values for part in parts]),)


def _concatenate_tables(tables: list[np.ndarray], first_rows: list[int]) -> np.ndarray:
    """A copy in which the first column counts samples from the start of the batch."""
    table = np.concatenate(tables)
    if len(tables) > 1:
        table[:, 0] += np.repeat(first_rows[:-1], [len(part) for part in tables])
    return table


def _find_starts(table: np.ndarray, sample_count: int, channel_count: int) -> np.ndarray:
    keys = (table[:, 0] * channel_count + table[:, 1]).astype(np.intp)
    return np.bincount(keys + 1, minlength=sample_count * channel_count + 1).cumsum(dtype=np.int32)


def _measure_segments(table: np.ndarray, is_averaged: bool) -> np.ndarray:
    """The SEGMENT_COLUMNS of each row."""
    starts, ends = np.ascontiguousarray(table[:, 2:].T).reshape(2, 2, -1)
    lengths = np.hypot(*(ends - starts))
    first_cells = np.floor(np.minimum(starts, ends) - LIMB_HALF_WIDTH + 0.5)
    end_cells = np.floor(np.maximum(starts, ends) + LIMB_HALF_WIDTH + 0.5) + is_averaged
    return np.vstack([starts, (ends - starts) / lengths, lengths, first_cells, end_cells]).T
