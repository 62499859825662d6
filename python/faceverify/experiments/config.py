"""The models that both papers' experiments compare, and the named sizes at which they run.

The command parser imports this module, so it must not import a numerical library.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from faceverify.config import IMPROVED_CBVGG_TITLE, NetShape
from faceverify.errors import InputError
from faceverify.models.siamese_config import MAX_ITERATIONS, EncoderShape, EpochConfig, MiningConfig


@dataclass(frozen=True)
class CbvggVariant:
    """A net of the CB-VGG experiments. `training_set` is "all", "half" or "centre"."""

    title: str
    architecture: str
    training_set: str


IMPROVED_NET = "improved"  # BVLC Caffe cannot train it
CBVGG_VARIANTS = {
    "cbvgg": CbvggVariant("CB-VGG", "cbvgg", "all"),
    "vgg": CbvggVariant("Baseline VGG", "vgg", "all"),
    "half": CbvggVariant("CB-VGG, half the identities", "cbvgg", "half"),
    "centre": CbvggVariant("CB-VGG, no crop augmentation", "cbvgg", "centre"),
    IMPROVED_NET: CbvggVariant(IMPROVED_CBVGG_TITLE, "cbvgg_improved", "all"),
}
EXTERNAL_NET = "given"  # the variant name of --model in stored results
NET_TITLES = {name: variant.title for name, variant in CBVGG_VARIANTS.items()} | {EXTERNAL_NET: "External net"}
USER_NET_PREFIX = "user-"  # of the variant name of a --solver


def get_net_title(net: str) -> str:
    """Return the title of the CB-VGG variant `net`. Raises ValueError for an unknown name."""
    if match := re.fullmatch(f"{USER_NET_PREFIX}([A-Za-z0-9-]+)", net):
        return f"{match[1]} (user)"
    if net not in NET_TITLES:
        raise ValueError(f"unknown net {net!r}; expected one of {[*NET_TITLES]}, or {USER_NET_PREFIX}NAME")
    return NET_TITLES[net]


AUTOENCODER, CLUSTER_NET, HOG, DINOV2 = "autoencoder", "clusters", "gradients", "dinov2"
CLUSTER_ROUND_COUNT = 4


class PairSource(Enum):
    """The origin of a variant's training pairs."""

    MINED = auto()
    RANDOM = auto()  # a Siamese net has mined positives and random negatives
    TRUE = auto()
    TRUE_SPLIT = auto()  # true positives in X, and negatives from Y
    NONE = auto()


@dataclass(frozen=True)
class SiameseVariant:
    """A model of the Siamese experiments.

    `net` is the name of the net to train. If it is None, the untrained `features` are scored, after whitening unless
    `pairs` is NONE. `sources` are the variants whose embeddings the net's pairs are mined from. A cluster net is
    trained `round_count` times, and its embedding is concatenated with those of `sources`.
    """

    title: str
    net: str | None = None
    pairs: PairSource = PairSource.NONE
    sources: tuple[str, ...] = ()
    features: str | None = None
    k: int = MiningConfig.k
    round_count: int = 1

    @property
    def is_whitened(self) -> bool:
        return not self.net and self.pairs != PairSource.NONE

    @property
    def lineage(self) -> list[SiameseVariant]:
        """This variant and its sources."""
        return [self, *(SIAMESE_VARIANTS[name] for name in self.sources)]

    @property
    def is_supervised(self) -> bool:
        return self.pairs in (PairSource.TRUE, PairSource.TRUE_SPLIT) or self.net == "siamese_baseline"

    @property
    def requires_dinov2(self) -> bool:
        return any(variant.features == DINOV2 for variant in self.lineage)


def _create_whitened_variants(features: str, title: str) -> dict[str, SiameseVariant]:
    create_variant = partial(SiameseVariant, features=features)
    return {
        f"{features}_whitened": create_variant(f"Ours: {title}, whitened", pairs=PairSource.MINED),
        f"{features}_random": create_variant(f"Control: {title}, whitened by random pairs", pairs=PairSource.RANDOM),
    }


