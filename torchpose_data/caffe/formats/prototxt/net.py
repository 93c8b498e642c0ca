"""The data layers of a Caffe net: their fields, validated against the schema, and their phases."""

import ast
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....core.errors import ConfigError, suggest_name
from ....core.limits import MAX_PARAM_STR, MAX_PATH_CHARACTERS, MAX_SPLITS
from .schema import BLOCKS, CENTERNET, NET_FIELDS, PHASE, SINGLE_PERSON_BLOCKS, Spec
from .syntax import Node, find_escapes, parse_string, read_prototxt

Schema = Mapping[str, Mapping[str, Spec]]  # the fields of each kind of block
_TYPE_HINTS = {
    "bool": "write true or false",
    "uint": "write an integer, 0 or more",
    "int": "write an integer",
    "float": "write a number",
}
_OLD_TYPES = {"DATA": "Data", "5": "Data", "DATA_HEATMAP": "DataHeatmap"}
_SOLVER_FIELDS = {"net", "train_net", "test_net", "base_lr", "max_iter", "lr_policy"}


class Block:
    """A validated block that tracks access. As in Caffe, a bad or repeated field is an error."""

    def __init__(self, field: Node, kind: str, file: str, schema: Schema) -> None:
        self.name = field.name
        self.line = field.line
        self.file = file
        self._schema = schema
        self._specs = schema[kind]
        self._lines: dict[str, int] = {}
        self._values: dict[str, list[Any]] = {}
        self._accessed: set[str] = set()
        if field.tokens:
            raise self.make_error(None, f"{self.name}: is a block; write `{self.name} {{ ... }}`")
        for inner in field.fields:
            self._add_field(inner)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> Any:
        """Return the value, or caffe.proto's default. An absent block is empty."""
        self._accessed.add(name)
        spec = self._specs[name]
        values = self._values.get(name, [])
        if spec.repeated:
            return values
        if not values and spec.kind in self._schema:
            return Block(Node(name, self.line, ()), str(spec.kind), self.file, self._schema)
        return values[0] if values else spec.default

    def get_required(self, name: str) -> Any:
        if not self[name]:
            actual = f"is {self[name]!r}" if name in self else "is missing"
            message = f"{name} {actual} in {self.name}, and Caffe needs it; set it"
            raise self.make_error(name, message)
        return self[name]

    def get_lines(self, names: Iterable[str]) -> dict[str, int]:
        return {name: self._lines[name] for name in names if name in self}

    def iterate_unread(self) -> Iterator[tuple[int, str]]:
        """Yield the line and dotted name of each field that was never accessed."""
        for name, values in self._values.items():
            if name not in self._accessed:
                yield self._lines[name], name
            elif isinstance(block := values[0], Block) and not self._specs[name].repeated:
                yield from ((line, f"{name}.{inner}") for line, inner in block.iterate_unread())

    def get_location(self, name: str | None = None) -> str:
        return f"{self.file}, line {self._lines.get(name or '', self.line)}"

    def make_error(self, name: str | None, message: str) -> ConfigError:
        return ConfigError(f"{self.get_location(name)}: {message}")

    def _add_field(self, field: Node) -> None:
        name = field.name
        location = f"{self.file}, line {field.line}"
        if name not in self._specs:
            raise ConfigError(
                f"{location}: {self.name} has no field {name:.80}; {self._suggest_field(name)}"
            )
        spec = self._specs[name]
        if name in self and not spec.repeated:
            raise ConfigError(f"{location}: {name} repeats line {self._lines[name]}; keep one")
        self._lines.setdefault(name, field.line)
        self._values.setdefault(name, []).append(self._parse_value(field, spec, location))

    def _parse_value(self, field: Node, spec: Spec, location: str) -> Any:
        if spec.kind in self._schema:
            return Block(field, str(spec.kind), self.file, self._schema)
        try:
            return _parse_scalar(field, spec.kind)
        except ValueError as error:
            actual = f"{' '.join(field.tokens)!r:.200}"[1:-1] or "a block"
            raise ConfigError(f"{location}: {field.name}: found {actual}; {error}") from None

    def _suggest_field(self, name: str) -> str:
        parents = [kind for kind, specs in self._schema.items() if name in specs and kind != "rule"]
        if parents:
            return f"it belongs in {' or '.join(parents)}"
        return f"{suggest_name(name, self._specs)} (remove a field that another Caffe fork added)"


