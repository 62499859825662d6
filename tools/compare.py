"""Run `faceverify compare` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["compare", *sys.argv[1:]])
