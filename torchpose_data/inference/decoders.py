"""The decoders and the flip test. The codec interprets the outputs, and `meta` inverts the crop."""

import math
from itertools import pairwise
from types import EllipsisType
from typing import Any

import numpy as np
import torch

from ..codecs.base import Codec
from ..codecs.centernet import CenterNetCodec
from ..codecs.instance_list import InstanceCodec
from ..codecs.openpose import OpenPoseCodec
from ..codecs.outputs import (
    Detections,
    make_detections,
    validate_count,
    validate_maps,
    validate_shape,
    validate_threshold,
)
from ..core.affine import IDENTITY, Affine
from ..core.errors import ConfigError
from ..core.limits import MAX_COORDINATE, MAX_OBJECTS_PER_IMAGE
from ..datasets.description import Description
from ..datasets.pose import PoseDataset
from ..datasets.unlabelled import as_dataset
from ..samples import InstanceMeta, Meta
from .classes import get_class_channels
from .kernels.grouping import group_peaks, label_components
from .kernels.peaks import find_peaks

Maps = torch.Tensor | np.ndarray
AnyMeta = Meta | InstanceMeta

DEFAULT_MAX_COUNT = 100


def decode_joints(
    dataset: PoseDataset | Description,
    heatmaps: Maps | tuple[Maps, ...],
    meta: AnyMeta | EllipsisType | None = ...,
) -> np.ndarray:
    """The joints of one instance per sample. A non-finite value counts as no response.

    Args:
        dataset: the one that the network was trained on, or its `describe()`.
        heatmaps: a batch of the network's output, shaped as the targets: tensors on any device, or
            arrays. For a codec with several targets, such as SimCC's x and y, a tuple of them.
        meta: the batch's, or None for results in input pixels. Default: None if the dataset's
            samples have no `meta`; otherwise, and for a description, it is required.

    Returns:
        (batch, J, 3) x, y and score, in the source image's pixels and the skeleton's order.

    Example:
        >>> dataset = tpd.HeatmapDataset("demo/solo/val_poses.txt", phase="val")
        >>> tpd.decode_joints(dataset, dataset[0].label[None]).shape
        (1, 17, 3)
    """
    dataset, codec = _resolve_codec(dataset, Codec, "PoseDataset")
    if isinstance(codec, OpenPoseCodec) and dataset.label_statistics.max_instances != 1:
        raise ConfigError(
            "decode_joints needs one instance per image, but this dataset's heatmaps can show "
            "several; use decode_people, with max_people=1 for only the best"
        )
    outputs = convert_to_numpy(heatmaps)
    joints = np.array(codec.decode(outputs), float)
    matrices, _ = _invert_meta(dataset, meta, outputs, len(joints))
    return _transform_joints(dataset, joints, matrices)


