"""MosaicCrop against a canvas that is built and warped with OpenCV."""

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchpose_data as tpd
from tests.support.annotation_files import make_coco_object
from tests.support.synthetic import (
    PAWS,
    are_equal,
    compute_centroid,
    make_gaussian_image,
    make_texture,
    write_coco,
)
from torchpose_data.images.files import EncodedImage
from torchpose_data.images.jpeg.index import SeekIndex

SIDE = 96
SIZES = [(72, 96), (96, 64), (96, 96), (48, 96)]
MOSAIC = {"partners": (1, 2, 3), "center": (-20, 30), "shift": (4, -7)}


def write_images(directory, images, objects=(), **options):
    objects = objects or [make_coco_object(100, (5, 5, 20, 20), [9, 9, 2] * 3)]
    return write_coco(directory, images, objects, **options)


@pytest.fixture(scope="module")
def images():
    return [make_texture(np.random.default_rng(i), *size, grain=24) for i, size in enumerate(SIZES)]


@pytest.fixture(scope="module")
def dataset(images, tmp_path_factory):
    path = write_images(tmp_path_factory.mktemp("mosaic"), images)
    return tpd.InstanceDataset(path, crop_size=SIDE, color="bgr", augment=None, data_dtype="uint8")


def render_reference(images, center, shift, scale=1.0, degrees=0.0, **_):
    padded = np.full((4 * SIDE, 4 * SIDE, 3), 114, np.uint8)
    x, y = np.add(center, 2 * SIDE)
    for index, image in enumerate(images):
        height, width = image.shape[:2]
        left, top = x - width * (index in (0, 2)), y - height * (index < 2)
        padded[top : top + height, left : left + width] = image
    matrix = cv2.getRotationMatrix2D((SIDE - 0.5, SIDE - 0.5), degrees, scale)
    matrix[:, 2] += np.subtract(shift, SIDE / 2)
    canvas = padded[SIDE:-SIDE, SIDE:-SIDE]
    return cv2.warpAffine(canvas, matrix, (SIDE, SIDE), borderValue=[114] * 3).astype(int)


def get_pixels(sample):
    return sample.data.permute(1, 2, 0).numpy().astype(int)


def test_unscaled_mosaic_copies_its_pixels(dataset, images):
    expected = render_reference(images, **MOSAIC)
    assert np.array_equal(get_pixels(dataset.replay(0, **MOSAIC)), expected)
    assert np.array_equal(get_pixels(dataset.replay(0, **MOSAIC, flip=True)), expected[:, ::-1])


@pytest.mark.parametrize(("scale", "degrees"), [(0.5, 0), (0.5, 10), (1.5, 0), (1.3, -130)])
def test_scaled_and_rotated_mosaic_matches_a_warped_canvas(dataset, images, scale, degrees):
    draws = MOSAIC | {"scale": scale, "degrees": degrees}
    errors = abs(get_pixels(dataset.replay(0, **draws)) - render_reference(images, **draws))
    regions = [np.full_like(image, 80 * index) for index, image in enumerate(images)]
    labels = render_reference(regions, **draws).astype(np.uint8)
    is_seam = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((3, 3))) > 0  # blurred there
    assert is_seam.mean() < 0.2
    assert errors[~is_seam].max() <= 1


@pytest.mark.parametrize("degrees", [0, 25])
@pytest.mark.parametrize("scale", [0.7, 1.25, 1.37])
def test_seams_show_no_fill(tmp_path, scale, degrees):
    path = write_images(tmp_path, [np.full((side, side), 200, np.uint8) for side in (50, 96, 150)])
    dataset = tpd.InstanceDataset(path, crop_size=SIDE, augment=None, data_dtype="uint8")
    sample = dataset.replay(0, partners=(1, 2, 0), center=(2, -6), scale=scale, degrees=degrees)
    assert sample.data[:, 20:-20, 20:-20].unique().tolist() == [200]


