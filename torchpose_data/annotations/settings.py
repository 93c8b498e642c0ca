"""The settings that select which annotations a dataset reads, and how."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, GetPydanticSchema, PlainValidator
from pydantic_core.core_schema import no_info_plain_validator_function

from ..core.errors import ConfigError
from ..core.settings.model import Positive, setting, settings_model, to_absolute_path
from ..storage.factory import StorageOptions, is_archive, is_url, validate_options_apply
from .model import Annotations

Validation = Literal["include", "exclude", "only"]  # of records marked `isValidation`
AnnotationsLike = str | Path | Annotations | Sequence[str | Path | Annotations]


def to_list(value: Any) -> list[Any]:
    """A setting that is one value or several, as a list."""
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return list(value) if is_list else [value]


def _make_per_source_schema(validate_item: Any, optional: bool = True) -> GetPydanticSchema:
    def validate(value: Any) -> Any:
        values = [
            None if item is None and optional else validate_item(item) for item in to_list(value)
        ]
        if not values:
            raise ValueError("must not be empty")
        return tuple(values) if len(values) > 1 or isinstance(values[0], tuple) else values[0]

    # PlainValidator would also build a schema for each field of Annotations, which it cannot.
    return GetPydanticSchema(lambda *_: no_info_plain_validator_function(validate))


def _validate_location(value: Any) -> Path | str:
    return str(value) if is_url(value) else to_absolute_path(value)


def _validate_source(value: object) -> Path | str | Annotations:
    return value if isinstance(value, Annotations) else _validate_location(value)


def _validate_directory(value: object) -> object:
    if isinstance(value, list | tuple) and value and all(map(is_archive, value)):
        return tuple(map(_validate_location, value))  # the shards of one of several sources
    return _validate_location(value)


def _validate_storage_options(value: object) -> StorageOptions | None:
    if not isinstance(value, Mapping | None):
        raise ConfigError("must be a mapping of fsspec's keywords")  # ValueError would show `value`
    return None if value is None else StorageOptions(value)


OptionalStorageOptions = Annotated[Any, PlainValidator(_validate_storage_options)]


def _validate_name(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("must be a string")
    return value


def _validate_mapping(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError("must be a mapping from the file's names to the new ones")
    return {str(old): _validate_name(new) for old, new in value.items()}


def _validate_image_list(value: object) -> Path | tuple[str, ...]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return to_absolute_path(value)
    names = list(value)
    if not names or not all(isinstance(name, str | PurePath | Integral) for name in names):
        raise ValueError("must be a text file, or a non-empty list of image names")
    return tuple(map(str, names))


def has_holdout(settings: object) -> bool:
    """Whether `settings`, of any dataset, hold some of the source's images out of training."""
    return any(getattr(settings, key, None) for key in ("val_fraction", "val_images"))


_Rename = Mapping[str, str] | None

Renames = Annotated[_Rename | Sequence[_Rename], _make_per_source_schema(_validate_mapping)]
AnnotationSource = Annotated[
    AnnotationsLike, _make_per_source_schema(_validate_source, optional=False)
]
Directories = Annotated[
    str | Path | Sequence[str | Path | None] | None, _make_per_source_schema(_validate_directory)
]
Splits = Annotated[str | Sequence[str | None] | None, _make_per_source_schema(_validate_name)]
ImageList = Annotated[str | Path | Sequence[str], PlainValidator(_validate_image_list)]
Weights = Annotated[
    Sequence[Positive],
    BeforeValidator(lambda value: to_list(value.tolist() if hasattr(value, "tolist") else value)),
    AfterValidator(tuple),
]

_PER_SOURCE = "With several sources, one value for all or a list with one for each."


@settings_model
class AnnotationSettings:
    """What every dataset that reads annotations takes, and `build` too."""

    images: Directories = setting(
        None,
        "The directory that image names start from, or a zip, a tar, or a glob or list of shards, "
        "as a path or a URL. By default, the directory of the annotations or the one that their "
        f"format puts beside it. {_PER_SOURCE}",
    )
    storage_options: OptionalStorageOptions = setting(
        None,
        "Keywords for fsspec, such as credentials, for every URL. They are never shown or saved.",
    )
    masks: Directories = setting(
        None,
        f"OpenPose JSON's mask directory; by default `mask2014` beside it. {_PER_SOURCE}",
    )
    split: Splits = setting(
        None,
        f"The split of a YOLO data.yaml; by default, the phase's name. {_PER_SOURCE}",
    )
    exif: bool = setting(True, "Whether photographs are rotated by their EXIF orientation.")
    validation: Validation | None = setting(
        None,
        "What to do with the records that OpenPose JSON marks `isValidation`. By default training "
        "leaves their images out, and the other phases take only them.",
    )
    val_fraction: Annotated[float, Field(ge=0, lt=1)] | None = setting(
        None,
        "The fraction of the images that training excludes and the other phases use. Image names "
        "determine the split, so it is the same on any machine. With 0, all images are used.",
    )
    val_group: Literal["auto", "image", "video"] = setting(
        "auto",
        "What `val_fraction` keeps in one split. `auto`: Roboflow's copies of a photograph, "
        "identical files and blocks of 10 video frames. `video`: whole videos. `image`: nothing.",
    )
    val_images: ImageList | None = setting(
        None,
        "Instead of `val_fraction`, the images to hold out: a list of names, or a text file with "
        "one on each line. A name is any unambiguous end of the path; a frame is `video.mp4/12`.",
    )
    class_by: Literal["category", "identity"] = setting(
        "category",
        "`identity` makes DeepLabCut's individuals or SLEAP's tracks the classes, sorted by name. "
        "It requires targets that have classes, such as CenterNet's.",
    )
    rename: Renames = setting(
        None,
        f"New joint names, such as `{{'snout': 'nose'}}`, to match sources. {_PER_SOURCE}",
    )
    source_weights: Weights | None = setting(
        None,
        "Each source's fraction of a training epoch; smaller sources are repeated to reach it. "
        "By default every sample is used once.",
    )

    def broadcast_to_sources(self, source: AnnotationsLike) -> list[tuple[Any, ...]]:
        """Each source with its own `images`, `masks`, `split` and `rename`."""
        if self.val_images and self.val_fraction is not None:
            raise ConfigError("val_images and val_fraction both define the split; remove one")
        if self.val_group != "auto" and self.val_fraction is None:
            raise ConfigError(f"val_group: {self.val_group!r} requires val_fraction; set that too")
        columns = [sources := to_list(source)]
        for key in ("images", "masks", "split", "rename"):
            values = to_list(getattr(self, key))
            if len(values) not in (1, len(sources)) and all(map(is_archive, values)):
                values = [tuple(values)]  # shards, for every source
            if len(values) not in (1, len(sources)):
                raise ConfigError(
                    f"{key}: got {len(values)} for {len(sources)} sources; pass one for all, or "
                    "one for each with - (None) for the default"
                )
            columns.append(values * (len(sources) // len(values)))
        if self.source_weights and len(self.source_weights) != len(sources):
            raise ConfigError(
                f"source_weights: got {len(self.source_weights)} for {len(sources)} sources; "
                "pass one for each"
            )
        locations = [item for column in columns[:3] for value in column for item in to_list(value)]
        validate_options_apply(self.storage_options, locations)
        return list(zip(*columns, strict=True))
