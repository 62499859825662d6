"""Seeded random deploy nets, with layer sequences that inference fuses and others that it must not fuse."""

import random

import numpy as np

import caffe
from support.net_runs import format_input_layer, format_layer

SHAPE = (6, 4, 5, 7)  # of every blob before the head, so that any two layers can be connected
POINTWISE_LAYERS = [
    ("BatchNorm", ""), ("BatchNorm", "batch_norm_param { eps: 0.1 }"), ("Scale", "scale_param { bias_term: true }"),
    ("Scale", ""), ("Scale", "scale_param { axis: 0 }"), ("Scale", "scale_param { num_axes: -1 }"), ("Bias", ""),
    ("ReLU", ""), ("ReLU", ""), ("ReLU", "relu_param { negative_slope: -0.5 }"), ("PReLU", ""), ("Dropout", ""),
    ("PReLU", "prelu_param { channel_shared: true }"), ("TanH", ""),
]  # fmt: skip
SPATIAL_LAYERS = [
    *(("Convolution", f"convolution_param {{ num_output: 4 {settings} }}") for settings in (
        "kernel_size: 3 pad: 1", "kernel_size: 3 pad: 1 bias_term: false", "kernel_size: 1",
        "kernel_size: 3 pad: 1 group: 4", "kernel_size: 3 pad: 2 dilation: 2", "kernel_h: 1 kernel_w: 5 pad_w: 2",
    )),
    ("Deconvolution", "convolution_param { num_output: 4 kernel_size: 3 pad: 1 }"), ("LRN", ""),
    ("Pooling", "pooling_param { kernel_size: 3 pad: 1 }"), ("Pooling", "pooling_param { kernel_size: 1 }"),
    ("Pooling", "pooling_param { kernel_size: 3 pad: 1 pool: AVE }"), ("Softmax", "softmax_param { axis: 0 }"),
]  # fmt: skip


class DeployNet:
    def __init__(self, seed):
        self.random, self.layers, self.blobs = random.Random(seed), [format_input_layer(x=SHAPE)], ["x"]
        for _ in range(self.random.randint(3, 7)):
            self.add_layer(*self.random.choice(SPATIAL_LAYERS), self.choose_bottom())
            self.add_pointwise_layers()
            if self.random.random() < 0.4:
                settings = self.random.choice(["", "", "", "coeff: [1, -1]", "operation: MAX"])
                bottoms = self.random.sample([self.blobs[-1], self.random.choice(self.blobs)], 2)
                self.add_layer("Eltwise", f"eltwise_param {{ {settings} }}", " ".join(bottoms))
                self.add_pointwise_layers()
            elif self.random.random() < 0.25:
                self.add_shuffle(axis=self.random.randrange(3))
        if self.random.random() < 0.3:
            self.add_layer("Flatten", "", self.blobs[-1])
        settings = f"inner_product_param {{ num_output: 9 transpose: {seed % 4 == 0} }}"
        self.add_layer("InnerProduct", settings, self.blobs[-1])
        self.add_pointwise_layers()
        self.text = "".join(self.layers)

    def add_layer(self, layer_type, settings, bottoms, top=None):
        top = top or f"blob{len(self.layers)}"
        self.layers.append(format_layer(layer_type, bottoms, top, settings, name=f"{layer_type}{len(self.layers)}"))
        self.blobs.append(top)

    def add_shuffle(self, axis):
        parts = f"front{len(self.layers)}", f"back{len(self.layers)}"
        self.add_layer("Slice", f"slice_param {{ slice_point: 1 axis: {axis} }}", self.blobs[-1], " ".join(parts))
        self.blobs.pop()
        self.add_layer("Concat", f"concat_param {{ axis: {axis} }}", " ".join(parts[::-1]))

    def choose_bottom(self):
        return self.blobs[-1] if self.random.random() < 0.75 else self.random.choice(self.blobs)

    def add_pointwise_layers(self):
        for layer_type, settings in self.random.choices(POINTWISE_LAYERS, k=self.random.randint(0, 3)):
            self.add_layer(layer_type, settings, self.blobs[-1], self.blobs[-1] if self.random.random() < 0.6 else None)


def format_conv(name, bottom, kernel_size=3, stride=1, pad=1):
    settings = f"convolution_param {{ num_output: 4 kernel_size: {kernel_size} stride: {stride} pad: {pad} }}"
    return format_layer("Convolution", bottom, name, settings, name)


def format_pool(name, bottom, kernel_size=2, stride=2, pad=0):
    settings = f"pooling_param {{ kernel_size: {kernel_size} stride: {stride} pad: {pad} }}"
    return format_layer("Pooling", bottom, name, settings, name)


def save_random_weights(model, path):
    net, generator = caffe.Net(model, caffe.TEST), np.random.default_rng(0)
    for layer in net.layers:
        for index, blob in enumerate(layer.blobs):
            values = generator.uniform(0.5 if layer.type == "BatchNorm" else -1, 1.5, blob.shape)
            is_matrix = index == 0 and layer.type in ("Convolution", "Deconvolution", "InnerProduct")
            blob.data[...] = (values - 0.25) / np.sqrt(values[0].size) if is_matrix else values
    net.save(path)


def compute_all_blobs(jobs):
    """Return all blobs of the net of each of `jobs` after a forward pass. Also runs under BVLC Caffe."""
    results = []
    for model, weights, x in jobs:
        net = caffe.Net(model, weights, caffe.TEST)
        net.forward(x=x)
        results.append({name: blob.data.copy() for name, blob in net.blobs.items()})
    return results
