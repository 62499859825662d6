"""The resumable steps of `faceverify train_detector`: labelling, sampling, boosting and threshold selection."""

import logging
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from faceverify.detection.boxes import compute_max_iou
from faceverify.detection.npd.cascade import Cascade
from faceverify.detection.npd.detector import MIN_FACE_FRACTION, NPDDetector, hash_detector_constants
from faceverify.detection.npd.formats import deserialize_cascade, serialize_cascade
from faceverify.detection.npd.grouping import group_windows
from faceverify.detection.npd.scan import scan_image
from faceverify.detector_training.npd import augmentation, boosting, sampling, trees
from faceverify.detector_training.npd.sampling import LabelledPortrait, PatchSampler, label_portrait
from faceverify.errors import InputError
from faceverify.storage.features import save_arrays
from faceverify.storage.hashing import compute_cache_key, hash_constants, hash_files

MIN_PORTRAIT_COUNT = 10
HELD_OUT_FRACTION = 1 / 10
VIEWS_PER_TASK = 50  # each task has its own generator, so the result is independent of the thread count
TASKS_PER_ROUND = 16
REFILL_FRACTION = 0.9  # of `TrainingConfig.negative_count`; mining continues below this
CHECKPOINT_INTERVAL = 10  # trees

logger = logging.getLogger(__name__)


class RandomStream(IntEnum):
    """Independent random streams under one seed."""

    SPLIT, POSITIVES, HELD_OUT, NEGATIVES, TREE, MIN_SCORE = range(6)


@dataclass(frozen=True)
class TrainingConfig:
    tree_count: int
    depth: int
    positive_count: int
    negative_count: int
    view_count: int  # the maximum that is mined for negatives before each tree
    seed: int

    def create_rng(self, *stream_keys: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream_keys])


def train_cascade(
    portraits: list[Path], backgrounds: list[Path], teacher: NPDDetector, config: TrainingConfig, work_directory: Path
) -> Cascade:
    """Train a cascade on the faces that another cascade detects.

    Parameters
    ----------
    portraits, backgrounds : list of Path
        Images with faces, and images without any.
    teacher : NPDDetector
        Its cascade labels `portraits` and sets the template side. Training uses its thread count, which does not affect
        the result.
    config : TrainingConfig
    work_directory : Path
        An existing directory for the labels and checkpoints, from which a later call resumes.

    Returns
    -------
    Cascade
        With the standard framing and a selected `min_score`.

    Raises
    ------
    InputError
        If an image or checkpoint is corrupt, too few portraits are labelled, or the checkpoint has too many trees.
    """
    executor = ThreadPoolExecutor(teacher.threads)
    try:
        teacher_arrays = [array.tolist() for array in serialize_cascade(teacher.cascade).values()]
        label_key = _compute_fingerprint(portraits, teacher_arrays)
        labelled = _label_portraits(portraits, teacher.cascade, work_directory / f"labels-{label_key}.npz", executor)
        order = config.create_rng(RandomStream.SPLIT).permutation(len(labelled))
        held_out_sampler, sampler = (
            PatchSampler([labelled[index] for index in indices], backgrounds, teacher.cascade)
            for indices in np.split(order, [round(HELD_OUT_FRACTION * len(order))])
        )
        state_key = _compute_fingerprint(backgrounds, label_key, repr(replace(config, tree_count=0)))
        cascade = _run_boosting(sampler, held_out_sampler, config, work_directory / f"state-{state_key}.npz", executor)
        return replace(cascade, min_score=_select_min_score(cascade, held_out_sampler, config))
    finally:
        executor.shutdown(cancel_futures=True)


def _select_min_score(cascade: Cascade, sampler: PatchSampler, config: TrainingConfig) -> float:
    """Return the score threshold of `cascade` that minimises false negatives plus false positives.

    The errors are counted on `config.view_count` views from `sampler`.
    """
    rng = config.create_rng(RandomStream.MIN_SCORE)
    true_scores: list[float] = []
    false_scores: list[float] = []
    for _ in range(config.view_count):
        view, squares = sampler.sample_view(rng)
        faces = cascade.framed(group_windows(scan_image(cascade, view, MIN_FACE_FRACTION * min(view.shape))))
        is_match = compute_max_iou(faces, squares) >= 0.5
        true_scores.extend(faces[is_match, 3])
        false_scores.extend(faces[~is_match, 3])
    scores = np.unique([0.0, *true_scores, *false_scores])
    thresholds = np.append(0, (scores[:-1] + scores[1:]) / 2)
    errors = np.searchsorted(np.sort(true_scores), thresholds) - np.searchsorted(np.sort(false_scores), thresholds)
    return round(float(thresholds[np.argmin(errors)]), 2)


