"""Measure a verifier's identification rates, in portraits and group photos, and its error rates by sex and age."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from caffe.errors import exit_on_error
from faceverify.datasets.identities.labels import read_identity_labels
from faceverify.datasets.training_sets.celeba import PARTITIONS
from faceverify.datasets.training_sets.formats import open_dataset
from faceverify.errors import InputError
from faceverify.evaluation.statistics import compute_proportion_interval
from faceverify.gallery.evaluation import IdentificationProtocol, evaluate_identification
from faceverify.gallery.image_groups import FaceGroup, embed_groups, list_identity_images
from faceverify.gallery.index import TemplateIndex
from faceverify.gallery.matching import match_probes
from faceverify.images import read_image
from faceverify.performance.results import create_result, merge_result
from faceverify.performance.suite import Entries, Metrics
from faceverify.verifier import Verifier
from faceverify.verifier.fitting.error_rates import PairScores
from faceverify.verifier.templates import Template

TARGET_FAR = 0.01
IMAGES_PER_IDENTITY = 5
GALLERY_SIZES, TEMPLATE_SIZES = (100, 300), (1, 3)
SPLIT_COUNT = 10
GROUP_GALLERY_SIZES = 1, 10, 100
GROUP_ROW_COUNT, GROUP_COLUMN_COUNT = 2, 3
TILE_SIZE = 250
ATTRIBUTE_GROUPS = {"Male": ("female", "male"), "Young": ("not young", "young")}

type PathsByName = dict[str, list[Path]]


def list_celeba_images(directory: Path, identity_list: Path | None) -> PathsByName:
    """Return the images of the identities in `identity_list`, or else those of the test partition."""
    dataset = open_dataset(directory, partitions=PARTITIONS if identity_list else ["test"])
    paths_by_name: PathsByName = {}
    for image, label in dataset.labels_by_image_name.items():
        paths_by_name.setdefault(label, []).append((dataset.image_root or directory) / image)
    labels = set(read_identity_labels(identity_list) if identity_list else paths_by_name)
    return {label: paths for label, paths in paths_by_name.items() if label in labels}


def sample_images(paths_by_name: PathsByName, identity_count: int) -> PathsByName:
    """Return IMAGES_PER_IDENTITY random images, or one fewer, of each of `identity_count` random identities."""
    rng = np.random.default_rng(0)
    names = [name for name, paths in sorted(paths_by_name.items()) if len(paths) >= IMAGES_PER_IDENTITY - 1]
    return {
        name: [paths_by_name[name][i] for i in rng.permutation(len(paths_by_name[name]))[:IMAGES_PER_IDENTITY]]
        for name in rng.permutation(names)[:identity_count].tolist()
    }


def format_rate(name: str, value: float, low: float, high: float) -> Metrics:
    return {name: value, f"{name} interval": [low, high]}


def measure_identification(verifier: Verifier, groups: Sequence[FaceGroup]) -> Entries:
    entries = {}
    for gallery_size, template_size in itertools.product(GALLERY_SIZES, TEMPLATE_SIZES):
        protocol = IdentificationProtocol(gallery_size, template_size, TARGET_FAR, SPLIT_COUNT)
        result = evaluate_identification(verifier, groups, protocol, np.random.default_rng(0))
        entries[f"{gallery_size} enrolled, {template_size} each"] = (
            format_rate("rank-1 accuracy", **result["cmc"][0])
            | format_rate("enrolled found, rate", **result["true_identification_rate"])
            | format_rate("strangers named, rate", **result["false_identification_rate"])
        )
    return entries


def compose_group_photo(paths: Sequence[Path]) -> np.ndarray:
    tiles = []
    for image in map(read_image, paths):
        side = min(image.shape[:2])
        top, left = ((length - side) // 2 for length in image.shape[:2])
        tiles.append(cv2.resize(image[top : top + side, left : left + side], (TILE_SIZE, TILE_SIZE)))
    return np.vstack([np.hstack(row) for row in itertools.batched(tiles, GROUP_COLUMN_COUNT, strict=True)])


def measure_group_photos(
    verifier: Verifier, groups: Sequence[FaceGroup], paths_by_name: PathsByName, trial_count: int
) -> Entries:
    """Identify `trial_count` composed photos, each of one enrolled person and five strangers, at a random position.

    The person's image is not an enrolled one, and is not selected by its quality.
    """
    rng = np.random.default_rng(0)
    face_count = GROUP_ROW_COUNT * GROUP_COLUMN_COUNT
    model_id = verifier.model.model_id
    enrolled, strangers = groups[: max(GROUP_GALLERY_SIZES)], groups[max(GROUP_GALLERY_SIZES) :]
    templates = {}
    for group, template_size in itertools.product(enrolled, TEMPLATE_SIZES):
        probe_path = str(paths_by_name[group.name][-1])
        if faces := [face for face in group.faces if face.sighting.photo != probe_path][:template_size]:
            templates[group.name, template_size] = Template.from_faces(faces, model_id)
    settings = list(itertools.product(GROUP_GALLERY_SIZES, TEMPLATE_SIZES))
    outcomes = []
    for trial in range(trial_count):
        names = np.roll([group.name for group in enrolled], -trial).tolist()  # the first is in the photo
        paths = [paths_by_name[strangers[i].name][0] for i in rng.choice(len(strangers), face_count - 1, replace=False)]
        paths.insert(rng.integers(face_count), paths_by_name[names[0]][-1])
        (result,) = verifier.embed_all_faces([compose_group_photo(paths)])
        probes = [] if isinstance(result, InputError) else [Template.from_faces([face], model_id) for face in result]
        for gallery_size, template_size in settings:
            index = TemplateIndex(model_id)
            for name in names[:gallery_size]:
                if template := templates.get((name, template_size)):
                    index[name] = template
            matches = match_probes(index, probes, verifier, TARGET_FAR / len(probes)) if index and probes else []
            found_names = {match.name for match in matches if match.is_accepted}
            outcomes.append((names[0] in found_names, bool(found_names - {names[0]})))
    entries = {}
    mean_outcomes = np.reshape(outcomes, (trial_count, -1, 2)).mean(axis=0).tolist()
    for (gallery_size, template_size), rates in zip(settings, mean_outcomes, strict=True):
        metrics: Metrics = {}
        for name, rate in zip(("enrolled found, rate", "others named, rate"), rates, strict=True):
            metrics |= format_rate(name, rate, *compute_proportion_interval(rate, trial_count))
        entries[f"{gallery_size} enrolled, {template_size} each"] = metrics
    return entries


def read_attributes(path: Path) -> dict[str, dict[str, bool]]:
    """Return the attributes of ATTRIBUTE_GROUPS by image name, from CelebA's list_attr_celeba.txt at `path`."""
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    columns = {name: index for index, name in enumerate(" ".join(lines[1:2]).split(), 1) if name in ATTRIBUTE_GROUPS}
    if len(columns) < len(ATTRIBUTE_GROUPS):
        raise InputError(f"{path} is not list_attr_celeba.txt: line 2 lacks {' or '.join(ATTRIBUTE_GROUPS)}")
    rows = filter(None, map(str.split, lines[2:]))
    return {row[0]: {name: row[index] == "1" for name, index in columns.items()} for row in rows}


