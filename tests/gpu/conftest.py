"""Device fixtures of the GPU tests. FACEVERIFY_TEST_DEVICE=cpu runs the tests on the CPU, for debugging."""

import os

import pytest
import torch

import caffe


@pytest.fixture(autouse=True)
def device(tmp_path, monkeypatch):
    """Provide GPU 0. The test starts in an empty directory and in CPU mode, with TF32 enabled.

    The engine must disable TF32 itself.
    """
    device = torch.device(os.environ.get("FACEVERIFY_TEST_DEVICE", "cuda:0"))
    if device.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    monkeypatch.chdir(tmp_path)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.benchmark = False
    caffe.set_mode_cpu()
    yield device
    caffe.set_mode_cpu()
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def select_device(device):
    """Return a function that switches pycaffe to `device`."""
    return caffe.set_mode_gpu if device.type == "cuda" else caffe.set_mode_cpu


@pytest.fixture
def device_flags(device):
    """Return the flags that run a `caffe` command on `device`."""
    return ["-gpu", "0"] if device.type == "cuda" else []
