import numpy as np

from torchpose_data.annotations.weights import get_weighted_rows


def test_weights_set_source_fractions_without_dropping_samples():
    parts = np.repeat([0, 1], [90, 7])
    rows = get_weighted_rows(parts, [3, 1])
    assert np.bincount(parts[rows]).tolist() == [90, 30]
    assert [set(np.bincount(rows)[parts == part]) for part in (0, 1)] == [{1}, {4, 5}]
