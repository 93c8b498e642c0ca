"""Workers: the start method, and the cleanup after errors, signals and a full /dev/shm."""

import itertools
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

import torchpose_data as tpd
from tests.support.loaders import take_batches
from tests.support.paths import ROOT
from tests.support.synthetic import are_equal, linux_only, open_dataset, start_python
from torchpose_data.loading.loader import make_loader
from torchpose_data.loading.workers import get_start_context

ROUND_COUNT = int(os.environ.get("KILL_ROUNDS", 3))  # increase it for a soak test
LARGE = {"crop_size_x": 256, "crop_size_y": 256}  # so that batches are shared, not copied


@pytest.mark.parametrize("keywords", [{"num_workers": 0}, {"num_workers": 2}, {"device": "cpu"}])
def test_data_error_is_raised_at_its_batch(source_directory, tmp_path, keywords):
    corrupt_directory = shutil.copytree(source_directory, tmp_path / "broken")
    (corrupt_directory / "2.jpg").write_bytes(b"no image")
    dataset = open_dataset("heatmap", corrupt_directory, phase="val", meta=True)
    with pytest.raises(tpd.DataError) as direct:
        dataset[2]
    loader = make_loader(dataset, **keywords)
    batches = iter(loader)
    take_batches(batches, 2)
    with pytest.raises(tpd.DataError) as caught:
        next(batches)
    assert str(caught.value) == str(direct.value)
    assert loader.state_dict()["position"] == 2
    assert [meta.index.item() for _, meta in batches] == [3, 4, 5, 6]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_mismatched_sample_shapes_raise_config_error(source_directory, device):
    loader = make_loader(open_dataset("datum", source_directory, crop_size=0), 2, device=device)
    with pytest.raises(tpd.ConfigError, match=r"^samples of shapes .* do not fit one batch"):
        take_batches(loader, 1)


def raise_key_error(samples):
    return {}["lable"]


def create_unpicklable(samples):
    return threading.Lock()


def sleep_past_timeout(samples):
    time.sleep(600)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"collate_fn": raise_key_error}, KeyError, "in raise_key_error"),
        ({"worker_init_fn": raise_key_error}, KeyError, "in raise_key_error"),
        ({"collate_fn": create_unpicklable}, TypeError, "cannot pickle"),
        ({"collate_fn": sleep_past_timeout, "timeout": 0.2}, RuntimeError, "timed out"),
    ],
)
@pytest.mark.slow
def test_custom_code_error_is_raised_and_workers_exit(keywords, error, message):
    before = set(multiprocessing.active_children())
    with pytest.raises(error, match=message):
        list(make_loader(range(4), num_workers=1, **keywords))
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("device", [None, "cpu"])
def test_killed_worker_is_reported_and_resume_loses_no_batch(source_directory, device):
    dataset = open_dataset("cpm_lmdb", source_directory, **LARGE)
    rng = random.Random(0)
    keywords = {"batch_size": 2, "endless": True, "device": device}
    expected = iter(make_loader(dataset, num_workers=0, **keywords))
    loader = make_loader(dataset, num_workers=2, **keywords)
    before = set(multiprocessing.active_children())
    for _ in range(ROUND_COUNT):
        batches = iter(loader)
        actual = [next(batches)]
        worker = rng.choice(sorted({*multiprocessing.active_children()} - before, key=str))
        # Torch's own report comes from a signal handler, and so may be raised anywhere.
        killer = subprocess.Popen(["sh", "-c", f"sleep {rng.random() / 50}; kill -9 {worker.pid}"])
        with pytest.raises(RuntimeError, match=rf"worker .*{worker.pid}.* killed by"):
            actual.extend(batches)
        del batches
        killer.wait()
        assert set(multiprocessing.active_children()) <= before
        assert are_equal(actual, take_batches(expected, len(actual)))
        loader.load_state_dict(loader.state_dict())


@linux_only
def test_worker_killed_between_epochs_is_replaced(source_directory):
    dataset = open_dataset("datum", source_directory, phase="val")
    before = set(multiprocessing.active_children())
    loader = make_loader(dataset, 2, num_workers=2)
    expected = list(loader)
    worker, _ = set(multiprocessing.active_children()) - before
    with suppress(RuntimeError):  # torch's report
        worker.kill()
        worker.join()
    assert are_equal(list(loader), expected)


