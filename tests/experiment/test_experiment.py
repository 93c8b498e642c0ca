import pickle
from pathlib import Path

import pytest
import torch

import torchpose_data as tpd
from tests.support.annotation_files import generate_corrupted_copies, write_image
from tests.support.synthetic import COUNT, KINDS, are_equal, open_dataset, write_lines
from torchpose_data.datasets.augment.spec import import_albumentations
from torchpose_data.storage.text.yaml_file import dump_yaml, parse_yaml

TEXT = """\
seed: 7
dataset:
  type: CPMLmdbDataset
  stride: 4
  sigma: 1e-3
train:
  source: data/train
val:
  source: /data/val
  stride: 2
  loader: {batch_size: 1}
loader:
  batch_size: 10
  drop_last: true
"""


@pytest.fixture
def load(tmp_path):
    def load(text=TEXT, overrides=None):
        path = tmp_path / "run.yaml"
        path.write_text(text, encoding="utf-8")
        return tpd.load_experiment(path, overrides)

    return load


def test_split_extends_shared_settings_and_sets_phase(load, tmp_path):
    experiment = load()
    train, val = map(experiment.settings, experiment.splits)
    assert (train.phase, train.stride, train.sigma) == ("train", 4, 0.001)
    assert (val.phase, val.stride, val.sigma) == ("val", 2, 0.001)
    assert (train.source, val.source) == (tmp_path / "data/train", Path("/data/val"))
    assert (experiment.seed, experiment.path) == (7, tmp_path / "run.yaml")


def test_shuffle_drop_last_and_endless_apply_only_to_training(load):
    experiment = load(TEXT + "  shuffle: true\n  endless: true\ntrain_more: {source: b}")
    actual = {
        split: (
            settings.batch_size,
            settings.seed,
            settings.shuffle,
            settings.drop_last,
            settings.endless,
        )
        for split in experiment.splits
        for settings in [experiment.loader_settings(split)]
    }
    assert actual["train"] == actual["train_more"] == (10, 7, True, True, True)
    assert actual["val"] == (1, 7, False, False, False)
    assert load().loader_settings("train").shuffle
    assert load(overrides=["val.loader.shuffle=true"]).loader_settings("val").shuffle


@pytest.mark.parametrize("kind", KINDS)
def test_batches_equal_those_of_make_loader(kind, source_directory):
    dataset = open_dataset(kind, source_directory)
    settings = {key: value for key, value in vars(dataset.settings).items() if key != "phase"}
    settings |= {"type": type(dataset).__name__, "source": dataset.settings.source.name}
    mapping = {"seed": 3, "train": settings, "loader": {"batch_size": 4, "num_workers": 0}}
    (source_directory / "run.yaml").write_text(dump_yaml(mapping))
    experiment = tpd.load_experiment(source_directory / "run.yaml")
    assert experiment.dataset().settings == dataset.settings == experiment.settings()
    expected = tpd.make_loader(dataset, batch_size=4, num_workers=0, seed=3, shuffle=True)
    assert are_equal(list(experiment.loader("train")), list(expected))


def test_loader_accepts_dataset_and_loader_keywords(source_directory):
    mapping = {"dataset": {"type": "CenterNetDataset", "source": "set.json", "crop_size": 32}}
    loader = tpd.experiment_from(mapping, source_directory).loader(
        "test", batch_size=3, num_workers=0, meta=True
    )
    assert next(iter(loader))[1].index.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "overrides",
    [
        ["dataset.stride=16", "loader.batch_size=5", "train.source=a #1: [b", "seed=1"],
        ["stride=16", "batch_size=5", "train.source=a #1: [b", "seed=1"],
        ["dataset={stride: 16}", "loader={batch_size: 5}", "train={source: 'a #1: [b'}", "seed=1"],
        {"stride": 16, "loader.batch_size": 5, "train.source": Path("a #1: [b"), "seed": 1},
    ],
)
def test_override_applies_to_all_splits_relative_to_working_directory(load, overrides):
    experiment = load(overrides=overrides)
    for split in experiment.splits:
        assert (experiment.settings(split).stride, experiment.settings(split).sigma) == (16, 0.001)
        assert experiment.loader_settings(split).batch_size == 5
    assert experiment.settings("train").source == Path.cwd() / "a #1: [b"
    assert experiment.seed == 1


def test_later_override_takes_precedence_and_original_is_unchanged(load):
    experiment = load()
    changed = experiment.with_overrides(["stride=16", "val.stride=8", "test.source=2017"])
    assert [changed.settings(split).stride for split in changed.splits] == [16, 8, 16]
    assert changed.settings("test").source.name == "2017"
    assert experiment.as_mapping() == load().as_mapping()


