"""The data layers of a Caffe net as an experiment."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import ConfigError, escape_text
from ...experiment import Experiment, load_experiment
from ...experiment.keys import FORMAT_VERSION, LAYER_TYPES, get_phase
from ...experiment.tree import ExperimentTree
from ...storage.text.yaml_file import KeyLines, dump_yaml, has_yaml_suffix
from ...tools.output import get_input_paths, resolve_path, stage_file
from ..formats.prototxt.net import read_data_layers
from .layers import LAYERS
from .reader import LayerReader

_HEADER = "# Imported from "

Splits = dict[str, dict[str, Any]]


class ImportedNet(NamedTuple):
    """What `import_prototxt` returns.

    Attributes:
        experiment: the file that was written, loaded.
        notes: what was omitted or needs review. The file starts with them, as comments.

    Example:
        >>> layers = tpd.export_prototxt("demo/lmdb", "net.prototxt")
        >>> tpd.import_prototxt("net.prototxt", "run.yaml").experiment.splits
        ('train',)
    """

    experiment: Experiment
    notes: list[str]


def import_prototxt(
    net: str | Path, out: str | Path, *, root: str | Path | None = None, overwrite: bool = False
) -> ImportedNet:
    """Write the experiment that gives the samples of a Caffe net's data layers.

    Args:
        net: the prototxt that Caffe trains. Its other layers are skipped.
        out: the YAML file to write.
        root (default None): the directory that Caffe ran in. By default, the first that holds a
            layer's source among the working directory, the prototxt's and its parents.
        overwrite (default False): whether to replace an earlier import. No other file is replaced.

    Returns:
        The experiment, with one split for each data layer and phase, and a list of notes.

    Example:
        >>> layers = tpd.export_prototxt("demo/lmdb", "pose.prototxt")
        >>> experiment, notes = tpd.import_prototxt("pose.prototxt", "pose.yaml")
        >>> experiment.settings("train").target_dist
        0.6
    """
    net, out = Path(os.path.expanduser(net)), Path(os.path.expanduser(out))
    if not has_yaml_suffix(out):
        raise ConfigError(f"{out}: an experiment's name ends in .yaml")
    if root is not None and not resolve_path(root).is_dir():
        raise ConfigError(f"root: {root} is not a directory; give the one that Caffe ran in")
    roots = [Path.cwd(), *resolve_path(net).parents] if root is None else [resolve_path(root)]
    layers, notes = read_data_layers(net)
    directory = resolve_path(out.parent)
    splits, lines = _build_splits([LayerReader(layer, roots, directory) for layer in layers], notes)
    # Validated before it is written, so that errors give the prototxt's lines.
    inputs = get_input_paths(Experiment(ExperimentTree(splits, directory, net, lines)))
    comments = escape_text(f"{_HEADER}{net.name}.", *(f"# {note}" for note in notes))
    with stage_file(out, overwrite, inputs, _is_import) as staged:
        staged.write_text(f"{comments}\n{dump_yaml(_build_sections(splits))}", encoding="utf-8")
    return ImportedNet(load_experiment(out), list(map(escape_text, notes)))


def _is_import(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_HEADER)) == _HEADER.encode()


def _build_splits(readers: list[LayerReader], notes: list[str]) -> tuple[Splits, KeyLines]:
    splits: Splits = {}
    lines: KeyLines = {}
    # A layer that needs no stage is the one that Caffe uses by default, and gets the base name.
    for reader in sorted(readers, key=lambda reader: bool(reader.layer.stages)):
        LAYERS[reader.kind].read(reader)
        reader.report_unread()
        notes += reader.notes
        if not reader.layer.phases:
            notes.append(f"{reader.block.get_location()}: skipped a layer that is always excluded")
        for net_phase in reader.layer.phases:
            name = _choose_split_name(reader, net_phase, splits, notes)
            splits[name] = _build_split(reader, name, net_phase)
            lines[name,] = reader.block.line
            for key, line in reader.lines.items():
                lines[(name, "loader", key) if key in reader.loader else (name, key)] = line
    if not splits:
        raise ConfigError(*notes, "no data layer is left; check the exclude rules")
    return splits, lines


def _build_split(reader: LayerReader, name: str, net_phase: str) -> dict[str, Any]:
    layer = LAYERS[reader.kind]
    phases = layer.get_phases(reader.dataset, (reader.block["phase"] or net_phase) == "TRAIN")
    phase = {} if get_phase(name) in phases else {"phase": phases[0]}
    loader = reader.loader | {"shuffle": layer.shuffles, "drop_last": False}
    return {"type": LAYER_TYPES[reader.kind]} | reader.dataset | phase | {"loader": loader}


def _choose_split_name(
    reader: LayerReader, net_phase: str, existing: Splits, notes: list[str]
) -> str:
    """Return the layer's name if it is a valid split name for its phase; else the phase."""
    block = reader.block
    base = net_phase.lower()
    layer_name = block["name"] or ""
    phase = get_phase(layer_name)
    is_compatible = phase is not None and (phase == "train") == (base == "train")
    if (name := layer_name if is_compatible else base) not in existing:
        return name
    words = re.findall(r"[A-Za-z0-9]+", " ".join(reader.layer.stages) or layer_name)
    stem = "_".join([base, *words])[:60]
    candidates = [stem, *(f"{stem}_{i + 2}" for i in range(len(existing)))]
    name = next(candidate for candidate in candidates if candidate not in existing)
    notes.append(f"{block.get_location()}: another {net_phase} layer becomes the split {name}")
    return name


def _build_sections(splits: Splits) -> dict[str, Any]:
    """Move the settings that all splits share to the `dataset` and `loader` sections."""
    loaders = {name: split.pop("loader") for name, split in splits.items()}
    dataset, loader = _extract_common(splits), _extract_common(loaders)
    for name, overrides in loaders.items():
        splits[name] |= {"loader": overrides} if overrides else {}
    return {"version": FORMAT_VERSION, "dataset": dataset, **splits, "loader": loader}


def _extract_common(splits: Splits) -> dict[str, Any]:
    first, *_ = splits.values()
    common = {
        key: value
        for key, value in first.items()
        if key not in ("source", "phase")
        and (key, value) != ("shuffle", True)  # in the shared section it is for training only
        and all(key in split and split[key] == value for split in splits.values())
    }
    for split in splits.values():
        for key in common:
            del split[key]
    return common
