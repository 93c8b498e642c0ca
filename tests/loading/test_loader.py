"""A sample under make_loader depends on (seed, epoch, index) and on nothing else."""

import copy
import gc
import inspect
import itertools
import multiprocessing
import pickle
import random
from collections import Counter
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, get_worker_info, random_split

import torchpose_data as tpd
from tests.support.loaders import NoisyDataset, get_indices, sort_samples_by_index, take_batches
from tests.support.synthetic import COUNT, are_equal, open_dataset, write_lines
from torchpose_data.loading.loader import make_loader

any_workers = pytest.mark.parametrize("workers", [0, 2])
create_loader = partial(make_loader, num_workers=0)


@pytest.fixture
def dataset(source_directory):
    return open_dataset("cpm_lmdb", source_directory, meta=True)


def test_loader_has_dataloader_attributes(dataset):
    loader = make_loader(dataset, 3, num_workers=2)
    assert isinstance(loader, DataLoader)
    assert loader.dataset is dataset
    assert (loader.batch_size, loader.num_workers, loader.prefetch_factor) == (3, 2, 3)
    assert (len(loader), len(iter(loader)), len(loader.sampler)) == (3, 3, COUNT)
    assert list(loader.batch_sampler) == get_indices(loader)
    assert make_loader(dataset=dataset).num_workers >= 1
    assert inspect.signature(make_loader).parameters["prefetch"].default == 3


@any_workers
def test_val_batches_equal_stock_dataloader(open_any_dataset, workers):
    dataset = open_any_dataset(phase="val", meta=True)
    batches = list(make_loader(dataset, batch_size=3, num_workers=workers))
    assert are_equal(batches, list(DataLoader(dataset, batch_size=3)))
    assert (type(batches[0][0]), type(batches[0][1])) == (dataset.sample_type, type(dataset[0][1]))


@pytest.mark.slow
def test_samples_do_not_depend_on_workers_batch_size_or_order(open_any_dataset):
    dataset = open_any_dataset(meta=True, augment=[{"GaussNoise": {"p": 0.5}}])

    def load_two_epochs(**keywords):
        loader = make_loader(dataset, seed=5, **keywords)
        return [sort_samples_by_index(loader), sort_samples_by_index(loader)]

    expected = load_two_epochs(batch_size=3, num_workers=0)
    assert are_equal(load_two_epochs(batch_size=2, num_workers=3, prefetch=1), expected)
    assert are_equal(
        load_two_epochs(num_workers=1, shuffle=False, persistent_workers=False), expected
    )


def test_order_and_augmentation_differ_by_epoch_and_seed(dataset):
    batches = []
    for seed in (0, 1):
        loader = create_loader(dataset, COUNT, seed=seed)
        batches += [next(iter(loader)), next(iter(loader))]
    assert len({tuple(meta.index.tolist()) for _, meta in batches}) == 4
    assert len({row.numpy().tobytes() for _, meta in batches for row in meta.matrix}) == 4 * COUNT


@pytest.mark.parametrize(("phase", "shuffles"), [("train", True), ("val", False), ("test", False)])
def test_only_train_phase_shuffles_by_default(source_directory, phase, shuffles):
    dataset = open_dataset("cpm", source_directory, phase=phase, meta=True)
    for wrapped in (dataset, Subset(dataset, range(COUNT)), NoisyDataset(dataset)):
        assert (get_indices(create_loader(wrapped, COUNT)) != [[*range(COUNT)]]) == shuffles


@any_workers
def test_partial_iteration_advances_epoch_and_set_epoch_overrides(dataset, workers):
    reference = create_loader(dataset, 2)
    epochs = [list(reference) for _ in range(3)]
    loader = make_loader(dataset, 2, num_workers=workers)
    assert are_equal(take_batches(loader, 1), epochs[0][:1])
    assert are_equal(list(loader), epochs[1])
    assert loader.epoch == 2
    loader.set_epoch(0)
    assert are_equal(list(loader), epochs[0])
    loader.sampler.set_epoch(2)
    assert are_equal(list(loader), epochs[2])


@any_workers
def test_iterations_may_be_concurrent(dataset, workers):
    reference = create_loader(dataset, 2)
    loader = make_loader(dataset, 2, num_workers=workers)
    expected = list(zip(list(reference), list(reference), strict=True))
    assert are_equal(list(zip(loader, loader, strict=True)), expected)


def test_retained_batches_are_never_overwritten(open_any_dataset):
    loader = make_loader(open_any_dataset(), 3, num_workers=2, endless=True)
    retained = [(batch, copy.deepcopy(batch)) for batch in itertools.islice(loader, 0, 90, 3)]
    assert all(are_equal(*pair) for pair in retained)


