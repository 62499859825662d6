"""A small residual net with the layers that the face models use, and a relative-error metric."""

from pathlib import Path

import numpy as np

import caffe
from support.net_runs import format_input_layer, format_layer
from support.training import format_data_layer, write_records

CLASSIFIER = format_layer(
    "CosineMargin",
    "fc7 label",
    "scores",
    "cosine_margin_param { num_output: 5 scale: 4 ramp: 4 weight_filler { type: 'msra' } }",
) + format_layer("SoftmaxWithLoss", "scores label", "loss")


def format_convolution(bottom, top, channel_count, settings=""):
    geometry = f"num_output: {channel_count} kernel_size: 3 pad: 1 {settings}"
    return format_layer(
        "Convolution", bottom, top, f"convolution_param {{ {geometry} weight_filler {{ type: 'msra' }} }}", top
    )


def format_inner_product(bottom, top, output_count):
    settings = f"inner_product_param {{ num_output: {output_count} weight_filler {{ type: 'msra' }} }}"
    return format_layer("InnerProduct", bottom, top, settings, top)


def format_backbone(channel_count):
    """Return the prototxt text of the layers from `data` to `fc6` and `fc7`."""
    return "".join(
        [
            format_convolution("data", "conv1", channel_count, "bias_term: false"),
            format_layer("BatchNorm", "conv1", "conv1"),
            format_layer("Scale", "conv1", "conv1", "scale_param { bias_term: true }"),
            format_layer("ReLU", "conv1", "conv1"),
            format_convolution("conv1", "conv2", channel_count, "group: 2"),
            format_layer("PReLU", "conv2", "conv2"),
            format_layer("Eltwise", "conv1 conv2", "sum"),
            # Some PyTorch versions have wrong gradients for channels-last averages with padding or a partial window.
            format_layer("LRN", "sum", "norm", "lrn_param { norm_region: WITHIN_CHANNEL local_size: 3 }"),
            format_layer("Pooling", "norm", "pool", "pooling_param { pool: AVE kernel_size: 3 stride: 2 }"),
            format_convolution("sum", "branch", channel_count, "stride: 2"),
            format_layer("Concat", "pool branch", "concat"),
            format_layer("Pooling", "concat", "maximum", "pooling_param { kernel_size: 3 stride: 2 }", "maximum"),
            format_inner_product("maximum", "fc6", 64),
            format_layer("TanH", "fc6", "fc6"),
            format_inner_product("fc6", "fc7", 64),
        ]
    )


def write_training_net(random_layers=""):
    """Write the LMDB `db` and net.prototxt. The layers `random_layers` run in place on the blob `data`."""
    write_records()
    source = format_data_layer(batch_size=8, transform="crop_size: 8 mirror: true")
    Path("net.prototxt").write_text(source + random_layers + format_backbone(8) + CLASSIFIER)


def write_deploy_net():
    """Write deploy.prototxt and weights.caffemodel, with 64 channels so that cuDNN selects TF32 if it is enabled."""
    Path("deploy.prototxt").write_text(format_input_layer(data=(4, 3, 32, 32)) + format_backbone(64))
    caffe.set_random_seed(0)
    net = caffe.Net("deploy.prototxt", caffe.TRAIN)
    net.forward(data=draw_images(4))  # sets BatchNorm's statistics
    net.save("weights.caffemodel")


def draw_images(image_count):
    return np.random.default_rng(image_count).standard_normal((image_count, 3, 32, 32), np.float32)


def compute_relative_error(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
