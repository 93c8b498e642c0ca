"""The demo: generated scenes, their LMDB and experiments that train on a laptop's CPU."""

import time
from pathlib import Path

from torch.utils.data import DataLoader

from ...caffe.build import build_lmdb
from ...core.errors import ConfigError
from ...datasets.cpm import CPMLmdbDataset
from ...loading.workers import get_start_context
from ..output import MANIFEST, resolve_path, stage_directory
from ..preview import preview, save_preview
from .animals import write_animals
from .scenes import write_lists, write_scenes

type Shape = tuple[int, ...]

_TIMED_EPOCHS = 4
SCENES = {"train": 200, "val": 50}
_MARKER = "openpose.yaml"  # the demo of every release has it
_SOLO_SIZE = (144, 144)
_EXPECTED_BYTES = 115_000_000  # nearly all of it the LMDB, whose images are not compressed

EXPERIMENTS = {
    "openpose.yaml": """\
# OpenPose on stick figures, in crops small enough to train on a CPU.
version: 1
seed: 0
dataset:
  labels: corrected
  crop_size_x: 128
  crop_size_y: 96
  stride: 4
  sigma: 4
  target_dist: 0.2
  scale_min: 0.7
  scale_max: 1.25
  max_rotate_degree: 15
  center_perterb_max: 20
train: {type: CPMLmdbDataset, source: lmdb}
val: {type: CPMDataset, source: val.json}
loader: {batch_size: 16, num_workers: 0}
""",
    "heatmap.yaml": """\
# Heatmap regression on single stick figures, in crops small enough to train on a CPU.
version: 1
seed: 0
dataset:
  type: HeatmapDataset
  skeleton: coco
  cropsize: 136
  outsize: 96
  label_width: 24
  label_height: 24
  angle_max: 15
  pixel_mean: 0.5
  pixel_std: 0.5
train: {source: solo/train_poses.txt}
val: {source: solo/val_poses.txt}
loader: {batch_size: 16, num_workers: 0}
""",
    "centernet.yaml": """\
# CenterNet on stick figures, with their joints as landmarks, small enough to train on a CPU.
version: 1
seed: 0
dataset:
  type: CenterNetDataset
  crop_size: [96, 128]
  stride: 4
  radius: paper
  scale_min: 0.8
  scale_max: 1.2
  shift_max: 0.1
  flip_prob: 0.5
train: {source: train.json}
val: {source: val.json}
loader: {batch_size: 16, num_workers: 0}
""",
    "animals_openpose.yaml": """\
# OpenPose on mice that face any way. Only the sizes are set, to be quick on a CPU.
version: 1
seed: 0
dataset: {type: CPMDataset, crop_size: [144, 192], stride: 4, sigma: 4}
train: {source: animals_train.json}
val: {source: animals_val.json}
loader: {batch_size: 4, num_workers: 0}
""",
    "animals_topdown.yaml": """\
# Top-down heatmaps on mice that face any way. Only the size is set, to be quick on a CPU.
version: 1
seed: 0
dataset: {type: TopDownDataset, crop_size: 96}
train: {source: animals_train.json}
val: {source: animals_val.json}
loader: {batch_size: 4, num_workers: 0}
""",
}


def write_demo(output: str | Path = "demo", *, overwrite: bool = False) -> Path:
    """Write the demo's files to the directory `output`, and return its path.

    An unmodified earlier demo is replaced; with `overwrite`, also a modified one.
    A directory that contains anything else is never replaced.
    """
    output = resolve_path(output)
    overwrite = overwrite or _is_unchanged_demo(output)
    with stage_directory(
        output, overwrite=overwrite, expected_bytes=_EXPECTED_BYTES, show=False, marker=_MARKER
    ) as directory:
        for name, count in SCENES.items():
            write_lists(write_scenes(directory, count, name=name))
            solo = write_scenes(directory / "solo", count, name=name, size=_SOLO_SIZE, people=1)
            write_lists(solo)
            write_animals(directory, count, name=f"animals_{name}")
        for name, text in EXPERIMENTS.items():
            (directory / name).write_text(text, encoding="utf-8")
        build_lmdb(directory / "train.json", directory / "lmdb", show=False)
        sheet = preview(CPMLmdbDataset(directory / "lmdb"), samples=4)
        save_preview(sheet, directory / "preview.png")
    return output


def time_loading(lmdb: Path, batch_size: int, num_workers: int) -> tuple[Shape, Shape, float]:
    """Return the shapes of `data` and `label` in a stock DataLoader, and its samples per second."""
    loader = DataLoader(
        CPMLmdbDataset(lmdb),
        batch_size,
        shuffle=True,
        num_workers=num_workers,
        persistent_workers=True,
        multiprocessing_context=get_start_context(),
    )
    # The first epoch starts the workers and compiles the kernels, so it is not timed.
    shapes = [(tuple(data.shape), tuple(label.shape)) for data, label in loader]
    start = time.perf_counter()
    sample_count = sum(len(data) for _ in range(_TIMED_EPOCHS) for data, _ in loader)
    return *shapes[0], sample_count / (time.perf_counter() - start)


def _is_unchanged_demo(output: Path) -> bool:
    if not all((output / name).is_file() for name in (MANIFEST, _MARKER)):
        return False
    manifest_time = (output / MANIFEST).stat().st_mtime_ns
    for path in sorted(output.rglob("*")):
        if path.is_file() and path.name != "lock.mdb" and path.stat().st_mtime_ns > manifest_time:
            raise ConfigError(
                f"{path} is newer than the demo in {output}; choose another directory, or discard "
                "edits to the demo's files with --overwrite (overwrite=True)"
            )
    return True
