"""Reading exports: those of earlier releases, and corrupt ones."""

import os
import shutil

import h5py
import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.export_cases import assert_blobs_equal
from tests.support.paths import DATA
from tests.support.synthetic import serialize_datum
from torchpose_data.caffe.formats.blob_file import write_blob
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb

# Written in version 1 of the formats. Never write them again: later releases must read them.
STORED = DATA / "exports_v1"
KINDS = ("hdf5", "gzip", "lmdb", "binaryproto")
TRIALS = int(os.environ.get("TORCHPOSE_FUZZ", 300))
DATA = np.arange(72, dtype=np.float32).reshape(3, 2, 3, 4) / 4 - 3
SAMPLES = [{"data": data, "label": np.float32(10 + n)} for n, data in enumerate(DATA)]


def copy_export(kind, tmp_path):
    return shutil.copytree(STORED / kind, tmp_path / kind)


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", KINDS)
def test_version_1_is_readable(kind):
    stored = tpd.read_export(STORED / kind)
    assert_blobs_equal(stored, SAMPLES)
    assert (stored.manifest.seed, stored.manifest.batch_size) == (3, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_samples_are_writable_copies(kind):
    stored = tpd.read_export(STORED / kind)
    for tensor in stored[1].values():
        tensor += 1
    assert_blobs_equal(stored, SAMPLES)


@pytest.mark.parametrize("kind", KINDS)
def test_missing_or_truncated_file_is_rejected(tmp_path, kind):
    directory = copy_export(kind, tmp_path)
    for path in list_files(directory):
        content = path.read_bytes()
        name = path.parent.name if path.suffix == ".mdb" else path.name
        path.unlink()
        with pytest.raises(tpd.DataError, match=name):
            tpd.read_export(directory)
        for size in (0, len(content) // 2, len(content) - 9):
            path.write_bytes(content[:size])
            with pytest.raises(tpd.DataError, match=name):
                list(tpd.read_export(directory))
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2", "upgrade"),
        ("samples: 3", "samples: 2147483647", "export"),
        ("samples: 3", "samples: 4", "export again"),
        ("samples: 3", "samples: 0", "samples"),
        ("[2, 3, 4]", "[2, 2000000000, 2000000000]", "export.yaml says"),
        ("label:", "../label:", "tops"),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_inconsistent_manifest_is_rejected(tmp_path, kind, old, new, message):
    manifest = copy_export(kind, tmp_path) / "export.yaml"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(tpd.DataError, match=message):
        list(tpd.read_export(manifest.parent))


@pytest.mark.parametrize("label", [None, "text", h5py.Empty("f4"), np.ones(3), np.ones(2, "f4")])
def test_hdf5_with_unexpected_content_is_rejected(tmp_path, label):
    path = copy_export("hdf5", tmp_path) / "0000000.h5"
    with h5py.File(path, "r+") as file:
        del file["label"]
        file.create_group("label") if label is None else file.create_dataset("label", data=label)
    with pytest.raises(tpd.DataError, match="`label`"):
        tpd.read_export(path.parent)[0]


def test_shape_mismatch_is_rejected(tmp_path):
    blobs, databases = copy_export("binaryproto", tmp_path), copy_export("lmdb", tmp_path)
    write_blob(blobs / "data" / "0000000.binaryproto", DATA[:2, :1])
    shutil.rmtree(databases / "data")
    write_lmdb(databases / "data", map(serialize_datum, DATA[:, :1]))
    for directory in (blobs, databases):
        with pytest.raises(tpd.DataError, match=r"1, 3, 4\), but export.yaml says"):
            tpd.read_export(directory)[0]


def corrupt_bytes(content, rng):
    """Mutate bytes near non-zero ones, which a reader is likeliest to parse."""
    data, used = bytearray(content), np.flatnonzero(np.frombuffer(content, np.uint8))
    for _ in range(rng.integers(1, 4)):
        offset = min(rng.choice(used) + rng.integers(2), len(data) - 1)
        size = rng.choice([1, 1, 1, 0, 4])
        data[offset : offset + (size or 1)] = rng.choice([rng.bytes(size), b"\xff" * size])
    return data


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_corruption_gives_valid_samples_or_data_error(tmp_path, kind):
    directory, rng, errors = copy_export(kind, tmp_path), np.random.default_rng(0), []
    files = {path: path.read_bytes() for path in list_files(directory)}
    for _ in range(TRIALS):
        path = rng.choice(list(files))
        path.write_bytes(corrupt_bytes(files[path], rng))
        try:
            stored = tpd.read_export(directory)
            for sample in stored:
                assert {top: v.shape for top, v in sample.items()} == stored.manifest.tops
                assert {v.numpy().dtype for v in sample.values()} == {np.dtype(np.float32)}
        except tpd.DataError as error:
            errors.append(str(error))
        path.write_bytes(files[path])
    assert TRIALS / 2 < len(errors) < TRIALS
    assert [message for message in errors if str(directory) not in message] == []
