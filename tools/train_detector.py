"""Run `faceverify train_detector` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["train_detector", *sys.argv[1:]])
