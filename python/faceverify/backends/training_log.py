"""The curves in the training logs of either backend, and the joining of resumed runs."""

import codecs
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from caffe.formats.log_parser import MAX_LINE_LENGTH, TEST, TOTAL_LOSS, TRAIN, LogParser
from caffe.system.input_files import read_input
from faceverify.errors import InputError

logger = logging.getLogger(__name__)

MAX_LOG_BYTES = 1 << 30
SECONDS_PER_DAY = 86_400
_SOLVER_CREATED, _FINISHED = "Solver scaffolding done", "Optimization Done"
_TIMESTAMP = re.compile(r"I(\d{4}|\d{8}) (\d\d):(\d\d):(\d\d\.\d+)", re.ASCII)  # glog 0.5 added the year
_PRECISION = re.compile(r"Precision: (\w+)")
_SAVED_STATE = re.compile(r"Snapshotting solver state to (?:binary proto file |HDF5 file )?(.*\S)")
_RESTORED_STATE = re.compile(r"(?:Restoring previous solver status|Resuming) from (.*\S)")

type Curve = dict[int, float]  # by iteration, in ascending order


@dataclass
class TrainingLog:
    """The values that one run logged. A resumed run replaces the values after its snapshot.

    Attributes
    ----------
    curves : dict
        By the tag of `caffe.formats.log_parser.Measurement`.
    seconds : dict
        The time since the first value, by iteration. It is empty if the lines have no timestamps.
    loss_tags : set of str
        The training net's outputs that have a loss weight.
    precisions : list of str
        One item for each process of the engine; BVLC Caffe logs none.
    saved_states : list of str
        The paths of the solverstates that the run wrote.
    restored_state : str or None
        The path of the solverstate that the run last resumed from.
    """

    curves: dict[str, Curve] = field(default_factory=dict)
    seconds: Curve = field(default_factory=dict)
    loss_tags: set[str] = field(default_factory=set)
    precisions: list[str] = field(default_factory=list)
    saved_states: list[str] = field(default_factory=list)
    restored_state: str | None = None
    is_finished: bool = False
    _parser: LogParser = field(default_factory=LogParser, repr=False)
    _last_timestamp: tuple[str, float] | None = field(default=None, repr=False)  # the date, and seconds since midnight

    @property
    def iteration(self) -> int:
        """The last iteration that was displayed or tested."""
        return self._parser.iteration or 0

    @property
    def first_iteration(self) -> int:
        return min((next(iter(curve)) for curve in self.curves.values() if curve), default=0)

    @property
    def train_loss(self) -> Curve:
        return self.curves.get(TOTAL_LOSS, {})

    @property
    def val_loss(self) -> Curve:
        return self.curves.get(f"{TEST}/loss", {})

    @property
    def val_accuracy(self) -> Curve:
        return self.curves.get(f"{TEST}/accuracy", {})

    def parse_line(self, line: str) -> None:
        """Update the attributes from `line`, the next line of the log."""
        line = line[:MAX_LINE_LENGTH]
        previous_iteration = self.iteration
        measurement = self._parser.parse_line(line)
        if self.iteration < previous_iteration:
            self._discard_values_after(self.iteration)
        if measurement:
            self.curves.setdefault(measurement.tag, {})[measurement.iteration] = measurement.value
            if measurement.is_loss and measurement.tag.startswith(TRAIN):
                self.loss_tags.add(measurement.tag)
            self._record_time(line)
        elif match := _PRECISION.search(line):
            self.precisions.append(match[1])
        elif match := _SAVED_STATE.search(line):
            self.saved_states.append(match[1])
        elif match := _RESTORED_STATE.search(line):
            self.restored_state = match[1]
        elif _FINISHED in line:
            self.is_finished = True

    def append_log(self, resumed: TrainingLog) -> None:
        """Continue this run with the values of `resumed`. The time between the two processes is not counted."""
        self._discard_values_after(resumed.first_iteration)
        for tag, curve in resumed.curves.items():
            self.curves.setdefault(tag, {}).update(curve)
        offset = next(reversed(self.seconds.values()), 0)
        self.seconds |= {iteration: offset + seconds for iteration, seconds in resumed.seconds.items()}
        self.loss_tags |= resumed.loss_tags
        self.precisions += resumed.precisions
        self.saved_states += resumed.saved_states
        self.is_finished = resumed.is_finished
        self._parser = resumed._parser

    def _discard_values_after(self, iteration: int) -> None:
        for curve in (*self.curves.values(), self.seconds):
            while curve and next(reversed(curve)) > iteration:
                curve.popitem()

    def _record_time(self, line: str) -> None:
        """Add the time since the previous value to `seconds`. `line` has no year, so a new date counts as one day."""
        if match := _TIMESTAMP.search(line):
            date, time_of_day = match[1], 3600 * int(match[2]) + 60 * int(match[3]) + float(match[4])
            last_date, last_time = self._last_timestamp or (date, time_of_day)
            elapsed = time_of_day - last_time + (0 if date == last_date else SECONDS_PER_DAY)
            self.seconds[self.iteration] = next(reversed(self.seconds.values()), 0) + max(elapsed, 0)
            self._last_timestamp = date, time_of_day


