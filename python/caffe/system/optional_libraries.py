"""Checks for optional dependencies."""

import importlib.util
import sys

from caffe.errors import CaffeError

# The extra of pyproject.toml that installs each library; None for a default dependency.
EXTRAS = {
    "h5py": None,
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
    "plyvel_next": "leveldb",
    "transformers": "dinov2",
}
# The last Python version that each library has a build for. The markers in pyproject.toml omit it on later ones.
MAX_PYTHON_VERSIONS = {"h5py": (3, 14), "onnxruntime": (3, 14), "plyvel_next": (3, 14)}


class MissingLibraryError(CaffeError):
    """An optional library is not installed. The message names the feature, the library and the install command."""


def is_installed(library: str) -> bool:
    """Return whether the top-level module `library` can be found, without importing it."""
    return importlib.util.find_spec(library) is not None


def require_libraries(feature: str, *libraries: str) -> None:
    """Check that a feature's optional libraries are installed, without importing them.

    Call it before the `import` statement, and before any long computation whose result needs the libraries.

    Parameters
    ----------
    feature : str
        The subject of the error message, such as "ONNX export".
    *libraries : str
        Keys of `EXTRAS`.

    Raises
    ------
    MissingLibraryError
        If any of `libraries` is not installed.
    """
    if missing_libraries := [library for library in libraries if not is_installed(library)]:
        raise MissingLibraryError(f"{feature} needs {', '.join(missing_libraries)}: {_get_remedy(missing_libraries)}")


def _get_remedy(missing_libraries: list[str]) -> str:
    for library in missing_libraries:
        max_version = MAX_PYTHON_VERSIONS.get(library)
        if max_version and sys.version_info[:2] > max_version:
            major, minor = max_version
            return (
                f"{library} is installed only on Python {major}.{minor}, the last version that it has a build for. "
                f"Use Python {major}.{minor}, or run `pip install {library}` once a newer build is released"
            )
    extra = EXTRAS[missing_libraries[0]]
    if extra is None:
        return f"run `pip install {' '.join(missing_libraries)}`"
    return f"run `pip install '.[{extra}]'` in the repository"
