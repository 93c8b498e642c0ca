"""An invalid record raises at once, unless `check` is collecting all errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .errors import DataError

_collected_errors: ContextVar[list[str] | None] = ContextVar("collected_errors", default=None)


def report_error(message: str) -> None:
    """Raise DataError. Under `collect_errors`, return: the caller must skip the invalid value."""
    messages = _collected_errors.get()
    if messages is None:
        raise DataError(message) from None
    messages.append(message)


@contextmanager
def collect_errors(messages: list[str]) -> Iterator[None]:
    """Append this thread's reports to `messages`. Data read in the block is incomplete."""
    token = _collected_errors.set(messages)
    try:
        yield
    finally:
        _collected_errors.reset(token)
