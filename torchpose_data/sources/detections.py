"""A detector's boxes as a source: one record a box, in the images of another source."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from pydantic import PlainValidator

from ..annotations.instances import reject_negative_sides, reject_rows, validate_range
from ..core.error_collection import report_error
from ..core.errors import ConfigError, DataError
from ..core.settings.model import setting, settings_model, to_absolute_path
from ..storage.factory import open_location
from ..storage.text.json_file import Id, JsonFile, to_id_key
from .base import Instances, Record, Source, Statistics

Boxes = Annotated[
    str | Path | Sequence[Mapping[str, Any]] | None,
    PlainValidator(
        lambda v: v if v is None or isinstance(v, list | tuple) else to_absolute_path(v)
    ),
]


@settings_model
class DetectionSettings:
    boxes: Boxes = setting(
        None,
        "A detector's boxes, as a COCO results file or its list of dicts. Each is a sample, "
        "instead of the annotated instances. Those of other categories are left out.",
    )
    min_box_score: float | None = setting(None, "Leave out those of `boxes` that score lower.")

    def __post_init__(self) -> None:
        if self.boxes is None and self.min_box_score is not None:
            raise ConfigError("min_box_score: applies to a detector's `boxes`; give those too")


def apply_detections(source: Source, settings: DetectionSettings) -> Source:
    """`source`, or the detector's boxes in its images if the settings give any."""
    if settings.boxes is None:
        return source
    return DetectedBoxes(source, settings.boxes, settings.min_box_score)


class _Result(msgspec.Struct, gc=False):
    image_id: Id
    bbox: tuple[float, float, float, float]
    score: float = 1.0
    category_id: Id | None = None


class DetectedBoxes(Source):
    """A record for each box, in the order given, with no labelled joint.

    Attributes:
        source: the one that has the images.
        records: (n,) for each box, its image's record in `source`.
        scores: (n,) the detector's.
    """

    is_centred = True

    def __init__(self, source: Source, boxes: Any, min_score: float | None = None) -> None:
        if not source.has_image_ids:
            raise ConfigError(f"boxes: {source!r} has no image ids to match; give annotations")
        self.source = source
        self.skeleton = source.skeleton
        self.is_validated = source.is_validated
        self.class_names = source.class_names
        self.category_ids = source.category_ids
        self.annotations = source.annotations
        self.images = source.images
        self.sizes = source.sizes
        self._name = "boxes" if isinstance(boxes, list | tuple) else str(boxes)
        results = _read_results(boxes)
        self._indices, self._classes, self._dropped = self._select_boxes(results, min_score)
        results = [results[index] for index in self._indices.tolist()]
        self.records = self._find_images(results)
        self.scores = np.array([result.score for result in results])
        self._boxes = self._validate_boxes(np.reshape([result.bbox for result in results], (-1, 4)))

    def __repr__(self) -> str:
        return f"{self._name} in {self.source!r}"

    def __len__(self) -> int:
        return len(self.records)

    def record(self, i: int) -> Record:
        record = self.source.record(record_index := self.records.item(i))
        joints = np.zeros((1, len(self.skeleton.stored) if self.skeleton else 0, 3))
        return record._replace(
            instances=Instances(joints, self._boxes[i : i + 1], self._classes[i : i + 1]),
            image_id=record_index if record.image_id is None else record.image_id,
            metadata=None,
        )

    def where(self, i: int) -> str:
        return f"{self._locate_box(i)}: {self.source.where(self.records.item(i))}"

    def identity(self, i: int) -> bytes:
        return self.source.identity(self.records.item(i)) + self._boxes[i].tobytes()

    def label_digest(self) -> bytes:
        arrays = b"".join(a.tobytes() for a in (self.records, self._boxes, self.scores))
        return self.source.label_digest() + blake2b(arrays, digest_size=16).digest()

    def instance_id(self, i: int, n: int) -> int:
        return self._indices.item(i)

    def box_score(self, i: int) -> float:
        return self.scores.item(i)

    def image_numbers(self) -> np.ndarray:
        return self.source.image_numbers()[self.records]

    def prefetch(self, records: list[int]) -> None:
        self.source.prefetch(self.records[records].tolist())

    def overview(self) -> Statistics:
        return self.source.overview() + self._dropped + Statistics({("count", "boxes"): len(self)})

    def _locate_box(self, i: int) -> str:
        return f"{self._name}, box {self._indices[i]}"

    def _select_boxes(
        self, results: list[_Result], min_score: float | None
    ) -> tuple[np.ndarray, np.ndarray, Statistics]:
        """The indices and classes of the boxes to use, and a count of the others."""
        known = {to_id_key(id): n for n, id in enumerate(self.category_ids)}
        keys = [None if r.category_id is None else to_id_key(r.category_id) for r in results]
        classes = np.array([0 if key is None else known.get(key, -1) for key in keys], np.int64)
        if not (is_known := classes >= 0).any():
            listed = ", ".join(sorted(set(map(str, keys)))[:10])
            actual = f"boxes of category_id {listed} only" if results else "no boxes"
            hint = f"give some of category_id {', '.join(known)}"
            raise DataError(f"{self._name}: has {actual}; {hint}")
        scores = np.array([result.score for result in results])
        is_invalid = ~np.isfinite(scores)
        reject_rows(is_invalid, scores, lambda row: f"{self._name}, box {row}", "its score is {}")
        is_used = is_known if min_score is None else is_known & (scores >= min_score)
        if not is_used.any():
            best = f"the best of {self._name} scores {scores[is_known].max():g}"
            raise ConfigError(f"min_box_score: got {min_score}, but {best}; lower it")
        dropped = {"of other categories": ~is_known, "below min_box_score": is_known & ~is_used}
        counts = {("dropped", f"boxes {key}"): int(mask.sum()) for key, mask in dropped.items()}
        return np.flatnonzero(is_used), classes[is_used], Statistics(counts)

    def _find_images(self, results: list[_Result]) -> np.ndarray:
        source = self.source
        if self.annotations is None:
            ids = [source.record(i).image_id for i in range(len(source))]
        else:
            ids = list(map(self.annotations.image_id, source.image_numbers().tolist()))
        known = {to_id_key(i if id is None else id): i for i, id in enumerate(ids)}
        records = np.array([known.get(to_id_key(r.image_id), -1) for r in results], np.int64)
        for i in np.flatnonzero(records < 0).tolist():
            report_error(
                f"{self._locate_box(i)}: image_id {results[i].image_id!r} is no image of "
                f"{source!r}; give the boxes that were found in its images"
            )
        return records.clip(0)

    def _validate_boxes(self, boxes: np.ndarray) -> np.ndarray:
        validate_range(boxes, self._locate_box, "the box")
        reject_negative_sides(boxes, self._locate_box)
        starts, ends = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]
        if self.annotations is not None:
            sizes = self.annotations.sizes[self.image_numbers(), ::-1]
            message = "the box [{}] lies outside its image; give pixels of the annotated images"
            reject_rows(((starts > sizes) | (ends < 0)).any(1), boxes, self._locate_box, message)
        return np.hstack([starts, ends])


def _read_results(boxes: Any) -> list[_Result]:
    if not isinstance(boxes, list | tuple):
        return JsonFile(open_location(boxes)).decode(list[_Result])
    try:
        builtins = msgspec.to_builtins(boxes, enc_hook=lambda value: value.tolist())
        return msgspec.convert(builtins, list[_Result], strict=False)
    except (msgspec.ValidationError, AttributeError) as error:
        expected = "dicts of image_id, bbox (x, y, width, height) and score"
        raise DataError(f"boxes: {error}; give {expected}") from None
