"""Flips are disabled if the joint names do not determine the left-right pairs."""

import json

import pytest

import torchpose_data as tpd
from tests.support.annotation_files import write_json
from tests.support.synthetic import write_sources


@pytest.fixture
def write_joint_names(tmp_path):
    content = json.loads((write_sources(tmp_path) / "set.json").read_text())

    def write(names):
        content["categories"][0] |= {"keypoints": names, "skeleton": []}
        return write_json(tmp_path, content, "named.json")

    return write


def has_flipped_sample(dataset):
    return any(dataset.inspect(i).draws["flip"] for i in range(len(dataset)))


@pytest.mark.parametrize("names", [None, [1, 2, 3], ["kp1", "KP2", "kp_3"]])
def test_numbered_joints_disable_flips_for_annotations_and_lmdb(write_joint_names, tmp_path, names):
    source = write_joint_names(names)
    database = tpd.build_lmdb(source, tmp_path / "lmdb", show=False).path
    for dataset_class, path in (
        (tpd.CPMDataset, source),
        (tpd.TopDownDataset, source),
        (tpd.CPMLmdbDataset, database),
    ):
        with pytest.warns(UserWarning, match="nothing is flipped") as records:
            assert not has_flipped_sample(dataset_class(path, flip_prob=1))
        assert [warning.filename for warning in records] == [__file__]


def test_explicit_pairs_and_box_only_sources_are_flipped(write_joint_names):
    source, paired = write_joint_names(None), tpd.Skeleton(["a", "b", "c"], mirror=[("b", "c")])
    assert has_flipped_sample(tpd.CPMDataset(source, skeleton=paired, flip_prob=1))
    assert has_flipped_sample(tpd.CenterNetDataset(source, landmarks=False, flip_prob=1))


def test_named_joints_without_pairs_are_flipped_with_warning(write_joint_names):
    with pytest.warns(UserWarning, match="no left and right pairs"):
        assert has_flipped_sample(
            tpd.CPMDataset(write_joint_names(["tail1", "tail2", "tail3"]), flip_prob=1)
        )
