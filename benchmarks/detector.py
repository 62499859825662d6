"""Compare the packaged NPD cascade with published ones, and write results/detector.json."""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from caffe.errors import exit_on_error
from faceverify.config import SHIPPED_CASCADE
from faceverify.detection import MainFace, NPDDetector
from faceverify.detection.boxes import compute_max_iou
from faceverify.detector_training.npd.sampling import list_image_paths
from faceverify.errors import InputError
from faceverify.images import read_image
from faceverify.performance.results import create_result, write_results
from faceverify.performance.suite import Entries
from faceverify.storage.hashing import compute_sha256
from faceverify.storage.text_rows import read_rows

CELEBA_FACE_BOX = np.array([39, 81, 101])  # CelebA is aligned; this is the 620-tree model's median box in partition 0
SCENE_SIZE = np.array([640, 480])
SAMPLE_SIZE = 500
TIMED_IMAGE_COUNT = 100
TIMING_REPEATS = 5

type Detectors = dict[str, NPDDetector]


def list_held_out_images(celeba_directory: Path) -> list[Path]:
    """Return one image path per identity of the validation partition in `celeba_directory`.

    Identities that also occur in the training partition are excluded.
    """
    identities = dict(row.words for row in read_rows(celeba_directory / "identity_CelebA.txt"))
    training_paths, validation_paths = (
        list_image_paths(celeba_directory / "img_align_celeba", celeba_directory / "list_eval_partition.txt", index)
        for index in (0, 1)
    )
    training_identities = {identities[path.name] for path in training_paths}
    path_by_identity = {identities[path.name]: path for path in validation_paths}
    return [path for identity, path in path_by_identity.items() if identity not in training_identities]


