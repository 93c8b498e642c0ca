"""The example scripts: a few steps of each, on the demo's data and on other kinds."""

import importlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import torchpose_data as tpd
from tests.support.decoding_cases import collate_dataset
from tests.support.paths import ROOT
from torchpose_data.tools.demo import directory as demo

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "SCENES", {"train": 6, "val": 3})
        return demo.write_demo(tmp_path_factory.mktemp("examples") / "demo")


@pytest.fixture(autouse=True)
def temporary_working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module", autouse=True)
def script_environment():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        yield
    torch.set_num_threads(threads)


def run_script(script, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / f"examples/{script}.py"), run_name="__main__")


def run_training(kind, source, *arguments, steps=2):
    run_script(f"train_{kind}", source, "batch_size=2", f"--steps={steps}", *arguments)


def parse_scores(text, kind="keypoints"):
    """The first row of the table: AP, AR and, for keypoints, PCK and the median error."""
    (row,) = re.findall(rf"^all {kind} (.*)", text, re.MULTILINE)
    return [float(cell) for cell in row.replace("missed", "inf").split()]


def load_checkpoint(out):
    return torch.load(Path(out, "checkpoint.pt"), weights_only=True)


@pytest.mark.parametrize(
    ("script", "experiment", "overrides", "kind"),
    [
        ("openpose", "openpose", [], "keypoints"),
        ("openpose", "openpose", ["val.type=CPMLmdbDataset", "val.source={}/lmdb"], "keypoints"),
        ("openpose", "openpose", ["stride=3", "crop_size_x=70"], "keypoints"),
        ("openpose", "openpose", ["scale_by=0.5", "target_dist=null", "color=gray"], "keypoints"),
        ("centernet", "centernet", ["scale_by=0.5", "color=gray"], "keypoints"),
        ("topdown", "animals_topdown", ["scale_by=0.5", "color=gray"], "keypoints"),
        ("topdown", "animals_topdown", ["target=msra", "stride=8"], "keypoints"),
        ("heatmaps", "heatmap", ["label_width=31"], "keypoints"),
        ("centernet", "centernet", [], "keypoints"),
        (
            "centernet",
            "centernet",
            ["train.source={}/train_boxes.txt", "val.source={}/val_boxes.txt"],
            "boxes",
        ),
    ],
)
def test_training_prints_scores_and_saves_a_preview(
    data, capsys, script, experiment, overrides, kind
):
    run_training(script, data / f"{experiment}.yaml", *(text.format(data) for text in overrides))
    output = capsys.readouterr().out
    assert re.search(r"step 2 of 2: loss \d", output)
    assert 0 <= parse_scores(output, kind)[0] < 0.5
    with Image.open(f"runs/{experiment}/predictions.png") as image:
        assert image.getbbox()


@pytest.mark.parametrize(
    ("script", "config", "source"),
    [
        ("openpose", "openpose_coco", "lmdb"),
        ("openpose", "openpose_coco_annotations", "val.json"),
        ("topdown", "vitpose_coco", "val.json"),
        ("heatmaps", "heatmap_flic", "val_poses.txt"),
        ("centernet", "centernet", "val.json"),
    ],
)
def test_full_size_config_runs(data, capsys, script, config, source):
    overrides = [f"{split}.source={data / source}" for split in ("train", "val")]
    overrides += ["val_fraction=0"] * (source != "lmdb")
    run_training(script, ROOT / f"configs/{config}.yaml", *overrides, "num_workers=0", steps=1)
    assert len(parse_scores(capsys.readouterr().out)) == 4


@pytest.mark.parametrize("script", ["openpose", "topdown"])
def test_source_without_validation_split_gets_val_fraction(shared, capsys, script):
    run_training(script, shared / "datasets/mice")
    count = len(tpd.TopDownDataset(shared / "datasets/mice", phase="val", val_fraction=0.2))
    assert f"{count} instances in {count} images" in capsys.readouterr().out
    assert load_checkpoint(f"runs/mice_{script}")["settings"]["val_fraction"] == "0.2"
    assert load_checkpoint(f"runs/mice_{script}")["architecture"]["outputs"] == 4  # no fields


