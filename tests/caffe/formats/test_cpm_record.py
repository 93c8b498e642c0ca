"""Distinguishing pose records from ordinary Datums and from openpose_train's."""

import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.synthetic import crowd, people, serialize_datum, serialize_record
from torchpose_data.caffe.formats import cpm_record
from torchpose_data.caffe.formats.datum import read_datum
from torchpose_data.caffe.formats.lmdb_reader import LmdbReader
from torchpose_data.caffe.formats.lmdb_writer import write_lmdb

JOINTS = crowd(np.random.default_rng(0), 2)


def make_planes(**counters):
    record = serialize_record(np.zeros((96, 128, 3)), people(JOINTS, **counters))
    return read_datum(memoryview(record)).get_planes().copy()


def to_datum(planes):
    return read_datum(memoryview(serialize_datum(planes)))


def write_database(directory, *values):
    write_lmdb(directory, values)
    return LmdbReader(directory)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_four_planes_require_metadata(dtype):
    planes = make_planes()[:4].astype(dtype)
    metadata = cpm_record.read_metadata(cpm_record.read_record_planes(to_datum(planes))[3], 17)
    assert metadata.joints[..., 2].tolist() == JOINTS[..., 2].tolist()
    for alpha in (0, 64, 255, np.random.default_rng(0).integers(0, 256, planes.shape[1:])):
        planes[3] = alpha
        assert not cpm_record.is_record(to_datum(planes))


@pytest.mark.parametrize("plane_slice", [slice(5), slice(4), slice(3, 4)], ids=["5", "4", "1"])
@pytest.mark.parametrize("total", [1, 6, 118_287])
def test_openpose_train_database_is_rejected(tmp_path, plane_slice, total):
    planes = make_planes(total=total)
    planes[3, 2, :-1] = planes[3, 2, 1:]
    with pytest.raises(tpd.DataError, match="openpose_train for its OPData"):
        cpm_record.validate_supported(
            write_database(tmp_path, b"damaged", serialize_datum(planes[plane_slice]))
        )


def test_valid_counters_are_not_detected_as_openpose_train(tmp_path):
    rng = np.random.default_rng(0)
    for total in [0, 1, 2, 3, 4, 8, 256, 65_536, *rng.integers(1, 10**7, 20)]:
        planes = make_planes(total=total, number=rng.integers(2) * (total // 2), annolist_index=0)
        reader = write_database(
            tmp_path / str(total), serialize_datum(planes[: rng.integers(4, 6)])
        )
        cpm_record.validate_supported(reader)
        assert cpm_record.is_record(cpm_record.read_first_datum(reader))


def test_reference_databases_are_classified(shared):
    for name in ("coco/openpose/lmdb", "golden/cpm-single/mpi_lmdb", "golden/cpm-single/flic_lmdb"):
        cpm_record.validate_supported(reader := LmdbReader(shared / name))
        assert cpm_record.is_record(cpm_record.read_first_datum(reader))
    with pytest.raises(tpd.DataError, match="openpose_train"):
        cpm_record.validate_supported(LmdbReader(shared / "faults/inputs/openpose_train_lmdb"))
