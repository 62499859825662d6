"""HTTP downloads: resumption, retries and invalid responses."""

import stat

import pytest

from faceverify.datasets.download import transfer
from support.downloads import ARCHIVE, HTML_PAGE, PAIRS, assert_contains_only_lfw, read_files, register_lfw


@pytest.fixture
def delays(monkeypatch):
    """The list of arguments passed to a mock of `time.sleep`."""
    recorded_delays = []
    monkeypatch.setattr(transfer.time, "sleep", recorded_delays.append)
    return recorded_delays


def get_range_headers(server):
    return [byte_range for path, byte_range in server.requests if path == "/lfw.tgz"]


def test_download_uses_first_working_url_once(server, fetch_data, tmp_path, capsys):
    register_lfw(f"{server.url}/absent", f"{server.url}/moved")
    fetch_data("lfw")
    assert_contains_only_lfw(tmp_path / "data")
    assert not (tmp_path / "data/lfw/lfw/A/A_0001.jpg").stat().st_mode & (stat.S_ISUID | stat.S_IXUSR)
    server.requests.clear()
    fetch_data("LFW")
    assert not server.requests and capsys.readouterr().out.count("contains 8 images, 4 identities, 4 pairs.") == 2


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_resumes_after_dropped_connection(server, fetch_data, tmp_path, supports_ranges):
    server.byte_limits = [5000, 6000]
    server.supports_ranges = supports_ranges
    fetch_data("lfw")
    assert get_range_headers(server) == [None, "bytes=5000-", "bytes=11000-" if supports_ranges else "bytes=6000-"]
    assert_contains_only_lfw(tmp_path / "data")


def test_download_resumes_across_runs_despite_login_page(server, fetch_data, tmp_path):
    server.byte_limits = [5000, 0, 0]
    with pytest.raises(SystemExit, match=r"(?s)failed repeatedly, after 5,000 bytes.*again to resume"):
        fetch_data("lfw")
    server.files["/lfw.tgz"] = HTML_PAGE
    server.supports_ranges = False
    with pytest.raises(SystemExit, match="a web page"):
        fetch_data("lfw")
    assert not (tmp_path / "data/lfw").exists()
    server.files["/lfw.tgz"] = ARCHIVE
    server.supports_ranges = True
    server.requests.clear()
    fetch_data("lfw")
    assert server.requests == [("/lfw.tgz", "bytes=5000-")]
    assert_contains_only_lfw(tmp_path / "data")


@pytest.mark.parametrize("status", [202, 408, 429, 500, 502, 503, 504])
def test_download_retries_retryable_status_with_backoff(server, fetch_data, tmp_path, partial_path, delays, status):
    server.queued_responses = [(status, b"", {}), (status, HTML_PAGE, {}), (status, b"", {})]
    fetch_data("lfw")
    assert delays == [1, 2, 4]
    assert get_range_headers(server) == ["bytes=5000-"] * 4
    assert_contains_only_lfw(tmp_path / "data")


@pytest.mark.parametrize(
    ("retry_after", "expected_delay"),
    [
        ("7", 7),
        ("0", 0),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 37),  # RFC 9110's three date formats, against the response's Date
        ("Sunday, 06-Nov-94 08:49:37 GMT", 37),
        ("Sun Nov  6 08:49:37 1994", 37),
        ("Sun, 06 Nov 1994 08:00:00 GMT", 0),
        ("-5", 1),
        ("soon", 1),
    ],
)
def test_retry_after_header_sets_delay(server, fetch_data, delays, retry_after, expected_delay):
    server.queued_responses = [(429, b"", {"Retry-After": retry_after})]
    fetch_data("lfw")
    assert delays == [expected_delay]


@pytest.mark.parametrize(
    ("response", "message", "expected_delays"),
    [
        ((202, b"", {}), "returned 202", [1, 2, 4, 8, 16]),
        ((503, b"", {"Retry-After": 86_400}), "Retry-After of 86,400 seconds", []),
        ((204, b"", {}), "returned 204", []),
        ((403, b"", {}), "returned 403", []),
        ((403, b"", {"Retry-After": 3}), "returned 403", [3] * 5),
        ((200, b"", {}), "do not have the checksum", []),
        ((200, b'{"error": "quota"}' * 1000, {}), "do not have the checksum", []),
        ((200, ARCHIVE[:100], {"Content-Length": len(ARCHIVE)}), "failed repeatedly", []),
        ((206, ARCHIVE[:9], {"Content-Range": "bytes 7-15/99"}), "expected bytes from 5000", []),
    ],
    ids=["202", "long delay", "204", "403", "rate limit", "empty", "error as body", "short restart", "wrong range"],
)
def test_failed_download_preserves_partial_file(
    server, fetch_data, partial_path, delays, response, message, expected_delays
):
    server.queued_responses = [response] * 10
    with pytest.raises(SystemExit, match=f"(?s){message}.*again to resume"):
        fetch_data("lfw")
    assert delays == expected_delays
    assert read_files(partial_path.parent) == {"lfw.tgz": ARCHIVE[:5000], "pairs.txt": PAIRS}


def test_download_continues_after_incomplete_range_response(server, fetch_data, tmp_path, partial_path):
    server.queued_responses = [(206, ARCHIVE[5000:6000], {"Content-Range": f"bytes 5000-5999/{len(ARCHIVE)}"})]
    fetch_data("lfw")
    assert get_range_headers(server) == ["bytes=5000-", "bytes=6000-"]
    assert_contains_only_lfw(tmp_path / "data")


@pytest.mark.parametrize("size", [100, len(ARCHIVE) + 1])
def test_download_replaces_corrupt_partial_file(server, fetch_data, tmp_path, partial_path, size):
    partial_path.write_bytes(bytes(size))
    fetch_data("lfw")
    assert get_range_headers(server) == [f"bytes={size}-", None]
    assert_contains_only_lfw(tmp_path / "data")


@pytest.mark.parametrize(
    ("body", "content_type", "message"),
    [
        (ARCHIVE[:-1] + b"x", None, "do not have the checksum of lfw.tgz"),
        (HTML_PAGE, "text/html; charset=utf-8", "a web page, not lfw.tgz"),
        (HTML_PAGE, "application/gzip", "a web page, not lfw.tgz"),
        (None, None, "returned 404"),
        (bytes(200_000), None, "over the limit"),
    ],
    ids=["checksum", "page", "mislabelled page", "absent", "huge"],
)
def test_download_reports_and_discards_invalid_response(
    server, fetch_data, tmp_path, monkeypatch, body, content_type, message
):
    monkeypatch.setattr(transfer, "MAX_BYTES", 100_000)
    server.files["/lfw.tgz"] = body
    server.html_content_type = content_type
    with pytest.raises(SystemExit, match=f"(?s){message}.*--from"):
        fetch_data("lfw")
    assert {name for name, content in read_files(tmp_path / "data").items() if content} == {".lfw-downloads/pairs.txt"}
