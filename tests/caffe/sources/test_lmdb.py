"""An invalid database or record raises a DataError with its location and cause."""

import numpy as np
import pytest
from torch.utils.data import DataLoader

import torchpose_data as tpd
from tests.support.datum_message import Datum
from tests.support.synthetic import (
    PAWS,
    are_equal,
    crowd,
    people,
    serialize_datum,
    serialize_record,
    write_records,
)
from torchpose_data.caffe.formats.datum import read_datum
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb

JOINTS = np.full((2, 17, 3), (40, 50, 1))
VALID_RECORD = serialize_record(np.zeros((96, 128, 3)), people(JOINTS))
PLANES = read_datum(memoryview(VALID_RECORD)).get_planes()


def patch_metadata(row, byte, value):
    planes, value = (
        PLANES.copy(),
        np.float32(value) if isinstance(value, float) else np.uint8(value),
    )
    planes[3, row, byte : byte + value.nbytes] = np.frombuffer(value.tobytes(), np.uint8)
    return serialize_datum(planes)


CORRUPT_RECORDS = {
    "a scale of 0": patch_metadata(4, 0, 0.0),
    "a scale of -1": patch_metadata(4, 0, -1.0),
    "a scale of nan": patch_metadata(4, 0, np.nan),
    "resized 60000-fold": patch_metadata(4, 0, 1e-5),
    r"a centre of \[inf": patch_metadata(3, 0, np.inf),
    r"\[nan, 50.0, 1.0\] for joint 2 of person 0": patch_metadata(5, 8, np.nan),
    r"7.0\] for joint 1 of person 1": patch_metadata(12, 4, 7.0),
    "an image of 128 x 97": patch_metadata(1, 0, 97.0),
    "an image of 0 x 96": patch_metadata(1, 4, 0.0),
    "201 people of 17 joints need": patch_metadata(2, 1, 200),
    "record counters": patch_metadata(2, 3, np.nan),
    "ends inside a field": VALID_RECORD[:-100],
    "starts no field": bytes(100),
    "not bytes": serialize_datum(PLANES + np.float32(0.5)),
    "need 68 x 8 bytes": serialize_datum(PLANES[:, :4]),
    "4 channels": serialize_datum(PLANES[:4]),
}


@pytest.mark.parametrize("cause", CORRUPT_RECORDS)
def test_corrupt_record_error_names_key_and_affects_no_other(tmp_path, cause):
    write_lmdb(tmp_path / "db", [VALID_RECORD, CORRUPT_RECORDS[cause], VALID_RECORD])
    dataset = tpd.CPMLmdbDataset(tmp_path / "db", phase="val")
    with pytest.raises(tpd.DataError, match=f"db, key 0000001: .*{cause}"):
        dataset[1]
    assert are_equal(dataset[0], dataset[2])


def test_data_error_propagates_from_worker(tmp_path):
    write_lmdb(tmp_path / "db", [VALID_RECORD, CORRUPT_RECORDS["a scale of 0"]])
    batches = iter(DataLoader(tpd.CPMLmdbDataset(tmp_path / "db"), 2, num_workers=1))
    with pytest.raises(tpd.DataError, match=r"db, key 0000001: .*a scale of 0"):
        next(batches)
    assert list(batches) == []


@pytest.mark.parametrize(
    "value",
    [serialize_datum(PLANES[:3]), Datum(data=b"\xff\xd8", encoded=True).SerializeToString()],
)
def test_classification_database_suggests_datum_dataset(tmp_path, value):
    write_lmdb(tmp_path, [value])
    with pytest.raises(tpd.DataError, match="DatumLmdbDataset"):
        tpd.CPMLmdbDataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "stored", "settings", "hint"),
    [
        ("COCO", 17, {"num_parts": 43, "np_in_lmdb": 16}, "num_parts=56, np_in_lmdb=17"),
        ("MPI", 16, {}, "num_parts=43, np_in_lmdb=16"),
        ("COCO", 17, {"np_in_lmdb": 18}, "np_in_lmdb: got 18"),
        ("COCO", 17, {"num_parts": 56, "np_in_lmdb": 16}, "np_in_lmdb: got 16"),
        ("COCO", 21, {}, "holds 21 joints.*skeleton"),
        ("COCO", 2, {"skeleton": PAWS}, "holds 2 joints.*skeleton"),
    ],
)
def test_wrong_np_in_lmdb_is_rejected(tmp_path, name, stored, settings, hint):
    joints = crowd(np.random.default_rng(0), 2, stored)
    write_records(tmp_path, people(joints, dataset=name))
    with pytest.raises((tpd.DataError, tpd.ConfigError), match=hint):
        tpd.CPMLmdbDataset(tmp_path, **settings)[0]


def test_mpii_zero_last_joint_is_accepted(tmp_path):
    joints = JOINTS[:1, :16].copy()
    joints[0, -1] = 0
    write_records(tmp_path, people(joints, dataset="MPI"))
    assert tpd.CPMLmdbDataset(tmp_path, num_parts=43).inspect(0).joints[..., 2].sum() == 14


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "empty"), (b"<html>" * 2000, "not an LMDB")],
    ids=["missing", "empty", "a web page"],
)
def test_invalid_database_file_is_rejected(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "data.mdb").write_bytes(content)
    with pytest.raises(tpd.DataError, match=f"{tmp_path.name}.*{cause}"):
        tpd.CPMLmdbDataset(tmp_path)
