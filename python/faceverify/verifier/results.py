"""The result types of calibration and verification: rates, operating points and answers, and their text form."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from faceverify.errors import InputError

type Ambiguity = Literal["competing_face", "off_center", "other_face", "small"]

MIN_REPORTED_MARGIN = 0.05  # a smaller increase of a threshold gets no note
STANDARD_FARS = tuple(float(f"{digit}e{power}") for power in range(-6, 0) for digit in (1, 2, 3, 5))


@dataclass(frozen=True)
class Rate:
    """A measured fraction of pairs, `value`, with its 95% prediction interval for equally many new identities."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{format_percent(self.value)} (95% interval {format_percent(self.low)} to {format_percent(self.high)})"


@dataclass(frozen=True)
class OperatingPoint:
    """A threshold with its target and measured rates.

    Attributes
    ----------
    far : float
        The target false-accept rate, as a fraction.
    threshold : float
        The minimum score of an accepted pair of good quality. A poorer pair gets a higher one.
    confirmed : bool
        Whether the calibration set was large enough to confirm `far`. Otherwise `threshold` is extrapolated.
    false_accepts, true_accepts : Rate
        The measured rates. `true_accepts` is None if the calibration set had no genuine pair.
    """

    far: float
    threshold: float
    confirmed: bool
    false_accepts: Rate
    true_accepts: Rate | None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> OperatingPoint:
        false_accepts = Rate(**fields["false_accepts"])
        true_accepts = fields["true_accepts"] and Rate(**fields["true_accepts"])
        far, threshold = float(fields["far"]), float(fields["threshold"])
        return cls(far, threshold, bool(fields["confirmed"]), false_accepts, true_accepts)


class NoFaceError(InputError):
    """Raised when the detector finds no face in an image and `on_no_face` is "raise"."""


class LowQualityError(InputError):
    """Raised instead of a match of two faces that are so degraded that impostors would match too."""


class AmbiguousFaceError(InputError):
    """Raised instead of a match of a face that may not be its image's subject, such as a portrait on a wall."""


@dataclass(frozen=True)
class Sighting:
    """The face that a verifier used from one image.

    Attributes
    ----------
    photo : str
        The image's path, or "image N" for the Nth distinct image of the call if it has no path.
    box : tuple of int, or None
        The face's (x, y, width, height) after EXIF rotation, or None for a fixed crop.
    faces_found : int or None
        The number of detected faces, or None if the verifier has no detector.
    detail : float or None
        The face's sharpness in grey levels, or None for a template.
    quality : float
        1 for a face like most calibration faces, down to 0 for one whose embedding does not describe its identity.
    landmarks : tuple of (x, y), or None
        The eyes, the nose tip and the mouth corners, or None if the detector has no landmarks.
    ambiguity : {"competing_face", "off_center", "other_face", "small"} or None
        Why the face may not be the subject. A competing face is larger, or about as central or as prominent.
    is_subject : bool
        Whether the face was selected as the largest central one, rather than listed among all faces.
    """

    photo: str
    box: tuple[int, int, int, int] | None
    faces_found: int | None
    detail: float | None
    quality: float = 1.0
    landmarks: tuple[tuple[float, float], ...] | None = None
    ambiguity: Ambiguity | None = None
    is_subject: bool = True

    @property
    def note(self) -> str | None:
        """A warning if no face or several faces were detected, or the subject is ambiguous, and otherwise None."""
        if self.faces_found == 0:
            return f"No face was found in {self.photo}; used its centre crop, to which the error rates do not apply."
        sentences = []
        if self.box and self.faces_found != 1:
            selection = "the largest central one," if self.is_subject else "the one"
            sentences.append(
                f"{self.photo} shows {self.faces_found} faces; used {selection} {self._describe_location()}."
            )
        if self.ambiguity not in (None, "other_face"):  # the face count reports that one
            sentences.append(f"The subject is ambiguous: {self.describe_ambiguity()}.")
        return " ".join(sentences) or None

    def describe_ambiguity(self) -> str:
        """Return a clause that states `ambiguity`, which must not be None."""
        predicates = {
            "competing_face": "is not the only prominent one",
            "off_center": "is off-centre",
            "other_face": "is not the only one",
            "small": "is small",
        }
        return f"in {self.photo}, the face {self._describe_location()} {predicates[str(self.ambiguity)]}"

    def _describe_location(self) -> str:
        """Return the width and position of `box`, which must not be None."""
        x, y, width, _ = self.box or (0, 0, 0, 0)
        return f"{width} pixels wide at x={x}, y={y}"


