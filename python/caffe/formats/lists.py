"""Caffe's list files: the image lists of ImageData and `convert_imageset`, and HDF5Data's file list."""

import codecs
import ctypes
import io
import re
from collections.abc import Iterator
from functools import partial
from os.path import isfile  # unlike Path, it does not normalise a name

from caffe.errors import CaffeError
from caffe.system.atomic_write import StrPath
from caffe.system.input_files import open_input
from caffe.system.log import logger

MAX_LINE_LENGTH = 1_000_000
_REGULAR_LABEL = re.compile(r"([-+]?[0-9]{1,9})(?:\.0*)?")
_LEADING_INTEGER = re.compile(r"\s*([-+]?)0*([0-9]{1,20})", re.ASCII)


def read_lines(path: StrPath, error_type: type[Exception] = CaffeError) -> Iterator[tuple[int, str]]:
    """Yield the line number and the text of each line of `path`, including its terminator (LF, CRLF or CR).

    The encoding is UTF-8, or UTF-16 with a BOM, which Excel and PowerShell write. Bytes that are not UTF-8 become
    surrogate escapes, as in file names. Raises `error_type` if `path` is binary or UTF-16 without a BOM, or if a line
    is longer than MAX_LINE_LENGTH.
    """
    stream = open_input(path)
    is_utf16 = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding, errors = ("utf-16", "replace") if is_utf16 else ("utf-8-sig", "surrogateescape")
    with io.TextIOWrapper(stream, encoding, errors, newline="") as file:
        for line_number, line in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH + 1), ""), start=1):
            if "\0" in line:
                raise error_type(
                    f"{path}:{line_number}: not UTF-8 text: a null byte indicates binary or UTF-16; save it as UTF-8"
                )
            if len(line) > MAX_LINE_LENGTH:
                raise error_type(f"{path}:{line_number}: the line is longer than {MAX_LINE_LENGTH:,} characters")
            yield line_number, line


def read_image_list(path: StrPath, root_folder: str, *, skip_invalid: bool = False) -> list[tuple[str, int]]:
    """Return the file name and the label of each line of the image list `path`.

    Every line that BVLC Caffe can load has the same result here: the name ends at the last space, and the label is C's
    `atoi` of the rest, so a line without a label is valid. Blank lines, tabs and extra spaces are also accepted.

    Parameters
    ----------
    path : path
        The list file.
    root_folder : str
        The prefix of each file name, as in `ImageDataParameter.root_folder`.
    skip_invalid : bool
        Whether to log and skip a line that has neither an integer label nor an existing file.

    Returns
    -------
    list of (str, int)

    Raises
    ------
    CaffeError
        If a line has neither an integer label nor an existing file, and `skip_invalid` is false.
    """
    entries = []
    has_warned = False
    for line_number, line in read_lines(path):
        if line.isspace():
            continue
        text = line.rstrip("\r\n")
        name, space, label_text = text.rpartition(" ")
        if not space:
            name = text
        entry = _parse_regular_entry(text)
        if entry and (entry[0] == name or not isfile(root_folder + name)):  # noqa: PTH113
            entries.append(entry)
        elif isfile(root_folder + name):  # noqa: PTH113
            label = _parse_c_integer(label_text)
            entries.append((name, label))
            if not has_warned and label_text != str(label):
                logger.warning(
                    f"{path}, line {line_number}: {text[:200]!r} does not end in an integer label; "
                    f"using {label}, as BVLC Caffe does. Later lines like it are not reported."
                )
                has_warned = True
        else:
            message = f"{path}, line {line_number}: expected a file name, a space and an integer label: {text[:200]!r}"
            if not skip_invalid:
                raise CaffeError(message)
            logger.warning(f"Skipped {message}")
    return entries


def read_file_list(path: StrPath) -> list[str]:
    """Return the file names in `path`, the source list of an HDF5Data layer.

    White space separates names, as in BVLC Caffe. A line is one name with spaces unless its first word is a file.
    """
    names = []
    for _, line in read_lines(path):
        if words := line.split():
            is_one_name = isfile(line.strip()) or not isfile(words[0])  # noqa: PTH113
            names += [line.strip()] if is_one_name else words
    return names


def _parse_regular_entry(text: str) -> tuple[str, int] | None:
    """Return the name and the label if `text` is a name, white space and an integer; otherwise None."""
    parts = text.strip().rsplit(maxsplit=1)
    match = _REGULAR_LABEL.fullmatch(parts[-1])
    return (parts[0], int(match[1])) if match and len(parts) == 2 else None


def _parse_c_integer(text: str) -> int:
    """Return glibc's `atoi(text)`: the leading integer or 0, saturated to 64 bits and truncated to 32."""
    match = _LEADING_INTEGER.match(text)
    value = int(match[1] + match[2]) if match else 0
    return ctypes.c_int32(min(max(value, -(2**63)), 2**63 - 1)).value