def test_mixup_blends_two_samples(dataset):
    second = {"mixup_partners": (3, 2, 1, 0), "mixup_scale": 0.8, "mixup_weight": 0.25}
    actual = get_pixels(dataset.replay(0, **MOSAIC, **second))
    parts = dataset.replay(0, **MOSAIC), dataset.replay(3, partners=(2, 1, 0), scale=0.8)
    assert abs(actual - 0.75 * get_pixels(parts[0]) - 0.25 * get_pixels(parts[1])).max() <= 1


def test_sample_with_no_image_in_view_is_the_fill(dataset):
    for degrees in (0, 30):
        sample = dataset.replay(0, shift=(500, 0), degrees=degrees)
        assert (sample.data.unique().tolist(), sample.valid.any()) == ([114], False)


def test_draws_follow_the_recipe(dataset):
    crop = tpd.MosaicCrop(crop_size=100, mixup_prob=0.5, mosaic_prob=0.8)
    draws = []
    for seed in range(2000):
        rng = tpd.Rng(seed)
        rng.partner_sampler = lambda rng: 0
        draws.append(crop.params(None, rng))
    partners, centers, scales, _, shifts, flips, weights, *_ = zip(*draws, strict=True)
    assert (np.abs(centers).max(), np.abs(shifts).max()) == (50, 10)
    assert 0.5 <= min(scales) < 0.51 < 1.49 < max(scales) < 1.5
    rates = np.mean([[*map(bool, partners)], np.equal(scales, 1), flips, np.sign(weights)], 1)
    assert rates == pytest.approx([0.8, 0.25, 0.5, 0.5], abs=0.03)
    assert np.std([weight for weight in weights if weight]) == pytest.approx(0.062, abs=0.005)


@pytest.mark.parametrize("degrees", [0, 20])
@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("codec", [tpd.InstanceCodec(), tpd.CenterNetCodec()], ids=repr)
def test_partner_joint_lies_on_its_pixel(tmp_path, codec, flip, degrees):
    origin = codec.label_origin  # YOLO counts from the image's edge
    images = [
        np.zeros((50, 70), np.uint8),
        make_gaussian_image(120, 150, 40 - origin, 30 - origin, sigma=4),
    ]
    path = write_images(
        tmp_path, images, [make_coco_object(101, (20, 10, 40, 40), [40, 30, 2] * 3)]
    )
    dataset = tpd.PoseDataset(path, tpd.MosaicCrop(crop_size=SIDE, fill=0), codec)
    draws = {"partners": (0, 0, 1), "scale": 0.83, "degrees": degrees, "flip": flip}
    inspection = dataset.inspect(0, **draws)
    expected = compute_centroid(inspection.sample.data[0])
    assert inspection.joints[0, 0, :2] == pytest.approx(expected, abs=0.03)
    if isinstance(codec, tpd.InstanceCodec):
        actual = inspection.sample.joints[0, 0, :2].numpy() * SIDE - 0.5
    else:
        maps = [target[None] for target in inspection.sample[1:5]]
        actual = tpd.decode_boxes(dataset, *maps)[0].joints[0, 0, :2]
    assert actual == pytest.approx(expected, abs=0.03)


def test_labels_are_cut_at_the_canvas(tmp_path):
    objects = [make_coco_object(100, (0, 48, 96, 48), [10, 60, 2, 60, 60, 2, 0, 0, 0])]
    path = write_images(tmp_path, [np.zeros((96, 96), np.uint8)] * 2, objects)
    draws = {"partners": (1, 1, 1), "center": (-48, 0), "scale": 0.5, "shift": (12, 0)}
    sample = tpd.InstanceDataset(path, crop_size=SIDE).replay(0, **draws)
    assert (sample.boxes[0] * SIDE).tolist() == [24, 36, 24, 24]
    assert (sample.joints[0, :, :2] * SIDE).tolist() == [[0, 0], [18, 30], [0, 0]]


