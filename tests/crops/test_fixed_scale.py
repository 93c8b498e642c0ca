"""`scale_by` as a number, `color="gray"`, and the hints of `check` that go with them."""

import numpy as np
import pytest
import torch

import torchpose_data as tpd

SKELETON = tpd.Skeleton(["head", "tail"], limbs=[("head", "tail")], mirror=[])
JOINTS = np.array([[[4.0, 6], [24, 16]], [[300, 150], [320, 140]]])  # the first is at the border
IMAGE = np.random.default_rng(0).integers(0, 256, (250, 410, 3), np.uint8)
SOURCE = tpd.Annotations.from_arrays([IMAGE], [JOINTS], SKELETON)
BOTTOM_UP = [tpd.CPMDataset, tpd.CenterNetDataset]
ALL = [*BOTTOM_UP, tpd.TopDownDataset]


def get_scales(matrix):
    return np.linalg.norm(np.asarray(matrix)[:, :2], axis=0)


@pytest.mark.parametrize("cls", ALL)
@pytest.mark.parametrize("scale", [1, 0.5])
def test_validation_crop_is_centered_on_each_instance_at_the_scale(cls, scale):
    dataset = cls(SOURCE, crop_size=(64, 96), scale_by=scale, phase="val")
    assert len(dataset) == 2
    for index, joints in enumerate(JOINTS):
        matrix = dataset.inspect(index).matrix
        assert get_scales(matrix) == pytest.approx(scale)
        assert matrix @ [*joints.mean(0), 1] == pytest.approx([47.5, 31.5], abs=1.1)


@pytest.mark.parametrize("cls", ALL)
def test_training_scale_has_a_narrow_range(cls):
    dataset = cls(SOURCE, crop_size=64, scale_by=2.0)
    scales = np.array([get_scales(dataset.inspect(1).matrix) for _ in range(40)])
    assert 1.79 < scales.min() < 1.95
    assert 2.05 < scales.max() < 2.23


@pytest.mark.parametrize("cls", BOTTOM_UP)
@pytest.mark.parametrize(("scale", "size"), [(1, (256, 416)), (0.5, (128, 224))])
def test_test_phase_and_prediction_pad_the_frame(cls, scale, size):
    dataset = cls(SOURCE, crop_size=64, scale_by=scale, phase="test", meta=True)
    ((sample, meta),) = dataset
    assert sample.data.shape[1:] == size
    assert get_scales(meta.matrix) == pytest.approx(scale)
    like = cls(SOURCE, crop_size=64, scale_by=scale).describe()
    data, _ = tpd.ImageDataset([IMAGE], like=like)[0]
    assert torch.equal(data, sample.data)


def test_centernet_targets_of_a_padded_frame_decode_to_the_labels():
    dataset = tpd.CenterNetDataset(SOURCE, crop_size=64, scale_by=1, phase="test", meta=True)
    batch, meta = next(iter(tpd.make_loader(dataset, 1, num_workers=0)))
    (detections,) = tpd.decode_boxes(dataset, *batch[1:5], meta)
    assert np.sort(detections.joints[..., :2], 0) == pytest.approx(JOINTS, abs=1e-3)


@pytest.mark.parametrize(("distance", "expected_count"), [(28, 2), (38, 1)])
def test_centernet_crop_does_not_move_the_center_of_a_cut_instance(distance, expected_count):
    joints = np.stack([JOINTS[1], JOINTS[1] + (distance, 0)])
    source = tpd.Annotations.from_arrays([IMAGE], [joints], SKELETON)
    dataset = tpd.CenterNetDataset(source, crop_size=64, scale_by=1, phase="val", meta=True)
    batch, meta = next(iter(tpd.make_loader(dataset, 1, num_workers=0)))
    (detections,) = tpd.decode_boxes(dataset, *batch[1:5], meta)
    expected = np.hstack([joints.min(1), joints.max(1)])[:expected_count]
    assert np.sort(detections.boxes, 0) == pytest.approx(expected, abs=1e-3)


def test_centernet_crop_drops_the_instances_outside_it():
    dataset = tpd.CenterNetDataset(SOURCE, crop_size=64, scale_by=1, phase="val")
    assert [int(sample.mask[0].sum()) for sample in dataset] == [1, 1]


@pytest.mark.parametrize(
    ("cls", "settings"),
    [(tpd.TopDownDataset, {"padding": 2}), (tpd.CPMDataset, {"target_dist": 1})],
)
def test_setting_without_effect_at_a_fixed_scale_is_rejected(cls, settings):
    with pytest.raises(tpd.ConfigError, match=next(iter(settings))):
        cls(SOURCE, scale_by=1, **settings)


@pytest.mark.parametrize("cls", [*ALL, tpd.HeatmapDataset, tpd.SinglePersonCPMDataset])
def test_gray_input_is_the_luma_of_the_color_input(cls):
    gray, color = (cls(SOURCE, crop_size=64, phase="val", color=name) for name in ("gray", "bgr"))
    data, color_data = gray[-1].data.numpy(), color[-1].data.numpy()
    assert np.array_equal(data[1:], color_data[3:])
    luma = color.painter.pixels(color_data[:3]) @ [0.114, 0.587, 0.299]
    assert np.abs(gray.painter.pixels(data[:1]) - luma[..., None]).max() <= 1
    (batch,) = tpd.make_loader(gray, 2, num_workers=0, device="cpu")
    assert np.abs(batch.data[-1].numpy() - data).max() <= 0.501 * gray.painter.normalization[1, 0]
    assert tpd.ImageDataset([IMAGE], like=gray.describe())[0][0].shape == data.shape


def get_notes(angles, **settings):
    offsets = 25 * np.c_[np.cos(angles), np.sin(angles)]
    joints = 300 + np.stack([offsets, -offsets], 1)
    source = tpd.Annotations.from_arrays([np.zeros((640, 640), np.uint8)], [joints], SKELETON)
    return " ".join(str(tpd.check(tpd.CenterNetDataset(source, **settings), show=False)).split())


def test_check_suggests_a_fixed_scale_for_downscaled_instances():
    assert "from 50 to 10 pixels; set scale_by=1.0" in get_notes([0.0], crop_size=128)
    assert "scale_by=" not in get_notes([0.0], crop_size=640)
    assert "scale_by=" not in get_notes([0.0], crop_size=128, scale_by=1)


@pytest.mark.parametrize(
    ("angles", "is_advised"),
    [(np.arange(24) * np.pi / 12, True), (np.arange(24) * np.pi, False), (np.zeros(24), False)],
)
def test_check_suggests_full_rotation_only_if_instances_face_every_way(angles, is_advised):
    offsets = 25 * np.c_[np.cos(angles), np.sin(angles)]
    source = tpd.Annotations.from_arrays(
        [IMAGE], [100 + np.stack([offsets, -offsets], 1)], SKELETON
    )
    report = tpd.check(tpd.TopDownDataset(source), show=False)
    assert ("set max_rotate_degree=180" in " ".join(str(report).split())) == is_advised
