"""The scale of the person crop, and background images."""

import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.annotation_files import make_coco_object
from tests.support.synthetic import are_equal, make_texture, write_coco

WIDE_INSTANCE = make_coco_object(100, (100, 100, 100, 10), [100, 100, 2, 150, 110, 2, 200, 100, 2])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """An image with one wide instance, and an image without instances."""
    images = [make_texture(np.random.default_rng(i), 300, 400) for i in range(2)]
    return write_coco(tmp_path_factory.mktemp("flat"), images, [WIDE_INSTANCE])


def get_scale(dataset, index=0):
    return np.hypot(*dataset.inspect(index).matrix[0, :2])


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 368 / 400),
        ({"crop_size": (150, 400)}, 0.5),
        ({"target_dist": 0.05}, 0.05 * 368 / 10),
        ({"scale_by": "height"}, 0.6 * 368 / 10),
        ({"scale_by": "longer_side"}, 0.6 * 368 / 100),
    ],
)
def test_scale_is_equal_for_annotations_and_lmdb(source, tmp_path, settings, scale):
    tpd.build_lmdb(source, tmp_path / "db", show=False)
    for dataset_class, path in ((tpd.CPMDataset, source), (tpd.CPMLmdbDataset, tmp_path / "db")):
        assert get_scale(dataset_class(path, phase="val", **settings)) == pytest.approx(scale)
        if not {"scale_by", "target_dist"} & set(settings):
            assert get_scale(dataset_class(path, phase="test", **settings)) == pytest.approx(scale)


@pytest.mark.parametrize("side", [96, 368])
def test_training_scale_is_near_test_scale_and_keeps_all_joints(source, side):
    dataset = tpd.CPMDataset(source, crop_size=side)
    inspections = [dataset.inspect(0) for _ in range(60)]
    multipliers = [np.hypot(*inspection.matrix[0, :2]) * 400 / side for inspection in inspections]
    assert 0.79 < min(multipliers) < 0.95 < 1.05 < max(multipliers) < 1.21
    points = np.array([inspection.joints[0, :, :2] for inspection in inspections])
    assert 0 < points.min() < points.max() < side


def test_mouse_dataset_has_no_scale_warning_by_default(shared):
    report = tpd.check(shared / "datasets/mice", show=False).splits["train"]
    assert not [note for note in report.notes if "outside" in note or "scales" in note]
    by_height = tpd.check(shared / "datasets/mice", ["scale_by=height"], show=False)
    notes = " ".join(by_height.splits["train"].notes)
    assert "outside their crop" in notes
    assert "scales differ" in notes


def test_target_dist_with_scale_by_image_is_rejected(source):
    with pytest.raises(tpd.ConfigError, match="target_dist: does nothing"):
        tpd.CPMDataset(source, scale_by="image", target_dist=0.5)


@pytest.mark.parametrize("scale_by", ["image", "height"])
def test_background_adds_empty_images_to_training(source, scale_by):
    dataset = tpd.CPMDataset(source, background=True, scale_by=scale_by, meta=True)
    assert (len(dataset), len(tpd.CPMDataset(source))) == (2, 1)
    (data, label), meta = dataset[1]
    parts = dataset.split_label(label)
    assert (meta.image_id, parts.heatmaps[:-1].max(), parts.heatmap_weights.min()) == (101, 0, 1)
    assert data.std() > 0.02
    inspection = dataset.inspect(1)
    assert are_equal(dataset.replay(1, **inspection.draws)[0], inspection.sample)


def test_crop_size_is_equivalent_to_caffe_size_keys(source, source_directory):
    assert tpd.CPMDataset(source, crop_size=(64, 96)).settings.crop_size_x == 96
    assert tpd.CPMDataset(source, crop_size_x=96).settings.crop_size == (368, 96)
    with pytest.raises(tpd.ConfigError, match="crop_size disagrees"):
        tpd.CPMDataset(source, crop_size=64, crop_size_x=96)
    assert tpd.HeatmapDataset(source_directory / "poses.txt", crop_size=(40, 40))[0].data.shape == (
        3,
        40,
        40,
    )
    assert tpd.DatumLmdbDataset(source_directory / "datums", crop_size=(40, 40))[0].data.shape == (
        3,
        40,
        40,
    )


@pytest.mark.parametrize("resample", ["caffe", "fast"])
def test_scale_that_keeps_image_size_does_not_resample(source, resample):
    settings = {"scale_by": "image", "crop_size": 400, "labels": "caffe", "resample": resample}
    dataset = tpd.CPMDataset(source, **settings)
    assert are_equal(dataset.replay(0, scale=1.001).data, dataset.replay(0, scale=1.0002).data)


def test_joint_on_far_border_is_labelled(tmp_path):
    corner = make_coco_object(100, (20, 20, 40, 30), [60, 30, 2, 30, 50, 2, 61, 30, 2])
    source = write_coco(tmp_path, [np.zeros((50, 60, 3), np.uint8)], [corner])
    assert tpd.CPMDataset(source, phase="test").inspect(0).joints[0, :, 2].tolist() == [1, 1, 0]


@pytest.mark.parametrize("phase", ["train", "val"])
def test_square_crop_contains_annotated_instance(source, phase):
    dataset = tpd.HeatmapDataset(source, cropsize=120, outsize=120, angle_max=0, phase=phase)
    inspections = [dataset.inspect(0) for _ in range(40)]
    points = np.array([inspection.joints[0, :, :2] for inspection in inspections])
    assert -1 <= points.min() < points.max() <= 120
    assert (len({inspection.draws["crop"] for inspection in inspections}) > 20) == (
        phase == "train"
    )
    assert dataset.labels == "corrected"
