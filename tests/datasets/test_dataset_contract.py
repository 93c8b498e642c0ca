"""The PyTorch dataset contract, tested for every built-in dataset."""

import copy
import gc
import inspect
import multiprocessing
import os
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate, random_split

import torchpose_data as tpd
from tests.support.synthetic import COUNT, are_equal, call_with_seed, linux_only

INVERT = [{"InvertImg": {"p": 1}}]
NOISE = [{"GaussNoise": {"p": 1}}]

parametrize_workers = pytest.mark.parametrize("worker_count", [0, 2])


@pytest.fixture
def validation_data(open_any_dataset):
    """A dataset with no randomness, and copies of its samples."""
    dataset = open_any_dataset(phase="val")
    return dataset, [copy.deepcopy(dataset[i]) for i in range(COUNT)]


def unbatch(batches):
    return [row for batch in batches for row in zip(*batch, strict=True)]


def collect_epoch(loader):
    """A copy of each batch, taken before the next is loaded."""
    return [copy.deepcopy(batch) for batch in loader]


@pytest.mark.parametrize("worker_count", [0, 1, 3])
@pytest.mark.slow
def test_batches_are_ordered_and_last_is_partial(validation_data, worker_count):
    dataset, samples = validation_data
    batches = list(DataLoader(dataset, batch_size=3, num_workers=worker_count))
    assert [len(batch.data) for batch in batches] == [3, 3, 1]
    assert all(type(batch) is dataset.sample_type for batch in batches)
    assert all(tensor.is_contiguous() for batch in batches for tensor in batch)
    assert batches[0].data.dtype == torch.float32
    assert are_equal(unbatch(batches), samples)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.slow
def test_spawned_workers_give_equal_batches(open_any_dataset, method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"no {method} here")
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload(["torchpose_data"])  # saves each worker the imports
    loader = partial(DataLoader, open_any_dataset(meta=True), batch_size=3, num_workers=1)
    expected = call_with_seed(lambda: collect_epoch(loader()))
    assert are_equal(
        call_with_seed(lambda: list(loader(multiprocessing_context=context))), expected
    )


