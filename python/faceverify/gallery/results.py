"""The result types of enrolment and identification."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from faceverify.verifier import Sighting
from faceverify.verifier.results import format_percent


@dataclass(frozen=True)
class Identification:
    """The decision for one face. Its truth value is whether it has a `name`.

    Attributes
    ----------
    name : str or None
        The enrolled person, or None for a stranger.
    score : float
        The cosine similarity to the nearest template; -1 if the gallery is empty.
    threshold : float
        The minimum score for that template. It is infinite if the gallery is empty, or if the quality of both the face
        and the template is too low to compare them.
    far : float
        The target rate at which an image of strangers gets any name, as a fraction.
    confirmed : bool
        Whether the verifier's calibration set was large enough to confirm `threshold`. Otherwise it is extrapolated.
    gallery_size : int
        The number of enrolled people.
    face : Sighting or None
        The face's box and quality, or None if a template was identified.
    """

    name: str | None
    score: float
    threshold: float
    far: float
    confirmed: bool
    gallery_size: int
    face: Sighting | None

    def __bool__(self) -> bool:
        return self.name is not None

    def describe_rate(self) -> str:
        """Return a sentence that states `far`, `gallery_size` and `confirmed`."""
        text = f"With {self.gallery_size:,} enrolled, the thresholds are for naming a stranger in at most "
        text += f"{format_percent(self.far)} of images"
        return f"{text}." if self.confirmed else f"{text}; they are extrapolated beyond the calibration set."

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as JSON-serialisable values. An infinite `threshold` becomes None."""
        return asdict(self) | {"threshold": self.threshold if math.isfinite(self.threshold) else None}

    def __str__(self) -> str:
        if not self.gallery_size:
            return "Unknown: the gallery is empty."
        if math.isinf(self.threshold):
            return "Unknown: the quality of the face and of the nearest template is too low to compare them."
        decision, relation = (self.name, "at or above") if self else ("Unknown", "below")
        summary = f"{decision}: the score, {self.score:.3f}, is {relation} the threshold, {self.threshold:.3f}."
        return f"{summary}\n{self.describe_rate()}"


@dataclass(frozen=True)
class EnrollmentSummary:
    """The outcome of `Gallery.enroll_many`.

    Attributes
    ----------
    image_counts : dict
        The number of usable images by name. A person with 0 was not enrolled.
    errors : list of str
        The cause of each skipped image.
    """

    image_counts: dict[str, int] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
