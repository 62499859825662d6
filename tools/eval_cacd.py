"""Run `faceverify eval_cacd` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["eval_cacd", *sys.argv[1:]])
