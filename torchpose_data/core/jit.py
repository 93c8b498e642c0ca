"""The numba decorators that compile every kernel."""

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import cache, wraps
from hashlib import blake2b
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first use, and cache the machine code on disk."""
    options = {"nogil": True, "error_model": "numpy"}
    # numba's cache would not notice a change in a kernel that this one calls from another file.
    function.__qualname__ += "_" + _hash_kernel_sources(Path(function.__code__.co_filename).parent)
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # a read-only installation and no home directory
        return numba.njit(function, cache=_create_temporary_cache(), **options)


def strided_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """A kernel for arrays of any layout, compiled once per dtype rather than once per layout.

    Its first argument may be read-only. Only the dtypes of its arrays may vary between calls.
    """
    dispatcher: Any = kernel(function)
    compiled: dict[tuple[Any, ...], Any] = {}

    def get_signature(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        types = [numba.typeof(argument) for argument in arguments]
        types[0] = types[0].copy(readonly=True)
        return tuple(k.copy(layout="A") if isinstance(k, numba.types.Array) else k for k in types)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        dtypes = tuple([a.dtype for a in arguments if isinstance(a, np.ndarray)])
        if dtypes not in compiled:
            compiled[dtypes] = dispatcher.compile(get_signature(arguments))
        return compiled[dtypes](*arguments)

    return cast(Function, call)


@cache
def _create_temporary_cache() -> bool:
    """Create a cache that workers inherit, so that they do not recompile in every epoch."""
    try:
        directory = tempfile.mkdtemp(prefix="torchpose-kernels-")
    except OSError:
        return False
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    os.environ["NUMBA_CACHE_DIR"] = directory
    numba.core.config.reload_config()
    return True


@cache
def _hash_kernel_sources(directory: Path) -> str:
    """A hash of the modules in `directory` that define a kernel or a numba intrinsic."""
    sources = (path.read_bytes() for path in sorted(directory.glob("*.py")))
    kernel_sources = (text for text in sources if re.search(rb"@\w*kernel|numba", text))
    return blake2b(b"".join(kernel_sources), digest_size=4).hexdigest()