def decode_people(
    dataset: PoseDataset | Description,
    pafs: Maps,
    heatmaps: Maps,
    meta: Meta | EllipsisType | None = ...,
    *,
    threshold: float = 0.1,
    min_joints: int | None = None,
    max_people: int = DEFAULT_MAX_COUNT,
) -> list[Detections]:
    """The instances of each sample, from OpenPose's part affinity fields and heatmaps.

    Args:
        dataset: the one that the network was trained on, or its `describe()`.
        pafs: (batch, 2L, h, w), a tensor on any device or an array.
        heatmaps: (batch, J, h, w), optionally followed by the background channel.
        meta: the batch's, or None for results in input pixels. Default: as in `decode_joints`.
        threshold: the height that a joint's peak must exceed. Default: 0.1.
        min_joints: the minimum joint count of an instance. Default: a sixth of the skeleton's.
        max_people: the maximum instance count of a sample. With 1, joints that no field links
            are merged at any distance. Default: 100.

    Returns:
        A `Detections` for each sample, in the source image's pixels. Classes with disjoint joints
        are grouped separately; otherwise every class is 0.

    Example:
        >>> dataset = tpd.CPMDataset("demo/val.json", phase="test")
        >>> maps = dataset.split_label(dataset[0].label[None])
        >>> tpd.decode_people(dataset, maps.pafs, maps.heatmaps)[0].joints.shape[1:]
        (18, 3)
    """
    dataset, codec = _resolve_codec(dataset, OpenPoseCodec, "CPMDataset or CPMLmdbDataset")
    limbs = codec.skeleton.indices.limbs
    joint_count = len(codec.skeleton.joints)
    heatmaps = validate_maps("heatmaps", convert_to_numpy(heatmaps), joint_count, joint_count + 1)
    try:
        pafs = _validate_vector_maps("pafs", pafs, 2 * len(limbs), heatmaps)
    except ConfigError as error:
        raise ConfigError(f"{error}{codec.format_limb_hint()}") from None
    threshold = validate_threshold(threshold)
    max_people = validate_count("max_people", max_people, MAX_OBJECTS_PER_IMAGE)
    if min_joints is not None:
        min_joints = validate_count("min_joints", min_joints, joint_count)
    stride = codec.settings.stride
    sigma = codec.settings.sigma / stride
    # Caffe's fields lack the half-cell shift of its heatmaps.
    shift = (stride - 1) / (2 * stride) if codec.settings.labels == "caffe" else 0.0
    # With fields, all instances are grouped before the best are selected, because the highest
    # peaks of two joints may belong to different instances. Without, only heights are evidence.
    max_peaks = max(max_people, DEFAULT_MAX_COUNT) if len(limbs) else max_people
    components = label_components(joint_count, limbs if max_people > 1 else limbs[:0])
    class_channels = get_class_channels(dataset) or {0: np.ones(joint_count, bool)}
    matrices, image_ids = _invert_meta(dataset, meta, heatmaps, len(heatmaps), codec.cell_matrix)

    groups = []
    for class_index, mask in class_channels.items():
        instances = [np.zeros((0, joint_count, 3))]
        for fields, maps in zip(pafs, heatmaps[:, :joint_count], strict=True):
            maps = maps if len(class_channels) == 1 else np.where(mask[:, None, None], maps, 0)
            instances.append(
                group_peaks(fields, maps, limbs, components, sigma, shift, threshold, max_peaks)
            )
        samples = np.arange(len(pafs)).repeat([len(joints) for joints in instances[1:]])
        joints = np.concatenate(instances)
        min_count = min(min_joints or math.ceil(mask.sum() / 6), mask.sum())
        is_valid = (joints[..., 2] > 0).sum(1) >= min_count
        scores = joints[..., 2].sum(1) / mask.sum()
        classes = np.full(len(joints), class_index)
        groups.append([column[is_valid] for column in (samples, joints, scores, classes)])
    samples, joints, scores, classes = map(np.concatenate, zip(*groups, strict=True))
    joints = _transform_joints(dataset, joints, matrices[samples])
    detections = Detections(joints, make_detections(joints).boxes, scores, classes)
    return _split_by_sample(detections, samples, image_ids, max_people)


def decode_boxes(
    dataset: PoseDataset | Description,
    centermap: Maps,
    xy_offset: Maps,
    wh: Maps,
    pts_offset: Maps | None = None,
    meta: Meta | EllipsisType | None = ...,
    *,
    threshold: float = 0.1,
    max_boxes: int = DEFAULT_MAX_COUNT,
) -> list[Detections]:
    """The objects of each sample, from CenterNet's maps: tensors on any device, or arrays.

    Args:
        dataset: the one that the network was trained on, or its `describe()`.
        centermap: (batch, classes, h, w) from 0 to 1, so after the network's sigmoid.
        xy_offset: (batch, 2, h, w).
        wh: (batch, 2, h, w).
        pts_offset: (batch, 2J, h, w). Default: None, for no landmarks.
        meta: the batch's, or None for results in input pixels. Default: as in `decode_joints`.
        threshold: the height that a centre must exceed. Default: 0.1.
        max_boxes: the maximum object count of a sample, over all classes. Default: 100.

    Returns:
        A `Detections` for each sample, in the source image's pixels.

    Example:
        >>> dataset = tpd.CenterNetDataset("demo/val.json", phase="val")
        >>> maps = [target[None] for target in dataset[0][1:5]]
        >>> tpd.decode_boxes(dataset, *maps)[0].joints.shape[1:]
        (17, 3)
    """
    dataset, codec = _resolve_codec(dataset, CenterNetCodec, "CenterNetDataset")
    centres = validate_maps("centermap", convert_to_numpy(centermap), codec.num_classes)
    offsets = _validate_vector_maps("xy_offset", xy_offset, 2, centres)
    log_sizes = _validate_vector_maps("wh", wh, 2, centres)
    joint_count = len(codec.skeleton.joints) if codec.skeleton and pts_offset is not None else 0
    landmarks = centres[:, :0] if pts_offset is None else pts_offset
    landmarks = _validate_vector_maps("pts_offset", landmarks, 2 * joint_count, centres)
    threshold = validate_threshold(threshold)
    max_boxes = validate_count("max_boxes", max_boxes, MAX_OBJECTS_PER_IMAGE)
    matrices, image_ids = _invert_meta(dataset, meta, centres, len(centres), codec.cell_matrix)

    # Two objects in adjacent cells have equal peaks, so ties are kept.
    peaks = [find_peaks(maps, threshold, max_boxes, 1, True) for maps in centres]
    samples = np.arange(len(peaks)).repeat([len(cells) for cells in peaks])
    classes, y, x = np.concatenate([np.zeros((0, 3), np.int64), *peaks]).T
    cells = np.stack([x, y], 1)
    scores = centres[samples, classes, y, x].astype(float)
    midpoints = cells + offsets[samples, :, y, x]
    radii = np.exp(log_sizes[samples, :, y, x].clip(max=math.log(MAX_COORDINATE)), dtype=float) / 2
    joints = np.empty((len(cells), joint_count, 3))
    joints[..., :2] = cells[:, None] + landmarks[samples, :, y, x].reshape(joints[..., :2].shape)
    joints[..., 2] = scores[:, None]
    joints[~np.isfinite(joints).all(2)] = 0
    corners = np.hstack([midpoints - radii, midpoints + radii])
    detections = Detections(joints, corners, scores, classes)
    return _transform_detections(dataset, detections, samples, matrices, image_ids)


