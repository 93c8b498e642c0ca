"""Grouping heatmap peaks into instances: by part affinity fields first, then by distance.

Every peak starts as its own group. Two groups merge only if they have no joint in common, so the
limb graph may have cycles. `peaks` is (N, 3: x, y, height), and `joints` (N,) has the joint index
of each peak. A group is a linked list: `heads[peak]` is its first peak, and `successors[peak]` the
next one or -1.
"""

import math

import numpy as np

from ...core.jit import kernel
from .peaks import argsort_descending, find_peaks, get_peak_radius, locate_peak

# Merging by distance is quadratic. These limits bound its time on noise.
_MAX_GROUPS = 8192
_MAX_LINKS = 2**17
_WEAK_PEAK_RATIO = 0.5  # of the highest peak of the same joint
# As in OpenPose, a limb is sampled at 10 points, of which 8 must exceed the minimum.
_SAMPLE_COUNT = 10
_MAX_MISSES = 2
_MIN_AFFINITY = 0.05


@kernel
def group_peaks(
    fields: np.ndarray,
    heatmaps: np.ndarray,
    limbs: np.ndarray,
    components: np.ndarray,
    sigma: float,
    field_shift: float,
    threshold: float,
    max_peaks: int,
) -> np.ndarray:
    """(N, J, 3) x and y in cells and peak height, by descending total height; zeros if missing.

    `components` (J,) labels the connected components of the limb graph. A heatmap coordinate plus
    `field_shift` is the field coordinate. `max_peaks` limits the peaks of each joint, and N.
    """
    peaks, joints, offsets = _find_joint_peaks(heatmaps, sigma, threshold, max_peaks)
    heads = np.arange(len(peaks))
    successors = np.full(len(peaks), -1)
    links, scores = _find_field_links(fields, limbs, peaks, offsets, field_shift)
    _merge_groups(links, scores, joints, heads, successors, len(heatmaps))
    max_distance = 2.0 + heatmaps.shape[1] + heatmaps.shape[2]
    _merge_by_distance(peaks, joints, components, heads, successors, max_distance)
    groups = _rank_groups(peaks, heads, max_peaks)
    instances = np.zeros((len(groups), len(heatmaps), 3))
    for instance, peak in enumerate(groups):
        while peak >= 0:
            for axis in range(3):
                instances[instance, joints[peak], axis] = peaks[peak, axis]
            peak = successors[peak]
    return instances


@kernel
def label_components(joint_count: int, limbs: np.ndarray) -> np.ndarray:
    """(J,) labels that are equal for joints which a path of limbs connects."""
    labels = np.arange(joint_count)
    for start, end in limbs:
        labels = np.where(labels == labels[end], labels[start], labels)
    return labels


