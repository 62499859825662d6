"""The package runs where neither its own directory nor the home directory is writable."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parents[1] / "python"
RUN_KERNELS_AND_PLOT = """
import numpy as np
import faceverify
import faceverify.report.plots
from matplotlib.figure import Figure

rng = np.random.default_rng(0)
faceverify.LMNN().fit(rng.normal(size=(20, 3)), np.arange(20) % 4)
faceverify.NPDDetector().detect(rng.integers(256, size=(48, 48, 3), dtype=np.uint8))
figure = Figure()
figure.subplots().set_title("ROC")
figure.savefig("plot.png")
print(faceverify.__file__)
"""


def test_kernels_and_plots_run_without_writable_cache(tmp_path):
    """Each cache directory is made unwritable by a regular file at its path, as permissions do not restrict root."""
    install_directory = tmp_path / "site-packages"
    shutil.copytree(SOURCE_DIRECTORY, install_directory, ignore=shutil.ignore_patterns("__pycache__", "*.caffemodel"))
    for module_path in list(install_directory.rglob("__init__.py")):
        module_path.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_", "MPL"))}
    environment |= {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(install_directory)}
    command = [sys.executable, "-c", RUN_KERNELS_AND_PLOT]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(install_directory))
    assert (tmp_path / "plot.png").stat().st_size > 0


def test_only_jit_module_imports_numba():
    """Only `caffe.system.jit` has the cache fallback that numba kernels need in a read-only installation.

    An intrinsic has no cache of its own, so its two imports are allowed.
    """
    numba_import = re.compile(
        r"^\s*(import|from) numba\b(?!\.extending import intrinsic$| import types$)", re.MULTILINE
    )
    importers = [path.name for path in SOURCE_DIRECTORY.rglob("*.py") if numba_import.search(path.read_text("utf-8"))]
    assert importers == ["jit.py"]
