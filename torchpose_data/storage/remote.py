"""Objects behind a URL, through fsspec. Every read also returns the version that it read."""

import copy
import errno
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from ..core.errors import ConfigError
from ..core.limits import MAX_IMAGE_FILE_BYTES, MAX_TEXT_BYTES
from .files import MAX_CONCURRENT_REQUESTS
from .location import StorageError, Store

_HTTP = ("http", "https")
_S3 = ("s3", "s3a")
_EXTRAS = {  # by protocol, the extra and its package
    **dict.fromkeys(_HTTP, ("http", "aiohttp")),
    **dict.fromkeys(_S3, ("s3", "s3fs")),
    **dict.fromkeys(("gs", "gcs"), ("gcs", "gcsfs")),
}
_IDLE_TIMEOUT_SECONDS = 30
_TOTAL_TIMEOUT_SECONDS = 600
_VERSION_FIELDS = "ETag etag generation md5Hash blob_id LastModified last_modified mtime created"
_FILE_SUFFIXES = (".json", ".yaml", ".yml", ".csv", ".txt", ".slp", ".jpg", ".png")
_USER_INFO = re.compile(r"(?<=://)[^/@]*@")
# A forked child must neither use nor finalize its parent's sessions.
_inherited_file_systems: list[Any] = []


class _Response(NamedTuple):
    data: bytes
    size: int  # of the full object
    validator: str  # an ETag or a modification time; empty if the server sends neither


def redact_url(url: str) -> str:
    """`url` without its password and its query, which may hold a signature."""
    return _USER_INFO.sub("", url.partition("?")[0] if url.startswith("http") else url)


