"""Tests of the compiled Winograd convolution against direct convolution in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import caffe
from caffe.cpu_kernels import convolution, winograd
from caffe.cpu_kernels.convolution import WinogradConvolution, is_winograd_profitable
from caffe.cpu_kernels.thread_pool import can_run_kernels
from caffe.cpu_kernels.winograd_matrices import count_tiles
from caffe.fast import FastNet
from caffe.solvers.solver import Solver
from support.training import format_data_layer, write_records, write_solver

pytestmark = pytest.mark.skipif(not can_run_kernels(), reason="needs AVX2 and GNU OpenMP")


@pytest.fixture
def restore_thread_count():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


def create_operands(seed, min_tile_count=6):
    """Return a bottom with at least `min_tile_count` tiles, weights, a bias and a top gradient, of random sizes."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 24, 2).tolist()
    input_count, output_count = (16 * rng.integers(1, 5, 2)).tolist()
    image_count = max(int(rng.integers(6, 20)), -(-min_tile_count // count_tiles((1, 1, height, width))))
    shapes = (
        (image_count, input_count, height, width),
        (output_count, input_count, 3, 3),
        (output_count,),
        (image_count, output_count, height, width),
    )
    return [torch.tensor(rng.normal(size=shape), dtype=torch.float32) for shape in shapes]


def compute_results(convolve, operands):
    """Return the top of `convolve`, and the gradients of its bottom, weights and bias."""
    *inputs, top_gradient = (tensor.detach().requires_grad_() for tensor in operands)
    top = convolve(*inputs)
    return [top.detach(), *torch.autograd.grad(top, inputs, top_gradient)]


def assert_matches_direct_convolution(operands):
    results = compute_results(WinogradConvolution.apply, operands)
    expected_results = compute_results(lambda *inputs: F.conv2d(*inputs, padding=1), [x.double() for x in operands])
    for actual, expected in zip(results, expected_results, strict=True):
        assert (actual - expected).norm() < 3e-6 * expected.norm()
    return results


@pytest.mark.parametrize("seed", range(20))
def test_winograd_convolution_matches_direct_convolution(seed, monkeypatch):
    monkeypatch.setattr(winograd, "CACHE_ELEMENTS_PER_THREAD", 1 << (24 if seed % 2 else 0))  # one chunk, or several
    assert_matches_direct_convolution(create_operands(seed))


def test_winograd_convolution_with_shared_partition_is_independent_of_thread_count(restore_thread_count, monkeypatch):
    monkeypatch.setattr(winograd, "TILES_PER_PRODUCT_TASK", 300)
    monkeypatch.setattr(winograd, "CACHE_ELEMENTS_PER_THREAD", 1 << 18)
    results = []
    for thread_count in (1, 3):
        torch.set_num_threads(thread_count)
        results.append(compute_results(WinogradConvolution.apply, create_operands(0))[:3])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("seed", range(6))
def test_winograd_convolution_with_partition_per_thread_matches_direct_convolution(
    seed, restore_thread_count, monkeypatch
):
    monkeypatch.setattr(winograd, "CACHE_ELEMENTS_PER_THREAD", 1)
    torch.set_num_threads(3)
    operands = create_operands(seed, min_tile_count=400)
    assert len(winograd._create_partitions(operands[0], len(operands[1]))) == 3
    results = assert_matches_direct_convolution(operands)
    assert all(map(torch.equal, results, compute_results(WinogradConvolution.apply, operands)))


def test_winograd_convolution_confines_nan_to_its_image():
    bottom, weights, bias, _ = create_operands(0)
    bottom[2, 0, 0, 0] = torch.nan
    has_nan = WinogradConvolution.apply(bottom, weights, bias).isnan().flatten(1).any(1)
    assert has_nan.nonzero().flatten().tolist() == [2]


@pytest.mark.parametrize(
    ("bottom_shape", "weight_shape", "expected"),
    [
        ((120, 64, 16, 16), (64, 64, 3, 3), True),
        ((120, 3, 160, 160), (64, 3, 3, 3), False),
        ((120, 64, 16, 16), (72, 64, 3, 3), False),
        ((120, 64, 16, 16), (64, 32, 3, 3), False),
        ((120, 64, 16, 16), (64, 64, 5, 5), False),
        ((120, 512, 2, 2), (512, 512, 3, 3), False),
        ((1, 1024, 8, 8), (1024, 1024, 3, 3), False),
        ((4, 16, 16, 16), (16, 16, 3, 3), False),
    ],
)
def test_is_winograd_profitable_accepts_only_supported_large_layers(bottom_shape, weight_shape, expected):
    assert is_winograd_profitable(bottom_shape, weight_shape) == expected


@pytest.mark.parametrize("executor", ["fast", "captured"])
def test_solver_with_winograd_matches_direct_convolution(executor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records(image_size=11)
    filler = 'weight_filler { type: "msra" }'
    layers = [
        f"""layer {{ name: "{top}" type: "Convolution" bottom: "{bottom}" top: "{top}"
          convolution_param {{ num_output: 16 kernel_size: 3 pad: 1 {filler} }} }}
        layer {{ name: "{top}_tanh" type: "TanH" bottom: "{top}" top: "{top}" }}"""
        for bottom, top in (("data", "first"), ("first", "second"))
    ]
    (tmp_path / "net.prototxt").write_text(f"""{format_data_layer()} {" ".join(layers)}
      layer {{ name: "fc" type: "InnerProduct" bottom: "second" top: "fc"
        inner_product_param {{ num_output: 5 {filler} }} }}
      layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }}""")
    caffe.set_mode_cpu()

    def train_weights():
        solver = Solver(write_solver(base_lr=0.002))
        solver.use_fast_executor("float32", executor)
        solver.step(5)
        return np.concatenate([blob.data.ravel() for name in ("first", "second") for blob in solver.net.params[name]])

    expected = train_weights()
    monkeypatch.setattr(convolution, "MIN_MACS", 0)
    actual = train_weights()
    assert not np.array_equal(actual, expected)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("bad_value", [None, np.nan, np.inf])
def test_fast_net_with_winograd_matches_direct_convolution(bad_value, tmp_path, monkeypatch):
    model, weights = tmp_path / "deploy.prototxt", tmp_path / "weights.caffemodel"
    model.write_text("""layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [3, 32, 11, 14] } } }
      layer { name: "y" type: "Convolution" bottom: "x" top: "y" convolution_param { num_output: 16 kernel_size: 3
        pad: 1 weight_filler { type: "msra" } bias_filler { type: "gaussian" } } }""")
    caffe.Net(model, caffe.TEST).save(weights)
    bottom = np.random.default_rng(0).standard_normal((3, 32, 11, 14), np.float32)
    if bad_value:
        bottom[1, 5, 6, 2] = bad_value
    expected = FastNet(model, weights)(x=bottom)["y"]
    monkeypatch.setattr(convolution, "MIN_MACS", 0)
    net = FastNet(model, weights)
    actual = net(x=bottom)["y"]
    np.testing.assert_allclose(actual, expected, atol=5e-5)
    if bad_value is None:
        assert not torch.equal(actual, expected)
        assert torch.equal(net(x=bottom[2:])["y"], actual[2:])
