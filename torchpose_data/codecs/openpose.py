"""OpenPose's label: loss weights, part affinity fields and heatmaps, for everyone in the crop."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.errors import ConfigError
from ..core.settings.validation import takes_settings
from ..rendering.plan import AffinityFields, MaskWeights, Target
from ..samples import Field
from ..skeleton.model import Skeleton
from .base import Arrays, Overlay, get_map_size, mirror_maps
from .cpm import CPMCodec, CPMCodecSettings
from .instances import InstanceBatch
from .outputs import get_channel_count, validate_outputs
from .tables import build_channel_weights, build_limb_segments


class CPMLabel(NamedTuple):
    """Views of an OpenPose label, or of a batch of them, for J joints and L limbs.

    Attributes:
        paf_weights: (..., 2L, h, w) the fields' loss weights: 1 to learn here, 0 to ignore.
        heatmap_weights: (..., J + 1, h, w) the heatmaps' loss weights.
        pafs: (..., 2L, h, w) for each limb, x then y of its unit vector.
        heatmaps: (..., J + 1, h, w) one for each joint, then the background.

    Example:
        >>> dataset = tpd.CPMDataset("demo/train.json")
        >>> dataset.split_label(dataset[0].label).pafs.shape
        torch.Size([38, 46, 46])
    """

    paf_weights: Tensor
    heatmap_weights: Tensor
    pafs: Tensor
    heatmaps: Tensor


class OpenPoseCodec(CPMCodec):
    """`label` (2 (J + 2L + 1), h, w), as in `CPMDataset`; `split_label` names its channels.

    Example:
        >>> tpd.OpenPoseCodec(stride=4, sigma=4.0)
        OpenPoseCodec(stride=4, sigma=4.0)
    """

    settings_model = CPMCodecSettings
    uses_boxes = False
    adds_neck = True

    @takes_settings(CPMCodecSettings)
    def __init__(self, settings: CPMCodecSettings) -> None:
        self.settings = settings

    def fields(self, skeleton: Skeleton, size: tuple[int, int]) -> dict[str, Field]:
        shape = 2 * (skeleton.num_parts + 1), *get_map_size(size, self.settings.stride)
        return {"label": Field(shape, may_halve=True)}

    def part_names(self) -> list[str]:
        return [*self.skeleton.joints, *map("-".join, self.skeleton.limbs)]

    def plan_targets(self, batch: InstanceBatch) -> list[Target]:
        joints, _, _, offsets = batch
        limbs = self.skeleton.indices.limbs
        stride = self.settings.stride
        half = self.skeleton.num_parts + 1
        is_corrected = self.settings.labels == "corrected"
        origin = (stride - 1) / 2 if is_corrected else 0.0
        segments = build_limb_segments(joints, offsets, limbs, stride, origin)
        # As in Caffe, the main instance decides, unless a mosaic may combine several sources.
        weights = build_channel_weights(joints, offsets, limbs, not self.has_partners)
        return [
            MaskWeights("label", stride, weights),
            AffinityFields("label", half, len(limbs), segments, is_corrected),
            self._plan_heatmaps(batch, half + 2 * len(limbs)),
        ]

    def split_label(self, label: Any) -> CPMLabel:
        """Named views of the channels of one label or a batch; a tensor or an array."""
        paf_count = 2 * len(self.skeleton.limbs)
        half = self.skeleton.num_parts + 1
        if label.ndim < 3 or label.shape[-3] != 2 * half:
            raise ConfigError(
                f"label must have {2 * half} channels; got {tuple(label.shape)}"
                f"{self.format_limb_hint()}"
            )
        edges = (0, paf_count, half, half + paf_count, 2 * half)
        return CPMLabel(*(label[..., start:end, :, :] for start, end in pairwise(edges)))

    def format_limb_hint(self) -> str:
        """The end of an error about a channel count; empty if there are no extra limbs."""
        if not (count := len(self.skeleton.extra_limbs or ())):
            return ""
        return (
            f". The skeleton has {count} extra limbs; for a network or an export without them, set "
            f"num_parts={self.skeleton.num_parts - 2 * count} or the skeleton's extra_limbs=[]"
        )

    def flip_back(self, outputs: Any) -> Any:
        """Of (pafs, heatmaps), of their concatenation, of either alone, or of a full label."""
        paf_count = 2 * len(self.skeleton.limbs)
        half = self.skeleton.num_parts + 1
        channel_count = get_channel_count(outputs)
        if channel_count in (half - paf_count - 1, half - paf_count):
            if channel_count == paf_count:
                raise ConfigError("outputs: could be fields or heatmaps; give (pafs, heatmaps)")
            return mirror_maps("heatmaps", outputs, self._get_heatmap_flip_indices(outputs))
        if channel_count == paf_count:
            return self._mirror_fields(outputs)
        if channel_count in (half - 1, half):
            return torch.cat(self.flip_back((outputs[:, :paf_count], outputs[:, paf_count:])), 1)
        if channel_count == 2 * half:
            heatmap_order = [paf_count + joint for joint in self.flip_indices]
            order = [*self._get_field_flip_indices()[0], *heatmap_order, half - 1]
            weights = mirror_maps("label", outputs[:, :half], order)
            return torch.cat([weights, self.flip_back(outputs[:, half:])], 1)
        pafs, heatmaps = validate_outputs(outputs, "pafs", "heatmaps")
        order = self._get_heatmap_flip_indices(heatmaps)
        return self._mirror_fields(pafs), mirror_maps("heatmaps", heatmaps, order)

    def _mirror_fields(self, pafs: Any) -> Tensor:
        channels, signs = self._get_field_flip_indices()
        shift_right = self.settings.labels == "caffe" and self.settings.stride > 2
        pafs = mirror_maps("pafs", pafs, channels, shift_right)
        return pafs * pafs.new_tensor(signs)[:, None, None]

    def _get_field_flip_indices(self) -> tuple[list[int], list[int]]:
        """For each field channel, its channel in a mirrored input and its sign there."""
        flipped = self.flip_indices
        limbs = self.skeleton.indices.limbs.tolist()
        by_ends = {(b, a): (index, [1, -1]) for index, (a, b) in enumerate(limbs)}  # reversed
        by_ends |= {(a, b): (index, [-1, 1]) for index, (a, b) in enumerate(limbs)}
        channels, signs = [], []
        for a, b in limbs:
            if (flipped[a], flipped[b]) not in by_ends:
                names = self.skeleton.joints
                raise ConfigError(
                    f"skeleton: has the limb {names[a]} - {names[b]} but not its mirror image, "
                    f"{names[flipped[a]]} - {names[flipped[b]]}; flip back only the heatmaps"
                )
            limb, sign = by_ends[flipped[a], flipped[b]]
            channels += [2 * limb, 2 * limb + 1]
            signs += sign
        return channels, signs

    def overlays(self, sample: Arrays) -> dict[str, Overlay]:
        if not sample["label"].size:
            return {}
        _, weights, pafs, heatmaps = map(np.asarray, self.split_label(sample["label"]))
        fields = {"fields": Overlay(_get_longest_vectors(pafs), "field")} if len(pafs) else {}
        ignored = Overlay(weights[-1], "weights")
        return {"heatmaps": Overlay(heatmaps[:-1].max(0)), **fields, "ignored": ignored}


def _get_longest_vectors(pafs: np.ndarray) -> np.ndarray:
    """(h, w, 2): in each cell, the longest of the limbs' vectors."""
    fields = pafs.reshape(-1, 2, *pafs.shape[1:])
    limbs = np.hypot(fields[:, 0], fields[:, 1]).argmax(0)
    return np.take_along_axis(fields, limbs[None, None], axis=0)[0].transpose(1, 2, 0)
