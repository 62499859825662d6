"""Helpers for the gallery tests: random unit embeddings, and a verifier whose thresholds are exact for them."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy import stats

from faceverify.metric_learning.projection import normalize_rows
from faceverify.verifier.templates import Template

MODEL_ID = "ab" * 32
DIMENSION_COUNT = 32


def create_embeddings(rng, count):
    return normalize_rows(rng.standard_normal((count, DIMENSION_COUNT), np.float32))


def create_template(embeddings, quality=1, model_id=MODEL_ID):
    embeddings = np.atleast_2d(embeddings)
    return Template(embeddings, np.full(len(embeddings), quality, np.float32), model_id)


def create_face(embedding, quality=1):
    return SimpleNamespace(embedding=embedding, quality=quality, sighting=None)


class UniformVerifier:
    """A verifier for embeddings that are uniform on the sphere. An "image" is an array with one row per face.

    It refuses a pair in which both qualities are 0.
    """

    def __init__(self, model_id=MODEL_ID):
        self.model = SimpleNamespace(model_id=model_id, far=0.01, directory=Path("/absent/model"))

    def get_threshold(self, far, quality_a=1, quality_b=1):
        shape = (DIMENSION_COUNT - 1) / 2  # (1 + cosine) / 2 follows Beta(shape, shape)
        return np.where(np.add(quality_a, quality_b) > 0, 2 * stats.beta.isf(far, shape, shape) - 1, np.inf)

    def is_confirmed(self, far):
        return far >= 1e-3

    def embed_all_faces(self, images, channels):
        yield from (list(map(create_face, image)) for image in images)
