"""`cache_dir` changes no sample, whatever happens to the cache, its writers or the images."""

import errno
import itertools
import multiprocessing
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from PIL import ExifTags, Image
from torch.utils.data import DataLoader

import torchpose_data as tpd
from tests.support.synthetic import (
    COUNT,
    are_equal,
    call_with_seed,
    linux_only,
    make_texture,
    open_dataset,
    run_python,
    save,
    write_sources,
)
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb
from torchpose_data.images.caching import disk
from torchpose_data.images.caching.disk import DiskStore
from torchpose_data.images.caching.entries import ALL_ROWS, NO_METADATA
from torchpose_data.images.caching.memory import MemoryStore
from torchpose_data.storage.file_identity import get_file_identity

pytestmark = linux_only


@pytest.fixture
def source_directory(tmp_path):
    return write_sources(tmp_path / "sources")


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def assert_unchanged(source_directory, cache_dir):
    """Compares an epoch through `cache_dir` with an uncached epoch."""

    def compare_epochs(kind="heatmap", cache_limit_gb=None, memory=0, workers=0, **settings):
        def load_epoch(**cache):
            dataset = open_dataset(kind, source_directory, **settings, **cache)
            return call_with_seed(lambda: list(DataLoader(dataset, 2, num_workers=workers)))

        cached = load_epoch(
            cache_dir=cache_dir, cache_limit_gb=cache_limit_gb, memory_limit_gb=memory
        )
        assert are_equal(cached, load_epoch(memory_limit_gb=0))

    return compare_epochs


def list_cache_files(cache_dir):
    return sorted(path for path in cache_dir.rglob("*") if path.is_file())


