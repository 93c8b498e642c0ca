"""A loader's position between iterations, as the samplers that training frameworks expect."""

import operator
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch.distributed as distributed
from torch.utils.data import BatchSampler, DistributedSampler

from ..core.errors import ConfigError
from .ordering import BatchOrder, Cursor


class EpochSampler(DistributedSampler[int]):
    """Lightning does not shard a DistributedSampler again, and calls its `set_epoch`."""

    def __init__(self, order: BatchOrder, follows_process_group: bool) -> None:
        self._order = order
        self._follows_process_group = follows_process_group
        self.seed = order.seed
        self.shuffle = order.shuffle
        self.drop_last = False
        self.reset(Cursor(0, 0))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"iterators": []}

    def __iter__(self) -> Iterator[int]:
        """This rank's indices in the next iteration."""
        steps = self.order.iterate_steps(self.get_start())
        return (index for step in steps for index in step.indices)

    def __len__(self) -> int:
        steps = replace(self.order, endless=False).iterate_steps(Cursor(0, 0))
        return sum(len(step.indices) for step in steps)

    @property
    def order(self) -> BatchOrder:
        """Not cached, because the process group may be initialised after the loader."""
        is_distributed = distributed.is_available() and distributed.is_initialized()
        if not (self._follows_process_group and is_distributed):
            return self._order
        rank = distributed.get_rank()
        return replace(self._order, rank=rank, world_size=distributed.get_world_size())

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.order.rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.order.world_size

    @property
    def epoch(self) -> int:  # type: ignore[override]
        return (self.get_start() if self.cursor == self.loaded else self.cursor).epoch

    def get_start(self) -> Cursor:
        """Where the next iteration starts."""
        if self.loaded is None:
            return self.next_start
        order = self.order
        start = order.align_cursor(self.loaded)
        if self._skips_finished_epoch and not order.endless and order.is_epoch_end(start):
            return Cursor(start.epoch + 1, 0)
        return start

    def set_epoch(self, epoch: int) -> None:
        if (epoch := operator.index(epoch)) < 0:
            raise ConfigError(f"epoch must be >= 0; got {epoch}")
        loaded = self.loaded if self.loaded and self.loaded.epoch == epoch else None
        self.reset(loaded or Cursor(epoch, 0), is_loaded=loaded is not None)

    def resume(self, cursor: Cursor) -> None:
        self.reset(cursor, is_loaded=True)
        self._skips_finished_epoch = True

    def reset(self, start: Cursor, is_loaded: bool = False) -> None:
        """Start the next iteration at `start`, whatever the running ones go on to yield."""
        self.next_start = start
        self.cursor = start  # after the last batch yielded
        self.loaded = start if is_loaded else None
        self._skips_finished_epoch = False
        self.iterators: list[weakref.ref[Any]] = []  # started since the reset, oldest first
        self.unfinished_steps: tuple[int, ...] = ()  # the step count of each that kept its epoch


class StepSampler(BatchSampler):
    """This rank's batches in the next iteration, as lists of indices."""

    sampler: EpochSampler

    @property
    def order(self) -> BatchOrder:
        return replace(self.sampler.order, drop_last=self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        return (step.indices for step in self.order.iterate_steps(self.sampler.get_start()))

    def __len__(self) -> int:
        if self.order.endless:
            raise TypeError("a loader with endless=True has no length")
        return len(self.order)
