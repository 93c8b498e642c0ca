"""One-stage pose as Ultralytics trains it: a mosaic of whole images, and a list of instances."""

from ..codecs.instance_list import InstanceCodec, InstanceCodecSettings
from ..core.settings.model import setting, settings_model
from ..core.settings.validation import takes_settings
from ..crops.mosaic import MosaicCrop, MosaicSettings
from ..samples import InstanceSample
from .factory import open_source
from .pose import PoseDataset
from .settings import AUGMENT_DESCRIPTION, AugmentSpec, SourceSettings


@settings_model
class InstanceSettings(InstanceCodecSettings, MosaicSettings, SourceSettings):
    augment: AugmentSpec = setting("HSVJitter", AUGMENT_DESCRIPTION)


class InstanceDataset(PoseDataset):
    """Whole images with a list of their instances, as YOLO-pose, RTMO and DETR are trained.

    The defaults are Ultralytics' recipe; `MosaicCrop` lists the draws. Coordinates are fractions of
    the input, as in YOLO's label files.

    Returns:
        From indexing, an `InstanceSample`: `data` (3, H, W), RGB / 255; then `boxes` (M, 4),
        `joints` (M, J, 3), `classes` (M,) and `valid` (M,), where M is `max_instances`.

    Example:
        >>> data, boxes, joints, classes, valid = tpd.InstanceDataset("demo/train.json")[0]
        >>> joints[valid].shape[1:]
        torch.Size([17, 3])
    """

    settings_model = InstanceSettings
    repr_settings = ("mosaic_prob",)
    sample_type: type[InstanceSample]
    codec: InstanceCodec

    @takes_settings(InstanceSettings)
    def __init__(self, settings: InstanceSettings) -> None:
        crop = MosaicCrop.from_settings(settings)
        codec = InstanceCodec.from_settings(settings)
        self._assemble(settings, open_source(settings, keypoints=False), crop, codec)
        self.num_classes = self.codec.num_classes

    @property
    def max_instances(self) -> int:
        """M, the rows of each target."""
        return self.codec.settings.max_instances