@pytest.mark.parametrize(("worker_count", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.slow
def test_parameters_differ_by_epoch_and_follow_manual_seed(
    open_any_dataset, worker_count, persistent
):
    def collect_two_epochs():
        repeats = Subset(open_any_dataset(), [0] * 8)
        loader = DataLoader(repeats, 2, num_workers=worker_count, persistent_workers=persistent)
        return collect_epoch(loader) + collect_epoch(loader)

    first = call_with_seed(collect_two_epochs)
    assert len({batch.data.numpy().tobytes() for batch in first}) == 8
    assert are_equal(call_with_seed(collect_two_epochs), first)
    assert not are_equal(call_with_seed(collect_two_epochs, 1), first)


def test_pin_memory_thread_receives_complete_batches(validation_data, monkeypatch):
    if not torch.accelerator.is_available():  # mock an accelerator; the copy is not page-locked
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())
    dataset, samples = validation_data
    loader = iter(DataLoader(dataset, batch_size=2, num_workers=2, pin_memory=True))
    assert loader._pin_memory_thread.is_alive()
    batches = list(loader)
    assert type(batches[0]) is dataset.sample_type
    assert are_equal(unbatch(batches), samples)


@parametrize_workers
@pytest.mark.slow
def test_subset_split_and_concat_return_indexed_samples(
    validation_data, open_any_dataset, worker_count
):
    dataset, samples = validation_data
    _, split = call_with_seed(lambda: random_split(dataset, [2, COUNT - 2]))
    concatenated = ConcatDataset([dataset, open_any_dataset(phase="val")])  # on one source
    for wrapped, indices in [
        (Subset(dataset, torch.tensor([5, 0, 5, -1])), [5, 0, 5, -1]),
        (split, split.indices),
        (concatenated, [*range(COUNT)] * 2),
    ]:
        batches = list(DataLoader(wrapped, batch_size=3, num_workers=worker_count))
        assert are_equal(unbatch(batches), [samples[i] for i in indices])


@parametrize_workers
@pytest.mark.parametrize(
    ("collate", "uncollate"),
    [
        (list, list),
        (lambda samples: default_collate(samples[::-1]), lambda batch: unbatch([batch])[::-1]),
        (lambda samples: [*map(torch.stack, zip(*samples, strict=True))], lambda b: unbatch([b])),
        (lambda samples: default_collate(samples)._asdict(), lambda b: unbatch([b.values()])),
        (lambda samples: [default_collate(samples)] * 2, lambda pair: unbatch(pair[1:])),
    ],
    ids=["list", "reordered", "stacked", "dict", "twice"],
)
@pytest.mark.slow
def test_custom_collate_fn_receives_sample_list(validation_data, worker_count, collate, uncollate):
    dataset, samples = validation_data
    context = "fork" if worker_count else None  # a lambda cannot be pickled
    batches = list(
        DataLoader(
            dataset,
            2,
            num_workers=worker_count,
            collate_fn=collate,
            multiprocessing_context=context,
        )
    )
    assert are_equal([row for batch in batches for row in uncollate(batch)], samples)


@parametrize_workers
def test_batch_size_none_returns_samples(validation_data, worker_count):
    dataset, samples = validation_data
    assert are_equal(list(DataLoader(dataset, batch_size=None, num_workers=worker_count)), samples)


def test_subclass_getitem_is_called(validation_data):
    dataset, samples = validation_data

    class Negated(type(dataset)):
        def __getitem__(self, index):
            return -super().__getitem__(index).data

    dataset.__class__ = Negated
    assert are_equal(next(iter(DataLoader(Subset(dataset, [1, 2]), 2)))[1], -samples[2].data)


def test_forwarding_wrapper_getitem_is_called(validation_data):
    dataset, samples = validation_data

    class Negated:
        def __getattr__(self, name):
            return getattr(dataset, name)

        def __getitem__(self, index):
            return -dataset[index].data

    assert are_equal(next(iter(DataLoader(Negated(), 2, sampler=[1, 2])))[1], -samples[2].data)


def test_boolean_is_rejected_as_number(open_any_dataset):
    with pytest.raises(tpd.ConfigError, match="pixel_std: found True; give a number"):
        open_any_dataset(pixel_std=True)


@pytest.mark.slow
def test_indexing_before_fork_does_not_deadlock_workers(open_any_dataset):
    has_mosaics = isinstance(open_any_dataset(), tpd.InstanceDataset)  # which Caffe lacks
    resample = "fast" if has_mosaics else "caffe"
    train, val = (open_any_dataset(resample=resample, phase=phase) for phase in ("train", "val"))
    first, _ = val[0], train[0]
    loaders = [DataLoader(d, batch_size=2, num_workers=2, timeout=120) for d in (train, val)]
    pairs = list(zip(*loaders, strict=True))
    assert are_equal(unbatch([pairs[0][1]])[0], first)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.slow
def test_abandoned_epoch_corrupts_no_batch(validation_data, persistent):
    dataset, samples = validation_data
    loader = DataLoader(dataset, batch_size=1, num_workers=2, persistent_workers=persistent)
    retained = [next(iter(loader)) for _ in range(3)]
    assert are_equal(unbatch(loader), samples)
    assert are_equal(unbatch(retained), samples[:1] * 3)


@parametrize_workers
@pytest.mark.parametrize(
    "view",
    [lambda t: t, lambda t: t[1, :, 5:], lambda t: t.numpy()[1:], torch.from_dlpack],
    ids=["tensor", "slice", "numpy", "dlpack"],
)
@pytest.mark.slow
def test_retained_view_is_not_overwritten(open_any_dataset, worker_count, view):
    loader = DataLoader(open_any_dataset(), 2, sampler=[0, 1, 2] * 20, num_workers=worker_count)
    retained = [(view(b.data), b.data.clone()) for i, b in enumerate(loader) if i % 4 == 0]
    assert all((retained_view == view(clone)).all() for retained_view, clone in retained)


@parametrize_workers
def test_in_place_edits_do_not_affect_later_batches(validation_data, worker_count):
    dataset, samples = validation_data
    loader = DataLoader(dataset, 2, sampler=[*range(COUNT)] * 6, num_workers=worker_count)
    copies = []
    for batch in loader:
        copies.append(copy.deepcopy(batch))
        for tensor in batch:
            tensor.fill_(77)
    assert are_equal(unbatch(copies), samples * 6)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_batch_edits_do_not_affect_stored_samples(validation_data, batch_size):
    dataset, samples = validation_data
    stored = list(dataset)
    for batch in DataLoader(stored, batch_size):
        for tensor in batch:
            tensor.zero_()
    assert are_equal(stored, samples)


def count_resources():
    """This process's counts of open files and of mapped batches."""
    gc.collect()
    maps = Path("/proc/self/maps").read_text()
    mapping_count = maps.count("/memfd:torchpose-batch") + maps.count("/dev/shm/torch")
    return len(os.listdir("/proc/self/fd")), mapping_count


def collate_with_resources(samples):
    return default_collate(samples), len(os.listdir("/proc/self/fd"))


@linux_only
@pytest.mark.slow
def test_persistent_workers_leak_no_resources(open_any_dataset):
    dataset = open_any_dataset()
    dataset[0]
    before = count_resources()
    loader = DataLoader(
        dataset, 3, num_workers=1, persistent_workers=True, collate_fn=collate_with_resources
    )
    worker_file_counts = [count for _ in range(100) for _, count in loader]
    # How many batches are in flight depends on timing, but never exceeds 5.
    in_flight = 5 * len(dataset.sample_type._fields)
    assert max(worker_file_counts) <= worker_file_counts[0] + in_flight
    assert count_resources()[1] <= before[1] + in_flight
    del loader
    assert count_resources()[1] <= before[1]


@linux_only
@pytest.mark.slow
def test_restarted_workers_leak_no_resources(open_any_dataset):
    loader = DataLoader(open_any_dataset(), 4, num_workers=1)
    list(loader)
    files, maps = count_resources()
    for _ in range(10):
        list(loader)
    final_files, final_maps = count_resources()
    assert final_maps <= maps
    assert final_files <= files + 4  # a queue's thread may still be closing its pipe


def test_indexing_follows_list_semantics(validation_data):
    dataset, samples = validation_data
    assert are_equal(list(dataset), samples)
    assert are_equal([dataset[-1], dataset[torch.tensor(2)]], [samples[-1], samples[2]])
    for index in (COUNT, -COUNT - 1):
        with pytest.raises(IndexError, match=f"{index} is outside"):
            dataset[index]


def test_val_phase_has_train_shapes_and_is_deterministic(open_any_dataset):
    train, val, state = open_any_dataset(), open_any_dataset(phase="val"), torch.get_rng_state()
    sample = val[3]
    assert are_equal(torch.get_rng_state(), state)
    assert are_equal(sample, train.replay(3))
    assert [tensor.shape for tensor in sample] == [tensor.shape for tensor in train[3]]


@pytest.mark.parametrize("phase", ["train", "val", "test"])
@pytest.mark.parametrize("augment", [None, NOISE], ids=["default", "augmented"])
def test_replay_reproduces_inspected_sample(open_any_dataset, phase, augment):
    dataset = open_any_dataset(phase=phase, augment=augment)
    inspection = call_with_seed(lambda: dataset.inspect(2))
    assert are_equal(inspection.sample, call_with_seed(lambda: dataset[2]))
    assert are_equal(dataset.replay(2, **inspection.draws), inspection.sample)
    assert are_equal(dataset.inspect(2, **inspection.draws).sample, inspection.sample)


@pytest.mark.parametrize("draws", [{"flipp": True}, {"flip": 0.5}, {"flip": [1]}])
def test_replay_rejects_invalid_parameters(open_any_dataset, draws):
    with pytest.raises(tpd.ConfigError, match="flip"):
        open_any_dataset().replay(0, **draws)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d))])
