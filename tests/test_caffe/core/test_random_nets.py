"""Both executors match BVLC Caffe on seeded random nets."""

import random

import numpy as np
import pytest

from support.bvlc import call_in_bvlc
from support.net_runs import (
    assert_traces_match,
    format_input_layer,
    format_layer,
    trace_fast_executor,
    trace_nets,
    write_net,
)

NET_COUNT = 120
SHAPE = (3, 4, 5, 6)  # of every blob, so that any two layers can be connected
SAME_SIZE = "convolution_param { num_output: 4 kernel_size: 3 pad: 1 group: 2 }"
# BVLC Caffe's gradient reads these layers' tops, so it is wrong if an in-place layer follows.
GRADIENT_READS_TOP = {"TanH", "Sigmoid", "ELU", "LRN", "Softmax", "ReLU", "Eltwise"}
ELEMENTWISE = [
    ("ReLU", ""), ("ReLU", ""), ("ReLU", "relu_param { negative_slope: 0.1 }"), ("TanH", ""), ("Sigmoid", ""),
    ("ELU", ""), ("PReLU", ""), ("BatchNorm", "batch_norm_param { eps: 0.01 }"), ("Bias", ""),
    ("Scale", "scale_param { bias_term: true }"),
]  # fmt: skip
OTHER_LAYERS = [
    ("Convolution", SAME_SIZE), ("Convolution", SAME_SIZE), ("Deconvolution", SAME_SIZE), ("Softmax", ""),
    ("Convolution", f'{SAME_SIZE} param {{ name: "w" }} param {{ name: "b" lr_mult: 2 }}'),
    ("Convolution", f'{SAME_SIZE} param {{ name: "w" }}'),
    ("Convolution", f"{SAME_SIZE} param {{ lr_mult: 0 }}"),
    ("Convolution", f"{SAME_SIZE} param {{ lr_mult: 0 }} param {{ lr_mult: 0 }}"),
    ("Pooling", "pooling_param { kernel_size: 3 pad: 1 }"), ("LRN", ""), ("Power", "power_param { scale: 0.5 }"),
    ("Pooling", "pooling_param { kernel_size: 3 pad: 1 pool: AVE }"),
]  # fmt: skip


class RandomNet:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.layers = [format_input_layer(x=SHAPE, label=SHAPE[:1])]
        self.blobs = ["x"]
        self.may_overwrite = False  # applies to the last blob
        builders = [self.add_unary_layer] * 2 + [self.add_in_place_layer] * 2 + [self.add_eltwise, self.add_shuffle]
        for _ in range(self.random.randint(4, 12)):
            self.random.choice(builders)()
        for blob in [self.blobs[-1], *self.random.choices(self.blobs, k=self.random.randint(0, 2))]:
            self.add_loss_head(blob)
        self.force_backward = self.random.random() < 0.25
        self.text = f"force_backward: {self.force_backward}\n" + "".join(self.layers)

    def add_layer(self, layer_type, bottoms, settings="", tops=None):
        tops = tops or f"blob{len(self.layers)}"
        self.layers.append(format_layer(layer_type, bottoms, tops, settings, name=f"{layer_type}{len(self.layers)}"))
        return tops

    def choose_bottom(self):
        return self.blobs[-1] if self.random.random() < 0.6 else self.random.choice(self.blobs)

    def add_blob(self, layer_type, bottoms, settings):
        has_loss_weight = self.random.random() < 0.1
        if self.random.random() < 0.15:
            settings += f" propagate_down: {[self.random.random() < 0.3 for _ in bottoms.split()]}"
        if has_loss_weight:
            settings += " loss_weight: 0.01"
        self.blobs.append(self.add_layer(layer_type, bottoms, settings))
        self.may_overwrite = layer_type not in GRADIENT_READS_TOP and not has_loss_weight

    def add_unary_layer(self):
        layer_type, settings = self.random.choice(ELEMENTWISE + OTHER_LAYERS * 2)
        self.add_blob(layer_type, self.choose_bottom(), settings)

    def add_in_place_layer(self):
        if self.may_overwrite:
            layer_type, settings = self.random.choice(ELEMENTWISE)
            self.add_layer(layer_type, self.blobs[-1], settings, self.blobs[-1])
            self.may_overwrite = layer_type not in GRADIENT_READS_TOP

    def add_eltwise(self):
        settings = self.random.choice(["", "coeff: [0.5, -1]", "operation: PROD", "operation: MAX"])
        self.add_blob("Eltwise", f"{self.choose_bottom()} {self.choose_bottom()}", f"eltwise_param {{ {settings} }}")

    def add_shuffle(self):
        parts = f"front{len(self.layers)}", f"back{len(self.layers)}"
        self.add_layer("Slice", self.choose_bottom(), "slice_param { slice_point: 1 }", " ".join(parts))
        self.add_blob("Concat", " ".join(parts[::-1]), "")

    def add_loss_head(self, blob):
        scores = self.add_layer("InnerProduct", blob, "inner_product_param { num_output: 3 }")
        loss_type = self.random.choice(["SoftmaxWithLoss", "HingeLoss"])
        settings = self.random.choice(["", "", "loss_weight: 0.3", "loss_weight: -2", "loss_weight: 0"])
        self.add_layer(loss_type, f"{scores} label", settings)


@pytest.fixture(scope="module")
def bvlc_traces(bvlc_prefix, tmp_path_factory):
    directory, generator = tmp_path_factory.mktemp("random"), np.random.default_rng(0)
    jobs = [
        {
            "path": write_net(directory, RandomNet(seed).text, seed),
            "phase": int(seed % 5 == 0),
            "passes": 2,
            "inputs": {"x": generator.normal(size=SHAPE), "label": generator.integers(0, 3, SHAPE[0])},
            "diff_tops": [],
        }
        for seed in range(NET_COUNT)
    ]
    return list(zip(jobs, call_in_bvlc(bvlc_prefix, trace_nets, jobs), strict=True))


@pytest.mark.parametrize("seed", range(NET_COUNT))
def test_inspecting_executor_matches_bvlc(bvlc_traces, seed):
    job, expected = bvlc_traces[seed]
    (trace,) = trace_nets([job])
    if not RandomNet(seed).force_backward:
        del trace["diff x"]  # not requested; BVLC Caffe's Scale and BatchNorm leave temporary values there
    assert_traces_match(trace, expected, tolerance=1e-3)


@pytest.mark.parametrize("seed", range(NET_COUNT))
def test_fast_executor_matches_bvlc(bvlc_traces, seed):
    job, expected = bvlc_traces[seed]
    assert_traces_match(trace_fast_executor(job, expected, gradients=True), expected, tolerance=1e-3)
