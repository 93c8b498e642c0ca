"""Protobuf's text format, as a tree of fields with their line numbers.

protobuf's own parser needs every fork's whole caffe.proto, or else silently drops misspelt
fields. So only its tokenizer is used, and values are typed when they are accessed.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ....core.errors import ConfigError
from ....core.limits import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH, MAX_CONFIG_NODES, MAX_PROTOTXT_LINE
from ....storage.text.text_file import read_text

_CLOSING = {"{": "}", "<": ">"}
_QUOTES = ("'", '"')
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_WORD = re.compile(r"[-+.\w]+", re.ASCII)
_ESCAPE = re.compile(r"\\.?")
_CONTENT_LINE = re.compile(r"^[^\S\n]*[^\s#].*", re.MULTILINE)


class Node(NamedTuple):
    """A field as it is written: `name: value`, or a block of further fields."""

    name: str
    line: int
    tokens: tuple[str, ...]  # one word, or quoted strings to be joined; none if it is a block
    fields: tuple["Node", ...] = ()  # of a block

    def get_fields(self, name: str) -> list["Node"]:
        return [field for field in self.fields if field.name == name]


class EnumValue(str):
    """A value that is written without quotes."""


def read_prototxt(path: str | Path) -> Node:
    """Return the file as one block."""
    # Caffe reads bytes, so a comment may be in any encoding.
    text = read_text(path, "prototxt", MAX_CONFIG_BYTES, ConfigError, "surrogateescape")
    return parse_prototxt(text, str(path))


def parse_prototxt(text: str, location: str) -> Node:
    if "\0" in text:
        raise ConfigError(f"{location}: not UTF-8 text; give the net's prototxt, saved as UTF-8")
    return Node("", 1, (), _Parser(text, location).parse_fields("", 0, 0))


def parse_string(field: Node) -> str:
    """Return the text of a quoted value. Raises ValueError if it is malformed."""
    from google.protobuf.text_encoding import CUnescape

    if not field.tokens or not field.tokens[0].startswith(_QUOTES):
        raise ValueError("write text in quotes")
    if find_escapes(field) - set("01234567xuUabfnrtv\\'\""):
        raise ValueError("a backslash starts an escape; write paths with forward slashes")
    # In octal, because CUnescape takes quadratic time on a run of backslashes.
    bodies = (token[1:-1].replace("\\\\", "\\134") for token in field.tokens)
    try:
        return b"".join(map(CUnescape, bodies)).decode()
    except ValueError:
        raise ValueError("it is not UTF-8, or has a backslash that starts no escape") from None


def find_escapes(field: Node) -> set[str]:
    """Return the characters that follow a backslash."""
    return {escape[1:] for token in field.tokens for escape in _ESCAPE.findall(token)}


def quote_string(text: str) -> str:
    """Return a literal that Caffe parses as `text`, or as the bytes of that file name."""

    def escape_character(character: str) -> str:
        if character.isprintable():
            return f"\\{character}" if character in '"\\' else character
        return "".join(f"\\{byte:03o}" for byte in character.encode(errors="surrogateescape"))

    return f'"{"".join(map(escape_character, text))}"'


def dump_prototxt(fields: Mapping[str, Any], indent: str = "") -> str:
    """A mapping is a block, and a list or tuple a repeated field."""
    lines = []
    for name, values in fields.items():
        for value in values if isinstance(values, list | tuple) else [values]:
            if isinstance(value, Mapping):
                body = dump_prototxt(value, indent + "  ")
                lines.append(f"{indent}{name} {{\n{body}{indent}}}\n")
            else:
                lines.append(f"{indent}{name}: {_format_scalar(value)}\n")
    return "".join(lines)


def _format_scalar(value: Any) -> str:
    if isinstance(value, bool | int | float):
        return str(value).lower().removesuffix(".0")
    return value if isinstance(value, EnumValue) else quote_string(str(value))


class _Parser:
    def __init__(self, text: str, location: str) -> None:
        from google.protobuf.text_format import Tokenizer

        self.location = location
        self.line = 1
        self.count = 0
        self.tokens = Tokenizer(self._iterate_lines(text))

    def parse_fields(self, bracket: str, line: int, depth: int) -> tuple[Node, ...]:
        """Parse up to the bracket that closes the `bracket` on `line`, or if none, to the end."""
        if depth > MAX_CONFIG_DEPTH:
            raise self._make_error(f"nested more than {MAX_CONFIG_DEPTH} deep, the limit")
        fields: list[Node] = []
        while not (self._accept(_CLOSING[bracket]) if bracket else self.tokens.AtEnd()):
            if self.tokens.AtEnd():
                raise self._make_error(f"the `{bracket}` of line {line} is never closed")
            fields += self._parse_field(depth)
            _ = self._accept(",") or self._accept(";")
        return tuple(fields)

    def _parse_field(self, depth: int) -> list[Node]:
        line = self.line
        name = self._expect(_NAME, "a field's name")
        if not self._accept(":") and self.tokens.token not in (*_CLOSING, "["):
            raise self._make_token_error(f"`:` or `{{` after {name:.80}")
        if not self._accept("["):
            return [self._parse_value(name, line, depth)]
        values: list[Node] = []
        while not self._accept("]"):
            if values and not self._accept(","):
                raise self._make_token_error("`,` or `]`")
            values.append(self._parse_value(name, line, depth))
        return values

    def _parse_value(self, name: str, line: int, depth: int) -> Node:
        if self.tokens.token in _CLOSING:
            return Node(name, line, (), self.parse_fields(self._advance(), line, depth + 1))
        strings = []
        while self.tokens.token.startswith(_QUOTES):
            body = _ESCAPE.sub("", self.tokens.token)
            if len(body) < 2 or body[-1] != body[0]:
                raise self._make_error(f"the text {self.tokens.token!r:.80} has no closing quote")
            strings.append(self._advance())
        return Node(name, line, tuple(strings or [self._expect(_WORD, f"a value for {name:.80}")]))

    def _expect(self, pattern: re.Pattern[str], expected: str) -> str:
        if not pattern.fullmatch(self.tokens.token):
            raise self._make_token_error(expected)
        return self._advance()

    def _accept(self, token: str) -> bool:
        return self.tokens.token == token and bool(self._advance())

    def _advance(self) -> str:
        token = self.tokens.token
        self.count += 1
        if self.count > 3 * MAX_CONFIG_NODES:  # a name, a colon and a value each
            raise self._make_error(f"more than {MAX_CONFIG_NODES:,} fields, the limit")
        self.tokens.NextToken()
        return token

    def _iterate_lines(self, text: str) -> Iterator[str]:
        """The tokenizer reads lines lazily, so `self.line` is the next token's."""
        start = 0
        for match in _CONTENT_LINE.finditer(text):
            self.line += text.count("\n", start, match.start())
            start = match.start()
            if match.end() - start > MAX_PROTOTXT_LINE:
                raise self._make_error(
                    f"over {MAX_PROTOTXT_LINE:,} characters, the limit for a line"
                )
            yield match[0]

    def _make_token_error(self, expected: str) -> ConfigError:
        actual = f"{self.tokens.token!r:.80}" if self.tokens.token else "the end of the file"
        return self._make_error(f"expected {expected}, found {actual}")

    def _make_error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.location}, line {self.line}: {message}")
