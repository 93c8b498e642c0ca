"""InstanceDataset: its targets, its partners, and the tools that take it."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

import torchpose_data as tpd
from tests.support.annotation_files import make_coco_object
from tests.support.synthetic import are_equal, make_texture, save, write_coco

ROW = [0.4, 0.55, 0.5, 0.3, 0.25, 0.5, 2, 0.5, 0.625, 1, 0, 0, 0]
JOINTS = "kpt_shape: [3, 3]\nflip_idx: [1, 0, 2]"


def write_yolo(directory, images, labels, names="[mouse]", config=JOINTS):
    (directory / "labels").mkdir()
    for index, (image, rows) in enumerate(zip(images, labels, strict=True)):
        save(directory / f"images/{index}.png", image)
        lines = (" ".join(map(str, row)) for row in rows)
        (directory / f"labels/{index}.txt").write_text("\n".join(lines))
    (directory / "data.yaml").write_text(f"train: images\nval: images\nnames: {names}\n{config}")
    return directory / "data.yaml"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Eight images with one instance each. Image i has the grey level 10 i and the class i."""
    images = [np.full((80, 80, 3), 10 * index, np.uint8) for index in range(8)]
    labels = [[[index, *ROW]] for index in range(8)]
    return write_yolo(tmp_path_factory.mktemp("yolo"), images, labels, list("abcdefgh"))


def open_dataset(source, **settings):
    return tpd.InstanceDataset(source, **{"crop_size": 64, "augment": None} | settings)


def get_visible_images(batches):
    levels = torch.cat([batch.data.flatten() for batch in batches]).unique().tolist()
    return {level // 10 for level in levels if level != 114}


def test_resized_square_image_returns_its_label_file(source):
    data, boxes, joints, classes, valid = open_dataset(source, phase="val")[3]
    assert torch.allclose(data, torch.full((3, 64, 64), 30 / 255))
    assert are_equal([*boxes, joints.flatten()], torch.tensor(ROW).split([4, 9]))
    assert (classes.tolist(), classes.dtype, valid.tolist()) == ([3], torch.int64, [True])


def test_flip_mirrors_fractions_and_swaps_joints(source):
    sample = open_dataset(source).replay(0, flip=True)
    assert sample.valid.tolist() == [True, False, False, False]
    assert sample.boxes[0].tolist() == pytest.approx([0.6, 0.55, 0.5, 0.3])
    assert sample.joints[0].tolist() == [[0.5, 0.625, 1], [0.75, 0.5, 2], [0, 0, 0]]
    assert not sample.boxes[1:].any()
    assert not sample.joints[1:].any()


def test_flip_swaps_only_classes_of_opposite_sides(tmp_path):
    names = ["left_hand", "lock", "right_hand", "rock", "L", "R"]
    labels = [[[index, *ROW[:4]] for index in range(6)]]
    path = write_yolo(tmp_path, [np.zeros((8, 8), np.uint8)], labels, names, "")
    dataset = open_dataset(path, mosaic_prob=0, meta=True)
    sample, meta = torch.utils.data.default_collate([dataset.replay(0, flip=True)])
    assert sample.classes.tolist() == [[2, 1, 0, 3, 4, 5]]
    assert sample.joints.shape == (1, 6, 0, 3)
    outputs = sample.boxes, sample.valid, None, sample.classes
    assert tpd.decode_instances(dataset, *outputs, meta)[0].classes.tolist() == [*range(6)]
    assert tpd.flip_back(dataset, outputs)[3].tolist() == [[*range(6)]]


@pytest.mark.parametrize(
    ("shift", "is_kept"), [(0, True), (-37, True), (-39, False), (50, True), (53, False)]
)
def test_instance_needs_a_tenth_of_its_area(source, shift, is_kept):
    sample = open_dataset(source).replay(0, shift=(shift, 0))  # its box spans 9.6 to 41.6
    assert sample.valid.any() == is_kept
    left, right = np.clip([9.6 + shift, 41.6 + shift], 0, 64) / 64 * is_kept
    assert sample.boxes[0, ::2].tolist() == pytest.approx([(left + right) / 2, right - left])
    assert sample.joints[0].any() == (shift == 0)


def test_box_of_two_pixels_is_dropped_only_in_training(tmp_path):
    path = write_yolo(
        tmp_path, [np.zeros((64, 64), np.uint8)], [[[0, 0.5, 0.5, 0.03, 0.5]]], config=""
    )
    assert not open_dataset(path).replay(0).valid.any()
    assert open_dataset(path, phase="val")[0].valid.all()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 4), ({"mixup_prob": 0.1}, 8), ({"mosaic_prob": 0}, 1), ({"max_instances": 9}, 9)],
)
def test_max_instances_holds_the_fullest_sample(source, settings, expected):
    dataset = open_dataset(source, **settings)
    assert dataset.max_instances == len(dataset[0].valid) == expected


