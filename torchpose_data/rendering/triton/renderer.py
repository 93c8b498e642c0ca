"""Renders a packed plan on the current stream of the buffer's device, without synchronizing."""

from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from ...samples import Field
from ..plan import AffinityFields, GaussianMaps, MaskWeights, ScatteredValues
from .buffer import Region
from .image_packing import PackedImages
from .kernels.images import render_images
from .kernels.jpeg import convert_cells, decode_cells
from .kernels.targets import draw_gaussians, draw_segments
from .packing import PackedPlan, PackedTarget


class _BlockSizes(NamedTuple):
    decoder_lanes: int
    converted_cells: int
    image_tile: tuple[int, int]
    target_cells: int
    target_channels: int


# The interpreter's time depends on the number of programs rather than on their size.
_BLOCKS = (
    _BlockSizes(1024, 256, (64, 64), 512, 32)
    if triton.knobs.runtime.interpret
    else _BlockSizes(32, 1, (16, 32), 64, 8)
)


def render_plan(
    plan: PackedPlan, buffer: Tensor, dtype: torch.dtype | None, channels_last: bool
) -> tuple[dict[str, Tensor], Tensor | None]:
    """Render every field. `dtype` and `channels_last` apply to those with `may_halve`.

    Returns:
        The fields, and for each of `plan.images.box_sources` whether its JPEG was corrupt.
    """
    outputs = {
        name: _allocate_field(field, plan.sample_count, buffer.device, dtype, channels_last)
        for name, field in plan.fields.items()
    }
    errors = None
    if isinstance(plan.images, Region):
        outputs["data"][:, : plan.images.shape[1]] = plan.images.view(buffer)
    else:
        decoded, errors = decode_jpegs(plan.images, buffer)
        _render_images(plan.images, buffer, decoded, outputs["data"])
    for target in plan.targets:
        if (out := outputs[target.target.field]).numel():
            _render_target(target, buffer, out)
    return outputs, errors


def decode_jpegs(images: PackedImages, buffer: Tensor) -> tuple[Tensor, Tensor | None]:
    """The BGR words of all boxes, and each box's error flag unless nothing was decoded."""
    pixels = buffer.new_empty(max(images.decoded_pixel_count, 1), dtype=torch.int32)
    if not (cell_count := images.cells.shape[0]):
        return pixels, None
    boxes, cells = images.boxes.view(buffer), images.cells.view(buffer)
    lanes = _BLOCKS.decoder_lanes
    program_count = triton.cdiv(cell_count, lanes)
    scratch = buffer.new_empty(program_count * lanes * 64, dtype=torch.int16)
    planes = buffer.new_empty(3 * images.decoded_pixel_count)
    errors = buffer.new_zeros(len(boxes))
    decode_cells[(program_count,)](
        buffer, boxes, cells, cell_count, scratch, planes.view(torch.int64), errors, lanes,
        num_warps=1,
    )  # fmt: skip
    convert_cells[(triton.cdiv(cell_count, _BLOCKS.converted_cells),)](
        boxes, cells, cell_count, planes, pixels, images.is_subsampled, _BLOCKS.converted_cells,
        num_warps=2,
    )  # fmt: skip
    return pixels, errors


def _allocate_field(
    field: Field, count: int, device: torch.device, dtype: torch.dtype | None, channels_last: bool
) -> Tensor:
    field_dtype = getattr(torch, np.dtype(field.dtype).name)
    layout = torch.contiguous_format
    if field.may_halve and field_dtype.is_floating_point:
        field_dtype = dtype or field_dtype
        layout = torch.channels_last if channels_last and len(field.shape) == 3 else layout
    return torch.empty(count, *field.shape, dtype=field_dtype, device=device, memory_format=layout)


def _render_images(images: PackedImages, buffer: Tensor, decoded: Tensor, out: Tensor) -> None:
    sample_count, _, height, width = out.shape
    tile_height, tile_width = _BLOCKS.image_tile
    tile_count = triton.cdiv(height, tile_height) * triton.cdiv(width, tile_width)
    render_images[(sample_count * tile_count,)](
        images.samples.view(buffer), images.layers.view(buffer), images.color_steps.view(buffer),
        buffer[: len(buffer) & -4].view(torch.int32), decoded, out, height, width,
        *_get_strides(out), tile_height, tile_width, images.is_gray,
    )  # fmt: skip


def _render_target(packed: PackedTarget, buffer: Tensor, out: Tensor) -> None:
    arrays = [region.view(buffer) for region in packed.arrays]
    match packed.target:
        case GaussianMaps(_, first_channel, count, _, is_additive, has_background):
            options = is_additive, has_background
            _launch_rasterizer(draw_gaussians, arrays, out[:, first_channel:], count, options)
        case AffinityFields(_, first_channel, count, _, is_averaged):
            _launch_rasterizer(draw_segments, arrays, out[:, first_channel:], count, (is_averaged,))
        case MaskWeights():
            planes, factors = arrays
            torch.mul(planes, factors, out=out[:, : factors.shape[1]])
        case ScatteredValues():
            (samples, rows, columns), values = arrays
            out.zero_()[samples, :, rows, columns] = values.to(out.dtype)
        case _:
            out.copy_(arrays[0])


def _launch_rasterizer(
    kernel: triton.KernelInterface,
    arrays: list[Tensor],
    out: Tensor,
    channel_count: int,
    options: tuple[bool, ...],
) -> None:
    cell_count = out.shape[2:].numel()
    channels = min(_BLOCKS.target_channels, triton.next_power_of_2(max(channel_count, 1)))
    cells = _BLOCKS.target_cells * _BLOCKS.target_channels // channels
    kernel[(len(out) * triton.cdiv(cell_count, cells),)](
        *arrays, out, channel_count, cell_count, out.shape[-1], *_get_strides(out), *options,
        cells, channels,
        enable_fp_fusion=False,  # a cell on the border of a primitive must round as on the CPU
    )  # fmt: skip


def _get_strides(out: Tensor) -> tuple[int, int, int]:
    """The strides of a sample, a channel and a cell, whose rows are contiguous in both layouts."""
    return out.stride(0), out.stride(1), out.stride(-1)
