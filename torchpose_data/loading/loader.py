"""`make_loader`: a DataLoader whose samples depend only on (seed, epoch, index)."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from ..core.errors import ConfigError
from ..core.rng import derive_seed
from ..core.settings.validation import takes_settings
from ..core.settings.warning import warn
from .fetcher import Batches, BatchFetcher
from .frameworks import PROXY_ATTRIBUTES, create_proxy
from .iterator import LoaderIterator
from .ordering import BatchOrder, Cursor, Step
from .prefetcher import DevicePrefetcher, resolve_device
from .sampler import EpochSampler, StepSampler
from .settings import LoaderSettings, get_default_worker_count
from .state import Fingerprint, compute_fingerprint, deserialize_state, serialize_state
from .workers import WorkerPool
from .wrappers import FlatDataset, find_datasets


@takes_settings(LoaderSettings)
def make_loader(dataset: Any, settings: LoaderSettings) -> "Loader":
    """A DataLoader that is reproducible, resumes, shards by rank and feeds a device.

    Args:
        dataset: one of ours, a `Subset` or `ConcatDataset` of them, or any map-style dataset.

    Returns:
        A `Loader`. Its batches are the dataset's samples with one more axis in front, such as
        (N, 3, H, W) `data`; with `meta=True` they are `[batch, meta]`.

    Example:
        >>> loader = tpd.make_loader(tpd.CPMLmdbDataset("demo/lmdb"), batch_size=10)
        >>> next(iter(loader)).data.shape
        torch.Size([10, 3, 368, 368])
    """
    return Loader(dataset, settings)


class Loader(DataLoader[Any]):
    """The DataLoader that `make_loader` returns. Each iteration over it is the next epoch.

    Args:
        dataset: the dataset to load.
        settings: the keywords of `make_loader`.

    Example:
        >>> loader = tpd.make_loader(tpd.CPMLmdbDataset("demo/lmdb"), batch_size=10)
        >>> state = loader.state_dict()  # save it with the checkpoint
        >>> loader.load_state_dict(state)
    """

    dataset: Any
    sampler: EpochSampler
    _iterator: Any  # the idle WorkerPool; Lightning sets this attribute to None to stop workers

    # Accelerate: return this loader unchanged from `prepare`, and include it in `save_state`.
    _is_accelerate_prepared = True
    use_stateful_dataloader = True

    def __init__(self, dataset: Any, settings: LoaderSettings, **lightning_keywords: Any) -> None:
        self.settings = settings
        self._fetcher = BatchFetcher(FlatDataset(dataset), settings)
        if resolve_device(settings).type != "cuda" and settings.device and settings.pin_memory:
            warn(f"pin_memory has no effect with device={settings.device!r}")
        # Lightning rebuilds the loader with its own batch sampler: for `predict`, one that records
        # our sampler's indices; for `overfit_batches`, one over a SequentialSampler.
        batch_sampler = lightning_keywords.get("batch_sampler")
        sampler = getattr(batch_sampler, "sampler", None)
        if isinstance(sampler, EpochSampler):
            self._steps = StepSampler(sampler, settings.batch_size, drop_last=False)
        else:
            sampler = _create_sampler(self._fetcher.flat, settings, batch_sampler is None)
            batch_sampler = StepSampler(sampler, settings.batch_size, settings.drop_last)
            self._steps = batch_sampler
        if (worker_count := settings.num_workers) is None:
            worker_count = get_default_worker_count()
        if (is_persistent := settings.persistent_workers) is None:
            is_persistent = not self._fetcher.runs_user_code  # which may change between epochs
        super().__init__(
            dataset,
            batch_sampler=batch_sampler,
            num_workers=worker_count,
            collate_fn=settings.collate_fn,
            pin_memory=settings.pin_memory and settings.device is None,
            timeout=settings.timeout,
            worker_init_fn=settings.worker_init_fn,
            multiprocessing_context=settings.multiprocessing_context if worker_count else None,
            prefetch_factor=settings.prefetch if worker_count else None,
            persistent_workers=is_persistent and worker_count > 0,
        )
        drop_last = self._steps.drop_last
        vars(self).update(sampler=sampler, batch_size=settings.batch_size, drop_last=drop_last)

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        return LoaderIterator(self._steps, self._prepare_iteration, self.close, self._load_batches)

    if not TYPE_CHECKING:  # a type checker would accept any attribute

        def __getattribute__(self, name):
            if name in PROXY_ATTRIBUTES and sys._getframe(1).f_code.co_name == "skip_first_batches":
                return getattr(create_proxy(self, self.sampler), name)
            return super().__getattribute__(name)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_prefetcher"}
        return state | {"_iterator": None}

    @property
    def epoch(self) -> int:
        """The current epoch, or the next one once an iteration is exhausted."""
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration this epoch. A loaded state within that epoch is kept."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded, as built-in values valid on all ranks."""
        if self.sampler.cursor.position == 0:
            self._refresh_dataset()
        return serialize_state(self._steps.order, self._fingerprint, self.sampler.cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume the next iteration from a `state_dict()`. A state of other data is rejected."""
        self._refresh_dataset()
        self.sampler.resume(deserialize_state(state, self._steps.order, self._fingerprint))

    def close(self) -> None:
        """Stop idle workers now, not when the loader is deleted. An iteration starts new ones."""
        pool, self._iterator = self._iterator, None
        if pool is not None:
            pool.shut_down()

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return compute_fingerprint(self._fetcher.flat)

    @cached_property
    def _prefetcher(self) -> DevicePrefetcher | None:
        settings = self.settings
        is_used = settings.device or settings.dtype or settings.channels_last or settings.pin_memory
        return DevicePrefetcher(settings, find_datasets(self.dataset)) if is_used else None

    def _refresh_dataset(self) -> None:
        """Apply the user's changes between epochs, such as new `Subset.indices`."""
        previous = self._fetcher.flat
        current = FlatDataset(self.dataset)
        if current.size != previous.size:
            raise ConfigError(
                f"the dataset had {previous.size:,} samples when its loader was created, and has "
                f"{current.size:,} now; create a new loader"
            )
        if not current.has_same_samples(previous):
            self._fetcher = BatchFetcher(current, self.settings)
            vars(self).pop("_fingerprint", None)

    def _prepare_iteration(self) -> None:
        self._refresh_dataset()
        if self.batch_sampler is not self._steps and not self.settings.endless:
            deque(self.batch_sampler or (), maxlen=0)  # Lightning records each batch's indices

    def _load_batches(self, steps: Iterator[Step], start: Cursor) -> Batches:
        if self._iterator is not None and self._iterator.fetcher is not self._fetcher:
            self.close()
        fetcher = self._fetcher
        fetcher.check_renderer()
        pool, self._iterator = self._iterator, None  # a concurrent iteration gets another pool
        if pool is None or not pool.is_alive:
            # For generators that the user's worker_init_fn seeds from get_worker_info().seed.
            seed = derive_seed(self.settings.seed, *start, self.sampler.rank)
            pool = WorkerPool(self, fetcher, seed)
        try:
            with closing(pool.fetch_batches(steps)) as batches:
                prefetcher = self._prefetcher
                yield from prefetcher.prefetch(batches, fetcher.renderer) if prefetcher else batches
        finally:
            if self.persistent_workers and pool.is_alive:
                self._iterator = pool
            else:
                pool.shut_down()


def _create_sampler(flat: FlatDataset, settings: LoaderSettings, may_shuffle: bool) -> EpochSampler:
    phases = {dataset.settings.phase for dataset in find_datasets(*flat.datasets)}
    training = "train" in phases if phases else settings.shuffle is not False
    order = BatchOrder(
        size=flat.size,
        batch_size=settings.batch_size,
        seed=settings.seed,
        shuffle=may_shuffle and (training if settings.shuffle is None else settings.shuffle),
        drop_last=settings.drop_last,
        endless=settings.endless,
        training=training,
        rank=settings.rank or 0,
        world_size=settings.world_size or 1,
    )
    return EpochSampler(order, follows_process_group=settings.world_size is None)