def test_override_sets_nested_item(load):
    text = TEXT + "test: {source: a, augment: [Blur: {p: 1}], skeleton: {joints: [a, b]}}"
    overrides = ["test.augment.0.Blur.p=0.25", "test.skeleton.limbs=[[a, b]]"]
    settings = load(text, overrides).settings("test")
    assert settings.augment == [{"Blur": {"p": 0.25}}]
    assert settings.skeleton.limbs == (("a", "b"),)


def test_nested_override_of_shared_value_affects_one_split(load):
    experiment = load(overrides=["pixel_mean=[0.1, 0.2, 0.3]", "val.pixel_mean.1=0.5"])
    assert experiment.settings("train").pixel_mean == (0.1, 0.2, 0.3)
    assert experiment.settings("val").pixel_mean == (0.1, 0.5, 0.3)


def test_paths_do_not_depend_on_working_directory(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    write_lines(tmp_path / "a/bird.yaml", "joints: [beak]")
    text = (
        "dataset: {type: CPMDataset, source: 2017, images: ~/i, masks: ../m, skeleton: bird.yaml}"
    )
    write_lines(tmp_path / "a/run.yaml", text)
    monkeypatch.chdir(tmp_path)
    experiment = tpd.load_experiment("a/run.yaml")
    monkeypatch.chdir("/")
    settings = experiment.settings()
    assert (settings.source, settings.masks.resolve()) == (tmp_path / "a/2017", tmp_path / "m")
    assert (settings.images, settings.skeleton.joints) == (Path.home() / "i", ("beak",))


def test_each_yolo_split_reads_its_images(tmp_path):
    for name in ("train/a", "train/b", "val/c"):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        write_image(tmp_path / f"images/{name}.png")
        (tmp_path / "labels" / name).parent.mkdir(parents=True, exist_ok=True)
        write_lines(tmp_path / f"labels/{name}.txt", "0 0.5 0.5 0.2 0.2")
    write_lines(tmp_path / "data.yaml", "train: images/train", "val: images/val", "names: [cat]")
    dataset = {"type": "CenterNetDataset", "source": "data.yaml"}
    experiment = tpd.experiment_from({"dataset": dataset, "train": None, "val": None}, tmp_path)
    assert [len(experiment.dataset(split)) for split in experiment.splits] == [2, 1]
    assert len(experiment.dataset("val", phase="test")) == 1


def test_as_mapping_round_trips_through_yaml(load):
    skeleton, blur = tpd.Skeleton(["a", "b"], [["a", "b"]]), import_albumentations().Blur(p=0.25)
    overrides = {"skeleton": skeleton, "train.augment": blur, "val.loader.dtype": torch.half}
    experiment = load(overrides=overrides | {"device": "cpu"})
    mapping = experiment.as_mapping()
    assert parse_yaml(dump_yaml(mapping), "") == mapping
    assert mapping["train"]["augment"][0]["Blur"]["p"] == 0.25
    for restored in (tpd.experiment_from(mapping, "/"), pickle.loads(pickle.dumps(experiment))):
        assert restored.settings("val") == experiment.settings("val")
        assert restored.loader_settings("val") == experiment.loader_settings("val")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("stride: 4", "strid: 4", r"line 4: dataset.strid: .* did you mean 'stride'"),
        ("stride: 2", "stride: 0", r"line 10: val.stride: found 0"),
        ("stride: 2", "stride:", r"line 10: val.stride: found None"),
        ("stride: 2", "scale_min: 2", r"line 10: val: scale_min .* scale_max"),
        ("stride: 2", "batch_size: 2", r"line 10: val.batch_size: .* under `loader:`"),
        ("stride: 2", "cropsize: 2", r"line 10: val.cropsize: .* of HeatmapDataset"),
        ("stride: 2", "3: 2", r"line 10: val.3: CPMLmdbDataset has no such"),
        ("stride: 2", "skeleton: cocco", r"line 10: val.skeleton: .* did you mean 'coco'"),
        ("stride: 2", "augment: [Blurr]", r"line 10: val.augment: .* did you mean 'Blur'"),
        ("stride: 2", "type: HeatmapDataset", r"line 4: dataset.stride: HeatmapDataset has no"),
        ("stride: 2", "visualize: true", r"line 10: val.visualize: .* preview"),
        ("stride: 2", "source: b", r"line 10: the key 'source' repeats line 9"),
        ("source: /data/val", "sigma: 2", r"line 8: val.source: missing"),
        ("source: /data/val", "source: ''", r"line 9: val.source: is empty"),
        ("CPMLmdbDataset", "CPMLMDBDataset", r"line 3: dataset.type: .* 'CPMLmdbDataset'"),
        ("CPMLmdbDataset", "CPMData", r"line 3: dataset.type: .* 'CPMLmdbDataset'"),
        ("  type: CPMLmdbDataset\n", "", r"line 2: dataset.type: missing; choose from"),
        ("val:", "valid:", r"line 8: valid: no such key; did you mean 'val'"),
        ("seed: 7", "seed: x", r"line 1: seed: found 'x'"),
        ("seed: 7", "stride: 7", r"line 1: stride: no such key; write stride under `dataset:`"),
        ("seed: 7", "test: lmdb", r"line 1: test: found 'lmdb'; give settings"),
        ("seed: 7", "seed:\xa07", r"line 1: a no-break space"),
        ("seed: 7", "version: 2", r"line 1: version: .* upgrade"),
        ("seed: 7", "version: one", r"line 1: version: found 'one'"),
        ("drop_last: true", "seed: 1", r"line 14: loader.seed: .* at the top"),
        ("drop_last: true", "num_worker: 1", r"line 14: loader.num_worker: .* 'num_workers'"),
        ("{batch_size: 1}", "{batch_size: 0}", r"line 11: val.loader.batch_size: found 0"),
        (TEXT, "", r"run.yaml: the experiment is empty"),
    ],
    ids=lambda text: text[:20],
)
def test_error_names_file_line_and_key(load, old, new, message):
    with pytest.raises(tpd.ConfigError, match=message) as error:
        load(TEXT.replace(old, new))
    assert "run.yaml" in str(error.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stride", "write KEY=VALUE"),
        ("train.source=", "has no value"),
        ("train..source=a", "write a dotted key"),
        ("trian.source=a", "override trian: no such key; did you mean 'train'"),
        ("strid=4", "override strid: no such key; did you mean 'stride'"),
        ("train.strid=4", "override train.strid: .* did you mean 'stride'"),
        ("stride=0", "override dataset.stride: found 0"),
        ("val.stride.x=0", "val.stride is 2, with no such item"),
        ("sigma=[1", "override sigma, line .: not valid YAML"),
        ("test.stride=4", "test.source: missing"),
    ],
)
def test_invalid_override_is_identified_in_error(load, override, message):
    with pytest.raises(tpd.ConfigError, match=message):
        load(overrides=[override])