def _label_portraits(
    portraits: Sequence[Path], teacher: Cascade, cache_path: Path, executor: Executor
) -> list[LabelledPortrait]:
    if not cache_path.exists():
        results = executor.map(partial(label_portrait, teacher=teacher), portraits)
        labels = list(tqdm(results, "Labelling", len(portraits), disable=None))
        save_arrays(cache_path, faces=np.concatenate(labels), counts=[len(faces) for faces in labels])
    arrays = _load_arrays(cache_path)
    labels = np.split(arrays["faces"], np.cumsum(arrays["counts"])[:-1])
    labelled = [(path, faces) for path, faces in zip(portraits, labels, strict=True) if len(faces)]
    summary = f"the teacher detected a face in {len(labelled):,} of {len(portraits):,} portraits"
    if len(labelled) < MIN_PORTRAIT_COUNT:
        raise InputError(f"{summary}; training needs at least {MIN_PORTRAIT_COUNT}")
    logger.info(summary)
    return labelled


def _run_boosting(
    sampler: PatchSampler, held_out_sampler: PatchSampler, config: TrainingConfig, state_path: Path, executor: Executor
) -> Cascade:
    def sample_patches(sample_batch: Callable[..., np.ndarray], view_count: int, stream: Sequence[int]) -> np.ndarray:
        def run_task(start_index: int) -> np.ndarray:
            return sample_batch(min(VIEWS_PER_TASK, view_count - start_index), config.create_rng(*stream, start_index))

        return np.concatenate(list(executor.map(run_task, range(0, view_count, VIEWS_PER_TASK))))

    state = _load_arrays(state_path) if state_path.exists() else None
    cascade = deserialize_cascade(state) if state else boosting.create_empty_cascade(sampler.teacher.side)
    if len(cascade) > config.tree_count:
        reason = f"{state_path} already has {len(cascade)} trees, but --trees is {config.tree_count}"
        raise InputError(f"{reason}; increase --trees, or delete the file")
    if len(cascade) == config.tree_count:
        return cascade
    logger.info(f"sampling {config.positive_count:,} face windows")
    positives = sample_patches(sampler.sample_positives, config.positive_count, [RandomStream.POSITIVES])
    held_out_count = max(VIEWS_PER_TASK, round(HELD_OUT_FRACTION * config.positive_count))
    held_out = sample_patches(held_out_sampler.sample_positives, held_out_count, [RandomStream.HELD_OUT])
    booster = boosting.Booster(cascade, positives, held_out, config.negative_count)
    if state:
        booster.add_negatives(state["negatives"])
        logger.info(f"resuming after tree {len(cascade)}")
    for tree in range(len(cascade) + 1, config.tree_count + 1):
        view_count = mined_count = 0
        while view_count < config.view_count and booster.negative_count < REFILL_FRACTION * config.negative_count:
            round_size = min(VIEWS_PER_TASK * TASKS_PER_ROUND, config.view_count - view_count)
            stream = [RandomStream.NEGATIVES, tree, view_count]
            negatives = sample_patches(partial(sampler.mine_negatives, booster.cascade), round_size, stream)
            booster.add_negatives(negatives)
            view_count += round_size
            mined_count += len(negatives)
        if not (negative_count := booster.negative_count):
            logger.info(f"stopping at {tree - 1} trees: no false positive remains in {view_count:,} views")
            break
        booster.add_tree(config.depth, config.create_rng(RandomStream.TREE, tree))
        negative_summary = f"{negative_count:,} negatives ({mined_count:,} mined from {view_count:,} views)"
        logger.info(f"tree {tree}: {negative_summary}; recall {booster.recall:.1%} on held-out face windows")
        if tree % CHECKPOINT_INTERVAL == 0 or tree == config.tree_count:
            save_arrays(state_path, **serialize_cascade(booster.cascade), negatives=booster.negatives)
    return booster.cascade


def _compute_fingerprint(image_paths: Sequence[Path], *settings: object) -> str:
    """Return the cache key of a step from its images, its `settings` and the constants of the training code."""
    constants = [HELD_OUT_FRACTION, VIEWS_PER_TASK, TASKS_PER_ROUND, REFILL_FRACTION]  # those that affect the result
    code_hashes = [hash_constants(augmentation, boosting, sampling, trees), hash_detector_constants()]
    return compute_cache_key(hash_files(image_paths), constants, code_hashes, settings)[:12]


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            return dict(np.load(file))
    except zipfile.BadZipFile, ValueError, EOFError:
        raise InputError(f"{path} is corrupt; delete it to repeat that step of the training") from None
