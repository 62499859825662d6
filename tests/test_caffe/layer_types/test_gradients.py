"""Tests of every layer type's gradients on both executors, without BVLC Caffe."""

from dataclasses import replace

import numpy as np
import pytest

import caffe
from support.gradient_cases import GRADIENT_CASES, ROWS
from support.gradient_check import GradientCase, check_gradients, write_data_sources


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data_sources()


@pytest.mark.parametrize("case", GRADIENT_CASES, ids=str)
def test_backward_pass_matches_expected_gradients(case):
    check_gradients(case)


def test_gradient_cases_cover_all_layer_types():
    assert {case.layer_type for case in GRADIENT_CASES} == set(caffe.layer_type_list())


@pytest.mark.parametrize("executor", ["inspect", "fast"])
@pytest.mark.parametrize("name", ["x", "param0"])
def test_gradient_check_rejects_one_percent_gradient_error(name, executor):
    settings = f'python_param {{ module: "support.gradient_check" layer: "ScaledCube" param_str: "{name}" }}'
    with pytest.raises(AssertionError, match=f"gradient of {name}"):
        check_gradients(GradientCase("Python", settings, {"x": ROWS}), [executor])


def test_gradient_check_rejects_nan_gradient():
    with pytest.raises(AssertionError, match="gradient of"):
        check_gradients(GradientCase("Log", "", {"x": -np.ones(3)}))


@pytest.mark.parametrize(
    "case",
    [case for case in GRADIENT_CASES if case.caffe_gradients and case.layer_type not in {"BatchNorm", "Pooling"}],
    ids=str,
)
def test_caffe_gradients_differ_from_finite_differences(case):
    with pytest.raises(AssertionError, match="gradient of"):
        check_gradients(replace(case, caffe_gradients=None), ["inspect"])
