"""Files stored by release 0.1.0 still open. test_export_reader.py has its other export formats."""

import shutil
from pathlib import Path

import pytest

import torchpose_data as tpd
from tests.support.format_conversion import run_command
from tests.support.paths import DATA
from tests.support.stored_releases import (
    assert_batches_match_stored,
    assert_command_replaces_output,
    assert_export_contains_stored_labels,
)

# Written by 0.1.0 from generated images, with absolute paths made relative. Never write it again.
STORED = DATA / "release_0_1_0"


@pytest.fixture(autouse=True)
def chdir_to_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("experiment.yaml", "experiment"),
        ("export/experiment.yaml", "experiment"),
        ("imported.yaml", "imported"),
    ],
)
def test_experiment_gives_stored_batches(file, name):
    # The upgrade step for a custom skeleton: its stored channel count disables the extra limbs.
    overrides = ["num_parts=10"] if name == "experiment" else []
    assert_batches_match_stored(tpd.load_experiment(file, overrides), name)


def test_exported_layers_are_imported():
    experiment, _ = tpd.import_prototxt("layers.prototxt", "again.yaml")
    assert_batches_match_stored(experiment.with_overrides({"shuffle": False}), "imported")


def test_lmdb_and_skeleton_file_give_stored_skeleton():
    for dataset in tpd.CPMLmdbDataset("lmdb"), tpd.CPMDataset("set.json", skeleton="skeleton.yaml"):
        skeleton = dataset.skeleton
        assert list(skeleton.joints) == ["head", "left_paw", "right_paw", "chest"]
        assert list(skeleton.stored) == ["head", "left_paw", "right_paw"]
        assert skeleton.indices.mirror.tolist() == [0, 2, 1, 3]
        assert (len(dataset), len(skeleton.drawn_limbs)) == (2, 3)


def test_export_contains_stored_samples():
    assert_export_contains_stored_labels()


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("build set.json lmdb", "lmdb/data.mdb"),
        ("export experiment.yaml export", "export/export.yaml"),
        ("mean datums mean.binaryproto", "mean.binaryproto"),
        ("preview experiment.yaml -o preview.png", "preview.png"),
        ("import-prototxt layers.prototxt imported.yaml", "imported.yaml"),
        ("export-prototxt imported.yaml layers.prototxt", "layers.prototxt"),
    ],
)
def test_outputs_are_recognized_as_replaceable(line, output):
    assert_command_replaces_output(line, output)


@pytest.mark.parametrize(
    "line",
    [
        "build set.json datums",
        "build set.json export",
        "export imported.yaml lmdb",
        "export experiment.yaml datums",
        "demo lmdb",
        "mean datums datums/data.mdb",
        "mean datums set.json",
        "mean datums mean.binaryproto mean_file=mean.binaryproto",
        "preview experiment.yaml -o 0.png",
        "import-prototxt layers.prototxt experiment.yaml",
        "export-prototxt imported.yaml skeleton.yaml",
    ],
)
def test_no_command_overwrites_an_input_or_another_commands_output(line):
    def read_files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = read_files()
    with pytest.raises(tpd.ConfigError, match=r"never overwritten|contains the input"):
        run_command(*line.split(), "--overwrite")
    assert read_files() == before
