"""A JPEG decoder with one lane for each cell. Its output equals libjpeg-turbo's.

The stream is untrusted. A lane reads only the bytes of its cell, stores only to positions that the
host computed, and either reads a byte or decodes a symbol in every iteration.
"""

import triton
import triton.language as tl

from .. import records
from .fields import count_words, describe_record, get_offset

BOX = describe_record(records.JPEG_BOX)
CELL = describe_record(records.CELL)
HUFFMAN_SHIFT = tl.constexpr(records.HUFFMAN_SHIFT)
HUFFMAN_HEADER_LENGTH = tl.constexpr(records.HUFFMAN_HEADER_LENGTH)
SIZE_SHIFT = tl.constexpr(records.SIZE_SHIFT)
RUN_SHIFT = tl.constexpr(records.RUN_SHIFT)


@triton.jit(do_not_specialize=["cell_count"])
def decode_cells(
    buffer: tl.tensor, boxes: tl.tensor, cells: tl.tensor, cell_count: tl.tensor,
    scratch: tl.tensor, planes: tl.tensor, errors: tl.tensor, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Decode each cell into its box's Y, Cb and Cr planes, one block at a time.

    `scratch` has 64 int16 for each lane. `planes` is int64: a word is one row of a block. A box
    gets 1 in `errors` if a cell does not end in the state that the next record has.
    """
    lane = tl.arange(0, LANES)
    cell_index = tl.program_id(0) * LANES + lane
    cell = cells + tl.minimum(cell_index, cell_count - 2) * count_words(CELL)
    start_bit, box_index, dc_y, dc_cb, dc_cr, column, row = _load_cell(cell)
    end_bit, _, end_dc_y, end_dc_cb, end_dc_cr, _, _ = _load_cell(cell + count_words(CELL))
    is_cell = (cell_index < cell_count - 1) & (column >= 0)

    box = boxes + box_index * count_words(BOX)
    x_shift = tl.load(box + get_offset(BOX, "x_shift"))
    y_shift = tl.load(box + get_offset(BOX, "y_shift"))
    mcu_blocks = tl.load(box + get_offset(BOX, "mcu_blocks"))
    cell_mcus = tl.load(box + get_offset(BOX, "cell_mcus"))
    first_column = column * cell_mcus
    mcu_count = tl.minimum(cell_mcus, tl.load(box + get_offset(BOX, "box_columns")) - first_column)
    block_count = tl.where(is_cell, mcu_count * mcu_blocks, 0)
    row_mcu = tl.load(box + get_offset(BOX, "first_mcu"))
    row_mcu += row * tl.load(box + get_offset(BOX, "image_columns"))
    restart_interval = tl.load(box + get_offset(BOX, "restart_interval"))
    plane_stride = tl.load(box + get_offset(BOX, "stride")) >> 3
    plane_size = tl.load(box + get_offset(BOX, "area")) >> 3
    first_plane = 3 * (tl.load(box + get_offset(BOX, "output")) >> 3)

    stream = tl.load(box + get_offset(BOX, "stream"))
    offset = stream + (start_bit >> 3)
    end_offset = stream + ((end_bit + 7) >> 3)
    bits = tl.zeros([LANES], tl.uint64)
    bit_count = -(start_bit & 7)  # the unread bits are the lowest of `bits`
    held_byte = tl.zeros([LANES], tl.int32)  # 0xFF is data only if the next byte is 0

    coefficients = scratch + tl.program_id(0).to(tl.int64) * (64 * LANES)
    line = tl.arange(0, 8)[:, None]
    columns = coefficients + line * LANES + lane[None, :]
    rows = coefficients + line * (8 * LANES) + lane[None, :]
    for block in range(tl.max(block_count)):
        for k in tl.static_range(8):
            tl.store(columns + k * 8 * LANES, tl.zeros([8, LANES], tl.int16))
        tl.debug_barrier()
        is_active = block < block_count
        mcu_column = first_column + block // mcu_blocks
        mcu_block = block % mcu_blocks
        component = tl.maximum(mcu_block + 1 - (1 << (x_shift + y_shift)), 0)
        is_restart = is_active & (mcu_block == 0) & (restart_interval > 0)
        is_restart &= (row_mcu + mcu_column) % tl.maximum(restart_interval, 1) == 0
        bit_count = tl.where(is_restart, bit_count & -8, bit_count)
        dc_y = tl.where(is_restart, 0, dc_y)
        dc_cb = tl.where(is_restart, 0, dc_cb)
        dc_cr = tl.where(is_restart, 0, dc_cr)

        quantization = box + get_offset(BOX, "quantization") + 64 * component
        position = tl.where(is_active, 0, 64)  # of the next coefficient, in zigzag order
        for is_ac in tl.static_range(2):
            table_offset = tl.load(box + get_offset(BOX, "huffman") + 2 * component + is_ac)
            table = buffer.to(tl.pointer_type(tl.uint16)) + (table_offset >> 1)
            threshold = tl.load(table).to(tl.int32)
            last_index = tl.load(table + 1).to(tl.int32)
            while tl.min(position) <= 63 * is_ac:
                # The byte is appended after the symbol is decoded, so that both loads overlap.
                has_room = bit_count <= 48
                byte = tl.load(buffer + offset, has_room & (offset < end_offset), 0).to(tl.int32)

                word = (bits << ((64 - bit_count) & 63).to(tl.uint64) >> 32).to(tl.uint32)
                window = (word >> 16).to(tl.int32)
                index = tl.maximum(window >> HUFFMAN_SHIFT, window - threshold)
                index = tl.minimum(index, last_index)
                entry = tl.load(table + HUFFMAN_HEADER_LENGTH + index).to(tl.int32)
                length = entry & 31
                size = entry >> SIZE_SHIFT & 15
                is_complete = (position <= 63 * is_ac) & (length + size <= bit_count)
                bit_count -= tl.where(is_complete, length + size, 0)
                position += tl.where(is_complete, entry >> RUN_SHIFT, 0)
                word <<= length.to(tl.uint32)
                value = (word >> 1 >> (31 - size).to(tl.uint32)).to(tl.int32)
                value -= tl.where(word.to(tl.int32) < 0, 0, (1 << size) - 1)
                if is_ac:
                    is_stored = is_complete & (position <= 64)
                else:
                    is_stored = is_complete
                    value += tl.where(component == 0, dc_y, tl.where(component == 1, dc_cb, dc_cr))
                    dc_y = tl.where(is_complete & (component == 0), value, dc_y)
                    dc_cb = tl.where(is_complete & (component == 1), value, dc_cb)
                    dc_cr = tl.where(is_complete & (component == 2), value, dc_cr)
                step = tl.load(quantization + position - 1, is_stored, 0)
                target = coefficients + ((step & 63) * LANES + lane)
                tl.store(target, (value * (step >> 6)).to(tl.int16), is_stored)

                is_data = has_room & (byte != 0xFF) & (byte & held_byte == 0)
                bits = tl.where(is_data, bits << 8 | (byte | held_byte).to(tl.uint64), bits)
                bit_count += tl.where(is_data, 8, 0)
                held_byte = tl.where(has_room, tl.where(byte == 0xFF, 0xFF, 0), held_byte)
                offset += has_room.to(tl.int32)

        tl.debug_barrier()
        workspace = _inverse_dct(columns, 8 * LANES, 1 << 10)
        for k in tl.static_range(8):
            tl.store(columns + k * 8 * LANES, (workspace[k] >> 11).to(tl.int16))
        tl.debug_barrier()
        samples = _inverse_dct(rows, LANES, (1 << 17) + (128 << 18))
        pixels = tl.zeros([8, LANES], tl.int64)
        for k in tl.static_range(8):
            pixels |= tl.minimum(tl.maximum(samples[k] >> 18, 0), 255).to(tl.int64) << (8 * k)
        is_luma = component == 0
        x = tl.where(is_luma, (mcu_column << x_shift) + (mcu_block & x_shift), mcu_column)
        y = tl.where(is_luma, (row << y_shift) + (mcu_block >> x_shift), row)
        origin = first_plane + component * plane_size + 8 * y * plane_stride + x
        tl.store(
            planes + origin[None, :] + line * plane_stride[None, :], pixels, is_active[None, :]
        )
        tl.debug_barrier()

    # Zeros were read past the cell. One of them stands for the stuffing after a final 0xFF.
    ends_with_ff = tl.load(buffer + end_offset - 1, is_cell, 0) == 0xFF
    unread_bits = bit_count - 8 * (offset - end_offset - ends_with_ff.to(tl.int32))
    is_valid = unread_bits == -end_bit & 7
    is_valid &= (dc_y == end_dc_y) & (dc_cb == end_dc_cb) & (dc_cr == end_dc_cr)
    tl.store(errors + box_index, 1, is_cell & ~is_valid)


@triton.jit
def _load_cell(cell: tl.tensor) -> tl.tuple:
    """Returns bit, box, the three DC values, column and row."""
    dc_y_cb = tl.load(cell + get_offset(CELL, "dc"))
    dc_cr_column = tl.load(cell + get_offset(CELL, "column"))
    return (
        tl.load(cell + get_offset(CELL, "bit")),
        tl.load(cell + get_offset(CELL, "box")),
        dc_y_cb << 16 >> 16,
        dc_y_cb >> 16,
        dc_cr_column << 16 >> 16,
        dc_cr_column >> 16,
        tl.load(cell + get_offset(CELL, "row")),
    )


@triton.jit
def _inverse_dct(inputs: tl.tensor, STRIDE: tl.constexpr, BIAS: tl.constexpr) -> tl.tuple:
    """One pass of the accurate integer transform (Loeffler et al.), with 13 fractional bits."""
    x0 = tl.load(inputs).to(tl.int32)
    x1 = tl.load(inputs + STRIDE).to(tl.int32)
    x2 = tl.load(inputs + 2 * STRIDE).to(tl.int32)
    x3 = tl.load(inputs + 3 * STRIDE).to(tl.int32)
    x4 = tl.load(inputs + 4 * STRIDE).to(tl.int32)
    x5 = tl.load(inputs + 5 * STRIDE).to(tl.int32)
    x6 = tl.load(inputs + 6 * STRIDE).to(tl.int32)
    x7 = tl.load(inputs + 7 * STRIDE).to(tl.int32)
    total = (x0 + x4) * 8192 + BIAS
    difference = (x0 - x4) * 8192 + BIAS
    outer = 10703 * x2 + 4433 * x6
    inner = 4433 * x2 - 10704 * x6
    even0, even3 = total + outer, total - outer
    even1, even2 = difference + inner, difference - inner
    odd0 = 11363 * x1 + 9633 * x3 + 6437 * x5 + 2260 * x7
    odd1 = 9633 * x1 - 2259 * x3 - 11362 * x5 - 6436 * x7
    odd2 = 6437 * x1 - 11362 * x3 + 2261 * x5 + 9633 * x7
    odd3 = 2260 * x1 - 6436 * x3 + 9633 * x5 - 11363 * x7
    return (
        even0 + odd0, even1 + odd1, even2 + odd2, even3 + odd3,
        even3 - odd3, even2 - odd2, even1 - odd1, even0 - odd0,
    )  # fmt: skip


@triton.jit(do_not_specialize=["cell_count"])
def convert_cells(
    boxes: tl.tensor, cells: tl.tensor, cell_count: tl.tensor, planes: tl.tensor, pixels: tl.tensor,
    IS_SUBSAMPLED: tl.constexpr, CELLS: tl.constexpr,
) -> None:  # fmt: skip
    """Upsample the chroma of each cell in uint8 `planes`, and write BGR words to `pixels`."""
    cell_index = tl.program_id(0) * CELLS + tl.arange(0, CELLS)[:, None, None]
    cell = cells + tl.minimum(cell_index, cell_count - 1) * count_words(CELL)
    _, box_index, _, _, _, column, row = _load_cell(cell)
    box = boxes + box_index * count_words(BOX)
    x_shift = tl.load(box + get_offset(BOX, "x_shift"))
    y_shift = tl.load(box + get_offset(BOX, "y_shift"))
    width = tl.load(box + get_offset(BOX, "width"))
    height = tl.load(box + get_offset(BOX, "height"))
    stride = tl.load(box + get_offset(BOX, "stride"))
    area = tl.load(box + get_offset(BOX, "area"))
    output = tl.load(box + get_offset(BOX, "output"))
    cell_width = tl.load(box + get_offset(BOX, "cell_mcus")) << (3 + x_shift)

    # A cell is 8 rows of up to 32 pixels, or 16 rows of 16.
    x = tl.arange(0, 32)[None, None, :]
    y = tl.arange(0, 8)[None, :, None]
    if IS_SUBSAMPLED:
        y = (y << y_shift) + (x >> (5 - y_shift))
        x &= 31 >> y_shift
    is_inside = (column >= 0) & (x < cell_width)
    x += column * cell_width
    y += row << (3 + y_shift)
    is_inside &= (x < width) & (y < height)
    is_color = is_inside & (tl.load(box + get_offset(BOX, "mcu_blocks")) > 1)

    luma_plane = planes + 3 * output
    position = y * stride + x
    luma = tl.load(luma_plane + position, is_inside, 0).to(tl.int32)
    if IS_SUBSAMPLED:
        # A triangle filter with weights of 3 and 1, whose rounding alternates between pixels.
        near_x, near_y = x >> x_shift, y >> y_shift
        far_x = tl.minimum(
            tl.maximum(near_x + x_shift * (2 * (x & 1) - 1), 0), (width - 1) >> x_shift
        )
        far_y = tl.minimum(
            tl.maximum(near_y + y_shift * (2 * (y & 1) - 1), 0), (height - 1) >> y_shift
        )
        bias = tl.where(x_shift + y_shift == 2, 8 - (x & 1), 4 + 4 * (x & x_shift | y & y_shift))
        taps = near_x, far_x, near_y * stride, far_y * stride
        cb = (_sum_taps(luma_plane + area, taps, is_color) + bias >> 4) - 128
        cr = (_sum_taps(luma_plane + 2 * area, taps, is_color) + bias >> 4) - 128
    else:
        cb = tl.load(luma_plane + area + position, is_color, 128).to(tl.int32) - 128
        cr = tl.load(luma_plane + 2 * area + position, is_color, 128).to(tl.int32) - 128

    luma = (luma << 16) + 32768
    blue = tl.minimum(tl.maximum(luma + 116130 * cb >> 16, 0), 255)
    green = tl.minimum(tl.maximum(luma - 22554 * cb - 46802 * cr >> 16, 0), 255)
    red = tl.minimum(tl.maximum(luma + 91881 * cr >> 16, 0), 255)
    tl.store(pixels + output + position, blue | green << 8 | red << 16, is_inside)


@triton.jit
def _sum_taps(plane: tl.tensor, taps: tl.tuple, mask: tl.tensor) -> tl.tensor:
    near_x, far_x, near_row, far_row = taps
    total = 9 * tl.load(plane + near_row + near_x, mask, 128).to(tl.int32)
    total += 3 * tl.load(plane + near_row + far_x, mask, 128).to(tl.int32)
    total += 3 * tl.load(plane + far_row + near_x, mask, 128).to(tl.int32)
    return total + tl.load(plane + far_row + far_x, mask, 128).to(tl.int32)
