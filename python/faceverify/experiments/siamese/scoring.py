"""The scoring step of a Siamese variant. Its metadata has the measurements of a result record."""

import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from faceverify.evaluation import cross_validation, metrics, scorers
from faceverify.evaluation.config import ScoringConfig
from faceverify.evaluation.scores import SCORES_FILE, Scores, save_scores
from faceverify.experiments import cost
from faceverify.experiments.config import CLUSTER_NET
from faceverify.experiments.siamese.faces import FaceSet
from faceverify.experiments.siamese.results import summarize_metrics
from faceverify.experiments.siamese.steps import VariantJob
from faceverify.metric_learning import pair_mining, projection
from faceverify.models import siamese
from faceverify.models.siamese_config import EMBEDDING_SIZE, MiningConfig
from faceverify.preprocessing.metadata import LABEL_FREE
from faceverify.siamese.training_directory import compute_pair_statistics, normalize_centered_rows
from faceverify.storage.hashing import hash_constants
from faceverify.storage.step_cache import Step, StepMetadata

MAX_PURITY_FACES = 20_000  # the neighbour search is quadratic
X_PREFERENCE_SAMPLES = 10_000
PLAIN_COSINE = ScoringConfig(alpha=0, pca=0, lmnn=False)


def create_scoring_step(job: VariantJob) -> Step:
    """Return the step that scores the variant of `job` on LFW and on the held-out pairs."""
    datasets = job.datasets
    test_sets = datasets.lfw_faces, datasets.held_out_faces
    input_steps = [faces.step for faces in (*test_sets, job.training_faces)]  # the test sets fail before training
    input_steps += [step for faces in (*test_sets, job.training_faces) for step in job.list_embedding_steps(faces)]
    for earlier_job in _list_earlier_rounds(job):
        input_steps += [earlier_job.create_feature_step(faces) for faces in test_sets]
    return Step(
        datasets.work_directory / "scores" / f"{job.subset}_{job.name}-seed{job.seed}",
        inputs=job.settings | {"pairs": datasets.lfw.pairs_hash},
        outputs=(SCORES_FILE,),
        write_outputs=partial(_score_variant, job),
        cost=cost.estimate_scoring(EMBEDDING_SIZE, datasets.lfw.pair_sets[0].fold_count, method_count=2),
        input_steps=tuple(input_steps),
        get_dependencies=lambda: [job.definition_hash, hash_scoring_constants()],
    )


def _list_earlier_rounds(job: VariantJob) -> list[VariantJob]:
    return [*_list_earlier_rounds(job.previous_round_job), job.previous_round_job] if job.previous_round_job else []


def _score_variant(job: VariantJob, directory: Path) -> StepMetadata:
    variant = job.variant
    is_trained = variant.net or variant.is_whitened
    metadata: StepMetadata = job.training_step.metadata if is_trained else {"supervision": LABEL_FREE}
    if variant.net in (siamese.SIAMESE, siamese.BASELINE):

        def create_scorer(faces: FaceSet) -> scorers.PairHeadScorer:
            return scorers.PairHeadScorer(job.load_features(faces), *job.model_paths, {})

        if variant.net == siamese.SIAMESE:
            store, scorer = job.training_faces.load_store(), create_scorer(job.training_faces)
            metadata["preference_for_x"] = measure_x_preference(scorer, store.x_count, store.identity_indices, job.seed)
        lfw_scores, held_out_scores = _score_test_sets(job, create_scorer)
    elif variant.net == CLUSTER_NET:
        metadata["rounds"] = [_summarize_round(round_job) for round_job in (*_list_earlier_rounds(job), job)]
        lfw_scores, held_out_scores = _score_cosines(job, job.load_embeddings)
    else:
        vectors = job.load_embeddings(job.training_faces)
        mean = projection.compute_mean_vector(vectors)
        metadata["positives"] = _measure_neighbor_purity(job, vectors)
        lfw_scores, held_out_scores = _score_cosines(job, lambda faces: job.load_embeddings(faces) - mean)
    save_scores(directory / SCORES_FILE, [lfw_scores])
    crop_counts = job.datasets.lfw_faces.load_store().metadata["face_crops"]
    metadata["held_out_celeba"] = summarize_metrics(held_out_scores)
    return metadata | {"LFW": summarize_metrics(lfw_scores) | {"face_crops": crop_counts}}


def _score_test_sets(job: VariantJob, create_scorer: Callable[[FaceSet], cross_validation.Scorer]) -> list[Scores]:
    """Return the scores on LFW and on the held-out pairs of `job`, from the scorers that `create_scorer` returns."""
    datasets = job.datasets
    test_sets = (datasets.lfw.pair_sets[0], datasets.lfw_faces), (datasets.held_out_pairs, datasets.held_out_faces)
    return [cross_validation.cross_validate(pairs, create_scorer(faces)) for pairs, faces in test_sets]


def _score_cosines(job: VariantJob, load_vectors: Callable[[FaceSet], np.ndarray]) -> list[Scores]:
    return _score_test_sets(job, lambda faces: scorers.CosineScorer(load_vectors(faces), PLAIN_COSINE, {}))


def _summarize_round(job: VariantJob) -> StepMetadata:
    """Return the cluster statistics of the round `job`, and its EERs with and without the sources' embeddings."""
    summary = dict(job.training_step.metadata["positives"])
    for name, load_vectors in (("combined", job.load_embeddings), ("net", job.load_features)):
        lfw_eer, held_out_eer = (summarize_metrics(scores)["eer"] for scores in _score_cosines(job, load_vectors))
        summary[name] = {"LFW": lfw_eer, "held_out_celeba": held_out_eer}
    return summary


def _measure_neighbor_purity(job: VariantJob, vectors: np.ndarray) -> StepMetadata:
    """Return the statistics of the mutual nearest neighbours in `vectors`, which embed the training faces of `job`."""
    identity_indices = job.training_faces.load_store().identity_indices
    is_sampled = identity_indices % math.ceil(len(vectors) / MAX_PURITY_FACES) == 0
    points = normalize_centered_rows(vectors[is_sampled])
    neighbors = pair_mining.find_mutual_neighbors(points, MiningConfig.mutual_k, job.backend.gpu)
    return compute_pair_statistics(neighbors, points, identity_indices[is_sampled])


def measure_x_preference(scorer: scorers.PairHeadScorer, x_count: int, labels: np.ndarray, seed: int) -> float:
    """Return the fraction of anchors that `scorer` scores higher with an impostor from X than with one from Y.

    An unbiased scorer gives 0.5. Training on Algorithm 1's pairs causes a bias, as a pair is negative exactly when its
    second face is in Y. `scorer.vectors` are those of the training faces, of which the first `x_count` are X. `labels`
    has their identities, and `seed` seeds the sampling.
    """
    rng = np.random.default_rng(seed)
    anchors, x_indices = rng.integers(x_count, size=(2, X_PREFERENCE_SAMPLES))
    y_indices = rng.integers(x_count, len(labels), size=X_PREFERENCE_SAMPLES)
    x_scores, y_scores = (scorer.compute_ordered_scores(anchors, indices) for indices in (x_indices, y_indices))
    signs = np.sign(x_scores - y_scores).astype(np.float32)
    return float((signs[labels[anchors] != labels[x_indices]].mean() + 1) / 2)


def hash_scoring_constants() -> str:
    return hash_constants(sys.modules[__name__], scorers, metrics, projection, pair_mining, cross_validation)
