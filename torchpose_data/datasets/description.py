"""What inference needs of a dataset, and the same as builtin values to keep beside a checkpoint."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..codecs.base import Codec
from ..codecs.centernet import CenterNetCodec
from ..codecs.cpm import SinglePersonCPMCodec
from ..codecs.heatmap import HeatmapCodec
from ..codecs.instance_list import InstanceCodec
from ..codecs.openpose import OpenPoseCodec
from ..codecs.top_down import CoordinateCodec, DarkCodec, MSRACodec, SimCCCodec, UDPCodec
from ..core.errors import ConfigError, suggest_name
from ..core.settings.model import get_keys
from ..crops.base import Crop
from ..crops.box import BoxCrop
from ..crops.mosaic import MosaicCrop
from ..crops.person import PersonCrop
from ..crops.square import SquareCrop
from ..crops.whole import WholeImageCrop
from ..skeleton.file_format import load_skeleton, serialize_skeleton
from ..skeleton.model import Skeleton
from ..sources.base import Category, get_categories

Description = Mapping[str, Any]

_VERSION = 1
# Saved descriptions hold these names, so they must stay even if a class is renamed.
_CROPS: dict[str, type[Crop]] = {
    "box": BoxCrop,
    "mosaic": MosaicCrop,
    "person": PersonCrop,
    "square": SquareCrop,
    "whole_image": WholeImageCrop,
}
CODECS: dict[str, type[Codec]] = {
    "centernet": CenterNetCodec,
    "coordinates": CoordinateCodec,
    "dark": DarkCodec,
    "heatmap": HeatmapCodec,
    "instances": InstanceCodec,
    "msra": MSRACodec,
    "openpose": OpenPoseCodec,
    "simcc": SimCCCodec,
    "single_person_cpm": SinglePersonCPMCodec,
    "udp": UDPCodec,
}
_TABLE_KEYS = ("aug_way", "aug_table_dir")  # they name files, which only training reads


class LabelStatistics(msgspec.Struct, frozen=True):
    """What prediction needs to know about the labels. The defaults mean that it is unknown."""

    max_instances: int | None = None  # in one image
    has_identities: bool = False  # whether each class is one individual
    has_derived_boxes: bool = False  # whether boxes are the extent of the joints
    scale_range: tuple[float, float] | None = None  # if each image is scaled to fit the input


class Recipe(NamedTuple):
    """How a dataset prepares an image, and what its network's outputs mean."""

    crop: Crop
    codec: Codec
    skeleton: Skeleton | None
    categories: list[Category]
    pixels: dict[str, Any]  # settings
    statistics: LabelStatistics


class _Pixels(msgspec.Struct, forbid_unknown_fields=True):
    resample: str
    color: str
    pixel_mean: list[float] | None
    pixel_std: list[float] | None
    exif: bool
    white_level: float | None
    data_dtype: str = "float32"


class _Part(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    settings: dict[str, Any]


class _Layout(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    crop: _Part
    codec: _Part
    skeleton: dict[str, Any] | None
    classes: list[Category]
    pixels: _Pixels
    statistics: LabelStatistics = LabelStatistics()


def compute_label_statistics(dataset: Any) -> LabelStatistics:
    if not (annotations := dataset.annotations):
        return LabelStatistics()
    crop = dataset.crop
    scale_range = None
    is_fitted = isinstance(crop, PersonCrop | WholeImageCrop | MosaicCrop)
    if is_fitted and getattr(crop.settings, "scale_by", "image") == "image":
        scales = np.divide(crop.size, annotations.sizes).min(1)
        scale_range = float(scales.min()), float(scales.max())
    return LabelStatistics(
        int(np.diff(annotations.starts).max()),
        getattr(dataset.settings, "class_by", None) == "identity",
        annotations.derived_boxes is not None and bool(annotations.derived_boxes.all()),
        scale_range,
    )


def get_recipe(like: Any) -> Recipe:
    """The recipe of a dataset, or of its description."""
    if isinstance(like, Mapping):
        return _parse_description(like)
    if not hasattr(like, "codec"):
        raise ConfigError(
            f"like: got a {type(like).__name__}; give the pose dataset that the network was "
            "trained on (of a Subset or a loader, its `.dataset`), or its describe()"
        )
    settings = like.settings
    for key in ("meanfile", "segmentation"):
        if getattr(settings, key, None):
            raise ConfigError(
                f"{key}: belongs to the training images, so new images cannot be prepared in the "
                "same way; list them for a HeatmapDataset of phase='test', with their own"
            )
    keys = "resample", "pixel_mean", "pixel_std", "data_dtype"
    pixels = {key: getattr(settings, key) for key in keys}
    pixels |= {"color": like.painter.color, "exif": getattr(settings, "exif", True)}
    pixels["white_level"] = like.pictures.white_level
    categories = get_categories(like.source)
    return Recipe(like.crop, like.codec, like.skeleton, categories, pixels, like.label_statistics)


def serialize_recipe(recipe: Recipe) -> dict[str, Any]:
    """The builtin values that `get_recipe` turns back into `recipe`."""
    values = {
        "version": _VERSION,
        "crop": _serialize_part(recipe.crop, _CROPS),
        "codec": _serialize_part(recipe.codec, CODECS),
        "skeleton": recipe.skeleton and serialize_skeleton(recipe.skeleton),
        "classes": [category._asdict() for category in recipe.categories],
        "pixels": recipe.pixels,
        "statistics": msgspec.structs.asdict(recipe.statistics),
    }
    result: dict[str, Any] = json.loads(json.dumps(values, default=lambda number: number.item()))
    return result


def _serialize_part(part: Crop | Codec, registry: Mapping[str, type]) -> dict[str, Any]:
    for name, part_class in registry.items():
        if type(part) is part_class:
            keys = [key for key in get_keys(part.settings_model) if key not in _TABLE_KEYS]
            return {"name": name, "settings": {key: getattr(part.settings, key) for key in keys}}
    raise ConfigError(
        f"{type(part).__name__} is custom code, which builtin values cannot describe; give the "
        "dataset itself to ImageDataset, as `like`, and to the decoders"
    )


def _parse_description(description: Description) -> Recipe:
    version = description.get("version")
    if isinstance(version, int) and version > _VERSION:
        raise ConfigError(
            f"description: has version {version}, but this release reads version {_VERSION}; "
            "upgrade torchpose-data"
        )
    try:
        classes = [Category(**category) for category in description.get("classes", ())]
        layout = msgspec.convert({**description, "classes": classes}, _Layout)
    except (msgspec.ValidationError, TypeError) as error:
        raise ConfigError(f"description: {error}; give what dataset.describe() returned") from None
    skeleton = None if layout.skeleton is None else load_skeleton(layout.skeleton)
    stored = range(len(skeleton.stored) if skeleton else 0)
    if not layout.classes or any(
        k not in stored for category in layout.classes for k in category.joints
    ):
        raise ConfigError("description: its classes do not fit its skeleton; describe it again")
    crop = _build_part("crop", layout.crop, _CROPS)
    codec = _build_part("codec", layout.codec, CODECS)
    pixels = msgspec.structs.asdict(layout.pixels)
    return Recipe(crop, codec, skeleton, layout.classes, pixels, layout.statistics)


def _build_part(key: str, part: _Part, registry: Mapping[str, type]) -> Any:
    if part.name not in registry:
        raise ConfigError(
            f"description: there is no {key} {part.name!r:.80}; {suggest_name(part.name, registry)}"
        )
    return registry[part.name](**part.settings)
