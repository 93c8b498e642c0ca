"""With default settings, perfect targets are grouped into the labelled instances."""

import json
from dataclasses import replace

import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.decoding_cases import (
    assert_same_objects,
    collate_dataset,
    decode_results,
    decode_targets,
)
from tests.support.paths import DATA
from torchpose_data.skeleton.extra_limbs import add_extra_limbs
from torchpose_data.skeleton.presets import PRESETS

MOUSE = np.array([[0, -55], [-10, -35], [10, -35], [0, 55.0]])
IMAGE = np.zeros((368, 368, 3), np.uint8)


def make_star(joint_count):
    names = [f"joint {index}" for index in range(joint_count)]
    return tpd.Skeleton(names, [(names[0], name) for name in names[1:]], mirror=[])


def open_dataset(instances, skeleton, **settings):
    source = tpd.Annotations.from_arrays([IMAGE], [np.array(instances)], skeleton=skeleton)
    return tpd.CPMDataset(source, phase="test", meta=True, **settings)


@pytest.mark.parametrize(
    ("joint_count", "hidden"), [(4, [0]), (4, [0, 2]), (24, [0]), (24, [0, 2]), (133, [0])]
)
def test_adjacent_instances_with_hidden_hub(joint_count, hidden):
    body = np.random.default_rng(0).uniform(-1, 1, (joint_count, 2)) * (35, 70)
    instances = np.array([np.add(body, (150, 170)), np.add(body, (220, 200))])
    instances[:, hidden] = np.nan
    dataset = open_dataset(instances, make_star(joint_count))
    assert len(dataset.skeleton.limbs) < 3 * joint_count
    assert_same_objects(decode_results(dataset), instances, 0.01)


def test_touching_instances_without_limbs():
    instances = [np.add(MOUSE, (166, 184)), np.add(-MOUSE, (201, 184))]
    dataset = open_dataset(instances, tpd.Skeleton(["snout", "left_ear", "right_ear", "tail"]))
    assert_same_objects(decode_results(dataset), instances, 0.01)


def test_max_people_1_merges_unlinked_joints():
    mouse = MOUSE + 184
    mouse[0] = np.nan
    dataset = open_dataset([mouse], replace(make_star(4), extra_limbs=[]))
    (detections,) = decode_targets(dataset, *collate_dataset(dataset), max_people=1)
    np.testing.assert_allclose(detections.joints[0, 1:, :2], mouse[1:], atol=0.01)


def test_max_people_1_selects_one_complete_instance():
    dataset = open_dataset([MOUSE + 90, MOUSE + 270], make_star(4))
    sample, meta = collate_dataset(dataset)
    heatmaps = dataset.split_label(sample.label).heatmaps
    heatmaps[:, :1, :23] *= 0.9  # the highest peak of joint 0 is the second instance's
    heatmaps[:, 1:, 23:] *= 0.9
    (detections,) = decode_targets(dataset, sample, meta, max_people=1)
    np.testing.assert_allclose(detections.joints[..., :2], [MOUSE + 90], atol=0.01)


@pytest.mark.parametrize("name", PRESETS)
def test_extra_limbs_are_symmetric_and_follow_the_listed_limbs(name):
    preset = PRESETS[name]
    skeleton = add_extra_limbs(preset)
    assert (skeleton == preset) == (name in ("coco", "mpii"))
    assert np.array_equal(skeleton.drawn_limbs, skeleton.indices.limbs[: len(preset.limbs)])
    limbs = skeleton.indices.limbs
    assert set(map(frozenset, skeleton.indices.mirror[limbs])) == set(map(frozenset, limbs))


def test_num_parts_disables_extra_limbs():
    assert open_dataset([MOUSE + 184], make_star(4)).num_parts == 16
    assert open_dataset([MOUSE + 184], make_star(4), num_parts=10).num_parts == 10


def test_pose_dataset_and_description_have_the_same_limbs():
    dataset = open_dataset([MOUSE + 184], make_star(4))
    composed = tpd.PoseDataset(dataset.annotations, tpd.WholeImageCrop(), tpd.OpenPoseCodec())
    restored = tpd.ImageDataset([IMAGE], like=dataset.describe()).skeleton
    assert composed.skeleton == restored == dataset.skeleton
    assert restored.extra_limbs == dataset.skeleton.extra_limbs


def test_description_of_release_0_2_0_decodes_its_targets():
    description = json.loads((DATA / "release_0_2_0/openpose_description.json").read_text())
    with np.load(DATA / "release_0_2_0/openpose_targets.npz") as stored:
        (detections,) = tpd.decode_people(description, stored["pafs"], stored["heatmaps"], None)
        np.testing.assert_allclose(detections.joints[..., :2], stored["joints"], atol=0.01)
