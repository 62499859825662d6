"""Fixtures of the export tests: a net with every layer type, random weights and random inputs."""

import numpy as np

import caffe
from support.net_runs import format_layer, write_net

INPUTS = {"x": (1, 4, 9, 8), "label": (1,), "same": (1,)}

# (tops, layer type, bottoms, settings). Several top names collide with names that the exporter generates.
LAYERS = [
    ("conv2d", "Convolution", "x", "convolution_param { num_output: 4 kernel_size: 3 pad: 2 dilation: 2 group: 2 }"),
    ("a/b.c", "Convolution", "x", "convolution_param { num_output: 3 kernel_h: 3 kernel_w: 2 stride: 2 }"),
    ("conv_1d", "Convolution", "x", "convolution_param { num_output: 3 kernel_size: 3 axis: 2 bias_term: false }"),
    ("up", "Deconvolution", "x", "convolution_param { num_output: 4 kernel_size: 4 stride: 2 pad: 1 group: 4 }"),
    ("linear", "InnerProduct", "x", "inner_product_param { num_output: 5 }"),
    ("fc", "InnerProduct", "x", "inner_product_param { num_output: 5 transpose: true }"),
    ("fc_last", "InnerProduct", "x", "inner_product_param { num_output: 5 axis: -1 }"),
    ("embed", "Embed", "label", "embed_param { num_output: 3 input_dim: 5 }"),
    ("bn", "BatchNorm", "x", ""),
    ("bn_batch", "BatchNorm", "x", "batch_norm_param { use_global_stats: false }"),
    ("scale", "Scale", "bn", "scale_param { bias_term: true }"),
    ("by_sample", "Scale", "x label", "scale_param { axis: 0 bias_term: false }"),
    ("bias", "Bias", "x", "bias_param { axis: -2 num_axes: 2 }"),
    ("lrn", "LRN", "x", "lrn_param { local_size: 3 alpha: 2 k: 2 }"),
    ("lrn_within", "LRN", "x", "lrn_param { local_size: 3 alpha: 2 norm_region: WITHIN_CHANNEL }"),
    ("mvn", "MVN", "x", ""),
    ("softmax", "Softmax", "x", "softmax_param { axis: 2 }"),
    ("dropout", "Dropout", "conv2d", ""),
    ("copy", "Dropout", "x", ""),
    ("relu", "ReLU", "x", "relu_param { negative_slope: 0.1 }"),
    ("type", "ReLU", "x", ""),
    ("prelu", "PReLU", "x", ""),
    ("elu", "ELU", "x", "elu_param { alpha: 0.5 }"),
    ("sigmoid", "Sigmoid", "x", ""),
    ("tanh", "TanH", "x", ""),
    ("abs", "AbsVal", "x", ""),
    ("bnll", "BNLL", "x", ""),
    ("power", "Power", "abs", "power_param { power: 1.5 scale: 2 shift: 1 }"),
    ("exp", "Exp", "x", "exp_param { base: 2 scale: 0.5 }"),
    ("log", "Log", "abs", "log_param { base: 10 shift: 1 }"),
    ("step", "Threshold", "x", "threshold_param { threshold: 0.3 }"),
    ("swish", "Swish", "x", "swish_param { beta: 2 }"),
    ("clip", "Clip", "x", "clip_param { min: -0.5 max: 0.2 }"),
    ("cat", "Concat", "x relu", "concat_param { axis: -1 }"),
    ("left right", "Slice", "x", "slice_param { axis: 2 slice_point: 2 }"),
    ("half other_half", "Slice", "x", ""),
    ("twin other_twin", "Split", "tanh", ""),
    ("", "Silence", "other_twin", ""),
    ("add", "Eltwise", "x tanh", "eltwise_param { coeff: 2 coeff: -1 }"),
    ("mul", "Eltwise", "x x", "eltwise_param { operation: PROD }"),
    ("max", "Eltwise", "x tanh elu", "eltwise_param { operation: MAX }"),
    ("flat", "Flatten", "x", "flatten_param { end_axis: 2 }"),
    ("view", "Reshape", "x", "reshape_param { shape { dim: 0 dim: -1 dim: 6 } }"),
    ("tile", "Tile", "x", "tile_param { axis: 0 tiles: 2 }"),
    ("crop", "Crop", "up x", "crop_param { offset: 3 offset: 1 }"),
    ("mean", "Reduction", "x", "reduction_param { operation: MEAN axis: 2 coeff: 3 }"),
    ("total", "Reduction", "x", "reduction_param { operation: SUMSQ }"),
    ("best", "ArgMax", "step", "argmax_param { axis: 1 }"),
    ("best_three", "ArgMax", "step", "argmax_param { top_k: 3 out_max_val: true }"),
    ("global", "Pooling", "x", "pooling_param { pool: AVE global_pooling: true }"),
    ("peak position", "Pooling", "x", "pooling_param { kernel_size: 3 stride: 2 pad: 1 }"),
    *(
        (f"{pool}{k}{s}{p}", "Pooling", "x", f"pooling_param {{ pool: {pool} kernel_size: {k} stride: {s} pad: {p} }}")
        for pool in ("MAX", "AVE")
        for k, s, p in [(2, 2, 0), (3, 2, 0), (3, 2, 1), (2, 2, 1), (3, 3, 1), (3, 2, 2), (4, 3, 1)]
    ),
    ("pyramid", "SPP", "x", "spp_param { pyramid_height: 3 }"),
    ("columns", "Im2col", "x", "convolution_param { kernel_size: 3 stride: 2 pad: 1 }"),
    ("picked", "BatchReindex", "x same", ""),
    ("constant", "Parameter", "", "parameter_param { shape { dim: 4 } }"),
    ("shifted", "Bias", "x constant", ""),
    ("augmented", "Augment", "a/b.c", "augment_param { erase: 1 }"),
    ("unit norm", "Normalize", "fc", ""),
    ("ssd", "Normalize", "x", "norm_param { across_spatial: false channel_shared: false }"),
    ("dw", "ConvolutionDepthwise", "x", "convolution_param { kernel_size: 3 }"),
    ("dw_ncnn", "ConvolutionDepthWise", "x", "convolution_param { kernel_size: 1 }"),
    ("dw_doubled", "DepthwiseConvolution", "x", "convolution_param { num_output: 8 kernel_size: 2 }"),
    ("relu6", "ReLU6", "total", ""),
    ("mish", "Mish", "x", ""),
    ("unscaled", "Dropout", "x", "dropout_param { scale_train: false }"),
    ("permute", "Permute", "x", "permute_param { order: [0, 2, 3, 1] }"),
    ("shuffle", "ShuffleChannel", "x", "shuffle_channel_param { group: 2 }"),
    ("flip", "Flip", "x", ""),
    ("hard_swish", "HardSwish", "x", ""),
    ("insanity", "Insanity", "x", ""),
    ("aligned", "AutoCrop", "conv2d x", ""),
    ("center", "CropCenter", "x", "crop_center_param { crop_size: [0, 1, 2, 0] }"),
    ("transposed", "Transpose", "x", "transpose_param { dim: [0, 3, 1, 2] }"),
    ("reversed", "Reverse", "x", "reverse_param { axis: 2 }"),
    ("reorg", "Reorg", "up", "reorg_param { stride: 2 }"),
    ("subpixel", "PixelShuffle", "x", "pixelshuffle_param { upscale_factor: 2 }"),
    ("axpy", "Axpy", "global x tanh", ""),
    ("nearest", "Upsample", "x", "upsample_param { scale: 3 }"),
    ("unpooled", "Upsample", "peak position", "upsample_param { upsample_h: 9 upsample_w: 8 }"),
    ("bilinear", "Interp", "x", "interp_param { zoom_factor: 2 pad_beg: -1 }"),
    ("segnet_bn", "BN", "x", "bn_param { bn_mode: LEARN }"),
    ("nvidia_bn", "BatchNorm", "x", "batch_norm_param { scale_bias: true }"),
    ("pspnet_bn", "BN", "x", ""),
    ("rescaled", "ChannelScale", "unit norm", ""),
    ("bounded", "Scale", "x", "scale_param { min_value: 0 }"),
    ("unit_fc", "InnerProduct", "x", "inner_product_param { num_output: 5 normalize: true }"),
    ("distance", "InnerDistance", "fc", "inner_distance_param { num_output: 5 }"),
    ("priors", "PriorBox", "peak x", "prior_box_param { min_size: 3 }"),
]
TRAINING_LAYERS = [
    ("additive", "LabelSpecificAdd", "fc label", "label_specific_add_param { bias: -0.3 }"),
    ("arc", "CosinAddm", "fc label", ""),
    ("combined", "CombinedMargin", "fc label", ""),
    ("agent_contrast", "GeneralContrastiveLoss", "distance label", ""),
    ("agent_triplet", "GeneralTripletLoss", "distance label", ""),
    ("smooth", "SmoothL1Loss", "fc linear", ""),
    ("centre", "CenterLoss", "fc label", "center_loss_param { num_output: 5 }"),
    ("margin", "MarginInnerProduct", "fc label", "margin_inner_product_param { num_output: 5 type: QUADRUPLE }"),
    ("cosines", "CosineMargin", "fc label", "cosine_margin_param { num_output: 5 }"),
    ("chance", "Softmax", "fc", ""),
    ("logistic", "MultinomialLogisticLoss", "chance label", ""),
    ("gains", "Parameter", "", "parameter_param { shape { dim: 5 dim: 5 } }"),
    ("infogain", "InfogainLoss", "fc label gains", ""),
    ("loss", "SoftmaxWithLoss", "fc label", "loss_param { ignore_label: 2 }"),
    ("entropy", "SigmoidCrossEntropyLoss", "x step", ""),
    ("euclid", "EuclideanLoss", "fc linear", ""),
    ("contrast", "ContrastiveLoss", "fc linear same", "contrastive_loss_param { margin: 9 }"),
    ("hinge", "HingeLoss", "fc label", ""),
    ("accuracy", "Accuracy", "fc label", "accuracy_param { top_k: 2 }"),
]


