"""Helpers for tests of image readers."""

from torchpose_data.core.affine import shift


def read_window(image, window, reduction=1):
    """The pixels of a `LazyImage` in (left, top, right, bottom)."""
    left, top, right, bottom = window
    pixels, x, y = image.decode_patch(shift(-left, -top), (bottom - top, right - left), reduction)
    return pixels[top - y : bottom - y, left - x : right - x]
