"""Batches reuse pooled buffers, but never while a view of one exists."""

import contextlib
import copy
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from tests.support.synthetic import are_equal, linux_only, open_dataset, run_python, start_python
from torchpose_data.loading import buffers

pytestmark = linux_only

RETAIN_BATCHES = """
import sys
from tests.support.synthetic import open_dataset
from torch.utils.data import DataLoader
dataset = open_dataset("cpm_lmdb", sys.argv[1])
batches = iter(DataLoader(dataset, 2, num_workers=2))
retained = next(batches), next(batches).data.numpy(), dataset[0]
"""


@pytest.fixture
def dataset(source_directory):
    return open_dataset("cpm_lmdb", source_directory)


def iterate_batches(dataset, count=40, workers=1, **options):
    options["multiprocessing_context"] = "fork" if workers else None  # for local functions
    return iter(DataLoader(dataset, 2, sampler=[0, 1] * count, num_workers=workers, **options))


def consume_batches(batches):
    for _ in batches:
        pass


@pytest.mark.parametrize("workers", [0, 1])
def test_released_buffers_are_reused(dataset, workers, monkeypatch):
    monkeypatch.setattr(buffers, "Buffer", Mock(wraps=buffers.Buffer))

    def collate_with_buffer_count(samples):
        return default_collate(samples), buffers.Buffer.call_count

    assert (
        max(
            count
            for _, count in iterate_batches(
                dataset, 60, workers, collate_fn=collate_with_buffer_count
            )
        )
        <= 24
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_releasing_a_batch_runs_no_python_frame(dataset, workers):
    batches = iterate_batches(dataset, workers=workers)
    calls = []
    retained = [next(batches)]
    next(batches)
    sys.setprofile(lambda frame, event, _: calls.append((event, frame.f_code.co_filename)))
    retained.clear()
    sys.setprofile(None)
    assert not [file for event, file in calls if event == "call"]


def test_batches_do_not_use_dev_shm(source_directory, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Python
    for kind in ("cpm_lmdb", "centernet", "datum"):
        batch, meta = next(iterate_batches(open_dataset(kind, source_directory, meta=True)))
        assert not any(tensor.is_shared() for tensor in (*batch, *meta))


@pytest.mark.slow
def test_retaining_hundreds_of_batches_opens_few_files(source_directory):
    def collate_with_file_count(samples):
        return default_collate(samples), len(os.listdir("/proc/self/fd"))

    dataset = open_dataset("cpm_lmdb", source_directory, phase="val")
    before = os.listdir("/proc/self/fd")
    loader = DataLoader(
        dataset,
        sampler=[0, 1, 2] * 100,
        num_workers=1,
        collate_fn=collate_with_file_count,
        multiprocessing_context="fork",
    )
    batches, open_files = zip(*loader, strict=True)
    assert max(open_files) < len(before) + 100
    assert len(os.listdir("/proc/self/fd")) < len(before) + 20
    assert are_equal(batches, [default_collate([dataset[i]]) for i in range(3)] * 100)


def test_array_is_intact_after_its_tensor_is_pickled(dataset):
    batches = iterate_batches(dataset)
    data = next(batches).data
    array = data.numpy()
    expected = data.clone()
    ForkingPickler.loads(ForkingPickler.dumps(data))
    consume_batches(batches)
    assert np.array_equal(array, expected)


def test_forked_child_keeps_batch_after_parent_releases_it(dataset):
    context = multiprocessing.get_context("fork")
    batches = iterate_batches(dataset)
    retained = [next(batches).data.numpy()]
    is_released = context.Event()
    expected = retained[0].copy()

    def compare_batch():
        is_released.wait()
        os._exit(not np.array_equal(retained[0], expected))

    child = context.Process(target=compare_batch)
    child.start()
    retained.clear()
    consume_batches(batches)
    is_released.set()
    child.join()
    assert child.exitcode == 0


def test_release_in_forked_child_frees_no_parent_buffer(dataset):
    batches = iterate_batches(dataset)
    retained = [next(batches)]
    expected = copy.deepcopy(retained)
    child = multiprocessing.get_context("fork").Process(target=retained.clear)
    child.start()
    child.join()
    consume_batches(batches)
    assert are_equal(retained, expected)


def test_opencv_threads_are_disabled_only_in_workers(dataset):
    before = cv2.getNumThreads()
    for workers, expected in ((0, before), (1, 1)):
        assert (
            next(iterate_batches(dataset, 1, workers, collate_fn=lambda _: cv2.getNumThreads()))
            == expected
        )


def test_dataset_is_thread_safe(source_directory):
    dataset = open_dataset("cpm_lmdb", source_directory, phase="val")
    expected = copy.deepcopy(list(dataset))
    with ThreadPoolExecutor(4) as threads:
        matches = threads.map(lambda i: are_equal(dataset[i % 7], expected[i % 7]), range(400))
        assert all(matches)


def test_batches_arrive_without_shared_buffers(source_directory, monkeypatch):
    def deny_permission(label):
        raise PermissionError

    monkeypatch.setattr(buffers, "create_anonymous_file", deny_permission)
    dataset = open_dataset("cpm_lmdb", source_directory, phase="val")
    assert are_equal(
        list(iterate_batches(dataset, 3)), list(iterate_batches(dataset, 3, workers=0))
    )


def test_early_worker_exit_loses_no_batch(source_directory):
    dataset = open_dataset("cpm_lmdb", source_directory, phase="val")

    class Uneven(IterableDataset):
        def __iter__(self):
            return (dataset[0] for _ in range(1 + 9 * get_worker_info().id))

    batches = list(
        DataLoader(Uneven(), num_workers=3, prefetch_factor=8, multiprocessing_context="fork")
    )
    assert are_equal(batches, [default_collate([dataset[0]])] * 30)


def test_killed_worker_is_reported_and_its_batches_stay_valid(dataset):
    batches = iterate_batches(dataset)
    retained = next(batches)
    expected = copy.deepcopy(retained)

    def kill_worker_and_continue():
        os.kill(batches._workers[0].pid, signal.SIGKILL)
        consume_batches(batches)

    with pytest.raises(RuntimeError, match="DataLoader worker"):
        kill_worker_and_continue()
    assert are_equal(retained, expected)


@pytest.mark.slow
def test_exit_with_retained_batches_has_no_output_or_optional_import(source_directory):
    heavy = "{'albumentations', 'h5py', 'google.protobuf', 'pycocotools'}"
    code = f"""
import sys, torchpose_data as tpd
tpd.CPMLmdbDataset(sys.argv[1] + "/records")[0], tpd.CenterNetDataset(sys.argv[1] + "/set.json")[0]
print({heavy} & set(sys.modules))
import warnings; warnings.filterwarnings("ignore", "This DataLoader will create")
"""
    assert run_python(code + RETAIN_BATCHES, source_directory) == "set()\n"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_killed_program_leaks_no_shared_memory(source_directory, method):
    start = f"import multiprocessing; multiprocessing.set_start_method({method!r})"
    code = start + RETAIN_BATCHES + "print(*(w.pid for w in batches._workers), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with start_python(code, source_directory, **pipes) as program:
        pids = [program.pid, *map(int, program.stdout.readline().split())]
        assert [maps_batch_buffers(pid) for pid in pids] == [True] * 3
        program.kill()
    for _ in range(600):  # workers exit when they detect their parent's exit
        if not any(map(maps_batch_buffers, pids)):
            break
        time.sleep(0.1)
    assert not any(map(maps_batch_buffers, pids))
    assert not [path for pid in pids for path in Path("/dev/shm").glob(f"torch_{pid}_*")]


def maps_batch_buffers(pid):
    """The files are anonymous, so they are deleted with the last process that maps them."""
    with contextlib.suppress(OSError):
        return "memfd:torchpose-batch (deleted)" in Path(f"/proc/{pid}/maps").read_text()
    return False


def test_inference_mode_does_not_change_batch(source_directory):
    dataset = open_dataset("cpm_lmdb", source_directory, phase="val")
    with torch.inference_mode():
        batch = next(iterate_batches(dataset, workers=0))
    assert are_equal(batch, next(iterate_batches(dataset, workers=0)))
