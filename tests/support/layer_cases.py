"""The table of layer settings that are compared with BVLC Caffe."""

import itertools
from dataclasses import dataclass

import numpy as np

from caffe.proto.caffe_pb2 import LayerParameter
from support.net_runs import format_input_layer, format_layer, write_net

_rng = np.random.default_rng(0)


def draw_normal(*shape):
    return _rng.normal(size=shape).astype(np.float32)


def draw_positive_values(*shape):
    return _rng.uniform(0.1, 2, shape).astype(np.float32)


def draw_ties(*shape):
    return _rng.integers(-1, 2, shape).astype(np.float32)


def draw_labels(class_count, *shape):
    return _rng.integers(0, class_count, shape).astype(np.float32)


@dataclass(frozen=True)
class LayerCase:
    layer_type: str
    settings: str
    inputs: dict
    tops: str
    phase: int
    passes: int
    force_backward: bool  # BVLC Caffe aborts on a forced backward pass through some layers

    @property
    def prototxt(self):
        shapes = {name: array.shape for name, array in self.inputs.items()}
        tested = format_layer(self.layer_type, " ".join(shapes), self.tops, self.settings)
        return f"force_backward: {self.force_backward}\n{format_input_layer(**shapes)}{tested}"

    def create_job(self, directory, name="net"):
        """Write the net to `directory`, and return its job for `trace_nets`."""
        path = write_net(directory, self.prototxt, name)
        tops = self.tops.split() if self.force_backward else []
        return {"path": path, "phase": self.phase, "passes": self.passes, "inputs": self.inputs, "diff_tops": tops}

    def __str__(self):
        shapes = " ".join("x".join(map(str, array.shape)) for array in self.inputs.values())
        return f"{self.layer_type} {shapes} > {self.tops} {self.settings}{' TEST' if self.phase else ''}"


LAYER_CASES = []
# The settings field of each layer type, by lower-case type name.
PARAM_FIELDS = {name.removesuffix("_param").replace("_", ""): name for name in LayerParameter.DESCRIPTOR.fields_by_name}
PARAM_FIELDS |= dict.fromkeys(["deconvolution", "im2col"], "convolution_param")
PARAM_FIELDS |= dict.fromkeys(["softmaxwithloss", "sigmoidcrossentropyloss", "infogainloss"], "loss_param")
PARAM_FIELDS |= dict.fromkeys(["lstm", "rnn"], "recurrent_param")


def add_cases(layer_type, settings, *arrays, tops="y", phase=0, passes=2, backward=True, extra=""):
    """Add one `layer_type` case per "|"-separated alternative in `settings`, the text of the layer's `_param`."""
    inputs = dict(zip("xabcd", arrays, strict=False))
    for alternative in map(str.strip, settings.split("|")):
        text = f"{PARAM_FIELDS[layer_type.lower()]} {{ {alternative} }} {extra}" if alternative else extra
        LAYER_CASES.append(LayerCase(layer_type, text, inputs, tops, phase, passes, force_backward=backward))


IMAGES, ONE_IMAGE, VOLUMES = draw_normal(2, 6, 7, 9), draw_normal(1, 1, 5, 4), draw_normal(2, 4, 5, 4, 3)

for layer_type in ("Convolution", "Deconvolution"):
    for settings in (
        "kernel_size: 1", "kernel_size: 3 pad: 1 stride: 2", "kernel_size: 2 stride: 3 bias_term: false",
        "kernel_size: 3 group: 2 dilation: 2 pad: 2", "kernel_size: [3, 2] stride: [1, 2] pad: [0, 1] dilation: [2, 3]",
        "kernel_h: 1 kernel_w: 4 stride_h: 2 stride_w: 1 pad_h: 1 pad_w: 2", "kernel_size: 3 pad_h: 1",
        "kernel_size: 3 pad_w: 2 force_nd_im2col: true engine: CAFFE", "kernel_size: 2 pad: 3",
        "kernel_size: 3 axis: 2", "kernel_size: 2 axis: -3", "kernel_size: 2 axis: 0", "kernel_size: 1 axis: -1",
    ):  # fmt: skip
        add_cases(layer_type, f"num_output: 4 {settings}", IMAGES)
    add_cases(layer_type, "num_output: 6 group: 6 kernel_size: 3 | num_output: 12 group: 6 kernel_size: 7", IMAGES)
    add_cases(layer_type, "num_output: 1 kernel_size: 1 | num_output: 3 kernel_size: 4 stride: 2", ONE_IMAGE)
    add_cases(layer_type, "num_output: 2 kernel_size: [2, 3, 1] pad: 1 stride: [2, 1, 1] group: 2", VOLUMES)
    add_cases(layer_type, "num_output: 2 kernel_size: 3 axis: 2", VOLUMES)
    add_cases(layer_type, "num_output: 2 kernel_size: 3 stride: 2", draw_normal(3, 2, 8))
    add_cases(layer_type, "num_output: 2 kernel_size: 3", IMAGES, draw_normal(2, 6, 7, 9), tops="y z")
