"""Measure a verifier's decisions among all pairs of several data sets, on edited images and on composed scenes.

Rates are fractions of all pairs: a pair that is refused, or has no detected face, counts as not accepted.
"""

import argparse
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path

import cv2
import numpy as np

from caffe.errors import exit_on_error
from faceverify.datasets.training_sets.formats import open_dataset
from faceverify.errors import InputError
from faceverify.images import list_images, read_image
from faceverify.performance.results import create_result, write_results
from faceverify.performance.suite import Entries, Metrics
from faceverify.verifier import Answer, EmbeddedFace, Verifier
from faceverify.verifier.fitting.face_dataset import select_listed_identities

type Identities = list[list[Path]]
type Edit = Callable[[np.ndarray], np.ndarray]

WALL_SIZE, WALL_COLOR = (640, 480), (170, 180, 190)
SCENE_COUNT = 14  # per wall layout, which gives 91 pairs
# The centre, side and clockwise roll of the portrait, then of the subject.
WALL_LAYOUTS = {
    "small subject": (((130, 140), 230, 0), ((340, 300), 90, 0)),
    "tilted subject": (((510, 130), 220, 0), ((290, 290), 280, 50)),
    "small subject below the portrait": (((320, 120), 220, 0), ((320, 340), 110, 0)),
    "subject beside a central portrait": (((350, 210), 190, 0), ((125, 300), 250, 0)),
    "subject below a large portrait": (((300, 170), 280, 0), ((340, 380), 130, 0)),
}
GROUP_COLUMNS, GROUP_ROWS = 3, 2
HELD_OUT_IMAGE_COUNT = 5

rng = np.random.default_rng(0)


def add_noise(image: np.ndarray, sigma: float, gain: float = 1) -> np.ndarray:
    return np.rint(gain * image + rng.normal(0, sigma, image.shape)).clip(0, 255).astype(np.uint8)


def rotate_image(image: np.ndarray, degrees: float) -> np.ndarray:
    size = image.shape[1::-1]
    transform = cv2.getRotationMatrix2D(((size[0] - 1) / 2, (size[1] - 1) / 2), -degrees, 1)
    return cv2.warpAffine(image, transform, size, borderValue=WALL_COLOR)


def add_watermark(image: np.ndarray) -> np.ndarray:
    marked = image.copy()
    for y in range(20, len(image), 40):
        cv2.putText(marked, "SAMPLE SAMPLE", (0, y), cv2.FONT_HERSHEY_SIMPLEX, 1.1, (255, 255, 255), 3)
    return cv2.addWeighted(image, 0.5, marked, 0.5, 0)


EDITS: dict[str, Edit] = {
    "noise of 10 grey levels": lambda image: add_noise(image, 10),
    "noise of 15 grey levels": lambda image: add_noise(image, 15),
    "half brightness, noise of 8": lambda image: add_noise(image, 8, gain=0.5),
    "motion blur of 15 pixels": lambda image: cv2.blur(image, (15, 1)),
    "Gaussian blur of 2 pixels": lambda image: cv2.GaussianBlur(image, (0, 0), 2),
    "squeezed to 9/16 of the width": lambda image: cv2.resize(image, None, fx=9 / 16, fy=1),
    "black bar over the eyes": lambda image: cv2.rectangle(image.copy(), (80, 102), (170, 126), (0, 0, 0), cv2.FILLED),
    "tiled watermark": add_watermark,
    "turned by 90 degrees": lambda image: cv2.rotate(image, cv2.ROTATE_90_CLOCKWISE),
    "turned by 180 degrees": lambda image: cv2.rotate(image, cv2.ROTATE_180),
}


def sample_identities(directories: Iterable[Path], identity_count: int, image_count: int) -> Identities:
    """Return the first `image_count` images of `identity_count` random `directories` that have that many."""
    identities = [[directory / name for name in list_images(directory)] for directory in sorted(directories)]
    identities = [paths[:image_count] for paths in identities if len(paths) >= image_count]
    if len(identities) < SCENE_COUNT + 1:
        raise InputError(f"found {len(identities)} identities with {image_count} images; expected {SCENE_COUNT + 1}")
    return [identities[index] for index in np.random.default_rng(0).permutation(len(identities))[:identity_count]]


