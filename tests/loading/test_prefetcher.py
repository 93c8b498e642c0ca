"""Batches that are converted on a device equal those without a device."""

import contextlib
import copy
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import ConcatDataset

import torchpose_data as tpd
from tests.support.loaders import NoisyDataset, take_batches
from tests.support.synthetic import COUNT, are_equal, make_texture, open_dataset, save, write_lines
from torchpose_data.caffe.formats.mean_file import write_mean_image, write_video_means
from torchpose_data.loading import prefetcher
from torchpose_data.loading.loader import make_loader

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
any_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
create_loader = partial(make_loader, batch_size=3, num_workers=0)
IMAGENET = {"pixel_mean": (0.485, 0.456, 0.406), "pixel_std": (0.229, 0.224, 0.225)}


def assert_matches_host(dataset, device, grey_level, **keywords):
    """Pixels are within half a grey level of those without a device; all else is equal."""
    converted = list(create_loader(dataset, device=device, **keywords))
    for batch, reference in zip(converted, create_loader(dataset), strict=True):
        assert type(batch) is type(reference)
        actual = tree_leaves(batch)
        expected = tree_leaves(reference)
        assert [(t.dtype, t.shape) for t in actual] == [(t.dtype, t.shape) for t in expected]
        assert all(t.device.type == device and t.is_contiguous() for t in actual)
        assert (actual[0].cpu() - expected[0]).abs().max() <= 0.501 * grey_level
        assert are_equal([t.cpu() for t in actual[1:]], expected[1:])


@any_device
@pytest.mark.parametrize(
    "settings",
    [{}, {"meta": True, "color": "rgb", **IMAGENET}, {"augment": [{"InvertImg": {"p": 0.5}}]}],
)
@pytest.mark.slow
def test_device_batches_match_host_batches(open_any_dataset, device, settings):
    dataset = open_any_dataset(**settings)
    assert_matches_host(
        dataset, device, dataset.painter.normalization[1].max(), num_workers=2 * bool(settings)
    )


@any_device
def test_mixed_batch_keeps_each_datasets_normalization(source_directory, device):
    parts = [
        open_dataset("cpm_lmdb", source_directory, **overrides) for overrides in ({}, IMAGENET)
    ]
    assert_matches_host(ConcatDataset(parts), device, 1 / 255 / 0.224, num_workers=1)


@any_device
def test_mean_file_is_subtracted_in_mixed_batch(tmp_path, device):
    rng = np.random.default_rng(0)
    save(tmp_path / "videos/1/a.png", make_texture(rng, 80, 80))
    source = write_lines(tmp_path / "list.txt", *["videos/1/a.png 30,30 1,81,1,81,1 0"] * 4)
    write_video_means(tmp_path / "means", [rng.uniform(0, 255, (80, 80, 3)).astype(np.float32)])
    heatmaps = partial(tpd.HeatmapDataset, source, cropsize=72, outsize=64, dont_flip_first=True)
    with_mean = heatmaps(meanfile=tmp_path / "means")
    assert_matches_host(with_mean, device, 0)
    assert_matches_host(ConcatDataset([with_mean, heatmaps()]), device, 1)


@any_device
def test_datum_mean_file_is_subtracted(source_directory, tmp_path, device):
    write_mean_image(tmp_path / "mean", np.full((3, 96, 128), 99.5, np.float32))
    dataset = open_dataset("datum", source_directory, mean_file=tmp_path / "mean", scale=0.5)
    assert_matches_host(torch.utils.data.Subset(dataset, [0, 0]), device, 0)


def test_pixels_are_transferred_as_bytes(source_directory, monkeypatch):
    moved = []
    monkeypatch.setattr(
        prefetcher.DevicePrefetcher,
        "_copy_tensor",
        lambda _, tensor: moved.append(tensor) or tensor,
    )
    (batch,) = create_loader(
        open_dataset("cpm_lmdb", source_directory), batch_size=COUNT, device="cpu"
    )
    assert (moved[0].dtype, moved[0].shape) == (torch.uint8, batch.data.shape)
    assert batch.data.dtype == torch.float32


@any_device
@pytest.mark.parametrize("dtype", [torch.float16, "bfloat16"])
def test_dtype_and_layout_do_not_change_classes_boxes_or_meta(open_any_dataset, device, dtype):
    dataset = open_any_dataset(meta=True)
    ((reference, reference_meta),) = take_batches(create_loader(dataset, device=device), 1)
    ((sample, meta),) = take_batches(
        create_loader(dataset, device=device, dtype=dtype, channels_last=True), 1
    )
    dtype = torch.bfloat16 if dtype == "bfloat16" else dtype
    has_exact_targets = tpd.CenterNetDataset | tpd.DatumLmdbDataset | tpd.InstanceDataset
    changed = 1 if isinstance(dataset, has_exact_targets) else 2
    for actual, expected in zip(sample[:changed], reference, strict=False):
        assert actual.dtype == dtype
        assert actual.is_contiguous(memory_format=torch.channels_last)
        assert are_equal(actual, expected.to(dtype))
    for actual, expected in zip(
        [*sample[changed:], *meta], [*reference[changed:], *reference_meta], strict=True
    ):
        assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
        assert are_equal(actual, expected)


def test_every_tensor_of_custom_batch_is_moved(source_directory):
    dataset = NoisyDataset(open_dataset("centernet", source_directory, meta=True))
    (batch,) = take_batches(create_loader(dataset, device="meta", dtype="float16"), 1)
    assert {tensor.device.type for tensor in tree_leaves(batch)} == {"meta"}
    assert [t.dtype for t in (*batch[0][:2], batch[2])] == [torch.half, torch.float, torch.double]


