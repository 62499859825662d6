"""The plans of the CB-VGG experiments. The paper's analyses (Table 7, Figs. 3 and 4) use the first benchmark."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from faceverify.backends import Backend
from faceverify.config import NetShape
from faceverify.datasets.image_dataset import ImageDataset
from faceverify.errors import InputError
from faceverify.experiments.benchmarks import Benchmark
from faceverify.experiments.cbvgg.evaluation import PAPER_METHODS, SINGLE_BLOB_METHODS, SWEEP_METHODS, BenchmarkSteps
from faceverify.experiments.cbvgg.report import check_results_directory, write_results
from faceverify.experiments.cbvgg.results import NetSteps, Run
from faceverify.experiments.cbvgg.training import TrainingJob, UserTrainingJob
from faceverify.experiments.cbvgg.training_sets import create_training_sets
from faceverify.experiments.config import CBVGG_VARIANTS, EXTERNAL_NET, USER_NET_PREFIX, Scale
from faceverify.experiments.runner import Plan
from faceverify.models.model_spec import ModelDescription
from faceverify.models.user_solver import UserSolver
from faceverify.preparation.pipeline import DatasetSelection


@dataclass(frozen=True)
class Planner:
    """A factory of plans that score `benchmarks` and write results to subdirectories of `results_root`/cbvgg.

    `open_source` indexes a training set, and may cache the result for other plans.
    """

    benchmarks: list[Benchmark]
    backend: Backend
    work_directory: Path
    results_root: Path
    open_source: Callable[[Path], ImageDataset]

    def create_training_plan(
        self,
        scale: Scale,
        variant_names: Sequence[str],
        selection: DatasetSelection,
        label_parts: Sequence[str],
        user_solvers: Sequence[UserSolver] = (),
    ) -> Plan:
        """Plan the training and scoring of the paper's nets.

        Parameters
        ----------
        scale : Scale
        variant_names : sequence of str
            Keys of CBVGG_VARIANTS, starting with "cbvgg".
        selection : DatasetSelection
            The training set. The identities of the benchmarks are excluded in addition to `selection.exclude`.
        label_parts : sequence of str
            The parts of the results directory's name.
        user_solvers : sequence of UserSolver
            Further nets to train on the full set, and to compare with CB-VGG.

        Returns
        -------
        Plan

        Raises
        ------
        InputError
            If the training set is unreadable, two solvers have one name, or the results directory has unrelated files.
        """
        solvers_by_name = {f"{USER_NET_PREFIX}{solver.name}": solver for solver in user_solvers}
        if len(solvers_by_name) < len(user_solvers):
            raise InputError(f"--solver gives the names {[solver.name for solver in user_solvers]}; rename one file")
        exclude = [*(benchmark.directory for benchmark in self.benchmarks), *selection.exclude]
        training_sets, exclusion_summary = create_training_sets(
            replace(selection, exclude=exclude),
            scale.people,
            scale.input_size,
            self.work_directory / "faces",
            self.open_source,
        )
        test_sets = self._create_test_sets(scale.shape)
        variants = {name: CBVGG_VARIANTS[name] for name in variant_names}
        steps = list(dict.fromkeys(training_sets[variant.training_set].step for variant in variants.values()))
        steps += [test_set.face_step for test_set in test_sets]
        nets = []
        full_set = training_sets["all"]
        for seed in range(scale.seeds):
            shared: dict[str, Any] = {"scale": scale, "full_set": full_set, "seed": seed, "backend": self.backend}
            jobs = {
                name: TrainingJob(variant.architecture, training_set=training_sets[variant.training_set], **shared)
                for name, variant in variants.items()
            }
            for name, solver in solvers_by_name.items():
                jobs[name] = UserTrainingJob(solver.name, training_set=full_set, user_solver=solver, **shared)
            for name, job in jobs.items():
                training = job.create_step(name, self.work_directory / "nets")
                nets.append(NetSteps(name, seed, scoring=[], training=training, faces=job.training_set.step))
                has_one_blob = name in solvers_by_name and len(solvers_by_name[name].readout.blobs) == 1
                for test_set in test_sets if job.training_set is full_set else test_sets[:1]:
                    is_sweep = name == "cbvgg" and test_set is test_sets[0]
                    methods = SINGLE_BLOB_METHODS if has_one_blob else SWEEP_METHODS if is_sweep else PAPER_METHODS
                    features = test_set.create_feature_step(training)
                    nets[-1].scoring.append(test_set.create_scoring_step(features, methods))
                    steps += [training, features, nets[-1].scoring[-1]]
        metadata = {
            "settings": {name: value for name, value in asdict(scale).items() if name != "siamese"},
            "backend": self.backend.name,
            "training_set": selection.source.absolute().name,
            "exclusion": exclusion_summary | {"lists": [path.absolute().name for path in selection.exclude]},
        }
        return self._create_plan(Run(_format_label(label_parts), steps, nets, metadata))

    def create_external_plan(self, model: ModelDescription) -> Plan:
        """Return the plan of the fusion and LMNN experiments on `model`, excluding its training identities."""
        blobs = model.readout.blobs
        steps = []
        for index, test_set in enumerate(self._create_test_sets(NetShape())):
            features = test_set.create_external_feature_step(model)
            methods = SINGLE_BLOB_METHODS if len(blobs) == 1 else PAPER_METHODS if index else SWEEP_METHODS
            steps += [features, test_set.create_scoring_step(features, methods)]
        metadata = {"model": model.deploy.name, "weights": model.weights.name, "blobs": list(blobs)}
        metadata |= model.compute_cache_inputs() | {"backend": self.backend.name}
        label = _format_label([EXTERNAL_NET, model.weights.stem, steps[0].key[:8], *blobs])
        return self._create_plan(Run(label, steps, [NetSteps(EXTERNAL_NET, 0, scoring=steps[1::2])], metadata))

    def _create_test_sets(self, shape: NetShape) -> list[BenchmarkSteps]:
        return [BenchmarkSteps(benchmark, shape, self.backend, self.work_directory) for benchmark in self.benchmarks]

    def _create_plan(self, run: Run) -> Plan:
        directory = self.results_root / "cbvgg" / run.label
        check_results_directory(directory)
        figure_path = self.work_directory / f"corrected-pairs-{run.label}.png"
        write_run_results = partial(write_results, run, directory, self.benchmarks[0], figure_path)
        return Plan("CB-VGG", run.steps, directory.parent, write_run_results)


def _format_label(parts: Sequence[str]) -> str:
    return re.sub(r"[^\w.]+", "-", "-".join(parts), flags=re.ASCII)
