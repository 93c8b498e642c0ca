"""Samples per second, and ratios of them taken within one run."""

import gc
import statistics
from itertools import chain, islice, repeat
from time import perf_counter

import cv2
import torch
from torch.utils.data import DataLoader, Subset

import torchpose_data as tpd

_LONG_EPOCH = 100_000


def use_one_thread():
    cv2.setNumThreads(0)
    torch.set_num_threads(1)


def make_long_order(dataset):
    return [i % len(dataset) for i in range(_LONG_EPOCH)]


def iterate_stock_loader(dataset, workers=0, batch_size=10, **options):
    order = make_long_order(dataset)
    return iter(DataLoader(dataset, batch_size, sampler=order, num_workers=workers, **options))


def iterate_make_loader(dataset, workers=0, batch_size=10, **options):
    samples = Subset(dataset, make_long_order(dataset))
    return iter(tpd.make_loader(samples, batch_size, num_workers=workers, shuffle=False, **options))


def iterate_by_index(dataset):
    return ([[dataset[i]]] for i in chain.from_iterable(repeat(range(len(dataset)))))


def measure_rate(batches, warm_up, seconds=0.7):
    """Samples per second, after `warm_up` samples: enough to fill caches and drain queues."""
    for _ in range(max(warm_up // len(next(batches)[0]), 4)):
        next(batches)
    start, count = perf_counter(), 0
    while perf_counter() - start < seconds:
        count += len(next(batches)[0])
    return count / (perf_counter() - start)


def measure_first_epoch(make_dataset, batches=iterate_stock_loader):
    """Samples per second of a new dataset on one core, with kernels and batch memory ready."""
    gc.collect()  # an earlier dataset's image cache would be shared with this one
    uncached = batches(make_dataset(memory_limit_gb=0))
    size = len([next(uncached), next(uncached)][0][0])
    dataset = make_dataset()
    stream, start = batches(dataset), perf_counter()
    count = sum(len(batch[0]) for batch in islice(stream, len(dataset) // size))
    return count / (perf_counter() - start)


def measure_min_seconds(function, rounds=3):
    def measure_once():
        start = perf_counter()
        function()
        return perf_counter() - start

    return min(measure_once() for _ in range(rounds))


def compare_rates(first, second, rounds=3):
    """The median rates of two functions, run alternately, and the median of second / first."""
    pairs = [(first(), second()) for _ in range(rounds)]
    medians = map(statistics.median, zip(*pairs, strict=True))
    return *medians, statistics.median(b / a for a, b in pairs)
