"""The single-person CPM layer, beyond its recordings in test_parity.py."""

import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.format_conversion import run_command
from tests.support.paths import DATA

GOLDEN = DATA / "golden/cpm-single"


def test_defaults_equal_published_recipe():
    dataset = tpd.SinglePersonCPMDataset(GOLDEN / "mpi_lmdb")
    settings = dataset.settings
    data, label = dataset[0]
    assert (settings.target_dist, settings.center_perterb_max) == (1.171, 0)
    assert (settings.scale_min, settings.scale_max) == (0.7, 1.3)
    assert (data.shape, label.shape, dataset.labels) == ((4, 368, 368), (30, 46, 46), "caffe")
    assert divmod(data[3].argmax().item(), 368) in [(184, 183), (184, 184)]
    assert tpd.SinglePersonCPMDataset(GOLDEN / "flic_lmdb")[0].label.shape == (20, 46, 46)


def test_annotated_instances_decode_to_their_joints(source_directory):
    dataset = tpd.SinglePersonCPMDataset(
        source_directory / "set.json", phase="test", meta=True, stride=4
    )
    batch, meta = next(iter(tpd.make_loader(dataset, len(dataset), num_workers=0)))
    expected = dataset.annotations.joints[dataset.annotations.starts[:-1], :, :2]
    for maps in (batch.label, batch.label[:, :4], batch.label[:, :3]):
        assert np.abs(tpd.decode_joints(dataset, maps, meta)[..., :2] - expected).max() < 0.1


@pytest.mark.parametrize(("name", "joints"), [("mpi_lmdb", 16), ("flic_lmdb", 9)])
def test_commands_detect_single_person_lmdb(tmp_path, name, joints):
    report = tpd.check(GOLDEN / name, show=False)
    assert report.ok
    assert report.splits["train"].title.startswith("SinglePersonCPMDataset")
    assert len(report.splits["train"].label_rates) == joints
    assert run_command("preview", GOLDEN / name, "--out", tmp_path / "a.png").exit_code == 0
    tpd.export(GOLDEN / name, tmp_path / "out", samples=2, show=False)
    assert tpd.read_export(tmp_path / "out")[0]["data"].shape == (4, 368, 368)


def test_mismatched_num_parts_and_dataset_class_are_rejected():
    with pytest.raises(tpd.ConfigError, match=r"num_parts: got 15.*skeleton"):
        tpd.SinglePersonCPMDataset(GOLDEN / "mpi_lmdb", num_parts=15)
    with pytest.raises(tpd.DataError, match="SinglePersonCPMDataset"):
        tpd.CPMLmdbDataset(GOLDEN / "mpi_lmdb")
