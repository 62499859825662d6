"""Training a verifier's net: by fine-tuning, from scratch, or without labels on mutual nearest neighbours."""

import logging
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np

from caffe.core.weights import load_weights
from caffe.formats.arrays import array_to_datum
from caffe.formats.database import write_database
from caffe.formats.upgrade import read_net, read_solver
from caffe.proto import caffe_pb2 as pb
from caffe.solvers.solver import Solver
from caffe.solvers.training import run_solver
from caffe.system import runtime
from faceverify.config import Preprocessing
from faceverify.images import SourceImage
from faceverify.models import compact, siamese
from faceverify.models.builder import TRAIN_LMDB, TrainingDirectories, format_prototxt, get_prototxt_name
from faceverify.models.hog import write_hog_net
from faceverify.models.model_spec import ModelDescription, describe_model
from faceverify.models.schedule import Schedule
from faceverify.models.siamese_config import EncoderShape, EpochConfig, MiningConfig
from faceverify.siamese.face_store import PASSTHROUGH_CROPPER, ImageEntry
from faceverify.siamese.initial_embeddings import compute_tight_crop_differences
from faceverify.siamese.pipeline import ImageSelection, MiningOptions, prepare_training_directory
from faceverify.siamese.whitening import fit_whitening
from faceverify.verifier.encoder import Readout
from faceverify.verifier.fitting.config import FitConfig, NetFiles
from faceverify.verifier.fitting.face_dataset import FaceDataset

FINE_TUNING_BATCH_SIZE = 32
FINE_TUNING_LEARNING_RATE = 1e-4
DEFAULT_FINE_TUNING_EPOCHS, MAX_DEFAULT_FINE_TUNING_ITERATIONS = 5, 200
HEAD_LAYER = "verifier/head"
SOLVER_FILE = get_prototxt_name(compact.NAME, "solver")

logger = logging.getLogger(__name__)


def train_from_scratch(dataset: FaceDataset, settings: Preprocessing, config: FitConfig, directory: Path) -> NetFiles:
    """Train the compact net on `dataset` with `config`, and return the paths of its files in `directory`.

    `settings` is the preprocessing of the crops in `dataset`.
    """
    schedule = compact.compute_compact_schedule(len(dataset.faces), 1, dataset.identity_count, config.epochs)
    net_config = compact.CompactConfig(schedule, preprocessing=settings, seed=config.seed)
    _write_training_files(dataset, net_config, directory)
    deploy = directory / get_prototxt_name(compact.NAME, "deploy")
    return NetFiles(deploy, _train_and_save_weights(_create_solver(directory), directory))


def fine_tune_net(net: ModelDescription, dataset: FaceDataset, config: FitConfig, directory: Path) -> Path:
    """Fine-tune `net` on `dataset` with `config`, and return the path of the new caffemodel in `directory`.

    Training uses the compact net's augmentation and loss.

    Class vectors are initialised to the identities' mean embeddings, as random ones would destroy the learned features.
    """
    blob = net.readout.blobs[-1]
    embeddings = Readout({blob: 1.0})(dataset.compute_blobs(net, [blob]))
    iterations = math.ceil(len(dataset.faces) * (config.epochs or DEFAULT_FINE_TUNING_EPOCHS) / FINE_TUNING_BATCH_SIZE)
    if not config.epochs:
        iterations = min(iterations, MAX_DEFAULT_FINE_TUNING_ITERATIONS)
    schedule = Schedule(FINE_TUNING_BATCH_SIZE, iterations)
    net_config = compact.CompactConfig(schedule, input_size=net.input_size, preprocessing=net.preprocessing)
    _write_training_files(dataset, replace(net_config, seed=config.seed), directory)
    backbone_names = _replace_backbone(directory / get_prototxt_name(compact.NAME, "train_val"), net.deploy, blob)
    solver = _create_solver(directory, type="Adam", base_lr=FINE_TUNING_LEARNING_RATE, weight_decay=0)
    load_weights(solver.net.graph, net.weights, backbone_names)
    class_sums = np.zeros((dataset.identity_count, embeddings.shape[1]), np.float32)
    np.add.at(class_sums, dataset.labels, embeddings)
    solver.net.params[HEAD_LAYER][0].data[...] = class_sums / np.bincount(dataset.labels)[:, None]
    return _train_and_save_weights(solver, directory)


def _replace_backbone(train_net_path: Path, deploy: Path, embedding_blob: str) -> set[str]:
    """Replace the backbone in the prototxt `train_net_path` by the layers of `deploy`, and return their names.

    The classifier's input becomes `embedding_blob`.
    """
    input_layer, *backbone = read_net(deploy).layer
    first_layers = {layer.type: layer for layer in reversed(read_net(train_net_path).layer)}
    data, augment, head, loss = (first_layers[name] for name in ("Data", "Augment", "CosineMargin", "SoftmaxWithLoss"))
    data.top[0] = augment.bottom[0] = augment.top[0] = input_layer.top[0]
    head.bottom[0] = embedding_blob
    head.name = head.top[0] = loss.bottom[0] = HEAD_LAYER
    for layer in backbone:
        if layer.type == "BatchNorm":
            layer.batch_norm_param.use_global_stats = True  # few identities would bias the statistics
    net = pb.NetParameter(layer=[data, augment, *backbone, head, loss])
    train_net_path.write_text(format_prototxt(net), encoding="utf-8")
    return {layer.name for layer in backbone}


