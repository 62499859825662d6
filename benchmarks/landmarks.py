"""Compare a landmark model with its teacher, and write results/landmarks.json.

Tune settings on the CelebA metrics only. LFW and CFP are for the final report.
"""

import argparse
import math
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np
import torch

from caffe.errors import exit_on_error
from faceverify.datasets.identities.labels import read_identity_labels
from faceverify.datasets.training_sets.formats import open_dataset
from faceverify.detection.boxes import compute_overlaps
from faceverify.detection.landmarks import LandmarkDetector, LandmarkFace
from faceverify.detection.landmarks.faces import create_transform
from faceverify.detector_training.landmarks.dataset import compute_eye_ratio
from faceverify.errors import InputError
from faceverify.images import list_images, read_image
from faceverify.performance.results import create_result, write_results
from faceverify.preprocessing import alignment

ROLL_DEGREES = (0, 30, 90, 180)
CFP_POSES = ("frontal", "profile")
PROFILE_FRACTION = 0.02  # of the held-out images, by the teacher's eye ratio
MIN_MATCH_OVERLAP = 0.5
ROTATION_FILL_COLOR = (0, 0, 0)

type Sample = tuple[np.ndarray, list[LandmarkFace]]  # an image and the teacher's faces, with the main face first


def select_spaced_items[T](items: list[T], max_count: int) -> list[T]:
    count = min(len(items), max_count)
    return [items[index * len(items) // count] for index in range(count)]


def label_images(teacher: LandmarkDetector, images: Iterable[np.ndarray]) -> Iterator[Sample]:
    for image in images:
        faces = teacher.detect(image)
        main_face, _ = teacher.find_main_face(image)
        yield image, sorted(faces, key=lambda face: main_face is None or face.box != main_face.box)


def read_held_out_images(celeba_directory: Path, identity_list: Path) -> Iterator[np.ndarray]:
    source = open_dataset(celeba_directory)
    identities = set(read_identity_labels(identity_list))
    for index, identity_index in enumerate(source.identity_indices):
        if source.identity_labels[identity_index] in identities:
            yield source.load_image(index).pixels


def rotate_sample(sample: Sample, degrees: float) -> Sample:
    image, faces = sample
    canvas_size = max(image.shape)
    image_center = (np.array(image.shape[1::-1]) - 1) / 2
    transform = create_transform(image_center, np.full(2, (canvas_size - 1) / 2), 1, math.radians(degrees))
    rotated = alignment.warp_image(image, transform, (canvas_size, canvas_size), ROTATION_FILL_COLOR)
    return rotated, [face.apply_transform(transform) for face in faces]


def crop_sample(sample: Sample) -> Sample:
    """Return `sample` cropped to the box of its main face, with a margin of 5% on each side."""
    image, (face, *_) = sample
    start = np.maximum(0, face.center - 0.55 * np.array(face.box[2:])).astype(int)
    stop = (face.center + 0.55 * np.array(face.box[2:])).astype(int)
    return image[start[1] : stop[1], start[0] : stop[0]], [face.apply_transform(np.column_stack([np.eye(2), -start]))]


def compute_landmark_error(face: LandmarkFace, reference: LandmarkFace) -> float:
    """Return the mean distance between the landmarks of `face` and `reference`, in pixels of the 112x112 template."""
    scale = math.hypot(
        *alignment.estimate_similarity_transform(reference.landmarks, alignment.TEMPLATE_LANDMARKS)[0, :2]
    )
    return scale * float(np.linalg.norm(face.landmarks - reference.landmarks, axis=1).mean())


def measure_detector(detector: LandmarkDetector, samples: Iterable[Sample]) -> dict[str, float | None]:
    """Return the detection rate, false box rate, landmark errors and CPU time of `detector` on `samples`.

    An image counts as detected if a box matches the teacher's main face or, if the teacher found none, if there is any
    box.
    """
    image_count = detected_count = false_box_count = 0
    errors, cpu_seconds = [], []
    for image, references in samples:
        start_time = time.process_time()
        faces = detector.detect(image)
        cpu_seconds.append(time.process_time() - start_time)
        image_count += 1
        if not references:
            detected_count += bool(faces)
            false_box_count += len(faces[1:])
            continue
        false_box_count += sum(not any(is_match(face, other) for other in references) for face in faces)
        if matches := [face for face in faces if is_match(face, references[0])]:
            detected_count += 1
            errors.append(compute_landmark_error(matches[0], references[0]))
    return {
        "images": image_count,
        "detection rate": round(detected_count / image_count, 4),
        "false boxes per image": round(false_box_count / image_count, 4),
        "median landmark error": round(float(np.median(errors)), 2) if errors else None,
        "p95 landmark error": round(float(np.percentile(errors, 95)), 2) if errors else None,
        "median CPU time, ms": round(1000 * float(np.median(cpu_seconds)), 2),
    }


def is_match(face: LandmarkFace, reference: LandmarkFace) -> bool:
    overlap = compute_overlaps(np.array([face.box]), np.array([reference.box])).item()
    return overlap >= MIN_MATCH_OVERLAP and 2 / 3 < face.size / reference.size < 3 / 2


def generate_test_sets(args: argparse.Namespace, teacher: LandmarkDetector) -> Iterator[tuple[str, list[Sample]]]:
    if args.celeba:
        images = select_spaced_items(list(read_held_out_images(args.celeba, args.held_out)), 10 * args.max_images)
        labeled_samples = [sample for sample in label_images(teacher, images) if sample[1]]
        samples = select_spaced_items(labeled_samples, args.max_images)
        for degrees in ROLL_DEGREES:
            rotated_samples = [rotate_sample(sample, degrees) if degrees else sample for sample in samples]
            yield f"celeba_roll_{degrees}", rotated_samples
        yield "celeba_tight_crop", list(map(crop_sample, samples))
        labeled_samples.sort(key=lambda sample: compute_eye_ratio(sample[1][0]))
        profiles = labeled_samples[: math.ceil(PROFILE_FRACTION * len(labeled_samples))]
        yield "celeba_profile", profiles
        yield "celeba_profile_tight_crop", list(map(crop_sample, profiles))
    for name, directory, pose in (("lfw", args.lfw, ""), *((f"cfp_{pose}", args.cfp, pose) for pose in CFP_POSES)):
        if directory:
            paths = [directory / path for path in list_images(directory) if not pose or f"/{pose}/" in path]
            yield name, list(label_images(teacher, map(read_image, select_spaced_items(paths, args.max_images))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", type=Path, required=True, metavar="FILE", help="a YuNet ONNX file")
    parser.add_argument("--model", type=Path, metavar="PATH", help="default: the packaged model")
    for name in ("celeba", "lfw", "cfp"):
        parser.add_argument(f"--{name}", type=Path, metavar="DIR")
    parser.add_argument("--held-out", type=Path, metavar="FILE", help="CelebA identities that training excluded")
    parser.add_argument("--max-images", type=int, default=500, metavar="N", help="per test set (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("results/landmarks.json"), metavar="FILE")
    args = parser.parse_args()
    if bool(args.celeba) != bool(args.held_out):
        parser.error("--celeba and --held-out must be specified together")
    if args.max_images < 1:
        parser.error(f"--max-images must be at least 1, not {args.max_images}")
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    teacher, detector = LandmarkDetector(args.teacher), LandmarkDetector(args.model)
    entries = {}
    for name, samples in generate_test_sets(args, teacher):
        entries[name] = measure_detector(detector, samples)
        print(name, entries[name], flush=True)
    error_unit = f"pixels of a {alignment.TEMPLATE_SIZE}-pixel aligned face"
    write_results(args.out, {"landmarks": create_result(entries, ["torch"], landmark_error_unit=error_unit)})


if __name__ == "__main__":
    with exit_on_error("benchmarks/landmarks.py", InputError):
        main()
