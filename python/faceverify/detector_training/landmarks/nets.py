"""The landmark net's prototxts. The deploy net has only BVLC Caffe layers; the training net adds `Augment`."""

import math
from dataclasses import dataclass
from pathlib import Path

from caffe.proto import caffe_pb2 as pb
from faceverify.detection.landmarks import encoding
from faceverify.models.builder import build_input_layer
from faceverify.models.compact import ResidualNetBuilder

NET_NAME = "Landmarks"
STEM_WIDTH = 16
STAGE_WIDTHS = (32, 48, 64, 64)  # at strides 4, 8, 16 and 32
INITIAL_SCORE_BIAS = -3.5  # the logit of the fraction of positive cells
GEOMETRY_LOSS_WEIGHT = 2
LEARNING_RATE, FINE_TUNING_LEARNING_RATE = 8e-3, 2e-3
WARMUP_FRACTION = 0.04
SNAPSHOT_INTERVAL = 1000


@dataclass(frozen=True)
class LandmarkNetBuilder(ResidualNetBuilder):
    def add_detector(self, top: str) -> tuple[str, str]:
        """Add a residual encoder, a decoder to stride 8, and the output layers after the blob `top`.

        Return the names of the logit blob and the geometry blob.
        """
        top = self.add_relu(self.add_normalized_convolution("1", top, STEM_WIDTH, kernel_size=4, stride=2))
        stage_tops = []
        for stage, width in enumerate(STAGE_WIDTHS, 2):
            top = self.add_relu(self.add_normalized_convolution(f"{stage}", top, width, stride=2))
            branch = self.add_relu(self.add_normalized_convolution(f"{stage}a", top, width))
            branch = self.add_normalized_convolution(f"{stage}b", branch, width, gain=0.25)
            top = self.add_relu(self.add_layer(f"res{stage}", "Eltwise", [top, branch]))
            stage_tops.append(top)
        for stage, index in ((6, 2), (7, 1)):
            width = STAGE_WIDTHS[index]
            parameters = pb.ConvolutionParameter(
                num_output=width, kernel_size=[2], stride=[2], bias_term=False, **self._get_filler_fields()
            )
            top = self.add_layer(f"deconv{stage}", "Deconvolution", [top], convolution_param=parameters)
            top = self.add_layer(f"sum{stage}", "Eltwise", [top, stage_tops[index]])
            top = self.add_relu(self.add_normalized_convolution(f"{stage}", top, width))
        top = self.add_relu(self.add_normalized_convolution("8", top, STAGE_WIDTHS[1]))
        logit = self._add_head("logit", top, 1, INITIAL_SCORE_BIAS)
        return logit, self._add_head("geometry", top, encoding.GEOMETRY_CHANNEL_COUNT, 0)

    def _add_head(self, name: str, bottom: str, channel_count: int, initial_bias: float) -> str:
        parameters = pb.ConvolutionParameter(num_output=channel_count, kernel_size=[1])
        if self.is_training:
            parameters.weight_filler.MergeFrom(pb.FillerParameter(type="gaussian", std=0.01))
            parameters.bias_filler.value = initial_bias
        specs = self._build_param_specs()
        return self.add_layer(name, "Convolution", [bottom], convolution_param=parameters, param=specs)


def build_deploy_net() -> pb.NetParameter:
    """Return the net that maps an image, with sides that are multiples of 32, to `score` and `geometry`."""
    net = pb.NetParameter(name=NET_NAME, layer=[build_input_layer(160)])
    builder = LandmarkNetBuilder(net, is_training=False)
    logit, _ = builder.add_detector("data")
    builder.add_layer("score", "Sigmoid", [logit])
    return net


def build_training_net(image_database: Path, target_database: Path, batch_size: int) -> pb.NetParameter:
    """Return the net with a cross-entropy loss on the scores and a weighted L1 loss on the geometry."""
    net = pb.NetParameter(name=NET_NAME)
    builder = LandmarkNetBuilder(net, is_training=True)
    for name, database, means, scale in (
        ("data", image_database, [encoding.PIXEL_MEAN], encoding.PIXEL_SCALE),
        ("targets", target_database, encoding.TARGET_MEANS, encoding.TARGET_SCALE),
    ):
        source = pb.DataParameter(source=database.as_posix(), batch_size=batch_size, backend=pb.DataParameter.LMDB)
        transform = pb.TransformationParameter(mean_value=means, scale=scale)
        builder.add_layer(name, "Data", [], data_param=source, transform_param=transform)
    tops = ["label", "cell_weight", "target_geometry"]
    net.layer.add(name="slice_targets", type="Slice", bottom=["targets"], top=tops, slice_param={"slice_point": [1, 2]})
    black = -encoding.PIXEL_MEAN * encoding.PIXEL_SCALE
    colors = pb.AugmentParameter(brightness=0.25, contrast=0.3, tint=0.12, saturation=0.5, grey=0.15, black=[black])
    logit, geometry = builder.add_detector(builder.add_layer("augment", "Augment", ["data"], augment_param=colors))

    score_loss = pb.LossParameter(ignore_label=encoding.IGNORE_LABEL, normalization=pb.LossParameter.BATCH_SIZE)
    builder.add_layer("score_loss", "SigmoidCrossEntropyLoss", [logit, "label"], loss_param=score_loss)
    error = builder.add_layer("error", "Eltwise", ["target_geometry", geometry], eltwise_param={"coeff": [1, -1]})
    weight = builder.add_layer("weight", "Tile", ["cell_weight"], tile_param={"tiles": encoding.GEOMETRY_CHANNEL_COUNT})
    error = builder.add_layer("weighted_error", "Eltwise", [error, weight], eltwise_param={"operation": "PROD"})
    l1_sum = pb.ReductionParameter(operation=pb.ReductionParameter.ASUM, coeff=1 / batch_size)
    builder.add_layer("geometry_loss", "Reduction", [error], reduction_param=l1_sum, loss_weight=[GEOMETRY_LOSS_WEIGHT])
    return net


def build_solver(
    net_path: Path, snapshot_prefix: Path, iteration_count: int, seed: int, initial_weights: Path | None
) -> pb.SolverParameter:
    """Return a solver that trains the net at `net_path` for `iteration_count` iterations."""
    return pb.SolverParameter(
        net=net_path.as_posix(),
        type="Muon",
        weights=[initial_weights.absolute().as_posix()] if initial_weights else [],
        base_lr=FINE_TUNING_LEARNING_RATE if initial_weights else LEARNING_RATE,
        lr_policy="cosine",
        warmup_iter=math.ceil(WARMUP_FRACTION * iteration_count),
        momentum=0.9,
        weight_decay=0.05,
        max_iter=iteration_count,
        display=100,
        average_loss=100,
        snapshot=SNAPSHOT_INTERVAL,
        snapshot_prefix=snapshot_prefix.as_posix(),
        solver_mode=pb.SolverParameter.GPU,
        random_seed=seed,
    )
