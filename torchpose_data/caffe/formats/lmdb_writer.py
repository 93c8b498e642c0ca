"""Writing an LMDB that Caffe can open."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb

from ...core.errors import ConfigError

MAX_RECORDS = 10**7  # keys have 7 digits, and must sort in the order they were written
# LMDB holds a transaction in memory. A small one reuses that memory, and is several times faster.
_BYTES_PER_COMMIT = 2**20
_MAX_INDEX_BYTES = 64  # per value


class LmdbWriter:
    """Appends values to a new database under the keys 0000000, 0000001, ... Use it in `with`.

    The file is renamed to data.mdb last, so that a partial one is never read as complete.
    With `sync`, closing also waits until the file is on the disk.
    """

    def __init__(self, directory: str | Path, sync: bool = True) -> None:
        self._sync = sync
        self._file = Path(directory, "data.mdb")
        self._partial = Path(directory, "unfinished")
        if self._file.exists():
            raise ConfigError(f"{directory} already holds a database; delete it or choose another")
        Path(directory).mkdir(parents=True, exist_ok=True)
        self._partial.unlink(missing_ok=True)  # left by a killed run
        # Caffe aborts on the 1.0 format, which is the library's default.
        with self._translate_errors():
            self._env = lmdb.open(
                bytes(self._partial),
                subdir=False,
                mode=0o666,
                lock=False,
                sync=False,
                lib_version=0,
            )
        self._transaction: Any = None
        self.count = self._free_bytes = 0

    def __enter__(self) -> "LmdbWriter":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            with self._translate_errors(), self._env:
                if error is not None:
                    return
                self._commit()
                if self._sync:
                    self._env.sync(True)
            self._partial.rename(self._file)
        finally:
            self._partial.unlink(missing_ok=True)

    def append(self, value: bytes | memoryview) -> None:
        """`value` is copied before this returns."""
        if self.count == MAX_RECORDS:
            raise ConfigError(f"a database holds at most {MAX_RECORDS:,} records; write several")
        size = len(value) + _MAX_INDEX_BYTES
        if size > self._free_bytes:
            with self._translate_errors():
                self._begin(max(size, _BYTES_PER_COMMIT))
        self._transaction.put(b"%07d" % self.count, value, append=True)
        self._free_bytes -= size
        self.count += 1

    def _begin(self, capacity: int) -> None:
        self._commit()
        info = self._env.info()
        # Doubled because pages may be half empty, plus a margin for the index.
        required_size = (info["last_pgno"] + 1) * self._env.stat()["psize"] + 2 * capacity + 2**20
        if required_size > info["map_size"]:
            self._env.set_mapsize(required_size + required_size // 8)
        self._transaction = self._env.begin(write=True)
        self._free_bytes = capacity

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except lmdb.Error as error:
            code = errno.ENOSPC if isinstance(error, lmdb.DiskError) else errno.EIO
            cause = f"cannot write {self._file} ({error}); check the disk's space and limits"
            raise OSError(code, cause) from None

    def _commit(self) -> None:
        if self._transaction is not None:
            self._transaction.commit()


def write_lmdb(directory: str | Path, values: Iterable[bytes | memoryview]) -> int:
    """Write `values` as a new database, and return their count."""
    with LmdbWriter(directory) as writer:
        for value in values:
            writer.append(value)
    return writer.count
