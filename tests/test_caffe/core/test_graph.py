"""Graph construction accepts and rejects the same nets as BVLC Caffe."""

import itertools

import numpy as np
import pytest
from google.protobuf import text_format

import caffe
from caffe.formats.upgrade import read_net
from caffe.proto import caffe_pb2 as pb
from support.bvlc import call_in_bvlc, run_bvlc
from support.net_runs import (
    assert_close,
    assert_traces_match,
    format_input_layer,
    format_layer,
    get_net_error,
    trace_fast_executor,
    trace_nets,
    write_net,
)

INPUTS = format_input_layer(x=(2, 4, 5, 6), v=(2, 4), label=(2,))
DENSE = "inner_product_param { num_output: 4 }"
DENSE_LAYER = format_layer("InnerProduct", "v", "y", DENSE)
RULES = [
    "", "include { phase: TRAIN }", "exclude { phase: TRAIN }", "include { min_level: 1 }", "include { max_level: 0 }",
    "include { min_level: -1 max_level: 1 phase: TEST }", 'include { stage: ["a", "b"] }', 'exclude { not_stage: "a" }',
    'include { stage: "a" } include { stage: "b" phase: TEST }', 'include { stage: "a" not_stage: "b" }', "exclude { }",
    'exclude { stage: "b" } exclude { min_level: 2 }', 'include { stage: "own" }', "include { }",
]  # fmt: skip
NET_WITH_RULES = 'state { phase: TEST level: 7 stage: "own" }' + INPUTS
NET_WITH_RULES += "".join(format_layer("TanH", "x", f"y{i}", rule, name=f"rule{i}") for i, rule in enumerate(RULES))

LEGACY_INPUT = 'input: "x" input_dim: 2 input_dim: 4 input_dim: 1 input_dim: 1\n'
V1_NET = f"""{LEGACY_INPUT} input: "label" input_dim: [2, 1, 1, 1]
layers {{ name: "a" type: INNER_PRODUCT bottom: "x" top: "a" {DENSE} param: ["w", "b"] blobs_lr: [1, 0]
          weight_decay: 2 blob_share_mode: PERMISSIVE }}
layers {{ name: "r" type: RELU bottom: "a" top: "a" include {{ phase: TRAIN }} }}
layers {{ name: "b" type: INNER_PRODUCT bottom: "a" top: "b" {DENSE} param: "w" }}
layers {{ name: "loss" type: SOFTMAX_LOSS bottom: "b" bottom: "label" }}
"""
SHARED = 'param { name: "w" share_mode: PERMISSIVE }'
VALID_NETS = {
    "V1 layers": V1_NET,
    "input_shape": 'input: ["x", "z"] input_shape { dim: [2, 3] } input_shape { dim: 4 }' + format_layer("TanH"),
    "input_shape overrides input_dim": LEGACY_INPUT + "input_shape { dim: [2, 3] }" + format_layer("TanH"),
    "extra input_dim": LEGACY_INPUT + "input_dim: 9 " + format_layer("TanH"),
    "extra input_shape": 'input: "x" input_shape { dim: 3 } input_shape { dim: 4 }' + format_layer("TanH"),
    "input that a layer declares again": 'input: "x"' + INPUTS + format_layer("TanH"),
    "legacy input and Input layer": LEGACY_INPUT + format_layer("Input", "", "z", "input_param { shape { dim: 3 } }"),
    "outputs sort by name": INPUTS + format_layer("Slice", "x", "b a2 a10 B"),
    "no names": INPUTS + 'layer { type: "TanH" bottom: "x" top: "y" } layer { type: "ELU" bottom: "y" top: "z" }',
    "duplicate layer name": INPUTS + DENSE_LAYER + format_layer("InnerProduct", "y", "z", DENSE),
    "one blob read twice by a layer": INPUTS + format_layer("Eltwise", "x x"),
    "in place after a consumer": INPUTS + format_layer("TanH") + format_layer("ELU", "y", "y")
    + format_layer("Eltwise", "y y", "z"),
    "consumed loss": INPUTS + DENSE_LAYER + format_layer("HingeLoss", "y label", "loss")
    + format_layer("Power", "loss", "half", "power_param { scale: 0.5 }"),
    "in-place loss weight": INPUTS + DENSE_LAYER + format_layer("Power", "y", "y", "loss_weight: 1"),
    "permissive sharing": INPUTS + format_layer("Bias", "x", "y", f"{SHARED} bias_param {{ axis: 2 num_axes: 2 }}")
    + format_layer("Flatten", "y", "flat", "flatten_param { axis: 2 }")
    + format_layer("Bias", "flat", "z", f"{SHARED} bias_param {{ axis: 2 }} loss_weight: 1", "second"),
    "an input's diff": INPUTS + format_layer("InnerProduct", "x", "y", f"{DENSE} propagate_down: true loss_weight: 1"),
    "a layer's own phase": INPUTS + format_layer("Dropout", "x", "y", "phase: TEST"),
    "three BatchNorm params": INPUTS + format_layer("BatchNorm", "v", "y", "param { lr_mult: 1 }" * 3),
    "weights in the prototxt": INPUTS + format_layer("Bias", "v", "y", "blobs { shape { dim: 4 } data: [1, 2, 3, 4] }"),
    "settings of another type": INPUTS + format_layer("TanH", "x", "y", "pooling_param { kernel_size: 0 }"),
    "brackets and separators": INPUTS + "layer: < name: 'a' \"b\"; type: 'ELU', bottom: ['x'] top: 'y' elu_param: {} >",
    "numbers": INPUTS + format_layer("Power", "x", "y", "power_param { power: 2. scale: .5f shift: -1E-1 }")
    + format_layer("Tile", "y", "z", "tile_param { tiles: 0x2 axis: 01 }"),
    "numeric enum and bool": INPUTS + format_layer("Pooling", "x", "y", "pooling_param { pool: 1 global_pooling: 1 }"),
    "escapes and UTF-8": INPUTS + format_layer("TanH", "x", "人\\303\\251/\\x41#", name="é b"),
    "no space after a number": INPUTS + format_layer("Pooling", "x", "y", "pooling_param{kernel_size:2#c\r\nstride:2}"),
}  # fmt: skip