class UrlStore(Store):
    """The objects under `url`. Each process creates its own file system from `options`.

    Args:
        query: "" or "?...", added to each HTTP request.
    """

    is_remote = True

    def __init__(self, url: str, query: str, options: Mapping[str, Any]) -> None:
        self.root = redact_url(url).removesuffix("/")
        self.has_archives = False  # which are too large to download in place of a range
        self._supports_ranges = True
        self._url = url
        self._query = query
        self._options = dict(options)
        self._protocol = re.split("://|::", url)[0].lower()
        self._connection: tuple[int, Any, str] | None = None  # process id, file system, root path

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_connection": None}

    def get_version(self, key: str) -> bytes:
        if self._protocol in _HTTP + _S3:
            return self.read_range(key, 0, 1)[1]
        with self._translate_errors(key):
            return self._format_version(key, *self._get_status(key))

    def get_size(self, key: str) -> int:
        return self._request(key, 0, 1).size

    def read_range(self, key: str, start: int, stop: int | None) -> tuple[bytes, bytes]:
        data, size, validator = self._request(key, start, stop)
        if not validator and not self.has_archives:  # only its content can identify the object
            full = data if len(data) == size else self._request(key, 0, None).data
            data, size, validator = full[start:stop], len(full), hashlib.sha256(full).hexdigest()
        return data, self._format_version(key, size, validator)

    def list_keys(self, directory: str) -> list[str]:
        file_system, root = self._connect()
        with self._translate_errors(directory):
            paths = file_system.find(self._get_path(directory))
        return self._to_keys(paths, root)

    def glob_keys(self, pattern: str) -> list[str]:
        file_system, root = self._connect()
        with self._translate_errors(pattern):
            return self._to_keys(file_system.glob(f"{root}/{pattern}"), root)

    def is_directory(self, key: str) -> bool:
        # An HTTP server need not list the root, and listing a file would download it.
        if self._protocol in _HTTP and (not key or key.lower().endswith(_FILE_SUFFIXES)):
            return not key
        with suppress(FileNotFoundError), self._translate_errors(key):
            file_system, path = self._connect()[0], self._get_path(key)
            if self._protocol in _HTTP:
                return bool(file_system.isdir(path))
            return bool(file_system.info(path)["type"] == "directory")  # `isdir` hides a denial
        return False

    def _to_keys(self, paths: list[str], root: str) -> list[str]:
        keys = [path[len(root) + 1 :] for path in paths if path.startswith(f"{root}/")]
        return list(map(unquote, keys)) if self._protocol in _HTTP else keys

    def _format_version(self, key: str, size: int, validator: str) -> bytes:
        return os.fsencode(f"url {self.root}/{key} {size} {validator if size else ''}")

    def _get_path(self, key: str) -> str:
        root = self._connect()[1]
        return f"{root}/{quote(os.fsencode(key)) if self._protocol in _HTTP else key}".rstrip("/")

    def _request(self, key: str, start: int, stop: int | None) -> _Response:
        self._connect()  # reports a missing backend before the imports below fail
        with self._translate_errors(key):
            if self._protocol in _HTTP:
                response = self._request_http(key, start, stop)
            elif self._protocol in _S3:
                response = self._request_s3(key, start, stop)
            else:
                response = self._request_generic(key, start, stop)
            expected = len(range(response.size)[start:stop])
            if len(response.data) != expected:
                raise OSError(f"received {len(response.data):,} of {expected:,} bytes")
            return response

    def _request_http(self, key: str, start: int, stop: int | None) -> _Response:
        import aiohttp

        responses = []

        async def inspect_response(response: aiohttp.ClientResponse) -> None:
            responses.append(response)
            try:
                if response.status == 200 and self.has_archives:
                    raise OSError("the server ignores Range, which an archive needs")
                _validate_size(key, response.content_length or 0)
            except OSError:
                response.close()
                raise

        url = self._get_path(key) + self._query
        is_partial = (start, stop) != (0, None) and self._supports_ranges
        byte_range = (start, stop or 2**62) if is_partial else ()
        try:
            data = self._connect()[0].cat_file(url, *byte_range, raise_for_status=inspect_response)
        except (ValueError, aiohttp.ClientResponseError):
            # 416: `start` is past the end. 200: the server ignored the range.
            if not (is_partial and responses and responses[-1].status in (200, 416)):
                raise
            data = b""
        headers = responses[-1].headers
        validator = headers.get("ETag") or headers.get("Last-Modified", "")
        if not is_partial:
            return _Response(data[start:stop], len(data), validator)
        first, size = _parse_content_range(headers.get("Content-Range"))
        if size is None and not self.has_archives:
            self._supports_ranges = False
            return self._request_http(key, start, stop)
        if size is None or first not in (None, start):
            raise OSError("the response's Content-Range is missing or is not the requested one")
        return _Response(data, size, validator)

    def _request_s3(self, key: str, start: int, stop: int | None) -> _Response:
        """`cat_file` would drop the response's ETag."""
        from fsspec.asyn import sync
        from s3fs.core import _error_wrapper as call_with_retries

        file_system = self._connect()[0]
        bucket, path, _ = file_system.split_path(self._get_path(key))
        request = {"Bucket": bucket, "Key": path}
        if start or stop is not None:
            request["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"

        async def read_object() -> _Response:
            response = await file_system._call_s3("get_object", **request)
            try:
                _validate_size(key, response["ContentLength"])
                size = _parse_content_range(response.get("ContentRange"))[1]
                data = await response["Body"].read()
                return _Response(data, size or len(data), response.get("ETag", ""))
            finally:
                response["Body"].close()

        if not path:
            raise FileNotFoundError
        try:
            return sync(
                file_system.loop, call_with_retries, read_object, retries=file_system.retries
            )
        except OSError as error:
            if "InvalidRange" not in str(error.__cause__):
                raise
            return _Response(b"", *self._get_status(key))

    def _request_generic(self, key: str, start: int, stop: int | None) -> _Response:
        size, validator = self._get_status(key)
        span = range(size)[start:stop]
        _validate_size(key, len(span))
        path = self._get_path(key)
        data = self._connect()[0].cat_file(path, span.start, span.stop) if span else b""
        if self._get_status(key) != (size, validator):
            raise OSError("it changed while it was read")
        return _Response(data, size, validator)

    def _get_status(self, key: str) -> tuple[int, str]:
        file_system, path = self._connect()[0], self._get_path(key)
        file_system.invalidate_cache(path)
        info = file_system.info(path)
        if info["type"] == "directory":
            raise FileNotFoundError
        values = (info.get(name) for name in _VERSION_FIELDS.split())
        return info["size"], str(next(filter(None, values), ""))

    def _connect(self) -> tuple[Any, str]:
        """This process's file system, and the path of the root in it."""
        if self._connection is None or self._connection[0] != os.getpid():
            import fsspec

            if self._connection is not None:
                _inherited_file_systems.append(self._connection)
            try:
                file_system, root = fsspec.url_to_fs(self._url, **self._get_options())
            except ImportError as error:
                extra, package = _EXTRAS.get(self._protocol, (None, None))
                hint = f"pip install {package} (the extra `{extra}`)" if extra else str(error)
                raise ConfigError(f"{self.root}: its backend is not installed; {hint}") from None
            except Exception as error:  # each backend validates its options in its own way
                raise ConfigError(
                    f"{self.root}: cannot be opened ({self._describe(error)})"
                ) from None
            self._connection = os.getpid(), file_system, root.rstrip("/")
        return self._connection[1:]

    def _get_options(self) -> dict[str, Any]:
        options = copy.copy(self._options)
        if self._protocol in _HTTP:
            import aiohttp

            timeout = aiohttp.ClientTimeout(
                _TOTAL_TIMEOUT_SECONDS, None, _IDLE_TIMEOUT_SECONDS, _IDLE_TIMEOUT_SECONDS
            )
            options["client_kwargs"] = {"timeout": timeout, **options.get("client_kwargs", {})}
            options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {})}
        elif self._protocol in _S3:
            pool = {"max_pool_connections": MAX_CONCURRENT_REQUESTS}
            options["config_kwargs"] = pool | options.get("config_kwargs", {})
        # A cached instance would also keep its listings from an earlier run.
        return {"skip_instance_cache": True} | options

    @contextmanager
    def _translate_errors(self, key: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "no such object") from None
        except ConfigError:
            raise
        except Exception as error:  # the backends share no base class
            if isinstance(error, PermissionError) or getattr(error, "status", 0) in (401, 403):
                reason = "access is denied; check the credentials in storage_options"
            elif "Timeout" in type(error).__name__:
                reason = "the request timed out; check the connection and the server"
            else:
                reason = f"the request failed ({self._describe(error)})"
            raise StorageError(f"{self.root}/{key}: {reason}") from None

    def _describe(self, error: Exception) -> str:
        """The error's text, without any value of `storage_options`."""
        if isinstance(status := getattr(error, "status", None), int):
            return f"HTTP status {status}"
        text = str(error) if type(error) is OSError else f"{type(error).__name__}: {error}"
        secrets = [*_iterate_strings(self._options), *_USER_INFO.findall(self._url), self._query]
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret, "***").replace(secret.partition("://")[2] or secret, "***")
        return text


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)


def _parse_content_range(header: str | None) -> tuple[int | None, int | None]:
    """The first byte of a partial response and the size of its object, where they are given."""
    match = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(?:(\d+)|\*)", header or "")
    first, size = match.groups() if match else (None, None)
    return None if first is None else int(first), None if size is None else int(size)


def _validate_size(key: str, size: int) -> None:
    limit = MAX_TEXT_BYTES if key.lower().endswith(".json") else MAX_IMAGE_FILE_BYTES
    if size > limit:
        raise OSError(f"its {size:,} bytes are past the limit of {limit:,}")
