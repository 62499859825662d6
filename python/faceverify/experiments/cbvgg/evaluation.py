"""The cropping, extraction and scoring steps of a benchmark. Scores are cosines after PCA to 300 dimensions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from faceverify.backends import Backend
from faceverify.backends.feature_extractor import NetExtractor
from faceverify.config import NetShape, Preprocessing
from faceverify.errors import InputError
from faceverify.evaluation import cross_validation, metrics, scorers
from faceverify.evaluation.config import ScoringConfig
from faceverify.evaluation.scores import save_scores
from faceverify.evaluation.stored_features import FEATURES_FILE
from faceverify.evaluation.training_overlap import exclude_training_identities
from faceverify.experiments import cost
from faceverify.experiments.benchmarks import Benchmark
from faceverify.experiments.cbvgg.training_sets import get_crop_settings
from faceverify.experiments.config import EXTERNAL_NET
from faceverify.experiments.runner import DEPLOY_FILE, WEIGHTS_FILE, get_extraction_dependencies
from faceverify.images import read_image
from faceverify.metric_learning import projection
from faceverify.metric_learning.lmnn import estimator, kernels, lbfgs, objective
from faceverify.models.model_spec import ModelDescription, describe_model
from faceverify.preprocessing import alignment
from faceverify.preprocessing.crop_faces import CropStatistics, crop_faces
from faceverify.preprocessing.face_cropper import FaceCropper, hash_crop_constants
from faceverify.siamese.face_store import load_image_file
from faceverify.storage.features import Features, load_arrays, save_arrays
from faceverify.storage.hashing import hash_constants
from faceverify.storage.step_cache import Step, StepMetadata

FACES_FILE = "faces.npz"
CROP_COUNTS = {"lfw": 10, "cfp": 1, "cacd": 10}  # Section 3.1
PAPER_ALPHA = ScoringConfig.alpha
ALPHAS = (0, 0.05, 0.1, PAPER_ALPHA, 0.2, 0.3, 0.5, 0.75, 1)
ALPHA_METHODS = {alpha: f"alpha-{alpha}" for alpha in ALPHAS} | {0: "fc7", PAPER_ALPHA: "fusion"}
METHODS = {name: ScoringConfig(alpha=alpha, lmnn=False) for alpha, name in ALPHA_METHODS.items()}
METHODS |= {"fusion-lmnn": ScoringConfig(), "fc7-lmnn": ScoringConfig(alpha=0)}
METHOD_TITLES = {"fc7": "fc7", "fc7-lmnn": "fc7 + LMNN", "fusion": "Fusion", "fusion-lmnn": "Fusion + LMNN"}
PAPER_METHODS = ("fc7", "fusion", "fusion-lmnn")
SWEEP_METHODS = tuple(dict.fromkeys([*PAPER_METHODS, *ALPHA_METHODS.values()]))
SINGLE_BLOB_METHODS = ("fc7", "fc7-lmnn")
SCORING_MODULES = scorers, metrics, projection, cross_validation, estimator, kernels, lbfgs, objective


@dataclass(frozen=True)
class BenchmarkSteps:
    """A factory of the steps that score nets of `shape` on `benchmark`.

    For an external net, `shape` affects only the cost estimate.
    """

    benchmark: Benchmark
    shape: NetShape
    backend: Backend
    work_directory: Path

    @cached_property
    def face_step(self) -> Step:
        preprocessing = Preprocessing.for_input(self.shape.input_size)
        return Step(
            self.work_directory / "faces" / self.benchmark.name,
            inputs={"images": self.benchmark.images_hash, "cutting": get_crop_settings(preprocessing)},
            outputs=(FACES_FILE,),
            write_outputs=partial(self._crop_images, preprocessing),
            cost=cost.estimate_cropping(len(self.benchmark.image_paths), preprocessing.stored_size),
            get_dependencies=hash_crop_constants,
        )

    def create_feature_step(self, training_step: Step) -> Step:
        """Return the step that runs the net of `training_step` on the crops of `face_step`."""
        crop_count, image_count = CROP_COUNTS[self.benchmark.name], len(self.benchmark.image_paths)
        return Step(
            self.work_directory / "features" / f"{training_step.prefix.name}-{self.benchmark.name}",
            inputs={"crops": crop_count},
            outputs=(FEATURES_FILE,),
            write_outputs=partial(self._extract_from_crops, training_step),
            cost=cost.estimate_extraction(cost.compute_cbvgg_size(self.shape), image_count, crop_count, self.backend),
            input_steps=(training_step, self.face_step),
            get_dependencies=partial(get_extraction_dependencies, self.backend),
        )

    def create_external_feature_step(self, model: ModelDescription) -> Step:
        """Return the step that crops the faces with the preprocessing of `model`, and extracts its features."""
        backend, extractor = self.backend, self._create_extractor(model)
        image_count = len(self.benchmark.image_paths)
        net_cost = cost.estimate_extraction(
            cost.compute_cbvgg_size(self.shape), image_count, extractor.crop_count, backend
        )
        inputs = {"backend": backend.name, "images": self.benchmark.images_hash, "crops": extractor.crop_count}
        crop_hashes = hash_crop_constants(), hash_constants(alignment)
        return Step(
            self.work_directory / "features" / f"{EXTERNAL_NET}-{self.benchmark.name}",
            inputs=model.compute_cache_inputs() | inputs,
            outputs=(FEATURES_FILE,),
            write_outputs=partial(self._extract_from_images, extractor),
            cost=replace(net_cost, seconds=net_cost.seconds + image_count * cost.DETECTION_SECONDS),
            get_dependencies=lambda: [*get_extraction_dependencies(backend), *crop_hashes],
        )

    def create_scoring_step(self, feature_step: Step, methods: Sequence[str]) -> Step:
        """Return the step that scores the output of `feature_step`, and writes METHOD.npz for each of `methods`."""
        lmnn_settings = {name: METHODS[name].lmnn and projection.LMNN_SETTINGS for name in methods}
        settings = {name: [METHODS[name].alpha, METHODS[name].pca, lmnn_settings[name]] for name in methods}
        fold_count = sum(pairs.fold_count for pairs in self.benchmark.pair_sets)
        lmnn_count = sum(METHODS[name].lmnn for name in methods)
        return Step(
            self.work_directory / "scores" / feature_step.prefix.name,
            inputs={"pairs": self.benchmark.pairs_hash, "methods": settings},
            outputs=tuple(f"{name}.npz" for name in methods),
            write_outputs=partial(self._score_features, feature_step, methods),
            cost=cost.estimate_scoring(self.shape.fc, fold_count, len(methods), lmnn_count),
            input_steps=(feature_step,),
            get_dependencies=partial(hash_constants, *SCORING_MODULES),
        )

    def _create_extractor(self, model: ModelDescription) -> NetExtractor:
        return NetExtractor(model, model.readout.crops or CROP_COUNTS[self.benchmark.name], "auto", self.backend)

    def _crop_images(self, preprocessing: Preprocessing, directory: Path) -> StepMetadata:
        paths = list(self.benchmark.image_paths.values())
        statistics, crops = CropStatistics(), []
        for path, face, _ in crop_faces(paths, load_image_file, FaceCropper(preprocessing), skip_unreadable=False):
            assert face
            statistics.add_face(path.name, face)
            crops.append(face.pixels)
        save_arrays(directory / FACES_FILE, paths=list(self.benchmark.image_paths), pixels=np.stack(crops))
        return {key: value for key, value in statistics.to_dict().items() if key != "missed"}

    def _extract_from_crops(self, training_step: Step, directory: Path) -> None:
        arrays = load_arrays(self.face_step.directory / FACES_FILE, required=("paths", "pixels"))
        crops = dict(zip(arrays["paths"].tolist(), arrays["pixels"], strict=True))
        model_paths = training_step.directory / DEPLOY_FILE, training_step.directory / WEIGHTS_FILE
        extractor = self._create_extractor(describe_model(*model_paths, already_cropped=True))
        features = extractor(self.benchmark.directory, list(crops), crops.__getitem__)
        # The extractor did not crop, so the cropping step's statistics replace its own.
        retained = {key: value for key, value in features.provenance.items() if key not in ("preprocessing", "missed")}
        replace(features, provenance=retained | self.face_step.metadata).save(directory / FEATURES_FILE)

    def _extract_from_images(self, extractor: NetExtractor, directory: Path) -> None:
        def extract_features(names: list[str]) -> Features:
            return extractor(self.benchmark.directory, names, lambda name: read_image(self.benchmark.image_paths[name]))

        names = list(self.benchmark.image_paths)
        sizes = [blob.shape[1] for blob in extract_features(names[:1]).blobs.values()]
        if sizes[0] != sizes[-1]:
            raise InputError(f"--blobs have sizes {sizes}; fusion needs equal sizes. To test only LMNN, pass --blob")
        extract_features(names).save(directory / FEATURES_FILE)

    def _score_features(self, feature_step: Step, methods: Sequence[str], directory: Path) -> None:
        features = Features.load(feature_step.directory / FEATURES_FILE)
        is_external = not feature_step.input_steps  # the other nets' training sets already exclude the test identities
        pair_sets = [
            exclude_training_identities(pairs, features) if is_external else (pairs, None)
            for pairs in self.benchmark.pair_sets
        ]
        for name in methods:
            results = []
            for pairs, overlap in pair_sets:
                vectors = scorers.fuse_features(features, pairs.find_feature_rows(features.paths), METHODS[name].alpha)
                scorer = scorers.CosineScorer(vectors, METHODS[name], features.provenance)
                results.append(cross_validation.cross_validate(pairs, scorer))
                if overlap:
                    results[-1].details["training_overlap"] = overlap
            save_scores(directory / f"{name}.npz", results)
