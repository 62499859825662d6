"""The same as `faceverify mine_pairs`."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["mine_pairs", *sys.argv[1:]])