def decode_instances(
    dataset: PoseDataset | Description,
    boxes: Maps,
    scores: Maps,
    joints: Maps | None = None,
    classes: Maps | None = None,
    meta: Meta | EllipsisType | None = ...,
) -> list[Detections]:
    """The instances of each sample, from N rows in the units of `InstanceDataset`'s targets.

    Rows whose score is 0 or less, or that are not finite, are dropped. Overlapping rows are kept,
    so apply non-maximum suppression first if the network needs it.

    Args:
        dataset: the one that the network was trained on, or its `describe()`.
        boxes: (batch, N, 4) centre x and y, width and height, as fractions of the input. Like the
            other outputs, a tensor on any device or an array.
        scores: (batch, N).
        joints: (batch, N, J, 3) x and y as fractions, and a score; or (batch, N, J, 2), and each
            gets its row's score. Default: None, for boxes alone.
        classes: (batch, N), from 0. Default: None, if the dataset has one class.
        meta: the batch's, or None for results in input pixels. Default: as in `decode_joints`.

    Returns:
        A `Detections` for each sample, in the source image's pixels.

    Example:
        >>> dataset = tpd.InstanceDataset("demo/val.json", phase="val", meta=True)
        >>> batch, meta = next(iter(torch.utils.data.DataLoader(dataset)))
        >>> outputs = batch.boxes, batch.valid, batch.joints, batch.classes
        >>> tpd.decode_instances(dataset, *outputs, meta)[0].joints.shape[1:]
        (17, 3)
    """
    dataset, codec = _resolve_codec(dataset, InstanceCodec, "InstanceDataset")
    rows = validate_shape("boxes", convert_to_numpy(boxes), ("batch", "instances", 4)).astype(float)
    shape = rows.shape[:2]
    scores = validate_shape("scores", convert_to_numpy(scores), shape).astype(float)
    is_valid = (scores > 0) & np.isfinite(scores) & np.isfinite(rows).all(2)
    points = np.zeros((*shape, 0, 3))
    if joints is not None:
        joint_shape = *shape, len(codec.flip_indices), (3, 2)
        points = validate_shape("joints", convert_to_numpy(joints), joint_shape).astype(float)
    if points.shape[3] == 2:
        points = np.concatenate([points, np.ones_like(points[..., :1])], 3)
        points[..., 2] = scores[..., None]
    points[~np.isfinite(points).all(3) | (points[..., 2] <= 0)] = 0
    if classes is None and codec.num_classes > 1:
        raise ConfigError(f"classes is required, since the dataset has {codec.num_classes} classes")
    labels = np.zeros(shape) if classes is None else convert_to_numpy(classes)
    validate_shape("classes", labels, shape)
    if len(unknown := np.setdiff1d(labels[is_valid], range(codec.num_classes))):
        raise ConfigError(f"classes must be from 0 to {codec.num_classes - 1}; got {unknown[0]}")
    matrices, image_ids = _invert_meta(dataset, meta, rows, len(rows), codec.cell_matrix)
    centres, sides = np.hsplit(rows[is_valid], 2)
    corners = np.c_[centres - sides / 2, centres + sides / 2]
    detections = Detections(
        points[is_valid], corners, scores[is_valid], labels[is_valid].astype(np.int64)
    )
    return _transform_detections(dataset, detections, is_valid.nonzero()[0], matrices, image_ids)