def generate_scenes(face_paths: list[Path], background_paths: list[Path]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield an image and its face box for each of `face_paths`.

    Each face image is pasted at a random scale and position on one of `background_paths`, which contain no faces.
    """
    rng = np.random.default_rng(0)
    canvases = [
        cv2.resize(read_image(path), SCENE_SIZE.tolist(), interpolation=cv2.INTER_AREA) for path in background_paths
    ]
    for index, path in enumerate(face_paths):
        scale = np.exp(rng.uniform(np.log(0.6), np.log(2.1)))
        interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
        image = cv2.resize(read_image(path), None, fx=scale, fy=scale, interpolation=interpolation)
        x, y = rng.integers(SCENE_SIZE - image.shape[1::-1] + 1)
        scene = canvases[index % len(canvases)].copy()
        scene[y : y + image.shape[0], x : x + image.shape[1]] = image
        yield scene, CELEBA_FACE_BOX * scale + [x, y, 0]


def score_scene(detector: NPDDetector, scene: np.ndarray, true_box: np.ndarray) -> tuple[bool, int]:
    """Return whether `detector` finds `true_box` in `scene` with an IoU of at least 0.5, and its other box count."""
    faces = np.array(detector.detect(scene), float).reshape(-1, 5)[:, [0, 1, 2, 4]]
    is_detected = bool(np.any(compute_max_iou(detector.cascade.framed(faces), true_box[None]) >= 0.5))
    return is_detected, len(faces) - is_detected


def score_main_face(detector: NPDDetector, path: Path, is_correct: Callable[..., bool]) -> tuple[bool, int]:
    """Return whether the main face that `detector` finds at `path` satisfies `is_correct`, and its other box count."""
    image = read_image(path)
    face = detector.main_face(image)
    is_detected = face is not None and is_correct(face, image.shape[1], image.shape[0])
    return is_detected, (face.faces_found if face else 0) - is_detected


def is_central(face: MainFace, width: int, height: int) -> bool:
    return max(abs(face.x + (face.side - width) / 2), abs(face.y + (face.side - height) / 2)) <= 35


def is_large_face(face: MainFace, width: int, height: int) -> bool:
    is_center_inside = 0 < face.x + face.side / 2 < width and 0 < face.y + face.side / 2 < height
    return is_center_inside and face.side >= min(width, height) / 2


def summarize_scores(test_set: str, scores: list[tuple[bool, int]]) -> dict[str, float]:
    detection_rate, box_count = np.mean(scores, axis=0).round(4).tolist()
    metrics = {"images": len(scores), "detection rate": detection_rate, "other boxes per image": box_count}
    return {f"{test_set} {metric}": value for metric, value in metrics.items()}


def time_detectors(detectors: Detectors, paths: list[Path], min_face: int | None) -> dict[str, float]:
    """Return the single-thread CPU time in ms per image of each of `detectors`, on a sample of `paths`.

    `min_face` is the minimum face size in pixels. Each time is the minimum over TIMING_REPEATS interleaved passes.
    """
    images = [read_image(path) for path in select_spaced_items(paths, TIMED_IMAGE_COUNT)]
    min_times = dict.fromkeys(detectors, np.inf)
    for _, name in itertools.product(range(TIMING_REPEATS), detectors):
        detector = NPDDetector(detectors[name].cascade, min_face=min_face, threads=1)
        start_time = time.process_time()
        for image in images:
            detector.detect(image)
        min_times[name] = min(min_times[name], round(1000 * (time.process_time() - start_time) / len(images), 3))
    return min_times


def select_spaced_items(paths: list[Path], max_count: int) -> list[Path]:
    return paths[:: max(1, len(paths) // max_count)][:max_count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "celeba", "lfw", "cfp":
        parser.add_argument(f"--{name}", type=Path, required=True, metavar="DIR")
    parser.add_argument("--backgrounds", type=Path, required=True, metavar="DIR", help="not used in training")
    parser.add_argument("--cascades", type=Path, nargs="*", default=[], metavar="FILE", help="cascades to compare")
    parser.add_argument("--out", type=Path, default=Path("results/detector.json"), metavar="FILE")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    cascade_paths = {"shipped": SHIPPED_CASCADE} | {path.name: path for path in args.cascades}
    detectors = {name: NPDDetector(path, threads=1) for name, path in cascade_paths.items()}
    lfw, cfp, background_paths = map(list_image_paths, [args.lfw, args.cfp, args.backgrounds])
    frontal, profile = ([path for path in cfp if path.parent.name == pose] for pose in ("frontal", "profile"))
    face_paths = list_held_out_images(args.celeba)
    test_sets = {"LFW": lfw, "CFP frontal": frontal, "CFP profile": profile}
    entries: Entries = {}
    for name, detector in detectors.items():
        scores = [score_scene(detector, *scene) for scene in generate_scenes(face_paths, background_paths)]
        entries[name] = summarize_scores("CelebA", scores)
        for test_set, paths in test_sets.items():
            is_correct = is_central if test_set == "LFW" else is_large_face
            scores = [score_main_face(detector, path, is_correct) for path in select_spaced_items(paths, SAMPLE_SIZE)]
            entries[name] |= summarize_scores(test_set, scores)
    for metric, min_face in ("CPU ms, faces from 80 pixels", 80), ("CPU ms, default sizes", None):
        for name, milliseconds in time_detectors(detectors, lfw, min_face).items():
            entries[name][metric] = milliseconds
    data = {
        "celeba": f"one image per identity of partition 1, pasted on {len(background_paths)} face-free images",
        "lfw": f"evenly spaced among {len(lfw)} images, of which {TIMED_IMAGE_COUNT} are timed",
        "cfp": f"evenly spaced among {len(frontal)} frontal and {len(profile)} profile images",
    }
    sha256 = {name: compute_sha256(path) for name, path in cascade_paths.items()}
    write_results(args.out, {"detector": create_result(entries, ["numba"], data=data, sha256=sha256)})
    print(f"wrote {args.out}")


if __name__ == "__main__":
    with exit_on_error("benchmarks/detector.py", InputError):
        main()
