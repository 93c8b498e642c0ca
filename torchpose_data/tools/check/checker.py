"""Read a whole dataset, one image at a time, and collect its statistics and errors."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha1
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ...annotations.settings import AnnotationsLike
from ...core.error_collection import collect_errors
from ...core.errors import DataError
from ...datasets.base import BaseDataset
from ...datasets.pose import PoseDataset
from ...experiment import Experiment
from ...experiment.keys import get_phase
from ...experiment.overrides import Overrides
from ...images.reader import DecodedImage
from ...loading.batching import Request, SamplePlan, plan_sample, render_sample
from ...skeleton.model import Skeleton
from ...sources.base import Statistics, count_joints
from ..factory import get_split_factories
from ..parallel import get_thread_count, parallel_map
from ..progress import show_progress
from .hints import SampleMetrics, generate_hints, measure_sample
from .report import CheckReport, SplitReport, fill_report

_IMAGES_PER_TASK = 8


def check(
    source: AnnotationsLike | Experiment | BaseDataset[Any],
    overrides: Overrides = (),
    *,
    split: str | None = None,
    images: str | Path | None = None,
    masks: str | Path | None = None,
    skeleton: str | Path | Skeleton | None = None,
    workers: int | None = None,
    show: bool = True,
) -> CheckReport:
    """Read every record, image and mask, and assess the samples that the network will get.

    Args:
        source: a dataset, an experiment or its file, or any source that a dataset reads.
        overrides: settings to change, as `["stride=4"]` or `{"stride": 4}`. Default: none.
        split: the only split to read. Default: all.
        images: the base directory of image names. Default: the source's.
        masks: the mask directory of OpenPose JSON. Default: the source's.
        skeleton: a preset's name, a YAML file or a `Skeleton`. Default: the source's.
        workers: the thread count. Default: one per core.
        show: whether to show progress on stderr. Default: True.

    Returns:
        A `CheckReport`, which prints as text. Invalid records are listed in it, not raised.

    Example:
        >>> tpd.check("demo/val.json", show=False).ok
        True
    """
    thread_count = get_thread_count(workers)
    paths = {"images": images, "masks": masks, "skeleton": skeleton}
    reports: dict[str, SplitReport] = {}
    checkers: dict[str, Checker] = {}
    for name, factory in get_split_factories(source, overrides, split, **paths).items():
        report = reports[name] = SplitReport("cannot be opened")
        if (dataset := _open_dataset(factory, report)) is None:
            continue
        checker = PoseChecker(dataset) if isinstance(dataset, PoseDataset) else Checker(dataset)
        checkers[name] = checker
        report.title = f"{type(dataset).__name__} of {dataset.source_name}"
        statistics = checker.get_overview()
        with parallel_map(
            checker.check_image, checker.image_samples, thread_count, None, _IMAGES_PER_TASK
        ) as results:
            for result in show_progress(results, len(checker.image_samples), name, show):
                statistics.update(result)
        fill_report(report, statistics)
        if isinstance(checker, PoseChecker):
            report.notes += generate_hints(checker.dataset, checker.metrics)
    for name, note in _find_split_overlaps(checkers):
        reports[name].notes.append(note)
    return CheckReport(reports)


def _open_dataset(
    factory: Callable[[], BaseDataset[Any]], report: SplitReport
) -> BaseDataset[Any] | None:
    """Call `factory`, recording its data errors and warnings in `report`."""
    dataset = None
    with warnings.catch_warnings(record=True) as caught, collect_errors(report.faults):
        warnings.simplefilter("always", UserWarning)
        try:
            dataset = factory()
        except DataError as error:
            report.faults.append(str(error))
    report.notes += [str(item.message) for item in caught if item.category is UserWarning]
    report.faults[:] = dict.fromkeys(report.faults)
    return dataset


class Checker:
    """Checks a dataset of images and class labels. `check_image` is thread-safe.

    Attributes:
        image_samples: the sample indices of each image that has a sample.
        digests: maps the digest of each image's pixels to one of its sample indices.
    """

    def __init__(self, dataset: BaseDataset[Any]) -> None:
        self.dataset = dataset
        self.image_samples: Any = np.arange(len(dataset))[:, None]
        self.digests: dict[bytes, int] = {}

    def get_overview(self) -> Statistics:
        """Return the statistics that need no image."""
        return Statistics({("count", "samples"): len(self.dataset)})

    def check_image(self, indices: np.ndarray) -> Statistics:
        """Plan each sample of one image, then read its files completely and render one sample."""
        statistics = Statistics()
        first_plan = None
        for index in indices.tolist():
            # Each plan may own a copy of the image file, so only the first one is kept.
            with _record_error(statistics, ""):
                # As its own partner, a sample reports no error of another image.
                plan = plan_sample(Request(self.dataset, index, 0, epoch=0, partner_pool=[index]))
                self._measure(plan)
                first_plan = first_plan or plan
        if first_plan and not statistics:
            with _record_error(statistics, f"{self.dataset.where(first_plan.index)}: "):
                statistics.update(self._read_image(first_plan))
            if not any(section == "error" for section, _ in statistics):
                with _record_error(statistics, ""):
                    render_sample(self.dataset, first_plan)
        return statistics

    def _measure(self, plan: SamplePlan) -> None:
        """Record the metrics of one sample. An image with a class label has none."""

    def _read_image(self, plan: SamplePlan) -> Statistics:
        self._decode_image(plan)
        classes: Any = plan.record.instances.classes
        shape = " x ".join(map(str, plan.fields["data"].shape))
        return Statistics([("class", str(classes[0])), ("shape", shape)])

    def _decode_image(self, plan: SamplePlan) -> None:
        """Decode the full image, record its digest, and make `plan` render from those pixels."""
        pixels = plan.view.layers[0].open_image(self.dataset.pictures).pixels()
        digest = sha1(np.ascontiguousarray(pixels).data, usedforsecurity=False).digest()
        self.digests[digest] = plan.index
        layers = [layer._replace(opened_image=DecodedImage(pixels)) for layer in plan.view.layers]
        plan.view = plan.view._replace(layers=tuple(layers))


class PoseChecker(Checker):
    """Checks a dataset of a source, a crop and a codec."""

    dataset: PoseDataset

    def __init__(self, dataset: PoseDataset) -> None:
        super().__init__(dataset)
        image_indices = dataset.source.image_numbers()[dataset.items[:, 0]]
        order = np.argsort(image_indices, kind="stable")
        starts = np.unique(image_indices[order], return_index=True)[1]
        self.image_samples = np.split(order, starts)[1:]
        self.metrics: list[SampleMetrics] = []
        self._test_crop = dataset.crop.bound(
            dataset.crop.context._replace(phase="test", resample="fast")
        )

    def get_overview(self) -> Statistics:
        source = self.dataset.source
        statistics = super().get_overview()
        statistics.update(source.overview())
        if source.annotations is not None:
            unread_count = len(source.annotations) - len(self.image_samples)
            statistics["count", "images with no sample, not read"] = unread_count
        if not self.dataset.codec.needs_joints:
            statistics.update({("class", name): 0 for name in source.class_names})
        return statistics

    def check_image(self, indices: np.ndarray) -> Statistics:
        statistics = super().check_image(indices)
        for record_index in self.dataset.items[indices, 0].tolist():
            self.dataset.source.release_record(record_index)
        return statistics

    def _measure(self, plan: SamplePlan) -> None:
        self.metrics.append(measure_sample(self.dataset, self._test_crop, plan))

    def _read_image(self, plan: SamplePlan) -> Statistics:
        source = self.dataset.source
        self._decode_image(plan)
        record = plan.record
        statistics = Statistics()
        joints, _, classes = record.instances
        if source.annotations is None and source.skeleton is not None:  # else in the overview
            size = np.array([record.metadata[1:3] if record.metadata else record.size])
            counted_joints = joints[:1] if source.is_centred else joints
            statistics.update(count_joints(counted_joints, size, source.skeleton.stored))
        if not self.dataset.codec.needs_joints:
            class_indices = [0] * len(joints) if classes is None else classes
            statistics.update(("class", source.class_names[i]) for i in class_indices)
            statistics["count", "images with no object"] = int(not len(joints))
        statistics.update(source.examine(self.dataset.items.item(plan.index, 0)))
        return statistics


@contextmanager
def _record_error(statistics: Statistics, prefix: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        statistics["error", f"{prefix}{error}"] = 1


def _find_split_overlaps(checkers: dict[str, Checker]) -> Iterator[tuple[str, str]]:
    """Yield (split, note) for each split that has the pixels of a training split's images."""
    for (train_name, train), (name, other) in product(checkers.items(), repeat=2):
        indices = [index for digest, index in other.digests.items() if digest in train.digests]
        if indices and get_phase(train_name) == "train" != get_phase(name):
            note = (
                f"{len(indices):,} of its {len(other.image_samples):,} images are in both splits, "
                f"{train_name} and {name}, so scores will be inflated; the first is "
                f"{other.dataset.where(min(indices))}. Remove them from one, or split one source "
                "with val_fraction"
            )
            yield name, note
