"""An HTTP server with injectable faults, and a real S3 server, both on the loopback interface."""

import os
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

S3_KEY = "dummy-access-key"
S3_SECRET = "dummy-secret-key"


class Request(NamedTuple):
    path: str
    byte_count: int  # in the response's body
    headers: dict
    query: str


class FileServer(ThreadingHTTPServer):
    """Serves `directory`, with ranges and ETags.

    Attributes:
        delay: seconds added to each request.
        get_fault: from a request's path to None, an HTTP status, "stall", "disconnect" (in the
            middle of the body), "short" (a body that is consistent with its own headers) or
            "ignore_range".
    """

    request_queue_size = 512

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), _RangeHandler)
        self.directory = directory
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.delay = 0
        self.sends_etag = True
        self.get_fault = lambda path: None
        self.requests = []
        self.stopped = threading.Event()

    def handle_error(self, request, client_address):
        """Clients close their connections at any time."""


class _RangeHandler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.directory)

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server = self.server
        url = urlsplit(self.path)
        name = unquote(url.path)
        path = self.translate_path(self.path)
        time.sleep(server.delay)
        fault = server.get_fault(name)
        status, headers, body = 404, {}, b""
        if isinstance(fault, int):
            status = fault
        elif os.path.isdir(path):
            return super().do_GET()
        elif os.path.isfile(path):
            status, headers, body = self.read_file(path, fault)
        server.requests.append(Request(name, len(body), dict(self.headers), url.query))
        if fault == "stall":
            server.stopped.wait()
        body = body[:-1] if fault == "short" else body
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.close_connection = fault == "disconnect"
        self.wfile.write(body[: len(body) // 2] if fault == "disconnect" else body)

    def read_file(self, path, fault):
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            size = status.st_size
            headers = {"ETag": f'"{status.st_mtime_ns}"'} if self.server.sends_etag else {}
            if match is None or fault == "ignore_range":
                return 200, headers, file.read()
            first, last = int(match[1]), min(int(match[2] or size), size - 1)
            if first >= size:
                return 416, {"Content-Range": f"bytes */{size}"}, b""
            file.seek(first)
            headers["Content-Range"] = f"bytes {first}-{last}/{size}"
            return 206, headers, file.read(last + 1 - first)


@contextmanager
def serve_http(directory):
    with FileServer(directory) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopped.set()
            server.shutdown()


@contextmanager
def serve_s3(rclone, directory):
    """Yields the `storage_options` of a server whose buckets are `directory`'s subdirectories."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [rclone, "serve", "s3", directory, "--addr", f"127.0.0.1:{port}", "--quiet"]
    command += ["--auth-key", f"{S3_KEY},{S3_SECRET}", "--dir-cache-time", "0s", "--config", ""]
    with subprocess.Popen(command) as process:
        try:
            _wait_until_listening(process, port)
            yield {
                "key": S3_KEY,
                "secret": S3_SECRET,
                "endpoint_url": f"http://127.0.0.1:{port}",
                "client_kwargs": {"region_name": "us-east-1"},
            }
        finally:
            process.kill()


def _wait_until_listening(process, port, timeout=60):
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise RuntimeError(f"the S3 server did not listen on port {port}")