def format_test_layer(layer_type, bottoms="x", tops="y", **params):
    """Return the prototxt of a layer named "invalid". A keyword `x` sets `x_param`; `raw` is inserted verbatim."""
    settings = " ".join(f"{name}_param {{ {text} }}" if name != "raw" else text for name, text in params.items())
    return format_layer(layer_type, bottoms, tops, settings, name="invalid")


# The layer that owns the shared parameter "w".
OWNER = format_layer("InnerProduct", "v", "own", f'{DENSE} param {{ name: "w" lr_mult: 1 decay_mult: 1 }}')
# (prototxt, expected substring of the error message)
INVALID_NETS = [
    (format_test_layer("Convolutoin"), 'Did you mean "Convolution"'),
    (format_test_layer("TanH", "z"), 'reads the blob "z"'),
    (format_test_layer("TanH", "x", "v"), "already has a producer"),
    (format_test_layer("Split", "x", "y y"), "already has a producer"),
    (format_test_layer("TanH", "x v"), "1 bottom"),
    (format_test_layer("TanH", "x", ""), "1 top"),
    (format_test_layer("TanH", raw="include { } exclude { }"), "not both"),
    (format_test_layer("TanH", raw="loss_weight: [1, 2]"), "loss_weight"),
    (format_test_layer("TanH", raw="propagate_down: [true, false]"), "propagate_down"),
    (format_test_layer("TanH", raw="param { }"), "`param` entries"),
    (OWNER + format_test_layer("InnerProduct", "x", raw=f'{DENSE} param {{ name: "w" }}'), "shape"),
    (OWNER + format_test_layer("InnerProduct", "x", raw=f"{DENSE} {SHARED}"), "shape"),
    (OWNER + format_test_layer("InnerProduct", "v", raw=f'{DENSE} param {{ name: "w" lr_mult: 2 }}'), "lr_mult"),
    (OWNER + format_test_layer("InnerProduct", "v", raw=f'{DENSE} param {{ name: "w" decay_mult: 2 }}'), "decay_mult"),
    (format_test_layer("Convolution", convolution="kernel_size: 1"), "num_output"),
    (format_test_layer("Convolution", convolution="num_output: 2"), "kernel_size"),
    (format_test_layer("Convolution", convolution="num_output: 2 kernel_h: 2"), "kernel_size"),
    (
        format_test_layer("Convolution", convolution="num_output: 2 kernel_size: 2 kernel_h: 2 kernel_w: 2"),
        "kernel_size",
    ),
    (format_test_layer("Convolution", convolution="num_output: 2 kernel_size: [1, 1, 1]"), "kernel_size"),
    (format_test_layer("Convolution", convolution="num_output: 2 kernel_size: 1 stride: 0"), "stride"),
    (format_test_layer("Convolution", convolution="num_output: 2 kernel_size: 9"), "too small"),
    (format_test_layer("Convolution", convolution="num_output: 3 kernel_size: 1 group: 3"), "group"),
    (format_test_layer("Deconvolution", convolution="num_output: 3 kernel_size: 1 group: 2"), "group"),
    (format_test_layer("Convolution", convolution="num_output: 2 kernel_size: 1 axis: 4"), "axis 4"),
    (format_test_layer("Pooling"), "kernel_size"),
    (format_test_layer("Pooling", "v", pooling="kernel_size: 1"), "expected 4 axes"),
    (format_test_layer("Pooling", pooling="kernel_size: 2 pad: 2"), "pad"),
    (format_test_layer("Pooling", pooling="kernel_size: 2 pad_h: 1"), "pad_w"),
    (format_test_layer("Pooling", pooling="kernel_size: 2 global_pooling: true"), "global_pooling"),
    (format_test_layer("Pooling", pooling="kernel_size: 2 pad: 1 pool: STOCHASTIC"), "pad"),
    (format_test_layer("Pooling", "x", "y z", pooling="kernel_size: 2 pool: AVE"), "second top"),
    (format_test_layer("SPP", spp="pyramid_height: 5"), "pad"),
    (
        format_test_layer("InnerProduct", inner_product='num_output: 2 weight_filler { type: "Xavier" }'),
        'Did you mean "xavier"',
    ),
    (format_test_layer("InnerProduct", inner_product='num_output: 2 weight_filler { type: "bilinear" }'), "square"),
    (
        format_test_layer("InnerProduct", inner_product='num_output: 2 weight_filler { type: "msra" sparse: 1 }'),
        "sparse",
    ),
    (format_test_layer("Embed", "label", embed="num_output: 2"), "input_dim"),
    (format_test_layer("BatchNorm", raw="param { lr_mult: 1 }"), "lr_mult"),
    (format_test_layer("Scale", "x v"), "second bottom"),
    (format_test_layer("Bias", bias="num_axes: 4"), "do not fit"),
    (format_test_layer("LRN", lrn="local_size: 4"), "odd"),
    (format_test_layer("PReLU", "label"), "at least 2 axes"),
    (format_test_layer("Exp", exp="base: -2"), "base"),
    (format_test_layer("Log", log="base: 1"), "base"),
    (format_test_layer("Concat", "x v"), "may differ only"),
    (format_test_layer("Concat", "x x", concat="axis: 1 concat_dim: 1"), "not both"),
    (format_test_layer("Slice", "x", "y z w"), "a multiple of 3 tops"),
    (format_test_layer("Slice", "x", "y z w", slice="slice_point: [2, 1]"), "strictly increasing"),
    (format_test_layer("Slice", "x", "y z", slice="slice_point: [1, 2]"), "slice points"),
    (format_test_layer("Eltwise", "x v"), "differ in shape"),
    (format_test_layer("Eltwise", "x x", eltwise="coeff: 1"), "coeff"),
    (format_test_layer("Eltwise", "x x", eltwise="coeff: [1, 1] operation: PROD"), "PROD"),
    (format_test_layer("Reshape", reshape="shape { dim: [-1, -1] }"), "at most one -1"),
    (format_test_layer("Reshape", reshape="shape { dim: [7, -1] }"), "cannot reshape"),
    (format_test_layer("Flatten", flatten="axis: 3 end_axis: 1"), "end_axis"),
    (format_test_layer("Tile"), "tiles"),
    (format_test_layer("Crop", "x x", crop="offset: 1"), "does not fit"),
    (format_test_layer("ArgMax", argmax="axis: 1 top_k: 5"), "top_k"),
    (format_test_layer("SoftmaxWithLoss", "x label"), "60 labels"),
    (format_test_layer("SigmoidCrossEntropyLoss", "x v"), "differ in size"),
    (format_test_layer("EuclideanLoss", "x v"), "differ in size"),
    (format_test_layer("ContrastiveLoss", "x x label"), "vectors"),
    (format_test_layer("Accuracy", "v label", accuracy="top_k: 5"), "top_k"),
    (format_test_layer("InfogainLoss", "v label"), "matrix"),
    (format_test_layer("DummyData", "", dummy_data="shape { dim: 1 } num: 1"), "not both"),
    (
        format_test_layer("Input", "", "y z w", input="shape { dim: 1 } shape { dim: 2 }"),
        "expected 1 or 3 (one per top)",
    ),
    (format_test_layer("Correlate", correlate="size: 30"), 'type "Correlate"'),
    (format_test_layer("Squash"), 'type "Squash"'),
    (format_test_layer("InnerProduct", inner_product="num_output: 2 rank: 1"), '"rank" in inner_product_param'),
    (format_test_layer("Eltwise", "x x", eltwise="operation: MEDIAN"), 'unknown operation value "MEDIAN"'),
]


