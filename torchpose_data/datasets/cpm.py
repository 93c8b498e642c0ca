"""The CPMData layers of OpenPose and of Convolutional Pose Machines, on an LMDB or annotations."""

import copy
import dataclasses
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import Tensor

from ..annotations.detection import is_database
from ..annotations.model import Annotations
from ..annotations.pose_records import UNIT_HEIGHT, MainPersonThresholds, PoseRecords
from ..caffe.formats.cpm_record import MAX_OTHER_PEOPLE, Metadata, get_stored_size
from ..caffe.sources.lmdb import PersonDatabase
from ..codecs.base import validate_stride
from ..codecs.cpm import CPMCodec, CPMCodecSettings, SinglePersonCodecSettings, SinglePersonCPMCodec
from ..codecs.openpose import CPMLabel, OpenPoseCodec
from ..core.errors import ConfigError, DataError
from ..core.limits import MAX_JOINTS
from ..core.settings.model import (
    FilePath,
    Side,
    Size,
    required,
    set_derived,
    setting,
    settings_model,
)
from ..core.settings.validation import takes_settings
from ..core.settings.warning import warn
from ..crops.base import LABELS_DESCRIPTION, Labels
from ..crops.person import PersonCrop, PersonSettings, apply_scale_defaults
from ..images.reader import DecodedImage
from ..rendering.cpu.layers import pad_image
from ..rendering.plan import LazyMask
from ..samples import Sample
from ..skeleton.extra_limbs import add_extra_limbs
from ..skeleton.model import Skeleton
from ..skeleton.presets import (
    COCO,
    MPII,
    OPENPOSE_PRESETS,
    get_stored_skeleton,
    is_openpose_skeleton,
)
from ..sources.annotated import AnnotatedPeople
from ..sources.base import Record, Source
from .factory import (
    open_phase_annotations,
    open_source,
    reject_annotation_settings,
    reject_settings,
)
from .pose import PoseDataset
from .settings import SkeletonSettings, SourceSettings


@settings_model
class CPMLayerSettings(CPMCodecSettings, PersonSettings, SkeletonSettings):
    labels: Labels | None = setting(  # type: ignore[assignment]
        None,
        f'{LABELS_DESCRIPTION} By default, "caffe" for an LMDB of a body that Caffe knows, and '
        'otherwise "corrected".',
    )
    crop_size: Size | None = setting(  # type: ignore[assignment]
        None, "The input's (height, width), or one number for both; by default 368."
    )
    crop_size_x: Side | None = setting(None, "Caffe's name for the input's width.")
    crop_size_y: Side | None = setting(None, "Caffe's name for the input's height.")
    num_parts: Annotated[int, Field(ge=1)] | None = setting(
        None,
        "Caffe's count of target channels. For an LMDB, it selects a built-in skeleton. If it "
        "equals joints + 2 x limbs of the skeleton, no extra limbs are added.",
    )
    np_in_lmdb: Annotated[int, Field(ge=1, le=MAX_JOINTS)] | None = setting(
        None, "The joints stored for each person; by default, the skeleton's."
    )
    visualize: bool = setting(False, "Rejected; use `torchpose-data preview`.")

    def __post_init__(self) -> None:
        sides = self.crop_size_y, self.crop_size_x
        size: Any = self.crop_size or tuple(side or UNIT_HEIGHT for side in sides)
        if any(side not in (None, value) for side, value in zip(sides, size, strict=True)):
            raise ConfigError("crop_size disagrees with crop_size_x and crop_size_y; set only one")
        set_derived(self, crop_size=size, crop_size_y=size[0], crop_size_x=size[1])
        validate_stride(self.stride, size)
        if self.visualize:
            raise ConfigError("visualize: remove it, and run `torchpose-data preview` instead")


@settings_model
class CPMLmdbSettings(CPMLayerSettings):
    source: FilePath = required("The LMDB's directory, or its `data.mdb`.", kw_only=False)


