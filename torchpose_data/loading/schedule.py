"""`make_loader(schedule=)`: the copy of each dataset that plans a given epoch's samples."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..core.errors import ConfigError
from .dataset import PlannedDataset


class AugmentationSchedule:
    """Creates all copies at once, so that an invalid entry fails before training starts."""

    def __init__(
        self, schedule: Mapping[int, Mapping[str, Any]], datasets: list[PlannedDataset[Any]]
    ) -> None:
        self._start_epochs = sorted(schedule)
        self._stages = {item: [item] for item in datasets if item.settings.phase == "train"}
        if not self._stages:
            raise ConfigError(
                "schedule changes the augmentation of this package's datasets with phase='train', "
                "but the loader has none; remove it"
            )
        for epoch in self._start_epochs:
            for stages in self._stages.values():
                with locate_schedule_errors(epoch):
                    stages.append(stages[-1]._replace_augmentation(dict(schedule[epoch])))

    def get_dataset(self, dataset: Any, epoch: int) -> Any:
        stages = self._stages.get(dataset)
        return stages[bisect_right(self._start_epochs, epoch)] if stages else dataset


@contextmanager
def locate_schedule_errors(epoch: int) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        lines = (f"schedule[{epoch}]: {line}" for line in str(error).splitlines())
        raise ConfigError(*lines) from None