def test_copy_gives_equal_samples_after_original_is_deleted(open_any_dataset, clone):
    dataset = open_any_dataset(augment=NOISE)
    expected, duplicate = call_with_seed(partial(list, dataset)), clone(dataset)
    del dataset
    assert are_equal(call_with_seed(partial(list, duplicate)), expected)


@parametrize_workers
def test_meta_has_index_image_id_and_matrix(open_any_dataset, worker_count):
    dataset = open_any_dataset(phase="val", meta=True)
    batch, meta = next(iter(DataLoader(dataset, 2, sampler=[4, -1], num_workers=worker_count)))
    inspection = dataset.inspect(4)
    assert are_equal(unbatch([batch])[0], inspection.sample)
    assert (meta.index.tolist(), meta.image_id[0] % 100) == ([4, COUNT - 1], 4)
    assert are_equal(meta.matrix[0], torch.tensor(inspection.matrix, dtype=torch.float32))


def test_color_changes_only_channel_order(open_any_dataset):
    rgb, bgr = (call_with_seed(lambda c=c: open_any_dataset(color=c)[0]) for c in ("rgb", "bgr"))
    assert are_equal([rgb.data.flip(0), *rgb[1:]], bgr)
    is_rgb = type(open_any_dataset()) in (
        tpd.HeatmapDataset,
        tpd.TopDownDataset,
        tpd.InstanceDataset,
    )
    assert are_equal(call_with_seed(lambda: open_any_dataset()[0]), rgb if is_rgb else bgr)


