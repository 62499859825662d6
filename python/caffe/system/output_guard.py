"""Checks that prevent a command from overwriting its inputs or another run's result.

A command runs inside `guard_outputs`. `atomic_path`, `atomic_files` and `write_text` then apply `check_output`.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from caffe.errors import CaffeError
from caffe.system.temporary_files import enable_watchdog, recover_directory

StrPath = str | os.PathLike[str]
FileId = tuple[int, int]  # (device, inode)


class OutputError(CaffeError):
    """Writing an output would replace an input, another run's result or a file of another type."""


@dataclass
class _GuardState:
    outputs: list[Path]
    inputs: dict[FileId, Path] = field(default_factory=dict)
    approved_outputs: set[Path] = field(default_factory=set)  # resolved; this command created them, or may replace them


_commands: list[_GuardState] = []  # a command can run another; not a ContextVar, as threads write outputs too


@contextmanager
def guard_outputs(inputs: Iterable[StrPath], outputs: Iterable[StrPath] = ()) -> Iterator[None]:
    """Protect `inputs` from being overwritten inside the block.

    On entry, interrupted writes near `inputs` and `outputs` are rolled back. Temporary files that the block creates are
    removed even after SIGKILL.

    Parameters
    ----------
    inputs : iterable of paths
        The files and directories that the command reads. They need not exist.
    outputs : iterable of paths
        The files and directories that the user named as outputs. The contents of an output directory are not inputs,
        even if it lies inside an input directory.
    """
    input_paths = [Path(path) for path in inputs]
    command = _GuardState([_resolve_path(path) for path in outputs])
    paths = [*map(_resolve_path, input_paths), *command.outputs]
    for directory in dict.fromkeys([*(path.parent for path in paths), *paths]):
        recover_directory(directory)
    _commands.append(command)
    try:
        protect_inputs(input_paths)
        with enable_watchdog():
            yield
    finally:
        _commands.pop()


def protect_inputs(paths: Iterable[StrPath]) -> None:
    """Register `paths` as inputs of the running command, such as the images that a list file names.

    It has no effect outside `guard_outputs`.
    """
    if _commands:
        _commands[-1].inputs |= {file_id: Path(path) for path in paths if (file_id := _get_file_id(path))}


def check_output(path: StrPath, is_replaceable: Callable[[Path], bool] | None = None) -> None:
    """Raise OutputError if writing `path` would overwrite an input or an unrelated file.

    Call it before long computations. The atomic writers call it again.

    Parameters
    ----------
    path : path
        The file or directory that will be created, or replaced entirely.
    is_replaceable : callable, optional
        Called with `path` if that exists and is not empty. It returns True only for an earlier result of the same
        command on the same inputs. Such a result may be replaced even if it lies inside an input directory.

    Raises
    ------
    OutputError
        If `path` is an input under any name, contains one, is inside an input directory, is a device or a pipe, or is
        rejected by `is_replaceable`.
    """
    path = Path(path)
    target = _resolve_path(path)
    is_approved = not path.exists()
    if not is_approved:
        if not path.is_file() and not path.is_dir():
            raise OutputError(f"{path} is a device or a pipe; the output must be a regular file or a directory")
        for command in _commands:
            _reject_named_inputs(command, path, target)
        recover_directory(target)
        is_approved = _is_empty(target) or (is_replaceable is not None and is_replaceable(path))
    for command in _commands:
        if not is_approved and target not in command.approved_outputs:
            _reject_contents_of_inputs(command, path, target)
    if is_replaceable and not is_approved:
        raise OutputError(
            f"{path} exists and is not an earlier result of this command on the same inputs; "
            "remove it, or choose another output path"
        )
    for command in _commands:
        command.approved_outputs.add(target)


def _reject_named_inputs(guard_state: _GuardState, path: Path, target: Path) -> None:
    if input_path := guard_state.inputs.get(_get_file_id(target) or (0, 0)):
        raise _create_overwrite_error(path, "is an input" if input_path == path else f"is an input ({input_path})")
    if target.is_dir():
        for input_path in guard_state.inputs.values():
            if any(_resolve_path(entry).is_relative_to(target) for entry in (input_path, input_path.parent)):
                raise _create_overwrite_error(path, f"contains the input {input_path}")


def _reject_contents_of_inputs(guard_state: _GuardState, path: Path, target: Path) -> None:
    for directory in (target, *target.parents):
        if directory in guard_state.outputs and directory.is_dir():
            return
        if input_path := guard_state.inputs.get(_get_file_id(directory) or (0, 0)):
            raise _create_overwrite_error(path, f"is an input (it is inside {input_path})")
    if target.is_file():
        for input_path in filter(Path.is_dir, guard_state.inputs.values()):
            if link := _find_link(input_path, target):
                raise _create_overwrite_error(path, f"is an input ({link})")


def _find_link(root: Path, target: Path) -> str | None:
    """Return a path under `root` that is the same file as `target`, or None. Symbolic links are followed."""
    target_id = _get_file_id(target) or (0, 0)
    pending = [os.fspath(root)]
    visited = {_get_file_id(root)}
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir():
                    if (directory_id := _get_file_id(entry)) not in visited:
                        visited.add(directory_id)
                        pending.append(entry.path)
                elif (entry.is_symlink() or entry.inode() == target_id[1]) and _get_file_id(entry) == target_id:
                    return entry.path
    return None


def _create_overwrite_error(path: Path, cause: str) -> OutputError:
    return OutputError(f"{path} {cause}, and would be replaced; choose another output path")


def _is_empty(path: Path) -> bool:
    return not any(path.iterdir()) if path.is_dir() else path.stat().st_size == 0


def _resolve_path(path: StrPath) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises RuntimeError on a link loop before Python 3.13


def _get_file_id(path: StrPath) -> FileId | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (constructing a million Paths is slow)
    except OSError, ValueError:
        return None
    return status.st_dev, status.st_ino
