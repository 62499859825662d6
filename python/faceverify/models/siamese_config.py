"""Hyperparameters of the Siamese nets. The defaults are the paper's values, where it specifies them.

The command parsers import this module, so it must not import a numerical library.
"""

from dataclasses import dataclass

DINOV2_MODEL_ID = "facebook/dinov2-small"
LARGE_CROP_SIZE = 112  # input of DINOv2 and the HOG net; about the resolution of a CelebA face
ENCODER_CHANNELS = (32, 64, 128)
EMBEDDING_SIZE = 300
BATCH_SIZE = 64
EARLY_STOPPING_TESTS = 10  # consecutive tests without a lower validation loss
MAX_ITERATIONS = 2**31 - 1  # Caffe's iteration counter is an int32


@dataclass(frozen=True)
class EncoderShape:
    """Encoder size: `width` multiplies the channel counts, and `fc` is the output size of fc6."""

    width: float = 1.0
    fc: int = 1024
    input_size: int = 64

    @property
    def channel_counts(self) -> list[int]:
        return [max(1, round(count * self.width)) for count in ENCODER_CHANNELS]


@dataclass(frozen=True)
class MiningConfig:
    """Parameters of the paper's Algorithm 1, and `mutual_k` for mutual nearest neighbours."""

    k: int = 10
    positive_threshold: float = 0.3
    negative_threshold: float = 0.1
    mutual_k: int = 10


@dataclass(frozen=True)
class EpochConfig:
    """Epoch counts by net. `max_iterations` limits the training of every net."""

    epochs: int = 300
    autoencoder_epochs: int = 30
    contrastive_epochs: int = 30
    max_iterations: int = MAX_ITERATIONS
    cluster_epochs: int = 10  # of all faces, although only the clustered ones are sampled

    def get_epoch_count(self, net: str) -> int:
        counts = {"autoencoder": self.autoencoder_epochs, "contrastive": self.contrastive_epochs}
        return (counts | {"clusters": self.cluster_epochs}).get(net, self.epochs)