def test_batch_is_converted_on_the_device(open_any_dataset):
    (batch,) = take_batches(create_loader(open_any_dataset(), device="meta"), 1)
    (reference,) = take_batches(create_loader(open_any_dataset()), 1)
    assert [(t.device.type, t.shape) for t in batch] == [("meta", t.shape) for t in reference]


class Opaque:
    def __init__(self, samples):
        self.samples = samples


@pytest.mark.parametrize(
    ("collate", "message"),
    [(Opaque, "Opaque batch contains none"), (lambda _: torch.ones(1, device="meta"), "already")],
)
def test_unmovable_batch_is_rejected(collate, message):
    with pytest.raises(tpd.ConfigError, match=message):
        take_batches(create_loader(range(3), device="cpu", collate_fn=collate), 1)


@any_device
def test_retained_batches_are_never_overwritten(open_any_dataset, device):
    loader = create_loader(open_any_dataset(), num_workers=2, device=device, endless=True)
    retained = [(batch, copy.deepcopy(batch)) for batch in itertools.islice(loader, 0, 60, 3)]
    assert all(are_equal(*pair) for pair in retained)


@needs_gpu
def test_delayed_gpu_stream_reads_correct_batches(source_directory):
    dataset = open_dataset("cpm_lmdb", source_directory)
    sums = []
    for batch in itertools.islice(create_loader(dataset, device="cuda", endless=True), 50):
        torch.cuda._sleep(10**7)
        sums.append(batch.data.double().sum())
    reference = take_batches(create_loader(dataset, device="cpu", endless=True), 50)
    assert [s.item() for s in sums] == pytest.approx(
        [b.data.double().sum().item() for b in reference]
    )


def test_cuda_calls_are_ordered_safely(source_directory, monkeypatch):
    """Mocks record the CUDA calls; they prove nothing about a GPU."""
    calls = []

    class Event:
        def record(self, stream):
            calls.append(f"record on {stream}")

        def wait(self, stream):
            calls.append(f"{stream} waits")

    @contextlib.contextmanager
    def use_stream(stream):
        calls.append(f"enter {stream}")
        yield
        calls.append(f"leave {stream}")

    def copy_to(tensor, target, **keywords):
        if not isinstance(target, torch.device):
            return original_to(tensor, target, **keywords)
        calls.extend([f"copy to {target} {keywords}"] if tensor.numel() else [])
        return tensor.clone()

    original_to = torch.Tensor.to
    for owner, name, mock in [
        (torch.cuda, "device_count", lambda: 2),
        (torch.cuda, "current_device", lambda: 1),
        (torch.accelerator, "set_device_index", lambda index: calls.append(f"use cuda:{index}")),
        (torch.cuda, "Stream", lambda device: "side"),
        (torch.cuda, "current_stream", lambda device: "main"),
        (torch.cuda, "stream", use_stream),
        (torch.cuda, "Event", Event),
        (torch.Tensor, "to", copy_to),
        (torch.Tensor, "pin_memory", lambda tensor: calls.append("pin") or tensor.clone()),
        (torch.Tensor, "record_stream", lambda _, stream: calls.append(f"held for {stream}")),
    ]:
        monkeypatch.setattr(owner, name, mock)
    list(create_loader(open_dataset("cpm_lmdb", source_directory), batch_size=COUNT, device="cuda"))
    copies = ["pin", "copy to cuda:1 {'non_blocking': True}"] * 3  # data, label, normalization
    transfer_calls = ["use cuda:1", "enter side", *copies, "record on side", "leave side"]
    assert calls == [*transfer_calls, "main waits", "held for main", "held for main"]


def test_pin_memory_with_cpu_device_warns():
    with pytest.warns(UserWarning, match="pin_memory has no effect"):
        tpd.make_loader([torch.zeros(1)], device="cpu", pin_memory=True)


@pytest.mark.slow
def test_spawned_worker_batch_is_converted(source_directory):
    keywords = {"num_workers": 1, "multiprocessing_context": "spawn"}
    assert_matches_host(open_dataset("cpm_lmdb", source_directory), "cpu", 1 / 256, **keywords)


@pytest.fixture
def pin_calls(monkeypatch):
    """Mocks an accelerator, and lists each pinned tensor with its thread's thread count."""
    calls = []

    def pin_tensor(tensor, *_):
        calls.append((result := tensor.clone(), torch.get_num_threads()))
        return result

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_tensor)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    return calls


@pytest.mark.parametrize("workers", [0, 1])
def test_pinning_follows_dtype_conversion_on_one_thread(source_directory, pin_calls, workers):
    thread_count = torch.get_num_threads()
    dataset = open_dataset("cpm_lmdb", source_directory)
    (batch,) = make_loader(dataset, 7, num_workers=workers, pin_memory=True, dtype="float16")
    assert [(id(tensor), count) for tensor, count in pin_calls] == [(id(top), 1) for top in batch]
    assert batch.data.dtype == torch.float16
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == thread_count
    assert torch.get_num_threads() == thread_count


def test_pin_memory_without_accelerator_warns(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    with pytest.warns(UserWarning, match="pin_memory has no effect"):
        take_batches(create_loader(range(3), pin_memory=True), 1)


def test_device_other_than_cuda_or_cpu_uses_no_thread(monkeypatch):
    monkeypatch.delattr(prefetcher, "ThreadPoolExecutor")
    assert next(iter(create_loader(range(3), device="meta"))).is_meta
