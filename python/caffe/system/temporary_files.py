"""Temporary directories that are removed when their process exits, and the rollback of interrupted renames.

A scratch directory is removed by its process; after SIGKILL, by the watchdog process; and if that is killed too, by
the next `recover_directory` call on its parent. The watchdog runs this file, so it must import nothing from `caffe`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = ".partial-"
LOCK = "scratch.lock"  # held for as long as the directory is in use
MARKER = "scratch.marker"  # created once LOCK is held; a directory without it is never recovered
JOURNAL = "journal.json"  # the names that are moving from NEW to the parent directory; exists only during a commit
NEW, OLD = "new", "old"


class _Watchdog:
    """A child process that removes the registered scratch directories when its standard input is closed."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._user_count = 0

    @contextmanager
    def enable(self) -> Iterator[None]:
        """Remove the scratch directories created inside the block even if the process is killed."""
        with self._mutex:
            self._user_count += 1
        try:
            yield
        finally:
            with self._mutex:
                self._user_count -= 1
                if self._process and not self._user_count:
                    process, self._process = self._process, None
                    process.communicate(b"\n")  # an explicit terminator, as a forked child may hold the pipe open

    def register(self, scratch: Path) -> None:
        with self._mutex, suppress(BrokenPipeError):
            if not self._user_count:
                return
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", __file__],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # a signal to the command's process group must not reach it
            )
            if self._process.stdin:
                self._process.stdin.write(json.dumps(str(scratch)).encode() + b"\n")


_watchdog = _Watchdog()
enable_watchdog = _watchdog.enable


@contextmanager
def create_scratch(parent: Path) -> Iterator[Path]:
    """Yield a locked scratch directory in `parent`, with an empty subdirectory NEW.

    On exit, an unfinished `commit_files` is rolled back and the directory is removed.
    """
    from filelock import FileLock  # slow to import

    recover_directory(parent)
    scratch = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent)).absolute()
    try:
        _watchdog.register(scratch)
        with FileLock(scratch / LOCK):
            try:
                (scratch / MARKER).touch()
                (scratch / NEW).mkdir()
                yield scratch
            finally:
                _roll_back_scratch_directory(scratch)
    finally:
        _remove_if_empty(scratch)


@contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary directory that only this user can access. It is removed on exit, even after SIGKILL.

    Parameters
    ----------
    parent : Path, optional
        An existing directory to create it in. The default is the system's temporary directory.
    """
    with enable_watchdog(), create_scratch(parent or Path(tempfile.gettempdir())) as scratch:
        yield scratch / NEW


def recover_directory(directory: Path) -> None:
    """Restore the outputs that a killed process was replacing in `directory`, and remove its temporary files.

    Scratch directories that are in use, or that this user cannot modify, are skipped. `directory` need not exist.
    """
    with suppress(OSError):
        for scratch in directory.glob(f"{PREFIX}*"):
            with suppress(OSError):
                is_owned = not hasattr(os, "geteuid") or scratch.lstat().st_uid == os.geteuid()
                if is_owned and not scratch.is_symlink() and (scratch / MARKER).exists():
                    _recover_scratch(scratch, timeout=0)


def commit_files(scratch: Path, names: list[str]) -> None:
    """Move `names` from NEW in `scratch` to the parent of `scratch`, and commit the move by deleting JOURNAL."""
    swap_files(scratch, scratch.parent, names)
    (scratch / JOURNAL).unlink()
    sync_path(scratch)


def swap_files(scratch: Path, directory: Path, names: list[str]) -> None:
    """Move `names` from `directory` to OLD in `scratch`, and from NEW in `scratch` to `directory`.

    `roll_back` reverts the moves for as long as JOURNAL exists.

    Every old file is moved out before any new one is moved in, so `directory` never contains files of both versions.
    """
    new_names = [name for name in names if os.path.lexists(scratch / NEW / name)]
    journal = scratch / f"{JOURNAL}.new"
    journal.write_text(json.dumps({NEW: new_names, OLD: names}), encoding="ascii")
    sync_path(journal)
    journal.rename(scratch / JOURNAL)
    sync_path(scratch)
    for name in reversed(names):
        if os.path.lexists(directory / name):
            _move_path(directory / name, scratch / OLD / name)
    for name in new_names:
        _move_path(scratch / NEW / name, directory / name)
    for parent in {(directory / name).parent for name in new_names}:
        sync_path(parent)


def sync_path(path: Path) -> None:
    """Flush the contents of the file `path`, or the entries of the directory `path`, to the disk."""
    if path.is_dir():
        with suppress(OSError):  # Windows and some network file systems cannot flush a directory
            _fsync_path(path, os.O_RDONLY)
    elif not path.is_symlink():
        _fsync_path(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)


def sync_tree(root: Path) -> None:
    """Flush `root` to the disk, recursively if it is a directory."""
    for path in (root, *root.rglob("*")):
        sync_path(path)


def _fsync_path(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _move_path(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.rename(destination)


def roll_back(scratch: Path, directory: Path) -> None:
    """Revert the moves of `swap_files` between `scratch` and `directory`, if `scratch` has a JOURNAL.

    The function is idempotent, so it can be called again after an interruption.
    """
    if (scratch / JOURNAL).exists():
        journal = json.loads((scratch / JOURNAL).read_bytes())
        for name in reversed(journal[NEW]):
            if not os.path.lexists(scratch / NEW / name) and os.path.lexists(directory / name):
                _move_path(directory / name, scratch / NEW / name)
        for name in journal[OLD]:
            if os.path.lexists(scratch / OLD / name) and not os.path.lexists(directory / name):
                _move_path(scratch / OLD / name, directory / name)
        (scratch / JOURNAL).unlink()


def _roll_back_scratch_directory(scratch: Path) -> None:
    """Undo an unfinished `commit_files`, then delete everything in `scratch` except LOCK."""
    roll_back(scratch, scratch.parent)
    for name in (NEW, OLD):
        shutil.rmtree(scratch / name, ignore_errors=True)
    (scratch / f"{JOURNAL}.new").unlink(missing_ok=True)
    if not (scratch / NEW).exists() and not (scratch / OLD).exists():
        (scratch / MARKER).unlink(missing_ok=True)


def _remove_if_empty(scratch: Path) -> None:
    with suppress(OSError):
        (scratch / LOCK).unlink(missing_ok=True)
        scratch.rmdir()


def _recover_scratch(scratch: Path, timeout: float) -> None:
    """Roll back and remove `scratch`. Raises `filelock.Timeout`, an OSError, if it is locked for `timeout` seconds."""
    from filelock import FileLock  # slow to import

    with FileLock(scratch / LOCK, timeout=timeout):
        _roll_back_scratch_directory(scratch)
    _remove_if_empty(scratch)


def _run_watchdog() -> None:
    for scratch in [Path(json.loads(line)) for line in iter(lambda: sys.stdin.readline().strip(), "")]:
        with suppress(OSError):
            if scratch.exists():
                _recover_scratch(scratch, timeout=10)


if __name__ == "__main__":
    _run_watchdog()
