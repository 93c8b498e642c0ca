"""Support for Accelerate's `skip_first_batches`, with which Hugging Face's Trainer resumes.

That function builds a stock DataLoader from our loader's attributes, and drops the first items of
its batch sampler. Over the user's dataset, that would give other augmentations and no `device`.
So it reads the attributes of a proxy, whose batches come from an iteration of our loader.
"""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from .ordering import Cursor
from .sampler import EpochSampler
from .workers import skip_collation

PROXY_ATTRIBUTES = frozenset(
    """dataset sampler batch_sampler collate_fn num_workers prefetch_factor persistent_workers
    pin_memory timeout worker_init_fn multiprocessing_context""".split()
)


def create_proxy(loader: DataLoader[Any], sampler: EpochSampler) -> DataLoader[Any]:
    steps: Any = _LoaderSteps(loader, sampler)
    return DataLoader(steps, batch_sampler=steps, collate_fn=skip_collation)


class _LoaderSteps(Dataset[Any]):
    """A batch sampler of each step's start cursor, and the dataset that these cursors index."""

    def __init__(self, loader: DataLoader[Any], sampler: EpochSampler) -> None:
        self._loader = loader
        self._sampler = sampler
        self._iterator: Iterator[Any] | None = None
        self.set_epoch = sampler.set_epoch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Cursor]:
        start = self._sampler.get_start()
        for step in self._sampler.order.iterate_steps(start):
            yield start
            start = step.end

    def __getitems__(self, start: Cursor) -> Any:
        if self._iterator is None or start != self._sampler.cursor:
            self._sampler.resume(start)
            self._iterator = iter(self._loader)
        batch = next(self._iterator)
        order = self._sampler.order
        if not order.endless and order.is_epoch_end(self._sampler.cursor):
            next(self._iterator, None)  # exhaustion advances the epoch
        return batch
