"""Load every deploy prototxt under a directory, run one forward pass of each, and list the failures by cause.

Each subdirectory counts as one repository. The weights come from the nets' fillers.
"""

import argparse
import logging
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

import caffe
from caffe.formats.upgrade import read_net
from caffe.system.log import logger
from faceverify.performance.results import create_result, merge_result


def needs_python_module(path: Path) -> bool:
    """Return whether the net in `path` has a Python layer. A net that cannot be parsed has none."""
    try:
        return any(layer.type == "Python" for layer in read_net(path, allow_unknown_fields=True).layer)
    except caffe.CaffeError:
        return False


def set_input_batch_sizes(net: caffe.Net, batch_sizes: dict[str, int]) -> None:
    for name, batch_size in batch_sizes.items():
        net.blobs[name].reshape(batch_size, *net.blobs[name].shape[1:])
    net.reshape()


def run_forward_pass(net: caffe.Net) -> None:
    """Run `net` on values in [0, 1), which are valid labels and image indices, with a batch of 1 if it accepts that."""
    declared_sizes = {name: net.blobs[name].shape[0] for name in net.inputs if len(net.blobs[name].shape) == 4}
    try:
        set_input_batch_sizes(net, dict.fromkeys(declared_sizes, 1))
    except caffe.CaffeError:
        set_input_batch_sizes(net, declared_sizes)
    rng = np.random.default_rng(0)
    net.forward(**{name: rng.random(net.blobs[name].shape, np.float32) for name in net.inputs})


def find_failure_cause(path: Path, load_only: bool) -> str | None:
    """Return the error of the net in `path` without its location, or None if it runs."""
    try:
        net = caffe.Net(path, caffe.TEST)
        if not load_only:
            run_forward_pass(net)
    except caffe.CaffeError as error:
        return " ".join(re.sub(rf"{re.escape(str(path))}(, line \d+( or \d+)*)?[,:]?", "", str(error)).split())
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--load-only", action="store_true", help="skip the forward passes")
    parser.add_argument("--out", type=Path, help="a results file, in which the directory's name is the key")
    args = parser.parse_args()
    paths = sorted(args.directory.rglob("*.prototxt"))
    if not paths:
        parser.error(f"{args.directory} has no .prototxt file")
    logger.setLevel(logging.ERROR)
    counted_names = [path.relative_to(args.directory) for path in paths if not needs_python_module(path)]
    failures = defaultdict(list)
    for name in counted_names:
        if cause := find_failure_cause(args.directory / name, args.load_only):
            failures[cause].append(name.as_posix())
    counts = {
        "repositories": len({name.parts[0] for name in counted_names}),
        "nets that need their own Python module": len(paths) - len(counted_names),
        "other nets": len(counted_names),
        "loaded" if args.load_only else "loaded and ran": len(counted_names) - sum(map(len, failures.values())),
    }
    for cause, names in failures.items():
        print(cause, *names, sep="\n    ")
    print(*(f"{label}: {count}" for label, count in counts.items()), sep="\n")
    if args.out:
        merge_result(args.out, args.directory.name, create_result({"counts": counts}, ["torch"], failures=failures))


if __name__ == "__main__":
    main()
