"""Opening a local file without blocking on a FIFO."""

import errno
import os
import stat
from typing import BinaryIO


def open_regular(path: str | os.PathLike[str], max_bytes: int | None = None) -> BinaryIO:
    """The file, unbuffered. An OSError's `strerror` says why a FIFO or a huge file is rejected."""
    file = open(path, "rb", buffering=0, opener=_open_nonblocking)  # noqa: SIM115
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        reason = "it is a pipe or a device, not a regular file"
    elif max_bytes is not None and status.st_size > max_bytes:
        reason = f"its {status.st_size:,} bytes are past the limit of {max_bytes:,}"
    else:
        return file
    file.close()
    raise OSError(errno.EINVAL, reason)


def _open_nonblocking(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))
