"""The resumable training step of a CB-VGG variant or of a user's solver."""

import math
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from caffe.system.atomic_write import write_text
from faceverify.backends import Backend
from faceverify.backends.trainer import train_model
from faceverify.backends.training_log import parse_training_log
from faceverify.config import Preprocessing
from faceverify.experiments import cost
from faceverify.experiments.cbvgg.training_sets import TrainingSet
from faceverify.experiments.config import Scale
from faceverify.experiments.runner import DEPLOY_FILE, LOG_FILE, WEIGHTS_FILE
from faceverify.models import improved_cbvgg, vgg
from faceverify.models.builder import TrainingDirectories, get_prototxt_name
from faceverify.models.schedule import Schedule, compute_schedule
from faceverify.models.user_solver import UserSolver
from faceverify.models.vgg import VggConfig
from faceverify.storage.step_cache import Step, StepMetadata, hash_step_inputs


def compute_scale_schedule(scale: Scale, counts: StepMetadata, full_counts: StepMetadata | None = None) -> Schedule:
    """Return the schedule at `scale` for a training set with the identity and image counts `counts`.

    If the set is a subset of one with `full_counts`, it uses the full set's batch size, iteration count and learning
    rate steps.
    """
    fitted = compute_schedule(counts["train_images"], counts["val_images"], counts["people"], scale.epochs, None)
    if full_counts:
        schedule = compute_scale_schedule(scale, full_counts)
    elif scale.epochs is not None:
        schedule = replace(fitted, snapshot_interval=fitted.test_interval)
    else:
        schedule = Schedule(draws_at_random=fitted.draws_at_random, clip_gradients=fitted.clip_gradients)
    return replace(schedule, test_batch_size=fitted.test_batch_size, test_iterations=fitted.test_iterations)


@dataclass(frozen=True)
class TrainingJob:
    """One net to train on `training_set`, which is `full_set` or is derived from it."""

    architecture: str
    scale: Scale
    training_set: TrainingSet
    full_set: TrainingSet
    seed: int
    backend: Backend

    def create_step(self, name: str, parent_directory: Path) -> Step:
        """Return the step that trains the variant `name` in a subdirectory of `parent_directory`.

        The step has no `input_steps`, so that cropping the same pixels again does not retrain the net.
        """
        counts = self.training_set.estimated_counts
        schedule = compute_scale_schedule(self.scale, counts, self.full_set.estimated_counts)
        net_size = self.compute_net_size(counts["people"])
        return Step(
            parent_directory / f"{name}-seed{self.seed}",
            inputs={
                "faces": self.training_set.step.key,
                "net": hash_step_inputs(self._list_training_prototxts(VggConfig(self.scale.shape))),
                "epochs": self.scale.epochs and float(self.scale.epochs),
                "seed": self.seed,
                "backend": self.backend.name,
            },
            outputs=(WEIGHTS_FILE, DEPLOY_FILE),
            write_outputs=self._train_net,
            cost=cost.estimate_training(net_size, schedule.iterations * schedule.batch_size, self.backend),
            get_dependencies=self._get_dependencies,
            preceding_steps=(self.training_set.step, self.full_set.step),
            is_expensive=True,
        )

    def compute_net_size(self, class_count: int) -> cost.NetSize:
        return cost.compute_cbvgg_size(self.scale.shape, class_count)

    def _create_config(self, directories: TrainingDirectories) -> VggConfig:
        shape = replace(self.scale.shape, classes=self.training_set.step.metadata["people"])
        schedule = compute_scale_schedule(self.scale, self.training_set.step.metadata, self.full_set.step.metadata)
        return VggConfig(shape, Preprocessing.for_input(self.scale.input_size), schedule, directories, self.seed)

    def _generate_prototxts(self, config: VggConfig) -> dict[str, str]:
        """Return the prototxt text of the solver, its nets and the deploy net for `config`, by role."""
        texts = (improved_cbvgg if self.architecture == improved_cbvgg.NAME else vgg).generate_prototxts(config)
        return {role: texts[get_prototxt_name(self.architecture, role)] for role in ("solver", "train_val", "deploy")}

    def _list_training_prototxts(self, config: VggConfig) -> list[str]:
        return [text for role, text in self._generate_prototxts(config).items() if role != "deploy"]

    def _get_dependencies(self) -> list[str]:
        """Return the solver's inputs without absolute paths: its prototxts, and a hash of its records."""
        texts = self._list_training_prototxts(self._create_config(TrainingDirectories()))
        return [*texts, self.training_set.step.metadata["records_sha256"]]

    def _train_net(self, directory: Path) -> StepMetadata:
        directory = directory.resolve()
        data_directory = self.training_set.step.directory.resolve()
        config = self._create_config(TrainingDirectories(directory, data_directory, directory / "snapshots"))
        for role, text in self._generate_prototxts(config).items():
            write_text(
                directory / (DEPLOY_FILE if role == "deploy" else get_prototxt_name(self.architecture, role)), text
            )
        solver_name = get_prototxt_name(self.architecture, "solver")
        if not (directory / WEIGHTS_FILE).exists():
            result = train_model(directory / solver_name, self.backend, resume=True, log_path=directory / LOG_FILE)
            result.weights.rename(directory / WEIGHTS_FILE)
        shutil.rmtree(config.directories.snapshots, ignore_errors=True)
        log = parse_training_log((directory / LOG_FILE).read_text(encoding="utf-8"))
        curves = {name: sorted(getattr(log, name).items()) for name in ("train_loss", "val_loss", "val_accuracy")}
        return {"schedule": asdict(config.schedule), "curves": curves}


@dataclass(frozen=True)
class UserTrainingJob(TrainingJob):
    """The net of `user_solver`, trained on as many images as the paper's nets. `architecture` names its files."""

    user_solver: UserSolver

    def compute_net_size(self, class_count: int) -> cost.NetSize:
        """Return the size of the training net with `class_count` classes. Raises CaffeError if a net is invalid."""
        config = VggConfig(replace(self.scale.shape, classes=class_count))
        deploy, training, *_ = self.user_solver.build_graphs(config)
        multiply_add_count = sum(
            node.layer.blobs[0].count * math.prod(training.blobs[node.tops[0]].shape[2:])
            for node in training.nodes
            if node.layer.blobs and len(node.layer.blobs[0].shape) > 1
        )
        feature_count = sum(deploy.blobs[name].count for name in self.user_solver.readout.blobs)
        return cost.NetSize(multiply_add_count, training.parameters.element_count, feature_count)

    def _create_config(self, directories: TrainingDirectories) -> VggConfig:
        return self.user_solver.adapt_config(super()._create_config(directories))

    def _generate_prototxts(self, config: VggConfig) -> dict[str, str]:
        return self.user_solver.generate_prototxts(config)

    def _list_training_prototxts(self, config: VggConfig) -> list[str]:
        return super()._list_training_prototxts(self.user_solver.adapt_config(config))

    def _train_net(self, directory: Path) -> StepMetadata:
        description = {
            "embedding": self.user_solver.embedding,
            "weight_count": self.compute_net_size(self.training_set.step.metadata["people"]).weight_count,
        }
        return super()._train_net(directory) | {"user_solver": description}
