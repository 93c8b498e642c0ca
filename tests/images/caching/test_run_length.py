"""Masks are cached as run lengths if the images' pixels do not fit in memory."""

import numpy as np
import pytest

from torchpose_data.images.reader import ImageReader
from torchpose_data.images.settings import ImageSettings


def read_twice(mask, memory_limit_gb=0.00123):
    """The second result, and the number of times that the mask was made."""
    reader = ImageReader(ImageSettings(memory_limit_gb=memory_limit_gb))
    calls = []
    for _ in range(2):
        actual = reader.cache_mask(lambda: mask.tobytes("A"), lambda: calls.append(1) or mask)
    return actual, len(calls)


@pytest.mark.parametrize("order", ["C", "F"])
def test_mask_is_made_once(order):
    mask = np.full((90, 70, 1), 255, np.uint8, order)
    mask[:9, :5] = 0
    mask[80:, 60:] = 17
    actual, call_count = read_twice(mask)
    np.testing.assert_array_equal(actual, mask, strict=True)
    assert call_count == 1


def test_noisy_mask_is_not_cached():
    assert (
        read_twice(np.random.default_rng(0).integers(256, size=(9, 9, 1), dtype=np.uint8))[1] == 2
    )


def test_zero_memory_limit_caches_nothing():
    assert read_twice(np.zeros((9, 9, 1), np.uint8), memory_limit_gb=0)[1] == 2
