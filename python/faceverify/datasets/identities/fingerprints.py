"""One-way fingerprints of images and of personal names."""

import functools
import hashlib
import re
from collections import Counter
from collections.abc import Iterable

import cv2
import numpy as np

from faceverify.datasets.identities.labels import MID_PATTERN
from faceverify.datasets.identities.names import normalize_name

FREQUENCY_COUNT = 12  # per axis of the DCT, after the constant term
MIN_COEFFICIENT = 1e-3  # in grey levels; the sign of a smaller coefficient is rounding noise
PROBED_BIT_COUNT = 8  # the smallest coefficients, whose signs re-encoding or resizing may flip
NO_FINGERPRINT = 0

# Zobrist keys, one per coefficient. They are part of the stored format.
_KEYS = np.frombuffer(hashlib.shake_128(b"faceverify image fingerprint").digest(8 * FREQUENCY_COUNT**2), "<u8")
_PROBE_MASKS = (np.arange(1 << PROBED_BIT_COUNT)[:, None] >> np.arange(PROBED_BIT_COUNT) & 1).astype(np.uint64)
_GENERIC_WORD = re.compile(
    r"(person|people|subject|subj|user|id|identity|class|label|face|image|img|photo|picture|pic|folder|sample|cluster|"
    r"participant|employee|student|visitor|speaker|unknown|unnamed|untitled|other|misc|test|train|my)s?"
)
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_UNSPACED_NAME = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3]{3,}")  # Chinese, Japanese or Korean


def compute_image_fingerprint(image: np.ndarray) -> int:
    """Return a 64-bit hash of the signs of the 144 lowest DCT coefficients of the BGR `image`.

    The hash is shorter than its input, so not even those signs can be recovered. A blank image has NO_FINGERPRINT.
    """
    return _hash_signs(_compute_coefficients(image))


def compute_image_probes(image: np.ndarray) -> np.ndarray:
    """Return the fingerprints that the original of the BGR `image` may have, if it is a re-encoded or resized copy."""
    coefficients = _compute_coefficients(image)
    fingerprint = _hash_signs(coefficients)
    if fingerprint == NO_FINGERPRINT:
        return np.empty(0, np.uint64)
    unstable_keys = _KEYS[np.argsort(np.abs(coefficients))[:PROBED_BIT_COUNT]]
    return np.bitwise_xor.reduce(_PROBE_MASKS * unstable_keys, axis=1) ^ np.uint64(fingerprint)


def _compute_coefficients(image: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY).astype(np.float32)
    height, width = grey.shape
    return (_build_dct_basis(height) @ grey @ _build_dct_basis(width).T).ravel()


@functools.lru_cache(maxsize=64)
def _build_dct_basis(length: int) -> np.ndarray:
    frequencies = np.arange(1, FREQUENCY_COUNT + 1)[:, None]
    basis = np.cos(np.pi * frequencies * (np.arange(length) + 0.5) / length) / length
    return (basis - basis.mean(axis=1, keepdims=True)).astype(np.float32)  # in a tiny image, rows alias to a constant


def _hash_signs(coefficients: np.ndarray) -> int:
    if np.count_nonzero(np.abs(coefficients) > MIN_COEFFICIENT) < len(coefficients) // 4:
        return NO_FINGERPRINT
    return int(np.bitwise_xor.reduce(_KEYS[coefficients > MIN_COEFFICIENT]))


def parse_full_names(labels: Iterable[str]) -> dict[str, list[str]]:
    """Return a mapping from each of `labels` that is a full name or a Freebase ID to its normalised words.

    Only such labels denote the same identity in every data set. Labels such as `s1`, `001`, `alice` and `person_a` are
    omitted, as are labels that differ only in a number, such as `lab_member_1` and `lab_member_2`.
    """
    words_by_label = {label: words for label in labels if (words := _split_full_name(label))}
    numbered_labels = {label for label in words_by_label if any(map(str.isdigit, label))}
    template_counts = Counter(tuple(words_by_label[label]) for label in numbered_labels)
    series_labels = {label for label in numbered_labels if template_counts[tuple(words_by_label[label])] > 1}
    return {label: words for label, words in words_by_label.items() if label not in series_labels}


def _split_full_name(label: str) -> list[str]:
    if MID_PATTERN.fullmatch(label):
        return [label]
    text = _CAMEL_CASE_BOUNDARY.sub(" ", re.sub(r"@[\w-]+$|\([^()]*\)", "", label))
    words = [word for part in re.split(r"[\s\d_.,+-]+", text) if (word := normalize_name(part))]
    if any(map(_GENERIC_WORD.fullmatch, words)):
        return []
    is_full_name = sum(len(word) > 1 for word in words) > 1 or _UNSPACED_NAME.search(text.replace(" ", ""))
    return words if is_full_name else []


def compute_name_fingerprint(words: list[str], salt: bytes, bit_count: int) -> int:
    """Return the hash of a name's `words` with `salt`, truncated to `bit_count` bits."""
    digest = hashlib.blake2b("".join(words).encode(), digest_size=8, salt=salt).digest()
    return int.from_bytes(digest) >> (64 - bit_count)


def compute_name_probes(words: list[str], salt: bytes, bit_count: int) -> np.ndarray:
    """Return `compute_name_fingerprint` of `words` in their original order and rotated by one in each direction.

    The rotations match a name whether its surname is first or last.
    """
    orders = [words, words[1:] + words[:1], words[-1:] + words[:-1]]
    return np.array([compute_name_fingerprint(order, salt, bit_count) for order in orders], np.uint64)
