"""Each Dockerfile's entry point, run on the host without building the image."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.experiment_data import write_experiment_data

ROOT = Path(__file__).parents[1]


def read_entry_point(image):
    return json.loads(re.search(r"^ENTRYPOINT (.*)", (ROOT / f"docker/{image}.Dockerfile").read_text(), re.M)[1])


def run_entry_point(image, root_directory, *options):
    """Run the entry point of `image`, with `root_directory` as the container's root."""
    command = [part.replace("/opt/faceverify", str(ROOT)) for part in read_entry_point(image)]
    command[2:] = [part.lstrip("/") for part in command[2:]]
    environment = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    return subprocess.run([*command, *options], cwd=root_directory, env=environment, capture_output=True, text=True)


def test_cuda_and_cpu_images_have_same_entry_point():
    assert read_entry_point("cuda") == read_entry_point("cpu")


@pytest.mark.parametrize(("image", "backend"), [("cpu", "engine"), ("bvlc", "bvlc")])
def test_entry_point_runs_reproduction(image, backend, request, tmp_path):
    if backend == "bvlc":
        request.getfixturevalue("bvlc_prefix")
    write_experiment_data(tmp_path / "with space/data")
    result = run_entry_point(
        image, tmp_path / "with space", "--epochs", "0.3", "--skip", "vgg", "half", "centre", "improved"
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    (log,) = tmp_path.glob("with space/out/nets/*/train.log")
    assert ("solver.cpp" in log.read_text()) == (backend == "bvlc")
    (metrics,) = tmp_path.glob("with space/out/results/cbvgg/*/metrics.json")
    assert {row["benchmark"] for row in json.loads(metrics.read_text())} == {"LFW", "FF", "FP"}
