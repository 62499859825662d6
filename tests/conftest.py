"""Fixtures for external data and reference implementations. A test skips if the environment variable is unset."""

import gc
import os
from pathlib import Path

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: compares CUDA with the CPU, and skips without a GPU")


def pytest_unconfigure():
    gc.unfreeze()  # `verify` freezes the collector, and Triton would report its frozen objects as leaks


def get_directory_or_skip(variable, description):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to {description}")
    directory = Path(os.environ[variable]).resolve()
    assert directory.is_dir(), f"{variable} is {directory}; expected a directory"
    return directory


@pytest.fixture(scope="session")
def faces():
    return get_directory_or_skip("FACEVERIFY_TEST_DATA", "a directory with faces/ and models/") / "faces"


@pytest.fixture(scope="session")
def models():
    return get_directory_or_skip("FACEVERIFY_TEST_DATA", "a directory with faces/ and models/") / "models"


@pytest.fixture(scope="session")
def bvlc_prefix():
    return get_directory_or_skip("BVLC_CAFFE", "the PREFIX of scripts/install-bvlc-caffe")


@pytest.fixture(scope="session")
def opencv_prefix():
    return get_directory_or_skip("OPENCV4", "the PREFIX of scripts/install-opencv")