@any_workers
def test_endless_loader_spans_epochs_with_full_batches(dataset, workers):
    reference = create_loader(dataset, COUNT)
    expected = torch.cat([next(iter(reference))[0].data for _ in range(3)])
    loader = make_loader(dataset, 3, num_workers=workers, endless=True)
    batches = [sample.data for sample, _ in take_batches(loader, COUNT)]
    assert are_equal(batches, expected.split(3))
    assert loader.epoch == 2
    assert are_equal(next(iter(loader)), take_batches(create_loader_at_epoch(dataset, 3), 1)[0])
    with pytest.raises(TypeError, match="endless"):
        len(loader)


def create_loader_at_epoch(dataset, epoch):
    loader = create_loader(dataset, 3)
    loader.set_epoch(epoch)
    return loader


def test_drop_last_applies_to_each_epoch_when_endless(dataset):
    loader = create_loader(dataset, 3, drop_last=True)
    expected = [*loader, *loader]
    assert (len(loader), len(expected)) == (2, 4)
    assert are_equal(
        take_batches(create_loader(dataset, 3, drop_last=True, endless=True), 4), expected
    )


def test_endless_batch_may_be_larger_than_the_dataset(dataset):
    (batch,) = get_indices(take_batches(create_loader(dataset, 3 * COUNT, endless=True), 1))
    assert Counter(batch) == dict.fromkeys(range(COUNT), 3)


def test_subset_and_concat_do_not_change_samples(dataset):
    expected = sort_samples_by_index(create_loader(dataset))
    parts = random_split(dataset, [3, COUNT - 3], torch.Generator().manual_seed(0))
    nested = ConcatDataset(
        [Subset(parts[1], torch.tensor([-1, 0, 2, 1])), ConcatDataset(parts[:1])]
    )
    assert are_equal(sort_samples_by_index(make_loader(nested, 3, num_workers=2)), expected)
    assert are_equal(sort_samples_by_index(create_loader(Subset(dataset, [4]))), expected[4:5])


def test_repeated_index_gets_different_augmentation(dataset, source_directory):
    duplicate = open_dataset("cpm_lmdb", source_directory, meta=True)
    repeats = ConcatDataset([dataset, dataset, duplicate, Subset(dataset, [0, 0])])
    ((_, meta),) = create_loader(repeats, 100, shuffle=False)
    assert meta.index.tolist() == [*range(COUNT)] * 3 + [0, 0]
    assert len({row.numpy().tobytes() for row in meta.matrix}) == len(repeats)


class Inverted(tpd.DatumLmdbDataset):
    def __getitem__(self, index):
        data, label = super().__getitem__(index)
        return -data, label


class Relabelled(tpd.DatumLmdbDataset):
    def __getitems__(self, indices):
        return [(data, label + 100) for data, label in super().__getitems__(indices)]


class Doubled(Subset):
    def __getitem__(self, index):
        return 2 * self.dataset[self.indices[index]]

    __getitems__ = None


def test_overridden_indexing_is_not_bypassed(source_directory):
    def load_first_batch(dataset):
        return next(iter(create_loader(dataset, 2, shuffle=False)))

    data, _ = load_first_batch(open_dataset("datum", source_directory, phase="val"))
    assert are_equal(
        load_first_batch(Inverted(source_directory / "datums", crop_size=64, phase="val"))[0], -data
    )
    assert load_first_batch(Relabelled(source_directory / "datums", crop_size=64))[1].tolist() == [
        100,
        101,
    ]
    assert load_first_batch(Doubled(range(9), [3, 4])).tolist() == [6, 8]


def collate_with_noise(samples):
    return torch.utils.data.default_collate(samples), torch.rand(1), random.random()


def test_custom_code_is_reproducible_and_preserves_global_generators(dataset):
    def load_two_epochs(workers):
        keywords = {"num_workers": workers, "collate_fn": collate_with_noise}
        loader = make_loader(ConcatDataset([NoisyDataset(dataset)] * 2), 4, **keywords)
        return [*loader, *loader]

    def get_generator_states():
        return torch.get_rng_state(), pickle.dumps(np.random.get_state()), random.getstate()

    before = get_generator_states()
    batches = load_two_epochs(0)
    assert are_equal(load_two_epochs(2), batches)
    assert are_equal(get_generator_states(), before)
    noise = torch.cat([batch[0][2] for batch in batches])
    assert len(noise.unique()) == 2 * 2 * COUNT * 3
    assert len({batch[2] for batch in batches}) == len(batches)


def test_custom_dataset_mutation_applies_to_next_epoch():
    numbers = [1, 2]
    loader = make_loader(numbers, 2, num_workers=1, shuffle=False)
    assert next(iter(loader)).tolist() == [1, 2]
    numbers[0] = 5
    assert next(iter(loader)).tolist() == [5, 2]
    numbers.append(6)
    with pytest.raises(tpd.ConfigError, match=r"had 2 samples .* has 3 now"):
        next(iter(loader))


def get_worker_seed(samples):
    return get_worker_info().seed