class EmbeddedFace(NamedTuple):
    """A face with its embedding. `Verifier.verify` accepts it in place of an image.

    Unlike a `Template`, it does not record its model, so pass it only to the verifier that returned it.

    Attributes
    ----------
    sighting : Sighting
        The face's box, landmarks and quality.
    embedding : ndarray of shape (n_dimensions,)
        A unit-length float32 vector.
    """

    sighting: Sighting
    embedding: np.ndarray

    @property
    def quality(self) -> float:
        return self.sighting.quality


@dataclass(frozen=True)
class Answer:
    """The decision for a pair of images. Its truth value is `same`, and `str` describes it in a few sentences.

    Attributes
    ----------
    same : bool
        Whether `score` is at least `threshold`.
    score : float
        The cosine similarity of the two embeddings.
    threshold : float
        The minimum score at which this pair is accepted.
    far : float
        The target false-accept rate of `threshold`, as a fraction.
    confirmed : bool
        Whether the calibration set was large enough to confirm `far`. Otherwise `threshold` is extrapolated.
    false_accepts : Rate
        The false-accept rate at `far` among all the calibration set's pairs of single faces, whatever this pair's
        quality: `value`, and the 95% interval `low` to `high`.
    true_accepts : Rate or None
        The true-accept rate among those pairs at `far / comparison_count`, or None if none of them was genuine.
    faces : tuple of Sighting
        The face that was used from each of the two images.
    quality_margin : float
        The amount by which the pair's poor quality raised `threshold`.
    comparison_count : int
        The number of comparisons that `threshold` allows for: above 1 with `any_face` or a template of several images.
    """

    same: bool
    score: float
    threshold: float
    far: float
    confirmed: bool
    false_accepts: Rate
    true_accepts: Rate | None
    faces: tuple[Sighting, Sighting]
    quality_margin: float = 0.0
    comparison_count: int = 1

    def __bool__(self) -> bool:
        """Return `same`, so that `if verifier.verify(a, b):` does not accept every pair."""
        return self.same

    @property
    def notes(self) -> list[str]:
        """The warnings for images with no face or several faces, an ambiguous subject, and a raised threshold."""
        notes = [face.note for face in self.faces if face.note]
        if self.comparison_count > 1:
            notes.append(f"The threshold allows for {self.comparison_count} comparisons.")
        if self.quality_margin >= MIN_REPORTED_MARGIN:
            qualities = " and ".join(f"{face.quality:.2f} in {face.photo}" for face in self.faces)
            notes.append(f"Face quality ({qualities}) raised the threshold by {self.quality_margin:.2f}.")
        return notes

    def describe_threshold(self) -> str:
        """Return text that states the target false-accept rate and, if it is confirmed, the measured rates."""
        target = f"The threshold is for a false-accept rate of {format_percent(self.far)}"
        if not self.confirmed:
            return f"{target}, which the calibration set could not confirm."
        return f"{target}. On data like its calibration set:\n{format_rates(self.false_accepts, self.true_accepts)}"

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes and `notes` as JSON-serialisable values, as `faceverify verify --json` prints them."""
        return asdict(self) | {"notes": self.notes}

    def __str__(self) -> str:
        decision, relation = ("Same person", "at or above") if self.same else ("Different people", "below")
        summary = f"{decision}: the score, {self.score:.3f}, is {relation} the threshold, {self.threshold:.3f}."
        return "\n".join([summary, self.describe_threshold(), *self.notes])


def check_far(far: float) -> None:
    """Raise InputError if `far` is outside the range of STANDARD_FARS."""
    minimum, maximum = STANDARD_FARS[0], STANDARD_FARS[-1]
    if not minimum <= far <= maximum:
        raise InputError(f"far must be a fraction from {minimum:f} to {maximum}, such as 0.01 for 1%, not {far:g}")


def get_operating_point(points: Sequence[OperatingPoint], far: float) -> OperatingPoint:
    """Return the item of `points` with the highest target false-accept rate that does not exceed `far`."""
    check_far(far)
    return max((point for point in points if point.far <= far * (1 + 1e-6)), key=lambda point: point.far)


def format_rates(false_accepts: Rate, true_accepts: Rate | None) -> str:
    text = f"  False accepts: {false_accepts}"
    return f"{text}\n  True accepts:  {true_accepts}" if true_accepts else text


def format_percent(fraction: float) -> str:
    """Return `fraction` as a percentage without an exponent: two significant digits, or three if at least 10%."""
    return np.format_float_positional(100 * fraction, 3 if fraction >= 0.1 else 2, fractional=False, trim="-") + "%"


def raise_first_error[T](results: Iterable[T | InputError]) -> list[T]:
    """Return `results` as a list, or raise the first one that is an error."""
    values = []
    for result in results:
        if isinstance(result, InputError):
            raise result
        values.append(result)
    return values
