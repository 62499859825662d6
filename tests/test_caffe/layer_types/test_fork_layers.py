"""Layers that BVLC Caffe 1.0 cannot run on a CPU, compared with NumPy forward and backward passes."""

import itertools
from functools import partial

import numpy as np
import pytest

import caffe
from caffe.proto import caffe_pb2 as pb
from support.net_runs import (
    assert_close,
    format_input_layer,
    format_layer,
    get_net_error,
    run_forward_backward,
    write_net,
)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (3, 4)])
@pytest.mark.parametrize(("across_spatial", "channel_shared"), list(itertools.product((True, False), repeat=2)))
def test_ssd_normalize_matches_numpy(build_net, rng, shape, across_spatial, channel_shared):
    x = rng.normal(size=shape)
    settings = f"norm_param {{ across_spatial: {across_spatial} channel_shared: {channel_shared} eps: 0.1 }}"
    net = build_net("Normalize", settings, x=x)
    (diff,) = run_forward_backward(net, rng)
    (scale,) = net.params["tested"]
    assert scale.shape == (() if channel_shared else shape[1:2])

    x, diff = x.reshape(*shape[:2], -1), diff.reshape(*shape[:2], -1)
    factor = scale.data.reshape(-1, 1)
    top, x_diff = np.zeros_like(x), np.zeros_like(x)
    for n, positions in itertools.product(range(len(x)), [slice(None)] if across_spatial else range(x.shape[2])):
        vector, top_diff = x[n, :, positions], diff[n, :, positions]
        norm = np.sqrt((vector**2).sum() + 0.1)
        top[n, :, positions] = vector / norm
        x_diff[n, :, positions] = (top_diff - vector * (vector * top_diff).sum() / norm**2) / norm
    assert_close(net.blobs["y"].data, (top * factor).reshape(shape))
    assert_close(net.blobs["x"].diff, (x_diff * factor).reshape(shape))
    assert_close(scale.diff, (top * diff).sum(None if channel_shared else (0, 2)))


def test_ssd_scale_uses_filler_or_defaults_to_one(tmp_path):
    text = format_input_layer(x=(1, 2)) + format_layer("Normalize", "x", "y", "norm_param { }", "a")
    text += format_layer("Normalize", "y", "z", "norm_param { scale_filler { value: 20 } }", "b")
    net = caffe.Net(write_net(tmp_path, text), caffe.TEST)
    assert (net.params["a"][0].data, net.params["b"][0].data) == (1, 20)


@pytest.mark.parametrize("shape", [(2, 3, 4, 2), (3, 4)])
@pytest.mark.parametrize(
    "settings", ["", 'normalize_type: "L1"', "bp_norm: true", 'normalize_type: "L1" bp_norm: true']
)
def test_normface_normalize_matches_numpy(build_net, rng, shape, settings):
    x = rng.normal(size=shape) * 0.002  # small enough for the fork's epsilon to show
    net = build_net("Normalize", settings and f"normalize_param {{ {settings} }}", "y z", x=x)
    diff, norm_diff = run_forward_backward(net, rng, "yz")
    assert not net.params

    x = x.reshape((*shape, 1, 1)[:4])
    top, norms, x_diff = np.zeros_like(x), np.zeros_like(x[:, :1]), np.zeros_like(x)
    for n, h, w in np.ndindex(len(x), *x.shape[2:]):
        vector, top_diff = x[n, :, h, w], diff[n, :, h, w]
        norm = np.abs(vector).sum() + 1e-6 if "L1" in settings else np.sqrt(vector @ vector + 1e-6)
        slope = np.sign(vector) if "L1" in settings else vector / norm
        top[n, :, h, w], norms[n, 0, h, w] = vector / norm, norm
        x_diff[n, :, h, w] = (top_diff - slope * (vector / norm @ top_diff)) / norm
        if "bp_norm" in settings:
            x_diff[n, :, h, w] += norm_diff[n, 0, h, w] * slope
    assert_close(net.blobs["y"].data, top)
    assert_close(net.blobs["z"].data, norms)
    assert_close(net.blobs["x"].diff, x_diff.reshape(shape))


