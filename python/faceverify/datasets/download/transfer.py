"""Resumable HTTP download of one file, with retries and checksum verification."""

import hashlib
import http.client
import logging
import math
import re
import ssl
import time
import urllib.error
import urllib.request
from datetime import UTC, datetime
from email.message import Message
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path

from tqdm import tqdm

from faceverify.datasets.registry import PublishedFile
from faceverify.errors import InputError

logger = logging.getLogger(__name__)

MAX_BYTES = 4 << 30
BLOCK_BYTES = 1 << 16
TIMEOUT_SECONDS = 30  # without receiving a byte
MAX_CONNECTIONS = 20  # per URL, as long as they make progress
# File hosts return 202, with no file, while they prepare it or limit a client's request rate.
RETRYABLE_STATUSES = {202, 408, 429, 500, 502, 503, 504}
MAX_RETRIES = 5  # consecutive, per URL
MAX_DELAY_SECONDS = 600


def download_file(file: PublishedFile, directory: Path) -> Path:
    """Download `file` into `directory` from the first working URL, and return its path. A partial file is resumed."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / file.name
    if path.exists() and has_valid_checksum(path, file):
        return path
    lines = [f"could not download {file.name}"]
    for url in file.urls:
        logger.info("Downloading %s from %s", file.name, url)
        try:
            _download_verified_file(url, file, path)
            return path
        except InputError as error:
            lines.append(f"  {url}: {error}")
    remedy = "Run the command again to resume" if _get_size(path) else "Try again later"
    raise InputError("\n".join([*lines, f"{remedy}, or download it manually and pass it to --from."]))


def has_valid_checksum(path: Path, file: PublishedFile) -> bool:
    """Return whether the content at `path` has the checksum of `file`; True if no checksum is known."""
    if not file.checksum:
        return True
    algorithm, _, expected_digest = file.checksum.partition(":")
    with path.open("rb") as stream:
        content_hash = hashlib.file_digest(stream, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return content_hash.hexdigest() == expected_digest


def describe_mismatch(path: Path, file: PublishedFile) -> str:
    """Return the error message for a file at `path` that does not have the checksum of `file`."""
    with path.open("rb") as stream:
        if stream.read(512).lstrip().startswith(b"<"):
            return f"it is a web page, not {file.name}"
    expected = f"{file.checksum}, from {file.source}"
    return f"its {_get_size(path):,} bytes do not have the checksum of {file.name} ({expected})"


def _download_verified_file(url: str, file: PublishedFile, path: Path) -> None:
    is_resumed = _get_size(path) > 0
    _download_remaining_bytes(url, file, path)
    if has_valid_checksum(path, file):
        return
    reason = describe_mismatch(path, file)
    path.unlink()
    if not is_resumed:
        raise InputError(reason)
    _download_verified_file(url, file, path)  # the partial file of a previous run may have been corrupt


def _download_remaining_bytes(url: str, file: PublishedFile, path: Path) -> None:
    stall_count = 0
    for _ in range(MAX_CONNECTIONS):
        offset = _get_size(path)
        try:
            with _open_response(url, offset) as response:
                _save_response(response, file, path)
            return
        except urllib.error.HTTPError as error:
            if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE or not offset:
                raise InputError(f"the server returned {error.code} {error.reason}") from None
            return  # the file has its full length, so the checksum decides
        except urllib.error.URLError as error:
            raise InputError(f"the connection failed ({error.reason})") from None
        except http.client.HTTPException, ConnectionError, TimeoutError, ssl.SSLError:
            stall_count = 0 if _get_size(path) > offset else stall_count + 1
            if stall_count == 2:
                break
            logger.warning(f"The connection was lost after {_get_size(path):,} bytes; retrying")
    raise InputError(f"the connection failed repeatedly, after {_get_size(path):,} bytes")


def _open_response(url: str, offset: int) -> http.client.HTTPResponse:
    """Request `url` from byte `offset`, and return the response.

    A retryable status is retried up to MAX_RETRIES times. Any other failure status raises HTTPError.
    """
    headers = {"User-Agent": "faceverify"} | ({"Range": f"bytes={offset}-"} if offset else {})
    retry_count = 0
    while True:
        try:
            response = urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=TIMEOUT_SECONDS)
            if response.status in (HTTPStatus.OK, HTTPStatus.NON_AUTHORITATIVE_INFORMATION, HTTPStatus.PARTIAL_CONTENT):
                return response
            raise urllib.error.HTTPError(url, response.status, response.reason, response.headers, response)
        except urllib.error.HTTPError as error:
            error.close()
            if not _is_retryable(error.code, error.headers) or retry_count == MAX_RETRIES:
                raise
            status = f"{error.code} {error.reason}"
            delay = _get_retry_delay(error.headers, retry_count)
        if delay > MAX_DELAY_SECONDS:
            raise InputError(f"HTTP {status} has a Retry-After of {delay:,} seconds; the limit is {MAX_DELAY_SECONDS}")
        logger.warning("The server returned %s; retrying in %d s", status, delay)
        time.sleep(delay)
        retry_count += 1


def _save_response(response: http.client.HTTPResponse, file: PublishedFile, path: Path) -> None:
    """Append the body of `response` to the partial file at `path`.

    If the server ignored the Range header, the body replaces the partial file only if it is longer or has the checksum
    of `file`.
    """
    if response.headers.get_content_type() == "text/html":
        raise InputError(f"it is a web page, not {file.name}; the file may have moved, or need a login")
    offset, total_size = 0, response.length
    if response.status == HTTPStatus.PARTIAL_CONTENT:
        content_range = response.headers.get("Content-Range", "")
        match = re.fullmatch(r"bytes (\d{1,18})-(\d{1,18})/(\d{1,18}|\*)", content_range.strip())
        if not match or int(match[1]) not in (0, _get_size(path)):
            raise InputError(f"the server sent Content-Range {content_range!r}; expected bytes from {_get_size(path)}")
        offset = int(match[1])
        total_size = int(match[2]) + 1 if match[3] == "*" else int(match[3])
    if offset == _get_size(path):
        _append_body(response, path, total_size)
        return
    # The server ignored Range, and its body may be anything, such as an error message with status 200.
    restart_path = path.with_name(f"{path.name}.restart")
    restart_path.write_bytes(b"")
    try:
        _append_body(response, restart_path, total_size)
    except BaseException:
        if _get_size(restart_path) > _get_size(path):
            restart_path.replace(path)
        raise
    else:
        if not has_valid_checksum(restart_path, file):
            raise InputError(describe_mismatch(restart_path, file))
        restart_path.replace(path)
    finally:
        restart_path.unlink(missing_ok=True)


def _is_retryable(status: int, headers: Message) -> bool:
    """Return whether a request that failed with `status` and `headers` should be retried.

    Some hosts signal rate limiting with status 403 and a Retry-After header.
    """
    return status in RETRYABLE_STATUSES or (status == HTTPStatus.FORBIDDEN and "Retry-After" in headers)


def _get_retry_delay(headers: Message, retry_count: int) -> int:
    """Return the delay in seconds: a valid Retry-After in `headers` (RFC 9110), or else `2 ** retry_count`."""
    retry_after = headers.get("Retry-After", "").strip()
    try:
        if retry_after.isdecimal():
            return int(retry_after)
        retry_time = _parse_http_date(retry_after)
    except ValueError:
        return 2**retry_count
    try:
        response_time = _parse_http_date(headers.get("Date", ""))  # the server's clock may differ from ours
    except ValueError:
        response_time = datetime.now(UTC)
    return max(0, math.ceil((retry_time - response_time).total_seconds()))


def _parse_http_date(text: str) -> datetime:
    date = parsedate_to_datetime(text)
    return date.replace(tzinfo=date.tzinfo or UTC)


def _append_body(response: http.client.HTTPResponse, path: Path, total_size: int | None) -> None:
    size = _get_size(path)
    progress = tqdm(desc=path.name, total=total_size, initial=size, unit="B", unit_scale=True, disable=None)
    with progress, path.open("ab") as stream:
        while block := response.read1(BLOCK_BYTES):
            size += len(block)
            if (min_size := max(size, total_size or 0)) > MAX_BYTES:
                raise InputError(f"the response has at least {min_size:,} bytes, over the limit of {MAX_BYTES:,}")
            stream.write(block)
            progress.update(len(block))
    if total_size is not None and size < total_size:
        # `read1` reports a premature end as a normal end of file.
        raise ConnectionError(f"{path.name}: received {size:,} bytes; expected {total_size:,}")


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
