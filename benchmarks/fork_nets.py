"""Compare the CPU time of a forward pass in pycaffe, FastNet and OpenCV 4, on one thread in float32.

A net uses the caffemodel of the same name if that exists, and otherwise random weights.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

ROUND_COUNT = 3  # the implementations alternate, so that all see the same load
IMAGES_PER_ROUND = 16


def measure_milliseconds(run_forward: Callable[[], object], batch_size: int) -> float:
    """Return the median CPU time of `run_forward`, after one warm-up call."""
    durations = []
    for _ in range(1 + math.ceil(IMAGES_PER_ROUND / batch_size)):
        start_time = time.process_time()
        run_forward()
        durations.append(time.process_time() - start_time)
    return 1000 * statistics.median(durations[1:])


def measure_opencv(model: str, weights: str, batch_path: str) -> None:
    """Print OpenCV's version and time as JSON. Runs in OpenCV 4's interpreter, which has no PyTorch."""
    import cv2

    cv2.setNumThreads(1)
    net, batch = cv2.dnn.readNet(weights, model), np.load(batch_path)

    def run_forward() -> None:
        net.setInput(batch)
        net.forward()

    print(json.dumps([cv2.__version__, measure_milliseconds(run_forward, len(batch))]))


def measure_net(model: Path, batch_size: int, opencv_prefix: Path, directory: Path) -> dict[str, float]:
    """Return the milliseconds of each implementation, by name, for the net `model`. `directory` holds the inputs."""
    import caffe
    from caffe.fast import FastNet

    rng = np.random.default_rng(0)
    net, weights = caffe.Net(model, caffe.TEST), model.with_suffix(".caffemodel")
    if weights.exists():
        net.copy_from(weights)
    else:
        for name, blobs in net.params.items():
            is_statistic = net.layer_dict[name].type == "BatchNorm"
            for blob in blobs:
                standard_deviation = math.prod(blob.shape[1:]) ** -0.5
                blob.data = np.ones(blob.shape) if is_statistic else rng.normal(0, standard_deviation, blob.shape)
        net.save(weights := directory / "random.caffemodel")
    (input_name,) = net.inputs
    batch = rng.uniform(-1, 1, (batch_size, *net.blobs[input_name].shape[1:])).astype(np.float32)
    np.save(directory / "batch.npy", batch)
    net.blobs[input_name].reshape(*batch.shape)
    inputs, fast_net = {input_name: batch}, FastNet(model, weights)
    command = [opencv_prefix / "bin/python", "-I", Path(__file__), "--worker", model, weights, directory / "batch.npy"]
    rounds = []
    for _ in range(ROUND_COUNT):
        version, opencv_milliseconds = json.loads(subprocess.check_output(list(map(str, command))))
        rounds.append({
            "pycaffe": measure_milliseconds(lambda: net.forward(**inputs), batch_size),
            "FastNet": measure_milliseconds(lambda: fast_net(**inputs), batch_size),
            f"OpenCV {version}": opencv_milliseconds,
        })  # fmt: skip
    return {name: statistics.median(times[name] for times in rounds) for name in rounds[0]}


def main() -> None:
    import torch

    from caffe.system.log import suppress_info_logs
    from faceverify.performance.results import create_result, merge_result
    from faceverify.performance.suite import LATENCY_SUFFIX, Entries

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="deploy prototxts with one input")
    parser.add_argument("--opencv", type=Path, required=True, help="the PREFIX of scripts/install-opencv")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--out", type=Path, help="a results file")
    args = parser.parse_args()
    torch.set_num_threads(1)
    entries: Entries = {}
    with tempfile.TemporaryDirectory() as directory, suppress_info_logs():
        for model in args.models:
            for batch_size in args.batch_sizes:
                metric = f"{model.stem}, batch {batch_size}{LATENCY_SUFFIX}"
                times = measure_net(model, batch_size, args.opencv, Path(directory))
                print(metric, *(f"{name} {milliseconds:.1f}" for name, milliseconds in times.items()), sep="; ")
                for name, milliseconds in times.items():
                    entries.setdefault(name, {})[metric] = milliseconds
    if args.out:
        merge_result(args.out, "fork_nets", create_result(entries, ["torch"], threads=1))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        measure_opencv(*sys.argv[2:])
    else:
        main()
