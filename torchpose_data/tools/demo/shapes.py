"""Antialiased shapes at subpixel positions."""

import cv2
import numpy as np

_FRACTION_BITS = 4  # of OpenCV's fixed-point coordinates


def get_rotation_matrix(degrees: float) -> np.ndarray:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]])


def compute_disc_hull(centres: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return the (N, 2) convex hull of the discs."""
    circle = np.array([get_rotation_matrix(degrees)[0] for degrees in range(0, 360, 20)])
    points = centres[:, None] + radii[:, None, None] * circle
    return cv2.convexHull(points.reshape(-1, 2).astype(np.float32))[:, 0].astype(np.float64)


def draw_segment(
    pixels: np.ndarray, start: np.ndarray, end: np.ndarray, radius: float, color: np.ndarray
) -> None:
    offset = radius * compute_normal(start, end)
    draw_polygon(pixels, [start - offset, end - offset, end + offset, start + offset], color)
    draw_disc(pixels, start, radius, color)


def compute_normal(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    dx, dy = end - start
    return np.array([dy, -dx]) / np.hypot(dx, dy)


def draw_polygon(pixels: np.ndarray, corners: list[np.ndarray], color: np.ndarray) -> None:
    points = np.rint(np.multiply(corners, 2**_FRACTION_BITS)).astype(np.int32)
    cv2.fillConvexPoly(pixels, points, color.tolist(), cv2.LINE_AA, _FRACTION_BITS)


def draw_disc(pixels: np.ndarray, centre: np.ndarray, radius: float, color: np.ndarray) -> None:
    x, y, r = (round(value * 2**_FRACTION_BITS) for value in (*centre.tolist(), radius))
    cv2.circle(pixels, (x, y), r, color.tolist(), cv2.FILLED, cv2.LINE_AA, _FRACTION_BITS)
