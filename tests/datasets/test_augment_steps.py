"""The built-in `augment` steps, alone and mixed with albumentations and callables."""

import colorsys
import pickle
import random

import numpy as np
import pytest
import torch

import torchpose_data as tpd
from torchpose_data.datasets.augment.pipeline import Augment
from torchpose_data.datasets.augment.spec import serialize_augment
from torchpose_data.rendering.cpu.warp import recolor_bytes
from torchpose_data.rendering.plan import ADJUST_HSV

IMAGE = np.random.default_rng(0).integers(1, 256, (150, 200, 3), np.uint8)
STEPS = [tpd.HSVJitter(), {"BrightnessContrast": {"p": 0.5}}, "Erase"]


def open_dataset(augment, **settings):
    joints = np.array([[[40.0, 30, 2], [160, 120, 2]]])
    skeleton = tpd.Skeleton(["head", "tail"], mirror=[])
    annotations = tpd.Annotations.from_arrays([IMAGE], [joints])
    settings |= {"skeleton": skeleton, "crop_size": (200, 176), "augment": augment}
    return tpd.TopDownDataset(annotations, **settings)


def render_bytes(dataset, seed=None):
    draws = {"degrees": 20} | ({} if seed is None else {"augment_seed": seed})
    return dataset.painter.pixels(dataset.replay(0, **draws).data.numpy())[..., ::-1].astype(int)


@pytest.mark.parametrize("row", [(0.1, 1.5, 0, 0.7, 0), (-0.4, 1, 0.1, 1, -30), (0, 1, 0, 1, 0)])
def test_hsv_matches_colorsys(row):
    hue_shift, saturation_gain, saturation_shift, value_gain, value_shift = row
    pixels = IMAGE[:8]
    expected = [
        colorsys.hsv_to_rgb(
            (hue + hue_shift) % 1,
            np.clip(saturation * saturation_gain + saturation_shift, 0, 1),
            np.clip(value * value_gain + value_shift, 0, 255),
        )
        for rgb in pixels.reshape(-1, 3).tolist()
        for hue, saturation, value in [colorsys.rgb_to_hsv(*rgb)]
    ]
    actual = recolor_bytes(pixels, np.float32([[ADJUST_HSV, *row]]))
    assert np.abs(actual.reshape(-1, 3) - expected).max() < 0.501


@pytest.mark.parametrize("channel_count", [1, 3])
def test_saturation_shift_keeps_grey_pixels_grey(channel_count):
    grey = np.full((4, 20, channel_count), 100, np.uint8)
    assert (recolor_bytes(grey, np.float32([[ADJUST_HSV, 0.2, 1, 0.5, 1.5, 5]])) == 155).all()


def test_brightness_is_added_before_contrast():
    augment = Augment(tpd.BrightnessContrast(brightness=40, contrast=(2, 2)))
    ((_, offset, *_),), _ = augment.plan(3, IMAGE.shape[:2])
    assert np.abs(augment(IMAGE, 3) - ((IMAGE + offset) * 2).clip(0, 255)).max() < 0.501


def test_erase_fills_one_rectangle_in_the_size_range():
    dataset = open_dataset(tpd.Erase(size=(0.3, 0.5), fill=255), padding=0.3)
    for seed in range(5):
        ys, xs = (render_bytes(dataset, seed) == 255).all(2).nonzero()
        height, width = np.ptp(ys) + 1, np.ptp(xs) + 1
        assert len(ys) == height * width
        assert 60 <= height <= 100
        assert 53 <= width <= 88


@pytest.mark.parametrize("color", ["rgb", "bgr"])
def test_fused_steps_match_steps_on_bytes(color):
    step = tpd.HSVJitter(hue=0.3, value_gain=0.2)
    unaugmented = render_bytes(open_dataset(None)).astype(np.uint8)
    dataset = open_dataset([step, "Erase"], color=color)
    for seed in range(3):
        expected = Augment([step, "Erase"])(unaugmented, seed)
        assert np.abs(render_bytes(dataset, seed) - expected).max() <= 2  # the bytes were rounded


def test_only_samples_on_which_a_transform_fires_need_pixels():
    transforms = [{"InvertImg": {"p": 0.2}}, {"OneOf": {"transforms": ["Solarize"], "p": 0.2}}]
    augment = Augment([tpd.BrightnessContrast(brightness=0), *transforms])
    fired = [not np.array_equal(augment(IMAGE[:4], seed), IMAGE[:4]) for seed in range(100)]
    assert [augment.plan(seed, (4, 200))[1] is not None for seed in range(100)] == fired
    assert 20 < sum(fired) < 55


def test_transform_that_does_not_fire_leaves_rounded_bytes():
    data = open_dataset({"Blur": {"p": 1e-9}}).replay(0, degrees=20).data
    expected = open_dataset({"NoOp": {"p": 1}}).replay(0, degrees=20).data
    assert torch.allclose(data, expected, rtol=0, atol=1e-6)


def test_steps_run_in_the_listed_order():
    erase, invert = tpd.Erase(size=(1, 1), fill=10), {"InvertImg": {"p": 1}}
    assert (render_bytes(open_dataset([erase, invert]), 0) == 245).all()
    assert (render_bytes(open_dataset([invert, erase]), 0) == 10).all()


def add_noise(image):
    noise = np.random.randint(50) + random.randrange(50) + int(torch.randint(50, ()))
    return image // 4 + np.uint8(noise)


def test_callable_is_seeded_and_preserves_global_generators():
    augment = pickle.loads(pickle.dumps(Augment([add_noise, "HSVJitter"])))
    state = random.getstate()
    first, other, repeated = (augment(IMAGE, seed) for seed in (1, 2, 1))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)
    assert random.getstate() == state


def test_steps_survive_serialization():
    restored = Augment(serialize_augment([*STEPS, tpd.Erase(count=3, size=(0.1, 0.2))]))
    expected = Augment([*STEPS, tpd.Erase(count=3, size=(0.1, 0.2))])(IMAGE, 5)
    assert np.array_equal(restored(IMAGE, 5), expected)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("YOLOXHSVRandomAug", "write {HSVJitter: {hue: 0.0278"),
        ({"type": "PhotometricDistortion", "hue_delta": 18}, "BrightnessContrast"),
        ({"HSVJitter": {"hu": 0.1}}, "HSVJitter: hu.*hue"),
        ({"Erase": {"size": [0.5, 0.1]}}, "low <= high"),
        ({"OneOf": ["Erase"]}, "top level"),
        (tpd.Erase, r"give Erase\(\)"),
        ("HSVJiter", "did you mean 'HSVJitter'"),
    ],
)
def test_invalid_step_is_rejected(spec, message):
    with pytest.raises(tpd.ConfigError, match=message):
        Augment([spec])