def measure_all_pairs(verifier: Verifier, images: Iterable[np.ndarray], labels: np.ndarray) -> Metrics:
    """Return the rates of `verifier` among all pairs of `images`, whose identities are `labels`."""
    faces = {index: face for index, face in enumerate(verifier.embed_images(images)) if isinstance(face, EmbeddedFace)}
    is_genuine = np.triu(labels[:, None] == labels, 1)
    is_impostor = np.triu(labels[:, None] != labels, 1)
    scores = np.full(is_genuine.shape, -np.inf)
    thresholds = np.full(is_genuine.shape, np.inf)
    if faces:
        embeddings = np.array([face.embedding for face in faces.values()])
        qualities = np.array([face.quality for face in faces.values()])
        cells = np.ix_(list(faces), list(faces))
        scores[cells] = embeddings @ embeddings.T
        thresholds[cells] = verifier.get_threshold(verifier.model.far, qualities[:, None], qualities)
    is_accepted = np.triu(scores >= thresholds, 1)
    pairs = [(faces[row], faces[column]) for row, column in np.argwhere(is_accepted)]
    is_accepted[is_accepted.nonzero()] = [is_match(result) for result in verifier.try_pairs(pairs)]
    is_answered = np.isfinite(thresholds)
    return {
        "FAR": is_accepted[is_impostor].mean(),
        "TAR": is_accepted[is_genuine].mean(),
        "refusal rate": 1 - is_answered[is_impostor].mean(),
        "unrefused pairs' FAR": is_accepted[is_impostor].sum() / max(1, is_answered[is_impostor].sum()),
        "fixed threshold's FAR": (scores >= verifier.operating_point().threshold)[is_impostor].mean(),
        "images": len(labels),
    }


def measure_identities(verifier: Verifier, identities: Identities, edit: Edit = np.asarray) -> Metrics:
    labels = np.repeat(np.arange(len(identities)), list(map(len, identities)))
    return measure_all_pairs(verifier, (edit(read_image(path)) for paths in identities for path in paths), labels)


def measure_held_out(verifier: Verifier, directory: Path, identity_list: Path) -> Metrics:
    """Return the rates among HELD_OUT_IMAGE_COUNT images of each listed identity of the data set in `directory`."""
    source = select_listed_identities(open_dataset(directory), identity_list)
    labels = source.identity_indices
    indices = np.concatenate([np.flatnonzero(labels == label)[:HELD_OUT_IMAGE_COUNT] for label in np.unique(labels)])
    return measure_all_pairs(verifier, (source.load_image(index).pixels for index in indices), labels[indices])


def is_match(result: Answer | InputError) -> bool:
    return isinstance(result, Answer) and result.same


def measure_accept_rate(verifier: Verifier, pairs: Iterable[tuple], any_face: bool = False) -> float:
    return float(np.mean([is_match(result) for result in verifier.try_pairs(pairs, any_face=any_face)]))


def measure_roll(verifier: Verifier, identities: Identities) -> Entries:
    rates = {}
    for degrees in 0, 30, 90:
        pairs = [(paths[0], rotate_image(read_image(paths[1]), degrees)) for paths in identities]
        rates[degrees] = measure_accept_rate(verifier, pairs)
    return {
        f"One head rolled by {degrees} degrees": {"TAR": rate, "relative TAR": rate / (rates[0] or 1)}
        for degrees, rate in rates.items()
    }


