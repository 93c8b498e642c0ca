"""Text files of numbers, with or without an image path at the start of each line.

Whitespace separates fields, and commas join the numbers of one field: `1,2 3` has two fields.
"""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, compress, starmap, takewhile
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from ...core.error_collection import report_error
from ...core.errors import DataError
from ...core.limits import MAX_COORDINATE, MAX_LINE_CHARACTERS
from ...core.packed_strings import PackedStrings
from .text_file import open_text

_EXTENSION = r"\.(?i:jpe?g|png|bmp|tiff?|webp|p[bgpn]m|jp2|jpe|jfif|gif|avif)"
_IMAGE_PATH = re.compile(
    r'"([^"]+)"(?!\S)'
    rf'|([^"\s]*{_EXTENSION})(?= [-+.,0-9 ]*+$)'  # the usual line, matched without backtracking
    rf'|(?!")(.*{_EXTENSION})(?![^\s,;])'
)
# A path without spaces and then plain numbers. A block of such lines is parsed at once.
_REGULAR_LINE = re.compile(
    rf'^([^"\s\0\ufeff\ufffd]*{_EXTENSION}) ([-0-9][-.,0-9 ]*+\n)', re.MULTILINE
)
_BLOCK_CHARACTERS = 2**16
_SEPARATORS_TO_COMMAS = bytes.maketrans(b" \n", b",,")
_PATH_ONLY = re.compile(r"\S+|.*\.[A-Za-z]\w*")
_NUMBER_CHARACTERS = "0123456789.,+-eE \tnaifNAIF"  # with nan and inf, so that errors name them
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NUMERIC_TOKEN = re.compile(r"(?:[-+,.\de]|nan|inf)*", re.IGNORECASE)
_Coordinate = Annotated[float, msgspec.Meta(ge=-MAX_COORDINATE, le=MAX_COORDINATE)]
_decode_numbers = msgspec.json.Decoder(list[_Coordinate]).decode
_decode_fields = msgspec.json.Decoder(list[list[_Coordinate]]).decode

# Given the numeric tokens that end a line, returns how many are not part of its path.
type TokenCounter = Callable[[list[str]], int]


class NumberLines(NamedTuple):
    """The numbers of a file's non-blank lines."""

    file: Path
    lines: np.ndarray  # (lines,) int64: line numbers, from 1
    values: np.ndarray  # (numbers,) float32
    field_sizes: np.ndarray  # (fields,) int32: the number count of each field
    field_counts: np.ndarray  # (lines,) int32: the field count of each line

    def reject_rows(self, is_invalid: np.ndarray, describe_row: Callable[[int], str]) -> None:
        """Report an error for each row that the mask `is_invalid` selects."""
        if is_invalid.any():
            for row in np.flatnonzero(is_invalid).tolist():
                report_error(message := f"{self.file}, line {self.lines[row]}: {describe_row(row)}")
            raise _RejectedRowsError(message, is_invalid)

    def select_rows(self, mask: np.ndarray) -> "NumberLines":
        field_mask = np.repeat(mask, self.field_counts)
        values = self.values[np.repeat(field_mask, self.field_sizes)]
        sizes = self.field_sizes[field_mask]
        return NumberLines(self.file, self.lines[mask], values, sizes, self.field_counts[mask])


class _RejectedRowsError(DataError):
    """Raised only under `collect_errors`, so that parsing can restart without these rows."""

    def __init__(self, message: str, is_invalid: np.ndarray) -> None:
        super().__init__(message)
        self.is_invalid = is_invalid


def read_number_lines(path: str | Path) -> NumberLines:
    """Read a file that contains only numbers."""
    return _read_table(Path(path), lambda line: ("", line), has_paths=False)[1]


def parse_image_lines[Parsed](
    path: str | Path,
    count_tokens: TokenCounter,
    parse: Callable[[PackedStrings, NumberLines], Parsed],
) -> Parsed:
    """Call `parse` with each line's image path, with forward slashes, and its numbers."""
    paths, table = _read_table(Path(path), partial(_split_path, count_tokens), has_paths=True)
    while len(paths):
        try:
            return parse(paths, table)
        except _RejectedRowsError as error:
            paths = PackedStrings(compress(paths, ~error.is_invalid))
            table = table.select_rows(~error.is_invalid)
    raise DataError(f"{path}: none of its lines can be read")


def parse_fields(text: str) -> list[list[float]]:
    """Return the numbers in each field of one line, or raise ValueError."""
    if not (fields := text.split()):
        return []
    try:
        if "]" not in text:  # most lines are JSON numbers, which decode several times faster
            return _decode_fields(f"[[{'],['.join(fields)}]]")
    except msgspec.DecodeError:
        pass
    fields = " ".join(fields).replace(" ,", ",").replace(", ", ",").split()
    return [list(map(_parse_number, field.split(","))) for field in fields]


