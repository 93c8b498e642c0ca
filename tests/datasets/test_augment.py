import inspect
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from torchpose_data.core.errors import ConfigError
from torchpose_data.datasets.augment.pipeline import Augment
from torchpose_data.datasets.augment.spec import import_albumentations, serialize_augment
from torchpose_data.storage.text.yaml_file import dump_yaml, parse_yaml

A = import_albumentations()
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IMAGE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
IMAGE.flags.writeable = False
SPEC = [
    {"ColorJitter": {"p": 0.9}},
    {"OneOf": {"transforms": ["Blur", {"GaussNoise": None}], "p": 0.8}},
    {"OneOf": ["CoarseDropout", "Erasing"]},
]
ALLOWED = """AdditiveNoise AdvancedBlur AutoContrast Blur CLAHE ChannelDropout ChannelShuffle
    CoarseDropout ColorJitter Defocus Downscale Emboss Equalize Erasing FancyPCA FrequencyMasking
    GaussNoise GaussianBlur GridDropout HEStain HueSaturationValue ISONoise Illumination
    ImageCompression InvertImg MedianBlur Morphological MotionBlur MultiplicativeNoise NoOp
    PixelDropout PlanckianJitter PlasmaBrightnessContrast PlasmaShadow Posterize RGBShift
    RandomBrightnessContrast RandomFog RandomGamma RandomGravel RandomRain RandomShadow RandomSnow
    RandomSunFlare RandomToneCurve RingingOvershoot SaltAndPepper Sharpen ShotNoise Solarize Spatter
    Superpixels TimeMasking ToGray ToRGB ToSepia UnsharpMask XYMasking""".split()
ARGUMENTS = {"XYMasking": {"num_masks_x": 1, "mask_x_length": (5, 9)}}


def apply_seeds(augment, seeds=range(12)):
    return [augment(IMAGE, seed).tobytes() for seed in seeds]


def build_pipeline(**options):
    blurs = A.OneOf([A.Blur(), A.GaussNoise()], p=0.8)
    dropouts = A.OneOf([A.CoarseDropout(), A.Erasing()])
    return A.Compose([A.ColorJitter(p=0.9), blurs, dropouts], **options)


def test_unsupported_transforms_are_rejected_by_name():
    for name, transform_class in vars(A).items():
        if (
            isinstance(transform_class, type)
            and issubclass(transform_class, A.BasicTransform)
            and name not in ALLOWED
        ):
            with pytest.raises(
                ConfigError, match=f"augment: {name} (would|disp|does|needs|works|can)"
            ):
                Augment([{"OneOf": [{"Sequential": [name]}]}])


@pytest.mark.parametrize("name", ALLOWED)
def test_supported_transform_is_deterministic_and_round_trips_yaml(name):
    arguments = {"p": 1, **ARGUMENTS.get(name, {})}
    transform = getattr(A, name)(**arguments)
    expected = apply_seeds(Augment(transform), [1, 2])
    assert apply_seeds(Augment([{name: arguments}]), [2, 1]) == expected[::-1]
    recorded = parse_yaml(dump_yaml(serialize_augment(transform)), "test")
    assert apply_seeds(Augment(recorded), [1, 2]) == expected


@pytest.mark.parametrize(
    "name", ["CoarseDropout", "GridDropout", "Erasing", "XYMasking", "PixelDropout"]
)
@pytest.mark.parametrize("channels", [1, 3])
def test_occlusion_zeroes_some_pixels_only(name, channels):
    image = IMAGE[..., :channels] | 1
    result = Augment([{name: {"p": 1, **ARGUMENTS.get(name, {})}}])(image, 2**64)
    assert set(result[result != image]) == {0}
    assert result.any()


def test_downscale_does_not_shift_pixels():
    ramp = np.tile(np.arange(64, dtype=np.uint8)[:, None] * 4, (48, 1, 3))
    shift = (Augment(A.Downscale(p=1))(ramp, 0).mean() - ramp.mean()) / 4
    assert abs(shift) <= 0.5  # albumentations alone gives 1.5


def test_objects_and_yaml_give_equal_results():
    expected = apply_seeds(Augment(SPEC))
    assert len(set(expected)) > 9
    keypoints = A.KeypointParams("xy", label_fields=["names"])
    for spec in (
        build_pipeline(seed=3, keypoint_params=keypoints),
        A.ReplayCompose(build_pipeline().transforms),
    ):
        assert (
            apply_seeds(Augment(spec)) == apply_seeds(Augment(serialize_augment(spec))) == expected
        )


def test_child_transforms_apply_independently():
    def make_marker(channel):
        return A.Lambda(image=lambda image, **_: image + np.eye(3, dtype=np.uint8)[channel], p=0.5)

    augment = Augment(A.Compose([make_marker(0), make_marker(1), make_marker(2)]))
    black = np.zeros((1, 1, 3), np.uint8)
    _, counts = np.unique([augment(black, seed) for seed in range(800)], axis=0, return_counts=True)
    assert counts == pytest.approx([100] * 8, abs=35)