def _write_training_files(dataset: FaceDataset, net_config: compact.CompactConfig, directory: Path) -> None:
    """Write `dataset` as an LMDB, and the prototxts of `net_config` adapted to it, into `directory`."""
    records = (
        (b"%08d" % index, array_to_datum(face.transpose(2, 0, 1), label).SerializeToString())
        for index, (face, label) in enumerate(zip(dataset.faces, dataset.labels.tolist(), strict=True))
    )
    write_database(directory / TRAIN_LMDB, records)
    schedule = replace(net_config.schedule, draws_at_random=True)  # an identity's records are adjacent
    directories = TrainingDirectories(directory, directory, directory)
    net_config = replace(net_config, schedule=schedule, class_count=dataset.identity_count, directories=directories)
    for name, text in compact.generate_prototxts(net_config).items():
        (directory / name).write_text(text, encoding="utf-8")


def _create_solver(directory: Path, **overrides: Any) -> Solver:
    """Return the solver in `directory`, with the SolverParameter fields `overrides`.

    Tests and snapshots are disabled, because only the final weights are evaluated.
    """
    settings = read_solver(directory / SOLVER_FILE)
    for name in ("test_iter", "test_interval", "snapshot"):
        settings.ClearField(name)
    settings.MergeFrom(pb.SolverParameter(snapshot_after_train=False, **overrides))
    return Solver(directory / SOLVER_FILE, settings)


def _train_and_save_weights(solver: Solver, directory: Path) -> Path:
    train_solver(solver, directory / SOLVER_FILE)
    solver.net.save(directory / "trained.caffemodel")
    return directory / "trained.caffemodel"


def train_solver(solver: Solver, solver_path: Path) -> None:
    """Run `solver`, which was read from `solver_path`, without Caffe's signal handlers.

    A fit cannot be resumed, so a signal aborts it immediately and writes no snapshot.
    """
    logger.info(f"Training for {solver.param.max_iter:,} batches")
    run_solver(solver, solver_path, precision="auto", signal_effects={})


def fit_hog_net(dataset: FaceDataset, preprocessing: Preprocessing, directory: Path) -> NetFiles:
    """Write a HOG net with `preprocessing` to `directory`, and return the paths of its files.

    Its whitening layer is fitted to `dataset` in closed form.
    """
    unwhitened_net = describe_model(*write_hog_net(directory, preprocessing, None), already_cropped=True)
    entries = [ImageEntry(str(i), True, None, partial(SourceImage, face)) for i, face in enumerate(dataset.faces)]
    gpu: Any = runtime.get_current_device()  # `gpu` parameters go to `resolve_device`, which also accepts a device
    differences = compute_tight_crop_differences(entries, PASSTHROUGH_CROPPER, gpu)
    features = dataset.compute_blobs(unwhitened_net, ["fc6"])["fc6"]
    projection = fit_whitening(features, MiningConfig.mutual_k, gpu, differences)
    return NetFiles(*write_hog_net(directory, preprocessing, projection))


def train_contrastive_net(
    dataset: FaceDataset, preprocessing: Preprocessing, epochs: float, directory: Path, seed: int
) -> NetFiles:
    """Train the contrastive net on `dataset` for `epochs` epochs, and return the paths of its files in `directory`.

    The training pairs are mined with the HOG net. `preprocessing` is that of the crops in `dataset`, and `seed` is the
    random seed.
    """
    face_directory, training_directory = directory / "faces", directory / "siamese"
    face_directory.mkdir()
    for index, face in enumerate(dataset.faces):
        (face_directory / f"{index}.png").write_bytes(cv2.imencode(".png", face)[1].tobytes())
    size = Preprocessing.for_input(EncoderShape.input_size).stored_size
    options = MiningOptions(
        shape=EncoderShape(),
        preprocessing=replace(preprocessing, stored_size=size, detector="none", face_crop="whole", align=False),
        cascade=None,
        mining=MiningConfig(),
        epochs=EpochConfig(contrastive_epochs=math.ceil(epochs)),
        model=None,
        dinov2=False,
        true_pairs=False,
        seed=seed,
        gpu=cast(Any, runtime.get_current_device()),
    )
    selection = ImageSelection(face_directory, None, None, 1, [], unlabelled=True)
    prepare_training_directory(selection, training_directory, options)
    directories = siamese.get_directories(training_directory)
    solver_path = directories.nets / get_prototxt_name(siamese.CONTRASTIVE, "solver")
    train_solver(Solver(solver_path), solver_path)
    return NetFiles(*siamese.get_model_paths(directories, siamese.CONTRASTIVE))
