import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe.formats.caffemodel import read_data_notes
from caffe.formats.database import NOTES_FILE
from caffe.formats.solverstate import read_solverstate
from faceverify.backends import Backend, feature_extractor
from faceverify.backends.bvlc_installation import BvlcInstallation
from faceverify.backends.trainer import TrainingResult, train_model
from faceverify.backends.training_log import parse_training_log
from faceverify.cli import main
from faceverify.errors import InputError
from faceverify.storage.features import Features
from support.image_datasets import run_prepare_data, write_image_directory

SOLVER = """
net: "{net}" base_lr: 0.01 momentum: 0.9 lr_policy: "fixed" max_iter: {steps} display: 1
snapshot: 2 snapshot_prefix: "{prefix}" solver_mode: GPU
"""
NET = """
layer { name: "in" type: "DummyData" top: "x" top: "y" dummy_data_param {
    shape { dim: 2 dim: 3 } shape { dim: 2 dim: 1 } data_filler { value: 1 } data_filler { value: 2 } } }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "fc" inner_product_param { num_output: 1 } }
layer { name: "loss" type: "EuclideanLoss" bottom: "fc" bottom: "y" top: "loss" }
"""


@pytest.fixture(scope="module")
def run_directory(bvlc_prefix, tmp_path_factory):
    """A directory in which BVLC Caffe has trained a small CB-VGG for one step."""
    directory = tmp_path_factory.mktemp("run") / "Zoë's run"
    run_prepare_data(write_image_directory(directory / "images", [4, 3]), directory, "--epochs=0.1", "--batch-size=2")
    main(["train", f"--solver={directory}/cbvgg_solver.prototxt", f"--bvlc={bvlc_prefix}"])
    (directory / "snapshots/cbvgg_iter_1.caffemodel").rename(directory / "weights")
    return directory


def extract_features(run_directory, output_directory, *options):
    files = [
        f"--model={run_directory}/cbvgg_deploy.prototxt",
        f"--weights={run_directory}/weights",
        f"--images={run_directory}/images",
    ]
    main(["extract_features", *files, f"--out={output_directory}/features.npz", *options])
    return Features.load(output_directory / "features.npz")


def test_backends_return_equal_features_with_custom_pythonpath_and_locale(run_directory, tmp_path, monkeypatch):
    package_root = Path(caffe.__file__).parents[1]
    monkeypatch.setenv("PYTHONPATH", str(package_root))
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.chdir(package_root)
    monkeypatch.setattr(feature_extractor, "CPU_BATCHING", (30 * 32 * 32, 2, 0))  # batches of 3, 3 and 1 images
    engine, bvlc = (
        extract_features(run_directory, tmp_path, "--precision=float32"),
        extract_features(run_directory, tmp_path, "--backend=bvlc"),
    )
    assert (engine.provenance["backend"], bvlc.provenance["backend"]) == ("engine", "bvlc")
    assert (bvlc.paths, bvlc.provenance["precision"]) == (engine.paths, "float32")
    for actual, expected in [(engine.blobs["fc6"], bvlc.blobs["fc6"]), (engine.blobs["fc7"], bvlc.blobs["fc7"])]:
        assert expected.std(axis=0).max() > 0.01 * expected.max() > 0
        np.testing.assert_allclose(actual, expected, atol=1e-5 * expected.max())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('name: "fc7"', 'name: "other"', "has no weights for these layers of .*: other$"),
        ('"ReLU"', '"Swish"', "Unknown layer type: Swish"),
        ("num_output: 16", "num_output: 17", "Cannot copy param 0 weights from layer '.*'; shape mismatch"),
        ("num_output", "outputs", r'\d+:\d+: Message type .* has no field named "outputs"'),
    ],
)
def test_bvlc_backend_reports_cause_of_load_failure(run_directory, tmp_path, old, new, cause):
    (tmp_path / "net.prototxt").write_text((run_directory / "cbvgg_deploy.prototxt").read_text().replace(old, new))
    with pytest.raises(SystemExit, match=f"BVLC Caffe stopped: .*{cause}"):
        extract_features(run_directory, tmp_path, "--backend=bvlc", f"--model={tmp_path}/net.prototxt")
    assert [path.name for path in tmp_path.iterdir()] == ["net.prototxt"]


def test_bvlc_worker_is_reused_and_its_termination_is_reported(run_directory, bvlc_prefix):
    backend = Backend(BvlcInstallation(bvlc_prefix))
    crops = np.ones((40, 32, 32, 3), np.float32)
    with backend.open_network(
        run_directory / "cbvgg_deploy.prototxt", run_directory / "weights", ["fc7", "pool1"], "auto"
    ) as network:
        assert [network(crops[:count])["fc7"].shape for count in (40, 1)] == [(40, 16), (1, 16)]
        network.worker.kill()
        with pytest.raises(InputError, match=r"signal 9 \(Killed\).*memory"):
            network(crops)