@settings_model
class CPMSettings(CPMLayerSettings, SourceSettings):
    min_joints: Annotated[int, Field(ge=1)] | None = setting(
        None, "The labelled joints that an instance needs to get a sample: 5 for a body, else 1."
    )
    min_area: Annotated[float, Field(ge=0)] | None = setting(
        None, "The area in pixels that it needs: 1024 for a body, else 0."
    )
    min_separation: Annotated[float, Field(ge=0)] | None = setting(
        None,
        "The distance that it needs from an earlier sample of its image, in that one's longer box "
        "sides: 0.3 for a body, else 0.",
    )
    background: bool = setting(
        False, "In training, also give a sample of each image that has no instance."
    )


@settings_model
class SinglePersonSettings(CPMSettings, SinglePersonCodecSettings):  # type: ignore[misc]
    """The single-person layer has all of OpenPose's settings, and those of its centre map."""


# These settings select the instances that get a sample.
_SELECTION_KEYS = (*MainPersonThresholds._fields, "background")


class CPMDatasetBase(PoseDataset[Sample | Any]):
    """Base class of the OpenPose and single-person datasets: a crop around one person."""

    repr_settings = ("stride", "scale_by", "labels")

    def _assemble_person_crop(
        self,
        settings: CPMLayerSettings,
        source: Source,
        codec: type[CPMCodec],
        labels: Labels,
        test_view: str,
    ) -> None:
        """`labels` is the default for that setting; `test_view` is `PersonCrop`'s."""
        self.labels = settings.labels or labels
        settings = dataclasses.replace(settings, labels=self.labels)
        crop = PersonCrop.from_settings(settings, test_view=test_view)
        self._assemble(settings, source, crop, codec.from_settings(settings))

    def _read_record(self, index: int) -> Record:
        """An LMDB pads an image that is too small for its metadata. That moves the centre of
        rotation, so with `labels="caffe"` annotated images are padded too.
        """
        record = super()._read_record(index)
        if self.annotations is None or self.labels != "caffe" or not self.crop.per_instance:
            return record
        metadata: Any = record.metadata
        size = get_stored_size(metadata)
        if size == record.size or len(metadata.joints) > 1 + MAX_OTHER_PEOPLE:
            return record
        mask = record.mask and record.mask.read()
        mask = np.full(record.size, 255, np.uint8) if mask is None else mask
        padded_mask = pad_image(mask[..., None], size, 0)[..., 0]
        pixels = self.pictures.open(record.image, record.size).pixels()
        image = DecodedImage(pad_image(pixels, size, self.crop.fill))
        return record._replace(opened_image=image, size=size, mask=LazyMask(lambda: padded_mask))


class OpenPoseDatasetBase(CPMDatasetBase):
    """Base class of OpenPose's datasets, from an LMDB or from annotations."""

    codec: OpenPoseCodec

    def split_label(self, label: Tensor) -> CPMLabel:
        """Named views of the channels of one label or a batch; a tensor or an array."""
        return self.codec.split_label(label)

    @property
    def num_parts(self) -> int:
        """Caffe's count of target channels: joints + 2 x limbs."""
        return int(self.skeleton.num_parts)


