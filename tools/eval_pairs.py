"""Run `faceverify eval_pairs` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["eval_pairs", *sys.argv[1:]])
