"""Pfister's DataHeatmap layer: one person a line, one Gaussian a joint."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import cv2
import numpy as np
from pydantic import BeforeValidator, PlainValidator

from ...annotations.detection import is_annotation_source, is_database
from ...annotations.joint_layout import make_joint_names
from ...codecs.heatmap import HeatmapCodec, HeatmapCodecSettings
from ...core.affine import resize, shift
from ...core.errors import ConfigError, DataError
from ...core.limits import MAX_COORDINATE, MAX_SAMPLE_VALUES
from ...core.rng import Rng
from ...core.settings.model import (
    FilePath,
    Positive,
    Side,
    set_derived,
    setting,
    settings_model,
    to_square_side,
)
from ...core.settings.validation import takes_settings
from ...core.settings.warning import warn
from ...crops.base import LABELS_DESCRIPTION, Labels
from ...crops.square import SquareCrop, SquareSettings
from ...datasets.factory import (
    open_list_images,
    open_source,
    reject_annotation_settings,
    reject_settings,
)
from ...datasets.pose import PoseDataset
from ...datasets.settings import SourceSettings
from ...images.reader import DecodedImage, ImageReader, LazyImage
from ...loading.batching import SamplePlan
from ...rendering.plan import Layer
from ...samples import Sample
from ...skeleton.model import Skeleton
from ...sources.base import Source
from ...storage.files import is_file
from ..formats.mean_file import read_video_means
from ..formats.pose_list import PoseList, read_pose_list
from ..resampling.passes import DataHeatmapPasses, Resampled
from ..sources.lists import ImagePaths, PoseLines, get_segmentation_path

_LIST_KEYS = """root_img_dir flip_joint_labels dont_flip_first labelinds multfact segmentation
    meanfile sample_per_cluster""".split()


def _is_list(source: object) -> bool:
    return isinstance(source, Path) and not (is_annotation_source(source) or is_database(source))


def _parse_integers(value: Any) -> tuple[int, ...]:
    words = value.replace(",", " ").split() if isinstance(value, str) else np.ravel(value).tolist()
    if not all(str(word).isdecimal() for word in words):
        raise ValueError('give integers, as "1,2,7,8" or as a list')
    return tuple(map(int, words))


@settings_model
class HeatmapSettings(HeatmapCodecSettings, SquareSettings, SourceSettings):
    """The defaults are the FLIC recipe, not caffe.proto's."""

    labels: Labels | None = setting(  # type: ignore[assignment]
        None, f'{LABELS_DESCRIPTION} By default, "caffe" for a list, and otherwise "corrected".'
    )
    crop_size: Annotated[Side, BeforeValidator(to_square_side)] | None = setting(
        None, "The input's side, as on every dataset: another name for `outsize`."
    )
    root_img_dir: FilePath | None = setting(None, "The list's image root; default: its directory.")
    flip_joint_labels: bool = setting(True, "In a flip, a list's consecutive joints swap in pairs.")
    dont_flip_first: bool = setting(True, "Those pairs start after the first joint.")
    labelinds: Annotated[Sequence[int] | str, PlainValidator(_parse_integers)] = setting(
        (), 'The numbers of a line to keep, from 1: "1,2,7,8" keeps the first and fourth joint.'
    )
    multfact: Positive = setting(1.0, "The factor from a list's coordinates to pixels.")
    meanfile: FilePath | None = setting(None, "The means to subtract, one for each video.")
    sample_per_cluster: bool = setting(False, "Give every cluster of a list equally many samples.")

    def __post_init__(self) -> None:
        if self.crop_size and self.outsize not in (self.crop_size, SquareSettings.outsize):
            raise ConfigError("crop_size and outsize are the same setting; set one of them")
        set_derived(self, outsize=self.crop_size or self.outsize, crop_size=None)
        set_derived(self, labels=self.labels or ("caffe" if _is_list(self.source) else "corrected"))
        self._reject_with_normalization(scale=self.scale != 1, meanfile=self.meanfile)
        if self.skeleton and not (self.flip_joint_labels and self.dont_flip_first):
            raise ConfigError(
                "a skeleton's mirror pairs replace flip_joint_labels and dont_flip_first; "
                "omit those"
            )


