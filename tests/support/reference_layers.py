"""Reference implementations of the Caffe layers, which share no code with the package."""

import math

import cv2
import numpy as np


def _parse_pairs(text, separator):
    return [tuple(map(int, token.split(separator))) for token in text.split()]


# Per count of stored joints: each joint's stored ones, the limbs, and the pairs that a flip swaps.
SKELETONS = {
    17: (
        _parse_pairs("0 5+6 6 8 10 5 7 9 12 14 16 11 13 15 2 1 4 3", "+"),
        _parse_pairs(
            "1-8 8-9 9-10 1-11 11-12 12-13 1-2 2-3 3-4 2-16 1-5 5-6 6-7 5-17 1-0 0-14 0-15 "
            "14-16 15-17",
            "-",
        ),
        _parse_pairs("2-5 3-6 4-7 8-11 9-12 10-13 14-15 16-17", "-"),
    ),
    16: (
        _parse_pairs("9 8 12 11 10 13 14 15 2 1 0 3 4 5 6+7", "+"),
        _parse_pairs("0-1 1-2 2-3 3-4 1-5 5-6 6-7 1-14 14-8 8-9 9-10 14-11 11-12 12-13", "-"),
        _parse_pairs("2-5 3-6 4-7 8-11 9-12 10-13", "-"),
    ),
}


def run_cpm_layer(image, mask, metadata, settings, scale, degrees, offset, flip):
    """CPMData's (3, H, W) pixels and its label."""
    width, height, stride = (settings[key] for key in ("crop_size_x", "crop_size_y", "stride"))
    sources, limbs, pairs = SKELETONS[metadata.joints.shape[1]]
    stored = metadata.joints[..., :2].astype(float) - 1
    inside = ((stored >= 0) & (stored < (metadata.width, metadata.height))).all(axis=2)
    stored[~inside | (metadata.joints[..., 2] >= 2)] = np.nan
    joints = np.stack([stored[:, list(ends)].mean(axis=1) for ends in sources], axis=1)

    scale_factor = float(np.float32(scale * settings["target_dist"] / float(metadata.scales[0])))
    planes = [
        cv2.resize(p, None, fx=scale_factor, fy=scale_factor, interpolation=cv2.INTER_CUBIC)
        for p in (image, mask)
    ]
    rotation, box = _rotate_into_box(*planes[0].shape[1::-1], degrees)
    centre = rotation @ (*(metadata.centres[0].astype(float) - 1) * scale_factor, 1)
    corner = np.rint(centre + offset) - (width // 2, height // 2)
    joints = joints * scale_factor @ rotation[:, :2].T + rotation[:, 2] - corner
    for i, fill in enumerate([(128,) * 3, (255,) * 3]):
        rotated = cv2.warpAffine(planes[i], rotation, box, flags=cv2.INTER_CUBIC, borderValue=fill)
        translation = np.c_[np.eye(2), -corner]
        planes[i] = cv2.warpAffine(
            rotated, translation, (width, height), flags=cv2.INTER_NEAREST, borderValue=fill
        )
    if flip:
        planes = [cv2.flip(plane, 1) for plane in planes]
        joints[..., 0] = width - 1 - joints[..., 0]
        for a, b in pairs:
            joints[:, [a, b]] = joints[:, [b, a]]

    cells = height // stride, width // stride
    downscaled_mask = cv2.resize(
        planes[1], None, fx=1 / stride, fy=1 / stride, interpolation=cv2.INTER_CUBIC
    )
    heatmaps = [
        _render_heatmap(points, cells, stride, settings["sigma"])
        for points in joints.swapaxes(0, 1)
    ]
    fields = [plane for limb in limbs for plane in _render_field(joints[:, limb] / stride, cells)]
    targets = [*fields, *heatmaps, 1 - np.max(heatmaps, axis=0)]
    weights = [downscaled_mask[: cells[0], : cells[1]] / 255] * len(targets)
    return planes[0].transpose(2, 0, 1), np.array(weights + targets)


def _rotate_into_box(width, height, degrees):
    rotation = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    corners = rotation @ [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]]
    box = np.ceil(corners.max(axis=1)) - np.floor(corners.min(axis=1)) + 1
    rotation[:, 2] += (box - (width, height)) / 2
    return rotation, box.astype(int).tolist()


