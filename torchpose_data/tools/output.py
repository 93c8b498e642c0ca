"""Atomic output of a directory or a file, which replaces only a command's own earlier output."""

import errno
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..caffe.formats.lmdb_reader import find_lmdb_file
from ..core.errors import ConfigError, escape_text
from ..experiment import Experiment
from ..storage.local import open_regular
from .progress import format_size

type InputPaths = Iterable[str | Path | None]

MANIFEST = ".torchpose-data"  # lists the entries written, the only ones that `overwrite` may delete
_OVERWRITE_HINT = "choose another path, or replace it with --overwrite (overwrite=True)"
_NEVER_OVERWRITTEN = "so it is never overwritten; choose another path"
_SPACE_HINT = "free some space, choose another disk, or write fewer samples"
_MIN_FREE_BYTES = 2**20


class _DiskSpaceError(OSError):
    """The output does not fit on its disk."""


def resolve_path(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def get_input_paths(experiment: Experiment) -> list[Path]:
    """Return the experiment's file and every path in the settings of its splits."""
    settings = [vars(experiment.settings(split)) for split in experiment.splits]
    return find_paths([experiment.path, settings])


def find_paths(value: object) -> list[Path]:
    """Return the paths in nested mappings and sequences."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [path for item in value for path in find_paths(item)]
    return [value] if isinstance(value, Path) else []


@contextmanager
def stage_directory(
    output: str | Path,
    *,
    overwrite: bool = False,
    expected_bytes: int,
    inputs: InputPaths = (),
    marker: str | None = None,
    show: bool = True,
) -> Iterator[Path]:
    """Yield an empty directory that is renamed to `output` if the block succeeds.

    Args:
        overwrite, inputs, marker: as for `validate_replaceable`.
        expected_bytes: the approximate output size, which must fit on the disk.
        show: whether to print the size to stderr.
    """
    path = resolve_path(output)
    inputs = list(inputs)
    with _stage(path, lambda: validate_replaceable(path, overwrite, inputs, marker)) as staged:
        free_bytes = shutil.disk_usage(path.parent).free
        sizes = f"about {format_size(expected_bytes)} to {path} ({format_size(free_bytes)} free)"
        if expected_bytes > free_bytes:
            raise _DiskSpaceError(errno.ENOSPC, f"not enough space to write {sizes}; {_SPACE_HINT}")
        if show:
            print(escape_text(f"writing {sizes}"), file=sys.stderr)
        staged.mkdir()
        yield staged
        names = sorted(entry.relative_to(staged).as_posix() for entry in staged.rglob("*"))
        # Every LMDB file has the same name, so only its size reveals a substitution.
        lmdb_names = [name for name in names if name.endswith(".mdb")]
        lmdb_sizes = {name: (staged / name).stat().st_size for name in lmdb_names}
        manifest = {"version": 1, "files": names, "sizes": lmdb_sizes}
        (staged / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")


def stage_file(
    output: str | Path,
    overwrite: bool = False,
    inputs: InputPaths = (),
    is_previous_output: Callable[[Path], bool] | None = None,
) -> AbstractContextManager[Path]:
    """Yield a path with the name of `output`, which is moved there if the block succeeds.

    Args:
        overwrite: whether to replace a file that `is_previous_output` accepts.
        inputs: the paths being read, which are never replaced.
    """
    path = resolve_path(output)
    input_paths = _resolve_inputs(inputs)

    def validate_file() -> None:
        if not path.exists():
            return
        if not path.is_file():
            raise ConfigError(f"{path} is a directory or a device; expected a file path")
        if path in input_paths:
            raise ConfigError(f"{path} is an input, {_NEVER_OVERWRITTEN}")
        # An empty file, such as `mktemp` creates, has no content to lose.
        if path.stat().st_size and not (is_previous_output and is_previous_output(path)):
            problem = "already exists and is no earlier output of this command"
            raise ConfigError(f"{path} {problem}, {_NEVER_OVERWRITTEN}")
        if not overwrite:
            raise ConfigError(f"{path} already exists; {_OVERWRITE_HINT}")

    validate_file()  # before `_stage` creates a directory beside a device, such as /dev/stdout
    return _stage(path, validate_file)


def validate_replaceable(
    output: Path, overwrite: bool, inputs: InputPaths = (), marker: str | None = None
) -> None:
    """Raise unless the directory `output` is absent, empty, or a replaceable earlier output.

    Args:
        overwrite: whether to replace an earlier output. Nothing else is ever replaced.
        inputs: the paths being read, which `output` must not contain.
        marker: a file name that distinguishes this command's outputs from those of others.
    """
    if not output.exists():
        return
    if not output.is_dir():
        raise ConfigError(f"{output} is a file; expected a new directory")
    if os.path.ismount(output) or resolve_path(".").is_relative_to(output):
        raise ConfigError(f"{output} is the working directory or a mount; choose a subdirectory")
    for path in _resolve_inputs(inputs):
        if path.is_relative_to(output):
            raise ConfigError(f"{output} contains the input {path}; choose another path")
    if not any(output.iterdir()):
        return
    names: set[str] = set()
    sizes: dict[str, int] = {}
    with suppress(OSError, ValueError, TypeError, KeyError):
        with open_regular(output / MANIFEST) as file:
            manifest = json.load(file)
        sizes = dict(manifest["sizes"]) if "sizes" in manifest else {}
        names = {MANIFEST, *manifest["files"]}
    for directory, subdirectories, files in output.walk():
        for path in map(directory.joinpath, sorted(subdirectories + files)):
            name = path.relative_to(output).as_posix()
            is_listed = name in names or path.name == "lock.mdb"  # Caffe creates it when reading
            if not is_listed or (name in sizes and sizes[name] != path.lstat().st_size):
                problem = f"contains {name}, which is no part of an earlier output"
                raise ConfigError(f"{output} already exists and {problem}, {_NEVER_OVERWRITTEN}")
    if marker is not None and marker not in names:
        raise ConfigError(f"{output} is the output of another command, {_NEVER_OVERWRITTEN}")
    if not overwrite:
        raise ConfigError(f"{output} already exists; {_OVERWRITE_HINT}")


def _resolve_inputs(inputs: InputPaths) -> list[Path]:
    # The data.mdb of a directory may be a symlink to another location.
    return [resolve_path(p) for path in inputs if path for p in (path, find_lmdb_file(path))]


@contextmanager
def _stage(output: Path, validate: Callable[[], None]) -> Iterator[Path]:
    """Yield a path in a locked, hidden sibling of `output`, and then move it to `output`."""
    staging = output.parent / f".{output.name}.partial"
    staged = staging / "new" / output.name
    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            # The default handlers of these signals exit without running any cleanup.
            for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
                if signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, lambda received, _: sys.exit(128 + received))
                    cleanup.callback(signal.signal, number, signal.SIG_DFL)
        missing_parents = [parent for parent in output.parents if not parent.exists()]
        for directory in reversed([staging, *missing_parents]):  # callbacks run in reverse
            cleanup.callback(_remove_if_possible, directory.rmdir)
        staging.mkdir(parents=True, exist_ok=True)
        try:
            cleanup.enter_context(FileLock(staging / "lock", timeout=0))  # released on process exit
        except Timeout:
            raise ConfigError(f"another run is writing {output}; wait for it to end") from None
        cleanup.callback(_remove_if_possible, (staging / "lock").unlink)
        cleanup.callback(_reset_staging, staging, output)
        _reset_staging(staging, output)  # after a killed run
        validate()
        staged.parent.mkdir()
        try:
            yield staged
            if output.exists():  # a power failure must not lose both versions
                _sync_paths(*staged.parent.rglob("*"))
        except (OSError, RuntimeError) as error:  # LMDB and HDF5 report short writes without errno
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            is_full = is_full or shutil.disk_usage(staging).free <= _MIN_FREE_BYTES
            if not is_full or isinstance(error, _DiskSpaceError):
                raise
            problem = f"the disk filled up while writing {output}, and nothing was kept"
            raise _DiskSpaceError(errno.ENOSPC, f"{problem}; {_SPACE_HINT}") from error
        validate()  # again, as hours may have passed
        if output.is_dir():
            output.rename(staging / "old")
        staged.replace(output)
        _sync_paths(output.parent)  # the old output is deleted next


def _reset_staging(staging: Path, output: Path) -> None:
    if (staging / "old").exists():  # restored if a run ended between the two renames
        (staging / "old").rename(staging / "replaced" if output.exists() else output)
    for name in ("new", "replaced"):
        shutil.rmtree(staging / name, ignore_errors=True)


def _remove_if_possible(remove: Callable[[], None]) -> None:
    with suppress(OSError):  # a directory may not be empty, and Windows cannot unlink an open file
        remove()


def _sync_paths(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            with suppress(OSError), ExitStack() as cleanup:  # not every system syncs directories
                cleanup.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
                os.fsync(descriptor)
        else:
            with open(path, "r+b") as file:
                os.fsync(file)
