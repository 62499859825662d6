"""Training a solver file on either backend."""

import glob
import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from tqdm import tqdm

from caffe.errors import CaffeError
from caffe.formats.solverstate import read_solverstate
from caffe.formats.upgrade import read_solver
from faceverify.backends.base import Backend
from faceverify.backends.training_log import TrainingLog

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)


class TrainingInterrupted(KeyboardInterrupt):
    """Raised when a signal stops the solver early. A snapshot has been written if the solver settings enable it."""


@dataclass(frozen=True)
class TrainingResult:
    """The result of a finished run: its last `iteration`, and the paths of its final `weights` and `snapshot`."""

    iteration: int
    weights: Path
    snapshot: Path
    was_resumed: bool


def train_model(
    solver_path: Path,
    backend: Backend,
    *,
    weights: str | None = None,
    snapshot: Path | None = None,
    resume: bool = False,
    log_path: Path | None = None,
    precision: str | None = None,
    executor: str | None = None,
    device: torch.device | None = None,
) -> TrainingResult:
    """Train the net of a solver file, as `caffe train` does.

    Parameters
    ----------
    solver_path
        The solver prototxt.
    backend
        The backend and its GPU. Without a GPU index, the solver's `solver_mode` and `device_id` apply.
    weights
        Comma-separated caffemodels to fine-tune.
    snapshot
        A solverstate to resume from.
    resume
        Resume from the latest readable solverstate under the solver's `snapshot_prefix`, if there is one.
    log_path
        A file to append Caffe's log to, instead of stderr.
    precision, executor
        As the flags of `caffe train`. BVLC Caffe ignores them.
    device
        Overrides the engine's device.

    Returns
    -------
    TrainingResult

    Raises
    ------
    TrainingInterrupted
        If SIGINT or SIGTERM stopped the solver.
    CaffeError, InputError
        If the engine or BVLC Caffe, respectively, fails.
    """
    settings = read_solver(solver_path)
    if resume:
        snapshot = find_resumable_snapshot(Path(settings.snapshot_prefix))
    if weights or snapshot:
        settings.weights[:] = [weights] if weights else []
    gpu = backend.gpu
    if gpu is None and settings.HasField("solver_mode") and settings.solver_mode == settings.GPU:
        gpu = settings.device_id
    if log_path:
        logger.info(f"{f'Resuming from {snapshot.name}' if snapshot else 'Training'}; the log is {log_path}")
    with _redirect_log(log_path, settings.max_iter) if log_path else nullcontext():
        if backend.bvlc:
            from faceverify.backends.bvlc_training import train_on_bvlc

            iteration = train_on_bvlc(backend.bvlc, solver_path, settings, snapshot, gpu)
        else:
            from faceverify.backends.engine import train_on_engine

            options = {"snapshot": snapshot, "precision": precision, "executor": executor}
            iteration = train_on_engine(solver_path, settings, device or gpu, **options)
    if iteration is None:
        raise TrainingInterrupted
    stem = f"{settings.snapshot_prefix}_iter_{iteration}"
    return TrainingResult(iteration, Path(f"{stem}.caffemodel"), Path(f"{stem}.solverstate"), snapshot is not None)


def find_resumable_snapshot(snapshot_prefix: Path) -> Path | None:
    """Return the path of the latest readable solverstate under `snapshot_prefix`, or None if there is none.

    BVLC Caffe does not write atomically, so SIGKILL can leave its latest solverstate truncated.
    """
    paths = _list_snapshot_files(snapshot_prefix, "solverstate")
    for path in sorted(paths, key=lambda path: int(path.stem.rpartition("_")[2]), reverse=True):
        with suppress(CaffeError):
            _, history = read_solverstate(path)
            if len(history):
                return path
    return None


def delete_snapshots(snapshot_prefix: Path) -> None:
    """Delete the solverstates and caffemodels under `snapshot_prefix`, except the `_best` caffemodel.

    Solverstates are deleted first, so that an interruption leaves no solverstate without its caffemodel.
    """
    for extension in ("solverstate", "caffemodel"):
        for path in _list_snapshot_files(snapshot_prefix, extension):
            path.unlink()


def _list_snapshot_files(snapshot_prefix: Path, extension: str) -> list[Path]:
    return list(snapshot_prefix.parent.glob(f"{glob.escape(snapshot_prefix.name)}_iter_*.{extension}"))


@contextmanager
def _redirect_log(log_path: Path, iteration_count: int) -> Iterator[None]:
    with (
        log_path.open("a", encoding="utf-8", errors="replace") as file,
        tqdm(total=iteration_count, unit="iter", leave=False, disable=None, file=sys.stderr) as progress,
        redirect_stderr(_LogWriter(file, progress)),
    ):
        file.write("\n")  # SIGKILL may have truncated the last line
        yield


class _LogWriter(io.StringIO):
    """A replacement for stderr that writes Caffe's log to `file`, and advances `progress` to the logged iteration."""

    def __init__(self, file: TextIO, progress: tqdm) -> None:
        super().__init__()
        self._file = file
        self._progress = progress
        self._log = TrainingLog()

    def write(self, text: str) -> int:
        self._log.parse_line(text)
        self._progress.update(self._log.iteration - self._progress.n)
        self._file.write(text)
        self._file.flush()
        return len(text)
