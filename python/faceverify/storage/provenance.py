"""Provenance of a saved result: the command line, commit, hardware and library versions."""

import hashlib
import importlib.metadata
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path


def collect_provenance(*libraries: str) -> dict[str, object]:
    """Return the command line, the commit (None outside a checkout), the hardware and the versions of `libraries`."""
    return {
        "command": _format_command_line(),
        "commit": _read_commit(),
        "hardware": describe_hardware(),
        "versions": {name: importlib.metadata.version(name) for name in libraries},
    }


def describe_hardware() -> str:
    """Return the CPU model, the core count and, if this process has initialised CUDA, the GPU model."""
    cpuinfo = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(model name|cpu family)\s*: (.*)", cpuinfo.read_text())) if cpuinfo.exists() else {}
    cpu = f"{fields['model name']} (family {fields['cpu family']})" if len(fields) == 2 else platform.machine()
    torch = sys.modules.get("torch")
    gpus = [torch.cuda.get_device_name()] if torch and torch.cuda.is_initialized() else []
    return ", ".join([cpu, f"{os.cpu_count()} cores", *gpus])


def hash_source_path(path: Path) -> str:
    """Return a short hash of the resolved `path`, which identifies an input without disclosing its location."""
    return hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]


def _format_command_line() -> str:
    program, *arguments = sys.argv
    path = Path(program)
    if "faceverify" in (path.stem, path.parent.name):
        return shlex.join(["faceverify", *arguments])
    return shlex.join(["python", f"{path.parent.name}/{path.name}" if path.is_absolute() else program, *arguments])


def _read_commit() -> str | None:
    def run_git(*arguments: str) -> str:
        command = ["git", "-C", str(Path(__file__).parent), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        run_git("ls-files", "--error-unmatch", Path(__file__).name)  # an installation may be in an unrelated checkout
        return run_git("describe", "--always", "--dirty")
    except OSError, subprocess.CalledProcessError:
        return None
