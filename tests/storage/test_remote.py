"""Reading by range from HTTP, S3 and other fsspec backends, and their faults."""

import os
import sys
import traceback

import fsspec
import pytest

from tests.storage.test_archives import FILES, assert_members_equal, write_tar, write_zip
from torchpose_data import ConfigError, DataError
from torchpose_data.storage.factory import open_location
from torchpose_data.storage.files import get_version, is_file, open_file, read_range

FAST_RETRIES = {"retries": 1, "retry_wait": 0}


def write_files(directory):
    for name, data in FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)


@pytest.fixture(params=["http", "s3", "generic"])
def backend(request, tmp_path):
    """A directory, its URL and the `storage_options` for it."""
    if request.param == "s3":
        return request.getfixturevalue("s3_bucket")
    if request.param == "http":
        return tmp_path, request.getfixturevalue("http_server").url, {}
    return tmp_path, f"local://{tmp_path}", {}


def test_objects_equal_files(backend):
    directory, url, options = backend
    write_files(directory / "set")
    root = open_location(f"{url}/set", options, is_root=True)
    assert_members_equal(root)
    assert not is_file(root / "missing.jpg")
    with open_file(root / "a.jpg") as file:
        assert file.seek(-9, os.SEEK_END) == len(FILES["a.jpg"]) - 9
        assert file.read() == FILES["a.jpg"][-9:]


def test_remote_archives_equal_files(backend):
    directory, url, options = backend
    write_zip(directory / "a.zip")
    for index, item in enumerate(FILES.items()):
        write_tar(directory / f"{index}.tar", dict([item]))
    for specifier in (f"{url}/a.zip", f"{url}/*.tar", [f"{url}/{i}.tar" for i in range(4)]):
        assert_members_equal(open_location(specifier, options))


def test_version_changes_with_content(backend):
    directory, url, options = backend
    location = open_location(f"{url}/a.jpg", options)
    versions = set()
    for content in (b"one", b"two"):
        (directory / "a.jpg").write_bytes(content)
        os.utime(directory / "a.jpg", (content[0], content[0]))
        versions |= {get_version(location), read_range(location, 1, 2)[1]}
    assert len(versions) == 2


def test_remote_archive_that_changes_raises(backend):
    directory, url, options = backend
    write_tar(directory / "a.tar")
    root = open_location(f"{url}/a.tar", options)
    os.utime(write_tar(directory / "a.tar", {"a.jpg": bytes(3000)}), (1, 1))
    with pytest.raises(DataError, match=r"a\.tar/a\.jpg: the archive changed"):
        read_range(root / "a.jpg")


def test_chained_url(tmp_path):
    write_zip(tmp_path / "a.zip")
    root = open_location(f"zip://sub::file://{tmp_path}/a.zip", is_root=True)
    assert read_range(root / "ü b.jpg", 3, 9)[0] == b"abcabc"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (401, "access is denied"),
        (403, "access is denied"),
        (503, "HTTP status 503"),
        ("stall", "timed out"),
        ("disconnect", "request failed"),
        ("short", "received 9 of 10 bytes|request failed"),
    ],
)
def test_http_fault_names_object_and_hides_options(http_server, tmp_path, fault, message):
    write_files(tmp_path)
    http_server.get_fault = lambda path: fault
    token = os.urandom(8).hex()
    options = FAST_RETRIES | {"headers": {"Authorization": token}, "params": {"key": token}}
    options |= {"timeout": 0.1} if fault == "stall" else {}
    with pytest.raises(DataError, match=rf"/a\.jpg: .*({message})") as caught:
        read_range(open_location(f"{http_server.url}/a.jpg", options), 0, 10)
    assert http_server.requests[0].headers["Authorization"] == token
    assert token not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("fault", [503, "disconnect"])
def test_transient_http_fault_is_retried(http_server, tmp_path, fault):
    write_files(tmp_path)
    http_server.get_fault = lambda path: None if http_server.requests else fault
    location = open_location(f"{http_server.url}/a.jpg", FAST_RETRIES)
    assert read_range(location, 5, 50)[0] == FILES["a.jpg"][5:50]
    assert len(http_server.requests) == 2


def test_server_without_ranges_serves_files_but_not_archives(http_server, tmp_path):
    write_files(tmp_path / "set")
    write_zip(tmp_path / "a.zip")
    http_server.get_fault = lambda path: "ignore_range"
    assert_members_equal(open_location(f"{http_server.url}/set", is_root=True))
    with pytest.raises(DataError, match=r"a\.zip: .*ignores Range"):
        open_location(f"{http_server.url}/a.zip")


def test_version_is_content_hash_without_etag(http_server, tmp_path):
    http_server.sends_etag = False
    test_version_changes_with_content((tmp_path, http_server.url, {}))


def test_query_is_sent_but_not_shown(http_server, tmp_path):
    write_zip(tmp_path / "a.zip")
    root = open_location(f"{http_server.url}/a.zip?signature=abc")
    assert_members_equal(root)
    assert root == f"{http_server.url}/a.zip"
    assert {request.query for request in http_server.requests} == {"signature=abc"}


def test_name_cannot_leave_root_url(http_server):
    root = open_location(f"{http_server.url}/set", is_root=True)
    with pytest.raises(DataError, match="is outside"):
        read_range(root / "../a.jpg")
    assert not http_server.requests


def test_wrong_s3_credentials_are_reported_but_not_shown(s3_bucket):
    directory, url, options = s3_bucket
    write_files(directory)
    secret = os.urandom(8).hex()
    with pytest.raises(DataError, match=r"/a\.jpg: access is denied") as caught:
        read_range(open_location(f"{url}/a.jpg", options | {"secret": secret}))
    assert secret not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("extra", "package"), [("s3", "s3fs"), ("http", "aiohttp")])
def test_missing_backend_names_its_extra(monkeypatch, extra, package):
    def raise_import_error(*arguments, **options):
        raise ImportError

    monkeypatch.setattr(fsspec, "url_to_fs", raise_import_error)  # so nothing is contacted
    for module in (package, f"{package}.core"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"pip install {package} \(the extra `{extra}`"):
        read_range(open_location(f"{extra}://127.0.0.1/a.jpg"))
