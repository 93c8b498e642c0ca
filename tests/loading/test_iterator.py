"""When the epoch advances: a partial iteration never desynchronises ranks or loses a resume."""

from functools import partial

import pytest
from torch.utils.data import Subset

from tests.support.loaders import take_batches
from torchpose_data import ConfigError, make_loader

SIZE = 200
create_loader = partial(make_loader, range(SIZE), 5, num_workers=0, collate_fn=list)


def create_two_ranks(**keywords):
    return [create_loader(rank=rank, world_size=2, **keywords) for rank in range(2)]


def create_resumed_loader(step_count, **keywords):
    """A loader that resumes after `step_count` batches, and the batches that follow them."""
    original = create_loader(**keywords)
    batches = iter(original)
    take_batches(batches, step_count)
    loader = create_loader(**keywords)
    loader.load_state_dict(original.state_dict())
    return loader, take_batches(batches, SIZE)


def sort_indices(*iterations):
    return sorted(index for batches in iterations for batch in batches for index in batch)


@pytest.mark.filterwarnings("ignore:this iteration repeats")
@pytest.mark.parametrize(
    ("size", "batch_size", "peek_count"),
    [(1000, 5, 1), (1000, 5, 8), (1000, 5, 9), (93, 16, 2), (93, 16, 3), (8, 4, 1)],
)
def test_partial_iteration_on_one_rank_changes_no_epoch(size, batch_size, peek_count):
    create = partial(make_loader, range(size), batch_size, num_workers=0, collate_fn=list)
    first, reference, second = (create(rank=rank, world_size=2) for rank in (0, 0, 1))
    for epoch in range(3):
        take_batches(first, peek_count)
        assert first.epoch == second.epoch == epoch
        batches = list(first)
        assert batches == list(reference)
        assert sort_indices(batches, second) == [*range(size)]


@pytest.mark.parametrize("endless", [False, True])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_iteration_after_two_abandoned_ones_raises_until_set_epoch(is_resumed, endless):
    if is_resumed:
        loader, _ = create_resumed_loader(3, endless=endless)
    else:
        loader, _ = create_two_ranks(endless=endless)
    expected = take_batches(loader, 3)
    assert take_batches(loader, 3) == expected
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"2 abandoned iterations.*set_epoch"):
            take_batches(loader, 3)
    loader.set_epoch(0)
    assert take_batches(loader, 3) == expected


def test_retained_iterators_do_not_prevent_the_error():
    loader, _ = create_two_ranks()
    iterators = []
    for _ in range(3):
        iterators.append(iter(loader))
        next(iterators[-1])
    with pytest.raises(ConfigError, match="set_epoch"):
        next(iter(loader))


def test_repeating_a_long_partial_iteration_warns():
    loader, _ = create_two_ranks(endless=True)
    take_batches(loader, 50)
    with pytest.warns(UserWarning, match=r"repeats the last 50 batches.*set_epoch"):
        take_batches(loader, 1)


@pytest.mark.parametrize("step_count", [1, 2, 9, 20])
def test_short_epochs_with_set_epoch_are_disjoint_and_never_repeat(step_count):
    loaders = create_two_ranks()
    batches = []
    for epoch in range(10):
        for loader in loaders:
            loader.set_epoch(epoch)
        shards = [take_batches(loader, step_count) for loader in loaders]
        assert len(set(sort_indices(*shards))) == 10 * step_count
        batches += map(tuple, shards[0])
    assert len(set(batches)) == len(batches)


def test_unshuffled_evaluation_loader_may_always_stop_early():
    loader, _ = create_two_ranks(shuffle=False)
    for _ in range(5):
        assert take_batches(loader, 1) == [[0, 2, 4, 6, 8]]
    assert [index for batch in loader for index in batch] == [*range(0, SIZE, 2)]


def test_retained_iterator_changes_no_epoch_on_several_ranks():
    loader, reference = (create_loader(rank=0, world_size=2) for _ in range(2))
    retained = iter(loader)
    next(retained)
    assert [*loader, *loader] == [*reference, *reference]


def test_short_epochs_advance_on_one_rank_while_an_iterator_is_retained():
    loader = create_loader()
    retained = iter(loader)
    batches = take_batches(retained, 5)
    for _ in range(5):
        batches += take_batches(loader, 2)
    assert len(set(map(tuple, batches))) == 15


def test_peek_between_iter_and_first_next_changes_nothing():
    loader, reference = (create_loader(rank=0, world_size=2) for _ in range(2))
    batches = iter(loader)
    take_batches(loader, 1)
    assert list(batches) == list(reference)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("world_size", [1, 2])
def test_nested_peek_changes_neither_batches_nor_states(world_size):
    loader, reference = (create_loader(rank=0, world_size=world_size) for _ in range(2))
    for _ in range(3):
        for batch, expected in zip(loader, reference, strict=True):
            take_batches(loader, 1)
            assert (batch, loader.state_dict()) == (expected, reference.state_dict())


@pytest.mark.parametrize("step_count", [1, 39])
@pytest.mark.parametrize("peek_count", [1, 4])
def test_peek_after_load_state_dict_changes_nothing(step_count, peek_count):
    for endless in (False, True):
        loader, expected = create_resumed_loader(step_count, endless=endless)
        take_batches(loader, peek_count if endless else min(peek_count, len(expected)))
        assert take_batches(loader, SIZE) == expected


def test_state_saved_after_a_peek_and_a_resume_is_exact():
    loader, expected = create_resumed_loader(3)
    take_batches(loader, 4)
    batches = take_batches(loader, 2)
    later = create_loader()
    later.load_state_dict(loader.state_dict())
    assert [*batches, *later] == expected


@pytest.mark.parametrize("world_size", [1, 2])
def test_zipped_iterators_take_one_epoch_each(world_size):
    loader, reference = (create_loader(rank=0, world_size=world_size) for _ in range(2))
    expected = [*zip(list(reference), list(reference), strict=True), *reference]
    assert [*zip(loader, loader, strict=False), *loader] == expected


@pytest.mark.filterwarnings("ignore:with batch_size=1")
@pytest.mark.parametrize("batch_size", [1, 4])
def test_resume_on_more_ranks_than_remaining_samples_omits_none(batch_size):
    create = partial(make_loader, range(24), batch_size, num_workers=0, collate_fn=list)
    original = create()
    batches = iter(original)
    take_batches(batches, 20 // batch_size)
    state = original.state_dict()
    shards = []
    for rank in range(6):
        loader = create(rank=rank, world_size=6)
        loader.load_state_dict(state)
        with pytest.warns(UserWarning, match="repeats 2 to give each rank one"):
            shards.append(list(loader))
    assert [*map(len, shards)] == [1] * 6
    assert set(sort_indices(batches)) < set(sort_indices(*shards))


def test_changed_subset_indices_reach_persistent_workers_and_the_state():
    subset = Subset(range(10), [0, 1, 2])
    loader = make_loader(subset, 3, num_workers=1, shuffle=False, persistent_workers=True)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2]]
    previous_state = loader.state_dict()
    subset.indices[1] = 7
    assert loader.state_dict()["dataset"] != previous_state["dataset"]
    assert [batch.tolist() for batch in loader] == [[0, 7, 2]]
    subset.indices = [9, 8, 7]
    assert [batch.tolist() for batch in loader] == [[9, 8, 7]]
