"""Measure the throughput of an experiment's loader for several worker counts."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from ..core.errors import ConfigError
from ..experiment import Experiment
from ..loading.loader import Loader
from ..loading.settings import count_available_cores


class Rate(NamedTuple):
    workers: int
    samples_per_second: float
    first_batch_seconds: float  # includes worker startup and compilation


def measure_rates(
    experiment: Experiment, split: str | None, workers: Iterable[int] | None, seconds: float
) -> Iterator[Rate]:
    """Load batches for `seconds` with each count in `workers`, without a model.

    The default counts are 0, 1, 2, 4, ... up to the core count, and the experiment's own.
    """
    if not 0 < seconds < math.inf:
        raise ConfigError(f"seconds must be finite and > 0; got {seconds}")
    if workers is None:
        core_count = count_available_cores()
        powers = [2**exponent for exponent in range(core_count.bit_length())]
        configured_count = experiment.loader_settings(split).num_workers or 0
        workers = sorted({0, *powers, core_count, configured_count})
    overrides = {"endless": True, "drop_last": False, "timeout": 0}
    trials = [experiment.loader_settings(split, num_workers=n, **overrides) for n in workers]
    dataset = experiment.dataset(split)
    state = None
    for settings in trials:
        loader = Loader(dataset, settings)
        if state is not None:  # continue with samples that are not yet in the page cache
            loader.load_state_dict(state)
        rate = _measure_rate(loader, seconds)
        state = loader.state_dict()
        loader.close()
        yield rate


def _measure_rate(loader: Loader, seconds: float) -> Rate:
    """Time an endless loader, after draining the batches that it prefetched at startup."""
    start = time.perf_counter()
    batches = iter(loader)
    next(batches)
    first_batch_seconds = time.perf_counter() - start
    for _ in range(loader.num_workers * (loader.settings.prefetch + 1)):
        next(batches)
    start = _read_synchronized_clock(loader)
    sample_count = 0
    while time.perf_counter() - start < seconds:
        for _ in range(max(loader.num_workers, 1)):  # workers finish almost simultaneously
            next(batches)
            sample_count += loader.settings.batch_size
    rate = sample_count / (_read_synchronized_clock(loader) - start)
    return Rate(loader.num_workers, rate, first_batch_seconds)


def _read_synchronized_clock(loader: Loader) -> float:
    if (device := torch.device(loader.settings.device or "cpu")).type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
