"""Every private torch name that the package uses. Check this file against each new release."""

import threading
from types import FrameType
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, Subset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data._utils.pin_memory import pin_memory

__all__ = ["ExceptionWrapper", "default_collate_fn_map", "pin_memory", "pytree"]

# A DataLoader makes each batch with `collate_fn(dataset.__getitems__(indices))` in this method.
_FETCH = _MapDatasetFetcher.fetch.__code__
_SUBSET_FETCH = Subset.__getitems__.__code__


def is_fetching_other_dataset(caller: FrameType, dataset: object) -> bool:
    """Whether `caller` is torch's code, fetching a batch from something other than `dataset`."""
    is_torch = caller.f_code is _FETCH or caller.f_code is _SUBSET_FETCH
    return is_torch and caller.f_locals["self"].dataset is not dataset


def feeds_default_collate(caller: FrameType | None) -> bool:
    """Whether samples returned to `caller` reach `default_collate` through no other code."""
    while caller is not None and caller.f_code is _SUBSET_FETCH:
        caller = caller.f_back
    if caller is None or caller.f_code is not _FETCH:
        return False
    return caller.f_locals["self"].collate_fn is default_collate


def find_stock_batch(frame: FrameType | None) -> tuple[Any, list[Any]] | None:
    """The dataset and the indices of the batch that a DataLoader is fetching below `frame`."""
    while frame is not None and frame.f_code is not _FETCH:
        frame = frame.f_back
    if frame is None:
        return None
    fetcher, indices = frame.f_locals["self"], frame.f_locals["possibly_batched_index"]
    return fetcher.dataset, indices if fetcher.auto_collation else [indices]


def get_worker_processes(loader: DataLoader[Any]) -> list[Any]:
    """The running workers of a loader with `persistent_workers`."""
    return getattr(loader._iterator, "_workers", [])


def shut_down_workers(loader: DataLoader[Any], were_terminated: bool) -> None:
    iterator: Any = loader._iterator
    loader._iterator = None
    if were_terminated:  # one may hold this event's lock, on which torch would deadlock
        iterator._workers_done_event = threading.Event()
    iterator._shutdown_workers()
