"""Annotation files with joints set by the test, and batches of their ground truth."""

import json

import cv2
import numpy as np
from torch.utils.data import default_collate

import torchpose_data as tpd


def write_coco(directory, images, categories, size=(368, 368)):
    """`images` maps an id to its objects: (category id, (K, 2) joints with NaN if unlabelled)."""
    cv2.imwrite(str(directory / "blank.png"), np.zeros((size[1], size[0], 3), np.uint8))
    records = [
        {"image_id": image, "category_id": category, **_make_make_fields(np.asarray(joints, float))}
        for image, objects in images.items()
        for category, joints in objects
    ]
    entry = {"file_name": "blank.png", "width": size[0], "height": size[1]}
    document = {
        "images": [{"id": image, **entry} for image in images],
        "annotations": [{"id": n, **record} for n, record in enumerate(records, 1)],
        "categories": [
            {"id": category, "name": f"kind {category}", "keypoints": list(names)}
            for category, names in categories.items()
        ],
    }
    (directory / "objects.json").write_text(json.dumps(document))
    return directory / "objects.json"


def _make_make_fields(joints):
    low, high = np.nanmin(joints, 0) - 4, np.nanmax(joints, 0) + 4
    flags = 2 * np.isfinite(joints[:, :1])
    keypoints = np.hstack([np.nan_to_num(joints), flags]).ravel().tolist()
    return {"keypoints": keypoints, "bbox": [*low, *(high - low)]}


def collate_dataset(dataset, **params):
    """All samples as one batch, with its meta."""
    return default_collate([dataset.replay(i, **params) for i in range(len(dataset))])


def decode_targets(dataset, sample, meta=None, **options):
    if isinstance(dataset, tpd.CenterNetDataset):
        return tpd.decode_boxes(dataset, *sample[1:5], meta, **options)
    label = dataset.split_label(sample.label)
    return tpd.decode_people(dataset, label.pafs, label.heatmaps, meta, **options)


def decode_results(dataset, **params):
    sample, meta = collate_dataset(dataset, **params)
    return tpd.coco_results(dataset, decode_targets(dataset, sample, meta), meta)


def get_points(record):
    """(K, 2), with NaN where a joint is missing."""
    keypoints = np.reshape(record["keypoints"], (-1, 3))
    return np.where(keypoints[:, 2:] > 0, keypoints[:, :2], np.nan)


def assert_same_objects(records, expected, tolerance):
    """Each of the `expected` (K, 2) was decoded exactly once, with the same joints missing."""
    actual, expected = (
        np.array(sorted(objects, key=lambda points: np.nanmean(points[:, 0])))
        for objects in ([get_points(record) for record in records], np.asarray(expected, float))
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
