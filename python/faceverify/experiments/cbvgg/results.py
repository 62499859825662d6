"""The measurements in a CB-VGG results directory: run.json, curves.json and scores/."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caffe.system.atomic_write import write_text
from faceverify.backends.training_log import parse_training_log
from faceverify.errors import InputError
from faceverify.evaluation.scores import Scores, load_scores, save_scores
from faceverify.experiments.cbvgg.evaluation import ALPHA_METHODS, METHOD_TITLES, METHODS
from faceverify.experiments.config import IMPROVED_NET, USER_NET_PREFIX, get_net_title
from faceverify.experiments.runner import LOG_FILE
from faceverify.storage.provenance import collect_provenance
from faceverify.storage.step_cache import Step

RUN_FILE, CURVES_FILE, SCORE_DIRECTORY = "run.json", "curves.json", "scores"
DATA_NAMES = (SCORE_DIRECTORY, CURVES_FILE)


@dataclass(frozen=True)
class NetSteps:
    """The steps of the variant `name` with `seed`, including one `scoring` step per benchmark.

    `training` and `faces` are None for an external net.
    """

    name: str
    seed: int
    scoring: list[Step]
    training: Step | None = None
    faces: Step | None = None


@dataclass(frozen=True)
class Run:
    """A planned run: its `steps` in execution order, the same steps by net, and additional `metadata` for run.json."""

    label: str
    steps: list[Step]
    nets: list[NetSteps]
    metadata: dict[str, Any]

    @property
    def steps_by_path(self) -> dict[str, Step]:
        return {f"{step.prefix.parent.name}/{step.directory.name}": step for step in self.steps}


@dataclass(frozen=True)
class Results:
    """Stored measurements. `scores`, by (net, method, benchmark), and `curves`, by net, have one item per seed."""

    run: dict[str, Any]
    curves: dict[str, list[dict[str, list[list[float]]]]]
    scores: dict[tuple[str, str, str], list[Scores]]

    @property
    def benchmarks(self) -> list[str]:
        return list(dict.fromkeys(benchmark for _, _, benchmark in self.scores))

    @property
    def main_net(self) -> str:
        return next(iter(self.run["nets"]))

    @property
    def user_nets(self) -> list[str]:
        return [net for net in self.run["nets"] if net.startswith(USER_NET_PREFIX)]

    @property
    def alpha_sweep(self) -> dict[float, list[Scores]]:
        """The main net's scores on the first benchmark by alpha; empty if only one blob was scored."""
        keys = {alpha: (self.main_net, method, self.benchmarks[0]) for alpha, method in ALPHA_METHODS.items()}
        is_complete = all(key in self.scores for key in keys.values())
        return {alpha: self.scores[key] for alpha, key in keys.items()} if is_complete else {}

    @property
    def compared_methods(self) -> list[tuple[str, str]]:
        """The (net, method) pairs of the paper's Tables 1, 3 and 5, and those of the additional nets."""
        nets = ("vgg", self.main_net, IMPROVED_NET, *self.user_nets)
        keys = [(net, method) for net in nets for method in METHOD_TITLES]
        return [key for key in keys if (*key, self.benchmarks[0]) in self.scores]


def save_results(run: Run, directory: Path) -> None:
    """Write the measurements of the finished `run` to `directory`."""
    nets: dict[str, Any] = {}
    curves: dict[str, list[object]] = {}
    for net in run.nets:
        methods = [Path(name).stem for name in net.scoring[0].outputs]
        nets[net.name] = {"methods": methods}
        if net.training and net.faces:
            nets[net.name] |= {"data": net.faces.metadata, "schedule": net.training.metadata["schedule"]}
            if description := net.training.metadata.get("user_solver"):
                nets[net.name]["user_solver"] = description
            log = parse_training_log((net.training.directory / LOG_FILE).read_text(encoding="utf-8"))
            nets[net.name]["precision"] = ", ".join(dict.fromkeys(log.precisions)) or "float32"  # BVLC Caffe logs none
            curves.setdefault(net.name, []).append(net.training.metadata["curves"])
        for method in methods:
            paths = [step.directory / f"{method}.npz" for step in net.scoring if f"{method}.npz" in step.outputs]
            benchmark_scores = [scores for path in paths for scores in load_scores(path)]
            save_scores(_get_scores_path(directory, net.name, net.seed, method), benchmark_scores)
    record = {
        "label": run.label,
        **collect_provenance("torch", "numpy"),
        **run.metadata,
        "seeds": sorted({net.seed for net in run.nets}),
        "nets": nets,
        "steps": {path: step.record["runs"] for path, step in run.steps_by_path.items()},
    }
    write_text(directory / RUN_FILE, json.dumps(record, indent=1) + "\n")
    write_text(directory / CURVES_FILE, json.dumps(curves) + "\n")


def load_results(directory: Path) -> Results:
    """Load the measurements of a run.

    Parameters
    ----------
    directory : Path
        A results directory, such as results/cbvgg/small.

    Returns
    -------
    Results

    Raises
    ------
    InputError
        If run.json or curves.json is malformed, or names an unknown net or method.
    """
    try:
        run, curves = (json.loads((directory / name).read_bytes()) for name in (RUN_FILE, CURVES_FILE))
        keys = [(net, method) for net, record in run["nets"].items() for method in record["methods"]]
        seeds = list(run["seeds"])
        if not (keys and seeds):
            raise ValueError(f"{len(keys)} methods and {len(seeds)} seeds; expected at least 1 of each")
        for net, method in keys:
            get_net_title(net)  # raises ValueError
            if method not in METHODS:
                raise ValueError(f"unknown method {method!r}; expected one of {[*METHODS]}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{directory}: invalid {RUN_FILE} or {CURVES_FILE}: {error!r}") from None
    results = Results(run, curves, {})
    for net, method in keys:
        for seed in seeds:
            for scores in load_scores(_get_scores_path(directory, net, seed, method)):
                results.scores.setdefault((net, method, scores.name), []).append(scores)
    return results


def _get_scores_path(directory: Path, net: str, seed: int, method: str) -> Path:
    return directory / SCORE_DIRECTORY / f"{net}-seed{seed}-{method}.npz"
