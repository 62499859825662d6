"""Run `faceverify train` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
