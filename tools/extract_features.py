"""Run `faceverify extract_features` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["extract_features", *sys.argv[1:]])
