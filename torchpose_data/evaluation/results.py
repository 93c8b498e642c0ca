"""Validates COCO result records, converts them to arrays and removes duplicates."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import ConfigError, DataError
from ..core.offsets import compute_offsets
from ..datasets.description import Description
from ..datasets.pose import PoseDataset
from ..datasets.unlabelled import as_dataset
from ..inference.coco import ANY_CATEGORY, Result, compute_image_set_id
from ..inference.oks import get_sigmas, suppress_duplicates
from ..skeleton.presets import WHOLEBODY_RESULT_KEYS
from ..sources.base import Category, get_categories
from ..storage.factory import open_location
from ..storage.text.json_file import JsonFile, to_id_key

Results = Iterable[Result] | Iterable[Iterable[Result]] | str | os.PathLike[str]

# A repeated sample is in another batch, where a GPU may round it differently.
_SCORE_TOLERANCE = 0.01
_PIXEL_TOLERANCE = 0.5


class PredictedInstances(NamedTuple):
    """N results."""

    rows: np.ndarray  # (N,) indices into `ResultList.records`
    images: np.ndarray  # (N,) as in `TrueInstances`
    classes: np.ndarray  # (N,)
    scores: np.ndarray  # (N,)
    boxes: np.ndarray  # (N, 4) x, y, width, height
    joints: np.ndarray  # (N, K, 3) x, y, score of the stored joints; zeros if undetected

    def take(self, rows: np.ndarray) -> "PredictedInstances":
        return PredictedInstances(*(column[rows] for column in self))

    def select_joints(self, columns: list[int]) -> "PredictedInstances":
        return self._replace(joints=self.joints.take(columns, 1))


class ResultList:
    """The records of a list, a list for each rank or a JSON file, for one dataset."""

    def __init__(self, results: Results, dataset: PoseDataset) -> None:
        is_file = isinstance(results, str | os.PathLike)
        self.name = str(path := open_location(str(results))) if is_file else "results"
        content = JsonFile(path).decode(Any) if is_file else results
        if isinstance(content, Mapping) or not isinstance(content, Iterable):
            error_type = DataError if is_file else ConfigError
            raise error_type(f"{self.name}: expected a list of result records; got {content!r:.80}")
        items: list[Any] = list(content)
        self._dataset = dataset
        self._is_nested = all(isinstance(item, list | tuple) for item in items)
        lists = items if self._is_nested else [items]
        self._starts = compute_offsets([len(records) for records in lists])
        self.records: list[Any] = [record for records in lists for record in records]
        for row, record in enumerate(self.records):
            if not isinstance(record, Mapping):
                raise self.make_error(row, f"expected a result record; got {record!r:.80}")
        self.is_class_agnostic = (
            bool(self.records)
            and ANY_CATEGORY not in dataset.source.category_ids
            and all(record.get("category_id") == ANY_CATEGORY for record in self.records)
        )

    def has_key(self, key: str) -> bool:
        return any(key in record for record in self.records)

    def make_error(self, row: int, message: str) -> DataError:
        rank = int(np.searchsorted(self._starts, row, "right")) - 1
        location = f"{f'[{rank}]' * self._is_nested}[{row - self._starts[rank]}]"
        return DataError(f"{self.name}{location}: {message}")

    def validate_image_set(self) -> None:
        """Reject the results of another split, whose image ids may be valid in this one too."""
        expected = compute_image_set_id(self._dataset) if self.has_key("image_set") else None
        settings = self._dataset.settings
        for row, record in enumerate(self.records if expected else ()):
            if (actual := record.get("image_set", expected)) != expected:
                hint = "use the split and val_fraction that produced the results"
                if getattr(settings, "val_fraction", None):
                    hint += '; results from release 0.2.0 or earlier need val_group="image"'
                raise self.make_error(
                    row,
                    f"was made for other images ({actual!s:.40}) than those of "
                    f"{self._dataset.source!r} in the {settings.phase} phase ({expected}); {hint}",
                )

    def _read_columns(self, read: Callable[[Result], Any], width: int) -> np.ndarray:
        """(records, width): the finite numbers that `read` returns for each record."""
        values = np.zeros((len(self.records), width))
        for row, record in enumerate(self.records):
            try:
                values[row] = read(record)
            except (KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
                cause = f"has no `{error.args[0]}`" if isinstance(error, KeyError) else error
                hint = "expected the records of coco_results for this dataset and split"
                raise self.make_error(row, f"{cause}; {hint}") from None
        for row in np.flatnonzero(~np.isfinite(values).all(1)).tolist():
            raise self.make_error(row, "has a number that is not finite; omit it or write 0")
        return values

    def rescore(self, predicted: PredictedInstances, score_key: str) -> PredictedInstances:
        """As xtcocotools: use `score_key` if present, and drop results with no joint score."""
        scores = self._read_columns(lambda record: [record.get(score_key, record["score"])], 1)
        predicted = predicted._replace(scores=scores[predicted.rows, 0])
        return predicted.take((predicted.joints[..., 2] > 0).any(1))

    def read_unique(
        self, index_by_id: dict[str, int] | None, has_joints: bool
    ) -> tuple[PredictedInstances, int]:
        """The results without duplicates, and the count of those that a sampler repeated.

        If `index_by_id` is None, any image id is accepted.
        """
        predicted = self._read_instances(index_by_id, has_joints)
        images = predicted.images.tolist()
        crop_indices: dict[int, Any] = {}
        for row, (image, record) in enumerate(zip(images, self.records, strict=True)):
            if crop_indices.setdefault(image, record.get("crop_index")) != record.get("crop_index"):
                raise self.make_error(
                    row,
                    f"image {record['image_id']} is scored twice, because it was decoded from "
                    'several crops; predict with phase="test", which yields each image once',
                )
        if not (has_joints and self.has_key("crop_box")):
            is_repeat = _find_repeats(predicted, self._starts)
            return predicted.take(~is_repeat), int(is_repeat.sum())
        crops = self._read_columns(lambda record: (record["box_index"], *record["crop_box"]), 5)
        sigmas = get_sigmas(self._dataset.skeleton)
        points = predicted.joints[..., :2]
        rows = suppress_duplicates(images, predicted.scores, points, crops, sigmas)
        return predicted.take(rows), len(images) - len(set(zip(images, crops[:, 0], strict=True)))

    def _read_instances(
        self, index_by_id: dict[str, int] | None, has_joints: bool
    ) -> PredictedInstances:
        source = self._dataset.source
        columns = list(range(len(source.skeleton.stored) if has_joints else 0))
        categories = get_categories(source)
        if self.is_class_agnostic:
            categories = [Category("", ANY_CATEGORY, columns, columns)]
        class_by_id = {to_id_key(category.id): n for n, category in enumerate(categories)}
        image_by_id = dict(index_by_id or {})

        def read_record(record: Result) -> np.ndarray:
            image_id, category_id = to_id_key(record["image_id"]), to_id_key(record["category_id"])
            if index_by_id is not None and image_id not in index_by_id:
                raise ValueError(f"{source!r} has no image with the id {image_id:.80}")
            if category_id not in class_by_id:
                raise ValueError(f"{source!r} has no category with the id {category_id:.80}")
            image = image_by_id.setdefault(image_id, len(image_by_id))
            category = categories[class_index := class_by_id[category_id]]
            joints = np.zeros((len(columns), 3))
            if has_joints and ("keypoints" in record or category.labelled):
                joints[category.joints] = _read_joints(record, len(category.joints))
            header = image, class_index, float(record["score"]), *_read_box(record, has_joints)
            return np.append(header, joints)

        values = self._read_columns(read_record, 7 + 3 * len(columns))
        images, classes = values[:, :2].T.astype(np.int64)
        joints = values[:, 7:].reshape(len(values), len(columns), 3)
        rows = np.arange(len(values))
        return PredictedInstances(rows, images, classes, values[:, 2], values[:, 3:7], joints)


def merge_results(dataset: PoseDataset | Description, results: Results) -> list[Result]:
    """Merge the results of all batches and ranks, to save them or pass them to another scorer.

    It drops the samples that a distributed sampler repeats, and top-down duplicates whose boxes
    were in different batches. `evaluate` does both itself.

    Args:
        dataset: the one that was decoded, or its `describe()`.
        results: the records of `coco_results`: a list, a list for each rank, or a JSON file.

    Returns:
        The remaining records, as one list.

    Example:
        >>> dataset = tpd.CenterNetDataset("demo/val.json", phase="test")
        >>> record = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9], "score": 0.5}
        >>> len(tpd.merge_results(dataset, [[record], [record]]))
        1
    """
    dataset = as_dataset(dataset)
    result_list = ResultList(results, dataset)
    has_joints = bool(dataset.skeleton) and result_list.has_key("keypoints")
    return [result_list.records[row] for row in result_list.read_unique(None, has_joints)[0].rows]


def _read_joints(record: Result, joint_count: int) -> np.ndarray:
    values = np.asarray(record["keypoints"], float)
    if values.size != 3 * joint_count:
        keys = (key for key in WHOLEBODY_RESULT_KEYS.values() if key in record)
        values = np.concatenate([np.asarray(record[key], float) for key in keys], None)
    if values.size != 3 * joint_count:
        raise ValueError(f"`keypoints` has {values.size} numbers, not 3 x {joint_count} joints")
    return values.reshape(-1, 3)


def _read_box(record: Result, has_joints: bool) -> Iterable[float]:
    if has_joints and not len(record.get("bbox", ())):
        points = np.asarray(record.get("keypoints", (0, 0, 0)), float).reshape(-1, 3)[:, :2]
        return *points.min(0), *np.ptp(points, 0)
    if len(box := record["bbox"]) != 4:
        raise ValueError(f"`bbox` has {len(box)} numbers, not x, y, width and height")
    return map(float, box)


def _find_repeats(predicted: PredictedInstances, rank_starts: np.ndarray) -> np.ndarray:
    """Which results equal an earlier one: exactly in one sample, or within tolerance in two."""
    count = len(predicted.rows)
    is_new_sample = np.diff(predicted.images, prepend=-1) != 0
    samples = np.cumsum(is_new_sample | np.isin(predicted.rows, rank_starts))
    # In units of the tolerance. Two rows can only match if their means do, so sort by the mean.
    points = predicted.joints[..., :2].reshape(count, 2 * predicted.joints.shape[1])
    pixels = np.c_[predicted.boxes, points] / _PIXEL_TOLERANCE
    values = np.c_[predicted.scores / _SCORE_TOLERANCE, pixels]
    keys = np.c_[values.mean(1), 2 * predicted.classes, 2 * predicted.images]
    order = np.lexsort(keys.T)
    keys = keys[order]
    is_repeat = np.zeros(count, bool)
    positions = np.arange(count)
    for step in range(1, count):
        positions = positions[positions + step < count]
        positions = positions[abs(keys[positions + step] - keys[positions]).max(1) <= 1]
        if not len(positions):
            break
        first, second = np.sort([order[positions], order[positions + step]], 0)
        tolerance = samples[first] != samples[second]
        is_repeat[second[abs(values[first] - values[second]).max(1) <= tolerance]] = True
    return is_repeat
