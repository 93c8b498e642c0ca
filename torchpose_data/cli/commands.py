"""The `demo`, `check`, `preview`, `bench` and `evaluate` commands."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from typer import Argument, Option

from ..core.errors import ConfigError, escape_text
from ..evaluation.evaluate import evaluate
from ..evaluation.protocols import ProtocolName
from ..tools.bench import measure_rates
from ..tools.check import check
from ..tools.demo import time_loading, write_demo
from ..tools.factory import open_experiment
from ..tools.preview import preview, save_preview
from . import options

app = typer.Typer()

_BATCH_SIZE = 10  # OpenPose's
_DEMO_WORKER_COUNT = 2
_DEMO_NEXT_STEPS = """
Next, try:
  torchpose-data check {0}
  torchpose-data preview {1}
  torchpose-data export {2} exported --format hdf5 --samples 100
  python examples/train_openpose.py {2}    (in a checkout; about a minute)"""


@app.command("demo")
def run_demo(
    out: Annotated[Path, Argument(help="The output directory.")] = Path("demo"),
    overwrite: options.Overwrite = False,
) -> None:
    """Draw stick figures and mice, build an LMDB and load it."""
    out = out.expanduser()
    print(f"Drawing stick figures and mice in {out}; a first run compiles the kernels.", flush=True)
    write_demo(out, overwrite=overwrite)
    print(f"  annotations  {out / 'train.json'}, {out / 'val.json'}")
    print(f"  mice         {out / 'animals_train.json'}, {out / 'animals_val.json'}")
    print(f"  LMDB         {out / 'lmdb'}")
    print(f"  preview      {out / 'preview.png'}\n")
    arguments = f"batch_size={_BATCH_SIZE}, num_workers={_DEMO_WORKER_COUNT}"
    print(f"DataLoader(CPMLmdbDataset({str(out / 'lmdb')!r}), {arguments})", flush=True)
    data_shape, label_shape, rate = time_loading(out / "lmdb", _BATCH_SIZE, _DEMO_WORKER_COUNT)
    print(f"  data   {data_shape}\n  label  {label_shape}\n  {rate:,.0f} samples/s")
    names = "train.json", "centernet.yaml", "openpose.yaml"
    print(_DEMO_NEXT_STEPS.format(*(shlex.quote(str(out / name)) for name in names)))


@app.command("check")
def run_check(
    source: options.Source,
    overrides: options.Overrides = None,
    split: options.Split = None,
    images: options.Images = None,
    masks: options.Masks = None,
    skeleton: options.Skeleton = None,
    workers: options.Workers = None,
) -> None:
    """Read every record, image and mask, and list invalid ones."""
    report = check(
        source, overrides, split=split, images=images, masks=masks, skeleton=skeleton,
        workers=workers,
    )  # fmt: skip
    print(report)
    raise typer.Exit(0 if report.ok else 1)


@app.command("preview")
def run_preview(
    source: options.Source,
    overrides: options.Overrides = None,
    out: Annotated[
        Path, Option("--out", "-o", metavar="FILE", help="A .png, .jpg or .webp.")
    ] = Path("preview.png"),
    samples: Annotated[int, Option(metavar="N", help="The number of random samples.")] = 6,
    index: Annotated[
        list[int] | None, Option(metavar="I", help="Show this sample instead. May be repeated.")
    ] = None,
    seed: options.Seed = 0,
    size: Annotated[int, Option(metavar="PIXELS", help="The longer side of a panel.")] = 256,
    split: options.Split = None,
    images: options.Images = None,
    masks: options.Masks = None,
    skeleton: options.Skeleton = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw samples, their sources and targets on one sheet."""
    sheet = preview(
        source, overrides, samples=index or samples, seed=seed, size=size, split=split,
        images=images, masks=masks, skeleton=skeleton,
    )  # fmt: skip
    save_preview(sheet, out, overwrite=overwrite)
    print(escape_text(f"wrote {out}"))


@app.command("bench")
def run_bench(
    source: options.Source,
    overrides: options.Overrides = None,
    split: options.Split = None,
    workers: Annotated[
        str | None, Option(metavar="N,N,...", help="Worker counts. Default: 0, 1, 2, 4, ... cores.")
    ] = None,
    seconds: Annotated[float, Option(help="The duration of each measurement.")] = 2.0,
    images: options.Images = None,
    masks: options.Masks = None,
    skeleton: options.Skeleton = None,
) -> None:
    """Measure samples per second for several worker counts."""
    worker_counts = _parse_numbers("--workers", workers, int)
    experiment = open_experiment(source, overrides, images=images, masks=masks, skeleton=skeleton)
    if experiment.path is None and "batch_size" not in experiment.get_loader_keywords(split):
        experiment = experiment.with_overrides({"loader.batch_size": _BATCH_SIZE})
    header = [
        f"{experiment.resolve_split(split)}: {experiment.dataset_type(split).__name__}, in batches "
        f"of {experiment.loader_settings(split).batch_size}",
        "workers  samples/s  first batch",
    ]
    for rate in measure_rates(experiment, split, worker_counts, seconds):
        row = f"{rate.workers:7}  {rate.samples_per_second:9,.0f}  {rate.first_batch_seconds:9.2f}"
        print(*header, f"{row} s", sep="\n", flush=True)
        header.clear()  # printed with the first row, so that it does not precede an error


@app.command("evaluate")
def run_evaluate(
    source: options.Source,
    results: Annotated[
        Path, Argument(metavar="RESULTS.json", help="Predictions, in COCO's result format.")
    ],
    overrides: options.Overrides = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="The split. Default: val, or else test.")
    ] = None,
    sigmas: Annotated[
        str | None,
        Option(metavar="S,S,...", help="The OKS constants: one, or one for each joint."),
    ] = None,
    pck_threshold: Annotated[
        float | None,
        Option(help="Default: 0.05 of the box's longer side, or 0.5 of the head size."),
    ] = None,
    protocol: Annotated[ProtocolName, Option(help="The benchmark's rules.")] = "auto",
    nme_joints: Annotated[
        str | None,
        Option(metavar="A,B", help="Normalize NME by their distance. Default: the box."),
    ] = None,
    boxes: Annotated[bool, Option("--boxes", help="Score boxes, not keypoints.")] = False,
    images: options.Images = None,
    masks: options.Masks = None,
    skeleton: options.Skeleton = None,
) -> None:
    """Score predictions: AP, AR, PCK and pixel error."""
    values = _parse_numbers("--sigmas", sigmas, float)
    oks_sigmas = None if values is None else np.squeeze(values)
    experiment = open_experiment(source, overrides, images=images, masks=masks, skeleton=skeleton)
    if split is None:
        split = "test" if "test" in experiment.splits and "val" not in experiment.splits else "val"
    dataset: Any = experiment.dataset(split, cache_dir=None, cache_limit_gb=None)
    keywords: dict[str, Any] = {"pck_threshold": pck_threshold, "kind": "boxes" if boxes else None}
    keywords["nme_joints"] = None if nme_joints is None else nme_joints.split(",")
    print(evaluate(dataset, results, oks_sigmas, protocol=protocol, **keywords))


def _parse_numbers[Number](
    option: str, text: str | None, parse: Callable[[str], Number]
) -> list[Number] | None:
    try:
        return None if text is None else list(map(parse, text.split(",")))
    except ValueError:
        expected = f"comma-separated {parse.__name__} values"
        raise ConfigError(f"{option} must be {expected}; got {text!r:.80}") from None
