"""One network of a prediction: its inputs, the flip test, decoding and the choice of instances."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...codecs.base import Codec
from ...codecs.centernet import CenterNetCodec
from ...codecs.instance_list import InstanceCodec
from ...codecs.openpose import OpenPoseCodec
from ...codecs.outputs import Detections, make_detections
from ...core.errors import ConfigError
from ...core.settings.warning import warn
from ...images.reader import ImageRef
from ...inference.classes import get_class_channels
from ...inference.decoders import (
    DEFAULT_MAX_COUNT,
    decode_boxes,
    decode_instances,
    decode_joints,
    decode_people,
    flip_back,
)
from ...inference.tracking import InstanceTable
from ...sources.base import get_categories
from .inputs import InputBatch, InputDataset

type Model = Callable[[torch.Tensor], Any]

_SCALE_TOLERANCE = 1.1
_MAX_CROPPED_FRACTION = 0.25  # of an image beyond each edge of the input, relative to the input
_DUPLICATE_DISTANCE = 0.1  # between the corners of two boxes, as a fraction of the longer side


class StageOptions(NamedTuple):
    """The arguments of `predict_poses` that apply to each network."""

    device: Any
    batch_size: int
    flip_test: bool
    min_score: float
    max_instances: int | None


class _Family(NamedTuple):
    """How to decode the outputs for one type of codec."""

    codec_type: type[Codec]
    # From a batch's outputs and meta to each sample's instances, or to one instance per sample.
    decode: Callable[["Stage", Any, Any], list[Detections] | Detections]
    predicts_boxes: bool  # and their classes; otherwise a box is the extent of the joints
    has_ordered_outputs: bool = True  # if not, the flip test cannot average them


def _decode_people(stage: "Stage", outputs: Any, meta: Any) -> list[Detections]:
    _validate_output_count(outputs, "(pafs, heatmaps)", 2)
    max_people = stage.max_count
    if max_instances := stage.options.max_instances:
        max_people = min(max_people, max_instances * len(stage.class_names))
    return decode_people(stage.dataset, outputs[0], outputs[1], meta, max_people=max_people)


def _decode_boxes(stage: "Stage", outputs: Any, meta: Any) -> list[Detections]:
    if stage.dataset.skeleton:
        _validate_output_count(outputs, "(centermap, xy_offset, wh, pts_offset)", 4, 3)
    else:
        _validate_output_count(outputs, "(centermap, xy_offset, wh)", 3, 4)
    options: Any = {"threshold": stage.options.min_score, "max_boxes": stage.max_count}
    return decode_boxes(stage.dataset, *outputs, **options | {"meta": meta})


def _decode_instances(stage: "Stage", outputs: Any, meta: Any) -> list[Detections]:
    _validate_output_count(outputs, "(boxes, scores, joints, classes)", 4, 3, 2)
    options: Any = {"meta": meta}
    return decode_instances(stage.dataset, *outputs, **options)


def _decode_joints(stage: "Stage", outputs: Any, meta: Any) -> Detections:
    return make_detections(decode_joints(stage.dataset, outputs, meta))


_FAMILIES = (  # the first match applies
    _Family(OpenPoseCodec, _decode_people, predicts_boxes=False),
    _Family(CenterNetCodec, _decode_boxes, predicts_boxes=True),
    _Family(InstanceCodec, _decode_instances, predicts_boxes=True, has_ordered_outputs=False),
    _Family(Codec, _decode_joints, predicts_boxes=False),
)


class Stage:
    """A model, and the dataset that defines its inputs and outputs.

    Attributes:
        class_names: of the classes that it reports; (None,) if it does not distinguish several.
        identities: the indices of the classes that have one instance at most.
        has_joint_boxes: whether its boxes are the extent of an instance's joints.
    """

    def __init__(self, model: Model, dataset: InputDataset, options: StageOptions) -> None:
        if not callable(model):
            raise ConfigError(f"model must be callable; got a {type(model).__name__}")
        module = model if isinstance(model, torch.nn.Module) else torch.nn.Module()
        module.to(options.device)
        weights = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))
        statistics = dataset.label_statistics
        self.model = model
        self.dataset = dataset
        self.options = options
        self.max_count = max(
            DEFAULT_MAX_COUNT, statistics.max_instances or 0, options.max_instances or 0
        )
        self._device = weights.device if options.device is None else options.device
        self._dtype = weights.dtype if dataset.settings.data_dtype != "uint8" else None
        self._has_warned = False
        self._family = next(f for f in _FAMILIES if isinstance(dataset.codec, f.codec_type))
        if options.flip_test and not self._family.has_ordered_outputs:
            raise ConfigError(
                f"flip_test cannot average the rows of {type(dataset.codec).__name__}, whose order "
                "is arbitrary; remove it, or merge them inside the model with `flip_back`"
            )
        self.has_joint_boxes = not self._family.predicts_boxes or statistics.has_derived_boxes

        categories = get_categories(dataset.source)
        has_classes = self._family.predicts_boxes or (
            isinstance(dataset.codec, OpenPoseCodec) and get_class_channels(dataset)
        )
        if not has_classes:
            categories = [category for category in categories if category.labelled] or categories
        is_ambiguous = not has_classes and len(categories) > 1
        self.class_names = (None,) if is_ambiguous else tuple(c.name for c in categories)
        has_identities = statistics.has_identities and not is_ambiguous
        self.identities = range(len(categories) if has_identities else 0)
        # A network's output for a joint that a class never has is arbitrary.
        sources = dataset.codec.joint_indices().sources[:, 0]
        self._joint_masks: dict[str | None, np.ndarray] = {
            category.name: np.isin(sources, category.labelled) for category in categories
        }
        self._joint_masks[None] = np.any(list(self._joint_masks.values()), 0)

    def detect_instances(self, images: Sequence[ImageRef]) -> InstanceTable:
        """The instances in `images` that pass `min_score` and each class's instance limit."""
        batches = self.dataset.render_inputs(images)
        matrices = [matrix for batch in batches for matrix in batch.meta.matrix.tolist()]
        for image, ((scale, _, left), (_, _, top)) in zip(images, matrices, strict=True):
            if not self._has_warned and (problem := self._find_input_problem(scale, left, top)):
                self._has_warned = True
                warn(f"{image} {problem}")
        table = self._predict_batches(batches)
        limit = 1 if self.identities else self.options.max_instances or math.inf
        counts: Counter[tuple[int, int]] = Counter()
        rows: dict[int, list[int]] = defaultdict(list)  # by frame
        # `num_classes` may have spare channels. A frame's rows have descending scores.
        is_valid = table.scores > self.options.min_score
        is_valid &= table.classes < len(self.class_names)
        for row in np.flatnonzero(is_valid).tolist():
            frame, class_index = table.frames.item(row), table.classes.item(row)
            is_duplicate = self.identities and _is_duplicate(table.boxes, row, rows[frame])
            if counts[frame, class_index] < limit and not is_duplicate:
                counts[frame, class_index] += 1
                rows[frame].append(row)
        return table.take_rows([row for frame_rows in rows.values() for row in frame_rows])

    def refine_instances(
        self, images: Sequence[ImageRef], table: InstanceTable, detector: "Stage"
    ) -> InstanceTable:
        """The `detector`'s `table`, with this top-down model's joints for each box."""
        # A detector of many classes supplies only this model's, if they have any in common.
        is_known = np.array([name in self.dataset.class_names for name in detector.class_names])
        table = table.take_rows(is_known[table.classes] | ~is_known.any())
        margin = getattr(self.dataset.crop.settings, "joint_box_margin", 0)
        boxes = _expand_boxes(table.boxes, margin * detector.has_joint_boxes)
        joints = np.zeros((len(boxes), len(self._joint_masks[None]), 3))
        scores = table.scores.copy()
        for start in range(0, len(boxes), self.options.batch_size):
            rows = slice(start, start + self.options.batch_size)
            box_images = [images[frame] for frame in table.frames[rows].tolist()]
            refined = self._predict_batches(self.dataset.render_inputs(box_images, boxes[rows]))
            joints[rows] = refined.joints
            scores[rows] *= refined.scores
        return table._replace(joints=joints, scores=scores).take_rows(scores > 0)

    def mask_joints(self, table: InstanceTable, class_names: tuple[Any, ...]) -> InstanceTable:
        """`table` with NaN for the joints that were not detected, or that their class lacks."""
        default = self._joint_masks[None]
        joints = np.full((len(table.scores), len(default), 3), np.nan)
        if table.joints.size:
            masks = np.array([self._joint_masks.get(name, default) for name in class_names])
            is_present = table.joints.any(2) & masks[table.classes]
            np.copyto(joints, table.joints, where=is_present[..., None])
        return table._replace(joints=joints)

    def _predict_batches(self, batches: list[InputBatch]) -> InstanceTable:
        """The decoder's results, with sample indices as `frames`."""
        results: list[Detections] = []
        counts: list[int] = []
        for data, meta in batches:
            outputs = self._run_model(data.to(self._device, self._dtype))
            decoded = self._family.decode(self, outputs, meta)
            if isinstance(decoded, Detections):
                results.append(decoded)
                counts += [1] * len(data)
            else:
                results += decoded
                counts += [len(detections.scores) for detections in decoded]
        joints, boxes, scores, classes = (np.concatenate([r[i] for r in results]) for i in range(4))
        return InstanceTable(joints, boxes, scores, classes, np.arange(len(counts)).repeat(counts))

    def _run_model(self, data: torch.Tensor) -> Any:
        if not self.options.flip_test:
            return self.model(data)
        # This order lets a model reuse its output tensors, or modify its input.
        flipped = flip_back(self.dataset, self.model(data.flip(-1)))
        outputs = self.model(data)
        if not isinstance(outputs, list | tuple):
            return (outputs + flipped) / 2
        return [a if a is None else (a + b) / 2 for a, b in zip(outputs, flipped, strict=True)]

    def _find_input_problem(self, scale: float, left: float, top: float) -> str | None:
        """Why the network may miss instances, from an image's scale and origin in its input."""
        crop = self.dataset.crop
        low, high = self.dataset.label_statistics.scale_range or (0, math.inf)
        if not low / _SCALE_TOLERANCE <= abs(scale) <= high * _SCALE_TOLERANCE:
            return (
                f"is scaled by {scale:.3g} to fit the input, but the training images by {low:.3g} "
                f'to {high:.3g} (scale_by="image"). Unless the field of view is the same, '
                "instances have an untrained size and will be missed; crop or pad the frames to "
                "the training size, or train with scale_by=1.0"
            )
        height, width = crop.size
        if crop.is_top_down and max(-left / width, -top / height) > _MAX_CROPPED_FRACTION:
            return (
                f"is larger than the top-down model's {width} x {height} crop, which shows only "
                "its centre; pass detector=(model, like) to crop around each instance"
            )
        return None


def _expand_boxes(corners: np.ndarray, margin: float) -> np.ndarray:
    """(N, 4) `corners`, with `margin` times each side added at both ends."""
    corners = corners.clip(-1e5, 1e5)  # an untrained network may predict any size
    sizes = np.maximum((corners[:, 2:] - corners[:, :2]) * (1 + 2 * margin), 1)
    starts = (corners[:, :2] + corners[:, 2:] - sizes) / 2
    return np.hstack([starts, starts + sizes])


def _is_duplicate(boxes: np.ndarray, row: int, other_rows: list[int]) -> bool:
    """One animal may have a peak in the channels of several identities."""
    distances = np.abs(boxes[other_rows] - boxes[row]).max(1)
    return bool((distances < _DUPLICATE_DISTANCE * (boxes[row, 2:] - boxes[row, :2]).max()).any())


def _validate_output_count(outputs: Any, names: str, *counts: int) -> None:
    is_sequence = isinstance(outputs, list | tuple)
    if not is_sequence or len(outputs) not in counts:
        actual = f"{len(outputs)} outputs" if is_sequence else f"a {type(outputs).__name__}"
        raise ConfigError(f"model must return {names} for this dataset; got {actual}")
