"""Run `faceverify eval_cfp` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["eval_cfp", *sys.argv[1:]])
