"""The prototxts of the compact residual net. Training uses extension layers; the deploy net is stock Caffe."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from caffe.proto import caffe_pb2 as pb
from faceverify.config import COMPACT_READOUT, Preprocessing
from faceverify.models import builder, margin_recipe
from faceverify.models.builder import TrainingDirectories, format_prototxt, get_prototxt_name
from faceverify.models.margin_recipe import MarginLoss, NormalizedNetBuilder
from faceverify.models.schedule import MIN_DEFAULT_BATCH_SIZE, Schedule, compute_schedule

NAME = "compact"
INPUT_SIZE = 80
STEM_WIDTH = 32
EMBEDDING_SIZE = 256
BATCH_SIZE = 256
MIN_BATCHES_PER_EPOCH = 32
DEFAULT_EPOCHS = 52
DEFAULT_DIRECTORIES = TrainingDirectories(Path("prototxt/extended"), Path("data/compact"))


@dataclass(frozen=True)
class Stage:
    """A convolution of `kernel_size` that halves the side and has `channel_count` outputs, then residual blocks."""

    channel_count: int
    block_count: int
    kernel_size: int = 3


@dataclass(frozen=True)
class Recipe:
    stages: tuple[Stage, ...]
    weight_decay: float


UNALIGNED_RECIPE = Recipe((Stage(64, 1), Stage(128, 2), Stage(192, 1)), weight_decay=0.1)
# Strided convolutions cannot use Winograd's algorithm, so their kernels are small. The run has more iterations.
ALIGNED_RECIPE = Recipe((Stage(64, 2), Stage(128, 3, kernel_size=2), Stage(256, 2, kernel_size=2)), weight_decay=0.05)


def compute_compact_schedule(
    train_count: int, val_count: int, identity_count: int, epochs: float | None = None, batch_size: int | None = None
) -> Schedule:
    """Return the schedule for `train_count` and `val_count` images of `identity_count` identities.

    `epochs` defaults to DEFAULT_EPOCHS. The default `batch_size` is BATCH_SIZE, reduced for a small data set.
    """
    if not batch_size:
        batch_size = min(max(train_count // MIN_BATCHES_PER_EPOCH // 8 * 8, MIN_DEFAULT_BATCH_SIZE), BATCH_SIZE)
    return compute_schedule(train_count, val_count, identity_count, epochs or DEFAULT_EPOCHS, batch_size)


@dataclass(frozen=True)
class CompactConfig:
    """The configuration of `generate_prototxts`. The defaults generate the checked-in prototxts for NPD crops."""

    schedule: Schedule = field(default_factory=lambda: compute_compact_schedule(43_979, 221, 8000))
    class_count: int = 8000
    input_size: int = INPUT_SIZE
    preprocessing: Preprocessing = field(default_factory=lambda: Preprocessing.for_input(INPUT_SIZE))
    directories: TrainingDirectories = DEFAULT_DIRECTORIES
    seed: int = 0

    @property
    def recipe(self) -> Recipe:
        return ALIGNED_RECIPE if self.preprocessing.align else UNALIGNED_RECIPE


def create_packaged_config(directories: TrainingDirectories) -> CompactConfig:
    """Return the configuration that trained the packaged model, with its files in `directories`."""
    class_count, input_size = 8347, 112
    schedule = compute_compact_schedule(164_336, 826, class_count, epochs=120, batch_size=1024)
    overrides = {"align": True, "detector": "landmarks"}
    preprocessing = Preprocessing.for_input(input_size).apply_overrides(overrides, input_size)
    return CompactConfig(schedule, class_count, input_size, preprocessing, directories)


def generate_prototxts(config: CompactConfig) -> dict[str, str]:
    """Return the text of the solver, train_val and deploy prototxts for `config`, by file name."""
    deploy_directives = builder.format_deploy_directives(config.preprocessing, COMPACT_READOUT)
    weight_decay = config.recipe.weight_decay
    solver = margin_recipe.build_solver(NAME, config.schedule, config.directories, config.seed, weight_decay)
    texts = {
        "solver": format_prototxt(solver, builder.format_solver_directives(config.schedule)),
        "train_val": format_prototxt(_build_training_net(config)),
        "deploy": format_prototxt(_build_deploy_net(config), deploy_directives),
    }
    return {get_prototxt_name(NAME, role): text for role, text in texts.items()}


def _build_training_net(config: CompactConfig) -> pb.NetParameter:
    layers = builder.build_data_layers(config.directories, config.schedule, config.input_size, config.preprocessing)
    net_builder = ResidualNetBuilder(pb.NetParameter(name="Compact", layer=layers), is_training=True)
    net_builder.add_augmentation("data", margin_recipe.build_augmentation(config.preprocessing), config.preprocessing)
    embedding = net_builder.add_encoder("data", config.recipe.stages)
    net_builder.add_margin_loss(embedding, config.class_count, config.schedule.iterations, MarginLoss())
    return net_builder.net


def _build_deploy_net(config: CompactConfig) -> pb.NetParameter:
    net = pb.NetParameter(name="Compact", layer=[builder.build_input_layer(config.input_size)])
    ResidualNetBuilder(net, is_training=False).add_encoder("data", config.recipe.stages)
    return net


class ResidualNetBuilder(NormalizedNetBuilder):
    def add_encoder(self, top: str, stages: Sequence[Stage], stem_width: int = STEM_WIDTH) -> str:
        """Append a residual net (He et al., 2016) with `stages` to the blob `top`, and return its top blob's name.

        The first convolution has `stem_width` outputs. The embedding is fc7, which is fc6 after batch normalisation.
        """
        top = self.add_relu(self.add_normalized_convolution("1", top, stem_width, kernel_size=4, stride=2))
        for number, stage in enumerate(stages, 2):
            width = stage.channel_count
            top = self.add_relu(self.add_normalized_convolution(f"{number}", top, width, stage.kernel_size, stride=2))
            for block in range(1, stage.block_count + 1):
                branch = self.add_relu(self.add_normalized_convolution(f"{number}_{block}a", top, width))
                branch = self.add_normalized_convolution(f"{number}_{block}b", branch, width, gain=0.25)
                top = self.add_relu(self.add_layer(f"res{number}_{block}", "Eltwise", [top, branch]))
        top = self.add_linear_layer("fc6", self.add_dropout("drop5", top), EMBEDDING_SIZE)
        return self.add_batch_norm("fc7", top, "fc7")
