"""Builds that are killed. Decoding uses threads, so one signal covers all workers."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.synthetic import linux_only, run_python
from torchpose_data.tools.demo import write_scenes

# Forks one build after another, so that the package is imported once.
_KILL_SCRIPT = """
import hashlib, json, os, random, shutil, signal, sys, time
from pathlib import Path
import torchpose_data as tpd

source, root, rounds = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
out, rng = root / "out", random.Random(0)

def build(seed):
    tpd.build_lmdb([source] * 4, out, seed=seed, overwrite=True, show=False)

def classify_all():
    digest = lambda path: hashlib.sha1(path.read_bytes()).hexdigest()
    classify = lambda path: known.get(digest(path), "partial")
    return {str(path.relative_to(root)): classify(path) for path in root.rglob("data.mdb")}

known = {}
for seed, name in ((1, "new"), (0, "old")):
    start = time.monotonic()
    build(seed)
    duration = time.monotonic() - start
    known[hashlib.sha1((out / "data.mdb").read_bytes()).hexdigest()] = name
for n in range(rounds):
    number, replacing = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)[n % 3], n % 2
    build(0)  # which also clears what the last round left
    assert os.listdir(root) == ["out"]
    if not replacing:
        shutil.rmtree(out)
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            build(1)
        finally:
            os._exit(0)
    while not list(root.glob(".out.partial/new")) and not os.waitid(
        os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT
    ):
        time.sleep(0.001)
    time.sleep(rng.uniform(0, duration) if n > 2 else 0)
    os.kill(child, number)
    os.waitpid(child, 0)
    files = [path.name for path in out.glob("*")]
    siblings = os.listdir(root)
    print(json.dumps([number.name, replacing, classify_all(), files, siblings]), flush=True)
"""


@linux_only
@pytest.mark.slow
def test_killed_build_leaves_complete_database_or_none(tmp_path):
    source, rounds = write_scenes(tmp_path, 12), os.environ.get("KILL_ROUNDS", "12")
    run = [sys.executable, "-c", _KILL_SCRIPT, source, tmp_path / "builds", rounds]
    lines = subprocess.run(run, stdout=subprocess.PIPE, check=True, timeout=600).stdout.splitlines()
    assert len(lines) == int(rounds)
    finished = []
    for name, replacing, databases, files, siblings in map(json.loads, lines):
        assert "partial" not in databases.values()
        assert databases or not replacing
        assert not files or {"data.mdb", "skeleton.yaml"} < set(files)
        assert name == "SIGKILL" or siblings in ([], ["out"])
        finished.append(databases.get("out/data.mdb") == "new")
    assert not all(finished)


_PROGRESS_LOCK_SCRIPT = """
import os, signal
from torchpose_data.tools.progress import show_progress

bar = show_progress([], 0, "", show=False)
if not (child := os.fork()):
    with bar.get_lock():
        os.kill(os.getpid(), signal.SIGKILL)
os.waitpid(child, 0)
signal.alarm(20)
print(*show_progress([1, 2], 2, "", show=False))
"""


@linux_only
@pytest.mark.slow
def test_child_killed_holding_progress_lock_does_not_block_parent():
    assert run_python(_PROGRESS_LOCK_SCRIPT).split() == ["1", "2"]
