"""Open a user's text file as UTF-8, within a size limit."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ...core.errors import DataError
from ...core.limits import MAX_TEXT_BYTES
from ..files import open_file
from ..location import Location


@contextmanager
def open_text(
    path: str | Path,
    format_name: str,
    max_bytes: int = MAX_TEXT_BYTES,
    error: type[ValueError] = DataError,
    errors: str = "strict",
) -> Iterator[TextIO]:
    """The open file. A pipe, a device, a larger file or a failed read raises `error`.

    Args:
        format_name: names the format in messages.
        errors: the handler for bytes that are not UTF-8, as for `open`.
    """
    try:
        if "\0" in str(path):
            raise error(f"{str(path)!r}: a path cannot contain a NUL character")
        with open_file(path) as file:
            if file.seek(0, io.SEEK_END) > max_bytes:
                unit, name = (2**30, "GiB") if max_bytes >= 2**30 else (2**20, "MiB")
                limit = f"{max_bytes / unit:g} {name}, the limit for a {format_name} file"
                raise error(f"{path}: larger than {limit}")
            file.seek(0)
            # One full read verifies a zip member's CRC, and is one request.
            content = io.BytesIO(file.read()) if isinstance(path, Location) else file
            yield io.TextIOWrapper(content, "utf-8-sig", errors)
    except UnicodeError:
        raise error(f"{path}: not UTF-8 text; save the {format_name} file as UTF-8") from None
    except OSError as cause:
        raise error(f"{path}: cannot read this {format_name} file: {cause.strerror}") from None


def read_text(
    path: str | Path,
    format_name: str,
    max_bytes: int = MAX_TEXT_BYTES,
    error: type[ValueError] = DataError,
    errors: str = "strict",
) -> str:
    """Read a file through `open_text`, with universal newlines."""
    with open_text(path, format_name, max_bytes, error, errors) as file:
        return file.read()
