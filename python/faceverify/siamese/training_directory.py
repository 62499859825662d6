"""Writing the ImageData lists of a Siamese net, and prototxts with the matching schedule.

A sample is an array row: one or two face indices, then a label.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from caffe.formats.database import FINGERPRINTS_FILE, NOTES_FILE
from caffe.system.atomic_write import write_text
from faceverify.errors import InputError
from faceverify.metric_learning.clustering import compute_cluster_statistics, compute_pair_cosines
from faceverify.metric_learning.pair_mining import find_mutual_neighbors, mine_pairs
from faceverify.metric_learning.projection import Projection, compute_mean_vector, normalize_rows
from faceverify.models import cluster_net, siamese
from faceverify.models.siamese import AUTOENCODER, BASELINE, CONTRASTIVE, SIAMESE, SiameseConfig, SiameseSchedule
from faceverify.models.siamese_config import BATCH_SIZE, EpochConfig, MiningConfig
from faceverify.models.siamese_layers import BRANCHES
from faceverify.preprocessing.metadata import LABEL_FREE, encode_data_notes
from faceverify.siamese.face_store import FaceStore
from faceverify.siamese.whitening import IDENTICAL_EMBEDDINGS_MESSAGE

LABELLED = "identity labels"
VALIDATION_FRACTION = 0.05
CLASSIFIER_LIST_EPOCHS = 20
CONTRASTIVE_LIST_EPOCHS = 8  # shuffled separately, because a list's order fixes the negatives in a batch


@dataclass(frozen=True, eq=False)
class TrainingLists:
    """Training and validation samples. One pass over `train` amounts to `epoch_count` epochs."""

    train: np.ndarray
    validation: np.ndarray
    epoch_count: int = 1

    def write_files(self, directory: Path, net: str, file_names: list[str]) -> None:
        for is_validation, samples in ((False, self.train), (True, self.validation)):
            *columns, labels = samples.T
            for branch, indices in zip(BRANCHES, columns, strict=False):
                path = directory / siamese.get_list_path(net, is_validation, branch)
                path.parent.mkdir(parents=True, exist_ok=True)
                lines = (f"{file_names[index]} {label}\n" for index, label in zip(indices, labels, strict=True))
                with path.open("w", encoding="utf-8") as file:
                    file.writelines(lines)


def split_pairs_by_anchor(samples: np.ndarray, rng: np.random.Generator) -> TrainingLists:
    """Split `samples` into training and validation lists by anchors that are drawn from `rng`.

    No training sample contains a validation anchor. The validation list is truncated to full batches if it has any.
    """
    anchors = np.unique(samples[:, 0])
    validation_anchors = rng.permutation(anchors)[: max(1, round(VALIDATION_FRACTION * len(anchors)))]
    is_held_out = np.isin(samples[:, :-1], validation_anchors)
    train = rng.permutation(samples[~is_held_out.any(axis=1)])
    validation = rng.permutation(samples[is_held_out[:, 0]])
    if not len(train):
        raise InputError(f"all {len(samples):,} pairs are held out; add images or lower --positive-threshold")
    return TrainingLists(train, validation[: len(validation) // BATCH_SIZE * BATCH_SIZE or None])


def build_image_lists(labels: np.ndarray, rng: np.random.Generator) -> TrainingLists:
    """Return lists of the faces whose item of `labels` is not negative, split by `rng`."""
    return split_pairs_by_anchor(np.column_stack([np.arange(len(labels)), labels])[labels >= 0], rng)


def build_classifier_lists(identity_indices: np.ndarray, rng: np.random.Generator) -> TrainingLists:
    """Return the lists for a classifier of `identity_indices`. `rng` draws the training samples with replacement.

    With few images per identity, a fixed cyclic order trains a less accurate classifier.
    """
    lists = build_image_lists(identity_indices, rng)
    train = rng.choice(lists.train, CLASSIFIER_LIST_EPOCHS * len(lists.train))
    return TrainingLists(train, lists.validation, CLASSIFIER_LIST_EPOCHS)


def build_pair_lists(positives: np.ndarray, negatives: np.ndarray, rng: np.random.Generator) -> TrainingLists:
    labels = np.repeat([1, 0], [len(positives), len(negatives)])
    return split_pairs_by_anchor(np.column_stack([np.concatenate([positives, negatives]), labels]), rng)


def build_contrastive_lists(positives: np.ndarray, face_count: int, rng: np.random.Generator) -> TrainingLists:
    """Return lists of the pairs `positives` and the self pairs of `face_count` faces, shuffled by `rng`.

    Validation samples are repeated to fill one batch, which the loss requires.
    """
    self_pairs = np.arange(face_count).repeat(2).reshape(-1, 2)
    pairs = np.concatenate([positives, self_pairs])
    lists = build_pair_lists(pairs, pairs[:0], rng)
    train = np.concatenate([rng.permutation(lists.train) for _ in range(CONTRASTIVE_LIST_EPOCHS)])
    validation = np.resize(lists.validation, (max(len(lists.validation), BATCH_SIZE), 3))
    return TrainingLists(train, validation, CONTRASTIVE_LIST_EPOCHS)


def sample_true_pairs(identity_indices: np.ndarray, k: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `k` genuine pairs per face, and about as many impostor pairs, for the supervised controls.

    `identity_indices` has the label of each face, and `rng` draws the pairs.
    """
    groups = np.split(np.argsort(identity_indices, kind="stable"), np.bincount(identity_indices).cumsum()[:-1])
    pair_blocks = [
        np.column_stack([group, np.roll(group, shift)])
        for group in map(rng.permutation, groups)
        for shift in range(1, min(k + 1, len(group)))
    ]
    if not pair_blocks:
        raise InputError(f"all {len(groups):,} identities have one image; true pairs need an identity with at least 2")
    positives = np.concatenate(pair_blocks)
    negatives = shuffle_second_images(positives, rng)
    return positives, negatives[identity_indices[negatives[:, 0]] != identity_indices[negatives[:, 1]]]


