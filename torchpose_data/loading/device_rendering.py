"""The loader's side of `renderer="triton"`: when it is used, and the way of a batch through it."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.errors import ConfigError, DataError
from ..rendering.plan import RenderError
from ..rendering.triton.packing import PackedPlan, PlanPacker, can_pack
from .batching import (
    Request,
    Run,
    attach_metas,
    can_share_batch,
    make_batch,
    plan_batch,
    plan_samples,
    render_runs,
)
from .buffers import allocate_array, as_tensor
from .settings import LoaderSettings
from .sharing import register_shared_type

# Where `renderer="auto"` chooses Triton: the devices on which the renderer's tests have passed.
AUTO_DEVICE_TYPES: tuple[str, ...] = ()
_TARGET_TOLERANCE = 1e-4

# Raises DataError for a corrupt JPEG. Call it only after the device has finished the batch.
Validate = Callable[[], None]


class PackedBatch(NamedTuple):
    """What a worker sends in place of a batch."""

    buffer: Tensor
    plan: PackedPlan
    samples: np.ndarray  # (N, 2): the index of each sample's dataset, and its index there


register_shared_type(PackedBatch)


def should_use_triton(settings: LoaderSettings, runs_user_code: bool) -> bool:
    """Raises ConfigError if `renderer="triton"` is impossible."""
    device_type = settings.device and torch.device(settings.device).type
    if settings.renderer != "triton":
        is_possible = device_type in AUTO_DEVICE_TYPES and not runs_user_code
        is_auto = settings.renderer == "auto" and torch.version.hip is None
        return is_auto and is_possible and find_spec("triton") is not None
    if runs_user_code:
        raise ConfigError(
            'renderer="triton" creates no samples on the host, so it cannot run a collate_fn or a '
            'dataset class with its own __getitem__; set renderer="cpu"'
        )
    if find_spec("triton") is None:
        raise ConfigError('renderer="triton" requires the package triton; pip install triton')
    from triton import knobs

    if device_type != ("cpu" if knobs.runtime.interpret else "cuda"):
        raise ConfigError(
            'renderer="triton" requires device="cuda", or device="cpu" with TRITON_INTERPRET=1; '
            f"got device={settings.device!r}"
        )
    return True


class DeviceRenderer:
    """Packs batches of `datasets` in a worker, and renders them in the main process."""

    def __init__(self, datasets: list[Any], settings: LoaderSettings) -> None:
        self._datasets = datasets
        self._device = torch.device(settings.device or "cpu")
        self._dtype = getattr(torch, str(settings.dtype)) if settings.dtype else None
        self._channels_last = settings.channels_last
        self._packer = PlanPacker(_allocate_bytes)

    def pack_batch(self, requests: Sequence[Request]) -> Any:
        """A PackedBatch with its meta; the CPU's batch if the samples differ in their fields."""
        runs = plan_samples(requests)
        packed = self._pack_runs(requests, runs)
        return make_batch(requests, True) if packed is None else attach_metas(packed, runs)

    def render_batch(self, batch: Any) -> tuple[Any, Validate | None]:
        """Start to render a result of `pack_batch` whose tensors are on the device."""
        if isinstance(batch, list) and isinstance(batch[0], PackedBatch):
            tensors, validate = self.render_batch(batch[0])
            return [tensors, *batch[1:]], validate
        if not isinstance(batch, PackedBatch):
            return batch, None
        from ..rendering.triton.renderer import render_plan  # Triton is optional, and slow to load

        buffer, plan, samples = batch
        outputs, errors = render_plan(plan, buffer, self._dtype, self._channels_last)
        tensors = self._datasets[samples[0, 0]].sample_type(*outputs.values())
        if errors is None:
            return tensors, None
        return tensors, partial(
            self._validate_boxes, errors.to("cpu", non_blocking=True), plan, samples
        )

    def find_mismatch(self, requests: Sequence[Request]) -> str | None:
        """Render each request with both renderers, and describe the first disagreement."""
        for request in requests:
            try:
                runs = plan_samples([request])
                expected = render_runs(runs, runs[0][1][0].fields, outgoing=False)
                packed = self._pack_runs([request], runs)
            except Exception:  # the iteration raises it when this sample is due
                continue
            try:
                assert packed is not None
                tensors, _ = self.render_batch(
                    packed._replace(buffer=packed.buffer.to(self._device))
                )
                gray_level = float(np.abs(request.dataset.painter.normalization[1]).max())
                actual = [tensors] if isinstance(tensors, Tensor) else tensors
                for tensor, (name, array) in zip(actual, expected.items(), strict=True):
                    _assert_close(name, tensor.cpu(), torch.from_numpy(array), gray_level)
            except Exception as error:  # such as an unsupported GPU, or no C compiler
                return f"sample {request.position}: {type(error).__name__}: {error}"
        return None

    def _pack_runs(self, requests: Sequence[Request], runs: list[Run]) -> PackedBatch | None:
        if not can_share_batch(runs) or not can_pack(plans := [plan_batch(*run) for run in runs]):
            return None
        # A run's dataset may be a schedule's copy, and its indices may differ from the requests'.
        dataset_indices = [self._datasets.index(request.dataset) for request in requests]
        samples = np.c_[dataset_indices, [sample.index for _, run in runs for sample in run]]
        try:
            plan, buffer = self._packer.pack(plans)
        except RenderError as failure:
            raise self._locate_error(samples[failure.sample], failure.error) from None
        return PackedBatch(as_tensor(buffer[: plan.byte_count]), plan, samples)

    def _validate_boxes(self, errors: Tensor, plan: Any, samples: np.ndarray) -> None:
        for box in np.flatnonzero(errors.numpy()):
            sample, image = plan.images.box_sources[box]
            message = "its blocks no longer match its seek index"
            error = DataError(f"{image}: the image is corrupt ({message}); replace or remove it")
            raise self._locate_error(samples[sample], error)

    def _locate_error(self, sample: np.ndarray, error: DataError) -> DataError:
        dataset_index, index = sample.tolist()
        return self._datasets[dataset_index].locate_error(index, error)


def _allocate_bytes(count: int) -> np.ndarray:
    return allocate_array((count,), np.dtype(np.uint8), outgoing=True)


def _assert_close(name: str, actual: Tensor, expected: Tensor, gray_level: float) -> None:
    """Within the renderers' stated tolerance, plus the rounding of `actual`'s dtype."""
    if actual.is_floating_point():
        rounding = torch.finfo(actual.dtype).eps
        tolerance = 1.001 * gray_level if name == "data" else _TARGET_TOLERANCE
    else:
        rounding, tolerance = 0, name == "data"
    torch.testing.assert_close(
        actual, expected, rtol=rounding, atol=tolerance, equal_nan=True, check_dtype=False,
        msg=lambda details: f"{name}: {' '.join(details.split())}",
    )  # fmt: skip
