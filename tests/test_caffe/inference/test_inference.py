"""Fused inference matches layer-by-layer execution and BVLC Caffe."""

import itertools
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import caffe
from caffe.core.graph import Graph
from caffe.core.weights import load_weights
from caffe.executors.fused import FastExecutor
from caffe.fast import FastNet
from caffe.inference import crops, int8, kernels, onednn, program, winograd
from caffe.inference.crops import CropLayout, create_crop_batch
from caffe.layer_types.convolution import Window
from caffe.system.runtime import CPU
from support.bvlc import call_in_bvlc
from support.deploy_nets import SHAPE, DeployNet, compute_all_blobs, format_conv, format_pool, save_random_weights
from support.net_runs import assert_close, format_input_layer, format_layer, write_net

NET_COUNT = 40
INPUT = format_input_layer(x=SHAPE)
RECTIFIED_CONV = format_conv("a", "x") + format_layer("ReLU", "a", "a")
needs_onednn = pytest.mark.skipif(
    not onednn.is_available(CPU, torch.bfloat16), reason="oneDNN has no kernels for this CPU"
)
needs_vnni = pytest.mark.skipif(not int8.is_available(CPU), reason="this CPU has no VNNI")


@pytest.fixture(params=["default", "large-input kernels", "without oneDNN"])
def kernel_selection(request, monkeypatch):
    if request.param == "large-input kernels":
        monkeypatch.setattr(kernels, "MIN_ONEDNN_MACS", 0)
        monkeypatch.setattr(kernels, "MIN_SLICED_POOL_SIZE", 0)
        monkeypatch.setattr(program, "CACHE_BYTES_PER_THREAD", 16_000 // torch.get_num_threads())
        same_padding = Window(pad=(1, 1))
        monkeypatch.setattr(
            winograd,
            "is_row_convolution_profitable",
            lambda weights, window, *_: (weights[2:], window) == ((3, 3), same_padding),
        )
    elif request.param == "without oneDNN":
        monkeypatch.setattr(onednn, "is_available", lambda *_: False)


def write_model(directory, text):
    model, weights = write_net(directory, text), str(directory / "weights")
    save_random_weights(model, weights)
    return model, weights


def draw_noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compute_error(actual, expected):
    """Return the relative L2 error of `actual` with respect to `expected`."""
    return float((actual - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def bvlc_results(bvlc_prefix, tmp_path_factory):
    jobs = [
        (*write_model(tmp_path_factory.mktemp("net"), DeployNet(seed).text), draw_noise(*SHAPE, seed=seed))
        for seed in range(NET_COUNT)
    ]
    return list(zip(jobs, call_in_bvlc(bvlc_prefix, compute_all_blobs, jobs), strict=True))


@pytest.mark.parametrize("seed", range(NET_COUNT))
def test_random_nets_match_bvlc(bvlc_results, seed, kernel_selection):
    (model, weights, x), expected = bvlc_results[seed]
    (blobs,) = compute_all_blobs([(model, weights, x)])
    for name, values in expected.items():
        assert_close(blobs[name], values, name)
    outputs = [*expected][-1:] + random.Random(seed).sample([*expected][:-1], seed % 3)
    x_copy = x.copy()
    for name, top in FastNet(model, weights, outputs)(x=x_copy).items():
        assert_close(top, expected[name], name)
    np.testing.assert_array_equal(x_copy, x)


@pytest.mark.parametrize("precision", ["bfloat16", pytest.param("int8", marks=needs_vnni)])
def test_reduced_precision_error_is_bounded_on_random_nets(bvlc_results, precision):
    errors = []
    for (model, weights, x), expected in bvlc_results:
        last = [*expected][-1]
        top = FastNet(model, weights, [last], precision)(x=x)[last]
        errors.append(compute_error(top, torch.tensor(expected[last])))
    assert 1e-3 < np.median(errors) < 0.02 and max(errors) < 0.06


def test_residual_block_fuses_into_two_operations(tmp_path):
    def format_conv_block(name, bottom):
        batch_norm = format_layer("BatchNorm", name, name, name=f"BatchNorm {name}")
        return format_conv(name, bottom) + batch_norm + format_layer("Scale", name, name, name=f"Scale {name}")

    text = INPUT + format_conv_block("a", "x") + format_layer("ReLU", "a", "a") + format_conv_block("b", "a")
    text += format_layer("Eltwise", "x b", "y") + format_layer("PReLU", "y", "y")
    assert [op.node.name for op in FastNet(*write_model(tmp_path, text))._runner.op_graph.ops] == ["a", "b"]


def test_fused_sum_rejects_broadcastable_shapes(tmp_path):
    text = format_input_layer(x=SHAPE, z=SHAPE) + format_conv("a", "x") + format_layer("Eltwise", "a z")
    net = FastNet(*write_model(tmp_path, text))
    with pytest.raises(caffe.CaffeError, match=r'"Eltwise".*differ in shape'):
        net(x=draw_noise(*SHAPE), z=draw_noise(1, *SHAPE[1:]))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("nan_layer", ["a", "b"])
def test_nan_weights_propagate_to_output(tmp_path, precision, nan_layer, kernel_selection):
    text = INPUT + RECTIFIED_CONV + format_pool("p", "a") + format_conv("b", "p")
    model, weights = write_model(tmp_path, text + format_layer("ReLU", "b", "b", name="last"))
    net = caffe.Net(model, weights, caffe.TEST)
    net.params[nan_layer][0].data[0, 0, 1, 1] = np.nan
    net.save(weights)
    fast = FastNet(model, weights, precision=precision)
    assert fast(x=draw_noise(*SHAPE))["b"].isnan().any() and fast.precision != "int8"


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_pixel_affects_only_its_receptive_field(tmp_path, kernel_selection, value):
    x = draw_noise(2, 4, 12, 9)
    x[1, 2, 7, 4] = value
    top = FastNet(*write_model(tmp_path, format_input_layer(x=x.shape) + format_conv("y", "x")))(x=x)["y"]
    assert not top[1, :, 6:9, 3:6].isfinite().any() and (~top.isfinite()).sum() == 4 * 9


# (bottom shape, num_output, group, kernel, pad, stride, dilation) on which oneDNN 3.12 crashes or is incorrect.
EDGE_CASE_WINDOWS = [
    ((2, 1, 4, 3), 16, 1, (3, 3), (1, 0), (1, 2), 1),
    ((2, 1, 13, 1), 1, 1, (7, 7), (1, 3), (1, 2), 1),
    ((2, 16, 4, 7), 32, 16, (3, 7), (0, 0), (1, 3), 1),
    ((2, 16, 10, 1), 32, 1, (5, 2), (0, 3), (1, 2), 2),
    ((3, 1, 6, 15), 17, 1, (5, 3), (12, 1), (1, 3), 1),
    ((1, 3, 20, 5), 32, 1, (5, 2), (3, 1), (4, 1), 6),
]


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.02), ("int8", 0.03)])
@pytest.mark.parametrize("case", EDGE_CASE_WINDOWS)
def test_convolution_is_correct_for_single_column_tops_and_padding_only_windows(tmp_path, case, precision, tolerance):
    shape, outputs, groups, kernel, pad, stride, dilation = case
    axes = {"kernel_size": kernel, "pad": pad, "stride": stride}
    settings = " ".join(f"{field}: {list(pair)}" for field, pair in axes.items())
    settings = f"convolution_param {{ num_output: {outputs} group: {groups} dilation: {dilation} {settings} }}"
    files = write_model(tmp_path, format_input_layer(x=shape) + format_layer("Convolution", "x", "y", settings, "y"))
    weights, bias = (torch.tensor(blob.data).double() for blob in caffe.Net(*files, caffe.TEST).params["y"])
    net = FastNet(*files, precision=precision)
    for x in (draw_noise(*shape).clip(-1, 1), draw_noise(*shape[:3], shape[3] + 9).clip(-1, 1)):
        exact = F.conv2d(torch.tensor(x).double(), weights, bias, stride, pad, dilation, groups)
        assert compute_error(net(x=x)["y"], exact) < tolerance
    if precision != "int8":  # the training path
        graph = Graph.from_file(files[0], caffe.TRAIN)
        load_weights(graph, files[1])
        x = torch.tensor(draw_noise(*shape))
        _, tops = FastExecutor(graph, CPU, precision).run(inputs={"x": x})
        exact = F.conv2d(x.double(), weights, bias, stride, pad, dilation, groups)
        assert compute_error(tops["y"], exact) < tolerance


