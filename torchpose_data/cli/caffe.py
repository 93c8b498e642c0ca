"""The commands that read or write Caffe's formats."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer
from typer import Argument, Option

from ..caffe.build import build_lmdb
from ..caffe.export import export
from ..caffe.means import compute_mean
from ..caffe.prototxt import export_prototxt, import_prototxt
from ..core.errors import ConfigError, escape_text
from ..storage.text.yaml_file import parse_yaml
from ..tools.factory import open_experiment
from . import options

app = typer.Typer()

_PER_SOURCE = "Once for all sources, or once for each, with - for the default."


@app.command("build")
def run_build(
    context: typer.Context,
    paths: Annotated[
        list[str],
        Argument(metavar="ANNOTATIONS... OUT", help="Files or projects, then the LMDB directory."),
    ],
    images: Annotated[
        list[str] | None, Option(metavar="DIR", help=f"The base of image names. {_PER_SOURCE}")
    ] = None,
    masks: Annotated[
        list[str] | None, Option(metavar="DIR", help=f"The masks of OpenPose JSON. {_PER_SOURCE}")
    ] = None,
    split: Annotated[
        list[str] | None, Option(metavar="NAME", help=f"The split of a data.yaml. {_PER_SOURCE}")
    ] = None,
    storage_options: Annotated[
        str, Option(metavar="YAML", help="Keywords for fsspec, such as '{anon: true}'.")
    ] = "",
    skeleton: options.Skeleton = None,
    min_joints: Annotated[int | None, Option(help="Labelled joints that a sample needs.")] = None,
    min_area: Annotated[float | None, Option(help="Area in pixels that a sample needs.")] = None,
    min_separation: Annotated[
        float | None, Option(help="Distance from an earlier sample, in that one's box sides.")
    ] = None,
    exif: Annotated[bool, Option(help="Apply the EXIF orientation of images.")] = True,
    shuffle: Annotated[bool, Option(help="Write the records in a random order.")] = True,
    seed: options.Seed = 0,
    validation: Annotated[
        Literal["include", "exclude", "only"] | None,
        Option(help="The handling of records marked isValidation. [default: hold them out]"),
    ] = None,
    val_fraction: Annotated[
        float | None, Option(metavar="FRACTION", help="Hold out this fraction of the images.")
    ] = None,
    val_images: Annotated[
        Path | None, Option(metavar="FILE", help="Hold out the images that it lists, one a line.")
    ] = None,
    val_group: Annotated[
        Literal["auto", "image", "video"], Option(help="What --val-fraction keeps in one split.")
    ] = "auto",
    phase: Annotated[Literal["train", "val", "test"], Option(help="The split to write.")] = "train",
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a joint. May be repeated.")
    ] = None,
    source_weights: Annotated[
        list[float] | None, Option(metavar="WEIGHT", help="A source's weight. Once for each.")
    ] = None,
    white_level: Annotated[
        float | None, Option(help="The value that is white in 16-bit and float images.")
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Write only N records.")] = None,
    workers: options.Workers = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Build OpenPose's LMDB from annotations and images."""
    sources = paths[:-1]
    out = Path(paths[-1])
    if not sources:
        raise ConfigError(f"expected the annotations, then the output directory; got only {out}")
    _validate_output_argument(out)
    for pair in rename or ():
        if "=" not in pair:
            raise ConfigError(f"--rename must be OLD=NEW, such as snout=nose; got {pair!r}")
    settings = {key: value for key, value in context.params.items() if key != "paths"}
    settings |= {key: _parse_per_source(settings[key]) for key in ("images", "masks", "split")}
    settings["rename"] = dict(pair.split("=", 1) for pair in rename or ())
    settings["source_weights"] = source_weights or None
    settings["storage_options"] = parse_yaml(storage_options, "--storage-options")
    print(build_lmdb(sources, out=out, **settings))


