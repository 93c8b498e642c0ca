"""`BoxCrop`: its samples, its source regions and its random parameters."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import truncnorm

import torchpose_data as tpd
from tests.support.annotation_files import make_coco_object
from tests.support.distributions import assert_distributed, assert_frequency
from tests.support.synthetic import (
    are_equal,
    call_with_seed,
    compute_centroid,
    make_gaussian_image,
    people,
    person,
    write_coco,
    write_records,
)
from tests.support.top_down_cases import BODY, BOX, POSE, TARGETS, SingleInstanceSource

SAMPLE_COUNT = 20_000


def get_region(dataset, index=0, **draws):
    """The centre and the size, in the source, of a crop without UDP's matrix."""
    matrix = np.linalg.inv(
        np.r_[dataset.inspect(index, **{"flip": False} | draws).matrix, [[0, 0, 1]]]
    )
    size = np.array(dataset.crop.size[::-1])
    return pytest.approx([*(matrix @ [*size / 2, 1])[:2], *abs(matrix.diagonal()[:2]) * size])


def open_square_dataset(source, **settings):
    return tpd.TopDownDataset(source, crop_size=32, target="msra", **settings)


def sample_parameters(source, count=SAMPLE_COUNT, **settings):
    dataset = open_square_dataset(source, **{"half_min_joints": 4} | settings)
    record = dataset._read_record(0)
    return [dataset.crop.params(record, tpd.Rng(seed)) for seed in range(count)]


def assert_truncated_normal(values):
    """A uniform or a clipped normal draw would fail."""
    assert abs(values).max() <= 1
    assert_distributed(values, truncnorm(-1, 1).cdf)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"flip_prob": 0.2, "half_prob": 0.6, "upper_prob": 0.4, "shift_prob": 0.8, "shift_max": 0.3}
        | {"scale_prob": 0.5, "scale_min": 0.9, "scale_max": 2.0}
        | {"rotate_prob": 0.4, "max_rotate_degree": 30},
    ],
)
def test_parameters_follow_recipe_distributions(overrides):
    settings = {"flip_prob": 0.5, "half_prob": 0.3, "upper_prob": 0.7, "shift_prob": 0.3}
    settings |= {"shift_max": 0.16, "scale_prob": 1, "scale_min": 0.5, "scale_max": 1.5}
    settings |= {"rotate_prob": 0.6, "max_rotate_degree": 80} | overrides
    flips, halves, shifts, scales, angles = map(
        np.array, zip(*sample_parameters(SingleInstanceSource(), **overrides), strict=True)
    )
    is_half, is_shifted = halves.astype(bool), shifts.any(1)
    assert_frequency(flips, settings["flip_prob"])
    assert_frequency(is_half, settings["half_prob"])
    assert_frequency(halves[is_half] == "upper", settings["upper_prob"])
    assert_frequency(is_shifted, settings["shift_prob"])
    assert_frequency(angles != 0, settings["rotate_prob"])
    assert np.mean(scales != 1) == pytest.approx(settings["scale_prob"], abs=0.015)
    assert_truncated_normal(shifts[is_shifted].ravel() / settings["shift_max"])
    assert_truncated_normal(
        np.interp(scales[scales != 1], (settings["scale_min"], settings["scale_max"]), (-1, 1))
    )
    assert_truncated_normal(angles[angles != 0] / settings["max_rotate_degree"])
    correlations = np.corrcoef([flips, is_half, *shifts.T, scales, angles, angles != 0, is_shifted])
    assert abs(correlations - np.eye(8)).max() < 0.03


@pytest.mark.parametrize(
    ("is_labelled", "halves"),
    [
        ([1, 1, 0, 1, 1, 1], {"upper", "lower"}),
        ([1, 1, 0, 1, 1, 0], {"upper"}),
        ([1, 0, 0, 1, 1, 1], {"lower"}),
        ([1, 1, 1, 0, 0, 0], {None}),
    ],
)
def test_half_body_requires_minimum_labelled_joints(is_labelled, halves):
    source = SingleInstanceSource(POSE * np.array(is_labelled)[:, None])
    assert (
        set(Counter(draws.half for draws in sample_parameters(source, 50, half_prob=1))) == halves
    )