def test_undeclared_split_raises(load):
    with pytest.raises(tpd.ConfigError, match="no split 'test'; choose from train, val"):
        load(overrides=["source=shared"]).dataset("test")


def test_setting_that_conflicts_with_data_reports_its_line(load, source_directory):
    experiment = load(
        TEXT.replace("sigma: 1e-3", "num_parts: 9"), [f"source={source_directory}/records"]
    )
    with pytest.raises(tpd.ConfigError, match=r"run.yaml, line 5: dataset.num_parts: found 9"):
        experiment.dataset()


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIAS_BOMB, "more than 200,000 values"),
        ("dataset: " + "{a: " * 50_000, "nested more than 32 deep|not valid YAML"),
        ("#" * (2**24 + 1), "larger than 16 MiB"),
        (TEXT + "".join(f"val_{n}: {{source: a}}\n" for n in range(300)), "256 splits"),
        (TEXT.replace("data/train", "a/../" * 10**6), "at most 4,096 characters"),
        ("dataset: !!python/object/apply:os.getcwd []", "tag .* is not supported"),
    ],
    ids=["aliases", "nesting", "size", "splits", "path", "code"],
)
def test_file_past_a_limit_is_rejected(load, text, message):
    with pytest.raises(tpd.ConfigError, match=message):
        load(text)


def test_corrupted_experiment_loads_or_raises_config_error():
    content = parse_yaml(TEXT, "") | {"version": 1}
    content["dataset"] |= {"skeleton": {"joints": ["a", "b"], "limbs": [["a", "b"]]}}
    content["test"] = {"source": "a", "phase": "val", "pixel_mean": [0.5], "cache_dir": "c"}
    loaded_count = 0
    for corrupted in generate_corrupted_copies(content, 1500):
        try:
            tpd.experiment_from(corrupted).as_mapping()
            loaded_count += 1
        except tpd.ConfigError:
            pass
    assert 100 < loaded_count < 1400


def test_val_fraction_is_not_parsed_as_a_split_name(source_directory):
    mapping = {"dataset": {"type": "CPMDataset", "source": source_directory / "set.json"}}
    experiment = tpd.experiment_from(mapping, overrides=["val_fraction=0.5"])
    assert len(experiment.dataset("train")) + len(experiment.dataset("val")) == COUNT
    with pytest.raises(tpd.ConfigError, match="write val_fraction under `dataset:`"):
        tpd.experiment_from(mapping | {"val_fraction": 0.5})
