"""Prototxt generator for the paper's Siamese net, its autoencoder and baseline, and this project's contrastive net."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from caffe.proto import caffe_pb2 as pb
from faceverify.config import Preprocessing
from faceverify.models import builder
from faceverify.models.builder import TrainingDirectories, format_deploy_directives, format_prototxt, get_prototxt_name
from faceverify.models.schedule import Schedule
from faceverify.models.siamese_config import BATCH_SIZE, EARLY_STOPPING_TESTS, MAX_ITERATIONS, EncoderShape, EpochConfig
from faceverify.models.siamese_layers import BRANCHES, OUTPUT_FILLER, SiameseBuilder
from faceverify.storage.output_directory import SNAPSHOT_DIRECTORY

SIAMESE, AUTOENCODER, BASELINE, CONTRASTIVE = "siamese", "autoencoder", "siamese_baseline", "contrastive"
FACE_DIRECTORY, LIST_DIRECTORY, NET_DIRECTORY = "faces", "lists", "nets"


@dataclass(frozen=True)
class SiameseSchedule:
    """Training schedule for lists of `train_count` and `validation_count` samples."""

    train_count: int
    validation_count: int
    epochs: int
    max_iterations: int = MAX_ITERATIONS

    @property
    def planned_iterations(self) -> int:
        return math.ceil(self.train_count * self.epochs / BATCH_SIZE)

    @property
    def iterations(self) -> int:
        return min(self.planned_iterations, self.max_iterations)

    @property
    def test_interval(self) -> int:
        """The number of iterations between tests: the minimum of one epoch and a tenth of `iterations`."""
        return min(math.ceil(self.train_count / BATCH_SIZE), math.ceil(self.iterations / 10))

    @property
    def test_batch_size(self) -> int:
        return min(self.validation_count, BATCH_SIZE)


# The paper trains on CelebA's validation partition: 19,867 images of 985 identities, with 2k pairs per anchor.
PAPER_IDENTITY_COUNT = 985
PAPER_SCHEDULES = {
    SIAMESE: SiameseSchedule(180_000, 9_920, EpochConfig.epochs),
    AUTOENCODER: SiameseSchedule(18_880, 960, EpochConfig.autoencoder_epochs),
    BASELINE: SiameseSchedule(18_880, 960, EpochConfig.epochs),
    CONTRASTIVE: SiameseSchedule(90_000, 4_992, EpochConfig.contrastive_epochs),
}


@dataclass(frozen=True)
class SiameseConfig:
    """The configuration of `generate_prototxts`, except the schedule. The defaults generate the checked-in files."""

    shape: EncoderShape = field(default_factory=EncoderShape)
    preprocessing: Preprocessing = field(default_factory=lambda: Preprocessing.for_input(EncoderShape.input_size))
    directories: TrainingDirectories = field(default_factory=lambda: TrainingDirectories(data=Path("data/siamese")))
    identity_count: int = PAPER_IDENTITY_COUNT
    seed: int = 0


def get_directories(root: Path) -> TrainingDirectories:
    """Return the net, data and snapshot directories under `root`, as absolute paths.

    Caffe resolves relative paths against the working directory.
    """
    root = root.resolve()
    return TrainingDirectories(root / NET_DIRECTORY, root, root / SNAPSHOT_DIRECTORY)


def get_model_paths(directories: TrainingDirectories, net: str) -> tuple[Path, Path]:
    """Return the paths in `directories` of the deploy prototxt of `net` and of its lowest-validation-loss weights."""
    return directories.nets / get_prototxt_name(net, "deploy"), directories.snapshots / f"{net}_best.caffemodel"


def get_list_path(net: str, is_validation: bool, branch: str = "") -> str:
    """Return the path of the ImageData list for `branch` of `net`, relative to the data directory.

    `is_validation` selects the validation list instead of the training list.
    """
    return f"{LIST_DIRECTORY}/{net}/{'val' if is_validation else 'train'}{branch}.txt"


def generate_checked_in_prototxts(root: Path) -> dict[Path, str]:
    """Return the text of the full-size prototxts, by path under `root`.

    The contrastive net is an extension of the paper's method, so its prototxts are in `root`/extended.
    """
    prototxts: dict[Path, str] = {}
    for net, schedule in PAPER_SCHEDULES.items():
        directory = root / "extended" if net == CONTRASTIVE else root
        config = SiameseConfig(directories=replace(SiameseConfig().directories, nets=directory))
        prototxts |= {directory / name: text for name, text in generate_prototxts(net, config, schedule).items()}
    return prototxts


def generate_prototxts(net: str, config: SiameseConfig, schedule: SiameseSchedule) -> dict[str, str]:
    """Generate the prototxts of one net.

    Parameters
    ----------
    net : {SIAMESE, AUTOENCODER, BASELINE, CONTRASTIVE}
    config : SiameseConfig
    schedule : SiameseSchedule

    Returns
    -------
    dict of str to str
        The text of the solver, the train_val net and the deploy net, in that order, by file name.
    """
    solver_directives = f"# precision: auto\n# early_stopping: {EARLY_STOPPING_TESTS}\n"
    texts = {
        "solver": format_prototxt(_build_solver(net, config, schedule), solver_directives),
        "train_val": format_prototxt(_build_train_val_net(net, config, schedule)),
        "deploy": format_prototxt(_build_deploy_net(net, config), format_deploy_directives(config.preprocessing)),
    }
    return {get_prototxt_name(net, role): text for role, text in texts.items()}


def _build_solver(net: str, config: SiameseConfig, schedule: SiameseSchedule) -> pb.SolverParameter:
    test_count, interval = schedule.validation_count // schedule.test_batch_size, schedule.test_interval
    intervals = Schedule(test_iterations=test_count, test_interval=interval, snapshot_interval=10 * interval)
    solver = builder.build_solver(net, intervals, config.directories, config.seed, display=50, average_loss=50)
    solver.MergeFrom(pb.SolverParameter(max_iter=schedule.iterations, base_lr=0.01, momentum=0.91, weight_decay=1e-5))
    if net in (AUTOENCODER, BASELINE):
        solver.MergeFrom(pb.SolverParameter(type="Adam", base_lr=0.001))
    if net == CONTRASTIVE:
        solver.MergeFrom(pb.SolverParameter(type="Muon", base_lr=0.008, weight_decay=0.1))
        solver.MergeFrom(pb.SolverParameter(lr_policy="cosine", warmup_iter=schedule.iterations // 20))
    elif net == AUTOENCODER:
        solver.MergeFrom(pb.SolverParameter(lr_policy="poly", power=1))
    else:  # max_iterations truncates the decay, and does not change its rate
        gamma = (1e-8 / solver.base_lr) ** (1 / schedule.planned_iterations)
        solver.MergeFrom(pb.SolverParameter(lr_policy="exp", gamma=gamma))
    return solver


def _build_train_val_net(net: str, config: SiameseConfig, schedule: SiameseSchedule) -> pb.NetParameter:
    layers = SiameseBuilder(pb.NetParameter(name=net), is_training=True)
    shape = config.shape
    branches = BRANCHES if net in (SIAMESE, CONTRASTIVE) else BRANCHES[:1]
    for branch in branches:
        for is_validation, batch_size in ((False, BATCH_SIZE), (True, schedule.test_batch_size)):
            layer = build_image_data_layer(net, config, batch_size, branch, is_validation=is_validation)
            layers.net.layer.append(layer)
    if unused_labels := [f"label{branch}" for branch in branches if branch or net in (AUTOENCODER, CONTRASTIVE)]:
        layers.net.layer.add(name="silence", type="Silence", bottom=unused_labels)
    if net == SIAMESE:
        embeddings = [layers.add_encoder(f"data{branch}", shape, branch) for branch in branches]
        logit = layers.add_pair_head(embeddings)
        layers.add_layer("loss", "SigmoidCrossEntropyLoss", [logit, "label"])
    elif net == AUTOENCODER:
        image = layers.add_decoder(layers.add_encoder("data", shape, final_relu=False), shape)
        layers.add_layer("loss", "EuclideanLoss", [image, "data"], loss_weight=[1 / shape.input_size**2])
    elif net == BASELINE:
        embedding = layers.add_encoder("data", shape)
        logits = layers.add_inner_product("classifier", embedding, config.identity_count, OUTPUT_FILLER)
        layers.add_classifier_losses(logits, config.identity_count)
    else:
        layers.add_contrastive_loss([f"data{branch}" for branch in branches], shape, config.preprocessing)
    return layers.net


def build_image_data_layer(
    net: str, config: SiameseConfig, batch_size: int, branch: str = "", *, is_validation: bool
) -> pb.LayerParameter:
    """Return the ImageData layer for `branch` of `net`, in the TEST phase if `is_validation`, else the TRAIN phase.

    `config` sets the paths and preprocessing. Lists of pairs are shuffled when they are written, because the layer's
    `shuffle` option would order the two branches differently.
    """
    size, preprocessing = config.shape.input_size, config.preprocessing
    return pb.LayerParameter(
        name=f"data{branch}",
        type="ImageData",
        top=[f"data{branch}", f"label{branch}"],
        include=[pb.NetStateRule(phase=pb.TEST if is_validation else pb.TRAIN)],
        transform_param=pb.TransformationParameter(
            mirror=not is_validation, crop_size=size, mean_value=preprocessing.mean, scale=preprocessing.scale
        ),
        image_data_param=pb.ImageDataParameter(
            source=(config.directories.data / get_list_path(net, is_validation, branch)).as_posix(),
            root_folder=f"{(config.directories.data / FACE_DIRECTORY).as_posix()}/",
            batch_size=batch_size,
        ),
    )


def _build_deploy_net(net: str, config: SiameseConfig) -> pb.NetParameter:
    """Return the deploy net of the architecture `net`, with the shape of `config`.

    The autoencoder has one input and ends at fc7. The other nets have two inputs and end at `score`.
    """
    layers = SiameseBuilder(pb.NetParameter(name=net), is_training=False)
    shape = config.shape
    branches = BRANCHES[:1] if net == AUTOENCODER else BRANCHES
    layers.net.layer.extend(builder.build_input_layer(shape.input_size, f"data{branch}") for branch in branches)
    options = {"batch_norm": net == CONTRASTIVE, "final_relu": net in (SIAMESE, BASELINE)}
    embeddings = [layers.add_encoder(f"data{branch}", shape, branch, **options) for branch in branches]
    if net == SIAMESE:
        layers.add_layer("score", "Sigmoid", [layers.add_pair_head(embeddings)])
    elif net != AUTOENCODER:
        layers.add_cosine_head(embeddings)
    return layers.net
