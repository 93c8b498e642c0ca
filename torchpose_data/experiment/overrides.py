"""Parse overrides, given as `train.source=lmdb` strings or as a mapping."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..core.errors import ConfigError
from ..core.limits import MAX_CONFIG_DEPTH
from ..core.settings.validation import to_builtin_containers
from ..storage.text.yaml_file import parse_yaml
from .keys import PATH_KEYS

Keys = tuple[Any, ...]  # the components of a dotted key
Overrides = Mapping[str, Any] | Iterable[str] | None


def parse_overrides(overrides: Overrides) -> Iterator[tuple[Keys, Any]]:
    if isinstance(overrides, Mapping):
        for name, item in overrides.items():
            yield _split_key(name), to_builtin_containers(item)
        return
    for text in [overrides] if isinstance(overrides, str) else overrides or ():
        key, equals, value = str(text).partition("=")
        if not equals:
            raise ConfigError(f"override {text!r:.200}: write KEY=VALUE, as in train.source=lmdb")
        keys = _split_key(key)
        yield keys, _parse_value(keys, value)


def _split_key(key: object) -> Keys:
    keys = tuple(str(key).strip().split("."))
    if not all(keys) or len(keys) > MAX_CONFIG_DEPTH:
        raise ConfigError(f"override {key!r:.200}: write a dotted key, such as train.source")
    return keys


def _parse_value(keys: Keys, text: str) -> Any:
    """Parse YAML, except that a path is literal: it may contain `#`, `: ` or a leading `[`."""
    source_name = f"override {'.'.join(keys):.200}"
    if not text.strip():  # often an unset shell variable
        raise ConfigError(f"{source_name}: has no value; give one, or null for none")
    is_path = keys[-1] in PATH_KEYS or (keys[-1] == "skeleton" and not text.startswith("{"))
    is_list = text.startswith("[") and text.endswith("]") and not os.path.exists(text)
    return text if is_path and text != "null" and not is_list else parse_yaml(text, source_name)
