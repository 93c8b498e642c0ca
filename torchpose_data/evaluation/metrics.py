"""The scores that only keypoints have: PCK, pixel errors, and AP by joint and by part."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ..core.errors import ConfigError
from ..skeleton.presets import get_wholebody_parts
from .ground_truth import TrueInstances
from .matching import Matcher
from .protocols import Protocol
from .results import PredictedInstances, ResultList

_AUC_THRESHOLDS = np.arange(20) / 20 * 30  # pixels, as in mmpose
_CROWD_LEVELS = {"easy": (-math.inf, 0.2), "medium": (0.2, 0.8), "hard": (0.8, math.inf)}


def compute_joint_scores(
    matcher: Matcher, names: list[str], rules: Protocol, notes: list[str],
    pck_threshold: float | None, nme_joints: Sequence[str] | None,
) -> dict[str, Any]:  # fmt: skip
    """The fields of `Scores` that measure the joints `names`. Appends to `notes`."""
    truth = matcher.truth
    errors = matcher.compute_errors()
    is_correct = errors <= _compute_pck_radii(truth, pck_threshold, notes)[:, None]
    is_scored = (truth.joints[..., 2] > 0) & ~truth.is_ignored[:, None]
    is_measured = is_scored & np.isfinite(errors)
    nme_sizes = _compute_nme_sizes(truth, names, nme_joints, notes)[:, None]
    normalized = errors / np.where(nme_sizes > 0, nme_sizes, np.nan)
    if count := (is_scored & ~is_measured).sum():
        notes.append(
            f"{count:,} of {is_scored.sum():,} joints were missed. The mean error and NME exclude "
            "them; in the other scores their error is infinite."
        )
    ap, ar, pck, median_error, auc = {}, {}, {}, {}, []
    for k, name in enumerate(names):
        predicted = matcher.predicted.select_joints([k])
        predicted = predicted.take(predicted.joints[:, 0].any(1))
        single = Matcher(truth.select_joints([k]), predicted, matcher.sigmas[[k]])
        ap[name], ar[name] = single.compute_ap().mean(1).tolist()
        pck[name] = _compute_statistic(np.mean, is_correct[is_scored[:, k], k])
        median_error[name] = _compute_statistic(np.median, errors[is_scored[:, k], k])
        auc.append(_compute_statistic(np.mean, errors[is_scored[:, k], k, None] < _AUC_THRESHOLDS))
    is_included = [name.lower() not in rules.pck_excluded for name in names]
    return {
        "pck": _compute_statistic(np.mean, is_correct[is_scored & is_included]),
        "median_error": _compute_statistic(np.median, errors[is_scored]),
        "mean_error": _compute_statistic(np.mean, errors[is_measured]),
        "auc": _compute_statistic(np.nanmean, np.array(auc)),
        "nme": _compute_statistic(np.mean, normalized[is_scored & np.isfinite(normalized)]),
        "ap_by_joint": ap,
        "ar_by_joint": ar,
        "pck_by_joint": pck,
        "median_error_by_joint": median_error,
    }


def compute_wholebody_aps(
    matcher: Matcher, predicted: PredictedInstances, results: ResultList, stored: Sequence[str],
    names: list[str], max_count: int,
) -> dict[str, float]:  # fmt: skip
    """The AP of each COCO-WholeBody part that has a joint in `names`, the scored joints."""
    ap_by_part = {}
    for part, joints in get_wholebody_parts(stored).items():
        if columns := np.flatnonzero(np.isin(names, stored[joints])).tolist():
            score_key = "score" if part == "body" else f"{part}_score"
            ranked = results.rescore(predicted.select_joints(columns), score_key)
            truth = matcher.truth.select_joints(columns)
            ap = Matcher(truth, ranked, matcher.sigmas[columns], max_count).compute_ap()[0]
            ap_by_part[part] = float(ap.mean())
    return ap_by_part


def compute_crowd_level_aps(matcher: Matcher, crowd_indices: np.ndarray) -> dict[str, float]:
    """The AP of CrowdPose's three levels, given the `crowdIndex` for each image index."""
    ap_by_level = {}
    for level, (minimum, limit) in _CROWD_LEVELS.items():
        is_selected = (crowd_indices >= minimum) & (crowd_indices < limit)
        truth = matcher.truth.take(is_selected[matcher.truth.images])
        predicted = matcher.predicted.take(is_selected[matcher.predicted.images])
        ap_by_level[level] = float(Matcher(truth, predicted, matcher.sigmas).compute_ap()[0].mean())
    return ap_by_level


def _compute_pck_radii(truth: TrueInstances, threshold: Any, notes: list[str]) -> np.ndarray:
    is_valid = isinstance(threshold, Real) and 0 < float(threshold) < math.inf
    if threshold is not None and not is_valid:
        raise ConfigError(f"pck_threshold must be a number above 0; got {threshold!r:.80}")
    is_pckh = np.isfinite(truth.head_sizes[~truth.is_ignored]).all()
    fraction = float(threshold or (0.5 if is_pckh else 0.05))
    unit = "head size (PCKh)" if is_pckh else "box's longer side"
    notes.append(f"PCK counts joints within {fraction:g} of the {unit}.")
    return fraction * (truth.head_sizes if is_pckh else truth.boxes[:, 2:].max(1))


def _compute_nme_sizes(
    truth: TrueInstances, names: list[str], pair: Any, notes: list[str]
) -> np.ndarray:
    """The length that normalizes each instance's errors; 0 if it has none."""
    if pair is None:
        notes.append("NME is relative to the box's longer side.")
        return np.asarray(truth.boxes[:, 2:].max(1))
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and pair[0] != pair[1]
    if not (is_pair and all(name in names for name in pair)):
        raise ConfigError(f"nme_joints must be two of {', '.join(names):.300}; got {pair!r:.80}")
    first, second = (truth.joints[:, names.index(name)] for name in pair)
    sizes = np.hypot(*(first - second)[:, :2].T) * ((first[:, 2] > 0) & (second[:, 2] > 0))
    count = (sizes[~truth.is_ignored] == 0).sum()
    suffix = f"; it excludes {count:,} instances that lack that distance" if count else ""
    notes.append(f"NME is relative to the distance from {pair[0]} to {pair[1]}{suffix}.")
    return np.asarray(sizes)


def _compute_statistic(statistic: Callable[[np.ndarray], Any], values: np.ndarray) -> float:
    return float(statistic(values)) if values.size else math.nan