def test_train_rejects_invalid_bvlc_installation(monkeypatch):
    monkeypatch.delenv("BVLC_CAFFE", raising=False)
    for options, cause in [
        (["--backend=bvlc"], "--bvlc PREFIX or BVLC_CAFFE"),
        ([f"--bvlc={sys.prefix}"], "is not BVLC Caffe"),
        (["--backend=engine", "--bvlc=x"], "pass only one"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            main(["train", "--solver=s", *options])


@pytest.fixture
def write_solver(bvlc_prefix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(NET)

    def write_solver(prefix, steps=4, net="net.prototxt", extra_lines=""):
        text = SOLVER.format(net=net, steps=steps, prefix=prefix) + extra_lines
        Path("solver.prototxt").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return ["train", "--solver=solver.prototxt"]

    return write_solver


def read_weight(path):
    return caffe.Net("net.prototxt", f"{path}.caffemodel", caffe.TEST).params["fc"][0].data[0, 0]


def compute_expected_weight(step_count, initial_weight=0.0):
    """Return the weight after `step_count` iterations of momentum SGD from `initial_weight`.

    All four parameters are equal, so the output is 4 times the weight.
    """
    value, step = initial_weight, 0
    for _ in range(step_count):
        step = 0.9 * step + 0.01 * (4 * value - 2)
        value -= step
    return pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize(("first_backend", "second_backend"), [("bvlc", "engine"), ("engine", "bvlc")])
def test_train_resumes_and_fine_tunes_across_backends(write_solver, first_backend, second_backend):
    main([*write_solver("new/directory/a"), f"--backend={first_backend}"])
    assert read_weight("new/directory/a_iter_4") == compute_expected_weight(4)
    main([*write_solver("b/"), f"--backend={second_backend}", "--snapshot=new/directory/a_iter_2.solverstate"])
    assert read_weight("b/_iter_4") == compute_expected_weight(4)
    assert not Path("b/_iter_2.caffemodel").exists()
    expected_weight = compute_expected_weight(4, initial_weight=read_weight("b/_iter_4"))
    main([*write_solver("c"), f"--backend={second_backend}", "--weights=b/_iter_4.caffemodel"])
    main([*write_solver("d", extra_lines='weights: "b/_iter_4.caffemodel"'), f"--backend={second_backend}"])
    assert read_weight("c_iter_4") == read_weight("d_iter_4") == expected_weight


@pytest.mark.parametrize("uses_bvlc", [False, True])
def test_train_model_resumes_from_latest_readable_snapshot(write_solver, bvlc_prefix, uses_bvlc):
    backend = Backend(BvlcInstallation(bvlc_prefix) if uses_bvlc else None)
    log_path = Path("train.log")
    write_solver("a", steps=4)
    assert not train_model(Path("solver.prototxt"), backend, resume=True, log_path=log_path).was_resumed
    Path("a_iter_4.solverstate").write_bytes(b"")
    write_solver("a", steps=6)
    result = train_model(Path("solver.prototxt"), backend, resume=True, log_path=log_path)
    assert result == TrainingResult(6, Path("a_iter_6.caffemodel"), Path("a_iter_6.solverstate"), was_resumed=True)
    assert read_weight("a_iter_6") == compute_expected_weight(6)
    log = parse_training_log(log_path.read_text())
    assert (list(log.train_loss), log.train_loss[0]) == (list(range(7)), 2)
    assert log.precisions == ([] if uses_bvlc else ["float32"] * 2)
    assert len(re.findall(r"\] (?:Use|Using) [CG]PU", log_path.read_text())) == 2


def test_bvlc_fine_tuning_preserves_initial_weights(write_solver):
    main([*write_solver("a", steps=2), "--backend=bvlc"])
    initial_weights = next(Path().rglob("a_iter_2.caffemodel"))
    content = initial_weights.read_bytes()
    main([*write_solver("a", steps=2), "--backend=bvlc", f"--weights={initial_weights}"])
    assert initial_weights.read_bytes() == content
    assert len({path.read_bytes() for path in Path().rglob("*_iter_2.caffemodel")}) == 2


def test_bvlc_training_reports_cause_of_failure(write_solver):
    for options, cause in [
        ({"prefix": "a", "net": "absent.prototxt"}, "BVLC Caffe stopped: .*File not found: absent.prototxt"),
        ({"prefix": "net.prototxt/a"}, "cannot write snapshots to net.prototxt"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            main([*write_solver(**options), "--backend=bvlc"])


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_train_waits_for_bvlc_snapshot_after_stop_signal(write_solver, run_directory, signal_number):
    shutil.copy(run_directory / "cbvgg_train_val.prototxt", "net.prototxt")
    command = [sys.executable, "-m", "faceverify", *write_solver("a", steps=10**9), "--backend=bvlc"]
    path = Path("solver.prototxt")
    path.write_bytes(path.read_bytes().replace(b"snapshot: 2", b""))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        next(line for line in process.stderr if "Iteration 3 " in line)
        os.killpg(process.pid, signal_number)
        log = process.stderr.read()
    state, _ = read_solverstate(re.search(r"a_iter_\d+\.solverstate", log)[0])
    assert (process.returncode, state.iter >= 3) == (0, True)
    assert (
        read_data_notes(f"a_iter_{state.iter}.caffemodel") == (run_directory / "train_lmdb" / NOTES_FILE).read_bytes()
    )
