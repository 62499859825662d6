"""Per-pair scores and their file, from which all metrics, plots and statistical tests can be recomputed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from caffe.system.atomic_write import atomic_path
from faceverify.errors import InputError
from faceverify.evaluation.metrics import compute_metrics
from faceverify.storage.features import load_arrays

SCORES_FILE = "scores.npz"
# The per-pair arrays and their NumPy dtype kinds.
COLUMNS = {"first": "U", "second": "U", "same": "b", "fold": "iu", "score": "f", "threshold": "f"}


@dataclass(frozen=True, eq=False)
class Scores:
    """The result of one benchmark. Every array has one entry per pair; `details` is copied into metrics.json."""

    name: str
    first: np.ndarray
    second: np.ndarray
    same: np.ndarray
    fold: np.ndarray
    score: np.ndarray
    threshold: np.ndarray
    details: dict[str, Any]

    @property
    def is_correct(self) -> np.ndarray:
        return (self.score >= self.threshold) == self.same

    @property
    def fold_masks(self) -> list[np.ndarray]:
        return [self.fold == fold for fold in np.unique(self.fold)]

    def compute_fold_metrics(self) -> dict[str, np.ndarray]:
        """Return each metric of `compute_metrics` as an array with one value per fold."""
        folds = [compute_metrics(self.score[mask], self.same[mask], self.threshold[mask]) for mask in self.fold_masks]
        return {name: np.array([metrics[name] for metrics in folds]) for name in folds[0]}


def format_class_counts(is_genuine: np.ndarray) -> str:
    return f"{np.sum(is_genuine):,} genuine and {np.sum(~is_genuine):,} impostor pairs"


def save_scores(path: Path, results: Sequence[Scores]) -> None:
    """Write `results` atomically to the .npz file `path`."""
    columns: dict[str, Any] = {name: np.concatenate([getattr(scores, name) for scores in results]) for name in COLUMNS}
    with atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(  # the image names are mostly padding and repetitions
            file,
            benchmark=np.repeat([scores.name for scores in results], [len(scores.same) for scores in results]),
            details=np.array(json.dumps({scores.name: scores.details for scores in results})),
            **columns,
        )


def load_scores(path: Path) -> list[Scores]:
    """Read the scores file `path`, or the one in the directory `path`. Raises InputError if it is invalid."""
    path = path / SCORES_FILE if path.is_dir() else path
    arrays = load_arrays(path, required=("benchmark", *COLUMNS, "details"))
    names = arrays["benchmark"]
    for column, kinds in {"benchmark": "U", **COLUMNS}.items():
        array = arrays[column]
        if not names.size or array.shape != (names.size,) or array.dtype.kind not in kinds:
            expected = f"a non-empty array of dtype kind {kinds!r} with one value per pair ({names.size})"
            raise InputError(f"{path}: {column} is {array.dtype} of shape {array.shape}; expected {expected}")
    for column in ("score", "threshold"):
        if invalid_count := np.sum(~np.isfinite(arrays[column])):
            raise InputError(f"{path}: {column} has {invalid_count:,} NaN or infinite values; expected finite values")
    results = []
    for name in dict.fromkeys(names.tolist()):
        try:
            details = dict(json.loads(str(arrays["details"]))[name])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path}: details must be a JSON object with an object at {name!r}: {error!r}") from None
        scores = Scores(name, **{column: arrays[column][names == name] for column in COLUMNS}, details=details)
        if len(masks := scores.fold_masks) < 2:
            raise InputError(f"{path}: {name} has {len(masks)} fold; expected at least two folds")
        if counts := [format_class_counts(scores.same[mask]) for mask in masks if len(set(scores.same[mask])) < 2]:
            raise InputError(f"{path}: a fold of {name} has {counts[0]}; expected at least 1 of each")
        results.append(scores)
    return results