for layer_type in ("Convolution", "Deconvolution", "Im2col"):  # a kernel larger than the image
    add_cases(
        layer_type, "num_output: 2 kernel_size: [3, 6] stride: 3 | num_output: 1 kernel_size: 6 stride: 3", ONE_IMAGE
    )
add_cases("Im2col", "kernel_size: 3 stride: 2 | kernel_h: 2 kernel_w: 3 pad: 1 dilation: 2", IMAGES)

for pool, (kernel, stride, pad) in itertools.product(
    ("MAX", "AVE"), [(1, 1, 0), (2, 2, 0), (3, 2, 0), (3, 2, 1), (3, 1, 2), (2, 3, 1), (4, 3, 2), (5, 4, 3), (8, 3, 0)]
):
    add_cases("Pooling", f"pool: {pool} kernel_size: {kernel} stride: {stride} pad: {pad}", draw_ties(2, 2, 7, 9))
for pool in ("MAX", "AVE"):
    for settings in (
        "global_pooling: true", "global_pooling: true stride: 1 pad: 0", "kernel_size: 3 engine: CAFFE",
        "kernel_h: 2 kernel_w: 5 stride_h: 3 stride_w: 2 pad_h: 0 pad_w: 2",
        "kernel_h: 3 kernel_w: 1 stride: 5 pad_h: 1 pad_w: 0",
    ):  # fmt: skip
        add_cases("Pooling", f"pool: {pool} {settings}", IMAGES)
    add_cases("Pooling", f"pool: {pool} kernel_size: 2 stride: 2", ONE_IMAGE)
    add_cases("SPP", f"pool: {pool} pyramid_height: 1 | pool: {pool} pyramid_height: 3", draw_normal(2, 3, 9, 11))
add_cases("Pooling", "kernel_size: 3 stride: 2 pad: 1 | kernel_size: 2 stride: 2", draw_ties(2, 2, 7, 9), tops="y z")
add_cases("Pooling", "kernel_size: 1 stride: 5", IMAGES, backward=False)  # an empty window

add_cases("InnerProduct", "num_output: 5 | num_output: 1 bias_term: false", IMAGES)
add_cases("InnerProduct", "num_output: 3 axis: -1 | num_output: 3 axis: 0", IMAGES)
add_cases("InnerProduct", "num_output: 3 transpose: true | num_output: 3 transpose: true axis: 2", ONE_IMAGE)
for settings in ("", "bias_term: false"):
    add_cases(
        "Embed", f"num_output: 3 input_dim: 5 {settings}", draw_labels(5, 4, 2), backward=False, extra="loss_weight: 2"
    )
add_cases("Parameter", "shape { dim: [2, 3] }", backward=False)

for x, tops in itertools.product((IMAGES, draw_ties(3, 4), draw_normal(2, 3) * 30), "yx"):
    add_cases("ReLU", "| negative_slope: 0.2 engine: CAFFE", x, tops=tops)
    add_cases("PReLU", "| channel_shared: true | filler { value: 0.5 }", x, tops=tops)
    add_cases("ELU", "| alpha: 0.3 | alpha: 0", x, tops=tops)
    add_cases("Sigmoid", "engine: CAFFE", x, tops=tops)
    add_cases("TanH", "engine: CAFFE", x, tops=tops)
    add_cases("Threshold", "| threshold: -1", x, tops=tops, backward=False)
    add_cases("Dropout", "| dropout_ratio: 0.9", x, tops=tops, phase=1)
