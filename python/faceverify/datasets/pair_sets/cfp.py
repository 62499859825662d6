"""The CFP protocol (Sengupta, Chen, Castillo, Patel, Chellappa and Jacobs, WACV 2016)."""

from collections.abc import Iterator
from pathlib import Path

from faceverify.datasets.labelled_list import INDEX_COLUMN, read_labelled_images
from faceverify.datasets.pair_sets.pair_set import Pair, PairSet, normalize_path
from faceverify.errors import InputError
from faceverify.storage.text_rows import Row, has_integer_cell, parse_integer, read_rows, split_header

CFP_ROOT = "Data/Images/"
ARCHIVE_DIRECTORY = "cfp-dataset/"  # the top-level directory of the published archive


def read_cfp(directory: Path) -> list[PairSet]:
    """Read the folds in CFP's `Protocol/Split`, without opening any image.

    Parameters
    ----------
    directory : Path
        The directory that contains `Protocol` or `cfp-dataset/Protocol`.

    Returns
    -------
    list of PairSet
        The frontal-frontal (FF) and the frontal-profile (FP) pairs.

    Raises
    ------
    InputError
        If a protocol file is empty or has a malformed row.
    """
    is_nested = not (directory / "Protocol").exists() and (directory / ARCHIVE_DIRECTORY).is_dir()
    prefix = ARCHIVE_DIRECTORY if is_nested else ""
    protocol_directory = directory / prefix / "Protocol"
    indices = {view: read_cfp_index(protocol_directory / f"Pair_list_{view}.txt") for view in "FP"}
    pair_sets = []
    for name in ("FF", "FP"):
        pairs = list(read_cfp_pairs(protocol_directory / "Split" / name, indices))
        pair_sets.append(PairSet.from_pairs(name, pairs, get_cfp_identity, prefix + CFP_ROOT))
    return pair_sets


def get_cfp_identity(image: str) -> str:
    return image.partition("/")[0]


def read_cfp_index(path: Path) -> dict[int, str]:
    """Return the image paths, relative to CFP_ROOT, by their numbers in the `Pair_list` file at `path`."""
    images: dict[int, str] = {}
    for row, image, number in read_labelled_images(path, INDEX_COLUMN):
        parts = normalize_path(image).split("/")
        if len(parts) < 3:
            raise row.create_error(f"expected a path such as '../Data/Images/001/frontal/01.jpg', not {image[:80]!r}")
        if number in images:
            raise row.create_error(f"image number {number} is listed twice")
        images[number] = "/".join(parts[-3:])
    if not images:
        raise InputError(f"{path}: the file lists no images; expected rows of a number and a path")
    return images


def read_cfp_pairs(split_directory: Path, indices: dict[str, dict[int, str]]) -> Iterator[Pair]:
    """Yield the pairs in `split_directory`, which is named FF or FP.

    `indices` maps each view, F or P, to the result of `read_cfp_index` for it.
    """

    def get_image(row: Row, cell: str, view: str) -> str:
        number = row.parse_integer(cell, "an image number")
        if number not in indices[view]:
            raise row.create_error(f"Pair_list_{view}.txt has no image {number}")
        return indices[view][number]

    first_view, second_view = list(split_directory.name)
    for directory in sorted(path for path in split_directory.iterdir() if path.name.isdecimal()):
        for label in ("same", "diff"):
            for row, first, second in _read_image_numbers(directory / f"{label}.txt"):
                images = get_image(row, first, first_view), get_image(row, second, second_view)
                yield Pair(*images, same=label == "same", fold=int(directory.name))


def _read_image_numbers(path: Path) -> list[tuple[Row, str, str]]:
    """Return each row of the file at `path` with its two image numbers, unparsed. Comment columns are ignored."""
    header_rows, rows = split_header(read_rows(path), has_integer_cell)
    has_index_column = bool(header_rows) and header_rows[-1].cells[0] == ""  # as pandas writes it
    entries = []
    for row in rows:
        cells = [cell for cell in row.cells[1 if has_index_column else 0 :] if cell]
        if len(cells) > 2 and parse_integer(cells[0]) is None:
            cells = cells[1:]
        if len(cells) < 2 or (len(cells) > 2 and parse_integer(cells[2]) is not None):
            raise row.create_error(f"expected two image numbers, such as '1,7', not {row.text[:80]!r}")
        entries.append((row, cells[0], cells[1]))
    if not entries:
        raise InputError(f"{path}: the file lists no image numbers; expected rows such as '1,7'")
    return entries
