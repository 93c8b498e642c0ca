"""Decoders on imperfect outputs: noise, other dtypes, NaNs, random values and wrong shapes."""

import json

import numpy as np
import pytest
import torch

import torchpose_data as tpd
from tests.support.decoding_cases import (
    assert_same_objects,
    collate_dataset,
    decode_targets,
    write_coco,
)
from torchpose_data.inference.kernels.peaks import find_peaks
from torchpose_data.tools.demo.figures import JOINTS, sample_figure

SIZE = (368, 368)
PEOPLE = [
    sample_figure(np.random.default_rng(n), SIZE, 190, x)[0] for n, x in enumerate((0.2, 0.8))
]

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    images = {1: [(1, person) for person in PEOPLE]}
    return write_coco(tmp_path_factory.mktemp("people"), images, {1: JOINTS}, SIZE)


@pytest.fixture(params=[tpd.CPMDataset, tpd.CenterNetDataset])
def dataset(request, source):
    return request.param(source, phase="test", meta=True)


def decode_modified(change, dataset, **options):
    sample, meta = collate_dataset(dataset)
    changed = type(sample)(*map(change, sample))
    return tpd.coco_results(dataset, decode_targets(dataset, changed, meta, **options), meta)


@pytest.mark.parametrize(
    ("change", "tolerance"),
    [
        (torch.Tensor.half, 0.1),
        (torch.Tensor.bfloat16, 0.3),
        (torch.Tensor.double, 0.01),
        (lambda maps: maps.clone().requires_grad_() * 1, 0.01),
        (lambda maps: maps.contiguous(memory_format=torch.channels_last), 0.01),
        (lambda maps: maps.numpy().astype(float), 0.01),
    ],
    ids=["half", "bfloat16", "double", "needs grad", "channels last", "array"],
)
def test_all_dtypes_and_layouts_are_accepted(dataset, change, tolerance):
    assert_same_objects(decode_modified(change, dataset), PEOPLE, tolerance)


@pytest.mark.parametrize("stride", [8, 4, 2])
def test_noise_neither_splits_nor_moves_people(source, stride):
    generator = torch.Generator().manual_seed(0)

    def add_noise(maps):
        return 0.7 * maps + 0.015 * torch.randn(maps.shape, generator=generator)

    dataset = tpd.CPMDataset(source, phase="test", meta=True, stride=stride)
    assert_same_objects(decode_modified(add_noise, dataset), PEOPLE, 1.0)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nonfinite_values_count_as_no_response(dataset, value):
    assert decode_modified(lambda maps: torch.full_like(maps, value), dataset) == []
    records = decode_modified(lambda maps: maps.masked_fill(maps == 0, value), dataset)
    assert_same_objects(records, PEOPLE, 0.01)


def test_heatmap_without_response_gives_zeros(tmp_path):
    source = write_coco(tmp_path, {1: [(1, PEOPLE[0])]}, {1: JOINTS}, SIZE)
    dataset = tpd.CPMDataset(source, phase="test", meta=True)
    heatmaps, meta = torch.full((1, 18, 46, 46), np.nan), collate_dataset(dataset)[1]
    heatmaps[0, 1], heatmaps[0, 2] = -1, np.inf
    joints = tpd.decode_joints(dataset, heatmaps, meta)
    assert not joints.any()
    assert tpd.coco_results(dataset, joints, meta) == []


@pytest.mark.parametrize("seed", range(6))
def test_random_maps_give_bounded_finite_results(dataset, seed):
    rng = np.random.default_rng(seed)
    values = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-40, 0, 1, 1, *rng.random(seed * 9)]
    options = {"max_people" if isinstance(dataset, tpd.CPMDataset) else "max_boxes": 30}
    records = decode_modified(
        lambda maps: rng.choice(values, maps.shape), dataset, threshold=0, **options
    )
    scores = [record["score"] for record in json.loads(json.dumps(records, allow_nan=False))]
    assert 0 < len(scores) <= 30
    assert scores == sorted(scores, reverse=True)


@pytest.mark.parametrize("max_count", [1, 7, 1000])
def test_find_peaks_keeps_the_highest(max_count):
    maps = torch.rand(3, 20, 31, generator=torch.Generator().manual_seed(max_count))
    is_peak = (torch.nn.functional.max_pool2d(maps, 3, 1, 1) == maps) & (maps > 0.8)
    expected = is_peak.nonzero()[maps[is_peak].argsort(descending=True)][:max_count]
    assert find_peaks(maps.numpy(), 0.8, max_count, 1, False).tolist() == expected.tolist()


