"""A layer's backward pass against central finite differences, on the current device.

The layer's differentiable bottoms are Parameter layers, and the loss is the sum of its tops times random diffs, which
are Parameter layers too. So every gradient is a parameter's diff, which every executor computes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import h5py
import numpy as np

import caffe
from caffe.executors.fused import FastExecutor
from caffe.system import runtime
from support.net_runs import format_input_layer, format_layer
from support.training import write_records

STEP = 0.01  # the cases' inputs are further than this from any discontinuity
TOLERANCE = 2e-3  # relative to the largest gradient; float32 rounding and the step cause errors near 1e-4
PRODUCT_LOSS = "eltwise_param { operation: PROD } loss_weight: 1"


@dataclass(frozen=True)
class GradientCase:
    layer_type: str
    settings: str
    bottoms: dict[str, np.ndarray]  # float arrays take a gradient; integer arrays do not
    tops: str = "y"
    phase: int = caffe.TRAIN
    caffe_gradients: Callable | None = None  # from caffe_gradients.py; replaces the finite differences that it names
    is_random: bool = False  # its random numbers depend on the device

    def __str__(self):
        shapes = " ".join("x".join(map(str, array.shape)) for array in self.bottoms.values())
        return f"{self.layer_type} {shapes} > {self.tops} {self.settings} {'TEST' if self.phase else 'TRAIN'}"


class ScaledCube(caffe.Layer):
    """A Python layer for `top = weight * bottom ** 3`. `param_str` may name a gradient that gets a 1% error."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = self.blobs[0].data * bottom[0].data ** 3

    def backward(self, top, propagate_down, bottom):
        factors = {"x": 1, "param0": 1, self.param_str: 1.01}
        bottom[0].diff[...] = factors["x"] * top[0].diff * 3 * self.blobs[0].data * bottom[0].data ** 2
        self.blobs[0].diff[...] += factors["param0"] * (top[0].diff * bottom[0].data ** 3).sum()


def write_data_sources():
    """Write the files of the data layers' cases to the working directory."""
    images, labels = write_records("db", record_count=3, image_size=3)
    for index, image in enumerate(images):
        cv2.imwrite(f"{index}.png", image.transpose(1, 2, 0))
    Path("images.txt").write_text("".join(f"{index}.png {label}\n" for index, label in enumerate(labels)))
    Path("windows.txt").write_text("# 0\n0.png\n3\n3\n3\n2\n1 0.9 0 0 2 2\n1 0.1 1 0 2 1\n")
    with h5py.File("data.h5", "w") as file:
        file["y"] = images / 100
        file["z"] = labels
    Path("hdf5.txt").write_text("data.h5\n")


def create_net(text, phase):
    Path("case.prototxt").write_text(text)
    caffe.set_random_seed(0)
    return caffe.Net("case.prototxt", phase)


def format_parameter_layer(name, shape):
    return format_layer("Parameter", "", name, f"parameter_param {{ shape {{ dim: {list(shape)} }} }}", name=name)


def build_case_net(case):
    """Return the net of `case`, with seeded values, and its learnable blobs by name."""
    constants = {name: array for name, array in case.bottoms.items() if array.dtype.kind == "i"}
    text = format_input_layer(**{name: array.shape for name, array in constants.items()})
    for name, array in case.bottoms.items():
        if name not in constants:
            text += format_parameter_layer(name, array.shape)
    text += format_layer(case.layer_type, " ".join(case.bottoms), case.tops, case.settings, name="tested")
    blobs = create_net(text, case.phase).blobs
    for top in case.tops.split():
        text += format_parameter_layer(f"{top}_diff", blobs[top].shape)
        text += format_layer("Eltwise", f"{top} {top}_diff", f"{top}_loss", PRODUCT_LOSS, name=f"{top}_loss")
    net = create_net(text, case.phase)

    variables = {name: blobs[0] for name, blobs in net.params.items() if name != "tested"}
    variables |= {f"param{index}": blob for index, blob in enumerate(net.params.get("tested", []))}
    rng = np.random.default_rng(0)
    for name, blob in variables.items():
        signs = (
            1
            if case.layer_type in ("BatchNorm", "BN") and name.startswith("param")
            else rng.choice([-1, 1], blob.shape)
        )
        blob.data[...] = case.bottoms.get(name, signs * rng.uniform(0.5, 1.5, blob.shape))
    for name, array in constants.items():
        net.blobs[name].data[...] = array
    if case.layer_type == "MemoryData":
        net.set_input_arrays(*(rng.random(net.blobs[top].shape, np.float32) for top in case.tops.split()))
    return net, variables


def compute_gradients(case, executor, precision="float32"):
    """Return the gradients of one backward pass of `case` on `executor` in `precision`, by name.

    The gradient of `y_diff` equals the top `y`.
    """
    net, variables = build_case_net(case)
    if executor == "inspect":
        net.forward()
        net.backward()
    else:
        FastExecutor(net.graph, runtime.get_current_device(), precision).run(backward=True)
    return {name: blob.diff.copy() for name, blob in variables.items()}


def compute_expected_gradients(case):
    """Return the gradients of `case` from finite differences, or from `case.caffe_gradients` where it defines them."""
    net, variables = build_case_net(case)
    arrays = {name: blob.data.astype(np.float64) for name, blob in variables.items()}

    def compute_tops():
        net.graph.set_pass_count(0)  # repeat the same random numbers
        net.forward()
        return {top: net.blobs[top].data.astype(np.float64) for top in case.tops.split()}

    def compute_loss():
        return sum((top * arrays[f"{name}_diff"]).sum() for name, top in compute_tops().items())

    tops = compute_tops()
    gradients = {f"{name}_diff": top for name, top in tops.items()}
    if case.caffe_gradients:
        gradients |= case.caffe_gradients(case.bottoms | arrays | tops)
    for name, blob in variables.items():
        if name not in gradients:
            gradients[name] = compute_finite_differences(compute_loss, blob.data)
    return gradients


def compute_finite_differences(compute_loss, values):
    """Return the derivative of `compute_loss()` by each element of `values`, a view that the net reads."""
    gradient = np.zeros(values.shape)
    for index, original in np.ndenumerate(values.copy()):
        losses = []
        for step in (STEP, -STEP):
            values[index] = original + step
            losses.append(compute_loss())
        values[index] = original
        gradient[index] = (losses[0] - losses[1]) / (2 * STEP)
    return gradient


def assert_gradients_close(actual, expected, tolerance=TOLERANCE):
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert np.isfinite(gradient).all(), f"the expected gradient of {name} is not finite"
        scale = max(np.abs(gradient).max(), 0.01)
        np.testing.assert_allclose(
            actual[name], gradient, rtol=0, atol=tolerance * scale, equal_nan=False, err_msg=f"gradient of {name}"
        )


def check_gradients(case, executors=("inspect", "fast")):
    expected = compute_expected_gradients(case)
    for executor in executors:
        assert_gradients_close(compute_gradients(case, executor), expected)
