"""Run `faceverify fit` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["fit", *sys.argv[1:]])