for x in (IMAGES, draw_ties(3, 4), draw_normal(2, 3) * 30):
    add_cases("ReLU", "negative_slope: -0.5", x)
    add_cases("AbsVal", "", x)
    add_cases("BNLL", "", x)
    add_cases("Power", "| power: 2 | scale: -2 shift: 1 | power: 2 scale: 3 shift: -1 | power: 0", x)
    add_cases("Power", "scale: 0 shift: 2 power: 3 | scale: 0 power: 0 | scale: 0", x)
add_cases("Power", "power: 0.5 | power: -1.5 scale: 2 shift: 0.3 | power: 3 scale: -1", draw_positive_values(3, 5))
add_cases("Exp", "| base: 2 | base: 0.5 scale: -2 shift: 1 | scale: 0.3 shift: -1", IMAGES)
add_cases("Log", "| base: 2 | base: 0.5 scale: 2 shift: 1 | scale: 0.3 shift: 2", draw_positive_values(3, 5))

for x in (IMAGES, ONE_IMAGE, VOLUMES, draw_normal(5, 3), draw_normal(1, 3)):
    add_cases("BatchNorm", "| eps: 0.1 moving_average_fraction: 0.5 | use_global_stats: true", x)
    add_cases("BatchNorm", "| use_global_stats: false", x, tops="x", phase=1)
for layer_type in ("Scale", "Bias"):
    # With nothing before `axis`, BVLC Caffe's Scale overwrites its gradient instead of adding to it.
    add_cases(layer_type, "axis: 0 num_axes: 2", IMAGES, passes=1)
    add_cases(layer_type, "| axis: -2 num_axes: -1 | num_axes: 0 | filler { value: 3 }", IMAGES)
    add_cases(layer_type, "| axis: 0 num_axes: -1", ONE_IMAGE, tops="x", passes=1)
    add_cases(layer_type, "axis: 0", IMAGES, draw_normal(2, 6))
    add_cases(layer_type, "axis: -1", IMAGES, draw_normal(9))
    add_cases(layer_type, "| axis: 3", IMAGES, draw_normal())
    add_cases(layer_type, "axis: 0", IMAGES, draw_normal(2, 6, 7, 9))
add_cases("Scale", "bias_term: true | bias_term: true axis: 2 num_axes: 2 bias_filler { value: 2 }", IMAGES)
add_cases("Scale", "bias_term: true | bias_term: true num_axes: 0", IMAGES, tops="x")
add_cases("Scale", "bias_term: true", IMAGES, draw_normal(6, 7))
for x in (IMAGES, ONE_IMAGE):
    add_cases("LRN", "| local_size: 3 alpha: 0.1 beta: 0.4 k: 2 | local_size: 1 | local_size: 15 engine: CAFFE", x)
    add_cases("LRN", "norm_region: WITHIN_CHANNEL | norm_region: WITHIN_CHANNEL local_size: 3 alpha: 0.5 k: 3", x)
for x in (IMAGES, ONE_IMAGE, draw_normal(3, 4, 5)):
    add_cases("MVN", "| across_channels: true | normalize_variance: false | eps: 0.5", x)
    add_cases("Softmax", "| axis: 0 | axis: -1 engine: CAFFE", x * 10)
add_cases("MVN", "across_channels: true", draw_normal(3, 4))

add_cases("Concat", "| axis: -3 | concat_dim: 1", IMAGES, draw_normal(2, 1, 7, 9), draw_normal(2, 3, 7, 9))
add_cases("Concat", "axis: 0 | concat_dim: 3 | axis: -1", IMAGES, IMAGES + 1)
add_cases("Concat", "", IMAGES)
add_cases("Slice", "| axis: -1 | slice_point: [1, 5] | slice_dim: 2 slice_point: [2, 3]", IMAGES, tops="y z w")
add_cases("Slice", "axis: 0", IMAGES, tops="y z")
add_cases("Slice", "", IMAGES)
add_cases("Split", "", IMAGES, tops="y z w")
add_cases("Split", "", IMAGES)
add_cases("Silence", "", IMAGES, ONE_IMAGE, tops="")
for arrays in ([draw_ties(4, 9), draw_ties(4, 9)], [draw_ties(4, 9), draw_ties(4, 9), draw_ties(4, 9)]):
    add_cases("Eltwise", "| operation: PROD | operation: MAX", *arrays)
