"""Near-duplicate search that tolerates re-encoding, resizing and slight re-cropping.

A perceptual hash retrieves candidates from an index. Aligned faces are so similar that the hash alone gives false
positives, so a candidate matches only if its band-pass detail correlates with the query's after registration.
"""

import itertools
from collections.abc import Sequence

import cv2
import numpy as np

from faceverify.preprocessing.face_cropper import DATASET_FACE_BOXES

THUMBNAIL_SIZE = 48
# An indexed image is hashed over each span of its columns, and a query over each span of its rows.
# That tests 625 crops with 25 hashes per image.
SPANS = np.array([(start, 1 - end) for start, end in itertools.product((0.02, 0.06, 0.10, 0.14, 0.18), repeat=2)])
CENTRAL_SPAN = len(SPANS) // 2
TABLE_COUNT, TABLE_BITS = 8, 18
MAX_BUCKET_SIZE = 200  # bounds the cost of a query
MAX_HAMMING_DISTANCE = 14
MAX_CANDIDATE_COUNT, MAX_REGISTRATION_COUNT = 16, 2
MIN_DCT_COSINE = 0.7
MIN_DETAIL_CORRELATION = 0.92
# Widths and heights relative to the fixed face box. A query tests all, as another data set may use another crop.
QUERY_BOX_SCALES = ((1, 1), (0.85, 1.1), (1, 1.25), (1.2, 1.2), (1.2, 1.45))

_BIT_PERMUTATION = np.arange(64) * 27 % 64  # mixes low and high frequencies in each table's key


