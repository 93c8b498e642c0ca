"""One stick figure: a random pose of COCO's 17 joints, its drawing and its outline.

A figure faces the viewer. Both sides have the same colours, and each limb is shaded along its
outer edge, so a mirrored figure is a true figure with left and right swapped.
"""

import cv2
import numpy as np

from ...skeleton.presets import COCO
from .shapes import compute_normal, draw_disc, draw_polygon, draw_segment, get_rotation_matrix

JOINTS = list(COCO.stored)

_SIDES = {"left": 1, "right": -1}  # a figure's left is on the viewer's right
# For the left side, in figure heights: x outwards, y down.
_FIXED_POSITIONS = {
    "eye": (0.045, -0.42),
    "ear": (0.11, -0.385),
    "shoulder": (0.12, -0.22),
    "hip": (0.07, 0.07),
}
_TORSO = ("left_shoulder", "left_hip", "right_hip", "right_shoulder")
_NOSE = (0, -0.36)
# start, end, length, outward angle range in degrees relative to the parent bone, RGB
_BONES = [
    ("shoulder", "elbow", 0.16, (10, 100), (250, 150, 40)),
    ("elbow", "wrist", 0.15, (-30, 70), (245, 235, 70)),
    ("hip", "knee", 0.2, (0, 35), (70, 140, 255)),
    ("knee", "ankle", 0.19, (-25, 10), (70, 230, 230)),
]
# radius, RGB
_DOTS = {
    "wrist": (0.035, (255, 90, 200)),
    "ankle": (0.035, (240, 240, 240)),
    "ear": (0.03, (170, 90, 240)),
    "eye": (0.022, (10, 10, 10)),
    "nose": (0.024, (230, 30, 30)),
}
_SHIRT_RGB = (70, 200, 90)
_SKIN_RGB = (250, 205, 165)
_HEAD_RADIUS = 0.105
_LIMB_RADIUS = 0.028
_MARGIN = 0.045


def sample_figure(
    rng: np.random.Generator, size: tuple[int, int], height: float, x_fraction: float
) -> tuple[np.ndarray, float]:
    """Return (17, 2) joints in an image of `size`, near `x_fraction`, and the fitted height."""
    joints = _sample_pose(rng) @ get_rotation_matrix(rng.uniform(-12, 12))
    low, high = joints.min(0) - 2 * _MARGIN, joints.max(0) + 2 * _MARGIN
    height = min(height, *(np.subtract(size, 1) / (high - low)))
    offset = np.multiply(size, (x_fraction, rng.uniform(0.3, 0.7)))
    offset = offset.clip(-low * height, np.subtract(size, 1) - high * height)
    return joints * height + offset, height


def _sample_pose(rng: np.random.Generator) -> np.ndarray:
    positions = {"nose": np.array(_NOSE)}
    for side, sign in _SIDES.items():
        half = {part: np.array(position) for part, position in _FIXED_POSITIONS.items()}
        angles: dict[str, float] = {}
        for start, end, length, angle_range, _ in _BONES:
            angles[end] = angles.get(start, 0) + rng.uniform(*angle_range)
            half[end] = half[start] + length * get_rotation_matrix(angles[end])[1]
        positions |= {f"{side}_{part}": position * (sign, 1) for part, position in half.items()}
    return np.array([positions[name] for name in JOINTS])


def compute_outline(joints: np.ndarray, height: float, size: tuple[int, int]) -> np.ndarray:
    """Return an (N, 2) convex polygon around the figure."""
    directions = np.concatenate([get_rotation_matrix(a) * height for a in (0, 45, 180, 225)])
    body = joints[:, None] + _MARGIN * directions
    head = _get_head_centre(joints) + (_HEAD_RADIUS + 0.01) * directions
    points = np.concatenate([*body, head]).clip(0, size).astype(np.float32)
    return cv2.convexHull(points)[:, 0].astype(np.float64)


def _get_head_centre(joints: np.ndarray) -> np.ndarray:
    return (joints[JOINTS.index("left_ear")] + joints[JOINTS.index("right_ear")]) / 2


def draw_figure(
    pixels: np.ndarray, joints: np.ndarray, height: float, rng: np.random.Generator
) -> None:
    """Draw the figure on an RGB image, with a random tint."""
    positions = dict(zip(JOINTS, joints, strict=True))
    tint = rng.uniform(0.8, 1, 3)
    torso = [positions[name] for name in _TORSO]
    head = _get_head_centre(joints)
    radius = _LIMB_RADIUS * height
    draw_segment(pixels, head, np.mean(torso, 0), radius, tint * _SKIN_RGB)
    draw_polygon(pixels, torso, tint * _SHIRT_RGB)
    for side, sign in _SIDES.items():
        for start, end, _, _, color in _BONES:
            first, last = positions[f"{side}_{start}"], positions[f"{side}_{end}"]
            draw_segment(pixels, first, last, radius, tint * color)
            offset = sign * radius * compute_normal(first, last)
            draw_polygon(pixels, [first, last, last + offset, first + offset], tint * color * 0.55)
    draw_disc(pixels, head, _HEAD_RADIUS * height, tint * _SKIN_RGB)
    for name, point in positions.items():
        if dot := _DOTS.get(name.rpartition("_")[2]):
            draw_disc(pixels, point, dot[0] * height, tint * dot[1])
