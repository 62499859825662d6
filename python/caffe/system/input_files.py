"""Opening input files so that a device, a pipe with no writer or an oversized file is rejected immediately."""

import os
import stat
from io import BufferedReader, FileIO
from pathlib import Path

from caffe.errors import CaffeError
from caffe.system.atomic_write import StrPath

_CHUNK_BYTES = 1 << 20


class InputFileError(CaffeError):
    """An input path is a device or an empty pipe, or is too large. The message starts with the path."""


def split_path_list(text: str) -> list[str]:
    """Return the comma-separated paths in `text`, or `text` alone if a file has that name."""
    return [text] if Path(text).is_file() else [path.strip() for path in text.split(",")]


def open_input(path: StrPath) -> BufferedReader:
    """Return a buffered binary reader for `path`.

    Raises InputFileError if `path` is a device, or a pipe with neither data nor a writer.
    """
    mode = Path(path).stat().st_mode
    if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
        raise InputFileError(f"{path} is a device; expected a regular file or a pipe")
    if not stat.S_ISFIFO(mode):
        return Path(path).open("rb")
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))  # a blocking open waits for a writer
    os.set_blocking(descriptor, True)
    pipe = os.fdopen(descriptor, "rb")
    if not pipe.peek(1):
        pipe.close()
        raise InputFileError(f"{path} is a pipe that has no writer or was already read; pass a regular file")
    return pipe


def read_input(path: StrPath, max_bytes: int, file_type: str) -> bytes:
    """Return the bytes of `path`, a regular file or a pipe. `file_type`, such as "an image", appears in errors.

    Raises InputFileError as `open_input` does, or if the content exceeds `max_bytes`.
    """
    status = os.stat(path)  # noqa: PTH116 (a Path or a buffer per training image would hold the GIL for too long)
    if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= max_bytes:
        with FileIO(path) as regular_file:
            return regular_file.readall()
    with open_input(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size <= max_bytes:
            chunks = [file.read(size)]
            while size <= max_bytes and (chunk := file.read(_CHUNK_BYTES)):  # a pipe reports no size
                chunks.append(chunk)
                size += len(chunk)
    if size > max_bytes:
        limit = f"{max_bytes / 2**30:.0f} GiB" if max_bytes >= 1 << 30 else f"{max_bytes >> 20} MiB"
        raise InputFileError(f"{path} is over the limit of {limit} for {file_type}: it has at least {size:,} bytes")
    return b"".join(chunks)


def require_regular_file(path: StrPath) -> None:
    """Raise InputFileError if `path` is a device or a pipe. Use it for formats that are read more than once."""
    mode = Path(path).stat().st_mode
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):  # `open` reports a directory
        raise InputFileError(f"{path} is a device or a pipe (mode {stat.filemode(mode)}); expected a regular file")
