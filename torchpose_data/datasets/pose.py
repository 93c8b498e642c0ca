"""`PoseDataset`: a source's records, cropped by a crop and encoded by a codec.

`_plan_sample` runs the source and the crop for one sample; `_plan_targets` runs the codec for a
batch. `loading/batching.py` calls both, and passes the resulting `BatchPlan` to a renderer.
Indexing, `replay` and `inspect` are inherited from `PlannedDataset`, in `loading/dataset.py`.
"""

import copy
import math
from collections.abc import Sequence
from functools import cached_property, partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import torch

from ..annotations.weights import count_source_samples, get_weighted_rows
from ..codecs.base import Codec
from ..codecs.instances import InstanceBatch, swap_classes, transform_instances, transform_tiles
from ..codecs.openpose import OpenPoseCodec
from ..core.errors import ConfigError, DataError
from ..core.limits import MAX_SAMPLE_VALUES
from ..core.rng import Rng
from ..core.settings.model import required, settings_model
from ..core.settings.validation import takes_settings
from ..core.settings.warning import warn
from ..crops.base import Crop, CropContext
from ..images.reader import ImageReader
from ..loading.batching import SamplePlan
from ..loading.buffers import allocate_array
from ..loading.source_sampler import SourceSampler
from ..rendering.cpu.layers import render_mask
from ..rendering.plan import FinishedArray, Target
from ..samples import Field, InstanceMeta, Meta, get_sample_type
from ..skeleton.extra_limbs import add_extra_limbs
from ..skeleton.symmetry import are_only_numbered, find_class_flip_indices
from ..sources.base import Record, Source
from ..sources.custom import SourceImages
from ..sources.validation import validate_record
from .base import BaseDataset, apply_overrides
from .description import LabelStatistics, compute_label_statistics, get_recipe, serialize_recipe
from .factory import get_training_white_level, open_source
from .settings import SourceSettings


@settings_model
class PoseSettings(SourceSettings):
    crop: Crop = required("What one sample is, and its matrix.", kw_only=False)
    codec: Codec = required("Which targets a sample has.", kw_only=False)