def test_decoding_does_not_modify_inputs(dataset):
    sample, meta = collate_dataset(dataset)
    before = [tensor.clone() for tensor in (*sample, meta.matrix)]
    decode_targets(dataset, sample, meta)
    assert all(map(torch.equal, before, (*sample, meta.matrix)))


def test_thresholds_drop_weak_and_partial_people(source):
    dataset = tpd.CPMDataset(source, phase="test")
    label = dataset.split_label(collate_dataset(dataset).label)
    label.heatmaps[:, 2:, :, 23:] *= 0.3

    def count_joints(**options):
        (detections,) = tpd.decode_people(dataset, label.pafs, label.heatmaps, **options)
        return (detections.joints[..., 2] > 0).sum(1).tolist()

    assert count_joints() == [18, 18]
    assert count_joints(threshold=0.5) == [18]
    assert count_joints(threshold=0.5, min_joints=1) == [18, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda a: a | {"pafs": a["heatmaps"]},
            r"pafs must have the shape \(1, 38, 46, 46\).*got \(1, 19",
        ),
        (lambda a: a | {"pafs": a["pafs"][..., :45]}, "pafs must have the shape"),
        (lambda a: a | {"heatmaps": a["heatmaps"][0]}, r"\(batch, 18 or 19, height, width\)"),
        (lambda a: a | {"heatmaps": [a["heatmaps"]]}, "heatmaps must be.*got a tuple"),
        (lambda a: a | {k: a[k][..., :23, :23] for k in ("pafs", "heatmaps")}, "labels' size"),
        (lambda a: a | {"meta": a["meta"].matrix}, "meta=True"),
        (lambda a: a | {"meta": a["dataset"][0][1]}, "this same batch"),
        (lambda a: a | {"dataset": torch.utils.data.Subset(a["dataset"], [0])}, r"`\.dataset`"),
        (lambda a: a | {"threshold": np.nan}, "threshold.*got nan"),
        (lambda a: a | {"max_people": 0}, "max_people.*got 0"),
        (lambda a: a | {"min_joints": 19}, "from 1 to 18"),
    ],
)
def test_invalid_argument_is_named(source, change, message):
    dataset = tpd.CPMDataset(source, phase="test", meta=True)
    sample, meta = collate_dataset(dataset)
    label = dataset.split_label(sample.label)
    arguments = {"dataset": dataset, "pafs": label.pafs, "heatmaps": label.heatmaps, "meta": meta}
    with pytest.raises(tpd.ConfigError, match=message):
        tpd.decode_people(**change(arguments))


def test_coco_results_rejects_detections_in_input_pixels(dataset):
    sample, meta = collate_dataset(dataset)
    with pytest.raises(tpd.ConfigError, match="without"):
        tpd.coco_results(dataset, decode_targets(dataset, sample), meta)


@pytest.mark.parametrize("dataset_type", [tpd.CPMDataset, tpd.CenterNetDataset, tpd.TopDownDataset])
def test_meta_is_required_unless_samples_have_none(source, dataset_type):
    original = dataset_type(source, phase="test")
    sample = collate_dataset(original)
    if dataset_type is tpd.CPMDataset:
        decode, outputs = tpd.decode_people, original.split_label(sample.label)[2:]
    elif dataset_type is tpd.CenterNetDataset:
        decode, outputs = tpd.decode_boxes, sample[1:5]
    else:
        decode, outputs = tpd.decode_joints, [sample.heatmaps]
    images = tpd.ImageDataset([np.zeros((8, 8), np.uint8)], like=original)
    for like in (original.describe(), images, dataset_type(source, phase="test", meta=True)):
        with pytest.raises(tpd.ConfigError, match=r"meta is required.*meta=None"):
            decode(like, *outputs)
        np.testing.assert_equal(decode(like, *outputs, meta=None), decode(original, *outputs))


def test_decode_joints_requires_one_instance_per_image(source, tmp_path):
    heatmaps = torch.zeros(1, 18, 46, 46)
    several = tpd.CPMDataset(source, phase="test")
    for like in (several, several.describe()):
        with pytest.raises(tpd.ConfigError, match="use decode_people"):
            tpd.decode_joints(like, heatmaps, meta=None)
    single = tpd.CPMDataset(write_coco(tmp_path, {1: [(1, PEOPLE[0])]}, {1: JOINTS}, SIZE))
    assert tpd.decode_joints(single.describe(), heatmaps, meta=None).shape == (1, 18, 3)