def test_skeleton_without_halves_has_no_half_body_crop():
    source = SingleInstanceSource(skeleton=replace(BODY, upper=(), lower=()))
    assert {draws.half for draws in sample_parameters(source, 50, half_prob=1)} == {None}
    with pytest.raises(tpd.ConfigError, match="half: the skeleton lists no `upper`"):
        open_square_dataset(source).replay(0, half="upper")


def test_half_body_is_centered_on_joint_mean():
    upper = [*POSE[:3, :2].mean(0), 39.5 * 2, 39.5 * 2]
    assert (
        get_region(open_square_dataset(SingleInstanceSource(), half_padding=2), half="upper")
        == upper
    )


def test_half_body_is_selected_after_flip():
    dataset = open_square_dataset(
        SingleInstanceSource(skeleton=replace(BODY, upper=["head", "left_hand"]))
    )
    assert get_region(dataset, half="upper", flip=True) == [51, 34.65, 25.1 * 1.5, 25.1 * 1.5]


@pytest.mark.parametrize("upper", [[50, 30, 2], [0, 0, 0]], ids=["one point", "unlabelled"])
def test_half_body_without_extent_uses_full_box(upper):
    dataset = open_square_dataset(SingleInstanceSource(np.r_[[upper] * 3, POSE[3:]]))
    assert get_region(dataset, half="upper") == [62.5, 55, 100, 100]


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ((-20, 19, 200, 300), [79.5, 69, 159 * 1.25, 159 * 1.25]),
        ((40, 20, 40, 60), [40, 40, 50, 50]),
        ((20, 40, 60, 40), [40, 40, 50, 50]),
        ((40, 40, 40, 40), [40, 40, 1, 1]),
    ],
)
def test_box_is_clipped_to_image_and_may_be_degenerate(box, expected):
    assert get_region(open_square_dataset(SingleInstanceSource(box=box))) == expected


def test_only_derived_box_gets_margin(tmp_path):
    joints = [30, 20, 2, 70, 60, 2, 0, 0, 0]
    objects = [
        make_coco_object(100, box, joints, segmentation=[]) for box in ((30, 20, 40, 40), [0] * 4)
    ]
    path = write_coco(tmp_path, [np.zeros((96, 128, 3), np.uint8)], objects)
    assert get_region(open_square_dataset(path), 0) == [50, 40, 50, 50]
    assert get_region(open_square_dataset(path), 1) == [50, 40, 60, 60]
    assert get_region(open_square_dataset(path, joint_box_margin=0.25, padding=1), 1) == [
        50,
        40,
        60,
        60,
    ]
    assert get_region(open_square_dataset(SingleInstanceSource(box=None))) == [
        61.45,
        56.25,
        *[68.3 * 1.2 * 1.25] * 2,
    ]


def test_lmdb_box_gets_margin_and_mpii_missing_joints_are_unlabelled(tmp_path):
    joints = person(16, j0=(45, 49), j1=(85, 49), j2=(0, 0, 0))
    dataset = open_square_dataset(
        write_records(tmp_path / "db", people([joints], scale=0.1, dataset="MPI"))
    )
    assert get_region(dataset) == [65, 49, 60, 60]
    assert dataset.replay(0, scale=10).weights.nonzero().ravel().tolist() == [0, 1]


