"""Tests that pycaffe, FastNet, feature extraction and the `caffe` commands on CUDA match the CPU."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import caffe
import caffe.cli
import faceverify.cli
from caffe.fast import FastNet
from caffe.inference import cudnn
from caffe.inference.crops import CropLayout
from caffe.system import cuda_graphs
from caffe.system.runtime import CPU
from faceverify.images import read_image
from support.experiment_data import write_face
from support.residual_net import compute_relative_error, draw_images, write_deploy_net, write_training_net
from support.training import write_initial_weights

pytestmark = pytest.mark.gpu

MODEL = ("deploy.prototxt", "weights.caffemodel")
TOLERANCES = {"float32": 5e-5, "bfloat16": 3e-2}  # TF32 would cause errors near 5e-4


@pytest.fixture(autouse=True)
def deploy_net(device):
    write_deploy_net()


def run_cpu_forward(images):
    caffe.set_mode_cpu()
    net = caffe.Net(*MODEL, caffe.TEST)
    net.blobs["data"].reshape(*images.shape)
    return net.forward(["fc6"], data=images)


def test_pycaffe_script_matches_cpu(select_device):
    def run_script():
        net = caffe.Net(*MODEL, caffe.TEST)
        net.forward(data=draw_images(4))
        arrays = {name: blob.data.copy() for name, blob in net.blobs.items()}
        net.params["conv2"][0].data[...] *= 0.5
        net.blobs["data"].reshape(1, 3, 32, 32)
        net.blobs["data"].data[...] = draw_images(1)
        arrays["after surgery"] = net.forward()["fc7"].copy()
        net.blobs["fc6"].data[:, ::2] = 0
        arrays["last layer"] = net.forward(start="fc7")["fc7"].copy()
        arrays["all batches"] = net.forward_all(data=draw_images(3))["fc7"]
        return arrays

    expected = run_script()
    select_device()
    for name, array in run_script().items():
        assert compute_relative_error(array, expected[name]) < TOLERANCES["float32"], name


def test_pycaffe_net_switches_device_with_mode(device, select_device):
    images = draw_images(4)
    net = caffe.Net(*MODEL, caffe.TEST)
    expected = net.forward(data=images)["fc7"].copy()
    for set_mode, expected_type in ((select_device, device.type), (caffe.set_mode_cpu, "cpu")):
        set_mode()
        net.blobs["data"].data[...] = images
        net._forward(0, len(net.layers) - 1)
        assert net.blobs["fc7"].read().device.type == expected_type
        assert compute_relative_error(net.blobs["fc7"].data, expected) < TOLERANCES["float32"]


@pytest.mark.parametrize("precision", TOLERANCES)
def test_fast_net_matches_cpu_at_any_batch_size(precision, device):
    """Check that the `device` argument alone selects the GPU, and that later calls preserve earlier results."""
    net = FastNet(*MODEL, ["fc6", "fc7"], precision, device)
    batches = [draw_images(count) for count in (8, 1, 8, 8, 3)]
    batches = [images * (1 + index / 4) for index, images in enumerate(batches)]
    results = [net(data=images) for images in batches]
    for images, blobs in zip(batches, results, strict=True):
        expected = run_cpu_forward(images)
        for name, blob in blobs.items():
            assert blob.device.type == device.type
            assert compute_relative_error(blob.cpu().numpy(), expected[name]) < TOLERANCES[precision], name


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", "float32"), ("auto", "bfloat16")])
def test_ten_crop_extraction_matches_separate_crops_on_cpu(precision, tolerance, device):
    preprocessing = {"stored_size": 36, "detector": "none", "mean": [94, 105, 129], "scale": 1 / 128}
    deploy = Path(MODEL[0])
    deploy.write_text(f"# preprocessing: {json.dumps(preprocessing)}\n{deploy.read_text()}")
    for identity in range(7):
        write_face(Path(f"images/{identity}.png"), identity, 0)
    options = f"--images images --out features.npz --crops 10 --precision {precision}"
    faceverify.cli.main(["extract_features", "--model", MODEL[0], "--weights", MODEL[1], *options.split()])

    with np.load("features.npz") as features:
        assert json.loads(str(features["provenance"]))["device"] == str(device)
        images = [(read_image(Path("images", path)) - preprocessing["mean"]) / 128 for path in features["paths"]]
        expected = run_cpu_forward(caffe.io.oversample(images, (32, 32)).transpose(0, 3, 1, 2))
        for name in ("fc6", "fc7"):
            means = expected[name].reshape(7, 10, -1).mean(axis=1)
            assert compute_relative_error(features[name], means) < TOLERANCES[tolerance], name


@pytest.mark.parametrize("precision", TOLERANCES)
def test_forward_crops_matches_cpu_before_and_after_cuda_graph_recording(precision, device, monkeypatch):
    replays, record = [], cuda_graphs.record_cuda_graph
    monkeypatch.setattr(cuda_graphs, "record_cuda_graph", lambda *args: replays.append(record(*args)) or replays[-1])
    monkeypatch.setattr(cudnn, "_time_kernel", lambda kernel, bottom: 0)  # selects each fused kernel that is correct
    net, reference = (FastNet(*MODEL, ["fc7"], *options) for options in ((precision, device), ("float32", CPU)))
    layout = CropLayout(36, 32, ((0, 0), (4, 2)), mirror=True)
    rng = np.random.default_rng(0)
    batches = [rng.normal(size=(count, 3, 36, 36)) for count in (4, 4, 4, 4, 3, 4, 4)]
    results = [net.forward_crops(images, layout)["fc7"] for images in batches]
    for images, result in zip(batches, results, strict=True):
        expected = reference.forward_crops(images, layout)["fc7"].numpy()
        assert compute_relative_error(result.cpu().numpy(), expected) < TOLERANCES[precision]
    assert [replay is not None for replay in replays] == ([True] if device.type == "cuda" else [])


def test_caffe_test_loss_matches_cpu(device_flags, capsys):
    write_training_net()
    write_initial_weights(path="start.caffemodel")
    net = caffe.Net("net.prototxt", "start.caffemodel", caffe.TRAIN)
    net.forward()  # sets BatchNorm's statistics
    net.save("start.caffemodel")
    losses = []
    for flags in ([], device_flags):
        caffe.set_random_seed(0)  # the data layer mirrors at random in TEST too
        caffe.cli.main(["test", "-model", "net.prototxt", "-weights", "start.caffemodel", "-iterations", "3", *flags])
        losses.append(float(re.findall(r"Loss: (\S+)", capsys.readouterr().err)[-1]))
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


def test_caffe_time_and_device_query_log_results(device_flags, capsys):
    write_training_net()
    caffe.cli.main(["time", "-model", "net.prototxt", "-iterations", "2", *device_flags])
    caffe.cli.main(["device_query", *device_flags])
    log = capsys.readouterr().err
    assert "Average Forward-Backward" in log
    assert "Total global memory" in log
