"""`schedule=`: from an epoch on, samples equal those of a dataset with the changed settings."""

import json
import pickle
from functools import partial

import albumentations
import pytest
from torch.utils.data import ConcatDataset, Subset

import torchpose_data as tpd
from tests.support.loaders import NoisyDataset, take_batches
from tests.support.paths import ROOT
from tests.support.synthetic import COUNT, KINDS, are_equal, open_dataset

create_loader = partial(tpd.make_loader, batch_size=3, num_workers=0)
INVERT = {"augment": [{"InvertImg": {"p": 1}}]}
CROP_CHANGES = {"heatmap": {"angle_max": 5}, "datum": {"mirror": False}}


def load_epoch(dataset, epoch, **keywords):
    loader = create_loader(dataset, **keywords)
    loader.set_epoch(epoch)
    return list(loader)


@pytest.mark.parametrize("kind", KINDS)
def test_entries_accumulate_from_their_epochs(source_directory, kind):
    changes = CROP_CHANGES.get(kind, {"scale_min": 0.9, "scale_max": 1, "flip_prob": 1})
    dataset = open_dataset(kind, source_directory)
    loader = create_loader(dataset, schedule={3: {"augment": None}, 1: changes, 2: INVERT})
    for epoch, settings in enumerate([{}, changes, changes | INVERT, changes, changes]):
        batches = list(loader)
        assert are_equal(
            batches, load_epoch(open_dataset(kind, source_directory, **settings), epoch)
        )
        assert are_equal(batches, load_epoch(dataset, epoch)) == (epoch == 0)


@pytest.mark.parametrize("endless", [False, True])
def test_resume_is_exact_across_a_change(source_directory, endless):
    dataset = open_dataset("top_down", source_directory)
    create = partial(create_loader, dataset, endless=endless, schedule={1: {"rotate_prob": 0}})

    def iterate_epochs(loader):
        while True:
            yield from loader

    expected = take_batches(iterate_epochs(create()), 8)
    loader = create(num_workers=1)
    batches = iterate_epochs(loader)
    for step in range(5):
        resumed = create()
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert are_equal(take_batches(iterate_epochs(resumed), 3), expected[step : step + 3])
        assert are_equal(next(batches), expected[step])


def test_endless_batch_uses_each_samples_epoch(source_directory):
    dataset = open_dataset("top_down", source_directory, flip_prob=0, meta=True)
    size = len(dataset)
    loader = create_loader(
        dataset, batch_size=size + 2, endless=True, schedule={1: {"flip_prob": 1}}
    )
    _, meta = next(iter(loader))
    assert (meta.matrix[:, :, :2].det() < 0).tolist() == [False] * size + [True] * 2


class InspectingDataset(NoisyDataset):
    def __getitem__(self, index):
        return self.inner.inspect(index).sample


@pytest.mark.parametrize(
    "wrap",
    [NoisyDataset, InspectingDataset, lambda item: ConcatDataset([item, Subset(item, [1, 0])])],
)
def test_schedule_reaches_wrapped_datasets(source_directory, wrap):
    create_dataset = partial(open_dataset, "centernet", source_directory)
    loader = create_loader(wrap(create_dataset()), schedule={1: {"shift_max": 0.3}})
    loader = pickle.loads(pickle.dumps(loader))  # as for workers that are not forked
    assert are_equal(list(loader), load_epoch(wrap(create_dataset()), 0))
    assert are_equal(list(loader), load_epoch(wrap(create_dataset(shift_max=0.3)), 1))


class SmallCrop(tpd.WholeImageCrop):
    def __init__(self):
        super().__init__(crop_size=64)


def test_pose_dataset_schedules_its_crops_settings(source_directory):
    create_dataset = partial(
        tpd.PoseDataset, source_directory / "set.json", codec=tpd.OpenPoseCodec()
    )
    actual = load_epoch(create_dataset(SmallCrop()), 0, schedule={0: {"flip_prob": 1}})
    assert are_equal(
        actual, load_epoch(create_dataset(tpd.WholeImageCrop(crop_size=64, flip_prob=1)), 0)
    )


