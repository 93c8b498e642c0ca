"""Caffe's two kinds of mean file: compute_image_mean's one image, and DataHeatmap's one per video.

DataHeatmap's is a blob of N x 3 x H x W whose first 2N values are each mean's height and width.
The means follow with the blob's strides, so all of them are offset by 2N values.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...core.errors import DataError
from .blob_file import read_blob, write_blob


def read_mean_image(path: str | Path) -> np.ndarray:
    """Return compute_image_mean's (C, H, W) float32 mean, in the database's channel order."""
    blob = _read_finite(path)
    if _read_video_sizes(blob) is not None:
        raise DataError(
            f"{path}: this is DataHeatmap's per-video mean file, for `meanfile`; "
            "`mean_file` takes the single image that compute_image_mean writes"
        )
    if blob.ndim not in (3, 4) or blob.shape[:-3] not in [(), (1,)] or blob.size == 0:
        raise DataError(f"{path}: a mean image is 1 x C x H x W, but this blob is {blob.shape}")
    return blob.reshape(blob.shape[-3:])


def write_mean_image(path: str | Path, mean: np.ndarray) -> None:
    """Write a (C, H, W) mean as compute_image_mean does."""
    if mean.ndim != 3:
        raise DataError(f"{path}: a mean image is C x H x W, but this one is {mean.shape}")
    write_blob(path, mean[None], legacy_shape=True)


def read_video_means(path: str | Path) -> list[np.ndarray]:
    """Return DataHeatmap's means, video 1 first: each (h, w, 3) float32 RGB."""
    blob = _read_finite(path)
    sizes = _read_video_sizes(blob)
    if sizes is None:
        is_single = blob.shape[:-3] in [(), (1,)] and blob.ndim >= 3
        hint = ", probably a single image from compute_image_mean" if is_single else ""
        raise DataError(
            f"{path}: `meanfile` takes DataHeatmap's per-video means (N x 3 x H x W, starting with "
            f"each video's height and width); got a blob of {blob.shape} without valid sizes{hint}"
        )
    return [_view_mean(blob, video, *size).copy() for video, size in enumerate(sizes)]


def write_video_means(path: str | Path, means: Sequence[np.ndarray]) -> None:
    """Write one (h, w, 3) RGB mean per video, of any sizes, as DataHeatmap reads them."""
    shapes = [mean.shape for mean in means]
    if not shapes or any(len(shape) != 3 or shape[2] != 3 or 0 in shape for shape in shapes):
        raise DataError(f"{path}: expected one h x w x 3 mean per video; got {shapes!r:.200}")
    sizes = np.array([mean.shape[:2] for mean in means])
    height, width = sizes.max(axis=0)
    extra_rows = -(-sizes.size // width)  # so that the last mean fits despite the offset
    blob = np.zeros((len(means), 3, height + extra_rows, width), np.float32)
    blob.flat[: sizes.size] = sizes.ravel()
    for video, mean in enumerate(means):
        _view_mean(blob, video, *sizes[video])[:] = mean
    write_blob(path, blob, legacy_shape=True)


def is_mean_file(path: Path) -> bool:
    """Return whether `path` is a mean file of either type."""
    try:
        blob = read_blob(path)
    except DataError:
        return False
    return (blob.ndim == 4 and len(blob) == 1) or _read_video_sizes(blob) is not None


def _read_finite(path: str | Path) -> np.ndarray:
    blob = read_blob(path)
    if not np.isfinite(blob).all():
        raise DataError(f"{path}: the mean holds NaN or infinity; compute it again")
    return blob


def _view_mean(blob: np.ndarray, video: int, height: int, width: int) -> np.ndarray:
    """Return an (h, w, 3) view of one mean. Raises ValueError if it exceeds the blob."""
    per_video, per_channel, per_row, per_value = blob.strides
    offset = 2 * len(blob) * per_value + video * per_video
    strides = (per_row, per_value, per_channel)
    return np.ndarray((height, width, 3), np.float32, blob.data, offset, strides)


def _read_video_sizes(blob: np.ndarray) -> list[list[int]] | None:
    """Return each mean's height and width; None if this is not a per-video file."""
    if blob.ndim != 4 or blob.shape[1] != 3 or blob.size == 0:
        return None
    sizes = blob.flat[: 2 * len(blob)].reshape(-1, 2)
    if (sizes != np.floor(sizes)).any() or (sizes < 1).any() or (sizes > blob.shape[2:]).any():
        return None
    integer_sizes = sizes.astype(int).tolist()
    try:
        last = _view_mean(blob, len(blob) - 1, *integer_sizes[-1])
    except ValueError:
        return None
    # A single mean's first two pixels may resemble a size, but it has values outside that size.
    if len(blob) == 1 and np.count_nonzero(blob) > np.count_nonzero(last) + 2:
        return None
    return integer_sizes