def _build_dct_bases(frequency_count: int) -> np.ndarray:
    """Return each span's DCT basis without its constant term, of shape (spans, `frequency_count`, THUMBNAIL_SIZE)."""
    centers = (np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE
    start, end = SPANS.T[:, :, None, None]
    coverage = np.clip(np.minimum(centers - start, end - centers) * THUMBNAIL_SIZE + 0.5, 0, 1)
    frequencies = np.arange(1, frequency_count + 1)[:, None]
    bases = np.cos(np.pi * frequencies * (centers - start) / (end - start))
    bases -= (bases * coverage).sum(2, keepdims=True) / coverage.sum(2, keepdims=True)
    return (bases * coverage * np.sqrt(frequencies)).astype(np.float32)  # unweighted, low frequencies would dominate


_DCT_BASES = _build_dct_bases(12)
_HASH_BASES = np.ascontiguousarray(_DCT_BASES[:, :8])


def compute_thumbnails(image: np.ndarray, box_scales: Sequence[tuple] = QUERY_BOX_SCALES[:1]) -> list[np.ndarray]:
    """Return grey thumbnails of `image` and, if it has LFW's or CelebA's size, of the face box at `box_scales`."""
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    regions = [grey]
    for box in DATASET_FACE_BOXES.values():
        if grey.shape == (box.height, box.width):
            for width, height in np.array(box_scales) * box.side:
                left = round(box.left + (box.side - width) / 2)
                top = round(box.top + (box.side - height) * 0.7)  # a taller crop extends mostly upwards
                regions.append(grey[top : top + round(height), left : left + round(width)])
    return [cv2.resize(region, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA) for region in regions]


class DuplicateFinder:
    """A locality-sensitive hash index of `thumbnails`. Queries are thread-safe."""

    def __init__(self, thumbnails: Sequence[np.ndarray]) -> None:
        self._thumbnails = thumbnails
        row_basis, column_bases = _HASH_BASES[CENTRAL_SPAN], _HASH_BASES.mT
        self._hashes = np.concatenate([_pack_signs(row_basis @ thumbnail @ column_bases) for thumbnail in thumbnails])
        entries, bucket_sizes = [], []
        for table in range(TABLE_COUNT):
            buckets = _compute_buckets(self._hashes, np.uint64(table))
            entries.append(np.argsort(buckets, kind="stable").astype(np.int32))
            bucket_sizes.append(np.bincount(buckets, minlength=1 << TABLE_BITS))
        self._entries = np.concatenate(entries)
        self._bucket_offsets = np.concatenate([[0], np.cumsum(bucket_sizes)])

    def find_duplicate(self, query: np.ndarray) -> int | None:
        """Return the index of an indexed thumbnail that is a near-duplicate of the thumbnail `query`, or None."""
        entries, row_spans = self._find_nearest_hashes(_pack_signs(_HASH_BASES @ (query @ _HASH_BASES[CENTRAL_SPAN].T)))
        if not len(entries):
            return None
        indices, column_spans = np.divmod(entries, len(SPANS))
        candidates = np.stack([self._thumbnails[index] for index in indices])
        descriptors = _DCT_BASES[CENTRAL_SPAN] @ candidates @ _DCT_BASES[column_spans].mT
        cosines = _compute_cosines(descriptors, _DCT_BASES[row_spans] @ (query @ _DCT_BASES[CENTRAL_SPAN].T))
        for i in np.argsort(-cosines, kind="stable")[:MAX_REGISTRATION_COUNT]:
            if cosines[i] >= MIN_DCT_COSINE and _has_same_detail(candidates[i], column_spans[i], query, row_spans[i]):
                return int(indices[i])
        return None

    def _find_nearest_hashes(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index entries nearest to `hashes`, and for each the index of its match in `hashes`."""
        tables = np.arange(TABLE_COUNT, dtype=np.uint64)[:, None]
        buckets = (_compute_buckets(hashes, tables) + (tables.astype(np.int64) << TABLE_BITS)).ravel()
        offsets = self._bucket_offsets[buckets]
        sizes = np.minimum(self._bucket_offsets[buckets + 1] - offsets, MAX_BUCKET_SIZE)
        entries = self._entries[np.repeat(offsets - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())]
        hash_indices = np.repeat(np.arange(len(buckets)) % len(hashes), sizes)
        distances = np.bitwise_count(self._hashes[entries] ^ hashes[hash_indices])
        matches = np.flatnonzero(distances <= MAX_HAMMING_DISTANCE)
        pair_keys = entries[matches].astype(np.int64) * len(hashes) + hash_indices[matches]
        unique_keys, first_indices = np.unique(pair_keys, return_index=True)
        order = np.argsort(distances[matches[first_indices]], kind="stable")
        return np.divmod(unique_keys[order[:MAX_CANDIDATE_COUNT]], len(hashes))


def is_duplicate(reference: np.ndarray, query: np.ndarray) -> bool:
    """Return whether the thumbnails `reference` and `query` are near-duplicates, without using an index."""
    reference_descriptors = _DCT_BASES[CENTRAL_SPAN] @ reference @ _DCT_BASES.mT
    query_descriptors = _DCT_BASES @ (query @ _DCT_BASES[CENTRAL_SPAN].T)
    cosines = _compute_cosines(reference_descriptors[:, None], query_descriptors)
    column_span, row_span = divmod(int(cosines.argmax()), len(SPANS))
    return bool(cosines.max() >= MIN_DCT_COSINE) and _has_same_detail(reference, column_span, query, row_span)


def _pack_signs(coefficients: np.ndarray) -> np.ndarray:
    signs = coefficients.reshape(-1, 64)[:, _BIT_PERMUTATION] > 0
    return np.ascontiguousarray(np.packbits(signs, axis=1)).view(np.uint64).ravel()


def _compute_buckets(hashes: np.ndarray, table_index: np.ndarray | np.uint64) -> np.ndarray:
    """Return the bucket of each of `hashes` in the hash table `table_index`.

    A bucket is the low TABLE_BITS bits of the hash after a bit rotation that differs per table.
    """
    shift = table_index * np.uint64(64 // TABLE_COUNT) + np.uint64(1)
    return ((hashes >> shift | hashes << (np.uint64(64) - shift)) & np.uint64((1 << TABLE_BITS) - 1)).astype(np.int64)


def _compute_cosines(matrices: np.ndarray, other_matrices: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.square(matrices).sum((-2, -1)) * np.square(other_matrices).sum((-2, -1)))
    return (matrices * other_matrices).sum((-2, -1)) / np.maximum(norms, 1)  # blank images match nothing


def _has_same_detail(reference: np.ndarray, column_span: int, query: np.ndarray, row_span: int) -> bool:
    """Return whether the band-pass filtered `reference` and `query` correlate after affine registration.

    `column_span` and `row_span` index SPANS and give the initial transform. The correlation must reach
    MIN_DETAIL_CORRELATION both over the overlap and over its centre, which contains the face.
    """
    (left, right), (top, bottom), (start, end) = SPANS[[column_span, row_span, CENTRAL_SPAN]] * THUMBNAIL_SIZE
    x, y = round(left), round(start)
    template = _apply_band_pass(reference)[y : round(end), x : round(right)]
    scale_x, scale_y = (end - start) / (right - left), (bottom - top) / (end - start)
    shift_x, shift_y = start + (x + 0.5 - left) * scale_x - 0.5, top + (y + 0.5 - start) * scale_y - 0.5
    initial_transform = np.array([[scale_x, 0, shift_x], [0, scale_y, shift_y]], np.float32)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 1e-3)
    detail = _apply_band_pass(query)
    try:
        _, transform = cv2.findTransformECC(template, detail, initial_transform, cv2.MOTION_AFFINE, criteria)
    except cv2.error:  # the registration did not converge
        return False
    height, width = template.shape
    aligned = cv2.warpAffine(detail, transform, (width, height), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
    center = np.s_[height // 4 : -height // 4, width // 4 : -width // 4]
    correlation = min(_compute_cosines(template, aligned), _compute_cosines(template[center], aligned[center]))
    return float(correlation) >= MIN_DETAIL_CORRELATION


def _apply_band_pass(thumbnail: np.ndarray) -> np.ndarray:
    pixels = thumbnail.astype(np.float32)
    return cv2.GaussianBlur(pixels, (0, 0), 0.7) - cv2.GaussianBlur(pixels, (0, 0), 1.5)
