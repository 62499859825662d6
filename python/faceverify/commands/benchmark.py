"""Benchmark this project's commands against alternative implementations.

Every implementation runs in its own process, so the machine should be idle. A result is merged into --out when its
case finishes. A case that lacks data, a library or a GPU is marked as not measured. If a command fails, its case is
not stored and the exit status is 1. The CPU cases take about ten minutes on two cores, and 12 GB of memory.
"""

import argparse
import os
from pathlib import Path

from faceverify.errors import InputError
from faceverify.performance.suite import CASE_GROUPS, CASES

OUTPUT_ARGUMENTS = ("out", "page")
CASE_CHOICES = ", ".join([*CASES, *CASE_GROUPS])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"any of {CASE_CHOICES} (default: all)")
    add("--data", type=Path, default="data", metavar="DIR", help="contains lfw/ and cfp/ (default: %(default)s)")
    add("--models", type=Path, metavar="DIR", help="contains the published deploy nets for forward, and YuNet")
    add("--model", type=Path, help="the deploy prototxt for int8_accuracy (default: the compact model)")
    add("--weights", type=Path, help="the caffemodel for --model")
    for flag, variable in ("--bvlc", "BVLC_CAFFE"), ("--peers", "BENCHMARK_PEERS"):
        script = f"scripts/install-{variable.lower().replace('_', '-')}"
        help_text = f"the installation prefix of {script} (default: ${variable})"
        add(flag, type=Path, default=os.environ.get(variable) or None, metavar="PREFIX", help=help_text)
    add("--out", type=Path, default="output/benchmark.json", metavar="F.json", help="results (default: %(default)s)")
    add("--page", type=Path, metavar="F.md", help="a Markdown file whose generated tables are updated from --out")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--tiny", action="store_true", help="run the cases as a smoke test; the timings are meaningless")
    mode.add_argument("--saved", action="store_true", help="print the results in --out without measuring")


def is_replaceable(args: argparse.Namespace, path: Path) -> bool:
    """Return True, because `--out` and `--page` in `args` are updated in place.

    Raises InputError if `--out` is not a results file, or if `path` is a page without a generated block.
    """
    from faceverify.performance.results import read_results
    from faceverify.performance.tables import list_block_names

    block_names = [*CASES | read_results(args.out)]
    if path != args.out and set(block_names).isdisjoint(list_block_names(path.read_text(encoding="utf-8-sig"))):
        raise InputError(
            f"--page {path} has no block from `<!-- generated: NAME -->` to `<!-- end -->` with NAME in {block_names}"
        )
    return True


def run(args: argparse.Namespace) -> None:
    from caffe.system.atomic_write import create_writable_directory, write_text
    from faceverify.performance.cases import measure_case
    from faceverify.performance.context import BenchmarkInputs
    from faceverify.performance.results import list_failures, merge_result, read_results
    from faceverify.performance.sizes import TINY_SIZES, BenchmarkSizes
    from faceverify.performance.tables import build_blocks, fill_blocks, format_provenance, format_result

    results = read_results(args.out)
    sizes = TINY_SIZES if args.tiny else BenchmarkSizes()
    names = list(dict.fromkeys(name for case in args.cases for name in CASE_GROUPS.get(case, [case])))
    if unknown_names := [name for name in names if name not in CASES]:
        raise InputError(f"unknown case {unknown_names[0]!r}; expected one of {CASE_CHOICES}")
    if bool(args.model) != bool(args.weights):
        raise InputError(f"--model and --weights must be passed together; got {args.model} and {args.weights}")
    if args.saved and not results:
        raise InputError(f"--saved: {args.out} has no results; run the benchmark without --saved first")
    if not args.saved and (other_sizes := {result["size"] for result in results.values()} - {sizes.name}):
        raise InputError(f"{args.out} has results of size {min(other_sizes)}, not {sizes.name}; choose another --out")
    if args.page:
        is_replaceable(args, args.page)  # a missing page fails before the measurements
    create_writable_directory(args.out.parent)
    models, bvlc, peers = (path and path.expanduser().resolve() for path in (args.models, args.bvlc, args.peers))
    trained_net = args.model and (args.model.resolve(strict=True), args.weights.resolve(strict=True))
    inputs = BenchmarkInputs(args.data.resolve(), models, trained_net, bvlc_prefix=bvlc, peer_prefix=peers)
    failures: list[str] = []
    for name in names or (results if args.saved else CASES):
        print(f"## {CASES[name].title if name in CASES else name}\n", flush=True)
        result = results.get(name) if args.saved else measure_case(name, inputs, sizes)
        print(f"{format_result(result)}\n\n{format_provenance({name: result or {}})}".strip(), end="\n\n", flush=True)
        if result and not args.saved:
            failures += [f"{name}: {failure}" for failure in list_failures(result)]
            if not merge_result(args.out, name, result):
                print(f"This incomplete result was not stored; {args.out} is unchanged.\n", flush=True)
    if args.page:
        blocks = build_blocks(read_results(args.out))
        write_text(args.page, fill_blocks(args.page.read_text(encoding="utf-8-sig"), blocks))
    if failures:
        raise InputError("\n  ".join(["these measurements failed:", *failures]))
