"""The records that the host writes and the kernels read. Offsets refer to the packed buffer."""

import numpy as np

# A Huffman table is a threshold and then an array of uint16 entries. With the next 16 bits of the
# stream as `window`, the index of the entry is max(window >> HUFFMAN_SHIFT, window - threshold):
# short codes are found by their first bits, and the few long codes by all 16.
HUFFMAN_SHIFT = 7
HUFFMAN_HEADER_LENGTH = 4  # uint16 values: the threshold, the last index and padding
# An entry is: code length | value bits << SIZE_SHIFT | coefficients consumed << RUN_SHIFT.
SIZE_SHIFT = 5
RUN_SHIFT = 9

# A box of cells of one JPEG. Its chroma has one block in an MCU.
JPEG_BOX = np.dtype(
    [
        ("stream", np.int32),  # the byte offset that the bit positions of its cells refer to
        ("height", np.int32),  # in pixels, without the padding of the last MCUs
        ("width", np.int32),
        ("stride", np.int32),  # pixels in a row of the decoder's outputs
        ("area", np.int32),  # pixels in each of those outputs
        ("output", np.int32),  # the sum of `area` over earlier boxes
        ("x_shift", np.int32),  # log2 of the luma blocks along each side of an MCU
        ("y_shift", np.int32),
        ("mcu_blocks", np.int32),
        ("cell_mcus", np.int32),
        ("box_columns", np.int32),  # in MCUs
        ("image_columns", np.int32),
        ("first_mcu", np.int32),  # the index in the image of the box's upper left MCU
        ("restart_interval", np.int32),
        ("huffman", np.int32, (3, 2)),  # byte offsets of each component's DC and AC tables
        ("quantization", np.int32, (3, 64)),  # in zigzag order: step << 6 | row-major position
    ]
)

# The state of the entropy decoder before a cell. The next record has the state after it.
CELL = np.dtype(
    [
        ("bit", np.int32),
        ("box", np.int32),
        ("dc", np.int16, 3),
        ("column", np.int16),  # in the box; -1 if this record only ends the previous cell
        ("row", np.int32),
    ]
)

# A `Layer` whose pixels are 32-bit words, with the first channel in the lowest byte.
LAYER = np.dtype(
    [
        ("inverse", np.float64, 6),  # the matrix from the sample to the pixels
        ("is_decoded", np.int32),  # whether `offset` refers to the JPEG decoder's output
        ("offset", np.int32),  # in words, as is `stride`
        ("stride", np.int32),
        ("height", np.int32),
        ("width", np.int32),
        ("left", np.int32),  # of the destination rectangle
        ("top", np.int32),
        ("right", np.int32),
        ("bottom", np.int32),
        ("edge", np.float32),
        ("weight", np.float32),
        ("padding", np.int32),
    ]
)

SAMPLE = np.dtype(
    [
        ("first_layer", np.int32),
        ("end_layer", np.int32),
        ("first_step", np.int32),  # rows of the table of color steps
        ("end_step", np.int32),
        ("fill", np.float32),
        ("is_rgb", np.int32),  # whether `data` reverses the channels of a layer
        ("normalization", np.float32, (2, 3)),  # in the order of `data`; repeated for gray
    ]
)

SEGMENT_COLUMNS = "x y unit_x unit_y length left top right bottom"  # float64
