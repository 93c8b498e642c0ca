"""An experiment's nested values, with absolute paths and the source location of each key."""

import copy
import os
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError, suggest_name
from ..core.limits import MAX_PATH_CHARACTERS, MAX_SPLITS
from ..core.settings.validation import to_builtin_containers
from ..skeleton.presets import PRESETS
from ..storage.factory import is_url
from ..storage.text.yaml_file import KeyLines
from .keys import (
    DATASET_KEYS,
    FORMAT_VERSION,
    LOADER_KEYS,
    PATH_KEYS,
    PHASES,
    SECTIONS,
    get_phase,
    get_section_hint,
)
from .overrides import Keys, Overrides, parse_overrides

# A list of `val_images` holds names, so only a single value is a path.
_FILE_KEYS = (*PATH_KEYS, "skeleton", "val_images")


class ExperimentTree:
    """`values` has a mapping for `dataset`, `loader` and each split. Copies share its parts.

    Args:
        directory: the base of the relative paths in `mapping`.
        file, lines: the origin of `mapping`, for error messages.
    """

    def __init__(
        self,
        mapping: object,
        directory: str | Path,
        file: Path | None = None,
        lines: KeyLines | None = None,
    ) -> None:
        mapping = to_builtin_containers(mapping)
        self.file = file
        self._lines = lines or {}
        self._overridden_keys: list[Keys] = []
        self.values: dict[str, Any] = {"dataset": {}, "loader": {}}
        if not isinstance(mapping, Mapping):
            example = "`dataset: {type: CPMLmdbDataset}` and `train: {source: lmdb}`"
            actual = "is empty" if mapping is None else f"is {mapping!r:.80}"
            raise self.make_error((), f"the experiment {actual}; write at least {example}")
        self._validate_version(mapping.get("version", FORMAT_VERSION))
        if len(mapping) > MAX_SPLITS + len(SECTIONS):
            raise self.make_error(
                (), f"the experiment has more than {MAX_SPLITS} splits, the limit"
            )
        for name, value in mapping.items():
            for keys, leaf in self._flatten((name,), value):
                section = reduce(getitem, keys[:-1], self.values)
                section[keys[-1]] = (
                    {} if _is_section(keys) else _resolve_paths(keys, leaf, Path(directory))
                )
        self.declares_splits = bool(self.splits)

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(filter(get_phase, self.values))

    def with_overrides(self, overrides: Overrides) -> "ExperimentTree":
        """Return a copy with `overrides`, whose paths are relative to the working directory."""
        tree = copy.copy(self)
        tree._overridden_keys = list(self._overridden_keys)
        for keys, value in parse_overrides(overrides):
            tree._apply_override(keys, value)
        return tree

    def make_error(self, keys: Keys, message: str) -> ConfigError:
        """Prefix `message` with the file, line and dotted name of `keys`."""
        name = ".".join(f"{key!s:.80}" for key in keys)
        return ConfigError(self.format_location(keys) + (f"{name}: {message}" if keys else message))

    def format_location(self, keys: Keys) -> str:
        if any(keys[: len(changed)] == changed for changed in self._overridden_keys):
            return "override " if self.file is None else f"{self.file}, override "
        candidates = (self._lines.get(keys[:count]) for count in range(len(keys), 0, -1))
        line = next(filter(None, candidates), None)
        return f"{self.file}{f', line {line}' if line else ''}: " if self.file else ""

    def _validate_version(self, version: object) -> None:
        if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
            is_newer = isinstance(version, int) and version > FORMAT_VERSION
            hint = "upgrade torchpose-data" if is_newer else "write that"
            message = f"found {version!r:.80}, and this release reads {FORMAT_VERSION}; {hint}"
            raise self.make_error(("version",), message)

    def _flatten(self, keys: Keys, value: Any) -> Iterator[tuple[Keys, Any]]:
        """Yield the settings in `value`, each section preceded by its own key with None."""
        if keys[0] not in SECTIONS and not get_phase(keys[0]):
            raise self.make_error(keys[:1], f"no such key; {get_section_hint(keys[0])}")
        if not _is_section(keys):
            if keys[-1] in _FILE_KEYS and isinstance(value, str):
                self._validate_path(keys, value)
            yield keys, value
            return
        if not isinstance(value, Mapping | None):
            example = "batch_size: 10" if keys[-1] == "loader" else "source: PATH"
            raise self.make_error(keys, f"found {value!r:.80}; give settings, as in {{{example}}}")
        yield keys, None
        for key, item in (value or {}).items():
            yield from self._flatten((*keys, key), item)

    def _validate_path(self, keys: Keys, text: str) -> None:
        if not text:  # it would become the base directory
            raise self.make_error(keys, "is empty; give a path")
        if "\0" in text or len(text) > MAX_PATH_CHARACTERS:
            limit = f"{MAX_PATH_CHARACTERS:,} characters"
            raise self.make_error(keys, f"found {text!r:.80}; give a path of at most {limit}")

    def _apply_override(self, keys: Keys, value: Any) -> None:
        if keys[0] not in SECTIONS and not get_phase(keys[0]):
            keys = (self._infer_section(keys), *keys)
        if get_phase(keys[0]) and not self.splits:
            self._set_value(("train",), None)  # keep the implicit split
        if get_phase(keys[0]) and len(keys) > 2 and keys[1] in self.values["dataset"]:
            parent = (self.values["dataset"] | self.values.get(keys[0], {}))[keys[1]]
            self._set_value(keys[:2], parent)  # copy the shared value, to change this split only
        for leaf_keys, leaf in self._flatten(keys, value):
            if not _is_section(leaf_keys):
                self._overridden_keys.append(
                    leaf_keys if "loader" in leaf_keys[:2] else leaf_keys[:2]
                )
            if leaf_keys == ("version",):
                self._validate_version(leaf)
            leaf = _resolve_paths(leaf_keys, leaf, Path())
            self._set_value(leaf_keys, leaf)
            if leaf_keys[0] in ("dataset", "loader") and len(leaf_keys) > 1:
                self._override_in_splits(leaf_keys, leaf)

    def _infer_section(self, keys: Keys) -> str:
        """Return the shared section of an override that omits it."""
        if keys[0] in LOADER_KEYS or keys[0] in DATASET_KEYS:
            return "loader" if keys[0] in LOADER_KEYS else "dataset"
        self._overridden_keys.append(keys[:1])
        candidates = [*SECTIONS, *PHASES, *(() if keys[1:] else (*DATASET_KEYS, *LOADER_KEYS))]
        raise self.make_error(keys[:1], f"no such key; {suggest_name(keys[0], candidates)}")

    def _override_in_splits(self, keys: Keys, value: Any) -> None:
        """A split's own value would otherwise shadow the override."""
        for split in self.splits:
            split_values, inner = self.values[split], keys[1:]
            if keys[0] == "loader":
                split_values, inner = split_values.get("loader", {}), keys
            if keys[1] in split_values:
                self._overridden_keys.append((split, *inner))
                self._set_value((split, *inner), value)

    def _set_value(self, keys: Keys, value: Any) -> None:
        self.values = self._replace_value(self.values, keys, 0, value)

    def _replace_value(self, container: Any, keys: Keys, depth: int, value: Any) -> Any:
        if depth == len(keys):
            return (container or {}) if _is_section(keys) else value
        key = keys[depth]
        if isinstance(container, list) and key in map(str, range(len(container))):
            item = self._replace_value(container[int(key)], keys, depth + 1, value)
            return [*container[: int(key)], item, *container[int(key) + 1 :]]
        if not isinstance(container, Mapping | None):
            parent = ".".join(keys[:depth])
            raise self.make_error(
                keys, f"{parent} is {container!r:.80}, with no such item; replace the entire value"
            )
        inner = (container or {}).get(key)
        return {**(container or {}), key: self._replace_value(inner, keys, depth + 1, value)}


