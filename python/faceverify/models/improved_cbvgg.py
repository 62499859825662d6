"""The prototxts of CB-VGG with this project's training recipe. The deploy net is stock Caffe."""

from caffe.proto import caffe_pb2 as pb
from faceverify.config import IMPROVED_CBVGG_TITLE, NetShape, ReadoutConfig
from faceverify.models import builder, margin_recipe
from faceverify.models.builder import format_prototxt, get_prototxt_name
from faceverify.models.margin_recipe import MarginLoss, NormalizedNetBuilder
from faceverify.models.vgg import VggConfig, add_trunk

NAME = "cbvgg_improved"
WEIGHT_DECAY = 0.1


def generate_prototxts(config: VggConfig) -> dict[str, str]:
    """Return the text of the solver, train_val and deploy prototxts for `config`, by file name."""
    schedule, preprocessing, size = config.schedule, config.preprocessing, config.shape.input_size
    solver = margin_recipe.build_solver(NAME, schedule, config.directories, config.seed, WEIGHT_DECAY)

    data_layers = builder.build_data_layers(config.directories, schedule, size, preprocessing)
    training = _Builder(pb.NetParameter(name=IMPROVED_CBVGG_TITLE, layer=data_layers), is_training=True)
    training.add_augmentation("data", margin_recipe.build_augmentation(preprocessing), preprocessing)
    embedding = training.add_backbone(config.shape)
    training.add_margin_loss(embedding, config.shape.classes, schedule.iterations, MarginLoss())

    deploy = _Builder(
        pb.NetParameter(name=IMPROVED_CBVGG_TITLE, layer=[builder.build_input_layer(size)]), is_training=False
    )
    deploy.add_backbone(config.shape)
    texts = {
        "solver": format_prototxt(solver, builder.format_solver_directives(schedule)),
        "train_val": format_prototxt(training.net),
        "deploy": format_prototxt(deploy.net, builder.format_deploy_directives(preprocessing, ReadoutConfig())),
    }
    return {get_prototxt_name(NAME, role): text for role, text in texts.items()}


class _Builder(NormalizedNetBuilder):
    def add_convolution(self, suffix: str, bottom: str, channel_count: int, stride: int = 1) -> str:
        return self.add_relu(self.add_normalized_convolution(suffix, bottom, channel_count, stride=stride))

    def add_backbone(self, shape: NetShape) -> str:
        """Append the layers of `shape` up to fc7, which has no ReLU, because a margin needs negative cosines."""
        top = self.add_linear_layer("fc6", add_trunk(self, shape, has_branch=True), shape.fc)
        top = self.add_dropout("drop6", self.add_relu(self.add_batch_norm("bn6", top, top)))
        top = self.add_linear_layer("fc7", top, shape.fc)
        return self.add_batch_norm("bn7", top, top)
