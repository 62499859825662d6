"""`ImageDataset`, the common representation of all training sets.

It stores no Python object per image, because a set may have millions of images.
"""

import itertools
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from faceverify.images import SourceImage
from faceverify.storage.journal import Journal

ENTRIES_PER_SAVE = 10_000
CORRUPT_LABEL = "(damaged)"  # the identity label of records whose own is unreadable; they fail to load

type IndexEntry = tuple[int, int, str, str]  # a record's offset, line number or key, identity label, and alias or ""
type EntryScanner = Callable[[IndexEntry | None], Iterator[IndexEntry]]


@dataclass(frozen=True)
class ImageDataset:
    """Labelled images, indexed from 0.

    Attributes
    ----------
    kind : str
        The format, as preparation.json records it.
    path : Path
    identity_labels : list of str
    identity_indices : ndarray of shape (image_count,)
        Indices into `identity_labels`.
    get_image_name, load_image : callable
        Both take an image index. `load_image` is thread-safe, and raises InputError for an unreadable image.
    fingerprint : str
        A hash that changes when the files do.
    notes : list of str
        Remarks for the user, such as counts of ignored images.
    aliases : mapping
        The names of the identities whose label is a number or a MID.
    test_identities : frozenset of str
        The labels that are known to be identities of LFW or CFP.
    image_root : Path or None
        The directory that the image names are relative to; None if the images are packed in one file.
    partition_indices : ndarray of shape (image_count,) or None
        For CelebA, each image's partition: 0 for train, 1 for val and 2 for test.
    """

    kind: str
    path: Path
    identity_labels: list[str]
    identity_indices: np.ndarray
    get_image_name: Callable[[int], str]
    load_image: Callable[[int], SourceImage]
    fingerprint: str
    notes: list[str] = field(default_factory=list)
    aliases: Mapping[str, str] = field(default_factory=dict)
    test_identities: frozenset[str] = frozenset()
    image_root: Path | None = None
    partition_indices: np.ndarray | None = None

    @property
    def image_count(self) -> int:
        return len(self.identity_indices)

    @cached_property
    def labels_by_image_name(self) -> dict[str, str]:
        """A mapping from image name to identity label. It allocates objects per image; use it only for small sets."""
        labels = (self.identity_labels[identity] for identity in self.identity_indices)
        return {self.get_image_name(index): label for index, label in enumerate(labels)}


class PackedIndex:
    """The offsets and identities of the records in one large file.

    `scan_entries` yields the entries after its argument, or all of them for None. They are saved in
    `journal_directory` under `fingerprint`, so that an interrupted scan resumes.
    """

    def __init__(self, scan_entries: EntryScanner, journal_directory: Path | None, fingerprint: str) -> None:
        self.offsets, self.record_numbers = array("q"), array("q")
        self.aliases: dict[str, str] = {}
        indices_by_label: dict[str, int] = {}
        identity_indices = array("i")
        for offset, record_number, label, alias in _resume_scan(scan_entries, journal_directory, fingerprint):
            self.offsets.append(offset)
            self.record_numbers.append(record_number)
            identity_indices.append(indices_by_label.setdefault(label, len(indices_by_label)))
            if alias:
                self.aliases[label] = alias
        self.identity_labels = list(indices_by_label)
        self.identity_indices = np.asarray(identity_indices)
        self._fingerprint = fingerprint

    def create_dataset(self, kind: str, path: Path, load_image: Callable[[int], SourceImage]) -> ImageDataset:
        labels, indices = self.identity_labels, self.identity_indices

        def get_image_name(index: int) -> str:
            return f"{labels[indices[index]]}/{self.record_numbers[index]}"

        fingerprint, aliases = self._fingerprint, self.aliases
        return ImageDataset(kind, path, labels, indices, get_image_name, load_image, fingerprint, aliases=aliases)


def _resume_scan(scan_entries: EntryScanner, journal_directory: Path | None, fingerprint: str) -> Iterator[IndexEntry]:
    if journal_directory is None:
        yield from scan_entries(None)
        return
    journal = Journal(journal_directory / "index", fingerprint)
    last_entry = None
    for batch in journal.read_entries():
        yield from batch
        last_entry = batch[-1]
    for batch in itertools.batched(scan_entries(last_entry), ENTRIES_PER_SAVE, strict=False):
        journal.append_entry(batch)
        yield from batch
