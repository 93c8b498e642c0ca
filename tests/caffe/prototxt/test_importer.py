import json
import random
import re

import numpy as np
import pytest
from typer.testing import CliRunner

import torchpose_data as tpd
from tests.support.paths import DATA
from tests.support.synthetic import write_lines, write_sources
from tests.support.tolerances import assert_same_cpm_sample, assert_same_heatmap_sample
from torchpose_data.caffe.formats.prototxt.syntax import dump_prototxt
from torchpose_data.caffe.prototxt import import_prototxt
from torchpose_data.cli.caffe import app

GOLDEN = DATA / "golden"
CPM = """\
name: "pose"
layer {
  name: "data" type: "CPMData" top: "data" top: "label"
  data_param { source: "records" batch_size: 4 backend: LMDB }
  cpm_transform_param {
    num_parts: 56 stride: 8
    np_in_lmdb: 17
  }
}
layer { name: "conv" type: "Convolution" bottom: "data" some_forks_param { x: [1, 2] } }
"""
HEATMAP = """\
layer {
  name: "data" type: "DataHeatmap" top: "data" top: "label"
  heatmap_data_param {
    source: "poses.txt" batchsize: 2 cropsize: 72 outsize: 64
  }
}
"""
CENTERNET = """\
layer {
  type: "Python" top: "data" top: "centermap" top: "xy_offset" top: "wh" top: "pts_offset"
  python_param {
    module: "mine" layer: "Mine"
    param_str: "{'source': 'lists/boxes.txt', " '"batch_size": 2, "crop_size": (32, 48)}'
  }
}
layer { type: "Python" bottom: "centermap" python_param { module: "centernet_loss" } }
"""
DATA = """\
layer {
  type: "Data" top: "data" top: "label"
  data_param { source: "datums" batch_size: 4 backend: LMDB }
  transform_param { crop_size: 64 mean_value: [1, 2] mean_value: 3 }
}
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = write_sources(tmp_path_factory.mktemp("caffe"))
    (directory / "lists").mkdir()
    write_lines(directory / "lists/boxes.txt", "0.jpg 10 10 50 60", "1.jpg 5 5 20 20")
    return directory


@pytest.fixture
def import_text(directory, tmp_path, monkeypatch):
    """Imports a net, in the directory that holds its data, to a file elsewhere."""
    monkeypatch.chdir(directory)

    def import_text(text, **options):
        (tmp_path / "net.prototxt").write_text(text, encoding="utf-8")
        out = tmp_path / "out/run.yaml"
        return import_prototxt(tmp_path / "net.prototxt", out, overwrite=True, **options)

    return import_text


def add_field(net, field):
    return net.replace('top: "data"', f'top: "data" {field}', 1)


def test_cpm_defaults_follow_caffe_proto(import_text, directory):
    experiment, (note,) = import_text(CPM.replace("stride: 8", ""))
    settings = experiment.settings("train")
    assert (settings.stride, settings.scale_prob, settings.scale_min, settings.scale_max) == (
        4,
        0.5,
        0.9,
        1.1,
    )
    assert (settings.target_dist, settings.max_rotate_degree, settings.center_perterb_max) == (
        1,
        5,
        10,
    )
    assert experiment.splits == ("train",)
    assert re.search("stride is 4; .* only at a stride of 8, so the targets differ", note)
    assert experiment.dataset()[0].label.shape == (114, 92, 92)
    experiment, (note,) = import_text(re.sub(r"n\w+: (56|17)", "", CPM))
    assert (experiment.settings().num_parts, experiment.settings().np_in_lmdb) == (14, 16)
    assert "add a `skeleton`" in note


def test_other_layer_defaults_follow_caffe_proto(import_text):
    settings = import_text(HEATMAP).experiment.settings()
    assert (
        settings.label_width,
        settings.label_height,
        settings.random_crop,
        settings.angle_max,
    ) == (1, 1, False, 0)
    sample = import_text(CENTERNET).experiment.dataset()[1]
    assert (sample.data.shape, sample.centermap.shape) == ((3, 32, 48), (1, 8, 12))
    assert import_text(DATA).experiment.settings().mean_value == (1, 2, 3)


def test_centernet_shuffles_in_both_phases(import_text):
    both = add_field(CENTERNET, "include { phase: TRAIN } include { phase: TEST }")
    experiment = import_text(both).experiment
    assert [experiment.loader_settings(split).shuffle for split in ("train", "test")] == [True] * 2


def test_cpmdata_on_encoded_records_imports_as_data_layer(import_text):
    net = CPM.replace("records", "datums").replace("stride: 8", "mirror: true mean_value: 100")
    experiment, notes = import_text(net)
    settings = experiment.settings()
    assert experiment.dataset_type() is tpd.DatumLmdbDataset
    assert (settings.mirror, settings.mean_value) == (True, (100,))
    assert "never read cpm_transform_param.num_parts for encoded records" in notes[1]


def test_single_person_layer_is_detected_by_blocks(import_text):
    net = CPM.replace("data_param", "cpmdata_param").replace("cpm_transform", "transform")
    net = re.sub(r"n\w+: (56|17)|backend: LMDB|stride: 8", "", net)
    experiment, notes = import_text(net)
    settings = experiment.settings()
    assert (experiment.dataset_type(), notes) == (tpd.SinglePersonCPMDataset, [])
    assert (
        settings.num_parts,
        settings.np_in_lmdb,
        settings.sigma_center,
        settings.put_gaussian,
    ) == (14, 16, 21, True)
    assert (settings.stride, settings.target_dist, settings.center_perterb_max) == (4, 1, 10)


def test_records_load_in_caffe_order(import_text):
    loader = import_text(DATA).experiment.loader("train", num_workers=0)
    labels = [batch.label.tolist() for batch in loader]
    assert labels[0] == [0, 1, 2, 3]
    assert np.concatenate(labels).tolist() == list(range(len(loader.dataset)))


@pytest.mark.parametrize("layer", ["cpm", "heatmap"])
def test_recorded_parameters_give_recorded_samples(import_text, layer):
    for case in json.loads((GOLDEN / layer / "cases.json").read_text()):
        params = dict(case["params"])
        fields = {"phase": ["TEST"] * (params.pop("phase", "train") != "train")}
        if layer == "cpm":
            database = {"source": case["source"], "batch_size": 1, "backend": 1}
            fields |= {"type": "CPMData", "data_param": database, "cpm_transform_param": params}
        else:
            fields |= {"type": "DataHeatmap", "heatmap_data_param": params | {"batchsize": 1}}
        text = dump_prototxt({"layer": fields}).replace('"TEST"', "TEST")
        dataset = import_text(text, root=GOLDEN / layer).experiment.dataset()
        sample = dataset.replay(case["index"], **case["replay"] or {})
        with np.load(GOLDEN / layer / case["expected"]) as expected:
            if layer == "cpm":
                assert_same_cpm_sample(sample, expected["pixels"], expected["label"], "fast")
            else:
                pair, scale = (expected["data"], expected["label"]), params.get("scale", 1)
                assert_same_heatmap_sample(sample, *pair, "fast", scale)


def test_float32_literals_are_shortened(import_text):
    fields = "target_dist: 0.600000023842 sigma: 7.5f scale_min: 1e-1 flip_prob: 0.123456789"
    settings = import_text(CPM.replace("np_in_lmdb: 17", fields)).experiment.settings()
    assert (settings.target_dist, settings.sigma, settings.scale_min, settings.flip_prob) == (
        0.6,
        7.5,
        0.1,
        0.123456789,
    )


@pytest.mark.parametrize(
    ("rules", "phases"),
    [
        ("", {"train": "train"}),
        ("include: { phase: TEST }", {"test": "test"}),
        ("include { phase: 1 }", {"test": "test"}),
        ("phase: TEST", {"test": "test"}),
        ("exclude { phase: TRAIN }", {"test": "test"}),
        ("include { phase: TRAIN } include { phase: TEST }", {"train": "train", "test": "test"}),
        ("exclude { phase: TEST stage: 'deploy' }", {"train": "train", "test": "test"}),
        ("exclude { stage: 'deploy' }", {"train": "train"}),
        ("include { phase: TEST } phase: TRAIN", {"test": "train"}),
    ],
)
def test_rules_determine_splits_and_phases(import_text, rules, phases):
    experiment = import_text(add_field(CPM, rules)).experiment
    assert {split: experiment.settings(split).phase for split in experiment.splits} == phases


def test_test_layer_keeps_caffe_randomness(import_text):
    def collect_draws(net):
        dataset = import_text(add_field(net, "include { phase: TEST }")).experiment.dataset("test")
        return {str(dataset.inspect(0).draws) for _ in range(30)}

    assert len(collect_draws(HEATMAP)) == len(collect_draws(DATA)) == 1
    assert len(collect_draws(DATA.replace("crop_size", "mirror: true crop_size"))) == 2
    assert len(collect_draws(HEATMAP.replace("batchsize", "random_crop: true batchsize"))) > 10


def test_layers_of_one_phase_become_separate_splits(import_text):
    rules = ["phase: TEST stage: 'on-train'", "phase: TEST", "phase: TRAIN", "phase: TRAIN"]
    layers = [add_field(DATA, f"include {{ {rule} }}") for rule in rules]
    net = "".join(layer.replace("size: 4", f"size: {n + 1}") for n, layer in enumerate(layers))
    experiment, notes = import_text(net + 'layer { type: "HDF5Data" }')
    sizes = {split: experiment.loader_settings(split).batch_size for split in experiment.splits}
    assert sizes == {"test_on_train": 1, "test": 2, "train": 3, "train_2": 4}
    assert len(notes) == 3
    assert "line 21: skipped the 'HDF5Data' layer" in notes[0]


def test_only_v1_syntax_reads_transform_in_data_param(import_text):
    new = DATA.replace("batch_size", "scale: 0.5 batch_size")
    experiment, (note,) = import_text(new)
    assert experiment.settings().scale == 1
    assert "line 3: Caffe's Data layer never read data_param.scale" in note
    experiment, notes = import_text(new.replace("layer", "layers").replace('"Data"', "DATA"))
    assert (experiment.settings().scale, experiment.settings().crop_size, notes) == (0.5, 64, [])


@pytest.mark.parametrize(
    ("net", "old", "new", "note"),
    [
        (CPM, "num_parts", "sigma_center: 21 num_parts", "line 6: .*never read .*sigma_center"),
        (CPM, "num_parts", "mirror: true num_parts", "mirror is read only for encoded records"),
        (CPM, "data_param", "transform_param {} data_param", "never read transform_param"),
        (CPM, "num_parts", "visualize: true num_parts", "line 6: .*torchpose-data preview"),
        (CPM, "num_parts", "aug_way: 'table' num_parts", "check aug_table_dir"),
        (CPM, "backend: LMDB", "", "assuming LMDB"),
        (CPM, "records", "a\\012seed: 5", "(?s)line 4: .* does not exist"),
        (HEATMAP, "batchsize", "num_channels: 3 batchsize", "never read .*num_channels"),
        (HEATMAP, "heatmap_data", "visualise: true heatmap_data", "torchpose-data preview"),
    ],
    ids=lambda text: text[:12],
)
def test_omitted_fields_are_reported_and_written_as_comments(import_text, net, old, new, note):
    experiment, (actual,) = import_text(net.replace(old, new))
    assert re.search(note, actual)
    assert experiment.path.read_text().splitlines()[1].startswith(f"# {actual[:40]}")
    assert experiment.seed == 0


@pytest.mark.parametrize(
    ("net", "old", "new", "message"),
    [
        (CPM, "num_parts", "num_part", "line 6: .*no field num_part; did you mean 'num_parts'"),
        (CPM, "cpm_transform", "transform", "line 6: .* it belongs in cpm_transform_param"),
        (CPM, "np_in_lmdb", "num_parts", "line 7: num_parts repeats line 6"),
        (CPM, "56", "5.6", "line 6: num_parts: found 5.6; write an integer"),
        (CPM, "56", "{}", "line 6: num_parts: found a block"),
        (CPM, "np_in_lmdb", "flip_prob", "line 7: train.flip_prob: found 17"),
        (CPM, "batch_size: 4", "", "line 4: batch_size is missing"),
        (CPM, "LMDB", "LEVELDB", "line 4: the source is a LevelDB"),
        (CPM, '"records"', "records", "line 4: source: found records; write text in quotes"),
        (CPM, "records", "d:\\train", "line 4: .*forward slashes"),
        (CPM, "records", "d:\\data", "line 4: .*forward slashes"),
        (CPM, "records", "a/" * 3000, "line 4: .*at most 4,096 characters"),
        (CPM, "layer", "layr", "line 2: a net has no field layr; did you mean 'layer'"),
        (CPM, "CPMData", "Input", "(?s)has no CPMData.*skipped the 'Input' layer"),
        (CPM, "CPMData", "OPData", "line 2: openpose_train's OPData layer is not supported"),
        (CPM, "name", "net", "is a solver"),
        (CPM, "data_param", "include {} exclude {} data_param", "not both"),
        (CPM, "data_param", "exclude {} data_param", "no data layer is left"),
        (DATA, DATA, "layers { layer { type: 'data' } }", "upgrade_net_proto_text"),
        (DATA, DATA, DATA * 257, "the limit is 256"),
        (HEATMAP, "cropsize: 72", "", "line 3: cropsize is missing"),
        (CENTERNET, "crop_size", "cropsize", "line 5: .*did you mean 'crop_size'"),
        (CENTERNET, "crop_size", "batch_size", "line 5: param_str has batch_size twice"),
        (CENTERNET, "(32, 48)", "[0, 1]", "line 5: train.crop_size: found 0"),
        (CENTERNET, '"batch_size": 2,', "", "param_str has no batch_size"),
        (CENTERNET, "(32, 48)", "[" * 9000, "dict of literals"),
        (CENTERNET, "(32, 48)", "-" * 9000 + "1", "dict of literals"),
        (CENTERNET, "(32, 48)", "0x" + "f" * 9000, "dict of literals"),
        (CENTERNET, "(32, 48)", " " * 30_000, "exceeds 20,000 characters"),
    ],
    ids=lambda text: text[:12],
)
def test_error_names_line_and_writes_nothing(import_text, tmp_path, net, old, new, message):
    with pytest.raises(tpd.ConfigError, match=message):
        import_text(net.replace(old, new, 1))
    assert not (tmp_path / "out").exists()


def test_param_str_is_not_evaluated(import_text, tmp_path):
    with pytest.raises(tpd.ConfigError, match="it is never run"):
        import_text(CENTERNET.replace("(32, 48)", f'open("{tmp_path}/ran", "w")'))
    assert not (tmp_path / "ran").exists()


def test_relative_paths_are_rebased(import_text, directory, tmp_path):
    (directory / "models").mkdir()
    write_lines(directory / "models/net.prototxt", CENTERNET.replace("lists/", "lists\\\\\\\\"))
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep/er")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)  # not where Caffe ran
        experiment, notes = import_prototxt(directory / "models/net.prototxt", "link/run.yaml")
    assert notes == []
    assert "source: ../" in experiment.path.read_text()
    assert experiment.settings().images.resolve() == directory
    assert experiment.dataset()[0].centermap.max() == 1
    absolute = import_text(CPM.replace("records", str(directory / "records"))).experiment
    assert f"source: {directory}/records\n" in absolute.path.read_text()


def test_command_reports_and_requires_overwrite(tmp_path, directory):
    net, out = (
        write_lines(tmp_path / "n", CPM.replace("56", "56 coverage: 'a'")),
        tmp_path / "o.yml",
    )
    arguments = ["import-prototxt", str(net), str(out), "--root", str(directory)]
    result = CliRunner().invoke(app, arguments)
    assert result.stdout == f"wrote {out}: train (CPMLmdbDataset)\n"
    assert "never read cpm_transform_param.coverage" in result.stderr
    assert "--overwrite" in str(CliRunner().invoke(app, arguments).exception)
    assert CliRunner().invoke(app, [*arguments, "--overwrite"]).exit_code == 0
    assert tpd.load_experiment(out).splits == ("train",)
    out.write_text("mine")
    assert "never overwritten" in str(
        CliRunner().invoke(app, [*arguments, "--overwrite"]).exception
    )
    assert out.read_text() == "mine"


def test_corrupt_net_imports_or_raises_config_error(import_text):
    rng, success_count = random.Random(0), 0
    special_tokens = [
        *"{}<>[]:,;#'\"\\\n0é",
        "-1",
        "1e99",
        "9" * 5000,
        "nan",
        '""',
        "'\\377'",
        "None",
        "()",
    ]
    for _ in range(600):
        words = re.findall(r"\w+|\W", rng.choice([CPM, HEATMAP, CENTERNET, DATA]))
        for _ in range(rng.randint(1, 2)):
            index = rng.randrange(len(words))
            words[index : index + rng.randrange(3)] = [
                rng.choice(rng.choice([special_tokens, words]))
            ]
        try:
            import_text("".join(words))
            success_count += 1
        except tpd.ConfigError:
            pass
    assert 20 < success_count < 400
