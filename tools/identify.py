"""Run `faceverify identify` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["identify", *sys.argv[1:]])
