"""Top-down targets and their decoding, against NumPy reference implementations."""

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import torchpose_data as tpd
from tests.support.top_down_cases import (
    BODY,
    POSE,
    TARGETS,
    SingleInstanceSource,
    get_ideal_outputs,
)

LARGE_SKELETON = tpd.Skeleton([f"j{i}" for i in range(300)], mirror=[])


def encode_points(codec, size, points):
    """The targets for joints at `points` of the input, written over NaN-filled arrays."""
    codec = codec.bound(SingleInstanceSource(skeleton=LARGE_SKELETON), size)
    out = {
        k: np.full(f.shape, np.nan, np.float32)
        for k, f in codec.fields(LARGE_SKELETON, size).items()
    }
    codec.encode(tpd.Instances(np.c_[points, np.full(len(points), 2.0)][None]), None, out)
    return out


def generate_points(size):
    """Points in and around the input. Half are on quarters of a pixel, where roundings tie."""
    points = np.random.default_rng(0).uniform(
        -40, np.add(size[::-1], 40), (len(LARGE_SKELETON.joints), 2)
    )
    points[::2] = np.round(points[::2] * 4) / 4
    return points


def compute_reference_profile(centers, nearest_cells, side, sigma, is_truncated):
    """One axis of each joint's Gaussian, and whether its window overlaps the map."""
    cells, radius = np.arange(side), 3 * sigma
    row = np.exp(-((cells - centers[:, None]) ** 2) / (2 * sigma**2))
    return row * (abs(cells - nearest_cells[:, None]) <= radius if is_truncated else 1), (
        nearest_cells - radius < side
    ) & (nearest_cells + radius + 1 >= 0)


@pytest.mark.parametrize(
    ("size", "stride", "sigma"), [((64, 48), 4, 2), ((50, 71), 3, 1.5), ((33, 33), 1, 0.4)]
)
@pytest.mark.parametrize("codec", [tpd.MSRACodec, tpd.DarkCodec, tpd.UDPCodec])
def test_heatmaps_match_reference_formulas(codec, size, stride, sigma):
    points = generate_points(size)
    sides = np.array(size[::-1])
    is_truncated = codec is not tpd.DarkCodec
    cells = sides // stride
    centers = points * (cells - 1) / (sides - 1) if codec is tpd.UDPCodec else points / stride
    nearest_cells = np.trunc(centers + 0.5) if is_truncated else centers
    centers = nearest_cells if codec is tpd.MSRACodec else centers
    (x, in_x), (y, in_y) = (
        compute_reference_profile(
            centers[:, axis], nearest_cells[:, axis], cells[axis], sigma, is_truncated
        )
        for axis in (0, 1)
    )
    out = encode_points(codec(stride=stride, sigma=sigma), size, points)
    weights = in_x & in_y
    assert 0 < weights.mean() < 1
    np.testing.assert_array_equal(out["weights"], weights)
    expected = y[:, :, None] * x[:, None] * weights[:, None, None]
    np.testing.assert_allclose(out["heatmaps"], expected, atol=1e-5)


@pytest.mark.parametrize(("ratio", "sigma"), [(2, None), (3, 1.0), (1.5, (4.0, 2.5))])
def test_simcc_matches_reference_formulas(ratio, sigma):
    points, sides = generate_points((64, 48)), np.array([48, 64])
    centers = np.rint(points * ratio)
    sigmas = np.broadcast_to(sigma or np.sqrt(sides / 8), 2)
    rows = [
        compute_reference_profile(
            centers[:, axis], centers[:, axis], int(sides[axis] * ratio), sigmas[axis], False
        )
        for axis in (0, 1)
    ]
    out = encode_points(tpd.SimCCCodec(split_ratio=ratio, sigma=sigma), (64, 48), points)
    weights = rows[0][1] & rows[1][1]
    np.testing.assert_array_equal(out["weights"], weights)
    for name, (row, _) in zip("xy", rows, strict=True):
        np.testing.assert_allclose(out[name], row * weights[:, None], atol=1e-6)


