"""An experiment: the dataset and loader of each split, from a YAML file or a mapping."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from ..annotations.detection import defines_splits, is_annotation_source
from ..annotations.settings import has_holdout, to_list
from ..annotations.split import SharedImagesError, find_shared_images
from ..core.errors import ConfigError, DataError
from ..core.settings.model import get_keys
from ..core.settings.validation import build_settings
from ..datasets.augment.spec import serialize_augment
from ..datasets.base import BaseDataset
from ..datasets.factory import defer_white_level
from ..datasets.pose import PoseDataset
from ..datasets.settings import Settings
from ..loading.loader import Loader
from ..loading.schedule import locate_schedule_errors
from ..loading.settings import LoaderSettings
from ..skeleton.file_format import serialize_skeleton
from ..skeleton.model import Skeleton
from ..storage.text.yaml_file import KeyLines, dump_yaml, parse_yaml, read_yaml
from .keys import (
    DATASETS,
    FORMAT_VERSION,
    LOADER_KEYS,
    PHASES,
    get_dataset_hint,
    get_loader_hint,
    get_phase,
    get_type_hint,
)
from .overrides import Keys, Overrides
from .tree import ExperimentTree

# In the shared `loader` section, these keys apply only to training splits.
_TRAINING_ONLY = ("shuffle", "drop_last", "endless", "schedule")

Origins = dict[str, Keys]  # the key path at which the experiment sets each keyword


class Experiment:
    """The settings of some splits, as `load_experiment` and `experiment_from` return them.

    `split` defaults to `train`, or else to the first split.

    Attributes:
        splits: their names.
        seed: of all their loaders.
        path: the file, if there is one.

    Example:
        >>> next(iter(tpd.load_experiment("demo/openpose.yaml").loader("val"))).data.shape
        torch.Size([16, 3, 96, 128])
    """

    def __init__(self, tree: ExperimentTree, allow_shared_images: bool = False) -> None:
        self._allow_shared_images = allow_shared_images
        self._tree = tree
        self.path = None if tree.file is None else tree.file.absolute()
        self.splits = tree.splits or ("train",)
        for split in self.splits:
            self.settings(split)
            self.seed: int = self.loader_settings(split).seed
            self._validate_schedule(split)

    def __repr__(self) -> str:
        return f"<Experiment{f' {self.path}' if self.path else ''}: {', '.join(self.splits)}>"

    def with_overrides(self, overrides: Overrides) -> "Experiment":
        """Return a copy with `overrides` applied as by `load_experiment`."""
        return Experiment(self._tree.with_overrides(overrides), self._allow_shared_images)

    def with_shared_images(self) -> "Experiment":
        """Return a copy whose `val` may share images with its `train`."""
        return Experiment(self._tree, allow_shared_images=True)

    def resolve_split(self, split: str | None = None) -> str:
        """Validate `split`. An experiment that declares no splits has one for every phase."""
        if split is None:
            return "train" if "train" in self.splits else self.splits[0]
        known = list(dict.fromkeys([*self.splits, *(() if self._tree.declares_splits else PHASES)]))
        if split not in known:
            message = f"no split {split!r:.80}; choose from {', '.join(known)}"
            raise self._tree.make_error((), message)
        return split

    def dataset_type(self, split: str | None = None) -> type[BaseDataset[Any]]:
        return self._get_dataset_keywords(self.resolve_split(split), {})[0]

    def settings(self, split: str | None = None, **overrides: Any) -> Settings:
        """Return the settings of the split's dataset, without opening it."""
        split = self.resolve_split(split)
        dataset_class, keywords, origins = self._get_dataset_keywords(split, overrides)
        with self._locate_errors(split, origins):
            return build_settings(dataset_class.settings_model, **keywords)

    def loader_settings(self, split: str | None = None, **overrides: Any) -> LoaderSettings:
        split = self.resolve_split(split)
        keywords, origins = self._get_loader_keywords(split, overrides)
        keywords.setdefault("shuffle", get_phase(split) == "train")
        keywords.setdefault("seed", self._tree.values.get("seed", 0))
        if "seed" not in overrides:
            origins["seed"] = ("seed",)
        with self._locate_errors(split, origins):
            return build_settings(LoaderSettings, **keywords)

    def get_loader_keywords(self, split: str | None = None) -> dict[str, Any]:
        """Return the loader keywords that the experiment sets explicitly for this split."""
        return self._get_loader_keywords(self.resolve_split(split), {})[0]

    def dataset(self, split: str | None = None, **overrides: Any) -> BaseDataset[Any]:
        """Create a dataset. `overrides` are keywords of its class."""
        split = self.resolve_split(split)
        dataset_class: Any
        dataset_class, keywords, origins = self._get_dataset_keywords(split, overrides)
        follows_training = split != "train" and "train" in self.splits
        with (
            self._locate_errors(split, origins),
            defer_white_level() if follows_training else nullcontext(),
        ):
            dataset = dataset_class(**keywords)
            if get_phase(split) == "val" and not self._allow_shared_images:
                self._validate_held_out(dataset)
        if follows_training and isinstance(dataset, PoseDataset):
            dataset.pictures.follow_training(self._get_training_white_level)
        return dataset

    def loader(self, split: str | None = None, **overrides: Any) -> Loader:
        """Create a loader. `overrides` are keywords of `make_loader` or of the dataset's class."""
        split = self.resolve_split(split)
        loader_overrides = {k: overrides.pop(k) for k in get_keys(LoaderSettings) if k in overrides}
        settings = self.loader_settings(split, **loader_overrides)  # before the data is opened
        return Loader(self.dataset(split, **overrides), settings)

    def as_mapping(self) -> dict[str, Any]:
        """Return the explicit settings and overrides as builtin values, with absolute paths.

        `storage_options` is omitted, as it may hold credentials.
        """
        header = {"version": FORMAT_VERSION, "seed": self.seed}
        values = header | self._tree.values | header
        return parse_yaml(dump_yaml(_to_builtin_values(values, 0)), "the experiment")

    def _validate_schedule(self, split: str) -> None:
        """Check names and values. The loader checks that they are augmentation settings."""
        dataset_class, keywords, _ = self._get_dataset_keywords(split, {})
        origins = self._get_loader_keywords(split, {})[1]
        for epoch, changes in sorted((self.loader_settings(split).schedule or {}).items()):
            keywords |= changes
            with self._locate_errors(split, origins), locate_schedule_errors(epoch):
                build_settings(dataset_class.settings_model, **keywords)

    def _validate_held_out(self, dataset: BaseDataset[Any]) -> None:
        """Raise if `dataset` has images of a training split. An LMDB's images are not compared."""
        val_fraction = getattr(dataset.settings, "val_fraction", None)
        if not isinstance(dataset, PoseDataset) or not dataset.source.images or val_fraction == 0:
            return
        for split in (name for name in self.splits if get_phase(name) == "train"):
            if self.dataset_type(split) is not type(dataset):
                continue  # its targets train another network than the one that `dataset` validates
            source: Any = getattr(dataset.settings, "source", None)
            is_same_source = source == getattr(self.settings(split), "source", None)
            options = getattr(dataset.settings, "storage_options", None)
            is_presplit = all(defines_splits(item, options) for item in to_list(source))
            if is_same_source and not has_holdout(dataset.settings) and is_presplit:
                continue  # a data.yaml defines its splits, which may be equal
            try:
                with warnings.catch_warnings(action="ignore"):
                    training = self.dataset(split, cache_dir=None, cache_limit_gb=None)
            except DataError:
                continue  # a machine that only validates need not have the training data
            images = training.source.images if isinstance(training, PoseDataset) else ()
            if shared := find_shared_images(images, dataset.source.images):
                raise SharedImagesError(
                    f"{len(shared):,} of its {len(dataset.source.images):,} images are also in "
                    f"`{split}`, such as {shared[0]}; use a separate source, or set one "
                    "val_fraction (such as 0.2) for both splits. To allow it, set val_fraction=0 "
                    "or use Experiment.with_shared_images()"
                )

    def _get_training_white_level(self) -> float | None:
        training = self.dataset("train", cache_dir=None, cache_limit_gb=None)
        return training.pictures.white_level if isinstance(training, PoseDataset) else None

    def _get_dataset_keywords(
        self, split: str, overrides: Mapping[str, Any]
    ) -> tuple[type[BaseDataset[Any]], dict[str, Any], Origins]:
        keywords, origins = self._merge_sections([("dataset",), (split,)], overrides)
        if origins.get("loader") == (split, "loader"):
            del keywords["loader"]
        name = keywords.pop("type", None)
        if not isinstance(name, str) or name not in DATASETS:
            actual = "missing" if name is None else f"no dataset {name!r:.80}"
            keys = origins.get("type", ("dataset", "type"))
            raise self._tree.make_error(keys, f"{actual}; {get_type_hint(name)}")
        known = get_keys(DATASETS[name].settings_model)
        for key in keywords:
            if key not in known:
                message = f"{name} has no such setting; {get_dataset_hint(key, name)}"
                if key in origins:
                    raise self._tree.make_error(origins[key], message)
                raise ConfigError(f"{key}: {message}")
        keywords.setdefault("phase", get_phase(split))
        # A split's own `phase` says how its images are prepared, not which they are.
        holds_out = keywords.get("val_fraction") or keywords.get("val_images") is not None
        overrides_phase = keywords["phase"] != get_phase(split) and not holds_out
        source, options = keywords.get("source"), keywords.get("storage_options")
        if overrides_phase and "split" in known and defines_splits(source, options):
            keywords.setdefault("split", get_phase(split))
        return DATASETS[name], keywords, origins

    def _get_loader_keywords(
        self, split: str, overrides: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Origins]:
        keywords, origins = self._merge_sections([("loader",), (split, "loader")], overrides)
        for key in origins:
            if key not in LOADER_KEYS:
                message = f"no such setting; {get_loader_hint(key)}"
                raise self._tree.make_error(origins[key], message)
        if get_phase(split) != "train" and "train" in map(get_phase, self.splits):
            shared = [key for key in _TRAINING_ONLY if origins.get(key) == ("loader", key)]
            keywords = {key: value for key, value in keywords.items() if key not in shared}
        return keywords, origins

    def _merge_sections(
        self, sections: list[Keys], overrides: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Origins]:
        keywords: dict[str, Any] = {}
        origins: Origins = {}
        for section in sections:
            values = self._tree.values
            for key in section:
                values = values.get(key, {})
            keywords |= values
            origins |= {key: (*section, key) for key in values}
        return keywords | {**overrides}, {k: v for k, v in origins.items() if k not in overrides}

    @contextmanager
    def _locate_errors(self, split: str, origins: Origins) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            lines = (self._add_location(line, split, origins) for line in str(error).splitlines())
            raise type(error)(*lines) from None

    def _add_location(self, message: str, split: str, origins: Origins) -> str:
        """Prefix a validation error with the location of the first explicit key it mentions."""
        key, _, detail = message.partition(": ")
        if key in origins or detail.startswith("missing"):
            return str(self._tree.make_error(origins.get(key, (split, key)), detail))
        keys = next(filter(None, map(origins.get, re.findall(r"\w+", message))), (split,))
        return f"{self._tree.format_location(keys)}{split}: {message}"


