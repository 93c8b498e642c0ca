"""Assertions on the files of an earlier release, which the test has copied to its directory."""

from pathlib import Path

import numpy as np

import torchpose_data as tpd
from tests.support.format_conversion import run_command


def assert_batches_match_stored(experiment, name, rtol=0):
    actual = {
        f"{name} {split} {field}": values
        for split in experiment.splits
        for field, values in next(iter(experiment.loader(split, num_workers=0)))._asdict().items()
    }
    with np.load("batches.npz") as stored:
        assert set(actual) == {key for key in stored if key.startswith(name)}
        for key, values in actual.items():
            np.testing.assert_allclose(
                np.asarray(values), stored[key], rtol, err_msg=key, strict=True
            )


def assert_export_contains_stored_labels():
    export = tpd.read_export("export")
    with np.load("batches.npz") as batches:
        for index, label in enumerate(batches["experiment train label"]):
            np.testing.assert_array_equal(export[index]["label"], label)


def assert_command_replaces_output(line, output):
    inode = Path(output).stat().st_ino
    assert run_command(*line.split(), "--overwrite").exit_code == 0
    assert Path(output).stat().st_ino != inode
