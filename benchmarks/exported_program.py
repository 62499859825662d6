"""Compare the decisions of the exported program with those of `Verifier` on LFW's pairs."""

import argparse
import json
import subprocess
from pathlib import Path

from caffe.errors import exit_on_error
from caffe.system.temporary_files import create_temporary_directory
from faceverify.datasets.pair_sets.image_lookup import find_image_root
from faceverify.datasets.pair_sets.lfw import read_lfw
from faceverify.errors import InputError
from faceverify.performance.results import create_result, write_results
from faceverify.verifier import Answer, Verifier
from faceverify.verifier.export import export_verifier

# Reads pairs of paths as JSON, and prints [same, score] for each, or null if it is refused.
EXPORTED_PROGRAM = """
import functools, importlib.util, json, sys
sys.path.insert(0, sys.argv[1])
import cv2, verify

if importlib.util.find_spec("torch"):
    sys.exit("--python has PyTorch; expected an environment without it")
verifier = verify.ExportedVerifier(sys.argv[1])
embed_file = functools.cache(lambda path: verifier.embed_image(cv2.imread(path)))

def verify_files(paths):
    try:
        return verifier.verify(*map(embed_file, paths))[:2]
    except ValueError:
        return None

print(json.dumps(list(map(verify_files, json.load(sys.stdin)))))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", type=Path, required=True, help="an interpreter with ONNX Runtime, NumPy and OpenCV")
    parser.add_argument("--lfw", type=Path, default="data/lfw")
    parser.add_argument("--out", type=Path, default="results/export.json")
    args = parser.parse_args()
    pair_set = read_lfw(args.lfw)
    root = find_image_root(args.lfw, pair_set)
    paths = [str(args.lfw / (root + image)) for image in pair_set.images]
    pairs = [(paths[first], paths[second]) for first, second in zip(pair_set.first, pair_set.second, strict=True)]
    verifier = Verifier.load()
    with create_temporary_directory() as directory:
        export_verifier(verifier, directory, ["onnx"])
        command = [str(args.python), "-I", "-c", EXPORTED_PROGRAM, str(directory)]
        process = subprocess.run(command, input=json.dumps(pairs), stdout=subprocess.PIPE, text=True, check=True)
    agreement_count = refusal_count = 0
    max_score_difference = 0.0
    for expected, actual in zip(verifier.try_pairs(pairs), json.loads(process.stdout), strict=True):
        if not isinstance(expected, Answer):
            refusal_count += 1
            agreement_count += actual is None
        elif actual:
            agreement_count += actual[0] == expected.same
            max_score_difference = max(max_score_difference, abs(actual[1] - expected.score))
    metrics = {
        "pairs": len(pairs),
        "refused by `Verifier`": refusal_count,
        "agreement rate": agreement_count / len(pairs),
        "largest score difference": max_score_difference,
    }
    write_results(args.out, {"export": create_result({"LFW": metrics}, ["torch"], model_id=verifier.model.model_id)})


if __name__ == "__main__":
    with exit_on_error("benchmarks/exported_program.py", InputError):
        main()
