"""The common representation of all verification benchmarks."""

import posixpath
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from faceverify.errors import InputError
from faceverify.storage.image_names import IMAGE_SUFFIXES

CUSTOM_SET_NAME = "pairs"  # of every pair set other than LFW, CFP and CACD-VS


class Pair(NamedTuple):
    first: str
    second: str
    same: bool
    fold: int


@dataclass(frozen=True, eq=False)
class PairSet:
    """Labelled image pairs in folds.

    Attributes
    ----------
    name : str
        The key of its results, such as "LFW".
    root : str
        The prefix that makes each of `images` relative to the data directory.
    images : list of str
        The distinct image paths, sorted.
    identity_indices : ndarray of shape (image_count,)
    has_identity_names : bool
        If false, the identities are only the connected components of the genuine pairs.
    first, second : ndarray of shape (pair_count,)
        Indices into `images`.
    same : ndarray of shape (pair_count,)
        Whether each pair is genuine.
    fold : ndarray of shape (pair_count,)
        The fold indices, from 0.
    """

    name: str
    root: str
    images: list[str]
    identity_indices: np.ndarray
    has_identity_names: bool
    first: np.ndarray
    second: np.ndarray
    same: np.ndarray
    fold: np.ndarray

    @classmethod
    def from_pairs(
        cls, name: str, pairs: Sequence[Pair], get_identity: Callable[[str], str] | None, root: str = ""
    ) -> PairSet:
        """Return the PairSet of `pairs`, with the attributes `name` and `root`.

        `get_identity` maps an image path to its identity's name. It is None if the benchmark has no names.
        """
        images = sorted({image for pair in pairs for image in pair[:2]})
        image_indices = {image: index for index, image in enumerate(images)}
        first = np.array([image_indices[pair.first] for pair in pairs], dtype=np.intp)
        second = np.array([image_indices[pair.second] for pair in pairs], dtype=np.intp)
        same = np.array([pair.same for pair in pairs], dtype=bool)
        fold = np.unique([pair.fold for pair in pairs], return_inverse=True)[1]
        if get_identity:
            identity_indices = np.unique([get_identity(image) for image in images], return_inverse=True)[1]
        else:
            identity_indices = find_connected_components(len(images), first[same], second[same])
        return cls(name, root, images, identity_indices, get_identity is not None, first, second, same, fold)

    @property
    def fold_count(self) -> int:
        return int(self.fold.max(initial=-1)) + 1

    def get_image_indices(self, pair_mask: np.ndarray) -> np.ndarray:
        return np.union1d(self.first[pair_mask], self.second[pair_mask])

    def get_identities(self, pair_mask: np.ndarray) -> np.ndarray:
        return np.unique(self.identity_indices[self.get_image_indices(pair_mask)])

    def select_identity_pairs(self, identities: np.ndarray) -> np.ndarray:
        """Return a mask of the pairs whose images both belong to `identities`."""
        image_mask = np.isin(self.identity_indices, identities)
        return image_mask[self.first] & image_mask[self.second]

    def has_both_classes(self, pair_mask: np.ndarray) -> bool:
        return bool(self.same[pair_mask].any() and not self.same[pair_mask].all())

    def find_feature_rows(self, paths: Sequence[str]) -> np.ndarray:
        """Return the index of each image in a features file's `paths`; raise InputError if one is missing."""
        rows = {normalize_path(path): row for row, path in enumerate(paths)}
        expected_paths = list(map(create_path_mapper(self.name, self.images, rows, self.root), self.images))
        if self.root and not rows.keys() >= set(expected_paths):  # a benchmark's images may have been converted
            rows = _index_jpeg_names(rows) | rows
            expected_paths = list(map(create_path_mapper(self.name, self.images, rows, self.root), self.images))
        if missing_paths := [path for path in expected_paths if path not in rows]:
            hint = f" Its first path is {paths[0]}." if paths and len(missing_paths) == len(self.images) else ""
            counts = f"{len(missing_paths):,} of the {len(self.images):,}"
            raise InputError(f"no features for {counts} {self.name} images, such as {missing_paths[0]}.{hint}")
        return np.array([rows[path] for path in expected_paths], dtype=np.intp)


def _index_jpeg_names(rows: dict[str, int]) -> dict[str, int]:
    """Return `rows` with the suffix of each path replaced by `.jpg`.

    If paths differ only in their suffix, the suffix that is first in `IMAGE_SUFFIXES` takes precedence.
    """
    return {
        f"{path[: -len(suffix)]}.jpg": row
        for suffix in reversed(IMAGE_SUFFIXES)
        for path, row in rows.items()
        if path.lower().endswith(suffix)
    }


def create_path_mapper(
    set_name: str, images: Collection[str], paths: Collection[str], root: str = ""
) -> Callable[[str], str]:
    """Return a function that maps each of `images` to its entry in `paths`.

    `paths` may be relative to the image directory `root`, to an ancestor, or to its only subdirectory. Raises
    InputError, which names `set_name`, if `paths` has the images under several prefixes.
    """
    if not any(root + image in paths for image in images):
        image_set = set(images)
        roots = set()
        for path in paths:
            offsets = [0, *(index + 1 for index, character in enumerate(path) if character == "/")]
            roots.update([path[:offset] for offset in offsets if path[offset:] in image_set][:1])
        if len(roots) > 1:
            first, second, *_ = sorted(roots)
            raise InputError(f"the {set_name} images are under both {first or './'} and {second}; extract only one")
        prefixes = {prefix for prefix, _, suffix in (image.partition("/") for image in images) if suffix in paths}
        if not roots and len(prefixes) == 1:
            prefix = f"{prefixes.pop()}/"
            return lambda image: image.removeprefix(prefix)
        root = roots.pop() if roots else root
    return lambda image: root + image


def normalize_path(path: str) -> str:
    """Return `path` in POSIX form and Unicode NFC, so that its Windows, macOS and Linux spellings are equal."""
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))


def find_connected_components(node_count: int, first_nodes: np.ndarray, second_nodes: np.ndarray) -> np.ndarray:
    """Return the connected component index of each of `node_count` nodes.

    Edge i of the undirected graph connects `first_nodes[i]` and `second_nodes[i]`.
    """
    from scipy.sparse import coo_array, csgraph  # slow to load, and most benchmarks have identity names

    adjacency = coo_array((np.ones(len(first_nodes)), (first_nodes, second_nodes)), shape=(node_count, node_count))
    return csgraph.connected_components(adjacency, directed=False)[1]
