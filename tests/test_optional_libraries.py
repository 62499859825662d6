"""Without an optional library, only the features that need it fail, early and with an error that names it."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import caffe
from caffe.cli import main as caffe_main
from caffe.system import optional_libraries
from caffe.system.optional_libraries import EXTRAS, MAX_PYTHON_VERSIONS, MissingLibraryError, require_libraries
from faceverify.cli import main as faceverify_main
from faceverify.detection.npd.formats import load_cascade

ROOT = Path(__file__).parents[1]
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
NET = """
layer { name: "data" type: "DummyData" top: "data" top: "target"
  dummy_data_param { shape { dim: 2 dim: 3 } shape { dim: 2 dim: 1 } } }
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc" inner_product_param { num_output: 1 } }
layer { name: "loss" type: "EuclideanLoss" bottom: "fc" bottom: "target" top: "loss" }
"""
SOLVER = 'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" max_iter: 2 snapshot_prefix: "net" solver_mode: CPU\n'
IMPORT_EVERY_MODULE = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import caffe, faceverify
for package in (caffe, faceverify):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        # onnx_ops is imported only by an export, after its check.
        if not module.name.endswith(("__main__", "onnx_ops")):
            importlib.import_module(module.name)
"""


@pytest.fixture(autouse=True)
def hide_optional_libraries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(NET)
    for library in EXTRAS:
        monkeypatch.setitem(sys.modules, library, None)


def test_all_modules_import_without_optional_libraries():
    subprocess.run([sys.executable, "-c", IMPORT_EVERY_MODULE, *EXTRAS], check=True)


def test_library_tables_match_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = {None: project["dependencies"], **project["optional-dependencies"]}
    requirements = {(extra, Requirement(line).name): Requirement(line) for extra in groups for line in groups[extra]}
    assert {(extra, library) for library, extra in EXTRAS.items()} <= requirements.keys()
    markers = {name: requirement.marker for (_, name), requirement in requirements.items() if requirement.marker}
    assert markers.keys() == MAX_PYTHON_VERSIONS.keys()
    for library, (major, minor) in MAX_PYTHON_VERSIONS.items():
        assert markers[library].evaluate({"python_version": f"{major}.{minor}"})
        assert not markers[library].evaluate({"python_version": f"{major}.{minor + 1}"})


@pytest.mark.parametrize(
    ("library", "max_versions", "remedy"),
    [
        ("h5py", {}, "run `pip install h5py`"),
        ("transformers", {}, r"run `pip install '\.\[dinov2\]'`"),
        ("onnxruntime", {"onnxruntime": (3, 2)}, r"onnxruntime is installed only on Python 3\.2"),
    ],
)
def test_require_libraries_reports_feature_library_and_remedy(monkeypatch, library, max_versions, remedy):
    monkeypatch.setattr(optional_libraries, "MAX_PYTHON_VERSIONS", max_versions)
    with pytest.raises(MissingLibraryError, match=f"^the feature needs {library}: {remedy}"):
        require_libraries("the feature", "json", library)


def test_train_writes_binary_snapshots_without_h5py():
    Path("solver.prototxt").write_text(SOLVER)
    caffe_main(["train", "-solver", "solver.prototxt"])
    assert Path("net_iter_2.caffemodel").is_file()


@pytest.mark.parametrize("schedule", ["", "snapshot: 1", "snapshot_after_train: false"])
def test_train_rejects_hdf5_snapshot_format_before_first_iteration(monkeypatch, schedule):
    monkeypatch.setattr("caffe.solvers.solver.Solver._run_iterations", lambda *_: pytest.fail("training started"))
    Path("solver.prototxt").write_text(f"{SOLVER} snapshot_format: HDF5 {schedule}")
    with pytest.raises(SystemExit, match="snapshot_format: HDF5 needs h5py"):
        caffe_main(["train", "-solver", "solver.prototxt"])


def test_hdf5_readers_and_writers_report_missing_h5py():
    net = caffe.Net("net.prototxt", caffe.TEST)
    Path("input.h5").write_bytes(HDF5_SIGNATURE)
    Path("files.txt").write_text("input.h5")
    Path("data.prototxt").write_text(
        'layer { name: "x" type: "HDF5Data" top: "x" hdf5_data_param { source: "files.txt" batch_size: 1 } }'
    )
    Path("cascade.mat").write_bytes(b"MATLAB 7.3")
    with pytest.raises(RuntimeError, match="needs h5py"):
        net.save_hdf5("output.h5")
    with pytest.raises(RuntimeError, match=r"input\.h5 needs h5py"):
        net.copy_from("input.h5")
    with pytest.raises(RuntimeError, match=r"input\.h5 needs h5py"):
        caffe.Net("data.prototxt", caffe.TEST)
    with pytest.raises(RuntimeError, match="MATLAB cascade needs h5py"):
        load_cascade("cascade.mat")
    assert not Path("output.h5").exists()


def test_export_requires_onnx_only_for_onnx_format():
    with pytest.raises(SystemExit, match="ONNX export needs onnx, onnxscript, onnxruntime"):
        faceverify_main(["export", "--out", "exported"])
    assert not Path("exported").exists()
    faceverify_main(["export", "--out", "exported", "--format", "caffe"])
    assert Path("exported/verifier.caffemodel").is_file()
