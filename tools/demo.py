"""The same as `faceverify demo`."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["demo", *sys.argv[1:]])