def create_job(path, **inputs):
    return {"path": path, "phase": caffe.TRAIN, "passes": 1, "inputs": inputs, "diff_tops": []}


def list_layers_by_state(path, states):
    return [list(caffe.Net(path, phase, level=level, stages=stages)._layer_names) for phase, level, stages in states]


def try_loading_in_subprocesses(paths):
    """Return whether the net at each of `paths` loads.

    Each net loads in a child process, because BVLC Caffe aborts on an invalid net.
    """
    import os
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    loaded = []
    for path in paths:
        if not os.fork():
            try:
                caffe.Net(path, caffe.TRAIN)
                os._exit(0)
            finally:
                os._exit(1)
        loaded.append(os.wait()[1] == 0)
    return loaded


def test_state_rules_match_bvlc(bvlc_prefix, tmp_path):
    path = write_net(tmp_path, NET_WITH_RULES)
    states = list(itertools.product((0, 1), (-2, 0, 1, 2), ([], ["a"], ["b"], ["b", "a", "c"])))
    assert list_layers_by_state(path, states) == call_in_bvlc(bvlc_prefix, list_layers_by_state, path, states)


@pytest.fixture(scope="module")
def bvlc_traces(bvlc_prefix, tmp_path_factory):
    directory = tmp_path_factory.mktemp("rules")
    jobs = [create_job(write_net(directory, text, index), x=0.5) for index, text in enumerate(VALID_NETS.values())]
    return dict(zip(VALID_NETS, zip(jobs, call_in_bvlc(bvlc_prefix, trace_nets, jobs), strict=True), strict=True))


