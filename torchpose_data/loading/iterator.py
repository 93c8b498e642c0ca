"""The iterator of a `Loader`, and the rule by which the epoch advances.

With world_size == 1, every iteration is a new epoch. On several ranks, a partial iteration on one
rank must not desynchronise the epochs, and after `load_state_dict` it must not discard the resumed
epoch. In those two cases only exhaustion or `set_epoch` advances the epoch.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ..core.errors import ConfigError
from ..core.settings.warning import warn
from .fetcher import Batches, Failure
from .ordering import BatchOrder, Cursor, Step
from .sampler import StepSampler

_MAX_ABANDONED_ITERATIONS = 2
_MAX_PEEK_STEPS = 8
_EPOCH_HINT = (
    "with world_size > 1 or after load_state_dict, an iteration that stops early does not advance "
    "the epoch; call loader.set_epoch(epoch) on every rank before each epoch"
)
_logical_clock = itertools.count()


class LoaderIterator(Iterator[Any]):
    """Owns one iteration's position, and publishes it to the sampler after each batch.

    It starts at the first `next`, because Lightning calls `set_epoch` after `iter`.
    """

    def __init__(
        self,
        batch_sampler: StepSampler,
        on_start: Callable[[], None],
        on_failure: Callable[[], None],
        load_batches: Callable[[Iterator[Step], Cursor], Batches],
    ) -> None:
        self._batch_sampler = batch_sampler
        self._sampler = batch_sampler.sampler
        self._on_start = on_start
        self._on_failure = on_failure
        self._load_batches = load_batches
        self._reference = weakref.ref(self)
        self._creation_time = next(_logical_clock)
        self._start_time: int | None = None
        self._batches: Batches | None = None
        self._steps: Iterator[Step] = iter(())  # the steps of the batches not yet yielded
        self._step_count = 0  # including the steps that failed
        self._is_exhausted = False

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __del__(self) -> None:
        if self._reference in self._sampler.iterators:
            self._sampler.iterators.remove(self._reference)
            # A peek from inside a loop leaves `state_dict()` at the enclosing loop's position.
            outer = self._get_latest_iterator()
            if outer is not None and self._step_count <= min(outer._step_count, _MAX_PEEK_STEPS):
                self._sampler.cursor = outer._cursor

    def __next__(self) -> Any:
        if self._is_exhausted:
            raise StopIteration
        if self._start_time is None:
            self._start_iteration()
        # Not stored while it runs, so that after any exception `next` starts new workers.
        batches, self._batches = self._batches or self._load_remaining_batches(), None
        try:
            batch = next(batches)
        except StopIteration:
            self._finish_iteration()
            raise
        self._step_count += 1
        if isinstance(batch, Failure):
            batches.close()  # or the traceback would keep the workers alive
            self._on_failure()
            batch.raise_error()
        self._batches = batches
        self._cursor = next(self._steps).end
        self._publish_progress()
        return batch

    def _start_iteration(self) -> None:
        self._on_start()
        sampler = self._sampler
        order = self._batch_sampler.order
        # Without shuffling, all epochs of an evaluation loader have the same shards.
        is_synchronised = order.world_size > 1 and (order.training or order.shuffle)
        self._keeps_epoch = is_synchronised or sampler.loaded is not None
        outer = self._get_latest_iterator()
        if outer is not None and outer._creation_time < self._creation_time < outer._start_time:
            # Iterators that are created together, as in zip(loader, loader), take an epoch each.
            sampler.reset(Cursor(outer._cursor.epoch + 1, 0))
            self._keeps_epoch = False
        self._earlier_steps = sampler.unfinished_steps
        _validate_restart(self._earlier_steps, is_nested=outer is not None)
        self._start = self._cursor = sampler.get_start()
        _warn_of_uneven_shards(order, self._start, sampler.loaded)
        self._start_time = next(_logical_clock)
        sampler.iterators.append(self._reference)
        self._publish_progress()

    def _publish_progress(self) -> None:
        """This also undoes the effect of any nested iteration that has been dropped since."""
        sampler = self._sampler
        sampler.cursor = self._cursor
        if sampler.iterators and sampler.iterators[-1] is self._reference:
            if self._keeps_epoch:
                sampler.unfinished_steps = (*self._earlier_steps, self._step_count)
            else:
                sampler.next_start = Cursor(self._cursor.epoch + 1, 0)

    def _finish_iteration(self) -> None:
        self._is_exhausted = True
        self._publish_progress()
        next_epoch = Cursor(self._cursor.epoch + 1, 0)
        if self._reference in self._sampler.iterators:
            self._sampler.reset(max(next_epoch, self._sampler.next_start))
        self._sampler.cursor = next_epoch

    def _get_latest_iterator(self) -> Any:
        return self._sampler.iterators[-1]() if self._sampler.iterators else None

    def _load_remaining_batches(self) -> Batches:
        steps = self._batch_sampler.order.iterate_steps(self._start)
        self._steps, steps = itertools.tee(itertools.islice(steps, self._step_count, None))
        return self._load_batches(steps, self._cursor)


def _validate_restart(unfinished_steps: tuple[int, ...], is_nested: bool) -> None:
    """An iteration whose iterator still exists may be an enclosing loop, and is not counted."""
    if (abandoned_count := len(unfinished_steps) - is_nested) >= _MAX_ABANDONED_ITERATIONS:
        raise ConfigError(f"this epoch has {abandoned_count} abandoned iterations: {_EPOCH_HINT}")
    if abandoned_count > 0 and unfinished_steps[-1] > _MAX_PEEK_STEPS:
        warn(f"this iteration repeats the last {unfinished_steps[-1]} batches: {_EPOCH_HINT}")


def _warn_of_uneven_shards(order: BatchOrder, start: Cursor, loaded: Cursor | None) -> None:
    if omitted_count := order.count_omitted_samples(start):
        warn(
            f"with batch_size=1, {omitted_count} of {order.size:,} samples are omitted from this "
            "epoch so that all ranks take the same number of steps; batch_size >= 2 omits none"
        )
    if loaded is not None and start < loaded:
        warn(
            f"the resumed epoch has fewer samples left than world_size={order.world_size}, so its "
            f"last step repeats {loaded.position - start.position} to give each rank one"
        )
