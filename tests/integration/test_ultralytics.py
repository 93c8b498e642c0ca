"""InstanceDataset against Ultralytics' own dataset, and under its loss."""

import os
import random
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import torchpose_data as tpd
from tests.datasets.test_instances import ROW, write_yolo
from tests.support.paths import ROOT
from tests.support.synthetic import make_texture

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("ultralytics"), reason="needs .ci/no-deps.txt"),
]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    rng = np.random.default_rng(0)
    images = [make_texture(rng, *size) for size in [(48, 64), (64, 40), (64, 64)] * 4]
    small = [0, 0.8, 0.2, 0.2, 0.3, 0.75, 0.1, 2, 0.85, 0.2, 2, 0.8, 0.3, 2]
    return write_yolo(tmp_path, images, [[[0, *ROW], small]] * len(images))


def summarize_labels(boxes, joints, sample_count):
    visible = joints[joints[..., 2] > 0]
    means = *boxes.mean(0).tolist(), *visible[:, :2].mean(0).tolist()
    return len(boxes) / sample_count, len(visible) / sample_count, *means


def test_label_statistics_are_within_five_percent(source):
    # Its import changes thread counts and the environment, so it gets a process of its own.
    path = source.parent / "labels.pt"
    code = "from tests.integration.test_ultralytics import *; save_reference_labels(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", code, source.parent, path], cwd=ROOT, check=True)
    dataset = tpd.InstanceDataset(source, crop_size=64)
    loader = torch.utils.data.DataLoader(dataset, 1200, sampler=[*range(12)] * 100)
    flat = tpd.flatten_instances(next(iter(loader)))
    expected = summarize_labels(*torch.load(path), 1200)
    actual = summarize_labels(flat["bboxes"], flat["keypoints"], 1200)
    assert actual == pytest.approx(expected, rel=0.05)


def save_reference_labels(directory, path):
    from ultralytics.cfg import get_cfg
    from ultralytics.data.dataset import YOLODataset

    random.seed(0)
    config = {"names": {0: "mouse"}, "nc": 1, "kpt_shape": [3, 3], "flip_idx": [1, 0, 2]}
    options = {"data": config | {"channels": 3}, "task": "pose", "imgsz": 64, "hyp": get_cfg()}
    dataset = YOLODataset(img_path=os.path.join(directory, "images"), **options)
    samples = [dataset[index % 12] for index in range(1200)]
    torch.save([torch.cat([s[key] for s in samples]) for key in ("bboxes", "keypoints")], path)


def test_example_trains_with_its_loss_and_scores(source):
    overrides = ["crop_size=64", "batch_size=2", "num_workers=0", "--steps=2", "--out=run"]
    command = [sys.executable, ROOT / "examples/train_yolo.py", source, *overrides]
    result = subprocess.run(command, cwd=source.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split("step 2 of 2: loss ")[1].split()[0]) > 0
    assert "all keypoints" in result.stdout
