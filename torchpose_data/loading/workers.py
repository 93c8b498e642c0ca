"""Fetches batches in a stock DataLoader's worker processes, and manages their lifetime."""

import gc
import multiprocessing
import os
import signal
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from .fetcher import SHARED_MEMORY_HINT, Batches, BatchFetcher
from .ordering import Step
from .read_ahead import add_upcoming_steps
from .torch_private import get_worker_processes, shut_down_workers
from .worker_setup import set_up_worker

_GUARD_HINT = (
    "workers that are not forked import the main script: put its code under "
    '`if __name__ == "__main__":` and custom classes in a module, or set num_workers=0'
)
_SIGNAL_HINTS = {
    "SIGKILL": "the system may be out of memory: lower num_workers, prefetch or batch_size",
    "SIGBUS": f"a mapped file was truncated, or /dev/shm is full: {SHARED_MEMORY_HINT}",
}

# The first use of multiprocessing, even tqdm's lock, records the default start method as if the
# user had set it. Registering an equivalent instance distinguishes a later `set_start_method`.
_internals = vars(multiprocessing.context)
_default_context = _internals["_default_context"]._default_context
_internals["_concrete_contexts"][_default_context._name] = type(_default_context)()


def get_start_context() -> Any:
    """The start method that the user set; by default fork on Linux, which needs no main guard."""
    is_unset = multiprocessing.get_start_method(allow_none=True) is None
    if sys.platform == "linux" and (is_unset or multiprocessing.get_context() is _default_context):
        return multiprocessing.get_context("fork")
    return multiprocessing.get_context()


class _StepSource:
    """A sampler whose steps are replaced for each iteration."""

    steps: Iterable[Step] = ()

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)


class WorkerPool:
    """Runs one iteration at a time with `loader`'s attributes. DevicePrefetcher pins memory."""

    def __init__(self, loader: DataLoader[Any], fetcher: BatchFetcher, seed: int) -> None:
        self.fetcher = fetcher
        self._source = _StepSource()
        has_workers = self._has_workers = loader.num_workers > 0
        context = (loader.multiprocessing_context or get_start_context()) if has_workers else None
        self._imports_main = context is not None and context.get_start_method() != "fork"
        if self._imports_main and getattr(multiprocessing.current_process(), "_inheriting", False):
            sys.exit(_GUARD_HINT)  # this is a worker that is importing an unguarded script
        self._loader = DataLoader(
            fetcher,
            batch_size=None,
            sampler=self._source,
            collate_fn=skip_collation,
            num_workers=loader.num_workers,
            prefetch_factor=(loader.prefetch_factor or 1) if has_workers else None,
            persistent_workers=has_workers,
            timeout=loader.timeout,
            multiprocessing_context=context,
            worker_init_fn=partial(_initialize_worker, loader.dataset, loader.worker_init_fn),
            generator=torch.Generator().manual_seed(seed),  # or torch would use the global one
        )
        self.shut_down = partial(_shut_down, self._loader, os.getpid())
        weakref.finalize(self, self.shut_down)

    @property
    def is_alive(self) -> bool:
        return all(process.is_alive() for process in get_worker_processes(self._loader))

    def fetch_batches(self, steps: Iterator[Step]) -> Batches:
        if self.fetcher.reads_ahead:
            steps = add_upcoming_steps(steps, self._loader.num_workers, self.fetcher.batch_size)
        self._source.steps = steps
        try:
            yield from self._loader if self._has_workers else map(self.fetcher.__getitem__, steps)
        except GeneratorExit:
            raise
        except BaseException as error:
            message = self._describe_exit(error) if isinstance(error, Exception) else None
            self.shut_down(force=True)
            if message:
                raise RuntimeError(message) from None
            raise

    def _describe_exit(self, error: Exception) -> str | None:
        """How a worker exited, if one did. Its descriptors close just before its exit is seen."""
        processes = {process.sentinel: process for process in get_worker_processes(self._loader)}
        guard_hint = f"; {_GUARD_HINT}" * self._imports_main
        if not processes and isinstance(error, ConnectionError | EOFError):
            return f"a loader worker exited during startup{guard_hint}"
        for sentinel in wait(list(processes), timeout=0.5) if processes else ():
            process = processes[sentinel]
            process.join(1)
            if (code := process.exitcode or 0) >= 0:
                return f"loader worker {process.pid} exited with status {code}{guard_hint}"
            name = next((item.name for item in signal.Signals if item == -code), f"signal {-code}")
            hint = _SIGNAL_HINTS.get(name, "num_workers=0 may show the cause")
            return f"loader worker {process.pid} was killed by {name}; {hint}"
        return None


def skip_collation(batch: Any) -> Any:
    return batch


def _shut_down(loader: DataLoader[Any], owner_pid: int, force: bool = False) -> None:
    processes = get_worker_processes(loader)
    if not processes or os.getpid() != owner_pid:
        return
    # is_alive also reaps exited workers, so that torch's SIGCHLD handler does not report them.
    force |= bool([process for process in processes if not process.is_alive()])
    for process in processes if force else ():
        process.terminate()
    shut_down_workers(loader, were_terminated=force)


def _initialize_worker(
    dataset: Any, worker_init_fn: Callable[[int], object] | None, worker_id: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    set_up_worker()
    gc.freeze()  # a full collection would write to, and so copy, every page of the parent's objects
    worker_info: Any = get_worker_info()
    worker_info.dataset.is_in_worker = True
    object.__setattr__(worker_info, "dataset", dataset)  # the user's dataset, not the fetcher
    if worker_init_fn is not None:
        worker_init_fn(worker_id)
