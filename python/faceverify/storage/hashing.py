"""SHA-256 hashes of files, JSON values and code constants. No hash depends on a file's directory or machine."""

import ast
import hashlib
import inspect
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np

from caffe.system.atomic_write import write_text
from caffe.system.input_files import require_regular_file

CACHE_VERSION = 2  # increment it when the same inputs would produce different cached data

_content_hashes: dict[str, str] = {}  # hash of the files' paths and signatures -> hash of their contents


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`. Raises InputFileError for a device or a pipe."""
    require_regular_file(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(json_value: object) -> str:
    """Return the hexadecimal SHA-256 of `json_value` serialised as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(json_value, sort_keys=True).encode()).hexdigest()


def compute_cache_key(*values: object) -> str:
    """Return a hash of CACHE_VERSION and the JSON-serialisable `values` that a cache entry depends on."""
    return hash_json([CACHE_VERSION, values])


def get_file_signature(path: str | Path) -> str:
    """Return the size and timestamps of `path`, which change when it is modified or copied; "" if it is missing.

    The status change time is included because tools such as `cp -p` and `rsync` preserve the modification time.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 (constructing ten million Paths is slow)
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def hash_files(paths: Sequence[str | Path]) -> str:
    """Return a hash of the contents of `paths`, in order. The result is cached until a file's signature changes."""
    from tqdm import tqdm  # slow to import

    signature_hash = hashlib.sha256()
    for path in paths:
        signature_hash.update(os.fsencode(f"{path}\0{get_file_signature(path)}\0"))
    key = signature_hash.hexdigest()
    if key not in _content_hashes:
        content_hash = hashlib.sha256()
        for path in tqdm(paths, "Hashing", unit="file", leave=False, disable=None, delay=1):
            content_hash.update(_hash_file(path))
        _content_hashes[key] = content_hash.hexdigest()
    return _content_hashes[key]


def load_file_hashes(path: Path) -> None:
    """Load the cache of `hash_files` from `path`. A missing or corrupt file is ignored."""
    with suppress(OSError, ValueError, TypeError):
        _content_hashes.update(json.loads(path.read_bytes()))


def save_file_hashes(path: Path) -> None:
    """Save the cache of `hash_files` to `path`."""
    write_text(path, json.dumps(_content_hashes))


def hash_output(path: Path) -> str:
    """Return the SHA-256 of the file names and contents at `path`, a file or a directory.

    Step records and preparation records store this hash, so its definition must not change.

    An LMDB is too large to read, so only its first MiB is hashed, which includes the record count.
    """
    content_hash = hashlib.sha256()
    for entry in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if entry.name != "lock.mdb":
            content_hash.update(os.fsencode(entry.name))
            if entry.is_file():
                with entry.open("rb") as file:
                    content_hash.update(file.read(1 << 20 if entry.name == "data.mdb" else None))
    return content_hash.hexdigest()


def hash_constants(*modules: ModuleType) -> str:
    """Return a hash of the numeric literals in `modules`, and of the values of their upper-case constants.

    Identifiers, comments and strings are ignored, so renaming and rewording do not invalidate a cache.
    """
    return hash_json([(_read_numeric_literals(module), _list_constants(module)) for module in modules])


def _hash_file(path: str | Path) -> bytes:
    content_hash = hashlib.sha256()
    # An unreadable file is reported by the step that uses it.
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path per image is slow)
        while block := file.read(1 << 16):
            content_hash.update(block)
    return content_hash.digest()


@cache
def _read_numeric_literals(module: ModuleType) -> list[object]:
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    return [node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) in (int, float)]


def _list_constants(module: ModuleType) -> list[list[float]]:
    """Return the numbers in each upper-case constant of `module`, sorted to be independent of the import order."""
    return sorted(filter(None, (_flatten_numbers(value) for name, value in vars(module).items() if name.isupper())))


def _flatten_numbers(constant: object) -> list[float]:
    if isinstance(constant, np.ndarray | np.generic):
        constant = constant.tolist()
    if isinstance(constant, Mapping):
        constant = list(constant.items())
    if isinstance(constant, list | tuple):
        return [number for item in constant for number in _flatten_numbers(item)]
    return (
        [float(f"{constant:.12g}")] if isinstance(constant, int | float) else []
    )  # libm's last digits vary by machine