def test_center_loss_matches_numpy(build_net, rng):
    x = rng.normal(size=(6, 2, 3))
    labels = np.array([2, 0, 2, 4, 2, 0])
    net = build_net("CenterLoss", "center_loss_param { num_output: 5 } loss_weight: 0.008", x=x, label=labels)
    run_forward_backward(net, rng, tops="")
    (centers,) = net.params["tested"]
    offsets = np.array([row.ravel() - centers.data[label] for row, label in zip(x, labels, strict=True)])
    center_diff = [-offsets[labels == label].sum(0) / (1 + (labels == label).sum()) for label in range(5)]
    assert_close(net.blobs["y"].data, (offsets**2).sum() / 12)
    assert_close(net.blobs["x"].diff / 0.008, offsets.reshape(x.shape) / 6)
    assert_close(centers.diff, np.array(center_diff))


def compute_margin_terms(margin_type, cos):
    """Return psi and the coefficients of w and of -x/|x| in its gradient, for `margin_type` at the cosine `cos`.

    The formulas are those of SphereFace's sign tables.
    """
    sign = np.sign(cos)
    if margin_type == "DOUBLE":
        return 2 * sign * cos**2 - 1, 4 * sign * cos, 2 * sign * cos**2 + 1
    if margin_type == "TRIPLE":
        outer_sign = np.sign(abs(cos) - 0.5)
        shift = sign * (1 + outer_sign) - 2
        psi = outer_sign * (4 * cos**3 - 3 * cos) + shift
        return psi, outer_sign * (12 * cos**2 - 3), 8 * outer_sign * cos**3 - shift
    outer_sign = sign * np.sign(2 * cos**2 - 1)
    shift = 2 * sign + outer_sign - 3
    psi = outer_sign * (8 * cos**4 - 8 * cos**2 + 1) + shift
    return psi, outer_sign * (32 * cos**3 - 16 * cos), outer_sign * (24 * cos**4 - 8 * cos**2 - 1) - shift


@pytest.mark.parametrize("margin_type", ["SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE"])
def test_margin_inner_product_matches_numpy(build_net, rng, margin_type):
    x = rng.normal(size=(60, 3)) * 2  # three dimensions, so that all angles occur
    labels = rng.integers(0, 5, 60)
    settings = f"num_output: 5 type: {margin_type} base: 8 gamma: 0.5 power: 2 iteration: 1 lambda_min: 1"
    net = build_net("MarginInnerProduct", f"margin_inner_product_param {{ {settings} }}", "y z", x=x, label=labels)
    (weights,) = net.params["tested"]
    unit = weights.data / np.linalg.norm(weights.data, axis=1, keepdims=True)
    for annealing_lambda in (8 / 2**2, 8 / 2.5**2, 1):
        net.clear_param_diffs()
        (diff,) = run_forward_backward(net, rng)
        top, x_diff = x @ unit.T, diff @ unit
        for i, label in enumerate(labels if margin_type != "SINGLE" else ()):
            norm, target = np.linalg.norm(x[i]), unit[label]
            psi, weight_factor, x_factor = compute_margin_terms(margin_type, top[i, label] / norm)
            top[i, label] = (norm * psi + annealing_lambda * top[i, label]) / (1 + annealing_lambda)
            direction = (weight_factor * target - x_factor / norm * x[i]) / np.hypot(weight_factor, x_factor / norm)
            x_diff[i] += diff[i, label] * (direction - target) / (1 + annealing_lambda)
        assert_close(net.blobs["z"].data, [annealing_lambda])
        assert_close(net.blobs["y"].data, top)
        assert_close(net.blobs["x"].diff, x_diff)
        assert_close(weights.diff, diff.T @ x)
        assert_close(weights.data, unit)


