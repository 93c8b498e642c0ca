"""Batches as the tops of the Caffe layer that their dataset reproduces."""

from typing import Any

import numpy as np
import torch

from ...core.errors import ConfigError, DataError
from ...loading.dataset import PlannedDataset
from ...loading.wrappers import find_datasets
from ..formats.exports.store import Blobs, pad_channels


def to_blobs(batch: Any, dataset: torch.utils.data.Dataset[Any]) -> dict[str, np.ndarray]:
    """Turn a batch into the arrays that a pycaffe net takes.

    Args:
        batch: as a loader yields it.
        dataset: the one that made the batch, or a wrapper of it.

    Returns:
        A float32 array for each top of the Caffe layer, in its order and with its shape, such as
        (N, 6, 368, 368) for OpenPose's `data`. They share the batch's memory where they can.

    Example:
        >>> dataset = tpd.CPMLmdbDataset("demo/lmdb")
        >>> batch = next(iter(tpd.make_loader(dataset, 2, num_workers=0)))
        >>> tpd.to_blobs(batch, dataset)["data"].shape
        (2, 6, 368, 368)
    """
    tops, _ = split_batch(batch)
    tops["data"] = pad_channels(tops["data"], unwrap_dataset(dataset).caffe_channels())
    return {top: np.ascontiguousarray(values) for top, values in tops.items()}


def split_meta(item: Any) -> tuple[Any, Any]:
    """Return a sample or batch, and its meta or None."""
    is_pair = isinstance(item, list | tuple) and len(item) == 2 and hasattr(item[1], "_fields")
    return item if is_pair else (item, None)


def split_batch(batch: Any) -> tuple[Blobs, Any]:
    """Return the non-empty fields as float32, and the batch's meta or None."""
    batch, meta = split_meta(batch)
    if not hasattr(batch, "_fields") or batch[0].ndim != 4:
        actual = "one sample" if hasattr(batch, "_fields") else f"a {type(batch).__name__}"
        raise ConfigError(f"batch: expected a batch from the loader; got {actual}")
    fields = zip(batch._fields, batch, strict=True)
    return {top: _to_float32(top, tensor) for top, tensor in fields if tensor.numel()}, meta


def _to_float32(top: str, tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    values = tensor.float()
    if not tensor.is_floating_point() and not torch.equal(values.to(tensor.dtype), tensor):
        raise DataError(
            f"`{top}` holds integers that Caffe's float32 blobs cannot store exactly; keep them "
            f"within {2**24:,}"
        )
    return values.numpy()


def unwrap_dataset(dataset: object) -> PlannedDataset[Any]:
    """Return the first torchpose_data dataset inside any wrappers."""
    datasets = isinstance(dataset, torch.utils.data.Dataset) and find_datasets(dataset)
    if not datasets:
        raise ConfigError(f"dataset: expected a torchpose_data dataset; got {dataset!r:.80}")
    return datasets[0]
