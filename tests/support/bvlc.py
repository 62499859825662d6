"""Subprocess calls into BVLC Caffe, which requires Python 3.6."""

import inspect
import os
import pickle
import subprocess
import tempfile
import textwrap
from pathlib import Path


def run_bvlc(prefix, program, *arguments, cwd=None):
    """Run `program` from the BVLC installation at `prefix`, and return its stderr."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [str(part) for part in (prefix / "bin" / program, *arguments)]
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stderr


def call_in_bvlc(prefix, function, *arguments, cwd=None):
    """Call `function` in BVLC's interpreter, with `caffe` and `np` as globals, and return its result.

    `arguments` and the result must be built-in values or NumPy arrays.
    """
    with tempfile.TemporaryDirectory() as directory:
        script_path, pickle_path = Path(directory, "call.py"), Path(directory, "exchange")
        source = textwrap.dedent(inspect.getsource(function))
        script_path.write_text(_SCRIPT.format(source=source, name=function.__name__, pickle_path=str(pickle_path)))
        with pickle_path.open("wb") as file:
            _OldNumpyPickler(file, protocol=3).dump(arguments)
        run_bvlc(prefix, "python", script_path, cwd=cwd)
        return pickle.loads(pickle_path.read_bytes())


class _OldNumpyPickler(pickle.Pickler):
    def persistent_id(self, value):  # NumPy 1 cannot unpickle NumPy 2's arrays
        return (value.tobytes(), value.dtype.str, value.shape) if hasattr(value, "dtype") else None


_SCRIPT = """
import pickle
import caffe
import numpy as np

{source}

class Unpickler(pickle.Unpickler):
    def persistent_load(self, array):
        return np.frombuffer(array[0], array[1]).reshape(array[2]).copy()

with open({pickle_path!r}, "rb") as file:
    result = {name}(*Unpickler(file).load())
with open({pickle_path!r}, "wb") as file:
    pickle.dump(result, file)
"""