def compose_wall_scene(portrait: Path, subject: Path, layout: tuple) -> np.ndarray:
    scene = np.full((*WALL_SIZE[::-1], 3), WALL_COLOR, np.uint8)
    for path, (center, side, degrees) in zip((portrait, subject), layout, strict=True):
        image = cv2.resize(read_image(path), (side, side), interpolation=cv2.INTER_AREA)
        transform = cv2.getRotationMatrix2D((side / 2, side / 2), -degrees, 1)
        transform[:, 2] += np.subtract(center, side / 2) + rng.uniform(-10, 10, 2)
        cv2.warpAffine(image, transform, WALL_SIZE, scene, borderMode=cv2.BORDER_TRANSPARENT)
    return scene


def measure_wall_portrait(verifier: Verifier, identities: Identities) -> Entries:
    """Return, per layout, the rate of accepted pairs of different subjects who stand before the same portrait."""
    portrait, *subjects = (paths[0] for paths in identities[: SCENE_COUNT + 1])
    entries: Entries = {}
    for name, layout in WALL_LAYOUTS.items():
        scenes = [compose_wall_scene(portrait, subject, layout) for subject in subjects]
        entries[f"Wall portrait, {name}"] = {"FAR": measure_accept_rate(verifier, itertools.combinations(scenes, 2))}
    return entries


def measure_group_images(verifier: Verifier, identities: Identities) -> Metrics:
    """Return the any-face rates of single images against grids of other images, with and without their identity."""
    groups = list(itertools.batched(identities, GROUP_COLUMNS * GROUP_ROWS, strict=False))[:-1]
    pairs: dict[bool, list[tuple]] = {True: [], False: []}
    for group in groups:
        tiles = np.array([read_image(paths[1]) for paths in group])
        scene = np.vstack([np.hstack(list(row)) for row in np.split(tiles, GROUP_ROWS)])
        for paths in identities:
            pairs[paths in group].append((paths[0], scene))
    results = verifier.try_pairs(pairs[True] + pairs[False], any_face=True)
    genuine, impostor = np.split(np.array(list(map(is_match, results))), [len(pairs[True])])
    return {"FAR": impostor.mean(), "TAR": genuine.mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--verifier", type=Path, help="a model directory (default: the packaged model)")
    add("--lfw", type=Path, required=True, help="the directory with one subdirectory per identity")
    add("--cfp", type=Path, required=True, help="the directory that contains Data/Images")
    add("--orl", type=Path, required=True, help="the directory that contains s1 to s40")
    add("--held-out", type=Path, nargs=2, metavar=("CELEBA", "LIST"), help="CelebA, and its held-out identities")
    add("--identities", type=int, default=500, help="of LFW and of CFP, with two images each (default: %(default)s)")
    add("--edited-identities", type=int, default=300, help="of LFW, per edit (default: %(default)s)")
    add("--out", type=Path, default="results/robustness.json")
    args = parser.parse_args()
    verifier = Verifier.load(args.verifier)
    lfw = sample_identities(args.lfw.glob("*/"), args.identities, 2)
    data_sets = {
        "LFW": lfw,
        "CFP frontal": sample_identities(args.cfp.glob("Data/Images/*/frontal"), args.identities, 2),
        "CFP profile": sample_identities(args.cfp.glob("Data/Images/*/profile"), args.identities, 2),
        "ORL": sample_identities(args.orl.glob("s*/"), 40, 10),
    }
    entries: Entries = {name: measure_identities(verifier, identities) for name, identities in data_sets.items()}
    if args.held_out:
        entries["Held-out CelebA"] = measure_held_out(verifier, *args.held_out)
    edited = lfw[: args.edited_identities]
    entries |= {f"LFW, {name}": measure_identities(verifier, edited, edit) for name, edit in EDITS.items()}
    scenes = measure_roll(verifier, edited) | measure_wall_portrait(verifier, lfw)
    scenes["Any face in a group of six"] = measure_group_images(verifier, edited)
    settings = {"model_id": verifier.model.model_id, "far": verifier.model.far}
    tables = {"robustness": entries, "scenes": scenes}
    write_results(args.out, {name: create_result(table, ["torch"], **settings) for name, table in tables.items()})
    print(f"wrote {args.out}")


if __name__ == "__main__":
    with exit_on_error("benchmarks/robustness.py", InputError):
        main()
