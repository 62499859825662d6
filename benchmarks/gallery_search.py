"""Measure the time and memory of galleries of random templates, check that the search is exact, and record both."""

import argparse
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

from caffe.errors import exit_on_error
from faceverify.errors import InputError
from faceverify.gallery import Gallery
from faceverify.metric_learning.projection import normalize_rows
from faceverify.performance.results import create_result, merge_result
from faceverify.performance.suite import Metrics
from faceverify.verifier import Verifier
from faceverify.verifier.templates import Template

PROBE_COUNT = 20
BLOCK_SIZE = 10_000


def measure_cpu_seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def create_template(embedding: np.ndarray, verifier: Verifier) -> Template:
    return Template(embedding[None], np.ones(1, np.float32), verifier.model.model_id)


def write_gallery(path: Path, verifier: Verifier, size: int, probes: np.ndarray) -> tuple[Metrics, np.ndarray]:
    """Save a gallery of `size` random templates. Return its timings, and the float64 maximum score of each probe."""
    rng = np.random.default_rng(0)
    gallery = Gallery(verifier)
    max_scores = np.full(len(probes), -1.0)
    enroll_seconds = 0.0
    for start in range(0, size, BLOCK_SIZE):
        block = normalize_rows(rng.standard_normal((min(BLOCK_SIZE, size - start), probes.shape[1]), np.float32))
        max_scores = np.maximum(max_scores, (probes.astype(float) @ block.T.astype(float)).max(axis=1))
        start_seconds = time.process_time()
        for row, embedding in enumerate(block, start):
            gallery.enroll(f"person {row}", create_template(embedding, verifier))
        enroll_seconds += time.process_time() - start_seconds
    return {
        "enrol one, µs": 1e6 * enroll_seconds / size,
        "save, s": measure_cpu_seconds(gallery.save, path),
    }, max_scores


def measure_gallery(verifier: Verifier, size: int, probes: np.ndarray) -> Metrics:
    templates = [create_template(probe, verifier) for probe in probes]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "gallery.npz")
        metrics, expected_scores = write_gallery(path, verifier, size, probes)
        metrics |= {"file, MB": path.stat().st_size / 1e6, "load, s": measure_cpu_seconds(Gallery.load, path, verifier)}
        tracemalloc.start()
        gallery = Gallery.load(path, verifier)
        scores = [gallery.identify(template).score for template in templates]
        current_bytes, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return metrics | {
        "search, ms": 1e3 * statistics.median(measure_cpu_seconds(gallery.identify, probe) for probe in templates),
        "memory, MB": current_bytes / 1e6,
        "peak memory, MB": peak_bytes / 1e6,
        "largest score error": float(np.abs(scores - expected_scores).max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verifier", type=Path, help="a model directory (default: the compact model)")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--out", type=Path, default="results/gallery.json")
    args = parser.parse_args()
    verifier = Verifier.load(args.verifier, device="cpu")
    dimension_count = verifier.embed([]).shape[1]
    probes = normalize_rows(np.random.default_rng(1).standard_normal((PROBE_COUNT, dimension_count), np.float32))
    entries = {f"{size:,} templates": measure_gallery(verifier, size, probes) for size in args.sizes}
    merge_result(args.out, "gallery_search", create_result(entries, ["numpy"], dimensions=dimension_count))
    print(f"wrote {args.out}")


if __name__ == "__main__":
    with exit_on_error("benchmarks/gallery_search.py", InputError):
        main()
