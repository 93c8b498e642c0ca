"""DatumLmdbDataset against the blobs of real Caffe's Data layer, bit for bit."""

import itertools

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import torchpose_data as tpd
from tests.support.datum_message import Datum
from tests.support.real_caffe import make_net_job, run, run_jobs
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb

COUNT, HEIGHT, WIDTH, CROP = 5, 21, 24, 18
STEPS = 8 * COUNT

# database: the images that it is made of, and convert_imageset's options
DATABASES = {
    "raw": ("colour.png", []),
    "grey": ("colour.png", ["--gray"]),
    "png": ("colour.png", ["--encoded"]),
    "jpeg": ("colour.jpg", ["--encoded"]),
    "rotated": ("rotated.jpg", ["--encoded"]),
    "grey_png": ("grey.png", ["--encoded", "--gray"]),
    "alpha": ("alpha.png", ["--encoded"]),
    "sizes": ("sizes.png", []),
}
MEANS = ("raw", "grey", "png")
CASES = {
    **{name: (name, {}) for name in (*DATABASES, "float")},
    "crop": ("raw", {"crop_size": CROP}),
    "crop sizes": ("sizes", {"crop_size": CROP}),
    "mirror": ("raw", {"mirror": True}),
    "scale": ("raw", {"scale": 0.0173}),
    "one mean": ("raw", {"mean_value": [101.3], "scale": 0.3}),
    "three means": ("png", {"mean_value": [104.1, 117.2, 123.3], "scale": -0.017}),
    "mean file": ("raw", {"mean_file": "raw", "scale": 0.017}),
    "all raw": ("raw", {"mean_file": "raw", "scale": 0.017, "crop_size": CROP, "mirror": True}),
    "all encoded": ("png", {"mean_file": "png", "scale": 0.3, "crop_size": CROP, "mirror": True}),
    "all grey": ("grey", {"mean_file": "grey", "scale": 0.3, "crop_size": CROP, "mirror": True}),
    "all float": ("float", {"mean_value": [0.1], "scale": 0.3, "crop_size": CROP, "mirror": True}),
    "force_color": ("grey_png", {"force_color": True, "mean_value": [1, 2, 3]}),
    "force_color alpha": ("alpha", {"force_color": True}),
    "force_color rotated": ("rotated", {"force_color": True}),
    "force_gray": ("png", {"force_gray": True, "crop_size": CROP}),
    "force_gray jpeg": ("jpeg", {"force_gray": True}),
}


def write_images(directory, number, rng):
    pixels = rng.integers(0, 256, (HEIGHT + COUNT, WIDTH + COUNT, 4), np.uint8)
    alpha = pixels[:HEIGHT, :WIDTH]
    for kind, image in {
        "colour.png": alpha[..., :3],
        "grey.png": alpha[..., 0],
        "alpha.png": alpha,
        "sizes.png": pixels[: HEIGHT + number, number:, :3],
    }.items():
        cv2.imwrite(str(directory / f"{number}{kind}"), image)
    photo, exif = Image.fromarray(alpha[..., :3]), Image.Exif()
    photo.save(
        directory / f"{number}colour.jpg", subsampling=0
    )  # decoders upsample chroma differently
    exif[0x0112] = 6  # a rotation by 90 degrees
    photo.convert("L").save(directory / f"{number}rotated.jpg", exif=exif)


def make_float_record(number, rng):
    values = rng.normal(0, 300, 2 * HEIGHT * WIDTH)
    record = Datum(channels=2, height=HEIGHT, width=WIDTH, float_data=values, label=-number)
    return record.SerializeToString()