def test_fast_net_loads_shared_weights_from_pruned_layer(tmp_path):
    shared = 'param { name: "w" } param { name: "b" } convolution_param { num_output: 4 kernel_size: 1 }'
    shared_layers = "".join(format_layer("Convolution", "x", name, shared, name) for name in "ab")
    model, weights = write_model(tmp_path, INPUT + shared_layers)
    net = caffe.Net(model, weights, caffe.TEST)
    net.save_hdf5(weights)  # HDF5 stores shared weights once, under "a"
    assert_close(FastNet(model, weights, ["b"])(x=draw_noise(*SHAPE))["b"], net.forward(x=draw_noise(*SHAPE))["b"])


def test_fast_net_accepts_negative_strides(tmp_path):
    net, x = (FastNet(*write_model(tmp_path, INPUT + format_conv("y", "x"))), draw_noise(*SHAPE)[:, ::-1])
    assert torch.equal(net(x=x)["y"], net(x=x.copy())["y"])


def test_crop_layout_rejects_out_of_bounds_origin():
    with pytest.raises(caffe.CaffeError, match="exceed image_size 8"):
        CropLayout(8, 4, ((0, 7),), mirror=False)


def test_random_window_geometries_match_eager_execution(tmp_path, kernel_selection):
    rng = random.Random(0)
    for _ in range(25):
        size, stride = rng.randint(1, 4), rng.randint(1, 3)
        text = format_input_layer(x=(1, 4, 12, 12))
        text += format_pool("p", "x", size, min(stride, size), rng.randrange(size))
        text += format_conv("y", "p", rng.randint(1, 4), stride + 1, rng.randint(0, 1))
        model, weights = write_model(tmp_path, text)
        fast, eager_net = FastNet(model, weights, ["p", "y"]), caffe.Net(model, weights, caffe.TRAIN)
        for shape in [(rng.randint(1, 3), 4, rng.randint(9, 14), rng.randint(9, 14)) for _ in range(3)]:
            eager_net.blobs["x"].reshape(*shape)
            expected = eager_net.forward(["p"], x=draw_noise(*shape))
            for name, top in fast(x=draw_noise(*shape)).items():
                assert_close(top, expected[name], text)


