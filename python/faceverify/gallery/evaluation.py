"""Closed-set and open-set identification rates of a verifier, over random galleries of labelled faces."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from faceverify.errors import InputError
from faceverify.evaluation.statistics import compute_proportion_interval
from faceverify.gallery.image_groups import FaceGroup
from faceverify.gallery.index import SCORES_PER_BLOCK, TemplateIndex
from faceverify.gallery.matching import match_probes
from faceverify.verifier import Verifier
from faceverify.verifier.templates import Template

MAX_RANK = 20
MIN_NON_MATED_COUNT = 2
NON_MATED_VARIANCE_FACTOR = 2  # a false identification involves two identities, and is counted for only one


@dataclass(frozen=True)
class IdentificationProtocol:
    """`split_count` random galleries of `gallery_size` identities, each enrolled from `template_size` images.

    The other images of the enrolled identities are the mated probes. All other identities are strangers.
    """

    gallery_size: int
    template_size: int
    far: float
    split_count: int


def list_enrollable_identities(image_counts: Sequence[int], template_size: int) -> list[int]:
    """Return the indices of the `image_counts` that leave a probe after `template_size` images are enrolled."""
    return [identity for identity, count in enumerate(image_counts) if count > template_size]


def check_gallery_size(image_counts: Sequence[int], gallery_size: int, template_size: int) -> None:
    """Raise InputError unless identities with `image_counts` suffice for the gallery and for the strangers."""
    enrollable_count = len(list_enrollable_identities(image_counts, template_size))
    identity_count = sum(map(bool, image_counts))
    if not 1 <= gallery_size <= min(enrollable_count, identity_count - MIN_NON_MATED_COUNT):
        raise InputError(
            f"a gallery of {max(gallery_size, 1):,} needs as many identities with {template_size + 1} or more usable "
            f"images, and {MIN_NON_MATED_COUNT} others as strangers; {enrollable_count:,} of the {identity_count:,} "
            "identities have that many images"
        )


def evaluate_identification(
    verifier: Verifier, groups: Sequence[FaceGroup], protocol: IdentificationProtocol, rng: np.random.Generator
) -> dict[str, Any]:
    """Measure the identification rates of `verifier` on `groups`, with the decision rule of `Gallery`.

    An enrolled identity's image without a usable face counts as a miss. A stranger's is not counted.

    Parameters
    ----------
    verifier : Verifier
    groups : sequence of FaceGroup
        The faces of each identity, embedded by `verifier`.
    protocol : IdentificationProtocol
    rng : numpy.random.Generator
        Draws the galleries and the enrolled images.

    Returns
    -------
    dict
        One entry of `galleries` in identification.json.

    Raises
    ------
    InputError
        If `groups` has too few identities or images for `protocol`.
    """
    model_id = verifier.model.model_id
    probes = [[Template.from_faces([face], model_id) for face in group.faces] for group in groups]
    face_counts = np.array([len(group.faces) for group in groups])
    image_counts = face_counts + [len(group.errors) for group in groups]
    check_gallery_size(face_counts.tolist(), protocol.gallery_size, protocol.template_size)
    enrollable = list_enrollable_identities(face_counts.tolist(), protocol.template_size)
    rank_counts = np.zeros((len(groups), MAX_RANK + 1))
    true_identification_counts, misidentification_counts, false_identification_counts, enrollment_counts = np.zeros(
        (4, len(groups))
    )
    for _ in range(protocol.split_count):
        enrolled = rng.choice(enrollable, protocol.gallery_size, replace=False)
        index = TemplateIndex(model_id)
        split_probes = probes.copy()
        for identity in enrolled:
            selected, remaining = np.split(rng.permutation(face_counts[identity]), [protocol.template_size])
            index[groups[identity].name] = Template.from_faces([groups[identity].faces[i] for i in selected], model_id)
            split_probes[identity] = [probes[identity][i] for i in remaining]
        flat_probes = [probe for identity_probes in split_probes for probe in identity_probes]
        identities = np.repeat(np.arange(len(groups)), list(map(len, split_probes)))
        mate_rows = np.full(len(groups), -1)
        mate_rows[enrolled] = np.arange(len(enrolled))
        is_mated = mate_rows[identities] >= 0
        matches = match_probes(index, flat_probes, verifier, protocol.far)
        is_accepted = np.array([match.is_accepted for match in matches])
        is_correct = np.array(
            [match.name == groups[i].name for match, i in zip(matches, identities.tolist(), strict=True)]
        )
        np.add.at(true_identification_counts, identities, is_accepted & is_correct)
        np.add.at(misidentification_counts, identities, is_accepted & is_mated & ~is_correct)
        np.add.at(false_identification_counts, identities, is_accepted & ~is_mated)
        enrollment_counts[enrolled] += 1
        mated_embeddings = np.stack([flat_probes[i].embedding for i in np.flatnonzero(is_mated)])
        ranks = compute_ranks(mated_embeddings, index.embeddings, mate_rows[identities[is_mated]])
        np.add.at(rank_counts, (identities[is_mated], np.minimum(ranks - 1, MAX_RANK)), 1)

    mated_counts = image_counts - protocol.template_size
    non_mated_split_counts = protocol.split_count - enrollment_counts
    cumulative_counts = rank_counts.cumsum(axis=1).T[: min(MAX_RANK, protocol.gallery_size)]
    return {
        "gallery_size": protocol.gallery_size,
        "template_size": protocol.template_size,
        "far": protocol.far,
        "splits": protocol.split_count,
        "cmc": [summarize_rate(counts, mated_counts, enrollment_counts) for counts in cumulative_counts],
        "true_identification_rate": summarize_rate(true_identification_counts, mated_counts, enrollment_counts),
        "misidentification_rate": summarize_rate(misidentification_counts, mated_counts, enrollment_counts),
        "false_identification_rate": summarize_rate(
            false_identification_counts, face_counts, non_mated_split_counts, NON_MATED_VARIANCE_FACTOR
        ),
    }


def compute_ranks(probes: np.ndarray, gallery_embeddings: np.ndarray, mate_rows: np.ndarray) -> np.ndarray:
    """Return the rank, from 1, of each probe's row in `mate_rows` among `gallery_embeddings`. Ties rank last."""
    block_size = max(1, SCORES_PER_BLOCK // len(gallery_embeddings))
    ranks = []
    for start in range(0, len(probes), block_size):
        scores = probes[start : start + block_size] @ gallery_embeddings.T
        mate_scores = np.take_along_axis(scores, mate_rows[start : start + block_size, None], axis=1)
        ranks.append(np.count_nonzero(scores >= mate_scores, axis=1))
    return np.concatenate(ranks)


def summarize_rate(
    event_counts: np.ndarray, probe_counts: np.ndarray, split_counts: np.ndarray, variance_factor: float = 1
) -> dict[str, float]:
    """Return a rate's `value`, and a 95% interval from `low` to `high` that treats identities as independent.

    Identity i has `event_counts[i]` events among `probe_counts[i]` probes in each of `split_counts[i]` splits. The
    interval is Clopper-Pearson's for the sample size that has the same variance (Korn and Graubard, 1998). That size
    is at most the number of distinct probes, and is divided by `variance_factor`.
    """
    trial_counts = probe_counts * split_counts
    is_tried = trial_counts > 0
    rate = event_counts.sum() / trial_counts.sum()
    identity_count = int(is_tried.sum())
    variance = np.square(event_counts - rate * trial_counts).sum() / trial_counts.sum() ** 2
    variance *= identity_count / max(identity_count - 1, 1)
    sample_size = rate * (1 - rate) / variance if variance else identity_count
    sample_size = min(sample_size, probe_counts[is_tried].sum()) / variance_factor
    low, high = compute_proportion_interval(rate, max(1, round(sample_size)))
    return {"value": float(rate), "low": min(low, float(rate)), "high": max(high, float(rate))}
