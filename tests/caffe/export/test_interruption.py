"""An export that is killed at a random moment, or cannot write. TORCHPOSE_KILLS=50 is a soak."""

import gc
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import pytest

import torchpose_data as tpd
from tests.support.export_cases import (
    CASES,
    FORMATS,
    assert_blobs_equal,
    load_samples,
    make_experiment,
)
from tests.support.synthetic import linux_only
from torchpose_data.caffe.export import writer

pytestmark = [linux_only, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]

FORK = multiprocessing.get_context("fork")
KILLS = int(os.environ.get("TORCHPOSE_KILLS", 1))
SIGNALS = {
    "parent": signal.SIGKILL,
    "worker": signal.SIGKILL,
    "job": signal.SIGTERM,  # as a scheduler ends it
    "terminal": signal.SIGINT,
}


@pytest.fixture(scope="module")
def experiment(sources):
    return make_experiment("coco", sources, num_workers=2)


def run_long_export(experiment, out, format):
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    tpd.export(experiment, out, format=format, samples=20_000, overwrite=True, show=False)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def has_exited(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def kill_export(experiment, out, format, target, rng):
    arguments = (experiment, out, format)
    process = FORK.Process(target=run_long_export, args=arguments)
    process.start()
    try:
        wait_until((out.parent / f".{out.name}.partial" / "new").exists)
        workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        assert len(workers) == 2
        time.sleep(rng.uniform(0, 0.15))
        targets = {"parent": process.pid, "worker": int(rng.choice(workers))}
        os.kill(targets.get(target, -process.pid), SIGNALS[target])
        wait_until(lambda: process.exitcode is not None and all(map(has_exited, workers)))
    finally:
        process.kill()
    assert process.exitcode != 0


@pytest.mark.parametrize("target", SIGNALS)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
def test_killed_export_preserves_previous_and_leaves_no_partial(
    experiment, tmp_path, format, target
):
    rng, out = random.Random(format + target), tmp_path / "out"
    previous = load_samples(experiment, CASES["coco"][1], 4)
    if has_previous := target in ("parent", "job"):
        tpd.export(experiment, out, format=format, samples=4, show=False)
    for _ in range(KILLS):
        kill_export(experiment, out, format, target, rng)
        leftovers = {path.name for path in tmp_path.iterdir()} - {"out"}
        assert leftovers == ({".out.partial"} if target == "parent" else set())
        assert out.exists() == has_previous
        if has_previous:
            assert_blobs_equal(tpd.read_export(out), previous)
        if leftovers:
            for name in ("export.yaml", "data_layer.prototxt", "files.txt", "data.mdb"):
                assert not list((tmp_path / ".out.partial").rglob(name))
            tpd.export(experiment, out, format=format, samples=4, overwrite=True, show=False)
            assert os.listdir(tmp_path) == ["out"]


def export_with_file_size_limit(experiment, out, options):
    import resource

    for limit in (0, 500, 20_000, 50_000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        with pytest.raises(OSError, match=r"too large|space"):
            tpd.export(experiment, out, samples=30, show=False, **options)
        gc.collect()  # HDF5 can crash when it gets back to what it failed to close


@pytest.mark.parametrize("options", [*({"format": name} for name in FORMATS), {"gzip": True}])
@pytest.mark.slow
def test_failed_write_raises_and_leaves_no_output(experiment, tmp_path, options):
    arguments = (experiment.with_overrides({"num_workers": 0}), tmp_path / "out", options)
    process = FORK.Process(target=export_with_file_size_limit, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert not list(tmp_path.iterdir())


def test_interrupt_in_finalizer_stops_export(experiment, tmp_path, monkeypatch):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    monkeypatch.setattr(writer, "_validate_shapes", lambda *_: Interrupted())
    with pytest.raises(KeyboardInterrupt):
        tpd.export(experiment, tmp_path / "out", show=False)
    assert not list(tmp_path.iterdir())
