"""A bounded parallel map on threads: decoding, copying and writing all release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched

from ..core.errors import ConfigError
from ..loading.settings import count_available_cores

PENDING_TASKS_PER_THREAD = 4


def get_thread_count(workers: int | None) -> int:
    """Return `workers`, or by default the number of cores available to this process."""
    if workers is not None and workers < 1:
        raise ConfigError(f"workers must be >= 1, or None for all cores; got {workers}")
    return workers or count_available_cores()


@contextmanager
def parallel_map[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    max_pending_tasks: int | None = None,
    items_per_task: int = 1,
) -> Iterator[Iterator[Result]]:
    """Yield an iterator of the results in order, of which only a bounded number are in memory.

    Args:
        max_pending_tasks: item n + `max_pending_tasks` x `items_per_task` is not started while
            the result of item n is the latest one yielded.
        items_per_task: use several if an item takes little longer than waking a thread.
    """
    max_pending_tasks = max_pending_tasks or thread_count * PENDING_TASKS_PER_THREAD
    pool = ThreadPoolExecutor(thread_count)

    def iterate_results() -> Iterator[Result]:
        pending: deque[Future[list[Result]]] = deque()
        for task in batched(items, items_per_task):
            pending.append(pool.submit(lambda task: list(map(function, task)), task))
            if len(pending) >= max_pending_tasks:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()

    try:
        yield iterate_results()
    finally:
        pool.shutdown(cancel_futures=True)
