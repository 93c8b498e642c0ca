"""Top-down pose as mmpose trains it: one crop for each instance."""

from typing import Annotated, Literal, get_args

from pydantic import PlainValidator

from ..codecs.base import Codec
from ..codecs.top_down import BlurredMapSettings, SimCCSettings
from ..core.errors import suggest_name
from ..core.settings.model import Positive, get_keys, setting, settings_model
from ..core.settings.validation import takes_settings
from ..core.settings.warning import warn
from ..crops.box import BoxCrop, BoxCropSettings
from ..sources.detections import DetectionSettings, apply_detections
from .description import CODECS
from .factory import open_source, reject_settings
from .pose import PoseDataset
from .settings import SourceSettings

TargetName = Literal["udp", "msra", "dark", "simcc", "coordinates"]
_TARGETS = get_args(TargetName)


def _validate_target(target: object) -> object:
    if not isinstance(target, Codec) and str(target) not in _TARGETS:
        raise ValueError(f"give a name or a Codec; {suggest_name(target, _TARGETS)}")
    return target


@settings_model
class TargetSettings(BlurredMapSettings, SimCCSettings):
    sigma: Positive | tuple[Positive, Positive] | None = setting(  # type: ignore[assignment]
        None,
        "Of each joint's Gaussian, in cells: by default 2. For `simcc`, one number or (x, y) in "
        "bins: by default sqrt(side / 8).",
    )


@settings_model
class TopDownSettings(DetectionSettings, TargetSettings, BoxCropSettings, SourceSettings):
    target: Annotated[TargetName | Codec, PlainValidator(_validate_target)] = setting(
        "udp", '"udp", "msra", "dark", "simcc", "coordinates", or any `Codec`.'
    )


class TopDownDataset(PoseDataset):
    """One crop for each instance, as SimpleBaseline, HRNet, ViTPose and RTMPose are trained.

    Samples equal those of mmpose's default pipeline. Their draws are `flip`, `half`, `shift`,
    `scale` and `degrees`, and their `meta` is an `InstanceMeta`.

    Returns:
        From indexing, a named tuple: `data` (3, H, W), RGB scaled as for ImageNet; then `heatmaps`
        (J, H // stride, W // stride), or SimCC's `x` (J, 2W) and `y` (J, 2H), or the coordinates
        `joints` (J, 2); then the loss's `weights` (J,).

    Example:
        >>> data, heatmaps, weights = tpd.TopDownDataset("demo/train.json")[0]
        >>> heatmaps.shape
        torch.Size([17, 64, 48])
    """

    settings_model = TopDownSettings
    repr_settings = ("target",)

    @takes_settings(TopDownSettings)
    def __init__(self, settings: TopDownSettings) -> None:
        codec = _build_codec(settings)
        source = open_source(settings, keypoints=codec.needs_joints)
        source = apply_detections(source, settings)
        self._assemble(settings, source, BoxCrop.from_settings(settings), codec)
        if settings.boxes is not None and settings.phase == "train":
            reason = "a detector's boxes have no labels to learn, and are cropped at random"
            warn(f'boxes: {reason}; set phase="test"')


def _build_codec(settings: TopDownSettings) -> Codec:
    keys = get_keys(TargetSettings)
    if isinstance(target := settings.target, Codec):
        reject_settings(settings, keys, f"the target {target!r}, which has its own settings")
        return target
    codec_keys = get_keys(CODECS[target].settings_model)
    reject_settings(settings, set(keys) - set(codec_keys), f"the target {target!r}")
    values = {key: getattr(settings, key) for key in codec_keys}
    return CODECS[target](**{key: value for key, value in values.items() if value is not None})
