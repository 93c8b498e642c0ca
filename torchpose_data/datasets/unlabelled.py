"""Images with no labels, prepared for a trained network."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from pydantic import SkipValidation
from torch import Tensor

from ..annotations.settings import OptionalStorageOptions
from ..core.errors import ConfigError
from ..core.rng import Rng
from ..core.settings.model import required, setting, settings_model
from ..core.settings.validation import build_settings, takes_settings, to_builtin_containers
from ..loading.batching import SamplePlan
from ..sources.base import Record
from ..sources.detections import DetectionSettings
from ..sources.unlabelled import BoxesInImages, UnlabelledImages
from .description import Description, get_recipe
from .pose import PoseDataset
from .settings import SourceSettings


@settings_model
class ImageDatasetSettings(DetectionSettings):
    source: Any = required(
        "A directory, an image file, a video, an RGB or grey array of bytes, or a list of these. A "
        "directory is read with its subdirectories, in natural order: frame2 comes before frame10.",
        kw_only=False,
    )
    like: Annotated[PoseDataset | Description, SkipValidation] = required(
        "The dataset that the network was trained on, or its `describe()`.", kw_only=False
    )
    boxes: Any = setting(
        None,
        "For a top-down network: COCO results, as a list or a file, or for each image an array of "
        "(N, 4) x, y, width and height, or (N, 5) with scores. By default each image is one box.",
    )
    storage_options: OptionalStorageOptions = setting(
        None, "Keywords for fsspec, such as credentials, if `source` is a URL."
    )


class _BareData:
    """Replaces a sample's named tuple: with no targets, a sample is just its tensor."""

    _fields = ("data",)

    def __new__(cls, data: Tensor) -> Any:
        return data


class ImageDataset(PoseDataset):
    """Images or a video with no annotations, prepared exactly as the test phase of `like` does.

    The decoders, `flip_back` and `coco_results` take it in place of `like`. `meta.image_id` counts
    images and frames from 0; if all files are named by numbers, as COCO's are, it is that number.

    Returns:
        From indexing, `(data, meta)`: the (C, H, W) float32 input and its `Meta`, or for top-down
        its `InstanceMeta`. `where(index)` gives the sample's file and frame.

    Example:
        >>> like = tpd.CPMDataset("demo/train.json", crop_size=128).describe()
        >>> data, meta = tpd.ImageDataset([np.zeros((60, 80, 3), np.uint8)], like=like)[0]
        >>> data.shape
        torch.Size([3, 128, 128])
    """

    settings_model = ImageDatasetSettings
    repr_settings = ()

    @takes_settings(ImageDatasetSettings)
    def __init__(self, settings: ImageDatasetSettings) -> None:
        crop, codec, skeleton, categories, pixels, statistics = get_recipe(settings.like)
        self.label_statistics = statistics
        images = UnlabelledImages(settings.source, skeleton, categories, settings.storage_options)
        boxes = settings.boxes
        self._has_boxes = boxes is not None
        source = BoxesInImages(images, boxes, settings.min_box_score) if self._has_boxes else images
        # memory_limit_gb=0: each image is read once, or for consecutive boxes, so none is cached.
        pose_settings = build_settings(
            SourceSettings, source, phase="test", meta=True, memory_limit_gb=0, **pixels
        )
        self._assemble(pose_settings, source, crop, codec)
        self.sample_type = _BareData
        if self._has_boxes and not self.crop.per_instance:
            raise ConfigError(f"boxes: {type(crop).__name__} does not follow boxes; remove them")

    def _read_record(self, index: int) -> Record:
        record = super()._read_record(index)
        if self._has_boxes:
            return record
        boxes = np.array([[0, 0, *record.size[::-1]]], float)
        return record._replace(instances=record.instances._replace(boxes=boxes))

    def _plan_sample(self, index: int, rng: Rng, overrides: dict[str, Any] | None) -> SamplePlan:
        sample = super()._plan_sample(index, rng, overrides)
        sample.fields = {"data": sample.fields["data"]}
        return sample


def as_dataset(dataset: PoseDataset | Description) -> PoseDataset:
    """For a description, a dataset that decodes as the described one; anything else as it is."""
    if not isinstance(dataset, Mapping):
        return dataset
    try:
        return _open_description(json.dumps(to_builtin_containers(dataset)))
    except TypeError as error:
        raise ConfigError(f"description: {error}; give what dataset.describe() returned") from None


@lru_cache(8)
def _open_description(text: str) -> ImageDataset:
    dataset = ImageDataset([np.zeros((1, 1), np.uint8)], like=json.loads(text))
    dataset.items = dataset.items[:0]  # that image was only a placeholder
    return dataset
