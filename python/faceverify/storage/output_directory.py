"""Locking an output directory, and replacing a previous run's outputs atomically without deleting other files."""

import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caffe.system import temporary_files
from caffe.system.atomic_write import atomic_path
from caffe.system.output_guard import check_output
from caffe.system.temporary_files import JOURNAL, NEW, OLD, create_scratch, enable_watchdog, roll_back
from faceverify.errors import InputError
from faceverify.storage.hashing import hash_output

RECORD_FILE = "preparation.json"
CASCADE_FILE_NAME = "detector.cascade"  # a copy beside the deploy nets, so that the directory is self-contained
UNFINISHED_DIRECTORY = ".unfinished"
SNAPSHOT_DIRECTORY = "snapshots"

logger = logging.getLogger(__name__)


class UnrecoverableInputError(InputError):
    """An input error that would recur if the run were resumed, so the run's partial results are deleted."""


@dataclass(frozen=True)
class Workspace:
    """The directories for a run's incomplete outputs and its journals. Both persist after an interruption."""

    staging_directory: Path
    journal_directory: Path


@contextmanager
def lock_directory(directory: Path, command: str, lock_name: str = ".lock") -> Iterator[None]:
    """Hold an exclusive inter-process lock on `directory`.

    Parameters
    ----------
    directory : Path
        The output directory. It is created if it is missing.
    command : str
        The command's name, for the error message.
    lock_name : str
        The path of the lock file, relative to `directory`.

    Raises
    ------
    InputError
        If another process holds the lock.
    """
    from filelock import FileLock, Timeout  # slow to import

    try:
        lock = FileLock(directory / lock_name).acquire(blocking=False)
    except Timeout:
        raise InputError(f"another {command} is writing to {directory}; wait, or choose another --out") from None
    with lock:
        yield


