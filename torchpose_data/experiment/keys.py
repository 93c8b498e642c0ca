"""The keys of an experiment, and hints for unknown ones."""

import dataclasses
import re
from typing import Any

from ..annotations.settings import Directories
from ..caffe.datasets.datum import DatumLmdbDataset
from ..caffe.datasets.heatmap import HeatmapDataset
from ..core.errors import suggest_name
from ..core.settings.model import FilePath, get_keys
from ..datasets.base import BaseDataset
from ..datasets.centernet import CenterNetDataset
from ..datasets.cpm import CPMDataset, CPMLmdbDataset, SinglePersonCPMDataset
from ..datasets.instances import InstanceDataset
from ..datasets.settings import AnySource
from ..datasets.top_down import TopDownDataset
from ..loading.settings import LoaderSettings
from ..sources.detections import Boxes

FORMAT_VERSION = 1
DATASETS: dict[str, type[BaseDataset[Any]]] = {
    cls.__name__: cls
    for cls in (
        CPMLmdbDataset,
        CPMDataset,
        SinglePersonCPMDataset,
        HeatmapDataset,
        CenterNetDataset,
        DatumLmdbDataset,
        TopDownDataset,
        InstanceDataset,
    )
}
# The dataset that replaces each Caffe layer type.
LAYER_TYPES = {cls.caffe_layer: name for name, cls in DATASETS.items() if cls.caffe_layer}
PHASES = ("train", "val", "test")
SECTIONS = ("version", "seed", "dataset", "loader")
_SPLIT_NAME = re.compile(rf"({'|'.join(PHASES)})(_\w+)?", re.ASCII)
LOADER_KEYS = tuple(key for key in get_keys(LoaderSettings) if key != "seed")
_DATASET_FIELDS = [f for cls in DATASETS.values() for f in dataclasses.fields(cls.settings_model)]
DATASET_KEYS = ("type", *dict.fromkeys(field.name for field in _DATASET_FIELDS))
PATH_KEYS = frozenset(  # relative to an experiment's file
    field.name
    for field in _DATASET_FIELDS
    if field.type in (FilePath, FilePath | None, AnySource, Directories, Boxes)
)


def get_phase(name: object) -> str | None:
    """Return the phase of a split name, such as `val` for `val_mpii`, or None for other keys."""
    match = _SPLIT_NAME.fullmatch(name) if isinstance(name, str) else None
    return match[1] if match and name not in DATASET_KEYS else None  # `val_fraction` is no split


def get_section_hint(key: object) -> str:
    return _get_placement_hint(key) or suggest_name(key, [*SECTIONS, *PHASES])


def get_type_hint(name: object) -> str:
    by_lower_case = {type_name.lower(): type_name for type_name in DATASETS}
    canonical_name = LAYER_TYPES.get(str(name)) or by_lower_case.get(str(name).lower())
    return suggest_name(canonical_name or name or "", DATASETS)


def get_loader_hint(key: object) -> str:
    return _get_placement_hint(key) or suggest_name(key, LOADER_KEYS)


def get_dataset_hint(key: object, type_name: str) -> str:
    known_keys = ["type", *get_keys(DATASETS[type_name].settings_model)]
    owners = [name for name, cls in DATASETS.items() if key in get_keys(cls.settings_model)]
    if owners:
        return f"it is a setting of {' and '.join(owners)}; here, {suggest_name(key, known_keys)}"
    return _get_placement_hint(key) or suggest_name(key, known_keys)


def _get_placement_hint(key: object) -> str | None:
    name = "batch_size" if key == "batchsize" else key  # DataHeatmap's spelling
    if name in SECTIONS:
        return "it belongs at the top of the experiment"
    if name in LOADER_KEYS:
        return f"write {name} under `loader:`"
    if name in DATASET_KEYS:
        return f"write {name} under `dataset:` or a split"
    return None
