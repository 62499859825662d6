"""The entry point of `faceverify fit`: load faces, select a model, calibrate it and write its directory."""

import json
import logging
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from caffe.system import runtime
from caffe.system.atomic_write import atomic_path
from caffe.system.log import suppress_info_logs
from caffe.system.output_guard import check_output, protect_inputs
from caffe.system.temporary_files import PREFIX, enable_watchdog
from faceverify.config import Preprocessing
from faceverify.datasets.identities.training_identities import TrainingIdentities
from faceverify.errors import InputError
from faceverify.models import compact, hog
from faceverify.models.model_spec import ModelDescription, describe_model
from faceverify.models.siamese_config import LARGE_CROP_SIZE
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.preprocessing.metadata import read_supervision
from faceverify.report import REPORT_FILE, write_report
from faceverify.storage.hashing import compute_sha256
from faceverify.storage.output_directory import archive_copy
from faceverify.storage.provenance import hash_source_path
from faceverify.verifier import model_directory
from faceverify.verifier.fitting import face_dataset
from faceverify.verifier.fitting.config import FitConfig, NetFiles
from faceverify.verifier.fitting.face_dataset import MAX_SCORED_IMAGES, ExcludedImages, FaceDataset
from faceverify.verifier.fitting.model_calibration import calibrate_candidate
from faceverify.verifier.fitting.model_selection import Candidate, adapt_model, train_new_model
from faceverify.verifier.fitting.summary import FitResult
from faceverify.verifier.model_directory import VerifierModel
from faceverify.verifier.results import check_far

MAX_TRAINING_IMAGES = 50_000  # with a new net or explicit epochs
MIN_IDENTITY_COUNTS = {"scratch": 4, "siamese": 20}  # by initial model; any other needs 2
_SYSTEM_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}

logger = logging.getLogger(__name__)


def run_fit(image_directory: Path, output_directory: Path, config: FitConfig) -> FitResult:
    """Fit and calibrate a verifier, and write its model directory atomically.

    Parameters
    ----------
    image_directory
        Has one subdirectory per identity, unless `config` selects fitting without labels.
    output_directory
        Must be absent, empty, or an earlier fit to `image_directory`.
    config
        The initial model, the false-accept rate and the training options.

    Returns
    -------
    FitResult
        The model, with its held-out scores and the excluded images.

    Raises
    ------
    InputError
        If an option is invalid, there are too few usable images, or `output_directory` cannot be replaced.
    """
    check_far(config.far)
    if config.initial_model == "compact":
        protect_inputs([model_directory.COMPACT_DIRECTORY])
    _check_output_directory(output_directory, image_directory)
    _remove_legacy_work_directories(output_directory.resolve().parent)
    device = runtime.resolve_device(config.device)
    with suppress_info_logs(), runtime.use_device(device), enable_watchdog(), atomic_path(output_directory) as staged:
        work_directory = staged.with_name(f"{staged.name}.work")  # in the temporary directory, under the watchdog
        work_directory.mkdir()
        result = _fit_model(image_directory, staged, work_directory, config)
        _check_output_directory(output_directory, image_directory)
        _archive_earlier_model(output_directory.resolve(), staged)
    return result


def _archive_earlier_model(directory: Path, new_directory: Path) -> None:
    """Copy the model in `directory` to a sibling, if the model in `new_directory` would refuse its templates."""
    try:
        earlier_id = model_directory.read_model(directory).model_id
    except InputError:
        return
    if earlier_id != model_directory.read_model(new_directory).model_id:
        archive_directory = archive_copy(directory, f"{directory.name}-")
        logger.warning(
            f"The earlier model is now in {archive_directory}. Its galleries and templates need it as their verifier."
        )


def _fit_model(image_directory: Path, output_directory: Path, work_directory: Path, config: FitConfig) -> FitResult:
    rng = np.random.default_rng(config.seed)
    source = face_dataset.open_image_directory(image_directory, config.is_labelled)
    if config.identity_list:
        source = face_dataset.select_listed_identities(source, config.identity_list)
    initial_model, prior = _describe_initial_model(config)
    net = model_directory.import_model(initial_model, work_directory / "initial") if initial_model else None
    cropper = net.create_cropper() if net else _create_new_cropper(config)
    training_identities = TrainingIdentities.read(initial_model.weights) if initial_model else None
    logger.info("; ".join([f"Found {len(source.identity_indices):,} images in {image_directory}", *source.notes]))
    max_image_count = MAX_TRAINING_IMAGES if config.epochs or not net else 2 * MAX_SCORED_IMAGES
    indices = face_dataset.sample_images(source, max_image_count, rng)
    dataset, excluded = face_dataset.load_faces(source, indices, cropper, work_directory, training_identities)
    _check_identity_count(dataset, excluded, image_directory, config)
    if net:
        candidate = adapt_model(dataset, net, config, work_directory, rng)
    else:
        candidate = train_new_model(dataset, cropper.preprocessing, config, work_directory, rng)
    if prior and (any(trial.is_accepted for trial in candidate.trials) or config.model_options.blobs):
        prior = None  # it describes another embedding
    model = replace(
        calibrate_candidate(candidate, config, prior, rng),
        metadata=_build_metadata(image_directory, config, candidate, excluded),
        projection_fingerprints=candidate.held_out_set.encode_fingerprints(),
    )
    result = FitResult(model, candidate, excluded, config.is_labelled)
    model_directory.write_model(model, output_directory)
    if config.report:
        write_report(result.build_report(source, cropper), output_directory / REPORT_FILE)
    return result