def test_smaller_max_instances_warns_and_keeps_the_largest_boxes(source):
    with pytest.warns(UserWarning, match="max_instances=2, but a sample can have 4"):
        dataset = open_dataset(source, max_instances=2)
    sample = dataset.replay(0, partners=(1, 2, 3), center=(-12, 0), scale=0.6)
    assert sample.classes.tolist() == [1, 3]


def test_custom_source_is_counted_or_warns_when_a_sample_overflows():
    class Dots(tpd.Source):
        skeleton = tpd.Skeleton(["dot"], mirror=[])

        def __len__(self):
            return 3

        def record(self, i):
            instances = tpd.Instances(np.tile([9.0, 9, 2], (i, 1, 1)), [[2, 2, 16, 16]] * i)
            return tpd.Record(np.zeros((32, 32), np.uint8), instances)

    assert open_dataset(Dots()).replay(0, partners=(2, 2, 1), scale=0.5).valid.tolist() == (
        [True] * 5 + [False] * 3
    )
    dataset = open_dataset(Dots(), max_instances=1)
    with pytest.warns(UserWarning, match="max_instances=1, but a sample can have more"):
        dataset.replay(2)


def test_schedule_ends_mosaic_with_the_same_shapes(source):
    dataset = open_dataset(source, data_dtype="uint8")
    schedule = {1: {"mosaic_prob": 0}, 2: {"mosaic_prob": 1}}
    loader = tpd.make_loader(dataset, batch_size=8, num_workers=0, schedule=schedule)
    counts = [next(iter(list(loader))).valid.sum(1).max().item() for _ in range(3)]
    assert counts[1] == 1 < min(counts[::2])
    with pytest.raises(tpd.ConfigError, match=r"schedule\[3\]: .* need max_instances=8"):
        tpd.make_loader(dataset, batch_size=8, schedule={3: {"mixup_prob": 0.5}})
    larger = open_dataset(source, max_instances=8)
    assert len(tpd.make_loader(larger, batch_size=8, schedule={3: {"mixup_prob": 0.5}})) == 1


class Wrapper(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


@pytest.mark.parametrize(
    "select",
    [
        lambda dataset: Subset(dataset, [1, 4, -2]),
        lambda dataset: ConcatDataset([Subset(dataset, [1]), Subset(dataset, [4, 6])]),
        lambda dataset: Wrapper(Subset(Subset(dataset, [0, 1, 4, 6]), [1, 2, 3])),
        lambda dataset: Subset(Wrapper(dataset), [1, 4, 6]),
    ],
)
def test_loader_draws_partners_from_its_subset(source, select):
    subset = select(open_dataset(source, data_dtype="uint8"))
    loader = tpd.make_loader(subset, batch_size=1, num_workers=0)
    batches = [batch for _ in range(6) for batch in loader]
    assert get_visible_images(batches) == {1, 4, 6}
    assert max(len(get_visible_images([batch])) for batch in batches) == 3


@pytest.mark.slow
def test_worker_draws_the_same_partners(source):
    subset = Subset(open_dataset(source), [1, 4, 6])
    loaders = [tpd.make_loader(subset, batch_size=2, num_workers=count) for count in (0, 1)]
    assert are_equal(*map(list, loaders))


def test_loader_partners_do_not_depend_on_the_batch(source):
    loaders = [
        tpd.make_loader(open_dataset(source), batch_size=size, num_workers=0) for size in (1, 4)
    ]
    assert are_equal(*(torch.cat([batch.data for batch in loader]) for loader in loaders))


def test_stock_loader_draws_partners_from_the_batch(source):
    dataset = open_dataset(source, data_dtype="uint8")
    loader = DataLoader(Subset(dataset, [1, 4] * 4 + [6, 7] * 4), 8)
    assert [get_visible_images([batch]) for batch in loader] == [{1, 4}, {6, 7}]
    assert get_visible_images([dataset[0] for _ in range(30)]) == set(range(8))


@pytest.mark.parametrize(
    "select",
    [
        lambda dataset: ConcatDataset([Subset(dataset, [1]), Subset(dataset, [4, 6])]),
        lambda dataset: Wrapper(Subset(dataset, [1, 4, -2])),
        lambda dataset: Subset(Wrapper(dataset), [1, 4, 6]),
    ],
)
def test_stock_loader_draws_partners_from_the_batch_through_wrappers(source, select):
    loader = DataLoader(select(open_dataset(source, data_dtype="uint8")), 3)
    assert get_visible_images([batch for _ in range(6) for batch in loader]) == {1, 4, 6}


def test_partners_come_from_the_epochs_samples_with_epoch_size(source):
    dataset = open_dataset(source, epoch_size=2, data_dtype="uint8")
    loader = tpd.make_loader(dataset, batch_size=2, num_workers=0)
    epochs = [get_visible_images(loader) for _ in range(4)]
    assert sorted(index for images in epochs for index in images) == [*range(8)]


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        ({"partners": (1,)}, "0 or 3 indices"),
        ({"partners": (1, 2, 8)}, "from 0 to 7; got 8"),
        ({"mixup_weight": 0.5}, "1 or 4 mixup_partners"),
        ({"scale": 0}, "from 0.01 to 100"),
    ],
)
def test_replay_rejects_invalid_draws(source, draws, message):
    with pytest.raises(tpd.ConfigError, match=message):
        open_dataset(source).replay(0, **draws)