class CPMLmdbDataset(OpenPoseDatasetBase):
    """OpenPose's samples from its LMDB, as in Caffe's CPMData layer.

    A sample is a crop around one person, with targets for everyone in it. Its draws are `scale`,
    `degrees`, `offset` and `flip`. The test phase gives each record whole: at its own size, as in
    Caffe, or fitted to the crop with `scale_by="image"`.

    Returns:
        From indexing, a `Sample`: `data` (3, H, W), BGR as (pixel - 128) / 256, and `label`
        (2 (num_parts + 1), H // stride, W // stride), whose channels `split_label` names.

    Example:
        >>> tpd.CPMLmdbDataset("demo/lmdb", stride=8)[0].label.shape
        torch.Size([114, 46, 46])
    """

    settings_model = CPMLmdbSettings
    caffe_layer = "CPMData"
    source: PersonDatabase

    @takes_settings(CPMLmdbSettings)
    def __init__(self, settings: CPMLmdbSettings) -> None:
        source = PersonDatabase(settings.source)
        if source.planes == 4:
            raise DataError(
                f"{source!r}: its records have 4 planes and no masks; read it with "
                "SinglePersonCPMDataset"
            )
        is_explicit = settings.skeleton or source.saved_skeleton
        _prepare_database(source, settings, COCO if is_explicit else infer_caffe_skeleton(settings))
        is_openpose = is_openpose_skeleton(source.skeleton)
        settings = apply_scale_defaults(settings, is_openpose)
        labels: Labels = "caffe" if is_openpose else "corrected"
        # A network trained at the scale that fits the image must be tested at that scale.
        test_view = "letterbox" if settings.scale_by == "image" else "own_size"
        _resolve_limbs(source, settings)
        self._assemble_person_crop(settings, source, OpenPoseCodec, labels, test_view)

    def metadata(self, index: int) -> Metadata:
        """A record's people and counters, as stored."""
        index = self._normalize_index(index)
        try:
            metadata: Any = self.source.record(index).metadata
        except DataError as error:
            raise self.locate_error(index, error) from None
        return metadata

    def caffe_channels(self) -> int:
        return self.source.planes


class CPMDataset(OpenPoseDatasetBase):
    """OpenPose's samples straight from annotations of any skeleton, with no LMDB.

    A sample is a crop around one instance, with targets for every instance in it. Its draws are
    `scale`, `degrees`, `offset` and `flip`. The test phase gives each image once, fitted to the
    crop.

    Returns:
        From indexing, a `Sample`: `data` (3, H, W), BGR as (pixel - 128) / 256, and `label`
        (2 (num_parts + 1), H // stride, W // stride), whose channels `split_label` names.

    Example:
        >>> dataset = tpd.CPMDataset("demo/train.json", crop_size=256)
        >>> dataset.split_label(dataset[0].label).heatmaps.shape
        torch.Size([19, 32, 32])
    """

    settings_model = CPMSettings

    @takes_settings(CPMSettings)
    def __init__(self, settings: CPMSettings) -> None:
        if isinstance(settings.source, Source):
            source = copy.copy(_open_custom_source(settings))
        else:
            annotations = open_phase_annotations(settings)
            skeleton = annotations.skeleton(settings.skeleton)  # type: ignore[arg-type]
            is_test = settings.phase == "test"
            source = _open_annotated_people(annotations, settings, skeleton, whole_images=is_test)
        _resolve_limbs(source, settings)
        settings = apply_scale_defaults(settings, is_openpose_skeleton(source.skeleton))
        self._assemble_person_crop(settings, source, OpenPoseCodec, "corrected", "letterbox")

    def caffe_channels(self) -> int:
        metadata = self.source.record(0).metadata
        return 5 if metadata and "MPI" in metadata.dataset else 6  # as `build` would store it


def _prepare_database(
    database: PersonDatabase, settings: CPMLayerSettings, default: Skeleton
) -> None:
    """Set the skeleton of `database`, and validate the settings that depend on its contents."""
    database.use_skeleton(settings.skeleton, default, settings.np_in_lmdb)  # type: ignore[arg-type]
    if settings.transform_body_joint:
        database.validate_joint_count()
    if settings.cache_dir and not (settings.do_clahe or settings.gray):
        warn("cache_dir stays empty: this LMDB's images need no decoding")


def _open_custom_source(settings: CPMSettings) -> Source:
    reject_settings(settings, [*_SELECTION_KEYS, "np_in_lmdb"], f"the source {settings.source!r}")
    return open_source(settings)


