"""Statistical assertions on random draws, at a significance level of 0.001."""

import numpy as np


def assert_distributed(values, cdf):
    """The Kolmogorov-Smirnov test."""
    points, counts = np.unique(values, return_counts=True)
    statistic = np.abs(counts.cumsum() / len(values) - cdf(points)).max()
    assert statistic < 1.95 / np.sqrt(len(values))


def assert_frequency(flags, probability):
    sigma = np.sqrt(probability * (1 - probability) / len(flags))
    assert abs(np.mean(flags) - probability) < 3.3 * sigma
