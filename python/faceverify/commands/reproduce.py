"""Run the experiments of both papers, and write their tables, figures and verdicts.

The command prints a cost estimate first, skips cached steps, and resumes an interrupted run when it is repeated.
"""

import argparse
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from faceverify.commands.common import face_search, options
from faceverify.errors import InputError
from faceverify.experiments.config import CBVGG_VARIANTS, IMPROVED_NET, SCALES

if TYPE_CHECKING:
    from faceverify.experiments.cbvgg.plan import Planner
    from faceverify.experiments.runner import Plan
    from faceverify.preparation.exclusion import FaceMatcher

DEFAULT_SCALE = "tiny"
SCALE_OPTIONS = {
    "seeds": (options.build_range_parser(int, 1, 100), "number of training runs per net"),
    "people": (options.build_range_parser(int, 4, 2**31 - 1), "maximum number of training identities"),
    "epochs": (options.build_range_parser(float, 0.001, 100_000.0), "number of training epochs"),
}
OUTPUT_ARGUMENTS = ("out", "results", "rebuild")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    scales = ". ".join(f"{name}: {scale}" for name, scale in SCALES.items())
    add("--scale", type=_parse_scale, help=f"{scales} (default: {DEFAULT_SCALE}). With --model: the pixel multiplier")
    for name, (parse_value, description) in SCALE_OPTIONS.items():
        add(f"--{name}", type=parse_value, metavar="N", help=f"{description} (default: the scale's)")
    add("--skip", nargs="+", choices=list(CBVGG_VARIANTS)[1:], default=[], help="nets to skip, with their claims")
    solver_help = "your own solvers, to train on the same faces for the same epochs, and compare with CB-VGG"
    add("--solver", type=Path, nargs="+", action="extend", default=[], metavar="FILE", help=solver_help)
    add("--paper", choices=("cbvgg", "siamese"), help="run only this paper's experiments (default: both)")
    add("--rows", nargs="+", default=[], metavar="NAME", help="Siamese variants to run, such as k10 or val_k2")
    add("--data", type=Path, default="data", metavar="DIR", help="has celeba, lfw, cfp, cacd (default: %(default)s)")
    add("--train", type=Path, metavar="SOURCE", help="CB-VGG's training set (default: DATA/train, or DATA/celeba)")
    add("--names", type=Path, metavar="FILE", help="the names of its identities, as in prepare_data")
    options.add_exclude_argument(parser, description="identities to exclude besides the test sets', as in prepare_data")
    face_search.add_face_search_argument(parser)
    add("--out", type=Path, default="output/reproduce", metavar="DIR", help="work directory (default: %(default)s)")
    add("--results", type=Path, metavar="DIR", help="directory for scores, tables and figures (default: OUT/results)")
    add("--dry-run", action="store_true", help="print the pending steps and their cost, and write nothing")
    add("--rebuild", type=Path, metavar="DIR", help="only regenerate the tables of this results directory")
    add("--model", type=Path, help="evaluate fusion and LMNN on this deploy prototxt, without training")
    add("--weights", type=Path, help="the caffemodel of --model")
    add("--blobs", nargs="+", metavar="NAME", help="two blobs to fuse, or one for LMNN only (default: the net's)")
    options.add_net_arguments(parser, include_scale=False)
    options.add_face_arguments(parser, default="as in the training of --model")
    options.add_backend_arguments(parser, default_gpu="a GPU if available")