@pytest.mark.parametrize("degrees", [0, 90])
def test_masks_move_with_their_images(tmp_path, degrees):
    """A crowd covers the white images, so the weights are 0 exactly on white pixels."""
    crowd = {"iscrowd": 1, "segmentation": {"size": [96, 96], "counts": [0, 96 * 96]}}
    objects = [
        make_coco_object(100, (0, 0, 96, 96), [0] * 9) | crowd,
        make_coco_object(101, (5, 5, 40, 40), [20, 20, 2] * 3),
    ]
    path = write_images(tmp_path, [np.full((96, 96), v, np.uint8) for v in (255, 0)], objects)
    crop, codec = tpd.MosaicCrop(crop_size=SIDE), tpd.OpenPoseCodec(stride=4)
    dataset = tpd.PoseDataset(path, crop, codec, skeleton=PAWS, data_dtype="uint8")
    draws = {"center": (-32, 0), "scale": 0.5, "shift": (8, 0), "degrees": degrees}
    data, label = dataset.replay(0, partners=(1, 1, 0), **draws)
    maps = dataset.codec.split_label(label)
    assert are_equal(maps.heatmap_weights[0] < 0.5, data[0, 2::4, 2::4] == 255)
    assert (maps.heatmaps[0] > 0.8).any()


@pytest.mark.parametrize("data_dtype", ["float32", "uint8"])
@pytest.mark.parametrize("crop_size", [SIDE, 32], ids=["full", "reduced"])
def test_batch_decodes_each_image_once_and_equals_its_samples(
    tmp_path, monkeypatch, data_dtype, crop_size
):
    images = [make_texture(np.random.default_rng(index), 250, 200 + index) for index in range(3)]
    settings = {"memory_limit_gb": 0, "data_dtype": data_dtype, "crop_size": crop_size}
    path = write_images(tmp_path, images, suffix="jpg")
    dataset = tpd.InstanceDataset(path, augment=["HSVJitter", "Erase"], **settings)
    torch.manual_seed(1)
    samples = next(iter(DataLoader(dataset, 9, sampler=[0, 1, 2] * 3, collate_fn=list)))
    decodes = []
    for owner, name in ((EncodedImage, "pixels"), (SeekIndex, "decode_cells")):
        decode = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, f=decode: decodes.append(f) or f(*a))
    torch.manual_seed(1)
    batch = next(iter(DataLoader(dataset, 9, sampler=[0, 1, 2] * 3)))
    assert are_equal(list(zip(*batch, strict=True)), samples)
    assert len(decodes) == 3


@pytest.mark.parametrize(
    "extra", [[], [tpd.Erase(count=3)], [np.copy]], ids=["hsv", "erase", "cpu"]
)
def test_color_steps_apply_to_tiles_and_fill(dataset, images, tmp_path, extra):
    """A mosaic is recolored as one image of the same pixels is."""
    flat = write_images(tmp_path, [render_reference(images, **MOSAIC).astype(np.uint8)])
    samples = [
        tpd.InstanceDataset(path, crop_size=SIDE, augment=[tpd.HSVJitter(), *extra]).replay(
            0, augment_seed=5, **draws
        )
        for path, draws in ((dataset.settings.source, MOSAIC), (flat, {}))
    ]
    assert are_equal(samples[0].data, samples[1].data)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("resample", ["fast", "caffe"])
def test_whole_image_crop_rotates_on_its_fill(tmp_path, resample, flip):
    image = make_gaussian_image(60, 80, 50, 20, floor=40)
    path = write_images(
        tmp_path, [image], [make_coco_object(100, (40, 10, 20, 20), [50, 20, 2] * 3)]
    )
    crop = tpd.WholeImageCrop(crop_size=SIDE, max_rotate_degree=30, fill=40)
    settings = {"resample": resample, "data_dtype": "uint8"}
    dataset = tpd.PoseDataset(path, crop, tpd.CenterNetCodec(), **settings)
    assert 0 < abs(dataset.inspect(0).draws["degrees"]) <= 30
    inspection = dataset.inspect(0, degrees=90, flip=flip)
    position = compute_centroid(inspection.sample.data[0].numpy() - 40.0)
    assert position == pytest.approx([58.9 if flip else 36.1, 34.9], abs=0.05)
    assert inspection.joints[0, 0, :2] == pytest.approx(position, abs=0.05)