def flip_back[Outputs](dataset: PoseDataset | Description, outputs: Outputs) -> Outputs:
    """The outputs for `data.flip(-1)`, aligned with the outputs for `data`.

    Maps are mirrored, left and right joints and limbs swap, and offsets along x change sign.
    Average the result with the outputs for `data`, then decode.

    Args:
        dataset: the one that the network was trained on, or its `describe()`.
        outputs: a batch, as a tensor on any device or an array. For several targets, a tuple in
            the order that their decoder takes: SimCC's (x, y), OpenPose's (pafs, heatmaps) or
            CenterNet's (centermap, xy_offset, wh), with pts_offset if there are landmarks; or
            `InstanceDataset`'s (boxes, scores, joints, classes), whose rows keep their order.

    Returns:
        New tensors or arrays of the same shapes, types and device.

    Example:
        >>> dataset = tpd.TopDownDataset("demo/val.json", phase="val")
        >>> tpd.flip_back(dataset, dataset[0].heatmaps[None]).shape
        torch.Size([1, 17, 64, 48])
    """
    _, codec = _resolve_codec(dataset, Codec, "PoseDataset")
    is_sequence = isinstance(outputs, list | tuple)
    items: Any = outputs if is_sequence else [outputs]
    tensors = tuple(torch.from_numpy(v.copy()) if isinstance(v, np.ndarray) else v for v in items)
    flipped = codec.flip_back(tensors) if is_sequence else [codec.flip_back(tensors[0])]
    pairs = zip(items, flipped, strict=True)
    items = [new.numpy() if isinstance(old, np.ndarray) else new for old, new in pairs]
    make_sequence: Any = getattr(outputs, "_make", type(outputs))
    return make_sequence(items) if is_sequence else items[0]


def convert_to_numpy(outputs: Any) -> Any:
    """Tensors as arrays, with floats as float32; copied only if necessary."""
    if isinstance(outputs, list | tuple):
        return tuple(map(convert_to_numpy, outputs))
    if not isinstance(outputs, torch.Tensor):
        return outputs
    tensor = outputs.detach()
    if not tensor.is_floating_point() or (tensor.is_cpu and tensor.dtype == torch.float32):
        return tensor.cpu().numpy()
    # One copy converts the device, dtype and layout. NumPy's allocator uses huge pages.
    return torch.from_numpy(np.empty(tensor.shape, np.float32)).copy_(tensor).numpy()


def get_image_ids(meta: object, batch_size: int) -> list[int | str]:
    """`meta.image_id` as a list, after validating that `meta` is that of a batch of this size."""
    if not isinstance(meta, AnyMeta):
        raise ConfigError(
            f"meta must be the batch's Meta, from a dataset with meta=True; got a "
            f"{type(meta).__name__}"
        )
    if meta.matrix.shape != (batch_size, 2, 3):
        raise ConfigError(
            f"meta.matrix must have the shape ({batch_size}, 2, 3); got "
            f"{tuple(meta.matrix.shape)}. Pass the Meta of this same batch"
        )
    if meta.matrix.dtype in (torch.float16, torch.bfloat16):
        raise ConfigError(
            f"meta.matrix was cast to {meta.matrix.dtype}, which moves joints by pixels; leave "
            "meta out of the cast"
        )
    ids = meta.image_id
    return ids.tolist() if isinstance(ids, torch.Tensor) else list(ids)


def _validate_vector_maps(
    name: str, maps: Maps, channel_count: int, peak_maps: np.ndarray
) -> np.ndarray:
    """`maps` as float32. Only a few cells are read, so any memory layout is used as it is."""
    shape = len(peak_maps), channel_count, *peak_maps.shape[2:]
    return np.asarray(validate_shape(name, convert_to_numpy(maps), shape), np.float32)


