"""The dataclasses that `write_report` takes. Every string is plain text and is escaped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Metric:
    """One row of a result's metric table.

    Parameters
    ----------
    name : str
    value : float
        A fraction, which is displayed in percent.
    interval : (float, float) or None
        The 95% confidence interval, as fractions.
    meaning : str
        A one-sentence definition for the reader.
    """

    name: str
    value: float
    interval: tuple[float, float] | None
    meaning: str


@dataclass(frozen=True)
class Table:
    """A table in the report's method section.

    Parameters
    ----------
    title : str
    header : sequence of str
        The column titles.
    rows : sequence of sequence of str
        The cells. The first 100 rows are displayed.
    caption : str, optional
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""


@dataclass(frozen=True, eq=False)
class Photos:
    """The scored images.

    Parameters
    ----------
    names : sequence of str
        The image names, which `Result.first` and `Result.second` index.
    crop : callable, optional
        Returns the BGR face crop for a name, or raises InputError. It is called only for the images that are displayed
        or checked for duplicates. None means that the images are unavailable.
    crop_note : str, optional
        A description of the crops, or the reason that there are none.
    missed : sequence of str, optional
        The images without a detected face, which need not be in `names`. None means that no detector is known to
        have run.
    missed_note : str, optional
        A description of how those images were handled.
    people : sequence or ndarray, optional
        The identity label of each image.
    vectors : ndarray of shape (len(names), n_features), optional
        The embeddings. They extend the duplicate search from the scored pairs to all pairs.
    """

    names: Sequence[str]
    crop: Callable[[str], np.ndarray] | None = None
    crop_note: str = "Faces are shown as they were cropped for the net."
    missed: Sequence[str] | None = None
    missed_note: str = "Each was cropped to a fixed box instead, and scored."
    people: Sequence[str] | np.ndarray | None = None
    vectors: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Result:
    """A set of scored pairs, displayed as one section.

    Parameters
    ----------
    title : str
    metrics : sequence of Metric
    first, second : ndarray of int, shape (n_pairs,)
        The indices of each pair's images in `Photos.names`.
    same : ndarray of bool, shape (n_pairs,)
        True for genuine pairs and False for impostor pairs. The curves require both.
    score : ndarray of float, shape (n_pairs,)
    threshold : float or ndarray of shape (n_pairs,)
        A pair is accepted when its score is at least its threshold.
    caption : str, optional
    """

    title: str
    metrics: Sequence[Metric]
    first: np.ndarray
    second: np.ndarray
    same: np.ndarray
    score: np.ndarray
    threshold: float | np.ndarray
    caption: str = ""

    @property
    def thresholds(self) -> np.ndarray:
        """`threshold`, broadcast to one value per pair."""
        return np.broadcast_to(self.threshold, self.score.shape)


@dataclass(frozen=True, eq=False)
class Report:
    """The content of an HTML report.

    Parameters
    ----------
    title, summary : str
    photos : Photos
        The images that all `results` refer to.
    results : sequence of Result
    cautions : sequence of str, optional
        Warnings, displayed at the top.
    notes : sequence of str, optional
        Items of the method section.
    tables : sequence of Table, optional
        Tables of the method section.
    """

    title: str
    summary: str
    photos: Photos
    results: Sequence[Result]
    cautions: Sequence[str] = ()
    notes: Sequence[str] = ()
    tables: Sequence[Table] = ()
