"""Tests that every layer's forward and backward pass on CUDA matches the CPU, on both executors."""

from pathlib import Path

import numpy as np
import pytest

import caffe
from support.gradient_cases import GRADIENT_CASES
from support.gradient_check import (
    GradientCase,
    assert_gradients_close,
    check_gradients,
    compute_gradients,
    write_data_sources,
)
from support.layer_cases import LAYER_CASES
from support.net_runs import assert_traces_match, trace_fast_executor, trace_nets

pytestmark = pytest.mark.gpu

# A bfloat16 has 8 significant bits, a TF32 11 and a float32 24.
BFLOAT16_TOLERANCE = 4e-2
IEEE_TOLERANCE = 5e-5
PRODUCT_TYPES = ("Convolution", "Deconvolution", "InnerProduct", "CosineMargin")


@pytest.mark.parametrize("case", LAYER_CASES, ids=str)
def test_blobs_diffs_and_statistics_match_cpu(case, select_device):
    """Compare CUDA with the CPU on the layer cases of the BVLC Caffe comparison."""
    job = case.create_job(Path())
    (expected,) = trace_nets([job])
    select_device()
    (actual,) = trace_nets([job])
    assert_traces_match(actual, expected, tolerance=2e-4)
    assert_traces_match(trace_fast_executor(job, expected, gradients=False), expected, tolerance=2e-4)


@pytest.mark.parametrize("case", [case for case in GRADIENT_CASES if not case.is_random], ids=str)
def test_tops_and_gradients_match_cpu(case, select_device):
    write_data_sources()
    expected = compute_gradients(case, "inspect")
    select_device()
    for executor in ("inspect", "fast"):
        assert_gradients_close(compute_gradients(case, executor), expected, IEEE_TOLERANCE)


@pytest.mark.parametrize("case", [case for case in GRADIENT_CASES if case.is_random], ids=str)
def test_random_layer_matches_finite_differences(case, select_device):
    """Compare with finite differences computed on the GPU, because CUDA's and the CPU's generators differ."""
    select_device()
    check_gradients(case)


@pytest.mark.parametrize("case", [case for case in GRADIENT_CASES if case.layer_type in PRODUCT_TYPES], ids=str)
def test_bfloat16_results_are_close_to_cpu_float32_results(case, select_device):
    expected = compute_gradients(case, "inspect")
    select_device()
    actual = compute_gradients(case, "fast", "bfloat16")
    assert_gradients_close(actual, expected, BFLOAT16_TOLERANCE)
    assert not np.array_equal(actual["y_diff"], compute_gradients(case, "fast")["y_diff"])


@pytest.mark.parametrize("executor", ["inspect", "fast"])
@pytest.mark.parametrize(
    ("layer_type", "settings"),
    [
        ("Convolution", "convolution_param { num_output: 64 kernel_size: 3 pad: 1 }"),
        ("Deconvolution", "convolution_param { num_output: 64 kernel_size: 2 stride: 2 }"),
        ("InnerProduct", "inner_product_param { num_output: 64 }"),
    ],
)
def test_large_float32_products_do_not_use_tf32(layer_type, settings, executor, select_device):
    """Check that the relative error is below that of TF32 products, about 3e-4."""
    case = GradientCase(layer_type, settings, {"x": np.random.default_rng(0).normal(size=(16, 64, 16, 16))})
    expected = compute_gradients(case, "inspect")
    select_device()
    assert_gradients_close(compute_gradients(case, executor), expected, IEEE_TOLERANCE)


def test_dropout_retains_expected_fraction_of_values(select_device):
    select_device()
    case = GradientCase("Dropout", "dropout_param { dropout_ratio: 0.75 }", {"x": np.ones((100, 1000))})
    top = compute_gradients(case, "fast")["y_diff"]
    assert set(np.unique(top)) == {0, 4}
    assert (top != 0).mean() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("executor", ["inspect", "fast"])
def test_invalid_label_raises_caffe_error_without_device_assertion(executor, select_device):
    select_device()
    case = GradientCase("SoftmaxWithLoss", "", {"x": np.zeros((2, 3)), "a": np.array([1, 3])})
    with pytest.raises(caffe.CaffeError, match="label 3 is outside the range 0 to 2"):
        compute_gradients(case, executor)
