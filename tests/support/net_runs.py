"""Prototxt fragments, and traces of nets for comparison with BVLC Caffe."""

import numpy as np
import pytest

import caffe
from caffe.core.graph import Graph
from caffe.executors.fused import FastExecutor
from caffe.system.runtime import get_current_device


def format_layer(layer_type, bottoms="x", tops="y", settings="", name=None):
    connections = [f'bottom: "{blob}"' for blob in bottoms.split()] + [f'top: "{blob}"' for blob in tops.split()]
    return f'layer {{ name: "{name or layer_type}" type: "{layer_type}" {" ".join(connections)} {settings} }}\n'


def format_input_layer(**shapes):
    dims = " ".join(f"shape {{ dim: {list(shape)} }}" for shape in shapes.values())
    return format_layer("Input", "", " ".join(shapes), f"input_param {{ {dims} }}", name="input") if shapes else ""


def write_net(directory, text, name="net"):
    path = directory / f"{name}.prototxt"
    path.write_text(text)
    return str(path)


def trace_nets(jobs):
    """Return the structure, blobs and diffs of the net of each of `jobs`. Also runs under BVLC Caffe."""
    traces = []
    for job in jobs:
        random = np.random.RandomState(0)
        net = caffe.Net(job["path"], job["phase"])
        trace = {"layers": list(net._layer_names), "blobs": list(net.blobs), "outputs": list(net.outputs)}
        trace["types"], trace["inputs"] = [layer.type for layer in net.layers], list(net.inputs)
        trace["loss weights"] = [round(weight, 5) for weight in net.blob_loss_weights.values()]
        trace["shapes"] = [tuple(blob.shape) for blob in net.blobs.values()]
        params = [("{} {}".format(name, i), blob) for name in net.params for i, blob in enumerate(net.params[name])]  # noqa: UP032
        for name, blob in params:
            trace["filled " + name] = blob.data.copy()
            low = 0.5 if "BatchNorm" in name else -1
            blob.data[...] = random.uniform(low, 1, blob.data.shape)
            trace["weights " + name] = blob.data.copy()
        for _ in range(job["passes"]):  # parameter diffs and statistics accumulate; bottom diffs do not
            for name, array in job["inputs"].items():
                net.blobs[name].data[...] = array
            trace["loss"] = np.float32(net._forward(0, len(net.layers) - 1))
            trace.update(("data " + name, blob.data.copy()) for name, blob in net.blobs.items())
            for name in job["diff_tops"]:
                if not net.blob_loss_weights[name]:
                    net.blobs[name].diff[...] = random.normal(size=net.blobs[name].data.shape)
            net.backward()
        trace.update(("diff " + name, net.blobs[name].diff.copy()) for name in job["inputs"])
        trace.update(("parameter " + name, blob.data.copy()) for name, blob in params)
        trace.update(("gradient " + name, blob.diff.copy()) for name, blob in params)
        traces.append(trace)
    return traces


def trace_fast_executor(job, expected, gradients):
    """Run `job` on FastExecutor with the weights in the trace `expected`; return the entries that it retains."""
    graph = Graph.from_file(job["path"], job["phase"])
    params = {f"{node.name} {i}": blob for node in graph.nodes for i, blob in enumerate(node.layer.blobs)}
    for name, blob in params.items():
        blob.data[...] = expected[f"weights {name}"]
    for name, array in job["inputs"].items():
        graph.blobs[name].data[...] = array
    executor = FastExecutor(graph, get_current_device())
    for _ in range(job["passes"]):
        loss, outputs = executor.run(backward=gradients)
    trace = {"loss": loss.cpu().numpy()} | {f"data {name}": top.cpu().numpy() for name, top in outputs.items()}
    trace |= {f"parameter {name}": blob.data for name, blob in params.items()}
    return trace | {f"gradient {name}": blob.diff for name, blob in params.items() if gradients}


def assert_close(actual, expected, message="", tolerance=1e-4):
    """Assert that `actual` and `expected` have equal shapes and a relative error within `tolerance`.

    An absolute tolerance applies to values near zero. `message` labels a failure.
    """
    assert np.shape(actual) == np.shape(expected), message
    magnitudes = np.abs(expected)
    min_magnitude = 0.1 * np.max(magnitudes, initial=0.1, where=magnitudes < 1e30)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * min_magnitude, err_msg=message)


def assert_traces_match(trace, expected, tolerance=1e-4):
    for key, value in trace.items():
        if isinstance(value, list):
            assert value == expected[key], key
        else:
            assert_close(value, expected[key], key, tolerance)


def get_net_error(directory, text, phase=caffe.TRAIN):
    with pytest.raises(caffe.CaffeError) as error_info:
        caffe.Net(write_net(directory, text), phase).forward()
    return str(error_info.value)


def run_forward_backward(net, rng, tops="y"):
    """Run `net` forward, and backward from random diffs of `tops`. Return those diffs."""
    net.forward()
    diffs = [rng.normal(size=net.blobs[top].shape) for top in tops]
    for top, diff in zip(tops, diffs, strict=True):
        net.blobs[top].diff[...] = diff
    net.backward()
    return diffs
