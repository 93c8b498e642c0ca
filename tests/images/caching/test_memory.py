"""The in-memory image cache is shared, bounded, and freed with the run."""

import gc
import multiprocessing
import os
import pickle
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from tests.support.images import read_window
from tests.support.synthetic import linux_only, make_texture, save, start_python
from torchpose_data.core.affine import Window
from torchpose_data.images import files
from torchpose_data.images.caching import memory
from torchpose_data.images.caching.shared_file import get_memory_limit
from torchpose_data.images.reader import ImageReader
from torchpose_data.images.settings import ImageSettings
from torchpose_data.storage import files as storage

pytestmark = linux_only

SIZE = (200, 300)
COUNT = 6
ALL_PIXELS_GB = 3 * SIZE[0] * SIZE[1] * COUNT / 1e9
WINDOW = Window(40, 50, 90, 100)


@pytest.fixture
def paths(tmp_path):
    rng = np.random.default_rng(0)
    return [str(save(tmp_path / f"{i}.jpg", make_texture(rng, *SIZE))) for i in range(COUNT)]


@pytest.fixture
def decode_calls(monkeypatch):
    """The names of the decoding functions that this process has called."""
    calls = []
    for name in ("decode_jpeg", "build_index"):

        def record_call(*arguments, name=name, function=getattr(files, name)):  # noqa: B008
            calls.append(name)
            return function(*arguments)

        monkeypatch.setattr(files, name, record_call)
    return calls


def create_reader(paths, limit_gb):
    return ImageReader(ImageSettings(memory_limit_gb=limit_gb), images=paths)


def read_epoch(reader, paths):
    return [np.array(read_window(reader.open(path), WINDOW)) for path in paths]


def get_store_sizes():
    """The bytes in use of each store that this process has open, by its inode."""
    used = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if "torchpose-images" in os.readlink(link):
                used[link.stat().st_ino] = link.stat().st_blocks * 512
    return used


@pytest.mark.parametrize(
    ("fraction", "first", "second"),
    [(1.05, "decode_jpeg", None), (0.95, "build_index", None), (0, "build_index", "build_index")],
)
def test_pixels_are_cached_if_all_fit_and_indexes_otherwise(
    paths, decode_calls, fraction, first, second
):
    reader = create_reader(paths, fraction * ALL_PIXELS_GB)
    assert np.array_equal(read_epoch(reader, paths), read_epoch(reader, paths))
    assert decode_calls == [first] * COUNT + [second] * COUNT * bool(second)


@pytest.mark.parametrize(("fraction", "cached_count"), [(0.6, 3), (0.05, 0)])
def test_fraction_of_pixels_is_cached_without_jpegs(tmp_path, monkeypatch, fraction, cached_count):
    rng = np.random.default_rng(0)
    read_paths = []
    paths = [str(save(tmp_path / f"{i}.png", make_texture(rng, *SIZE))) for i in range(COUNT)]
    reader = create_reader(paths, fraction * ALL_PIXELS_GB)
    first = read_epoch(reader, paths)
    read_range = storage.read_range
    monkeypatch.setattr(
        storage, "read_range", lambda *args: read_paths.append(args[0]) or read_range(*args)
    )
    assert np.array_equal(read_epoch(reader, paths), first)
    assert read_paths == paths[cached_count:]


@pytest.mark.parametrize("fraction", [2, 0.5])
@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=pytest.mark.slow) for m in ("spawn", "forkserver"))]
)
def test_worker_entries_are_visible_to_other_processes(paths, decode_calls, method, fraction):
    reader = create_reader(paths, fraction * ALL_PIXELS_GB)
    worker = multiprocessing.get_context(method).Process(target=read_epoch, args=(reader, paths))
    worker.start()
    worker.join()
    actual = read_epoch(reader, paths)
    assert not decode_calls
    assert np.array_equal(actual, read_epoch(create_reader(paths, 0), paths))


def test_limit_is_shared_by_datasets_and_store_is_freed(paths):
    gc.collect()
    others = get_store_sizes()
    limit = 0.6 * ALL_PIXELS_GB
    halves = [(create_reader(half, limit), half) for half in (paths[:3], paths[3:])]
    actual = [window for half in halves for window in read_epoch(*half)]
    (used,) = (size for inode, size in get_store_sizes().items() if inode not in others)
    assert 0.8 * limit < used / 1e9 <= limit
    assert np.array_equal(actual, read_epoch(create_reader(paths, 0), paths))
    del halves
    assert get_store_sizes().keys() == others.keys()


def test_changed_file_is_reindexed(paths):
    reader = create_reader(paths, 0.5 * ALL_PIXELS_GB)
    before = read_epoch(reader, paths)
    open_image = reader.open(paths[0])
    os.replace(paths[1], paths[0])
    assert np.array_equal(read_window(open_image, WINDOW), before[1])
    assert np.array_equal(read_epoch(reader, paths[:1])[0], before[1])


def test_pickled_reader_shares_store(paths, decode_calls):
    reader = create_reader(paths, 2 * ALL_PIXELS_GB)
    for copy in (reader, pickle.loads(pickle.dumps(reader))):
        read_epoch(copy, paths)
    assert len(decode_calls) == COUNT


@pytest.mark.parametrize(("machine", "default"), [(8e9, 0.8e9), (64e9, 2e9)])
def test_default_limit_is_tenth_of_memory_up_to_2_gb(monkeypatch, machine, default):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: machine)
    assert default - 2**16 < memory.get_memory_store(None).capacity <= default


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/job/step", {"job/memory.max": 5000, "job/step/memory.max": "max"}),
        ("0::/", {"memory.max": 5000}),
        ("3:cpu:/\n2:memory:/docker/x", {"memory/memory.limit_in_bytes": 5000}),
    ],
)
def test_cgroup_limit_applies(tmp_path, groups, limits):
    texts = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in (texts | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert get_memory_limit(tmp_path) == 5000


def test_ranks_without_rendezvous_split_limit(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.delenv("MASTER_PORT", raising=False)
    assert memory.MemoryStore(2**22).capacity == 2**20


@pytest.mark.slow
def test_local_ranks_share_store_until_killed(paths, decode_calls, monkeypatch):
    run = {"MASTER_PORT": "29500", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": paths[0]}
    for name, value in run.items():
        monkeypatch.setenv(name, value)
    program = """if True:
        import sys
        from tests.images.caching.test_memory import create_reader, read_epoch
        read_epoch(reader := create_reader(sys.argv[1:], 0.002), sys.argv[1:])
        print(flush=True)
        sys.stdin.read()"""
    with start_python(program, *paths, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        rank.stdout.readline()
        read_epoch(create_reader(paths, 0.002), paths)
        assert not decode_calls
        rank.kill()
    read_epoch(create_reader(paths, 0.002), paths)
    assert len(decode_calls) == COUNT
