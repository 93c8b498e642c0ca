"""From requests to tensors: plan each sample, plan the batch, and render it on the CPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.errors import DataError
from ..core.rng import Rng
from ..crops.base import View
from ..images.reader import ImageReader
from ..rendering.cpu.layers import prefetch_layer
from ..rendering.cpu.renderer import render_batch
from ..rendering.plan import BatchPlan, FinishedArray, InputFormat, Layer, RenderError, Target
from ..samples import Field, InstanceMeta, Meta, Sample, get_sample_type
from ..sources.base import Record
from .buffers import allocate_array, as_tensor
from .collation import collate_metas, register_sample_type, validate_channel_orders
from .read_ahead import get_executor
from .sharing import SharedList, register_shared_type
from .source_sampler import SourceSampler
from .worker_setup import set_up_worker

# Set by make_loader: the dataset that replaces a dataset in an epoch, if there is a `schedule`.
SCHEDULE: ContextVar[Callable[[Any, int], Any] | None] = ContextVar("schedule", default=None)

# Set by make_loader: by dataset, the positions that its mosaics draw their partners from.
PARTNER_POOLS: ContextVar[dict[Any, Any] | None] = ContextVar("partner_pools", default=None)


@dataclass(slots=True)
class SamplePlan:
    """What the source and the crop decide about one sample."""

    index: int
    record: Record
    params: Any  # a named tuple of its random parameters
    view: View
    fields: dict[str, Field]  # its tensors, with "data" first
    mean: Layer | None = None  # an image to subtract
    augment_seed: int = 0


class BatchPlanner(ABC):
    """What this module needs of a dataset. Underscores keep its hooks out of `help()`."""

    settings: Any  # has `phase` and `meta`
    pictures: ImageReader  # opens its images; this name and the next are public
    painter: InputFormat  # converts between pixel values and `data`
    sample_type: Any = Sample
    channel_order: tuple[str, ...] = ()  # samples share a batch only if these agree
    _augment: Any = None  # an `Augment`
    _source_sampler: SourceSampler | None = None  # with `epoch_size`
    _can_draw_partners = False  # whether a sample may show the images of others

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def where(self, index: int) -> str:
        """The file and the line, key or image that a sample comes from."""

    def locate_error(self, index: int, error: DataError) -> DataError:
        """`error`, prefixed with the location of its sample."""
        return DataError(f"{self.where(index)}: {error}")

    @abstractmethod
    def _prefetch(self, indices: list[int]) -> None:
        """Called before these samples are planned, so that disk reads can overlap."""

    @abstractmethod
    def _plan_sample(self, index: int, rng: Rng, overrides: dict[str, Any] | None) -> SamplePlan:
        """Read the record, draw the parameters and compute the view. A replay has `overrides`."""

    @abstractmethod
    def _plan_targets(self, samples: Sequence[SamplePlan]) -> list[Target]:
        """The primitives of all targets of `samples`, which have one size."""

    def _get_objects(self, sample: SamplePlan) -> tuple[np.ndarray, np.ndarray]:
        """The joints and boxes that `inspect` reports."""
        return np.zeros((0, 0, 3)), np.zeros((0, 4))

    def _get_meta(self, sample: SamplePlan) -> Meta | InstanceMeta:
        matrix = np.array(sample.view.matrix, np.float32).reshape(2, 3)
        return Meta(sample.index, sample.record.image_id, torch.from_numpy(matrix))


class Request(NamedTuple):
    """One sample of one dataset. The same request always gives the same sample."""

    dataset: BatchPlanner
    position: int  # the sample's index; a field named `index` would hide `tuple.index`
    seed: int  # 64 bits
    epoch: int | None = None  # known under make_loader only
    overrides: dict[str, Any] | None = None  # the parameters of `replay`, instead of random ones
    partner_pool: Any = None  # the positions that a mosaic draws from; None for all
    plan: Future[SamplePlan] | None = None  # from `start_requests`


class UnnormalizedBatch(NamedTuple):
    """A batch whose `data` travels to its device as bytes, a quarter of its size as float32."""

    tensors: Any  # a named tuple of the fields
    normalizations: Tensor  # (samples, 2, C), as in `InputFormat`
    sample_type: Any

    def normalize(self) -> Any:
        """The finished batch, on the device that this one is on."""
        pixels, *targets = self.tensors
        if pixels.is_cpu:  # where torch recycles no memory
            data = as_tensor(_allocate(Field(tuple(pixels.shape)), outgoing=False))
        else:
            data = torch.empty_like(pixels, dtype=torch.float32)
        means, factors = self.normalizations[..., None, None].unbind(1)
        return self.sample_type(data.copy_(pixels).sub_(means).mul_(factors), *targets)


register_shared_type(UnnormalizedBatch)
Run = tuple[BatchPlanner, list[SamplePlan]]  # consecutive samples of one dataset


def make_samples(requests: Sequence[Request]) -> list[Any]:
    """The samples, which share no memory. Datasets may be mixed."""
    return _make_items(plan_samples(requests))


def make_batch(requests: Sequence[Request], defer_normalization: bool = False) -> Any:
    """The collated samples; with `defer_normalization`, as an `UnnormalizedBatch` if possible."""
    runs = plan_samples(requests)
    if not can_share_batch(runs):
        return torch.utils.data.default_collate(_make_items(runs))
    dataset, (first, *_) = runs[0]
    fields = first.fields
    is_deferred = defer_normalization and fields["data"].dtype is not np.uint8
    if is_deferred and all(dataset.painter.is_8_bit for dataset, _ in runs):
        fields = fields | {"data": fields["data"]._replace(dtype=np.uint8)}
        tensors = _to_tensors(get_sample_type(tuple(fields)), render_runs(runs, fields, True))
        rows = [dataset.painter.normalization for dataset, run in runs for _ in run]
        batch = UnnormalizedBatch(tensors, torch.from_numpy(np.stack(rows)), dataset.sample_type)
    else:
        batch = _to_tensors(dataset.sample_type, render_runs(runs, fields, True))
    return attach_metas(batch, runs)


def plan_samples(requests: Sequence[Request]) -> list[Run]:
    """Plan all samples before any is rendered, so that bad records fail early."""
    requests = start_requests(requests)
    if SCHEDULE.get() or any(request.dataset._source_sampler for request in requests):
        requests = list(map(resolve_request, requests))
    for dataset in {id(request.dataset): request.dataset for request in requests}.values():
        dataset._prefetch([request.position for request in requests if request.dataset is dataset])
    runs = groupby(requests, lambda request: request.dataset)
    return [(dataset, list(map(plan_sample, run))) for dataset, run in runs]


def resolve_request(request: Request) -> Request:
    """Apply what depends on the epoch: the sample that `epoch_size` selects, and the schedule."""
    dataset, position, seed, epoch, overrides, _, future = request
    if future is not None:  # resolved when it was started
        return request
    if dataset._source_sampler and overrides is None:
        position = dataset._source_sampler.get_index(position, epoch, seed)
    if epoch is not None and (get_dataset := SCHEDULE.get()):
        dataset = get_dataset(dataset, epoch)
    return request._replace(dataset=dataset, position=position)


def start_requests(requests: Sequence[Request]) -> list[Request]:
    """Plan the samples of remote images in threads, which also fetch their bytes. Idempotent."""
    if torch.utils.data.get_worker_info() is not None:
        set_up_worker()
    if pools := PARTNER_POOLS.get():
        requests = [r._replace(partner_pool=pools.get(r.dataset, r.partner_pool)) for r in requests]
    return [
        _start_request(resolve_request(request))
        if request.plan is None and request.dataset.pictures.has_remote_images
        else request
        for request in requests
    ]


def _start_request(request: Request) -> Request:
    return request._replace(plan=get_executor().submit(_plan_and_prefetch, request))


def _plan_and_prefetch(request: Request) -> SamplePlan:
    dataset = request.dataset
    sample = plan_sample(request)
    view = sample.view
    try:
        layers = tuple(prefetch_layer(layer, dataset.pictures, view.size) for layer in view.layers)
    except DataError as error:
        raise dataset.locate_error(request.position, error) from None
    sample.view = view._replace(layers=layers)
    return sample


def plan_sample(request: Request) -> SamplePlan:
    dataset, index, seed, epoch, overrides, partner_pool, future = request
    if future is not None:
        return future.result()
    rng = Rng(seed, epoch)
    if dataset._can_draw_partners:
        rng.partner_sampler = partial(_draw_partner, dataset, partner_pool)
    augment_seed = rng.augment_seed
    if overrides is not None and dataset._augment:
        overrides = dict(overrides)
        augment_seed = overrides.pop("augment_seed", 0)
    try:
        sample = dataset._plan_sample(index, rng, overrides)
    except DataError as error:
        raise dataset.locate_error(index, error) from None
    sample.augment_seed = augment_seed
    return sample


def _draw_partner(dataset: BatchPlanner, pool: Any, rng: Rng) -> int:
    pool = range(len(dataset)) if pool is None else pool
    position = int(pool[rng.up_to(len(pool) - 1)])
    if (sampler := dataset._source_sampler) and position < sampler.size:
        return sampler.get_index(position, rng.epoch, rng.up_to(2**63))
    return position


def can_share_batch(runs: Sequence[Run]) -> bool:
    """Whether all samples have the same fields. Different channel orders are a `ConfigError`."""
    layouts = [(dataset.sample_type, sample.fields) for dataset, run in runs for sample in run]
    if not layouts or layouts.count(layouts[0]) != len(layouts):
        return False
    validate_channel_orders([dataset.channel_order for dataset, _ in runs])
    return True


def plan_batch(dataset: BatchPlanner, samples: Sequence[SamplePlan]) -> BatchPlan:
    """The plan that a renderer takes, for samples of one size."""
    transforms: list[Any] = [None] * len(samples)
    color_steps = None
    if dataset._augment:
        draws = [dataset._augment.plan(sample.augment_seed, sample.view.size) for sample in samples]
        transforms = [transform for _, transform in draws]
        if step_count := max(len(rows) for rows, _ in draws):
            padded = [rows + [(0,) * 6] * (step_count - len(rows)) for rows, _ in draws]
            color_steps = np.array(padded, np.float32)
    return BatchPlan(
        samples[0].fields,
        dataset.pictures,
        dataset.painter,
        [sample.view.layers for sample in samples],
        transforms,
        [sample.mean for sample in samples],
        dataset._plan_targets(samples),
        color_steps,
    )


def render_runs(runs: Sequence[Run], fields: dict[str, Field], outgoing: bool) -> dict[str, Any]:
    """An array for each field, with a row for each sample. See `allocate_array` for `outgoing`."""
    plans = [plan_batch(*run) for run in runs]
    targets = plans[0].targets if len(plans) == 1 else ()
    finished = {t.field: t.values for t in targets if isinstance(t, FinishedArray)}
    count = sum(len(run) for _, run in runs)
    outputs = {
        name: finished[name] if name in finished else _allocate(field, count, outgoing=outgoing)
        for name, field in fields.items()
    }
    start = 0
    for plan, (dataset, run) in zip(plans, runs, strict=True):
        rows = {name: array[start : start + len(run)] for name, array in outputs.items()}
        try:
            render_batch(plan, rows if len(plans) > 1 else outputs)
        except RenderError as failure:
            raise dataset.locate_error(run[failure.sample].index, failure.error) from None
        start += len(run)
    return outputs


def render_sample(dataset: BatchPlanner, sample: SamplePlan) -> Any:
    """One sample, in memory of its own."""
    arrays = render_runs([(dataset, [sample])], sample.fields, outgoing=False)
    rows = {name: array[0, ...] for name, array in arrays.items()}
    # Collation reads `channel_order`, and rejects a mix of two orders.
    return _to_tensors(dataset.sample_type, rows, channel_order=dataset.channel_order)


def attach_metas(batch: Any, runs: Sequence[Run]) -> Any:
    """`[batch, meta]` if the datasets have `meta=True`; otherwise `batch`."""
    if not runs[0][0].settings.meta:
        return batch
    pair = [
        batch,
        collate_metas([dataset._get_meta(item) for dataset, run in runs for item in run]),
    ]
    # ImageDataset's batch is a bare tensor, which torch would copy into new shared memory.
    return pair if torch.utils.data.get_worker_info() is None else SharedList(pair)


def _make_items(runs: Sequence[Run]) -> list[Any]:
    """What indexing returns for each sample."""
    return [
        (tensors, dataset._get_meta(sample)) if dataset.settings.meta else tensors
        for dataset, run in runs
        for sample in run
        for tensors in [render_sample(dataset, sample)]
    ]


def _allocate(field: Field, *leading_shape: int, outgoing: bool) -> np.ndarray:
    return allocate_array((*leading_shape, *field.shape), np.dtype(field.dtype), outgoing=outgoing)


def _to_tensors(sample_type: Any, arrays: dict[str, np.ndarray], **metadata: object) -> Any:
    register_sample_type(sample_type)  # so that a worker sends handles instead of copies
    return sample_type(*[as_tensor(array, **metadata) for array in arrays.values()])
