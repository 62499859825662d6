"""Synthetic demo data: a training set with one directory per identity, and a disjoint test set in CFP's layout."""

from itertools import product
from pathlib import Path

import numpy as np

from caffe.system.atomic_write import atomic_path
from faceverify.datasets.demo.dataset import TEST, TRAIN, DemoDataset, write_jpeg
from faceverify.datasets.demo.rendering import render_face, sample_face_parameters
from faceverify.datasets.pair_sets.cfp import CFP_ROOT

# Few identities with many images each shorten the loss plateau at the start of training.
TRAIN_IDENTITY_COUNT, IMAGES_PER_IDENTITY = 60, 80
FOLD_COUNT, IDENTITIES_PER_FOLD = 10, 15
PAIRS_PER_CLASS = 350  # in a fold, as in CFP
VIEWS = {"F": ("frontal", 10), "P": ("profile", 4)}  # CFP's directory name and image count per identity
PROFILE_FRACTION = 0.4  # of the training images
NOTICE = "SYNTHETIC faces: generated cartoons, not real people. Scores on them do not apply to real images or to CFP."


def generate_synthetic_dataset(directory: Path, rng: np.random.Generator) -> DemoDataset:
    """Render the training and test sets into `directory` atomically, and return their description."""
    test_identity_count = FOLD_COUNT * IDENTITIES_PER_FOLD
    with atomic_path(directory) as staging_directory:
        _write_training_images(staging_directory / TRAIN, rng)
        _write_test_images(staging_directory / TEST, test_identity_count, rng)
        _write_folds(staging_directory / TEST / "Protocol" / "Split", rng)
        (staging_directory / "README.txt").write_text(NOTICE + "\n", encoding="utf-8")
    train_counts = TRAIN_IDENTITY_COUNT, TRAIN_IDENTITY_COUNT * IMAGES_PER_IDENTITY
    test_counts = test_identity_count, test_identity_count * sum(count for _, count in VIEWS.values())
    return DemoDataset(directory, *train_counts, *test_counts, has_cfp_layout=True, notes=[NOTICE])


def _write_training_images(directory: Path, rng: np.random.Generator) -> None:
    for identity in range(1, TRAIN_IDENTITY_COUNT + 1):
        face = sample_face_parameters(rng)
        for index in range(IMAGES_PER_IDENTITY):
            image = render_face(face, index < PROFILE_FRACTION * IMAGES_PER_IDENTITY, rng)
            write_jpeg(directory / f"synthetic_{identity:03d}" / f"{index + 1:02d}.jpg", image)


def _write_test_images(directory: Path, identity_count: int, rng: np.random.Generator) -> None:
    faces = [sample_face_parameters(rng) for _ in range(identity_count)]
    (directory / "Protocol").mkdir(parents=True)
    for view, (view_name, image_count) in VIEWS.items():
        rows: list[str] = []
        for (identity, face), number in product(enumerate(faces, 1), range(1, image_count + 1)):
            path = f"{CFP_ROOT}{identity:03d}/{view_name}/{number:02d}.jpg"
            write_jpeg(directory / path, render_face(face, view == "P", rng))
            rows.append(f"{len(rows) + 1} ../{path}\n")
        (directory / "Protocol" / f"Pair_list_{view}.txt").write_text("".join(rows), encoding="utf-8")


def _write_folds(directory: Path, rng: np.random.Generator) -> None:
    """Write identity-disjoint folds of pairs, sampled with `rng`, to `directory`.

    A pair is two image numbers from the `Pair_list` files, which list the images in identity order.
    """
    for protocol, fold in product(("FF", "FP"), range(FOLD_COUNT)):
        identities = range(fold * IDENTITIES_PER_FOLD, (fold + 1) * IDENTITIES_PER_FOLD)
        first_images, second_images = (
            [(identity, identity * image_count + index + 1) for identity in identities for index in range(image_count)]
            for _, image_count in map(VIEWS.__getitem__, protocol)
        )
        rows: dict[str, list[str]] = {"same": [], "diff": []}
        for (first_identity, first), (second_identity, second) in product(first_images, second_images):
            if protocol == "FP" or first < second:
                rows["same" if first_identity == second_identity else "diff"].append(f"{first},{second}\n")
        fold_directory = directory / protocol / f"{fold + 1:02d}"
        fold_directory.mkdir(parents=True)
        for label, candidates in rows.items():
            sample = rng.choice(candidates, PAIRS_PER_CLASS, replace=False)
            (fold_directory / f"{label}.txt").write_text("".join(sample), encoding="utf-8")