def _parse_number(token: str) -> float:
    if _NUMBER.fullmatch(token) and abs(value := float(token)) <= MAX_COORDINATE:
        return value
    raise ValueError(
        f"found {repr(token[:40]) if token else 'a stray comma'}; expected a number between "
        f"{-MAX_COORDINATE:,.0f} and {MAX_COORDINATE:,.0f}"
    )


def _read_table(
    file: Path, split_path: Callable[[str], tuple[str, str]], has_paths: bool
) -> tuple[PackedStrings, NumberLines]:
    columns: list[array[Any]] = [array(type_code) for type_code in "qfii"]
    line_numbers, values, field_sizes, field_counts = columns

    def parse_lines(block: str, first_number: int) -> Iterator[str]:
        for line_number, line in _split_lines(file, block, first_number):
            try:
                path, text = split_path(line)
                fields = parse_fields(text)
            except ValueError as error:
                report_error(f"{file}, line {line_number}: {error}")
                continue
            line_numbers.append(line_number)
            field_counts.append(len(fields))
            for field in fields:
                values.fromlist(field)
                field_sizes.append(len(field))
            yield path.replace("\\", "/")

    def parse_block(block: str, first_number: int) -> Iterable[str]:
        if not (parsed := has_paths and _parse_regular_block(block)):
            return parse_lines(block, first_number)
        paths, *arrays = parsed
        arrays.insert(0, np.arange(len(paths)) + first_number)
        for column, items in zip(columns, arrays, strict=True):
            column.frombytes(np.asarray(items, column.typecode).tobytes())
        return paths

    paths = PackedStrings(chain.from_iterable(starmap(parse_block, _read_blocks(file))))
    return paths, NumberLines(file, *map(np.asarray, columns))


def _parse_regular_block(block: str) -> tuple[list[str], Any, Any, Any] | None:
    """Return paths, values, field sizes and field counts; None unless every line is regular."""
    pieces = _REGULAR_LINE.split(block.replace("\\", "/"))
    if any(pieces[::3]) or len(block) > MAX_LINE_CHARACTERS:
        return None
    text = "".join(pieces[2::3]).encode()
    try:
        values = _decode_numbers(b"[%s]" % text[:-1].translate(_SEPARATORS_TO_COMMAS))
    except msgspec.DecodeError:
        return None
    separators = np.frombuffer(text.translate(None, b"-.0123456789"), "S1")  # one for each number
    field_ends = np.flatnonzero(separators != b",")
    line_ends = np.flatnonzero(separators[field_ends] == b"\n")
    return pieces[1::3], values, np.diff(field_ends, prepend=-1), np.diff(line_ends, prepend=-1)


def _read_blocks(file: Path) -> Iterator[tuple[str, int]]:
    """Yield blocks of complete lines, each with the number of its first line."""
    first_number = 1
    is_empty = True
    with open_text(file, "text", errors="replace") as stream:
        while block := stream.read(_BLOCK_CHARACTERS) + stream.readline(MAX_LINE_CHARACTERS + 1):
            is_empty = is_empty and not block.replace("\ufeff", "").strip()
            yield block, first_number
            first_number += block.count("\n")
    if is_empty:
        raise DataError(f"{file}: the file is empty, or has only blank lines")


def _split_lines(file: Path, block: str, first_number: int) -> Iterator[tuple[int, str]]:
    """Yield the number and the stripped text of each non-blank line."""
    for number, line in enumerate(block.split("\n"), first_number):
        if "\ufffd" in line or "\0" in line:
            raise DataError(f"{file}, line {number}: not UTF-8 text; save the file as UTF-8")
        if len(line) > MAX_LINE_CHARACTERS:
            message = f"longer than {MAX_LINE_CHARACTERS:,} characters, the limit"
            raise DataError(f"{file}, line {number}: {message}; are the line breaks missing?")
        # Concatenated files have byte-order marks in the middle too.
        if line := line.replace("\ufeff", "").strip():
            yield number, line


def _split_path(count_tokens: TokenCounter, line: str) -> tuple[str, str]:
    """Return a line's path and the remaining text, or raise ValueError."""
    if match := _IMAGE_PATH.match(line):
        return match[match.lastindex or 0], line[match.end() :]
    # Without an image extension, the path ends where the numbers begin.
    tail_start = len(line.rstrip(_NUMBER_CHARACTERS))
    tokens = line[max(tail_start - 1, 0) :].split()[1:]
    if count := count_tokens(list(takewhile(_NUMERIC_TOKEN.fullmatch, reversed(tokens)))[::-1]):
        path = line.rsplit(None, count)[0]
        return path, line[len(path) :]
    if _PATH_ONLY.fullmatch(line):
        return line, ""
    raise ValueError(
        f"expected an image path and then its numbers, found {line!r:.120}; remove any heading or "
        "comment, and put an unusual path in double quotes"
    )
