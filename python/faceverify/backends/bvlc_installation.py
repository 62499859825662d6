"""An installation of BVLC Caffe: its executables, their environment, and the diagnosis of their failures."""

import logging
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from caffe.system.signals import get_signals
from faceverify.errors import InputError

INSTALLATION_HINT = "install BVLC Caffe with scripts/install-bvlc-caffe"
LOG_TAIL_LINE_COUNT = 200  # enough for an error and its stack trace

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BvlcInstallation:
    prefix: Path

    def __post_init__(self) -> None:
        # An environment with this project installed also has both executables, but no compiled pycaffe.
        for pattern in ("bin/caffe", "bin/python", "lib/python*/*-packages/caffe/_caffe*.so"):
            if not any(self.prefix.glob(pattern)):
                raise InputError(f"{self.prefix} is not BVLC Caffe: it has no {pattern}; {INSTALLATION_HINT}")

    @property
    def caffe_executable(self) -> Path:
        return self.prefix / "bin/caffe"

    @property
    def python_executable(self) -> Path:
        return self.prefix / "bin/python"

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables for a BVLC Caffe subprocess.

        PYTHON* variables are omitted, because they could import this project's `caffe`. LC_ALL enables non-ASCII paths.
        """
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        return inherited | {"PYTHONNOUSERSITE": "1", "LC_ALL": "C.UTF-8", "GLOG_logtostderr": "1"}

    def select_gpu(self, gpu_index: int, warn: bool = True) -> int | None:
        """Return `gpu_index`, or None if this build or machine supports no GPU.

        With `warn`, the CPU fallback is logged. Raises InputError if GPU 0 exists but GPU `gpu_index` does not.
        """
        if not self._has_gpu(0):
            if warn:
                logger.warning("A GPU was requested, but this BVLC Caffe has no usable GPU. Using the CPU.")
            return None
        if gpu_index and not self._has_gpu(gpu_index):
            raise InputError(f"BVLC Caffe finds no GPU with index {gpu_index}; expected a CUDA device index, such as 0")
        return gpu_index

    def _has_gpu(self, gpu_index: int) -> bool:
        with tempfile.TemporaryDirectory() as directory:  # a failed query aborts, which may write a core file
            command = [str(self.caffe_executable), "device_query", f"-gpu={gpu_index}"]
            return not subprocess.run(command, cwd=directory, env=self.environment, capture_output=True).returncode


def describe_failure(exit_status: int, log_lines: Iterable[str]) -> str:
    """Return the error message for a BVLC Caffe process that ended with `exit_status`.

    The cause is the last glog and protobuf errors in `log_lines`, else the terminating signal, else the last line.
    """
    lines = [line.strip() for line in log_lines if line.strip()]
    errors = [match[1] for line in lines if (match := re.match(r"(?:[EF]\d{4} |\[libprotobuf ERROR).*?\] (.*)", line))]
    if errors:
        cause = "; ".join(dict.fromkeys(errors[-3:]))
    elif exit_status < 0:
        cause = f"signal {-exit_status} ({signal.strsignal(-exit_status)})"
        if -exit_status in get_signals("SIGKILL"):
            cause += ", which the system sends when it is out of memory"
        cause += "".join(f"; {line}" for line in lines if line.startswith("what():"))  # a C++ exception
    else:
        cause = lines[-1] if lines else f"exit status {exit_status}"  # Python prints its exception last
    return f"BVLC Caffe stopped: {cause[:1000]}"