def _create_cluster_variants(name: str, title: str, *features: str) -> dict[str, SiameseVariant]:
    mined_sources, random_sources = (tuple(f"{key}_{suffix}" for key in features) for suffix in ("whitened", "random"))
    return {
        name: SiameseVariant(
            f"Ours: cluster net with {title}",
            CLUSTER_NET,
            PairSource.MINED,
            mined_sources,
            round_count=CLUSTER_ROUND_COUNT,
        ),
        f"{name}_random": SiameseVariant(
            f"Control: cluster net with {title}, random pairs", CLUSTER_NET, PairSource.RANDOM, random_sources
        ),
    }


_create_siamese_variant = partial(SiameseVariant, net="siamese", sources=(AUTOENCODER,))
SIAMESE_VARIANTS: dict[str, SiameseVariant] = {
    "baseline": SiameseVariant("Baseline", "siamese_baseline"),
    **{f"k{k}": _create_siamese_variant(f"k = {k}", pairs=PairSource.MINED, k=k) for k in (2, 5, 10, 12, 15)},
    AUTOENCODER: SiameseVariant("Control: autoencoder, cosine", AUTOENCODER),
    "true_pairs": SiameseVariant("Control: true pairs", "siamese", PairSource.TRUE),
    "true_split": SiameseVariant("Control: true positives, negatives from Y", "siamese", PairSource.TRUE_SPLIT),
    "random_negatives": _create_siamese_variant("Control: mined positives, random negatives", pairs=PairSource.RANDOM),
    HOG: SiameseVariant("Control: HOG, cosine", features=HOG),
    **_create_whitened_variants(HOG, "HOG"),
    **_create_whitened_variants(DINOV2, "DINOv2"),
    **_create_cluster_variants("clusters", "HOG", HOG),
    **_create_cluster_variants("clusters_dinov2", "HOG and DINOv2", HOG, DINOV2),
}


ALIGNED_SUBSET = "aligned"
CELEBA_SUBSETS = {  # the training sets of the Siamese experiments
    "val": "CelebA's validation partition, as in the paper",
    "thirty": "CelebA identities with 30 or more images",
    "all": "CelebA's training and validation partitions, except the held-out identities",
    ALIGNED_SUBSET: "CelebA except the held-out identities, aligned by model-labelled landmarks, as the test sets are",
}


@dataclass(frozen=True)
class SiameseScale:
    """The size of the Siamese experiments.

    `iterations` maps a key of CELEBA_SUBSETS to its variants and their iteration limits. A subset is reduced to at most
    `max_faces` by sampling identities. If `autoencoder_subset` is set, all subsets share the autoencoder of that one.
    """

    name: str
    summary: str
    iterations: Mapping[str, Mapping[str, int]]
    shape: EncoderShape = field(default_factory=EncoderShape)
    detector: str = "npd"
    epochs: EpochConfig = field(default_factory=EpochConfig)
    max_faces: int | None = None
    autoencoder_subset: str | None = None

    def select_variants(self, requested_names: Sequence[str] = ()) -> list[tuple[str, str]]:
        """Return the (subset, variant) names that match `requested_names`, or all of them if it is empty.

        Each requested name has the form VARIANT or SUBSET_VARIANT. Raises InputError if one has no match.
        """
        keys = {f"{subset}_{name}": (subset, name) for subset, names in self.iterations.items() for name in names}
        selected_keys = []
        for name in requested_names:
            matches = [key for full_name, key in keys.items() if name in (full_name, key[1])]
            if not matches:
                raise InputError(f"unknown variant {name!r} at scale {self.name}; expected one of {', '.join(keys)}")
            selected_keys += matches
        return list(dict.fromkeys(selected_keys or keys.values()))


