"""The initialisation of a worker process, under the stock DataLoader and `make_loader`."""

import multiprocessing
import os
import threading
from functools import cache
from multiprocessing.process import BaseProcess

import cv2

_POLL_INTERVAL_SECONDS = 0.25


@cache
def set_up_worker() -> None:
    cv2.setNumThreads(0)  # or each worker has one thread per core; 1 would hang after a fork
    if parent := multiprocessing.parent_process():
        threading.Thread(target=_watch_parent, args=(parent, os.getppid()), daemon=True).start()


def _watch_parent(parent: BaseProcess, parent_pid: int) -> None:
    """Torch's watchdog misses a killed parent under forkserver, or when the pipe is full."""
    # Either check can miss: the sentinel if other children hold it, the pid under forkserver.
    while parent.is_alive() and os.getppid() == parent_pid:
        parent.join(_POLL_INTERVAL_SECONDS)
    os._exit(1)
