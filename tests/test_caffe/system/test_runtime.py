"""Device selection, IEEE float32, and systems or PyTorch builds that lack a function."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import caffe
from caffe.cli import main
from caffe.errors import CaffeError
from caffe.fast import FastNet
from caffe.system import runtime, temporary_files
from caffe.system.float32 import use_ieee_float32
from support.training import write_initial_weights, write_net, write_records, write_solver

DEPLOY_NET = """
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: 8 dim: 16 dim: 16 dim: 16 } } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
  convolution_param { num_output: 16 kernel_size: 3 weight_filler { type: "msra" } } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "relu" }
layer { name: "fc" type: "InnerProduct" bottom: "relu" top: "fc"
  inner_product_param { num_output: 32 weight_filler { type: "xavier" } } }
"""
BATCH = np.random.default_rng(0).normal(size=(8, 16, 16, 16)).astype(np.float32)


@pytest.fixture(autouse=True)
def deploy_net_in_work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("deploy.prototxt").write_text(DEPLOY_NET)
    Path("backward.prototxt").write_text("force_backward: true" + DEPLOY_NET)
    write_initial_weights("deploy.prototxt")


def run_fast_net(precision="float32"):
    return FastNet("deploy.prototxt", "start.caffemodel", precision=precision)(data=BATCH)["fc"].numpy()


def run_all_executors():
    deploy_net = caffe.Net("deploy.prototxt", "start.caffemodel", caffe.TEST)
    backward_net = caffe.Net("backward.prototxt", "start.caffemodel", caffe.TEST)
    return {
        "merged": deploy_net.forward(data=BATCH)["fc"].copy(),
        "deferred": deploy_net.blobs["conv"].data.copy(),
        "forward": backward_net.forward(data=BATCH)["fc"].copy(),
        "backward": backward_net.backward(fc=np.ones((8, 32)))["data"].copy(),
        "fast": run_fast_net(),
    }


@pytest.mark.parametrize(
    "create_context",
    [lambda: torch.backends.flags(fp32_precision="bf16"), lambda: torch.autocast("cpu", torch.bfloat16)],
    ids=["fp32_precision", "autocast"],
)
def test_float32_results_ignore_caller_precision_settings(create_context):
    expected = run_all_executors()
    with create_context():
        np.testing.assert_equal(run_all_executors(), expected)


PRECISION_SCRIPT = """
import torch
from caffe.system.float32 import use_ieee_float32
backends = torch.backends

def get_precisions():
    return [backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision]

def get_responses():
    original, responses = backends.fp32_precision, [get_precisions()]
    for backends.fp32_precision in ("ieee", "tf32", original):
        responses.append(get_precisions())
    return responses

for statement in [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = True",
]:
    exec(statement)
    expected = get_responses()
    with use_ieee_float32(torch.device("cuda")):
        assert get_precisions() == ["ieee", "ieee"], statement
    assert get_responses() == expected, statement
"""


@pytest.mark.parametrize("override", ["0", "1"])
def test_use_ieee_float32_overrides_and_restores_gpu_settings(override):
    environment = os.environ | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": override}
    subprocess.run([sys.executable, "-c", PRECISION_SCRIPT], env=environment, check=True)


def test_use_ieee_float32_restores_precision_after_last_block():
    with torch.backends.flags(fp32_precision="bf16"):
        first, second = use_ieee_float32(runtime.CPU), use_ieee_float32(runtime.CPU)
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert torch.backends.mkldnn.conv.fp32_precision == "ieee"
        assert torch.backends.mkldnn.conv.fp32_precision == "bf16"


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: pytest.fail("the current device was changed"))
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))


@pytest.mark.parametrize(
    ("requested", "expected"),
    [(None, "cuda:1"), ("auto", "cuda:1"), ("cuda", "cuda:1"), ("cuda:0", "cuda:0"), (0, "cuda:0"), ("cpu", "cpu")],
)
def test_resolve_device_changes_no_global_setting(two_gpus, requested, expected):
    precision = torch.backends.cudnn.conv.fp32_precision
    assert runtime.resolve_device(requested) == torch.device(expected)
    assert torch.backends.cudnn.conv.fp32_precision == precision


@pytest.mark.parametrize(("requested", "message"), [("cuda:2", "no GPU 2"), ("gpu", "unknown device 'gpu'")])
def test_resolve_device_rejects_invalid_requests(two_gpus, requested, message):
    with pytest.raises(CaffeError, match=message):
        runtime.resolve_device(requested)


def test_resolve_device_rejects_unusable_gpu_and_defaults_to_cpu(two_gpus, monkeypatch, capsys):
    def fail_to_launch(size, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", fail_to_launch)
    assert runtime.resolve_device(None) == runtime.CPU
    assert "no kernel image" in capsys.readouterr().err
    for requested in (0, "cuda"):
        with pytest.raises(CaffeError, match="no kernel image"):
            runtime.resolve_device(requested)


def test_use_device_restores_mode_and_seed():
    caffe.set_random_seed(5)
    expected_seed = runtime.generate_seed()
    caffe.set_random_seed(5)
    with runtime.use_device(torch.device("meta")):
        caffe.set_random_seed(6)
        assert runtime.get_current_device().type == "meta"
    assert runtime.get_current_device() == runtime.CPU
    assert runtime.generate_seed() == expected_seed


def test_commands_run_without_posix_only_apis(monkeypatch, capsys):
    for name in ("sysconf", "geteuid", "sched_getaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.setattr(os, "process_cpu_count", os.cpu_count)  # its definition where sched_getaffinity is absent
    for name in ("SIGHUP", "SIGKILL"):
        monkeypatch.delattr(signal, name)
    Path(f"{temporary_files.PREFIX}stale").mkdir()
    write_records()
    write_net()
    main(["train", "-solver", write_solver()])
    main(["device_query"])
    assert Path("out_iter_10.caffemodel").exists()
    assert "Precision auto" in capsys.readouterr().err


class EmptyNamespace:
    """An operator namespace whose operators have all been renamed."""


@pytest.mark.parametrize("precision", ["float32", "auto", "int8"])
@pytest.mark.parametrize("missing", ["operators", "cpu queries", "signature"])
def test_fast_net_falls_back_to_public_operators(monkeypatch, precision, missing):
    expected = run_fast_net()
    if missing == "operators":
        monkeypatch.setattr(torch.ops, "mkldnn", EmptyNamespace())
        monkeypatch.setattr(torch.ops, "onednn", EmptyNamespace())
    elif missing == "signature":
        monkeypatch.setattr(torch.ops.mkldnn, "_convolution_pointwise", torch.ops.aten.relu)
    else:
        for name in ("avx2", "avx512_bf16", "amx_tile"):
            monkeypatch.delattr(torch.cpu, f"_is_{name}_supported")
    tolerance = 1e-5 if precision == "float32" else 0.05
    np.testing.assert_allclose(run_fast_net(precision), expected, atol=tolerance * np.abs(expected).max())
