"""Distributed training with N processes equals single-process training with N times the batch size."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from caffe.cli import build_parser, main
from caffe.commands.launcher import spawn_process_group
from caffe.commands.train import train_on_current_device
from support.recorded_training import train_with_recorded_events
from support.training import DROPOUT, compute_max_relative_error, read_weights, write_net, write_records, write_solver

TRAIN_COMMAND = ["train", "-solver", "solver.prototxt"]
RANDOM_TRANSFORM = "crop_size: 8 mirror: true"
SETTINGS = {"momentum": 0.9, "weight_decay": 0.01, "clip_gradients": 3, "test_iter": 1, "test_interval": 4}
SHARED_AND_UNUSED_LAYERS = """
layer { name: "scale1" type: "Scale" bottom: "pool" top: "pool" param { name: "shared" } }
layer { name: "scale2" type: "Scale" bottom: "pool" top: "pool" param { name: "shared" } }
layer { name: "unused" type: "InnerProduct" bottom: "pool" top: "unused"
  inner_product_param { num_output: 2 weight_filler { value: 1 } bias_filler { value: 1 } } }
layer { name: "silence" type: "Silence" bottom: "unused" }
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    write_records()


def launch_with_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*launcher, *rendezvous, "-m", "caffe", *TRAIN_COMMAND]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Optimization Done.") == 1


def spawn_processes(*flags):
    """Launch two training processes as `-gpu 0,1` does, but on the CPU."""
    spawn_process_group(train_on_current_device, build_parser().parse_flags([*TRAIN_COMMAND, *flags]), [None, None])


@pytest.mark.parametrize(
    ("launch", "directive"),
    [(launch_with_torchrun, ""), (spawn_processes, ""), (spawn_processes, "# sampling: random")],
)
def test_two_processes_match_one_process_with_double_batch_size(launch, directive):
    write_net(batch_size=6, transform=RANDOM_TRANSFORM)
    write_solver(text=directive, snapshot_prefix="one", **SETTINGS)
    main(TRAIN_COMMAND)
    write_net(batch_size=3, transform=RANDOM_TRANSFORM)
    write_solver(text=directive, snapshot_prefix="two", **SETTINGS)
    launch()
    expected = read_weights("one_iter_10.caffemodel")
    assert compute_max_relative_error(read_weights("two_iter_10.caffemodel"), expected) < 1e-5


def test_two_processes_resume_to_identical_weights():
    write_net(transform=RANDOM_TRANSFORM, extra_layers=DROPOUT)
    write_solver(snapshot=6, random_seed=None, **SETTINGS)
    spawn_processes()
    expected = read_weights("out_iter_10.caffemodel")
    write_solver(snapshot_prefix="resumed", random_seed=None, **SETTINGS)
    spawn_processes("-snapshot", "out_iter_6.solverstate")
    np.testing.assert_equal(read_weights("resumed_iter_10.caffemodel"), expected)


@pytest.mark.parametrize("layer_wise_reduce", [True, False])
def test_layer_wise_reduce_starts_all_reduce_during_last_backward_pass(layer_wise_reduce):
    settings = SETTINGS | {"iter_size": 2, "layer_wise_reduce": layer_wise_reduce}
    write_net(batch_size=6, extra_layers=SHARED_AND_UNUSED_LAYERS)
    write_solver(snapshot_prefix="one", **settings)
    main(TRAIN_COMMAND)
    write_net(batch_size=3, extra_layers=SHARED_AND_UNUSED_LAYERS)
    write_solver(snapshot_prefix="two", **settings)
    spawn_process_group(train_with_recorded_events, build_parser().parse_flags(TRAIN_COMMAND), [None, None])

    late_sizes, early_sizes = [5, 5 * 64, 2, 2 * 64, 4], [4, 4 * 27]  # of the parameters after and before the pooling
    last_pass = [*late_sizes, "pool", *early_sizes] if layer_wise_reduce else ["pool", *late_sizes, *early_sizes]
    for rank in range(2):
        assert json.loads(Path(f"events{rank}.json").read_text()) == ["pool", *last_pass] * 10
    expected = read_weights("one_iter_10.caffemodel")
    assert compute_max_relative_error(read_weights("two_iter_10.caffemodel"), expected) < 1e-5
