"""The training and extraction steps of a Siamese variant, and their cache keys."""

import shutil
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from caffe.formats.solverstate import read_solverstate
from caffe.system.runtime import resolve_device
from faceverify.backends import Backend
from faceverify.backends.trainer import train_model
from faceverify.backends.training_log import parse_training_log
from faceverify.config import Preprocessing
from faceverify.evaluation.stored_features import FEATURES_FILE
from faceverify.experiments import cost
from faceverify.experiments.config import CLUSTER_NET, DINOV2, HOG, SIAMESE_VARIANTS, PairSource, SiameseVariant
from faceverify.experiments.runner import DEPLOY_FILE, LOG_FILE, WEIGHTS_FILE, get_extraction_dependencies
from faceverify.experiments.siamese.faces import SMALL_DIRECTORY, Datasets, FaceSet
from faceverify.metric_learning import clustering, pair_mining
from faceverify.metric_learning.projection import Projection, normalize_rows
from faceverify.models import cluster_net, hog, siamese, siamese_config
from faceverify.models.builder import get_prototxt_name
from faceverify.models.schedule import Schedule
from faceverify.models.siamese_config import EncoderShape, MiningConfig
from faceverify.preprocessing.metadata import LABEL_FREE
from faceverify.siamese import dinov2, initial_embeddings, training_directory, whitening
from faceverify.siamese.face_store import PASSTHROUGH_CROPPER
from faceverify.siamese.training_directory import Embeddings, TrainingDirectory
from faceverify.storage.features import load_arrays, save_arrays
from faceverify.storage.hashing import compute_cache_key, hash_constants
from faceverify.storage.step_cache import Step, StepMetadata, get_cpu_seconds

WHITENING_FILE = "whitening.npz"


