"""A JSON file, parsed straight into typed records."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from ...core.errors import DataError
from ..files import AnyPath
from .text_file import open_text

Id = int | float | str

_CHUNK_SIZE = 2_048
_JSON_START = re.compile(rb"[\s\0\xfe\xff]{0,4096}[{[]")  # in UTF-8 or UTF-16
_DECODE_ERRORS = ValueError, msgspec.DecodeError, RecursionError


class JsonFile:
    """A file's text, known to be JSON. `keys` are its top-level keys; None if it is a list."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        with open_text(path, "JSON") as file:
            if not _JSON_START.match(head := file.buffer.read(8192).removeprefix(codecs.BOM_UTF8)):
                detail = f"it starts with {head[:30].decode(errors='replace')!r}"
                raise DataError(f"{path}: is not JSON: {detail if head.strip() else 'it is empty'}")
            file.buffer.seek(file.buffer.tell() - len(head))
            self._text = file.buffer.read()
        top_level_type = dict[str, msgspec.Raw] | list[msgspec.Raw]
        try:
            content = msgspec.json.decode(self._text, type=top_level_type)
        except _DECODE_ERRORS as error:
            if "truncated" in str(error):
                raise DataError(f"{path}: is cut short; export or copy it again") from None
            self._text = self._replace_nan_with_null()
            content = self.decode(top_level_type)
        self._values = content if isinstance(content, dict) else {}
        self.keys = list(content) if isinstance(content, dict) else None

    def decode(self, value_type: Any, key: str | None = None) -> Any:
        """The content, or the value of `key`, as `value_type`. Quoted numbers are numbers."""
        text = self._values.get(key, b"null") if key else self._text
        try:
            return msgspec.json.decode(text, type=value_type, strict=False)
        except _DECODE_ERRORS as error:
            raise self._make_error(error, f".{key}" if key else "") from None

    def get_records(self, key: str) -> list[msgspec.Raw]:
        """The items of the list `key`, not yet parsed. Empty if it is missing."""
        return self.decode(list[msgspec.Raw] | None, key) or []

    def decode_chunks(self, key: str, records: list[msgspec.Raw], value_type: Any) -> Iterator[Any]:
        """`get_records(key)` as lists of `value_type`, a few thousand in each."""
        decode = msgspec.json.Decoder(value_type, strict=False).decode
        for start in range(0, len(records), _CHUNK_SIZE):
            chunk: list[Any] = []
            try:
                for record in records[start : start + _CHUNK_SIZE]:
                    chunk.append(decode(record))
            except _DECODE_ERRORS as error:
                raise self._make_error(error, f".{key}[{start + len(chunk)}]") from None
            yield chunk

    def _make_error(self, error: Exception, path: str) -> DataError:
        """Describe a decoding error in the value at the JSON path `path`."""
        if isinstance(error, UnicodeError):
            return DataError(f"{self.path}: is not UTF-8 ({error}); save it as UTF-8")
        message, _, rest = str(error).partition(" - at `$")
        location = f" - at `${path}{rest or '`'}" if path or rest else ""
        return DataError(f"{self.path}: {message}{location}; correct it or export the file again")

    def _replace_nan_with_null(self) -> bytes:
        """Python writes NaN, which JSON lacks. Its parser also gives the line of a syntax error."""
        try:
            return msgspec.json.encode(json.loads(self._text))
        except UnicodeError as error:
            raise self._make_error(error, "") from None
        except (ValueError, RecursionError) as error:
            is_truncated = self._text.count(b"{") > self._text.count(b"}")
            cause = "is cut short" if is_truncated else "is not valid JSON"
            raise DataError(f"{self.path}: {cause} ({error}); export or copy it again") from None


def normalize_id(value: Id) -> int | str:
    """An id without the decimals that some writers give to every number."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else str(value)
    return value


def to_id_key(value: Id) -> str:
    """One key for 7, 7.0 and "7"."""
    return str(normalize_id(value))
