"""The LFW protocol (Huang, Ramesh, Berg and Learned-Miller, 2007)."""

import posixpath
from itertools import groupby
from pathlib import Path

from faceverify.datasets.pair_sets.pair_set import Pair, PairSet, normalize_path
from faceverify.errors import InputError
from faceverify.storage.text_rows import MAX_HEADER_ROWS, Row, parse_integer, read_rows, split_header


def read_lfw(directory: Path) -> PairSet:
    """Read LFW's `pairs.txt`, without opening any image.

    The first row has the fold count and the number of genuine pairs per fold; each fold has as many impostor pairs.
    CSV copies lack that row, and their folds are the alternating runs of genuine and impostor pairs.

    Parameters
    ----------
    directory : Path
        The directory that contains `pairs.txt`.

    Returns
    -------
    PairSet

    Raises
    ------
    InputError
        If a row is malformed, or the pairs do not form the declared folds.
    """
    path = directory / "pairs.txt"
    rows = list(read_rows(path))
    count_row = next(filter(_is_count_row, rows[:MAX_HEADER_ROWS]), None)
    _, pair_rows = split_header(rows[rows.index(count_row) + 1 :] if count_row else rows, _is_pair_row)
    pairs = [_parse_pair(row) for row in pair_rows]
    if not pairs:
        raise InputError(f"{path}: the file lists no pairs; expected rows such as 'Ada_King 1 4'")
    if count_row:
        fold_count, run_length = (count_row.parse_integer(word, "a count") for word in count_row.words)
        if fold_count < 2 or run_length < 1:
            raise count_row.create_error(f"{fold_count} folds of {run_length} pairs; expected at least 2 folds of 1")
        expected_count = 2 * run_length * fold_count
        if len(pairs) != expected_count:
            raise count_row.create_error(f"the header declares {expected_count:,} pairs, but {len(pairs):,} follow")
    else:
        run_lengths = [len(list(run)) for _, run in groupby(pair.same for pair in pairs)]
        run_length = run_lengths[0]
        if len(run_lengths) < 4 or len(run_lengths) % 2 or set(run_lengths) != {run_length}:
            expected = "the number of folds and of genuine pairs per fold, such as '10 300'"
            raise rows[0].create_error(f"expected {expected}, not {rows[0].text[:80]!r}")
    pairs = [pair._replace(fold=index // (2 * run_length)) for index, pair in enumerate(pairs)]
    return PairSet.from_pairs("LFW", pairs, posixpath.dirname, root="lfw/")


def _is_count_row(row: Row) -> bool:
    return len(row.words) == 2 and None not in map(parse_integer, row.words)


def _is_pair_row(row: Row) -> bool:
    """Return whether `row` has at least three words and an integer second, unlike the title `Experiment 1`."""
    return len(row.words) >= 3 and parse_integer(row.words[1]) is not None


def _parse_pair(row: Row) -> Pair:
    """Parse `row` as a pair in fold 0. Text after the last image number is a comment."""

    def format_path(name: str, number: str) -> str:
        return normalize_path(f"{name}/{name}_{row.parse_integer(number, 'an image number'):04d}.jpg")

    match row.words:
        case [name, first, second, *comment] if parse_integer(second) is not None and _is_comment(comment):
            return Pair(format_path(name, first), format_path(name, second), same=True, fold=0)
        case [name, first, other_name, second, *comment] if _is_comment(comment):
            return Pair(format_path(name, first), format_path(other_name, second), same=False, fold=0)
    raise row.create_error(f"expected 'name number number' or 'name number name number', not {row.text[:80]!r}")


def _is_comment(words: list[str]) -> bool:
    return not words or parse_integer(words[0]) is None
