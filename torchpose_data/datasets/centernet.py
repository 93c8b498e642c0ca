"""The CenterNet Python layer: the whole image, with each object as a centre."""

from pathlib import Path
from typing import Any

from ..annotations.detection import is_annotation_source
from ..caffe.sources.lists import BoxLines
from ..codecs.base import validate_stride
from ..codecs.centernet import CenterNetCodec, CenterNetCodecSettings
from ..core.errors import ConfigError
from ..core.settings.model import set_derived, setting, settings_model
from ..core.settings.validation import takes_settings
from ..crops.base import LABELS_DESCRIPTION, Labels
from ..crops.whole import WholeImageCrop, WholeImageSettings
from ..samples import CenterNetSample
from ..sources.annotated import AnnotatedImages
from ..sources.base import Source
from .factory import (
    open_list_images,
    open_phase_annotations,
    open_source,
    reject_annotation_settings,
    reject_settings,
)
from .pose import PoseDataset
from .settings import SourceSettings


@settings_model
class CenterNetSettings(CenterNetCodecSettings, WholeImageSettings, SourceSettings):
    labels: Labels | None = setting(  # type: ignore[assignment]
        None, f'{LABELS_DESCRIPTION} By default "caffe", or "corrected" at a fixed scale.'
    )
    landmarks: bool | None = setting(
        None, "False leaves the source's joints out; true makes their absence an error."
    )

    def __post_init__(self) -> None:
        validate_stride(self.stride, self.crop_size)
        is_fixed = self.scale_by != "image"
        set_derived(self, labels=self.labels or ("corrected" if is_fixed else "caffe"))
        if is_fixed and self.crop_size[1] % self.stride:
            raise ConfigError(
                f"crop_size: must be a multiple of stride={self.stride} at a fixed scale"
            )
        if self.skeleton and self.landmarks is False:
            raise ConfigError("a skeleton names landmarks, but landmarks is false; remove one")


class CenterNetDataset(PoseDataset[CenterNetSample | Any]):
    """Detection targets, with joints as landmarks, as in Caffe's CenterNet layer.

    A sample is one image. `source` may also be a list whose lines are `path x1 y1 x2 y2 ...`. Its
    draws are `scale`, `shift`, `flip` and `degrees`.

    Returns:
        From indexing, a `CenterNetSample`: `data` (3, H, W), BGR / 255, and five targets of
        (channels, H // stride, W // stride).

    Example:
        >>> tpd.CenterNetDataset("demo/train.json", crop_size=(192, 256))[0].centermap.shape
        torch.Size([1, 48, 64])
    """

    settings_model = CenterNetSettings
    caffe_layer = "CenterNet"
    repr_settings = ("stride", "labels")
    codec: CenterNetCodec

    @takes_settings(CenterNetSettings)
    def __init__(self, settings: CenterNetSettings) -> None:
        crop = WholeImageCrop.from_settings(settings)
        codec = CenterNetCodec.from_settings(settings)
        self._assemble(settings, _open_source(settings), crop, codec)
        self.labels = settings.labels
        self.num_classes = self.codec.num_classes


def _open_source(settings: Any) -> Source:
    if isinstance(settings.source, Source):
        reject_settings(settings, ["landmarks"], f"the source {settings.source!r}")
        return open_source(settings)
    if isinstance(settings.source, Path) and not is_annotation_source(settings.source):
        used = ["images", "storage_options"]
        reject_annotation_settings(settings, f"the box list {settings.source}", used)
        if settings.skeleton or settings.landmarks:  # landmarks=False is true of every list
            reject_settings(settings, ["skeleton", "landmarks"], f"the box list {settings.source}")
        return BoxLines(settings.source, open_list_images(settings))
    annotations = open_phase_annotations(settings, keypoints=bool(settings.landmarks))
    if settings.skeleton:
        return AnnotatedImages(annotations, annotations.skeleton(settings.skeleton))
    has_landmarks = annotations.layout.count and settings.landmarks is not False
    return AnnotatedImages(annotations, annotations.layout.as_stored() if has_landmarks else None)
