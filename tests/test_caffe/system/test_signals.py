"""Graceful termination on SIGINT, and on the SIGTERM that Docker and Slurm send."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from caffe.formats.solverstate import read_solverstate
from support.training import write_net, write_records, write_solver

TWO_PROCESSES = """
import sys
from caffe.cli import build_parser
from caffe.commands.launcher import spawn_process_group
from caffe.commands.train import train_on_current_device
spawn_process_group(train_on_current_device, build_parser().parse_flags(sys.argv[1:]), [None, None])
"""


@pytest.mark.parametrize(
    ("launcher", "send_signal"),
    [(["-m", "caffe"], os.kill), (["-c", TWO_PROCESSES], os.kill), (["-c", TWO_PROCESSES], os.killpg)],
    ids=["one process", "parent of two processes", "process group"],
)
def test_train_writes_snapshot_and_stops_on_sigterm(tmp_path, monkeypatch, launcher, send_signal):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    write_records()
    write_net()
    write_solver(max_iter=10**9, display=1, snapshot_after_train=False)
    command = [sys.executable, *launcher, "train", "-solver", "solver.prototxt"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        next(line for line in process.stderr if "lr = " in line)
        send_signal(process.pid, signal.SIGTERM)
        log = process.stderr.read()
    assert process.returncode == 0, log
    (state_path,) = Path().glob("out_iter_*.solverstate")
    assert Path(read_solverstate(state_path)[0].learned_net).exists()


def test_interrupt_on_signals_ignores_repeated_sigint_after_exit():
    script = """
import signal
from caffe.system.signals import interrupt_on_signals
try:
    with interrupt_on_signals():
        signal.raise_signal(signal.SIGINT)
finally:
    signal.raise_signal(signal.SIGINT)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (130, "")