def normalize_path(path: Path) -> Path:
    """Remove `..` by resolving symlinks up to the last one. Later symlinks are kept."""
    if ".." not in path.parts:
        return path
    end = len(path.parts) - path.parts[::-1].index("..")
    return Path(os.path.realpath(Path(*path.parts[:end])), *path.parts[end:])


def _is_section(keys: Keys) -> bool:
    if get_phase(keys[0]):
        return keys[1:] in ((), ("loader",))
    return keys in (("dataset",), ("loader",))


def _resolve_paths(keys: Keys, value: Any, directory: Path) -> Any:
    """Make a path, or a list of paths, absolute. Other values are returned unchanged."""
    if isinstance(value, list | tuple) and len(keys) == 2 and keys[1] in PATH_KEYS:
        return [
            item if isinstance(item, int) else _resolve_paths(keys, item, directory)
            for item in value
        ]
    is_text = isinstance(value, str | os.PathLike) or type(value) is int
    if is_url(value) or not (is_text and len(keys) == 2 and keys[1] in _FILE_KEYS):
        return value
    text = str(value)
    path = str(normalize_path(directory.absolute() / os.path.expanduser(text)))
    is_name = keys[1] == "skeleton" and isinstance(value, str) and text == Path(text).stem
    return text if is_name and (text.lower() in PRESETS or not os.path.isfile(path)) else path
