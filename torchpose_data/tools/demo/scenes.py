"""Stick-figure scenes with COCO annotations: data for trials and timings, with no download."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg

from ...core.errors import ConfigError
from ...skeleton.presets import COCO
from .figures import JOINTS, compute_outline, draw_figure, sample_figure

CocoEntry = dict[str, Any]

_MIN_SIDE = 32
_OCCLUSION_PROBABILITY = 0.15
_UNLABELLED_PROBABILITY = 0.15
_CROWD_PROBABILITY = 0.1
_OCCLUDABLE_JOINTS = [JOINTS.index(name) for name in JOINTS if name.endswith(("elbow", "knee"))]


def write_scenes(
    directory: str | Path,
    count: int,
    *,
    seed: int = 0,
    name: str = "train",
    size: tuple[int, int] = (256, 192),
    people: int | tuple[int, int] = (1, 3),
) -> Path:
    """Write `count` JPEGs to `directory/name/` and their annotations to `directory/name.json`.

    `size` is (width, height). `people` is the figure count of a scene, or its (min, max)
    range; the first is always labelled. A scene depends on its seed, name and number, so sets
    with different names differ. Returns the path of the annotations.
    """
    min_people, max_people = (people, people) if isinstance(people, int) else people
    if count < 1 or not 1 <= min_people <= max_people or min(size) < _MIN_SIDE:
        raise ConfigError(
            f"count and people must be >= 1, and size >= {_MIN_SIDE}; "
            f"got count={count}, people={people}, size={size}"
        )
    limbs = [[JOINTS.index(j) + 1 for j in limb] for limb in COCO.limbs if "neck" not in limb]
    category = {"name": "person", "keypoints": JOINTS, "skeleton": limbs}

    def draw_scene(rng: np.random.Generator) -> tuple[np.ndarray, list[CocoEntry]]:
        return _draw_scene(rng, size, int(rng.integers(min_people, max_people + 1)))

    return write_coco(Path(directory), name, count, seed, draw_scene, category)


def write_coco(
    directory: Path,
    name: str,
    count: int,
    seed: int,
    draw_scene: Callable[[np.random.Generator], tuple[np.ndarray, list[CocoEntry]]],
    category: CocoEntry,
) -> Path:
    """Save `count` scenes from `draw_scene`, which returns RGB pixels and their annotations."""
    (directory / name).mkdir(parents=True, exist_ok=True)
    images = []
    annotations = []
    for n in range(1, count + 1):
        pixels, scene_annotations = draw_scene(np.random.default_rng([seed, n, *name.encode()]))
        file_name = f"{name}/{n:06d}.jpg"
        height, width = pixels.shape[:2]
        jpeg = simplejpeg.encode_jpeg(pixels, 90, colorsubsampling="420")
        (directory / file_name).write_bytes(jpeg)
        images.append({"id": n, "file_name": file_name, "width": width, "height": height})
        annotations += [{"image_id": n, "category_id": 1} | entry for entry in scene_annotations]
    document = {
        "info": {"description": "Scenes drawn by torchpose_data"},
        "images": images,
        "annotations": [{"id": n, **annotation} for n, annotation in enumerate(annotations, 1)],
        "categories": [{"id": 1, **category}],
    }
    path = directory / f"{name}.json"
    path.write_text(json.dumps(document), encoding="utf-8")
    return path


def write_lists(scenes: str | Path) -> tuple[Path, Path]:
    """Write a DataHeatmap list and a box list beside a scenes file, and return their paths.

    Each has one line per image: the joints of its first person, or the boxes of all but crowds.
    """
    scenes = Path(scenes)
    document = json.loads(scenes.read_text(encoding="utf-8"))
    people: dict[int, list[CocoEntry]] = {image["id"]: [] for image in document["images"]}
    for annotation in document["annotations"]:
        if not annotation["iscrowd"]:
            people[annotation["image_id"]].append(annotation)
    pose_lines = []
    box_lines = []
    for image in document["images"]:
        points = np.reshape(people[image["id"]][0]["keypoints"], (-1, 3))[:, :2]
        coordinates = ",".join(f"{value:g}" for value in points.flat)
        boxes = (person["bbox"] for person in people[image["id"]])
        corners = " ".join(f"{x:g} {y:g} {x + w:g} {y + h:g}" for x, y, w, h in boxes)
        pose_lines.append(f"{image['file_name']} {coordinates} 0,0,0,0,0 0\n")
        box_lines.append(f"{image['file_name']} {corners}\n")
    pose_list, box_list = (scenes.with_name(f"{scenes.stem}_{s}.txt") for s in ("poses", "boxes"))
    pose_list.write_text("".join(pose_lines), encoding="utf-8")
    box_list.write_text("".join(box_lines), encoding="utf-8")
    return pose_list, box_list


def _draw_scene(
    rng: np.random.Generator, size: tuple[int, int], people: int
) -> tuple[np.ndarray, list[CocoEntry]]:
    pixels = draw_background(rng, size)
    crowds = [_draw_crowd(rng, pixels, size)] if rng.random() < _CROWD_PROBABILITY else []
    annotations = []
    for n, slot in enumerate(rng.permutation(people)):
        x_fraction = (slot + rng.uniform(0.3, 0.7)) / people
        joints, height = sample_figure(rng, size, rng.uniform(0.55, 0.9) * min(size), x_fraction)
        draw_figure(pixels, joints, height, rng)
        is_unlabelled = n and rng.random() < _UNLABELLED_PROBABILITY
        flags = np.zeros(17, int) if is_unlabelled else _occlude_joint(rng, pixels, joints, height)
        annotations.append(make_annotation(joints, flags, compute_outline(joints, height, size)))
    return pixels, annotations + crowds


def draw_background(rng: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
    """Return dark low-frequency noise, which contrasts with the bright figures."""
    noise = rng.integers(50, 130, (6, 8, 1)) + rng.integers(-20, 20, (6, 8, 3))
    return cv2.resize(noise.astype(np.uint8), size)


def _occlude_joint(
    rng: np.random.Generator, pixels: np.ndarray, joints: np.ndarray, height: float
) -> np.ndarray:
    """Randomly occlude an elbow or a knee. Return COCO's flags: 2 visible, 1 occluded."""
    flags = np.full(len(JOINTS), 2)
    if rng.random() < _OCCLUSION_PROBABILITY:
        joint = rng.choice(_OCCLUDABLE_JOINTS)
        corners = np.rint(joints[joint] + 0.05 * height * np.array([[-1], [1]])).astype(int)
        cv2.rectangle(pixels, corners[0].tolist(), corners[1].tolist(), (90, 90, 90), cv2.FILLED)
        flags[joint] = 1
    return flags