def test_stages_share_the_source_and_the_image_reader(source_directory):
    dataset = open_dataset("top_down", source_directory)
    stage = dataset._replace_augmentation({"half_prob": 0})
    assert stage.source is dataset.source
    assert stage.pictures is dataset.pictures
    assert (stage.settings.half_prob, dataset.settings.half_prob) == (0, 0.3)


def test_enabling_flips_without_mirror_pairs_warns(source_directory, tmp_path):
    annotations = json.loads((source_directory / "set.json").read_text())
    for category in annotations["categories"]:
        category["keypoints"] = [str(number) for number in range(3)]
    (tmp_path / "set.json").write_text(json.dumps(annotations))
    dataset = tpd.TopDownDataset(tmp_path / "set.json", images=source_directory, flip_prob=0)
    with pytest.warns(UserWarning, match="nothing is flipped"):
        create_loader(dataset, schedule={5: {"flip_prob": 0.5}})


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        *(
            ({9: {key: value}}, rf"schedule\[9\]: {key} is not an augmentation .*flip_prob")
            for key, value in {
                "crop_size": 32, "stride": 8, "source": "other.json", "epoch_size": 3,
                "phase": "val", "padding": 2, "flip_prb": 0,
            }.items()
        ),
        ({9: {"flip_prob": 2}}, r"schedule\[9\]: flip_prob"),
        ({1: {"scale_max": 0.6}, 2: {"scale_min": 0.7}}, r"schedule\[2\]: scale_min"),
        ({9: {"augment": [{"HorizontalFlip": {}}]}}, r"schedule\[9\]: augment"),
        *(
            (schedule, r"schedule.*\{epoch: \{setting: value\}\}")
            for schedule in ({-1: {}}, {0.5: {}}, {"flip_prob": 0}, {1: "flip_prob"}, [1])
        ),
    ],
)  # fmt: skip
def test_invalid_schedule_is_rejected_by_make_loader(source_directory, schedule, message):
    with pytest.raises(tpd.ConfigError, match=message):
        create_loader(open_dataset("top_down", source_directory), schedule=schedule)


def test_schedule_without_a_training_dataset_is_rejected(source_directory):
    for dataset in (range(COUNT), open_dataset("top_down", source_directory, phase="val")):
        with pytest.raises(tpd.ConfigError, match="phase='train'"):
            create_loader(dataset, schedule={1: {"flip_prob": 0}})


def test_rtmpose_experiment_has_its_second_stage(source_directory):
    overrides = [f"train.source={source_directory / 'set.json'}", "batch_size=3", "num_workers=0"]
    overrides.append("loader.schedule.390.half_prob=0")
    experiment = tpd.load_experiment(ROOT / "configs/rtmpose_coco.yaml", overrides)
    experiment = tpd.experiment_from(experiment.as_mapping())
    assert experiment.loader_settings("val").schedule is None
    (changes,) = experiment.loader_settings("train").schedule.values()
    assert (changes["max_rotate_degree"], changes["half_prob"]) == (60, 0)
    loader = experiment.loader("train")
    loader.set_epoch(389)
    assert are_equal(list(loader), load_epoch(experiment.dataset("train"), 389))
    assert are_equal(list(loader), load_epoch(experiment.dataset("train", **changes), 390))


def test_experiment_serializes_a_scheduled_pipeline():
    augment = albumentations.Compose([albumentations.InvertImg(p=1)])
    train = {"type": "TopDownDataset", "source": "train.json"}
    experiment = tpd.experiment_from(
        {"train": train, "loader": {"schedule": {2: {"augment": augment}}}}
    )
    assert "InvertImg" in json.dumps(experiment.as_mapping()["loader"]["schedule"])


def test_experiment_validates_scheduled_values_without_opening_data():
    train = {"type": "TopDownDataset", "source": "missing.json"}
    with pytest.raises(tpd.ConfigError, match=r"schedule\[2\]: flip_prb.*flip_prob"):
        tpd.experiment_from({"train": train, "loader": {"schedule": {2: {"flip_prb": 0}}}})
