"""Small annotation files of each format, and helpers to compare and corrupt them."""

import copy
import json
import random

import numpy as np
from PIL import Image

from torchpose_data.annotations.load import load_annotations
from torchpose_data.annotations.pose_records import PoseRecords
from torchpose_data.core.errors import ConfigError, DataError

NAMES = ["head", "left_paw", "right_paw"]


def write_image(path, height=40, width=60, value=255, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (width, height), value).save(path, **options)
    return path


def write_json(directory, content, name="set.json"):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def make_rectangle(x, y, w, h):
    return [x, y, x + w, y, x + w, y + h, x, y + h]


def make_coco_object(image_id, box, keypoints, **overrides):
    fields = {"image_id": image_id, "category_id": 1, "iscrowd": 0, "bbox": list(box)}
    fields |= {"area": box[2] * box[3], "segmentation": [make_rectangle(*box)]}
    return fields | {"keypoints": list(keypoints), "num_keypoints": 2} | overrides


def make_coco_content():
    """Image 7 has a labelled and an unlabelled animal, image 8 nothing, image 9 one animal."""
    return {
        "images": [
            {"id": i, "file_name": f"{i}.jpg", "height": 40, "width": 60} for i in (7, 8, 9)
        ],
        "annotations": [
            make_coco_object(7, (2, 4, 20, 30), [10, 6, 2, 4, 30, 1, 0, 0, 0], id=1),
            make_coco_object(9, (30, 10, 10, 20), [35, 12, 2, 31, 28, 2, 39, 28, 2], id=2),
            make_coco_object(7, (40, 10, 10, 20), [0] * 9, id=3),
        ],
        "categories": [
            {"id": 1, "name": "cat", "keypoints": list(NAMES), "skeleton": [[1, 2], [1, 3]]}
        ],
    }


def summarize(annotations):
    """Return the data that training uses, as builtin values."""
    images = range(len(annotations))
    arrays = ("sizes", "starts", "boxes", "areas", "classes", "crowd", "joints")
    masks = map(annotations.miss_mask, images)
    return {name: getattr(annotations, name).round(3).tolist() for name in arrays[:5]} | {
        "crowd": annotations.crowd.tolist(),
        "joints": annotations.joints.round(3).tolist(),
        "paths": [annotations.image_path(i) for i in images],
        "masks": [mask if mask is None else mask.tobytes() for mask in masks],
        "class_names": annotations.class_names,
        "skeleton": annotations.skeleton(),
    }


_EDGE_VALUES = [None, True, -1, 0, 0.5, 3, 1e39, -1e300, 2**70, float("nan"), float("inf")]
_EDGE_VALUES += [
    "",
    "x",
    "nan",
    "\0",
    "0" * 300,
    [],
    {},
    [[]],
    [0],
    [[1, 2]],
    [None],
    {"counts": "~"},
]


def generate_corrupted_copies(content, count, seed=0):
    """Copies of `content` with one or two values removed, repeated or replaced."""
    rng = random.Random(seed)
    for _ in range(count):
        corrupted = copy.deepcopy(content)
        for _ in range(rng.randint(1, 2)):
            parent, key = _choose_entry(corrupted, rng)
            if rng.random() < 0.25:
                del parent[key]
            elif isinstance(parent, list) and rng.random() < 0.15:
                parent.append(copy.deepcopy(parent[key]))
            else:
                parent[key] = copy.deepcopy(rng.choice(_EDGE_VALUES))
        yield corrupted


def _choose_entry(parent, rng):
    key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    child = parent[key]
    should_descend = isinstance(child, dict | list) and child and rng.random() < 0.85
    return _choose_entry(child, rng) if should_descend else (parent, key)


def is_usable(path):
    """Return whether the full file loads. Errors other than DataError and ConfigError propagate."""
    try:
        annotations = load_annotations(path)
        records = PoseRecords(annotations, annotations.skeleton())
        for i in range(len(annotations)):
            annotations.miss_mask(i), annotations.all_mask(i), annotations.mask_identity(i)
            annotations.image_id(i), records.image_with_rows(i)
    except (DataError, ConfigError):
        return False
    assert np.isfinite(annotations.boxes).all()
    for record in map(records.metadata, range(len(records))):
        assert np.isfinite(record.joints).all()
        assert np.isfinite(record.centres).all()
        assert 0 < record.scales[0] < np.inf
    return True
