"""`Verifier` inside a host application: processes, devices, global state and other platforms."""

import csv
import io
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from caffe.errors import CaffeError
from faceverify.errors import InputError
from faceverify.verifier import Verifier
from support.verifier_data import PIXEL_FLAGS, get_exit_status, run_fit, write_foreign_net, write_identities

PROCESS_POOLS = """
import multiprocessing, sys
import numpy as np, torch
from faceverify import Verifier

def embed_with_inherited_verifier():
    return verifier.embed_faces(faces)

def embed_with_new_verifier():
    return Verifier.load().embed_faces(faces)

if __name__ == "__main__":
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()  # the application starts an OpenMP pool of its own
    verifier = Verifier.load(device="cpu")
    faces = list(np.random.default_rng(0).integers(256, size=(2, *[verifier.input_size] * 2, 3), dtype=np.uint8))
    expected = verifier.embed_faces(faces)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for job in (embed_with_inherited_verifier,), (embed_with_new_verifier,), (verifier.embed_faces, [faces]):
            np.testing.assert_allclose(pool.apply_async(*job).get(timeout=120), expected, atol=1e-4)
"""
GLOBAL_STATE = """
import ctypes, gc, os, random, signal, sys
import cv2, numpy as np, torch
from caffe.system import runtime
from faceverify import Verifier

def read_state():
    backends = torch.backends
    return (
        backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision, backends.mkldnn.conv.fp32_precision,
        backends.cudnn.benchmark, torch.get_num_threads(), torch.is_grad_enabled(), cv2.getNumThreads(),
        torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate(),
        signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), gc.get_freeze_count(), dict(os.environ),
    )

torch.backends.fp32_precision = "tf32"
runtime.disable_malloc_trimming = None  # calling it fails
before = read_state()
Verifier.load().embed([np.zeros((99, 99, 3), np.uint8)], on_no_face="center")
assert read_state() == before
"""
WITHOUT_POSIX_NAMES = """
import os, signal, sys
import torch
from faceverify.cli import main

del os.sysconf, os.sched_getaffinity, os.fork, signal.SIGHUP
os.process_cpu_count = os.cpu_count  # as the os module defines it without sched_getaffinity
main(sys.argv[1:])
"""


def run_script(script, *arguments):
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def model_directory(tmp_path):
    return run_fit(
        write_identities(tmp_path / "images", 3, 2), tmp_path / "model", *write_foreign_net(tmp_path), *PIXEL_FLAGS
    )


@pytest.fixture
def image_path(model_directory):
    return model_directory.with_name("images") / "p000/0.png"


@pytest.fixture
def unusable_gpu(model_directory, monkeypatch):
    """A mock GPU that PyTorch lists but has no kernels for."""
    create_ones = torch.ones

    def create_ones_on_cpu_only(*size, device=None, **options):
        if device is not None and torch.device(device).type == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return create_ones(*size, device=device, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch, "ones", create_ones_on_cpu_only)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_verifier_returns_same_results_after_fork_and_in_process_pool():
    run_script(PROCESS_POOLS)


def test_loading_and_embedding_change_no_global_state():
    run_script(GLOBAL_STATE)


def test_verify_runs_without_posix_only_names(model_directory, image_path):
    output = run_script(WITHOUT_POSIX_NAMES, "verify", "--verifier", model_directory, image_path, image_path)
    assert output.startswith("Same person")


def test_pickled_verifier_is_independent_of_working_directory(model_directory, image_path, monkeypatch):
    monkeypatch.chdir(model_directory)
    verifier = Verifier.load(".")
    monkeypatch.chdir(image_path.parent)
    copy = pickle.loads(pickle.dumps(verifier))
    np.testing.assert_array_equal(copy.embed([image_path]), verifier.embed([image_path]))


def test_pickled_verifier_rejects_replaced_directory(model_directory, image_path, tmp_path):
    pickled = pickle.dumps(Verifier.load(model_directory))
    run_fit(tmp_path / "images", model_directory, *write_foreign_net(tmp_path), *PIXEL_FLAGS, "--far", "5%")
    with pytest.raises(InputError, match="has been replaced since"):
        pickle.loads(pickled).embed([image_path])


def test_gpu_verifier_raises_after_fork(model_directory, image_path, monkeypatch):
    verifier = Verifier.load(model_directory)
    monkeypatch.setattr(verifier._stages.encoder, "device", torch.device("cuda", 0))
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(RuntimeError, match="CUDA cannot be used after one"):
        verifier.embed([image_path])


def test_verify_falls_back_to_cpu_unless_gpu_is_requested(model_directory, image_path, unusable_gpu, capsys):
    arguments = ["verify", "--verifier", model_directory, image_path, image_path]
    assert get_exit_status(*arguments) == 0
    assert "Using the CPU" in capsys.readouterr().err
    assert get_exit_status(*arguments, "--device", "cpu") == 0
    assert not capsys.readouterr().err
    assert get_exit_status(*arguments, "--device", "cuda") == 2
    assert "no kernel image" in capsys.readouterr().err


def test_load_and_fit_reject_unknown_device(model_directory, tmp_path):
    with pytest.raises(CaffeError, match="unknown device 'gpu'"):
        Verifier.load(model_directory, device="gpu")
    assert "unknown device" in get_exit_status("fit", tmp_path / "images", "--out", tmp_path / "out", "--device", "gpu")


def test_verify_reports_missing_images_in_first_row(model_directory, tmp_path, capsys):
    (tmp_path / "pairs.txt").write_text("a.avif b.avif\nimages/p000/0.png images/p000/0.png\n")
    capsys.readouterr()
    assert get_exit_status("verify", "--verifier", model_directory, "--pairs", tmp_path / "pairs.txt") == 2
    assert [line.split("\t")[0] for line in capsys.readouterr().out.splitlines()] == ["error", "same"]


def test_verify_escapes_file_names_in_pair_table(model_directory, image_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("=1+1.png", "a\tb\nc.png"):
        (tmp_path / name).write_bytes(image_path.read_bytes())
    (tmp_path / "pairs.csv").write_text('=1+1.png,"a\tb\nc.png"\n')
    capsys.readouterr()
    assert get_exit_status("verify", "--verifier", model_directory, "--pairs", "pairs.csv") == 0
    rows = list(csv.reader(io.StringIO(capsys.readouterr().out), delimiter="\t"))
    assert rows == [["same", "1.0000", "'=1+1.png", "a\tb\nc.png"]]
