"""`check` measures the samples and suggests setting changes."""

import json

import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.annotation_files import make_coco_object
from tests.support.synthetic import make_texture, write_coco

JOINTS = [100, 100, 2, 150, 110, 2, 200, 100, 2]
ANIMAL = make_coco_object(100, (100, 100, 100, 10), JOINTS)


def write_source(directory, objects, seed=0):
    return write_coco(directory, [make_texture(np.random.default_rng(seed), 300, 400)], objects)


def get_notes(source, *overrides, split="train"):
    report = tpd.check(source, overrides, show=False)
    assert report.ok
    return report.splits[split].notes


@pytest.mark.parametrize(
    ("objects", "overrides", "findings"),
    [
        ([ANIMAL], [], []),
        ([ANIMAL], ["scale_by=height"], ["outside their crop", "scales differ"]),
        ([ANIMAL], ["scale_by=longer_side", "target_dist=0.9"], ["scales differ"]),
        ([ANIMAL], ["stride=64"], ["too small for the stride"]),
        ([ANIMAL], ["sigma=120"], ["too close for sigma"]),
        ([make_coco_object(100, (130, 130, 70, 40), JOINTS)], [], ["miss most of their joints"]),
        ([ANIMAL, ANIMAL], ["type=CenterNetDataset"], ["1 of 2 centres are lost"]),
    ],
)
def test_each_finding_is_reported_independently(tmp_path, objects, overrides, findings):
    notes = get_notes(write_source(tmp_path, objects), *overrides)
    assert len(notes) == len(findings), notes
    assert all(finding in note for finding, note in zip(findings, notes, strict=True))


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 0)])
def test_duplicate_of_training_image_in_val_is_detected(tmp_path, seed, count):
    train, val = (
        write_source(tmp_path / "a", [ANIMAL]),
        write_source(tmp_path / "b", [ANIMAL], seed),
    )
    splits = {"train": {"source": str(train)}, "val": {"source": str(val)}}
    (tmp_path / "e.yaml").write_text(json.dumps({"dataset": {"type": "CPMDataset"}} | splits))
    notes = get_notes(tmp_path / "e.yaml", split="val")
    assert ["1 of its 1 images are in both splits" in note for note in notes] == [True] * count


@pytest.mark.parametrize("kind", ["CPMDataset", "CenterNetDataset"])
def test_file_without_annotations_opens_only_in_test_phase(tmp_path, kind):
    source = write_source(tmp_path, [])
    assert len(getattr(tpd, kind)(source, phase="test")) == 1
    with pytest.raises(tpd.DataError, match="no annotations"):
        getattr(tpd, kind)(source)
