"""Inferring classes from class-agnostic heatmaps, which is possible if they share no joint."""

from weakref import WeakKeyDictionary

import numpy as np

from ..datasets.pose import PoseDataset
from ..sources.base import get_categories

_CACHE: WeakKeyDictionary[PoseDataset, dict[int, np.ndarray]] = WeakKeyDictionary()


def get_class_channels(dataset: PoseDataset) -> dict[int, np.ndarray]:
    """A (J,) channel mask by class index. Empty unless several classes have disjoint joints.

    An example is DeepLabCut's animals and its `uniquebodyparts`, such as an arena's corners.
    """
    if dataset not in _CACHE:
        _CACHE[dataset] = _compute_class_channels(dataset)
    return _CACHE[dataset]


def _compute_class_channels(dataset: PoseDataset) -> dict[int, np.ndarray]:
    categories = enumerate(get_categories(dataset.source))
    class_joints = {index: category.labelled for index, category in categories if category.labelled}
    all_joints = [joint for joints in class_joints.values() for joint in joints]
    if len(class_joints) < 2 or len(set(all_joints)) < len(all_joints):
        return {}
    joint_classes = np.full(len(dataset.skeleton.stored), min(class_joints))  # the default
    for index, joints in class_joints.items():
        joint_classes[joints] = index
    channel_classes = joint_classes[dataset.codec.joint_indices().sources[:, 0]]
    return {index: channel_classes == index for index in class_joints if index in channel_classes}
