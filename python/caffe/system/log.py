"""Logging in glog's format, which `caffe.formats.log_parser` and many users' scripts parse."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

logger = logging.getLogger("caffe")


class _GlogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        microseconds = int(record.created % 1 * 1e6)
        timestamp = f"{self.formatTime(record, '%m%d %H:%M:%S')}.{microseconds:06d}"
        location = f"{record.filename}:{record.lineno}"
        return f"{record.levelname[0]}{timestamp} {record.process:5d} {location}] {record.getMessage()}"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        erase_line = "\r\x1b[K" if sys.stderr.isatty() else ""  # erases the progress bar, which is redrawn below
        try:
            print(erase_line + self.format(record), file=sys.stderr, flush=True)
        except OSError:  # a closed terminal or pipe must not prevent the final snapshot
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def init_log(level: int = 0, stderr: bool = True) -> None:
    """Set the verbosity of the Caffe log.

    Parameters
    ----------
    level : int
        The minimum glog severity: 0 for INFO, 1 for WARNING, 2 for ERROR.
    stderr : bool
        If False, only errors are written to stderr.
    """
    logger.setLevel(logging.INFO + 10 * level)
    _stderr_handler.setLevel(logging.NOTSET if stderr else logging.ERROR)


@contextmanager
def suppress_info_logs() -> Iterator[None]:
    """Raise the level of the Caffe logger to at least WARNING inside the block, and restore it on exit."""
    previous_level = logger.level
    logger.setLevel(max(previous_level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(previous_level)


@contextmanager
def subscribe_to_log(handler: logging.Handler) -> Iterator[None]:
    """Pass all INFO records to `handler` inside the block. The other handlers keep the current verbosity."""
    logger_level = logger.level
    handler_levels = {other: other.level for other in logger.handlers}
    for other, level in handler_levels.items():
        other.setLevel(max(level, logger_level))
    logger.setLevel(min(logger_level, logging.INFO))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logger_level)
        for other, level in handler_levels.items():
            other.setLevel(level)


def log(message: str) -> None:
    """Write a line to the Caffe log at INFO severity.

    Parameters
    ----------
    message : str
        The text. It is prefixed with the caller's file name and line number.
    """
    logger.info(message, stacklevel=2)


def configure_log(level: int | None, directory: str | None) -> None:
    """Set the minimum severity to `level` (-minloglevel), and copy the log to a new file in `directory` (-log_dir).

    Either step is skipped if its argument is None.
    """
    if level is not None:
        init_log(level)
    if not directory:
        return
    Path(directory).mkdir(parents=True, exist_ok=True)
    log_path = Path(directory) / f"caffe.log.INFO.{time.strftime('%Y%m%d-%H%M%S')}.{os.getpid()}"
    _add_handler(logging.FileHandler(log_path, encoding="utf-8"))
    link_path = log_path.with_name("caffe.INFO")
    link_path.unlink(missing_ok=True)
    with suppress(OSError):  # Windows and FAT file systems may not support symbolic links
        link_path.symlink_to(log_path.name)


def _add_handler(handler: logging.Handler) -> logging.Handler:
    handler.setFormatter(_GlogFormatter())
    logger.addHandler(handler)
    return handler


logger.propagate = False
_stderr_handler = _add_handler(_StderrHandler())
init_log(int(os.environ.get("GLOG_minloglevel") or 0))  # noqa: SIM112