add_cases("Eltwise", "coeff: [1, -0.5] | operation: MAX coeff: [2, 3]", IMAGES, -IMAGES)
add_cases("Eltwise", "operation: PROD stable_prod_grad: false", draw_positive_values(3, 2), draw_positive_values(3, 2))
add_cases("Flatten", "| axis: 0 | axis: -2 | axis: 1 end_axis: -2 | axis: 2 end_axis: 2", IMAGES)
for settings in (
    "shape { dim: [0, -1] }", "shape { dim: -1 }", "shape { dim: [0, 2, 3, -1, 1] }", "shape { dim: [-1, 0, 0] }",
    "axis: 1 num_axes: 1 shape { dim: [3, 2] }", "axis: -1 num_axes: 0 shape { dim: 1 }",
    "axis: -3 shape { dim: [0, 3, -1] }", "num_axes: 0 shape { dim: [1, 1] }",
):  # fmt: skip
    add_cases("Reshape", settings, IMAGES)
add_cases("Reshape", "shape { }", draw_normal(1, 1))
add_cases("Tile", "tiles: 1 | tiles: 3 | tiles: 2 axis: 0 | tiles: 2 axis: -1", IMAGES)
add_cases(
    "Crop", "| offset: 2 | offset: [1, 4] | axis: -1 offset: 3 | axis: 0 | axis: 1 offset: [5, 0, 1]", IMAGES, ONE_IMAGE
)
add_cases("Crop", "axis: 1 offset: 1", VOLUMES, draw_normal(2, 2, 3, 3, 1))
add_cases("BatchReindex", "", IMAGES, draw_labels(2, 5), backward=False)
for operation in ("SUM", "ASUM", "SUMSQ", "MEAN"):
    for settings in ("", "axis: 1 coeff: -2", "axis: -1"):
        add_cases("Reduction", f"operation: {operation} {settings}", draw_ties(2, 3, 4))
for x in (IMAGES, draw_ties(3, 8), draw_ties(3, 4, 5), VOLUMES):
    add_cases("ArgMax", "| top_k: 3 | out_max_val: true top_k: 2 | axis: 0 | axis: -1 top_k: 2", x, backward=False)
    add_cases("ArgMax", "axis: 1 out_max_val: true top_k: 3", x, backward=False)

NORMALIZATIONS = ["", "normalize: true", "normalize: false", "normalize: false normalization: FULL"]
NORMALIZATIONS += [f"normalization: {mode}" for mode in ("FULL", "VALID", "BATCH_SIZE", "NONE")]
for settings, ignore_label in itertools.product(NORMALIZATIONS, ("", "ignore_label: 1")):
    add_cases("SoftmaxWithLoss", f"{settings} {ignore_label}", IMAGES, draw_labels(6, 2, 1, 7, 9))
    add_cases("SigmoidCrossEntropyLoss", f"{settings} {ignore_label}", IMAGES * 9, draw_positive_values(2, 6 * 7 * 9))
add_cases("SoftmaxWithLoss", "normalize: false", IMAGES, draw_labels(9, 2, 6, 7), extra="softmax_param { axis: -1 }")
# The loss is clamped, and the labels are truncated.
add_cases("SoftmaxWithLoss", "", draw_normal(5, 4) * 200, draw_labels(4, 5) + 0.7, extra="loss_weight: -0.3")
add_cases("SoftmaxWithLoss", "", draw_normal(1, 4), draw_labels(4, 1), tops="")
add_cases("SoftmaxWithLoss", "", draw_normal(3, 1), draw_labels(1, 3))
for ignore_label in (255, -1):  # every label
    for layer_type, shape in (("SoftmaxWithLoss", 3), ("SigmoidCrossEntropyLoss", (3, 4))):
        add_cases(
            layer_type,
            f"ignore_label: {ignore_label} normalization: VALID",
            draw_normal(3, 4),
            np.full(shape, ignore_label),
        )
