"""This project's training recipe: batch normalisation, augmentation, a margin loss, and Muon with cosine decay."""

import math
from dataclasses import dataclass

from caffe.proto import caffe_pb2 as pb
from faceverify.config import Preprocessing
from faceverify.models import builder
from faceverify.models.builder import NetBuilder, TrainingDirectories
from faceverify.models.schedule import Schedule

LEARNING_RATE = 8e-3
WARMUP_FRACTION, MARGIN_RAMP_FRACTION = 0.05, 0.25  # of the iteration count
DROPOUT_RATIO = 0.2


@dataclass(frozen=True)
class MarginLoss:
    """The parameters of the `CosineMargin` layer."""

    margin: float = 0.35
    scale: float = 32


def build_solver(
    architecture: str, schedule: Schedule, directories: TrainingDirectories, seed: int, weight_decay: float
) -> pb.SolverParameter:
    """Return the solver of `builder.build_solver` with the recipe's update rule and `weight_decay`."""
    solver = builder.build_solver(architecture, schedule, directories, seed, display=20, average_loss=20)
    solver.MergeFrom(pb.SolverParameter(type="Muon", base_lr=LEARNING_RATE, lr_policy="cosine"))
    solver.weight_decay = weight_decay
    solver.warmup_iter = math.ceil(WARMUP_FRACTION * schedule.iterations)
    return solver


def build_augmentation(preprocessing: Preprocessing) -> pb.AugmentParameter:
    """Return the `Augment` settings for faces that were cropped with `preprocessing`.

    Aligned faces get weaker geometric transformations, and additional blur, noise and compression.
    """
    settings = pb.AugmentParameter(stretch=0.05, tint=0.08, saturation=0.4, erase=0.4)
    if preprocessing.align:
        settings.MergeFrom(pb.AugmentParameter(zoom=0.07, rotation=6, brightness=0.4, contrast=0.35, grey=0.15))
        settings.MergeFrom(pb.AugmentParameter(blur=0.25, low_resolution=0.2, noise=0.25, compression=0.3))
        settings.MergeFrom(pb.AugmentParameter(missing_border=0.25, grey_level=preprocessing.scale))
    else:
        settings.MergeFrom(pb.AugmentParameter(shift=0.02, zoom=0.1, rotation=10))
        settings.MergeFrom(pb.AugmentParameter(brightness=0.25, contrast=0.25, grey=0.1))
    return settings


class NormalizedNetBuilder(NetBuilder):
    """A NetBuilder with the recipe's batch-normalised layers and its loss."""

    def add_normalized_convolution(
        self, suffix: str, bottom: str, channel_count: int, kernel_size: int = 3, stride: int = 1, gain: float = 1
    ) -> str:
        """Append Convolution, BatchNorm and Scale layers to the blob `bottom`, and return the name of the top blob.

        The layer names end in `suffix`. The convolution has `channel_count` output channels, and `gain` is
        the initial value of the Scale weights.
        """
        settings = pb.ConvolutionParameter(num_output=channel_count, bias_term=False, **self._get_filler_fields())
        pad = (kernel_size - 1) // 2
        settings.MergeFrom(pb.ConvolutionParameter(kernel_size=[kernel_size], pad=[pad], stride=[stride]))
        top = self.add_layer(f"conv{suffix}", "Convolution", [bottom], convolution_param=settings)
        self.add_batch_norm(f"bn{suffix}", top, top)
        scale = pb.ScaleParameter(bias_term=True, filler=pb.FillerParameter(value=gain) if self.is_training else None)
        no_decay = [pb.ParamSpec(decay_mult=0)] * 2 if self.is_training else []
        return self.add_layer(f"scale{suffix}", "Scale", [top], top, scale_param=scale, param=no_decay)

    def add_batch_norm(self, name: str, bottom: str, top: str) -> str:
        settings = pb.BatchNormParameter(moving_average_fraction=0.95) if self.is_training else None
        return self.add_layer(name, "BatchNorm", [bottom], top, batch_norm_param=settings)

    def add_linear_layer(self, name: str, bottom: str, output_size: int) -> str:
        """Append the InnerProduct layer `name` without a bias, which a BatchNorm layer would cancel."""
        settings = pb.InnerProductParameter(num_output=output_size, bias_term=False, **self._get_filler_fields())
        return self.add_layer(name, "InnerProduct", [bottom], inner_product_param=settings)

    def add_dropout(self, name: str, top: str) -> str:
        if self.is_training:
            self.add_layer(name, "Dropout", [top], top, dropout_param=pb.DropoutParameter(dropout_ratio=DROPOUT_RATIO))
        return top

    def add_margin_loss(
        self, embedding: str, class_count: int, iteration_count: int, loss: MarginLoss, name: str = "fc8"
    ) -> None:
        """Append the classifier `name` of the blob `embedding` and its `loss`, for a run of `iteration_count`."""
        head = pb.CosineMarginParameter(num_output=class_count, margin=loss.margin, scale=loss.scale)
        head.ramp = math.ceil(MARGIN_RAMP_FRACTION * iteration_count)
        scores = self.add_layer(name, "CosineMargin", [embedding, "label"], cosine_margin_param=head)
        self.add_classification_loss(scores)
