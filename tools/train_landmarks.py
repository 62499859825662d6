"""Run `faceverify train_landmarks` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["train_landmarks", *sys.argv[1:]])
