"""Download fixtures. The published URLs are removed before each test, so every request goes to 127.0.0.1."""

import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from faceverify.cli import main
from faceverify.datasets.registry import DATASETS
from support.downloads import ARCHIVE, HTML_PAGE, PAIRS, PUBLISHED_DATASETS, register_lfw


class FileRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        byte_range = self.headers["Range"]
        server.requests.append((self.path, byte_range))
        if self.path == "/lfw.tgz" and server.queued_responses:
            return self.send_body(*server.queued_responses.pop(0))
        if self.path.startswith("/moved"):
            return self.send_body(302, b"", {"Location": self.path.removeprefix("/moved")})
        if (body := server.files.get(self.path)) is None:
            return self.send_body(404, b"", {})
        if not byte_range or not server.supports_ranges:
            return self.send_body(200, body, {})
        if (start := int(byte_range.removeprefix("bytes=").removesuffix("-"))) >= len(body):
            return self.send_body(416, b"", {})
        return self.send_body(206, body[start:], {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"})

    def send_body(self, status, body, headers):
        self.send_response(status)
        content_type = self.server.html_content_type if body == HTML_PAGE else "application/octet-stream"
        for name, value in {"Content-Length": len(body), "Content-Type": content_type, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        limits = self.server.byte_limits  # the connection closes after each of these many bytes
        self.wfile.write(body[: limits.pop(0)] if limits and len(body) > len(PAIRS) else body)

    def date_time_string(self, timestamp=None):
        return "Sun, 06 Nov 1994 08:49:00 GMT"

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, spec in PUBLISHED_DATASETS.items():
        monkeypatch.setitem(DATASETS, name, replace(spec, files=tuple(replace(file, urls=()) for file in spec.files)))


@pytest.fixture
def server(offline):
    with HTTPServer(("127.0.0.1", 0), FileRequestHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {"/lfw.tgz": ARCHIVE, "/pairs.txt": PAIRS}
        server.requests, server.byte_limits, server.queued_responses = [], [], []
        server.supports_ranges = True
        server.html_content_type = "text/html"
        register_lfw(server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch_data(tmp_path):
    return lambda name, *options: main(["fetch_data", name, "--out", str(tmp_path / "data"), *map(str, options)])


@pytest.fixture
def partial_path(tmp_path):
    """The path of a partial download that has the first 5,000 bytes of the archive."""
    path = tmp_path / "data/.lfw-downloads/lfw.tgz"
    path.parent.mkdir(parents=True)
    path.write_bytes(ARCHIVE[:5000])
    return path
