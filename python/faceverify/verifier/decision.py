"""The decision for two sets of embedded faces."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faceverify.errors import InputError
from faceverify.verifier.image_quality import MIN_PAIR_QUALITY, compute_pair_quality
from faceverify.verifier.model_directory import VerifierModel
from faceverify.verifier.results import (
    STANDARD_FARS,
    AmbiguousFaceError,
    Answer,
    EmbeddedFace,
    LowQualityError,
    OperatingPoint,
    Sighting,
    get_operating_point,
)
from faceverify.verifier.templates import Template


class FaceSet(NamedTuple):
    """One side of a comparison. A false-accept rate is divided by its `comparison_count`."""

    faces: Sequence[EmbeddedFace]
    comparison_count: int

    @classmethod
    def from_template(cls, template: Template) -> FaceSet:
        sighting = Sighting("the template", box=None, faces_found=None, detail=None, quality=template.quality)
        return cls([EmbeddedFace(sighting, template.embedding)], template.comparison_count)


def compare_faces(model: VerifierModel, point: OperatingPoint, a: FaceSet, b: FaceSet) -> Answer | InputError:
    """Return the answer at `point` for the best pair of a face of `a` and one of `b`, or why its match is refused."""
    comparison_count = a.comparison_count * b.comparison_count
    pair_far = point.far / comparison_count
    embeddings_a, embeddings_b = (np.array([face.embedding for face in side.faces]) for side in (a, b))
    qualities_a, qualities_b = (np.array([face.quality for face in side.faces]) for side in (a, b))
    scores = np.clip(embeddings_a @ embeddings_b.T, -1, 1)
    base_threshold = float(model.get_threshold(pair_far))
    thresholds = model.get_threshold(pair_far, qualities_a[:, None], qualities_b)
    is_usable = np.isfinite(thresholds)
    row, column = divmod(int(np.argmax(scores - thresholds if is_usable.any() else scores)), len(b.faces))
    sightings = a.faces[row].sighting, b.faces[column].sighting
    score = float(scores[row, column])
    threshold = float(thresholds[row, column]) if is_usable.any() else base_threshold
    is_match = score >= threshold
    if is_match and (error := check_quality(*sightings) or check_subjects(*sightings)):
        return error
    return Answer(
        same=is_match,
        score=score,
        threshold=threshold,
        far=point.far,
        confirmed=model.is_confirmed(pair_far),
        false_accepts=point.false_accepts,
        true_accepts=get_operating_point(model.operating_points, max(pair_far, STANDARD_FARS[0])).true_accepts,
        faces=sightings,
        quality_margin=threshold - base_threshold,
        comparison_count=comparison_count,
    )


def check_quality(a: Sighting, b: Sighting) -> LowQualityError | None:
    """Return the error for a match of `a` and `b` if impostors of their quality match too, else None."""
    pair_quality = compute_pair_quality(a.quality, b.quality)
    if pair_quality >= MIN_PAIR_QUALITY:
        return None
    return LowQualityError(
        f"the faces in {a.photo} and {b.photo} are both too dark, blurred or small, or otherwise too degraded, to "
        f"verify (pair quality {pair_quality:.2f}, minimum {MIN_PAIR_QUALITY:g}); use a better image for one of them"
    )


def check_subjects(*sightings: Sighting) -> AmbiguousFaceError | None:
    """Return the error for a match of `sightings` if it may be that of a bystander or a portrait, else None.

    That is so if one has a competing face. It is also so if all are ambiguous, and one is off-centre or, of a pair, one
    has another face: the images may show different people before the same portrait.
    """
    ambiguities = [sighting.ambiguity for sighting in sightings]
    is_doubtful = "off_center" in ambiguities or ("other_face" in ambiguities and len(sightings) > 1)
    if "competing_face" not in ambiguities and not (all(ambiguities) and is_doubtful):
        return None
    causes = "; ".join(dict.fromkeys(sighting.describe_ambiguity() for sighting in sightings if sighting.ambiguity))
    remedy = "Crop the image to the face, or pass the face's box"
    if len(sightings) > 1:
        remedy = "Crop the image, pass the face's box, or compare with any face"
    return AmbiguousFaceError(f"the face may be a bystander or a portrait, not the subject: {causes}. {remedy}")
