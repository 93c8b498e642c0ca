"""Redundant limbs, so that part affinity fields can group an instance that has hidden joints."""

from dataclasses import replace

import numpy as np

from ..core.limits import MAX_LIMBS
from .model import Skeleton
from .presets import is_openpose_skeleton


def add_extra_limbs(skeleton: Skeleton) -> Skeleton:
    """Append limbs until each joint has k limbs to earlier joints, or one to each if there are
    fewer. The graph then stays connected with any k - 1 joints removed.

    k falls with the joint count to bound the label size; up to 9 joints the graph is complete.
    Each limb is added with its mirror image, which `flip_back` needs.
    The result depends only on `skeleton`, so all splits get the same channels.
    OpenPose's two layouts, and a skeleton whose `extra_limbs` is set, are returned unchanged.
    """
    if skeleton.extra_limbs is not None or is_openpose_skeleton(skeleton):
        return skeleton
    names = skeleton.joints
    mirror = skeleton.indices.mirror
    degree = 2 if len(names) > 64 else max(3, 72 // len(names))  # k
    is_linked = np.zeros((len(names), len(names)), bool)
    starts, ends = skeleton.indices.limbs.T
    is_linked[starts, ends] = is_linked[ends, starts] = True
    original_links = is_linked.copy()
    extra_limbs = []
    for joint in range(len(names)):
        # Short limbs are the easiest to learn: the fewest hops first, then the nearest index.
        hop_counts = _count_hops(original_links, joint)[:joint]
        for other in np.lexsort((-np.arange(joint), hop_counts)):
            if is_linked[joint, :joint].sum() >= degree:
                break
            for start, end in ((other, joint), (mirror[other], mirror[joint])):
                if not is_linked[start, end]:
                    is_linked[start, end] = is_linked[end, start] = True
                    extra_limbs.append((names[start], names[end]))
    del extra_limbs[MAX_LIMBS - len(skeleton.limbs) :]
    return replace(skeleton, limbs=[*skeleton.limbs, *extra_limbs], extra_limbs=extra_limbs)


def _count_hops(is_linked: np.ndarray, joint: int) -> np.ndarray:
    """The number of limbs from `joint` to each joint, by breadth-first search; inf if no path."""
    hop_counts = np.full(len(is_linked), np.inf)
    frontier = np.arange(len(is_linked)) == joint
    depth = 0
    while frontier.any():
        hop_counts[frontier] = depth
        frontier = is_linked[frontier].any(0) & np.isinf(hop_counts)
        depth += 1
    return hop_counts
