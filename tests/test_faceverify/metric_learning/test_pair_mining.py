import math

import numpy as np
import pytest
import torch

from faceverify import mine_pairs
from faceverify.errors import InputError
from faceverify.metric_learning import pair_mining


def mine_pairs_by_brute_force(x, y, k, positive_threshold, negative_threshold):
    """Return the pairs of `mine_pairs` for the same arguments, computing one cosine at a time."""

    def select_pairs(anchor, candidates, threshold):
        scores = [
            (round(math.fsum(x[anchor] * row) / (math.hypot(*x[anchor]) * math.hypot(*row)), 10), index)
            for index, row in candidates
            if row.any() and x[anchor].any()
        ]
        nearest = sorted(scores, key=lambda item: (-item[0], item[1]))[:k]
        return [[anchor, index] for score, index in nearest if score >= threshold]

    x, y = np.asarray(x, float), np.asarray(y, float)
    positives, negatives = [], []
    for anchor in range(len(x)):
        positives += select_pairs(anchor, [item for item in enumerate(x) if item[0] != anchor], positive_threshold)
        negatives += select_pairs(anchor, enumerate(y), negative_threshold)
    return positives, negatives


DISTRIBUTIONS = {
    "gaussian": lambda rng, count: rng.normal(size=(count, 20)).astype(np.float32),
    "ties and zeros": lambda rng, count: rng.integers(-1, 2, (count, 3)),
    "scaled copies": lambda rng, count: np.sin(rng.integers(1, 5, (count, 1)) * np.arange(9)) * rng.random((count, 1)),
    "too close for bfloat16": lambda rng, count: 1 + 0.05 * rng.normal(size=(count, 4)),
    "too close for float32": lambda rng, count: 1 + 1e-4 * rng.normal(size=(count, 30)),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_mine_pairs_matches_brute_force_search(distribution, seed, precision, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(pair_mining, "resolve_precision", lambda *_: precision)
    monkeypatch.setattr(pair_mining, "GROUP_SIZE", [2, 64][seed % 2])
    monkeypatch.setattr(pair_mining, "MAX_BLOCK_BYTES", [1, 400_000, 1 << 28][seed % 3])
    x, y = (DISTRIBUTIONS[distribution](rng, count) for count in rng.integers(30, 100, 2))
    settings = [(10, 0.3, 0.1), (1, 0, -1), (3, 0.5, 0), (500, -1, 0.5), (2, 1, 1), (12, -5, 0.3)][seed]
    assert [pairs.tolist() for pairs in mine_pairs(x, y, *settings)] == list(mine_pairs_by_brute_force(x, y, *settings))


def test_mine_pairs_finds_neighbor_ranked_last_in_bfloat16(monkeypatch):
    """The last point is nearest only before rounding. The others are exactly representable in bfloat16."""
    monkeypatch.setattr(pair_mining, "resolve_precision", lambda *_: "bfloat16")
    signs = np.repeat([1, -1], 24)
    steps = np.tile(135.0 + 4 * signs, (41, 1))
    steps[:, 0] += [12] + [2] * 39 + [0]
    steps[40] += 0.49 * signs
    y = np.column_stack([steps / 1024, np.sqrt(1 - ((steps / 1024) ** 2).sum(axis=1))])
    assert mine_pairs([[*signs, 0]], y, 1, 0, 0)[1].tolist() == [[0, 40]]


def test_mine_pairs_ignores_float32_matmul_precision(monkeypatch):
    """Patch `torch.mm` to round its inputs to bfloat16 when `fp32_precision` is "bf16", as only some CPUs do."""
    x, y = 1 + 0.02 * np.random.default_rng(0).normal(size=(2, 1000, 32))
    expected = mine_pairs(x, y, 1)
    original_mm = torch.mm

    def multiply_with_matmul_precision(left_matrix, right_matrix, out):
        if torch.backends.mkldnn.matmul.fp32_precision == "bf16":
            left_matrix, right_matrix = left_matrix.bfloat16().to(left_matrix), right_matrix.bfloat16().to(right_matrix)
        return original_mm(left_matrix, right_matrix, out=out)

    monkeypatch.setattr(torch, "mm", multiply_with_matmul_precision)
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
        np.testing.assert_equal(mine_pairs(x, y, 1), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_mine_pairs_matches_worked_example():
    x, y = [[1, 0], [1, 1], [0, 0], [-1, 0], [2, 0]], [[0, 1], [3, 0]]
    positives, negatives = mine_pairs(x, y, k=2)
    assert positives.tolist() == [[0, 4], [0, 1], [1, 0], [1, 4], [4, 0], [4, 1]]
    assert negatives.tolist() == [[0, 1], [1, 0], [1, 1], [4, 1]]


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_mine_pairs_is_scale_invariant(scale):
    x = np.random.default_rng(0).normal(size=(20, 4))
    assert np.array_equal(mine_pairs(x * scale, x)[0], mine_pairs(x, x)[0])


@pytest.mark.parametrize(
    ("x", "y", "threshold"),
    [(np.ones((3, 2)), np.ones((3, 2)), 1.01), (np.zeros((3, 2)), np.ones((3, 2)), -1), ([[1]], np.ones((0, 1)), -1),
     (np.ones((0, 2)), np.ones((3, 2)), 0)],
)  # fmt: skip
def test_mine_pairs_returns_empty_index_arrays_without_matches(x, y, threshold):
    for pairs in mine_pairs(x, y, 2, threshold, threshold):
        assert (pairs.shape, pairs.dtype) == ((0, 2), np.int64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 2], [np.nan, 0]], [[1, 2]]), "row 1 of x contains NaN"),
        (([[1, 2]], [[1, 2, 3]]), "x has 2 dimensions and y has 3"),
        (([[1, 2]], [1, 2]), "y must be a numeric array"),
        (([[1]], [[1]], 0), "k must be"),
        (([[1]], [[1]], 1.5), "k must be"),
        (([[1]], [[1]], 1, np.nan), "not NaN"),
    ],
)
def test_mine_pairs_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        mine_pairs(*arguments)


def test_find_mutual_neighbors_returns_reciprocal_pairs():
    x = np.random.default_rng(0).normal(size=(60, 5))
    neighbor_pairs = mine_pairs_by_brute_force(x, x[:0], 4, -1, -1)[0]
    expected = [pair for pair in neighbor_pairs if pair[::-1] in neighbor_pairs]
    assert 0 < len(expected) < len(neighbor_pairs)
    assert pair_mining.find_mutual_neighbors(x, 4).tolist() == expected