class PoseDataset[SampleType](BaseDataset[SampleType]):
    """Samples from any source, crop and codec. The named datasets are presets of it.

    Returns:
        From indexing, a named tuple: `data` (3, H, W) float32, then the codec's targets.

    Attributes:
        source, crop, codec: the dataset's copies of its parts.
        skeleton: the joints of the targets, in order; None if there are none.
        fields: the shape and type of each tensor of a sample, by name.

    Example:
        >>> crop, codec = tpd.WholeImageCrop(crop_size=128), tpd.OpenPoseCodec()
        >>> tpd.PoseDataset("demo/train.json", crop, codec)[0].label.shape
        torch.Size([114, 16, 16])
    """

    settings_model: ClassVar[Any] = PoseSettings
    repr_settings: ClassVar[tuple[str, ...]] = ("crop", "codec")
    skeleton: Any

    @takes_settings(PoseSettings)
    def __init__(self, settings: PoseSettings) -> None:
        codec = settings.codec
        source = open_source(settings, keypoints=codec.needs_joints, neck=codec.adds_neck)
        if isinstance(codec, OpenPoseCodec) and source.skeleton:
            source = copy.copy(source)
            source.skeleton = add_extra_limbs(source.skeleton)
        self._assemble(settings, source, settings.crop, codec)

    def _assemble(self, settings: Any, source: Source, crop: Crop, codec: Codec) -> None:
        """Make this the dataset of three parts. A preset calls it instead of `__init__`."""
        if getattr(settings, "class_by", None) == "identity" and not codec.encodes_classes:
            raise ConfigError(
                f"class_by: the targets of {type(codec).__name__} have no classes, so they cannot "
                "hold identities; set it for a CenterNetDataset, which can also be the detector "
                "of a top-down network"
            )
        self.settings = settings
        self.source = source
        self.skeleton = source.skeleton
        self.class_names = source.class_names
        self.category_ids = source.category_ids
        self.annotations = source.annotations
        exif = getattr(settings, "exif", True)  # an LMDB's dataset has no such setting
        custom_images = () if source.is_validated else SourceImages(source)
        self.pictures = ImageReader(settings, exif, source.images, source.sizes, custom_images)
        if settings.phase != "train":
            self.pictures.follow_training(partial(get_training_white_level, settings))
        self.crop = self._bind_crop(crop, codec)
        self.codec = codec.bound(source, self.crop.size)
        self._max_image_count = self.crop.max_image_count
        self.codec.reserve_instances(source, self._max_image_count)
        self.codec.has_partners = crop.has_partners
        self._can_draw_partners = crop.has_partners and settings.phase == "train"
        if codec.swaps_sides:
            self.codec.class_flip_indices = find_class_flip_indices(list(self.class_names))
        self._set_input_format(self.codec.pixel_format, is_8_bit=not self.codec.extra_channels)
        self.fields = self._get_fields(self.crop.size)
        self.sample_type = get_sample_type(tuple(self.fields))
        class_channels = () if self.codec.needs_joints else self.class_names
        self.channel_order = (*self.codec.part_names(), *class_channels)
        stored_pairs, _, self._flip_indices = self.codec.joint_indices()
        # By flip (0 or 1) and target joint: the two stored joints whose midpoint it is.
        self._joint_sources = np.stack([stored_pairs, stored_pairs[self._flip_indices]])
        self.items = self._select_items()

    def _bind_crop(self, crop: Crop, codec: Codec) -> Crop:
        settings = self.settings
        swaps_sides = settings.phase == "train" and crop.flip_prob and codec.swaps_sides
        allows_flips = not swaps_sides or _can_swap_sides(self.source, bool(settings.skeleton))
        return crop.bound(
            CropContext(
                self.source, settings.phase, settings.resample, allows_flips, codec.aligns_corners
            )
        )

    def _get_augmentation_keys(self) -> list[str]:
        return [*super()._get_augmentation_keys(), *self.crop.get_augmentation_keys()]

    def _replace_augmentation(self, changes: dict[str, Any]) -> Self:
        dataset = super()._replace_augmentation(changes)
        crop_keys = self.crop.get_augmentation_keys()
        if crop_changes := {key: changes[key] for key in changes if key in crop_keys}:
            dataset.crop = self._bind_crop(self.crop.replace_settings(crop_changes), self.codec)
        if dataset.crop.max_image_count > self._max_image_count:
            self.codec.validate_image_count(self.source, dataset.crop.max_image_count)
        return dataset

    def _select_items(self) -> np.ndarray:
        """(samples, 2): each one's record and main instance."""
        source = self.source
        items = np.asarray(self.crop.items(source), np.int64)
        if not len(items) and not source.may_be_empty:
            missing = "instance with a labelled joint" if len(source) else "image"
            raise DataError(f"{source!r}: gives no samples, since it has no {missing}")
        if self.settings.phase != "train":
            return items
        if (annotations := source.annotations) is not None and not len(annotations.boxes):
            raise DataError(
                f"{annotations.source}: has no annotations to train on; export it with them"
            )
        weights = getattr(self.settings, "source_weights", None)  # an LMDB's dataset has neither
        if (epoch_size := getattr(self.settings, "epoch_size", None)) is None and not weights:
            return items
        sources = self._get_item_sources(items)
        if epoch_size is None:
            return items[get_weighted_rows(sources, weights)]
        sources = sources if weights else np.zeros_like(sources)
        count_source_samples(sources, len(weights or [1]))
        self._source_sampler = SourceSampler(sources, weights or [1], epoch_size)
        return items[self._source_sampler.rows]

    def _get_item_sources(self, items: np.ndarray) -> np.ndarray:
        if self.annotations is None or self.annotations.parts is None:
            return np.zeros(items.shape[:-1], np.int64)
        return self.annotations.parts[self.source.image_numbers()[items[..., 0]]]

    def __len__(self) -> int:
        return self._source_sampler.size if self._source_sampler else len(self.items)

    def get_source_index(self, index: Any) -> Any:
        """The position in `source=[a, b, ...]` of the source that a sample comes from.

        Args:
            index: a sample's index, or a batch's `meta.index`.

        Returns:
            An int for an int; otherwise an int64 tensor of the same shape, on the same device.

        Example:
            >>> dataset = tpd.TopDownDataset(["demo/train.json", "demo/val.json"])
            >>> dataset.get_source_index(len(dataset) - 1)
            1
        """
        if isinstance(index, Integral):
            return int(self._get_item_sources(self.items[self._normalize_index(int(index))]))
        index = torch.as_tensor(index)
        sources = self._get_item_sources(self.items[index.cpu().numpy()])
        return torch.as_tensor(sources, dtype=torch.int64, device=index.device)

    @property
    def source_name(self) -> str:
        return repr(self.source)

    @cached_property
    def label_statistics(self) -> LabelStatistics:
        return compute_label_statistics(self)

    @property
    def flipped_joints(self) -> np.ndarray:
        return self._flip_indices

    def where(self, index: int) -> str:
        return self.source.where(self.items.item(index, 0))

    def identity(self, index: int) -> bytes:
        record, instance = self.items[index].tolist()
        return self.source.identity(record) + (b"%d" % instance if instance else b"")

    def label_digest(self) -> bytes:
        return self.source.label_digest()

    def source_image(self, index: int) -> np.ndarray:
        record = self._read_record(self._normalize_index(index))
        image = record.opened_image or self.pictures.open(record.image, record.size)
        return np.array(image.pixels(), order="C")

    def describe(self) -> dict[str, Any]:
        """What inference needs of this dataset, to keep beside a checkpoint.

        `ImageDataset`, the decoders, `flip_back` and `coco_results` take it instead of the dataset.

        Returns:
            Builtin values with no paths: the crop, the codec, the skeleton, the classes and the
            scaling of pixels. JSON and `torch.load(weights_only=True)` can hold them.

        Example:
            >>> tpd.TopDownDataset("demo/train.json").describe()["codec"]["name"]
            'udp'
        """
        return serialize_recipe(get_recipe(self))

    def _prefetch(self, indices: list[int]) -> None:
        self.source.prefetch([self.items.item(index, 0) for index in indices])

    def _read_record(self, index: int) -> Record:
        """The sample's record, with its size known and its main instance first."""
        record_index, main = self.items[index].tolist()
        record = self.source.record(record_index)
        has_boxes = record.instances.boxes is not None
        if not self.source.is_validated:
            record = validate_record(record, record_index, self.source, self.pictures)
        elif record.size is None:
            image = self.pictures.open(record.image)
            record = record._replace(size=image.layout[:2], opened_image=image)
        if main:
            order = [main, *range(main), *range(main + 1, len(record.instances.joints))]
            record = record._replace(instances=record.instances.take(np.array(order)))
        if self.codec.label_origin and not record.origin:
            record = record._replace(origin=self.codec.label_origin)
        return self.crop.prepared(record, record_index, main, has_boxes)

    def _read_partner(self, index: int) -> Record:
        if not 0 <= index < len(self.items):
            raise ConfigError(f"partners must be from 0 to {len(self.items) - 1}; got {index}")
        try:
            return self._read_record(index)
        except DataError as error:
            raise DataError(f"its partner, {self.where(index)}: {error}") from None

    def _plan_sample(self, index: int, rng: Rng, overrides: dict[str, Any] | None) -> SamplePlan:
        record = self._read_record(index)
        crop = self.crop
        if overrides is None and self.settings.phase == "train":
            params = crop.params(record, rng)
        else:
            params = apply_overrides(overrides, crop.params(record, None))
        if crop.has_partners:
            partners = map(self._read_partner, crop.get_partner_indices(params))
            view = crop.compose_view([record, *partners], params)
        else:
            view = crop.view(record, params)
        if self.source.is_on_disk:
            layer = view.layers[0]
            _, top, _, bottom = layer.matrix.get_source_window(view.size, record.size, 4)
            rows = (0, record.size[0]) if layer.preprocess else (top, bottom)
            self.source.prefetch_rows(self.items.item(index, 0), *rows)
        fields = self.fields if view.size == crop.size else self._get_fields(view.size)
        return SamplePlan(index, record, params, view, fields)

    def _plan_targets(self, samples: Sequence[SamplePlan]) -> list[Target]:
        codec = self.codec
        has_targets = len(samples[0].fields) > 1  # an ImageDataset has only "data"
        if not (has_targets or codec.extra_channels):
            return []
        if samples[0].view.size != codec.size:
            codec = copy.copy(codec)
            codec.size = samples[0].view.size
        batch = self.transform_instances(samples, codec.encodes_cells)
        targets = codec.plan_extra_channels(batch, self.painter.normalization.shape[1])
        if not has_targets:
            return targets
        if type(codec).encode is Codec.encode:  # not overridden, so the renderer draws the targets
            return targets + codec.plan_targets(batch)
        return targets + self._encode_samples(codec, samples, batch)

    def _encode_samples(
        self, codec: Codec, samples: Sequence[SamplePlan], batch: InstanceBatch
    ) -> list[Target]:
        """Call a custom `encode` for each sample."""
        count = len(samples)
        arrays = {
            name: allocate_array((count, *field.shape), np.dtype(field.dtype), outgoing=count > 1)
            for name, field in list(samples[0].fields.items())[1:]
        }
        for row, sample in enumerate(samples):
            write_mask = partial(render_mask, sample.view.layers, self.pictures)
            out = {name: array[row, ...] for name, array in arrays.items()}
            try:
                codec.encode(batch.get_sample(row), write_mask, out)
            except DataError as error:
                raise self.locate_error(sample.index, error) from None
        return [FinishedArray(name, array) for name, array in arrays.items()]

    def transform_instances(
        self, samples: Sequence[SamplePlan], in_cells: bool = False
    ) -> InstanceBatch:
        """The samples' instances in the skeleton's order, in input pixels or the codec's cells."""
        codec = self.codec
        views = [sample.view for sample in samples]
        to_cells = codec.cell_matrix if in_cells else None
        if views[0].tiles:
            batch = transform_tiles(views, self._joint_sources, to_cells, codec.uses_boxes)
        else:
            instances = [sample.record.instances for sample in samples]
            batch = InstanceBatch.concatenate(instances, codec.uses_boxes)
            batch = transform_instances(batch, views, self._joint_sources, to_cells)
        flip_indices = codec.class_flip_indices
        return batch if flip_indices is None else swap_classes(batch, views, flip_indices)

    def _get_fields(self, size: tuple[int, int]) -> dict[str, Field]:
        targets = self.codec.fields(self.skeleton, size)
        for name in targets:
            if name == "data" or not name.isidentifier() or name.startswith("_"):
                raise ConfigError(
                    "codec: a target name must be an identifier other than 'data', without a "
                    f"leading underscore; got {name!r}"
                )
        dtype = np.dtype(self.settings.data_dtype).type
        channel_count = self.painter.normalization.shape[1] + self.codec.extra_channels
        fields = {"data": Field((channel_count, *size), dtype, may_halve=True), **targets}
        for shape, _, _ in fields.values():
            if math.prod(map(float, shape)) > MAX_SAMPLE_VALUES:
                raise ConfigError(
                    f"a sample would hold a tensor of {' x '.join(map(str, shape))}, past the "
                    f"limit of {MAX_SAMPLE_VALUES:,} values; use a smaller crop or a larger stride"
                )
        return fields

    def _get_objects(self, sample: SamplePlan) -> tuple[np.ndarray, np.ndarray]:
        joints, boxes, _, _ = self.transform_instances([sample])
        joints[..., 2] = joints[..., 2] > 0
        return joints, np.zeros((0, 4)) if boxes is None else boxes

    def _get_meta(self, sample: SamplePlan) -> Meta | InstanceMeta:
        meta = super()._get_meta(sample)
        if not self.crop.is_top_down:
            return meta
        record_index, main = self.items[sample.index].tolist()
        instance_id = self.source.instance_id(record_index, main)
        return InstanceMeta(*meta[:3], instance_id, self.source.box_score(record_index))


def _can_swap_sides(source: Source, has_explicit_skeleton: bool) -> bool:
    """Whether the mirror pairs are known. Without them, a flip would mislabel the sides."""
    if (skeleton := source.skeleton) is None:
        return True
    if source.annotations is None:
        is_unknown = are_only_numbered(skeleton.joints)
    else:
        layout = source.annotations.layout
        is_unknown = layout.sides_unknown or are_only_numbered(layout.names or ())
    if has_explicit_skeleton or skeleton.mirror is not None or not is_unknown:
        skeleton.require_flippable()
        return True
    warn(
        f"{source!r}: nothing is flipped, since it does not say which joints swap "
        "sides; name them (in YOLO, `kpt_names` or `flip_idx`), pass skeleton=, or turn flips off"
    )
    return False
