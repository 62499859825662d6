"""Run `faceverify prepare_data` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["prepare_data", *sys.argv[1:]])
