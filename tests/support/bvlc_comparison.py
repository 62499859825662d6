"""Comparison of a pycaffe script's results between this Caffe and BVLC's."""

import copy

import numpy as np

from support.bvlc import call_in_bvlc


def assert_same_as_bvlc(prefix, script, *arguments, tolerance=1e-5):
    """Assert that `script` returns the same results under this Caffe and under BVLC Caffe at `prefix`.

    `script` returns a dict of arrays or built-in values. `tolerance` is relative to an array's largest magnitude.
    """
    expected = call_in_bvlc(prefix, script, *arguments)
    actual = script(*copy.deepcopy(arguments))
    assert expected and list(actual) == list(expected)
    for name, expected_value in expected.items():
        actual_value = actual[name]
        if isinstance(expected_value, np.ndarray):
            assert (actual_value.shape, actual_value.dtype) == (expected_value.shape, expected_value.dtype), name
            atol = tolerance * np.abs(expected_value).max()
            np.testing.assert_allclose(actual_value, expected_value, rtol=0, atol=atol, err_msg=name)
        else:
            assert actual_value == expected_value, name
    return actual