@pytest.fixture(scope="module")
def directory(caffe_bin, tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("datums"), np.random.default_rng(0)
    for number in range(COUNT):
        write_images(directory, number, rng)
    for name, (kind, options) in DATABASES.items():
        (directory / "list.txt").write_text("".join(f"{n}{kind} {7 * n}\n" for n in range(COUNT)))
        run(caffe_bin / "convert_imageset", *options, "./", "list.txt", name, cwd=directory)
    for name in MEANS:
        run(caffe_bin / "compute_image_mean", name, f"{name}.mean", cwd=directory)
    write_lmdb(directory / "float", (make_float_record(n, rng) for n in range(COUNT)))
    return directory


def get_parameters(directory, case):
    database, overrides = CASES[case]
    if "mean_file" in overrides:
        overrides = overrides | {"mean_file": str(directory / f"{overrides['mean_file']}.mean")}
    return directory / database, overrides


def format_data_layer(database, overrides):
    fields = " ".join(
        f"{key}: {str(value).lower() if isinstance(value, bool) else repr(value)}"
        for key, value in overrides.items()
    )
    return f"""layer {{
      name: "data" type: "Data" top: "data" top: "label" transform_param {{ {fields} }}
      data_param {{ source: "{database}" batch_size: 1 backend: LMDB }}
    }}"""


@pytest.fixture(scope="module")
def caffe_blobs(caffe_bin, directory):
    jobs = {}
    for number, case in enumerate(CASES):
        net = directory / f"{number}.prototxt"
        net.write_text(format_data_layer(*get_parameters(directory, case)))
        jobs |= {
            (case, phase): make_net_job(net, STEPS, phase.upper()) for phase in ("train", "test")
        }
    return run_jobs(caffe_bin, jobs, directory)


def enumerate_samples(dataset, index):
    """The bytes of every sample that this record may become."""
    settings = dataset.settings
    choices = [{"flip": flip} for flip in {False, settings.mirror}]
    if settings.crop_size and settings.phase == "train":
        offset_counts = [
            side - settings.crop_size + 1 for side in dataset.source_image(index).shape[1::-1]
        ]
        corners = list(itertools.product(*map(range, offset_counts)))
        choices = [flip | {"crop": corner} for flip in choices for corner in corners]
    return {dataset.replay(index, **overrides).data.numpy().tobytes() for overrides in choices}


@pytest.mark.parametrize("phase", ["train", "test"])
@pytest.mark.parametrize("case", [case for case in CASES if case != "jpeg"])
def test_samples_equal_caffe_data_layer(directory, caffe_blobs, case, phase):
    """Caffe's draws cannot be set, so both sides must stay within the same set of replays."""
    database, overrides = get_parameters(directory, case)
    dataset = tpd.DatumLmdbDataset(database, phase=phase, **overrides)
    possible = [enumerate_samples(dataset, index) for index in range(COUNT)]
    caffe_values, actual_values = set(), set()
    torch.manual_seed(0)
    for step, blobs in enumerate(caffe_blobs[case, phase]):
        data, label = dataset[step % COUNT]
        assert blobs["data"].shape == (1, *data.shape)
        assert blobs["label"].tolist() == [label.item()]
        assert {blobs["data"].tobytes(), data.numpy().tobytes()} <= possible[step % COUNT]
        caffe_values.add(blobs["data"].tobytes())
        actual_values.add(data.numpy().tobytes())
    is_random = len(possible[0]) > 1
    assert (len(caffe_values) > COUNT, len(actual_values) > COUNT) == (is_random, is_random)


def test_color_jpegs_differ_only_by_decoder_rounding(directory, caffe_blobs):
    """This Caffe has libjpeg 9, whose constants for green have more digits than libjpeg-turbo's."""
    dataset = tpd.DatumLmdbDataset(directory / "jpeg", phase="test")
    caffe_values = np.concatenate([blobs["data"] for blobs in caffe_blobs["jpeg", "test"][:COUNT]])
    error = np.abs(np.stack([dataset[i].data for i in range(COUNT)]) - caffe_values)
    assert error.max(axis=(0, 2, 3))[[0, 2]].tolist() == [0, 0]
    assert error.max() <= 1
    assert error.mean() < 0.01
