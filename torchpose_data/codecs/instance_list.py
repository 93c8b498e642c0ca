"""The targets of one-stage networks: a padded list of each sample's boxes, joints and classes."""

import dataclasses
from typing import Annotated, Any, Self

import numpy as np
import pydantic
import torch
from torch import Tensor

from ..core.affine import multiply, shift
from ..core.errors import ConfigError
from ..core.limits import MAX_OBJECTS_PER_IMAGE
from ..core.settings.model import setting, settings_model
from ..core.settings.validation import takes_settings
from ..core.settings.warning import warn
from ..rendering.plan import FinishedArray, Target
from ..samples import Field, InstanceSample
from ..skeleton.model import Skeleton
from ..sources.base import Source
from .base import Arrays, Codec, Overlay, PixelFormat
from .instances import BORDER_TOLERANCE, InstanceBatch
from .outputs import validate_shape

_OVERFLOW_MESSAGE = (
    "max_instances={}, but a sample can have {} instances; a fuller one keeps its largest boxes. "
    "Omit max_instances to keep all"
)


@settings_model
class InstanceCodecSettings:
    max_instances: Annotated[int, pydantic.Field(ge=1, le=8 * MAX_OBJECTS_PER_IMAGE)] | None = (
        setting(None, "The rows of each target. By default, enough for any sample.")
    )