def _render_heatmap(points, cells, stride, sigma):
    y, x = np.indices(cells) * stride + (stride - 1) / 2
    plane = np.zeros(cells)
    for px, py in points[~np.isnan(points[:, 0])]:
        exponent = ((x - px) ** 2 + (y - py) ** 2) / (2 * sigma**2)
        plane = np.minimum(plane + np.exp(-exponent) * (exponent <= 4.6052), 1)
    return plane


def _render_field(limbs, cells):
    field, (y, x) = np.zeros((2, *cells)), np.indices(cells)
    for a, b in limbs:
        if not math.dist(a, b) > 0:
            continue
        unit = (b - a) / math.dist(a, b)
        low, high = np.round(np.minimum(a, b) - 1), np.round(np.maximum(a, b) + 1)
        is_in_box = (low[0] <= x) & (x < high[0]) & (low[1] <= y) & (y < high[1])
        field[:, is_in_box & (abs((x - a[0]) * unit[1] - (y - a[1]) * unit[0]) <= 1)] = unit[
            :, None
        ]
    return field


def heatmap(image, joints, settings, flip, crop, degrees, segmentation=None, mean=None):
    """DataHeatmap's data and label. `mean` is the part of the video's mean under the image."""
    size, outsize = settings["cropsize"], settings["outsize"]
    image, joints = image[..., ::-1].astype(np.float32), np.array(joints, float)
    if segmentation is not None:
        image[segmentation > 40] = 0
    if mean is not None:
        image -= cv2.resize(mean, image.shape[1::-1])
    image = np.pad(image, [(0, max(size - side, 0)) for side in image.shape[:2]] + [(0, 0)])
    if flip:
        image, joints[:, 0] = image[:, ::-1], image.shape[1] - joints[:, 0]
        for i in range(settings["dont_flip_first"], len(joints), 2):
            if settings["flip_joint_labels"]:
                joints[[i, i + 1]] = joints[[i + 1, i]]
    rotation = cv2.getRotationMatrix2D((size // 2, size // 2), degrees, 1)
    image = image[crop[1] : crop[1] + size, crop[0] : crop[0] + size].copy()
    image = cv2.resize(cv2.warpAffine(image, rotation, (size, size)), (outsize, outsize))
    joints = ((joints - crop) @ rotation[:, :2].T + rotation[:, 2]) / size
    y, x = np.indices((settings["label_height"], settings["label_width"]))
    squares = [(x - px) ** 2 + (y - py) ** 2 for px, py in joints * x.shape[::-1]]
    label = 4 / (1.5 * math.sqrt(2 * math.pi)) * np.exp(-np.array(squares) / (2 * 1.5**2))
    return image.transpose(2, 0, 1) * settings["scale"], label


def centernet(image, boxes, crop_size, stride):
    """The CenterNet layer's data, centermap, xy_offset, wh and mask."""
    scale_factor = min(np.divide(crop_size, image.shape[:2]))
    height, width = (int(scale_factor * side) for side in image.shape[:2])
    top, left = (crop_size[0] - height) // 2, (crop_size[1] - width) // 2
    data = np.zeros((*crop_size, 3))
    data[top : top + height, left : left + width] = cv2.resize(image, (width, height)) / 255
    y, x = np.indices([side // stride for side in crop_size])
    centermap, offset, wh, mask = (np.zeros((count, *x.shape)) for count in (1, 2, 2, 1))
    for first, last in (np.reshape(boxes, (-1, 2, 2)) * scale_factor + (left, top)) / stride:
        column, row = cell = ((first + last) / 2).astype(int)
        exponent = ((x - column) ** 2 + (y - row) ** 2) / (2 * 3**2)
        centermap = np.maximum(centermap, np.exp(-exponent) * (exponent <= 4.6052))
        offset[:, row, column], wh[:, row, column] = (first + last) / 2 - cell, np.log(last - first)
        mask[0, row, column] = 1
    return data.transpose(2, 0, 1), centermap, offset, wh, mask