def _open_annotated_people(
    annotations: Annotations,
    settings: CPMSettings,
    skeleton: Skeleton,
    *,
    selection_skeleton: Skeleton | None = None,
    whole_images: bool = False,
) -> AnnotatedPeople:
    """A source with one record for each main person, or with `whole_images` for each image.

    The default thresholds that select people are those of `selection_skeleton or skeleton`.
    """
    if settings.np_in_lmdb not in (None, len(skeleton.stored)):
        raise ConfigError(
            f"np_in_lmdb: found {settings.np_in_lmdb}, but {annotations.source} has "
            f"{len(skeleton.stored)} joints; leave it out"
        )
    rule = {key: getattr(settings, key) for key in MainPersonThresholds._fields}
    selection_skeleton = selection_skeleton or skeleton
    records = PoseRecords(annotations, selection_skeleton, **rule, required=not whole_images)
    if whole_images:
        return AnnotatedPeople(records, skeleton, np.arange(0), np.arange(len(annotations)))
    uses_background = settings.background and settings.phase == "train"
    empty_images = np.flatnonzero((np.diff(annotations.starts) == 0) & uses_background)
    return AnnotatedPeople(records, skeleton, np.arange(len(records)), empty_images)


def infer_caffe_skeleton(settings: CPMLayerSettings) -> Skeleton:
    """The built-in skeleton that Caffe's `num_parts` and `np_in_lmdb` imply."""
    if settings.num_parts is None:
        return MPII if settings.np_in_lmdb == len(MPII.stored) else COCO
    for skeleton in OPENPOSE_PRESETS.values():
        if skeleton.num_parts == settings.num_parts:
            return skeleton
    raise ConfigError(
        f"num_parts: found {settings.num_parts}; only 56 (COCO) and 43 (MPII) are built in, so "
        "give a `skeleton`"
    )


def _resolve_limbs(source: Source, settings: CPMLayerSettings) -> None:
    """Add extra limbs to `source.skeleton`, unless `num_parts` counts only its listed limbs."""
    skeleton = source.skeleton
    if settings.num_parts != skeleton.num_parts:
        source.skeleton = add_extra_limbs(skeleton)
    if settings.num_parts not in (None, source.skeleton.num_parts):
        raise ConfigError(
            f"num_parts: found {settings.num_parts}, but {len(skeleton.joints)} joints and "
            f"{len(skeleton.limbs)} limbs make {skeleton.num_parts}; leave it out"
        )


RECIPE = {"target_dist": 1.171, "scale_min": 0.7, "scale_max": 1.3, "center_perterb_max": 0.0}

_JOINTS = list(MPII.joints[:14])
_LIMBS = [limb for limb in MPII.limbs if "chest" not in limb]
_MIDPOINTS = {  # the 28-part body's midpoints, in its order
    "head": ("head_top", "upper_neck"),
    "right_collar": ("upper_neck", "right_shoulder"),
    "right_upper_arm": ("right_shoulder", "right_elbow"),
    "right_forearm": ("right_elbow", "right_wrist"),
    "left_collar": ("upper_neck", "left_shoulder"),
    "left_upper_arm": ("left_shoulder", "left_elbow"),
    "left_forearm": ("left_elbow", "left_wrist"),
    "right_thigh": ("right_hip", "right_knee"),
    "right_shin": ("right_knee", "right_ankle"),
    "left_thigh": ("left_hip", "left_knee"),
    "left_shin": ("left_knee", "left_ankle"),
    "belly": ("pelvis", "thorax"),
}
_FLIC = """left_shoulder left_elbow left_wrist right_shoulder right_elbow right_wrist left_hip
    right_hip nose""".split()
BODIES_BY_PARTS = {
    14: Skeleton(_JOINTS, _LIMBS, stored=MPII.stored),
    28: Skeleton(
        [*_JOINTS, "thorax", "pelvis", *_MIDPOINTS], _LIMBS, None, _MIDPOINTS, MPII.stored
    ),
    9: Skeleton(_FLIC, [_FLIC[start : start + 2] for start in (0, 1, 3, 4)]),
}


