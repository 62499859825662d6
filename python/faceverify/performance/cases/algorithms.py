"""LMNN compared with PyLMNN, and pair mining compared with FAISS."""

from collections.abc import Callable

import numpy as np

from caffe.system.runtime import CPU, resolve_precision
from faceverify.performance.context import BenchmarkContext
from faceverify.performance.quality import compute_exact_fraction, compute_lmnn_objective
from faceverify.performance.runner import NotMeasuredError, ProcessResult, try_measurement
from faceverify.performance.suite import FIT_TIME, FLOP_RATE, OURS, PRECISION, Entries, Metrics

TARGET_NEIGHBOR_COUNT = 3
CLASS_SIZE = 10
NOISE_SCALE = 1.5
LARGE_LMNN_MAX_ITER = 12  # later iterations allocate no more memory
LMNN_PRECISIONS = {"faceverify": "float32", "pylmnn": "float64"}
MINING_NEIGHBOR_COUNT = 10
CHECKED_ANCHOR_COUNT = 200

type WorkerLauncher = Callable[..., ProcessResult]


def generate_embeddings(labels: np.ndarray, dimension: int) -> np.ndarray:
    """Return one random unit vector of length `dimension` for each class index in `labels`.

    The spectrum decays as that of PCA features does, and the between-class and within-class variances differ by axis.
    """
    rng = np.random.default_rng(0)
    scales = np.arange(1, dimension + 1, dtype=np.float32) ** -0.5
    class_means = rng.standard_normal((labels.max() + 1, dimension), np.float32) * scales
    noise = rng.standard_normal((len(labels), dimension), np.float32) * rng.permutation(scales)
    points = class_means[labels] + NOISE_SCALE * noise
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def measure_lmnn(context: BenchmarkContext) -> Entries:
    def measure_fit(run_worker: WorkerLauncher, library: str, point_count: int, *max_iter: int) -> Metrics:
        y = np.arange(point_count) // CLASS_SIZE
        x = generate_embeddings(y, sizes.dimension)
        np.savez(context.directory / "points.npz", x=x, y=y)
        process = run_worker("lmnn.py", library, "points.npz", TARGET_NEIGHBOR_COUNT, *max_iter)
        output = process.json_output
        metrics = {"points": point_count, FIT_TIME: output["seconds"], "steps": output["steps"]}
        if not max_iter:
            components = np.load(context.directory / f"{library}.npy")
            metrics["objective"] = compute_lmnn_objective(x, y, components, TARGET_NEIGHBOR_COUNT)
        return metrics | {PRECISION: LMNN_PRECISIONS[library], "version": output["version"]} | process.resource_usage

    sizes = context.sizes
    ours = measure_fit, context.run_worker, "faceverify"
    try_measurement(*ours, 10 * CLASS_SIZE, 1)  # warms numba's cache
    return {
        OURS: try_measurement(*ours, sizes.lmnn_point_count),
        "PyLMNN": try_measurement(measure_fit, context.run_peer_worker, "pylmnn", sizes.lmnn_point_count),
        f"{OURS}, many points": try_measurement(*ours, sizes.large_lmnn_point_count, LARGE_LMNN_MAX_ITER),
    }


def measure_mining(context: BenchmarkContext) -> Entries:
    sizes = context.sizes
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, sizes.mining_point_count, sizes.dimension), np.float32)
    np.save(context.directory / "x.npy", x)
    np.save(context.directory / "y.npy", y)
    auto_precision = resolve_precision("auto", CPU)

    def measure_search(run_worker: WorkerLauncher, library: str, anchor_count: int, precision: str) -> Metrics:
        process = run_worker("mining.py", library, MINING_NEIGHBOR_COUNT, anchor_count)
        anchor_indices = rng.choice(anchor_count, CHECKED_ANCHOR_COUNT, replace=False)
        with np.load(context.directory / f"{library}.npz") as pairs:
            exact_fraction = min(
                compute_exact_fraction(pairs[key], x, points, anchor_indices, MINING_NEIGHBOR_COUNT)
                for key, points in (("positives", x), ("negatives", y))
            )
        output = process.json_output
        metrics = {FLOP_RATE: output["flops"] / 1e9, PRECISION: precision, "anchors": anchor_count}
        metrics["exact anchors, %"] = 100 * exact_fraction
        return metrics | ({"version": output["version"]} if output["version"] else {}) | process.resource_usage

    def measure_matmul(precision: str) -> Metrics:
        if precision not in ("float32", auto_precision):
            raise NotMeasuredError(f"this CPU does not support {precision}; precision auto is {auto_precision}")
        return {FLOP_RATE: context.run_worker("mining.py", precision).json_output["flops"] / 1e9, PRECISION: precision}

    faiss_arguments = context.run_peer_worker, "faiss", sizes.faiss_anchor_count, "float32"
    return {
        OURS: try_measurement(
            measure_search, context.run_worker, "faceverify", sizes.mining_point_count, auto_precision
        ),
        "FAISS IndexFlatIP": try_measurement(measure_search, *faiss_arguments),
        "float32 matrix product": try_measurement(measure_matmul, "float32"),
        "bfloat16 matrix product": try_measurement(measure_matmul, "bfloat16"),
    }