def list_tops(layers):
    return [top for tops, *_ in layers for top in tops.split()]


def build_net(directory, layers, inputs=INPUTS, phase=caffe.TEST):
    """Return a net with random weights. `layers` has the format of LAYERS, and `inputs` maps names to shapes."""
    text = "".join(f'input: "{name}" input_shape {{ dim: {list(shape)} }}\n' for name, shape in inputs.items())
    for tops, layer_type, bottoms, settings in layers:
        text += format_layer(layer_type, bottoms, tops, settings, name=tops)
    return randomize_weights(caffe.Net(write_net(directory, text), phase))


def randomize_weights(net):
    rng = np.random.default_rng(0)
    for name, blobs in net.params.items():
        for blob in blobs:
            shape = blob.shape
            if net.layer_dict[name].type in ("BatchNorm", "BN"):
                blob.data[...] = rng.uniform(0.5, 1.5, shape)
            else:
                standard_deviation = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.5
                blob.data[...] = rng.standard_normal(shape, np.float32) * standard_deviation
    return net


def generate_inputs(net, batch_size):
    rng = np.random.default_rng(batch_size)
    samplers = {
        "label": lambda shape: rng.integers(5, size=shape),
        "same": lambda shape: rng.integers(min(2, batch_size), size=shape),
    }
    return {
        name: samplers.get(name, rng.standard_normal)((batch_size, *net.blobs[name].shape[1:])).astype(np.float32)
        for name in net.inputs
    }


def run_net(net, inputs, blobs=()):
    for name, array in inputs.items():
        net.blobs[name].reshape(*array.shape)
    return {name: array.copy() for name, array in net.forward(list(blobs), **inputs).items()}


def assert_same_blobs(results, expected):
    for name, result in results.items():
        scale = np.abs(expected[name]).max()
        np.testing.assert_allclose(result, expected[name], rtol=0, atol=1e-4 * scale, err_msg=name, strict=True)
