"""Turning a candidate into a verifier's model: its thresholds, its quality model and their measured rates."""

import itertools

import numpy as np

from caffe.system import runtime
from faceverify.verifier.encoder import Encoder
from faceverify.verifier.fitting import calibration
from faceverify.verifier.fitting.calibration import REFERENCE_FAR, Calibration
from faceverify.verifier.fitting.config import FitConfig
from faceverify.verifier.fitting.error_rates import PairScores
from faceverify.verifier.fitting.model_selection import Candidate
from faceverify.verifier.fitting.quality_fitting import embed_degraded_groups, fit_quality_model
from faceverify.verifier.image_quality import MIN_PAIR_QUALITY, QualityModel, compute_pair_quality
from faceverify.verifier.model_directory import VerifierModel
from faceverify.verifier.results import get_operating_point
from faceverify.verifier.thresholds import convert_to_fisher

MIN_MARGIN_IDENTITIES = 20  # with fewer, neither look-alikes nor a quality model can be estimated


def calibrate_candidate(
    candidate: Candidate, config: FitConfig, prior: VerifierModel | None, rng: np.random.Generator
) -> VerifierModel:
    """Return the model of `candidate`, without metadata, calibrated on its held-out set for `config`.

    `prior` is a model with the same embedding, or None. With too few identities, it supplies the quality model.
    """
    scores = candidate.scores
    has_enough_identities = candidate.held_out_set.identity_count >= MIN_MARGIN_IDENTITIES
    margin = calibration.compute_lookalike_margin(scores) if has_enough_identities and config.is_labelled else 0
    prior_calibration = Calibration(prior.operating_points, prior.impostor_std) if prior else None
    points, std = calibration.calibrate_thresholds(scores, config.far, prior_calibration, config.is_labelled, margin)
    quality_model = prior.quality_model if prior else None
    if has_enough_identities:
        threshold = get_operating_point(points, REFERENCE_FAR).threshold
        quality_model, qualities = _fit_quality(candidate, threshold, rng)
    elif quality_model:
        qualities = quality_model.compute_qualities(candidate.embeddings)
    if quality_model:
        points = calibration.remeasure_rates(points, _discount_scores(scores, quality_model, qualities))
    return VerifierModel(
        net=candidate.net,
        readout=candidate.readout,
        operating_points=points,
        far=config.far,
        impostor_std=std,
        metadata={},
        quality_model=quality_model,
    )


def _fit_quality(candidate: Candidate, threshold: float, rng: np.random.Generator) -> tuple[QualityModel, np.ndarray]:
    """Return the result of `fit_quality_model` for the held-out set of `candidate`, degraded with `rng`."""
    encoder = Encoder(candidate.net, list(candidate.readout.blob_weights), runtime.get_current_device())

    def embed_faces(faces: list[np.ndarray]) -> np.ndarray:
        batches = itertools.batched(faces, encoder.batch_size, strict=False)
        return np.concatenate([candidate.readout(encoder(batch)) for batch in batches])

    labels = candidate.scores.labels
    groups = embed_degraded_groups(candidate.held_out_set.faces, labels, embed_faces, rng)
    return fit_quality_model(candidate.embeddings, labels, groups, threshold)


def _discount_scores(scores: PairScores, quality_model: QualityModel, qualities: np.ndarray) -> PairScores:
    """Return `scores` lowered so that a good pair's threshold makes the verifier's decision for every pair."""
    pair_qualities = compute_pair_quality(qualities[:, None], qualities).astype(np.float32)
    lowered = np.tanh(quality_model.lower_scores(convert_to_fisher(scores.matrix), pair_qualities))
    matrix = np.where(pair_qualities < 1, lowered, scores.matrix)
    matrix[pair_qualities < MIN_PAIR_QUALITY] = -1
    return PairScores(matrix, scores.labels)
