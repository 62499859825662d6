"""The settings and inputs at which each layer type's gradients are checked."""

import math
from functools import partial

import numpy as np

import caffe
from support import caffe_gradients as reference
from support.gradient_check import GradientCase

GRADIENT_CASES = []
_rng = np.random.default_rng(0)


def draw_distinct_values(*shape):
    """Return an array of shuffled odd multiples of 0.025, centered on 0.

    A finite-difference step changes neither the sign nor the order of the values.
    """
    count = math.prod(shape)
    return ((_rng.permutation(count) - count // 2 + 0.5) * 0.05).reshape(shape)


def draw_normal(*shape):
    return _rng.normal(size=shape)


def draw_positive_values(*shape):
    return _rng.uniform(0.5, 2, shape)


def draw_ties(*shape):
    return _rng.integers(-1, 2, shape).astype(float)


def draw_labels(class_count, *shape):
    return _rng.integers(0, class_count, shape)


def add_cases(layer_type, field, settings, *bottoms, **options):
    """Add one `layer_type` case per "|"-separated alternative in `settings`, the text of `{field}_param`."""
    for alternative in settings.split("|"):
        text = f"{field}_param {{ {alternative.strip()} }}" if field else alternative
        GRADIENT_CASES.append(GradientCase(layer_type, text, dict(zip("xab", bottoms, strict=False)), **options))


IMAGES = draw_distinct_values(2, 2, 4, 5)
SMALL_IMAGES = draw_distinct_values(2, 3, 2, 2)
ROWS = draw_normal(5, 4)
LABELS = np.array([0, 2, 1, 2, 2])

# Products
for layer_type in ("Convolution", "Deconvolution"):
    for settings in (
        "kernel_size: 3 pad: 1",
        "kernel_size: 2 stride: 3 pad: 2 bias_term: false",
        "kernel_size: [3, 2] stride: [1, 2] dilation: [1, 2] group: 2",
        "kernel_size: 2 axis: 2",
    ):
        add_cases(layer_type, "convolution", f"num_output: 2 {settings}", IMAGES)
    add_cases(layer_type, "convolution", "num_output: 2 kernel_size: 2", draw_normal(1, 2, 3, 2, 3))
    add_cases(layer_type, "convolution", "num_output: 2 kernel_size: 2", SMALL_IMAGES, -SMALL_IMAGES, tops="y z")
add_cases("Im2col", "convolution", "kernel_size: 3 stride: 2 pad: 1", IMAGES)
add_cases("InnerProduct", "inner_product", "num_output: 3 | num_output: 2 axis: 2 transpose: true", SMALL_IMAGES)
add_cases("Embed", "embed", "num_output: 2 input_dim: 4", LABELS)

# Pooling
for method in ("MAX", "AVE"):
    for settings in ("kernel_size: 2 stride: 2", "kernel_size: 3 stride: 2 pad: 2", "global_pooling: true"):
        add_cases("Pooling", "pooling", f"pool: {method} {settings}", IMAGES)
    add_cases("SPP", "spp", f"pool: {method} pyramid_height: 2", IMAGES)
add_cases("Pooling", "pooling", "kernel_size: 3 stride: 2 pad: 1", IMAGES, tops="y z")
SELECTION = {"caffe_gradients": reference.differentiate_selection_pooling}
STOCHASTIC = "pool: STOCHASTIC kernel_size: 2 stride: 2"
add_cases("Pooling", "pooling", "kernel_size: 2 stride: 2", draw_ties(2, 2, 4, 4), **SELECTION)
add_cases("Pooling", "pooling", STOCHASTIC, draw_positive_values(2, 2, 4, 4), is_random=True, **SELECTION)
add_cases("Pooling", "pooling", STOCHASTIC, draw_positive_values(1, 2, 4, 4), phase=caffe.TEST)

# Activations
for layer_type in ("AbsVal", "BNLL", "Sigmoid", "TanH", "Threshold"):
    add_cases(layer_type, "", "", SMALL_IMAGES * 3)
add_cases("ReLU", "relu", "| negative_slope: 0.2", SMALL_IMAGES)
for slope in (0, 0.25):
    rectifier = partial(reference.differentiate_rectifier, slope=slope)
    add_cases("ReLU", "relu", f"negative_slope: {slope}", draw_ties(3, 4), caffe_gradients=rectifier)
add_cases("PReLU", "prelu", "| channel_shared: true", SMALL_IMAGES)
add_cases("ELU", "elu", "| alpha: 0.3", SMALL_IMAGES)
add_cases("Swish", "swish", "| beta: 2", SMALL_IMAGES)
add_cases("Clip", "clip", "min: -0.2 max: 0.3", SMALL_IMAGES)
add_cases("Power", "power", "power: 2 scale: -3 | power: -0.5 shift: 1 | scale: 0 shift: 2", draw_positive_values(3, 4))
add_cases("Exp", "exp", "| base: 2 scale: -2 shift: 1", SMALL_IMAGES)
add_cases("Log", "log", "| base: 2 scale: 2 shift: 1", draw_positive_values(3, 4))
add_cases("Dropout", "dropout", "dropout_ratio: 0.3", SMALL_IMAGES, is_random=True)
add_cases("Dropout", "", "", SMALL_IMAGES, phase=caffe.TEST)
AUGMENTATIONS = (
    "mirror: true shift: 0.1 zoom: 0.1 rotation: 20 | brightness: 0.3 contrast: 0.3 saturation: 0.5 erase: 1"
)
add_cases("Augment", "augment", AUGMENTATIONS, draw_normal(2, 3, 4, 4), is_random=True)

# Normalisation
STATISTICS = partial(reference.get_zero_gradients, names=["param0", "param1", "param2"])
add_cases(
    "BatchNorm", "batch_norm", "| eps: 0.1 | use_global_stats: true", SMALL_IMAGES * 3, caffe_gradients=STATISTICS
)
add_cases("BatchNorm", "batch_norm", "| scale_bias: true", ROWS, caffe_gradients=STATISTICS)
for layer_type in ("Scale", "Bias"):
    add_cases(layer_type, layer_type.lower(), "| axis: 0 num_axes: 2 | num_axes: 0", SMALL_IMAGES)
    add_cases(layer_type, "", "", SMALL_IMAGES, draw_normal(3, 2))
add_cases("Scale", "scale", "bias_term: true", SMALL_IMAGES)
add_cases("LRN", "lrn", "| local_size: 3 k: 2 | norm_region: WITHIN_CHANNEL local_size: 3", SMALL_IMAGES * 3)
add_cases("MVN", "mvn", "| across_channels: true | normalize_variance: false", SMALL_IMAGES * 5)
add_cases("MVN", "mvn", "eps: 0.5", SMALL_IMAGES, caffe_gradients=partial(reference.differentiate_mvn, eps=0.5))
add_cases("Softmax", "softmax", "| axis: -1", SMALL_IMAGES * 3)
add_cases("Normalize", "norm", "| across_spatial: false", SMALL_IMAGES * 5)
PER_CHANNEL = "across_spatial: false channel_shared: false"
add_cases("Normalize", "norm", PER_CHANNEL, SMALL_IMAGES, caffe_gradients=reference.differentiate_ssd_normalize)
add_cases("Normalize", "normalize", '| normalize_type: "L1"', SMALL_IMAGES * 5)
add_cases("Normalize", "normalize", "bp_norm: true", ROWS, tops="y z")
add_cases("Normalize", "", "", ROWS, tops="y z", caffe_gradients=reference.differentiate_normface_normalize)

# Rearrangements and reductions
add_cases("BatchReindex", "", "", ROWS, LABELS)
add_cases("Concat", "concat", "| axis: 0", ROWS, -ROWS)
add_cases("Crop", "crop", "offset: [1, 2]", IMAGES, SMALL_IMAGES)
add_cases("Flatten", "", "", SMALL_IMAGES)
add_cases("Reshape", "reshape", "shape { dim: [0, -1, 3] }", SMALL_IMAGES)
add_cases("Silence", "", "", ROWS, tops="")
add_cases("Slice", "slice", "| axis: 0 slice_point: 2", ROWS, tops="y z")
add_cases("Split", "", "", ROWS, tops="y z")
add_cases("Tile", "tile", "tiles: 3", ROWS)
add_cases(
    "Eltwise", "eltwise", "coeff: [1, -2, 0.5] | operation: PROD | operation: MAX", *draw_distinct_values(3, 3, 4)
)
add_cases(
    "Eltwise", "eltwise", "operation: MAX", *draw_ties(3, 4, 9), caffe_gradients=reference.differentiate_eltwise_max
)
for operation in ("SUM", "ASUM", "SUMSQ", "MEAN"):
    add_cases("Reduction", "reduction", f"operation: {operation} axis: 1 coeff: -2", SMALL_IMAGES)
NO_GRADIENT = partial(reference.get_zero_gradients, names=["x"])
add_cases("ArgMax", "argmax", "top_k: 2", SMALL_IMAGES)
add_cases("ArgMax", "argmax", "out_max_val: true", SMALL_IMAGES, caffe_gradients=NO_GRADIENT)
add_cases("Accuracy", "", "", draw_distinct_values(5, 3), LABELS)

# Losses
for settings in ("", "ignore_label: 1", "ignore_label: 1 normalization: FULL", "normalization: NONE"):
    add_cases("SoftmaxWithLoss", "loss", settings, SMALL_IMAGES * 3, draw_labels(3, 2, 2, 2))
    add_cases("SigmoidCrossEntropyLoss", "loss", settings, ROWS, draw_labels(2, 5, 4))
SOFTMAX_LOSS = {"caffe_gradients": reference.differentiate_softmax_loss}
add_cases("SoftmaxWithLoss", "", "", ROWS * 200, LABELS, **SOFTMAX_LOSS)
add_cases("SoftmaxWithLoss", "", "loss_weight: [0, 0]", ROWS, LABELS, tops="y z", **SOFTMAX_LOSS)
add_cases("EuclideanLoss", "", "", ROWS, draw_normal(5, 4))
add_cases("HingeLoss", "hinge_loss", "| norm: L2", draw_distinct_values(5, 4) * 3, LABELS)
PAIR_LABELS = np.array([0, 1, 0, 1, 0])
add_cases(
    "ContrastiveLoss", "contrastive_loss", "margin: 3 | margin: 9 legacy_version: true", ROWS, -ROWS / 2, PAIR_LABELS
)
CONTRASTIVE = partial(reference.differentiate_contrastive_loss, margin=1)
add_cases("ContrastiveLoss", "", "", ROWS / 1e4, -ROWS / 1e4, PAIR_LABELS, caffe_gradients=CONTRASTIVE)
add_cases("MultinomialLogisticLoss", "", "", draw_positive_values(5, 3), LABELS)
MULTINOMIAL = reference.differentiate_multinomial_loss
add_cases("MultinomialLogisticLoss", "", "", np.zeros((5, 3)), LABELS, caffe_gradients=MULTINOMIAL)
GAINS = draw_labels(4, 4, 4)
add_cases("InfogainLoss", "loss", "| ignore_label: 1", ROWS, LABELS, GAINS)
add_cases("InfogainLoss", "", "", ROWS * 200, LABELS, GAINS, caffe_gradients=reference.differentiate_infogain_loss)

# Classification heads of face models
add_cases(
    "CenterLoss", "center_loss", "num_output: 4", ROWS, LABELS, caffe_gradients=reference.differentiate_center_loss
)
for phase in (caffe.TRAIN, caffe.TEST):
    add_cases("CosineMargin", "cosine_margin", "num_output: 3 | num_output: 3 ramp: 4", ROWS * 2, LABELS, phase=phase)
for margin, margin_type in enumerate(("SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE"), 1):
    add_cases(
        "MarginInnerProduct",
        "margin_inner_product",
        f"num_output: 3 type: {margin_type} base: 0.5",
        draw_normal(40, 2),  # in two dimensions, the angles fall in every sector of psi
        draw_labels(3, 40),
        caffe_gradients=partial(reference.differentiate_margin_inner_product, margin=margin, annealing_lambda=0.5),
    )

# Recurrent layers, and layers that select or store samples
for layer_type in ("LSTM", "RNN"):
    add_cases(layer_type, "recurrent", "num_output: 2", draw_normal(3, 2, 2), draw_labels(2, 3, 2), draw_normal(2, 3))
add_cases("LSTM", "recurrent", "num_output: 2", draw_normal(8, 1, 2), np.ones((8, 1), int))
add_cases("LSTMUnit", "", "", draw_normal(1, 2, 2), draw_normal(1, 2, 8), np.array([[0, 1]]), tops="y z")
add_cases("Filter", "", "", ROWS, draw_normal(5), np.arange(1, 6), tops="y z")  # the check needs fixed shapes
add_cases("HDF5Output", "hdf5_output", 'file_name: "output.h5"', ROWS, draw_normal(5), tops="")

COSINES = draw_distinct_values(5, 4) * 1.9
add_cases("LabelSpecificAdd", "label_specific_add", "bias: -0.1", COSINES, LABELS)
add_cases("CosinAddm", "cosin_add_m", "m: 0.5 | m: 2.2", COSINES * 0.8, LABELS)
add_cases("CombinedMargin", "combined_margin", "m1: 1.2", COSINES * 0.8, LABELS)
add_cases("ChannelScale", "", "", ROWS, draw_normal(5, 1, 1, 1))
add_cases("InnerProduct", "", "", ROWS, draw_normal(3, 4, 1, 1))
add_cases("InnerDistance", "inner_distance", "num_output: 3", ROWS)
add_cases("InnerDistance", "inner_distance", '| distance_type: "L1"', *draw_distinct_values(2, 3, 4))
CONTRAST = "negative_weight: 2 | exp_negative_weight: true positive_margin: 1 | max_negative_only: true"
add_cases("GeneralContrastiveLoss", "general_contrastive_loss", CONTRAST, COSINES + 1, LABELS)
TRIPLET = "margin: 0.25 hardest_only: true add_center_loss: false"  # then the fork's gradient is the derivative
add_cases("GeneralTripletLoss", "general_triplet_loss", TRIPLET, COSINES + 1, LABELS)

# Layers of the forks for detection, segmentation and mobile nets
for layer_type in ("ConvolutionDepthwise", "ConvolutionDepthWise", "DepthwiseConvolution"):
    add_cases(layer_type, "convolution", "kernel_size: 2", SMALL_IMAGES)
add_cases("ReLU6", "relu6", "| negative_slope: 0.2", SMALL_IMAGES * 20)
add_cases("Mish", "", "", SMALL_IMAGES * 3)
add_cases("Dropout", "dropout", "scale_train: false", SMALL_IMAGES, is_random=True)
add_cases("Permute", "permute", "order: [0, 2, 3]", SMALL_IMAGES)
add_cases("ShuffleChannel", "shuffle_channel", "group: 2", draw_normal(1, 6, 2, 2))
add_cases("Flip", "", "", SMALL_IMAGES)
add_cases("HardSwish", "", "", SMALL_IMAGES * 7)
add_cases("Insanity", "", "", SMALL_IMAGES, is_random=True)
add_cases("Insanity", "", "", SMALL_IMAGES, phase=caffe.TEST)
add_cases("AutoCrop", "crop", "offset: 1", IMAGES, SMALL_IMAGES)
add_cases("CropCenter", "crop_center", "crop_size: [0, 0, 1, 2]", IMAGES)
add_cases("Transpose", "transpose", "dim: [3, 2, 0, 1]", SMALL_IMAGES)
add_cases("Reverse", "reverse", "| axis: 1", SMALL_IMAGES)
add_cases("Reorg", "reorg", "stride: 2 | stride: 2 reverse: true", IMAGES.reshape(1, 4, 2, 10))
add_cases("PixelShuffle", "pixelshuffle", "upscale_factor: 2", IMAGES.reshape(1, 4, 2, 10))
for step_count in (2, 8):  # 8 steps run on the fused kernel
    add_cases("Lstm", "lstm", "num_output: 2", IMAGES.reshape(-1, 2, 2)[:step_count])
add_cases("ContinuationIndicator", "continuation_indicator", "time_step: 3 batch_size: 2")
add_cases("CTCGreedyDecoder", "", "", SMALL_IMAGES[0])
add_cases("Axpy", "", "", draw_normal(2, 3, 1, 1), SMALL_IMAGES, -SMALL_IMAGES)
add_cases("Upsample", "upsample", "scale: 3", SMALL_IMAGES)
add_cases("Upsample", "", "", SMALL_IMAGES, np.broadcast_to([[5, 2], [8, 15]], SMALL_IMAGES.shape))
add_cases("Interp", "interp", "height: 3 width: 7 pad_beg: -1", IMAGES[:1])
add_cases("BN", "bn", "bn_mode: LEARN | bn_mode: INFERENCE | eps: 0.1", SMALL_IMAGES * 3)
FROZEN = partial(reference.get_zero_gradients, names=["param0", "param1", "param2", "param3"])
add_cases("BN", "bn", "frozen: true", SMALL_IMAGES, caffe_gradients=FROZEN)
ROIS = np.array([[0, 0, 0, 4, 3], [1, 1, 1, 6, 2], [0, 2, 1, 2, 1]])
add_cases("ROIPooling", "roi_pooling", "pooled_h: 2 pooled_w: 3", IMAGES, ROIS)
add_cases(
    "PSROIPooling", "psroi_pooling", "spatial_scale: 0.5 output_dim: 1 group_size: 2", draw_normal(2, 4, 2, 3), ROIS
)
add_cases("SmoothL1Loss", "smooth_l1_loss", "| sigma: 2", COSINES, -COSINES)
add_cases("SmoothL1Loss", "", "", COSINES, -COSINES, draw_labels(3, 5, 4))
# These propagate no gradient. They select one box, so that their tops keep their shapes.
add_cases("PriorBox", "prior_box", "min_size: 2", SMALL_IMAGES, SMALL_IMAGES)
PRIORS = np.array([[[0, 0, 1, 1], [1, 1, 1, 1]]])
NO_BOX_GRADIENTS = {"caffe_gradients": partial(reference.get_zero_gradients, names=["x", "a"])}
add_cases("DetectionOutput", "detection_output", "num_classes: 2", ROWS[:1], ROWS[:1, :2], PRIORS, **NO_BOX_GRADIENTS)
ANCHOR_OUTPUTS = draw_positive_values(1, 2, 1, 1), draw_normal(1, 4, 1, 1) / 9, np.array([[99, 99, 0]])
add_cases("Proposal", "proposal", "ratio: 1 scale: 1 post_nms_topn: 1", *ANCHOR_OUTPUTS, **NO_BOX_GRADIENTS)
ONE_GROUP = "box_group_param { field_w: 20 field_h: 20 stride: 20 } min_size: 0 fg_thr: -9"
add_cases("BoxGroupOutput", "box_group_output", ONE_GROUP, *ANCHOR_OUTPUTS[:2], **NO_BOX_GRADIENTS)
add_cases("DecodeBBox", "", "", draw_normal(3, 8), ROIS, phase=caffe.TEST, caffe_gradients=NO_GRADIENT)
for layer_type, field, settings in (
    ("YoloDetectionOutput", "yolo_detection_output", ""),
    ("Yolov3DetectionOutput", "yolov3_detection_output", "mask_group_num: 1 mask: 0 anchors_scale: 1"),
):
    settings += " num_box: 1 num_classes: 1 biases: [1, 1]"
    add_cases(layer_type, field, settings, draw_positive_values(1, 6, 1, 1), caffe_gradients=NO_GRADIENT)

# Python layers, and sources. A data layer has no gradient; its case checks that the layers above it get theirs.
add_cases("Python", "python", 'module: "support.gradient_check" layer: "ScaledCube"', ROWS)
add_cases("Parameter", "parameter", "shape { dim: [2, 3] }")
add_cases("Input", "input", "shape { dim: [2, 3] }")
add_cases("DummyData", "dummy_data", 'shape { dim: [2, 3] } data_filler { type: "gaussian" }', is_random=True)
add_cases("MemoryData", "memory_data", "batch_size: 2 channels: 1 height: 2 width: 2", tops="y z")
add_cases("HDF5Data", "hdf5_data", 'source: "hdf5.txt" batch_size: 2', tops="y z")
TRANSFORM = "transform_param { crop_size: 2 mirror: true scale: 0.01 mean_value: [90, 100, 110] }"
add_cases("Data", "", f'{TRANSFORM} data_param {{ source: "db" backend: LMDB batch_size: 2 }}', tops="y z")
add_cases("ImageData", "", f'{TRANSFORM} image_data_param {{ source: "images.txt" batch_size: 2 }}', tops="y z")
WINDOWS = 'window_data_param { source: "windows.txt" batch_size: 4 scale: 0.01 }'
add_cases("WindowData", "", f"transform_param {{ crop_size: 2 mirror: true }} {WINDOWS}", tops="y z")
