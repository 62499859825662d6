"""Run `faceverify plot_training` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["plot_training", *sys.argv[1:]])