def _resolve_codec[CodecType: Codec](
    dataset: PoseDataset | Description, codec_type: type[CodecType], dataset_name: str
) -> tuple[PoseDataset, CodecType]:
    """The dataset and its codec, which must be a `codec_type`; the error names `dataset_name`."""
    dataset = as_dataset(dataset)
    if not isinstance(codec := getattr(dataset, "codec", None), codec_type):
        raise ConfigError(
            f"dataset must be the {dataset_name} that made the labels (of a Subset or a loader, "
            f"its `.dataset`); got a {type(dataset).__name__}"
        )
    return dataset, codec


def _invert_meta(
    dataset: PoseDataset, meta: Any, maps: Any, batch_size: int, cell_matrix: Affine = IDENTITY
) -> tuple[np.ndarray, list[Any]]:
    """(batch, 2, 3) matrices from cells or input pixels to source pixels, and the image ids."""
    if meta is ... and dataset.settings.meta:
        raise ConfigError(
            "meta is required for a description, an ImageDataset or a dataset with meta=True; pass "
            "the batch's meta for results in source pixels, or meta=None for input pixels"
        )
    if meta is ... or meta is None:
        return np.tile(cell_matrix.inverse().to_array(), (batch_size, 1, 1)), [None] * batch_size
    targets = list(dataset.fields.values())[1:]
    sizes = [field.shape[1:] for field in targets if len(field.shape) == 3]
    has_fixed_size = sizes and getattr(maps, "ndim", 0) == 4 and dataset.crop.has_one_size
    if has_fixed_size and maps.shape[2:] not in sizes:
        raise ConfigError(f"maps must have the labels' size, {sizes[0]}; got {maps.shape[2:]}")
    image_ids = get_image_ids(meta, batch_size)
    matrices = [Affine(*a, *b).then(cell_matrix).inverse() for a, b in meta.matrix.tolist()]
    return np.reshape(matrices, (-1, 2, 3)), image_ids


def _transform_detections(
    dataset: PoseDataset,
    detections: Detections,
    samples: np.ndarray,
    matrices: np.ndarray,
    image_ids: list[Any],
) -> list[Detections]:
    """Each sample's `Detections` in source pixels, from those of a batch and their `samples`.

    `matrices` and `image_ids` are from `_invert_meta`. A box that is not finite is dropped.
    """
    is_valid = np.isfinite(detections.boxes).all(1)
    joints, boxes, scores, classes, samples = (a[is_valid] for a in (*detections[:4], samples))
    matrices = matrices[samples]
    corners = _transform_points(boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]], matrices)
    # A flip swaps the classes of opposite sides. CenterNet may have spare classes, which stay.
    swapped = dict(enumerate(dataset.codec.class_flip_indices or ()))
    is_mirrored = np.linalg.det(matrices[..., :2]) < 0
    classes[is_mirrored] = [swapped.get(index, index) for index in classes[is_mirrored].tolist()]
    joints = _transform_joints(dataset, joints, matrices)
    detections = Detections(joints, np.hstack([corners.min(1), corners.max(1)]), scores, classes)
    return _split_by_sample(detections, samples, image_ids, len(samples))


def _split_by_sample(
    detections: Detections, samples: np.ndarray, image_ids: list[Any], max_count: int
) -> list[Detections]:
    """For each sample, its `max_count` best rows of `detections`, by descending score."""
    order = np.lexsort((-detections.scores, samples))
    joints, boxes, scores, classes = (column[order] for column in detections[:4])
    offsets = np.searchsorted(samples[order], np.arange(len(image_ids) + 1)).tolist()
    slices = (slice(start, min(end, start + max_count)) for start, end in pairwise(offsets))
    return [
        Detections(joints[rows], boxes[rows], scores[rows], classes[rows], image_id)
        for rows, image_id in zip(slices, image_ids, strict=True)
    ]


def _transform_joints(dataset: PoseDataset, joints: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Transform (N, J, 3) `joints` in place, except undetected ones. A flip swaps the sides."""
    has_position = dataset.codec.keeps_unscored_joints | (joints[..., 2:] > 0)
    joints[..., :2] = _transform_points(joints[..., :2], matrices) * has_position
    is_mirrored = np.linalg.det(matrices[..., :2]) < 0
    if joints.size and is_mirrored.any():
        joints[is_mirrored] = joints[is_mirrored][:, dataset.flipped_joints]
    return joints


def _transform_points(points: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    return points @ matrices[..., :2].mT + matrices[:, None, :, 2]
