import copy
import sys

import numpy as np
import pytest

import caffe
from caffe import coord_map
from caffe import layers as L
from support.bvlc_comparison import assert_same_as_bvlc


def serialize_nets(seeds):
    import random

    from caffe import layers as L
    from caffe import params as P

    n = caffe.NetSpec()
    n.data, n["a/label"] = L.Data(
        source="db", backend=P.Data.LMDB, batch_size=np.int64(4), ntop=2, include={"phase": caffe.TRAIN},
        transform_param={"scale": 0.5, "mean_value": [1, 2, 3], "mirror": True},
    )  # fmt: skip
    n.conv = L.Convolution(
        n.data, kernel_size=3, pad=[1, 2], num_output=2, bias_term=0, param=[{"lr_mult": 1}, {}],
        weight_filler={"type": "xavier"}, engine=P.Convolution.CAFFE,
    )  # fmt: skip
    n.add_relu = L.ReLU(n.conv, in_place=True)
    pool = L.Pooling(L.ReLU(L.LRN(n.add_relu, local_size=3), in_place=True), pool=P.Pooling.AVE, name="renamed")
    n.up = L.Deconvolution(pool, convolution_param={"num_output": 1})
    n.noise = L.DummyData(shape=[{"dim": [1, 2]}], data_filler={"type": "gaussian"})
    n.quiet = L.Silence(n.noise, ntop=0)
    n.own = L.Python(n.up, module="m", layer="C", param_str="{}", propagate_down=[False])
    n.loss = L.SoftmaxWithLoss(n.own, n["a/label"], loss_weight=2, loss_param={"ignore_label": 255})
    results = {"named": n.to_proto().SerializeToString(), "anonymous": n.loss.to_proto().SerializeToString()}
    results["tops"] = list(n.tops)
    for seed in seeds:
        draw, n = random.Random(seed).random, caffe.NetSpec()
        tops = [L.Input(shape={"dim": [1]})]
        for index in range(25):
            first, second = (tops[int(draw() * len(tops))] for _ in range(2))
            choices = [L.Slice(first, ntop=2), [L.Eltwise(first, second, first)], [L.ReLU(first, in_place=True)]]
            tops += choices[int(draw() * 3)]
            if draw() < 0.3:
                n["top" + str(index)] = second
        results[seed] = str(n.to_proto()), str(caffe.to_proto(tops[-1], tops[-5]))
    return results


def test_net_spec_output_matches_bvlc(bvlc_prefix):
    assert_same_as_bvlc(bvlc_prefix, serialize_nets, list(range(20)))


def map_coordinates(windows):
    from caffe import coord_map
    from caffe import layers as L

    results = {}
    for index, (kernel, stride, pad, dilation) in enumerate(windows):
        data = L.Input(shape={"dim": [1, 1, 64, 64]})
        conv = L.Convolution(data, kernel_size=[kernel, 3], pad=20 + pad, dilation=2 * dilation)
        pool = L.Pooling(L.ReLU(conv, in_place=True), kernel_size=3, stride=stride, pad=pad)
        up = L.Deconvolution(pool, convolution_param={"kernel_size": 2 * kernel + 1, "stride": stride})
        cropped = coord_map.crop(up, data)
        results[f"crop {index}"] = str(cropped.to_proto())
        for name, pair in [("down", (data, pool)), ("up", (pool, conv)), ("across", (cropped, pool))]:
            results[f"{name} {index}"] = np.hstack(coord_map.coord_map_from_to(*pair)).astype(float)
    return results


def test_coord_map_matches_bvlc(bvlc_prefix):
    assert_same_as_bvlc(bvlc_prefix, map_coordinates, [(3, 2, 1, 1), (5, 4, 0, 2), (2, 1, 2, 1), (1, 8, 1, 3)])


def test_to_proto_supports_depth_beyond_recursion_limit():
    depth = 2 * sys.getrecursionlimit()
    top = data = L.Input()
    for _ in range(depth):
        top = L.Eltwise(top, L.Convolution(top, kernel_size=3, pad=1))
    net = coord_map.crop(top, data).to_proto()
    assert len(net.layer) == 2 * depth + 2
    assert list(net.layer[-1].crop_param.offset) == [0]


def test_net_spec_supports_membership_copy_and_deletion():
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": (1, 2)})
    assert "data" in n and not hasattr(n, "label")
    assert copy.deepcopy(n).to_proto().layer[0].input_param.shape[0].dim == [1, 2]
    del n["data"]
    assert not n.to_proto().layer


def test_net_spec_and_coord_map_reject_invalid_arguments():
    data = L.Input()
    with pytest.raises(AttributeError, match=r'layer "Convolution1", kernelsize: .*Did you mean "kernel_size"'):
        L.Convolution(data, kernelsize=3).to_proto()
    with pytest.raises(TypeError, match="ReLU input 0 is not a Top"):
        L.ReLU(L.Slice(data, ntop=2))
    with pytest.raises(RuntimeError, match="not connected"):
        coord_map.crop(L.InnerProduct(data), data)
    for settings, expected_message in [
        ({"kernel_size": 1, "stride": 2}, "scales differ"),
        ({"kernel_size": 3}, "negative"),
        ({"kernel_size": 2, "pad": 1}, "fractional"),
        ({"kernel_size": 1, "stride_h": 2, "stride_w": 2}, "_h and _w"),
    ]:
        with pytest.raises(AssertionError, match=expected_message):
            coord_map.crop(L.Convolution(data, convolution_param=settings), data)