def test_samples_are_labelled_instances_in_file_order(tmp_path):
    joints, box = [30, 20, 2, 70, 60, 1, 0, 0, 0], (30, 20, 40, 40)
    objects = [
        make_coco_object(101, box, joints, id=1),
        make_coco_object(100, box, [0] * 9, id=2),
        make_coco_object(100, box, joints, id=3, iscrowd=1),
        make_coco_object(100, box, joints, id=9),
        make_coco_object(100, box, joints, id=4),
    ]
    path = write_coco(tmp_path, [np.zeros((96, 128, 3), np.uint8)] * 2, objects)
    actual = [
        (meta.image_id, meta.instance_id, meta.box_score)
        for _, meta in open_square_dataset(path, meta=True)
    ]
    assert actual == [(100, 9, 1), (100, 4, 1), (101, 1, 1)]


@pytest.mark.parametrize("origin", [0, 1])
@pytest.mark.parametrize("target", ["udp", "msra"])
def test_joint_aligns_with_pixels(target, origin):
    image, joints = (
        make_gaussian_image(120, 160, *POSE[0, :2]),
        POSE + np.array([origin, origin, 0]),
    )
    source = SingleInstanceSource(joints, tuple(np.add(BOX, origin)), image=image, origin=origin)
    dataset = tpd.TopDownDataset(source, target=target, pixel_mean=0, pixel_std=1)
    inspection = dataset.inspect(0, flip=True, shift=(0.1, -0.1), scale=1.2, degrees=30)
    np.testing.assert_allclose(
        compute_centroid(inspection.sample.data[0]), inspection.joints[0, 0, :2], atol=0.05
    )


@pytest.mark.parametrize("target", TARGETS)
def test_preset_equals_composed_crop_and_codec(target):
    preset = tpd.TopDownDataset(SingleInstanceSource(), target=target, meta=True)
    composed = tpd.PoseDataset(
        SingleInstanceSource(), tpd.BoxCrop(), type(preset.codec)(), meta=True
    )
    with_codec = tpd.TopDownDataset(SingleInstanceSource(), target=type(preset.codec)(), meta=True)
    assert type(composed[0][1]) is tpd.InstanceMeta
    for dataset in (composed, with_codec):
        assert are_equal(
            call_with_seed(lambda dataset=dataset: dataset[0]), call_with_seed(lambda: preset[0])
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "simc"}, "did you mean 'simcc'"),
        ({"target": "simcc", "stride": 8}, "stride: does not apply to the target 'simcc'"),
        ({"target": "coordinates", "sigma": 2}, "sigma: does not apply"),
        ({"target": "msra", "blur_size": 17}, "blur_size: does not apply"),
        ({"split_ratio": 3}, "split_ratio: does not apply"),
        ({"target": tpd.UDPCodec(), "sigma": 3}, "sigma: does not apply"),
        ({"sigma": (2, 3)}, "sigma: found"),
        ({"blur_size": 10}, "odd"),
        ({"stride": 100}, "stride: .*UDP needs two"),
        ({"joint_weights": [1, 2]}, "expected 6 numbers.*got 2"),
        ({"joint_weights": {"hipp": 2}}, "did you mean 'hip'"),
        ({"min_box_score": 0.5}, "applies to a detector's `boxes`"),
    ],
)
def test_invalid_setting_is_rejected(settings, message):
    with pytest.raises(tpd.ConfigError, match=message):
        tpd.TopDownDataset(SingleInstanceSource(), **settings)


def test_subclass_can_override_matrix():
    class ShiftedCrop(tpd.BoxCrop):
        def matrix(self, record, params):
            return np.reshape(super().matrix(record, params), (2, 3)) + np.array([0, 0, 4])

    expected, actual = (
        tpd.PoseDataset(SingleInstanceSource(), crop, tpd.MSRACodec(), phase="val").inspect(0)
        for crop in (tpd.BoxCrop(), ShiftedCrop())
    )
    np.testing.assert_allclose(actual.joints[..., :2], expected.joints[..., :2] + 4)
    assert abs(actual.sample.data[:, 4:, 4:] - expected.sample.data[:, :-4, :-4]).max() < 0.02
