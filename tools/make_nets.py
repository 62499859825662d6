"""Run `faceverify make_nets` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["make_nets", *sys.argv[1:]])