def _parse_scalar(field: Node, kind: str | tuple[str, ...]) -> Any:
    if kind == "any":
        return field
    if kind == "path" and (find_escapes(field) & set("abfnrtv") or "\0" in parse_string(field)):
        raise ValueError("a backslash starts an escape; write paths with forward slashes")
    if kind == "path" and len(parse_string(field)) > MAX_PATH_CHARACTERS:
        raise ValueError(f"give a path of at most {MAX_PATH_CHARACTERS:,} characters")
    if kind in ("text", "path"):
        return parse_string(field)
    word = "".join(field.tokens)
    if isinstance(kind, str):
        try:
            return _parse_number(word, kind)
        except ValueError:
            raise ValueError(_TYPE_HINTS[kind]) from None
    for number, name in enumerate(kind):
        if word in (name, str(number)):
            return name
    raise ValueError(f"write {' or '.join(kind)}, without quotes")


def _parse_number(word: str, kind: str) -> bool | int | float:
    from google.protobuf import text_format

    if "_" in word:  # Python's spelling, not protobuf's
        raise ValueError(word)
    if kind == "bool":
        return text_format.ParseBool(word)
    if kind != "float":
        return text_format.ParseInteger(word, is_signed=kind == "int")
    value = text_format.ParseFloat(word)
    if not math.isfinite(value) or abs(value) > 1e38:
        raise ValueError(word)
    # pycaffe prints the float32 0.6 as 0.600000023842.
    short = float(f"{value:.6g}")
    value = short if np.float32(short) == np.float32(value) else value
    return int(value) if value.is_integer() and abs(value) < 1e9 else value


class DataLayer(NamedTuple):
    kind: str  # its type; or CenterNet or SinglePersonCPMData, which have no distinct type
    block: Block
    phases: tuple[str, ...]  # of the nets that hold it; none if it is always excluded
    stages: tuple[str, ...]  # required by its rules

    @property
    def is_old(self) -> bool:
        return self.block.name == "layers"


def read_data_layers(path: str | Path) -> tuple[list[DataLayer], list[str]]:
    """Return the supported layers, and a note for each other data source."""
    net = read_prototxt(path)
    layers = []
    notes = []
    _validate_net(net, path)
    for field in net.fields:
        if field.name not in ("layer", "layers"):
            continue
        kind = _get_layer_type(field, path)
        if kind == "OPData":
            raise ConfigError(
                f"{path}, line {field.line}: openpose_train's OPData layer is not supported; "
                "train from the COCO annotations with CPMDataset"
            )
        if kind == "CPMData" and field.get_fields("cpmdata_param"):
            layers.append(_make_data_layer(field, "SinglePersonCPMData", path))
        elif kind in ("CPMData", "DataHeatmap", "Data"):
            layers.append(_make_data_layer(field, kind, path))
        elif kind == "Python" and _is_centernet(field):
            layers.append(_make_data_layer(field, "CenterNet", path))
        elif not field.get_fields("bottom"):
            notes.append(f"{path}, line {field.line}: skipped the {kind!r:.80} layer")
    if not layers:
        message = "has no CPMData, DataHeatmap, CenterNet or Data layer; give the net that trains"
        raise ConfigError(f"{path}: {message}", *notes[:10])
    if len(layers) > MAX_SPLITS:
        raise ConfigError(f"{path}: has {len(layers):,} data layers; the limit is {MAX_SPLITS}")
    return layers, notes