def load_experiment(path: str | Path, overrides: Overrides = None) -> Experiment:
    """Read and validate an experiment, without opening its data.

    Args:
        path: the YAML file. Paths in it are relative to its directory.
        overrides: `{"train.source": "lmdb"}` or `["train.source=lmdb"]`. Their paths are
            relative to the working directory. Default: none.

    Returns:
        An `Experiment`, which creates the dataset and the loader of each split.

    Example:
        >>> tpd.load_experiment("demo/openpose.yaml", ["batch_size=4"]).splits
        ('train', 'val')
    """
    path = Path(os.path.expanduser(path))
    lines: KeyLines = {}
    content = read_yaml(path, lines)
    if is_annotation_source(path) and isinstance(content, dict) and "dataset" not in content:
        description = "a YOLO data.yaml" if defines_splits(path) else "annotations"
        raise ConfigError(
            f"{path}: is {description}, not an experiment; name it as an experiment's `source`"
        )
    tree = ExperimentTree(content, path.parent, path, lines)
    return Experiment(tree.with_overrides(overrides))


def experiment_from(
    mapping: Mapping[str, Any], folder: str | Path = ".", overrides: Overrides = None
) -> Experiment:
    """Create an experiment from the content of its YAML file.

    Args:
        mapping: builtin values, or Hydra's, under `dataset`, `loader`, `seed` and the splits.
        folder: the base of its relative paths. Default: the working directory.
        overrides: `{"train.source": "lmdb"}` or `["train.source=lmdb"]`. Their paths are
            relative to the working directory. Default: none.

    Returns:
        An `Experiment`, which creates the dataset and the loader of each split.

    Example:
        >>> tpd.experiment_from({"train": {"type": "CPMDataset", "source": "demo/val.json"}})
        <Experiment: train>
    """
    return Experiment(ExperimentTree(mapping, folder).with_overrides(overrides))


def _to_builtin_values(value: Any, depth: int) -> Any:
    """Serialize the dtypes, devices, skeletons and pipelines that overrides may contain."""
    if isinstance(value, torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    if isinstance(value, Skeleton):
        return serialize_skeleton(value)
    if depth > 4 or not isinstance(value, Mapping):  # 4 is an entry of a split's schedule
        return value
    converted = {key: _to_builtin_values(item, depth + 1) for key, item in value.items()}
    converted.pop("storage_options", None)
    if value.get("augment") is not None:
        converted["augment"] = serialize_augment(value["augment"])
        if converted["augment"] is None:
            raise ConfigError("augment: contains custom code, which cannot be written as YAML")
    return converted
