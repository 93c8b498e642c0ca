"""Copies batches to a device and converts them there, one batch ahead of the training loop."""

import ctypes
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.errors import ConfigError, DataError
from ..core.settings.warning import warn
from ..samples import is_sample
from .batching import UnnormalizedBatch
from .dataset import PlannedDataset
from .device_rendering import DeviceRenderer, Validate
from .fetcher import Batches, Failure
from .settings import LoaderSettings
from .torch_private import pin_memory, pytree

_RELAXED_CAPTURE = 2  # CUDA's CU_STREAM_CAPTURE_MODE_RELAXED
# A batch on the device, the event after which it may be read, and a check to run after that event.
_Transfer = tuple[Any, Any, Validate | None]


def resolve_device(settings: LoaderSettings) -> torch.device:
    device = torch.device(settings.device or "cpu")
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(
            f"device={settings.device!r} is not available: torch {torch.__version__} detects "
            f"{count} CUDA devices; choose another device, or omit it"
        )
    return device


class DevicePrefetcher:
    """A thread stages each batch in pinned memory, then copies and converts it on a side stream.

    On devices other than CUDA, the same steps run on torch.cpu's streams, which are no-ops.
    With `pin_memory` and no device, pinning is the last step. Torch's pinning thread would run
    before the conversion to `dtype`, and it can deadlock when workers are stopped.
    """

    def __init__(self, settings: LoaderSettings, datasets: list[PlannedDataset[Any]]) -> None:
        self._castable: dict[type, set[str]] = {}  # by sample type, the fields `dtype` applies to
        for dataset in datasets:
            names = {name for name, field in dataset.fields.items() if field.may_halve}
            self._castable.setdefault(dataset.sample_type, names).intersection_update(names)
        self._device = resolve_device(settings)
        self._is_cuda = self._device.type == "cuda"
        if self._is_cuda and self._device.index is None:  # the current device is thread-local
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._dtype = getattr(torch, str(settings.dtype)) if settings.dtype else None
        self._layout = torch.channels_last if settings.channels_last else torch.preserve_format
        self._converts = bool(settings.device or settings.dtype or settings.channels_last)
        pins = settings.pin_memory and settings.device is None
        self._pin_device = _find_pin_device() if pins else None
        self._backend: Any = torch.cuda if self._is_cuda else torch.cpu
        # One stream for the loader's lifetime, because torch's allocator has a pool per stream.
        self._stream = torch.cuda.Stream(self._device) if self._is_cuda else torch.cpu.Stream()

    def prefetch(self, batches: Batches, renderer: DeviceRenderer | None) -> Batches:
        transfer = partial(self._transfer_batch, renderer)
        if self._device.type not in ("cuda", "cpu"):  # MPS, for example, is not thread-safe
            yield from (self._await_batch(*transfer(batch)) for batch in batches)
            return
        pending: deque[Future[_Transfer]] = deque()
        with ThreadPoolExecutor(1, "torchpose-prefetch") as executor:
            for batch in batches:
                if not pending:  # not earlier: the workers must be forked before the thread starts
                    thread_count = torch.get_num_threads()
                    executor.submit(_initialize_thread, self._pin_device or self._device).result()
                    torch.set_num_threads(thread_count)  # or later threads would inherit its 1
                pending.append(executor.submit(transfer, batch))
                del batch
                if len(pending) > 1:
                    yield self._await_batch(*pending.popleft().result())
            if pending:
                yield self._await_batch(*pending.popleft().result())

    def _transfer_batch(self, renderer: DeviceRenderer | None, batch: Any) -> _Transfer:
        validate = None
        with self._backend.stream(self._stream):
            if self._converts and not isinstance(batch, Failure):
                failure = _find_failure(batch)
                batch = failure or pytree.tree_map_only(Tensor, self._copy_tensor, batch)
                if renderer is not None:
                    batch, validate = renderer.render_batch(batch)
                batch = pytree.tree_map(self._convert_node, batch, is_leaf=self._is_batch)
            event = self._backend.Event()
            event.record(self._stream)
        return pin_memory(batch) if self._pin_device else batch, event, validate

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if not (self._is_cuda and tensor.numel()):
            return tensor.to(self._device)
        # Torch's pinned allocator reuses the staging block only after this copy has completed.
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def _convert_node(self, node: Any) -> Any:
        if isinstance(node, UnnormalizedBatch):
            node = node.normalize()
        if self._is_batch(node):
            names = self._castable.get(type(node), {"data"})
            return node._replace(**{name: self._cast_tensor(getattr(node, name)) for name in names})
        return self._cast_tensor(node) if isinstance(node, Tensor) and node.ndim == 4 else node

    def _is_batch(self, node: Any) -> bool:
        return (
            isinstance(node, UnnormalizedBatch) or type(node) in self._castable or is_sample(node)
        )

    def _cast_tensor(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        layout = self._layout if tensor.ndim == 4 else torch.preserve_format
        dtype = self._dtype if tensor.is_floating_point() else None  # bytes stay bytes
        return tensor.to(dtype or tensor.dtype, memory_format=layout)

    def _await_batch(self, batch: Any, event: Any, validate: Validate | None) -> Any:
        if validate is not None:
            event.synchronize()  # recorded a batch ago, on a stream that never waits for the user's
            try:
                validate()
            except DataError as error:
                return Failure(error)
        stream = self._backend.current_stream(self._device)
        event.wait(stream)
        for tensor in _list_tensors(batch) if self._is_cuda else ():
            # Allocated on the side stream, its memory would be reused as soon as it is deleted.
            tensor.record_stream(stream)
        return batch


def _find_pin_device() -> torch.device | None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        warn("pin_memory has no effect: no available accelerator uses pinned memory")
        return None
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def _initialize_thread(device: torch.device) -> None:
    torch.get_num_threads()  # a thread's first such call would undo the next line
    torch.set_num_threads(1)
    if device.type != "cpu":  # or pinning would create a context on device 0
        torch.accelerator.set_device_index(device.index)
    if device.type == "cuda":
        # By default, an allocation in this thread would fail another thread's graph capture.
        with suppress(OSError):  # not NVIDIA's driver
            driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
            driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))


def _find_failure(batch: Any) -> Failure | None:
    tensors = _list_tensors(batch)
    if tensors and all(tensor.is_cpu for tensor in tensors):
        return None
    message = (
        "device, dtype and channels_last apply to CPU tensors in tuples, lists and dicts, but this "
        f"{type(batch).__name__} batch {'is already on a device' if tensors else 'contains none'}"
    )
    return Failure(ConfigError(f"{message}; omit them and move the batch yourself"))


def _list_tensors(batch: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(batch) if isinstance(leaf, Tensor)]
