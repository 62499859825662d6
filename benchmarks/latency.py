"""Measure the median wall time of verifying one pair: by the command, and by a loaded verifier. Use an idle machine."""

import argparse
import statistics
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

from faceverify import Verifier
from faceverify.performance.results import create_result, write_results

COLD_RUN_COUNT, WARM_RUN_COUNT = 7, 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs=2, metavar="IMAGE", help="two images of one person")
    parser.add_argument("--out", type=Path, default="results/latency.json")
    args = parser.parse_args()
    command = [sys.executable, "-m", "faceverify", "verify", *args.images]
    run_command = partial(subprocess.run, command, stdout=subprocess.DEVNULL, check=True)
    cold_seconds = timeit.repeat(run_command, repeat=COLD_RUN_COUNT, number=1)
    warm_seconds = timeit.repeat(partial(Verifier.load().verify, *args.images), repeat=WARM_RUN_COUNT, number=1)
    metrics = {"cold, s": statistics.median(cold_seconds), "warm, ms": 1000 * statistics.median(warm_seconds)}
    write_results(args.out, {"latency": create_result({"One pair": metrics}, ["torch"])})


if __name__ == "__main__":
    main()
