"""The prototxts of the baseline VGG and of CB-VGG."""

from dataclasses import dataclass, field

from caffe.proto import caffe_pb2 as pb
from faceverify.config import NetShape, Preprocessing, ReadoutConfig
from faceverify.models import builder
from faceverify.models.builder import NetBuilder, TrainingDirectories, format_prototxt, get_prototxt_name
from faceverify.models.schedule import Schedule

ARCHITECTURES = {"vgg": "VGG", "cbvgg": "CB-VGG"}
VGG16_BLOCKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # (output channels, convolution count)
FULL_DROPOUT_FC_SIZE = 1024
# MSRA initialisation gives fc8 large initial logits, and the first updates then cause dead ReLUs in the backbone.
CLASSIFIER_FILLER = pb.FillerParameter(type="gaussian", std=0.001)


@dataclass(frozen=True)
class VggConfig:
    """The configuration of `generate_prototxts`. The defaults generate the checked-in prototxts."""

    shape: NetShape = field(default_factory=NetShape)
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    schedule: Schedule = field(default_factory=Schedule)
    directories: TrainingDirectories = field(default_factory=TrainingDirectories)
    seed: int = 0


def generate_prototxts(config: VggConfig) -> dict[str, str]:
    """Return the text of the solver, train_val and deploy prototxts of VGG and CB-VGG for `config`, by file name."""
    return {
        get_prototxt_name(architecture, role): format_prototxt(build_message(architecture, config), directives)
        for architecture in ARCHITECTURES
        for role, build_message, directives in (
            ("solver", _build_solver, builder.format_solver_directives(config.schedule)),
            ("train_val", _build_training_net, ""),
            ("deploy", _build_deploy_net, builder.format_deploy_directives(config.preprocessing, ReadoutConfig())),
        )
    }


def _build_solver(architecture: str, config: VggConfig) -> pb.SolverParameter:
    schedule = config.schedule
    update_rule = {"base_lr": 0.01, "gamma": 0.1, "weight_decay": 5e-4, "clip_gradients": schedule.clip_gradients}
    display = {"display": 10, "average_loss": 10}
    solver = builder.build_solver(architecture, schedule, config.directories, config.seed, **update_rule, **display)
    step_size = schedule.drops[0]
    if schedule.drops == tuple(range(step_size, schedule.iterations, step_size)):
        solver.lr_policy = "step"
        solver.stepsize = step_size
    else:
        solver.lr_policy = "multistep"
        solver.stepvalue.extend(schedule.drops)
    return solver


def _build_training_net(architecture: str, config: VggConfig) -> pb.NetParameter:
    size = config.shape.input_size
    data_layers = builder.build_data_layers(config.directories, config.schedule, size, config.preprocessing)
    net_builder = NetBuilder(pb.NetParameter(name=ARCHITECTURES[architecture], layer=data_layers), is_training=True)
    features = _add_backbone(net_builder, architecture, config.shape)
    scores = net_builder.add_inner_product("fc8", features, config.shape.classes, CLASSIFIER_FILLER)
    net_builder.add_classification_loss(scores)
    return net_builder.net


def _build_deploy_net(architecture: str, config: VggConfig) -> pb.NetParameter:
    """Return the deploy net of `architecture` for `config`.

    It ends at fc7, so that it loads weights that were trained with any class count.
    """
    net = pb.NetParameter(name=ARCHITECTURES[architecture], layer=[builder.build_input_layer(config.shape.input_size)])
    _add_backbone(NetBuilder(net, is_training=False), architecture, config.shape)
    return net


def add_trunk(net_builder: NetBuilder, shape: NetShape, *, has_branch: bool) -> str:
    """Append the convolutional layers of `shape` to the blob `data`, and return the name of their top blob."""
    top = "data"
    for block, (channel_count, convolution_count) in enumerate(VGG16_BLOCKS, 1):
        channel_count = max(1, round(channel_count * shape.width))
        for index in range(1, convolution_count + 1):
            top = net_builder.add_convolution(f"{block}_{index}", top, channel_count)
        pooling = pb.PoolingParameter(pool=pb.PoolingParameter.MAX, kernel_size=2, stride=2)
        top = net_builder.add_layer(f"pool{block}", "Pooling", [top], pooling_param=pooling)
    if has_branch:
        # The convolution branch of section 3.2. Its stride reduces pool4 to pool5's size, whether odd or even.
        branch = net_builder.add_convolution("_cb", "pool4", channel_count, stride=2)
        top = net_builder.add_layer("concat", "Concat", [branch, top])
    return top


def _add_backbone(net_builder: NetBuilder, architecture: str, shape: NetShape) -> str:
    top = add_trunk(net_builder, shape, has_branch=architecture == "cbvgg")
    # In a narrow layer, a dropout ratio of 0.5 adds so much noise that the loss stays at chance level.
    dropout = pb.DropoutParameter(dropout_ratio=0.5 * min(1, shape.fc / FULL_DROPOUT_FC_SIZE))
    for index in (6, 7):
        top = net_builder.add_inner_product(f"fc{index}", top, shape.fc)
        net_builder.add_layer(f"relu{index}", "ReLU", [top], top)
        if net_builder.is_training:
            net_builder.add_layer(f"drop{index}", "Dropout", [top], top, dropout_param=dropout)
    return top
