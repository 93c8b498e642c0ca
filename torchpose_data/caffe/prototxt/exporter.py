"""An experiment as the layer blocks of the original Caffe forks."""

import re
from pathlib import Path
from typing import NamedTuple

from ...annotations.detection import is_annotation_source
from ...core.errors import ConfigError, escape_text
from ...core.limits import MAX_CONFIG_BYTES
from ...experiment import Experiment
from ...tools.factory import open_experiment
from ...tools.output import get_input_paths, stage_file
from ..formats.prototxt import schema
from ..formats.prototxt.syntax import dump_prototxt
from .layers import LAYERS
from .writer import LayerWriter

# Only layers named after splits, in this module's formatting.
_OUTPUT_PATTERN = re.compile(rb'(layer \{\r?\n  name: "(train|val|test)\w*"\r?\n(  .*\n)+\}\r?\n)+')


class ExportedLayers(NamedTuple):
    """What `export_prototxt` returns.

    Attributes:
        text: the layers, in prototxt syntax.
        notes: what Caffe will do differently.

    Example:
        >>> "CPMData" in tpd.export_prototxt("demo/lmdb").text
        True
    """

    text: str
    notes: list[str]


def export_prototxt(
    experiment: Experiment | str | Path,
    out: str | Path | None = None,
    *,
    split: str | None = None,
    overwrite: bool = False,
) -> ExportedLayers:
    """Write an experiment as the data layers of the Caffe fork that it reproduces.

    A setting that the original layer lacks, or cannot run with, is a ConfigError.

    Args:
        experiment: an experiment or its file; or an LMDB or a list, read with default settings.
        out (default None): the file to write, if any.
        split (default None): the only split to write. By default, each gets a layer.
        overwrite (default False): whether to replace an earlier output. No other file is replaced.

    Returns:
        The text of the layers, and a list of notes.

    Example:
        >>> text, notes = tpd.export_prototxt("demo/lmdb")
        >>> 'type: "CPMData"' in text
        True
    """
    experiment = open_experiment(experiment)
    names = experiment.splits if split is None else [experiment.resolve_split(split)]
    layers = [_build_layer(experiment, name) for name in names]
    if errors := [line for layer in layers for line in layer.errors]:
        hint = "change these, or write the samples themselves with `torchpose-data export`"
        raise ConfigError(*errors, hint)
    for phase in schema.PHASE:
        _separate_by_stage([layer for layer in layers if layer.rule["phase"] == phase])
    text = dump_prototxt({"layer": [layer.fields for layer in layers]})
    if out is not None:
        with stage_file(out, overwrite, get_input_paths(experiment), _is_export) as staged:
            staged.write_text(text, encoding="utf-8")
    return ExportedLayers(text, [escape_text(note) for layer in layers for note in layer.notes])


def _build_layer(experiment: Experiment, split: str) -> LayerWriter:
    writer = LayerWriter(experiment, split)
    dataset = experiment.dataset_type(split)
    source = writer.settings.source
    if dataset.caffe_layer is None:
        message = f"{dataset.__name__} has no equivalent Caffe layer"
        writer.add_error("type", f"{message}; for CPMData, `torchpose-data build` makes an LMDB")
    elif not isinstance(source, Path) or is_annotation_source(source):
        writer.add_error("source", "Caffe's layer reads one list or LMDB, and no annotation file")
    else:
        layer = LAYERS[dataset.caffe_layer]
        writer.fields["type"] = layer.type
        layer.write(writer)
        no_augmentation = {"scale_min": 1, "scale_max": 1, "shift_max": 0}
        caffe_values = {"color": layer.color, "labels": "caffe", "scale_by": "height"}
        writer.check_unwritten(caffe_values | no_augmentation)
        writer.check_loader(layer.shuffles)
    return writer


def _separate_by_stage(layers: list[LayerWriter]) -> None:
    """Caffe rejects two data layers in one phase, so the first is excluded in later stages."""
    for layer in layers[1:]:
        layer.rule["stage"] = layer.split
        layers[0].rule.setdefault("not_stage", []).append(layer.split)


def _is_export(path: Path) -> bool:
    is_small = path.stat().st_size <= MAX_CONFIG_BYTES
    return is_small and bool(_OUTPUT_PATTERN.fullmatch(path.read_bytes()))