@needs_onednn
@pytest.mark.parametrize("shape", [(1, 32, 1, 1), (3, 32, 7, 2), (2, 32, 12, 9), (1, 32, 21, 5)])
def test_winograd_rounding_error_is_bounded(shape):
    x, weights, bias = map(
        torch.tensor, (draw_noise(*shape).clip(0), draw_noise(24, 32, 3, 3, seed=1), draw_noise(24, seed=2))
    )
    exact = F.conv2d(x.double(), weights.double(), bias.double(), padding=1)
    assert compute_error(winograd.create_row_convolution(weights, bias, torch.float32)(x), exact) < 2e-6
    assert compute_error(winograd.create_row_convolution(weights, bias, torch.bfloat16)(x.bfloat16()), exact) < 0.01


@needs_vnni
def test_int8_is_exact_for_integers_at_range_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "INPUT_HEADROOM", 1)
    model, weights = write_model(tmp_path, format_input_layer(x=(1, 64, 3, 3)) + format_conv("y", "x", stride=2))
    net = caffe.Net(model, weights, caffe.TEST)
    net.params["y"][0].data[...], net.params["y"][1].data[...] = 127, 0
    net.save(weights)
    x = np.full((2, 64, 3, 3), 250, np.float32)
    x[1] = -5  # makes the zero point nonzero
    top = FastNet(model, weights, precision="int8")(x=x)["y"]
    np.testing.assert_allclose(top, F.conv2d(torch.tensor(x), torch.full((4, 64, 3, 3), 127.0), None, 2, 1), rtol=2**-8)


@needs_vnni
def test_int8_error_is_bounded_for_small_channels_and_inputs_within_headroom(tmp_path):
    text = INPUT + format_layer("Power", "x", "inner") + format_conv("a", "inner") + format_layer("ReLU", "a", "a")
    text += format_pool("p", "a") + format_conv("y", "p")
    files = write_model(tmp_path, text)
    exact, quantized = FastNet(*files), FastNet(*files, precision="int8")
    x = np.sign(draw_noise(*SHAPE)) * np.float32([1, 1, 0.1, 0.01])[:, None, None]
    quantized(x=x)
    assert compute_error(quantized(x=1.5 * x)["y"], exact(x=1.5 * x)["y"]) < 0.02
    assert compute_error(quantized(x=4 * x)["y"], exact(x=4 * x)["y"]) > 0.1  # beyond the calibrated range


@needs_vnni
def test_int8_preserves_small_negative_channel(tmp_path):
    files = write_model(tmp_path, format_input_layer(x=(2, 4, 1, 1)) + format_conv("y", "x", kernel_size=1, pad=0))
    x = np.float32([[16, 0, 0, 0], [0, -1, 0, 0]]).reshape(2, 4, 1, 1)
    exact, quantized = (FastNet(*files, precision=precision)(x=x)["y"] for precision in ("float32", "int8"))
    assert (quantized[1] - exact[1]).abs().max() < 0.1


@needs_vnni
def test_int8_skips_calibration_on_empty_batch_and_rejects_nan_input(tmp_path):
    files = write_model(tmp_path, INPUT + format_conv("a", "x") + format_pool("p", "a") + format_conv("y", "p"))
    net, x = FastNet(*files, precision="int8"), draw_noise(*SHAPE)
    for _ in ("before calibration", "after it"):
        assert net(x=x[:0])["y"].shape == (0, 4, 3, 4)
        with pytest.raises(caffe.CaffeError, match="NaN or infinite"):
            net(x=x * np.nan)
        assert compute_error(net(x=x)["y"], FastNet(*files)(x=x)["y"]) < 0.02 and net.precision == "int8"


