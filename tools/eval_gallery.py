"""Run `faceverify eval_gallery` with the arguments of this script."""

import sys

from faceverify.cli import main

if __name__ == "__main__":
    main(["eval_gallery", *sys.argv[1:]])
