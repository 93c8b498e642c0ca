"""Read and write YAML as dicts, lists and scalars, within the configuration limits.

Only unambiguous scalars are typed. `no`, `on`, `010`, `1:30` and dates, which YAML 1.1 resolves to
booleans, octal, base 60 and date objects, stay strings. No tag can construct an object.
"""

import re
import sys
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import yaml
from yaml.composer import Composer

from ...core.errors import ConfigError
from ...core.limits import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH, MAX_CONFIG_NODES
from ..files import AnyPath
from .text_file import read_text

KeyLines = dict[tuple[Any, ...], int]  # ("train", "source"): 12

_TAG_PREFIX = "tag:yaml.org,2002:"
_INTEGER = r"(?:0|[1-9][0-9]*|[1-9][0-9]{0,2}(?:_[0-9]{3})+)"
_EXPONENT = r"(?:[eE][-+]?[0-9]+)"
_SCALAR_PATTERNS = {
    "int": rf"[-+]?{_INTEGER}",
    "float": rf"[-+]?(?:(?:{_INTEGER}\.[0-9]*|\.[0-9]+){_EXPONENT}?|{_INTEGER}{_EXPONENT})"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)",
    "bool": "true|True|TRUE|false|False|FALSE",
    "null": "null|Null|NULL|~|",
}
_LETTER_ESCAPE = re.compile(r"(?<!\\)(?:\\\\)*\\[0abtnvfreNLP_]")
_SIZE_ERROR = f"larger than {MAX_CONFIG_BYTES // 2**20} MiB, the limit for a YAML file"
_BACKSLASH_ERROR = (
    "a backslash inside double quotes starts an escape; "
    "write a Windows path in single quotes or with forward slashes"
)


def has_yaml_suffix(path: AnyPath) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def read_yaml(path: str | Path, key_lines: KeyLines | None = None) -> Any:
    """Return a YAML file's value, or None if it is empty. `key_lines` receives each key's line."""
    return parse_yaml(read_text(path, "YAML", MAX_CONFIG_BYTES, ConfigError), str(path), key_lines)


def parse_yaml(text: str, source_name: str, key_lines: KeyLines | None = None) -> Any:
    """Return the value of `text`. Error messages start with `source_name`."""
    if len(text) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{source_name}: {_SIZE_ERROR}")
    text = text.removeprefix("\ufeff")
    try:
        return _Loader(text, source_name, key_lines).load_document()
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{source_name}, {_describe_syntax_error(error, text)}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"{source_name}: not plain text ({reason}); save it as UTF-8") from None


def dump_yaml(value: Any) -> str:
    """Return YAML that parses to `value`, with tuples and arrays as lists and paths as strings."""
    options: Any = {"sort_keys": False, "allow_unicode": True, "default_flow_style": None}
    try:
        return yaml.dump(value, Dumper=_Dumper, width=sys.maxsize, **options)
    except yaml.representer.RepresenterError as error:
        raise ConfigError(f"{error.args[-1]!r:.200} cannot be written as YAML") from None


