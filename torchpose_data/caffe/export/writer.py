"""Writing an experiment's samples as files that stock Caffe reads."""

import json
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from math import prod
from pathlib import Path
from typing import Annotated, Any

import msgspec
from pydantic import Field
from torch.utils.data import Dataset

from ...core.errors import ConfigError, escape_text
from ...core.settings.model import FilePath, settings_model
from ...core.settings.validation import build_settings
from ...experiment import Experiment
from ...loading.dataset import PlannedDataset
from ...loading.loader import make_loader
from ...loading.settings import LoaderSettings
from ...loading.wrappers import find_datasets
from ...storage.text.yaml_file import dump_yaml
from ...tools.factory import open_experiment
from ...tools.output import (
    find_paths,
    get_input_paths,
    resolve_path,
    stage_directory,
    validate_replaceable,
)
from ...tools.progress import format_size, show_progress
from ...version import __version__
from ..formats.exports import STORES
from ..formats.exports.store import (
    DATA_LAYER_FILE,
    MANIFEST_FILE,
    Blobs,
    ExportFormat,
    Manifest,
    Shape,
    Store,
    pad_channels,
)
from .blobs import split_batch, split_meta, unwrap_dataset

_EXPERIMENT_FILE = "experiment.yaml"
_META_FILE = "meta.jsonl"
_SIZE_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class ExportReport:
    """What `export` returns. Printing it gives a summary.

    Attributes:
        path: the directory that was written.
        manifest: its `format`, `samples`, `batch_size` and `seed`, and as `tops` the shape of one
            sample of each blob.
        size: of all its files, in bytes.

    Example:
        >>> tpd.export("demo/openpose.yaml", "blobs", samples=2, show=False).manifest.samples
        2
    """

    path: Path
    manifest: Manifest
    size: int

    def __str__(self) -> str:
        manifest = self.manifest
        lines = [
            f"{self.path}: {manifest.samples:,} samples of {manifest.split} as {manifest.format}, "
            f"{format_size(self.size)}"
        ]
        lines += [
            f"  {top}: {' x '.join(map(str, (manifest.batch_size, *shape)))}"
            for top, shape in manifest.tops.items()
        ]
        if (self.path / DATA_LAYER_FILE).exists():
            lines.append(f"put {self.path / DATA_LAYER_FILE} in place of the net's data layer")
        return escape_text(*lines)


@settings_model
class _Options:
    out: FilePath
    format: ExportFormat
    samples: Annotated[int, Field(ge=1)] | None
    gzip: bool
    caffe_path: FilePath | None

    def __post_init__(self) -> None:
        if self.gzip and self.format != "hdf5":
            raise ConfigError(f"gzip: Caffe cannot read compressed {self.format}; use hdf5")
        if self.caffe_path and self.format == "binaryproto":
            raise ConfigError("caffe_path: a binaryproto export holds no paths; omit it")