add_cases("EuclideanLoss", "", IMAGES, draw_normal(2, 6, 63), extra="loss_weight: 3")
add_cases("EuclideanLoss", "", draw_normal(4), draw_normal(4, 1))
add_cases("EuclideanLoss", "", draw_normal(4), draw_normal(4), tops="")
PAIRS = draw_normal(8, 3) / 3
for settings in ("", "margin: 2.5", "legacy_version: true", "legacy_version: true margin: 0.4"):
    add_cases("ContrastiveLoss", settings, PAIRS, draw_normal(8, 3) / 3, draw_labels(3, 8))
    add_cases("ContrastiveLoss", settings, PAIRS[..., None, None], PAIRS + 1e-4, draw_labels(2, 8, 1))
add_cases("ContrastiveLoss", "", PAIRS, PAIRS, draw_labels(2, 8))
for x in (draw_normal(5, 4), draw_ties(5, 2, 2)):
    add_cases("HingeLoss", "| norm: L2", x, draw_labels(4, 5), extra="loss_weight: 2")
add_cases("MultinomialLogisticLoss", "", draw_positive_values(9, 4) * draw_labels(2, 9, 4), draw_labels(4, 9))
for settings in ("", "ignore_label: 1", "ignore_label: 1 normalization: FULL", "normalization: BATCH_SIZE"):
    add_cases(
        "InfogainLoss",
        settings,
        draw_normal(4, 3, 2) * 40,
        draw_labels(3, 4, 2),
        draw_positive_values(1, 1, 3, 3),
        backward=False,
    )
for x in (draw_normal(9, 5, 4), draw_ties(9, 5, 4)):
    add_cases("Accuracy", "| top_k: 3 | ignore_label: 2 top_k: 2", x, draw_labels(4, 9, 4), tops="y z", backward=False)
    add_cases("Accuracy", "axis: -1 | axis: 2 top_k: 4", x, draw_labels(4, 9, 5), backward=False)
add_cases("Accuracy", "ignore_label: 0", draw_normal(3, 2), np.zeros(3), backward=False)

add_cases("DummyData", "shape { dim: [2, 3] } | num: 2 channels: [1, 3] height: 4 width: 1", tops="y z")
add_cases("DummyData", "shape { dim: 2 } shape { } data_filler { value: 3 }", tops="y z")
add_cases("DummyData", "shape { dim: 2 } data_filler { value: 3 } data_filler { value: -1 }", tops="y z")
add_cases("Input", "shape { dim: [2, 3] } | shape { dim: 4 } shape { }", tops="y z")

SEQUENCES, STATIC_INPUT = draw_normal(9, 3, 2, 2), draw_normal(3, 5, 1)
for layer_type, state_tops in (("LSTM", ["h", "c_final"]), ("RNN", ["h"])):
    settings = "num_output: 4 weight_filler { value: 0.25 } bias_filler { value: -1 }"
    states = [draw_normal(1, 3, 4) for _ in state_tops]
    tops = " ".join(["y", *state_tops])
    for indicators in (
        draw_labels(2, 9, 3),
        np.vstack([[0, 1, 1], np.ones((8, 3))]),
    ):  # the second selects the fused LSTM
        for inputs in ([SEQUENCES, indicators], [SEQUENCES, indicators, STATIC_INPUT]):
            add_cases(layer_type, settings, *inputs)
            add_cases(layer_type, f"{settings} expose_hidden: true", *inputs, *states, tops=tops)
    add_cases(layer_type, settings, draw_normal(1, 2, 3), np.ones((1, 2)), phase=1, passes=3)
add_cases("Filter", "", IMAGES, draw_normal(2), np.array([0, -0.5]), tops="y z", backward=False)
add_cases("Filter", "", draw_normal(5, 2), np.array([[1], [0], [0], [2], [1]]), backward=False)
add_cases("LSTMUnit", "", draw_normal(1, 3, 2), draw_normal(1, 3, 8), np.array([[1, 0, 1]]), tops="y z")