def test_coordinates_have_weight_from_first_to_last_pixel():
    points = generate_points((64, 48))
    points[:4] = (0, 0), (47, 63), (47.01, 5), (-1e-13, 63 + 1e-13)
    out = encode_points(tpd.CoordinateCodec(), (64, 48), points)
    weights = ((points > -1e-9) & (points < (47 + 1e-9, 63 + 1e-9))).all(1)
    np.testing.assert_array_equal(out["weights"], weights)
    np.testing.assert_allclose(out["joints"], points / (48, 64) * weights[:, None], atol=1e-6)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "joint_weights", [[1, 1.5, 3, 1, 1, 1], {"left_hand": 1.5, "right_hand": 3}]
)
def test_weights_are_nonzero_for_labelled_joints_only(target, joint_weights):
    source = SingleInstanceSource(np.c_[POSE[:, :2], [2, 1, 2, 0, -1, 2]])
    dataset = tpd.TopDownDataset(source, target=target, joint_weights=joint_weights)
    unflipped, flipped = dataset.replay(0), dataset.replay(0, flip=True)
    assert unflipped.weights.tolist() == [1, 1.5, 3, 0, 0, 1]
    assert flipped.weights.tolist() == [1, 1.5, 3, 0, 1, 0]
    assert not unflipped[1][3:5].any()


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(
    ("target", "tolerance"), [*zip(TARGETS, (0.02, 1.3, 0.01, 0.25, 1e-3), strict=True)]
)
def test_targets_decode_to_source_coordinates(target, tolerance, flip):
    dataset = tpd.TopDownDataset(SingleInstanceSource(), target=target, meta=True)
    batch, meta = default_collate([dataset.replay(0, flip=flip, scale=1.3, degrees=25)])
    actual = tpd.decode_joints(dataset, get_ideal_outputs(batch), meta)[0]
    np.testing.assert_allclose(actual[:, :2], POSE[:, :2], atol=tolerance)
    assert (actual[:, 2] > 0.9).all()


def find_reference_peak(plane, target, blur_size):
    (y, x), (h, w) = np.unravel_index(plane.argmax(), plane.shape), plane.shape
    if target == "msra":
        dx = plane[y, x + 1] - plane[y, x - 1] if 1 < x < w - 1 and y else 0
        dy = plane[y + 1, x] - plane[y - 1, x] if 1 < y < h - 1 and x else 0
        return np.sign([dx, dy]) / 4 + (x, y)
    if target == "dark" and not (1 < x < w - 2 and 1 < y < h - 2):
        return x, y
    blurred = cv2.GaussianBlur(plane, (blur_size,) * 2, 0, borderType=cv2.BORDER_CONSTANT)
    limits = (1e-3, 50) if target == "udp" else (1e-10, None)
    logs = np.pad(np.log((blurred * plane.max() / blurred.max()).clip(*limits)), 2, "edge")
    v = logs[y : y + 5, x : x + 5]
    if target == "udp":
        xx, yy = np.diff(v[2, 1:4], 2)[0], np.diff(v[1:4, 2], 2)[0]
        xy = (v[3, 3] - v[2, 3] - v[3, 2] + 2 * v[2, 2] - v[2, 1] - v[1, 2] + v[1, 1]) / 2
    else:
        xx, yy = np.diff(v[2, ::2], 2)[0] / 4, np.diff(v[::2, 2], 2)[0] / 4
        xy = (v[3, 3] - v[1, 3] - v[3, 1] + v[1, 1]) / 4
    hessian = np.array([[xx, xy], [xy, yy]]) + np.eye(2) * 2**-23 * (target == "udp")
    return (x, y) - np.linalg.solve(hessian, [v[2, 3] - v[2, 1], v[3, 2] - v[1, 2]]) / 2


