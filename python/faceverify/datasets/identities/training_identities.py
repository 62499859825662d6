"""The identities that a model was trained on, as fingerprints stored in its weights.

`encode_fingerprints` creates a file in the training set, `caffe train` copies it into every caffemodel,
and `TrainingIdentities` reads it back to exclude those identities from calibration and evaluation.
"""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from caffe.formats.fingerprints import UNKNOWN_DATA, read_data_fingerprints
from faceverify.datasets.identities import fingerprints
from faceverify.errors import InputError

FORMAT_VERSION = 1
MAX_IMAGE_COUNT = 1 << 18  # 2 MiB; a larger set is sampled evenly over its identities
MIN_IMAGES_PER_IDENTITY = 4  # takes precedence over MAX_IMAGE_COUNT
# One unrelated name in 2**22 to 2**23 has a recorded fingerprint. That is rare among a test set's names, but a search
# over billions of possible names returns hundreds of false ones.
NAME_MARGIN_BITS = 22

_MAGIC = b"FVID"
_HEADER = struct.Struct("<4sHH16sII")  # magic, version, bits per name, salt, image count, name count

OverlapStatus = Literal["complete", "partial", "unknown"]


def encode_fingerprints(image_fingerprints: np.ndarray, identity_indices: np.ndarray, labels: Iterable[str]) -> bytes:
    """Serialise the fingerprints of one training set.

    Both arrays are stored sorted, so nothing links an image to an identity or to a name.

    Parameters
    ----------
    image_fingerprints : ndarray of uint64
        `compute_image_fingerprint` of each uncropped image.
    identity_indices : ndarray
        The identity of each image. In unlabelled data, each image is a separate identity.
    labels : iterable of str
        The identities' labels and aliases. Only full names are recorded.

    Returns
    -------
    bytes
        The content of `data_fingerprints.bin`.
    """
    is_valid = image_fingerprints != fingerprints.NO_FINGERPRINT
    images = np.unique(_sample_images(image_fingerprints[is_valid], identity_indices[is_valid])).astype("<u8")
    full_names = fingerprints.parse_full_names(labels).values()
    name_bit_count = len(full_names).bit_length() + NAME_MARGIN_BITS
    salt = hashlib.blake2b(images.tobytes(), digest_size=16).digest()  # deterministic, and unique to the data set
    name_set = {fingerprints.compute_name_fingerprint(words, salt, name_bit_count) for words in full_names}
    names = np.array(sorted(name_set), "<u8")
    header = _HEADER.pack(_MAGIC, FORMAT_VERSION, name_bit_count, salt, len(images), len(names))
    return header + images.tobytes() + names.tobytes()


def _sample_images(images: np.ndarray, identity_indices: np.ndarray) -> np.ndarray:
    """Return a subsample of the fingerprints `images`, with an equal quota per value of `identity_indices`.

    The quota is the largest that fits in MAX_IMAGE_COUNT, and at least MIN_IMAGES_PER_IDENTITY.
    """
    if len(images) <= MAX_IMAGE_COUNT:
        return images
    order = np.lexsort([images, identity_indices])
    sorted_identities = identity_indices[order]
    ranks = np.arange(len(order)) - np.searchsorted(sorted_identities, sorted_identities)
    quota = int(np.searchsorted(np.bincount(ranks).cumsum(), MAX_IMAGE_COUNT, side="right"))
    return images[order[ranks < max(quota, MIN_IMAGES_PER_IDENTITY)]]


@dataclass(frozen=True, eq=False)
class _FingerprintSet:
    images: np.ndarray
    names: np.ndarray
    salt: bytes
    name_bit_count: int

    @classmethod
    def decode(cls, content: bytes, origin: Path) -> _FingerprintSet:
        header = content[: _HEADER.size].ljust(_HEADER.size, b"\0")
        _, version, name_bit_count, salt, image_count, name_count = _HEADER.unpack(header)
        if version > FORMAT_VERSION:
            versions = f"format version {version}, and this release reads version {FORMAT_VERSION}"
            raise InputError(f"{origin}: the training fingerprints have {versions}; upgrade faceverify")
        prefix = f"{origin}: the training fingerprints are corrupt"
        if len(content) != (expected_size := _HEADER.size + 8 * (image_count + name_count)):
            raise InputError(f"{prefix}: they have {len(content):,} bytes; expected {expected_size:,}")
        if name_bit_count > 64:
            raise InputError(f"{prefix}: name_bit_count is {name_bit_count}; expected at most 64")
        values = np.frombuffer(content, "<u8", offset=_HEADER.size)
        return cls(values[:image_count], values[image_count:], salt, name_bit_count)

    def has_name(self, words: list[str]) -> bool:
        return _contains_any(self.names, fingerprints.compute_name_probes(words, self.salt, self.name_bit_count))


def _contains_any(sorted_values: np.ndarray, probes: np.ndarray) -> bool:
    indices = np.searchsorted(sorted_values, probes)
    return len(sorted_values) > 0 and bool((sorted_values.take(indices, mode="clip") == probes).any())


class TrainingIdentities:
    """Tests images and names against a model's training data. Instances are thread-safe.

    Attributes
    ----------
    status : {"complete", "partial", "unknown"}
        Whether all, some (as after fine-tuning a third-party model) or none of the training data is recorded.
    """

    def __init__(self, entries: Sequence[bytes], origin: Path) -> None:
        """Decode the serialised fingerprints `entries`, one per training set. Error messages start with `origin`."""
        entries = list(entries) or [UNKNOWN_DATA]
        self._sets = [_FingerprintSet.decode(entry, origin) for entry in entries if entry.startswith(_MAGIC)]
        self.status: OverlapStatus = "partial" if self._sets else "unknown"
        if len(self._sets) == len(entries):
            self.status = "complete"

    @classmethod
    def read(cls, weights: Path) -> TrainingIdentities:
        """Return the identities recorded in the caffemodel `weights`; their status is "unknown" if it has none."""
        return cls(read_data_fingerprints(weights), weights)

    def has_image(self, image: np.ndarray) -> bool:
        """Return whether the uncropped BGR `image` is a training image, or a re-encoded or resized copy of one."""
        if not self._sets:
            return False
        probes = fingerprints.compute_image_probes(image)
        return any(_contains_any(recorded.images, probes) for recorded in self._sets)

    def find_names(self, labels: Iterable[str]) -> set[str]:
        """Return the `labels` that are the full name of a training identity."""
        names = fingerprints.parse_full_names(labels)
        return {label for label, words in names.items() if any(recorded.has_name(words) for recorded in self._sets)}

    def find_overlap(self, labels: Sequence[str], is_training_image: Sequence[bool] | np.ndarray) -> np.ndarray:
        """Return a mask of all the images of each identity that matches by name or by one of its images.

        `labels` and `is_training_image` have one element per image: its identity label, and `has_image` of it.
        """
        matched_labels = self.find_names(set(labels))
        matched_labels.update(label for label, is_match in zip(labels, is_training_image, strict=True) if is_match)
        return np.array([label in matched_labels for label in labels], bool)


def describe_overlap(status: OverlapStatus, excluded_identity_count: int) -> str:
    """Return the message that reports an overlap check with `status` and `excluded_identity_count` exclusions."""
    if status == "unknown":
        return "Overlap with the training data was not checked: the weights do not record their training identities."
    text = "No identity matches the training fingerprints in the weights."
    if excluded_identity_count:
        text = f"Identities excluded because the model was trained on them: {excluded_identity_count:,}."
    if status == "partial":
        text += " Part of its training data has no fingerprints, and overlap with that part was not checked."
    return text
