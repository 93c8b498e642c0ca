"""How torch's `default_collate` batches our samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import ConfigError
from ..samples import InstanceMeta, Meta
from .buffers import allocate_array, as_tensor, get_storage_metadata
from .sharing import is_numpy_compatible, register_shared_type
from .torch_private import default_collate_fn_map


@dataclass(slots=True)
class Collated:
    """A finished batch. `default_collate([Collated(batch)])` is that batch, with no copy."""

    batch: Any


@cache
def register_sample_type(sample_type: type[tuple[Any, ...]]) -> None:
    """Have these named tuples collated into recycled memory, and shared by workers."""
    default_collate_fn_map[sample_type] = _collate_samples
    register_shared_type(sample_type)


def collate_metas(metas: Sequence[Meta | InstanceMeta], **_: Any) -> Any:
    return type(metas[0])(*map(_collate_meta_column, zip(*metas, strict=True)))


def validate_channel_orders(orders: Sequence[tuple[str, ...]]) -> None:
    """Reject a batch of targets whose channels mean different things. Empty orders are unknown."""
    first, *others = list(dict.fromkeys(filter(None, orders))) or [()]
    for other in others:
        pairs = zip([*first, "nothing"], [*other, "nothing"], strict=False)
        expected, actual = next(pair for pair in pairs if pair[0] != pair[1])
        raise ConfigError(
            f"these datasets cannot share a batch: where one has {expected}, another has {actual}; "
            "give them one `skeleton`, or give one dataset `source=[a, b]`, which matches by name"
        )


def _collate_samples(samples: Sequence[Any], **_: Any) -> Any:
    batch = type(samples[0])(*map(_stack_rows, zip(*samples, strict=True)))
    validate_channel_orders([_get_channel_order(sample) for sample in samples])
    return batch


def _get_channel_order(sample: Any) -> tuple[str, ...]:
    """As the sample's dataset recorded it; unknown if the user has replaced a target since."""
    orders = [
        is_numpy_compatible(target) and get_storage_metadata(target).get("channel_order")
        for target in sample[1:]
    ]
    return orders[0] or () if orders and all(orders) else ()


def _collate_meta_column(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Tensor):
        return _stack_rows(values)
    if all(isinstance(value, int | np.integer) and abs(int(value)) < 2**63 for value in values):
        return torch.from_numpy(np.array(values, np.int64))
    if all(isinstance(value, float | np.floating) for value in values):
        return torch.from_numpy(np.array(values, np.float32))
    return list(values)


def _stack_rows(rows: Sequence[Any]) -> Any:
    """Always a copy, since the caller may still use or keep the rows."""
    if not all(is_numpy_compatible(row) and row.dtype == rows[0].dtype for row in rows):
        return torch.utils.data.default_collate(list(rows))
    arrays = [row.numpy() for row in rows]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ConfigError(
            f"samples of shapes {' and '.join(map(str, sorted(shapes)[:2]))} do not fit one batch; "
            "use batch_size=1, a crop size or a custom collate_fn"
        )
    batch = allocate_array((len(arrays), *arrays[0].shape), arrays[0].dtype, outgoing=True)
    return as_tensor(np.stack(arrays, out=batch))


default_collate_fn_map[Collated] = lambda parts, **_: parts[0].batch
for _meta_type in (Meta, InstanceMeta):
    default_collate_fn_map[_meta_type] = collate_metas
    register_shared_type(_meta_type)
