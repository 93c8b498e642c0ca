"""A dataset object is exported, whatever the names, types and shapes of its fields."""

import json

import numpy as np
import pytest
from torch.utils.data import Subset

import torchpose_data as tpd
from tests.support import real_caffe
from tests.support.export_cases import FORMATS, assert_blobs_equal

FIELDS = {
    "points2D": tpd.Field((3, 2)),
    "no": tpd.Field((), np.int64),
    "größe": tpd.Field((5,), np.uint8),
    "nothing": tpd.Field((0, 2)),
    "volume": tpd.Field((2, 1, 2, 3), np.bool_),
}
TOPS = ["data", "points2D", "no", "größe", "volume"]
KINDS = [*({"format": name} for name in FORMATS), {"gzip": True}]


class MixedTypeCodec(tpd.Codec):
    number = 7

    def fields(self, skeleton, size):
        return FIELDS

    def encode(self, instances, mask, out):
        out["points2D"][:] = instances.joints[0, :, :2]
        out["no"][...] = self.number
        out["größe"][:] = instances.joints[0].ravel()[:5]
        out["volume"].flat = np.arange(12) % 5 == 0


def make_dataset(source_directory, codec=None, **settings):
    crop = tpd.WholeImageCrop(crop_size=32)
    return tpd.PoseDataset(
        source_directory / "set.json", crop, codec or MixedTypeCodec(), **settings
    )


def export(dataset, out, **options):
    return tpd.export(dataset, out, batch_size=2, num_workers=0, show=False, **options)


def assert_matches_sample(actual, sample):
    assert list(actual) == TOPS
    for top in TOPS:
        np.testing.assert_array_equal(actual[top], getattr(sample, top).float(), top, strict=True)


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_non_empty_fields_round_trip(source_directory, tmp_path, options):
    dataset = Subset(make_dataset(source_directory, phase="val", meta=True), [4, 1, 2])
    export(dataset, tmp_path / "out", **options)
    rows = map(json.loads, (tmp_path / "out/meta.jsonl").read_text().splitlines())
    for index, (actual, row) in enumerate(
        zip(tpd.read_export(tmp_path / "out"), rows, strict=True)
    ):
        sample, meta = dataset[index]
        assert_matches_sample(actual, sample)
        assert (row["index"], row["matrix"]) == (meta.index, meta.matrix.tolist())


@pytest.mark.slow
def test_caffe_reads_fields_with_their_shapes(caffe_bin, source_directory, tmp_path):
    dataset, jobs = make_dataset(source_directory, phase="val"), {}
    for format in ("hdf5", "lmdb"):
        export(dataset, tmp_path / format, format=format)
        jobs[format] = real_caffe.make_net_job(tmp_path / format / "data_layer.prototxt", 1)
    for (blobs,) in real_caffe.run_jobs(caffe_bin, jobs, tmp_path).values():
        assert_matches_sample({top: blob[1] for top, blob in blobs.items()}, dataset[1])


def test_integer_inexact_in_float32_is_rejected(source_directory, tmp_path):
    codec = MixedTypeCodec()
    codec.number = 2**24 + 1
    with pytest.raises(tpd.DataError, match="`no` holds integers"):
        export(make_dataset(source_directory, codec), tmp_path / "out")


def test_loader_keywords_apply_to_dataset_and_experiment(source_directory, tmp_path):
    dataset = {"type": "CPMLmdbDataset", "source": "records", "crop_size": 32}
    experiment = tpd.experiment_from(
        {"dataset": dataset, "loader": {"batch_size": 5}}, source_directory
    )
    first = export(experiment, tmp_path / "a", seed=4)
    second = export(experiment.dataset(), tmp_path / "b", seed=4)
    assert (first.manifest.batch_size, first.manifest.seed) == (2, 4)
    assert first.manifest == second.manifest
    assert_blobs_equal(tpd.read_export(first.path), tpd.read_export(second.path))
    with pytest.raises(tpd.ConfigError, match="did you mean 'shuffle'"):
        export(experiment, tmp_path / "c", shufle=True)