class InstanceCodec(Codec):
    """`boxes`, `joints`, `classes` and `valid`, as in `InstanceDataset`.

    Example:
        >>> tpd.InstanceCodec(max_instances=100)
        InstanceCodec(max_instances=100)
    """

    settings_model = InstanceCodecSettings
    encodes_cells = True  # the input is one cell
    needs_joints = False
    label_origin = 0.5  # as in YOLO's files, 0 and 1 are the image's edges
    pixel_format = PixelFormat("rgb", [0], 1 / 255)
    settings: Any  # an InstanceCodecSettings whose `max_instances` a dataset has filled in
    num_classes: int

    @takes_settings(InstanceCodecSettings)
    def __init__(self, settings: InstanceCodecSettings) -> None:
        self.settings = settings

    def bound(self, source: Source, size: tuple[int, int]) -> Self:
        codec = super().bound(source, size)
        codec.num_classes = len(source.class_names)
        return codec

    @property
    def cell_matrix(self) -> Any:  # type: ignore[override]
        return shift(0.5, 0.5).then(multiply(1 / self.size[1], 1 / self.size[0]))

    def reserve_instances(self, source: Source, image_count: int) -> None:
        capacity = self.settings.max_instances
        self._is_counted = capacity is None or source.annotations is not None
        if not self._is_counted:  # counting would read every record
            return
        required = max(source.count_max_instances() * image_count, 1)
        if capacity is None:
            self.settings = dataclasses.replace(self.settings, max_instances=required)
        elif capacity < required:
            warn(_OVERFLOW_MESSAGE.format(capacity, required))

    def validate_image_count(self, source: Source, image_count: int) -> None:
        required = source.count_max_instances() * image_count
        if required > self.settings.max_instances:
            raise ConfigError(
                f"samples of {image_count} images need max_instances={required}, but it is fixed "
                f"at {self.settings.max_instances}; create the dataset with the larger value"
            )

    def fields(self, skeleton: Skeleton | None, size: tuple[int, int]) -> dict[str, Field]:
        count = self.settings.max_instances
        return {
            "boxes": Field((count, 4)),
            "joints": Field((count, len(skeleton.joints) if skeleton else 0, 3)),
            "classes": Field((count,), np.int64),
            "valid": Field((count,), np.bool_),
        }

    def plan_targets(self, batch: InstanceBatch) -> list[Target]:
        joints, boxes, classes, offsets = batch
        if boxes is None:
            raise ConfigError("InstanceCodec needs boxes, but the source has only joints")
        corners = boxes.clip(0, 1)
        sides = corners[:, 2:] - corners[:, :2]
        is_inside = (abs(joints[..., :2] - 0.5) <= 0.5 + BORDER_TOLERANCE).all(2)
        joints = np.where((is_inside & (joints[..., 2] > 0))[..., None], joints, 0)
        joints[..., :2] = joints[..., :2].clip(0, 1)
        columns = np.hstack([corners[:, :2] + sides / 2, sides]), joints, classes
        rows, valid = self._select_rows(sides.prod(1), offsets)
        targets: list[Target] = [FinishedArray("valid", valid)]
        fields = self.fields(self.skeleton, self.size).items()
        for (name, field), column in zip(fields, columns, strict=False):
            values = np.zeros((len(valid), *field.shape), field.dtype)
            values[valid] = column[rows]
            targets.append(FinishedArray(name, values))
        return targets

    def _select_rows(self, areas: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that the targets hold, in order, and the (samples, M) mask of their slots."""
        capacity = self.settings.max_instances
        samples = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        order = np.lexsort((-areas, samples))
        ranks = np.arange(len(order)) - offsets[samples]
        if not self._is_counted and ranks.max(initial=0) >= capacity:
            warn(_OVERFLOW_MESSAGE.format(capacity, "more"))
        rows = np.sort(order[(ranks < capacity) & (areas[order] > 0)])
        counts = np.bincount(samples[rows], minlength=len(offsets) - 1)
        return rows, np.arange(capacity) < counts[:, None]

    def flip_back(self, outputs: Any) -> Any:
        """Of `boxes` or `joints`, or of a tuple of any of boxes, scores, joints and classes."""
        if not isinstance(outputs, tuple):
            return self._flip_output(outputs, is_classes=False)
        # Detectors often give their classes as floats, which only the position tells from scores.
        return tuple(
            None if output is None else self._flip_output(output, is_classes=index == 3)
            for index, output in enumerate(outputs)
        )

    def _flip_output(self, output: Any, is_classes: bool) -> Tensor:
        rank = getattr(output, "ndim", 0)
        if rank == 2:
            is_score = output.is_floating_point() and not is_classes
            if is_score or output.dtype == torch.bool or self.class_flip_indices is None:
                return output.clone()
            return output.new_tensor(self.class_flip_indices)[output.long()]
        if rank == 4:
            shape = "batch", "instances", len(self.flip_indices), (2, 3)
            output = validate_shape("joints", output, shape)[:, :, self.flip_indices]
        else:
            output = validate_shape("boxes", output, ("batch", "instances", 4)).clone()
        output[..., 0] = torch.where(output.any(-1), 1 - output[..., 0], 0)  # padding stays 0
        return output

    def overlays(self, sample: Arrays) -> dict[str, Overlay]:
        return {}


def flatten_instances(batch: InstanceSample) -> dict[str, Tensor]:
    """A batch of `InstanceDataset` without its padding, as Ultralytics' loss takes it.

    Args:
        batch: on any device. With `meta=True`, the first item of the pair.

    Returns:
        `img`, which is `batch.data`; and for the n instances of all samples, as float32:
        `batch_idx` (n,), `cls` (n, 1), `bboxes` (n, 4) and `keypoints` (n, J, 3).

    Example:
        >>> dataset = tpd.InstanceDataset("demo/train.json", crop_size=128)
        >>> batch = next(iter(torch.utils.data.DataLoader(dataset, 4)))
        >>> tpd.flatten_instances(batch)["keypoints"].shape[1:]
        torch.Size([17, 3])
    """
    if not isinstance(batch, InstanceSample):
        raise ConfigError(
            "batch must come from an InstanceDataset (of `batch, meta`, the first); got a "
            f"{type(batch).__name__}"
        )
    valid = validate_shape("batch.valid", batch.valid, ("batch", "instances"))
    rows = valid.nonzero(as_tuple=True)
    return {
        "img": batch.data,
        "batch_idx": rows[0].float(),
        "cls": batch.classes[rows].float()[:, None],
        "bboxes": batch.boxes[rows],
        "keypoints": batch.joints[rows],
    }
