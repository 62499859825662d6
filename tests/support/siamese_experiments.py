"""Synthetic data sets for the Siamese experiments, and helpers that run them."""

import re
from dataclasses import replace
from pathlib import Path

from faceverify.backends import Backend
from faceverify.evaluation.scores import load_scores
from faceverify.experiments.benchmarks import read_benchmark
from faceverify.experiments.config import SIAMESE_MINUTE, SIAMESE_VARIANTS
from faceverify.experiments.runner import run_plans
from faceverify.experiments.siamese import faces
from faceverify.experiments.siamese.plan import create_plans
from faceverify.models.siamese_config import EncoderShape
from support.image_datasets import write_random_image

RECORDED_RESULTS = Path(__file__).parents[2] / "results/siamese/small"
ENGINE = Backend()
LIMITS = {name: 2 for name in SIAMESE_VARIANTS if "dinov2" not in name and name not in ("k5", "k12", "k15")}
LABEL_FREE_NAMES = {name for name in LIMITS if not re.search("true|baseline", name)}
SCALE = replace(SIAMESE_MINUTE, shape=EncoderShape(0.125, 16, 16), max_faces=40, iterations={"val": LIMITS})


def write_datasets(data_root):
    """Write synthetic CelebA and LFW data sets under `data_root`, and return it.

    The images of one identity are the same pattern at several sizes, so identities are separable.
    """
    identity_lines, pair_lines = [], ["2 4"]
    for identity in range(20):
        for index in range(4):
            name = f"{(162_771 if identity >= 8 else 1) + 4 * identity + index:06d}.jpg"
            write_random_image(data_root / "celeba/img_align_celeba" / name, seed=identity, size=(40 + index, 50))
            identity_lines.append(f"{name} {identity}")
    (data_root / "celeba/identity_CelebA.txt").write_text("\n".join(identity_lines))
    for fold in (range(4), range(4, 8)):
        pair_lines += [f"P{identity} 1 2" for identity in fold] + [
            f"P{identity} 1 P{identity ^ 1} 2" for identity in fold
        ]
        for identity in fold:
            for index in (1, 2):
                path = data_root / f"lfw/lfw/P{identity}/P{identity}_000{index}.jpg"
                write_random_image(path, seed=100 + identity, size=(40 + index, 50))
    (data_root / "lfw/pairs.txt").write_text("\n".join(pair_lines))
    return data_root


def create_datasets(data_root, work_directory=None, scale=SCALE, exclude=()):
    lfw = read_benchmark("lfw", data_root / "lfw")
    excluded_paths = tuple(data_root / name for name in exclude)
    return faces.Datasets(scale, data_root / "celeba", lfw, excluded_paths, work_directory or data_root / "work")


def create_scale(**limits):
    return replace(SCALE, iterations={"val": limits})


def run_experiments(datasets, directory, **options):
    run_plans(create_plans(datasets, ENGINE, directory, **options), datasets.work_directory)


def list_pending_variants(datasets, directory):
    return [
        plan.steps[-1].prefix.name.removesuffix("-seed0")
        for plan in create_plans(datasets, ENGINE, directory)
        if plan.steps
    ]


def crop_face_set(face_set):
    face_set.step.run()
    return face_set.load_store()


def read_scores(directory, name):
    return load_scores(directory / f"val_{name}.npz")[0].score