def test_user_pipeline_and_global_generators_are_unchanged():
    custom = A.Compose([build_pipeline(), A.Downscale()])
    before = pickle.dumps((custom, random.getstate(), np.random.get_state()))
    apply_seeds(Augment(custom))
    assert pickle.dumps((custom, random.getstate(), np.random.get_state())) == before


def test_results_are_thread_safe():
    augment = Augment(SPEC)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda seed: augment(IMAGE, seed).tobytes(), range(300)))
    assert actual == apply_seeds(augment, range(300))


WORKER = """
import pickle, sys

def no_network(event, arguments):
    if event in ("urllib.Request", "socket.getaddrinfo", "socket.connect"):
        raise SystemExit(event)

sys.addaudithook(no_network)
import torchpose_data.datasets.augment.pipeline
assert "albumentations" not in sys.modules
augment, image = pickle.load(sys.stdin.buffer)
sys.stdout.buffer.write(augment(image, 2**64 - 1).tobytes())
"""


@pytest.mark.slow
def test_new_process_gives_equal_result_without_network(monkeypatch):
    augment = Augment(build_pipeline())
    expected = augment(IMAGE, np.uint64(2**64 - 1)).tobytes()
    monkeypatch.delenv("NO_ALBUMENTATIONS_UPDATE")
    payload = pickle.dumps((augment, IMAGE))
    assert subprocess.check_output([sys.executable, "-c", WORKER], input=payload) == expected


class CustomSpatial(A.DualTransform):
    pass


class CustomWithMask(A.ImageOnlyTransform):
    targets_as_params = ("mask",)


@pytest.mark.parametrize(
    ("build_spec", "message"),
    [
        (lambda: A.Compose([A.OneOf([A.Blur(), A.HorizontalFlip()])]), "HorizontalFlip would move"),
        (lambda: [A.Normalize()], "Normalize .*pixel_mean"),
        (lambda: A.ToTensorV2(), "ToTensorV2 .*pixel_std"),
        (lambda: A.Compose([A.Blur(blur_limt=3)]), "'blur_limt'; did you mean 'blur_limit'"),
        (CustomSpatial, "CustomSpatial .*ImageOnlyTransform"),
        (CustomWithMask, "CustomWithMask needs mask"),
        (lambda: [{"OneOf": [np.flipud]}], "flipud cannot be inside a group"),
        (lambda: [A.Blur], "got the class Blur"),
        (lambda: ["ColourJitter"], "did you mean 'ColorJitter'"),
        (lambda: ["load"], "no transform 'load'"),
        (lambda: [{"Lambda": {"image": "print"}}], "cannot be named"),
        (lambda: [{"ColorJitter": {"brightnes": 1}}], "did you mean 'brightness'"),
        (lambda: [{"ColorJitter": None, "p": 1}], "indented"),
        (lambda: [{"Blur": 0.5}], "write Blur's arguments"),
        (lambda: [{"Blur": {"p": 2}}], "Blur: p: .*found 2"),
        (lambda: [{"OneOf": {"transforms": ["Blur"], "p": 30}}], "OneOf: p: .*found 30"),
        (lambda: [{"OneOf": {"transform": ["Blur"]}}], "did you mean 'transforms'"),
        (lambda: ["OneOf"], "OneOf needs transforms"),
    ],
)
def test_invalid_spec_is_rejected_with_cause(build_spec, message):
    with pytest.raises(ConfigError, match=message):
        Augment(build_spec())


@pytest.mark.parametrize("change", [lambda i: i[1:], lambda i: i / 255, lambda i: i[..., 0].copy()])
def test_changed_shape_or_dtype_is_rejected(change):
    spec = [A.Blur(), A.Lambda(image=lambda image, **_: change(image))]
    with pytest.raises(ConfigError, match=r"Lambda failed.*must keep the shape and type"):
        Augment(spec)(IMAGE, 0)
    assert serialize_augment(spec) is None


def test_color_transform_on_grayscale_raises_with_name():
    with pytest.raises(ConfigError, match=r"ISONoise failed on a uint8 \(48, 64, 1\)"):
        Augment(["Blur", {"ISONoise": {"p": 1}}])(IMAGE[..., :1], 0)


def test_random_arguments_build_or_raise_config_error():
    rng = random.Random(0)
    values = [
        None,
        -1,
        0,
        3,
        0.5,
        float("inf"),
        "no",
        [],
        [1],
        [2, 1],
        ["Blur"],
        {"a": 1},
        [None] * 2,
    ]
    rejected_count = 0
    for name in [*ALLOWED, "OneOf", "SomeOf", "Compose", "SelectiveChannelTransform"] * 12:
        names = list(inspect.signature(getattr(A, name).__init__).parameters)[1:]
        try:
            Augment([{name: {rng.choice(names): rng.choice(values)}}])
        except ConfigError:
            rejected_count += 1
    assert 0 < rejected_count < 12 * len(ALLOWED)
