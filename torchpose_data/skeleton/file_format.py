"""Loads a skeleton from a preset name, a mapping or a YAML file, and saves one."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError, suggest_name
from ..storage.text.yaml_file import dump_yaml, read_yaml
from .model import Skeleton
from .presets import PRESETS

_KEYS = [field.name for field in fields(Skeleton)]
_VERSION = 1  # of the file format; optional in a file


def load_skeleton(value: Skeleton | str | Path | Mapping[str, Any]) -> Skeleton:
    """The skeleton that a built-in's name, a YAML file or a mapping of its keys describes."""
    if isinstance(value, Skeleton):
        return value
    if isinstance(value, str) and value.lower() in PRESETS:
        return PRESETS[value.lower()]
    if isinstance(value, str | Path):
        return _load_file(Path(value))
    return _load_mapping(value)


def serialize_skeleton(skeleton: Skeleton) -> dict[str, Any]:
    """The inverse of `load_skeleton`: builtin values only, with defaults omitted."""
    mapping: dict[str, Any] = {"joints": list(skeleton.joints)}
    if skeleton.limbs:
        mapping["limbs"] = [list(limb) for limb in skeleton.limbs]
    if skeleton.extra_limbs is not None:
        mapping["extra_limbs"] = [list(limb) for limb in skeleton.extra_limbs]
    if skeleton.mirror is not None:
        mapping["mirror"] = [list(pair) for pair in skeleton.mirror]
    if skeleton.midpoints:
        mapping["midpoints"] = {name: list(ends) for name, ends in skeleton.midpoints.items()}
    if list(skeleton.stored) != [n for n in skeleton.joints if n not in skeleton.midpoints]:
        mapping["stored"] = list(skeleton.stored)
    mapping |= {key: list(half) for key in ("upper", "lower") if (half := getattr(skeleton, key))}
    return mapping | ({"sigmas": dict(skeleton.sigmas)} if skeleton.sigmas else {})


def save_skeleton(skeleton: Skeleton, path: str | Path) -> None:
    text = dump_yaml({"version": _VERSION} | serialize_skeleton(skeleton))
    Path(path).write_text(text, encoding="utf-8")


def _load_file(path: Path) -> Skeleton:
    if str(path) == path.stem and not os.path.exists(path):
        raise ConfigError(
            f"skeleton: {str(path)!r:.200} is neither a YAML file nor a built-in; "
            f"{suggest_name(path, PRESETS)}"
        )
    mapping = read_yaml(path)
    try:
        return _load_mapping(mapping)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _load_mapping(mapping: object) -> Skeleton:
    if not isinstance(mapping, Mapping):
        raise ConfigError(
            f"skeleton: expected a mapping such as {{joints: [head, tail], limbs: [[head, tail]]}}"
            f"; got {mapping!r:.200}"
        )
    mapping = dict(mapping)
    if (version := mapping.pop("version", None)) not in (None, _VERSION, str(_VERSION)):
        raise ConfigError(
            f"skeleton: has version {version!r:.80}, but this release reads version {_VERSION}; "
            "upgrade torchpose-data"
        )
    for key in mapping:
        if key not in _KEYS:
            raise ConfigError(f"skeleton: unknown key {key!r:.80}; {suggest_name(key, _KEYS)}")
    if mapping.get("joints") is None:
        raise ConfigError("skeleton: joints is missing; list the joints' names")
    # A key with no value, such as `limbs:`, reads as None.
    return Skeleton(**{key: value for key, value in mapping.items() if value is not None})
