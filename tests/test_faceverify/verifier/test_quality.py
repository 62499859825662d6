"""Thresholds for look-alikes and for degraded faces: on simulated embeddings, and with the compact model."""

from itertools import combinations

import cv2
import numpy as np
import pytest

from faceverify import Verifier, fit_verifier
from faceverify.errors import InputError
from faceverify.images import read_image
from faceverify.metric_learning.projection import normalize_rows
from faceverify.verifier import Answer
from faceverify.verifier.fitting.calibration import calibrate_thresholds, compute_lookalike_margin
from faceverify.verifier.fitting.degradations import OPERATIONS, degrade_faces
from faceverify.verifier.fitting.error_rates import PairScores
from faceverify.verifier.fitting.quality_fitting import DegradedGroups, _fit_margin, fit_quality_model
from faceverify.verifier.image_quality import MIN_PAIR_QUALITY, compute_pair_quality
from faceverify.verifier.results import get_operating_point
from support.verifier_data import write_foreign_net, write_identities

DIMENSION_COUNT, IDENTITY_DIMENSION_COUNT = 64, 40
EDITS = {
    "none": lambda image, rng: image,
    "noise": lambda image, rng: image + rng.normal(0, 15, image.shape),
    "darkness": lambda image, rng: image / 2 + rng.normal(0, 8, image.shape),
    "motion blur": lambda image, rng: cv2.blur(image, (15, 1)),
    "narrow": lambda image, rng: cv2.resize(image, (141, 250)),
    "wide": lambda image, rng: cv2.resize(image, (250, 141)),
    "eye bar": lambda image, rng: cv2.rectangle(image, (80, 102), (170, 126), (0, 0, 0), cv2.FILLED),
    "impulse noise": lambda image, rng: np.where(rng.random(image.shape) < 0.03, 255, image),  # not in OPERATIONS
}


@pytest.fixture(scope="module")
def verifier():
    return Verifier.load()


def simulate_faces(rng, count, degradation_strength=0.0):
    """Return the embeddings of `count` identities, which share a random direction of length `degradation_strength`."""
    identities = rng.normal(size=(count, DIMENSION_COUNT))
    identities[:, IDENTITY_DIMENSION_COUNT:] *= 0.1
    direction = normalize_rows(rng.normal(size=(1, DIMENSION_COUNT)))
    return normalize_rows(normalize_rows(identities) + degradation_strength * direction).astype(np.float32)


def test_quality_model_keeps_far_of_unseen_degradations():
    rng = np.random.default_rng(0)
    embeddings = simulate_faces(rng, 300)
    threshold = np.quantile(PairScores.from_embeddings(embeddings, np.arange(300)).get_impostor_scores(), 0.99)
    group_embeddings = np.array([simulate_faces(rng, 32, strength) for strength in np.linspace(0, 2, 60)])
    groups = DegradedGroups(group_embeddings, np.tile(np.arange(32), (60, 1)), np.arange(60) % 10)
    model, qualities = fit_quality_model(embeddings, np.arange(300), groups, threshold)
    assert 0.6 < np.mean(qualities == 1) < 0.7
    fixed_fars, adaptive_fars = [], []
    for strength in np.repeat([0.5, 0.8, 1.2], 5):
        faces = simulate_faces(rng, 80, strength)
        qualities = model.compute_qualities(faces)
        pair_qualities = compute_pair_quality(qualities[:, None], qualities)
        thresholds = model.raise_thresholds(np.arctanh(threshold), pair_qualities)
        assert model.lower_scores(thresholds, pair_qualities) == pytest.approx(np.arctanh(threshold), abs=1e-5)
        scores, pairs = faces @ faces.T, np.triu_indices(80, 1)
        fixed_fars.append(np.mean(scores[pairs] >= threshold))
        adaptive_fars.append(np.mean(((scores >= np.tanh(thresholds)) & (pair_qualities >= MIN_PAIR_QUALITY))[pairs]))
    assert np.mean(fixed_fars) > 0.3 and np.mean(adaptive_fars) < 0.02


def test_lookalike_margin_keeps_far_within_unlabelled_subpopulation():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(200), 3)
    identities = rng.normal(size=(200, 128)) + 0.4 * rng.normal(size=(5, 128))[np.arange(200) % 5]
    embeddings = normalize_rows(np.float32(identities[labels] + 0.5 * rng.normal(size=(600, 128))))
    scores = PairScores.from_embeddings(embeddings, labels)
    hard_scores = scores.matrix[scores.get_pair_mask(genuine=False) & (labels[:, None] % 5 == labels % 5)]
    fars = []
    for margin in 0, compute_lookalike_margin(scores):
        points = calibrate_thresholds(scores, 0.01, None, margin=margin).operating_points
        assert np.all(np.diff([point.threshold for point in points]) <= 0)
        fars.append(np.mean(hard_scores >= get_operating_point(points, 0.01).threshold))
    assert fars[0] > 0.03 and 0.005 < fars[1] < 0.0105


