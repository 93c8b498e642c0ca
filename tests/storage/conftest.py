import os
import shutil

import pytest

from tests.support.servers import serve_http, serve_s3


@pytest.fixture(autouse=True)
def isolate_aws_environment(monkeypatch):
    """Keeps botocore from reading the user's credentials or contacting a metadata service."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)


@pytest.fixture
def http_server(tmp_path):
    """Serves `tmp_path`."""
    pytest.importorskip("aiohttp")
    with serve_http(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The directory that holds its buckets, and its `storage_options`."""
    pytest.importorskip("s3fs")
    if (rclone := shutil.which(os.environ.get("RCLONE", "rclone"))) is None:
        pytest.skip("needs an S3 server: install rclone, or set RCLONE to its path")
    directory = tmp_path_factory.mktemp("s3")
    with serve_s3(rclone, directory) as options:
        yield directory, options


@pytest.fixture
def s3_bucket(s3_server):
    """A new bucket's directory and URL, and the server's `storage_options`."""
    root, options = s3_server
    directory = root / f"bucket{len(os.listdir(root))}"
    directory.mkdir()
    return directory, f"s3://{directory.name}", options