def test_worker_seed_differs_by_epoch_and_rank():
    keywords = {"num_workers": 1, "collate_fn": get_worker_seed, "world_size": 2}
    loaders = [make_loader(range(2), rank=rank, **keywords) for rank in range(2)]
    assert len({seed for loader in loaders * 2 for seed in loader}) == 4


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, NoisyDataset])
def test_augmentation_table_is_indexed_by_epoch_and_sample(source_directory, tmp_path, wrap):
    degrees = np.arange(2 * COUNT).reshape(COUNT, 2) + 1
    write_lines(tmp_path / f"rotate_2_{COUNT}.txt", *(" ".join(map(str, row)) for row in degrees))
    write_lines(tmp_path / f"flip_2_{COUNT}.txt", *["0 0"] * COUNT)
    table = {"aug_way": "table", "aug_table_dir": tmp_path, "num_total_augs": 2}
    dataset = open_dataset("cpm", source_directory, meta=True, **table)
    loader = make_loader(wrap(dataset), COUNT, num_workers=1, shuffle=False)
    for epoch in range(3):
        matrix = next(iter(loader))[1].matrix
        angles = torch.atan2(matrix[:, 0, 1], matrix[:, 0, 0]).rad2deg()
        assert angles.tolist() == pytest.approx(degrees[:, epoch % 2], abs=0.3)


class WorkerProbe:
    worker_name = None

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.worker_name, cv2.getNumThreads()


def set_worker_name(worker_id):
    get_worker_info().dataset.worker_name = f"worker {worker_id}"


def test_worker_init_fn_receives_dataset_and_opencv_has_one_thread():
    loader = make_loader(
        WorkerProbe(), num_workers=2, worker_init_fn=set_worker_name, collate_fn=list
    )
    assert list(loader) == [[("worker 0", 1)], [("worker 1", 1)]]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_start_method_does_not_change_batches(dataset, method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"no {method} here")
    loader = make_loader(dataset, 3, num_workers=1, multiprocessing_context=method)
    assert are_equal(list(loader), list(create_loader(dataset, 3)))


def test_pickled_loader_keeps_its_position(dataset):
    loader = make_loader(dataset, 3, num_workers=1, device="cpu")
    list(loader)
    assert are_equal(list(pickle.loads(pickle.dumps(loader))), list(loader))


def test_workers_persist_between_epochs_and_exit_with_loader(dataset):
    gc.collect()
    before = set(multiprocessing.active_children())
    loader = make_loader(dataset, 3, num_workers=2)
    take_batches(loader, 1)
    workers = set(multiprocessing.active_children()) - before
    list(loader)
    assert len(workers) == 2
    assert set(multiprocessing.active_children()) - before == workers
    loader.close()
    assert [worker.exitcode for worker in workers] == [0, 0]
    take_batches(loader, 1)
    del loader
    assert set(multiprocessing.active_children()) <= before


def test_empty_dataset_gives_no_batches(dataset):
    loader = create_loader(Subset(dataset, []))
    assert (len(loader), list(loader)) == (0, [])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batch_size": 0}, "batch_size.* 0"),
        ({"batch_size": None}, "batch_size.* None"),
        ({"num_worker": 2}, "num_worker: no such setting; did you mean 'num_workers'"),
        ({"prefetch": 0}, "prefetch.* 0"),
        ({"prefetch_factor": 2}, "prefetch_factor: use `prefetch`"),
        ({"sampler": [0]}, "sampler: .*Subset"),
        ({"generator": torch.Generator()}, "generator: .*seed"),
        ({"in_order": False}, "in_order: "),
        ({"device": "gpu"}, "device.*'gpu'"),
        ({"device": "cuda:99"}, "device=.* CUDA devices"),
        ({"dtype": torch.int8}, "dtype.*torch.int8"),
        ({"rank": 1}, "rank and world_size"),
        ({"rank": 2, "world_size": 2}, "rank must be < world_size=2; got 2"),
        ({"rank": 0, "world_size": 8}, "7 samples make no batch on each of 8 ranks"),
        ({"batch_size": 8, "drop_last": True}, "7 samples make no full batch"),
        ({"timeout": 1, "num_workers": 0}, "timeout requires num_workers > 0"),
        ({"multiprocessing_context": "spwan"}, "did you mean 'spawn'"),
        ({"collate_fn": "stack"}, "collate_fn"),
    ],
)
def test_invalid_keyword_is_rejected_by_name(dataset, keywords, message):
    with pytest.raises(tpd.ConfigError, match=message):
        make_loader(dataset, **keywords)


def test_invalid_dataset_is_rejected(dataset, source_directory):
    for invalid, message in [
        ("train.json", "must be map-style"),
        (iter([1]), "must be map-style"),
        (Subset(dataset, [COUNT]), "has 7, but its dataset has 7"),
        (Subset(dataset, [0.5]), "must be integers"),
        (
            ConcatDataset([dataset, open_dataset("cpm_lmdb", source_directory)]),
            "meta must be the same",
        ),
    ]:
        with pytest.raises(tpd.ConfigError, match=message):
            make_loader(invalid)