@pytest.mark.parametrize(
    ("layer_type", "bottoms", "settings", "expected_text"),
    [
        ("Normalize", "x", 'normalize_param { normalize_type: "L3" }', "normalize_type"),
        ("Normalize", "x", "normalize_param { } norm_param { }", "norm_param or normalize_param"),
        ("Normalize", "label", "", "axes"),
        ("CenterLoss", "x label", "", "num_output"),
        ("MarginInnerProduct", "x x", "margin_inner_product_param { num_output: 2 }", "2 labels"),
        ("Clip", "x", "clip_param { min: 0 }", "min and max"),
        ("Permute", "x", "permute_param { order: [1, 1] }", "distinct axes"),
        ("Permute", "x", "permute_param { order: 2 }", "distinct axes"),
        ("ShuffleChannel", "image", "shuffle_channel_param { group: 2 }", "divisor of the channel count, 3"),
        ("Upsample", "image", "upsample_param { scale: 1.5 }", "positive integer"),
        ("Upsample", "image", "upsample_param { upsample_h: 4 }", "upsample_w is 0"),
        ("Interp", "image", "", "no size"),
        ("Interp", "image", "interp_param { zoom_factor: 2 pad_beg: -4 }", "positive sizes"),
        ("Axpy", "image image image", "", "expected (2, 3)"),
        ("BN", "image", "bn_param { bn_mode: LEARN frozen: true }", "either SegNet or PSPNet"),
        ("InnerProduct", "x", "inner_product_param { num_output: 2 normalize: true transpose: true }", "transpose"),
        ("InnerDistance", "x image", "", "expected (outputs, 3)"),
        ("LabelSpecificAdd", "x x", "", "2 labels"),
        ("Softmax", "x", 'softmax_param { normalize_type: "L2" }', "normalize_type"),
        ("PriorBox", "image image", "", "min_size"),
        ("PriorBox", "image image", "prior_box_param { min_size: 4 max_size: 4 }", "above min_size"),
        ("PriorBox", "image image", "prior_box_param { min_size: 4 step: 2 step_h: 2 }", "not both"),
        ("DetectionOutput", "x x x", "detection_output_param { num_classes: 2 }", "(1, 2, 4 * priors)"),
        ("ROIPooling", "image x", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }", "(ROIs, 5)"),
        ("Proposal", "image image x", "", "for 9 anchors"),
        ("YoloDetectionOutput", "image", "", "biases"),
    ],
)
def test_fork_layers_reject_invalid_settings(tmp_path, layer_type, bottoms, settings, expected_text):
    text = format_input_layer(x=(2, 3), label=(2,), image=(2, 3, 4, 4))
    text += format_layer(layer_type, bottoms, "y", settings)
    assert expected_text in get_net_error(tmp_path, text).partition(f'layer "{layer_type}"')[2]


def test_swish_and_clip_match_numpy(build_net, rng):
    x = rng.normal(size=(4, 5))
    gate, inside = 1 / (1 + np.exp(-1.5 * x)), (x >= -0.5) & (x <= 1)
    for layer_type, settings, top, slope in [
        ("Swish", "swish_param { beta: 1.5 }", x * gate, gate + 1.5 * x * gate * (1 - gate)),
        ("Clip", "clip_param { min: -0.5 max: 1 }", x.clip(-0.5, 1), inside),
    ]:
        net = build_net(layer_type, settings, x=x)
        (diff,) = run_forward_backward(net, rng)
        assert_close(net.blobs["y"].data, top)
        assert_close(net.blobs["x"].diff, diff * slope)


@pytest.mark.parametrize("rounding", ["round_mode: FLOOR", "ceil_mode: false"])
def test_pooling_floor_mode_drops_partial_windows(build_net, rng, rounding):
    x = rng.normal(size=(1, 2, 6, 8))
    net = build_net("Pooling", f"pooling_param {{ kernel_size: 3 stride: 2 {rounding} }}", x=x)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2]
    assert net.blobs["y"].shape == (1, 2, 2, 3)
    assert_close(net.forward()["y"], windows.max((4, 5)))


def test_stochastic_pooling_samples_in_proportion_to_values(build_net, rng):
    x = np.tile([[1.0, 0, 5], [3, 4, 5]], (4000, 1, 1, 1))  # the second window extends beyond the edge
    x[0] = 0
    settings = "pooling_param { pool: STOCHASTIC kernel_size: 2 stride: 2 }"
    expected = build_net("Pooling", settings, phase=caffe.TEST, x=x).forward()["y"]
    assert_close(expected[:2, 0, 0], [[0, 0], [26 / 8, 5]])

    caffe.set_random_seed(0)
    net = build_net("Pooling", settings, x=x)
    (diff,) = run_forward_backward(net, rng)
    samples = net.blobs["y"].data[1:, 0, 0]
    assert np.bincount(samples[:, 0].astype(int)) / len(samples) == pytest.approx([0, 1 / 8, 0, 3 / 8, 4 / 8], abs=0.03)
    assert (samples[:, 1] == 5).all()
    assert_close(net.blobs["x"].diff[1:, ..., :2], (x[1:, ..., :2] == samples[:, :1, None, None]) * diff[1:, ..., :1])


def test_softmax_loss_second_top_holds_probabilities(build_net, rng):
    x = rng.normal(size=(3, 4))
    net = build_net("SoftmaxWithLoss", "", "y z", x=x, label=np.arange(3))
    assert_close(net.forward()["z"], np.exp(x) / np.exp(x).sum(1, keepdims=True))


