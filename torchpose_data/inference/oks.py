"""Object keypoint similarity (OKS): per-joint sigmas and non-maximum suppression."""

from collections import defaultdict
from typing import Any

import numpy as np

from ..core.jit import kernel
from ..skeleton.model import Skeleton
from ..skeleton.presets import find_preset

DEFAULT_SIGMA = 0.05  # COCO's range from 0.025 for an eye to 0.107 for a hip
_NMS_THRESHOLD = 0.9


def find_sigmas(skeleton: Skeleton) -> dict[str, float]:
    """By stored joint: the skeleton's sigma, or else that of the preset with the same joints."""
    preset = find_preset(skeleton.stored)
    return {**(preset.sigmas if preset else {}), **skeleton.sigmas}


def get_sigmas(skeleton: Skeleton) -> np.ndarray:
    """(K,) the sigmas of the stored joints, with `DEFAULT_SIGMA` for those that have none."""
    sigmas = find_sigmas(skeleton)
    return np.array([sigmas.get(name, DEFAULT_SIGMA) for name in skeleton.stored])


def suppress_duplicates(
    groups: list[Any], scores: np.ndarray, points: np.ndarray, crops: np.ndarray, sigmas: np.ndarray
) -> np.ndarray:
    """The rows of the top-down results that mmpose's OKS NMS keeps, by group and descending score.

    A repeated box index is dropped, and the higher box index wins a tie in score, so the result
    does not depend on the order of the rows.

    Args:
        groups: a key for each result. Only results with equal keys suppress each other.
        points: (N, K, 2) stored joints; 0, 0 for an undetected joint.
        crops: (N, 5) the box index, then x, y, width and height of the padded box.
    """
    rows_by_group: dict[Any, dict[float, int]] = defaultdict(dict)
    for row, (group, box_index) in enumerate(zip(groups, crops[:, 0].tolist(), strict=True)):
        rows_by_group[group].setdefault(box_index, row)
    # Undetected joints would all coincide at 0, 0, so each is moved to its crop's corner.
    points = np.where(points.any(2, keepdims=True), points, crops[:, None, 1:3])
    areas = crops[:, 3] * crops[:, 4]
    selected = [np.zeros(0, np.int64)]
    for rows_by_box in rows_by_group.values():
        ranked = sorted((scores[row], box_index, row) for box_index, row in rows_by_box.items())
        rows = np.array([row for *_, row in reversed(ranked)])
        selected.append(rows[_compute_nms_mask(points[rows], areas[rows], (2 * sigmas) ** 2)])
    return np.concatenate(selected)


@kernel
def _compute_nms_mask(points: np.ndarray, areas: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Which instances, sorted by descending score, no earlier kept instance suppresses."""
    is_selected = np.ones(len(points), np.bool_)
    max_dissimilarity = (1 - _NMS_THRESHOLD) * len(variances)
    for a in range(len(points)):
        for b in range(a + 1, len(points) if is_selected[a] else 0):
            dissimilarity = 0.0
            for k in range(len(variances)):
                dx, dy = points[a, k, 0] - points[b, k, 0], points[a, k, 1] - points[b, k, 1]
                exponent = (dx * dx + dy * dy) / variances[k] / (areas[a] + areas[b])
                dissimilarity += 1 - np.exp(-exponent)
                if dissimilarity >= max_dissimilarity:
                    break
            is_selected[b] &= not dissimilarity < max_dissimilarity
    return is_selected
