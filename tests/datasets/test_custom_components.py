"""Custom codecs, crops and sources, including the manual's, with the loaders and the tools."""

import importlib
import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchpose_data as tpd
from tests.support.paths import ROOT
from tests.support.synthetic import KINDS, are_equal, open_dataset
from tests.support.top_down_cases import POSE, SingleInstanceSource
from torchpose_data.datasets.description import CODECS
from torchpose_data.experiment.keys import DATASETS

PAGE = ROOT / "docs/guides/extending.md"


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    """The page's classes, as a module that workers can import."""
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    directory = tmp_path_factory.mktemp("manual")
    (directory / "manual_parts.py").write_text("\n".join(b for b in blocks if "class " in b))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        yield importlib.import_module("manual_parts")


@pytest.fixture(params=["codec", "crop", "source", "all"])
def open_custom(request, manual, source_directory):
    def select(name, builtin, custom):
        return custom if request.param in (name, "all") else builtin

    source = select("source", source_directory / "set.json", manual.Dots())
    crop = select("crop", tpd.PersonCrop(crop_size=96), manual.RotatedCrop())
    codec = select("codec", tpd.OpenPoseCodec(), manual.CellCodec())
    return lambda **settings: tpd.PoseDataset(source, crop, codec, **settings)


def test_every_preset_is_registered_for_experiments_and_contract_tests(source_directory):
    public = {name for name in tpd.__all__ if name.endswith("Dataset")}
    assert public - {"PoseDataset", "ImageDataset"} == set(DATASETS)
    assert set(DATASETS) == {type(open_dataset(kind, source_directory)).__name__ for kind in KINDS}


def test_loaders_match_indexing_and_keep_field_dtypes(open_custom):
    dataset = open_custom(phase="val")
    expected = [torch.stack(rows) for rows in zip(*(dataset[i] for i in range(4)), strict=True)]
    assert [t.numpy().dtype for t in expected] == [f.dtype for f in dataset.fields.values()]
    for loader in (DataLoader, tpd.make_loader):
        for worker_count in (0, 1):
            assert are_equal(
                list(next(iter(loader(dataset, 4, num_workers=worker_count)))), expected
            )
    data, *targets = next(iter(tpd.make_loader(dataset, 4, num_workers=0, device="cpu")))
    assert are_equal(targets, expected[1:])
    assert (data - expected[0]).abs().max() <= 0.501 * dataset.painter.normalization[1].max()


def test_batch_memory_is_recycled(open_custom):
    loader = DataLoader(open_custom(), 3, sampler=[0] * 60)
    assert len({batch.data.data_ptr() for batch in loader}) <= 3


@pytest.mark.slow
def test_spawned_workers_give_equal_batches(manual):
    dataset = tpd.PoseDataset(manual.Dots(), manual.RotatedCrop(), manual.CellCodec())
    spawned = tpd.make_loader(dataset, 4, num_workers=1, multiprocessing_context="spawn")
    assert are_equal(list(spawned), list(tpd.make_loader(dataset, 4, num_workers=0)))


def test_replay_and_resume_reproduce_samples(open_custom):
    dataset = open_custom()
    inspection = dataset.inspect(2)
    assert are_equal(dataset.replay(2, **inspection.draws), inspection.sample)
    loader, resumed = (tpd.make_loader(open_custom(), 2, num_workers=0) for _ in range(2))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert are_equal(list(resumed), list(batches))


def test_check_preview_and_export_accept_custom_components(open_custom, tmp_path):
    dataset = open_custom(phase="val")
    report = tpd.check(dataset, show=False)
    assert report.ok
    assert set(report.splits["val"].label_rates) == set(dataset.skeleton.joints)
    assert tpd.preview(dataset, samples=1, size=64).width > 2 * 64
    tpd.export(dataset, tmp_path / "out", show=False)
    expected = [(name, tensor.float()) for name, tensor in dataset[1]._asdict().items()]
    assert are_equal(list(tpd.read_export(tmp_path / "out")[1].items()), expected)