def test_scale_accumulates_gradient_at_batch_size_one(build_net, rng):
    x = rng.normal(size=(1, 3))
    net = build_net("Scale", "", x=x)
    (first,), (second,) = run_forward_backward(net, rng), run_forward_backward(net, rng)
    assert_close(net.params["tested"][0].diff, (x * (first + second))[0])


def test_axpy_scales_its_second_bottom(build_net, rng):
    scales, (x, residual) = rng.normal(size=(2, 3, 1, 1)), rng.normal(size=(2, 2, 3, 4, 5))
    assert_close(build_net("Axpy", "", scales=scales, x=x, residual=residual).forward()["y"], scales * x + residual)


def test_flip_mish_and_channel_scale_match_numpy(build_net, rng):
    x, scales = rng.normal(size=(2, 3, 4, 5)), rng.normal(size=(2, 1, 4, 5))
    for layer_type, settings, inputs, expected in [
        ("Flip", "", {}, x[..., ::-1]),
        ("Flip", "flip_param { flip_height: true flip_width: false }", {}, x[:, :, ::-1]),
        ("Flip", "flip_param { flip_width: false }", {}, x),
        ("Mish", "", {}, x * np.tanh(np.log1p(np.exp(x)))),
        ("ChannelScale", "", {"scales": scales}, x * scales),
    ]:
        assert_close(build_net(layer_type, settings, x=x, **inputs).forward()["y"], expected, layer_type)
    leaky = build_net("ReLU6", "relu6_param { negative_slope: 0.5 }", x=np.array([-2, 3, 7]))
    assert leaky.forward()["y"].tolist() == [-1, 3, 6]


@pytest.mark.parametrize(
    ("layer_type", "settings", "output_count", "group_count"),
    [
        ("ConvolutionDepthwise", "num_output: 3 group: 1", 4, 4),
        ("ConvolutionDepthWise", "num_output: 4", 4, 4),
        ("DepthwiseConvolution", "num_output: 8", 8, 4),
        ("DepthwiseConvolution", "num_output: 6 group: 2", 6, 2),
    ],
)
def test_depthwise_spellings_match_grouped_convolution(build_net, rng, layer_type, settings, output_count, group_count):
    x = rng.normal(size=(2, 4, 5, 6))
    window = "kernel_size: 3 stride: 2 pad: 1"
    net = build_net(layer_type, f"convolution_param {{ {settings} {window} }}", phase=caffe.TEST, x=x)
    settings = f"convolution_param {{ num_output: {output_count} group: {group_count} {window} }}"
    expected = build_net("Convolution", settings, x=x)
    expected.share_with(net)
    assert_close(net.forward()["y"], expected.forward()["y"])


