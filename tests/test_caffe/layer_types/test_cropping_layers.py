"""AutoCrop against published offsets, and CropCenter against NumPy."""

import pytest

import caffe
from support.net_runs import assert_close, format_input_layer, format_layer, get_net_error, write_net

INPUT = format_input_layer(x=(1, 1, 32, 32))


def format_window_layer(layer_type, bottom, top, settings):
    return format_layer(layer_type, bottom, top, f"convolution_param {{ num_output: 1 {settings} }}", name=top)


def format_backbone(pad, pooling_count):
    """Return the geometry of VGG-16 with an input padding of `pad`. The tops are pool0, pool1 and so on."""
    text = INPUT + format_window_layer("Convolution", "x", "pool0", f"kernel_size: 3 pad: {pad}")
    text += format_layer("ReLU", "pool0", "pool0")
    for index in range(pooling_count):
        settings = "pooling_param { kernel_size: 2 stride: 2 }"
        text += format_layer("Pooling", f"pool{index}", f"pool{index + 1}", settings, name=f"pool{index + 1}")
    return text


def assert_crop_offset(net, rng, source, top, offset):
    net.blobs[source].data[...] = values = rng.normal(size=net.blobs[source].shape)
    net.forward(start=top, end=top)
    height, width = net.blobs[top].shape[2:]
    assert_close(net.blobs[top].data, values[..., offset : offset + height, offset : offset + width])


def test_auto_crop_matches_published_fcn_16s_offsets(tmp_path, rng):
    text = format_backbone(pad=100, pooling_count=5)
    text += format_window_layer("Convolution", "pool5", "fc6", "kernel_size: 7")
    text += format_window_layer("Deconvolution", "fc6", "up2", "kernel_size: 4 stride: 2")
    text += format_window_layer("Convolution", "pool4", "skip", "kernel_size: 1")
    text += format_layer("AutoCrop", "skip up2", "skip_crop", name="skip_crop")
    text += format_layer("Eltwise", "skip_crop up2", "sum")
    text += format_window_layer("Deconvolution", "sum", "up16", "kernel_size: 32 stride: 16")
    text += format_layer("AutoCrop", "up16 x", "score", name="score")
    net = caffe.Net(write_net(tmp_path, text), caffe.TEST)
    assert_crop_offset(net, rng, "skip", "skip_crop", 5)
    assert_crop_offset(net, rng, "up16", "score", 27)
    assert net.blobs["score"].shape == (1, 1, 32, 32)


def test_v1_crop_aligns_bottoms(tmp_path, rng):
    text = """input: "x" input_dim: [1, 1, 4, 4]
        layers { name: "a" type: CONVOLUTION bottom: "x" top: "a"
                 convolution_param { num_output: 1 kernel_size: 3 pad: 4 } }
        layers { name: "y" type: CROP bottom: "a" bottom: "x" top: "y" }"""
    assert_crop_offset(caffe.Net(write_net(tmp_path, text), caffe.TEST), rng, "a", "y", 3)


@pytest.mark.parametrize(
    ("layer", "expected_message"),
    [
        (format_window_layer("Deconvolution", "x", "a", "kernel_size: 2 stride: 2"), "strides [0.5, 0.5] and [1.0"),
        (format_window_layer("Deconvolution", "x", "a", "kernel_size: 2"), "offsets are [0.5, 0.5]"),
        (format_window_layer("Convolution", "x", "a", "kernel_size: 3"), "offsets are [-1.0, -1.0]"),
        (format_layer("Flip", "x", "a"), "has no coordinate map"),
        (format_layer("Input", "", "a", "input_param { shape { dim: [1, 1, 40, 40] } }"), "expected a common input"),
    ],
    ids=["stride", "fractional", "negative", "unknown_map", "disconnected"],
)
def test_auto_crop_rejects_unaligned_bottoms(tmp_path, layer, expected_message):
    assert expected_message in get_net_error(tmp_path, INPUT + layer + format_layer("AutoCrop", "a x"))


def test_crop_center_matches_numpy(build_net, rng):
    x = rng.normal(size=(2, 3, 7, 5))
    net = build_net("CropCenter", "crop_center_param { crop_size: [0, 1, 2, 0] }", x=x)
    assert_close(net.forward()["y"], x[:, 1:2, 2:5])


@pytest.mark.parametrize("crop_size", [[0, 0, 1], [0, 0, 16, 0]])
def test_crop_center_rejects_invalid_crop_size(tmp_path, crop_size):
    layer = format_layer("CropCenter", settings=f"crop_center_param {{ crop_size: {crop_size} }}")
    assert "crop_size" in get_net_error(tmp_path, INPUT + layer)
