"""Mean files: compute_image_mean's for a Caffe LMDB, and DataHeatmap's per-video means."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..core.affine import Window
from ..core.errors import ConfigError, DataError
from ..core.limits import MAX_BLOB_BYTES
from ..datasets.factory import defer_white_level
from ..datasets.pose import PoseDataset
from ..experiment import Experiment
from ..tools.factory import UNCACHED, open_experiment
from ..tools.output import get_input_paths, stage_file
from ..tools.parallel import get_thread_count, parallel_map
from ..tools.progress import show_progress
from .datasets.datum import DatumLmdbDataset
from .formats.mean_file import is_mean_file, write_mean_image, write_video_means
from .sources.lists import PoseLines

_BYTES_PER_TASK = 2**23


def compute_mean(
    source: str | Path | Experiment,
    out: str | Path | None = None,
    *,
    split: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    show: bool = True,
) -> np.ndarray | list[np.ndarray]:
    """Compute the mean that the source's dataset subtracts.

    Args:
        source: an experiment or its file, a Caffe LMDB of images, or a DataHeatmap list.
        out: the .binaryproto file to write it to. Default: None, for no file.
        split: the experiment's split. Default: `train`, or the first.
        workers: threads that decode images. Default: one per core.
        overwrite: whether to replace an earlier mean file. Default: False.
        show: whether to show progress, on stderr. Default: True.

    Returns:
        For an LMDB, one (C, H, W) float32 image, for `mean_file`. For a list, an (h, w, 3) RGB
        image for each video, for `meanfile`.

    Example:
        >>> records = {"dataset": {"type": "DatumLmdbDataset", "source": "demo/lmdb"}}
        >>> tpd.compute_mean(tpd.experiment_from(records), show=False).shape
        (6, 192, 256)
    """
    experiment = open_experiment(source)
    thread_count = get_thread_count(workers)
    dataset_type = experiment.dataset_type(split)
    # With these settings each sample counts once, is not cropped, and needs no mean yet.
    settings: dict[str, Any]
    compute: Callable[[Any, int, bool], Any]
    if dataset_type.caffe_layer == "Data":
        compute = _compute_mean_image
        settings = {"mean_file": None, "crop_size": 0}
    elif dataset_type.caffe_layer == "DataHeatmap":
        compute = _compute_video_means
        settings = {"meanfile": None, "sample_per_cluster": False, "segmentation": False}
    else:
        raise ConfigError(
            f"{dataset_type.__name__} subtracts no mean file; use an ordinary Caffe LMDB or a "
            "DataHeatmap list, or set pixel_mean"
        )
    with defer_white_level():  # these are the training images, only without augmentation
        dataset: Any = experiment.dataset(split, phase="val", **UNCACHED, **settings)
    if out is None:
        return compute(dataset, thread_count, show)
    inputs = get_input_paths(experiment)
    with stage_file(out, overwrite, inputs, is_mean_file) as path:
        mean = compute(dataset, thread_count, show)
        if isinstance(mean, list):
            write_video_means(path, mean)
        else:
            write_mean_image(path, mean)
    return mean


def _compute_mean_image(dataset: DatumLmdbDataset, thread_count: int, show: bool) -> np.ndarray:
    first = dataset.record(0)
    step = max(_BYTES_PER_TASK // first.size, 1)

    def sum_records(start: int) -> np.ndarray:
        total: np.ndarray = np.zeros_like(first, "u4" if first.dtype == np.uint8 else "f8")
        for index in range(start, min(start + step, len(dataset))):
            record = dataset.record(index)
            if (record.shape, record.dtype) != (first.shape, first.dtype):
                raise DataError(
                    f"{dataset.where(index)}: the record is {_format_shape(record)}, but "
                    f"the first is {_format_shape(first)}; sizes must match, or use mean_value"
                )
            total += record
        return total

    starts = range(0, len(dataset), step)
    total = np.zeros_like(first, np.float64)
    with parallel_map(sum_records, starts, thread_count, 2 * thread_count) as sums:
        for part in show_progress(sums, len(starts), "mean", show):
            total += part
    return np.ascontiguousarray((total / len(dataset)).transpose(2, 0, 1), np.float32)


def _format_shape(record: np.ndarray) -> str:
    height, width, channels = record.shape
    return f"{channels} x {height} x {width} {record.dtype}"


def _compute_video_means(dataset: PoseDataset, thread_count: int, show: bool) -> list[np.ndarray]:
    """Average each image into its window of its video's frame."""
    videos = _group_windows_by_video(dataset)

    def load_resized(line: tuple[int, Window]) -> np.ndarray:
        index, (left, top, right, bottom) = line
        try:
            image = dataset.source_image(index)
        except DataError as error:
            raise dataset.locate_error(index, error) from None
        return cv2.resize(image, (right - left, bottom - top), interpolation=cv2.INTER_AREA)

    # A video with no line gets one pixel, so that a window in it is rejected when it is used.
    means = [np.zeros((1, 1, 3), np.float32)] * max(videos)
    lines = [line for windows in videos.values() for line in windows.items()]
    with parallel_map(load_resized, lines, thread_count, 2 * thread_count) as results:
        images = iter(show_progress(results, len(lines), "mean", show))
        for video, windows in videos.items():
            means[video - 1] = _average_images(list(windows.values()), images)
        next(images, None)  # closes the progress bar
    return means


def _group_windows_by_video(dataset: PoseDataset) -> dict[int, dict[int, Window]]:
    """Return, for each video, the window of each of its lines."""
    if not isinstance(dataset.source, PoseLines):
        raise ConfigError(
            f"source: {dataset.source!r} is not a DataHeatmap list, so it has no videos to "
            "average; set pixel_mean instead"
        )
    videos: dict[int, dict[int, Window]] = defaultdict(dict)
    count = height = width = 0
    for index in range(len(dataset)):
        try:
            video, window = dataset.source.poses.get_mean_window(index)
        except DataError as error:
            raise dataset.locate_error(index, error) from None
        videos[video][index] = window
        count = max(count, video)
        height, width = max(height, window.bottom), max(width, window.right)
        if count * (3 * (height + 1) * width + 6 * count) * 4 > MAX_BLOB_BYTES:
            raise DataError(
                f"{dataset.where(index)}: {count:,} videos of {width:,} x {height:,} exceed a "
                "mean file's limit of 2 GiB; check the line's window, and number videos from 1"
            )
    return videos


def _average_images(windows: list[Window], images: Iterator[np.ndarray]) -> np.ndarray:
    """Return the RGB mean of the next images. Uncovered pixels get the mean colour."""
    size = max(window.bottom for window in windows), max(window.right for window in windows)
    total = np.zeros((*size, 3), np.uint32)
    counts = np.zeros((*size, 1), np.uint32)
    for window, image in zip(windows, images, strict=False):
        window.crop(total)[...] += image
        window.crop(counts)[...] += 1
    mean_color = total.sum(axis=(0, 1)) / counts.sum()
    return np.where(counts, total / counts.clip(1), mean_color)[..., ::-1].astype(np.float32)
