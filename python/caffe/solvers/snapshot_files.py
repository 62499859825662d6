"""Snapshot file naming that overwrites neither a run's input files nor the files of an earlier run."""

import copy
import filecmp
import glob
import itertools
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from caffe.formats.solverstate import read_solverstate
from caffe.proto import caffe_pb2 as pb
from caffe.system.atomic_write import StrPath, atomic_path
from caffe.system.input_files import split_path_list
from caffe.system.log import logger


class SnapshotFiles:
    """Assigns snapshot paths and resolves collisions with existing files.

    A collision with an input of the run changes the prefix to PREFIX_runN. Any other colliding file is moved to the
    directory PREFIX_earlier_N.
    """

    def __init__(self, settings: pb.SolverParameter, saves_best: bool) -> None:
        self.prefix = settings.snapshot_prefix
        self._settings = settings
        self._suffix = ".h5" if settings.snapshot_format == settings.HDF5 else ""
        self._input_paths = {Path(path).resolve() for paths in settings.weights for path in split_path_list(paths)}
        self._written_paths: set[Path] = set()
        self._archive_directory: Path | None = None
        # Change the prefix now if a collision is certain, so that all of the run's snapshots have the same one.
        for input_path in self._input_paths:
            match = re.search(r"_iter_([0-9]+)\.", input_path.name)
            if match and self._is_scheduled(int(match[1])):
                self.avoid_inputs(int(match[1]))
        if saves_best:
            self.avoid_inputs(None)

    def get_paths(self, iteration: int | None) -> list[str]:
        """Return the caffemodel and solverstate paths of `iteration`; if it is None, only the best weights' path."""
        if iteration is None:
            return [f"{self.prefix}_best.caffemodel{self._suffix}"]
        return [f"{self.prefix}_iter_{iteration}.{kind}{self._suffix}" for kind in ("caffemodel", "solverstate")]

    def add_resumed_snapshot(self, state_path: StrPath, weights_path: StrPath | None) -> None:
        """Register `state_path` and `weights_path` as inputs of the run.

        If `state_path` has the prefix PREFIX_runN, later snapshots use that prefix too.
        """
        self._input_paths |= {Path(path).resolve() for path in (state_path, weights_path) if path}
        match = re.search(r"(_run[0-9]+)_iter_[^/\\]+$", str(state_path))
        if match and Path(self._settings.snapshot_prefix + match[0]).resolve() == Path(state_path).resolve():
            self.prefix = self._settings.snapshot_prefix + match[1]

    def is_input(self, iteration: int | None) -> bool:
        """Return whether a path in `get_paths(iteration)` is an input file of this run."""
        return any(Path(path).resolve() in self._input_paths for path in self.get_paths(iteration))

    def avoid_inputs(self, iteration: int | None) -> None:
        """Change `prefix` to PREFIX_runN if a snapshot path of `iteration` is an input file of this run."""
        if self.is_input(iteration):
            input_path = self.get_paths(iteration)[0]
            run_numbers = itertools.count(2)
            while self.is_input(iteration):
                self.prefix = f"{self._settings.snapshot_prefix}_run{next(run_numbers)}"
            logger.warning(f"{input_path} is an input of this run, so its snapshots use the prefix {self.prefix}")

    @contextmanager
    def stage_files(self, paths: list[str]) -> Iterator[list[Path]]:
        """Yield one temporary path per element of `paths`, and rename them to `paths`, in order, on exit.

        Existing files of an earlier run are archived first if their contents differ.
        """
        targets = [Path(path).resolve() for path in paths]
        with ExitStack() as stack:
            temporary_paths = [stack.enter_context(atomic_path(path)) for path in reversed(paths)][::-1]
            yield temporary_paths
            pairs = zip(targets, temporary_paths, strict=True)
            earlier_files = {old: new for old, new in pairs if old.is_file() and old not in self._written_paths}
            if not all(filecmp.cmp(old, new, shallow=False) for old, new in earlier_files.items()):
                self._archive_files(list(earlier_files))
        self._written_paths.update(targets)

    def reserve_iterations(self, iterations: range) -> None:
        """Resolve all name collisions for `iterations` in advance, because BVLC Caffe overwrites existing files."""
        while collisions := [iteration for iteration in self._find_iterations(iterations) if self.is_input(iteration)]:
            self.avoid_inputs(collisions[0])
        for iteration in self._find_iterations(iterations):
            if paths := [Path(path).resolve() for path in self.get_paths(iteration) if Path(path).is_file()]:
                self._archive_files(paths)

    def _find_iterations(self, iterations: range) -> list[int]:
        """Return the elements of `iterations` that have a snapshot file with the current prefix, sorted."""
        stem = Path(f"{self.prefix}_iter_")
        names = (path.name.removeprefix(stem.name) for path in stem.parent.glob(f"{glob.escape(stem.name)}*"))
        numbers = {int(match[0]) for name in names if (match := re.match("[0-9]+", name))}
        return sorted(number for number in numbers if number in iterations)

    def _is_scheduled(self, iteration: int) -> bool:
        settings = self._settings
        is_periodic = settings.snapshot > 0 and iteration % settings.snapshot == 0 and iteration <= settings.max_iter
        return is_periodic or (settings.snapshot_after_train and iteration == settings.max_iter)

    def _archive_files(self, paths: list[Path]) -> None:
        if self._archive_directory is None or any((self._archive_directory / path.name).exists() for path in paths):
            candidates = (Path(f"{self.prefix}_earlier_{number}") for number in itertools.count(1))
            self._archive_directory = next(path for path in candidates if not path.exists())
        self._archive_directory.mkdir(exist_ok=True)
        for path in reversed(paths):  # the solverstate first, so that none is left without its weights
            shutil.move(path, self._archive_directory / path.name)
        names = " and ".join(path.name for path in paths)
        logger.warning(f"Moved an earlier run's {names} to {self._archive_directory}")


def find_snapshot_weights(state_path: StrPath, state: pb.SolverState) -> Path:
    """Return the caffemodel path of the solverstate `state`, which was read from `state_path`.

    It is the file with the name of `state.learned_net` in the directory of `state_path` if that exists, and otherwise
    `state.learned_net`.
    """
    adjacent_path = Path(state_path).with_name(Path(state.learned_net).name)  # the directory may have been moved
    return adjacent_path if adjacent_path.exists() else Path(state.learned_net)


def reserve_snapshot_prefix(settings: pb.SolverParameter, weights: str | None, state_path: StrPath | None) -> str:
    """Return the prefix under which BVLC Caffe can train without overwriting a file, after archiving earlier snapshots.

    Parameters
    ----------
    settings : SolverParameter
        Solver settings; not modified.
    weights : str or None
        Comma-separated caffemodel files to fine-tune.
    state_path : str, path-like or None
        Solverstate to resume from.

    Returns
    -------
    str
        Value for `snapshot_prefix`.
    """
    settings = copy.deepcopy(settings)
    settings.weights[:] = [weights] if weights else []
    files = SnapshotFiles(settings, saves_best=False)
    first_iteration = 0
    if state_path:
        state, _ = read_solverstate(state_path)
        files.add_resumed_snapshot(state_path, find_snapshot_weights(state_path, state) if state.learned_net else None)
        first_iteration = min(state.iter + 1, settings.max_iter)
    files.reserve_iterations(range(first_iteration, settings.max_iter + 1))
    return files.prefix