@pytest.mark.parametrize("settings", ["upsample_h: 5 upsample_w: 6", "scale: 2 pad_out_h: true"])
def test_upsample_returns_each_maximum_to_its_position(tmp_path, rng, settings):
    x = rng.normal(size=(2, 3, 5, 6)).astype(np.float32)
    text = format_input_layer(x=x.shape)
    text += format_layer("Pooling", "x", "pool mask", "pooling_param { kernel_size: 2 stride: 2 }")
    text += format_layer("Upsample", "pool mask", "y", f"upsample_param {{ {settings} }}")
    expected = np.zeros_like(x)
    for (image, channel, row, column), value in np.ndenumerate(x):
        if value == x[image, channel, row // 2 * 2 :, column // 2 * 2 :][:2, :2].max():
            expected[image, channel, row, column] = value
    assert_close(caffe.Net(write_net(tmp_path, text), caffe.TEST).forward(x=x)["y"], expected)


def test_upsample_rejects_position_outside_top(build_net):
    net = build_net("Upsample", "", x=np.ones((1, 1, 1, 1)), mask=np.full((1, 1, 1, 1), 4))
    with pytest.raises(caffe.CaffeError, match=r"position 4 is outside the range 0 to 3\. Set upsample_h"):
        net.forward()


@pytest.mark.parametrize(
    ("settings", "start", "end", "size"),
    [
        ("shrink_factor: 2", 0, None, (4, 3)),
        ("shrink_factor: 3 zoom_factor: 2", 0, None, (5, 3)),
        ("zoom_factor: 2 height: 3 width: 3 pad_beg: -1 pad_end: -2", 1, -2, (7, 5)),
        ("height: 1 width: 9", 0, None, (1, 9)),
        ("use_blob_size: true", 0, None, (2, 11)),
    ],
)
def test_interp_matches_linear_interpolation(build_net, rng, settings, start, end, size):
    x = rng.normal(size=(2, 2, 7, 6))
    reference = {"reference": np.zeros((2, 1, *size))} if "blob" in settings else {}
    expected = x[:, :, start:end, start:end]
    for axis, count in enumerate(size, 2):
        knots = np.arange(expected.shape[axis])
        expected = np.apply_along_axis(partial(np.interp, np.linspace(0, knots[-1], count), knots), axis, expected)
    assert_close(build_net("Interp", f"interp_param {{ {settings} }}", x=x, **reference).forward()["y"], expected)


def test_segnet_bn_uses_batch_statistics_unless_in_inference_mode(build_net, rng):
    x = rng.normal(size=(3, 2, 4, 5)) * 1e-4  # small enough for the fork's epsilon to show
    mean, variance = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
    net = build_net("BN", "bn_param { bn_mode: LEARN }", "y mean variance", caffe.TEST, x=x)
    scale, shift = (blob.data for blob in net.params["tested"])
    tops = net.forward()
    assert_close(tops["y"], (x - mean) / np.sqrt(variance + 1e-9) * scale + shift)
    assert_close(tops["mean"] * 1e4, mean * 1e4)
    assert_close(tops["variance"] * 1e8, variance * 1e8)
    net = build_net("BN", "bn_param { bn_mode: INFERENCE }", x=x * 1e4)
    scale, shift = (blob.data for blob in net.params["tested"])
    assert_close(net.forward()["y"], x * 1e4 * scale + shift)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("phase", [caffe.TRAIN, caffe.TEST])
def test_pspnet_bn_updates_statistics_only_in_unfrozen_training(build_net, rng, phase, is_frozen):
    x = rng.normal(size=(3, 2, 4, 5))
    net = build_net("BN", f"bn_param {{ momentum: 0.75 eps: 0.1 frozen: {is_frozen} }}", phase=phase, x=x)
    params = net.params["tested"]
    params[3].data[...] = 2
    scale, shift, *stored = (blob.data.copy() for blob in params)
    mean, variance = statistics = stored
    if phase == caffe.TRAIN and not is_frozen:
        mean, variance = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
        statistics = [0.75 * stored[0] + 0.25 * mean, 0.75 * stored[1] + 0.25 * variance]
    run_forward_backward(net, rng)
    assert_close(net.blobs["y"].data, (x - mean) / np.sqrt(variance + 0.1) * scale + shift)
    assert_close(np.array([blob.data for blob in params[2:]]), np.array(statistics))
    assert [blob.diff.any() for blob in params] == [not is_frozen] * 2 + [False] * 2


def test_nvidia_batch_norm_stores_moving_averages(build_net, rng):
    batches = rng.normal(size=(3, 5, 2))
    settings = "batch_norm_param { scale_bias: true moving_average_fraction: 0.75 eps: 0.1 }"
    net = build_net("BatchNorm", settings, x=batches[0])
    for batch in batches:
        top = net.forward(x=batch)["y"]
    means, variances, _, scale, bias = (blob.data for blob in net.params["tested"])
    assert_close(top, (batch - batch.mean(0)) / np.sqrt(batch.var(0) + 0.1) * scale + bias)
    assert_close(means, [0, 0.75, 0.25] @ batches.mean(1))
    assert_close(variances, [0, 0.75, 0.25] @ batches.var(1) + 0.1)


def test_fork_caffemodel_loads_despite_reused_field_numbers(tmp_path, rng):
    """TSN stores BN's blobs with two axes, and its field 148, our `clip_param`, need not be a valid message."""
    values = rng.uniform(1, 2, (4, 1, 3))
    blobs = [pb.BlobProto(shape=pb.BlobShape(dim=[1, 3]), data=row.ravel()) for row in values]
    layer = pb.LayerParameter(name="BN", blobs=blobs).SerializeToString() + b"\xa2\x09\x01\xff"
    assert len(layer) < 128  # so that its length is one byte
    (tmp_path / "fork.caffemodel").write_bytes(b"\xa2\x06" + bytes([len(layer)]) + layer)
    path = write_net(tmp_path, format_input_layer(x=(1, 3, 2, 2)) + format_layer("BN"))
    net = caffe.Net(path, tmp_path / "fork.caffemodel", caffe.TEST)
    assert_close(np.array([blob.data for blob in net.params["BN"]]), values[..., None, None])


def test_dropout_variants_scale_and_sample_in_test_phase(tmp_path):
    def run_dropout(settings, phase):
        layer = format_layer("Dropout", settings=f"dropout_param {{ dropout_ratio: 0.75 {settings} }}")
        net = caffe.Net(write_net(tmp_path, format_input_layer(x=(1, 200)) + layer), phase)
        return [net.forward(x=np.ones((1, 200)))["y"].copy() for _ in range(2)]

    assert np.unique(run_dropout("scale_train: false", caffe.TRAIN)).tolist() == [0, 1]
    assert np.unique(run_dropout("scale_train: false", caffe.TEST)).tolist() == [0.25]
    samples = run_dropout("sample_weights_test: true", caffe.TEST)
    assert np.unique(samples).tolist() == [0, 4]
    assert not np.array_equal(*samples)


def test_hard_swish_matches_numpy(build_net):
    x = np.linspace(-5, 5, 21)
    assert_close(build_net("HardSwish", "", x=x).forward()["y"], x * np.clip(x + 3, 0, 6) / 6)


def test_insanity_divides_by_uniform_numbers_or_their_harmonic_mean(build_net):
    x = np.repeat([[-1.0], [2.0]], 2000, 1)
    settings = "insanity_param { lb: 3 ub: 5 }"
    negative_top, positive_top = build_net("Insanity", settings, x=x).forward()["y"]
    np.testing.assert_allclose(np.quantile(-1 / negative_top, [0, 0.5, 1]), [3, 4, 5], atol=0.15)
    assert_close(positive_top, x[1])
    top = build_net("Insanity", settings, phase=caffe.TEST, x=x).forward()["y"]
    assert_close(top, np.where(x > 0, x, x * np.mean(1 / np.linspace(3, 5, 10001))))


def test_msra_filler_alpha_reduces_variance(tmp_path):
    settings = 'inner_product_param { num_output: 500 weight_filler { type: "msra" alpha: 1 } }'
    text = format_input_layer(x=(1, 100)) + format_layer("InnerProduct", settings=settings)
    net = caffe.Net(write_net(tmp_path, text), caffe.TEST)
    assert net.params["InnerProduct"][0].data.std() == pytest.approx(0.1, rel=0.03)


@pytest.mark.parametrize("reverse", [False, True])
def test_reorg_matches_darknet_indexing(build_net, rng, reverse):
    x = rng.normal(size=(2, 8, 4, 6))
    expected = np.zeros(x.size)
    for index, (sample, channel, row, column) in enumerate(np.ndindex(x.shape)):
        block_offset, group_channel = divmod(channel, 2)
        position = sample, group_channel, 2 * row + block_offset // 2, 2 * column + block_offset % 2
        expanded_index = np.ravel_multi_index(position, (2, 2, 8, 12))
        source_index, target_index = (index, expanded_index) if reverse else (expanded_index, index)
        expected[target_index] = x.flat[source_index]
    net = build_net("Reorg", f"reorg_param {{ stride: 2 reverse: {reverse} }}", x=x)
    assert_close(net.forward()["y"], expected.reshape((2, 2, 8, 12) if reverse else (2, 32, 2, 3)))


def test_pixel_shuffle_matches_naive_loop(build_net, rng):
    x = rng.normal(size=(2, 8, 2, 3))
    expected = np.zeros((2, 2, 4, 6))
    for channel, row, column in np.ndindex(2, 2, 2):
        expected[:, channel, row::2, column::2] = x[:, 4 * channel + 2 * row + column]
    assert_close(build_net("PixelShuffle", "pixelshuffle_param { upscale_factor: 2 }", x=x).forward()["y"], expected)


def test_nvidia_and_intel_kernel_fields_have_no_effect(tmp_path):
    text = 'engine: "MKL2017" default_forward_type: FLOAT16 default_forward_math: FLOAT ' + format_input_layer(x=(1, 1))
    settings = 'engine: "MKLDNN" forward_type: FLOAT16 cudnn_math_override: 1 power_param { shift: 1 }'
    net = caffe.Net(write_net(tmp_path, text + format_layer("Power", settings=settings)), caffe.TEST)
    assert net.forward(x=np.full((1, 1), 4096, np.float32))["y"].item() == 4097  # float16 would round to 4096
