"""COCO's greedy matching of predictions to ground truth, and the AP and errors derived from it.

Similarities are computed for one prediction at a time, so memory is linear in the instance count.
"""

from collections.abc import Sequence

import numpy as np

from ..core.jit import kernel
from .ground_truth import TrueInstances
from .results import PredictedInstances

ALL_AREAS = (0.0, 1e10)
_AP_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_POINTS = np.linspace(0, 1, 101)
_PAIRING_THRESHOLDS = (*(0.5**2**n for n in range(10)), 0.0)  # each allows 1.4 times the distance
_EPSILON = float(np.spacing(1))
_MAX_EXPONENT = 746  # exp(-x) underflows to 0 above it


class Matcher:
    """Matches predictions to the true instances of their image and class.

    Args:
        sigmas: the OKS constant of each joint. If it is empty, boxes are matched by IoU.
        max_count: how many predictions of one image and class are kept, by descending score.
    """

    def __init__(
        self, truth: TrueInstances, predicted: PredictedInstances, sigmas: np.ndarray,
        max_count: float = np.inf,
    ) -> None:  # fmt: skip
        order = np.lexsort((-predicted.scores, get_group_keys(predicted)))
        groups = get_group_keys(predicted)[order]
        ranks = np.arange(len(order)) - np.searchsorted(groups, groups)
        self.predicted = predicted.take(order[ranks < max_count])
        self.truth = truth.take(np.argsort(get_group_keys(truth), kind="stable"))
        self.sigmas = sigmas

    def compute_ap(self, area_range: Sequence[float] = ALL_AREAS) -> np.ndarray:
        """(2, 10): AP and AR at each threshold, as means over classes; NaN with no ground truth."""
        predicted, (min_area, max_area) = self.predicted, area_range
        is_outside = (self.truth.areas < min_area) | (self.truth.areas > max_area)
        truth = self.truth._replace(is_ignored=self.truth.is_ignored | is_outside)
        classes, counts = np.unique(truth.classes[~truth.is_ignored], return_counts=True)
        if not len(classes):
            return np.full((2, len(_AP_THRESHOLDS)), np.nan)
        matches = self._find_matches(truth, predicted, _AP_THRESHOLDS)
        areas = predicted.boxes[:, 2] * predicted.boxes[:, 3]
        is_inside = (areas >= min_area) & (areas <= max_area)
        is_counted = np.where(matches < 0, is_inside, ~truth.is_ignored[matches])
        by_class = []
        for class_index, count in zip(classes, counts, strict=True):
            start, stop = np.searchsorted(predicted.classes, [class_index, class_index + 1])
            rows = start + np.argsort(-predicted.scores[start:stop], kind="stable")
            outcomes = zip(matches[:, rows] >= 0, is_counted[:, rows], strict=True)
            by_class.append([_integrate_precision(hits[mask], count) for hits, mask in outcomes])
        return np.transpose(np.mean(by_class, 0))

    def compute_errors(self) -> np.ndarray:
        """(N, K) pixels from each joint of `truth` to its prediction; infinite if there is none.

        Instances are matched as for AP at OKS 0.5. The remaining ones are then matched at
        decreasing thresholds, so that an inaccurate prediction is measured too.
        """
        errors = np.full(self.truth.joints.shape[:2], np.inf)
        rows, predicted = np.arange(len(errors)), self.predicted
        for threshold in _PAIRING_THRESHOLDS:
            truth = self.truth.take(rows)
            [matches] = self._find_matches(truth, predicted, np.array([threshold]))
            joints, matched = predicted.joints[matches >= 0], matches[matches >= 0]
            distances = np.linalg.norm((joints - truth.joints[matched])[..., :2], axis=2)
            errors[rows[matched]] = np.where(joints.any(2), distances, np.inf)
            rows = np.setdiff1d(rows[~truth.is_ignored], rows[matched])
            predicted = predicted.take(matches < 0)
        return errors

    def _find_matches(
        self, truth: TrueInstances, predicted: PredictedInstances, thresholds: np.ndarray
    ) -> np.ndarray:
        keys = get_group_keys(truth), get_group_keys(predicted)
        return _match_greedily(
            np.searchsorted(*keys), np.searchsorted(*keys, "right"), predicted.joints,
            predicted.boxes, truth.joints, truth.boxes, truth.areas, truth.crowd, truth.is_ignored,
            self.sigmas, thresholds,
        )  # fmt: skip


