"""Measure a verifier's identification rates on a directory with one subdirectory per person.

Random galleries are enrolled, and all other people are strangers. The command writes rank-1 to rank-20 accuracy (the
CMC curve), and the rates of enrolled people found and of strangers named, each with a 95% interval.
"""

import argparse
from pathlib import Path

from faceverify.commands.common import options

DEFAULT_SPLIT_COUNT = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parse_count = options.build_range_parser(int, 1, 10**7)
    add("--data", type=Path, required=True, metavar="DIR", help="has one subdirectory per person")
    add("--out", type=Path, required=True, metavar="DIR", help="directory for identification.json and cmc.png")
    options.add_verifier_argument(parser)
    size_help = "numbers of enrolled people (default: half of those with enough images)"
    add("--gallery-size", type=parse_count, nargs="+", metavar="N", help=size_help)
    add("--template-size", type=parse_count, nargs="+", default=[1], metavar="N", help="images enrolled per person")
    options.add_far_argument(parser, default=None, default_description="the verifier's; here, of naming a stranger")
    split_help = "random galleries per setting (default: %(default)s)"
    add("--splits", type=options.build_range_parser(int, 1, 1000), default=DEFAULT_SPLIT_COUNT, help=split_help)
    keep_help = "also score the people that the model was trained on, which overstates accuracy"
    add("--keep-training-identities", action="store_true", help=keep_help)
    options.add_seed_argument(parser, "seed for drawing the galleries")
    options.add_device_argument(parser)


def run(args: argparse.Namespace) -> None:
    from caffe.system.runtime import configure_process
    from faceverify.gallery.evaluation_pipeline import EvaluationConfig, evaluate_directory, format_rate_table
    from faceverify.verifier import Verifier

    configure_process()
    verifier = Verifier.load(args.verifier, args.device)
    config = EvaluationConfig(
        gallery_sizes=args.gallery_size,
        template_sizes=args.template_size,
        far=verifier.model.far if args.far is None else args.far,
        split_count=args.splits,
        seed=args.seed,
        keep_training_identities=args.keep_training_identities,
    )
    record = evaluate_directory(verifier, args.data, args.out, config)
    print(format_rate_table(record["galleries"]))
    options.print_text(f"Wrote {args.out}.")
