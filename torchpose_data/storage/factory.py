"""From a path, URL, glob or list of shards in the user's settings to a storage location."""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..core.errors import ConfigError
from .archives import ARCHIVE_SUFFIXES, ArchiveStore
from .files import AnyPath
from .location import Location, StorageError
from .remote import UrlStore, redact_url

_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+://")
_WILDCARD = re.compile(r"[*?[]")
_ARCHIVE_END = re.compile(f"({'|'.join(map(re.escape, ARCHIVE_SUFFIXES))})(?=[/\\\\]|$)", re.I)

Specifier = str | os.PathLike[str]


class StorageOptions(dict[str, Any]):
    """Keywords for fsspec. Its repr hides them, as they may be credentials."""

    def __repr__(self) -> str:
        return "<hidden>"


def is_url(value: object) -> bool:
    return isinstance(value, str) and not isinstance(value, Location) and bool(_URL.match(value))


def is_archive(value: object) -> bool:
    """Whether `value` names an archive or a glob of archives, judged without reading it."""
    text = redact_url(os.fspath(value)) if isinstance(value, str | os.PathLike) else ""
    return text.lower().endswith(ARCHIVE_SUFFIXES) and not os.path.isdir(text)


def validate_options_apply(options: Mapping[str, Any] | None, specifiers: Iterable[Any]) -> None:
    if options and not any(map(is_url, specifiers)):
        raise ConfigError("storage_options: applies only to a URL, and there is none; remove it")


def open_location(
    specifier: Specifier | Sequence[Specifier],
    options: Mapping[str, Any] | None = None,
    *,
    is_root: bool = False,
) -> AnyPath:
    """The file or directory that `specifier` names. An archive is a directory.

    Args:
        specifier: a path or URL, which may continue into an archive, or a glob or list of shards.
        options: for fsspec.
        is_root: whether a URL is a directory that no name may leave. Otherwise names stay within
            its host or bucket.
    """
    if isinstance(specifier, Location):
        return specifier
    options = options or {}
    if not isinstance(specifier, str | os.PathLike):
        shards = [shard for item in specifier for shard in _find_shards(os.fspath(item), options)]
        return Location(ArchiveStore(f"[{shards[0]}, ...]", shards))
    text, query = _split_query(os.fspath(specifier))
    for match in _ARCHIVE_END.finditer(text if "::" not in text else ""):
        archive = text[: match.end()]
        if is_url(text) or not os.path.isdir(archive):
            name = redact_url(archive) if is_url(text) else os.path.abspath(archive)
            root = Location(ArchiveStore(name, _find_shards(archive + query, options)))
            return root / text[match.end() + 1 :].replace("\\", "/")
    return _open_url(text + query, options, is_root)[1] if is_url(text) else Path(text)


def _split_query(text: str) -> tuple[str, str]:
    path, mark, query = text.partition("?")
    return (path, mark + query) if is_url(text) and text.startswith("http") else (text, "")


def _open_url(url: str, options: Mapping[str, Any], is_root: bool) -> tuple[UrlStore, Location]:
    url, query = _split_query(url)
    first, separator, chain = url.partition("::")  # as in "zip://images::s3://bucket/set.zip"
    if separator and not is_url(first):  # as in "simplecache::s3://bucket/images"
        first, separator, chain = url, "", ""
    key_start = first.find("/", first.index("://") + 3)
    if is_root or key_start < 0:
        store = UrlStore(url.rstrip("/"), query, options)
        return store, Location(store)
    if first[:key_start].endswith("://"):  # "file:///a" has no host, and its root is "/"
        key_start += 1
    store = UrlStore(first[:key_start] + separator + chain, query, options)
    key = first[key_start:].lstrip("/")
    return store, Location(store) / (unquote(key) if url.startswith("http") else key)


def _find_shards(pattern: str, options: Mapping[str, Any]) -> list[str]:
    shards: list[str]
    if is_url(pattern):
        store, location = _open_url(pattern, options, is_root=False)
        store.has_archives = True
        if not _WILDCARD.search(location.key):
            return [location]
        shards = [Location(store, key) for key in store.glob_keys(location.key)]
    elif os.path.exists(pattern) or not _WILDCARD.search(pattern):
        return [os.path.abspath(pattern)]
    else:
        shards = list(map(os.path.abspath, glob.glob(pattern, recursive=True)))
    if not shards:
        raise StorageError(f"{redact_url(pattern)}: matches no archive; check the pattern")
    return sorted(shards)
