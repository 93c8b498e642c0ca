"""Open a command's SOURCE argument as an experiment, or as the datasets of its splits."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from ..annotations.detection import has_validation_split, is_annotation_source
from ..annotations.model import Annotations
from ..annotations.settings import AnnotationsLike, has_holdout, to_list
from ..annotations.split import SharedImagesError
from ..core.errors import ConfigError
from ..core.settings.model import get_keys
from ..datasets.base import BaseDataset
from ..experiment import Experiment, experiment_from, load_experiment
from ..experiment.overrides import Overrides
from ..experiment.tree import ExperimentTree
from ..skeleton.model import Skeleton
from ..storage.factory import is_url
from .detection import SOURCE_HINT, infer_dataset_settings, is_experiment_file

# Tools must read the original files, and a single pass gains nothing from a cache.
UNCACHED: dict[str, Any] = {"cache_dir": None, "cache_limit_gb": None, "memory_limit_gb": 0}


def open_experiment(
    source: AnnotationsLike | Experiment,
    overrides: Overrides = (),
    *,
    images: str | Path | None = None,
    masks: str | Path | None = None,
    skeleton: str | Path | Skeleton | Mapping[str, Any] | None = None,
) -> Experiment:
    """Load `source` as an experiment, or create one with default settings that reads it.

    The second kind lists only `train` among its splits, but opens as `val` and `test` too.
    `images`, `masks` and `skeleton` are set in every split whose dataset has such a setting.
    """
    if isinstance(source, Experiment):
        experiment = source.with_overrides(overrides)
    else:
        sources = list(map(_normalize_source, to_list(source) or [source]))
        paths = [path for path in sources if isinstance(path, Path)]
        if len(sources) == len(paths) == 1 and is_experiment_file(paths[0]):
            experiment = load_experiment(paths[0], overrides)
        else:
            experiment = _make_default_experiment(sources, overrides)
    for key, value in {"images": images, "masks": masks, "skeleton": skeleton}.items():
        if value is not None:
            keys = _get_option_keys(experiment, key)
            experiment = experiment.with_overrides(dict.fromkeys(keys, value))
    return experiment


def _normalize_source(source: object) -> Path | str | Annotations:
    if isinstance(source, str | os.PathLike):
        return str(source) if is_url(source) else Path(os.path.expanduser(source))
    if isinstance(source, Annotations):
        return source
    raise ConfigError(f"source is no path or experiment; got {source!r:.200}; {SOURCE_HINT}")


def _make_default_experiment(sources: list[Any], overrides: Overrides) -> Experiment:
    overrides = overrides if isinstance(overrides, Mapping | str) else list(overrides or ())
    explicit = ExperimentTree({}, ".").with_overrides(overrides).values["dataset"]
    source = sources if len(sources) > 1 else sources[0]
    dataset = infer_dataset_settings(
        sources[0], explicit.get("type"), explicit.get("storage_options")
    )
    dataset["source"] = source
    return experiment_from({"dataset": dataset}, ".", overrides).with_shared_images()


def get_split_factories(
    source: AnnotationsLike | Experiment | BaseDataset[Any],
    overrides: Overrides,
    split: str | None,
    **paths: Any,
) -> dict[str, Callable[[], BaseDataset[Any]]]:
    """Map each split, or only `split`, to a function that opens it. The default split is first."""
    if isinstance(source, BaseDataset):
        for key, value in {"overrides": overrides, "split": split, **paths}.items():
            if value:
                raise ConfigError(f"{key}: cannot change a dataset instance; omit it")
        return {source.settings.phase: lambda: source}
    if isinstance(source, Dataset):
        raise ConfigError(f"source is a {type(source).__name__}; pass the dataset that it wraps")
    experiment = open_experiment(source, overrides, **paths)

    def open_uncached(name: str, **settings: Any) -> BaseDataset[Any]:
        """Inspecting a split is allowed even if it has training images, which `check` reports."""
        open_split = partial(experiment.with_shared_images().dataset, name, **UNCACHED, **settings)
        try:
            return open_split()
        except SharedImagesError:
            return open_split(val_fraction=0)

    implicit: dict[str, Any] = {}  # not a data.yaml's `test`, which often has no labels
    if split in (None, "val") and _has_implicit_validation(experiment, source):
        holds_out = has_holdout(experiment.settings())
        implicit["val"] = partial(open_uncached, "train" if holds_out else "val", phase="val")
        if split:
            return implicit
    names = [experiment.resolve_split(split), *(experiment.splits if split is None else ())]
    return {name: partial(open_uncached, name) for name in names} | implicit


def _has_implicit_validation(experiment: Experiment, source: object) -> bool:
    """Whether the training split's own source contains validation images too."""
    if list(experiment.splits) != ["train"]:
        return False
    settings = experiment.settings()
    if has_holdout(settings):
        return True
    is_bare = experiment.path is None and not isinstance(source, Experiment)
    follows_phase = getattr(settings, "split", "") is None
    options = getattr(settings, "storage_options", None)
    has_splits = (has_validation_split(item, options) for item in to_list(settings.source))
    return is_bare and follows_phase and all(has_splits)


def _get_option_keys(experiment: Experiment, key: str) -> list[str]:
    """Return the dotted keys that the option `key` sets."""
    names = {}
    for split in experiment.splits:
        settings = experiment.settings(split)
        known_keys = get_keys(settings)
        is_list = "root_img_dir" in known_keys and not is_annotation_source(settings.source)
        name = "root_img_dir" if key == "images" and is_list else key
        names[split] = name if name in known_keys else None
    if not any(names.values()):
        dataset_class = experiment.dataset_type()
        raise ConfigError(f"{key}: {dataset_class.__name__} has no such setting; omit it")
    if len(set(names.values())) == 1:
        return [f"dataset.{name}"]
    return [f"{split}.{name}" for split, name in names.items() if name]
