"""Shared steps for converting the settings of one split to a layer's block."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

from ...experiment import Experiment
from ...experiment.keys import get_phase
from ..formats.prototxt.syntax import EnumValue

# These change how samples are made or delivered, not which, so a note is enough.
_RUNTIME_KEYS = ("resample", "cache_dir", "cache_limit_gb", "memory_limit_gb")


class LayerWriter:
    """Collects the layer's `fields`. Settings leave `unwritten` as they are written."""

    def __init__(self, experiment: Experiment, split: str) -> None:
        self.split = split
        self.notes: list[str] = []
        self.errors: list[str] = []
        self.settings: Any = experiment.settings(split)
        self.unwritten = dict(vars(self.settings))
        self.loader = experiment.loader_settings(split)
        self._loader_keywords = experiment.get_loader_keywords(split)
        phase = EnumValue("TRAIN" if get_phase(split) == "train" else "TEST")
        self.rule: dict[str, Any] = {"phase": phase}
        self.fields: dict[str, Any] = {"name": split, "type": "", "top": ["data", "label"]}
        self.fields["include"] = self.rule

    def set_layer_phase(self, phase: str) -> None:
        if phase != self.rule["phase"]:
            self.fields["phase"] = EnumValue(phase)

    def build_data_param(self) -> dict[str, Any]:
        source = self.unwritten.pop("source")
        if source.name == "data.mdb":
            source = source.parent
        elif os.path.isfile(source):
            self.add_error("source", "Caffe opens a directory that contains data.mdb")
        batch_size = self.loader.batch_size
        return {"source": source, "batch_size": batch_size, "backend": EnumValue("LMDB")}

    def pop_settings(self, keys: Iterable[str]) -> dict[str, Any]:
        values = {key: self.unwritten.pop(key) for key in keys}
        return {key: value for key, value in values.items() if value is not None}

    def check_unwritten(self, caffe_values: dict[str, Any]) -> None:
        """A setting without a layer field must equal its default or `caffe_values`."""
        caffe_values = caffe_values | {"phase": self.settings.phase}
        if self.settings.phase != "train":
            caffe_values["augment"] = self.settings.augment  # it is for training only
        for field in dataclasses.fields(self.settings):
            key = field.name
            value = self.unwritten.get(key, field.default)
            if value in (field.default, caffe_values.get(key, field.default)):
                continue
            if key in _RUNTIME_KEYS:
                self.add_note(f"{key}: is omitted; Caffe has no such setting")
            else:
                self.add_error(key, f"found {value!r:.80}, which Caffe's layer does not support")

    def check_loader(self, layer_shuffles: bool) -> None:
        keywords = self._loader_keywords
        for key, value in keywords.items():
            if value and (key == "drop_last" or (key == "shuffle" and not layer_shuffles)):
                self.add_error(f"loader.{key}", "Caffe reads every record, in order")
            elif key not in ("batch_size", "shuffle", "drop_last"):
                self.add_note(f"loader.{key}: is omitted; the layer has no such setting")
        if self.loader.seed:
            self.add_note("seed: is omitted; Caffe's is the solver's random_seed")
        if layer_shuffles and not self.loader.shuffle:
            self.add_note("the layer always shuffles its lines")
        elif self.loader.shuffle and not layer_shuffles and "shuffle" not in keywords:
            self.add_note("Caffe does not shuffle, so shuffle the source itself")

    def add_error(self, key: str, reason: str) -> None:
        self.errors.append(f"{self.split}.{key}: {reason}")

    def add_note(self, text: str) -> None:
        self.notes.append(f"{self.split}: {text}")
