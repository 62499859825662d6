"""CB-VGG, trained by `caffe train` and by BVLC Caffe from the same weights, LMDB and solver.

Sixteen ReLU layers amplify rounding errors: once one unit changes sign, two runs diverge. At the paper's learning rate,
BVLC Caffe differs from itself on another BLAS kernel by more than 1e-3 after 30 steps. So complete runs are compared at
a lower learning rate, and single steps at the paper's.
"""

import re
import statistics
from pathlib import Path

import numpy as np
import pytest

from caffe.cli import main
from faceverify.cli import main as faceverify_main
from support.bvlc import run_bvlc
from support.training import compute_max_relative_error, read_weights, write_initial_weights, write_solver

SETTINGS = {"momentum": 0.9, "weight_decay": 5e-4, "lr_policy": "step", "stepsize": 20, "gamma": 0.1, "max_iter": 30}
TRAIN_ARGUMENTS = ["train", "-solver", "solver.prototxt", "-weights", "start.caffemodel"]


@pytest.fixture(scope="module", autouse=True)
def work_directory(tmp_path_factory, faces):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cbvgg"))
        size_flags = ["--input-size", "32", "--width", "0.125", "--fc", "64", "--batch-size", "8"]
        faceverify_main(["prepare_data", str(faces / "orl"), "--out", "data", *size_flags])
        net = Path("data/cbvgg_train_val.prototxt").read_text()
        # The two implementations draw different random numbers, so crops, mirroring and dropout are off.
        net = re.sub(r"mirror: true|crop_size: \d+|layer {\s+name: \"drop.*?\n}", "", net, flags=re.DOTALL)
        Path("net.prototxt").write_text(net)
        write_initial_weights()
        yield


def read_layer_vectors(path):
    """Return the weights and biases of each layer in the caffemodel `path`, concatenated into one vector per layer."""
    blobs = read_weights(path)
    return {name: np.append(blobs[f"{name}/0"], blobs[f"{name}/1"]) for name in {key[:-2] for key in blobs}}


def test_training_matches_bvlc_across_learning_rate_drop(bvlc_prefix):
    write_solver(base_lr=5e-4, **SETTINGS)
    run_bvlc(bvlc_prefix, "caffe", *TRAIN_ARGUMENTS)
    expected = read_layer_vectors("out_iter_30.caffemodel")
    assert compute_max_relative_error(read_layer_vectors("start.caffemodel"), expected) > 5e-3
    for executor in ("fast", "inspect"):
        write_solver(base_lr=5e-4, snapshot_prefix=executor, **SETTINGS)
        main([*TRAIN_ARGUMENTS, "-executor", executor])
        assert compute_max_relative_error(read_layer_vectors(f"{executor}_iter_30.caffemodel"), expected) < 1e-3
    assert (
        compute_max_relative_error(
            read_layer_vectors("fast_iter_30.caffemodel"), read_layer_vectors("inspect_iter_30.caffemodel")
        )
        < 1e-6
    )


def test_single_steps_match_bvlc_at_paper_learning_rate(bvlc_prefix):
    write_solver(base_lr=0.01, snapshot=1, snapshot_prefix="bvlc", **SETTINGS)
    run_bvlc(bvlc_prefix, "caffe", *TRAIN_ARGUMENTS)
    errors = []
    for step in range(2, 31):
        write_solver(base_lr=0.01, **SETTINGS | {"max_iter": step})
        main(["train", "-solver", "solver.prototxt", "-snapshot", f"bvlc_iter_{step - 1}.solverstate"])
        errors.append(
            compute_max_relative_error(
                *(read_layer_vectors(f"{prefix}_iter_{step}.caffemodel") for prefix in ("out", "bvlc"))
            )
        )
    assert max(errors) < 1e-3 and statistics.median(errors) < 1e-7
