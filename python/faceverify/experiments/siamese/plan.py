"""The plans of the Siamese experiments: one per variant and seed, so that every result is saved when it is ready."""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from caffe.system.atomic_write import atomic_files, write_text
from faceverify.backends import Backend
from faceverify.errors import InputError
from faceverify.evaluation.scores import SCORES_FILE
from faceverify.experiments.config import CELEBA_SUBSETS, CLUSTER_NET, SIAMESE_VARIANTS
from faceverify.experiments.runner import Plan, list_required_steps
from faceverify.experiments.siamese.faces import Datasets, hash_face_constants
from faceverify.experiments.siamese.results import get_record_path, read_records
from faceverify.experiments.siamese.scoring import create_scoring_step, hash_scoring_constants
from faceverify.experiments.siamese.steps import VariantJob
from faceverify.experiments.siamese.tables import REPORT_FILES, write_page
from faceverify.siamese import dinov2
from faceverify.storage.hashing import compute_cache_key
from faceverify.storage.output_directory import archive_files
from faceverify.storage.step_cache import Step

logger = logging.getLogger(__name__)


def create_plans(
    datasets: Datasets, backend: Backend, directory: Path, seed_count: int = 1, requested_names: Sequence[str] = ()
) -> list[Plan]:
    """Plan the variants that have no result for the current data and constants, and the tables.

    Parameters
    ----------
    datasets : Datasets
    backend : Backend
    directory : Path
        The results directory of seed 0. Seed N uses its sibling with the suffix `-seedN`.
    seed_count : int
    requested_names : sequence of str
        The variants to run, as VARIANT or SUBSET_VARIANT. By default, all of the scale's.

    Returns
    -------
    list of Plan

    Raises
    ------
    InputError
        If a requested variant is unknown, or a results directory has a result with other settings.
    """
    title = f"Siamese, {datasets.scale.name}"
    keys = _filter_runnable_variants(datasets.scale.select_variants(requested_names), backend)
    data_stamp = hash_table_inputs(datasets)
    plans = []
    for seed in range(seed_count):
        seed_directory = directory.with_name(f"{directory.name}-seed{seed}") if seed else directory
        check_recorded_settings(datasets, seed_directory, seed, backend)
        records = read_records(seed_directory)
        for subset, name in keys:
            job = VariantJob(datasets, subset, name, seed, backend)
            if not _is_current(records.get((subset, name), {}), job, data_stamp):
                step = create_scoring_step(job)
                save_result = partial(_save_result, job, step, data_stamp, seed_directory)
                plans.append(Plan(title, list_required_steps(step), seed_directory, save_result))
        for page_directory in dict.fromkeys([seed_directory, directory]):  # the page of seed 0 pools all seeds
            plans.append(Plan(title, [], page_directory, partial(write_page, page_directory)))
    return plans


def hash_table_inputs(datasets: Datasets) -> str:
    """Return the `data_stamp` of the records for `datasets`: a hash of the data and of the shared constants.

    All results in one table must have the same value.
    """
    data = [datasets.celeba_hash, datasets.lfw.images_hash, datasets.lfw.pairs_hash, datasets.preprocessing.cascade]
    return compute_cache_key(data, hash_face_constants(), hash_scoring_constants())


def _is_current(record: dict[str, Any], job: VariantJob, data_stamp: str) -> bool:
    return (record.get("data_stamp"), record.get("definition")) == (data_stamp, job.definition_hash)


def check_recorded_settings(datasets: Datasets, directory: Path, seed: int, backend: Backend) -> None:
    """Raise InputError if a record in `directory` has other settings than those of `datasets`, `seed` and `backend`."""
    for (subset, name), record in read_records(directory).items():
        if name in datasets.scale.iterations.get(subset, {}):
            expected = VariantJob(datasets, subset, name, seed, backend).settings
            if (actual := record["settings"]) != expected:
                path = get_record_path(directory, subset, name)
                raise InputError(f"{path} has settings {actual}; expected {expected}. Delete it, or use --results")


def _filter_runnable_variants(keys: list[tuple[str, str]], backend: Backend) -> list[tuple[str, str]]:
    if backend.bvlc and any(SIAMESE_VARIANTS[name].net == CLUSTER_NET for _, name in keys):
        logger.info("Skipping the variants that need a cluster net: BVLC Caffe lacks its layers and solver.")
        keys = [(subset, name) for subset, name in keys if SIAMESE_VARIANTS[name].net != CLUSTER_NET]
    if any(SIAMESE_VARIANTS[name].requires_dinov2 for _, name in keys) and not dinov2.is_model_cached():
        logger.info(
            "Skipping the DINOv2 variants: the model is not cached, and reproduce downloads nothing. To download it, "
            "run `pip install '.[dinov2]'` in the repository, and then `faceverify mine_pairs --dinov2` on any images."
        )
        keys = [(subset, name) for subset, name in keys if not SIAMESE_VARIANTS[name].requires_dinov2]
    return keys


def _save_result(job: VariantJob, step: Step, data_stamp: str, directory: Path) -> None:
    provenance = {key: value for key, value in step.record["runs"][-1].items() if key != "cpu_seconds"}
    face_metadata = job.training_faces.load_store().metadata
    del face_metadata["missed"]
    excluded_names = [path.name for path in job.datasets.exclude]
    record = provenance | {
        "summary": job.datasets.scale.summary,
        "settings": job.settings,
        "data_stamp": data_stamp,
        "definition": job.definition_hash,
        "data": {"celeba": CELEBA_SUBSETS[job.subset], "excluded": excluded_names, **face_metadata},
        **step.metadata,
    }
    _archive_outdated_results(directory, job, data_stamp)  # not earlier, so that a failed run moves nothing
    record_path = get_record_path(directory, job.subset, job.name)
    scores_name = record_path.with_suffix(".npz").name
    names = [*REPORT_FILES, scores_name, record_path.name]  # the tables become stale, so they are deleted
    with atomic_files(directory, names) as staging_directory:
        shutil.copyfile(step.directory / SCORES_FILE, staging_directory / scores_name)
        write_text(staging_directory / record_path.name, json.dumps(record, indent=2) + "\n")
    logger.info(f"{record_path}: EER {step.metadata['LFW']['eer']:.2%} on LFW")


def _archive_outdated_results(directory: Path, job: VariantJob, data_stamp: str) -> None:
    """Move the results in `directory` that `data_stamp` or the code of `job`'s seed outdates into a subdirectory."""
    paths = [
        get_record_path(directory, subset, name)
        for (subset, name), record in read_records(directory).items()
        if not _is_current(record, replace(job, subset=subset, name=name), data_stamp)
    ]
    if paths:
        score_paths = filter(Path.exists, (path.with_suffix(".npz") for path in paths))
        archive_directory = archive_files([*paths, *score_paths], directory)
        logger.info(f"Moved {len(paths)} results from other data or constants to {archive_directory}")