LOADING = f"""
import multiprocessing, sys, time
from tests.support.synthetic import open_dataset
from torchpose_data.loading.loader import make_loader
dataset = open_dataset("cpm_lmdb", sys.argv[1], **{LARGE})
loader = make_loader(
    dataset, 2, num_workers=2, endless=True, device="cpu", multiprocessing_context=sys.argv[2]
)
for step, batch in enumerate(loader):
    if step == 3:
        print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
"""


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize(
    ("method", "signal_number"),
    [("fork", signal.SIGINT), ("fork", signal.SIGKILL), ("forkserver", signal.SIGKILL)],
)
def test_ctrl_c_or_a_killed_parent_leaves_no_worker_and_no_file(
    source_directory, tmp_path, method, signal_number
):
    for delay in itertools.islice(iter(random.Random(0).random, None), ROUND_COUNT // 3):
        parent = start_python(
            LOADING,
            source_directory,
            method,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | ({"TMPDIR": str(tmp_path)} if method == "fork" else {}),
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        try:
            workers = [*map(int, parent.stdout.readline().split())]
            time.sleep(delay / 10)
            (os.killpg if signal_number == signal.SIGINT else os.kill)(parent.pid, signal_number)
            _, errors = parent.communicate(timeout=120)  # ends when no process holds the pipes
        except BaseException:
            os.killpg(parent.pid, signal.SIGKILL)
            raise
        assert len(workers) == 2
        while any(map(is_running, workers)):  # they have closed their pipes, so they are exiting
            time.sleep(0.01)
        assert parent.returncode == -signal_number
        assert not any(tmp_path.iterdir())
        if signal_number == signal.SIGINT:
            # An interrupt that lands in an `except` block is printed as a chain.
            reports = errors.count("Traceback") - errors.count("During handling of the above")
            assert (reports, errors.split()[-1]) == (1, "KeyboardInterrupt"), errors


SMALL_SHM = """
import sys, torch
from tests.support.synthetic import open_dataset
from torchpose_data.loading.loader import make_loader
dataset = open_dataset("cpm_lmdb", sys.argv[1], crop_size_x=1024, crop_size_y=1024)
for device in (None, "cpu"):
    (batch,) = make_loader(dataset, 7, num_workers=1, device=device)
    print(batch.data.nbytes > 2**26)
forked = {"multiprocessing_context": "fork"}  # or the dataset itself goes through /dev/shm
for collate in (None, list):
    try:
        list(make_loader([torch.zeros(2**25)], num_workers=1, collate_fn=collate, **forked))
    except RuntimeError as error:
        print("--shm-size" in str(error) or error)
"""


@pytest.mark.slow
@linux_only
def test_small_dev_shm_fails_only_custom_batches_with_hint(source_directory):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    unshare_command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*unshare_command, "true"]).returncode:
        pytest.skip("needs a private mount namespace")
    command = [*unshare_command, sys.executable, "-c", SMALL_SHM, source_directory]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.stdout.split() == ["True"] * 4, result.stdout + result.stderr


@pytest.fixture
def default_start_method():
    """No start method is set, as in a new interpreter."""
    multiprocessing.set_start_method(None, force=True)
    yield
    multiprocessing.set_start_method(None, force=True)


@linux_only
@pytest.mark.parametrize("is_default_resolved", [False, True])
def test_workers_are_forked_by_default(default_start_method, is_default_resolved):
    class LocalDataset(list):  # like a notebook's class, it cannot be imported
        pass

    if is_default_resolved:
        multiprocessing.RLock()  # as tqdm does
    assert list(make_loader(LocalDataset([3]), num_workers=1)) == [3]


@linux_only
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_set_start_method_is_respected(default_start_method, method):
    multiprocessing.set_start_method(method)
    assert get_start_context().get_start_method() == method


def test_other_platforms_use_their_default_start_method(default_start_method, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert get_start_context() is multiprocessing.get_context()


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize(("method", "size"), [("spawn", 1), ("forkserver", 10**6)])
def test_unguarded_script_without_fork_gets_one_line_naming_the_guard(tmp_path, method, size):
    script = tmp_path / "train.py"
    loader = f"make_loader(bytes({size}), num_workers=1, multiprocessing_context={method!r})"
    script.write_text(f"from torchpose_data import make_loader\nnext(iter({loader}))\n")
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, script], timeout=300, **options)
    assert result.returncode == 1
    assert result.stderr.count("Traceback") == 1, result.stderr
    assert 'if __name__ == "__main__":' in result.stderr.splitlines()[-1]