def parse_training_log(text: str) -> TrainingLog:
    """Return the values in `text`, the log of one run, which may have been resumed."""
    log = TrainingLog()
    for line in text.splitlines():
        log.parse_line(line)
    return log


def read_training_runs(paths: Sequence[Path]) -> list[tuple[Path, TrainingLog]]:
    """Read the logs of any number of runs.

    Parameters
    ----------
    paths : sequence of Path
        Logs of this project's Caffe or of BVLC's. One may hold several processes. A process that resumed from another's
        snapshot continues that run, unless this would replace values of a finished run.

    Returns
    -------
    list of (Path, TrainingLog)
        Each run with the file in which it starts, in the order of `paths`.

    Raises
    ------
    InputError
        If no file has a logged value.
    """
    processes = [(path, log) for path in paths for log in _read_processes(path) if log.curves]
    used_paths = {path for path, _ in processes}
    if empty_names := ", ".join(str(path) for path in paths if path not in used_paths):
        reason = f'{empty_names}: no line such as "Iteration 20, loss = 1.5"'
        if not processes:
            raise InputError(f"{reason}; expected the stderr of `caffe train`, with `display` set in the solver")
        logger.warning(f"Skipping {reason}")
    runs: dict[int, tuple[Path, TrainingLog]] = {}  # by index into `processes`
    first_iterations = {path: log.first_iteration for path, log in reversed(processes)}
    for index in sorted(range(len(processes)), key=lambda index: first_iterations[processes[index][0]]):
        path, log = processes[index]
        # Several runs may have used one snapshot prefix, so the nearest preceding run is preferred.
        candidates = (runs[other] for other in sorted(runs, key=lambda other: (other > index, abs(other - index))))
        parents = (other for other_path, other in candidates if _is_resumed(log, other, path == other_path))
        if parent := next(parents, None):
            parent.append_log(log)
        else:
            runs[index] = path, log
    return [runs[index] for index in sorted(runs)]


def _read_processes(path: Path) -> Iterator[TrainingLog]:
    """Yield the values of each solver that logged to the file `path`."""
    content = read_input(path, MAX_LOG_BYTES, "a training log")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell redirects
    log = TrainingLog()
    for line in content.decode("utf-16" if is_utf16 else "utf-8", errors="replace").splitlines(keepends=True):
        if _SOLVER_CREATED in line:
            yield log
            log = TrainingLog()
        if line.endswith(("\n", "\r")) or _FINISHED in line:  # an unterminated line may end inside a number
            log.parse_line(line)
    yield log


def _is_resumed(log: TrainingLog, earlier: TrainingLog, is_same_file: bool) -> bool:
    """Return whether `log` continues `earlier`. Unless `is_same_file`, it must name a solverstate of `earlier`."""
    if not log.restored_state or (earlier.is_finished and log.first_iteration < earlier.iteration):
        return False
    return is_same_file or any(_is_same_path(log.restored_state, path) for path in earlier.saved_states)


def _is_same_path(first: str, second: str) -> bool:
    """Return whether the logged path `first` ends with `second` or the reverse, as one may be relative."""
    parts = ([part for part in re.split(r"[/\\]", path)[::-1] if part.strip(".")] for path in (first, second))
    return all(first_part == second_part for first_part, second_part in zip(*parts, strict=False))
