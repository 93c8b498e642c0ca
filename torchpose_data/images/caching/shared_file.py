"""An anonymous in-memory file, which is freed with its last process even after SIGKILL."""

import ctypes
import math
import mmap
import os
import socket
import struct
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path

_CLOSE_ON_EXEC = 1
_MAX_ATTEMPTS = 5


class SharedFile:
    """An open descriptor, closed with this object."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)


def open_shared_file(size: int) -> SharedFile:
    """A zero-filled file that a run's local ranks share, or else one of `size` / local ranks."""
    run = [os.environ.get(name) for name in ("MASTER_PORT", "MASTER_ADDR", "TORCHELASTIC_RUN_ID")]
    if run[0] and sys.platform == "linux":
        digest = blake2b(repr((run, size, os.geteuid())).encode(), digest_size=12).hexdigest()
        for _ in range(_MAX_ATTEMPTS):
            with suppress(OSError):
                return _share_between_ranks(f"torchpose-images-{digest}", size)
            time.sleep(0.01)  # the first rank may have bound but not listened yet
    return _create_file("torchpose-images", size // max(int(os.getenv("LOCAL_WORLD_SIZE") or 1), 1))


def create_anonymous_file(label: str) -> int:
    """The descriptor of a new, empty file. Linux shows `label` in /proc."""
    if sys.platform != "linux":
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    # From libc, because conda's Python lacks os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


@cache
def get_memory_limit(root: Path = Path("/")) -> float:
    """The bytes of memory that the machine has, or that its container or job may use."""
    if not hasattr(os, "sysconf"):
        return math.inf
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if os.access(groups, os.R_OK) else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            for group in (leaf := Path(path.lstrip("/")), *leaf.parents):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    limits.append(int(Path(root, "sys/fs/cgroup", mount, group, name).read_text()))
    return min(limits)


def _create_file(label: str, size: int) -> SharedFile:
    file = SharedFile(create_anonymous_file(label))
    os.ftruncate(file.descriptor, size - size % mmap.PAGESIZE)
    return file


def _share_between_ranks(name: str, size: int) -> SharedFile:
    """The first rank to bind a local socket of this name owns the file, and the others open it.

    Nothing is sent: the socket only identifies the owner, and it closes with its process.
    """
    file = _create_file(name, size)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        with suppress(OSError):
            connection.bind(f"\0{name}")
            connection.listen(socket.SOMAXCONN)
            weakref.finalize(file, os.close, connection.detach())
            return file
        connection.connect(f"\0{name}")
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, _ = struct.unpack("iII", peer)
    for link in Path(f"/proc/{pid}/fd").iterdir() if uid == os.geteuid() else ():
        with suppress(FileNotFoundError):
            if os.readlink(link).startswith(f"/memfd:{name}"):
                return SharedFile(os.open(link, os.O_RDWR))
    raise OSError("cannot open the first rank's file")
