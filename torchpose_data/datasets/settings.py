"""The settings that every dataset takes."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, GetPydanticSchema, PlainValidator, WrapValidator

from ..annotations.settings import AnnotationSettings, AnnotationSource, to_list
from ..annotations.weights import MAX_EPOCH_SIZE
from ..core.errors import ConfigError
from ..core.settings.model import Numbers, required, setting, settings_model
from ..images.settings import ImageSettings
from ..skeleton.file_format import load_skeleton
from ..skeleton.model import Skeleton
from ..sources.base import Source
from .augment.pipeline import Augment


def _validate_augment(spec: object) -> object:
    if spec is not None:
        Augment(spec)
    return spec


def _accept_source(value: object, validate: Any) -> object:
    if not any(isinstance(item, Source) for item in to_list(value)):
        return validate(value)
    items = tuple(item if isinstance(item, Source) else validate(item) for item in to_list(value))
    return items if len(items) > 1 else items[0]


AnySource = Annotated[
    AnnotationSource | Source,
    GetPydanticSchema(lambda _, get_schema: get_schema(AnnotationSource)),
    WrapValidator(_accept_source),
]
SkeletonLike = Annotated[Skeleton | str | Path | dict[str, Any], PlainValidator(load_skeleton)]
AugmentSpec = Annotated[Any, AfterValidator(_validate_augment)]
AUGMENT_DESCRIPTION = (
    "Changes to pixels in training: a list of built-in steps such as `HSVJitter`, "
    "albumentations transforms, functions of an RGB array, or their YAML forms."
)
_UINT8_CONFLICT = 'data_dtype="uint8" is unnormalised, so {} would have no effect; remove one'


@settings_model
class Settings(ImageSettings):
    source: AnySource = required(
        "Annotations (COCO, OpenPose or MPII JSON, a YOLO data.yaml, a DeepLabCut project, a SLEAP "
        "file or an `Annotations`), a `Source`, or a list of them to mix. A file may be a URL, or "
        "in an archive.",
        kw_only=False,
    )
    phase: Literal["train", "val", "test"] = setting(
        "train",
        '"train" is random; "val" gives samples of the same kind with no randomness; "test" '
        "prepares images as for inference.",
    )
    resample: Literal["fast", "caffe"] = setting(
        "fast", '"fast" makes the input in one bilinear pass; "caffe" runs the layer\'s own passes.'
    )
    color: Literal["rgb", "bgr", "gray"] | None = setting(
        None,
        'The planes of `data`; by default, those of the recipe. "gray" is one plane, the luma.',
    )
    pixel_mean: Numbers | None = setting(
        None,
        "With this or `pixel_std`, `data` is (pixel / 255 - pixel_mean) / pixel_std instead of "
        "the recipe's scaling. One number, or one a plane.",
    )
    pixel_std: Numbers | None = setting(None, "See `pixel_mean`.")
    meta: bool = setting(False, "Give `(sample, meta)`, which decoding and scoring need.")
    augment: AugmentSpec = setting(None, AUGMENT_DESCRIPTION)
    data_dtype: Literal["float32", "uint8"] = setting(
        "float32", 'With "uint8", `data` is the unnormalised bytes, a quarter of the size.'
    )

    def __post_init__(self) -> None:
        if self.data_dtype == "uint8" and self.normalizes:
            raise ConfigError(_UINT8_CONFLICT.format("pixel_mean or pixel_std"))
        if self.pixel_std is not None and min(self.pixel_std, default=0) < 1e-6:
            raise ConfigError(f"pixel_std: got {self.pixel_std}; give numbers above 0")
        if self.pixel_mean is not None and max(self.pixel_mean, default=0) > 1:
            raise ConfigError(
                f"pixel_mean: got {self.pixel_mean}; it applies to pixel / 255, so divide it "
                "and pixel_std by 255"
            )

    @property
    def normalizes(self) -> bool:
        """Whether `pixel_mean` and `pixel_std` replace the recipe's scaling."""
        return self.pixel_mean is not None or self.pixel_std is not None

    def _reject_with_normalization(self, **in_use: object) -> None:
        for key, used in in_use.items():
            if used and self.normalizes:
                raise ConfigError(f"pixel_mean and pixel_std replace {key}; set one or the other")
            if used and self.data_dtype == "uint8":
                raise ConfigError(_UINT8_CONFLICT.format(key))


@settings_model
class SkeletonSettings(Settings):
    skeleton: SkeletonLike | None = setting(
        None,
        "The joints to learn, with their limbs and mirror pairs: a built-in's name, a `Skeleton`, "
        "or a mapping or YAML file with its keys. By default, the source's.",
    )


@settings_model
class SourceSettings(AnnotationSettings, SkeletonSettings):
    """The settings of a dataset that reads any source."""

    epoch_size: Annotated[int, Field(ge=1, le=MAX_EPOCH_SIZE)] | None = setting(
        None,
        "The samples in a training epoch, divided by `source_weights`. A source that exceeds its "
        "quota contributes a new part in each epoch. By default, no sample is omitted.",
    )
