"""The same as `faceverify fetch_data`."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["fetch_data", *sys.argv[1:]])