def measure_demographics(verifier: Verifier, groups: Sequence[FaceGroup], attribute_path: Path) -> Entries:
    """Return the verification error rates among all pairs within each demographic group, at TARGET_FAR.

    An identity has the attribute value of most of its images. A refused pair counts as rejected.
    """
    attributes = read_attributes(attribute_path)
    members_by_title: dict[str, list[FaceGroup]] = {}
    for group in (group for group in groups if group.faces):
        rows = [attributes[Path(face.sighting.photo).with_suffix(".jpg").name] for face in group.faces]
        titles = [titles[2 * sum(row[name] for row in rows) > len(rows)] for name, titles in ATTRIBUTE_GROUPS.items()]
        for title in ("all", *titles, ", ".join(titles)):
            members_by_title.setdefault(title, []).append(group)
    entries = {}
    for title, members in sorted(members_by_title.items(), key=lambda item: ("," in item[0], item[0])):
        faces = [face for group in members for face in group.faces]
        embeddings, qualities = np.stack([face.embedding for face in faces]), np.array([face.quality for face in faces])
        margins = embeddings @ embeddings.T - verifier.get_threshold(TARGET_FAR, qualities[:, None], qualities)
        scores = PairScores(margins, np.repeat(np.arange(len(members)), [len(group.faces) for group in members]))
        (false_accepts,) = scores.compute_false_accept_rates(np.zeros(1))
        entries[title] = {"identities": len(members), **format_rate("false-accept rate", **vars(false_accepts))}
        for rate in scores.compute_true_accept_rates(np.zeros(1)) or []:
            entries[title] |= format_rate("false-reject rate", 1 - rate.value, 1 - rate.high, 1 - rate.low)
        error_count = sum(len(group.errors) for group in members)
        entries[title]["unusable-image rate"] = error_count / (error_count + len(faces))
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--verifier", type=Path, help="a model directory (default: the compact model)")
    add("--celeba", type=Path, help="CelebA's root")
    add("--held-out", type=Path, help="a list of CelebA identities not trained on (default: the test partition)")
    add("--attributes", type=Path, help="CelebA's list_attr_celeba.txt, for the rates by sex and age")
    add("--lfw", type=Path, help="the directory with one subdirectory per identity")
    add("--identities", type=int, default=1000, help="maximum per data set (default: %(default)s)")
    add("--group-photos", type=int, default=100, help="per data set (default: %(default)s)")
    add("--out", type=Path, default="results/gallery.json")
    args = parser.parse_args()
    if not (args.celeba or args.lfw) or (args.attributes and not args.celeba):
        parser.error("expected --celeba or --lfw; --attributes requires --celeba")
    verifier = Verifier.load(args.verifier)
    datasets = {
        "CelebA": args.celeba and list_celeba_images(args.celeba, args.held_out),
        "LFW": args.lfw and list_identity_images(args.lfw),
    }
    for title in filter(datasets.get, datasets):
        paths_by_name = sample_images(datasets[title], args.identities)
        groups = list(embed_groups(verifier, paths_by_name))
        cases = {"identification": measure_identification(verifier, groups)}
        if args.group_photos:
            cases["group_photos"] = measure_group_photos(verifier, groups, paths_by_name, args.group_photos)
        if title == "CelebA" and args.attributes:
            cases["demographics"] = measure_demographics(verifier, groups, args.attributes)
        settings = {"model_id": verifier.model.model_id, "far": TARGET_FAR, "identities": len(groups)}
        for case, entries in cases.items():
            merge_result(args.out, f"{title.lower()}_{case}", create_result(entries, ["torch"], **settings))
    print(f"wrote {args.out}")


if __name__ == "__main__":
    with exit_on_error("benchmarks/gallery.py", InputError):
        main()