_HOG_LIMITS = {name: 0 for name in SIAMESE_VARIANTS if name.startswith(HOG)}
_UNTRAINED_LIMITS = _HOG_LIMITS | {name: 0 for name in SIAMESE_VARIANTS if name.startswith(DINOV2)}
_TABLE_I_NAMES = ("autoencoder", "baseline", "k10", "true_pairs", "k2", "k5", "k12", "k15")
_SHORTCUT_CONTROL_NAMES = ("true_split", "random_negatives")
_CLUSTER_NAMES = [name for name, variant in SIAMESE_VARIANTS.items() if variant.net == CLUSTER_NET]
SIAMESE_MINUTE = SiameseScale(
    name="minute",
    summary="A smoke test: tiny nets, 1,200 faces, no detector.",
    shape=EncoderShape(width=0.25, fc=64, input_size=16),
    detector="none",
    epochs=EpochConfig(autoencoder_epochs=10),
    max_faces=1_200,
    iterations={"thirty": dict.fromkeys(("autoencoder", "baseline", "k10", "true_pairs"), 200) | _HOG_LIMITS},
)
SIAMESE_SMALL = SiameseScale(
    name="small",
    summary="32x32 input, half width, fc6 of 256, about 5,200 faces per set, and at most 16,000 iterations per net.",
    shape=EncoderShape(width=0.5, fc=256, input_size=32),
    max_faces=5_400,
    iterations=dict.fromkeys(("thirty", "val"), _UNTRAINED_LIMITS | dict.fromkeys(_TABLE_I_NAMES, 16_000)),
)
SIAMESE_PAPER = SiameseScale(
    name="paper",
    summary="The full-size nets, for up to 300 epochs, with the autoencoder trained on all of CelebA.",
    autoencoder_subset="all",
    iterations={
        "val": dict.fromkeys([*_TABLE_I_NAMES, *_SHORTCUT_CONTROL_NAMES], MAX_ITERATIONS),
        "all": {AUTOENCODER: MAX_ITERATIONS},
        ALIGNED_SUBSET: _UNTRAINED_LIMITS | dict.fromkeys(_CLUSTER_NAMES, MAX_ITERATIONS),
    },
)


@dataclass(frozen=True)
class Scale:
    """The size of the CB-VGG experiments, with the seed count of both papers and the `siamese` scale.

    `people` is the maximum identity count. `epochs` None selects the paper's schedule. The fields are keys of run.json.
    """

    width: float
    fc: int
    input_size: int
    people: int
    epochs: float | None
    seeds: int
    siamese: SiameseScale

    @property
    def shape(self) -> NetShape:
        return NetShape(self.width, self.fc, self.input_size)

    def __str__(self) -> str:
        duration = "the paper's schedule" if self.epochs is None else f"{self.epochs:g} epochs"
        return (
            f"width {self.width:g}, fc {self.fc}, {self.input_size} pixels, up to {self.people:,} identities, "
            f"{duration}, {format_seed_count(self.seeds)}"
        )


def format_seed_count(seed_count: int) -> str:
    return "1 seed" if seed_count == 1 else f"{seed_count} seeds"


SCALES = {
    "tiny": Scale(width=0.125, fc=256, input_size=32, people=1000, epochs=17, seeds=1, siamese=SIAMESE_MINUTE),
    "small": Scale(width=0.25, fc=1024, input_size=48, people=10_000, epochs=17, seeds=1, siamese=SIAMESE_SMALL),
    "medium": Scale(width=0.25, fc=1024, input_size=64, people=10_000, epochs=50, seeds=3, siamese=SIAMESE_SMALL),
    "large": Scale(width=1, fc=4096, input_size=160, people=10_000, epochs=24, seeds=3, siamese=SIAMESE_SMALL),
    "paper": Scale(width=1, fc=4096, input_size=160, people=29_731, epochs=None, seeds=1, siamese=SIAMESE_PAPER),
}
