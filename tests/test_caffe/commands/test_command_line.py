"""Flag parsing and logging of the `caffe` command."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import termios
from pathlib import Path

import pytest
import torch

from caffe.cli import build_parser, main
from caffe.system.log import logger
from support.training import write_net, write_records, write_solver

TRAIN = ["train", "-solver", "solver.prototxt"]


@pytest.fixture(autouse=True)
def work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records()
    write_net()
    write_solver(display=5)


@pytest.mark.parametrize(
    "line",
    [
        "train -solver s -gpu 0,2 -stage a,b -deterministic",
        "--solver=s --gpu=0,2 --stage=a,b --deterministic=true train",
        "-deterministic train --solver s -gpu=0,2 -stage=a,b -nologtostderr -v 1",
    ],
)
def test_parse_flags_accepts_gflags_syntax(line):
    args = build_parser().parse_flags(line.split())
    actual = args.command, args.solver, args.gpu, args.stage, args.deterministic
    assert actual == ("train", "s", [0, 2], ["a", "b"], True)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train", "-solver is required"),
        ("test -model m", "-weights is required"),
        ("time -gpu 0,0", "distinct"),
        ("fit", "invalid"),
        ("train -solver s -weight w", "unknown flag -weight"),
    ],
)
def test_main_reports_usage_errors(line, expected, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-deterministic -nodeterministic", False),
        ("-deterministic --deterministic=false", False),
        ("-nodeterministic -deterministic", True),
        ("-deterministic=0 -deterministic=yes", True),
    ],
)
def test_parse_flags_uses_last_occurrence_of_switch(flags, expected):
    assert build_parser().parse_flags(["train", *flags.split()]).deterministic is expected


@pytest.mark.parametrize("module", ["caffe", "faceverify"])
def test_help_imports_no_numerical_library(module):
    command = [sys.executable, "-X", "importtime", "-m", module, "--help"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "usage:" in result.stdout
    assert not re.search(r"\| +(torch|numpy|cv2|sklearn)$", result.stderr, re.MULTILINE)


def test_gpu_mode_falls_back_to_cpu_with_warning(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    write_solver(text="solver_mode: GPU")
    main(TRAIN)
    assert "Using the CPU" in capsys.readouterr().err and Path("out_iter_10.caffemodel").exists()
    with pytest.raises(SystemExit, match="detects no GPU"):
        main(["device_query", "-gpu", "0"])


def test_device_query_reports_cpu_thread_count(capsys):
    main(["device_query"])
    assert re.search(rf"Threads: +{torch.get_num_threads()}\n", capsys.readouterr().err)


def test_stage_and_level_flags_filter_train_net(capsys):
    layer = 'layer { name: "extra" type: "TanH" bottom: "pool" top: "pool" include { stage: "a" min_level: 2 } }'
    write_net(extra_layers=layer)
    for flags, is_included in ((["-stage", "a"], False), (["-stage", "a", "-level", "2"], True)):
        main([*TRAIN, *flags])
        assert ("Setting up extra" in capsys.readouterr().err) == is_included


def test_log_uses_glog_format_and_is_copied_to_log_dir(monkeypatch, capsys):
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))
    main([*TRAIN, "-log_dir", "logs"])
    log = capsys.readouterr().err
    assert Path("logs/caffe.INFO").read_text() == log
    assert all(re.match(r"I\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \w+\.py:\d+\] ", line) for line in log.splitlines())


def test_debug_info_logs_every_blob(capsys):
    write_solver(display=5, debug_info=True)
    main(TRAIN)
    log = capsys.readouterr().err
    assert "[Forward] Layer conv, top blob conv data: " in log and "[Backward] Layer fc, param blob 1 diff: " in log


def test_train_shows_progress_bar_on_terminal():
    master_descriptor, terminal_descriptor = pty.openpty()
    termios.tcsetwinsize(terminal_descriptor, (24, 100))
    output = b""
    with subprocess.Popen([sys.executable, "-m", "caffe", *TRAIN], stderr=terminal_descriptor) as process:
        os.close(terminal_descriptor)
        with contextlib.suppress(OSError):  # Linux reports end of file on a pty as EIO
            while chunk := os.read(master_descriptor, 4096):
                output += chunk
    os.close(master_descriptor)
    assert process.returncode == 0
    assert re.search(rb"\| \d+/10 \[\d\d:\d\d<", output) and b"Optimization Done." in output
