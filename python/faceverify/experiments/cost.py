"""Time and disk estimates of steps on one AMD Zen 5 core in bfloat16. The rates are from the runs in results/."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from faceverify.backends import Backend
from faceverify.config import NetShape
from faceverify.experiments.config import CLUSTER_NET, SIAMESE_VARIANTS, PairSource, SiameseScale
from faceverify.models.siamese_config import BATCH_SIZE, EMBEDDING_SIZE, EncoderShape
from faceverify.models.vgg import VGG16_BLOCKS
from faceverify.storage.step_cache import Cost

FLOPS = 440e9
BVLC_SLOWDOWN = 4.4
# Per image:
DETECTION_SECONDS = 0.004
DUPLICATE_CHECK_SECONDS = 0.002
FACE_SEARCH_SECONDS = 0.015
RECORD_COPY_SECONDS = 0.00002
EXTRACTION_OVERHEAD_SECONDS = 0.00005
# Per training sample:
TRAINING_OVERHEAD_SECONDS = 0.00055
# Per fold:
PCA_SECONDS = 0.5  # at 1,024 dimensions
LMNN_SECONDS = 0.5


@dataclass(frozen=True)
class NetSize:
    """The multiply-adds per sample, the weight count and the number of extracted features of a net."""

    multiply_add_count: int
    weight_count: int
    feature_count: int


# Their multiply-add counts are effective values, from measured times of 2 ms and 11 ms per image.
HOG_SIZE = NetSize(430_000_000, 0, 1686)
DINOV2_SIZE = NetSize(2_400_000_000, 0, 3264)
CLUSTER_NET_SIZE = NetSize(26_000_000, 6_000_000, 256)  # at 64 pixels, with 20,000 clusters


def compute_cbvgg_size(shape: NetShape, class_count: int = 0) -> NetSize:
    """Return the size of a CB-VGG net of `shape` up to fc7, plus a classifier with `class_count` outputs."""
    blocks = [(max(1, round(channel_count * shape.width)), layer_count) for channel_count, layer_count in VGG16_BLOCKS]
    layers, channel_count, area = _list_convolutions(blocks, shape.input_size)
    layers.append((9 * channel_count**2, area))  # the convolution branch
    layers += [(shape.fc * size, 1) for size in (2 * channel_count * area, shape.fc, class_count)]
    return NetSize(sum(map(math.prod, layers)), sum(weights for weights, _ in layers), feature_count=2 * shape.fc)


def compute_encoder_size(shape: EncoderShape, branch_count: int = 1) -> NetSize:
    """Return the size of `branch_count` Siamese encoders of `shape` with shared weights."""
    layers, channel_count, area = _list_convolutions([(count, 2) for count in shape.channel_counts], shape.input_size)
    layers += [(shape.fc * size, 1) for size in (channel_count * area, EMBEDDING_SIZE)]
    return NetSize(branch_count * sum(map(math.prod, layers)), sum(weights for weights, _ in layers), EMBEDDING_SIZE)


def _list_convolutions(blocks: Iterable[tuple[int, int]], side_length: int) -> tuple[list[tuple[int, int]], int, int]:
    """Return (weight count, output area) per 3x3 convolution, and the final channel count and area.

    `blocks` has (channel count, layer count) per pooled block. `side_length` is the input size in pixels.
    """
    input_count = 3
    layers = []
    for output_count, layer_count in blocks:
        for _ in range(layer_count):
            layers.append((9 * input_count * output_count, side_length**2))
            input_count = output_count
        side_length = math.ceil(side_length / 2)
    return layers, input_count, side_length**2


def estimate_cropping(image_count: int, stored_size: int, duplicate_check_count: int = 0) -> Cost:
    seconds = image_count * DETECTION_SECONDS + duplicate_check_count * DUPLICATE_CHECK_SECONDS
    return Cost(seconds, image_count * 3 * stored_size**2)


def estimate_record_copying(image_count: int, stored_size: int) -> Cost:
    return Cost(image_count * RECORD_COPY_SECONDS, image_count * 3 * stored_size**2)


def estimate_training(size: NetSize, sample_count: int, backend: Backend) -> Cost:
    seconds = sample_count * (6 * size.multiply_add_count / FLOPS + TRAINING_OVERHEAD_SECONDS)
    return Cost(seconds * (BVLC_SLOWDOWN if backend.bvlc else 1), 4 * size.weight_count)


def estimate_siamese_training(scale: SiameseScale, subset: str, name: str, face_count: int, backend: Backend) -> Cost:
    """Return the cost of training the variant `name` at `scale` on `backend`, without early stopping.

    `face_count` is the number of faces in the CelebA `subset`.
    """
    variant = SIAMESE_VARIANTS[name]
    net, k = str(variant.net), variant.k
    sample_count = face_count * scale.epochs.get_epoch_count(net)
    if net == CLUSTER_NET:
        return estimate_training(CLUSTER_NET_SIZE, sample_count, backend)
    if net == "siamese":
        sample_count *= k if variant.pairs in (PairSource.MINED, PairSource.TRUE_SPLIT) else 2 * k
    size = compute_encoder_size(scale.shape, branch_count=2 if net == "siamese" else 1)
    return estimate_training(size, min(sample_count, BATCH_SIZE * scale.iterations[subset][name]), backend)


def estimate_extraction(size: NetSize, image_count: int, crop_count: int, backend: Backend) -> Cost:
    seconds = image_count * crop_count * (2 * size.multiply_add_count / FLOPS + EXTRACTION_OVERHEAD_SECONDS)
    return Cost(seconds * (BVLC_SLOWDOWN if backend.bvlc else 1), image_count * 4 * size.feature_count)


def estimate_neighbor_search(face_count: int, dimension_count: int) -> Cost:
    return Cost(2 * face_count**2 * dimension_count / FLOPS)


def estimate_scoring(dimension_count: int, fold_count: int, method_count: int, lmnn_count: int = 0) -> Cost:
    return Cost(fold_count * (method_count * PCA_SECONDS * dimension_count / 1024 + lmnn_count * LMNN_SECONDS))
