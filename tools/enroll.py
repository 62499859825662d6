"""Run `faceverify enroll` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["enroll", *sys.argv[1:]])
