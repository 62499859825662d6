"""Train a small net from one seed in float32 and in bfloat16, and compare the two on LFW with a paired test."""

import argparse
import time
from pathlib import Path

from caffe.cli import main as run_caffe
from caffe.formats.upgrade import read_solver
from caffe.system.runtime import resolve_device, resolve_precision
from faceverify.cli import main as run_faceverify
from faceverify.evaluation.scores import load_scores
from faceverify.evaluation.statistics import compare_scores
from faceverify.performance.results import create_result, write_results

METRICS = ("accuracy", "EER", "AUC")
COLUMNS = {"float32": "a", "bfloat16": "b", "difference": "difference", "95% interval": "difference_ci95"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--celeba", default="data/celeba")
    parser.add_argument("--lfw", default="data/lfw")
    parser.add_argument("--people", default="2000")
    parser.add_argument("--epochs", default="10")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--work", type=Path, default="output/precision")
    parser.add_argument("--out", type=Path, default="results/precision.json")
    args = parser.parse_args()
    if resolve_precision("auto", resolve_device(None)) != "bfloat16":
        parser.error("this machine does not support bfloat16, so precision auto equals float32")
    flags = ["--people", args.people, "--epochs", args.epochs, "--seed", args.seed, "--input-size", "32"]
    run_faceverify(["prepare_data", args.celeba, "--out", str(args.work), "--detector", "none", *flags])
    solver_path, model = (str(args.work / f"compact_{role}.prototxt") for role in ("solver", "deploy"))
    solver = read_solver(solver_path)
    net_flags = ["--model", model, "--weights", f"{solver.snapshot_prefix}_iter_{solver.max_iter}.caffemodel"]
    flags = ["--precision", "float32", "--crops", "2", "--alpha", "0", "--pca", "0", "--no-lmnn", "--no-report"]
    scores, cpu_seconds = [], []
    for precision, precision_flag in ("float32", "float32"), ("bfloat16", "auto"):
        start_time = time.process_time()
        run_caffe(["train", "-solver", solver_path, "-precision", precision_flag])
        cpu_seconds.append(round(time.process_time() - start_time))
        run_faceverify(["eval_lfw", "--data", args.lfw, *net_flags, *flags, "--out", str(args.work / precision)])
        scores += load_scores(args.work / precision)

    comparison = compare_scores(*scores)
    entries = {name: {metric: comparison[metric.lower()][key] for metric in METRICS} for name, key in COLUMNS.items()}
    for name, seconds in zip(("float32", "bfloat16"), cpu_seconds, strict=True):
        entries[name]["exclusively correct pairs"] = comparison[f"only_{COLUMNS[name]}_right"]
        entries[name]["training CPU time, s"] = seconds
    entries["difference"]["McNemar p-value"] = comparison["mcnemar_p"]
    data = {"celeba": args.celeba, "people": int(args.people), "epochs": float(args.epochs), "lfw": args.lfw}
    write_results(args.out, {"precision": create_result(entries, ["torch", "numpy"], data=data, seed=int(args.seed))})


if __name__ == "__main__":
    main()
