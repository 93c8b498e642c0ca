"""Datasets whose loader states and next batches release 0.1.0 saved in old_states.json."""

import json

import cv2
import numpy as np
from torch.utils.data import ConcatDataset, Subset

import torchpose_data as tpd
from tests.support.paths import DATA

STATES_PATH = DATA / "old_states.json"


def datasets(directory):
    rows = range(6)
    for i in rows:
        cv2.imwrite(str(directory / f"{i}.png"), np.full((90, 120, 3), 20 * i, np.uint8))
    images = [{"id": i, "file_name": f"{i}.png", "height": 90, "width": 120} for i in rows]
    common = {"category_id": 1, "bbox": [10, 12.5, 70, 60]}
    objects = [common | {"image_id": i, "keypoints": [30 + i, 40, 2, 60, 50.5, 1]} for i in rows]
    category = {"id": 1, "name": "a", "keypoints": ["left_x", "right_x"], "skeleton": [[1, 2]]}
    coco = {"images": images, "annotations": objects, "categories": [category]}
    (directory / "set.json").write_text(json.dumps(coco))
    (directory / "boxes.txt").write_text("".join(f"{i}.png 10 1{i} 70 60\n" for i in rows))
    crop = {"crop_size_x": 64, "crop_size_y": 64, "meta": True}
    jitter = {"crop_size": 64, "scale_min": 0.7, "scale_max": 1.3, "shift_max": 0.1, "meta": True}
    cpm = tpd.CPMDataset(directory / "set.json", scale_by="height", **crop)  # the default in 0.1.0
    lmdb = tpd.CPMLmdbDataset(DATA / "golden/cpm/coco_lmdb", **crop)
    return {
        "cpm": cpm,
        "lmdb": ConcatDataset([lmdb, lmdb]),
        "centernet": tpd.CenterNetDataset(directory / "set.json", **jitter),
        "box list": tpd.CenterNetDataset(directory / "boxes.txt", num_classes=1, **jitter),
        "mixed": ConcatDataset([Subset(cpm, [4, 4, 1]), cpm]),
    }


def create_loader(dataset):
    return tpd.make_loader(dataset, 2, num_workers=0, seed=3)


def summarize_batch(batch):
    _, meta = batch
    return [meta.index.tolist(), meta.matrix[:, :, 2].flatten().tolist()]
