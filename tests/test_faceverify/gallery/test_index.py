"""`TemplateIndex` against a dict and a naive search."""

import numpy as np
import pytest

from faceverify.gallery import index as index_module
from faceverify.gallery.index import TemplateIndex
from support.gallery_data import MODEL_ID, create_embeddings, create_template


@pytest.mark.parametrize("seed", range(3))
def test_index_equals_dict_after_random_operations(seed):
    rng = np.random.default_rng(seed)
    index = TemplateIndex(MODEL_ID)
    expected = {}
    for step in range(200):
        name = f"p{rng.integers(12)}"
        if name in expected and rng.random() < 0.5:
            del index[name], expected[name]
        else:
            index[name] = expected[name] = create_template(create_embeddings(rng, rng.integers(1, 4)), rng.random())
        if step % 10 == 0:
            index = TemplateIndex.from_arrays(MODEL_ID, list(index), *map(np.copy, index.to_arrays()))
        assert {name: index[name].to_bytes() for name in index} == {n: t.to_bytes() for n, t in expected.items()}
        for name, embedding in zip(index, index.embeddings, strict=True):
            np.testing.assert_array_equal(embedding, expected[name].embedding)


def test_find_nearest_equals_naive_search_across_blocks(monkeypatch):
    monkeypatch.setattr(index_module, "SCORES_PER_BLOCK", 1)
    rng = np.random.default_rng(0)
    embeddings, probes = create_embeddings(rng, 1000), create_embeddings(rng, 50)
    index = TemplateIndex(MODEL_ID)
    for row, embedding in enumerate(embeddings):
        index[str(row)] = create_template(embedding)
    expected = [max((float(probe @ vector), str(row)) for row, vector in enumerate(embeddings)) for probe in probes]
    names, scores = index.find_nearest(probes)
    assert names == [name for _, name in expected]
    np.testing.assert_allclose(scores, [score for score, _ in expected], atol=1e-6)