def _check_output_directory(directory: Path, image_directory: Path) -> None:
    """Raise InputError unless `directory` is absent, empty, or an earlier fit to `image_directory`."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file; --out must be a directory")
    if directory.resolve() == Path.cwd():
        raise InputError(f"--out {directory} cannot be the working directory, which fit would replace")
    foreign_names = {path.name for path in directory.iterdir()} - _SYSTEM_FILES if directory.exists() else set()
    if model_directory.MANIFEST_FILE in foreign_names:
        foreign_names -= {*model_directory.MODEL_FILES, REPORT_FILE}
    if foreign_names:
        foreign_path = directory / min(foreign_names)
        raise InputError(f"{foreign_path} is not an output of fit and would be deleted; choose an empty --out")
    check_output(directory, lambda path: _read_source_hash(path) in (None, hash_source_path(image_directory)))


def _read_source_hash(output_directory: Path) -> object:
    """Return the `source_hash` in the manifest of `output_directory`, or None if it is missing or unreadable."""
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        return json.loads((output_directory / model_directory.MANIFEST_FILE).read_bytes())["facts"]["source_hash"]
    return None


def _remove_legacy_work_directories(parent_directory: Path) -> None:
    """Delete the face crops that a terminated fit of an earlier release left in `parent_directory`.

    The temporary directories of those releases have no lock.
    """
    for crop_path in parent_directory.glob(f"{PREFIX}*/*.work/faces.bin"):
        temporary_directory = crop_path.parents[1]
        has_earlier_result = any(temporary_directory.glob("*.old"))
        shutil.rmtree(crop_path.parent if has_earlier_result else temporary_directory, ignore_errors=True)


def _describe_initial_model(config: FitConfig) -> tuple[ModelDescription | None, VerifierModel | None]:
    """Return the pretrained net of `config`, if it has one, and a calibrated model of that net, if one is known."""
    if isinstance(config.initial_model, NetFiles):
        model_directory.reject_python_layers(config.initial_model.deploy)
        return describe_model(*config.initial_model, config.model_options), None
    if config.initial_model != "compact":
        return None, None
    bundled = model_directory.read_model(model_directory.COMPACT_DIRECTORY)
    description = describe_model(bundled.net.deploy, bundled.net.weights, config.model_options)
    if description.preprocessing.detector == "landmarks" and not description.landmark_model:
        description = replace(description, landmark_model=bundled.net.landmark_model)
    return description, bundled


def _create_new_cropper(config: FitConfig) -> FaceCropper:
    """Return the face cropper for a net that is trained from scratch, with the overrides in `config`."""
    options = config.model_options
    defaults = Preprocessing.for_input(compact.INPUT_SIZE) if config.is_labelled else Preprocessing(LARGE_CROP_SIZE)
    input_size = compact.INPUT_SIZE if config.is_labelled else hog.INPUT_SIZE
    preprocessing = defaults.apply_overrides(options.overrides, input_size)
    return FaceCropper(preprocessing, options.cascade, refine_boxes=True, landmark_model=options.landmark_model)


def _check_identity_count(dataset: FaceDataset, excluded: ExcludedImages, directory: Path, config: FitConfig) -> None:
    min_count = MIN_IDENTITY_COUNTS.get(str(config.initial_model), 2)
    if dataset.identity_count >= min_count:
        return
    unit = "identities with a usable image" if config.is_labelled else "usable images"
    sentences = [f"this fit needs at least {min_count} {unit}, and {directory} has {dataset.identity_count}."]
    sentences += excluded.format_notes()
    if excluded.training_overlap:
        sentences.append("Error rates on training identities are far too low; pass images of other identities.")
    elif excluded.missed:
        sentences.append("If the images are already cropped faces, try --detector none.")
    raise InputError(" ".join(sentences))


def _build_metadata(source_path: Path, config: FitConfig, candidate: Candidate, excluded: ExcludedImages) -> dict:
    """Return the manifest's metadata for the fit of `candidate` to `source_path` with `config`.

    `excluded` supplies the training overlap. The metadata has no identity name or path, because the model may be
    distributed.
    """

    def count_images(dataset: FaceDataset) -> dict[str, int | None]:
        return {"photos": len(dataset.faces), "people": dataset.identity_count if config.is_labelled else None}

    weights = config.initial_model.weights if isinstance(config.initial_model, NetFiles) else None
    return {
        "start": weights.name if weights else config.initial_model,
        "start_sha256": weights and compute_sha256(weights),
        "supervision": read_supervision(candidate.net.weights),
        "trained_on": candidate.training_set and count_images(candidate.training_set),
        "calibrated_on": count_images(candidate.held_out_set),
        "kept": [trial.step for trial in candidate.trials if trial.is_accepted],
        "seed": config.seed,
        "source_hash": hash_source_path(source_path),
        "overlap_status": excluded.overlap_status,
        "excluded_identities": excluded.training_identity_count,
    }