@pytest.mark.parametrize("height", [1, 0.0012, 52], ids=["default", "clipped_low", "clipped_high"])
@pytest.mark.parametrize(("target", "blur"), [("msra", 11), ("dark", 11), ("udp", 11), ("udp", 17)])
def test_refinement_matches_reference_including_borders(target, blur, height):
    source = SingleInstanceSource(np.full((300, 3), 2), skeleton=LARGE_SKELETON)
    rng = np.random.default_rng(0)
    dataset = tpd.TopDownDataset(
        source, crop_size=(20, 16), stride=1, target=target, blur_size=blur
    )
    points = rng.uniform(-1, (16, 20), (300, 2))
    maps = encode_points(tpd.DarkCodec(stride=1), (20, 16), points)["heatmaps"]
    maps = ((maps + rng.normal(0, 0.01, maps.shape)) * height).astype(np.float32)
    expected = np.array([find_reference_peak(plane.astype(float), target, blur) for plane in maps])
    actual = tpd.decode_joints(dataset, maps[None])[0]
    np.testing.assert_array_equal(actual[:, 2], maps.max((1, 2)))
    # Where the Hessian is almost singular, rounding decides the step.
    is_stable = abs(expected - actual[:, :2].round()).max(1) < 2
    assert is_stable.mean() > 0.9
    np.testing.assert_allclose(actual[is_stable, :2], expected[is_stable], atol=0.01)


@pytest.mark.parametrize("target", TARGETS)
def test_nonfinite_outputs_have_zero_score(target):
    dataset = tpd.TopDownDataset(SingleInstanceSource(), target=target, phase="val", meta=True)
    batch, meta = default_collate([dataset[0]])
    expected = tpd.decode_joints(dataset, get_ideal_outputs(batch), meta)
    batch[1][0, 0] = torch.nan
    batch[1][0, 1] = torch.inf
    if target != "coordinates":
        batch[1][0, 2:][batch[1][0, 2:] < 1e-6] = torch.nan
    actual = tpd.decode_joints(dataset, get_ideal_outputs(batch), meta)
    assert np.isfinite(actual).all()
    assert not actual[0, :2, 2].any()
    np.testing.assert_allclose(actual[0, 2:], expected[0, 2:], atol=1e-3)


@pytest.mark.parametrize("decode", [tpd.decode_joints, tpd.flip_back])
@pytest.mark.parametrize(
    ("target", "shapes", "message"),
    [
        ("udp", [(1, 5, 64, 48)], r"heatmaps must have the shape .*got \(1, 5, 64, 48\)"),
        ("simcc", [(1, 6, 384)], r"must be \(x, y\)"),
        ("simcc", [(1, 6, 512), (1, 6, 384)], r"x must have the shape \(batch, 6, 384\)"),
        ("simcc", [(1, 6, 384), (2, 6, 512)], r"y must have the shape \(1, 6, 512\)"),
        ("coordinates", [(6, 2)], r"joints must have the shape \(batch, 6, 2\)"),
    ],
)
def test_wrong_output_shape_is_rejected(decode, target, shapes, message):
    outputs = tuple(map(torch.zeros, shapes))
    with pytest.raises(tpd.ConfigError, match=message):
        decode(
            tpd.TopDownDataset(SingleInstanceSource(), target=target),
            outputs if outputs[1:] else outputs[0],
        )


@pytest.mark.parametrize("target", ["udp", "simcc"])
def test_nonpositive_map_decodes_to_first_maximum(target):
    dataset = tpd.TopDownDataset(SingleInstanceSource(), target=target, phase="val", meta=True)
    batch, meta = default_collate([dataset[0]])
    for maps in batch[1:-1]:
        maps[0, 0], maps[0, 1] = 0, maps[0, 1] - 2
    empty, negative = tpd.decode_joints(dataset, get_ideal_outputs(batch), meta)[0, :2]
    np.testing.assert_allclose(empty, [25, 5, 0], atol=1e-4)  # the crop's corner
    np.testing.assert_allclose(negative, [*POSE[1, :2], -1], atol=0.8)


def test_half_precision_matrix_is_rejected():
    dataset = tpd.TopDownDataset(SingleInstanceSource(skeleton=BODY), meta=True)
    batch, meta = default_collate([dataset[0]])
    cast = tpd.InstanceMeta(meta.index.clone(), meta.image_id, meta.matrix.half(), *meta[3:])
    with pytest.raises(tpd.ConfigError, match=r"cast to torch\.float16"):
        tpd.decode_joints(dataset, batch.heatmaps, cast)