def get_cache_size(cache_dir):
    return sum(file.stat().st_size for file in list_cache_files(cache_dir))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("cpm_lmdb", {"do_clahe": True}),
        ("cpm", {}),
        ("cpm", {"gray": 1, "labels": "caffe"}),
        ("cpm", {"target_dist": 0.02}),
        ("cpm", {"resample": "caffe", "phase": "test"}),
        ("heatmap", {"cropsize": 30}),
        ("heatmap", {"outsize": 16}),
        ("heatmap", {"segmentation": True}),
        ("centernet", {}),
        ("centernet", {"crop_size": 12}),
        ("datum", {}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_cached_samples_are_identical_and_stored_once(
    assert_unchanged, source_directory, cache_dir, kind, settings
):
    shutil.copytree(source_directory, source_directory / "segs")
    assert_unchanged(kind, workers=2, **settings)
    cache_size = get_cache_size(cache_dir)
    for memory in (0, None):
        assert_unchanged(kind, memory=memory, **settings)
    assert get_cache_size(cache_dir) == cache_size > 0


@pytest.mark.parametrize("memory", [0, None])
@pytest.mark.parametrize("kind", ["cpm", "heatmap", "centernet", "datum"])
def test_later_run_decodes_nothing(source_directory, cache_dir, monkeypatch, kind, memory):
    create_dataset = partial(open_dataset, kind, source_directory, cache_dir=cache_dir)
    expected = call_with_seed(lambda: list(create_dataset(memory_limit_gb=0.5)))
    for decoder in ("cv2.imdecode", "simplejpeg.decode_jpeg", "pycocotools.mask.decode"):
        monkeypatch.setattr(decoder, None)
    assert are_equal(call_with_seed(lambda: list(create_dataset(memory_limit_gb=memory))), expected)


def test_different_pixel_settings_can_share_cache(assert_unchanged, source_directory):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    with Image.open(source_directory / "0.jpg") as image:
        image.copy().save(source_directory / "0.jpg", exif=exif)
    for apply_exif, colour in itertools.product(
        [True, False], [{}, {"gray": 1}, {"do_clahe": True}]
    ):
        assert_unchanged("cpm", exif=apply_exif, **colour)
    for settings in ({"crop_size": 12}, {"crop_size": 20}, {}):
        assert_unchanged("centernet", **settings)
    for settings in ({"force_gray": True}, {}):
        assert_unchanged("datum", **settings)


@pytest.mark.parametrize("store_type", ["disk", "memory"])
def test_changed_image_is_detected_with_size_and_mtime_restored(
    source_directory, cache_dir, store_type
):
    path, rng = source_directory / "0.jpg", np.random.default_rng(0)
    first, second = (
        save(source_directory / "a.bmp", make_texture(rng, 96, 128)).read_bytes() for _ in range(2)
    )
    path.write_bytes(first)
    cache_settings = {"cache_dir": cache_dir, "memory_limit_gb": 0} if store_type == "disk" else {}
    dataset, before = (
        open_dataset("heatmap", source_directory, phase="val", **cache_settings),
        path.stat(),
    )
    stale = dataset[0]
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock may be coarse
        path.write_bytes(second)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not are_equal(dataset[0], stale)
    assert are_equal(
        dataset[0], open_dataset("heatmap", source_directory, phase="val", memory_limit_gb=0)[0]
    )
    path.unlink()
    with pytest.raises(tpd.DataError, match="no such image"):
        dataset[0]


def test_touched_image_replaces_its_entry(source_directory, cache_dir):
    dataset, counts = open_dataset("cpm", source_directory, gray=1, cache_dir=cache_dir), set()
    for seconds in range(3):
        for image in source_directory.glob("*.jpg"):
            os.utime(image, (seconds, seconds))
        list(dataset)
        counts.add(len(list_cache_files(cache_dir)))
    assert len(counts) == 1


def test_rebuilt_lmdb_has_separate_entries(source_directory, cache_dir):
    create_dataset = partial(
        open_dataset, "datum", source_directory, phase="val", memory_limit_gb=0
    )
    running, old = create_dataset(cache_dir=cache_dir), list(create_dataset())
    values = [bytes(running.database.get_value(i)) for i in reversed(range(COUNT))]
    shutil.rmtree(source_directory / "datums")
    write_lmdb(source_directory / "datums", values)
    for _ in range(2):
        assert are_equal(list(running), old)
        assert are_equal(list(create_dataset(cache_dir=cache_dir)), old[::-1])


def test_new_run_removes_only_stale_files(tmp_path, cache_dir, monkeypatch):
    store, pixels = DiskStore(cache_dir), create_pixels(1)
    keys = {"no_source": b"no file"}
    for name in ("current", "deleted", "other_host"):
        (tmp_path / name).touch()
        keys[name] = get_file_identity(tmp_path / name)
    for name, key in keys.items():
        with monkeypatch.context() as patch:
            patch.setattr(disk, "_HOST", disk._HOST ^ (name == "other_host"))
            store.put(key, pixels, NO_METADATA)
    for name in ("deleted", "other_host"):
        (tmp_path / name).unlink()
    for name in ("images-v2/partial/left", "notes.txt"):
        (cache_dir / name).write_text("x")

    def list_remaining_keys():
        return [name for name, key in keys.items() if DiskStore(cache_dir).get(key)]

    assert list_remaining_keys() == ["no_source", "current", "other_host"]
    monkeypatch.setattr(disk, "_EXPIRY_SECONDS", -1)
    assert list_remaining_keys() == ["current"]
    assert [len(file.name) for file in list_cache_files(cache_dir)] == [32, len("notes.txt")]


@pytest.mark.filterwarnings("ignore:.*is full")
def test_size_limit_holds_across_workers_and_warns(assert_unchanged, cache_dir):
    assert_unchanged(cache_limit_gb=1e-4, workers=2)
    with pytest.warns(UserWarning, match="cache_limit_gb"):
        assert_unchanged(cache_limit_gb=1e-4)
    assert 60_000 < get_cache_size(cache_dir) <= 100_000


def test_nearly_full_disk_is_not_written(assert_unchanged, cache_dir, monkeypatch):
    usage = shutil.disk_usage(cache_dir.parent)._replace(total=2**40, free=2**30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.warns(UserWarning, match="nearly full"):
        assert_unchanged()
    assert get_cache_size(cache_dir) == 0


def test_failed_write_leaves_no_file(assert_unchanged, cache_dir, monkeypatch):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert_unchanged("datum")  # compiles the kernels now, as numba also saves them with os.replace
    before = list_cache_files(cache_dir)
    monkeypatch.setattr(os, "replace", raise_no_space)
    with pytest.warns(UserWarning, match="No space left"):
        DiskStore(cache_dir).put(b"key", create_pixels(1), NO_METADATA)
    assert list_cache_files(cache_dir) == before


@pytest.mark.parametrize("memory", [0, None])
def test_cache_can_be_deleted_between_epochs(source_directory, cache_dir, memory):
    cache_settings = {"cache_dir": cache_dir, "memory_limit_gb": memory}
    dataset = open_dataset("heatmap", source_directory, phase="val", **cache_settings)
    expected = list(DataLoader(dataset, COUNT))
    shutil.rmtree(cache_dir)
    for workers in (0, 1):
        assert are_equal(list(DataLoader(dataset, COUNT, num_workers=workers)), expected)


def test_unwritable_cache_dir_raises(source_directory):
    with pytest.raises(tpd.ConfigError, match="cache_dir: cannot write"):
        open_dataset("heatmap", source_directory, cache_dir=source_directory / "poses.txt/cache")


@pytest.mark.slow
def test_cache_works_without_file_locks(source_directory, cache_dir):
    program = """if True:
        import os, sys, pathlib
        from tests.support import synthetic
        sys.modules["fcntl"] = None
        del os.lockf
        synthetic.open_dataset("centernet", pathlib.Path(sys.argv[1]), cache_dir=sys.argv[2])[0]"""
    run_python(program, source_directory, cache_dir)
    assert len(list_cache_files(cache_dir)) == 1


def create_pixels(number):
    return np.random.default_rng(number).integers(0, 256, (1 + number % 90, 401, 3), np.uint8)


def fill_store(store, numbers):
    """Also asserts that every entry has the expected content."""
    for number in numbers:
        key = b"%d" % number
        if store.get(key) is None:
            store.put(key, create_pixels(number), (number,) * 6)
        pixels, _, metadata = store.get(key)
        assert np.array_equal(pixels, create_pixels(number))
        assert metadata == (number,) * 6


def start_writer(store, numbers):
    child = multiprocessing.get_context("fork").Process(target=fill_store, args=(store, numbers))
    child.start()
    return child


@pytest.fixture(params=["disk", "memory"])
def store(request, cache_dir):
    store = DiskStore(cache_dir) if request.param == "disk" else MemoryStore(2**28)
    fill_store(store, [0])
    return store


def test_concurrent_writers_fill_store(store):
    orders = [random.Random(seed).sample(range(150), 150) for seed in range(9)]
    children = [start_writer(store, order) for order in orders[:6]]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(partial(fill_store, store), orders[6:]))
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 6


@pytest.mark.slow
def test_killed_writers_leave_store_consistent(store):
    rng = random.Random(0)
    for start in range(100, 2100, 100):
        child = start_writer(store, range(start, start + 100))
        while child.is_alive() and not store.get(b"%d" % start):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.003))
        child.kill()
        child.join()
        assert child.exitcode in (0, -9)
    stored = [number for number in range(2100) if store.get(b"%d" % number)]
    assert len(stored) >= 20
    fill_store(store, [*stored, *range(2100, 2110)])


def test_corrupt_entries_are_rewritten(cache_dir):
    rng, store = random.Random(0), DiskStore(cache_dir)
    numbers = [0, 1, 30, 31, 120]
    for _ in range(300):
        fill_store(store, numbers)
        file, other = rng.sample(list_cache_files(cache_dir), 2)
        data, swapped = file.read_bytes(), other.read_bytes()
        offset = rng.randrange(rng.choice([60, len(data)]))
        flipped = data[:offset] + bytes([data[offset] ^ 1 << rng.randrange(8)]) + data[offset + 1 :]
        tails = b"", bytes(len(data) - offset), swapped[offset:]
        file.write_bytes(rng.choice([flipped, swapped, *(data[:offset] + tail for tail in tails)]))


def test_row_ranges_match_full_entry(cache_dir):
    store, pixels = DiskStore(cache_dir), create_pixels(60)
    store.put(b"key", pixels, NO_METADATA)
    for rows in [ALL_ROWS, *itertools.starmap(slice, itertools.combinations(range(0, 70, 3), 2))]:
        assert np.array_equal(store.get(b"key", rows).pixels, pixels[rows])
