"""The experiment runner: it estimates the cost of the pending steps, runs them, and writes the results."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from caffe.system.atomic_write import create_writable_directory
from caffe.system.runtime import resolve_device, resolve_precision
from faceverify.backends import Backend, feature_extractor
from faceverify.preprocessing import transforms
from faceverify.report.text_tables import format_aligned_table
from faceverify.storage.hashing import hash_constants, save_file_hashes
from faceverify.storage.output_directory import lock_directory
from faceverify.storage.step_cache import Step

logger = logging.getLogger(__name__)

FILE_HASHES_FILE = ".file-hashes.json"
DEPLOY_FILE, WEIGHTS_FILE, LOG_FILE = "deploy.prototxt", "weights.caffemodel", "train.log"  # of a training step
STAGES = {"faces": "crop", "nets": "train", "features": "extract", "scores": "score"}  # by step parent directory


@dataclass(frozen=True)
class Plan:
    """Steps in execution order, and the function that then writes their results into `results_directory`.

    Plans may share steps. Those with the same `title` are reported together.
    """

    title: str
    steps: list[Step]
    results_directory: Path
    write_results: Callable[[], None]


def list_required_steps(step: Step) -> list[Step]:
    """Return the transitive prerequisites of `step` in execution order, followed by `step`."""
    prerequisites = (*step.input_steps, *step.preceding_steps)
    return [*(required for prerequisite in prerequisites for required in list_required_steps(prerequisite)), step]


def get_extraction_dependencies(backend: Backend) -> list[str]:
    """Return the cache dependencies of feature extraction: the precision of `backend`, and a hash of the constants."""
    precision = "float32" if backend.bvlc else resolve_precision("auto", resolve_device(backend.gpu))
    return [precision, hash_constants(feature_extractor, transforms)]


def format_cost_table(plans: Sequence[Plan], work_directory: Path) -> str:
    """Return a table of the pending steps of `plans`, with their estimated time and size, by title and stage.

    The text ends with the free disk space of `work_directory`.
    """
    stages = defaultdict[str, dict[Path, Step]](dict)
    for plan in plans:
        for step in sorted(plan.steps, key=lambda step: list(STAGES).index(step.prefix.parent.name)):
            stages[f"{plan.title}: {STAGES[step.prefix.parent.name]}"][step.directory] = step
    stages["Total"] = {directory: step for steps in stages.values() for directory, step in steps.items()}
    pending_costs = {directory: step.cost for directory, step in stages["Total"].items() if step.is_pending()}
    rows = [["", "Pending steps", "CPU time", "Disk"]]
    for title, steps in stages.items():
        costs = [pending_costs[directory] for directory in steps if directory in pending_costs]
        duration = _format_duration(sum(cost.seconds for cost in costs))
        gigabytes = sum(cost.disk_bytes for cost in costs) / 1e9
        rows.append([title, f"{len(costs)} of {len(steps)}", duration, f"{gigabytes:,.2f} GB"])
    existing_directory = next(filter(Path.exists, (work_directory, *work_directory.absolute().parents)))
    free_gigabytes = shutil.disk_usage(existing_directory).free / 1e9
    return (
        f"{format_aligned_table(rows)}\n\n"
        "Times are estimates for one recent core with bfloat16; more cores or a GPU reduce them.\n"
        f"Sizes exclude snapshots. The disk of {work_directory} has {free_gigabytes:,.0f} GB free."
    )


def run_plans(plans: Sequence[Plan], work_directory: Path) -> None:
    """Run the pending steps of every plan, and write its results.

    Parameters
    ----------
    plans : sequence of Plan
    work_directory : Path
        The root of the step directories. It is locked during the run.

    Raises
    ------
    InputError
        If another process has locked `work_directory`, or a step rejects its input.
    """
    for directory in dict.fromkeys([work_directory, *(plan.results_directory for plan in plans)]):
        create_writable_directory(directory)
    step_count = len({step.directory for plan in plans for step in plan.steps})
    visited_directories = set()
    with lock_directory(work_directory, "reproduce"):
        save_file_hashes(work_directory / FILE_HASHES_FILE)
        for plan in plans:
            for step in plan.steps:
                if step.directory in visited_directories:
                    continue
                visited_directories.add(step.directory)
                if not step.is_done():
                    stage = STAGES[step.prefix.parent.name].capitalize()
                    logger.info(f"[{len(visited_directories)}/{step_count}] {stage}: {step.prefix.name}")
                    step.run()
            plan.write_results()


def _format_duration(seconds: float) -> str:
    units = (("days", 86_400), ("h", 3600), ("min", 60))
    return next((f"{seconds / size:,.0f} {unit}" for unit, size in units if seconds >= 2 * size), f"{seconds:.0f} s")
