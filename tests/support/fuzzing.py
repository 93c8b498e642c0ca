"""Fuzz datasets with corrupted records and images, and with edge-case settings.

`python fuzzing.py DIRECTORY ROUNDS` runs it for longer. With NUMBA_BOUNDSCHECK=1 and an empty
NUMBA_CACHE_DIR, a kernel that indexes outside an array then raises IndexError.
"""

import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import torchpose_data as tpd
from tests.support.synthetic import (
    KINDS,
    crowd,
    make_texture,
    open_dataset,
    people,
    serialize_datum,
    serialize_record,
    write_sources,
)
from torchpose_data.caffe.formats.cpm_record import METADATA_PLANE
from torchpose_data.caffe.formats.datum import read_datum
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb

EDGE_FLOATS = [np.nan, np.inf, -np.inf, 0, -1, 1, 2, 3, 0.5, 1e-3, 1e-40, 500, 9e5, -9e5, 3e38]


def mutate_bytes(data, rng, prefix_length=None):
    """Change, insert or delete a few bytes within the first `prefix_length` of `data`."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        offset, kind = rng.randint(0, min(prefix_length or len(data), len(data))), rng.random()
        if kind < 0.8:
            data[offset : offset + 1] = [rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])]
        elif kind < 0.9:
            data[offset:offset] = rng.randbytes(rng.randint(1, 9))
        else:
            del data[offset : rng.choice([offset + 1, len(data)])]
    return bytes(data)


def make_corrupted_record(rng):
    numpy_rng = np.random.default_rng(rng.getrandbits(32))
    size = rng.choice([(1, 1), (2, 68), (40, 72), (90, 100)])
    metadata = people(crowd(numpy_rng, rng.randint(1, 4), size=size), size)
    record = serialize_record(make_texture(numpy_rng, *size), metadata)
    if rng.random() < 0.15:
        return mutate_bytes(record, rng, prefix_length=14)
    planes = read_datum(memoryview(record)).get_planes().copy()
    for _ in range(rng.randint(0, 3)):
        row = planes[METADATA_PLANE, rng.randrange(min(planes.shape[1], 16))]
        if rng.random() < 0.2:
            row[rng.randrange(16)] = rng.randrange(256)
        else:
            row.view("<f4")[rng.choice([0, 1, rng.randrange(17)])] = rng.choice(EDGE_FLOATS)
    return serialize_datum(planes)


def sample_edge_settings(kind, rng):
    """Return valid settings at the edges of their ranges."""

    def sample_side():
        return rng.choice([1, 2, 5, 17, 48, 131])

    cpm = {
        "crop_size_x": sample_side(),
        "crop_size_y": sample_side(),
        "stride": rng.choice([1, 1, 2, 5]),
    }
    cpm |= {"sigma": rng.choice([1e-6, 7, 1e6]), "target_dist": rng.choice([1e-3, 0.02, 0.6, 99])}
    cpm |= {"do_clahe": rng.random() < 0.2, "clahe_tile_size": rng.choice([1, 8, 256])}
    cpm |= {"center_perterb_max": rng.choice([0, 40, 8000]), "max_rotate_degree": sample_side() - 1}
    cpm |= {"transform_body_joint": rng.random() < 0.8, "gray": rng.random() < 0.2}
    heatmap = {key: sample_side() for key in ("cropsize", "outsize", "label_width", "label_height")}
    centernet = {
        "crop_size": (sample_side(), sample_side()),
        "stride": rng.choice([1, 1, 4]),
        "shift_max": 1,
    }
    centernet |= {"scale_min": 0.01, "scale_max": rng.choice([0.02, 3, 20])}
    centernet |= {"radius": rng.choice(["fixed", "paper"])}
    settings_by_kind = {"cpm_lmdb": cpm, "cpm": cpm, "heatmap": heatmap, "centernet": centernet}
    settings = settings_by_kind.get(kind, {"crop_size": sample_side()})
    if kind == "instances":
        settings = {
            key: centernet[key] for key in ("crop_size", "shift_max", "scale_min", "scale_max")
        }
        settings |= {"mixup_prob": 0.5, "mosaic_prob": 0.7, "max_instances": None}
        return settings | {"max_rotate_degree": rng.choice([0, 180]), "augment": "HSVJitter"}
    if kind != "datum":
        settings["labels"] = rng.choice(["caffe", "corrected"])
    phase = rng.choice(["train", "train", "val", "test"])
    return settings | {"phase": phase, "resample": rng.choice(["fast", "caffe"])}


def generate_outcomes(kind, directory, settings):
    """Yield whether each sample was created or rejected. Any other exception propagates."""
    try:
        dataset = open_dataset(kind, directory, **settings)
    except (tpd.DataError, tpd.ConfigError):
        return
    for index in range(len(dataset)):
        try:
            assert all(np.isfinite(t.numpy()).all() for t in dataset[index]), settings
            yield "created"
        except tpd.DataError as error:
            assert str(error).startswith(dataset.where(index)), error  # noqa: PT017
            yield "rejected"


def fuzz(directory, rounds, seed=0):
    """Count the outcomes for corrupted records, edge-case settings and corrupted JPEGs."""
    rng = random.Random(seed)
    counts = {key: Counter() for key in ("records", "settings", "images")}
    torch.manual_seed(seed)
    intact = write_sources(directory / "intact")
    corrupted = write_sources(directory / "corrupted")
    for _ in range(rounds):
        (corrupted / "records/data.mdb").unlink()
        write_lmdb(corrupted / "records", [make_corrupted_record(rng) for _ in range(30)])
        for image in intact.glob("*.jpg"):
            prefix_length = rng.choice([200, 700, None])
            (corrupted / image.name).write_bytes(
                mutate_bytes(image.read_bytes(), rng, prefix_length)
            )
        counts["records"].update(
            generate_outcomes("cpm_lmdb", corrupted, sample_edge_settings("cpm_lmdb", rng))
        )
        for kind in KINDS:
            counts["settings"].update(
                generate_outcomes(kind, intact, sample_edge_settings(kind, rng))
            )
        for kind in ("cpm", "heatmap", "centernet"):
            counts["images"].update(generate_outcomes(kind, corrupted, {}))
    return counts


if __name__ == "__main__":
    print(fuzz(Path(sys.argv[1]), int(sys.argv[2]), seed=int(sys.argv[2])))
