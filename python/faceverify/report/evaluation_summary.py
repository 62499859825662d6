"""Plain-text summaries of metrics.json and of a comparison of two runs."""

from typing import Any

from faceverify.config import MULTIPLE_FACES_NOTE
from faceverify.datasets.identities.training_identities import describe_overlap
from faceverify.preprocessing.face_cropper import CROP_METHODS
from faceverify.report.text_tables import format_aligned_table

METRIC_TITLES = {"accuracy": "Accuracy", "eer": "EER", "auc": "AUC"}
SHORT_BENCHMARK_TITLES = {"LFW": "LFW", "FF": "CFP-FF", "FP": "CFP-FP", "CACD": "CACD-VS"}
STEP_TITLES = {"pca": "PCA", "lmnn": "LMNN", "threshold": "Threshold"}
TABLE_FARS = ("0.01", "0.001")


def format_summary_table(metrics: dict[str, dict[str, Any]]) -> str:
    fars = [far for far in TABLE_FARS if all(far in entry["tar_at_far"] for entry in metrics.values())]
    rows = [["", "Pairs", "Folds", *METRIC_TITLES.values(), "Accuracy, 95% CI"]]
    rows[0] += [f"TAR@{100 * float(far):g}%FAR" for far in fars]
    notes = ["In percent; +/- is the standard deviation over folds."]
    for name, entry in metrics.items():
        counts = [f"{entry['pairs']:,}", str(len(entry["folds"]["accuracy"]))]
        means = [f"{100 * entry[key]:.2f} +/- {100 * entry[f'{key}_std']:.2f}" for key in METRIC_TITLES]
        tars = [f"{100 * entry['tar_at_far'][far]:.2f}" for far in fars]
        rows.append([name, *counts, *means, _format_interval(entry["accuracy_ci95"]), *tars])
        notes += list_notes(entry) + list_warnings(name, entry)
    return "\n".join([format_aligned_table(rows), "", *dict.fromkeys(notes)])


def list_notes(entry: dict[str, Any]) -> list[str]:
    """Return sentences on the method and data of one benchmark's `entry` in metrics.json."""
    fit_sources = entry.get("fitted_on", {})
    notes = [
        f"{STEP_TITLES.get(step, step)}: fitted on {source.replace('people', 'identities')}."  # stored as "people"
        for step, source in fit_sources.items()
        if source
    ]
    for step, reason in entry.get("skipped", {}).items():
        notes.append(f"{STEP_TITLES.get(step, step)}: skipped, as {reason}.")
    overlap = entry.get("training_overlap")
    if overlap and not overlap["identities"]:
        notes.append(describe_overlap(overlap["status"], 0))
    if deployed := entry.get("deployed"):
        rates = f"{deployed['false_accepts']:.2%} false accepts, {deployed['true_accepts']:.2%} true accepts"
        threshold = f"the verifier's threshold for {100 * deployed['far']:g}% false accepts"
        notes.append(f"At {threshold}, on {entry['pairs']:,} pairs: {rates}.")
    if crops := entry.get("face_crops"):
        methods = sorted(crops, key=lambda method: -crops[method])
        counts = ", ".join(f"{crops[method]:,} {CROP_METHODS.get(method, method)}" for method in methods)
        notes.append(f"Faces in the {sum(crops.values()):,} extracted images: {counts}.")
    if multiple_face_count := entry.get("features", {}).get("several_faces"):
        notes.append(MULTIPLE_FACES_NOTE.format(multiple_face_count))
    return notes


def list_warnings(name: str, entry: dict[str, Any]) -> list[str]:
    """Return the warnings about the validity of the benchmark `name`, from its `entry` in metrics.json."""
    warnings = []
    if entry.get("people_from") == "same-person pairs":
        warnings.append("Identities are inferred from genuine pairs; test identities may leak into a fit.")
    if entry.get("zero_vectors"):
        warnings.append(f"{name}: the features of {entry['zero_vectors']:,} images are all zero; their pairs score 0.")
    overlap = entry.get("training_overlap")
    if overlap and overlap["excluded"]:
        warnings.append(f"{name}: {describe_overlap(overlap['status'], overlap['identities'])}")
    elif overlap and overlap["identities"]:
        reason = f"the model was trained on {overlap['identities']:,} of these identities"
        warnings.append(f"{name}: {reason}, so the metrics overstate its accuracy.")
    if entry.get("deployed", {}).get("is_calibration_set"):
        warnings.append(f"{name}: the verifier's threshold was set on this directory, so its rates are not held out.")
    if entry["auc_ci95"][1] < 0.5:
        warnings.append(f"{name}: the AUC is below chance; the labels may be inverted, as 1 means a genuine pair.")
    return warnings


def format_comparison_table(comparisons: dict[str, dict[str, Any]]) -> str:
    rows = [["", "A", "B", "B - A", "95% CI"]]
    notes = ["In percent; the intervals are over folds."]
    for name, entry in comparisons.items():
        for key, title in METRIC_TITLES.items():
            values = entry[key]
            means = [f"{100 * values['a']:.2f}", f"{100 * values['b']:.2f}", f"{100 * values['difference']:+.2f}"]
            rows.append([f"{name} {title}", *means, _format_interval(values["difference_ci95"])])
        counts = f"only A is correct on {entry['only_a_right']:,} pairs, and only B on {entry['only_b_right']:,}"
        notes.append(f"{name}: {counts}; McNemar's p = {entry['mcnemar_p']:.2g}.")
    return "\n".join([format_aligned_table(rows), "", *notes])


def _format_interval(bounds: list[float]) -> str:
    return " to ".join(f"{100 * bound:.2f}" for bound in bounds)