@pytest.mark.parametrize("color", ["rgb", "bgr"])
@pytest.mark.parametrize("augment", [None, INVERT], ids=["default", "augmented"])
def test_pixel_mean_and_std_apply_to_unit_range_in_color_order(open_any_dataset, color, augment):
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.3, 0.5])
    open_dataset = partial(open_any_dataset, color=color, augment=augment)
    dataset = open_dataset()
    baseline = call_with_seed(lambda: dataset[0].data)
    fractions = call_with_seed(lambda: open_dataset(pixel_mean=0, pixel_std=1)[0].data)
    levels = baseline * (255 if type(dataset) in (tpd.CenterNetDataset, tpd.InstanceDataset) else 1)
    levels = baseline * 256 + 128 if hasattr(dataset, "num_parts") else levels
    if isinstance(dataset, tpd.TopDownDataset):
        imagenet = torch.tensor([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]])
        mean_255, std_255 = (imagenet if color == "rgb" else imagenet.flip(1))[..., None, None]
        levels = baseline * std_255 + mean_255
    torch.testing.assert_close(fractions, levels / 255)
    data = call_with_seed(lambda: open_dataset(pixel_mean=mean, pixel_std=std)[0].data)
    torch.testing.assert_close(data, (fractions - mean[:, None, None]) / std[:, None, None])


@pytest.mark.parametrize("color", ["rgb", "bgr"])
def test_augment_receives_rgb_bytes_and_keeps_targets(open_any_dataset, color):
    without_red = [{"RGBShift": {"r_shift_limit": [-255, -255], "p": 1}}]
    without_red[0]["RGBShift"] |= {"g_shift_limit": [0, 0], "b_shift_limit": [0, 0]}
    open_dataset = partial(open_any_dataset, color=color, pixel_mean=0, pixel_std=1 / 255)
    baseline, augmented = (
        call_with_seed(lambda a=a: open_dataset(augment=a)[0]) for a in (None, without_red)
    )
    baseline.data[color.index("r")] = 0
    assert (augmented.data - baseline.data).abs().max() <= 0.501
    assert are_equal(augmented[1:], baseline[1:])


@pytest.mark.parametrize("phase", ["val", "test"])
def test_augment_applies_in_train_phase_only(open_any_dataset, phase):
    assert are_equal(
        *(
            call_with_seed(lambda a=a: open_any_dataset(phase=phase, augment=a)[0])
            for a in (None, INVERT)
        )
    )


@pytest.mark.slow
def test_augment_differs_by_worker_and_follows_manual_seed(open_any_dataset):
    flat = [{"RandomBrightnessContrast": {"brightness_limit": [1, 1], "contrast_limit": 0, "p": 1}}]
    loader = DataLoader(open_any_dataset(augment=flat + NOISE), 2, num_workers=2)
    first = call_with_seed(lambda: collect_epoch(loader) + collect_epoch(loader))
    assert len({row[0].numpy().tobytes() for row in unbatch(first)}) == 2 * COUNT
    assert are_equal(call_with_seed(lambda: collect_epoch(loader)), first[: len(loader)])


def test_unknown_or_invalid_setting_is_named(open_any_dataset):
    with pytest.raises(tpd.ConfigError, match="resampel: no such setting; did you mean 'resample'"):
        open_any_dataset(resampel="fast")
    with pytest.raises(tpd.ConfigError, match=r"pixel_mean.*divide"):
        open_any_dataset(pixel_mean=[124, 116, 104])
    with pytest.raises(tpd.ConfigError, match="pixel_std: got 2 numbers"):
        open_any_dataset(pixel_std=[1, 1])


def test_constructor_signature_lists_all_settings(open_any_dataset):
    dataset = open_any_dataset()
    assert set(inspect.signature(type(dataset)).parameters) == set(vars(dataset.settings))


def test_repr_shows_the_settings_in_use(open_any_dataset):
    assert "=None" not in repr(open_any_dataset())


@pytest.mark.parametrize(("name", "value"), [("phase", "val"), ("meta", True), ("augment", None)])
def test_assigning_setting_is_rejected(open_any_dataset, name, value):
    with pytest.raises(tpd.ConfigError, match=f"make a new one with {name}={value!r}"):
        setattr(open_any_dataset(), name, value)
