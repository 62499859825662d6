"""A finished run of the Siamese experiments, shared by this directory's tests."""

import shutil
import socket
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import Mock

import pytest

from support.experiment_data import write_lfw
from support.siamese_experiments import create_datasets, run_experiments, write_datasets


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """A directory with the data sets, and the work directory and results of a finished run."""
    directory = write_datasets(tmp_path_factory.mktemp("siamese"))
    run_experiments(create_datasets(directory), directory / "results")
    return directory


@pytest.fixture
def results_copy(data_root, tmp_path):
    return shutil.copytree(data_root / "results", tmp_path / "results")


@pytest.fixture
def base_args(data_root, tmp_path):
    """The common arguments of `reproduce`, for an LFW data set with the three folds that the command requires."""
    write_lfw(tmp_path / "data/lfw")
    (tmp_path / "data/celeba").symlink_to(data_root / "celeba")
    return ["reproduce", f"--data={tmp_path / 'data'}", f"--out={tmp_path}"]


@pytest.fixture
def transformers(monkeypatch):
    """A mock of the transformers library. Any network connection fails the test."""
    library = Mock(__spec__=ModuleSpec("transformers", None))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("unexpected network connection"))
    monkeypatch.setitem(sys.modules, "transformers", library)
    return library
