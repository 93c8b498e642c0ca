"""The `Codec` base class: it declares, encodes, decodes and visualizes a sample's targets."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from torch import Tensor

from ..core.affine import Affine, multiply, resize
from ..core.errors import ConfigError
from ..core.settings.configurable import Configurable
from ..crops.base import Labels
from ..rendering.cpu.renderer import render_targets
from ..rendering.plan import Target
from ..samples import Field
from ..skeleton.model import Skeleton, SkeletonIndices
from ..sources.base import Instances, Source
from .instances import InstanceBatch
from .outputs import validate_shape

Arrays = dict[str, np.ndarray]
WriteWeights = Callable[[np.ndarray, int], None]  # fills an (h, w) plane, given its stride


class PixelFormat(NamedTuple):
    """How a recipe scales `data`: (pixel - center) x gain, with one value or one for B, G and R."""

    color: str
    center: Sequence[float]
    gain: Any


IMAGENET = PixelFormat("rgb", (103.53, 116.28, 123.675), 1 / np.array([57.375, 57.12, 58.395]))


class Overlay(NamedTuple):
    """A map that `preview` lays over the input."""

    values: np.ndarray  # (h, w) from 0 to 1; for a field, (h, w, 2) vectors
    kind: Literal["heat", "field", "weights"] = "heat"


class Codec(Configurable):
    """Which targets a sample has, and how they are encoded, decoded and shown.

    A custom codec defines `fields` and `encode`. It adds `decode` for `decode_joints`, and
    `flip_back` for the flip test.

    Attributes:
        skeleton: the dataset's, in the copy of the codec that a dataset uses.
        size: the input's (height, width), likewise.
        pixel_format: how `data` is scaled unless the dataset is told otherwise; as for ImageNet.

    Example:
        >>> class Points(tpd.Codec):
        ...     def fields(self, skeleton, size):
        ...         return {"points": tpd.Field((len(skeleton.joints), 2))}
        ...     def encode(self, instances, mask, out):
        ...         out["points"][:] = instances.joints[0, :, :2]
    """

    skeleton: Skeleton
    size: tuple[int, int]
    pixel_format = IMAGENET
    extra_channels = 0  # of `data`, after the image's; see `plan_extra_channels`
    cell_matrix: Any = None  # an Affine from input pixels to the cells of its maps, if it has any
    encodes_cells = False  # whether its instances are in cells instead of input pixels
    aligns_corners = False  # whether its corner cells lie on the corner pixels, as UDP's do
    keeps_unscored_joints = False  # whether a decoded joint with a score <= 0 keeps its position
    has_partners = False  # set by the dataset: whether a sample may show several images
    uses_boxes = True
    needs_joints = True
    encodes_classes = True  # whether its targets can distinguish classes
    adds_neck = False  # whether COCO's and MPII's joints become OpenPose's skeletons by default
    swaps_sides = True  # whether a flip swaps left and right joints and classes
    class_flip_indices: list[int] | None = None  # set by the dataset, if any classes swap
    label_origin = 0.0  # the annotations' coordinate of the first pixel's center

    def fields(self, skeleton: Skeleton, size: tuple[int, int]) -> dict[str, Field]:
        """By name, the targets that follow `data` in a sample, for an input of (height, width)."""
        raise NotImplementedError

    def encode(self, instances: Instances, mask: WriteWeights, out: Arrays) -> None:
        """Fill every value of each target in `out`, whose memory is recycled and not cleared.

        Args:
            instances: in the input's pixels and the skeleton's order, with sides swapped after a
                flip. The instance that the sample is about comes first.
            mask: `mask(plane, stride)` fills an (h, w) float32 plane with loss weights: 0 on
                crowds and unlabelled instances, and 1 elsewhere.
            out: one sample's target arrays by name, without `data`.
        """
        # A dataset calls `plan_targets` itself, so this runs only for `super().encode(...)`.
        targets = self.plan_targets(InstanceBatch.concatenate([instances]))
        outputs = {name: array[None] for name, array in out.items()}
        render_targets(targets, outputs, lambda stride, planes: mask(planes[0], stride))

    def plan_targets(self, batch: InstanceBatch) -> list[Target]:
        """The primitives of a batch, which any renderer draws. An alternative to `encode`."""
        raise NotImplementedError

    def plan_extra_channels(self, batch: InstanceBatch, first_channel: int) -> list[Target]:
        """The primitives of the `extra_channels` of `data`."""
        return []

    def decode(self, outputs: Any) -> np.ndarray:
        """(batch, J, 3): x and y in the input's pixels and a score, of one instance a sample.

        `outputs` is a batch of the network's output as an array, or a tuple of such.
        """
        raise ConfigError(f"dataset: its {type(self).__name__} cannot decode one instance a sample")

    def flip_back(self, outputs: Any) -> Any:
        """The outputs for a mirrored input, as they would be for the input itself.

        `outputs` is a batch as a tensor on any device, or a tuple of such. They are not changed.
        """
        raise ConfigError(f"dataset: its {type(self).__name__} does not define `flip_back`")

    def lost(self, instances: Instances) -> int:
        """How many of a sample's instances, as `encode` is given them, its targets cannot hold."""
        return 0

    def resolution(self) -> tuple[float, float] | None:
        """The stride of its maps and the sigma of their peaks, in input pixels; else None."""
        return None

    def overlays(self, sample: Arrays) -> dict[str, Overlay]:
        """By title, what `preview` shows of a sample: by default, each (C, h, w) target."""
        maps = {name: a for name, a in sample.items() if a.ndim == 3 and a.size and name != "data"}
        return {name: Overlay(a.max(0) / (abs(a.max()) or 1)) for name, a in maps.items()}

    def bound(self, source: Source, size: tuple[int, int]) -> Self:
        """The copy that one dataset uses. A subclass may derive defaults from the source here."""
        if self.needs_joints and source.skeleton is None:
            raise ConfigError(f"{type(self).__name__} needs joints, but {source!r} has no skeleton")
        codec = copy.copy(self)
        codec.skeleton = source.skeleton
        codec.size = size
        return codec

    def reserve_instances(self, source: Source, image_count: int) -> None:
        """Called on a dataset's copy before `fields`, with the most images in one sample."""

    def validate_image_count(self, source: Source, image_count: int) -> None:
        """Raise ConfigError if `fields` is too small for a schedule's larger `image_count`."""

    def joint_indices(self) -> SkeletonIndices:
        """Which stored joints make each target joint, and which joints swap in a flip."""
        if self.skeleton is None:
            return SkeletonIndices(*[np.zeros((0, 2), np.int64)] * 2, np.zeros(0, np.int64))
        return self.skeleton.indices

    def part_names(self) -> Sequence[str]:
        """What its channels stand for, in order. Samples share a batch only if these agree."""
        return self.skeleton.joints if self.skeleton else ()

    @property
    def flip_indices(self) -> list[int]:
        """For each joint, the joint that it swaps with in a flip."""
        return self.joint_indices().mirror.tolist()

    def in_pixels(self, points: np.ndarray) -> np.ndarray:
        """(..., 3) x, y and score, moved in place from cells to the input's pixels."""
        to_pixels: Affine = self.cell_matrix.inverse()
        points[..., :2] = to_pixels.points(points[..., :2])
        return points


def make_cell_matrix(labels: Labels, scale_x: float, scale_y: float) -> Affine:
    """From the input to maps. Caffe multiplies coordinates; a resize keeps pixel centers."""
    return resize(scale_x, scale_y) if labels == "corrected" else multiply(scale_x, scale_y)


def get_map_size(size: tuple[int, int], stride: int) -> tuple[int, int]:
    return size[0] // stride, size[1] // stride


def mirror_maps(name: str, maps: Any, channels: list[int], shift_right: bool = False) -> Tensor:
    """A mirrored copy of a batch of `maps`, with their `channels` in that order.

    Args:
        shift_right: move them one cell right. Maps need that if their first cell lies on the first
            pixel, since their last one then lies almost a cell before the last pixel.
    """
    validate_shape(name, maps, ("batch", len(channels), "height", "width"))
    maps = maps[:, channels].flip(-1)
    if shift_right:
        maps[..., 1:] = maps[..., :-1].clone()
    return maps


def validate_stride(stride: int, size: tuple[int, int]) -> None:
    if stride > min(size):
        raise ConfigError(f"stride: must be <= min(crop_size)={min(size)}; got {stride}")