@pytest.mark.parametrize("name", VALID_NETS)
def test_valid_net_matches_bvlc(bvlc_traces, name):
    job, expected = bvlc_traces[name]
    assert_traces_match(trace_nets([job])[0], expected)


@pytest.mark.parametrize(("weight", "total"), [("", 3), ("loss_weight: 2", 5)])
def test_chained_loss_gradient_matches_bvlc(bvlc_prefix, tmp_path, weight, total):
    text = INPUTS + DENSE_LAYER + format_layer("HingeLoss", "y label", "loss", weight)
    job = create_job(write_net(tmp_path, text + format_layer("Power", "loss", "more", "loss_weight: 3")), v=0.5)
    (expected,) = call_in_bvlc(bvlc_prefix, trace_nets, [job])
    for trace in (trace_nets([job])[0], trace_fast_executor(job, expected, gradients=True)):
        assert_close(trace["gradient InnerProduct 0"], expected["gradient InnerProduct 0"])
        assert_close(trace["loss"], total * expected["data loss"])


@pytest.mark.parametrize(
    ("first", "second", "settings"),
    [
        ("TanH", "Scale", ""),
        ("Flatten", "ELU", ""),
        ("TanH", "Convolution", "convolution_param { num_output: 4 kernel_size: 3 pad: 1 }"),
    ],
)
def test_in_place_layer_preserves_loss_and_gradients(tmp_path, first, second, settings):
    x, traces = np.random.default_rng(0).normal(size=(2, 4, 5, 6)), []
    for top in "yz":
        text = INPUTS + format_layer("PReLU", "x", "a") + format_layer(first, "a", "y")
        text += format_layer(second, "y", top, settings) + format_layer("EuclideanLoss", f"{top} a", "loss")
        job = create_job(write_net(tmp_path, text), x=x)
        (trace,) = trace_nets([job])
        traces += [trace, trace_fast_executor(job, trace, gradients=True)]
    for trace, key in itertools.product(traces, ("loss", "gradient PReLU 0")):
        assert_close(trace[key], traces[-1][key])


