"""Finds the datasets inside a Subset, a ConcatDataset or a custom wrapper."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from ..core.errors import ConfigError
from ..core.settings.warning import warn
from .dataset import PlannedDataset


class FlatDataset:
    """Nested Subsets and ConcatDatasets as one table. A leaf is any other dataset inside them."""

    def __init__(self, dataset: Any) -> None:
        is_map_style = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if not is_map_style or isinstance(dataset, IterableDataset | str):
            raise ConfigError(
                f"dataset must be map-style, with __len__ and __getitem__; got {dataset!r:.200}"
            )
        self.size = len(dataset)
        self.datasets: list[Any] = [dataset]
        self.table: np.ndarray | None = None  # leaf, position, repeat; None if not nested
        if _indexes_like(dataset, Subset) or _indexes_like(dataset, ConcatDataset):
            self.datasets = []
            leaves, positions = self._flatten_indices(dataset)
            self.table = np.stack([leaves, positions, _count_repeats(positions)], axis=1)
        self.is_builtin = all(map(is_builtin_dataset, self.datasets))

    def resolve_index(self, index: int) -> tuple[Any, int, int]:
        """The leaf, the position in it, and how many lower indices have that position too."""
        if self.table is None:
            return self.datasets[0], index, 0
        leaf, position, repeat = self.table[index].tolist()
        return self.datasets[leaf], position, repeat

    def has_same_samples(self, other: "FlatDataset") -> bool:
        same_leaves = [*map(id, self.datasets)] == [*map(id, other.datasets)]
        return same_leaves and np.array_equal(np.asarray(self.table), np.asarray(other.table))

    def _flatten_indices(self, dataset: Any) -> np.ndarray:
        if _indexes_like(dataset, ConcatDataset):
            return np.hstack([self._flatten_indices(part) for part in dataset.datasets])
        if _indexes_like(dataset, Subset):
            inner = self._flatten_indices(dataset.dataset)
            if any(item._source_sampler for item in find_datasets(dataset)):
                warn(
                    "with epoch_size, a Subset selects positions whose samples change in each "
                    "epoch, so it holds no sample out; use val_fraction for that"
                )
            return inner[:, _validate_indices(dataset.indices, inner.shape[1])]
        self.datasets.append(dataset)
        return np.stack([np.full(len(dataset), len(self.datasets) - 1), np.arange(len(dataset))])


def find_datasets(*wrappers: object) -> list[PlannedDataset[Any]]:
    """The built-in datasets among `wrappers` or in their attributes, at any depth, once each."""
    return list(_search_datasets(wrappers, set()))


def is_builtin_dataset(dataset: object) -> bool:
    """Whether `dataset` is one of ours and does not override indexing."""
    return _indexes_like(dataset, PlannedDataset)


def _indexes_like(dataset: object, base: type) -> bool:
    return isinstance(dataset, base) and all(
        getattr(type(dataset), name, None) is getattr(base, name, None)
        for name in ("__getitem__", "__getitems__")
    )


def _validate_indices(indices: Any, count: int) -> np.ndarray:
    array = np.asarray(indices)
    if array.size and (array.ndim != 1 or array.dtype.kind not in "iu"):
        raise ConfigError(f"Subset.indices must be integers; got {indices!r:.200}")
    for index in array[(array < -count) | (array >= count)][:1]:
        raise ConfigError(f"Subset.indices has {index}, but its dataset has {count:,} samples")
    return array.astype(np.int64)


def _count_repeats(values: np.ndarray) -> np.ndarray:
    """For each value, the number of equal values before it."""
    order = np.argsort(values, kind="stable")
    repeats = np.empty_like(values)
    repeats[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return repeats


def _search_datasets(items: Any, visited: set[int]) -> Iterator[PlannedDataset[Any]]:
    for item in items:
        if id(item) in visited:
            continue
        visited.add(id(item))
        if isinstance(item, PlannedDataset):
            yield item
        elif isinstance(item, list | tuple):
            if item and isinstance(item[0], Dataset):
                yield from _search_datasets(item, visited)
        elif hasattr(type(item), "__getitem__"):
            yield from _search_datasets(getattr(item, "__dict__", {}).values(), visited)
