"""DataHeatmap's label: one Gaussian for each joint of one instance."""

import math
from typing import Self

import numpy as np
from torch import Tensor

from ..core.settings.model import Positive, Side, setting, settings_model
from ..core.settings.validation import takes_settings
from ..crops.base import LABELS_DESCRIPTION, Labels
from ..inference.kernels.peaks import find_highest_peaks
from ..rendering.plan import NO_CUTOFF, GaussianMaps, Target
from ..samples import Field
from ..skeleton.model import Skeleton
from ..sources.base import Source
from .base import Arrays, Codec, Overlay, PixelFormat, make_cell_matrix, mirror_maps
from .instances import InstanceBatch
from .outputs import validate_maps
from .tables import build_joint_gaussians

SIGMA = 1.5  # cells
PEAK = 4 / (SIGMA * math.sqrt(2 * math.pi))


@settings_model
class HeatmapCodecSettings:
    label_width: Side = setting(64, "The width of the maps.")
    label_height: Side = setting(64, "The height of the maps.")
    labels: Labels = setting("corrected", LABELS_DESCRIPTION)
    scale: Positive = setting(1.0, "Multiplies `data`, which is RGB from 0 to 255.")


class HeatmapCodec(Codec):
    """`label` (J, h, w): a Gaussian of sigma 1.5 cells and height 1.06 for each labelled joint."""

    encodes_classes = False
    settings_model = HeatmapCodecSettings
    encodes_cells = True
    uses_boxes = False
    settings: HeatmapCodecSettings

    @takes_settings(HeatmapCodecSettings)
    def __init__(self, settings: HeatmapCodecSettings) -> None:
        self.settings = settings
        self.pixel_format = PixelFormat("rgb", [0], settings.scale)

    def bound(self, source: Source, size: tuple[int, int]) -> Self:
        codec = super().bound(source, size)
        scale = self.settings.label_width / size[1], self.settings.label_height / size[0]
        codec.cell_matrix = make_cell_matrix(self.settings.labels, *scale)
        return codec

    def fields(self, skeleton: Skeleton, size: tuple[int, int]) -> dict[str, Field]:
        shape = len(skeleton.joints), self.settings.label_height, self.settings.label_width
        return {"label": Field(shape, may_halve=True)}

    def plan_targets(self, batch: InstanceBatch) -> list[Target]:
        shape = SIGMA, NO_CUTOFF, PEAK
        table = build_joint_gaussians(batch.joints, batch.offsets, True, 1, shape)
        return [GaussianMaps("label", 0, batch.joints.shape[1], table)]

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        maps = validate_maps("heatmaps", outputs, len(self.skeleton.joints))
        return self.in_pixels(find_highest_peaks(maps, SIGMA) / (1, 1, PEAK))

    def flip_back(self, outputs: Tensor) -> Tensor:
        shift_right = self.settings.labels == "caffe" and self.cell_matrix.xx < 0.5
        return mirror_maps("heatmaps", outputs, self.flip_indices, shift_right)

    def resolution(self) -> tuple[float, float]:
        stride = 1 / min(self.cell_matrix.xx, self.cell_matrix.yy)
        return stride, SIGMA * stride

    def overlays(self, sample: Arrays) -> dict[str, Overlay]:
        return {"heatmaps": Overlay(sample["label"].max(0) / PEAK)}
