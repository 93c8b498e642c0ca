"""CenterNet's targets: each object as a centre, a size and landmarks."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic

from ..core.errors import ConfigError
from ..core.limits import MAX_CLASSES
from ..core.settings.model import Side, setting, settings_model
from ..core.settings.validation import takes_settings
from ..crops.base import LABELS_DESCRIPTION, Labels
from ..rendering.plan import GaussianMaps, ScatteredValues, Target
from ..samples import Field
from ..skeleton.model import Skeleton
from ..sources.base import Instances, Source
from .base import (
    Arrays,
    Codec,
    Overlay,
    PixelFormat,
    get_map_size,
    make_cell_matrix,
    mirror_maps,
    validate_stride,
)
from .instances import InstanceBatch
from .outputs import validate_outputs
from .tables import CENTER_SIGMA, build_centers

_TARGETS = ("centermap", "xy_offset", "wh", "pts_offset", "mask")


@settings_model
class CenterNetCodecSettings:
    stride: Side = setting(4, "Input pixels a cell.")
    labels: Labels = setting("corrected", LABELS_DESCRIPTION)
    num_classes: Annotated[int, pydantic.Field(ge=1, le=MAX_CLASSES)] | None = setting(
        None, "The channels of `centermap`; by default, and at least, the source's classes."
    )
    radius: Literal["fixed", "paper"] = setting(
        "fixed",
        '"fixed" gives each peak a sigma of 3 cells; "paper" gives it the radius that '
        "CenterNet's published code finds for its box.",
    )


class CenterNetCodec(Codec):
    """`centermap`, `xy_offset`, `wh`, `pts_offset` and `mask`, as in `CenterNetDataset`.

    Example:
        >>> tpd.CenterNetCodec(radius="paper")
        CenterNetCodec(radius='paper')
    """

    settings_model = CenterNetCodecSettings
    encodes_cells = True
    needs_joints = False
    pixel_format = PixelFormat("bgr", [0], 1 / 255)
    settings: CenterNetCodecSettings
    num_classes: int

    @takes_settings(CenterNetCodecSettings)
    def __init__(self, settings: CenterNetCodecSettings) -> None:
        self.settings = settings
        scale = 1 / settings.stride
        self.cell_matrix = make_cell_matrix(settings.labels, scale, scale)

    def bound(self, source: Source, size: tuple[int, int]) -> Self:
        validate_stride(self.settings.stride, size)
        codec = super().bound(source, size)
        class_count = len(source.class_names)
        codec.num_classes = self.settings.num_classes or class_count
        if codec.num_classes < class_count:
            raise ConfigError(
                f"num_classes: got {codec.num_classes}, but {source!r} has {class_count}; omit it"
            )
        return codec

    def fields(self, skeleton: Skeleton | None, size: tuple[int, int]) -> dict[str, Field]:
        # In half precision, sizes would be off by pixels and cells beside a peak would round to 1.
        joint_count = len(skeleton.joints) if skeleton else 0
        map_size = get_map_size(size, self.settings.stride)
        channels = (self.num_classes, 2, 2, 2 * joint_count, 1 + joint_count)
        return {name: Field((c, *map_size)) for name, c in zip(_TARGETS, channels, strict=True)}

    def plan_targets(self, batch: InstanceBatch) -> list[Target]:
        table, cells, values = self._build_centers(batch)
        table = table[np.lexsort((table[:, 1], table[:, 0]))]
        edges = pairwise((0, 2, 4, 4 + 2 * batch.joints.shape[1], None))
        scattered = [
            ScatteredValues(name, cells, values[:, start:end])
            for name, (start, end) in zip(_TARGETS[1:], edges, strict=True)
        ]
        return [GaussianMaps("centermap", 0, self.num_classes, table), *scattered]

    def flip_back(self, outputs: Any) -> Any:
        """Of `centermap` alone, or of a tuple of the first targets."""
        swapped = self.class_flip_indices or []
        classes = [*swapped, *range(len(swapped), self.num_classes)]
        if not isinstance(outputs, tuple):
            return mirror_maps("centermap", outputs, classes)
        joints = self.flip_indices
        points = [2 * joint + axis for joint in joints for axis in (0, 1)]
        orders = classes, [0, 1], [0, 1], points, [0, *(1 + joint for joint in joints)]
        # Offsets count from a cell's center, or in Caffe from its left edge. The last pixels of
        # an input that is no multiple of the stride have no cell.
        stride = self.settings.stride
        origin = (self.settings.labels == "caffe") + self.size[1] % stride / stride
        validate_outputs(outputs, *_TARGETS[: len(outputs)])
        flipped = []
        for name, maps, order in zip(_TARGETS, outputs, orders, strict=False):
            if maps is not None:
                maps = mirror_maps(name, maps, order)
                if name.endswith("_offset"):
                    maps[:, ::2] = origin - maps[:, ::2]
            flipped.append(maps)
        return tuple(flipped)

    def lost(self, instances: Instances) -> int:
        """A cell holds one object, so objects whose centers share a cell overwrite each other."""
        table, cells, _ = self._build_centers(InstanceBatch.concatenate([instances]))
        return len(table) - len(cells)

    def resolution(self) -> tuple[float, float] | None:
        """None with the paper's radius, which depends on each box's size."""
        stride = self.settings.stride
        return (stride, CENTER_SIGMA * stride) if self.settings.radius == "fixed" else None

    def overlays(self, sample: Arrays) -> dict[str, Overlay]:
        return {"centres": Overlay(sample["centermap"].max(0))}

    def _build_centers(self, batch: InstanceBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        settings = self.settings
        extent = self.size[0] / settings.stride, self.size[1] / settings.stride
        cell_offset = 0.5 if settings.labels == "corrected" else 0.0
        return build_centers(tuple(batch), extent, cell_offset, settings.radius == "paper")
