"""Content of the eval commands' HTML report: metrics, tables, and faces cropped as in the features' provenance."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from faceverify.config import Preprocessing
from faceverify.datasets.pair_sets.image_lookup import find_image_root, has_image, locate_image
from faceverify.datasets.pair_sets.pair_set import CUSTOM_SET_NAME, PairSet, find_connected_components
from faceverify.errors import InputError
from faceverify.evaluation.scorers import fuse_features
from faceverify.evaluation.scores import Scores
from faceverify.images import decode_image, read_image
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.preprocessing.metadata import find_cascade
from faceverify.preprocessing.transforms import extract_test_crops
from faceverify.report import Metric, Photos, Report, Result, Table
from faceverify.report.evaluation_summary import METRIC_TITLES, list_notes, list_warnings
from faceverify.report.plots import BENCHMARK_TITLES
from faceverify.report.text_tables import format_percent
from faceverify.storage.features import Features

METRIC_DEFINITIONS = {
    "accuracy": ("Accuracy", "The fraction of pairs that are classified correctly. Higher is better."),
    "eer": ("Equal error rate (EER)", "The error rate where false accepts equal false rejects. Lower is better."),
    "auc": ("Area under the ROC (AUC)", "The probability that a genuine pair outscores an impostor. Chance is 50%."),
}
INTERVAL_NOTE = (
    "Accuracy, EER and AUC are means over folds, with Student's t interval; for accuracy, at least the binomial one. "
    "The curves and the true-accept rates pool all folds, and those rates have a bootstrap interval."
)

type ImageReader = Callable[[str], np.ndarray]


def build_evaluation_report(results: Sequence[Scores], metrics: dict[str, dict[str, Any]], images: Photos) -> Report:
    """Return the report on `results`, with their `metrics` entries of metrics.json and their scored `images`."""
    image_indices = {name: index for index, name in enumerate(images.names)}
    titles = {name: "Custom pairs" if name == CUSTOM_SET_NAME else BENCHMARK_TITLES.get(name, name) for name in metrics}
    fold_tables = [_build_fold_table(titles[name], entry) for name, entry in metrics.items()]
    return Report(
        title=f"Evaluation: {' and '.join(titles.values())}",
        summary="Face verification: how well a net decides whether two images show the same identity. Each fold is "
        "scored with a threshold, and any projection, fitted on the other folds.",
        photos=images,
        results=[_build_result(titles[scores.name], scores, metrics[scores.name], image_indices) for scores in results],
        cautions=list(dict.fromkeys(line for name, entry in metrics.items() for line in list_warnings(name, entry))),
        notes=[*dict.fromkeys(line for entry in metrics.values() for line in list_notes(entry)), INTERVAL_NOTE],
        tables=[*fold_tables, _build_settings_table(metrics)],
    )


def _build_result(title: str, scores: Scores, entry: dict[str, Any], image_indices: dict[str, int]) -> Result:
    metrics = [
        Metric(name, entry[key], tuple(entry[f"{key}_ci95"]), definition)
        for key, (name, definition) in METRIC_DEFINITIONS.items()
    ]
    for far, tar in entry["tar_at_far"].items():
        name = f"True accepts at {100 * float(far):g}% FAR"
        definition = f"The fraction of genuine pairs accepted when 1 in {round(1 / float(far)):,} impostor pairs is."
        metrics.append(Metric(name, tar, tuple(entry["tar_at_far_ci95"][far]), definition))
    first, second = np.array([[image_indices[name] for name in row.tolist()] for row in (scores.first, scores.second)])
    caption = f"{len(first):,} pairs of {len(np.union1d(first, second)):,} images, in {len(scores.fold_masks)} folds."
    return Result(title, metrics, first, second, scores.same, scores.score, scores.threshold, caption=caption)


def _build_fold_table(title: str, entry: dict[str, Any]) -> Table:
    folds = entry["folds"]
    rows = [
        [str(fold + 1), *(format_percent(folds[key][fold]) for key in METRIC_TITLES), f"{threshold:.3f}"]
        for fold, threshold in enumerate(folds["threshold"])
    ]
    return Table(f"{title}, by fold", ["Fold", *METRIC_TITLES.values(), "Threshold"], rows)


def _build_settings_table(metrics: dict[str, dict[str, Any]]) -> Table:
    entry = next(iter(metrics.values()))  # all benchmarks of a run have the same net and settings
    settings = {**entry.get("settings", {}), **entry.get("features", {})}
    rows = [[name, value if isinstance(value, str) else json.dumps(value)] for name, value in settings.items()]
    return Table("Settings", ["Name", "Value"], rows, "From metrics.json, which has every value at full precision.")


@dataclass(frozen=True, eq=False)
class ImageSource:
    data_path: Path | None  # an image directory or a .bin file; None if the images are unavailable
    packed_images: dict[str, bytes] | None  # the content of the .bin file
    cascade_path: Path | None


def collect_report_images(
    pair_sets: Sequence[PairSet], features: Features, alpha: float, source: ImageSource
) -> Photos:
    """Return the images of `pair_sets`, read from `source`, with their `features` fused with the weight `alpha`.

    Missing images or invalid provenance are reported in `crop_note` instead of raising an error.
    """
    feature_rows: dict[str, int] = {}
    for pairs in pair_sets:
        feature_rows.update(zip(pairs.images, pairs.find_feature_rows(features.paths), strict=True))
    names = list(feature_rows)
    feature_paths = {name: features.paths[row] for name, row in feature_rows.items()}
    read_crop: ImageReader | None = None
    try:
        image_reader = _create_image_reader(source, pair_sets[0], feature_paths)
        read_crop, note = _create_crop_reader(image_reader, features.provenance, source.cascade_path)
    except (InputError, OSError) as error:
        note = f"The images are unavailable: {error}."
    missed = _list_detector_misses(features.provenance, feature_paths)
    vectors = fuse_features(features, np.array(list(feature_rows.values())), alpha) if read_crop else None
    return Photos(names, read_crop, note, missed, people=_merge_identity_indices(pair_sets, names), vectors=vectors)


def decode_packed_image(bin_path: Path, packed_images: Mapping[str, bytes], name: str) -> np.ndarray:
    return decode_image(packed_images[name], f"{bin_path}: image {name}")


def _create_image_reader(source: ImageSource, pairs: PairSet, feature_paths: Mapping[str, str]) -> ImageReader:
    if (data_path := source.data_path) is None:
        raise InputError("--data is not set; pass --data, the image directory, in addition to --features")
    if source.packed_images:
        return partial(decode_packed_image, data_path, source.packed_images)
    path = feature_paths[pairs.images[0]]
    root = path.removesuffix(pairs.images[0])  # identifies which of several copies of a data set was used
    if root == path or not has_image(data_path, path):
        root = find_image_root(data_path, pairs)
    return lambda name: read_image(locate_image(data_path, root + name))


def _create_crop_reader(
    image_reader: ImageReader, provenance: dict[str, Any], cascade_path: Path | None
) -> tuple[ImageReader, str]:
    """Return a function that crops the output of `image_reader` as `provenance` records, and a description.

    `cascade_path` overrides the detector's cascade file. If the preprocessing cannot be reproduced, the function is
    `image_reader` itself.
    """
    try:
        preprocessing = Preprocessing.from_json(json.dumps(provenance.get("preprocessing")))
    except InputError:
        return image_reader, "Images are shown uncropped, as the features file does not record their preprocessing."
    try:
        if preprocessing.detector == "npd" and not cascade_path:
            cascade_path = find_cascade(preprocessing, Path(str(provenance.get("model", "net"))))
        landmark_model = Path(str(provenance["landmark_model"])) if "landmark_model" in provenance else None
        cropper = FaceCropper(preprocessing, cascade_path, provenance.get("steady") is True, landmark_model)
    except InputError:
        detector = "cascade" if preprocessing.detector == "npd" else "landmark model"
        return image_reader, f"Images are shown uncropped, as the {detector} that detected the faces is unavailable."
    size = provenance.get("input_size")
    if provenance.get("crops") != 10 and isinstance(size, int) and 0 < size <= preprocessing.stored_size:
        note = f"Faces are shown as the net's input, at {size} by {size} pixels."
        return lambda name: extract_test_crops(cropper(image_reader(name)).pixels, size, 1)[0], note
    size = preprocessing.stored_size
    note = f"Faces are shown as cropped, at {size} by {size} pixels; the net's inputs were slightly smaller subregions."
    return lambda name: cropper(image_reader(name)).pixels, note


def _list_detector_misses(provenance: dict[str, Any], feature_paths: Mapping[str, str]) -> list[str] | None:
    missed = provenance.get("missed")
    if not isinstance(missed, list) or {"detected", "missed"}.isdisjoint(provenance.get("face_crops", {})):
        return None
    missed_paths = set(map(str, missed))
    return [name for name, path in feature_paths.items() if path in missed_paths]


def _merge_identity_indices(pair_sets: Sequence[PairSet], names: list[str]) -> np.ndarray | None:
    """Return an identity index for each image in `names`, or None unless all `pair_sets` have identity names.

    Identities of different pair sets are merged if they have an image in common.
    """
    if not all(pairs.has_identity_names for pairs in pair_sets):
        return None
    index_by_name = {name: index for index, name in enumerate(names)}
    edges = []
    for pairs in pair_sets:
        indices = np.array([index_by_name[image] for image in pairs.images])
        _, first_images, identities = np.unique(pairs.identity_indices, return_index=True, return_inverse=True)
        edges.append([indices, indices[first_images[identities]]])
    return find_connected_components(len(names), *np.concatenate(edges, axis=1))
