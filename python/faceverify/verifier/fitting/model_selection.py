"""Selecting the net and readout that perform best on held-out identities."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from caffe.formats.fingerprints import merge_fingerprints, read_data_fingerprints
from faceverify.config import ModelOptions, Preprocessing
from faceverify.errors import InputError
from faceverify.models.model_spec import ModelDescription, describe_model
from faceverify.verifier.encoder import Readout
from faceverify.verifier.fitting import readout_selection, training
from faceverify.verifier.fitting.config import FitConfig
from faceverify.verifier.fitting.error_rates import PairScores
from faceverify.verifier.fitting.face_dataset import FaceDataset
from faceverify.verifier.fitting.readout_selection import MIN_TEST_IDENTITIES, Trial
from faceverify.verifier.model_directory import import_model

MIN_FINE_TUNING_IDENTITIES = 60  # with fewer, the held-out half could rarely confirm a false-accept rate of 1%


@dataclass(frozen=True, eq=False)
class Candidate:
    """A verifier without thresholds, with its held-out scores. `skipped_steps` explains the steps not evaluated."""

    net: ModelDescription
    readout: Readout
    training_set: FaceDataset | None
    held_out_set: FaceDataset
    embeddings: np.ndarray
    scores: PairScores
    trials: list[Trial]
    skipped_steps: list[str]


def train_new_model(
    dataset: FaceDataset, preprocessing: Preprocessing, config: FitConfig, directory: Path, rng: np.random.Generator
) -> Candidate:
    """Train a net on a random split of `dataset`, and return it as a candidate scored on the held-out identities.

    `preprocessing` is that of the crops in `dataset`, and `config` selects the net. `rng` samples the split. The net's
    files are written to `directory`.
    """
    training_set, held_out_set = dataset.split_identities(rng)
    if config.is_labelled:
        files = training.train_from_scratch(training_set, preprocessing, config, directory)
    elif config.epochs:
        files = training.train_contrastive_net(training_set, preprocessing, config.epochs, directory, config.seed)
    else:
        files = training.fit_hog_net(training_set, preprocessing, directory)
    trained = describe_model(*files, ModelOptions(blobs=() if config.is_labelled else ("fc7",)), already_cropped=True)
    stored_size = trained.preprocessing.stored_size
    trained = replace(trained, preprocessing=replace(preprocessing, stored_size=stored_size))
    trained = replace(trained, cascade=config.model_options.cascade, landmark_model=config.model_options.landmark_model)
    net = import_model(trained, directory / "trained", (training_set.encode_fingerprints(),))
    if stored_size < preprocessing.stored_size:
        held_out_set = held_out_set.resize_faces(stored_size)
    return _evaluate_net(net, held_out_set, config, training_set)


def adapt_model(
    dataset: FaceDataset, net: ModelDescription, config: FitConfig, directory: Path, rng: np.random.Generator
) -> Candidate:
    """Return `net` as a candidate with the best readout for `dataset`, fine-tuned if that improves the held-out scores.

    `config` enables fine-tuning, `rng` samples the identity split, and fine-tuned files are written to `directory`.

    Fine-tuning uses identities that could calibrate the threshold, so it must outperform `net`'s best readout.
    """
    training_set, held_out_set = dataset.split_identities(rng)
    min_identity_count = 2 * MIN_TEST_IDENTITIES if config.epochs else MIN_FINE_TUNING_IDENTITIES
    is_testable = readout_selection.has_enough_identities(held_out_set.sample_scored_images().labels)
    trials = []
    skipped_steps = []
    if config.calibrate_only or config.epochs == 0:
        pass
    elif not config.epochs and config.initial_model != "compact":
        skipped_steps.append("Not tried: Fine-tuning the net of --model needs --epochs.")
    elif dataset.identity_count < min_identity_count or not is_testable:
        skipped_steps.append(f"Not tried: Fine-tuning needs {min_identity_count} identities with at least two images.")
    else:
        weights = training.fine_tune_net(net, training_set, config, directory)
        fingerprints = merge_fingerprints(read_data_fingerprints(net.weights), [training_set.encode_fingerprints()])
        tuned_net = import_model(replace(net, weights=weights), directory / "tuned", fingerprints)
        baseline = _evaluate_net(net, held_out_set, config)
        tuned = _evaluate_net(tuned_net, held_out_set, config, training_set)
        trials.append(readout_selection.run_paired_t_test("Fine-tuning", baseline.scores, tuned.scores, config.far))
        if trials[0].is_accepted:
            return replace(tuned, trials=tuned.trials + trials)
    original = _evaluate_net(net, dataset, config)
    return replace(original, trials=original.trials + trials, skipped_steps=original.skipped_steps + skipped_steps)


def _evaluate_net(
    net: ModelDescription, held_out_set: FaceDataset, config: FitConfig, training_set: FaceDataset | None = None
) -> Candidate:
    """Return `net` as a candidate scored on a sample of `held_out_set`.

    The readout is selected if `config` enables selection and the sample has enough identities. `training_set` is the
    data that `net` was trained on in this fit, or None.
    """
    blob_names = list(reversed(net.readout.blobs))  # the embedding, then a blob that may be fused with it
    main_blob = blob_names[0]
    sample = held_out_set.sample_scored_images()
    blobs = sample.compute_blobs(net, blob_names)
    blobs = {name: rows for name, rows in blobs.items() if rows.shape == blobs[main_blob].shape}
    readout = Readout({main_blob: 1.0})
    if np.ptp(readout(blobs), axis=0).max() < 1e-5:
        raise InputError(f"blob {main_blob} varies by under 1e-5 across faces; check its weights, mean and scale")
    should_select = config.is_labelled and not config.calibrate_only
    if should_select and readout_selection.has_enough_identities(sample.labels):
        rng = np.random.default_rng(config.seed)
        readout, scores, trials = readout_selection.select_readout(blobs, sample.labels, config.far, rng)
        return Candidate(net, readout, training_set, sample, readout(blobs), scores, trials, skipped_steps=[])
    note = f"Not tried: Fusion, PCA and LMNN need {MIN_TEST_IDENTITIES} held-out identities with at least two images."
    scores = PairScores.from_embeddings(readout(blobs), sample.labels)
    return Candidate(net, readout, training_set, sample, readout(blobs), scores, [], [note] if should_select else [])