@kernel
def _find_joint_peaks(
    heatmaps: np.ndarray, sigma: float, threshold: float, max_peaks: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`peaks` and `joints`, sorted by joint, and the (J + 1,) offset of each joint's peaks."""
    peaks = np.empty((len(heatmaps) * min(max_peaks, heatmaps[0].size), 3))
    joints = np.empty(len(peaks), np.int64)
    offsets = np.zeros(len(heatmaps) + 1, np.int64)
    radius = get_peak_radius(sigma)
    count = 0
    for joint in range(len(heatmaps)):
        for _, y, x in find_peaks(heatmaps[joint : joint + 1], threshold, max_peaks, radius, False):
            peaks[count] = locate_peak(heatmaps[joint], x, y, sigma)
            joints[count] = joint
            count += 1
        offsets[joint + 1] = count
    return peaks[:count], joints[:count], offsets


@kernel
def _find_field_links(
    fields: np.ndarray, limbs: np.ndarray, peaks: np.ndarray, offsets: np.ndarray, shift: float
) -> tuple[np.ndarray, np.ndarray]:
    """(N, 2) pairs of peaks and their scores, from a greedy one-to-one matching for each limb."""
    capacity = count = 0
    for start, _ in limbs:
        capacity += offsets[start + 1] - offsets[start]
    links = np.empty((capacity, 2), np.int64)
    link_scores = np.empty(capacity)
    last_limb = np.full(len(peaks), -1)
    for limb, (start, end) in enumerate(limbs):
        field = fields[2 * limb : 2 * limb + 2]
        end_count = offsets[end + 1] - offsets[end]
        scores = np.empty((offsets[start + 1] - offsets[start]) * end_count)
        for pair in range(len(scores)):
            a, b = offsets[start] + pair // end_count, offsets[end] + pair % end_count
            origin = peaks[a, 0] + shift, peaks[a, 1] + shift
            vector = peaks[b, 0] - peaks[a, 0], peaks[b, 1] - peaks[a, 1]
            weight = math.sqrt(peaks[a, 2] * peaks[b, 2])  # so that weak peaks are matched last
            scores[pair] = _compute_affinity(field, origin, vector) * weight
        candidates = np.flatnonzero(scores > 0)
        for pair in candidates[argsort_descending(scores[candidates])]:
            a, b = offsets[start] + pair // end_count, offsets[end] + pair % end_count
            if last_limb[a] != limb and last_limb[b] != limb:
                last_limb[a] = last_limb[b] = limb
                links[count] = a, b
                link_scores[count] = scores[pair]
                count += 1
    return links[:count], link_scores[:count]


@kernel
def _compute_affinity(
    field: np.ndarray, origin: tuple[float, float], vector: tuple[float, float]
) -> float:
    """The mean projection of a (2, h, w) `field` on a limb in cells: about 1 for a true limb."""
    length = math.hypot(vector[0], vector[1])
    # The direction of a limb shorter than one cell is unreliable, so proximity counts instead.
    proximity = max(1 - length, 0.0)
    total = 0.0
    miss_count = 0
    for i in range(_SAMPLE_COUNT):
        fraction = i / (_SAMPLE_COUNT - 1)
        x = int(min(max(origin[0] + vector[0] * fraction + 0.5, 0), field.shape[2] - 1))
        y = int(min(max(origin[1] + vector[1] * fraction + 0.5, 0), field.shape[1] - 1))
        projection = (field[0, y, x] * vector[0] + field[1, y, x] * vector[1]) / max(length, 1.0)
        affinity = proximity + (projection if math.isfinite(projection) else 0.0)
        total += affinity
        miss_count += affinity <= _MIN_AFFINITY
        if miss_count > _MAX_MISSES:
            return 0.0
    return total / _SAMPLE_COUNT


@kernel
def _rank_groups(peaks: np.ndarray, heads: np.ndarray, max_count: int) -> np.ndarray:
    """The heads of the `max_count` groups with the largest total height, in that order."""
    totals = np.zeros(len(peaks))
    count = 0
    for peak, head in enumerate(heads):
        totals[head] += peaks[peak, 2]
        count += peak == head
    return argsort_descending(totals)[: min(count, max_count)]


@kernel
def _merge_groups(
    links: np.ndarray,
    scores: np.ndarray,
    joints: np.ndarray,
    heads: np.ndarray,
    successors: np.ndarray,
    joint_count: int,
) -> None:
    """Merge the two groups of each link, by descending score, unless they have a common joint."""
    last_link = np.full(joint_count, -1)
    for link in argsort_descending(scores):
        a, b = heads[links[link, 0]], heads[links[link, 1]]
        if a == b:
            continue
        tail = peak = a
        while peak >= 0:
            last_link[joints[peak]] = link
            tail, peak = peak, successors[peak]
        peak = b
        while peak >= 0 and last_link[joints[peak]] != link:
            peak = successors[peak]
        if peak < 0:
            successors[tail] = peak = b
            while peak >= 0:
                heads[peak] = a
                peak = successors[peak]


@kernel
def _merge_by_distance(
    peaks: np.ndarray,
    joints: np.ndarray,
    components: np.ndarray,
    heads: np.ndarray,
    successors: np.ndarray,
    max_distance: float,
) -> None:
    """Merge the groups that no field links, by ascending distance.

    Groups with only weak peaks take part in a second pass, so that a false peak nearby does not
    displace a true one. The radius doubles in each round, which avoids sorting most pairs.
    """
    groups = _rank_groups(peaks, heads, _MAX_GROUPS)
    extents = _compute_extents(peaks, components[joints], heads, groups)
    max_heights = np.zeros(len(components))
    for peak, joint in enumerate(joints):
        max_heights[joint] = max(max_heights[joint], peaks[peak, 2])
    is_strong = np.zeros(len(peaks), np.bool_)
    for peak, joint in enumerate(joints):
        is_strong[heads[peak]] |= peaks[peak, 2] >= _WEAK_PEAK_RATIO * max_heights[joint]
    strong_rows = np.flatnonzero(is_strong[groups])
    for includes_weak in range(1 + (len(strong_rows) < len(groups))):
        rows = np.arange(len(groups)) if includes_weak else strong_rows
        radius = 1.0
        while radius < max_distance:
            radius *= 2
            links, scores = _find_distance_links(extents[rows], groups[rows], joints, heads, radius)
            _merge_groups(links, scores, joints, heads, successors, len(components))


@kernel
def _find_distance_links(
    extents: np.ndarray, groups: np.ndarray, joints: np.ndarray, heads: np.ndarray, radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of `groups` within `radius`, scored by negative distance.

    Within one component, the distance must also not exceed the sum of the two sizes.
    """
    masks = np.zeros(len(joints), np.int64)  # of the first 63 joints: a fast test for a conflict
    for peak, head in enumerate(heads):
        masks[head] |= 1 << joints[peak] if joints[peak] < 63 else 0
    groups = heads[groups]
    links = np.empty((min(len(groups) ** 2 // 2, _MAX_LINKS), 2), np.int64)
    scores = np.empty(len(links))
    count = 0
    for a in range(len(groups)):
        x, y, size, component = extents[a]
        for b in range(a):
            if groups[a] == groups[b] or masks[groups[a]] & masks[groups[b]]:
                continue
            distance = math.sqrt((x - extents[b, 0]) ** 2 + (y - extents[b, 1]) ** 2)
            max_distance = size + extents[b, 2] if component == extents[b, 3] else radius
            if distance <= min(radius, max_distance):
                links[count] = groups[a], groups[b]
                scores[count] = -distance
                count += 1
                if count == len(links):
                    return links, scores
    return links[:count], scores[:count]


@kernel
def _compute_extents(
    peaks: np.ndarray, components: np.ndarray, heads: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """(N, 4) for `groups`: x and y of the bounding box's centre, its longer side, the component."""
    low, high = peaks.copy(), peaks.copy()
    for peak, head in enumerate(heads):
        for axis in range(2):
            low[head, axis] = min(low[head, axis], peaks[peak, axis])
            high[head, axis] = max(high[head, axis], peaks[peak, axis])
    extents = np.zeros((len(groups), 4))
    for row, head in enumerate(groups):
        extents[row, 3] = components[head]
        for axis in range(2):
            extents[row, axis] = (low[head, axis] + high[head, axis]) / 2
            extents[row, 2] = max(extents[row, 2], high[head, axis] - low[head, axis])
    return extents
