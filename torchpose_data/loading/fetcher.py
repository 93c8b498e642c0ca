"""Makes a step's batch from seeds alone, in a worker or in the main process."""

import pickle
import re
from collections.abc import Generator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from torch.utils.data import Dataset, default_collate

from ..core.errors import ConfigError, DataError
from ..core.rng import derive_seed
from ..core.settings.warning import warn
from .batching import PARTNER_POOLS, SCHEDULE, Request, make_batch, make_samples, start_requests
from .collation import validate_channel_orders
from .dataset import EPOCH
from .device_rendering import DeviceRenderer, should_use_triton
from .global_generators import preserve_global_generators, seed_global_generators
from .ordering import Step
from .partners import find_partner_pools
from .schedule import AugmentationSchedule
from .settings import LoaderSettings
from .sharing import Handle
from .torch_private import ExceptionWrapper
from .wrappers import FlatDataset, find_datasets, is_builtin_dataset

SHARED_MEMORY_HINT = (
    "batches from a custom dataset class or collate_fn pass through /dev/shm; enlarge it "
    "(docker run --shm-size=8g), or lower num_workers, prefetch or batch_size"
)

_CHECKED_SAMPLE_COUNT = 4

Batches = Generator[Any, None, None]  # each step's batch or Failure


class Failure:
    """An exception that replaces its batch in the queue, and is raised when that batch is due."""

    def __init__(self, error: Exception, is_in_worker: bool = False) -> None:
        self._error = _make_picklable(error) if is_in_worker else error

    def raise_error(self) -> NoReturn:
        if isinstance(self._error, ExceptionWrapper):
            self._error.reraise()
        raise self._error  # type: ignore[misc]


class BatchFetcher(Dataset[Any]):
    """Indexed by a step. With `device`, built-in datasets give a UnnormalizedBatch."""

    is_in_worker = False

    def __init__(self, flat: FlatDataset, settings: LoaderSettings) -> None:
        self.flat = flat
        self._seed = settings.seed
        self._collate = settings.collate_fn
        self._pack = settings.device is not None
        self.runs_user_code = self._collate is not None or not flat.is_builtin
        self.batch_size = settings.batch_size
        self.reads_ahead = flat.is_builtin and any(
            dataset.pictures.has_remote_images for dataset in flat.datasets
        )
        self._started: dict[tuple[int, ...], list[Request]] = {}  # of the upcoming steps
        if flat.is_builtin and len({dataset.settings.meta for dataset in flat.datasets}) > 1:
            raise ConfigError("meta must be the same for all datasets of a ConcatDataset")
        if settings.batch_size > 1 and not self.runs_user_code:
            validate_channel_orders([dataset.channel_order for dataset in flat.datasets])
        self._partner_pools = find_partner_pools(flat)
        self._get_scheduled_dataset = None
        if settings.schedule:
            schedule = AugmentationSchedule(settings.schedule, find_datasets(*flat.datasets))
            self._get_scheduled_dataset = schedule.get_dataset
        uses_triton = should_use_triton(settings, self.runs_user_code)
        self.renderer = DeviceRenderer(flat.datasets, settings) if uses_triton else None
        self._must_check_renderer = settings.renderer == "auto"

    def check_renderer(self) -> None:
        """Fall back to the CPU unless a renderer that "auto" chose agrees with it. Runs once."""
        if self.renderer is not None and self._must_check_renderer:
            self._must_check_renderer = False
            indices = range(min(self.flat.size, _CHECKED_SAMPLE_COUNT))
            requests = [self._create_request(0, index) for index in indices]
            if mismatch := self.renderer.find_mismatch(requests):
                warn(f'using renderer="cpu", because the Triton renderer failed on {mismatch}')
                self.renderer = None

    def __getitem__(self, step: Step) -> Any:
        token = SCHEDULE.set(self._get_scheduled_dataset)
        pools_token = PARTNER_POOLS.set(self._partner_pools)
        try:
            batch = self._fetch_batch(self._get_requests(step))
            if self.is_in_worker:  # a pickling error in the queue's thread would hang the parent
                return Handle(pickle.loads, bytes(ForkingPickler.dumps(batch)))
            return batch
        except Exception as error:
            return Failure(error, self.is_in_worker)
        finally:
            SCHEDULE.reset(token)
            PARTNER_POOLS.reset(pools_token)

    def _get_requests(self, step: Step) -> list[Request]:
        """With `reads_ahead`, also starts the requests of `step.upcoming`."""
        if not self.reads_ahead:
            return [*map(self._create_request, step.epochs, step.indices)]
        started = {}
        for epochs, indices, *_ in (step, *step.upcoming):
            key = (*epochs, *indices)
            started[key] = self._started.get(key) or start_requests(
                [*map(self._create_request, epochs, indices)]
            )
        self._started = started
        return started.pop((*step.epochs, *step.indices))

    def _create_request(self, epoch: int, index: int) -> Request:
        leaf, position, repeat = self.flat.resolve_index(index)
        return Request(leaf, position, derive_seed(self._seed, epoch, position, repeat), epoch)

    def _fetch_batch(self, requests: list[Request]) -> Any:
        if self.renderer is not None:
            return self.renderer.pack_batch(requests)
        if not self.runs_user_code:
            return make_batch(requests, self._pack)
        with preserve_global_generators():
            is_builtin = self.flat.is_builtin
            samples = make_samples(requests) if is_builtin else [*map(_fetch_sample, requests)]
            seed_global_generators(derive_seed(*(request.seed for request in requests)))
            return (self._collate or default_collate)(samples)


def _fetch_sample(request: Request) -> Any:
    if is_builtin_dataset(request.dataset):
        return make_samples([request])[0]
    seed_global_generators(request.seed)
    token = EPOCH.set(request.epoch)
    try:
        return _get_item(request.dataset, request.position)
    finally:
        EPOCH.reset(token)


def _get_item(dataset: Any, index: int) -> Any:
    """Call `__getitem__` or `__getitems__`, whichever the most derived class defines."""
    for attributes in map(vars, type(dataset).__mro__):
        if "__getitem__" in attributes:
            break
        if attributes.get("__getitems__"):
            return dataset.__getitems__([index])[0]
    return dataset[index]


def _make_picklable(error: Exception) -> Exception | ExceptionWrapper:
    if type(error) in (DataError, ConfigError):
        return type(error)(*error.args)
    if isinstance(error, RuntimeError) and re.search("No space left|allocate shared", str(error)):
        return RuntimeError(f"a worker ran out of shared memory: {SHARED_MEMORY_HINT}")
    return ExceptionWrapper(where="in a loader worker")
