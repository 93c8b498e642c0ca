"""Small generated sources for every dataset."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import torchpose_data as tpd
from tests.support.annotation_files import NAMES, make_coco_object, write_json
from tests.support.datum_message import Datum
from tests.support.paths import ROOT
from torchpose_data.caffe.formats.cpm_record import UNLABELLED, VISIBLE, Metadata, write_record
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb

COUNT = 7  # samples in each of the sources that `write_sources` makes
KINDS = ("cpm_lmdb", "cpm", "heatmap", "centernet", "datum", "top_down", "single", "instances")
PAWS = tpd.Skeleton(NAMES, limbs=[("head", "left_paw"), ("head", "right_paw")])

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def make_texture(rng, height, width, grain=12):
    """Smooth BGR noise, which is sensitive to a small shift but not to the resampling method."""
    coarse = rng.integers(0, 256, (height // grain + 2, width // grain + 2, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def make_gaussian_image(height, width, x, y, sigma=2.0, floor=0):
    """An image of the value `floor` with one Gaussian peak at (x, y)."""
    rows, columns = np.mgrid[:height, :width]
    gaussian = np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * sigma**2))
    return (floor + (255 - floor) * gaussian).round().astype(np.uint8)[..., None].repeat(3, axis=2)


def compute_centroid(plane):
    plane = np.asarray(plane, float)
    rows, columns = np.indices(plane.shape)
    return np.array([(plane * columns).sum(), (plane * rows).sum()]) / plane.sum()


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), image)
    return path


def write_lines(path, *lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def join_numbers(values):
    return ",".join(f"{value:.9g}" for value in np.ravel(values))


def people(joints, size=(96, 128), scale=0.6, centre=None, dataset="COCO", **counters):
    """The metadata of (people, K, 3) `joints`. At the default scale nothing is resized."""
    joints = np.array(joints, np.float32)
    centre = (size[1] / 2 + 1, size[0] / 2 + 1) if centre is None else centre
    centres = np.full((len(joints), 2), centre, np.float32)
    scales = np.full(len(joints), scale, np.float32)
    return Metadata(dataset, *size, joints, centres, scales, **counters)


def person(joint_count=17, **labelled):
    """Joints that are unlabelled except for `j3=(x, y)` or `j3=(x, y, flag)`."""
    joints = np.full((joint_count, 3), (0, 0, UNLABELLED), np.float32)
    for name, values in labelled.items():
        joints[int(name[1:])] = (*values, VISIBLE)[:3]
    return joints


def crowd(rng, count, joint_count=17, size=(96, 128)):
    """Joints of all three usual flags, a few of them outside the image."""
    positions = rng.uniform(-5, np.add(size[::-1], 5), (count, joint_count, 2))
    return np.dstack([positions, rng.choice(3, (count, joint_count), p=(0.2, 0.7, 0.1))])


def serialize_datum(planes, label=0):
    """(C, H, W) `planes` as protobuf writes them: uint8 as bytes, others as floats."""
    sizes = dict(zip(("channels", "height", "width"), planes.shape, strict=True))
    if planes.dtype == np.uint8:
        return Datum(data=planes.tobytes(), label=label, **sizes).SerializeToString()
    return Datum(float_data=planes.ravel().tolist(), label=label, **sizes).SerializeToString()


def serialize_record(image, metadata, mask_miss=None, mask_all=None):
    allocate = partial(np.empty, dtype=np.uint8)
    return bytes(write_record(allocate, image, metadata, mask_miss, mask_all))


def write_records(directory, *metadata, image=None, mask=None):
    def make_record(entry):
        pixels = make_texture(np.random.default_rng(0), entry.height, entry.width)
        return serialize_record(pixels if image is None else image, entry, mask, pixels[..., 0])

    write_lmdb(directory, map(make_record, metadata))
    return directory


def write_coco(directory, images, objects, categories=({"id": 1, "name": "cat"},), suffix="png"):
    """`images` get the ids 100, 101, ...; every category has the joints NAMES."""
    entries = []
    for index, image in enumerate(images):
        name, (height, width) = f"{index}.{suffix}", image.shape[:2]
        save(directory / name, image)
        entries.append({"id": 100 + index, "file_name": name, "height": height, "width": width})
    joints = {"keypoints": NAMES, "skeleton": [[1, 2], [1, 3]]}
    categories = [joints | category for category in categories]
    return write_json(
        directory, {"images": entries, "annotations": objects, "categories": categories}
    )


def write_sources(directory):
    """The same COUNT JPEGs, with joints and boxes, in the format of each dataset."""
    rng = np.random.default_rng(0)
    images = [make_texture(rng, 96 + 3 * i, 128 - 5 * i) for i in range(COUNT)]
    joints = rng.integers(20, 80, (COUNT, 3, 2))
    objects = [
        make_coco_object(100 + i, (15, 15, 70, 70), np.c_[points, [2, 2, 2]].ravel().tolist())
        for i, points in enumerate(joints)
    ]
    objects += [make_coco_object(100 + i, (50, 5, 30, 30), [0] * 9) for i in range(0, COUNT, 2)]
    write_coco(directory, images, objects, suffix="jpg")
    write_lines(
        directory / "poses.txt",
        *(f"{i}.jpg {join_numbers(points)}" for i, points in enumerate(joints)),
    )
    sizes = [image.shape[:2] for image in images]
    metadata = [people(crowd(rng, 2, size=s), s, annolist_index=i) for i, s in enumerate(sizes)]
    write_lmdb(directory / "records", map(serialize_record, images, metadata))
    datums = [
        Datum(data=(directory / f"{i}.jpg").read_bytes(), label=i, encoded=True)
        for i in range(COUNT)
    ]
    write_lmdb(directory / "datums", [datum.SerializeToString() for datum in datums])
    return directory


def open_dataset(kind, directory, **overrides):
    """One of KINDS on `write_sources(directory)`, with augmentation on and a 64 x 64 input."""
    crop = {"crop_size_x": 64, "crop_size_y": 64, "center_perterb_max": 10}
    jitter = {"scale_min": 0.7, "scale_max": 1.3, "shift_max": 0.1, "flip_prob": 0.5}
    mosaic = {"crop_size": 64, "max_instances": 8, "augment": None}
    dataset, source, settings = {
        "cpm_lmdb": (tpd.CPMLmdbDataset, "records", crop),
        "cpm": (tpd.CPMDataset, "set.json", crop | {"target_dist": 0.15}),
        "heatmap": (tpd.HeatmapDataset, "poses.txt", {"cropsize": 72, "outsize": 64}),
        "centernet": (tpd.CenterNetDataset, "set.json", {"crop_size": 64} | jitter),
        "datum": (tpd.DatumLmdbDataset, "datums", {"crop_size": 64, "mirror": True}),
        "single": (tpd.SinglePersonCPMDataset, "set.json", crop | {"put_gaussian": False}),
        "top_down": (tpd.TopDownDataset, "set.json", {"crop_size": 64}),
        "instances": (tpd.InstanceDataset, "set.json", mosaic),
    }[kind]
    return dataset(Path(directory, source), **settings | overrides)


def are_equal(a, b):
    """Whether two tensors, or nested sequences of them, are bitwise equal."""
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(are_equal, a, b))
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


def call_with_seed(open_any_dataset, seed=0):
    torch.manual_seed(seed)
    return open_any_dataset()


def start_python(code, *arguments, **options):
    """A new interpreter that can import the tests' modules."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, text=True, **options)


def run_python(code, *arguments, **options):
    """Return the stdout of `code`, which must exit with 0 and write nothing to stderr."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = start_python(code, *arguments, **pipes, **options)
    output, errors = process.communicate(timeout=600)
    assert (process.returncode, errors) == (0, ""), errors
    return output
