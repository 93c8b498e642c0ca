"""Skipping the Huffman codes of a block without decoding its pixels.

A block is one DC value, coded as its difference from the last of its component, and then up to 63
AC values. A symbol's low 4 bits count the extra bits after its code. An AC symbol's high 4 bits
count the zeros before its value; symbol 0 ends the block early.
"""

from typing import Any

import numpy as np

from ...core.jit import kernel
from .bits import get_top_bits, inlined, peek_bits, to_int64

Record = Any  # one element of a structured array

MAX_LOOKUP_BITS = 12
END_OF_BLOCK = 0
INVALID = 2**40  # a bit position past the end of any stream
_SIXTEEN_ZEROS = 0xF0
_END_FLAG = 128  # added to the count of a block's values by END_OF_BLOCK
_DECODER = np.dtype(
    [
        ("bits", np.int64),  # the index width of the two lookup tables
        ("first", np.uint16, 2**MAX_LOOKUP_BITS),  # symbol << 8 | code length; 0 for a longer code
        ("combined", np.uint16, 2**MAX_LOOKUP_BITS),  # AC values << 8 | bits, of all whole codes
        ("codes", np.int64, 16),  # code << 8 | code length, of the first 16 symbols
        ("counts", np.uint8, 16),  # of the codes of each length
        ("symbols", np.uint8, 256),
    ]
)


@kernel
def build_decoders(data: np.ndarray, tables: np.ndarray, bits: int) -> np.ndarray:
    """Decoders for valid tables at these offsets of `data`: DC and AC alternate; 0 is unused."""
    decoders = np.empty(len(tables), _DECODER)
    for i, offset in enumerate(tables):
        if offset:
            decoders[i].bits = bits
            _read_table(data, offset, decoders[i])
            if i % 2:
                _combine_codes(decoders[i])
    return decoders


@inlined
def read_dc(stream: np.ndarray, bit: int, decoder: Record) -> tuple[int, int]:
    """The DC difference at `bit`, and its end bit."""
    word = peek_bits(stream, bit)
    size, length = _read_symbol(word, decoder)
    value = get_top_bits(word << np.uint64(length), size)
    is_negative = value < (1 << size) >> 1
    return value - is_negative * ((1 << size) - 1), bit + length + size if length else INVALID


@inlined
def encode_dc(difference: int, decoder: Record) -> tuple[int, int]:
    """The bits that code a DC difference, and their count."""
    size = 0
    while size < 15 and abs(difference) >> size:
        size += 1
    code, extra = decoder.codes[size], (difference - (difference < 0)) & ((1 << size) - 1)
    return code >> 8 << size | extra, (code & 255) + size


@inlined
def skip_ac(stream: np.ndarray, bit: int, decoder: Record) -> int:
    """The end bit of the AC values that start at `bit`."""
    count = 1
    word = peek_bits(stream, bit)
    shift = np.uint64(64 - decoder.bits)
    while count < 64:
        next_word = peek_bits(stream, bit)  # this load overlaps the table lookup
        entry = to_int64(decoder.combined[word >> shift])
        values, length = entry >> 8, entry & 255
        if count + values % _END_FLAG >= 64:  # a long code, or the block may end within these codes
            symbol, length = _read_symbol(next_word, decoder)
            values = _count_values(symbol)
            if not length or (symbol & 15 and count + values > 64):
                return INVALID
            length += symbol & 15
        count, bit, word = count + values, bit + length, next_word << np.uint64(length)
    return bit


@inlined
def _read_symbol(word: np.uint64, decoder: Record) -> tuple[int, int]:
    """The symbol whose code starts `word`, and that code's length; 0 if there is no such code."""
    entry = to_int64(decoder.first[word >> np.uint64(64 - decoder.bits)])
    if entry:
        return entry >> 8, entry & 255
    first_code = first_symbol = 0
    for length in range(1, 17):
        rank, count = get_top_bits(word, length) - first_code, to_int64(decoder.counts[length - 1])
        if rank < count:
            return to_int64(decoder.symbols[first_symbol + rank]), length
        first_code, first_symbol = (first_code + count) << 1, first_symbol + count
    return 0, 0


@inlined
def _count_values(symbol: int) -> int:
    """The number of coefficients that an AC symbol codes."""
    return (symbol >> 4) + 1 if symbol & 15 or symbol == _SIXTEEN_ZEROS else _END_FLAG


@kernel
def _read_table(data: np.ndarray, offset: int, decoder: Record) -> None:
    code = rank = filled = 0
    for size in range(16):
        decoder.codes[size] = 1
    for length in range(1, 17):
        decoder.counts[length - 1] = data[offset + length - 1]
        for _ in range(data[offset + length - 1]):
            symbol = decoder.symbols[rank] = data[offset + 16 + rank]
            if symbol < 16:
                decoder.codes[symbol] = code << 8 | length
            if length <= decoder.bits:
                start, filled = filled, (code + 1) << (decoder.bits - length)
                for prefix in range(start, filled):
                    decoder.first[prefix] = symbol << 8 | length
            code, rank = code + 1, rank + 1
        code <<= 1
    for prefix in range(filled, 1 << decoder.bits):
        decoder.first[prefix] = 0


@kernel
def _combine_codes(decoder: Record) -> None:
    prefix_count = 1 << decoder.bits
    for prefix in range(prefix_count):
        values = used = 0
        while used < decoder.bits and values < 48:
            entry = to_int64(decoder.first[np.uint64(prefix << used & (prefix_count - 1))])
            if not entry or used + (entry & 255) > decoder.bits:
                break
            values, used = (
                values + _count_values(entry >> 8),
                used + (entry & 255) + (entry >> 8 & 15),
            )
        decoder.combined[prefix] = values << 8 | used if used else 64 << 8
