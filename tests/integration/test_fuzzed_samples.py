"""Corrupted input and edge-case settings give a finite sample or an error with its location."""

import os

import pytest

from tests.support.fuzzing import fuzz
from tests.support.synthetic import run_python

BOUNDS_CHECKED = """
import random, numpy as np, pytest
from tests.support.fuzzing import make_corrupted_record
from torchpose_data import DataError
from torchpose_data.caffe.formats import cpm_record
from torchpose_data.caffe.formats.datum import read_datum

with pytest.raises(IndexError):  # so the check is on
    cpm_record._read_people(np.zeros((8, 60), np.uint8), 0, 17)
rng, read = random.Random(1), 0
for _ in range(2000):
    try:
        plane = cpm_record.read_record_planes(read_datum(memoryview(make_corrupted_record(rng))))[3]
        cpm_record.read_metadata(plane.copy(), rng.choice([1, 16, 17, 17, 17, 18, 26]))
        read += 1
    except DataError:
        pass
print(read)
"""


@pytest.mark.slow
def test_samples_are_finite_or_raise_a_located_error(tmp_path):
    counts = fuzz(tmp_path, rounds=40)
    assert min(count["created"] for count in counts.values()) > 100
    assert min(counts[key]["rejected"] for key in ("records", "images")) > 100


@pytest.mark.slow
def test_metadata_kernel_has_no_out_of_bounds_access(tmp_path):
    bounds_check_variables = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert int(run_python(BOUNDS_CHECKED, env=os.environ | bounds_check_variables)) > 200
