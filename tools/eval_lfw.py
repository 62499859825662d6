"""Run `faceverify eval_lfw` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["eval_lfw", *sys.argv[1:]])
