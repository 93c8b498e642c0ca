"""The keywords of `make_loader`."""

import multiprocessing
import os
from collections.abc import Callable, Mapping
from multiprocessing.context import BaseContext
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, Field, PlainValidator, model_validator

from ..core.errors import ConfigError, suggest_name
from ..core.settings.model import setting, settings_model

_DTYPES = ("float32", "float16", "bfloat16")
_MAX_DEFAULT_WORKERS = 8
_SAMPLER_HINT = "make_loader orders and shards the samples; to select or repeat some, pass a Subset"
_UNSUPPORTED_KEYWORDS = {
    "sampler": _SAMPLER_HINT,
    "batch_sampler": _SAMPLER_HINT,
    "generator": "all random numbers derive from `seed`; set that instead",
    "prefetch_factor": "use `prefetch`",
    "in_order": "batches always come in order, so that a run can be resumed; remove it",
    "pin_memory_device": "use `device`",
}


def _normalize_device(device: Any) -> str:
    try:
        return f"cuda:{device}" if type(device) is int else str(torch.device(device))
    except (RuntimeError, TypeError):
        raise ValueError('expected a device such as "cuda", "cuda:1" or "cpu"') from None


def _normalize_dtype(dtype: object) -> str:
    if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise ValueError(suggest_name(name, _DTYPES))
    return name


def _validate_start_method(context: object) -> object:
    methods = multiprocessing.get_all_start_methods()
    if context is not None and not isinstance(context, BaseContext) and context not in methods:
        raise ValueError(suggest_name(context, methods))
    return context


def _normalize_schedule(schedule: object) -> dict[int, dict[str, Any]]:
    """JSON and command-line overrides give epochs as strings; equal epochs are merged."""
    expected = "expected {epoch: {setting: value}} with integer epochs >= 0"
    if not isinstance(schedule, Mapping):
        raise ValueError(expected)
    normalized: dict[int, dict[str, Any]] = {}
    for epoch, changes in schedule.items():
        if not (str(epoch).isdecimal() and isinstance(changes, Mapping)):
            raise ValueError(expected)
        normalized.setdefault(int(epoch), {}).update({str(key): changes[key] for key in changes})
    return normalized


@settings_model
class LoaderSettings:
    """The keywords of `make_loader`."""

    batch_size: Annotated[int, Field(ge=1, le=2**20)] = setting(
        1, "Samples in a batch, on each rank.", positional=True
    )
    num_workers: Annotated[int, Field(ge=0, le=1024)] | None = setting(
        None,
        "Processes that make batches; 0 makes them in this one. By default there is one for each "
        "core, at most 8, and torchrun's ranks share a machine's cores.",
    )
    prefetch: Annotated[int, Field(ge=1, le=1024)] = setting(
        3, "Batches that each worker makes ahead: Caffe's `PREFETCH_COUNT`."
    )
    shuffle: bool | None = setting(
        None,
        "Whether each epoch has a new order. By default the `train` phase is shuffled, and so are "
        "other PyTorch datasets.",
    )
    seed: int = setting(0, "Determines the order and all augmentation. Use one value on all ranks.")
    drop_last: bool = setting(False, "Drop each epoch's short last batch.")
    endless: bool = setting(False, "Yield epoch after epoch in one iteration, with no `len`.")
    schedule: Annotated[Mapping[Any, Any], PlainValidator(_normalize_schedule)] | None = setting(
        None,
        "`{epoch: {setting: value}}`: augmentation settings of the dataset that change from each "
        "of these epochs on.",
    )
    device: Annotated[str | int | torch.device, PlainValidator(_normalize_device)] | None = setting(
        None, 'Deliver batches on this device, such as "cuda".'
    )
    dtype: Annotated[str | torch.dtype, PlainValidator(_normalize_dtype)] | None = setting(
        None, "The type of the input and of heatmap targets: float32, float16 or bfloat16."
    )
    channels_last: bool = setting(False, "Give those same tensors the channels-last layout.")
    renderer: Literal["auto", "cpu", "triton"] = setting(
        "auto",
        'Where images are decoded and targets drawn: "cpu" in the workers, or "triton" on a CUDA '
        '`device`. For now, "auto" chooses the CPU.',
    )
    rank: Annotated[int, Field(ge=0)] | None = setting(
        None, "The shard of each epoch to take. By default, the process group's rank."
    )
    world_size: Annotated[int, Field(ge=1)] | None = setting(
        None, "The number of shards. By default, the process group's size."
    )
    persistent_workers: bool | None = setting(
        None,
        "Keep the workers between epochs. By default they are kept unless the dataset class or "
        "`collate_fn` is custom, so that your changes between epochs reach it.",
    )
    pin_memory: bool = setting(
        False, "Deliver CPU batches in pinned memory. It is not needed with `device`."
    )
    timeout: Annotated[float, Field(ge=0, le=1e6)] = setting(
        0, "Seconds to wait for a worker's batch; 0 waits indefinitely."
    )
    multiprocessing_context: Annotated[Any, AfterValidator(_validate_start_method)] = setting(
        None,
        'How workers start: "fork", "spawn", "forkserver" or a context. By default, the method '
        "chosen with `set_start_method`, or else fork on Linux.",
    )
    collate_fn: Callable[[list[Any]], Any] | None = setting(
        None, "Makes a batch from a list of samples, in place of `default_collate`."
    )
    worker_init_fn: Callable[[int], Any] | None = setting(
        None, "Called with the worker's id in each worker as it starts."
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported_keywords(cls, arguments: Any) -> Any:
        for key in _UNSUPPORTED_KEYWORDS.keys() & (getattr(arguments, "kwargs", None) or ()):
            raise ConfigError(f"{key}: {_UNSUPPORTED_KEYWORDS[key]}")
        return arguments

    def __post_init__(self) -> None:
        if (self.rank is None) != (self.world_size is None) and self.world_size != 1:
            raise ConfigError("rank and world_size must both be set, or neither")
        if (self.rank or 0) >= (self.world_size or 1):
            raise ConfigError(f"rank must be < world_size={self.world_size}; got {self.rank}")
        if self.timeout and self.num_workers == 0:
            raise ConfigError("timeout requires num_workers > 0; got num_workers=0")


def count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_default_worker_count() -> int:
    """One for each core, divided among the ranks that torchrun started on this machine."""
    core_count = count_available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(core_count, 1), _MAX_DEFAULT_WORKERS)