class HeatmapDataset(PoseDataset[Sample | Any]):
    """One instance in a square of its image, as in Caffe's DataHeatmap layer.

    `source` may also be that layer's list, whose lines are `path x,y,x,y,...`. The square lies
    anywhere in a list's image, and around the box of an annotated instance. Its draws are `flip`,
    `crop` and `degrees`.

    Returns:
        From indexing, a `Sample`: `data` (3, outsize, outsize), RGB from 0 to 255, and `label`
        (J, label_height, label_width).

    Example:
        >>> tpd.HeatmapDataset("demo/solo/train_poses.txt", cropsize=136)[0].label.shape
        torch.Size([17, 64, 64])
    """

    settings_model = HeatmapSettings
    caffe_layer = "DataHeatmap"
    repr_settings = ("cropsize", "labels")
    source: Any  # with a meanfile, always PoseLines
    crop: SquareCrop

    @takes_settings(HeatmapSettings)
    def __init__(self, settings: HeatmapSettings) -> None:
        if _is_list(settings.source):
            source: Source = open_pose_list(settings)
        else:
            reject_settings(settings, _LIST_KEYS, "a source that is no list")
            source = open_source(settings)
        crop = SquareCrop.from_settings(settings)
        self._assemble(settings, source, crop, HeatmapCodec.from_settings(settings))
        self.labels = settings.labels
        self._means = None if settings.meanfile is None else read_video_means(settings.meanfile)
        self.painter = self.painter._replace(is_8_bit=self._means is None)

    def _plan_sample(self, index: int, rng: Rng, overrides: dict[str, Any] | None) -> SamplePlan:
        sample = super()._plan_sample(index, rng, overrides)
        if self._means is not None:
            layer = sample.view.layers[0]
            mean = DecodedImage(self._get_mean(self._means, sample.record.image_id))
            resample = partial(_resample_mean, layer.preprocess or DataHeatmapPasses())
            sample.mean = layer._replace(opened_image=mean, preprocess=resample)
        return sample

    def _get_mean(self, means: list[np.ndarray], row: int) -> np.ndarray:
        """The part of a video's RGB mean that corresponds to the image of a line."""
        poses = self.source.poses
        video, window = poses.get_mean_window(row)
        if video > len(means):
            raise DataError(
                f"with a meanfile a path is directory/V/..., for a video V from 1 to {len(means)}; "
                f"got {poses.paths[row]}"
            )
        mean = means[video - 1]
        if window.right > mean.shape[1] or window.bottom > len(mean):
            frame = f"video {video}'s mean of {mean.shape[1]} x {len(mean)}"
            raise poses.make_window_error(row, frame)
        return window.crop(mean)


def _resample_mean(passes: Any, mean: LazyImage, layer: Layer, reader: ImageReader) -> Resampled:
    """Resize the RGB `mean` to the layer's image, and apply the passes that the image gets."""
    assert layer.window is not None
    left, top, right, bottom = layer.window
    height, width = layer.image_size
    matrix = resize(width / mean.layout.width, height / mean.layout.height).then(shift(-left, -top))
    size = min(right, width) - left, min(bottom, height) - top
    rgb = cv2.warpAffine(mean.pixels(), matrix.to_array(), size, borderMode=cv2.BORDER_REPLICATE)
    pixels, matrix = passes.resample_window(rgb, layer)
    return pixels[..., ::-1], matrix


_MAX_NORMALIZED_COORDINATE = 2  # normalised joints may lie a little outside their image


def open_pose_list(settings: Any) -> PoseLines:
    used = [] if settings.root_img_dir else ["images", "storage_options"]  # a synonym of it
    reject_annotation_settings(settings, f"the list {settings.source}", used)
    poses = read_pose_list(settings.source)
    root = str(settings.root_img_dir) if settings.root_img_dir else open_list_images(settings)
    rows = np.arange(len(poses.paths))
    if settings.segmentation:
        rows = _find_segmented_rows(poses, root, settings.source)
    if settings.sample_per_cluster:
        rows = _interleave_clusters(rows, poses.clusters)
    joints = _read_joints(poses, settings)
    skeleton = _build_skeleton(joints.shape[1], settings)
    images = ImagePaths(root, poses.paths)
    return PoseLines(settings.source, images, poses, rows, joints, skeleton, settings.segmentation)