@dataclass(frozen=True)
class VariantJob:
    """The variant `name`, trained on the CelebA `subset` with `seed`, without its last `omitted_round_count` rounds.

    `backend` trains and runs the encoders. HOG, DINOv2, pair mining and the pair heads always run in this process.
    """

    all_datasets: Datasets
    subset: str
    name: str
    seed: int
    backend: Backend
    omitted_round_count: int = 0

    @property
    def datasets(self) -> Datasets:
        return self.all_datasets.get_subset_datasets(self.subset)

    @property
    def variant(self) -> SiameseVariant:
        return SIAMESE_VARIANTS[self.name]

    @property
    def round_number(self) -> int:
        return self.variant.round_count - self.omitted_round_count

    @property
    def settings(self) -> dict[str, object]:
        """The `settings` entry of a result record: every input of the variant except the data and constants."""
        scale, variant = self.datasets.scale, self.variant
        limits, autoencoder_limits = (
            scale.iterations[key] for key in (self.subset, scale.autoencoder_subset or self.subset)
        )
        uses_autoencoder = siamese.AUTOENCODER in (self.name, *variant.sources)
        settings: dict[str, object] = {
            "scale": scale.name,
            "seed": self.seed,
            "shape": asdict(scale.shape),
            "detector": "landmarks" if self.datasets.is_aligned else scale.detector,
            "most_faces": scale.max_faces,
            "epochs": scale.epochs.get_epoch_count(variant.net) if variant.net else 0,
            "max_iterations": (autoencoder_limits if self.name == siamese.AUTOENCODER else limits)[self.name],
            "autoencoder_iterations": autoencoder_limits[siamese.AUTOENCODER] if uses_autoencoder else None,
        }
        if uses_autoencoder and scale.autoencoder_subset:
            settings["autoencoder_subset"] = scale.autoencoder_subset
        if variant.net == CLUSTER_NET:
            settings["rounds"] = self.round_number
        return settings | {"backend": self.backend.name} if self.backend.bvlc else settings

    @property
    def definition_hash(self) -> str:
        """A hash of the code's prototxts and constants that this variant depends on."""
        variant_hash = hash_variant_definition(self.datasets.scale.shape, self.name)
        return compute_cache_key(variant_hash, self.datasets.alignment_hash)

    @cached_property
    def source_jobs(self) -> list[VariantJob]:
        return [replace(self, name=name, omitted_round_count=0) for name in self.variant.sources]

    @cached_property
    def previous_round_job(self) -> VariantJob | None:
        return replace(self, omitted_round_count=self.omitted_round_count + 1) if self.round_number > 1 else None

    @cached_property
    def training_faces(self) -> FaceSet:
        return self.datasets.create_training_faces(self.subset)

    @cached_property
    def training_step(self) -> Step:
        """The step that trains the variant's net, or fits its whitening.

        A net's step has no `input_steps`, so that cropping the same pixels again does not retrain it.
        """
        scale, faces = self.datasets.scale, self.training_faces
        if self.name == siamese.AUTOENCODER and scale.autoencoder_subset not in (None, self.subset):
            return replace(self, subset=str(scale.autoencoder_subset)).training_step
        create_step = partial(
            Step,
            self.datasets.work_directory / "nets" / f"{self.subset}_{self.name}-seed{self.seed}",
            inputs=self.settings | {"faces": faces.step.key},
            get_dependencies=lambda: [self.definition_hash, faces.step.metadata],
        )
        if self.variant.is_whitened:
            return create_step(
                outputs=(WHITENING_FILE,),
                write_outputs=self._fit_whitening,
                cost=cost.estimate_neighbor_search(faces.estimated_count, 2 * whitening.DIMENSION_COUNT),
                input_steps=(self.create_feature_step(faces),),
            )
        mining_jobs = [self.previous_round_job] if self.previous_round_job else self.source_jobs
        return create_step(
            outputs=(WEIGHTS_FILE, DEPLOY_FILE),
            write_outputs=self._train_net,
            cost=cost.estimate_siamese_training(scale, self.subset, self.name, faces.estimated_count, self.backend),
            preceding_steps=(faces.step, *(step for job in mining_jobs for step in job.list_embedding_steps(faces))),
            is_expensive=True,
        )

    def create_feature_step(self, faces: FaceSet) -> Step:
        """Return the step that extracts fc7 of the variant's net, or its untrained features, from `faces`."""
        if self.variant.net:
            name, backend, input_steps = self.training_step.prefix.name, self.backend, [faces.step, self.training_step]
            is_cluster_net = self.variant.net == CLUSTER_NET
            net_size = cost.CLUSTER_NET_SIZE if is_cluster_net else cost.compute_encoder_size(self.datasets.scale.shape)
        else:
            name, net_size = (HOG, cost.HOG_SIZE) if self.variant.features == HOG else (DINOV2, cost.DINOV2_SIZE)
            backend, input_steps = Backend(gpu=self.backend.gpu), [faces.step]
        return Step(
            self.datasets.work_directory / "features" / f"{name}-{faces.step.prefix.name}",
            inputs={},
            outputs=(FEATURES_FILE,),
            write_outputs=partial(self._extract_features, faces),
            cost=cost.estimate_extraction(net_size, faces.estimated_count, 1, backend),
            input_steps=tuple(input_steps),
            get_dependencies=lambda: [get_extraction_dependencies(backend), hash_feature_constants(self.variant)],
        )

    def list_embedding_steps(self, faces: FaceSet) -> list[Step]:
        """Return the steps whose outputs `load_embeddings(faces)` reads."""
        steps = [self.create_feature_step(faces)]
        if self.variant.is_whitened:
            steps.append(self.training_step)
        if self.variant.net == CLUSTER_NET:
            steps += [step for job in self.source_jobs for step in job.list_embedding_steps(faces)]
        return steps

    def load_features(self, faces: FaceSet) -> np.ndarray:
        """Return the output of `create_feature_step(faces)`."""
        return load_arrays(self.create_feature_step(faces).directory / FEATURES_FILE, ("vectors",))["vectors"]

    def load_embeddings(self, faces: FaceSet) -> np.ndarray:
        """Return the features of `faces`, after the variant's whitening or with the embeddings of its sources."""
        vectors = self.load_features(faces)
        if self.variant.is_whitened:
            arrays = load_arrays(self.training_step.directory / WHITENING_FILE, ("mean", "matrix"))
            return Embeddings.from_whitening(vectors, Projection(arrays["mean"], arrays["matrix"]), self.name).vectors
        if self.variant.net == CLUSTER_NET:
            weighted_vectors = cluster_net.EMBEDDING_WEIGHT * normalize_rows(vectors)
            return np.hstack([self._load_source_embeddings(faces), weighted_vectors])
        return vectors

    @property
    def model_paths(self) -> tuple[Path, Path]:
        return self.training_step.directory / DEPLOY_FILE, self.training_step.directory / WEIGHTS_FILE

    def _load_source_embeddings(self, faces: FaceSet) -> np.ndarray:
        """Return the sources' embeddings of `faces`, concatenated with equal weights into unit vectors."""
        return normalize_rows(np.hstack([normalize_rows(job.load_embeddings(faces)) for job in self.source_jobs]))

    def _train_net(self, directory: Path) -> StepMetadata:
        scale, net = self.datasets.scale, str(self.variant.net)
        directories = siamese.get_directories(directory)
        face_link = directory / siamese.FACE_DIRECTORY
        face_link.unlink(missing_ok=True)
        face_link.symlink_to(self.training_faces.step.directory.resolve() / SMALL_DIRECTORY)
        config = siamese.SiameseConfig(scale.shape, self.datasets.preprocessing, directories, seed=self.seed)
        epochs = replace(scale.epochs, max_iterations=scale.iterations[self.subset][self.name])
        faces = self.training_faces.load_store()
        metadata = self._write_lists(TrainingDirectory(directory, faces, config, epochs, self.backend.gpu))

        start_seconds = get_cpu_seconds()
        solver_path = directories.nets / get_prototxt_name(net, "solver")
        device = resolve_device(self.backend.gpu)
        initial_weights = str(self.previous_round_job.model_paths[1]) if self.previous_round_job else None
        result = train_model(
            solver_path,
            self.backend,
            weights=initial_weights,
            resume=True,
            log_path=directory / LOG_FILE,
            device=device,
        )
        metadata["training_cpu_seconds"] = None if result.was_resumed else round(get_cpu_seconds() - start_seconds)
        metadata["stopped_at"] = result.iteration
        deploy_path, weights_path = siamese.get_model_paths(directories, net)
        if self.backend.bvlc or net == CLUSTER_NET:  # without early stopping, the final weights are used
            losses = parse_training_log((directory / LOG_FILE).read_text(encoding="utf-8")).val_loss
            metadata |= {"best_iteration": None, "held_out_loss": losses[max(losses)] if losses else None}
            weights_path = result.weights
        else:
            best_test = read_solverstate(result.snapshot)[0].continuation.best
            metadata |= {"best_iteration": best_test.iter, "held_out_loss": best_test.loss}
        shutil.copyfile(deploy_path, directory / DEPLOY_FILE)
        shutil.copyfile(weights_path, directory / WEIGHTS_FILE)
        shutil.rmtree(directories.snapshots)
        return metadata

    def _write_lists(self, directory: TrainingDirectory) -> StepMetadata:
        variant = self.variant
        if variant.net == CLUSTER_NET:
            supervision = f"{LABEL_FREE}; clusters mined from {' and '.join(variant.sources)}"
            return directory.write_cluster_net(self._mine_clusters(), self.round_number, supervision)
        if self.source_jobs:
            (job,) = self.source_jobs
            metadata = job.create_feature_step(self.training_faces).metadata
            embeddings = Embeddings(job.load_embeddings(self.training_faces), **metadata)
            if variant.pairs == PairSource.RANDOM:
                return directory.write_random_negative_net(embeddings, MiningConfig(variant.k))
            return directory.write_siamese_net(embeddings, MiningConfig(variant.k))
        if variant.pairs == PairSource.TRUE:
            return directory.write_true_pair_net(variant.k)
        if variant.pairs == PairSource.TRUE_SPLIT:
            return directory.write_true_split_net(variant.k)
        return directory.write_baseline_net() if variant.net == siamese.BASELINE else directory.write_autoencoder()

    def _mine_clusters(self) -> np.ndarray:
        """Return the cluster index of each training face. The control gets random clusters of the same sizes."""
        job = self.previous_round_job
        vectors = (job.load_embeddings if job else self._load_source_embeddings)(self.training_faces)
        cluster_indices = clustering.find_clusters(
            vectors, MiningConfig.mutual_k, self.round_number - 1, self.backend.gpu
        )
        if self.variant.pairs == PairSource.RANDOM:
            return np.random.default_rng(self.seed).permutation(cluster_indices)
        return cluster_indices

    def _extract_features(self, faces: FaceSet, directory: Path) -> StepMetadata:
        store, metadata = faces.load_store(), {}
        if self.variant.net:
            paths = [faces.step.directory / SMALL_DIRECTORY / name for name in store.file_names]
            embeddings = initial_embeddings.embed_stored_faces(self.variant.net, self.model_paths, paths, self.backend)
            vectors = embeddings.vectors
            metadata = {"source": embeddings.source, "supervision": embeddings.supervision}
        elif self.variant.features == HOG:
            vectors = initial_embeddings.extract_hog_features(store.entries, PASSTHROUGH_CROPPER, self.backend.gpu)
        else:
            vectors = dinov2.Dinov2Encoder(self.backend.gpu, download=False)(store.entries, PASSTHROUGH_CROPPER)
        save_arrays(directory / FEATURES_FILE, vectors=vectors)
        return metadata

    def _fit_whitening(self, directory: Path) -> StepMetadata:
        start_seconds = get_cpu_seconds()
        vectors, gpu = self.load_features(self.training_faces), self.backend.gpu
        nuisance = None
        if self.variant.features == HOG and not self.datasets.is_aligned:  # alignment does not replicate edges
            entries = self.training_faces.load_store().entries
            nuisance = initial_embeddings.compute_tight_crop_differences(entries, PASSTHROUGH_CROPPER, gpu)
        if self.variant.pairs == PairSource.RANDOM:
            pairs = np.random.default_rng(self.seed).integers(len(vectors), size=(self.variant.k * len(vectors), 2))
            projection = whitening.fit_pair_whitening(vectors, lambda _: pairs, nuisance)
        else:
            projection = whitening.fit_whitening(vectors, MiningConfig.mutual_k, gpu, nuisance)
        save_arrays(directory / WHITENING_FILE, mean=projection.mean, matrix=projection.matrix)
        return {"supervision": LABEL_FREE, "training_cpu_seconds": round(get_cpu_seconds() - start_seconds)}