def _parse_scale(text: str) -> str | float:
    """Return `text` if it is a key of SCALES, else the pixel multiplier that it contains."""
    try:
        return text if text in SCALES else options.parse_pixel_scale(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither one of {', '.join(SCALES)} nor a number") from None


def run(args: argparse.Namespace) -> None:
    _reject_inapplicable_options(args)
    if args.rebuild:
        _rebuild_tables(args.rebuild)
        return
    from caffe.system.runtime import configure_process, resolve_device
    from faceverify.datasets.training_sets.formats import open_dataset
    from faceverify.experiments.benchmarks import describe_data, find_benchmarks
    from faceverify.experiments.cbvgg.plan import Planner
    from faceverify.experiments.runner import FILE_HASHES_FILE, format_cost_table, run_plans
    from faceverify.storage.hashing import load_file_hashes

    configure_process()
    load_file_hashes(args.out / FILE_HASHES_FILE)
    backend = options.create_backend(args)
    benchmarks = find_benchmarks(args.data)
    results_root = args.results or args.out / "results"
    planner = Planner(benchmarks, backend, args.out, results_root, open_source=cache(open_dataset))
    if args.model:
        plans = [_plan_external_net(args, planner)]
    else:
        face_matcher = face_search.create_face_matcher(args, [benchmark.directory for benchmark in benchmarks])
        plans = [] if args.paper == "siamese" else [_plan_cbvgg_steps(args, planner, face_matcher)]
        if args.paper != "cbvgg":
            plans += _plan_siamese_steps(args, planner, face_matcher)
    summary = describe_data(args.data, benchmarks, [args.train, args.names, *args.exclude, args.out, args.results])
    print(f"{summary}\n\n{format_cost_table(plans, args.out)}\n", flush=True)
    if not backend.bvlc:
        print(f"Device: {resolve_device(backend.gpu)}", flush=True)
    if not args.dry_run:
        run_plans(plans, args.out)


def _reject_inapplicable_options(args: argparse.Namespace) -> None:
    training_options = [*SCALE_OPTIONS, "skip", "solver", "paper", "rows", "train", "names"]
    training_options += ["exclude", "no_face_search"]
    model_options = ["model", "weights", "blobs", "blob", "mean", "rgb", "align"]
    model_options += ["detector", "cascade", "landmark_model", "margin", "face_crop"]
    (model_options if isinstance(args.scale, float) else training_options).insert(0, "scale")
    for is_active, names, condition in (
        (args.rebuild, (*training_options, *model_options, "results", "dry_run"), "with --rebuild"),
        (args.model, training_options, "with --model, which is already trained"),
        (not args.model, model_options, "without --model"),
        (args.paper != "siamese", ("rows",), "without --paper siamese"),
        (args.paper == "siamese", ("people", "epochs", "skip", "solver", "train", "names"), "with --paper siamese"),
    ):
        if is_active and (flags := [f"--{name.replace('_', '-')}" for name in names if getattr(args, name)]):
            raise InputError(f"{', '.join(flags)} cannot be used {condition}")


def _rebuild_tables(directory: Path) -> None:
    from faceverify.experiments.cbvgg.report import rebuild_report
    from faceverify.experiments.cbvgg.results import RUN_FILE
    from faceverify.experiments.siamese.tables import write_page

    if (directory / RUN_FILE).is_file():
        rebuild_report(directory)
    elif any(directory.glob("*.npz")):
        write_page(directory)
    else:
        raise InputError(f"--rebuild {directory} has no stored scores; expected {RUN_FILE} or .npz files in it")


def _plan_external_net(args: argparse.Namespace, planner: Planner) -> Plan:
    from faceverify.models.model_spec import describe_model

    if not args.weights:
        raise InputError(f"--model {args.model} requires --weights")
    if args.blob and args.blobs:
        raise InputError(f"--blob and --blobs are mutually exclusive; got {args.blob!r} and {args.blobs}")
    model_options = options.parse_model_options(args)
    model_options = replace(model_options, blobs=tuple(dict.fromkeys(args.blobs or model_options.blobs)))
    if len(model_options.blobs) > 2:
        raise InputError(f"--blobs has {len(model_options.blobs)} names; expected 1 or 2")
    return planner.create_external_plan(describe_model(args.model, args.weights, model_options))


def _plan_cbvgg_steps(args: argparse.Namespace, planner: Planner, face_matcher: FaceMatcher | None) -> Plan:
    from faceverify.experiments.benchmarks import find_dataset_directory
    from faceverify.models.user_solver import UserSolver
    from faceverify.preparation.pipeline import DatasetSelection

    user_solvers = [UserSolver.read(path) for path in args.solver]
    source = args.train or find_dataset_directory(args.data, "train") or find_dataset_directory(args.data, "celeba")
    if not source:
        raise InputError(f"{args.data} contains neither train/ nor celeba/; specify a training set with --train")
    scale_name = args.scale or DEFAULT_SCALE
    scale = SCALES[scale_name]
    overrides = {name: vars(args)[name] for name in SCALE_OPTIONS if vars(args)[name] not in (None, vars(scale)[name])}
    scale = replace(scale, **overrides)
    label_parts = [scale_name, source.absolute().name] if args.train else [scale_name]
    label_parts += [f"{name}{value:g}" for name, value in overrides.items()]
    label_parts += [f"no-{name}" for name in sorted(set(args.skip))]
    label_parts += [f"with-{solver.name}" for solver in user_solvers]
    if planner.backend.bvlc:
        label_parts.append("bvlc")
    print(f"CB-VGG at scale {scale_name}, on {source}: {scale}.", flush=True)
    for solver in user_solvers:
        changes = "the data layers, class count, seed and schedule length become the scale's"
        print(f'{solver.path}: {changes}; the blob "{solver.embedding}" is scored.', flush=True)
    variant_names = [name for name in CBVGG_VARIANTS if name not in args.skip]
    if planner.backend.bvlc and IMPROVED_NET in variant_names:
        print("Skipping the improved recipe: BVLC Caffe lacks its layers and solver.")
        variant_names.remove(IMPROVED_NET)
    selection = DatasetSelection(source, exclude=args.exclude, names_path=args.names, face_matcher=face_matcher)
    return planner.create_training_plan(scale, variant_names, selection, label_parts, user_solvers)


def _plan_siamese_steps(args: argparse.Namespace, planner: Planner, face_matcher: FaceMatcher | None) -> list[Plan]:
    from faceverify.experiments.benchmarks import find_dataset_directory
    from faceverify.experiments.siamese.faces import Datasets
    from faceverify.experiments.siamese.plan import create_plans

    celeba = find_dataset_directory(args.data, "celeba")
    lfw = next((benchmark for benchmark in planner.benchmarks if benchmark.name == "lfw"), None)
    if not celeba or not lfw:
        missing = " and ".join(f"{name}/" for name, value in (("celeba", celeba), ("lfw", lfw)) if not value)
        if args.paper:
            raise InputError(f"--paper siamese requires {missing} in {args.data}")
        print(f"Skipping the Siamese experiments, which require {missing} in {args.data}.")
        return []
    scale = SCALES[args.scale or DEFAULT_SCALE]
    exclude = (*(benchmark.directory for benchmark in planner.benchmarks), *args.exclude)
    datasets = Datasets(
        scale.siamese,
        celeba,
        lfw,
        exclude,
        args.out / "siamese",
        open_source=planner.open_source,
        face_matcher=face_matcher,
    )
    label = f"{scale.siamese.name}-bvlc" if planner.backend.bvlc else scale.siamese.name
    directory = planner.results_root / "siamese" / label
    return create_plans(datasets, planner.backend, directory, args.seeds or scale.seeds, args.rows)
