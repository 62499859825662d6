"""Running a command as a subprocess, and measuring its time, memory and progress."""

import json
import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caffe.system.optional_libraries import MissingLibraryError
from faceverify.errors import InputError
from faceverify.performance.suite import CPU_TIME, FAILED, NOT_MEASURED, PEAK_MEMORY, WALL_TIME, Metrics

WORKER_DIRECTORY = Path(__file__).with_name("workers")
NO_COLOR = {"NO_COLOR": "1", "PYTHON_COLORS": "0"}  # commands run on a terminal, where Python colors its tracebacks
TRACEBACK_HEADER = "Traceback (most recent call last):"


class NotMeasuredError(Exception):
    """A prerequisite, such as a data set, a library or a GPU, is missing. The message is stored in the results."""


class CommandFailedError(Exception):
    """A command did not start, crashed or did not print the expected output."""


@dataclass(frozen=True)
class ProcessResult:
    status: int
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    lines: list[tuple[float, str]]  # of the output, with timestamps in seconds since the start

    @property
    def resource_usage(self) -> Metrics:
        return {WALL_TIME: self.seconds, CPU_TIME: self.cpu_seconds, PEAK_MEMORY: self.peak_bytes / 1e9}

    @property
    def json_output(self) -> dict[str, Any]:
        """The last JSON object that the process printed."""
        return json.loads(next(line for _, line in reversed(self.lines) if line.startswith("{")))

    def compute_steady_rate(self, pattern: str) -> float:
        """Return the increase per second of the counter that the regular expression `pattern` captures in the output.

        Counts below a third of the maximum are excluded as warm-up.
        """
        timestamps: dict[int, float] = {}
        for timestamp, line in self.lines:
            if match := re.search(pattern, line):
                timestamps.setdefault(int(match[1]), timestamp)  # a progress bar may redraw a count
        if not timestamps:
            raise CommandFailedError(f"no output line matches {pattern!r}; the process printed {len(self.lines)} lines")
        counts = [count for count in timestamps if count >= max(timestamps) / 3]
        if len(counts) < 2:
            raise NotMeasuredError(f"the run was too short: {len(counts)} progress line after warm-up; expected >= 2")
        return (counts[-1] - counts[0]) / (timestamps[counts[-1]] - timestamps[counts[0]])


def run_process(
    command: Sequence[object], cwd: Path, environment: Mapping[str, str], stop_at: str = "", allowed_status: int = 0
) -> ProcessResult:
    """Run `command` in `cwd` with `environment`, and return its status, output and resource usage.

    The process is killed at the first output line that contains a non-empty `stop_at`.

    Raises CommandFailedError unless the exit status is 0, or is `allowed_status` without a traceback.
    """
    arguments = [sys.executable, "-I", "-S", str(WORKER_DIRECTORY / "monitor.py"), stop_at, *map(str, command)]
    env = {**environment, **NO_COLOR}
    monitor = subprocess.run(arguments, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if monitor.returncode:
        raise CommandFailedError(f"{command[0]} did not start: {''.join(monitor.stderr.splitlines()[-1:])}")
    process = ProcessResult(**json.loads(monitor.stdout))
    has_traceback = any(TRACEBACK_HEADER in line for _, line in process.lines)
    if process.status != 0 and (process.status != allowed_status or has_traceback):
        last_line = next((line.strip() for _, line in reversed(process.lines) if line.strip()), "no output")
        raise CommandFailedError(f"the command exited with status {process.status}: {last_line[:300]}")
    return process


def try_measurement(measure: Callable[..., Metrics], *arguments: object) -> Metrics:
    """Return `measure(*arguments)`, or its error message under NOT_MEASURED or FAILED."""
    try:
        return measure(*arguments)
    except (NotMeasuredError, MissingLibraryError) as error:
        return {NOT_MEASURED: str(error)}
    except (CommandFailedError, InputError, OSError) as error:
        return {FAILED: str(error)}
