import copy
import pickle

import numpy as np
import pytest
import torch

import caffe
from support.export_nets import (
    LAYERS,
    TRAINING_LAYERS,
    assert_same_blobs,
    build_net,
    generate_inputs,
    list_tops,
    run_net,
)

SHARED = 'inner_product_param { num_output: 5 } param { name: "w" } param { name: "b" lr_mult: 0 }'
STATISTICS = 'param { name: "m" } param { name: "v" } param { name: "n" }'
SHARED_LAYERS = [
    ("left/fc.1", "InnerProduct", "x", SHARED),
    ("squared", "Power", "x", "power_param { power: 2 }"),
    ("left.fc/1", "InnerProduct", "squared", SHARED),
    ("bn", "BatchNorm", "left/fc.1", STATISTICS),
    ("bn_twin", "BatchNorm", "left.fc/1", STATISTICS),
    ("sum", "Eltwise", "bn bn_twin", ""),
    ("type", "Scale", "sum", "scale_param { bias_term: true }"),
    ("loss", "SoftmaxWithLoss", "type label", "loss_weight: 2"),
]
SHARED_INPUTS = {"x": (6, 4), "label": (6,)}


def to_tensors(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def run_module(module, inputs):
    return {name: top.detach().float().numpy() for name, top in module(**to_tensors(inputs)).items()}


def test_module_matches_net_after_copy_pickle_and_cast(tmp_path):
    net, tops = build_net(tmp_path, LAYERS + TRAINING_LAYERS), list_tops(LAYERS + TRAINING_LAYERS)
    module = caffe.to_torch(net, tops)
    double = copy.deepcopy(module).double()
    for batch in (3, 1):
        inputs = generate_inputs(net, batch)
        expected = run_net(net, inputs, tops)
        for variant in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
            assert_same_blobs(run_module(variant, inputs), expected)
        float64_inputs = {name: array.astype(np.float64) for name, array in inputs.items()}
        assert {top.dtype for top in double(**to_tensors(float64_inputs)).values()} == {torch.float64}
        assert_same_blobs(run_module(double, float64_inputs), expected)


def test_module_sanitizes_names_and_registers_shared_parameters_once(tmp_path):
    module = caffe.to_torch(build_net(tmp_path, SHARED_LAYERS, SHARED_INPUTS))
    trainable = {name: parameter.requires_grad for name, parameter in module.named_parameters()}
    assert trainable == {"left_fc_1.weight": True, "left_fc_1.bias": False, "type_.weight": True, "type_.bias": True}
    assert list(dict(module.named_buffers())) == ["bn.mean_sum", "bn.variance_sum", "bn.weight_sum"]
    assert "InnerProduct: squared -> left.fc/1" in repr(module)


def test_module_gradients_and_statistics_match_net(tmp_path):
    net = build_net(tmp_path, SHARED_LAYERS, SHARED_INPUTS, caffe.TRAIN)
    module, inputs = caffe.to_torch(net).double().float(), generate_inputs(net, 6)
    assert (module.training, module.loss_weights) == (True, {"loss": 2})
    (2 * module(*to_tensors(inputs).values())["loss"]).backward()
    net.forward(**inputs)
    net.backward()
    np.testing.assert_allclose(module.left_fc_1.weight.grad, net.params["left.fc/1"][0].diff, atol=1e-5)
    np.testing.assert_allclose(module.type_.bias.grad, net.params["type"][1].diff, atol=1e-5)
    for buffer, blob in zip(module.buffers(), net.params["bn_twin"], strict=True):
        np.testing.assert_allclose(buffer, blob.data, atol=1e-5)


def test_module_trains_independently_and_restores_state_dict(tmp_path):
    net = build_net(tmp_path, SHARED_LAYERS, SHARED_INPUTS)
    module, inputs = caffe.to_torch(net), generate_inputs(net, 6)
    before = run_net(net, inputs)["loss"]
    optimizer = torch.optim.SGD(module.train().parameters(), 0.1, momentum=0.9)
    losses = []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append(module(**to_tensors(inputs))["loss"])
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 3
    after = run_module(module.eval(), inputs)["loss"]
    assert run_net(net, inputs)["loss"] == before

    restored = caffe.to_torch(net)
    restored.load_state_dict(module.state_dict())
    net.params["type"][0].data[...] = 0
    assert run_module(restored, inputs)["loss"] == after


def test_dropout_uses_module_mode_and_torch_seed(tmp_path):
    module, ones = caffe.to_torch(build_net(tmp_path, [("y", "Dropout", "x", "")], {"x": (1, 99)})), torch.ones(2, 99)
    assert module(ones)["y"].equal(ones)
    torch.manual_seed(0)
    first, second = (module.train()(ones)["y"] for _ in range(2))
    assert first.unique().tolist() == [0, 2]
    assert not first.equal(second)
    torch.manual_seed(0)
    assert module(ones)["y"].equal(first)


def test_module_converts_data_layers_to_inputs_and_applies_propagate_down(tmp_path):
    layers = [
        ("x label", "MemoryData", "", "memory_data_param { batch_size: 2 channels: 1 height: 2 width: 2 }"),
        ("a", "TanH", "x", ""),
        ("sum", "Eltwise", "a x", "propagate_down: false propagate_down: true"),
        ("fc", "InnerProduct", "sum", "inner_product_param { num_output: 3 }"),
        ("", "HingeLoss", "fc label", ""),
    ]
    net = build_net(tmp_path, layers, {})
    full_module, partial_module = caffe.to_torch(net), caffe.to_torch(net, ["sum"])
    assert (list(full_module.input_shapes), partial_module.input_shapes) == (["x", "label"], {"x": (2, 1, 2, 2)})
    x = torch.ones(5, 1, 2, 2, requires_grad=True)
    assert [top.shape for top in full_module(x, torch.arange(5) % 3).values()] == [()]
    partial_module(x)["sum"].sum().backward()
    assert x.grad.equal(torch.ones_like(x))
    with pytest.raises(TypeError, match=r"takes \['x'\]"):
        partial_module(x, x=x)
    with pytest.raises(caffe.CaffeError, match=r'layer "fc": bottoms of shape \[\(5, 1, 3, 3\)\] need weights'):
        full_module(torch.ones(5, 1, 3, 3), torch.zeros(5))


def test_fully_convolutional_module_accepts_any_image_size(models):
    net = caffe.Net(models / "caffe/mtcnn/det1.prototxt", models / "caffe/mtcnn/det1.caffemodel", caffe.TEST)
    module = caffe.to_torch(net)
    for shape in [(2, 3, 31, 20), (1, 3, 12, 45)]:
        inputs = {"data": np.random.default_rng(0).standard_normal(shape, np.float32)}
        assert_same_blobs(run_module(module, inputs), run_net(net, inputs))


class Gain(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum()
        bottom[0].diff[...] = top[0].diff * self.blobs[0].data


def test_python_layer_parameters_receive_gradients(tmp_path):
    settings = f'python_param {{ module: "{__name__}" layer: "Gain" }}'
    net = build_net(tmp_path, [("y", "Python", "x", settings)], {"x": (3,)})
    net.params["y"][0].data[...] = 3
    module = pickle.loads(pickle.dumps(caffe.to_torch(net))).double()
    for _ in range(2):
        x = torch.tensor([1.0, 4.0], dtype=torch.float64, requires_grad=True)
        module.zero_grad()
        y = module(x)["y"]
        y.sum().backward()
        assert (y.tolist(), x.grad.tolist(), module.y.weight.grad.tolist()) == ([3, 12], [3, 3], [5])