def export(
    experiment: str | Path | Experiment | Dataset[Any],
    out: str | Path,
    *,
    format: ExportFormat = "hdf5",
    samples: int | None = None,
    split: str | None = None,
    gzip: bool = False,
    caffe_path: str | Path | None = None,
    overwrite: bool = False,
    show: bool = True,
    **loader: Any,
) -> ExportReport:
    """Write a loader's samples as float32 blobs that stock Caffe reads.

    Args:
        experiment: an experiment or its file; a dataset; or an LMDB, annotations or a list,
            which is read with default settings.
        out: the directory to write.
        format (default "hdf5"): "hdf5", "lmdb" or "binaryproto".
        samples (default None): how many, continuing into later epochs. By default, one epoch.
        split (default None): the experiment's split. By default `train`, or else the first.
        gzip (default False): whether to compress HDF5 files.
        caffe_path (default None): where Caffe will find `out`, if it is to be moved or mounted.
        overwrite (default False): whether to replace an earlier export. Nothing else is replaced.
        show (default True): whether to state the size and show progress, on stderr.
        **loader: keywords of `make_loader`, such as `batch_size` and `seed`.

    Returns:
        An `ExportReport`, with the directory, its size and the shape of each top.

    Example:
        >>> dataset = tpd.CPMLmdbDataset("demo/lmdb", crop_size=64)
        >>> tpd.export(dataset, "blobs", samples=20, batch_size=10).manifest.tops
        {'data': (6, 64, 64), 'label': (114, 8, 8)}
    """
    options = build_settings(
        _Options, out=out, format=format, samples=samples, gzip=gzip, caffe_path=caffe_path
    )
    out = resolve_path(out)
    final_directory = _get_caffe_directory(options)
    settings = build_settings(LoaderSettings, **loader)
    experiment_yaml = None  # a dataset object may hold code, so it has none
    if isinstance(experiment, Dataset):
        if split is not None:
            raise ConfigError("split: a dataset has no splits; omit it")
        split = unwrap_dataset(experiment).settings.phase
        inputs = find_paths([vars(dataset.settings) for dataset in find_datasets(experiment)])
        loader_factory = partial(make_loader, experiment, **loader)
    else:
        experiment = open_experiment(experiment)
        split = experiment.resolve_split(split)
        section = "loader" if split not in experiment.splits else f"{split}.loader"
        overrides = {key if key == "seed" else f"{section}.{key}": loader[key] for key in loader}
        experiment = experiment.with_overrides(overrides)
        settings = experiment.loader_settings(split)
        inputs = get_input_paths(experiment)
        loader_factory = partial(experiment.loader, split)
        experiment_yaml = dump_yaml(experiment.as_mapping())
    validate_replaceable(out, overwrite, inputs, MANIFEST_FILE)  # before the data is opened
    _validate_loader_settings(settings)
    # Endless, so that a batch continues into the next epoch, as Caffe's do.
    # Every device gives the same values as "cpu", so no GPU is needed.
    endless_loader = loader_factory(
        endless=True, world_size=1, device=settings.device and "cpu", channels_last=False,
        pin_memory=False, persistent_workers=False, renderer="cpu",
    )  # fmt: skip
    dataset = unwrap_dataset(endless_loader.dataset)
    channel_count = dataset.caffe_channels()
    batch_size = settings.batch_size
    epoch_size = len(endless_loader.dataset)
    samples = options.samples or epoch_size - settings.drop_last * (epoch_size % batch_size)
    _validate_limits(dataset, options.format, samples, batch_size)
    store_type = STORES[options.format]
    batches = _load_batches(endless_loader)
    with closing(batches):  # the workers start first, so that they do not inherit the lock on `out`
        first_blobs, first_meta = next(batches)
        tops = _get_shapes(first_blobs, channel_count)
        sample_bytes = 4 * sum(map(prod, tops.values()))
        manifest = Manifest(
            release=__version__, format=options.format, gzip=options.gzip, split=split, tops=tops,
            dataset=type(dataset).__name__, seed=settings.seed, samples=samples,
            batch_size=batch_size,
            samples_per_file=store_type.get_samples_per_file(samples, batch_size, sample_bytes),
        )  # fmt: skip
        with stage_directory(
            out, overwrite=overwrite, expected_bytes=_estimate_size(manifest, first_blobs),
            inputs=inputs, marker=MANIFEST_FILE, show=show,
        ) as directory:  # fmt: skip
            store = store_type(directory, manifest)
            all_batches = chain([(first_blobs, first_meta)], batches)
            blobs = _iterate_blobs(all_batches, store, channel_count, show)
            # The workers end before the output is cleaned up, since torch's signal handler
            # raises in whatever code is running when one of them dies.
            with closing(batches), closing(blobs):
                store.write(blobs)
            store.write_caffe_files(final_directory)
            if experiment_yaml:
                (directory / _EXPERIMENT_FILE).write_text(experiment_yaml, encoding="utf-8")
            manifest_yaml = dump_yaml(msgspec.to_builtins(manifest))
            (directory / MANIFEST_FILE).write_text(manifest_yaml, encoding="utf-8")
    files = (path for path in out.rglob("*") if path.is_file())
    return ExportReport(out, manifest, sum(path.stat().st_size for path in files))


def _get_caffe_directory(options: _Options) -> Path:
    """Return the resolved path or, if Caffe cannot read that, the unresolved one."""
    output = Path(options.out)
    choices = [Path(options.caffe_path)] if options.caffe_path else [resolve_path(output), output]
    for directory in choices:
        if not (reason := STORES[options.format].check_path(directory)):
            return directory
    raise ConfigError(
        f"{choices[-1]}: {reason}; use a path without spaces (a symbolic link works), "
        "or use --format lmdb"
    )


