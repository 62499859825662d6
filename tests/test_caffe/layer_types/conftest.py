"""Fixtures for tests of a single layer."""

import numpy as np
import pytest

import caffe
from support.net_runs import format_input_layer, format_layer, write_net


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def build_net(tmp_path, rng):
    def build_net(layer_type, settings, tops="y", phase=caffe.TRAIN, **inputs):
        text = format_input_layer(**{name: x.shape for name, x in inputs.items()})
        text += format_layer(layer_type, " ".join(inputs), tops, settings, name="tested")
        net = caffe.Net(write_net(tmp_path, f"force_backward: true {text}"), phase)
        for name, x in inputs.items():
            net.blobs[name].data[...] = x
        for blob in net.params.get("tested", ()):
            blob.data[...] = rng.normal(size=blob.shape)
        return net

    return build_net
