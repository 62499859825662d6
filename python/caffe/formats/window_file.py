"""The window file of a WindowData layer, as R-CNN writes it.

Each image has a line `# index`, a line with its path, its channel count, height, width and window count, and then
`label overlap x1 y1 x2 y2` for each window. The coordinates are zero-based and inclusive.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from caffe.errors import CaffeError, add_error_location
from caffe.formats.lists import read_lines
from caffe.system.atomic_write import StrPath

_HEADER_LENGTH = 4  # channel count, height, width and window count
_WINDOW_LENGTH = 6
_MAX_MAGNITUDE = 1 << 24  # Caffe stores the values as float32, which is exact up to here
_IMAGE_START = re.compile(r"#\s*[0-9]+(?:\s+(.*))?")


@dataclass(frozen=True)
class WindowFile:
    image_paths: list[str]
    image_indices: np.ndarray  # one per window, like the fields below
    labels: np.ndarray
    overlaps: np.ndarray
    boxes: np.ndarray  # x1, y1, x2, y2


def read_window_file(path: StrPath) -> WindowFile:
    """Return the images and the windows that the file `path` lists. Raises CaffeError if it is invalid or empty."""
    image_paths = []
    tables = []
    for line_number, lines in _iterate_images(path):
        with add_error_location(f"{path}, the image at line {line_number}"):
            tables.append(_parse_windows(" ".join(lines[1:]).split()))
        image_paths.append(lines[0])
    if not tables:
        raise CaffeError(f"{path} lists no images; expected at least one")
    image_indices = np.repeat(np.arange(len(tables)), list(map(len, tables)))
    windows = np.concatenate(tables)
    return WindowFile(image_paths, image_indices, windows[:, 0], windows[:, 1], windows[:, 2:].astype(np.int32))


def _iterate_images(path: StrPath) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number of each `# index` line in `path`, and the non-blank lines up to the next one."""
    start_number = 0
    lines: list[str] = []
    for line_number, line in read_lines(path):
        text = line.strip()
        if match := _IMAGE_START.fullmatch(text):
            if start_number:
                yield start_number, lines
            start_number = line_number
            lines = [match[1]] if match[1] else []
        elif text and not start_number:
            raise CaffeError(f"{path}, line {line_number}: expected `# 0`, the first image's index: {text[:200]!r}")
        elif text:
            lines.append(text)
    if start_number:
        yield start_number, lines


def _parse_windows(words: list[str]) -> np.ndarray:
    """Return one float32 row per window, given the `words` that follow an image's path."""
    try:
        values = np.array(words, np.float64)
    except ValueError as error:
        raise CaffeError(f"expected only numbers after the line with the path: {str(error)[:200]}") from None
    if len(values) < _HEADER_LENGTH:
        raise CaffeError("expected a line with the path, and then the channel count, height, width and window count")
    window_count = values[_HEADER_LENGTH - 1]
    values = values[_HEADER_LENGTH:]
    if len(values) % _WINDOW_LENGTH or len(values) // _WINDOW_LENGTH != window_count:
        expected = f"{window_count:g} windows of `label overlap x1 y1 x2 y2`"
        raise CaffeError(f"{len(values)} numbers follow the window count; expected {expected}")
    if not (is_valid := np.abs(values) <= _MAX_MAGNITUDE).all():
        raise CaffeError(f"a window has the value {values[~is_valid][0]:g}; expected at most {_MAX_MAGNITUDE:,}")
    return values.astype(np.float32).reshape(-1, _WINDOW_LENGTH)