def test_joints_align_with_pixels_and_decode_to_source(manual):
    source = manual.Dots()
    settings = {"meta": True, "pixel_mean": 0}
    dataset = tpd.PoseDataset(source, manual.RotatedCrop(), manual.CellCodec(), **settings)
    batch, meta = next(iter(tpd.make_loader(dataset, 12, num_workers=0, shuffle=False)))
    expected = np.concatenate([source.record(i).instances.joints[..., :2] for i in range(12)])
    decoded, in_input = (tpd.decode_joints(dataset, batch[1:], m) for m in (meta, None))
    assert batch.valid.sum() > 18
    assert np.allclose(decoded[..., :2][batch.valid], expected[batch.valid], atol=1e-3)
    for n, joint in batch.valid.nonzero():
        x, y = in_input[n, joint, :2].round().astype(int)
        assert batch.data[n, joint, y, x] > 0.9


@pytest.mark.parametrize(
    ("instances", "cause"),
    [
        (tpd.Instances(np.ones((1, 3, 3))), r"shape \(1, 3, 3\); give \(N, 2, 3\)"),
        (tpd.Instances(np.full((1, 2, 3), np.inf)), "within 1,000,000"),
        (tpd.Instances(np.ones((1, 2, 3)), np.ones((2, 4))), "one box"),
        (tpd.Instances(np.ones((1, 2, 3)), classes=np.array([4])), "class_names"),
    ],
)
def test_invalid_record_is_rejected_with_location(manual, instances, cause):
    source = manual.Dots()
    source.record = lambda i: tpd.Record(np.zeros((9, 9), np.uint8), instances)
    with pytest.raises(tpd.DataError, match=f"Dots, record 3: .*{cause}"):
        tpd.CenterNetDataset(source)[3]


def test_annotation_setting_is_rejected_for_custom_source(manual):
    with pytest.raises(tpd.ConfigError, match="images: does not apply"):
        tpd.CPMDataset(manual.Dots(), images="images")


def test_preset_equals_composed_dataset(source_directory):
    crop, codec = tpd.WholeImageCrop(crop_size=64, flip_prob=0.5), tpd.CenterNetCodec()
    composed = tpd.PoseDataset(source_directory / "set.json", crop, codec)
    preset = tpd.CenterNetDataset(source_directory / "set.json", crop_size=64, labels="corrected")
    assert are_equal(composed.replay(1, flip=True), preset.replay(1, flip=True))


def test_rng_is_uniform_over_many_draws():
    rng = tpd.Rng(5)
    numbers = np.array([rng.uniform(0, 1) for _ in range(4000)])
    assert len(set(numbers)) == 4000
    assert np.abs(np.sort(numbers) - np.linspace(0, 1, 4000)).max() < 0.03


def test_unused_matrix_override_is_rejected():
    with pytest.raises(TypeError, match="would not be used"):
        type("Shifted", (tpd.PersonCrop,), {"matrix": lambda *_: np.eye(2, 3)})


def test_derived_box_excludes_unlabelled_joints():
    joints = POSE * np.array([1, 1, 1, 1, 1, 0])[:, None]
    dataset = tpd.CenterNetDataset(SingleInstanceSource(joints, box=None))
    labelled = POSE[:5, :2]
    expected = [[*labelled.min(0), *labelled.max(0)]]
    np.testing.assert_allclose(dataset._read_record(0).instances.boxes, expected)


def test_encode_cannot_overwrite_data(source_directory):
    class ClearingCodec(tpd.SinglePersonCPMCodec):  # which also has a channel in `data`
        def encode(self, instances, mask, out):
            for array in out.values():
                array.fill(0)

    expected, actual = (
        load_batch(source_directory, codec)
        for codec in (tpd.SinglePersonCPMCodec(), ClearingCodec())
    )
    assert expected.data[:, 3].any()
    assert are_equal(actual.data, expected.data)
    assert expected.label.any()
    assert not actual.label.any()


@pytest.mark.parametrize("codec_class", CODECS.values(), ids=CODECS)
def test_super_encode_gives_builtin_targets(source_directory, codec_class):
    calls = []

    class DelegatingCodec(codec_class):
        def encode(self, instances, mask, out):
            calls.append(set(out))
            super().encode(instances, mask, out)

    expected = load_batch(source_directory, codec_class())
    assert are_equal(load_batch(source_directory, DelegatingCodec()), expected)
    assert calls == [set(expected._fields[1:])] * len(expected.data)
    assert expected[1].any()


def load_batch(directory, codec):
    dataset = tpd.PoseDataset(directory / "set.json", tpd.PersonCrop(crop_size=64), codec)
    return next(iter(tpd.make_loader(dataset, 4, num_workers=0)))