def shuffle_second_images(pairs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.column_stack([pairs[:, 0], rng.permutation(pairs[:, 1])])


def compute_pair_statistics(
    pairs: np.ndarray, vectors: np.ndarray, identity_indices: np.ndarray | None, *, is_positive: bool = True
) -> dict[str, Any]:
    """Return the count, mean cosine and purity of `pairs`, which are indices into the unit `vectors`.

    Purity is the fraction of pairs that are genuine if `is_positive`, and otherwise the fraction of impostor pairs. It
    is None if `identity_indices` is None.
    """
    if not len(pairs):
        return {"pairs": 0, "mean_cosine": None, "purity": None}
    purity = None
    if identity_indices is not None:
        purity = float(np.mean((identity_indices[pairs[:, 0]] == identity_indices[pairs[:, 1]]) == is_positive))
    return {"pairs": len(pairs), "mean_cosine": float(compute_pair_cosines(vectors, pairs).mean()), "purity": purity}


def compute_max_purity(identity_indices: np.ndarray, k: int) -> float:
    """Return the upper bound on purity if every face is paired with `k` neighbours, given `identity_indices`."""
    k = min(k, len(identity_indices) - 1)
    return float(np.minimum(np.bincount(identity_indices)[identity_indices] - 1, k).mean() / k)


@dataclass(frozen=True, eq=False)
class Embeddings:
    """One vector per face. `supervision` is LABEL_FREE only if `source` is known to be trained without labels."""

    vectors: np.ndarray
    source: str
    supervision: str
    overlap_count: int | None = None  # faces of identities that `source` was trained on, if its weights record them

    @classmethod
    def from_whitening(cls, vectors: np.ndarray, projection: Projection, source: str) -> Embeddings:
        """Return the embeddings that `projection` computes from the `vectors` of the label-free model `source`."""
        blocks = np.array_split(vectors, len(vectors) // 4096 + 1)
        return cls(np.concatenate([projection(block) for block in blocks]), f"{source}, whitened", LABEL_FREE)

    @property
    def inherited_supervision(self) -> str:
        """The supervision of a net that is trained on pairs mined from these embeddings."""
        return f"{self.supervision}; pairs mined from {self.source}"


def normalize_centered_rows(vectors: np.ndarray) -> np.ndarray:
    return normalize_rows(vectors - compute_mean_vector(vectors))


@dataclass(frozen=True)
class TrainingDirectory:
    """A directory of training lists and prototxts for `faces`.

    Every `write_` method writes one net's files under `path`, and returns their statistics. Only the
    `write_true_` methods and `write_baseline_net` train on labels; the others use labels only to measure purity.
    """

    path: Path
    faces: FaceStore
    config: SiameseConfig
    epochs: EpochConfig
    gpu: int | None = None

    def write_autoencoder(self) -> dict[str, Any]:
        lists = build_image_lists(np.zeros(len(self.faces.entries), int), self._create_rng())
        return self._write_net(AUTOENCODER, lists, LABEL_FREE)

    def write_siamese_net(self, embeddings: Embeddings, mining: MiningConfig) -> dict[str, Any]:
        """Write the Siamese net, with pairs that Algorithm 1 mines from `embeddings` with the settings `mining`."""
        vectors = normalize_centered_rows(embeddings.vectors)
        x, y = np.split(vectors, [self.faces.x_count])
        thresholds = mining.positive_threshold, mining.negative_threshold
        positives, negatives = mine_pairs(x, y, mining.k, *thresholds, self.gpu)
        for index, (kind, pairs, candidates) in enumerate([("positive", positives, x), ("negative", negatives, y)]):
            if not len(pairs):
                nearest = mine_pairs(x, y, 1, -1, -1, self.gpu)[index]
                if not len(nearest):
                    raise InputError(IDENTICAL_EMBEDDINGS_MESSAGE)
                max_cosine = (x[nearest[:, 0]] * candidates[nearest[:, 1]]).sum(axis=1).max()
                raise InputError(
                    f"no {kind} pair reaches --{kind}-threshold {thresholds[index]:g}; "
                    f"the maximum cosine is {max_cosine:.3f}, so set the threshold well below it"
                )
        negatives[:, 1] += len(x)
        lists = build_pair_lists(positives, negatives, self._create_rng())
        labels = self._purity_labels
        return self._write_net(SIAMESE, lists, embeddings.inherited_supervision) | {
            "positives": compute_pair_statistics(positives, vectors, labels)
            | {"candidates": len(x) * min(mining.k, len(x) - 1)},
            "negatives": compute_pair_statistics(negatives, vectors, labels, is_positive=False)
            | {"candidates": len(x) * min(mining.k, len(y))},
            "purity_cap": None if labels is None else compute_max_purity(labels[: len(x)], mining.k),
        }

    def write_random_negative_net(self, embeddings: Embeddings, mining: MiningConfig) -> dict[str, Any]:
        """Write the Siamese net, with random negatives, and positives mined from `embeddings`.

        The positives are the `mining.k` nearest neighbours within X and within Y. This control differs from
        `write_true_pair_net` only in its positives.
        """
        vectors = normalize_centered_rows(embeddings.vectors)
        x_pairs, y_pairs = (
            mine_pairs(subset, subset[:0], mining.k, mining.positive_threshold, gpu=self.gpu)[0]
            for subset in np.split(vectors, [self.faces.x_count])
        )
        positives = np.concatenate([x_pairs, y_pairs + self.faces.x_count])
        rng = self._create_rng()
        lists = build_pair_lists(positives, shuffle_second_images(positives, rng), rng)
        statistics = compute_pair_statistics(positives, vectors, self._purity_labels)
        return self._write_net(SIAMESE, lists, embeddings.inherited_supervision) | {"positives": statistics}

    def write_true_pair_net(self, k: int) -> dict[str, Any]:
        """Write a supervised control of the Siamese net, with up to `k` positives per face and random negatives."""
        rng = self._create_rng()
        lists = build_pair_lists(*sample_true_pairs(self.faces.identity_indices, k, rng), rng)
        return self._write_net(SIAMESE, lists, LABELLED)

    def write_true_split_net(self, k: int) -> dict[str, Any]:
        """Write a supervised control with Algorithm 1's layout: up to `k` positives in X, and negatives from Y.

        All its pairs are correct, so it shows the effect of that layout alone.
        """
        rng, x_count = self._create_rng(), self.faces.x_count
        positives, _ = sample_true_pairs(self.faces.identity_indices[:x_count], k, rng)
        negatives = np.column_stack([positives[:, 0], rng.integers(x_count, len(self.faces.entries), len(positives))])
        return self._write_net(SIAMESE, build_pair_lists(positives, negatives, rng), LABELLED)

    def write_contrastive_net(self, embeddings: Embeddings, mining: MiningConfig) -> dict[str, Any]:
        """Write the contrastive net. Its positives are the `mining.mutual_k` mutual neighbours in `embeddings`."""
        vectors = normalize_centered_rows(embeddings.vectors)
        positives = find_mutual_neighbors(vectors, mining.mutual_k, self.gpu)
        lists = build_contrastive_lists(positives, len(vectors), self._create_rng())
        statistics = compute_pair_statistics(positives, vectors, self._purity_labels)
        return self._write_net(CONTRASTIVE, lists, embeddings.inherited_supervision) | {"positives": statistics}

    def write_cluster_net(self, cluster_indices: np.ndarray, round_number: int, supervision: str) -> dict[str, Any]:
        """Write the cluster net of `round_number`, which classifies the faces whose `cluster_indices` are not -1."""
        lists = build_image_lists(cluster_indices, self._create_rng())
        sample_count = self.epochs.cluster_epochs * len(cluster_indices)
        train_count, validation_count = len(lists.train), len(lists.validation)
        schedule = cluster_net.compute_schedule(sample_count, train_count, validation_count, self.epochs.max_iterations)
        config = replace(self.config, identity_count=int(cluster_indices.max()) + 1)
        prototxts = cluster_net.generate_prototxts(config, schedule, round_number)
        self._write_files(cluster_net.NAME, lists, supervision, prototxts)
        statistics = compute_cluster_statistics(cluster_indices, self._purity_labels)
        counts = {"train": train_count, "held_out": validation_count, "iterations": schedule.iterations}
        return {"supervision": supervision, **counts, "positives": statistics}

    def write_baseline_net(self) -> dict[str, Any]:
        config = replace(self.config, identity_count=int(self.faces.identity_indices.max()) + 1)
        lists = build_classifier_lists(self.faces.identity_indices, self._create_rng())
        return replace(self, config=config)._write_net(BASELINE, lists, LABELLED)

    @property
    def _purity_labels(self) -> np.ndarray | None:
        return self.faces.identity_indices if self.faces.is_labelled else None

    def _create_rng(self) -> np.random.Generator:
        """Return a new generator, so that the lists of one net do not depend on those of another."""
        return np.random.default_rng(self.config.seed)

    def _write_net(self, net: str, lists: TrainingLists, supervision: str) -> dict[str, Any]:
        train_count = math.ceil(len(lists.train) / lists.epoch_count)
        epoch_count = self.epochs.get_epoch_count(net)
        schedule = SiameseSchedule(train_count, len(lists.validation), epoch_count, self.epochs.max_iterations)
        self._write_files(net, lists, supervision, siamese.generate_prototxts(net, self.config, schedule))
        counts = {"train": schedule.train_count, "held_out": schedule.validation_count}
        return counts | {"iterations": schedule.iterations, "supervision": supervision}

    def _write_files(self, net: str, lists: TrainingLists, supervision: str, prototxts: dict[str, str]) -> None:
        lists.write_files(self.path, net, self.faces.file_names)
        list_directory = self.path / siamese.LIST_DIRECTORY / net
        (list_directory / NOTES_FILE).write_bytes(encode_data_notes(self.config.preprocessing, supervision))
        (list_directory / FINGERPRINTS_FILE).write_bytes(self.faces.fingerprints)
        for name, text in prototxts.items():
            write_text(self.path / siamese.NET_DIRECTORY / name, text)