def hash_feature_constants(variant: SiameseVariant) -> str | None:
    """Return a hash of the definition of the untrained features of `variant`, or None if it has none."""
    if variant.features == HOG:
        return hash_constants(hog, initial_embeddings)
    return variant.features and compute_cache_key(dinov2.REVISION, hash_constants(dinov2))


def hash_variant_definition(shape: EncoderShape, name: str) -> str:
    """Return a hash of the prototxts and constants of the variant `name` and its sources, for encoders of `shape`.

    Constants that only other variants use are omitted, so that changing one does not retrain this variant.
    """
    values: list[object] = []
    config = siamese.SiameseConfig(shape, Preprocessing.for_input(shape.input_size))
    for variant in SIAMESE_VARIANTS[name].lineage:
        values += [variant.pairs.name, variant.k, hash_feature_constants(variant)]
        if variant.net == CLUSTER_NET:
            values += [cluster_net.generate_prototxts(config, Schedule()), hash_constants(cluster_net)]
        elif variant.net:
            schedule = siamese.PAPER_SCHEDULES[variant.net]
            solver, train_val, _ = siamese.generate_prototxts(variant.net, config, schedule).values()
            values += [solver, train_val]
        if variant.net:
            values.append(hash_constants(training_directory, siamese_config))
        if variant.is_whitened:
            values.append(hash_constants(whitening, clustering))
        if variant.sources or variant.is_whitened:
            values.append(hash_constants(pair_mining))
    return compute_cache_key(values)