def make_annotation(joints: np.ndarray, flags: np.ndarray, outline: np.ndarray) -> CocoEntry:
    points = np.where(flags[:, None] > 0, joints.round(2), 0).tolist()
    return {
        "keypoints": [v for xy, f in zip(points, flags.tolist(), strict=True) for v in (*xy, f)],
        "num_keypoints": int(np.count_nonzero(flags)),
        "bbox": np.r_[outline.min(0), np.ptp(outline, axis=0)].round(2).tolist(),
        "area": round(cv2.contourArea(outline.astype(np.float32)), 2),
        "segmentation": [outline.round(2).ravel().tolist()],
        "iscrowd": 0,
    }


def _draw_crowd(rng: np.random.Generator, pixels: np.ndarray, size: tuple[int, int]) -> CocoEntry:
    """Draw small background figures, annotated as one run-length region like COCO's crowds."""
    w, h = size[0] // 3, min(size) // 4
    x, y = int(rng.integers(size[0] - w)), int(rng.integers(size[1] // 4))
    for x_fraction in np.linspace(0.1, 0.9, 5):
        joints, height = sample_figure(rng, (w, h), 0.8 * h, x_fraction)
        draw_figure(pixels[y : y + h, x : x + w], joints, height, rng)
    runs = [x * size[1] + y, *[h, size[1] - h] * (w - 1), h]  # column-major
    return {
        "keypoints": [0] * 3 * len(JOINTS),
        "num_keypoints": 0,
        "bbox": [x, y, w, h],
        "area": w * h,
        "segmentation": {"size": size[::-1], "counts": [*runs, size[0] * size[1] - sum(runs)]},
        "iscrowd": 1,
    }