def get_group_keys(instances: TrueInstances | PredictedInstances) -> np.ndarray:
    """A key for each instance that sorts by class, then by image."""
    return instances.classes.astype(np.int64) << 40 | instances.images


def _integrate_precision(is_match: np.ndarray, true_count: int) -> tuple[float, float]:
    """COCO's 101-point AP and the recall, of predictions sorted by descending score."""
    true_positives = np.cumsum(is_match)
    precision = np.append(true_positives / np.arange(1, len(is_match) + 1), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    indices = np.searchsorted(true_positives / true_count, _RECALL_POINTS)
    return envelope[indices].mean(), is_match.sum() / true_count


@kernel
def _match_greedily(
    starts: np.ndarray, stops: np.ndarray, joints: np.ndarray, boxes: np.ndarray,
    true_joints: np.ndarray, true_boxes: np.ndarray, areas: np.ndarray, crowd: np.ndarray,
    is_ignored: np.ndarray, sigmas: np.ndarray, thresholds: np.ndarray,
) -> np.ndarray:  # fmt: skip
    """(thresholds, predictions): the row of the matched true instance, or -1.

    In order, prediction d takes the most similar unmatched row in `starts[d]:stops[d]`, and an
    ignored row only if no other reaches the threshold. `thresholds` are ascending.
    """
    matches = np.full((len(thresholds), len(starts)), -1)
    is_matched = np.zeros((len(thresholds), len(areas)), np.bool_)
    weights = 1 / (8 * sigmas * sigmas)
    for d, start in enumerate(starts):
        rows = slice(start, stops[d])
        if len(sigmas):
            similarities = _compute_oks(
                joints[d], true_joints[rows], true_boxes[rows], areas[rows], weights
            )
        else:
            similarities = _compute_iou(boxes[d], true_boxes[rows], crowd[rows])
        candidates = [start + n for n, value in enumerate(similarities) if value >= thresholds[0]]
        for level, threshold in enumerate(thresholds):
            best, best_key = -1, (0, threshold)
            for row in candidates:
                key = 1 - is_ignored[row], similarities[row - start]
                if key[1] >= threshold and key >= best_key and not is_matched[level, row]:
                    best, best_key = row, key
            if best >= 0:
                matches[level, d] = best
                is_matched[level, best] = not crowd[best]
    return matches


@kernel
def _compute_oks(
    joints: np.ndarray, true_joints: np.ndarray, boxes: np.ndarray, areas: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:  # fmt: skip
    """The OKS to each true instance; with no labelled joint, to its box at three times the size."""
    similarities = np.zeros(len(areas))
    for n in range(len(areas)):
        labelled_count = 0
        for k in range(len(weights)):
            labelled_count += true_joints[n, k, 2] > 0
        scale = 1 / (areas[n] + _EPSILON)
        for k in range(len(weights)):
            if true_joints[n, k, 2] > 0:
                dx, dy = joints[k, 0] - true_joints[n, k, 0], joints[k, 1] - true_joints[n, k, 1]
            elif labelled_count:
                continue
            else:
                dx = max(0.0, abs(joints[k, 0] - boxes[n, 0] - boxes[n, 2] / 2) - 1.5 * boxes[n, 2])
                dy = max(0.0, abs(joints[k, 1] - boxes[n, 1] - boxes[n, 3] / 2) - 1.5 * boxes[n, 3])
            exponent = (dx * dx + dy * dy) * weights[k] * scale
            if exponent < _MAX_EXPONENT:
                similarities[n] += np.exp(-exponent)
        similarities[n] /= labelled_count or len(weights)
    return similarities


@kernel
def _compute_iou(box: np.ndarray, boxes: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """The IoU of `box` with each of `boxes`; for a crowd, the intersection over `box`'s area."""
    overlaps = np.zeros(len(boxes))
    for n in range(len(boxes)):
        width = min(box[0] + box[2], boxes[n, 0] + boxes[n, 2]) - max(box[0], boxes[n, 0])
        height = min(box[1] + box[3], boxes[n, 1] + boxes[n, 3]) - max(box[1], boxes[n, 1])
        if width > 0 and height > 0:
            area = box[2] * box[3]
            union = area if crowd[n] else area + boxes[n, 2] * boxes[n, 3] - width * height
            overlaps[n] = width * height / union
    return overlaps