def test_int8_is_available_only_with_vnni_enabled():
    has_vnni = any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni")))
    assert int8.is_available(CPU) == has_vnni or "ONEDNN_MAX_CPU_ISA" in os.environ
    script = "from caffe.fast import int8, runtime; assert not int8.is_available(runtime.CPU)"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)


POOLED_WIDE_CONV = format_conv("a", "x", kernel_size=5, pad=2) + format_pool("b", "a")
# (prototxt, expected prefix lengths at margins of 2, 3 and 4)
SHARED_PREFIX_CASES = {
    "like VGG": (RECTIFIED_CONV + format_conv("b", "a") + format_pool("c", "b") + format_conv("y", "c"), 4, 2, 4),
    "wide kernels": (POOLED_WIDE_CONV + format_pool("c", "b") + format_conv("y", "c", kernel_size=1, pad=0), 2, 1, 2),
    "branching": (format_conv("a", "x") + format_conv("b", "a") + format_layer("Eltwise", "a b", "y"), 1, 1, 1),
    "shrinking": (format_conv("a", "x") + format_conv("y", "a", pad=0), 1, 1, 1),
    "input read twice": (format_conv("a", "x") + format_layer("Eltwise", "a x", "y"), 0, 0, 0),
}


@pytest.mark.parametrize("precision", ["float32", pytest.param("int8", marks=needs_vnni)])
@pytest.mark.parametrize("name", SHARED_PREFIX_CASES)
def test_forward_crops_matches_separate_crops(tmp_path, monkeypatch, name, precision):
    monkeypatch.setattr(crops, "MIN_SAVED_MACS", 1)
    text, *lengths = SHARED_PREFIX_CASES[name]
    size = 96
    net = FastNet(*write_model(tmp_path, format_input_layer(x=(1, 4, size, size)) + text), precision=precision)
    for margin, length in zip((2, 3, 4), lengths, strict=True):
        origins = (*itertools.product((0, margin), repeat=2), (1, 1))
        layout = CropLayout(size + margin, size, origins, mirror=True)
        images = draw_noise(2, 4, size + margin, size + margin)
        crop_arrays = [images[:, :, top : top + size, left : left + size] for top, left in origins]
        separate = np.stack(crop_arrays + [crop[..., ::-1] for crop in crop_arrays], 1).reshape(20, 4, size, size)
        np.testing.assert_array_equal(create_crop_batch(torch.tensor(images), layout), separate)
        expected = net(x=separate)["y"]
        assert_close(net.forward_crops(images, layout)["y"], expected.numpy())
        assert crops.select_shared_prefix(net._runner.op_graph, layout).length == length


def test_fast_net_falls_back_to_executor_for_impure_layers(tmp_path, capsys):
    text = format_input_layer(x=(1, 1, 20, 20)) + format_layer("Dropout", "x", "y", "phase: TRAIN")
    net = FastNet(*write_model(tmp_path, text), precision="int8")
    top = net.forward_crops(np.ones((1, 1, 22, 22)), CropLayout(22, 20, ((1, 1),), mirror=True))["y"]
    assert top.shape == (2, 1, 20, 20) and top.unique().tolist() == [0, 2]
    assert net.precision != "int8" and f"Using {net.precision}." in capsys.readouterr().err


def test_fast_net_uses_only_device_tensors(bvlc_results):
    """Run on the meta device, which rejects operations with CPU tensors and any read of a tensor's values."""
    for (model, weights, x), expected in bvlc_results[:10]:
        for name, top in FastNet(model, weights, None, "bfloat16", torch.device("meta"))(x=x).items():
            assert top.is_meta and top.shape == expected[name].shape


@pytest.mark.skipif(not onednn.is_available(CPU, torch.float32), reason="oneDNN has no kernels for this CPU")
def test_convolution_does_not_repack_weights_for_repeated_shapes(capfd):
    weights, bias = torch.from_numpy(draw_noise(64, 64, 3, 3)), torch.ones(64)
    convolve = onednn.create_convolution(weights, bias, Window(pad=(1, 1)))
    bottoms = [torch.from_numpy(draw_noise(1, 10, width, 64)).permute(0, 3, 1, 2) for width in range(3, 15)]
    for bottom in bottoms:
        torch.testing.assert_close(convolve(bottom), F.conv2d(bottom, weights, bias, padding=1), atol=1e-3, rtol=0)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        list(map(convolve, bottoms))
    log = capfd.readouterr().out
    assert (log.count("exec,cpu,convolution"), log.count("exec,cpu,reorder")) == (len(bottoms), 0)