def test_shared_parameter_merges_explicit_multipliers(tmp_path):
    text = INPUTS + format_layer("InnerProduct", "v", "y", f'{DENSE} param {{ name: "w" decay_mult: 3 }}')
    settings = f'{DENSE} param {{ name: "w" lr_mult: 2 }} param {{ lr_mult: 0 }}'
    text += format_layer("InnerProduct", "y", "z", settings, "next")
    learnables = caffe.Net(write_net(tmp_path, text), caffe.TRAIN).graph.parameters.learnables
    assert [(learnable.spec.lr_mult, learnable.spec.decay_mult) for learnable in learnables] == [(2, 3), (1, 1), (0, 1)]


@pytest.mark.parametrize(("text", "expected_message"), INVALID_NETS)
def test_invalid_layer_error_includes_name_and_cause(tmp_path, text, expected_message):
    message = get_net_error(tmp_path, INPUTS + text)
    assert 'layer "invalid"' in message
    assert expected_message in message.replace(str(tmp_path), "")


def test_bvlc_rejects_same_invalid_nets(bvlc_prefix, tmp_path):
    texts = [format_layer("TanH"), *(text for text, _ in INVALID_NETS)]
    paths = [write_net(tmp_path, INPUTS + text, index) for index, text in enumerate(texts)]
    is_loaded = call_in_bvlc(bvlc_prefix, try_loading_in_subprocesses, paths)
    assert list(itertools.compress(texts, is_loaded)) == [format_layer("TanH")]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (V1_NET + format_layer("TanH"), "mixes"),
        ('input: "x" input_dim: [1, 2, 3]' + format_layer("TanH"), "four `input_dim`"),
        ('input: ["x", "z"] input_shape { dim: 1 }' + format_layer("TanH"), "one `input_shape`"),
        ('input: "x"' + format_layer("TanH"), 'reads the blob "x"'),
        ("", "no layers"),
        (INPUTS + format_layer("Dropout", settings="dropout_param { dropout_ratio: 1 }"), "dropout_ratio"),
        (INPUTS + format_layer("Input", "", "y", "input_param { shape { dim: -1 } }"), "shape (-1,)"),
    ],
)
def test_invalid_net_error_includes_cause(tmp_path, text, expected_message):
    assert expected_message in get_net_error(tmp_path, text)


@pytest.mark.parametrize("layer_type", ["SoftmaxWithLoss", "HingeLoss", "Accuracy", "MultinomialLogisticLoss"])
@pytest.mark.parametrize("label", [4, -1, float("nan")])
def test_forward_rejects_out_of_range_label(tmp_path, layer_type, label):
    net = caffe.Net(write_net(tmp_path, INPUTS + format_layer(layer_type, "v label")), caffe.TRAIN)
    net.blobs["label"].data[1] = label
    with pytest.raises(caffe.CaffeError, match=rf'layer "{layer_type}": label {label} is outside the range 0 to 3'):
        net.forward()


def test_v1_upgrade_matches_bvlc(bvlc_prefix, tmp_path):
    old_types = sorted(
        set(pb.V1LayerParameter.LayerType.keys()) - {"NONE", "CROP", "DATA", "IMAGE_DATA", "WINDOW_DATA"}
    )
    transform_fields = 'scale: 0.5 mean_file: "m" crop_size: 3 mirror: true source: "s"'
    text = V1_NET + "".join(f"layers {{ type: {name} }}" for name in old_types)
    text += f"layers {{ type: DATA data_param {{ {transform_fields} }} }}"
    text += f"layers {{ type: IMAGE_DATA image_data_param {{ {transform_fields} }} }}"
    old, new = write_net(tmp_path, text, "old"), tmp_path / "new.prototxt"
    run_bvlc(bvlc_prefix, "upgrade_net_proto_text", old, new)
    assert read_net(old) == text_format.Parse(new.read_text(), pb.NetParameter())
