"""`epoch_size=`: each epoch holds every source's quota, and continues where the last one ended."""

import json
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import torchpose_data as tpd
from tests.support.loaders import NoisyDataset, take_batches
from tests.support.synthetic import are_equal
from torchpose_data.loading.source_sampler import SourceSampler

create_loader = partial(tpd.make_loader, batch_size=4, num_workers=0)
SOURCE_SIZES = (12, 3)


@pytest.fixture
def create_dataset(source_directory, tmp_path):
    """Image ids are 0 to 11 in the first source, and 100 to 102 in the second."""
    template = json.loads((source_directory / "set.json").read_text())
    instance = template["annotations"][0]
    (image,) = (item for item in template["images"] if item["id"] == instance["image_id"])
    paths = [tmp_path / "first.json", tmp_path / "second.json"]
    for source, (path, size) in enumerate(zip(paths, SOURCE_SIZES, strict=True)):
        ids = range(100 * source, 100 * source + size)
        images = [image | {"id": id_} for id_ in ids]
        instances = [instance | {"id": id_, "image_id": id_} for id_ in ids]
        path.write_text(json.dumps(template | {"images": images, "annotations": instances}))
    return partial(tpd.TopDownDataset, paths, images=source_directory, crop_size=32, meta=True)


def get_image_ids(batches):
    return [id_ for batch in batches for id_ in batch[1].image_id.tolist()]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, NoisyDataset])
def test_epochs_keep_the_weights_and_cover_each_source_evenly(create_dataset, wrap):
    dataset = create_dataset(source_weights=[1, 1], epoch_size=8)
    loader = create_loader(wrap(dataset))
    epochs = [get_image_ids(loader) for _ in range(3)]
    assert len(dataset) == 8
    assert [sum(id_ >= 100 for id_ in ids) for ids in epochs] == [4] * 3
    expected = dict.fromkeys(range(12), 1) | dict.fromkeys(range(100, 103), 4)
    assert Counter(np.ravel(epochs).tolist()) == expected


@pytest.mark.parametrize("loader_type", [create_loader, partial(DataLoader, batch_size=4)])
def test_meta_index_identifies_the_sample_and_its_source(create_dataset, loader_type):
    dataset = create_dataset(source_weights=[3, 1], epoch_size=4)
    loader = loader_type(dataset)
    batches = [batch for _ in range(40) for batch in loader]
    assert len(set(get_image_ids(batches))) == sum(SOURCE_SIZES)
    for _, meta in batches[:5]:
        assert are_equal(dataset.get_source_index(meta.index), meta.image_id // 100)
        assert dataset.get_source_index(meta.index).sum() == 1
        for index, image_id in zip(meta.index.tolist(), meta.image_id.tolist(), strict=True):
            assert dataset.replay(index)[1].image_id == dataset.inspect(index).image_id == image_id
            assert dataset.get_source_index(index) == image_id // 100


def test_indexing_stops_at_epoch_size(create_dataset):
    assert len(list(create_dataset(epoch_size=5))) == 5


def test_without_weights_all_samples_are_one_source(create_dataset):
    loader = create_loader(create_dataset(epoch_size=5))
    assert sorted(get_image_ids([*loader, *loader, *loader])) == [*range(12), 100, 101, 102]


def test_resume_and_workers_do_not_change_samples(create_dataset):
    create = partial(
        create_loader, create_dataset(source_weights=[2, 1], epoch_size=6), endless=True
    )
    expected = take_batches(create(), 7)
    loader = create(num_workers=1)
    assert are_equal(take_batches(loader, 4), expected[:4])
    resumed = create()
    resumed.load_state_dict(loader.state_dict())
    assert are_equal(take_batches(resumed, 3), expected[4:])


@pytest.mark.parametrize(
    ("weights", "size", "expected"),
    [([1000, 1], 62, [61, 1]), ([1, 1, 1], 10, [4, 3, 3]), ([1, 98, 1], 3, [1, 1, 1])],
)
def test_quotas_sum_to_epoch_size_and_omit_no_source(weights, size, expected):
    sources = np.arange(30) % len(weights)
    sampler = SourceSampler(sources, weights, size)
    indices = [sampler.get_index(position, epoch=7, seed=0) for position in range(size)]
    assert np.bincount(sources[sampler.rows[indices]]).tolist() == expected


def test_source_index_without_epoch_size(create_dataset, source_directory):
    dataset = create_dataset(source_weights=[1, 1])
    assert dataset.get_source_index(torch.arange(len(dataset))).bincount().tolist() == [12, 12]
    assert tpd.TopDownDataset(source_directory / "set.json").get_source_index([0, 1]).tolist() == [
        0,
        0,
    ]
    with pytest.raises(IndexError):
        dataset.get_source_index(len(dataset))


def test_validation_has_every_sample(create_dataset):
    assert len(create_dataset(phase="val", epoch_size=4)) == sum(SOURCE_SIZES)


def test_epoch_size_below_the_source_count_is_rejected(create_dataset):
    with pytest.raises(tpd.ConfigError, match="epoch_size must be >= the 2 sources; got 1"):
        create_dataset(source_weights=[1, 1], epoch_size=1)


def test_subset_warns_that_it_holds_nothing_out(create_dataset):
    with pytest.warns(UserWarning, match="use val_fraction"):
        create_loader(Subset(create_dataset(epoch_size=4), [0, 1]))
