"""`predict_poses`: read the frames once, run one or two networks on them, and link the results."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
import torch

from ...codecs.outputs import validate_count, validate_threshold
from ...core.errors import ConfigError
from ...core.limits import MAX_OBJECTS_PER_IMAGE
from ...datasets.description import Description
from ...datasets.pose import PoseDataset
from ...datasets.unlabelled import ImageDataset
from ...images.reader import ImageRef
from ...images.video import VideoFrame
from ...inference.tracking import InstanceTable, Predictions, link_instances
from ...sources.unlabelled import ImageSequence
from ..progress import show_progress
from .inputs import InputDataset
from .stage import Model, Stage, StageOptions

_BATCHES_PER_TABLE = 16  # amortises the fixed cost of masking and linking a table


def predict_poses(
    model: Model,
    source: Any,
    like: PoseDataset | Description,
    *,
    detector: tuple[Model, PoseDataset | Description] | None = None,
    flip_test: bool = False,
    device: str | int | torch.device | None = None,
    batch_size: int = 16,
    min_score: float = 0.2,
    max_instances: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    show: bool = True,
) -> Predictions:
    """Run a network over images or a video, and link its instances into tracks.

    Args:
        model: any callable from a batch of inputs to the decoder's arguments, in order and on the
            labels' scale: (pafs, heatmaps), (centermap, xy_offset, wh, pts_offset),
            (boxes, scores, joints, classes), or what `decode_joints` takes.
            A `torch.nn.Module` runs in evaluation mode.
        source: a video, a directory, an image, an array or a list of these, as for `ImageDataset`.
        like: the dataset that `model` was trained on, or its `describe()`.
        detector: for a top-down `model`, the (model, like) of a network that finds the instances.
            Default: None, for one instance that fills each image.
        flip_test: whether to average with the outputs for the mirrored input. Default: False.
        device: of the inputs; a `Module` is moved there. Default: the `Module`'s, or the CPU.
        batch_size: the number of inputs in one call of a model. Default: 16.
        min_score: the score that an instance must exceed; with a detector, its box. Default: 0.2.
        max_instances: the most instances of each class in a frame. Default: None, for no limit but
            the decoder's 100.
        storage_options: for fsspec, if `source` is a URL. Default: None.
        show: whether to show a progress bar on stderr. Default: True.

    Returns:
        `Predictions`, whose `joints` is (frames, instances, J, 3) with NaN where absent.

    Example:
        >>> like = tpd.TopDownDataset("demo/train.json").describe()
        >>> model = torch.nn.Conv2d(3, 17, 4, stride=4)
        >>> tpd.predict_poses(model, [np.zeros((60, 80), np.uint8)] * 2, like).joints.shape
        (2, 1, 17, 3)
    """
    validate_count("batch_size", batch_size, 2**20)
    if max_instances is not None:
        validate_count("max_instances", max_instances, MAX_OBJECTS_PER_IMAGE)
    min_score = validate_threshold(min_score, "min_score")
    options = StageOptions(device, batch_size, flip_test, min_score, max_instances)
    dataset = ImageDataset(source, like=like, storage_options=storage_options)
    images = cast(ImageSequence, dataset.source.images)
    if detector is not None and not dataset.crop.per_instance:
        raise ConfigError("detector applies only to a top-down model; remove it")
    if detector is not None and not (isinstance(detector, tuple | list) and len(detector) == 2):
        raise ConfigError(f"detector must be a pair (model, like); got a {type(detector).__name__}")
    first_stage = stage = Stage(model, InputDataset(images, like=like), options)
    if detector is not None:
        first_stage = Stage(detector[0], InputDataset(images, like=detector[1]), options)
        if first_stage.dataset.crop.per_instance:
            raise ConfigError("detector must take full images; got a top-down network")

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(_set_evaluation_mode(model))
        stack.enter_context(_set_evaluation_mode(first_stage.model))
        reader = stack.enter_context(ThreadPoolExecutor(1, "torchpose-frames"))
        progress: Any = show_progress((), len(images), "predicting", show)
        stack.callback(progress.close)

        def predict_batches() -> Iterator[InstanceTable]:
            for index, frames in enumerate(_read_batches(images, batch_size, reader)):
                table = first_stage.detect_instances(frames)
                if detector is not None:
                    table = stage.refine_instances(frames, table, first_stage)
                progress.update(len(frames))
                yield table._replace(frames=index * batch_size + table.frames)

        tables = (
            stage.mask_joints(InstanceTable.from_tables(group), first_stage.class_names)
            for group in itertools.batched(predict_batches(), _BATCHES_PER_TABLE)
        )
        return link_instances(tables, dataset, first_stage.class_names, first_stage.identities)


@contextlib.contextmanager
def _set_evaluation_mode(model: Model) -> Iterator[None]:
    module = model if isinstance(model, torch.nn.Module) else torch.nn.Module()
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for submodule, is_training in modes:
            submodule.training = is_training


def _read_batches(
    images: ImageSequence, batch_size: int, reader: ThreadPoolExecutor
) -> Iterator[list[ImageRef]]:
    """Yield each batch of `images`, while `reader` decodes the video frames of the next one."""
    remaining = itertools.chain.from_iterable(images.parts)

    def read_batch() -> list[ImageRef]:
        batch = itertools.islice(remaining, batch_size)
        return [_DecodedFrame(image) if isinstance(image, VideoFrame) else image for image in batch]

    future = reader.submit(read_batch)
    while batch := future.result():
        future = reader.submit(read_batch)
        yield batch


class _DecodedFrame:
    """A `Frame` that holds the pixels of a video's frame, so that both stages can read them."""

    def __init__(self, frame: VideoFrame) -> None:
        self._frame = frame
        self._pixels = frame.read()

    def __str__(self) -> str:
        return str(self._frame)

    def identity(self) -> bytes:
        return b""

    def read(self) -> np.ndarray:
        return self._pixels
