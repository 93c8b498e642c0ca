"""Access to the fields of `records` by name, resolved at compile time."""

import numpy as np
import triton
import triton.language as tl


def describe_record(record: np.dtype) -> tl.constexpr:
    """Name each 32-bit word of `record`. As a string, the layout is part of Triton's cache key."""
    names = ["-"] * (record.itemsize // 4)
    for name, (_, offset, *_) in reversed(dict(record.fields or {}).items()):
        names[offset // 4] = name
    return tl.constexpr(" ".join(names))


@triton.constexpr_function
def get_offset(description: str, name: str) -> int:
    """The index of the word in which the field `name` starts."""
    return description.split().index(name)


@triton.constexpr_function
def count_words(description: str) -> int:
    return len(description.split())