def test_flatten_instances_removes_the_padding(source):
    dataset = open_dataset(source)
    samples = [dataset.replay(2, partners=(5, 6, 7), scale=0.5), dataset.replay(1)]
    batch = torch.utils.data.default_collate(samples)
    flat = tpd.flatten_instances(batch)
    assert flat["img"] is batch.data
    assert flat["batch_idx"].tolist() == [0, 0, 0, 0, 1]
    assert flat["cls"].tolist() == [[2], [5], [6], [7], [1]]
    assert are_equal(
        [flat["bboxes"][4], flat["keypoints"][4].flatten()], torch.tensor(ROW).split([4, 9])
    )
    with pytest.raises(tpd.ConfigError, match="must come from an InstanceDataset"):
        tpd.flatten_instances([batch, None])


def test_decoded_targets_score_perfectly(source_directory):
    dataset = open_dataset(
        source_directory / "set.json", crop_size=(48, 64), phase="test", meta=True
    )
    batch, meta = next(iter(DataLoader(dataset, len(dataset))))
    outputs = batch.boxes, batch.valid, batch.joints, batch.classes
    detections = tpd.decode_instances(json.loads(json.dumps(dataset.describe())), *outputs, meta)
    expected = dataset.source.record(0).instances
    assert np.allclose(detections[0].boxes, expected.boxes, atol=1e-4)
    assert np.allclose(detections[0].joints, expected.joints, atol=1e-4)
    results = tpd.coco_results(dataset, detections, meta)
    assert tpd.evaluate(dataset, results, kind="boxes").ap == 1
    assert tpd.evaluate(dataset, [result for result in results if any(result["keypoints"])]).ap == 1


def test_decode_sorts_rows_and_drops_unusable_ones(source):
    dataset = open_dataset(source, phase="val")
    boxes = torch.tensor([[[0.5, 0.5, 0.25, 0.5]] * 3 + [[torch.nan] * 4]])
    scores, classes = torch.tensor([[0.25, 0, 0.5, 1]]), torch.tensor([[1.0, 99, 3, 4]])
    [decoded] = tpd.decode_instances(dataset, boxes, scores, torch.ones(1, 4, 3, 2), classes)
    assert (decoded.scores.tolist(), decoded.classes.tolist()) == ([0.5, 0.25], [3, 1])
    assert decoded.boxes[0].tolist() == [23.5, 15.5, 39.5, 47.5]
    assert decoded.joints[1, 0].tolist() == [63.5, 63.5, 0.25]
    with pytest.raises(tpd.ConfigError, match="classes is required"):
        tpd.decode_instances(dataset, boxes, scores)
    with pytest.raises(tpd.ConfigError, match="from 0 to 7; got 99"):
        tpd.decode_instances(dataset, boxes, scores + 1, None, classes)


def test_flip_back_undoes_a_flip(source):
    dataset = open_dataset(source)
    draws = {"partners": (1, 2, 3), "center": (5, -9), "scale": 0.7, "shift": (3, 1)}
    unflipped, flipped = (dataset.replay(0, **draws, flip=flip) for flip in (False, True))
    assert are_equal(flipped.data.flip(-1), unflipped.data)
    actual = tpd.flip_back(dataset, (flipped.boxes[None], flipped.joints[None]))
    assert all(map(torch.allclose, actual, unflipped[1:3]))


@pytest.mark.parametrize("data_dtype", ["float32", "uint8"])
def test_image_dataset_prepares_images_alike(source_directory, data_dtype):
    description = open_dataset(source_directory / "set.json", data_dtype=data_dtype).describe()
    expected = open_dataset(source_directory / "set.json", data_dtype=data_dtype, phase="test")[
        2
    ].data
    data, _ = tpd.ImageDataset(source_directory / "2.jpg", like=description)[0]
    assert data.dtype == expected.dtype
    assert are_equal(data, expected)


def test_check_reports_only_the_corrupt_image(tmp_path):
    images = [make_texture(np.random.default_rng(0), 40, 50)] * 4
    path = write_coco(tmp_path, images, [make_coco_object(100, (5, 5, 20, 20), [9, 9, 2] * 3)])
    (tmp_path / "2.png").write_bytes(b"not an image")
    report = tpd.check(open_dataset(path, mixup_prob=1), show=False)
    assert str(report).count("2.png") == 1
    assert "image 102" in str(report)


def test_experiment_and_preview(source):
    values = {"type": "InstanceDataset", "source": str(source), "crop_size": 64, "mixup_prob": 1}
    experiment = tpd.experiment_from({"train": values})
    assert experiment.dataset()._augment is not None  # HSVJitter is the default
    assert np.ptp(tpd.preview(experiment, samples=2, size=64)) > 0