class _Loader(Composer, yaml.CSafeLoader):  # type: ignore[misc]
    """Parses in C but composes in Python, so that a limit stops the parser at once."""

    yaml_implicit_resolvers: Any = {}  # noqa: RUF012

    def __init__(self, text: str, source_name: str, key_lines: KeyLines | None) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self.text = text
        self.source_name = source_name
        self.key_lines = key_lines
        self.depth = self.node_count = self.character_count = 0

    def load_document(self) -> Any:
        root = self.get_node() if self.check_node() else None
        while self.check_node():
            if (node := self.get_node()) and node.value != "":  # a final `---` is an empty document
                raise self._make_error(node, "a second document starts here; remove the `---`")
        self.node_count = self.character_count = 0  # counted again with aliases expanded
        return root and self._construct_value(root, (), 0)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        self._enforce_limits(event, self.depth)
        if isinstance(event, yaml.AliasEvent):
            if not getattr(self.anchors.get(event.anchor or ""), "end_mark", None):
                name = f"{event.anchor:.80}"
                raise self._make_error(event, f"*{name} needs a complete value &{name} before it")
        elif event.tag not in (None, f"{_TAG_PREFIX}str"):
            tag = event.tag.replace(_TAG_PREFIX, "!!")
            raise self._make_error(event, f"the tag {tag:.80} is not supported; remove it")
        else:
            self.anchors.pop(event.anchor, None)  # YAML allows an anchor to be redefined
        if getattr(event, "style", None) == '"' and _LETTER_ESCAPE.search(
            self.text[event.start_mark.index : event.end_mark.index]
        ):
            raise self._make_error(event, _BACKSLASH_ERROR)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def _construct_value(self, node: Any, keys: tuple[Any, ...], depth: int) -> Any:
        """Build each alias anew, so that no two values share a container."""
        self._enforce_limits(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._construct_value(child, keys, depth + 1) for child in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._construct_dict(node, keys, depth + 1)
        try:
            return self.construct_object(node)
        except ValueError:
            raise self._make_error(node, f"{len(node.value)} digits are too many") from None

    def _construct_dict(self, node: Any, keys: tuple[Any, ...], depth: int) -> dict[Any, Any]:
        values: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._make_error(key_node, "a key must be a scalar, not a list or mapping")
            if (key := self._construct_value(key_node, keys, depth)) in lines:
                message = f"the key {key!r:.80} repeats line {lines[key]}; keep one"
                raise self._make_error(key_node, message)
            lines[key] = key_node.start_mark.line + 1
            if key == "<<" and not key_node.style:
                merged = self._construct_value(value_node, keys, depth)
                sources = merged if isinstance(merged, list) else [merged]
                if not all(isinstance(source, dict) for source in sources):
                    raise self._make_error(key_node, "`<<` takes a mapping or a list of mappings")
                values = {k: v for source in sources[::-1] for k, v in source.items()} | values
                continue
            if self.key_lines is not None:
                self.key_lines[*keys, key] = lines[key]
            values[key] = self._construct_value(value_node, (*keys, key), depth)
        return values

    def _enforce_limits(self, node: Any, depth: int) -> None:
        self.node_count += 1
        self.character_count += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > MAX_CONFIG_DEPTH:
            raise self._make_error(node, f"nested more than {MAX_CONFIG_DEPTH} deep, the limit")
        if self.node_count > MAX_CONFIG_NODES:
            message = f"more than {MAX_CONFIG_NODES:,} values with aliases expanded, the limit"
            raise self._make_error(node, message)
        if self.character_count > MAX_CONFIG_BYTES:
            raise self._make_error(node, f"{_SIZE_ERROR}, with aliases expanded")

    def _make_error(self, node: Any, message: str) -> ConfigError:
        return ConfigError(f"{self.source_name}, line {node.start_mark.line + 1}: {message}")


def _describe_syntax_error(error: Any, text: str) -> str:
    mark = error.problem_mark
    start_mark = error.context_mark or mark
    line = text[mark.index - mark.column :].partition("\n")[0]
    context_text = text[start_mark.index : mark.index + 1]
    if context_text.startswith('"') and "\\" in context_text:
        return f"line {start_mark.line + 1}: {_BACKSLASH_ERROR}"
    if "\t" in line[: mark.column + 1]:
        return f"line {mark.line + 1}: YAML does not allow a tab here; indent with spaces"
    if (offset := text.find(":\xa0", 0, mark.index + len(line))) >= 0:
        line_number = text.count("\n", 0, offset) + 1
        return f"line {line_number}: a no-break space follows the colon; use an ASCII space"
    context = f" ({error.context} from line {start_mark.line + 1})" if error.context else ""
    return f"line {mark.line + 1}: not valid YAML: {error.problem}{context}"


class _Dumper(yaml.SafeDumper):
    # A tab is written as \x09, because `_Loader` rejects \t as part of a Windows path.
    ESCAPE_REPLACEMENTS = {'"': '"', "\\": "\\"}  # type: ignore[misc]  # noqa: RUF012

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, np.ndarray | np.generic):
            data = data.tolist()
        if isinstance(data, str | PurePath):
            style = None if str(data).isprintable() else '"'
            return self.represent_scalar(f"{_TAG_PREFIX}str", str(data), style)
        if isinstance(data, Mapping):
            return self.represent_mapping(f"{_TAG_PREFIX}map", data, flow_style=False)
        return super().represent_data(list(data) if isinstance(data, tuple) else data)

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _name, _pattern in _SCALAR_PATTERNS.items():
    for _resolver in (_Loader, _Dumper):  # the dumper quotes the strings that match
        _resolver.add_implicit_resolver(_TAG_PREFIX + _name, re.compile(rf"({_pattern})\Z"), None)
