import os
import subprocess
import sys

import pytest

from torchpose_data.core.jit import _hash_kernel_sources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="blocks Linux's cache directories")

CALLER = """
from callee import amount
from torchpose_data.core.jit import kernel

@kernel
def total():
    return 1 + amount()
"""
CALLEE = "from torchpose_data.core.jit import kernel\n@kernel\ndef amount():\n    return {}\n"
NUMBA_CALLEE = "from numba import njit\n@njit\ndef amount():\n    return {}\n"
CALL_IN_CHILD_AND_PARENT = """
import multiprocessing
from caller import total

child = multiprocessing.get_context("fork").Process(target=total)
child.start(), child.join()
print(total(), len(total.stats.cache_hits))
"""


def run_kernel(directory, amount, callee=CALLEE, **environment):
    (directory / "caller.py").write_text(CALLER)
    (directory / "callee.py").write_text(callee.format(amount))
    environment = os.environ | {"NUMBA_CACHE_DIR": ""} | environment
    command = [sys.executable, "-B", "-c", CALL_IN_CHILD_AND_PARENT]
    return subprocess.check_output(command, cwd=directory, env=environment, text=True).split()


@pytest.mark.slow
@pytest.mark.parametrize("callee", [CALLEE, NUMBA_CALLEE], ids=["kernel", "numba"])
def test_changed_callee_invalidates_cached_caller_in_another_file(tmp_path, callee):
    assert run_kernel(tmp_path, 10, callee) == ["11", "1"]
    assert run_kernel(tmp_path, 20, callee) == ["21", "1"]


@pytest.mark.parametrize(("text", "is_hashed"), [("@strided_kernel", True), ("import os", False)])
def test_cache_key_covers_only_modules_with_kernels(tmp_path, text, is_hashed):
    hashes = set()
    for version in "ab":
        (directory := tmp_path / version).mkdir()
        (directory / "module.py").write_text(f"{text}  # {version}")
        hashes.add(_hash_kernel_sources(directory))
    assert len(hashes) == 1 + is_hashed


@pytest.mark.slow
def test_unwritable_cache_compiles_once_and_leaves_no_files(tmp_path):
    blocked = tmp_path / "__pycache__"
    temporary = tmp_path / "tmp"
    blocked.touch()  # unlike permissions, a file at this path blocks root too
    temporary.mkdir()
    assert run_kernel(tmp_path, 10, XDG_CACHE_HOME=blocked, TMPDIR=temporary) == ["11", "1"]
    assert not list(temporary.glob("torchpose*"))
