"""The base class of all datasets: indexing turns indices into requests, each with a seed."""

import operator
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ..samples import Field
from ..skeleton.model import Skeleton
from .batching import (
    PARTNER_POOLS,
    BatchPlanner,
    Request,
    make_batch,
    make_samples,
    plan_sample,
    render_sample,
    resolve_request,
)
from .buffers import release_idle_memory
from .collation import Collated
from .torch_private import feeds_default_collate, is_fetching_other_dataset

# Set by make_loader while it indexes a user's wrapper, since `dataset[i]` cannot carry it.
EPOCH: ContextVar[int | None] = ContextVar("epoch", default=None)


class Inspection(NamedTuple):
    """A sample and how it was made, as `dataset.inspect` returns it.

    Args:
        sample: the sample's tensors.
        draws: its random parameters by name; `dataset.replay(index, **draws)` makes it again.
        joints: (objects, joints, 3), x and y in the input, and 1 where the target shows the joint.
        matrix: (2, 3), from the annotations' pixels to the input's.
        boxes: (objects, 4), x1, y1, x2, y2 in the input; empty if the targets use no boxes.
        image_id: the image's id in the annotations.

    Example:
        >>> tpd.CPMLmdbDataset("demo/lmdb").inspect(0).matrix.shape
        (2, 3)
    """

    sample: Any
    draws: dict[str, Any]
    joints: np.ndarray
    matrix: np.ndarray
    boxes: np.ndarray
    image_id: int | str


class PlannedDataset[SampleType](torch.utils.data.Dataset[SampleType], BatchPlanner):
    """A subclass plans its samples; this class indexes, batches and replays them."""

    fields: dict[str, Field]  # of a sample of the usual size
    skeleton: Skeleton | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # DataLoader prefers __getitems__, which would bypass a subclass's __getitem__.
        if cls.__getitem__ is not PlannedDataset.__getitem__ and "__getitems__" not in vars(cls):
            cls.__getitems__ = None  # type: ignore[assignment]

    def __del__(self) -> None:
        release_idle_memory()

    def __getitem__(self, index: int) -> SampleType:
        """The sample, or `(sample, meta)` with `meta=True`. Its draws follow torch's generator."""
        (request,) = self._make_requests([index])
        if self._can_draw_partners and not PARTNER_POOLS.get():
            from .partners import find_batch_partner_pool  # which imports this module

            request = request._replace(partner_pool=find_batch_partner_pool(self, request.position))
        return make_samples([request])[0]

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[SampleType]]:
        """What DataLoader calls for a whole batch, if a dataset has it.

        A user's wrapper whose `__getattr__` forwards to this dataset must not seem to have it, or
        DataLoader would bypass the wrapper's `__getitem__`. So this inspects the caller.
        """
        caller = sys._getframe(1)
        if not _names_attribute("__getitems__", caller) or is_fetching_other_dataset(caller, self):
            raise AttributeError("__getitems__")
        return self._fetch_batch

    def replay(self, index: int, **draws: Any) -> SampleType:
        """Make a sample with chosen parameters instead of random ones.

        Args:
            index: which sample.
            **draws: parameters by name, as `inspect` reports them. One that is omitted is as in
                the `val` phase.

        Returns:
            What `dataset[index]` gives.

        Example:
            >>> mirrored = tpd.CPMLmdbDataset("demo/lmdb").replay(0, flip=True)
        """
        return make_samples([Request(self, self._normalize_index(index), 0, None, draws)])[0]

    def inspect(self, index: int, **draws: Any) -> Inspection:
        """Make a sample, and report how it was made.

        Args:
            index: which sample.
            **draws: parameters as for `replay`. With none, they are random as in indexing.

        Returns:
            The sample with its draws, (objects, joints, 3) joints and (2, 3) matrix.

        Example:
            >>> tpd.CPMLmdbDataset("demo/lmdb").inspect(0, flip=True).draws["flip"]
            True
        """
        request = self._make_requests([index])[0]._replace(overrides=draws or None)
        return inspect_request(request if request.epoch is None else resolve_request(request))

    @property
    def flipped_joints(self) -> np.ndarray:
        """(J,) the channel that holds each of the skeleton's joints in a flipped sample."""
        return self.skeleton.indices.mirror if self.skeleton else np.zeros(0, np.int64)

    def label_digest(self) -> bytes:
        """A hash of all the labels that are held in memory, for saved loader states."""
        return b""

    def caffe_channels(self) -> int | None:
        """The channel count of the Caffe layer's `data`, if it adds planes of zeros to ours."""
        return None

    @abstractmethod
    def source_image(self, index: int) -> np.ndarray:
        """The sample's full image as (h, w, 3) BGR bytes."""

    @abstractmethod
    def identity(self, index: int) -> bytes:
        """Bytes that distinguish this record from other data, wherever its files are moved.

        Saved loader states hold a hash of it, so it must stay the same in later releases.
        """

    @abstractmethod
    def _replace_augmentation(self, changes: dict[str, Any]) -> Self:
        """A copy with other augmentation settings, which shares the source and the caches."""

    def _fetch_batch(self, indices: Sequence[int]) -> list[Any]:
        requests = self._make_requests(indices)
        if self._can_draw_partners:  # the caller may be a Subset, whose other indices are unknown
            pool = [request.position for request in requests]
            requests = [request._replace(partner_pool=pool) for request in requests]
        if feeds_default_collate(sys._getframe(1)):
            # No user code will see single samples, so render straight into the finished batch.
            return [Collated(make_batch(requests))]
        return make_samples(requests)

    def _make_requests(self, indices: Sequence[int]) -> list[Request]:
        positions = [self._normalize_index(index) for index in indices]
        if self.settings.phase == "val":  # consumes none of the user's random numbers
            return [Request(self, position, 0) for position in positions]
        seeds = torch.randint(2**63 - 1, (len(positions),), device="cpu").tolist()
        return [Request(self, *pair, EPOCH.get()) for pair in zip(positions, seeds, strict=True)]

    def _normalize_index(self, index: int) -> int:
        index = operator.index(index)
        count = len(self)
        # With `epoch_size`, the samples that epoch 0 omits have the indices from `count` on.
        stop = len(self._source_sampler.rows) if self._source_sampler else count
        if not -count <= index < stop:
            raise IndexError(f"index {index} is outside {self!r}")
        return index if index >= 0 else index + count


def inspect_request(request: Request) -> Inspection:
    dataset = request.dataset
    plan = plan_sample(request)
    draws = plan.params._asdict()
    if dataset._augment:
        draws["augment_seed"] = plan.augment_seed
    joints, boxes = dataset._get_objects(plan)
    sample = render_sample(dataset, plan)
    return Inspection(
        sample, draws, joints, plan.view.matrix.to_array(), boxes, plan.record.image_id
    )


def _names_attribute(name: str, frame: FrameType) -> bool:
    """Whether the code in `frame` names this attribute itself; a forwarder takes any name."""
    return name in frame.f_code.co_names or name in frame.f_code.co_consts
