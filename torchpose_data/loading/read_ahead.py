"""Threads that wait for remote images, so that the requests of several batches overlap."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice

from ..storage.files import MAX_CONCURRENT_REQUESTS
from .ordering import Step

_MAX_UPCOMING_STEPS = 8


def get_executor() -> ThreadPoolExecutor:
    return _create_executor(os.getpid())  # a forked worker has none of its parent's threads


@cache
def _create_executor(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS, "torchpose-read")


def add_upcoming_steps(steps: Iterable[Step], worker_count: int, batch_size: int) -> Iterator[Step]:
    """Each step with the next ones of its worker. DataLoader assigns steps round-robin."""
    stride = max(worker_count, 1)
    depth = min(-(-MAX_CONCURRENT_REQUESTS // batch_size), _MAX_UPCOMING_STEPS)
    steps = iter(steps)
    window = deque(islice(steps, stride * depth + 1))
    while window:
        yield window[0]._replace(upcoming=tuple(islice(window, stride, None, stride)))
        window.popleft()
        window.extend(islice(steps, 1))
