"""pycaffe's forward pass on published nets, compared with BVLC Caffe and OpenCV."""

import json
from collections.abc import Callable

import numpy as np

from faceverify.performance.context import BenchmarkContext
from faceverify.performance.quality import compute_min_cosine
from faceverify.performance.runner import ProcessResult, try_measurement
from faceverify.performance.suite import BVLC, LATENCY_SUFFIX, OURS, PRECISION, Entries, Metrics

NETS = {  # (published file name, input size)
    "ResNet-50": ("ResNet-50-deploy.prototxt", 224),
    "GoogLeNet": ("googlenet_deploy.prototxt", 224),
    "MobileNet": ("mobilenet_deploy.prototxt", 224),
    "MTCNN P-Net": ("det1.prototxt", 12),
    "MTCNN R-Net": ("det2.prototxt", 24),
}


def measure_forward(context: BenchmarkContext) -> Entries:
    files = {net: (str(context.find_model(name)), f"{net}.caffemodel") for net, (name, _) in NETS.items()}
    context.run_worker("random_weights.py", *(path for paths in files.values() for path in paths))
    rng = np.random.default_rng(0)
    jobs = []
    for net, (_, input_size) in NETS.items():
        for batch_size in context.sizes.forward_batch_sizes:
            name = f"{net}, batch {batch_size}"
            batch = rng.uniform(-1, 1, (batch_size, 3, input_size, input_size))
            np.save(context.directory / f"{name}.npy", batch.astype(np.float32))
            jobs.append([name, *files[net], f"{name}.npy"])

    def load_output(name: str, library: str) -> np.ndarray:
        values = np.load(context.directory / f"{name} {library}.npy").reshape(1, -1).astype(np.float64)
        return values - values.mean()  # without centering, any two near-uniform distributions have a cosine near 1

    def measure_library(run_worker: Callable[..., ProcessResult], library: str) -> Metrics:
        process = run_worker("forward.py", library, json.dumps(jobs))
        output = process.json_output
        metrics: Metrics = {name + LATENCY_SUFFIX: 1000 * seconds for name, seconds in output["seconds"].items()}
        metrics[PRECISION] = output["precision"]
        if library != "bvlc" and (context.directory / f"{jobs[-1][0]} bvlc.npy").exists():
            cosines = [compute_min_cosine(load_output(name, library), load_output(name, "bvlc")) for name, *_ in jobs]
            metrics["lowest correlation with BVLC's output"] = min(cosines)
        return metrics | ({} if library == "engine" else {"version": output["version"]}) | process.resource_usage

    bvlc_metrics = try_measurement(measure_library, context.run_bvlc_worker, "bvlc")  # first, as it is the reference
    return {
        OURS: try_measurement(measure_library, context.run_worker, "engine"),
        BVLC: bvlc_metrics,
        "OpenCV DNN": try_measurement(measure_library, context.run_peer_worker, "opencv"),
    }