def write_record(staging_directory: Path, metadata: dict[str, Any]) -> None:
    """Write RECORD_FILE to `staging_directory`, with `metadata` and a hash of each output in that directory.

    A later run compares the hashes to detect modified files.
    """
    paths = sorted(staging_directory.iterdir())
    record = metadata | {"outputs": {path.name: hash_output(path) for path in paths if path.name != RECORD_FILE}}
    (staging_directory / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


@contextmanager
def stage_resumable_outputs(output_directory: Path, names: list[str]) -> Iterator[Workspace]:
    """Yield the workspace of `prepare_data`; on success, move `names` and RECORD_FILE into `output_directory`.

    After an interruption or a failure, the workspace persists if it has a journal from which to resume.
    """
    command = "prepare_data"
    _check_replaceable(output_directory, names, command)
    parent = output_directory / UNFINISHED_DIRECTORY
    run_directory, trash_directory = parent / "run", parent / "trash"
    with _lock_staging(output_directory, command):
        shutil.rmtree(trash_directory, ignore_errors=True)
        (run_directory / NEW).mkdir(parents=True, exist_ok=True)
        roll_back(run_directory, output_directory)
        try:
            yield Workspace(run_directory / NEW, run_directory / "journals")
            archive_directory = _swap_outputs(run_directory, output_directory, names, command)
            run_directory.rename(trash_directory)  # the commit point
            _archive_stale_snapshots(output_directory, archive_directory or trash_directory / OLD)
        except BaseException as error:
            roll_back(run_directory, output_directory)
            if any(run_directory.glob("journals/*")) and not isinstance(error, UnrecoverableInputError):
                logger.warning(f"Rerun the command to resume. To discard the run and its face crops, delete {parent}")
            elif run_directory.exists():
                run_directory.rename(trash_directory)
            raise
        finally:
            shutil.rmtree(trash_directory, ignore_errors=True)


@contextmanager
def stage_outputs(output_directory: Path, names: list[str], command: str) -> Iterator[Path]:
    """Yield a staging directory for `command`; on success, move `names` and RECORD_FILE into `output_directory`.

    The run is not resumable: the staging directory is deleted even after SIGKILL.
    """
    _check_replaceable(output_directory, names, command)
    with _lock_staging(output_directory, command), enable_watchdog(), create_scratch(output_directory) as scratch:
        yield scratch / NEW
        archive_directory = _swap_outputs(scratch, output_directory, names, command)
        (scratch / JOURNAL).unlink()  # the commit point
        _archive_stale_snapshots(output_directory, archive_directory or scratch / OLD)


def find_archive_path(parent_directory: Path, prefix: str = "") -> Path:
    """Return the first of `earlier-1`, `earlier-2`..., after `prefix`, that does not exist in `parent_directory`."""
    paths = (parent_directory / f"{prefix}earlier-{number}" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def archive_copy(directory: Path, prefix: str = "") -> Path:
    """Copy `directory` to a new sibling `earlier-N`, whose name starts with `prefix`, and return the copy."""
    archive_directory = find_archive_path(directory.parent, prefix)
    with atomic_path(archive_directory) as temporary_path:
        shutil.copytree(directory, temporary_path)
    return archive_directory


def archive_files(paths: Sequence[Path], parent_directory: Path) -> Path:
    """Move `paths` into a new `earlier-N` subdirectory of `parent_directory`, and return that subdirectory."""
    archive_directory = find_archive_path(parent_directory)
    archive_directory.mkdir()
    for path in paths:
        path.rename(archive_directory / path.name)
    return archive_directory


def _swap_outputs(scratch: Path, output_directory: Path, names: list[str], command: str) -> Path | None:
    """Move `names` and RECORD_FILE, the outputs of `command`, from `scratch` to `output_directory`.

    If the previous outputs have a different source, archive them and return the archive directory; otherwise return
    None.
    """
    _check_replaceable(output_directory, names, command)
    temporary_files.sync_tree(scratch / NEW)
    previous_sources = _read_sources(output_directory / RECORD_FILE)
    has_other_source = previous_sources not in (None, _read_sources(scratch / NEW / RECORD_FILE))
    # The record is first, so that no output exists without it.
    temporary_files.swap_files(scratch, output_directory, [RECORD_FILE, *names])
    if not has_other_source:
        return None
    archive_directory = (scratch / OLD).rename(find_archive_path(output_directory))
    logger.warning(f"Moved the previous outputs, which have a different source, to {archive_directory}")
    return archive_directory


def _read_sources(record_path: Path) -> object:
    """Return the source paths in the record file `record_path`, or None if the file does not exist."""
    if not record_path.is_file():
        return None
    record = json.loads(record_path.read_bytes())
    return record.get("sources") or record.get("source", {}).get("path")


def _archive_stale_snapshots(output_directory: Path, previous_directory: Path) -> None:
    """Archive the snapshots in `output_directory` if its outputs differ from those in `previous_directory`.

    Such snapshots were trained on the previous outputs, and must not be used with the new ones.
    """
    snapshot_directory = output_directory / SNAPSHOT_DIRECTORY
    snapshot_directory.mkdir(exist_ok=True)  # BVLC Caffe does not create it
    snapshots = sorted(filter(Path.is_file, snapshot_directory.iterdir()))
    if snapshots and _read_output_hashes(previous_directory) not in ({}, _read_output_hashes(output_directory)):
        archive_directory = archive_files(snapshots, snapshot_directory)
        # The weights cannot be used without these files.
        for path in [*previous_directory.rglob("*_deploy.prototxt"), *previous_directory.rglob(CASCADE_FILE_NAME)]:
            if not (archive_directory / path.name).exists():
                shutil.copy(path, archive_directory)
        logger.warning(f"Archived the previous snapshots and their deploy nets; they are now in {archive_directory}")


@contextmanager
def _lock_staging(output_directory: Path, command: str) -> Iterator[None]:
    """Hold the lock of `command` on `output_directory` inside the block.

    On exit, the directories that were created for the lock are removed, unless they contain a resumable run.
    """
    directory = output_directory / UNFINISHED_DIRECTORY
    created_directories = [directory, *(parent for parent in directory.parents if not parent.exists())]
    is_locked = False
    try:
        with lock_directory(output_directory, command, f"{UNFINISHED_DIRECTORY}/lock"):
            is_locked = True
            yield
    finally:
        if is_locked and not (directory / "run").exists():
            with suppress(OSError):
                (directory / "lock").unlink(missing_ok=True)
                for path in created_directories:
                    path.rmdir()


def _check_replaceable(output_directory: Path, names: list[str], command: str) -> None:
    """Raise InputError unless each of `names` in `output_directory` is absent or an unmodified output of `command`."""
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory} is a file; expected an output directory")
    hashes = _read_output_hashes(output_directory)
    if other_names := ", ".join(sorted(hashes.keys() - set(names))):
        raise InputError(f"{output_directory} has the outputs of another command ({other_names}); choose another --out")
    for path in (output_directory / name for name in [RECORD_FILE, *names]):
        check_output(path)
        if not os.path.lexists(path) or (path.name == RECORD_FILE and hashes):
            continue
        if path.is_symlink() or hashes.get(path.name) != hash_output(path):
            cause = f"has changed since {command} wrote it" if path.name in hashes else f"is not an output of {command}"
            raise InputError(f"{path} {cause}, and would be replaced; move it, or choose another --out")


def _read_output_hashes(directory: Path) -> dict[str, str]:
    try:
        return dict(json.loads((directory / RECORD_FILE).read_bytes())["outputs"])
    except FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError:
        return {}
