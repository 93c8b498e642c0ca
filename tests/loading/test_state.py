"""A loader's state: exact at every position, and valid only for its dataset."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import torchpose_data as tpd
from tests.support import old_states
from tests.support.loaders import NoisyDataset, get_indices, sort_samples_by_index, take_batches
from tests.support.synthetic import (
    COUNT,
    KINDS,
    are_equal,
    join_numbers,
    open_dataset,
    people,
    person,
    write_lines,
)
from tests.support.synthetic import write_records as write_cpm_records
from torchpose_data.loading.loader import make_loader

create_loader = partial(make_loader, batch_size=2, num_workers=0)


@pytest.fixture
def dataset(source_directory):
    return open_dataset("cpm_lmdb", source_directory, meta=True)


def iterate_epochs(loader):
    while True:
        yield from loader


def resume_loader(original, **keywords):
    loader = create_loader(original.dataset, **keywords)
    loader.load_state_dict(json.loads(json.dumps(original.state_dict())))
    return loader


@pytest.mark.parametrize(
    "keywords",
    [{}, {"drop_last": True}, {"endless": True}, {"endless": True, "drop_last": True},
     {"device": "cpu"}, {"rank": 1, "world_size": 3}],
    ids=str,
)  # fmt: skip
def test_resume_is_exact_from_any_batch(dataset, keywords):
    expected = take_batches(iterate_epochs(create_loader(dataset, **keywords)), 14)
    loader = create_loader(dataset, num_workers=2, **keywords)
    batches = iterate_epochs(loader)
    for step_count in range(10):
        assert are_equal(
            take_batches(iterate_epochs(resume_loader(loader, **keywords)), 5),
            expected[step_count : step_count + 5],
        )
        next(batches)


@pytest.mark.slow
def test_every_dataset_resumes_twice_in_an_epoch_with_other_workers(open_any_dataset):
    for dataset in (open_any_dataset(), NoisyDataset(open_any_dataset(meta=True))):
        expected = take_batches(iterate_epochs(create_loader(dataset)), 8)
        loader = create_loader(dataset)
        actual = []
        for workers, count in [(2, 1), (0, 2), (1, 5)]:
            loader = resume_loader(loader, num_workers=workers)
            actual += take_batches(iterate_epochs(loader), count)
        assert are_equal(actual, expected)


def test_state_at_epoch_end_resumes_with_full_next_epoch(dataset):
    finished, on_last_batch = create_loader(dataset), create_loader(dataset)
    list(finished)
    take_batches(on_last_batch, len(on_last_batch))
    loaders = [resume_loader(finished), resume_loader(on_last_batch)]
    expected = list(finished)
    for loader in loaders:
        assert loader.epoch == 1
        assert are_equal(list(loader), expected)


@pytest.mark.parametrize("step_count", [1, 4])
def test_loop_that_calls_set_epoch_repeats_nothing(dataset, step_count):
    expected = take_batches(iterate_epochs(create_loader(dataset)), 8)
    loader = create_loader(dataset)
    actual = take_batches(loader, step_count)
    loader = resume_loader(loader)
    for epoch in range(2):
        loader.set_epoch(epoch)
        actual += loader
    assert are_equal(actual, expected)


def test_used_loader_rewinds_to_loaded_state(dataset):
    loader = create_loader(dataset, num_workers=2)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    remaining = list(batches)
    list(loader)
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    assert len(loader) == 4
    assert are_equal(list(loader), remaining)


def test_resume_with_other_batch_or_world_size_yields_same_samples(dataset):
    loader = create_loader(dataset)
    first, *remaining = create_loader(dataset)
    assert are_equal(take_batches(loader, 1), [first])
    larger = list(resume_loader(loader, batch_size=4))
    shared = [b for rank in range(2) for b in resume_loader(loader, rank=rank, world_size=2)]
    for batches in (larger, shared):
        assert sum(map(len, get_indices(batches))) == COUNT - 2
        assert are_equal(sort_samples_by_index(batches), sort_samples_by_index(remaining))


def test_state_loads_with_weights_only(dataset, tmp_path):
    loader = create_loader(dataset, seed=np.int64(3), batch_size=np.int64(2))
    loader.set_epoch(np.int64(2))
    take_batches(loader, 1)
    torch.save(loader.state_dict(), tmp_path / "state")
    assert torch.load(tmp_path / "state", weights_only=True) == loader.state_dict()


@pytest.mark.parametrize("kind", KINDS)
def test_moved_data_with_other_settings_is_the_same_dataset(source_directory, tmp_path, kind):
    state = create_loader(open_dataset(kind, source_directory)).state_dict() | {"epoch": 3}
    moved = shutil.copytree(source_directory, tmp_path / "moved")
    loader = create_loader(open_dataset(kind, moved, color="rgb", meta=True))
    loader.load_state_dict(state)
    assert loader.epoch == 3


def test_different_data_of_equal_length_is_rejected(dataset, source_directory, tmp_path):
    edited = shutil.copytree(source_directory, tmp_path / "edited")
    for name, original, new in [
        ("poses.txt", "0.jpg", "1.jpg"),
        ("set.json", "0.jpg", "other.jpg"),
    ]:
        (edited / name).write_text((edited / name).read_text().replace(original, new))
    records = write_cpm_records(tmp_path / "records", *[people([person(j16=(9, 9))])] * COUNT)
    others = [
        *(open_dataset(kind, source_directory) for kind in KINDS[: KINDS.index("top_down")]),
        *(open_dataset(kind, edited) for kind in ("cpm", "heatmap", "centernet")),
        NoisyDataset(tpd.CPMLmdbDataset(records)),
        Subset(dataset, [*range(1, COUNT), 0]),
        ConcatDataset([Subset(dataset, [0])] * COUNT),
        range(COUNT),
    ]
    loaders = [create_loader(other) for other in others]
    assert len({loader.state_dict()["dataset"] for loader in loaders}) == len(others)
    with pytest.raises(tpd.ConfigError, match="different dataset"):
        loaders[0].load_state_dict(loaders[-4].state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"samples": 8}, r"different dataset \(samples=8"),
        ({"seed": 4}, "loader with seed=4"),
        ({"shuffle": False}, "loader with shuffle=False"),
        ({"version": 2}, "version 2.*upgrade"),
        ({"position": COUNT + 1}, "corrupt"),
        ({"epoch": -1}, "corrupt"),
        ({"epoch": "1"}, "corrupt: epoch="),
        ({"position": None}, "corrupt: position="),
    ],
)
def test_invalid_state_is_rejected_without_side_effects(dataset, change, message):
    loader = create_loader(dataset)
    state = loader.state_dict()
    with pytest.raises(tpd.ConfigError, match=message):
        loader.load_state_dict(state | {"epoch": 5} | change)
    with pytest.raises(tpd.ConfigError, match="from a loader's state_dict"):
        loader.load_state_dict({"loader": state})
    assert loader.state_dict() == state


def test_version_1_state_gives_same_order_and_augmentation(source_directory, tmp_path):
    lines = (f"{i}.jpg {join_numbers([20 + i, 30, 40, 50, 60, 70])}" for i in range(COUNT))
    source = write_lines(tmp_path / "poses.txt", *lines)
    settings = {"cropsize": 72, "outsize": 72, "angle_max": 0, "meta": True}
    loader = create_loader(
        tpd.HeatmapDataset(source, root_img_dir=source_directory, **settings), seed=11
    )
    state = {"version": 1, "epoch": 3, "position": 2, "seed": 11, "shuffle": True, "samples": 7}
    loader.load_state_dict(state | {"dataset": "79526154c657ab83"})
    batches = list(loader)
    assert get_indices(batches) == [[1, 6], [0, 5], [4]]
    assert batches[0][1].matrix[:, :, 2].tolist() == [[-14, -10], [96, -8]]


def test_release_0_1_0_states_resume_with_same_samples(tmp_path):
    saved = json.loads(old_states.STATES_PATH.read_text())
    for name, dataset in old_states.datasets(tmp_path).items():
        loader = old_states.create_loader(dataset)
        loader.load_state_dict(saved[name]["state"])
        assert old_states.summarize_batch(next(iter(loader))) == saved[name]["next"], name


def test_state_is_rejected_after_any_label_changes(source_directory, tmp_path):
    def create_loader_with_label(x):  # line 2 is not among the records that are probed
        lines = [f"0.jpg {x if line == 1 else 20},30,40,50,60,70" for line in range(200)]
        source = write_lines(tmp_path / f"{x}.txt", *lines)
        return create_loader(
            NoisyDataset(tpd.HeatmapDataset(source, root_img_dir=source_directory, cropsize=72))
        )

    with pytest.raises(tpd.ConfigError, match="labels have been edited"):
        create_loader_with_label(21).load_state_dict(create_loader_with_label(20).state_dict())
