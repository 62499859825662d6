"""The prototxts of the cluster net: a residual net that learns to tell clusters of mined pairs apart."""

import math

from caffe.proto import caffe_pb2 as pb
from faceverify.config import COMPACT_READOUT
from faceverify.models import builder, margin_recipe
from faceverify.models.builder import format_prototxt, get_prototxt_name
from faceverify.models.compact import ResidualNetBuilder, Stage
from faceverify.models.margin_recipe import MarginLoss
from faceverify.models.schedule import Schedule
from faceverify.models.siamese import SiameseConfig, build_image_data_layer

NAME = "clusters"
BATCH_SIZE = 256
STEM_WIDTH = 16
STAGES = (Stage(32, 1), Stage(64, 2, kernel_size=2), Stage(128, 1, kernel_size=2))
WEIGHT_DECAY = 0.1
EMBEDDING_WEIGHT = 0.7  # of its unit embedding, when concatenated with the unit embedding that was mined first
LOSS = MarginLoss(margin=0.2, scale=24)  # weaker than with labels, as one identity has several clusters
# Mined pairs often share their pose, lighting and colours, which these transformations break up.
AUGMENTATION = pb.AugmentParameter(
    zoom=0.12, stretch=0.08, rotation=8, brightness=0.5, contrast=0.4, tint=0.15, saturation=0.5, grey=0.3, erase=0.5
)
AUGMENTATION.MergeFrom(pb.AugmentParameter(blur=0.2))


def compute_schedule(sample_count: int, train_count: int, validation_count: int, max_iterations: int) -> Schedule:
    """Return a schedule of `sample_count` samples, or of `max_iterations`, for lists of the given lengths."""
    batch_size, test_batch_size = min(BATCH_SIZE, train_count), min(BATCH_SIZE, validation_count)
    iteration_count = min(math.ceil(sample_count / batch_size), max_iterations)
    interval = math.ceil(iteration_count / 5)
    return Schedule(
        batch_size=batch_size,
        iterations=iteration_count,
        test_batch_size=test_batch_size,
        test_iterations=validation_count // test_batch_size,
        test_interval=interval,
        snapshot_interval=interval,
    )


def generate_prototxts(config: SiameseConfig, schedule: Schedule, round_number: int = 1) -> dict[str, str]:
    """Return the text of the solver, train_val and deploy prototxts, by file name.

    `config.identity_count` is the number of clusters. The classifier is named after `round_number`, so that the
    previous round's weights initialise every other layer.
    """
    solver = margin_recipe.build_solver(NAME, schedule, config.directories, config.seed, WEIGHT_DECAY)

    train_layer = build_image_data_layer(NAME, config, schedule.batch_size, is_validation=False)
    train_layer.image_data_param.shuffle = True
    test_layer = build_image_data_layer(NAME, config, schedule.test_batch_size, is_validation=True)
    training = ResidualNetBuilder(pb.NetParameter(name=NAME, layer=[train_layer, test_layer]), is_training=True)
    training.add_augmentation("data", AUGMENTATION, config.preprocessing)
    embedding = training.add_encoder("data", STAGES, STEM_WIDTH)
    training.add_margin_loss(embedding, config.identity_count, schedule.iterations, LOSS, f"fc8_{round_number}")

    deploy_net = pb.NetParameter(name=NAME, layer=[builder.build_input_layer(config.shape.input_size)])
    ResidualNetBuilder(deploy_net, is_training=False).add_encoder("data", STAGES, STEM_WIDTH)
    texts = {
        "solver": format_prototxt(solver, builder.format_solver_directives(schedule)),
        "train_val": format_prototxt(training.net),
        "deploy": format_prototxt(deploy_net, builder.format_deploy_directives(config.preprocessing, COMPACT_READOUT)),
    }
    return {get_prototxt_name(NAME, role): text for role, text in texts.items()}