def _validate_limits(
    dataset: PlannedDataset[Any], format: ExportFormat, samples: int, batch_size: int
) -> None:
    """Runs before a batch is loaded, which might not fit in memory."""
    store = STORES[format]
    if samples > store.max_samples:
        raise ConfigError(
            f"samples: got {samples:,}; one {format} export holds at most {store.max_samples:,}"
        )
    (data, *labels), _ = split_meta(dataset.replay(0))
    data_size = (dataset.caffe_channels() or len(data)) * data[0].numel()
    value_count = batch_size * max([data_size, *(top.numel() for top in labels)])
    if value_count > store.max_batch_values:
        raise ConfigError(
            f"batch_size: {batch_size:,} samples make a blob of {value_count:,} values, above "
            f"the limit of {store.max_batch_values:,}; reduce it"
        )


def _estimate_size(manifest: Manifest, batch: Blobs) -> int:
    """Compressed samples differ in size, so several are measured."""
    store = STORES[manifest.format]
    count = min(manifest.batch_size, _SIZE_SAMPLE_COUNT) if manifest.gzip else 1
    blobs = {top: blob[:count] for top, blob in batch.items()}
    blobs["data"] = pad_channels(blobs["data"], manifest.tops["data"][0])
    sizes = (store.estimate_bytes(value, manifest) for blob in blobs.values() for value in blob)
    return int(sum(sizes) / count * manifest.samples)


def _load_batches(loader: Iterable[Any]) -> Generator[tuple[Blobs, Any], None, None]:
    """Closing this generator stops the workers, even while a traceback refers to it."""
    yield from map(split_batch, loader)


def _get_shapes(blobs: Blobs, channel_count: int | None) -> dict[str, Shape]:
    """Return the shapes of one sample, including the zero channels of `data`."""
    shapes = {top: values.shape[1:] for top, values in blobs.items()}
    return shapes | {"data": (channel_count or shapes["data"][0], *shapes["data"][1:])}


def _iterate_blobs(
    batches: Iterator[tuple[Blobs, Any]], store: Store, channel_count: int | None, show: bool
) -> Generator[Blobs, None, None]:
    """Yield the manifest's samples from endless `batches`, and write their meta."""
    manifest = store.manifest
    with _capture_interrupts() as interrupts:
        for start in show_progress(range(manifest.samples), manifest.samples, "samples", show):
            if start % manifest.batch_size:
                continue
            if interrupts:
                raise interrupts[0]
            blobs, meta = next(batches)
            _validate_shapes(_get_shapes(blobs, channel_count), manifest, start)
            remaining_count = manifest.samples - start
            if meta:
                _append_meta(store.directory / _META_FILE, meta, remaining_count)
            yield {top: values[:remaining_count] for top, values in blobs.items()}


@contextmanager
def _capture_interrupts() -> Iterator[list[BaseException]]:
    """Collect each Ctrl-C or SIGTERM that is raised in a finalizer, where Python ignores it."""
    captured: list[BaseException] = []
    previous_hook = sys.unraisablehook

    def capture_interrupt(event: Any) -> None:
        if isinstance(event.exc_value, KeyboardInterrupt | SystemExit):
            captured.append(event.exc_value)
        else:
            previous_hook(event)

    sys.unraisablehook = capture_interrupt
    try:
        yield captured
    finally:
        sys.unraisablehook = previous_hook


def _validate_loader_settings(settings: LoaderSettings) -> None:
    if settings.dtype not in (None, "float32"):
        raise ConfigError(
            f"dtype: got {settings.dtype}, but Caffe's blobs are float32; add dtype=float32"
        )
    if settings.collate_fn is not None:
        raise ConfigError("collate_fn: an export holds the dataset's own fields; omit it")
    if (settings.world_size or 1) > 1:
        raise ConfigError(
            f"world_size: got {settings.world_size}, but an export is one stream, which Caffe "
            "shares among its GPUs; omit rank and world_size"
        )


def _validate_shapes(shapes: dict[str, Shape], manifest: Manifest, sample_index: int) -> None:
    for top, shape in shapes.items():
        if not manifest.allows_shape(top, shape):
            raise ConfigError(
                f"`{top}` is {shape} in sample {sample_index:,} and {manifest.tops[top]} in "
                "the first; set a crop size or phase=val, or export samples of different sizes "
                "as lmdb or binaryproto with batch_size=1"
            )


def _append_meta(path: Path, meta: Any, max_count: int) -> None:
    columns = (column if isinstance(column, list) else column.tolist() for column in meta)
    with open(path, "a", encoding="utf-8") as file:
        for row in islice(zip(*columns, strict=True), max_count):
            print(json.dumps(dict(zip(meta._fields, row, strict=True))), file=file)
