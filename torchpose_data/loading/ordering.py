"""The indices of each rank's batches, as a pure function of the settings and a cursor."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.errors import ConfigError
from ..core.rng import derive_seed


class Cursor(NamedTuple):
    """A position in the stream of samples."""

    epoch: int
    position: int  # the samples of this epoch that all ranks together have consumed


class Step(NamedTuple):
    """One batch of one rank."""

    epochs: list[int]  # of each index; with `endless`, a batch may span several
    indices: list[int]
    end: Cursor
    upcoming: tuple["Step", ...] = ()  # the same worker's next steps, if images are remote


@dataclass(frozen=True)
class BatchOrder:
    """Each step takes the next range of an epoch's permutation and shards it over the ranks."""

    size: int
    batch_size: int
    seed: int
    shuffle: bool
    drop_last: bool
    endless: bool
    training: bool  # every rank must take every step
    rank: int
    world_size: int

    def __post_init__(self) -> None:
        wraps = self.endless and not self.drop_last
        if self.size == 0 and self.endless:
            raise ConfigError("endless=True requires a dataset with at least 1 sample; got 0")
        if self.size and not wraps and self.is_epoch_end(Cursor(0, 0)):
            ranks = f" on each of {self.world_size} ranks" if self.world_size > 1 else ""
            raise ConfigError(
                f"{self.size:,} samples make no {'full ' * self.drop_last}batch{ranks}; use "
                + ("a smaller batch_size or drop_last=False" if self.drop_last else "fewer ranks")
            )

    def __len__(self) -> int:
        """This rank's step count in a full epoch."""
        global_size = self.batch_size * self.world_size
        full_steps = max(self.size // global_size - 1, 0)  # only the last two can be smaller
        last_ranges = self._iterate_ranges(full_steps * global_size)
        return full_steps + sum(stop - start > self.rank for start, stop in last_ranges)

    def count_omitted_samples(self, start: Cursor) -> int:
        """The samples after `start` that no rank takes, although `drop_last` is off."""
        is_truncated = self._trains_on_all_samples and self.batch_size == 1
        return (self.size - start.position) % self.world_size if is_truncated else 0

    def align_cursor(self, cursor: Cursor) -> Cursor:
        """Move `cursor` back if a run on fewer ranks left less than one sample for each rank."""
        is_short = 0 < self.size - cursor.position < self.world_size
        from_fewer_ranks = self.batch_size > 1 or cursor.position % self.world_size
        if self._trains_on_all_samples and is_short and from_fewer_ranks:
            return Cursor(cursor.epoch, self.size - self.world_size)
        return cursor

    def is_epoch_end(self, cursor: Cursor) -> bool:
        return self._get_step_size(self.size - cursor.position) == 0

    def iterate_steps(self, cursor: Cursor) -> Iterator[Step]:
        """From `cursor` to the end of its epoch or, with `endless`, through all later epochs."""
        if self.endless and not self.drop_last:
            yield from self._iterate_wrapping_steps(cursor)
        for epoch in itertools.count(cursor.epoch) if self.endless else [cursor.epoch]:
            permutation = self._get_permutation(epoch)
            for start, stop in self._iterate_ranges(cursor.position * (epoch == cursor.epoch)):
                if indices := permutation[start + self.rank : stop : self.world_size].tolist():
                    yield Step([epoch] * len(indices), indices, Cursor(epoch, stop))

    @property
    def _trains_on_all_samples(self) -> bool:
        return self.training and not (self.drop_last or self.endless)

    def _get_permutation(self, epoch: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(self.size)
        # NumPy guarantees that RandomState's stream never changes.
        words = divmod(derive_seed(self.seed, epoch), 2**32)
        return np.random.RandomState(words).permutation(self.size)

    def _get_step_size(self, remaining: int) -> int:
        """How many of the epoch's `remaining` samples the next step takes, over all ranks."""
        ranks = self.world_size
        global_size = self.batch_size * ranks
        if remaining < global_size:
            return 0 if self.drop_last or (self.training and remaining < ranks) else remaining
        if 0 < remaining - global_size < ranks and self.batch_size > 1 and not self.drop_last:
            return remaining - ranks  # the last step then has one sample for each rank
        return global_size

    def _iterate_ranges(self, start: int) -> Iterator[tuple[int, int]]:
        while step_size := self._get_step_size(self.size - start):
            yield start, start + step_size
            start += step_size

    def _iterate_wrapping_steps(self, cursor: Cursor) -> Iterator[Step]:
        """Full batches only: as in Caffe, the next epoch completes an epoch's last batch."""
        epoch, position = cursor
        permutation = self._get_permutation(epoch)
        global_size = self.batch_size * self.world_size
        shard = slice(self.rank, None, self.world_size)
        while True:
            epochs: list[int] = []
            indices: list[int] = []
            while len(indices) < global_size:
                if position == self.size:
                    epoch += 1
                    position = 0
                    permutation = self._get_permutation(epoch)
                chunk = permutation[position : position + global_size - len(indices)].tolist()
                epochs += [epoch] * len(chunk)
                indices += chunk
                position += len(chunk)
            yield Step(epochs[shard], indices[shard], Cursor(epoch, position))