def test_classes_with_shared_joints_are_scored_as_one(data, capsys):
    document = json.loads((data / "animals_train.json").read_text())
    document["categories"].append(document["categories"][0] | {"id": 2, "name": "rat"})
    for record in document["annotations"][::2]:
        record["category_id"] = 2
    (data / "rats_too.json").write_text(json.dumps(document))
    run_training("openpose", data / "rats_too.json", "val_fraction=0.5", "crop_size=64")
    assert len(parse_scores(capsys.readouterr().out)) == 4


def test_explicit_val_source_disables_val_fraction(data, capsys):
    run_training("topdown", data / "animals_train.json", f"val.source={data / 'animals_val.json'}")
    assert "in 3 images" in capsys.readouterr().out
    assert load_checkpoint("runs/animals_train_topdown")["settings"]["val_fraction"] == "None"


def test_heatmap_example_converges(data, capsys):
    run_training("heatmaps", data / "heatmap.yaml", "batch_size=4", steps=120)
    assert parse_scores(capsys.readouterr().out)[2] > 0.6


def test_ignored_cells_have_zero_gradient(data):
    dataset = tpd.load_experiment(data / "openpose.yaml").dataset("train")
    batch = collate_dataset(dataset)
    batch.label[:, :57, :, :16] = 0
    output = torch.zeros_like(batch.label[:, 57:-1], requires_grad=True)
    importlib.import_module("train_openpose").compute_loss(
        dataset, lambda _: output, batch
    ).backward()
    assert not output.grad[..., :16].any()
    assert output.grad[..., 16:].any()