def read_param_str(python_param: Block) -> dict[str, Any]:
    """Return the CenterNet layer's dict. The layer evaluates it; here it must be a literal."""
    text = python_param.get_required("param_str")
    known = ["source", "batch_size", *CENTERNET]
    make_error = partial(python_param.make_error, "param_str")
    if len(text) > MAX_PARAM_STR:
        raise make_error(f"param_str exceeds {MAX_PARAM_STR:,} characters")
    if (pairs := _parse_dict_literal(text)) is None:
        raise make_error(
            f"param_str: found {text!r:.200}; it is never run, so write a dict of literals, "
            "as in {'source': 'train.txt', 'batch_size': 8}"
        )
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key not in known:
            raise make_error(f"param_str has no key {key!r:.80}; {suggest_name(key, known)}")
        if key in values:
            raise make_error(f"param_str has {key} twice; keep one")
        values[key] = value
    return values


def _parse_dict_literal(text: str) -> list[tuple[Any, Any]] | None:
    failures = SyntaxError, ValueError, TypeError, RecursionError, MemoryError, OverflowError
    with suppress(*failures), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # SyntaxWarning for unknown escapes
        node: Any = ast.parse(text.strip(), mode="eval").body
        if isinstance(node, ast.Dict):
            parts: list[Any] = [node.keys, node.values]
            items = list(zip(*(map(ast.literal_eval, part) for part in parts), strict=True))
            repr(items)  # a hexadecimal number may be too long to show in a message
            return items
    return None


def _validate_net(net: Node, path: str | Path) -> None:
    if not _SOLVER_FIELDS.isdisjoint(field.name for field in net.fields):
        raise ConfigError(f"{path}: is a solver; give the prototxt that it names as its `net`")
    for field in net.fields:
        if field.name not in NET_FIELDS:
            raise ConfigError(
                f"{path}, line {field.line}: a net has no field {field.name:.80}; "
                f"{suggest_name(field.name, NET_FIELDS)}"
            )


def _get_layer_type(layer: Node, path: str | Path) -> str:
    location = f"{path}, line {layer.line}"
    types = layer.get_fields("type")
    if layer.name == "layers" and layer.get_fields("layer"):
        raise ConfigError(f"{location}: Caffe's V0 syntax; run upgrade_net_proto_text first")
    if not types:
        raise ConfigError(f"{location}: the layer has no `type`; add it")
    word = _get_text(types[0])
    return _OLD_TYPES.get(word, word) if layer.name == "layers" else word


def _get_text(field: Node) -> str:
    try:
        return parse_string(field)
    except ValueError:
        return "".join(field.tokens)


def _is_centernet(layer: Node) -> bool:
    """The module name is user-defined, so the tops are checked too."""
    names = [f for block in layer.get_fields("python_param") for f in block.fields]
    words = [_get_text(f).lower() for f in names if f.name in ("module", "layer")]
    tops = set(map(_get_text, layer.get_fields("top")))
    is_named = any("centernet" in word.replace("_", "") for word in words)
    return not layer.get_fields("bottom") and (is_named or bool(tops & {"centermap", "xy_offset"}))


def _make_data_layer(field: Node, kind: str, path: str | Path) -> DataLayer:
    schema = SINGLE_PERSON_BLOCKS if kind == "SinglePersonCPMData" else BLOCKS
    block = Block(field, "layer", str(path), schema)
    include, exclude = block["include"], block["exclude"]
    if include and exclude:
        raise block.make_error("exclude", "Caffe takes include or exclude rules, not both")
    if all(rule["phase"] is None for rule in include + exclude):
        phases = [block["phase"] or "TRAIN"]
    elif include:
        phases = [p for p in PHASE if any(rule["phase"] in (None, p) for rule in include)]
    else:
        phases = list(PHASE)
    for rule in exclude:
        if not any(key in rule for key in ("stage", "not_stage", "min_level", "max_level")):
            phases = [phase for phase in phases if rule["phase"] not in (None, phase)]
    stages = tuple(stage for rule in include for stage in rule["stage"])
    return DataLayer(kind, block, tuple(phases), stages)
