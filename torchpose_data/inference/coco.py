"""Converts decoded samples to COCO result records."""

from collections import Counter
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary
from zlib import crc32

import numpy as np

from ..annotations.settings import has_holdout
from ..codecs.outputs import Detections, make_detections
from ..core.errors import ConfigError
from ..datasets.description import Description
from ..datasets.pose import PoseDataset
from ..datasets.unlabelled import as_dataset
from ..samples import InstanceMeta, Meta
from ..skeleton.presets import WHOLEBODY_RESULT_KEYS, get_wholebody_parts
from ..sources.annotated import AnnotatedImages
from ..sources.base import Category, get_categories
from .classes import get_class_channels
from .decoders import get_image_ids
from .oks import get_sigmas, suppress_duplicates

Result = dict[str, Any]

ANY_CATEGORY = -1  # as in pycocotools
_MIN_JOINT_SCORE = 0.2  # higher joint scores contribute to a top-down instance's score


def coco_results(
    dataset: PoseDataset | Description,
    decoded: Sequence[Detections] | np.ndarray,
    meta: Meta | InstanceMeta,
    *,
    category_id: int | str | None = None,
) -> list[Result]:
    """One record an object, with the annotations' own image ids, category ids and joint order.

    Top-down instances are scored as in mmpose: the box's score times the mean of the joint scores
    above 0.2. Of two whose OKS exceeds 0.9 the lower is dropped: here if the batch has all the
    boxes of their image, and otherwise by `evaluate` or `merge_results`.

    Args:
        dataset: the one that was decoded, or its `describe()`.
        decoded: what a decoder returned for a batch, given that batch's `meta`.
        meta: the batch's.
        category_id (default None): for every record. It is needed if instances of several
            categories share the heatmaps. With -1, `evaluate` takes all categories as one.

    Returns:
        Plain dicts of `image_id`, `category_id`, `bbox`, `score` and, with joints, `keypoints`.
        COCO-WholeBody's joints are split over that benchmark's five keys.

    Example:
        >>> dataset = tpd.TopDownDataset("demo/val.json", phase="test", meta=True)
        >>> batch, meta = next(iter(torch.utils.data.DataLoader(dataset)))
        >>> joints = tpd.decode_joints(dataset, batch.heatmaps, meta)
        >>> len(tpd.coco_results(dataset, joints, meta)[0]["keypoints"])
        51
    """
    dataset = as_dataset(dataset)
    if not hasattr(dataset, "codec"):
        raise ConfigError(f"dataset must be the decoded dataset; got a {type(dataset).__name__}")
    if dataset not in _WRITERS:
        _WRITERS[dataset] = _RecordWriter(dataset)
    writer = _WRITERS[dataset]
    meta_ids, indices = get_image_ids(meta, len(decoded)), meta.index.tolist()
    # Each record of an LMDB counts as an image.
    ids = meta_ids if dataset.source.has_image_ids else dataset.items[indices, 0].tolist()
    if isinstance(decoded, np.ndarray):
        return _convert_instances(dataset, writer, decoded, meta, ids, category_id)
    if [getattr(detections, "image_id", None) for detections in decoded] != meta_ids:
        raise ConfigError(
            "these samples were decoded without this meta, so they are not in its images' pixels; "
            "pass the batch's meta to the decoder too"
        )
    class_count = getattr(dataset.codec, "num_classes", None)
    if class_count is None and get_class_channels(dataset):
        class_count = len(writer.categories)
    categories = writer.select_categories(category_id, class_count)
    records = []
    for image_id, detections, index in zip(ids, decoded, indices, strict=True):
        # `evaluate` rejects several crops of one image that each report all of its instances.
        extra = {"crop_index": index} if writer.get_sample_count(index) > 1 else {}
        records += [
            {"image_id": image_id} | r | extra for r in writer.write(detections, categories)
        ]
    return records


def get_stored_channels(dataset: PoseDataset) -> np.ndarray:
    """The output channel of each stored joint; -1 if the network has none for it."""
    if dataset.skeleton is None:
        return np.zeros(0, np.int64)
    sources = dataset.codec.joint_indices().sources.tolist()
    channel = {first: joint for joint, (first, second) in enumerate(sources) if first == second}
    return np.array([channel.get(k, -1) for k in range(len(dataset.skeleton.stored))])


def compute_image_set_id(dataset: PoseDataset) -> str | None:
    """A machine-independent checksum of the annotated images' ids and names."""
    if (annotations := dataset.annotations) is None:
        return None
    count = len(annotations)
    names = sorted(
        f"{annotations.image_id(i)} {annotations.image_table.names[i]}" for i in range(count)
    )
    return f"{count} images, {crc32(ascii(names).encode()):08x}"


