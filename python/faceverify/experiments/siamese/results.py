"""A Siamese results directory: SUBSET_VARIANT.json and SUBSET_VARIANT.npz per result, for one seed."""

import glob
import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from faceverify.errors import InputError
from faceverify.evaluation.scores import Scores, load_scores
from faceverify.evaluation.statistics import summarize_scores
from faceverify.experiments.config import CELEBA_SUBSETS, SIAMESE_VARIANTS

REQUIRED_KEYS = {"command", "commit", "hardware", "summary", "settings", "data", "held_out_celeba", "LFW"}


@dataclass(frozen=True)
class Result:
    """The record of one variant, and its LFW scores."""

    record: dict[str, Any]
    scores: Scores

    @property
    def training_face_count(self) -> int:
        return self.record["data"]["x_images"] + self.record["data"]["y_images"]

    @property
    def has_reached_iteration_limit(self) -> bool:
        return self.record["stopped_at"] >= self.record["settings"]["max_iterations"]

    @property
    def pooling_key(self) -> tuple[object, ...]:
        """The hashes and the settings without the seed. Results with equal keys can be pooled."""
        return self.record.get("data_stamp"), self.record.get("definition"), self.record["settings"] | {"seed": None}


type Results = dict[str, dict[str, Result]]  # by subset, then by variant


def summarize_metrics(scores: Scores) -> dict[str, Any]:
    summary = summarize_scores(scores)
    keys = [key for metric in ("eer", "accuracy", "auc") for key in (metric, f"{metric}_ci95")]
    return {key: summary[key] for key in (*keys, "pairs")}


def get_record_path(directory: Path, subset: str, name: str) -> Path:
    return directory / f"{subset}_{name}.json"


def read_records(directory: Path) -> dict[tuple[str, str], dict[str, Any]]:
    """Return the records in `directory` by (subset, variant)."""
    records = {}
    for subset, name in itertools.product(CELEBA_SUBSETS, SIAMESE_VARIANTS):
        if (path := get_record_path(directory, subset, name)).exists():
            try:
                records[subset, name] = dict(json.loads(path.read_bytes()))
            except (ValueError, TypeError) as error:
                raise InputError(f"{path}: expected a JSON object ({error})") from None
            if missing_keys := REQUIRED_KEYS - records[subset, name].keys():
                raise InputError(f"{path} is not a Siamese result record: missing keys {sorted(missing_keys)}")
    return records


def load_results(directory: Path) -> Results:
    """Load the results of one seed.

    Parameters
    ----------
    directory : Path
        A results directory, such as results/siamese/small.

    Returns
    -------
    dict
        The Result of every variant, by subset and then by variant name.

    Raises
    ------
    InputError
        If there is no record, a record disagrees with its scores, or the records differ in `data_stamp`.
    """
    records = read_records(directory)
    if not records:
        raise InputError(f"{directory} contains no Siamese results; expected files named SUBSET_VARIANT.json")
    if (stamp_count := len({record.get("data_stamp") for record in records.values()})) > 1:
        raise InputError(f"{directory} mixes results from different data: {stamp_count} data_stamp values; expected 1")
    results: Results = {}
    for (subset, name), record in records.items():
        path = get_record_path(directory, subset, name)
        scores = load_scores(path.with_suffix(".npz"))[0]
        for metric, fold_values in scores.compute_fold_metrics().items():
            recorded_value = record["LFW"].get(metric, math.nan)
            if not math.isclose(fold_values.mean(), recorded_value, abs_tol=1e-9):
                raise InputError(f"{path}: LFW {metric} is {recorded_value}, but its scores give {fold_values.mean()}")
        results.setdefault(subset, {})[name] = Result(record, scores)
    return results


def load_replicates(directory: Path) -> list[Results]:
    """Return the results of the seeds above 0 that are stored next to `directory`."""
    directory = directory.resolve()
    seed_directories = sorted(directory.parent.glob(f"{glob.escape(directory.name)}-seed[1-9]*"))
    return [load_results(seed_directory) for seed_directory in seed_directories if read_records(seed_directory)]
