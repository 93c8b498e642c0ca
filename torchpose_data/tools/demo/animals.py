"""Mice seen from above. Unlike people, they are long and thin, and face any way."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from .scenes import CocoEntry, draw_background, make_annotation, write_coco
from .shapes import compute_disc_hull, draw_disc, draw_polygon, draw_segment, get_rotation_matrix

_SCENE_SIZE = (256, 192)  # width, height

# In body lengths, for a mouse that faces up the image: x to its right, y towards its tail.
_JOINT_POSITIONS = {
    "snout": (0, -0.5),
    "left_ear": (-0.11, -0.27),
    "right_ear": (0.11, -0.27),
    "left_paw": (-0.17, 0.3),
    "right_paw": (0.17, 0.3),
    "tail_base": (0, 0.5),
}
_LIMBS = [(1, 2), (1, 3), (2, 4), (3, 5), (4, 6), (5, 6)]  # COCO counts joints from 1
_SPINE = np.array([(0, -0.48), (0, -0.25), (0, 0), (0, 0.3), (0, 0.46)])
_SPINE_RADII = np.array([0.025, 0.1, 0.12, 0.15, 0.04])
_TAIL = np.array([(0, 0.5), (0, 0.65), (0, 0.8)])
_JOINT_RADII = np.array([0.03, 0.055, 0.055, 0.04, 0.04, 0.02])
_FUR_RGB = np.array([235, 225, 205])
_SKIN_RGB = np.array([240, 130, 140])


def write_animals(directory: str | Path, count: int, *, name: str = "train") -> Path:
    """Write `count` scenes of one or two mice, as `write_scenes` does for stick figures."""
    category = {"name": "mouse", "keypoints": list(_JOINT_POSITIONS), "skeleton": _LIMBS}
    return write_coco(Path(directory), name, count, 0, _draw_scene, category)


def _draw_scene(rng: np.random.Generator) -> tuple[np.ndarray, list[CocoEntry]]:
    pixels = draw_background(rng, _SCENE_SIZE)
    annotations = []
    for half in rng.permutation(2)[: rng.integers(1, 3)]:  # each mouse keeps to its own half
        position = (half + rng.uniform(0.4, 0.6)) / 2, rng.uniform(0.25, 0.75)
        annotations.append(_draw_mouse(rng, pixels, np.multiply(_SCENE_SIZE, position)))
    return pixels, annotations


def _draw_mouse(rng: np.random.Generator, pixels: np.ndarray, centre: np.ndarray) -> CocoEntry:
    """Draw a mouse, and return its annotation."""
    length = rng.uniform(60, 72)
    bend = rng.uniform(-0.4, 0.4)
    heading = get_rotation_matrix(rng.uniform(0, 360))

    def transform_points(points: np.ndarray) -> np.ndarray:
        bent = points + bend * points[:, 1:] ** 2 * (1, 0)
        return centre + length * bent @ heading

    joints = transform_points(np.array([*_JOINT_POSITIONS.values()]))
    spine = transform_points(_SPINE)
    tint = rng.uniform(0.8, 1, 3)
    for start, end in pairwise(transform_points(_TAIL)):
        draw_segment(pixels, start, end, 0.015 * length, tint * _SKIN_RGB)
    for index in range(len(spine) - 1):
        hull = compute_disc_hull(spine[index : index + 2], length * _SPINE_RADII[index : index + 2])
        draw_polygon(pixels, list(hull), tint * _FUR_RGB)
    for joint, radius in zip(joints, length * _JOINT_RADII, strict=True):
        draw_disc(pixels, joint, radius, tint * _SKIN_RGB)
    outline = compute_disc_hull(np.r_[joints, spine], length * np.r_[_JOINT_RADII, _SPINE_RADII])
    return make_annotation(joints, np.full(len(joints), 2), outline)
