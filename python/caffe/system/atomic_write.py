"""Atomic replacement of output files and directories, subject to `output_guard`."""

import ctypes
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from caffe.errors import CaffeError
from caffe.system.output_guard import StrPath as StrPath
from caffe.system.output_guard import check_output
from caffe.system.temporary_files import NEW, PREFIX, commit_files, create_scratch, sync_path, sync_tree

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # from Linux's fcntl.h and fs.h


@contextmanager
def atomic_path(target: StrPath) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or a directory; on success it replaces `target`.

    Parameters
    ----------
    target : path
        The output path. Missing parent directories are created, and a symbolic link is resolved. The temporary path
        has the same name, and so the same suffix.

    Raises
    ------
    OutputError
        If `check_output` rejects `target`.
    """
    resolved = Path(target).resolve()
    with _stage_outputs(resolved.parent, error_path=resolved) as scratch:
        check_output(target)
        temporary_path = scratch / NEW / resolved.name
        yield temporary_path
        check_output(target)
        _prepare_replacement(temporary_path, resolved)
        if not resolved.is_dir():
            temporary_path.replace(resolved)
        elif not _exchange_paths(temporary_path, resolved):
            commit_files(scratch, [resolved.name])
        sync_path(resolved.parent)


@contextmanager
def atomic_files(directory: StrPath, names: Iterable[str]) -> Iterator[Path]:
    """Yield a temporary directory in which to create `names`; on success they replace those in `directory` together.

    Other files in `directory` are preserved. It never contains both old and new files: if the process is killed
    between two renames, the watchdog process or the next run restores the old files.

    Parameters
    ----------
    directory : path
        The output directory. It is created if it is missing.
    names : iterable of str
        The relative paths of every file or directory that a result can have. Those that the block does not create are
        removed from `directory`, as they would be stale. The last name is removed first and added last, so put the
        file that marks a complete result there. Anything else that the block creates is discarded.

    Raises
    ------
    OutputError
        If `check_output` rejects one of the files.
    """
    directory = Path(directory)
    names = list(dict.fromkeys(names))
    with _stage_outputs(directory, error_path=directory) as scratch:
        for name in names:
            check_output(directory / name)
        yield scratch / NEW
        for name in names:
            check_output(directory / name)
            if (scratch / NEW / name).exists():
                _prepare_replacement(scratch / NEW / name, directory / name)
            elif (directory / name).is_dir():
                raise _create_os_error(errno.EISDIR, directory / name)
        commit_files(scratch, names)


@contextmanager
def _stage_outputs(directory: Path, error_path: Path) -> Iterator[Path]:
    """Yield a scratch directory inside `directory`, which is created if it is missing.

    On failure the created directories are removed, and an OSError about a temporary file or a full disk reports
    `error_path` as its file name.
    """
    missing_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    try:
        if directory.exists() and not directory.is_dir():
            raise _create_os_error(errno.ENOTDIR, directory)
        directory.mkdir(parents=True, exist_ok=True)
        with create_scratch(directory) as scratch:
            yield scratch
    except BaseException as error:
        if isinstance(error, OSError):  # write() names no file, and the temporary paths no longer exist
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            if is_full or Path(str(error.filename)).name.startswith(PREFIX):
                error.filename = str(error_path)
        with suppress(OSError):
            for path in missing_directories:
                path.rmdir()
        raise


def _prepare_replacement(temporary_path: Path, target: Path) -> None:
    """Flush `temporary_path` to the disk, and copy the permissions of `target` to it if `target` exists.

    Raises OSError if one is a directory and the other is a file.
    """
    sync_tree(temporary_path)
    if target.exists():
        if target.is_dir() != temporary_path.is_dir():
            raise _create_os_error(errno.EISDIR if target.is_dir() else errno.ENOTDIR, target)
        with suppress(OSError):  # not every file system has permissions
            shutil.copymode(target, temporary_path)


def _exchange_paths(source: Path, target: Path) -> bool:
    """Swap `source` and `target` atomically, and return whether the platform and file system support the swap."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(renameat2 and renameat2(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0)


def _create_os_error(error_number: int, path: Path) -> OSError:
    return OSError(error_number, os.strerror(error_number), str(path))


def create_writable_directory(directory: Path) -> None:
    """Create `directory`, and raise OSError immediately if it is not writable."""
    directory.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=directory).close()


def write_text(target: StrPath, text: str) -> None:
    """Replace `target` atomically with the UTF-8 encoding of `text`."""
    with atomic_path(target) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def create_snapshot_directory(prefix: str) -> None:
    """Create the directory of the snapshot path `prefix`. Raises CaffeError if it is not writable.

    BVLC Caffe does not create it, and may fail only at the end of training.
    """
    directory = Path(f"{prefix}_iter").parent
    try:
        create_writable_directory(directory)
    except OSError as error:
        raise CaffeError(f"cannot write snapshots to {directory}: {error.strerror}") from None
