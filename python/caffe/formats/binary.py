"""Access to binary protobuf and HDF5 files, the two formats of caffemodels and solver states.

A `file_type` parameter names the expected file type in error messages, as in "a caffemodel".
"""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError, Message

from caffe.errors import CaffeError
from caffe.system.atomic_write import StrPath
from caffe.system.input_files import read_input, require_regular_file
from caffe.system.optional_libraries import require_libraries

MAX_MESSAGE_BYTES = (1 << 31) - 1
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_LFS_SIGNATURE = b"version https://git-lfs"


def is_hdf5(path: StrPath) -> bool:
    require_regular_file(path)
    with Path(path).open("rb") as file:
        return file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE


@contextmanager
def open_hdf5(path: StrPath, file_type: str) -> Iterator[Any]:
    """Yield the HDF5 file at `path` as a read-only `h5py.File`.

    Raises CaffeError, which names the expected `file_type`, if the file is corrupt or the block reads a missing key.
    """
    require_libraries(f"reading the HDF5 file {path}", "h5py")
    import h5py  # optional, and slow to import

    require_regular_file(path)  # h5py's message for a missing file is unclear
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError) as error:
        raise CaffeError(f"{path} is not {file_type}, or is truncated: {error}") from None


def create_hdf5(path: Path) -> Any:
    require_libraries("writing an HDF5 file", "h5py")
    import h5py

    return h5py.File(path, "w")


@contextmanager
def open_message(path: StrPath, file_type: str) -> Iterator[memoryview]:
    """Yield the bytes of the binary protobuf file at `path`, memory-mapped if it is a regular file.

    Raises CaffeError, which names the expected `file_type`, if the file exceeds MAX_MESSAGE_BYTES or is a Git LFS
    pointer, or if the block raises DecodeError.
    """
    size = Path(path).stat().st_size
    if size > MAX_MESSAGE_BYTES:
        raise CaffeError(f"{path} is not {file_type}: it has {size:,} bytes; expected at most {MAX_MESSAGE_BYTES:,}")
    if size and Path(path).is_file():
        with Path(path).open("rb") as file:
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    else:
        content = memoryview(read_input(path, MAX_MESSAGE_BYTES, file_type))
    if content[: len(_LFS_SIGNATURE)] == _LFS_SIGNATURE:
        raise CaffeError(f"{path} is a Git LFS pointer, not {file_type}; run `git lfs pull`")
    try:
        yield content
    except DecodeError as error:
        raise CaffeError(f"{path} is not {file_type}, or is truncated: {error}") from None


def read_message[M: Message](path: StrPath, message: M, file_type: str) -> M:
    """Parse the binary file at `path` into `message`, and return `message`. Errors name the expected `file_type`."""
    with open_message(path, file_type) as content:
        message.ParseFromString(bytes(content))
    return message


def require_binary_size(float_count: int, description: str, remedy: str) -> None:
    """Raise CaffeError if `float_count` float32 values exceed the size limit of a binary protobuf file.

    The message starts with `description`, the name of the data, and ends with `remedy`.
    """
    if 4 * float_count + (1 << 20) > MAX_MESSAGE_BYTES:  # 1 MiB is reserved for names and layer parameters
        raise CaffeError(f"{description} needs {float_count / 2**28:.2f} GiB, over the 2 GiB limit; {remedy}")
