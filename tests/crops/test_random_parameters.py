"""The draws are distributed as in Caffe, and independent of each other."""

import numpy as np
import pytest
import torch

from tests.support.distributions import assert_distributed, assert_frequency
from tests.support.synthetic import open_dataset, write_sources
from torchpose_data.core.rng import derive_seed

COUNT = 3000


@pytest.fixture(scope="module")
def sample_parameters(tmp_path_factory):
    directory = write_sources(tmp_path_factory.mktemp("sources"))

    def sample(kind, **settings):
        """An array per draw, for the first image, which is 128 x 96."""
        torch.manual_seed(0)
        dataset = open_dataset(kind, directory, **settings)
        rows = [dataset.inspect(0).draws for _ in range(COUNT)]
        return {key: np.array([row[key] for row in rows]) for key in rows[0]}

    return sample


def assert_uniform(values, low, high):
    assert low <= values.min() <= values.max() <= high
    assert_distributed(values, lambda x: (x - low) / (high - low))


def assert_uniform_integers(values, max_value):
    assert set(values) == set(range(max_value + 1))
    assert_distributed(values, lambda x: (x + 1) / (max_value + 1))


def assert_independent(draws):
    correlations = np.corrcoef(np.column_stack(list(draws.values())).T)
    assert np.abs(np.triu(correlations, 1)).max() < 4 / np.sqrt(COUNT)


def test_cpm_parameter_distributions(sample_parameters):
    draws = sample_parameters("cpm_lmdb", scale_prob=0.7, flip_prob=0.3, center_perterb_max=5)
    assert_frequency(draws["scale"] != 1, 0.7)
    assert_uniform(draws["scale"][draws["scale"] != 1], 0.5, 1.1)
    assert_uniform(draws["degrees"], -40, 40)
    assert_frequency(draws["flip"], 0.3)
    for offsets in draws["offset"].T:  # truncated towards zero, so 0 is twice as likely and 5 never
        assert set(offsets) == set(range(-4, 5))
        assert_distributed(offsets, lambda x: (x + 5 + (x >= 0)) / 10)
    assert_independent(draws)


def test_heatmap_parameter_distributions(sample_parameters):
    draws = sample_parameters("heatmap", outsize=16, angle_max=25)
    assert_uniform_integers(draws["crop"][:, 0], 128 - 72)
    assert_uniform_integers(draws["crop"][:, 1], 96 - 72)
    assert_uniform(draws["degrees"], -25, 25)
    assert_frequency(draws["flip"], 0.5)
    assert_independent(draws)


def test_centernet_parameter_distributions(sample_parameters):
    draws = sample_parameters("centernet", crop_size=(20, 60), flip_prob=0.2, max_rotate_degree=15)
    assert_uniform(draws["degrees"], -15, 15)
    assert_uniform(draws["scale"], 0.7, 1.3)
    assert_frequency(draws["flip"], 0.2)
    for shifts, max_shift in zip(draws["shift"].T, (6, 2), strict=True):
        assert set(shifts) == set(range(-max_shift, max_shift + 1))
        assert_distributed(
            shifts,
            lambda x, max_shift=max_shift: np.minimum((x + max_shift + 0.5) / (2 * max_shift), 1),
        )
    assert_independent(draws)


def test_derived_seeds_do_not_collide():
    seeds = {
        derive_seed(seed, epoch, i) for seed in range(12) for epoch in range(12) for i in range(12)
    }
    assert len(seeds) == 12**3
