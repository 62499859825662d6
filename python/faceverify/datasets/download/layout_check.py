"""Verification of a data set's layout and counts with its format's reader. No image is decoded."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from faceverify.datasets.labelled_list import IDENTITY_COLUMN
from faceverify.datasets.pair_sets.cacd import build_cacd_pairs
from faceverify.datasets.pair_sets.cfp import read_cfp
from faceverify.datasets.pair_sets.image_lookup import find_image_root
from faceverify.datasets.pair_sets.insightface import read_packed_pairs
from faceverify.datasets.pair_sets.lfw import read_lfw
from faceverify.datasets.pair_sets.pair_set import PairSet
from faceverify.datasets.registry import DatasetSpec
from faceverify.datasets.training_sets import celeba, ms_celeb
from faceverify.datasets.training_sets.insightface import read_record_index
from faceverify.errors import InputError
from faceverify.images import list_images

SAMPLE_ROW_COUNT = 100  # of a TSV file, which can exceed 100 GB
NAME_LIST_COLUMN_COUNTS = (2, 3)

type Counts = dict[str, int]


def check_layout(spec: DatasetSpec, directory: Path) -> str:
    """Return a summary of the contents of `directory`. Raises InputError if a count differs from `spec.counts`."""
    counts = LAYOUTS[spec.layout](directory)
    if mismatched_names := [name for name, count in counts.items() if count != spec.counts.get(name, count)]:
        details = (f"{counts[name]:,} {name}, not {spec.counts[name]:,}" for name in mismatched_names)
        raise InputError(f"{directory} has {'; '.join(details)}")
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _count_identities(directory: Path) -> Counts:
    images = list_images(directory)
    return {"images": len(images), "identities": len({image.partition("/")[0] for image in images if "/" in image})}


def _count_benchmark(directory: Path, pair_sets: Sequence[PairSet]) -> Counts:
    roots = [find_image_root(directory, pairs) for pairs in pair_sets]  # raises if the image of any pair is missing
    prefixes = [f"{pairs.name} " if len(pair_sets) > 1 else "" for pairs in pair_sets]
    pair_counts = {f"{prefix}pairs": len(pairs.same) for prefix, pairs in zip(prefixes, pair_sets, strict=True)}
    return _count_identities(directory / roots[0]) | pair_counts


def _count_cacd(directory: Path) -> Counts:
    return {"images": len(list_images(directory / find_image_root(directory, build_cacd_pairs())))}


def _count_celeba(directory: Path) -> Counts:
    identity_list = celeba.find_identity_list(directory) or directory / celeba.IDENTITY_LIST_NAME
    labels_by_stem = celeba.read_labels_by_stem(identity_list, IDENTITY_COLUMN)
    stems = (Path(image).stem for image in list_images(celeba.find_image_directory(directory)))
    labels = [labels_by_stem[stem] for stem in stems if stem in labels_by_stem]
    return {"images": len(labels), "identities": len(set(labels))}


def _count_ms_celeb(directory: Path) -> Counts:
    counts = {}
    for path in sorted(directory.glob("[!.]*.tsv", case_sensitive=False)):
        column_counts = _count_tsv_columns(path)
        if max(column_counts.values(), default=0) in NAME_LIST_COLUMN_COUNTS:
            continue  # a list without images, such as the published Top1M_MidList.Name.tsv
        first_record_line = next((line for line, count in column_counts.items() if count in ms_celeb.COLUMN_COUNTS), 1)
        for line, count in (column_counts or {1: 0}).items():
            if count not in ms_celeb.COLUMN_COUNTS and line >= first_record_line:
                raise InputError(f"{path}:{line}: expected 6 or 7 tab-separated columns, but found {count}")
        counts[f"leading rows checked in {path.name}"] = len(column_counts)
    if not counts:
        raise InputError(f"{directory} has no .tsv file of images; expected one with 6 or 7 tab-separated columns")
    return counts


def _count_tsv_columns(path: Path) -> dict[int, int]:
    """Return the column count by line number, for the non-blank lines among the first SAMPLE_ROW_COUNT at `path`."""
    with path.open("rb") as file:
        rows = itertools.islice(iter(lambda: file.readline(ms_celeb.MAX_ROW_BYTES), b""), SAMPLE_ROW_COUNT)
        return {line: row.rstrip().count(b"\t") + 1 for line, row in enumerate(rows, start=1) if row.strip()}


def _count_insightface(directory: Path) -> Counts:
    pack_paths = sorted(directory.glob("[!.]*.bin"))
    counts = {f"pairs in {path.name}": len(read_packed_pairs(path).pairs.same) for path in pack_paths}
    for path in sorted(directory.glob("[!.]*.rec")):
        counts[f"records in {path.name}"] = len(read_record_index(path.with_suffix(".idx"), path)[0])
    if not counts:
        raise InputError(f"{directory} has no .bin or .rec file; expected InsightFace files such as lfw.bin")
    return counts


LAYOUTS: dict[str, Callable[[Path], Counts]] = {
    "identity_directories": _count_identities,
    "lfw": lambda directory: _count_benchmark(directory, [read_lfw(directory)]),
    "cfp": lambda directory: _count_benchmark(directory, read_cfp(directory)),
    "cacd": _count_cacd,
    "celeba": _count_celeba,
    "msceleb": _count_ms_celeb,
    "insightface": _count_insightface,
}
