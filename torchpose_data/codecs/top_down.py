"""The codecs of top-down pose: coordinates, SimCC, and the heatmaps of MSRA, DARK and UDP."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

import cv2
import numpy as np
import pydantic
from torch import Tensor

from ..core.affine import multiply
from ..core.errors import ConfigError, suggest_name
from ..core.settings.model import Positive, Side, setting, settings_model
from ..core.settings.validation import takes_settings
from ..inference.kernels.peaks import find_highest_bins
from ..inference.kernels.refinement import DARK, QUARTER, UDP, find_refined_peaks
from ..rendering.plan import FinishedArray, GaussianMaps, Target
from ..samples import Field
from ..skeleton.model import Skeleton
from ..sources.base import Source
from .base import Arrays, Codec, Overlay, get_map_size, mirror_maps, validate_stride
from .instances import InstanceBatch
from .outputs import validate_maps, validate_outputs, validate_shape
from .tables import build_simcc_gaussians, build_top_down_gaussians, get_main_cells

Weight = Annotated[float, pydantic.Field(ge=0, le=1e6)]


@settings_model
class JointWeightSettings:
    joint_weights: Mapping[str, Weight] | Sequence[Weight] | None = setting(
        None,
        "Multiplies `weights`: one number for each joint, or numbers by name, with 1 for the rest.",
    )


@settings_model
class WindowSettings(JointWeightSettings):
    window_sigmas: Positive = setting(
        3.0,
        "The radius of a joint's window, in sigmas. Its weight is 0 if that misses the map.",
    )


class TopDownCodec(Codec):
    """Its targets show the first instance, and end with `weights` (J,)."""

    encodes_classes = False
    # OKS between instances is over all joints, so missing ones must not all meet at 0, 0.
    keeps_unscored_joints = True
    uses_boxes = False
    settings: JointWeightSettings
    joint_weights: np.ndarray

    def bound(self, source: Source, size: tuple[int, int]) -> Self:
        codec = super().bound(source, size)
        codec.joint_weights = _order_weights(self.settings.joint_weights, codec.skeleton.joints)
        return codec

    def fields(self, skeleton: Skeleton, size: tuple[int, int]) -> dict[str, Field]:
        count = len(skeleton.joints)
        return {**self._get_joint_fields(count, size), "weights": Field((count,))}

    def _get_joint_fields(self, count: int, size: tuple[int, int]) -> dict[str, Field]:
        raise NotImplementedError

    def _plan_weights(self, is_drawn: np.ndarray) -> FinishedArray:
        return FinishedArray("weights", is_drawn * self.joint_weights)


class CoordinateCodec(TopDownCodec):
    """`joints` (J, 2) as x / W and y / H, and `weights` (J,), which are 0 outside the input.

    Example:
        >>> tpd.CoordinateCodec()
        CoordinateCodec()
    """

    settings_model = JointWeightSettings

    @takes_settings(JointWeightSettings)
    def __init__(self, settings: JointWeightSettings) -> None:
        self.settings = settings

    def plan_targets(self, batch: InstanceBatch) -> list[Target]:
        joints = get_main_cells(batch.joints, batch.offsets, (1.0, 1.0))
        points = joints[..., :2]
        sides = np.array(self.size[::-1])
        is_visible = (joints[..., 2] > 0) & ((points >= 0) & (points <= sides - 1)).all(2)
        fractions = np.where(is_visible[..., None], points / sides, 0).astype(np.float32)
        return [FinishedArray("joints", fractions), self._plan_weights(is_visible)]

    def decode(self, outputs: Any) -> np.ndarray:
        """Coordinates have no confidence, so each finite one scores 1."""
        points = self._validate_outputs(outputs) * np.array(self.size[::-1], float)
        is_finite = np.isfinite(points).all(2, keepdims=True)
        return np.dstack([np.where(is_finite, points, 0), is_finite])

    def flip_back(self, outputs: Any) -> Tensor:
        points = self._validate_outputs(outputs)[:, self.flip_indices]
        points[..., 0] = 1 - 1 / self.size[1] - points[..., 0]
        return points

    def _get_joint_fields(self, count: int, size: tuple[int, int]) -> dict[str, Field]:
        return {"joints": Field((count, 2))}

    def _validate_outputs(self, outputs: Any) -> Any:
        return validate_shape("joints", outputs, ("batch", len(self.skeleton.joints), 2))


def _order_weights(
    weights: Mapping[str, float] | Sequence[float] | None, names: Sequence[str]
) -> np.ndarray:
    if isinstance(weights, Mapping):
        for name in weights.keys() - set(names):
            raise ConfigError(f"joint_weights: unknown joint {name!r}; {suggest_name(name, names)}")
        weights = [weights.get(name, 1) for name in names]
    if weights is not None and len(weights) != len(names):
        raise ConfigError(
            f"joint_weights: expected {len(names)} numbers, one for each joint; got {len(weights)}"
        )
    return np.ones(len(names), np.float32) if weights is None else np.array(weights, np.float32)


@settings_model
class SimCCSettings(WindowSettings):
    split_ratio: Annotated[float, pydantic.Field(ge=0.5, le=16)] = setting(
        2.0, "SimCC's bins a pixel."
    )
    sigma: Positive | tuple[Positive, Positive] | None = setting(
        None, "Of each Gaussian, in bins: one number or (x, y). By default, sqrt(side / 8)."
    )


class SimCCCodec(TopDownCodec):
    """`x` (J, 2W) and `y` (J, 2H) with a Gaussian on each joint's nearest bin, and `weights` (J,).

    Example:
        >>> tpd.SimCCCodec(sigma=(4.9, 5.66))
        SimCCCodec(sigma=(4.9, 5.66))
    """

    settings_model = SimCCSettings
    settings: SimCCSettings
    sigmas: tuple[float, float]

    @takes_settings(SimCCSettings)
    def __init__(self, settings: SimCCSettings) -> None:
        self.settings = settings
        self.cell_matrix = multiply(settings.split_ratio, settings.split_ratio)

    def bound(self, source: Source, size: tuple[int, int]) -> Self:
        codec = super().bound(source, size)
        sigma = self.settings.sigma or (math.sqrt(size[1] / 8), math.sqrt(size[0] / 8))
        codec.sigmas = sigma if isinstance(sigma, tuple) else (sigma, sigma)
        return codec

    def plan_targets(self, batch: InstanceBatch) -> list[Target]:
        ratio = self.settings.split_ratio
        cells = get_main_cells(batch.joints, batch.offsets, (ratio, ratio))
        bin_counts = round(self.size[1] * ratio), round(self.size[0] * ratio)
        window = self.settings.window_sigmas
        x, y, is_drawn = build_simcc_gaussians(cells, bin_counts, self.sigmas, window)
        maps = [GaussianMaps("x", 0, cells.shape[1], x), GaussianMaps("y", 0, cells.shape[1], y)]
        return [*maps, self._plan_weights(is_drawn)]

    def decode(self, outputs: Any) -> np.ndarray:
        axes = (np.ascontiguousarray(bins, np.float32) for bins in self._validate_outputs(outputs))
        (x, x_peak), (y, y_peak) = map(find_highest_bins, axes)
        return self.in_pixels(np.stack([x, y, np.minimum(x_peak, y_peak)], -1))

    def flip_back(self, outputs: Any) -> tuple[Tensor, Tensor]:
        x, y = self._validate_outputs(outputs)
        return x[:, self.flip_indices].flip(-1), y[:, self.flip_indices]

    def resolution(self) -> tuple[float, float]:
        return 1 / self.settings.split_ratio, max(self.sigmas) / self.settings.split_ratio

    def overlays(self, sample: Arrays) -> dict[str, Overlay]:
        return {"x times y": Overlay((sample["y"].T @ sample["x"]).clip(0, 1))}

    def _get_joint_fields(self, count: int, size: tuple[int, int]) -> dict[str, Field]:
        rows, columns = (round(side * self.settings.split_ratio) for side in size)
        return {
            "x": Field((count, columns), may_halve=True),
            "y": Field((count, rows), may_halve=True),
        }

    def _validate_outputs(self, outputs: Any) -> tuple[Any, Any]:
        fields = self.fields(self.skeleton, self.size)
        x, y = validate_outputs(outputs, "x", "y")
        x = validate_shape("x", x, ("batch", *fields["x"].shape))
        return x, validate_shape("y", y, (len(x), *fields["y"].shape))


@settings_model
class MapSettings(WindowSettings):
    stride: Side = setting(4, "Input pixels a cell.")
    sigma: Positive = setting(2.0, "Of each joint's Gaussian, in cells.")


@settings_model
class BlurredMapSettings(MapSettings):
    blur_size: Annotated[int, pydantic.Field(ge=3, le=99)] = setting(
        11, "The width in cells of the blur in decoding. DARK's authors take 17 for a sigma of 3."
    )

    def __post_init__(self) -> None:
        if self.blur_size % 2 == 0:
            raise ConfigError(f"blur_size: must be odd; got {self.blur_size}")


class _MapCodec(TopDownCodec):
    settings: MapSettings
    _refinement: ClassVar[int]

    def bound(self, source: Source, size: tuple[int, int]) -> Self:
        codec = super().bound(source, size)
        stride = self.settings.stride
        validate_stride(stride, size)
        codec.cell_matrix = multiply(1 / stride, 1 / stride)
        if self.aligns_corners:
            rows, columns = get_map_size(size, stride)
            if min(rows, columns) < 2:
                raise ConfigError(f"stride: UDP needs two cells a side, but {stride} leaves one")
            codec.cell_matrix = multiply((columns - 1) / (size[1] - 1), (rows - 1) / (size[0] - 1))
        return codec

    def plan_targets(self, batch: InstanceBatch) -> list[Target]:
        settings = self.settings
        scale = self.cell_matrix.xx, self.cell_matrix.yy
        # Each refinement belongs to one encoding: DARK's is untruncated, and MSRA's quantized.
        table, is_drawn = build_top_down_gaussians(
            get_main_cells(batch.joints, batch.offsets, scale),
            get_map_size(self.size, settings.stride),
            settings.sigma,
            settings.window_sigmas * settings.sigma,
            truncate=self._refinement != DARK,
            quantize=self._refinement == QUARTER,
        )
        return [GaussianMaps("heatmaps", 0, is_drawn.shape[1], table), self._plan_weights(is_drawn)]

    def decode(self, outputs: Any) -> np.ndarray:
        maps = validate_maps("heatmaps", outputs, len(self.skeleton.joints))
        if maps.shape[2:] != (expected := get_map_size(self.size, self.settings.stride)):
            raise ConfigError(
                f"heatmaps: got {maps.shape[2:]} cells, but this dataset's have {expected}; give "
                "the network's output at that size, or set `stride` to the network's"
            )
        blur_size = getattr(self.settings, "blur_size", 1)
        blur = tuple(map(np.float32, cv2.getGaussianKernel(blur_size, 0, cv2.CV_32F).flat))
        peaks = [find_refined_peaks(planes, self._refinement, blur) for planes in maps]
        return self.in_pixels(np.reshape(peaks, (*maps.shape[:2], 3)))

    def flip_back(self, outputs: Any) -> Tensor:
        shift_right = not self.aligns_corners
        return mirror_maps("heatmaps", outputs, self.flip_indices, shift_right)

    def resolution(self) -> tuple[float, float]:
        return self.settings.stride, self.settings.sigma * self.settings.stride

    def overlays(self, sample: Arrays) -> dict[str, Overlay]:
        return {"heatmaps": Overlay(sample["heatmaps"].max(0))}

    def _get_joint_fields(self, count: int, size: tuple[int, int]) -> dict[str, Field]:
        map_size = get_map_size(size, self.settings.stride)
        return {"heatmaps": Field((count, *map_size), may_halve=True)}


class MSRACodec(_MapCodec):
    """`heatmaps` (J, h, w) with a Gaussian on each joint's nearest cell, and `weights` (J,).

    SimpleBaseline and HRNet learn these. Decoding moves a peak by a quarter of a cell.

    Example:
        >>> tpd.MSRACodec(sigma=3)
        MSRACodec(sigma=3.0)
    """

    settings_model = MapSettings
    _refinement = QUARTER

    @takes_settings(MapSettings)
    def __init__(self, settings: MapSettings) -> None:
        self.settings = settings


class DarkCodec(_MapCodec):
    """`heatmaps` (J, h, w) with an untruncated Gaussian at each joint, and `weights` (J,).

    Example:
        >>> tpd.DarkCodec(stride=2)
        DarkCodec(stride=2)
    """

    settings_model = BlurredMapSettings
    _refinement = DARK

    @takes_settings(BlurredMapSettings)
    def __init__(self, settings: BlurredMapSettings) -> None:
        self.settings = settings


class UDPCodec(_MapCodec):
    """`heatmaps` (J, h, w) whose corner cells lie on the input's corner pixels, and `weights` (J,).

    ViTPose learns these. They mirror exactly, so the flip test needs no shift.

    Example:
        >>> tpd.UDPCodec(joint_weights={"left_wrist": 1.5})
        UDPCodec(joint_weights={'left_wrist': 1.5})
    """

    settings_model = BlurredMapSettings
    _refinement = UDP
    aligns_corners = True

    @takes_settings(BlurredMapSettings)
    def __init__(self, settings: BlurredMapSettings) -> None:
        self.settings = settings