class _RecordWriter:
    """Writes the records of one dataset, caching what every batch needs."""

    def __init__(self, dataset: PoseDataset) -> None:
        source, annotations = dataset.source, dataset.annotations
        self.channels = get_stored_channels(dataset)
        self.categories = get_categories(source)
        self.joint_categories = [c for c in self.categories if c.labelled] or self.categories
        self._source_name = repr(source)
        self._parts = get_wholebody_parts(source.skeleton.stored) if source.skeleton else {}
        self.sigmas = get_sigmas(source.skeleton) if source.skeleton else np.zeros(0)
        self._extra = {}
        if annotations is not None and (  # another split probably has the same image ids
            has_holdout(dataset.settings)
            or all(annotations.image_id(i) == i for i in range(len(annotations)))
        ):
            self._extra["image_set"] = compute_image_set_id(dataset)
        images = source.image_numbers()[dataset.items[:, 0]]
        _, inverse, counts = np.unique(images, return_inverse=True, return_counts=True)
        # The records of a custom source may share an image without declaring it.
        self._counts = (
            counts[inverse] if source.is_validated or not source.is_centred else counts[:0]
        )

    def get_sample_count(self, index: int) -> int:
        """How many samples show the image of sample `index`; 0 if that is unknown."""
        return self._counts.item(index) if index < len(self._counts) else 0

    def select_categories(self, id_: int | str | None, class_count: int | None) -> list[Category]:
        """The category of each class that a decoder reports. Heatmaps report one class."""
        if id_ is not None:
            default = Category("", id_, list(range(len(self.channels))), [])
            return [next((c for c in self.categories if c.id == id_), default)] * (class_count or 1)
        if not class_count and len(self.joint_categories) > 1:
            raise ConfigError(
                f"{self._source_name}: {len(self.joint_categories)} categories have keypoints, and "
                "heatmaps do not distinguish them; pass the results' category_id, or "
                f"{ANY_CATEGORY} to score them as one"
            )
        return self.categories if class_count else self.joint_categories

    def write(self, detections: Detections, categories: list[Category]) -> list[Result]:
        records = []
        # Channel -1 selects the appended row of zeros.
        joints = np.concatenate([detections.joints, np.zeros((len(detections.joints), 1, 3))], 1)
        columns = (column.tolist() for column in detections[1:4])
        for points, (x1, y1, x2, y2), score, class_index in zip(joints, *columns, strict=True):
            if class_index >= len(categories):
                continue  # a spare channel of `num_classes`, which has no category id
            category, box = categories[class_index], [x1, y1, x2 - x1, y2 - y1]
            records.append({"category_id": category.id, "bbox": box, "score": score} | self._extra)
            if detections.joints.size:
                stored = points[self.channels[category.joints]]
                is_wholebody = self._parts and len(stored) == len(self.channels)
                for part, rows in self._parts.items() if is_wholebody else [("body", slice(None))]:
                    records[-1][WHOLEBODY_RESULT_KEYS[part]] = stored[rows].ravel().tolist()
        return records


_WRITERS: WeakKeyDictionary[PoseDataset, _RecordWriter] = WeakKeyDictionary()


def _convert_instances(
    dataset: PoseDataset, writer: _RecordWriter, joints: np.ndarray, meta: Any,
    ids: list[int | str], category_id: int | str | None,
) -> list[Result]:  # fmt: skip
    """A record for each single-instance sample that has a located joint."""
    # Top-down codecs locate a joint even if its score is 0 or less.
    is_located: Any = joints[..., :2].any(2) | (joints[..., 2] > 0)
    rows = np.flatnonzero(is_located.any(1))
    indices = np.asarray(meta.index.tolist())[rows].tolist()
    detections, categories = make_detections(joints[rows]), writer.categories
    for n in np.flatnonzero(np.isinf(detections.boxes[:, 0])).tolist():
        points = detections.joints[n, is_located[rows[n]], :2]
        detections.boxes[n] = *points.min(0), *points.max(0)
    needs_classes = category_id is None and len(writer.joint_categories) > 1
    if needs_classes and (classes := _find_classes(dataset, indices)) is not None:
        detections.classes[:] = classes
    else:
        categories = writer.select_categories(category_id, None)
    if is_top_down := isinstance(meta, InstanceMeta):
        is_confident = detections.joints[..., 2] > _MIN_JOINT_SCORE
        means = (detections.joints[..., 2] * is_confident).sum(1) / is_confident.sum(1).clip(1)
        detections = detections._replace(scores=means * np.array(meta.box_score.tolist())[rows])
    pairs = zip(rows.tolist(), writer.write(detections, categories), strict=True)
    records = [{"image_id": ids[row], **record} for row, record in pairs]
    if not is_top_down:
        return records
    crops = _compute_crop_boxes(dataset, np.array(meta.matrix.tolist())[rows])
    # NMS needs all boxes of an image; `merge_results` handles the images that span batches.
    counts = Counter(dict(zip(meta.index.tolist(), ids, strict=True)).values())
    groups = []
    for record, index, crop in zip(records, indices, crops.tolist(), strict=True):
        record.update(box_index=index, crop_box=crop)
        is_complete = counts[record["image_id"]] == writer.get_sample_count(index)
        groups.append((record["image_id"], None if is_complete else index))
    points = detections.joints[..., :2].take(writer.channels, 1) * (writer.channels >= 0)[:, None]
    crops = np.c_[indices, crops]
    selected = suppress_duplicates(groups, detections.scores, points, crops, writer.sigmas)
    return [records[row] for row in np.sort(selected).tolist()]


def _find_classes(dataset: PoseDataset, indices: list[int]) -> list[int] | None:
    """The class of each sample's instance; None if the source does not know it."""
    source, classes = dataset.source, []
    if not (len(dataset) and dataset.crop.per_instance):
        return None
    for record, instance in dataset.items[indices].tolist():
        if isinstance(source, AnnotatedImages):
            classes.append(source.annotations.classes[source.get_rows(record)[instance]])
        elif (record_classes := source.record(record).instances.classes) is not None:
            classes.append(record_classes[instance])
        else:
            return None
    return classes


def _compute_crop_boxes(dataset: PoseDataset, matrices: np.ndarray) -> np.ndarray:
    """x, y, width and height of each padded box. UDP's ends at the centres of its outer pixels."""
    sides = np.subtract(dataset.crop.size[::-1], int(dataset.crop.aligns_corners))
    inverse = np.linalg.inv(matrices[:, :, :2])
    return np.c_[-(inverse @ matrices[:, :, 2:])[..., 0], sides * np.linalg.norm(inverse, axis=1)]
