"""The samples that a mosaic may draw its partners from, which must include no held-out one."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from .dataset import PlannedDataset
from .torch_private import find_stock_batch
from .wrappers import FlatDataset, find_datasets


def find_partner_pools(flat: FlatDataset) -> dict[Any, np.ndarray]:
    """For each built-in dataset, the positions that `flat` reaches; empty if none has mosaics."""
    if not any(dataset._can_draw_partners for dataset in find_datasets(*flat.datasets)):
        return {}
    pools: dict[Any, list[np.ndarray]] = {}
    for index, leaf in enumerate(flat.datasets):
        table = flat.table
        selected = np.arange(flat.size) if table is None else table[table[:, 0] == index, 1]
        for dataset, positions in _trace_positions(leaf, selected, ()):
            pools.setdefault(dataset, []).append(positions)
    return {dataset: np.concatenate(parts) for dataset, parts in pools.items()}


def find_batch_partner_pool(dataset: PlannedDataset[Any], position: int) -> list[int] | None:
    """The positions in `dataset` of the batch that a stock DataLoader is fetching, if one is.

    A `ConcatDataset` or a wrapper makes it index `dataset` once per sample.
    """
    if (batch := find_stock_batch(sys._getframe())) is None:
        return None
    root, indices = batch
    if (positions := np.asarray(indices)).dtype.kind not in "iu":  # a wrapper's own keys
        return [position]
    traced = _trace_positions(root, positions.ravel() % len(root), ())
    pool = [p for leaf, part in traced if leaf is dataset for p in part.tolist()]
    # Without `position`, a wrapper has mapped the indices in an unknown way.
    return pool if position in pool else [position]


def _trace_positions(
    dataset: Any, positions: np.ndarray, parents: tuple[int, ...]
) -> Iterator[tuple[Any, np.ndarray]]:
    if id(dataset) in parents or not len(positions):
        return
    parents = (*parents, id(dataset))
    if isinstance(dataset, PlannedDataset):
        yield dataset, positions
    elif isinstance(dataset, Subset):
        inner: Any = dataset.dataset
        indices = np.array([dataset.indices[p] for p in positions.tolist()], np.int64) % len(inner)
        yield from _trace_positions(inner, indices, parents)
    elif isinstance(dataset, ConcatDataset):
        stops = dataset.cumulative_sizes
        for part, start, stop in zip(dataset.datasets, [0, *stops], stops, strict=False):
            selected = positions[(start <= positions) & (positions < stop)]
            yield from _trace_positions(part, selected - start, parents)
    else:
        # A custom wrapper that has its dataset's length is assumed to pass indices on unchanged.
        for value in getattr(dataset, "__dict__", {}).values():
            is_list = isinstance(value, list | tuple) and find_datasets(value)
            for child in value if is_list else [value]:
                if hasattr(child, "__len__") and find_datasets(child):
                    is_aligned = len(child) == len(dataset)
                    selected = positions if is_aligned else np.arange(len(child))
                    yield from _trace_positions(child, selected, parents)
