"""The version of a local file, as part of a cache key."""

import os
import re

_IDENTITY = re.compile(rb"\0file -?\d+ -?\d+ -?\d+ ([^\0]*)\0")


def get_file_identity(path: str | os.PathLike[str], status: os.stat_result | None = None) -> bytes:
    """Bytes that change when the file does; empty if there is no such file.

    For an open file, pass its `os.fstat` as `status`: `path` may have been replaced since.
    """
    try:
        status = status or os.stat(path)
    except (OSError, ValueError):
        return b""
    # ctime as well, because copying and unpacking tools restore mtime.
    times = status.st_mtime_ns, status.st_ctime_ns
    return b"\0file %d %d %d %s\0" % (status.st_size, *times, os.fsencode(path))


def strip_versions(key: bytes) -> bytes:
    """`key` with each file identity replaced by its path, which survives a change of the file."""
    return _IDENTITY.sub(rb"\1", key)


def check_versions(key: bytes) -> list[bool]:
    """For each file identity in `key`, whether it is still current."""
    return [get_file_identity(os.fsdecode(m[1])) == m[0] for m in _IDENTITY.finditer(key)]