@pytest.mark.parametrize("script", ["openpose", "topdown"])
def test_resumed_run_has_identical_weights(data, monkeypatch, capsys, script):
    training = importlib.import_module("training")
    step_optimiser, experiment = training.step_optimiser, data / f"animals_{script}.yaml"

    def interrupt_at_step_5(optimiser, loss, step, steps):
        if step == 5:
            raise KeyboardInterrupt
        step_optimiser(optimiser, loss, step, steps)

    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL", 3)
    run_training(script, experiment, "--out", "whole", steps=9)  # into a second epoch
    with monkeypatch.context() as patch:
        patch.setattr(training, "step_optimiser", interrupt_at_step_5)
        with pytest.raises(KeyboardInterrupt):
            run_training(script, experiment, "--out", "broken", steps=9)
    run_training(script, experiment, "--out", "broken", "num_workers=1", steps=9)
    assert "after step 3" in capsys.readouterr().out
    weights = [load_checkpoint(out)["network"] for out in ("broken", "whole")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_checkpoint_with_other_settings_is_rejected_and_kept(data):
    run_training("openpose", data / "openpose.yaml")
    before = Path("runs/openpose/checkpoint.pt").read_bytes()
    with pytest.raises(SystemExit, match="other settings"):
        run_training("openpose", data / "openpose.yaml", "sigma=3", steps=4)
    assert Path("runs/openpose/checkpoint.pt").read_bytes() == before


@pytest.mark.parametrize(
    ("script", "experiment", "overrides", "message"),
    [
        ("openpose", "centernet", [], "but this script trains on"),
        ("heatmaps", "openpose", [], "but this script trains on"),
        ("topdown", "heatmap", [], "but this script trains on"),
        ("topdown", "animals_topdown", ["target=simcc"], "set target to"),
    ],
)
def test_unsupported_dataset_is_rejected(data, script, experiment, overrides, message):
    with pytest.raises(SystemExit, match=message):
        run_training(script, data / f"{experiment}.yaml", *overrides)


@pytest.mark.parametrize("script", ["openpose", "topdown"])
def test_two_ranks_resume_and_score_each_image_once(data, capsys, script):
    arguments = [data / f"animals_{script}.yaml", "batch_size=1", "--out=out"]
    run_training(script, *arguments)
    scored = re.search(r"\d+ instances in 3 images", capsys.readouterr().out)[0]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    program = [ROOT / f"examples/train_{script}.py", *arguments, "--steps=4"]
    process = subprocess.run(
        [*launcher, "--local-addr=127.0.0.1", *program],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count(scored) == 1
    saved = load_checkpoint("out")
    assert (saved["step"], saved["loader"]["position"]) == (4, 2 + 2 * 2)  # two ranks took two each


@pytest.mark.parametrize(("name", "stride"), [("resnet10t", 4), ("test_convnext", 2)])
def test_timm_backbone_output_matches_label_size(name, stride):
    pytest.importorskip("timm")
    network = importlib.import_module("network").Network(5, stride, name, pretrained=False)
    assert network(torch.zeros(2, 3, 96, 64)).shape == (2, 5, 96 // stride, 64 // stride)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, script_environment):
    """A directory with both kinds of run and a video; and the joints of each frame's mice."""
    directory = tmp_path_factory.mktemp("trained")
    (labelled := directory / "labelled").mkdir()
    for name in ("train", "val"):
        demo.write_animals(labelled, 40 if name == "train" else 4, name=f"animals_{name}")
    for kind, size in (("openpose", "[96,128]"), ("topdown", "64")):
        (experiment := labelled / f"{kind}.yaml").write_text(
            demo.EXPERIMENTS[f"animals_{kind}.yaml"]
        )
        settings = ["batch_size=4", f"crop_size={size}"]
        run_training(kind, experiment, *settings, "--out", directory / kind, steps=400)
    scenes = tpd.CPMDataset(labelled / "animals_val.json", phase="test", crop_size=(192, 256))
    video = cv2.VideoWriter(
        str(directory / "mice.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 9, (256, 192)
    )
    video.write(np.full((192, 256, 3), 90, np.uint8))  # a frame with no mouse
    for i in range(len(scenes)):
        video.write(scenes.source_image(i))
    video.release()
    truth = [[], *(scenes.inspect(i).joints[..., :2] for i in range(len(scenes)))]
    shutil.rmtree(labelled)  # prediction must need none of it
    return directory, truth


@pytest.mark.parametrize("runs", [["openpose"], ["topdown", "--detector", "openpose"]], ids=len)
def test_predict_locates_mice_in_video(trained, monkeypatch, runs):
    directory, truth = trained
    monkeypatch.chdir(directory)
    run_script("predict", runs[0], "mice.avi", *runs[1:])
    table = np.genfromtxt(Path(runs[0], "mice.csv"), delimiter=",", skip_header=4)
    errors = []
    for mice, row in zip(truth, table[:, 1:], strict=True):
        tracks = np.nan_to_num(row, nan=np.inf).reshape(-1, len(truth[1][0]), 3)[..., :2]
        tracks = tracks[np.isfinite(tracks).any((1, 2))]
        assert len(tracks) == len(mice)
        errors += [np.median(np.linalg.norm(mice - t, axis=2), 1).min() for t in tracks]
    assert np.median(errors) < 3
    with Image.open(Path(runs[0], "mice_tracks.png")) as image:
        assert image.getbbox()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["openpose", "mice.avi", "--detector=openpose"], "only to a top-down model"),
        (["openpose", "missing.avi"], "does not exist"),
        (["mice.avi", "openpose"], "checkpoint.pt"),
    ],
)
def test_predict_rejects_invalid_arguments(trained, monkeypatch, arguments, message):
    monkeypatch.chdir(trained[0])
    with pytest.raises(SystemExit, match=message):
        run_script("predict", *arguments)


def test_examples_import_only_public_names():
    for path in (ROOT / "examples").glob("*.py"):
        text = path.read_text()
        assert not re.search(r"from torchpose_data|torchpose_data\.", text), path
        assert set(re.findall(r"tpd\.(\w+)", text)) <= set(tpd.__all__), path