@pytest.mark.parametrize("side", [8, 17, 85])
def test_degrade_faces_changes_pixels_and_keeps_shape(side):
    rng = np.random.default_rng(side)
    faces = list(rng.integers(256, size=(2, side, side, 3), dtype=np.uint8))
    for operation in OPERATIONS:
        degraded = np.array(degrade_faces(faces, operation, 1, rng))
        assert degraded.dtype == np.uint8 and degraded.shape == (2, side, side, 3)
        assert side == 8 or not np.array_equal(degraded, faces)


def test_get_threshold_rises_with_lower_far_and_lower_quality(verifier):
    fars, qualities = np.geomspace(0.5, 1e-12, 40), np.array([*np.linspace(1, 0.75, 6), 0.69, 0])
    thresholds = verifier.get_threshold(fars[:, None], qualities, qualities)
    assert np.isinf(thresholds[:, 6:]).all()
    assert (np.diff(thresholds[:, :6], axis=0) >= 0).all() and (np.diff(thresholds[:, :6], axis=1) >= 0).all()
    assert thresholds[0, 0] < thresholds[0, 5] and thresholds[20, 0] < thresholds[-1, 0] < 1
    assert verifier.get_threshold(0.01, 1, 0) == verifier.operating_point(0.01).threshold
    for far in 0, 0.6, np.nan:
        with pytest.raises(InputError, match="far must be"):
            verifier.get_threshold(far)
    for quality in 85, -0.1, np.nan:
        with pytest.raises(InputError, match="quality_b must be from 0 to 1"):
            verifier.get_threshold(0.01, 1, [0.5, quality])


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_compact_model_keeps_far_of_edited_images(verifier, faces, edit):
    rng = np.random.default_rng(0)
    images = [read_image(min(identity.iterdir())) for identity in sorted(faces.glob("lfw-mini/lfw/*"))[:40]]
    results = verifier.embed_images(np.uint8(np.clip(edit(image, rng), 0, 255)) for image in images)
    embedded_faces = [result for result in results if not isinstance(result, InputError)]
    answers = verifier.try_pairs(combinations(embedded_faces, 2))
    assert len(embedded_faces) >= 20
    assert np.mean([isinstance(answer, Answer) and answer.same for answer in answers]) <= 0.025


def test_fit_verifier_calibrates_on_listed_identities(tmp_path):
    source = write_identities(tmp_path / "images", 24, 3)
    _, deploy, _, weights, *_ = write_foreign_net(tmp_path)
    (tmp_path / "held-out.csv").write_text("".join(f"p{label:03d}\r\n" for label in range(21)), "utf-8-sig")
    options = {"model": (deploy, weights), "mean": 110, "scale": 0.02, "detector": "none", "report": False}
    verifier = fit_verifier(
        source, tmp_path / "model", identities=tmp_path / "held-out.csv", calibrate_only=True, **options
    )
    assert verifier.model.metadata["calibrated_on"] == {"photos": 63, "people": 21}
    assert verifier.model.quality_model and verifier.model.net.preprocessing.mean == (110, 110, 110)
    (tmp_path / "held-out.csv").write_text("nobody\n")
    for invalid_options, message in [
        ({"identities": tmp_path / "held-out.csv"}, "lists none of the identities"),
        ({"model": "resnet"}, "model must be"),
        ({"epochs": -1}, "epochs must be"),
    ]:
        with pytest.raises(InputError, match=message):
            fit_verifier(source, tmp_path / "other", **options | invalid_options)


def test_margin_does_not_compensate_for_undetected_degradation():
    rng = np.random.default_rng(0)
    shared_lengths = np.repeat([0.3, 0.3, 0.5], 20)  # the first third has quality 1, and the second almost 1
    qualities = np.repeat([1, 0.999, 0.8], 20)[:, None].repeat(32, axis=1)
    embeddings = rng.normal(size=(60, 32, 256)) * np.sqrt(1 - shared_lengths**2)[:, None, None] / 16
    embeddings[..., 0] = shared_lengths[:, None]
    # The last third's scores are 0.25 - 0.09 higher, at a quality that is 0.2 lower.
    assert _fit_margin(embeddings, qualities, fisher_threshold=0.17) == pytest.approx(0.8, abs=0.15)