def _interleave_clusters(rows: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return `rows` in round-robin order of clusters, repeating the smaller clusters."""
    by_cluster = rows[np.argsort(clusters[rows], kind="stable")]
    sizes = np.unique(clusters[rows], return_counts=True)[1]
    if len(sizes) * int(sizes.max()) > MAX_SAMPLE_VALUES:
        raise ConfigError(
            f"sample_per_cluster: {len(sizes):,} clusters, each repeated to {sizes.max():,} lines, "
            f"exceed the limit of {MAX_SAMPLE_VALUES:,} samples; use fewer clusters"
        )
    return by_cluster[np.cumsum(sizes) - sizes + np.arange(sizes.max())[:, None] % sizes].ravel()


def _find_segmented_rows(poses: PoseList, root: str, source: object) -> np.ndarray:
    """Caffe skips the other lines; here they are counted too."""
    exists = np.array([is_file(get_segmentation_path(root, path)) for path in poses.paths])
    if not exists.all():
        first = int(exists.argmin())
        message = (
            f"{source}: {(~exists).sum():,} of {len(exists):,} lines have no segmentation, "
            f"first line {poses.lines[first]} ({get_segmentation_path(root, poses.paths[first])})"
        )
        if not exists.any():
            raise DataError(f"{message}; check root_img_dir, or set segmentation=False")
        warn(f"{message}; they are skipped")
    return np.flatnonzero(exists)


def _read_joints(poses: PoseList, settings: Any) -> np.ndarray:
    """(N, K, 2) float32, after `labelinds` and `multfact`."""
    numbers = poses.numbers
    count = numbers.shape[1]
    if selected := sorted({int(number) for number in settings.labelinds}):
        if len(selected) % 2 or not 1 <= selected[0] <= selected[-1] <= count:
            raise ConfigError(
                f"labelinds: got {selected}; it counts numbers, not joints, so give an x and a y "
                f"for each joint, from 1 to {count}"
            )
        numbers = numbers[:, np.subtract(selected, 1)]
    max_value = max(float(numbers.max()), -float(numbers.min()))
    if settings.multfact == 1 and 0 < max_value < _MAX_NORMALIZED_COORDINATE:
        raise DataError(
            f"{settings.source}: no coordinate exceeds {max_value:g}, so they seem normalized; "
            "set multfact to the factor that makes them pixels"
        )
    if max_value * settings.multfact > MAX_COORDINATE:
        raise ConfigError(
            f"multfact: gives a coordinate of {max_value * settings.multfact:g}; lower it"
        )
    if settings.multfact != 1:
        numbers = numbers * np.float32(settings.multfact)
    return numbers.reshape(len(numbers), -1, 2)


def _build_skeleton(joint_count: int, settings: Any) -> Skeleton:
    """`settings.skeleton`, or else numbered joints that pair up as Caffe has them."""
    if skeleton := settings.skeleton:
        if len(skeleton.stored) != joint_count:
            raise ConfigError(
                f"skeleton: has {len(skeleton.stored)} stored joints, but {settings.source} gives "
                f"{joint_count}; name them all, in the list's order"
            )
        return skeleton
    names = make_joint_names(joint_count)
    paired = names[settings.dont_flip_first :] if settings.flip_joint_labels else ()
    if settings.random_crop and settings.phase == "train" and len(paired) % 2:
        raise ConfigError(
            f"with {joint_count} joints and dont_flip_first={settings.dont_flip_first}, the last "
            "has no joint to swap with in a flip; change dont_flip_first, or give a `skeleton`"
        )
    return Skeleton(names, mirror=list(zip(paired[::2], paired[1::2], strict=False)))