class SinglePersonCPMDataset(CPMDatasetBase):
    """One person's heatmaps, as in the CPMData layer of Convolutional Pose Machines.

    `source` may also be that layer's four-plane LMDB, or OpenPose's. `num_parts` chooses among its
    bodies: 14 or 28 from MPII's joints, or FLIC's 9. Other annotations keep their own joints. For a
    human body, the published recipe replaces four defaults below: `target_dist` 1.171, `scale_min`
    0.7, `scale_max` 1.3 and `center_perterb_max` 0. Its draws are those of `CPMDataset`.

    Returns:
        From indexing, a `Sample`. `data` is (4, H, W): BGR as (pixel - 128) / 256, and a Gaussian
        on the main person's centre. `label` is (2 (J + 1), H // stride, W // stride): the main
        person's heatmaps and their background, then everyone's.

    Example:
        >>> tpd.SinglePersonCPMDataset("demo/train.json")[0].label.shape
        torch.Size([36, 46, 46])
    """

    settings_model = SinglePersonSettings
    caffe_layer = "SinglePersonCPMData"

    @takes_settings(SinglePersonSettings)
    def __init__(self, settings: SinglePersonSettings) -> None:
        is_lmdb = is_database(settings.source)
        if isinstance(settings.source, Source):
            source, is_human = _open_custom_source(settings), False
        else:
            source, is_human = _open_database(settings) if is_lmdb else _open_annotations(settings)
        self.num_parts = len(source.skeleton.joints)
        if settings.num_parts not in (None, self.num_parts):
            raise ConfigError(
                f"num_parts: got {settings.num_parts}, but there are {self.num_parts} joints; "
                "14 and 28 (MPII) and 9 (FLIC) are built in, and any other needs a `skeleton`"
            )
        settings = apply_scale_defaults(settings, is_human, **RECIPE)
        labels: Labels = "caffe" if is_lmdb and is_human else "corrected"
        test_view = "own_size" if is_lmdb and settings.scale_by != "image" else "instance"
        self._assemble_person_crop(settings, source, SinglePersonCPMCodec, labels, test_view)


def _open_database(settings: Any) -> tuple[Source, bool]:
    """The source, and whether its joints are a human body's, to which the recipe applies."""
    reject_annotation_settings(settings, f"the LMDB {settings.source}")
    reject_settings(settings, _SELECTION_KEYS, f"the LMDB {settings.source}")
    source = PersonDatabase(settings.source)
    is_flic = settings.np_in_lmdb == 9 or source.dataset_name.startswith("FLIC")
    body = BODIES_BY_PARTS.get(settings.num_parts or (9 if is_flic else 14), BODIES_BY_PARTS[14])
    is_coco = source.dataset_name.startswith("COCO") and settings.num_parts not in BODIES_BY_PARTS
    _prepare_database(source, settings, COCO if is_coco else body)
    is_human = is_openpose_skeleton(source.skeleton) or source.skeleton == body
    if not settings.skeleton and is_openpose_skeleton(source.skeleton):
        source.skeleton = _remove_midpoint(source.skeleton, settings.num_parts)
    return source, is_human


def _open_annotations(settings: Any) -> tuple[Source, bool]:
    annotations = open_phase_annotations(settings)
    body = annotations.skeleton(settings.skeleton)
    skeleton = _remove_midpoint(body, settings.num_parts) if is_openpose_skeleton(body) else body
    source = _open_annotated_people(annotations, settings, skeleton, selection_skeleton=body)
    return source, is_openpose_skeleton(body)


def _remove_midpoint(body: Skeleton, num_parts: int | None) -> Skeleton:
    """The joints that this layer learns of one of OpenPose's two bodies."""
    if body.joints != MPII.joints:
        return get_stored_skeleton(body)
    return BODIES_BY_PARTS[28 if num_parts == 28 else 14].stored_as(body.stored)
