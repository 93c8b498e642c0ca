"""The heatmaps that both CPMData layers share, and the codec of the single-person layer."""

from typing import Self

import numpy as np
from torch import Tensor

from ..core.affine import resize
from ..core.settings.model import Positive, Side, setting, settings_model
from ..core.settings.validation import takes_settings
from ..crops.base import LABELS_DESCRIPTION, Labels
from ..inference.kernels.peaks import find_highest_peaks
from ..rendering.plan import CAFFE_CUTOFF, GaussianMaps, Target
from ..samples import Field
from ..skeleton.model import Skeleton, SkeletonIndices
from ..sources.base import Source
from .base import Arrays, Codec, Overlay, PixelFormat, get_map_size, mirror_maps, validate_stride
from .instances import InstanceBatch
from .outputs import get_channel_count, validate_maps
from .tables import build_joint_gaussians


@settings_model
class CPMCodecSettings:
    stride: Side = setting(8, "Input pixels a cell.")
    sigma: Positive = setting(7.0, "Of each joint's Gaussian, in input pixels.")
    labels: Labels = setting("corrected", LABELS_DESCRIPTION)
    transform_body_joint: bool = setting(
        True, "If false, heatmap j is stored joint j, and a flip swaps nothing."
    )


class CPMCodec(Codec):
    encodes_classes = False
    pixel_format = PixelFormat("bgr", [128], 1 / 256)
    settings: CPMCodecSettings

    def bound(self, source: Source, size: tuple[int, int]) -> Self:
        codec = super().bound(source, size)
        stride = self.settings.stride
        validate_stride(stride, size)
        codec.cell_matrix = resize(1 / stride, 1 / stride)
        return codec

    @property
    def swaps_sides(self) -> bool:  # type: ignore[override]
        return self.settings.transform_body_joint

    def joint_indices(self) -> SkeletonIndices:
        indices = self.skeleton.indices
        if self.swaps_sides:
            return indices
        identity = np.arange(len(indices.mirror))
        return indices._replace(sources=np.c_[identity, identity], mirror=identity)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        sigma = self.settings.sigma / self.settings.stride
        return self.in_pixels(find_highest_peaks(self._get_joint_maps(outputs), sigma))

    def resolution(self) -> tuple[float, float]:
        return self.settings.stride, self.settings.sigma

    def _plan_heatmaps(
        self, batch: InstanceBatch, first_channel: int, is_main_only: bool = False
    ) -> GaussianMaps:
        """A heatmap for each joint, then the background. Caffe adds the peaks of instances."""
        settings = self.settings
        shape = settings.sigma / settings.stride, CAFFE_CUTOFF, 1.0
        joints, _, _, offsets = batch
        table = build_joint_gaussians(joints, offsets, is_main_only, settings.stride, shape)
        is_additive = settings.labels == "caffe"
        return GaussianMaps("label", first_channel, joints.shape[1], table, is_additive, True)

    def _get_heatmap_flip_indices(self, heatmaps: object) -> list[int]:
        """`flip_indices`, then the background unless `heatmaps` lack it."""
        indices = self.flip_indices
        return indices if get_channel_count(heatmaps) == len(indices) else [*indices, len(indices)]

    def _get_joint_maps(self, heatmaps: object, *other_counts: int) -> np.ndarray:
        """The first J channels, of heatmaps with or without their background."""
        count = len(self.skeleton.joints)
        return validate_maps("heatmaps", heatmaps, count, count + 1, *other_counts)[:, :count]


@settings_model
class SinglePersonCodecSettings(CPMCodecSettings):
    put_gaussian: bool = setting(True, "Give `data` a fourth channel that marks the main person.")
    sigma_center: Positive = setting(21.0, "Of that channel's Gaussian, in input pixels.")


class SinglePersonCPMCodec(CPMCodec):
    """`label` (2 (J + 1), h, w) and a centre map in `data`, as in `SinglePersonCPMDataset`.

    Example:
        >>> tpd.SinglePersonCPMCodec(put_gaussian=False)
        SinglePersonCPMCodec(put_gaussian=False)
    """

    settings_model = SinglePersonCodecSettings
    settings: SinglePersonCodecSettings

    @takes_settings(SinglePersonCodecSettings)
    def __init__(self, settings: SinglePersonCodecSettings) -> None:
        self.settings = settings
        self.extra_channels = int(settings.put_gaussian)

    def fields(self, skeleton: Skeleton, size: tuple[int, int]) -> dict[str, Field]:
        shape = 2 * (len(skeleton.joints) + 1), *get_map_size(size, self.settings.stride)
        return {"label": Field(shape, may_halve=True)}

    def plan_targets(self, batch: InstanceBatch) -> list[Target]:
        main = self._plan_heatmaps(batch, 0, is_main_only=True)
        return [main, self._plan_heatmaps(batch, main.channel_count + 1)]

    def plan_extra_channels(self, batch: InstanceBatch, first_channel: int) -> list[Target]:
        if not self.extra_channels:
            return []
        centers = np.zeros((len(batch.joints), 1, 3))
        if batch.boxes is not None:
            centers[:, 0, :2] = (batch.boxes[:, :2] + batch.boxes[:, 2:]) / 2
            centers[..., 2] = 1  # labelled
        shape = self.settings.sigma_center, CAFFE_CUTOFF, 1.0
        table = build_joint_gaussians(centers, batch.offsets, True, 1, shape)
        return [GaussianMaps("data", first_channel, 1, table)]

    def flip_back(self, outputs: Tensor) -> Tensor:
        """Of heatmaps with or without their background, or of a full label."""
        half = self._get_heatmap_flip_indices(outputs)
        if get_channel_count(outputs) == 2 * len(half):
            half += [len(half) + channel for channel in half]
        return mirror_maps("heatmaps", outputs, half)

    def overlays(self, sample: Arrays) -> dict[str, Overlay]:
        main, everyone = np.split(sample["label"], 2)
        maps = {"main person": main[:-1], "everyone": everyone[:-1]}
        return {title: Overlay(part.max(0)) for title, part in maps.items() if part.size}

    def _get_joint_maps(self, heatmaps: object, *other_counts: int) -> np.ndarray:
        return super()._get_joint_maps(heatmaps, 2 * len(self.skeleton.joints) + 2)  # a full label