@app.command("import-prototxt")
def run_import_prototxt(
    net: Annotated[Path, Argument(metavar="NET.prototxt", help="The net that Caffe trains.")],
    out: Annotated[Path, Argument(metavar="OUT.yaml", help="The experiment to write.")],
    root: Annotated[
        Path | None, Option(metavar="DIR", help="Caffe's working directory. Default: detected.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Convert a Caffe net's data layers to an experiment."""
    experiment, notes = import_prototxt(net, out, root=root, overwrite=overwrite)
    _print_notes(notes)
    splits = (f"{split} ({experiment.dataset_type(split).__name__})" for split in experiment.splits)
    typer.echo(escape_text(f"wrote {out}: {', '.join(splits)}"))


@app.command("export-prototxt")
def run_export_prototxt(
    source: options.Source,
    out: Annotated[Path, Argument(metavar="OUT.prototxt", help="The file to write; - prints it.")],
    overrides: options.Overrides = None,
    split: options.Split = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write an experiment as the original Caffe data layers."""
    _validate_output_argument(out)
    path = None if str(out) == "-" else out
    experiment = open_experiment(source, overrides)
    text, notes = export_prototxt(experiment, path, split=split, overwrite=overwrite)
    _print_notes(notes)
    if path is None:
        typer.echo(text.encode(), nl=False)  # Caffe reads UTF-8, whatever the console's encoding
    else:
        typer.echo(escape_text(f"wrote {out}"))


@app.command("export")
def run_export(
    source: options.Source,
    out: Annotated[Path, Argument(metavar="OUT", help="The output directory.")],
    overrides: options.Overrides = None,
    format: Annotated[
        Literal["hdf5", "lmdb", "binaryproto"],
        Option(help="For an HDF5Data layer, for Data layers, or for pycaffe."),
    ] = "hdf5",
    samples: Annotated[
        int | None, Option(metavar="N", help="The sample count.  [default: one epoch]")
    ] = None,
    split: options.Split = None,
    gzip: Annotated[bool, Option("--gzip", help="Compress the HDF5 files.")] = False,
    caffe_path: Annotated[
        Path | None, Option(metavar="DIR", help="Caffe's path to OUT, if it is moved or mounted.")
    ] = None,
    images: options.Images = None,
    masks: options.Masks = None,
    skeleton: options.Skeleton = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write samples as blobs that stock Caffe reads."""
    _validate_output_argument(out)
    experiment = open_experiment(source, overrides, images=images, masks=masks, skeleton=skeleton)
    report = export(
        experiment, out, format=format, samples=samples, split=split, gzip=gzip,
        caffe_path=caffe_path, overwrite=overwrite,
    )  # fmt: skip
    print(report)


@app.command("mean")
def run_mean(
    source: options.Source,
    out: Annotated[Path, Argument(metavar="OUT", help="The .binaryproto file to write.")],
    overrides: options.Overrides = None,
    split: options.Split = None,
    images: options.Images = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write the mean file of a Caffe LMDB or DataHeatmap list."""
    _validate_output_argument(out)
    experiment = open_experiment(source, overrides, images=images)
    mean = compute_mean(experiment, out, split=split, overwrite=overwrite)
    if isinstance(mean, np.ndarray):
        channels = ", ".join(f"{value:.6g}" for value in mean.mean(axis=(1, 2), dtype=float))
        summary = f"{' x '.join(map(str, mean.shape))}, for mean_file; mean_value: [{channels}]"
    else:
        summary = f"the means of videos 1 to {len(mean)}, for meanfile"
    print(escape_text(f"{out}: {summary}"))


def _validate_output_argument(out: Path) -> None:
    """If OUT is omitted, the first KEY=VALUE is parsed as OUT."""
    if re.match(r"[\w.]+=", str(out)):
        raise ConfigError(
            f"{out} looks like a setting, but is in the position of OUT; see --help for the "
            "argument order. To write to that name, use its absolute path"
        )


def _parse_per_source(values: list[str] | None) -> Any:
    return [None if value == "-" else value for value in values or ["-"]]


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        typer.echo(escape_text(f"note: {note}"), err=True)
