"""With corrected labels, a Gaussian marker drawn at a joint aligns with its target's peak."""

import numpy as np
import pytest
import torch

import torchpose_data as tpd
from tests.support.annotation_files import make_coco_object
from tests.support.synthetic import (
    compute_centroid,
    make_gaussian_image,
    people,
    person,
    save,
    write_coco,
    write_lines,
    write_records,
)

pytestmark = pytest.mark.parametrize("resample", ["fast", "caffe"])


def locate_peak(plane):
    """The centre of a sampled Gaussian, whose logarithm is a parabola."""
    y, x = np.unravel_index(int(plane.argmax()), plane.shape)
    logs = np.log([plane[y, x - 1 : x + 2].tolist(), plane[y - 1 : y + 2, x].tolist()])
    return (x, y) + (logs[:, 0] - logs[:, 2]) / (2 * (logs[:, 0] - 2 * logs[:, 1] + logs[:, 2]))


def assert_target_matches_marker(dataset, locate_joint, count=30):
    """`locate_joint` finds the joint in a sample's targets."""
    torch.manual_seed(0)
    for _ in range(count):
        inspection = dataset.inspect(0)
        data, targets = inspection.sample[:2]
        stride = np.divide(data.shape[:0:-1], targets.shape[:0:-1])
        centroid = compute_centroid(data[0])
        assert (
            np.hypot(*(centroid - ((locate_joint(inspection.sample) + 0.5) * stride - 0.5))) < 0.1
        )
        assert np.hypot(*(centroid - inspection.joints[0, 0, :2])) < 0.1


@pytest.mark.parametrize("stride", [8, 4, 3])
def test_cpm_lmdb_targets_align_with_pixels(tmp_path, resample, stride):
    image = make_gaussian_image(96, 128, 70.3, 41.6, sigma=3, floor=128)
    source = write_records(tmp_path, people([person(j0=(70.3, 41.6))]), image=image)
    settings = {"crop_size_x": 168, "crop_size_y": 144, "center_perterb_max": 15, "scale_max": 2}
    dataset = tpd.CPMLmdbDataset(
        source, labels="corrected", resample=resample, stride=stride, **settings
    )
    assert_target_matches_marker(
        dataset, lambda sample: locate_peak(dataset.split_label(sample.label)[3][0])
    )


@pytest.fixture(params=[(1, "png"), (10, "jpg")], ids=["small", "decoded at reduced size"])
def marked_image(request, tmp_path):
    """A function that writes the image and its annotations, and the image's scale."""
    scale, suffix = request.param

    def write(floor):
        x, y = 50.3 * scale, 44.6 * scale
        image = make_gaussian_image(90 * scale + 1, 100 * scale + 3, x, y, 4 * scale, floor)
        box = (x - 20 * scale, y - 25 * scale, 40 * scale, 50 * scale)
        save(tmp_path / f"0.{suffix}", image)
        write_lines(tmp_path / "poses.txt", f"0.{suffix} {x},{y}")
        objects = [make_coco_object(100, box, [x, y, 2] + [0] * 6)]
        return write_coco(tmp_path, [image], objects, suffix=suffix)

    return write, scale


@pytest.mark.parametrize("phase", ["train", "test"])
def test_cpm_annotation_targets_align_with_pixels(marked_image, resample, phase):
    settings = {"crop_size_x": 96, "crop_size_y": 96, "center_perterb_max": 8, "target_dist": 0.15}
    dataset = tpd.CPMDataset(marked_image[0](128), resample=resample, phase=phase, **settings)
    assert_target_matches_marker(
        dataset, lambda sample: locate_peak(dataset.split_label(sample.label)[3][0]), 8
    )


def test_heatmap_targets_align_with_pixels(marked_image, resample):
    source = marked_image[0](0).with_name("poses.txt")
    settings = {
        "cropsize": 75 * marked_image[1],
        "outsize": 90,
        "label_width": 40,
        "label_height": 27,
    }
    dataset = tpd.HeatmapDataset(source, labels="corrected", resample=resample, **settings)
    assert_target_matches_marker(dataset, lambda sample: locate_peak(sample.label[0]), 15)


def test_centernet_targets_align_with_pixels(marked_image, resample):
    def locate_center(sample):
        ((y, x),) = sample.mask[0].nonzero().tolist()
        assert sample.centermap[0, y, x] == 1
        torch.testing.assert_close(sample.xy_offset[:, y, x], sample.pts_offset[:2, y, x])
        return sample.xy_offset[:, y, x].numpy() + np.array([x, y])

    settings = {"scale_min": 0.6, "scale_max": 1.2, "shift_max": 0.1, "flip_prob": 0.5}
    dataset = tpd.CenterNetDataset(
        marked_image[0](0), crop_size=(96, 128), labels="corrected", resample=resample, **settings
    )
    assert_target_matches_marker(dataset, locate_center, 15)
