"""Progress bars and size formatting for long-running commands."""

import sys
import threading
from collections.abc import Iterable

from tqdm import tqdm


class _ProgressBar(tqdm):
    """tqdm's default lock is shared with forked processes, and a killed one never releases it."""

    monitor_interval = 0  # no monitor thread, which could hold the lock during a fork


_ProgressBar.set_lock(threading.RLock())


def show_progress[Item](
    items: Iterable[Item], total: int, description: str, show: bool = True
) -> Iterable[Item]:
    """Wrap `items` in a progress bar on stderr, updated every 30 s if that is not a terminal."""
    interval = 0.1 if sys.stderr.isatty() else 30
    return _ProgressBar(items, description, total, mininterval=interval, unit="", disable=not show)


def format_size(byte_count: float) -> str:
    return tqdm.format_sizeof(byte_count, "B")
