"""Linking instances from frame to frame."""

import numpy as np

from torchpose_data.inference.tracking import InstanceTable, Tracker


def make_frame(positions, classes=None):
    """Boxes with a side of 10 and one joint, at these x coordinates."""
    joints = np.reshape([[x, 0, 1.0] for x in positions], (-1, 1, 3))
    boxes = np.reshape([[x - 5, -5, x + 5, 5] for x in positions], (-1, 4))
    zeros = np.zeros(len(positions), np.int64)
    return InstanceTable(joints, boxes, zeros + 1.0, np.array(classes or zeros), zeros)


def assign_all(*frames):
    tracker = Tracker(joint_count=1)
    tables = [table._replace(frames=table.frames + i) for i, table in enumerate(frames)]
    return [tracker.assign_tracks(table).tolist() for table in tables]


def test_tracks_survive_gaps_and_reordering():
    frames = map(make_frame, [[0], [100, 2], [], [98], [4, 200, 96]])
    assert assign_all(*frames) == [[0], [1, 0], [], [1], [0, 2, 1]]


def test_assignment_is_optimal_where_greedy_is_not():
    assert assign_all(make_frame([0, 10]), make_frame([16, 6])) == [[0, 1], [1, 0]]


def test_track_keeps_its_class():
    frames = make_frame([0], [0]), make_frame([0], [1]), make_frame([0, 50], [1, 0])
    assert assign_all(*frames) == [[0], [1], [1, 0]]


def test_present_track_is_preferred_to_a_slightly_nearer_absent_one():
    assert assign_all(*map(make_frame, [[0, 20], [6], [15]])) == [[0, 1], [0], [0]]


def test_instances_without_common_joints_are_linked_by_their_boxes():
    hidden = make_frame([52, 3])
    hidden.joints[:] = np.nan
    assert assign_all(make_frame([0, 50]), hidden) == [[0, 1], [1, 0]]
